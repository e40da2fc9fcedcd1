"""The elastic-net path with many indicator columns, in time linear in their number.

After the rows of each level are reduced to their mean, an indicator column has a single nonzero
entry. Given the k other coefficients, its own is then a soft threshold of one residual. Eliminating
it leaves a Huber-type loss in the k coefficients, which is convex and piecewise quadratic. A
proximal Newton method minimises that loss for several problems at once. As in the other
elastic-net solvers, "gradient" means the direction of descent.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from formreg.errors import FitError
from formreg.numerics.arrays import Array, compute_r_factor, solve_cholesky
from formreg.numerics.solvers.block_pivoting import ENTRY_TOLERANCE, BlockPivotingSolver

_MAX_ITERATIONS = 1000
# Tolerance of the KKT conditions, relative to the norms of the column and the response.
_KKT_TOLERANCE = 1e-11
# The rounding error of the gradient per unit of |b|₁, which is large for nearly collinear columns.
_GRADIENT_ROUNDING = 2e-15
# Added to the Hessian's diagonal, relative to each column's variance: always, and after a step has
# failed. The Hessian is singular if a column is constant within levels whose indicators are active.
_MIN_DAMPING, _RETRY_DAMPING = 1e-13, 1e-8
# In the first iterations at a penalty, a short step may pass the line minimum by this fraction of
# the initial slope. Later iterations never pass it, so the objective decreases.
_INEXACT_ITERATIONS, _SLOPE_TOLERANCE = 3, 0.2
_MAX_LINE_SEARCH_ITERATIONS = 200
# A change of the residuals below this fraction of the response's norm needs no line search.
_NEGLIGIBLE_CHANGE = 1e-13


@dataclass(frozen=True, eq=False)
class IndicatorProblem:
    """The loss |y - z'b - indicator_values * c|² / 2, with one coefficient in c for each row.

    `z` has shape (k, m). Its first row is the unpenalized intercept, of unit norm, and the others
    and `y` are orthogonal to that. `indicator_values`, shape (m,), is 0 in a row with no indicator.
    """

    z: Array
    y: Array
    indicator_values: Array

    def compute_variances(self) -> Array:
        """Return the variance of each penalized column."""
        indicator_variances = self.indicator_values**2 * (1 - self.z[0] ** 2)
        return np.concatenate([np.vecdot(self.z[1:], self.z[1:]), indicator_variances])

    def compute_max_gradient(self) -> float:
        """Return the smallest L1 penalty at which every penalized coefficient is zero."""
        gradient = np.concatenate([self.z[1:] @ self.y, self.indicator_values * self.y])
        return float(np.abs(gradient).max())

    def solve_indicators(self, path: Array, penalties: Array, l1_ratio: float) -> Array:
        """Return c, shape (len(penalties), m), for the coefficients b in the rows of `path`."""
        residuals = self.y - path @ self.z
        return _threshold_residuals(residuals, self.indicator_values, penalties[:, None], l1_ratio)


def _threshold_residuals(
    residuals: Array, indicator_values: Array, penalty: Array | float, l1_ratio: float
) -> Array:
    """Return the indicators' coefficients, given the `residuals` of the other columns."""
    l1, gradients = l1_ratio * penalty, residuals * indicator_values
    excesses = gradients - gradients.clip(-l1, l1)
    # A column that enters exactly at a grid penalty gets a rounding error in place of zero.
    excesses *= np.abs(excesses) > _KKT_TOLERANCE * l1
    excesses /= indicator_values**2 + (indicator_values == 0) + (1 - l1_ratio) * penalty
    return np.asarray(excesses + 0.0)


@dataclass(frozen=True, eq=False)
class _HuberLoss:
    """The loss of residuals, shape (..., m), that remains when the indicators are eliminated.

    Its curvature is 1 up to `thresholds`, and `tail_curvatures` beyond, where None means zero.
    """

    thresholds: Array
    tail_curvatures: Array | None

    @classmethod
    def from_penalties(cls, indicator_values: Array, l1: float, l2: float) -> _HuberLoss:
        """Return the loss for the penalties `l1` and `l2` on each indicator's coefficient."""
        with np.errstate(divide="ignore", over="ignore"):
            thresholds = l1 / indicator_values if l1 else np.zeros(indicator_values.shape)
        return cls(thresholds, l2 / (indicator_values**2 + l2) if l2 else None)

    def select_problem(self, index: int) -> _HuberLoss:
        """Return the loss of the problem `index` of a batch."""
        tails = self.tail_curvatures
        return _HuberLoss(self.thresholds[index], None if tails is None else tails[index])

    def compute_scores(self, residuals: Array) -> Array:
        """Return the first derivatives, which are the residuals of the complete model."""
        scores: Array = np.minimum(residuals, self.thresholds)
        np.maximum(scores, -self.thresholds, out=scores)
        if self.tail_curvatures is not None:
            scores += self.tail_curvatures * (residuals - scores)
        return scores

    def compute_curvatures(self, residuals: Array) -> Array:
        """Return the second derivatives, as booleans if they are all 0 or 1."""
        is_central: Array = np.abs(residuals) <= self.thresholds
        tails = self.tail_curvatures
        return is_central if tails is None else np.where(is_central, 1.0, tails)


