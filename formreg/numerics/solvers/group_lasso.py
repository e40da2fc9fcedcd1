"""The group-lasso path, for groups of orthonormal columns.

The objective is |y - z'b|² / 2 + penalty * sum(sqrt(size_g) * |b_g|₂). If the Gram matrix is well
conditioned, accelerated proximal gradient descent solves all penalties at once by matrix products.
Otherwise an active-set Newton method solves them in sequence. Either way, every solution satisfies
the KKT conditions. As in the elastic-net solvers, "gradient" means z (y - z'b).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from formreg.errors import FitError
from formreg.numerics.arrays import Array, solve_cholesky
from formreg.numerics.solvers.objectives import GramObjective, QuadraticObjective, ResidualObjective

# Tolerance of the KKT conditions, relative to the norm of the response.
_KKT_TOLERANCE = 1e-11
# The rounding error of the gradient per unit of |b|₁, which is large for nearly collinear groups.
_GRADIENT_ROUNDING = 2e-15
# Proximal gradient descent needs about 25 * sqrt(condition number) iterations. Above this condition
# number, Newton's method is faster.
_MAX_CONDITION_NUMBER = 2000
_MAX_ITERATIONS_PER_ROOT_CONDITION = 40
_KKT_CHECK_INTERVAL = 8
_MAX_NEWTON_ITERATIONS = 2000
_MAX_STEP_HALVINGS = 60
# Added to the Hessian's diagonal. With dependent groups it gives a long step in the null space,
# which ends when a group reaches zero.
_DAMPING = 1e-12
# A Hessian factor is reused while each step reduces the KKT residual by at least this factor.
_MIN_CONTRACTION = 0.15


@dataclass(frozen=True, eq=False)
class GroupPartition:
    """A partition of p columns into consecutive groups of positive `sizes`, shape (g,)."""

    sizes: Array

    @cached_property
    def starts(self) -> Array:
        """The index of each group's first column."""
        return np.asarray(self.sizes.cumsum() - self.sizes)

    @cached_property
    def weights(self) -> Array:
        """The penalty factor of each group, which is the square root of its size."""
        return np.asarray(np.sqrt(self.sizes))

    def sum_by_group(self, values: Array) -> Array:
        """Sum `values`, shape (p, ...), within groups, to shape (g, ...)."""
        if len(values) == len(self.sizes):
            return values
        return np.asarray(np.add.reduceat(values, self.starts))

    def compute_norms(self, values: Array) -> Array:
        """Return the Euclidean norm, shape (g, ...), of each group of `values`, shape (p, ...)."""
        return np.asarray(np.sqrt(self.sum_by_group(values * values)))

    def repeat_by_column(self, values: Array) -> Array:
        """Expand `values`, shape (g, ...), to shape (p, ...)."""
        return values.repeat(self.sizes, axis=0)


@dataclass(frozen=True, eq=False)
class GroupedProblem:
    """The columns `z`, shape (p, m), and the response `y`, shape (m,).

    Within each of the `groups`, the rows of `z` are orthonormal.
    """

    z: Array
    y: Array
    groups: GroupPartition

    def compute_variances(self) -> Array:
        """Return the mean square of each column, which is 1."""
        return np.ones(len(self.z))

    def compute_max_gradient(self) -> float:
        """Return the smallest penalty at which every coefficient is zero."""
        norms = self.groups.compute_norms(self.z @ self.y)
        return float((norms / self.groups.weights).max(initial=0.0))


def solve_group_lasso_path(problem: GroupedProblem, penalties: Array) -> Array:
    """Return the coefficients, shape (k, p), at the k decreasing `penalties`."""
    path = np.zeros((len(penalties), len(problem.z)))
    response_norm = math.sqrt(problem.y @ problem.y)
    if not (response_norm and len(problem.z)):
        return path
    # At unit scale, the tolerances are absolute, and no square overflows.
    problem = GroupedProblem(problem.z, problem.y / response_norm, problem.groups)
    penalties = np.minimum(penalties, response_norm) / response_norm
    is_solved = penalties == 0
    if is_solved.any():
        path[is_solved] = np.linalg.lstsq(problem.z.T, problem.y, rcond=_KKT_TOLERANCE)[0]
    objective: QuadraticObjective
    if len(problem.z) <= len(problem.y):
        objective, count = GramObjective(problem), np.count_nonzero(penalties)
        gram, zy = objective.get_normal_equations()
        thresholds = np.outer(problem.groups.weights, penalties[:count])
        path[:count], is_solved[:count] = _run_proximal_gradient(
            gram, zy, problem.groups, thresholds
        )
    else:
        objective = ResidualObjective(problem, np.arange(len(problem.z)))
    solver = _NewtonSolver(objective, problem.groups)
    for index in np.flatnonzero(~is_solved).tolist():
        start = _extrapolate_path(problem.groups, path[:index], penalties[: index + 1])
        path[index] = solver.solve_at_penalty(start, float(penalties[index]))
    return path * response_norm


