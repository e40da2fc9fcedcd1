"""The elastic-net path: by homotopy if there are few columns, and else by the active-set method.

The objective is |y - z'b|² / 2 + penalty * (l1_ratio |b|₁ + (1 - l1_ratio) |b|² / 2).
"""

import math

import numpy as np

from formreg.numerics.arrays import Array, compute_r_factor, solve_upper
from formreg.numerics.linalg.standardization import StandardizedProblem
from formreg.numerics.solvers.active_set import ActiveSetSolver
from formreg.numerics.solvers.homotopy import approximate_elastic_net_path, trace_lasso_path
from formreg.numerics.solvers.objectives import GramObjective, QuadraticObjective, ResidualObjective
from formreg.numerics.solvers.spectral import SpectralSolver

# With more columns than rows, this many penalties are solved between KKT checks of all columns.
_SCREENING_BATCH_SIZE = 12
# A column passes screening if its predicted gradient reaches this fraction of the L1 penalty.
_SCREENING_THRESHOLD = 0.8
# Up to these column counts, the homotopy is faster than the active-set method.
_MAX_LASSO_HOMOTOPY_COLUMNS, _MAX_ELASTIC_NET_HOMOTOPY_COLUMNS = 400, 60


def solve_elastic_net_path(
    problem: StandardizedProblem, penalties: Array, l1_ratio: float, start: Array | None = None
) -> Array:
    """Return the coefficients, shape (k, p), at the k decreasing `penalties`.

    `start`, shape (p,), is a warm start for the first penalty.
    """
    if l1_ratio == 0:
        return SpectralSolver(problem, penalties[-1]).solve_ridge(penalties)
    path = np.empty((len(penalties), len(problem.z)))
    positive_count = np.count_nonzero(penalties)
    if positive_count < len(penalties):
        path[positive_count:] = SpectralSolver(problem).solve_ridge(penalties[positive_count:])
    solver = ActiveSetSolver(problem, start)
    if len(problem.z) <= len(problem.y):
        _solve_path(solver, GramObjective(problem), penalties[:positive_count], l1_ratio, path)
    else:
        _solve_path_with_screening(solver, problem, penalties[:positive_count], l1_ratio, path)
    return path


def _solve_path(
    solver: ActiveSetSolver,
    objective: QuadraticObjective,
    penalties: Array,
    l1_ratio: float,
    out: Array,
) -> None:
    """Write the solution on the candidates of `objective` at each of `penalties` into `out`."""
    start = 0
    max_columns = (
        _MAX_LASSO_HOMOTOPY_COLUMNS if l1_ratio == 1 else _MAX_ELASTIC_NET_HOMOTOPY_COLUMNS
    )
    if len(penalties) > 1 and 0 < len(objective.candidates) <= max_columns:
        start = _solve_by_homotopy(solver, objective, penalties, l1_ratio, out)
    if start == len(penalties):
        return
    gradient = predicted_gradient = objective.compute_gradient(solver.coefficients)
    grid = [*penalties.tolist(), 0.0]
    for index in range(start, len(penalties)):
        previous_gradient, penalty = gradient, grid[index]
        gradient = solver.solve_at_penalty(
            objective, gradient, predicted_gradient, l1_ratio * penalty, (1 - l1_ratio) * penalty
        )
        out[index] = solver.coefficients
        # While the active set is unchanged, the gradient is about linear in the penalty.
        ratio = (grid[index + 1] - penalty) / (penalty - grid[index - 1]) if index > start else 0.0
        predicted_gradient = gradient + ratio * (gradient - previous_gradient)


