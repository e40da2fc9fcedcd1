"""Batches of small elastic nets, by block principal pivoting (Júdice and Pires, 1994).

Each iteration solves for the current signs, then frees every coefficient whose gradient exceeds
the penalty and fixes at zero every one that has the wrong sign. From a nearby solution that takes
one or two iterations. It can cycle, so later iterations change one coefficient at a time.
"""

import numpy as np
from scipy.linalg import lapack

from formreg.numerics.arrays import Array, solve_cholesky

_BLOCK_ITERATIONS, _MAX_ITERATIONS = 5, 40
# If more columns violate the KKT conditions at the start, none enters in the first iteration: the
# start is poor, and most violations vanish once the active coefficients have moved.
_MAX_INITIAL_ENTERING = 3
# Relative margin by which a gradient must exceed the L1 penalty for its column to enter.
ENTRY_TOLERANCE = 1e-9
# Smaller systems are faster in one batched LU call than by Cholesky one at a time.
_MIN_CHOLESKY_COLUMNS = 40
# A proximal term, which keeps dependent columns solvable and does not move the fixed point.
_DAMPING = 1e-10


class BlockPivotingSolver:
    """A solver for m problems with the `hessians`, shape (m, p, p).

    Each problem caches its last Cholesky factor, which the next step can often reuse.
    """

    def __init__(self, hessians: Array) -> None:
        self._hessians = hessians
        diagonals = hessians.diagonal(axis1=1, axis2=2)
        self._damping = _DAMPING * diagonals + (diagonals == 0)
        self._factor_cache: dict[int, tuple[bytes, Array]] = {}

    def compute_squared_norms(self, steps: Array) -> Array:
        """Return d'Hd, shape (m,), for each problem's row d of `steps`, shape (m, p)."""
        return np.asarray(np.vecdot(steps, _multiply_batches(self._hessians, steps)))

    def solve_penalized_steps(
        self, gradients: Array, starts: Array, l1: Array, l2: Array
    ) -> tuple[Array, Array]:
        """Minimise d'Hd/2 - g'd + l1'|b| + l2'b²/2 over d, where b = start + d, for each problem.

        All arguments have shape (m, p). Return the steps d, shape (m, p), and their squared norms
        d'Hd + l2'd², shape (m,). Both are NaN for a problem that does not converge.
        """
        ridge_gradients, ridges = gradients - l2 * starts, self._damping + l2
        thresholds, is_unpenalized = l1 * (1 + ENTRY_TOLERANCE), l1 == 0
        entering = _get_entering_signs(gradients, thresholds, (starts != 0) | is_unpenalized)
        has_few_entering = np.abs(entering).sum(axis=1, keepdims=True) <= _MAX_INITIAL_ENTERING
        signs = np.sign(starts) + entering * has_few_entering
        all_steps, all_products = np.empty((2, *starts.shape))
        pending = np.arange(len(starts))
        is_small = starts.shape[1] < _MIN_CHOLESKY_COLUMNS
        solve = self._solve_by_batched_lu if is_small else self._solve_by_cholesky
        for iteration in range(_MAX_ITERATIONS):
            is_free = (signs != 0) | is_unpenalized
            rhs = ridge_gradients - l1 * signs
            steps, products = solve(pending, ridges, rhs, is_free, -starts * ~is_free)
            all_steps[pending], all_products[pending] = steps, products
            fixed_gradients = (ridge_gradients - products - ridges * steps) * ~is_free
            new_signs = signs * ((starts + steps) * signs > 0)
            new_signs += _get_entering_signs(fixed_gradients, thresholds, is_free)
            is_changed = (np.abs(new_signs - signs) > 0) & ~is_unpenalized
            if iteration >= _BLOCK_ITERATIONS:
                is_changed &= is_changed.cumsum(axis=1) == 1
            signs = np.where(is_changed, new_signs, signs)
            unsolved = is_changed.any(axis=1).nonzero()[0]
            if not (pending := pending[unsolved]).size:
                break
            state = starts, ridges, ridge_gradients, l1, thresholds, is_unpenalized, signs
            starts, ridges, ridge_gradients, l1, thresholds, is_unpenalized, signs = (
                array[unsolved] for array in state
            )
        all_steps[pending] = np.nan
        return all_steps, np.vecdot(all_steps, all_products + l2 * all_steps)

    def _solve_by_batched_lu(
        self, problems: Array, ridges: Array, rhs: Array, is_free: Array, fixed_steps: Array
    ) -> tuple[Array, Array]:
        """Solve the free rows of (H + diag(`ridges`)) d = `rhs`, with d = `fixed_steps` elsewhere.

        Return d and Hd, each with one row for each index in `problems`.
        """
        hessians = self._hessians[problems]
        systems = hessians * is_free[:, :, None]
        np.einsum("nii->ni", systems)[:] += np.where(is_free, ridges, 1.0)
        solved = np.linalg.solve(systems, np.where(is_free, rhs, fixed_steps)[:, :, None])[:, :, 0]
        steps = np.where(is_free, solved, fixed_steps)
        return steps, _multiply_batches(hessians, steps)

    def _solve_by_cholesky(
        self, problems: Array, ridges: Array, rhs: Array, is_free: Array, fixed_steps: Array
    ) -> tuple[Array, Array]:
        """Solve as `_solve_by_batched_lu` does, one problem at a time, in `fixed_steps`."""
        steps, products = fixed_steps, np.empty(rhs.shape)
        has_fixed_step = np.count_nonzero(fixed_steps, axis=1)
        for index, problem in enumerate(problems.tolist()):
            hessian, free, step = self._hessians[problem], is_free[index].nonzero()[0], steps[index]
            if free.size:
                residual = (
                    rhs[index] - np.dot(hessian, step) if has_fixed_step[index] else rhs[index]
                )
                factor = self._get_cholesky_factor(problem, free, ridges[index][free])
                step[free] = solve_cholesky(factor, residual[free])
            np.dot(hessian, step, out=products[index])
        return steps, products

    def _get_cholesky_factor(self, problem: int, free: Array, ridge: Array) -> Array:
        """Return the cached factor of H[free, free] + diag(`ridge`), or NaN if it is indefinite."""
        key = free.tobytes() + ridge.tobytes()
        cached = self._factor_cache.get(problem)
        if cached and cached[0] == key:
            return cached[1]
        system = self._hessians[problem].take(free, 0).take(free, 1)
        system.ravel()[:: len(free) + 1] += ridge
        factor: Array
        factor, status = lapack.dpotrf(system.T, clean=0, overwrite_a=1)
        if status:
            factor[:] = np.nan
        self._factor_cache[problem] = key, factor
        return factor


def _multiply_batches(matrices: Array, vectors: Array) -> Array:
    """Return each of `matrices`, shape (m, p, p), times its row of `vectors`, shape (m, p)."""
    return np.asarray((matrices @ vectors[:, :, None])[:, :, 0])


def _get_entering_signs(gradients: Array, thresholds: Array, is_free: Array) -> Array:
    """Return the signs of the `gradients` of fixed columns above `thresholds`, and 0 elsewhere."""
    return np.asarray(np.sign(gradients) * ((np.abs(gradients) > thresholds) & ~is_free))