def _extrapolate_path(groups: GroupPartition, path: Array, penalties: Array) -> Array:
    """Return a start for the last of `penalties`, given the solutions `path` at the others."""
    if len(path) < 2 or penalties[-2] == penalties[-3]:
        return path[-1].copy() if len(path) else np.zeros(path.shape[1])
    ratio = min((penalties[-1] - penalties[-2]) / (penalties[-2] - penalties[-3]), 1.0)
    start = path[-1] + ratio * (path[-1] - path[-2])
    return np.asarray(start * groups.repeat_by_column(groups.sum_by_group(start * path[-1]) > 0))


def _compute_kkt_residuals(
    groups: GroupPartition, coefficients: Array, gradient: Array, thresholds: Array
) -> Array:
    """Return the distance of each group's `gradient` from the subdifferential of its penalty.

    `coefficients` and `gradient` have shape (p, ...). `thresholds`, the penalty times each group's
    weight, and the result have shape (g, ...).
    """
    norms = groups.compute_norms(coefficients)
    is_zero = norms == 0
    penalty_gradient = coefficients * groups.repeat_by_column(thresholds / (norms + is_zero))
    return np.asarray(groups.compute_norms(gradient - penalty_gradient) - thresholds * is_zero)


def _run_proximal_gradient(
    gram: Array, zy: Array, groups: GroupPartition, thresholds: Array
) -> tuple[Array, Array]:
    """Return coefficients, shape (k, p), and a mask of those that satisfy the KKT conditions.

    `thresholds` has shape (g, k). The momentum is Nesterov's for a strongly convex objective.
    """
    path = np.zeros((len(zy), thresholds.shape[1]))
    is_solved = np.zeros(thresholds.shape[1], dtype=bool)
    min_eigenvalue, max_eigenvalue = np.linalg.eigvalsh(gram)[[0, -1]].tolist()
    if max_eigenvalue > _MAX_CONDITION_NUMBER * min_eigenvalue:
        return path.T, is_solved
    root_condition = math.sqrt(max_eigenvalue / min_eigenvalue)
    momentum = (root_condition - 1) / (root_condition + 1)
    iteration_matrix = np.eye(len(zy)) - gram / max_eigenvalue
    offset = zy[:, None] / max_eigenvalue
    pending = np.arange(len(is_solved))
    current = extrapolated = path.copy()
    max_iterations = _MAX_ITERATIONS_PER_ROOT_CONDITION * root_condition
    for _ in range(math.ceil(max_iterations / _KKT_CHECK_INTERVAL)):
        radii = np.maximum(thresholds / max_eigenvalue, np.finfo(float).tiny)
        for _ in range(_KKT_CHECK_INTERVAL):
            previous, current = current, np.dot(iteration_matrix, extrapolated)
            current += offset
            norms = np.maximum(groups.compute_norms(current), radii)
            current *= groups.repeat_by_column(1 - radii / norms)
            extrapolated = current + momentum * (current - previous)
        # A group that enters exactly at a grid penalty gets a rounding error in place of zero.
        is_nonzero = groups.compute_norms(current) > _KKT_TOLERANCE / 2
        solutions = np.where(groups.repeat_by_column(is_nonzero), current, 0.0)
        gradients = zy[:, None] - np.dot(gram, solutions)
        residuals = _compute_kkt_residuals(groups, solutions, gradients, thresholds)
        is_pending = residuals.max(axis=0) > _KKT_TOLERANCE
        path[:, pending], is_solved[pending] = solutions, ~is_pending
        if not (pending := pending[is_pending]).size:
            break
        current, extrapolated, thresholds = (
            array.compress(is_pending, axis=1) for array in (current, extrapolated, thresholds)
        )
    return path.T, is_solved


class _ActiveGroups:
    """The groups of `partition` where `mask` is True, and their submatrix of the Gram matrix."""

    def __init__(self, objective: QuadraticObjective, partition: GroupPartition, mask: Array):
        self.mask, self.groups = mask, GroupPartition(partition.sizes[mask])
        self.columns = partition.repeat_by_column(mask).nonzero()[0]
        self.gram = objective.get_gram_block(self.columns, self.columns)
        self.hessian_factor: Array | None = None

    @cached_property
    def _block_indices(self) -> tuple[Array, Array]:
        """The row and column indices of the entries in the groups' diagonal blocks."""
        groups = self.groups
        row_blocks = GroupPartition(groups.repeat_by_column(groups.sizes))
        rows = row_blocks.repeat_by_column(np.arange(len(self.columns)))
        offsets = groups.repeat_by_column(groups.starts) - row_blocks.starts
        return rows, np.arange(len(rows)) + row_blocks.repeat_by_column(offsets)

    def factorize_hessian(self, directions: Array, curvatures: Array) -> Array:
        """Return the Cholesky factor of the Gram matrix plus the Hessian of the penalty.

        In each group that Hessian is `curvatures` times (I - dd'), for the unit vector d in
        `directions`. Both have one entry for each active column.
        """
        rows, columns = self._block_indices
        projections = (rows == columns) - directions[rows] * directions[columns]
        damping = _DAMPING * (1 + curvatures * (np.abs(directions) < 1))
        while True:
            hessian = self.gram.copy()
            hessian[rows, columns] += curvatures[rows] * projections
            hessian.ravel()[:: len(hessian) + 1] += damping
            factor, status = lapack.dpotrf(hessian.T, clean=0, overwrite_a=1)
            if not status:
                return np.asarray(factor)
            damping *= 100


