"""The lasso path by homotopy (LARS), from one change of the active set to the next.

Between changes, active coefficients and inactive gradients are linear in the penalty. The tableau,
which is the cross-products swept on the active columns, holds both as `intercept - penalty *
slope`, and each change is one more sweep. Ties and rounding error can give a wrong path, so the
caller must check the KKT conditions.
"""

import numpy as np
from scipy.linalg import blas, lapack

from formreg.numerics.arrays import Array, invert_upper
from formreg.numerics.solvers.block_pivoting import BlockPivotingSolver

# A sweep on a pivot below this fraction of the column's variance would leave too few digits.
_PIVOT_TOLERANCE = 1e-10


@np.errstate(all="ignore")
def trace_lasso_path(gram: Array, zy: Array, signs: Array, penalties: Array) -> Array:
    """Return the lasso coefficients, shape (k, p), at the first k of the decreasing `penalties`.

    k is less than `len(penalties)` only if the iteration limit is reached. `gram` is zz', shape
    (p, p). `signs`, shape (p,), are those of the solution at a penalty of at least `penalties[0]`.
    """
    p, signs = len(zy), signs.copy()
    tableau = _build_tableau(gram, zy, signs)
    intercepts, slopes = tableau[:, p], tableau[:, p + 1]
    min_pivots = _PIVOT_TOLERANCE * gram.diagonal()
    # The multiple of the penalty at which each entry changes the active set: 0 for an active
    # coefficient, 1 for an inactive gradient, and inf for a dependent column until another leaves.
    bounds = 1.0 - np.abs(signs)
    segments, penalty_counts = [], []
    grid, solved_count = [*penalties.tolist(), -np.inf], 0
    for _ in range(4 * p + 20):
        limit_signs = np.sign(intercepts)
        knots = intercepts / (limit_signs * bounds + slopes)
        knots = np.fmax(knots * (limit_signs != signs), 0.0)
        column = knots.argmax()
        previous_count, knot = solved_count, knots[column]
        while grid[solved_count] >= knot:
            solved_count += 1
        if solved_count > previous_count:
            segments.append(tableau[:, p:].T * np.abs(signs))
            penalty_counts.append(solved_count - previous_count)
            if solved_count == len(penalties):
                break
        if sign := signs[column]:
            _sweep_column(tableau, column, -1.0)
            slopes[column] -= sign
            signs[column] = 0.0
            bounds = 1.0 - np.abs(signs)
        elif tableau[column, column] > min_pivots[column]:
            signs[column], bounds[column] = limit_signs[column], 0.0
            slopes[column] += limit_signs[column]
            _sweep_column(tableau, column, 1.0)
        else:
            bounds[column] = np.inf
    lines = np.repeat(np.reshape(segments, (-1, 2, p)), penalty_counts, axis=0)
    # Adding 0.0 converts -0.0 to 0.0.
    return np.asarray(lines[:, 0] - penalties[:solved_count, None] * lines[:, 1] + 0.0)


@np.errstate(all="ignore")
def approximate_elastic_net_path(
    gram: Array, zy: Array, penalties: Array, l1_ratio: float
) -> Array:
    """Return elastic-net coefficients, shape (k, p), at the first k decreasing `penalties`.

    The path is not piecewise linear, so the lasso path with one fixed L2 penalty gives starting
    values, which block pivoting corrects. A row is NaN if that does not converge.
    """
    l1, l2 = l1_ratio * penalties, (1 - l1_ratio) * penalties
    ridge_gram = gram + l2[len(l2) // 3] * np.eye(len(gram))
    starts = trace_lasso_path(ridge_gram, zy, np.zeros(len(zy)), l1)
    if not len(starts):
        return starts
    solver = BlockPivotingSolver(np.broadcast_to(gram, (len(starts), *gram.shape)))
    ones = np.ones(starts.shape)
    l1, l2 = l1[: len(starts), None] * ones, l2[: len(starts), None] * ones
    steps, _ = solver.solve_penalized_steps(zy - starts @ gram, starts, l1, l2)
    return np.asarray(starts + steps)


def _build_tableau(gram: Array, zy: Array, signs: Array) -> Array:
    """Return [`gram`, `zy`, `signs`], shape (p, p + 2), swept on the columns of nonzero sign."""
    tableau = np.empty((len(gram), len(gram) + 2), order="F")
    tableau[:, :-2], tableau[:, -2], tableau[:, -1] = gram.T, zy, signs
    if (active := signs.nonzero()[0]).size:
        active_rows = tableau[active]
        inverse_r = invert_upper(lapack.dpotrf(active_rows[:, active])[0])
        whitened = np.dot(inverse_r.T, active_rows)
        tableau -= np.dot(whitened.T, whitened[:, :-2]).T
        tableau[active] = solved = np.dot(inverse_r, whitened)
        tableau[:, active] = solved[:, :-2].T
        tableau[active[:, None], active] = -np.dot(inverse_r, inverse_r.T)
    return tableau


def _sweep_column(tableau: Array, column: int | np.intp, direction: float) -> None:
    """Sweep `tableau` in place on `column`. `direction` is 1 to add it, and -1 to remove it."""
    row = tableau[column].copy()
    pivot = row[column]
    blas.dger(-1 / pivot, row[:-2], row, a=tableau, overwrite_a=True)
    row *= direction / pivot
    row[column] = -1 / pivot
    tableau[column], tableau[:, column] = row, row[:-2]
