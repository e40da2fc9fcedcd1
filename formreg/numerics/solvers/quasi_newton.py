"""BFGS minimization within bounds, for a few parameters and an objective like -2 log L."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from formreg.numerics.arrays import Array
from formreg.numerics.solvers.line_search import search_by_step_halving

_MAX_ITERATIONS = 300
_MAX_STEP_HALVINGS = 40
# The Newton decrement is about twice the squared distance to the optimum, in standard errors. The
# second bound applies once rounding errors keep the decrement from falling.
_DECREMENT_TOLERANCE, _STALLED_DECREMENT_TOLERANCE = 1e-18, 1e-9
# Parameters are logarithms, so a longer step is beyond any quadratic approximation.
_MAX_STEP = 2.0
# Powell's damping limits the reduction of the curvature along a step to this factor.
_MIN_CURVATURE_RATIO = 0.1


class Minimum(NamedTuple):
    """The last `point`, with the objective's `value` and `gradient` there."""

    point: Array
    value: float
    gradient: Array
    is_converged: bool


def _update_hessian(hessian: Array, step: Array, gradient_change: Array) -> Array:
    """Return the damped BFGS update, which stays positive definite."""
    predicted_change = hessian @ step
    predicted, observed = float(step @ predicted_change), float(step @ gradient_change)
    if not predicted > 0:
        return hessian
    if observed < _MIN_CURVATURE_RATIO * predicted:
        weight = (1 - _MIN_CURVATURE_RATIO) * predicted / (predicted - observed)
        gradient_change = weight * gradient_change + (1 - weight) * predicted_change
        observed = _MIN_CURVATURE_RATIO * predicted
    added = np.outer(gradient_change, gradient_change / observed)
    return np.asarray(hessian + added - np.outer(predicted_change, predicted_change / predicted))


def _is_below(max_value: float, point: Array, state: tuple[float, Array]) -> bool:
    """Return whether the objective's value in `state` is at most `max_value`."""
    return state[0] <= max_value


def minimize_in_box(
    evaluate: Callable[[Array], tuple[float, Array]],
    start: Array,
    hessian: Array,
    bounds: tuple[Array, Array],
    value_tolerance: float,
) -> Minimum:
    """Minimize the function whose value and gradient `evaluate` returns, within `bounds`.

    `hessian` is a positive definite approximation at `start`. A step may raise the value by its
    rounding error, `value_tolerance`, so that the gradient determines the last digits.
    """
    lower, upper = bounds
    point, (value, gradient), previous_decrement = start, evaluate(start), math.inf
    for _ in range(_MAX_ITERATIONS):
        is_free = np.where(gradient > 0, point > lower, point < upper)
        step = np.zeros(len(point))
        step[is_free] = -np.linalg.solve(hessian[is_free][:, is_free], gradient[is_free])
        decrement = -float(step @ gradient)
        is_nearly_optimal = decrement < _STALLED_DECREMENT_TOLERANCE
        if decrement < _DECREMENT_TOLERANCE or (
            is_nearly_optimal and decrement >= previous_decrement
        ):
            return Minimum(point, value, gradient, is_converged=True)
        step *= min(1.0, _MAX_STEP / np.abs(step).max())
        accepted = search_by_step_halving(
            point,
            step,
            lambda trial: evaluate(trial.clip(lower, upper)),
            partial(_is_below, value + value_tolerance),
            _MAX_STEP_HALVINGS,
        )
        if accepted is None:
            return Minimum(point, value, gradient, is_nearly_optimal)
        new_point, (value, new_gradient) = accepted[0].clip(lower, upper), accepted[1]
        hessian = _update_hessian(hessian, new_point - point, new_gradient - gradient)
        point, gradient, previous_decrement = new_point, new_gradient, decrement
    return Minimum(point, value, gradient, is_converged=False)
