"""Derivatives of design columns by finite differences.

A column may have a jump or a kink exactly at the requested point, as in a design centred on a
threshold, so a parabola is fitted to three points on one side of it. The step is adaptive: log(x)
near zero needs a step far below the standard deviation of the data.
"""

from collections.abc import Callable

import numpy as np

from formreg.numerics.arrays import Array

# The initial step is relative to the covariate's standard deviation.
_INITIAL_STEP, _STEP_DIVISOR, _MAX_REFINEMENTS = 2.0**-9, 16.0, 9
# Relative differences between the estimates of consecutive steps at which an estimate is usable,
# and at which it has converged. The error of the shorter step is about 1/256 of the difference.
_ACCEPTANCE_TOLERANCE, _CONVERGENCE_TOLERANCE = 1e-2, 1e-6
# Rounding error of a derivative, relative to the column's magnitude per standard deviation.
_DERIVATIVE_ROUNDING = 1e-7
# Relative rounding errors of a column's value and of the covariate.
_VALUE_ROUNDING, _COVARIATE_ROUNDING = 1e-12, 1e-14
# Offset of a probe point just past any jump, relative to the standard deviation and to the point.
_PROBE_SCALE_OFFSET, _PROBE_RELATIVE_OFFSET = 2.0**-36, 2.0**-44
# The longer of two central steps, relative to the standard deviation, and the ratio of the two.
_CENTRAL_STEP, _CENTRAL_STEP_DIVISOR = 2.0**-12, 4.0

type Evaluator = Callable[[Array], tuple[Array, Array]]
type RowEvaluator = Callable[[Array | slice, Array], Array]


def compute_numerical_derivatives(
    evaluate: Evaluator, points: Array, scale: float, upper_bound: float, magnitudes: Array
) -> Array:
    """Return the derivatives, shape (n, p), of p columns at `points`, shape (n,).

    `evaluate` maps m points to those points as rounded in storage, shape (m,), and the columns'
    values, shape (m, p). `scale` is the covariate's standard deviation, and `magnitudes`, shape
    (p,), are typical absolute values of the columns. Derivatives are from the right, except near
    `upper_bound`, and are NaN where the estimates do not converge.
    """
    step = _INITIAL_STEP * scale
    directions = np.where(points + 3 * step > upper_bound, -1.0, 1.0)
    probe_offsets = directions * np.maximum(
        _PROBE_SCALE_OFFSET * scale, _PROBE_RELATIVE_OFFSET * np.abs(points)
    )
    previous, absolute_values, _ = _fit_parabolas(
        evaluate, points, directions * step, probe_offsets
    )
    value_scales = absolute_values + magnitudes
    rounding = _DERIVATIVE_ROUNDING * value_scales / scale
    is_pending = ~np.isnan(previous)
    derivatives, best_change = np.full(previous.shape, np.nan), np.full(previous.shape, np.inf)
    for _ in range(_MAX_REFINEMENTS):
        step /= _STEP_DIVISOR
        current, _, probe_error = _fit_parabolas(evaluate, points, directions * step, probe_offsets)
        change, previous = np.abs(current - previous), current
        is_better = is_pending & (change < best_change)
        is_better &= change <= _ACCEPTANCE_TOLERANCE * np.abs(current) + rounding
        # Steps that all pass over a kink agree with each other, but not with the probe point.
        noise = _VALUE_ROUNDING * value_scales
        noise += _COVARIATE_ROUNDING * np.abs(points[:, None] * current)
        tolerance = _CONVERGENCE_TOLERANCE * np.abs(current)
        is_better &= probe_error <= (10 * change + tolerance) * step + noise
        derivatives[is_better], best_change[is_better] = current[is_better], change[is_better]
        # Once the change grows again, shorter steps only add rounding error.
        is_pending &= np.where(is_better, change > tolerance, np.isinf(best_change))
        if not is_pending.any():
            break
    return derivatives


