"""Weighted least squares on the indicators of several factors, from their sums by level.

The largest factor is eliminated exactly. The Schur complement is solved for all columns at once
by preconditioned conjugate gradients, whose iterations read only the cross-tabulations.
"""

from functools import cached_property, partial

import numpy as np
lazy from scipy import sparse

from formreg.errors import FitError
from formreg.numerics.absorption.indicators import LevelIndicators
from formreg.numerics.absorption.multilevel import (
    Preconditioner,
    divide_columns,
    dot_columns,
    invert_degrees,
)
from formreg.numerics.absorption.schur import SchurComplement
from formreg.numerics.absorption.tables import (
    LevelSums,
    LevelTables,
    invert_positive,
    split_levels,
)
from formreg.numerics.arrays import Array
from formreg.parallel import serial_blas

DEFAULT_TOLERANCE = 1e-12
_MAX_ITERATIONS = 5000
# Jacobi preconditioning is abandoned once its rate predicts more iterations than this.
_MAX_JACOBI_ITERATIONS = 25
# A residual of this size, relative to the column and the solution, is rounding error.
_ROUNDING_TOLERANCE = 2e-15
# A column loses digits if its residuals have less than this share of its sum of squares.
_MIN_RESIDUAL_SHARE = 1e-6


class EffectSolver:
    """Solves D'WD a = D'Wx for the D and W of `tables`."""

    def __init__(self, tables: LevelTables) -> None:
        self.tables = tables
        self._schur = SchurComplement(tables)
        self._strong_preconditioner: Preconditioner | None = None

    def solve_effects(
        self,
        level_sums: LevelSums,
        tolerance: float | Array = DEFAULT_TOLERANCE,
        start: Array | None = None,
    ) -> Array:
        """Return one of the solutions for each column, shape (L, k).

        `tolerance` bounds the estimated error of Da, relative to the norm of the column within
        the largest factor, and may differ by column. `start`, shape (L, k), is an approximate
        solution. Raise FitError if the iteration does not converge.
        """
        schur, level_counts = self._schur, self.tables.level_counts
        effects = np.zeros(level_sums.sums.shape)
        factor_effects = split_levels(effects, level_counts)
        largest_sums = split_levels(level_sums.sums, level_counts)[schur.largest_factor]
        means = factor_effects[schur.largest_factor]
        np.multiply(largest_sums, schur.inverse_largest_weights[:, None], out=means)
        if not schur.order or not effects.size:
            return effects
        # The iteration sees columns of unit norm, so its inner products cannot overflow.
        scales = invert_positive(level_sums.norms)
        within_shares = 1.0 - dot_columns(means * scales, largest_sums) * scales
        with serial_blas:
            rhs = schur.gather_levels(level_sums.sums) - schur.coupling.multiply_transposed(means)
            solution = np.zeros(rhs.shape)
            if start is not None:
                solution = schur.gather_levels(start)
                rhs -= schur.multiply_vectors(solution)
            solution *= scales
            self._solve_schur(solution, rhs * scales, tolerance**2 * within_shares)
            solution *= level_sums.norms
            means -= schur.coupling.multiply_vectors(solution)
        parts = split_levels(solution, schur.level_counts)
        for factor, part in zip(schur.other_factors, parts, strict=True):
            factor_effects[factor][:] = part
        return effects

    def needs_refinement(self, level_sums: LevelSums, effects: Array) -> Array:
        """Return a mask, shape (k,), of the columns that `effects` explain almost entirely.

        Their residuals have lost digits, which a second solve, for the residuals, recovers.
        """
        scales = invert_positive(level_sums.norms)
        explained_shares = dot_columns(effects * scales, level_sums.sums) * scales
        return np.asarray(explained_shares > 1.0 - _MIN_RESIDUAL_SHARE)

    def _solve_schur(self, solution: Array, residuals: Array, thresholds: Array) -> None:
        """Improve `solution`, shape (m, k), until its squared errors are below `thresholds`."""
        schur = self._schur
        if self._strong_preconditioner is None:
            if not schur.is_cheap_to_factorize and self._run_iterations(
                solution, residuals, thresholds
            ):
                return
            self._strong_preconditioner = schur.build_strong_preconditioner()
        if not self._run_iterations(solution, residuals, thresholds):
            raise FitError(
                f"conjugate gradients for the absorbed effects did not converge after "
                f"{_MAX_ITERATIONS} iterations (level counts {self.tables.level_counts}). Absorb "
                "fewer factors, or remove the rows with extreme weights."
            )

    def _run_iterations(self, solution: Array, residuals: Array, thresholds: Array) -> bool:
        """Run flexible conjugate gradients in place, and return whether they converged."""
        precondition = self._strong_preconditioner or partial(
            np.multiply, invert_degrees(self._schur.jacobi_diagonal, self._schur.level_weights)
        )
        inverse_weights = invert_positive(self._schur.level_weights)[:, None]
        is_active = np.ones(len(thresholds), dtype=bool)
        directions = products = np.zeros(residuals.shape)
        energies, previous_excess = np.zeros(len(thresholds)), np.inf
        for iteration in range(_MAX_ITERATIONS):
            self._project_residuals(residuals)
            backward_errors = dot_columns(residuals * inverse_weights, residuals)
            squared_sizes = 1.0 + self._schur.level_weights @ np.square(solution)
            is_active &= ~(backward_errors <= self._rounding_threshold * squared_sizes)
            if not is_active.any():
                return True
            corrections = precondition(residuals)
            errors = np.abs(dot_columns(corrections, residuals))
            is_active &= ~(errors <= thresholds)
            if not is_active.any():
                return True
            targets = np.maximum(thresholds, self._rounding_threshold)
            excess = np.log((errors / targets)[is_active].max())
            if not np.isfinite(excess):
                return False
            if self._strong_preconditioner is None and iteration > 1:
                remaining_count = _MAX_JACOBI_ITERATIONS - iteration
                if remaining_count <= 0 or excess > remaining_count * (previous_excess - excess):
                    return False
            previous_excess = excess
            conjugation = divide_columns(dot_columns(corrections, products), energies)
            directions = corrections - conjugation * directions
            products = self._multiply_active_columns(directions, is_active)
            energies = dot_columns(directions, products)
            step_sizes = divide_columns(dot_columns(directions, residuals), energies)
            solution += step_sizes * directions
            residuals -= step_sizes * products
        return False

    def _multiply_active_columns(self, vectors: Array, is_active: Array) -> Array:
        """Return S @ `vectors` in the columns marked by `is_active`, and 0 in the others."""
        if is_active.all():
            return self._schur.multiply_vectors(vectors)
        products = np.zeros(vectors.shape)
        products[:, is_active] = self._schur.multiply_vectors(vectors.compress(is_active, axis=1))
        return products

    def _project_residuals(self, residuals: Array) -> None:
        """Make `residuals` sum to 0 in each component, as they would without rounding."""
        labels, indicators, shares = self._components
        residuals -= shares * (indicators @ residuals).take(labels, axis=0)

    @cached_property
    def _components(self) -> tuple[Array, sparse.csc_array, Array]:
        """For the unknowns of S: their components, as labels and indicators, and weight shares."""
        schur, parts, label_count = self._schur, [], 0
        for factor in schur.other_factors:
            components = self.tables.find_components(schur.largest_factor, factor)
            parts.append(components.column_labels + label_count)
            label_count += components.component_count + 1
        labels, pointers = np.concatenate(parts), np.arange(schur.order + 1)
        shape = (label_count, schur.order)
        indicators = sparse.csc_array((np.ones(schur.order), labels, pointers), shape)
        shares = schur.level_weights * invert_positive(indicators @ schur.level_weights)[labels]
        return labels, indicators, shares[:, None]

    @cached_property
    def _rounding_threshold(self) -> float:
        """The squared backward error below which a residual is rounding error.

        With three or more factors, S can have null vectors that `_project_residuals` does not
        know, so the threshold allows for the error of the longest sum.
        """
        has_unknown_null_vectors = len(self._schur.other_factors) > 1
        term_count = int(self.tables.row_counts.max()) if has_unknown_null_vectors else 0
        return _ROUNDING_TOLERANCE**2 * (1 + term_count / 100)


def demean_columns(
    indicators: LevelIndicators, solver: EffectSolver, columns: Array, weights: Array | None = None
) -> Array:
    """Replace `columns`, shape (n, k), by their residuals, and return the effects, shape (L, k)."""
    level_sums = indicators.sum_columns(columns, weights)
    effects = solver.solve_effects(level_sums)
    indicators.subtract_effects(columns, effects)
    imprecise = np.flatnonzero(solver.needs_refinement(level_sums, effects))
    if len(imprecise):
        residuals = columns[:, imprecise]
        corrections = solver.solve_effects(indicators.sum_columns(residuals, weights))
        indicators.subtract_effects(residuals, corrections)
        columns[:, imprecise] = residuals
        effects[:, imprecise] += corrections
    return effects