def _solve_by_homotopy(
    solver: ActiveSetSolver,
    objective: QuadraticObjective,
    penalties: Array,
    l1_ratio: float,
    out: Array,
) -> int:
    """Write the leading homotopy solutions that meet the KKT conditions into `out`.

    Return their number, and move `solver` to the last of them.
    """
    columns = objective.candidates
    gram, zy = objective.get_normal_equations()
    tolerances = solver.tolerances[columns]
    if l1_ratio == 1:
        path = trace_lasso_path(gram, zy, np.sign(solver.coefficients[columns]), penalties)
    else:
        path = approximate_elastic_net_path(gram, zy, penalties, l1_ratio)
    # A column that enters exactly at a grid penalty gets a rounding error in place of zero.
    path[2 * np.abs(path) * gram.diagonal() <= tolerances] = 0.0
    solved_penalties = penalties[: len(path), None]
    with np.errstate(all="ignore"):
        penalty_gradients = solved_penalties * (l1_ratio * np.sign(path) + (1 - l1_ratio) * path)
        violations = np.abs(zy - path @ gram - penalty_gradients)
        violations -= l1_ratio * solved_penalties * (path == 0)
    valid_count = int(np.append((violations <= tolerances).all(axis=1), False).argmin())
    if valid_count:
        out[:valid_count] = 0.0
        out[:valid_count, columns] = path[:valid_count]
        solver.reset_coefficients(out[valid_count - 1])
    return valid_count


def _solve_path_with_screening(
    solver: ActiveSetSolver,
    problem: StandardizedProblem,
    penalties: Array,
    l1_ratio: float,
    out: Array,
) -> None:
    """Write the solution at each of `penalties` into `out`, for more columns than rows.

    Each batch of penalties is solved on the columns that are predicted to enter. If another column
    violates the KKT conditions, it is added and the path resumes from the last valid solution.
    """
    gradient = problem.z @ (problem.y - solver.coefficients @ problem.z)
    gradient_slope = np.zeros(len(gradient))
    is_required = np.zeros(len(gradient), dtype=bool)
    index = 0
    while index < len(penalties):
        batch = penalties[index : index + _SCREENING_BATCH_SIZE]
        start = solver.coefficients.copy()
        predicted_gradient = gradient + gradient_slope * (batch[-1] - penalties[index - 1])
        threshold = _SCREENING_THRESHOLD * l1_ratio * batch[-1]
        is_candidate = is_required | (np.abs(predicted_gradient) > threshold)
        is_candidate[solver.active_columns] = True
        objective = ResidualObjective(problem, np.flatnonzero(is_candidate))
        solutions = out[index : index + len(batch)]
        _solve_path(solver, objective, batch, l1_ratio, solutions)

        gradients = np.dot(objective.compute_residuals(solutions), problem.z.T)
        exceeds_penalty = np.abs(gradients) - solver.tolerances > l1_ratio * batch[:, None]
        is_violation = exceeds_penalty & ~is_candidate
        valid_count = int(np.append(is_violation.any(axis=1), True).argmax())
        is_required = is_violation.any(axis=0)
        if valid_count < len(batch):
            is_required |= is_candidate
            solver.reset_coefficients(solutions[valid_count - 1] if valid_count else start)
        last, middle = valid_count - 1, valid_count // 2 - 1
        if valid_count > 1:
            gradient_slope = (gradients[last] - gradients[middle]) / (batch[last] - batch[middle])
        if valid_count:
            index, gradient = index + valid_count, gradients[last]


def refine_coefficients(
    problem: StandardizedProblem, coefficients: Array, penalty: float, l1_ratio: float
) -> Array:
    """Recompute the nonzero `coefficients`, shape (p,), by QR, if that preserves their signs.

    This recovers the digits that cross-products lose on collinear columns.
    """
    active = np.flatnonzero(coefficients)
    if not (l1_ratio and penalty and 0 < len(active) <= len(problem.y)):
        return coefficients
    count, signs = len(active), np.sign(coefficients[active])
    data_rows = np.column_stack([problem.z[active].T, problem.y])
    ridge_rows = math.sqrt((1 - l1_ratio) * penalty) * np.eye(count, count + 1)
    r = compute_r_factor(np.concatenate([data_rows, ridge_rows]))
    shrinkage = solve_upper(r[:count, :count], l1_ratio * penalty * signs, transposed=True)
    values = solve_upper(r[:count, :count], r[:count, count] - shrinkage)
    if not np.array_equal(np.sign(values), signs):
        return coefficients
    refined = np.zeros(len(coefficients))
    refined[active] = values
    return refined
