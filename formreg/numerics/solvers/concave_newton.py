"""Newton's method with a trust region, for a concave log-likelihood.

Parameters must be scaled so that the norm of a step is the root mean square change in the rows'
linear predictors. Without a maximum, steps keep their length while their gain tends to zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg import lapack

from formreg.numerics.arrays import Array, invert_upper, solve_upper

type NewtonStatus = Literal["converged", "diverged", "stalled"]

# The limit on the norm of the last step. The information is evaluated before that step.
STEP_TOLERANCE = 2e-8
_MAX_ITERATIONS = 200
# The initial radius of the trust region, and its factor after a rejected or a truncated step.
_INITIAL_RADIUS, _RADIUS_FACTOR = 10.0, 4.0
# A step may exceed the radius by this factor, which saves factorizations.
_RADIUS_SLACK = 1.25
# Relative rounding error of a log-likelihood, and of an information matrix.
_LOG_LIKELIHOOD_ROUNDING, _INFORMATION_ROUNDING = 1e-13, 1e-15
# An approximate information matrix is abandoned unless steps shrink by this factor.
_MAX_APPROXIMATE_CONTRACTION = 0.3
# Divergence is a number of consecutive steps that shrink by less than a factor, although their
# Newton decrement, in units of one row's weight, is negligible.
_DIVERGENT_STEP_COUNT, _MIN_DIVERGENT_CONTRACTION, _NEGLIGIBLE_DECREMENT = 3, 0.5, 1e-10
# Such steps are rounding error if they change no linear predictor by more than this.
_MAX_ROUNDING_CHANGE = 1e-4
# A linear predictor with a larger variance, in units of one row's weight, is not determined.
_MAX_PREDICTOR_VARIANCE = 1e13


class Derivatives(NamedTuple):
    """A log-likelihood, its gradient (q,) and, if requested, minus its Hessian (q, q)."""

    log_likelihood: float
    score: Array
    information: Array | None


class NewtonResult(NamedTuple):
    """The final state of an iteration. If it diverged, `step` is the direction of divergence."""

    status: NewtonStatus
    parameters: Array
    log_likelihood: float
    information: Array
    step: Array
    iteration_count: int


class _Step(NamedTuple):
    """A step, its inner product with the score, and whether the information was damped."""

    vector: Array
    decrement: float
    is_damped: bool


@dataclass(frozen=True)
class ConcaveNewton:
    """The maximizer of a log-likelihood on `row_count` rows whose weights sum to `total_weight`.

    `compute_derivatives(parameters, needs_information)` returns a log-likelihood that is not finite
    at an infeasible point. Unless `needs_information`, the result may hold an approximate matrix.
    """

    compute_derivatives: Callable[[Array, bool], Derivatives]
    row_count: int
    total_weight: float
    tolerance: float = STEP_TOLERANCE
    max_iterations: int = _MAX_ITERATIONS
    needs_information: bool = True

    def maximize_likelihood(self, start: Array, information: Array | None = None) -> NewtonResult:
        """Iterate from `start`, with BFGS updates of `information` while steps shrink quickly."""
        parameters, current = start, self.compute_derivatives(start, information is None)
        may_approximate = information is not None
        status: NewtonStatus = "stalled"
        information = current.information if information is None else information
        if information is None or not math.isfinite(current.log_likelihood):
            return NewtonResult("stalled", start, -math.inf, np.eye(len(start)), 0 * start, 0)
        radius, previous_size, divergent_count = _INITIAL_RADIUS, math.inf, 0
        mean_weight = self.total_weight / self.row_count
        for iteration in range(1, self.max_iterations + 1):
            step = _solve_trust_region(information, current.score, radius)
            step_norm = float(np.linalg.norm(step.vector))
            size = max(step_norm, math.sqrt(step.decrement / self.total_weight))
            contraction = size / previous_size
            is_exact = current.information is not None
            is_fast = contraction < _MAX_APPROXIMATE_CONTRACTION and not step.is_damped
            is_flat = is_exact and step.decrement <= _NEGLIGIBLE_DECREMENT * mean_weight
            is_flat &= step.is_damped or contraction > _MIN_DIVERGENT_CONTRACTION
            is_rounding = is_flat and size * math.sqrt(self.row_count) <= _MAX_ROUNDING_CHANGE
            is_reliable = is_exact or (not self.needs_information and is_fast and iteration > 1)
            if is_reliable and not step.is_damped and (size <= self.tolerance or is_rounding):
                result = NewtonResult(
                    "converged",
                    parameters + step.vector,
                    current.log_likelihood + step.decrement / 2,
                    information,
                    step.vector,
                    iteration,
                )
                return self._check_curvature(result) if is_exact else result
            divergent_count = divergent_count + 1 if is_flat else 0
            if divergent_count == _DIVERGENT_STEP_COUNT:
                status = "diverged"
                break
            may_approximate &= is_fast
            is_last = self.needs_information and size * (contraction or 1) <= self.tolerance
            trial = self.compute_derivatives(
                parameters + step.vector, is_last or not may_approximate
            )
            rounding = _LOG_LIKELIHOOD_ROUNDING * (abs(current.log_likelihood) + self.total_weight)
            if not trial.log_likelihood >= current.log_likelihood - rounding:
                radius = step_norm / _RADIUS_FACTOR
                continue
            if trial.information is None:
                information = _update_bfgs(information, step.vector, current.score - trial.score)
            else:
                information = trial.information
            parameters, current = parameters + step.vector, trial
            previous_size, radius = size or math.inf, max(radius, _RADIUS_FACTOR * step_norm)
        return NewtonResult(
            status, parameters, current.log_likelihood, information, step.vector, iteration
        )

    def _check_curvature(self, result: NewtonResult) -> NewtonResult:
        """Return `result`, as diverged if its score vanished because probabilities rounded to 1."""
        whitening = invert_information_factor(result.information)
        variances = np.square(whitening).sum(axis=1)
        if variances.max(initial=0.0) * self.total_weight <= _MAX_PREDICTOR_VARIANCE:
            return result
        return result._replace(status="diverged", step=whitening @ whitening[variances.argmax()])


def invert_information_factor(information: Array) -> Array:
    """Return W, shape (q, q), for which W W' is the inverse of the positive definite argument."""
    return invert_upper(lapack.dpotrf(information)[0]) if information.size else information