class IndicatorSolver:
    """A solver for the f `problems`, which have the same shape."""

    def __init__(self, problems: Sequence[IndicatorProblem], l1_ratio: float) -> None:
        self._l1_ratio = l1_ratio
        self._z = np.array([problem.z for problem in problems])
        self._y = np.array([problem.y for problem in problems])
        self._indicator_values = np.array([problem.indicator_values for problem in problems])
        self._variances = np.vecdot(self._z, self._z)
        self._response_norms = np.sqrt(np.vecdot(self._y, self._y))
        self._is_penalized = np.ones(self._variances.shape)
        self._is_penalized[:, 0] = 0.0
        # The Hessians are those for `_curvatures`, and are updated for the rows that change.
        self._curvatures = np.ones(self._y.shape, bool if l1_ratio == 1 else float)
        self._hessians = self._z @ self._z.mT

    def solve_paths(self, penalties: Array) -> Array:
        """Return b, shape (f, len(penalties), k), at the positive and decreasing `penalties`."""
        paths = np.zeros((len(penalties), *self._variances.shape))
        grid = penalties.tolist()
        for index, penalty in enumerate(grid):
            start = paths[index - 1]
            if index > 1:
                # While the active set is unchanged, the lasso is linear in the penalty.
                ratio = min((penalty - grid[index - 1]) / (grid[index - 1] - grid[index - 2]), 1.0)
                extrapolated = start + ratio * (start - paths[index - 2])
                start = extrapolated * (extrapolated * start > 0)
            paths[index] = self._solve_at_penalty(start, penalty)
        return paths.swapaxes(0, 1)

    def solve_for_responses(
        self, responses: Array, coefficients: Array, penalty: float
    ) -> tuple[Array, Array]:
        """Replace each `y` by its row of `responses`, shape (f, m), and return the optimal b and c.

        The iteration starts at b = `coefficients`, shape (f, k). The intercept does not have to be
        orthogonal to the other columns.
        """
        self._y = responses
        self._response_norms = np.sqrt(np.vecdot(self._y, self._y))
        solution = self._solve_at_penalty(coefficients, penalty)
        residuals = self._y - np.vecmat(solution, self._z)
        values = self._indicator_values
        return solution, _threshold_residuals(residuals, values, penalty, self._l1_ratio)

    def refine_solution(self, coefficients: Array, penalty: float) -> Array:
        """Correct the `coefficients`, shape (k,), of a single problem by a Newton step with QR.

        This recovers the digits that cross-products lose on collinear columns.
        """
        loss, l1, l2 = self._split_penalty(penalty)
        start = coefficients[None]
        residuals = self._y - np.vecmat(start, self._z)
        active = np.flatnonzero((start != 0) | (self._is_penalized == 0))
        z = self._z[0, active]
        data_rows = z * np.sqrt(loss.compute_curvatures(residuals), dtype=float)
        r = compute_r_factor(np.concatenate([data_rows.T, np.diag(np.sqrt(l2[0, active]))]))
        penalty_gradient = (l1 * np.sign(start) + l2 * start)[0, active]
        refined = start.copy()
        with np.errstate(all="ignore"):
            gradient = z @ loss.compute_scores(residuals)[0]
            refined[0, active] += solve_cholesky(r, gradient - penalty_gradient)
            scores = loss.compute_scores(self._y - np.vecmat(refined, self._z))
            is_optimal = self._test_kkt_conditions(refined, np.matvec(self._z, scores), l1, l2)
            # A long step is in the null space of dependent columns.
            is_short = np.abs(refined - start).sum() <= np.abs(start).sum()
        return refined[0] if is_optimal[0] and is_short else coefficients

    def _split_penalty(self, penalty: float) -> tuple[_HuberLoss, Array, Array]:
        """Return the loss at `penalty`, and the L1 and L2 penalties of b, each of shape (f, k)."""
        l1, l2 = self._l1_ratio * penalty, (1 - self._l1_ratio) * penalty
        loss = _HuberLoss.from_penalties(self._indicator_values, l1, l2)
        return loss, l1 * self._is_penalized, l2 * self._is_penalized

    def _test_kkt_conditions(
        self, coefficients: Array, gradients: Array, l1: Array, l2: Array
    ) -> Array:
        """Return a mask, shape (f,), of the problems for which `coefficients` are optimal."""
        violations = np.abs(gradients - l1 * np.sign(coefficients) - l2 * coefficients)
        violations -= (1 + 2 * ENTRY_TOLERANCE) * l1 * (coefficients == 0)
        norms = np.sqrt(self._variances)
        tolerances = _KKT_TOLERANCE * self._response_norms
        tolerances += _GRADIENT_ROUNDING * np.vecdot(np.abs(coefficients), norms)
        return np.asarray((violations <= tolerances[:, None] * norms).all(axis=1))

    def _update_hessians(self, curvatures: Array) -> None:
        """Make the Hessians those for the rows' `curvatures`, shape (f, m)."""
        for index, is_changed in enumerate(curvatures != self._curvatures):
            if (rows := is_changed.nonzero()[0]).size:
                z = self._z[index].take(rows, 1)
                new, old = curvatures[index].take(rows), self._curvatures[index].take(rows)
                self._hessians[index] += np.dot(z * np.subtract(new, old, dtype=float), z.T)
        self._curvatures = curvatures

    def _solve_at_penalty(self, coefficients: Array, penalty: float) -> Array:
        """Return the optimum at `penalty`, from the start `coefficients`, shape (f, k)."""
        loss, l1, l2 = self._split_penalty(penalty)
        residuals = self._y - np.vecmat(coefficients, self._z)
        scores = loss.compute_scores(residuals)
        dampings = np.full((len(coefficients), 1), _MIN_DAMPING)
        for iteration in range(_MAX_ITERATIONS):
            gradients = np.matvec(self._z, scores)
            is_pending = ~self._test_kkt_conditions(coefficients, gradients, l1, l2)
            if not is_pending.any():
                return coefficients
            self._update_hessians(loss.compute_curvatures(residuals))
            hessians = self._hessians.copy()
            np.einsum("nii->ni", hessians)[:] += dampings * self._variances
            solver = BlockPivotingSolver(hessians)
            steps, _ = solver.solve_penalized_steps(gradients, coefficients, l1, l2)

            # Along a step, the L1 term is bounded by its chord, which keeps the slope continuous.
            penalty_slopes = compute_l1_changes(coefficients, steps, l1)
            penalty_slopes += np.vecdot(l2 * coefficients, steps)
            penalty_curvatures = np.vecdot(l2 * steps, steps)
            start_slopes = penalty_slopes - np.vecdot(gradients, steps)
            changes = np.vecmat(steps, self._z)
            change_norms = np.sqrt(np.vecdot(changes, changes))
            # Rounding error dominates the slopes along a step that barely changes the residuals.
            needs_search = ~(change_norms <= _NEGLIGIBLE_CHANGE * self._response_norms)
            is_moving = is_pending & ((start_slopes < 0) | ~needs_search)
            dampings = np.where(
                (is_pending & ~is_moving)[:, None],
                np.maximum(100 * dampings, _RETRY_DAMPING),
                np.maximum(dampings / 10, _MIN_DAMPING),
            )
            steps[~is_moving], changes[~is_moving] = 0.0, 0.0

            new_residuals = residuals - changes
            scores = loss.compute_scores(new_residuals)
            end_slopes = penalty_slopes + penalty_curvatures - np.vecdot(scores, changes)
            is_short = change_norms <= self._response_norms
            may_overshoot = is_short & (iteration < _INEXACT_ITERATIONS)
            tolerance = _SLOPE_TOLERANCE * may_overshoot + _KKT_TOLERANCE
            needs_search &= is_moving & (end_slopes > -tolerance * start_slopes)
            for index in np.flatnonzero(needs_search).tolist():
                problem_loss = loss.select_problem(index)
                compute_slope = partial(
                    _compute_line_slope,
                    problem_loss,
                    residuals[index],
                    changes[index],
                    (penalty_slopes[index], penalty_curvatures[index]),
                )
                size = _search_line(compute_slope, start_slopes[index], end_slopes[index])
                steps[index] *= size
                new_residuals[index] = residuals[index] - size * changes[index]
                scores[index] = problem_loss.compute_scores(new_residuals[index])
            coefficients, residuals = coefficients + steps, new_residuals
        raise FitError(
            f"the proximal Newton solver did not converge after {_MAX_ITERATIONS:,} iterations "
            f"(penalty {penalty:g}). Use a larger penalty, or remove collinear terms."
        )