@np.errstate(divide="ignore", invalid="ignore")
def _fit_parabolas(
    evaluate: Evaluator, points: Array, steps: Array, probe_offsets: Array
) -> tuple[Array, Array, Array]:
    """Interpolate each column at 1, 2 and 3 `steps` from each of `points`.

    Return three arrays of shape (n, p): the parabolas' derivatives at `points`, the absolute
    values at the first node, and the absolute errors at `points + probe_offsets`.
    """
    requested = points + np.vstack([np.outer([1, 2, 3], steps), probe_offsets])
    nodes, values = evaluate(requested.ravel())
    offsets = (nodes.reshape(4, -1) - points)[..., None]
    values = values.reshape(4, len(points), -1)
    # Newton's divided differences.
    near_slope, far_slope = np.diff(values[:3], axis=0) / np.diff(offsets[:3], axis=0)
    curvature = (far_slope - near_slope) / (offsets[2] - offsets[0])
    probe_slope = near_slope + curvature * (offsets[3] - offsets[1])
    expected = values[0] + (offsets[3] - offsets[0]) * probe_slope
    derivatives = near_slope - curvature * (offsets[0] + offsets[1])
    return derivatives, np.abs(values[0]), np.abs(expected - values[3])


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def compute_row_derivatives(evaluate: RowEvaluator, points: Array, scale: float) -> Array:
    """Return the derivatives, shape (p, n), of p columns at `points`, shape (n,).

    `evaluate(rows, trial_points)` returns the columns, shape (p, m), of the m selected `rows`.
    `scale` is the covariate's standard deviation. Central differences serve the rows in which two
    steps agree, so a kink exactly at a point gives the mean of its two slopes. Rows near a jump, a
    kink or the end of the domain use `compute_numerical_derivatives`. The derivative at a missing
    point is 0.
    """
    step = _CENTRAL_STEP * scale
    derivatives, errors, values = _compute_central_differences(evaluate, slice(None), points, step)
    absolute_values, is_missing = np.abs(values), np.isnan(points)
    derivatives[:, is_missing] = 0.0
    is_converged = (errors <= absolute_values * (_COVARIATE_ROUNDING / step)).all(axis=0)
    rows = np.flatnonzero(~(is_converged | is_missing))
    if rows.size:
        # Near zero, a logarithm or a power needs a step that is relative to the point.
        steps = _CENTRAL_STEP * np.minimum(np.abs(points[rows]), scale / _STEP_DIVISOR)
        estimates, errors, _ = _compute_central_differences(evaluate, rows, points[rows], steps)
        derivatives[:, rows] = estimates
        rows = rows[~(errors <= 0).all(axis=0)]
    if rows.size:

        def evaluate_rows(trial_points: Array) -> tuple[Array, Array]:
            return trial_points, evaluate(np.resize(rows, len(trial_points)), trial_points).T

        magnitudes = np.median(np.nan_to_num(absolute_values), axis=1)
        right, left = (
            compute_numerical_derivatives(evaluate_rows, points[rows], scale, bound, magnitudes)
            for bound in (np.inf, -np.inf)
        )
        # fmin and fmax ignore a side that is NaN.
        derivatives[:, rows] = (np.fmin(left, right) + np.fmax(left, right)).T / 2
    return derivatives


def _compute_central_differences(
    evaluate: RowEvaluator, rows: Array | slice, points: Array, steps: Array | float
) -> tuple[Array, Array, Array]:
    """Differentiate `rows` at their `points`, by Richardson extrapolation from two central steps.

    Return three arrays of shape (p, m): the derivatives, the amount by which the two estimates
    differ beyond the convergence tolerance, and the values near the points.
    """
    estimates = []
    for offsets in (steps, steps / _CENTRAL_STEP_DIVISOR):
        lower, upper = points - offsets, points + offsets
        values = evaluate(rows, upper)
        estimates.append((values - evaluate(rows, lower)) / (upper - lower))
    change = estimates[1] - estimates[0]
    derivatives = estimates[1] + change / (_CENTRAL_STEP_DIVISOR**2 - 1)
    return derivatives, np.abs(change) - _CONVERGENCE_TOLERANCE * np.abs(derivatives), values