def _solve_trust_region(information: Array, score: Array, radius: float) -> _Step:
    """Maximize the quadratic approximation within `radius`, by Moré and Sorensen's iteration."""
    damping, order = 0.0, len(score)
    if not order:
        return _Step(score, 0.0, False)
    while True:
        damped = information + damping * np.eye(order) if damping else information
        factor, error_code = lapack.dpotrf(damped)
        if not error_code:
            whitened = solve_upper(factor, score, transposed=True)
            step = solve_upper(factor, whitened)
            norm = math.hypot(*step.tolist())
            if norm <= _RADIUS_SLACK * radius:
                return _Step(step, float(whitened @ whitened), damping > 0)
            if math.isfinite(norm):
                slope = math.hypot(*solve_upper(factor, step / norm, transposed=True).tolist())
                damping += (norm / radius - 1) / slope / slope
        # The floor guarantees progress if the matrix is singular up to rounding error.
        floor = _INFORMATION_ROUNDING * float(information.trace() + np.abs(score).sum())
        damping = max(2 * damping if error_code else damping, floor, np.finfo(float).tiny)


def _update_bfgs(information: Array, step: Array, score_decrease: Array) -> Array:
    """Return the BFGS update of `information`, unless rounding makes the curvature negative."""
    curvature, product = float(step @ score_decrease), information @ step
    if not (curvature > 0 and step @ product > 0):
        return information
    removed = np.outer(product, product / (step @ product))
    return np.asarray(information + np.outer(score_decrease, score_decrease / curvature) - removed)