def compute_l1_changes(coefficients: Array, steps: Array, l1: Array) -> Array:
    """Return the change of each problem's L1 term, without cancellation where no sign changes."""
    signs = np.sign(coefficients + steps)
    return np.asarray(np.vecdot(l1, signs * steps + (signs * coefficients - np.abs(coefficients))))


def _compute_line_slope(
    loss: _HuberLoss,
    residuals: Array,
    change: Array,
    penalty_derivatives: tuple[float, float],
    size: float,
) -> float:
    """Return the objective's slope after `size` times a step that subtracts `change`."""
    slope, curvature = penalty_derivatives
    return slope + size * curvature - float(loss.compute_scores(residuals - size * change) @ change)


def _search_line(
    compute_slope: Callable[[float], float], start_slope: float, end_slope: float
) -> float:
    """Return a step size from 0 to 1 that is just short of the minimum, by the Illinois method."""
    sizes, slopes, last_side = [0.0, 1.0], [start_slope, end_slope], -1
    for _ in range(_MAX_LINE_SEARCH_ITERATIONS):
        size = (sizes[0] * slopes[1] - sizes[1] * slopes[0]) / (slopes[1] - slopes[0])
        slope = compute_slope(size)
        if _SLOPE_TOLERANCE * start_slope <= slope <= -_KKT_TOLERANCE * start_slope:
            return size
        side = int(slope > 0)
        sizes[side], slopes[side] = size, slope
        if side == last_side:
            slopes[1 - side] /= 2
        last_side = side
    return sizes[0]