class _NewtonSolver:
    """An active-set Newton method, in which every step decreases the objective.

    The objective is smooth in the nonzero groups. A group leaves when a step reverses its
    direction, and enters when its gradient exceeds its threshold.
    """

    def __init__(self, objective: QuadraticObjective, groups: GroupPartition) -> None:
        self._objective, self._groups = objective, groups
        self._active = _ActiveGroups(objective, groups, np.zeros(len(groups.sizes), dtype=bool))

    def solve_at_penalty(self, coefficients: Array, penalty: float) -> Array:
        """Move `coefficients`, shape (p,), in place to the optimum at `penalty`; return them."""
        groups, thresholds = self._groups, penalty * self._groups.weights
        allows_entry, previous_residual = True, math.inf
        for _ in range(_MAX_NEWTON_ITERATIONS):
            gradient = self._objective.compute_gradient(coefficients)
            residuals = _compute_kkt_residuals(groups, coefficients, gradient, thresholds)
            tolerance = _KKT_TOLERANCE + _GRADIENT_ROUNDING * np.abs(coefficients).sum()
            if (max_residual := residuals.max()) <= tolerance:
                return coefficients
            is_active = groups.compute_norms(coefficients) > 0
            active_residual = residuals.max(where=is_active, initial=0.0)
            # Waiting until an entering group has the largest residual avoids most false entries.
            is_entering = ~is_active & (residuals > max(active_residual, tolerance))
            if not (allows_entry or active_residual <= tolerance):
                is_entering[:] = False
            is_active |= is_entering
            if not np.array_equal(is_active, self._active.mask):
                self._active = _ActiveGroups(self._objective, groups, is_active)
            active = self._active
            if max_residual > _MIN_CONTRACTION * previous_residual or is_entering.any():
                active.hessian_factor = None
            previous_residual = max_residual
            values, gradient = coefficients[active.columns], gradient[active.columns]
            if is_entering.any():
                excesses = (residuals * is_entering)[is_active]
                step = self._compute_entering_step(gradient, excesses, thresholds[is_active])
                values, gradient = values + step, gradient - np.dot(active.gram, step)
            coefficients[active.columns], allows_entry = self._take_newton_step(
                values, gradient, thresholds[is_active]
            )
        raise FitError(
            f"the group lasso did not converge after {_MAX_NEWTON_ITERATIONS:,} Newton iterations "
            f"(KKT residual {max_residual:.1e}). Use a larger penalty, or remove collinear terms."
        )

    def _compute_entering_step(self, gradient: Array, excesses: Array, thresholds: Array) -> Array:
        """Return the exact line minimum along the soft-thresholded `gradient` of entering groups.

        `excesses` is the gradient's norm minus `thresholds` for those groups, and 0 for the others.
        """
        direction = gradient * self._active.groups.repeat_by_column(
            excesses / (excesses + thresholds)
        )
        squared_norm = excesses @ excesses
        curvature = max(direction @ self._active.gram @ direction, _DAMPING * squared_norm)
        return np.asarray(direction * (squared_norm / curvature))

    def _take_newton_step(
        self, values: Array, gradient: Array, thresholds: Array
    ) -> tuple[Array, bool]:
        """Return the active `values` after a damped Newton step, and whether it was a full step."""
        active, groups = self._active, self._active.groups
        norms = groups.compute_norms(values)
        directions = values / groups.repeat_by_column(norms)
        if active.hessian_factor is None:
            curvatures = groups.repeat_by_column(thresholds / norms)
            active.hessian_factor = active.factorize_hessian(directions, curvatures)
        residuals = gradient - groups.repeat_by_column(thresholds) * directions
        step = solve_cholesky(active.hessian_factor, residuals)
        # The reciprocal of the step size at which each group's direction reverses.
        reversal_rates = -groups.sum_by_group(directions * step) / norms
        max_rate = max(float(reversal_rates.max()), 1.0)
        rate = 1.0
        for _ in range(_MAX_STEP_HALVINGS):
            is_leaving = groups.repeat_by_column(reversal_rates >= rate)
            change = np.where(is_leaving, -values, step / rate)
            # The difference of norms in a form that does not cancel.
            norm_changes = groups.sum_by_group(change * (2 * values + change))
            norm_changes /= groups.compute_norms(values + change) + norms
            decrease = change @ (gradient - np.dot(active.gram, change) / 2)
            if decrease > thresholds @ norm_changes:
                return values + change, max_rate == 1 and rate == 1
            rate = max_rate if rate < max_rate else 2 * rate
        return values, False
