"""The sampling error that absorbed effects add to an average over the rows.

The within columns are orthogonal to the effects, so under the classical covariance the two errors
are independent. For a gradient s in the effects, theirs has the variance scale² s'(D'WD)⁻s.
"""

from collections.abc import Iterable
from itertools import batched

import numpy as np
lazy from scipy import sparse

from formreg.estimators.protocols import SupportsWald
from formreg.numerics.absorption.indicators import LevelIndicators
from formreg.numerics.absorption.multilevel import dot_columns
from formreg.numerics.absorption.solver import EffectSolver
from formreg.numerics.absorption.tables import LevelSums, SparseTable, invert_positive
from formreg.numerics.arrays import Array

# The gradients that are solved for at once, which bounds the memory for each level.
_BATCH_SIZE = 8


def includes_effect_errors(fit: SupportsWald) -> bool:
    """Return whether the averages of `fit` include the error of each absorbed effect."""
    return fit.absorbed is not None and fit.robust_covariance is None


def sum_rows_by_level(indicators: LevelIndicators, values: Array) -> SparseTable:
    """Return `values` @ D, shape (k, L), for `values` of shape (k, row_count)."""
    rows = [sparse.csr_array(indicators.sum_by_level(row)[None]) for row in values]
    return sparse.csr_array(sparse.vstack(rows))


def compute_effect_errors(fit: SupportsWald, gradients: Iterable[Array]) -> Array:
    """Return the standard error, in units of the scale, for each of `gradients`, of shape (L,).

    It omits the error of the mean effect, which is the intercept of the within columns. A gradient
    that is not finite gives 0.
    """
    assert fit.absorbed is not None and fit.absorbed.tables is not None
    tables = fit.absorbed.tables
    solver, weights = EffectSolver(tables), tables.level_weights
    inverse_weights, errors = invert_positive(weights)[:, None], []
    for batch in batched(gradients, _BATCH_SIZE, strict=False):
        sums = np.column_stack(batch)
        sums[:, ~np.isfinite(sums).all(axis=0)] = 0.0
        # The norms precede the centring, whose result can be only rounding error.
        norms = np.sqrt(dot_columns(sums * inverse_weights, sums))
        sums -= np.outer(weights, sums.sum(axis=0) / weights.sum())
        variances = dot_columns(solver.solve_effects(LevelSums(sums, norms)), sums)
        errors.append(np.sqrt(np.abs(variances)))
    return np.concatenate(errors)
