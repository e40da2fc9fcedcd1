"""The lasso or the elastic net at one penalty, solved exactly by an active-set method.

Given the nonzero coefficients and their signs, the objective is quadratic. Each iteration adds the
columns whose gradient exceeds the L1 penalty and takes a Newton step. A coefficient that would
change sign is fixed at zero, and the others continue. The objective decreases in every iteration,
so the KKT conditions hold to rounding error after a few. Coordinate descent would need a compiled
inner loop; this method spends its time in BLAS.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import lapack

from formreg.errors import FitError
from formreg.numerics.arrays import Array, solve_cholesky, solve_upper, triangularize_columns
from formreg.numerics.linalg.standardization import StandardizedProblem
from formreg.numerics.solvers.objectives import QuadraticObjective, ResidualObjective

_MAX_ITERATIONS = 5000
# A column whose pivot is below this fraction of its variance depends on the active columns.
_PIVOT_TOLERANCE = 1e-12
# Tolerance of the KKT conditions, relative to the norms of the column and the response.
_KKT_TOLERANCE = 1e-10
# One iteration adds at most this many columns more than are already active.
_ENTERING_ALLOWANCE = 20
# Above this many active columns per row, the Woodbury identity is faster than a Cholesky factor.
_WOODBURY_RATIO = 1.5

type LinearSolver = Callable[[Array], Array]


class _HessianFactor:
    """The Cholesky factor of the Hessian of the leading active columns, updated incrementally."""

    def __init__(self) -> None:
        self._r = np.zeros((0, 0), order="F")
        self._l2 = 0.0

    def build_solver(
        self, objective: QuadraticObjective, columns: Array, l2: float
    ) -> tuple[int, LinearSolver]:
        """Return the number of independent leading `columns`, and a solver for their Hessian."""
        if (
            l2
            and isinstance(objective, ResidualObjective)
            and len(columns) > _WOODBURY_RATIO * objective.row_count
        ):
            self._r = self._r[:0, :0]
            return len(columns), _build_woodbury_solver(objective.get_columns(columns), l2)
        if l2 != self._l2:
            self._r, self._l2 = self._r[:0, :0], l2
        if len(self._r) < len(columns):
            self._extend_factor(objective, columns)
        return len(self._r), partial(solve_cholesky, self._r)

    def _extend_factor(self, objective: QuadraticObjective, columns: Array) -> None:
        """Append the `columns` that the factor lacks, up to the first dependent one."""
        size = len(self._r)
        products = objective.get_gram_block(columns[size:], columns).T
        new_gram = products[size:]
        min_pivots = _PIVOT_TOLERANCE * new_gram.diagonal()
        if self._l2:
            new_gram[np.diag_indices(len(new_gram))] += np.maximum(self._l2, 10 * min_pivots)
        off_diagonal = solve_upper(self._r, products[:size], transposed=True)
        new_r, status = lapack.dpotrf(new_gram - np.dot(off_diagonal.T, off_diagonal))
        factored_count = status - 1 if status else len(min_pivots)
        is_independent = new_r.diagonal()[:factored_count] ** 2 > min_pivots[:factored_count]
        count = len(is_independent) if is_independent.all() else int(is_independent.argmin())
        if count == 0:
            # A tiny pivot gives a long step in the null space, until a coefficient reaches zero.
            count, new_r[0, 0] = 1, math.sqrt(min_pivots[0])
        r = np.empty((size + count, size + count), order="F")
        r[:size, :size], r[:size, size:] = self._r, off_diagonal[:, :count]
        r[size:, :size], r[size:, size:] = 0.0, new_r[:count, :count]
        self._r = r

    def keep_columns(self, mask: Array) -> None:
        """Downdate the factor to the columns where `mask` is True."""
        if not len(self._r):
            return
        columns = mask.nonzero()[0]
        rotated = triangularize_columns(self._r, columns, columns[:0])
        self._r = np.asfortranarray(rotated[: len(columns)])


def _build_woodbury_solver(z: Array, l2: float) -> LinearSolver:
    """Return a solver for (zz' + `l2` I) x = rhs that factorises only the smaller z'z + `l2` I."""
    kernel = np.dot(z.T, z)
    kernel[np.diag_indices(len(kernel))] += max(l2, _PIVOT_TOLERANCE * kernel.diagonal().max())
    r = lapack.dpotrf(kernel)[0]
    return lambda rhs: (rhs - z @ solve_cholesky(r, z.T @ rhs)) / l2


class ActiveSetSolver:
    """The `coefficients`, shape (p,), and `active_columns` of `problem`, kept between penalties.

    `start` gives the initial coefficients, and None means zeros.
    """

    def __init__(self, problem: StandardizedProblem, start: Array | None) -> None:
        self.active_columns: Array
        self.reset_coefficients(np.zeros(len(problem.z)) if start is None else start)
        response_variance = problem.y @ problem.y
        self.tolerances = _KKT_TOLERANCE * np.sqrt(problem.compute_variances() * response_variance)

    def reset_coefficients(self, coefficients: Array) -> None:
        """Continue from a copy of `coefficients`, and discard the Hessian factor."""
        self.coefficients, self.active_columns = coefficients.copy(), coefficients.nonzero()[0]
        self._hessian = _HessianFactor()

    def solve_at_penalty(
        self,
        objective: QuadraticObjective,
        gradient: Array,
        predicted_gradient: Array,
        l1: float,
        l2: float,
    ) -> Array:
        """Move `coefficients` to the optimum for `l1` and `l2`, and return the gradient there.

        `gradient` is that at the current coefficients. `predicted_gradient` is an estimate of the
        result, which selects the columns that enter first.
        """
        entry_thresholds = self.tolerances + l1
        for _ in range(_MAX_ITERATIONS):
            active = self.active_columns
            violations = np.abs(predicted_gradient) - entry_thresholds
            violations[active] = 0.0
            entering = (violations > 0).nonzero()[0]
            values = self.coefficients[active]
            signs = np.sign(values)
            kkt_residuals = gradient[active] - l1 * signs - l2 * values
            if entering.size:
                order = np.argsort(-violations[entering], kind="stable")
                entering = entering[order[: _ENTERING_ALLOWANCE + len(active)]]
                new_signs = np.sign(predicted_gradient[entering])
                self.active_columns = np.concatenate([active, entering])
                signs = np.concatenate([signs, new_signs])
                kkt_residuals = np.concatenate([kkt_residuals, gradient[entering] - l1 * new_signs])
            elif (
                predicted_gradient is gradient
                and (np.abs(kkt_residuals) <= self.tolerances[active]).all()
            ):
                return gradient
            if self.active_columns.size:
                self._take_newton_step(objective, signs, kkt_residuals, l2)
            gradient = predicted_gradient = objective.compute_gradient(self.coefficients)
        raise FitError(
            f"the active-set solver did not converge after {_MAX_ITERATIONS} iterations "
            f"(L1 penalty {l1:g}). Use a larger penalty."
        )

    def _take_newton_step(
        self, objective: QuadraticObjective, signs: Array, kkt_residuals: Array, l2: float
    ) -> None:
        """Update the active coefficients within `signs`, and deactivate those that are zero."""
        count, solve = self._hessian.build_solver(objective, self.active_columns, l2)
        updated, deferred = self.active_columns[:count], self.active_columns[count:]
        values = _take_sign_constrained_step(
            solve, self.coefficients[updated], signs[:count], kkt_residuals[:count]
        )
        self.coefficients[updated] = values
        if not values.all():
            self._hessian.keep_columns(values != 0)
            updated = updated[values != 0]
        if deferred.size:
            updated = np.append(updated, deferred[self.coefficients[deferred] != 0])
        self.active_columns = updated


def _take_sign_constrained_step(
    solve: LinearSolver, values: Array, signs: Array, kkt_residuals: Array
) -> Array:
    """Return `values` after the Newton step `solve(kkt_residuals)`, constrained to `signs`.

    When a coefficient reaches zero it is fixed there, and the rest of the step is projected onto
    the constraints. All arrays have shape (k,).
    """
    step = solve(kkt_residuals)
    # `inverse_columns` are the columns of the inverse Hessian for the `fixed` coefficients.
    fixed, inverse_columns = np.zeros(0, np.intp), np.zeros((len(values), 0))
    while (crossing := ((values + step) * signs < 0).nonzero()[0]).size:
        fractions = values[crossing] / -step[crossing]
        fraction = max(float(fractions.min()), 0.0)
        blocking = crossing[fractions <= fraction]
        values, step = values + fraction * step, (1 - fraction) * step
        unit_vectors = np.zeros((len(values), len(blocking)), order="F")
        unit_vectors[blocking, np.arange(len(blocking))] = 1.0
        fixed = np.append(fixed, blocking)
        inverse_columns = np.concatenate([inverse_columns, solve(unit_vectors)], axis=1)
        step -= inverse_columns @ lapack.dgesv(inverse_columns[fixed], step[fixed])[2]
        values[fixed] = step[fixed] = 0.0
    return np.asarray(values + step)
