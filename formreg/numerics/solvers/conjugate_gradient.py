"""Batched conjugate gradients for ridge systems whose Hessians are too large to store."""

from collections.abc import Callable

import numpy as np

from formreg.numerics.arrays import Array

_MAX_ITERATIONS = 60
# The allowed squared error of a solution, relative to its squared norm.
_RELATIVE_TOLERANCE = 1e-3


def solve_ridge_systems(
    multiply_hessians: Callable[[Array], Array], rhs: Array, l2: Array, absolute_tolerances: Array
) -> Array:
    """Solve (H + diag(`l2`)) d = `rhs` for each of m problems, with NaN if one does not converge.

    `rhs`, `l2` and the result have shape (m, p). `multiply_hessians` multiplies each row of such an
    array by its problem's H. A squared error in the norm of the system is at most the squared
    residual divided by the penalty, and is accepted below `absolute_tolerances`, shape (m,).
    """
    solutions, residuals, directions = np.zeros(rhs.shape), rhs.copy(), rhs
    squares, penalties = np.vecdot(rhs, rhs), l2.max(axis=1)
    for _ in range(_MAX_ITERATIONS):
        products = multiply_hessians(directions) + l2 * directions
        step_sizes = np.nan_to_num(squares / np.vecdot(directions, products))[:, None]
        solutions += step_sizes * directions
        residuals -= step_sizes * products
        previous_squares, squares = squares, np.vecdot(residuals, residuals)
        tolerances = np.maximum(
            _RELATIVE_TOLERANCE * np.vecdot(solutions, rhs), absolute_tolerances
        )
        is_converged = squares <= penalties * tolerances
        if (is_converged | np.isnan(squares)).all():
            break
        directions = residuals + np.nan_to_num(squares / previous_squares)[:, None] * directions
    return np.where(is_converged[:, None], solutions, np.nan)
