"""The variances of sums of effects, which give exact leverages and prediction variances."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from scipy.linalg import lapack
lazy from scipy import sparse

from formreg.numerics.absorption.indicators import LevelIndicators
from formreg.numerics.absorption.schur import SchurComplement
from formreg.numerics.absorption.tables import LevelTables, SparseTable, invert_positive
from formreg.numerics.arrays import Array
from formreg.parallel import split_rows

# The inverse of a Schur complement of this order takes 200 MB and a few seconds.
_MAX_ORDER = 5000
# The limit on that order times the table entries, which is about ten seconds of work.
_MAX_WORK = 20_000_000_000
# The size of the dense temporary arrays.
_BLOCK_CELL_COUNT = 1_000_000


@dataclass(frozen=True, eq=False)
class EffectVariances:
    """A generalised inverse of D'WD, in factored form.

    `shares` is W1^-1 C and `inverse` is a generalised inverse of S, in the notation of `schur`.
    """

    schur: SchurComplement
    shares: SparseTable
    inverse: Array

    def evaluate_rows(self, indicators: LevelIndicators) -> Array:
        """Return d'(D'WD)^- d, shape (n,), for each row d of `indicators`, if it is estimable."""
        schur = self.schur
        largest_codes = indicators.codes[schur.largest_factor]
        variances: Array = schur.inverse_largest_weights.take(largest_codes)
        if not schur.order:
            return variances
        starts = accumulate(schur.level_counts[:-1], initial=0)
        unknowns = [
            indicators.codes[factor].astype(np.intp) + start
            for factor, start in zip(schur.other_factors, starts, strict=True)
        ]
        for first in unknowns:
            for second in unknowns:
                variances += self.inverse[first, second]
        levels, level_indices = np.unique(largest_codes, return_inverse=True)
        order = level_indices.argsort(kind="stable")
        sorted_indices = level_indices[order]
        for block in split_rows(len(levels), max(_BLOCK_CELL_COUNT // schur.order, 1)):
            shares = self.shares[levels[block]]
            products = shares @ self.inverse
            rows = order[slice(*sorted_indices.searchsorted([block.start, block.stop]))]
            block_indices = level_indices[rows] - block.start
            cross_terms = sum(products[block_indices, columns[rows]] for columns in unknowns)
            variances[rows] += shares.multiply(products).sum(axis=1)[block_indices]
            variances[rows] -= 2 * cross_terms
        return variances


def build_effect_variances(tables: LevelTables, rank: int) -> EffectVariances | None:
    """Invert the D'WD of `tables`, whose rank is `rank`, or return None if that is too costly."""
    schur = SchurComplement(tables)
    if not schur.order:
        return EffectVariances(schur, sparse.csr_array((0, 0)), np.zeros((0, 0)))
    entry_count = sum(coupling.nnz for coupling in schur.coupling_tables)
    if schur.order > _MAX_ORDER or schur.order * entry_count > _MAX_WORK:
        return None
    coupling = sparse.hstack(schur.coupling_tables, format="csr")
    shares = (sparse.diags_array(schur.inverse_largest_weights) @ coupling).tocsr()
    schur_rank = rank - tables.observed_counts[schur.largest_factor]
    return EffectVariances(schur, shares, _invert_schur(schur, schur_rank))


def _invert_schur(schur: SchurComplement, rank: int) -> Array:
    """Return a generalised inverse of S: the inverse of `rank` pivoted rows and columns."""
    matrix, scales = schur.build_dense_matrix(), np.sqrt(invert_positive(schur.level_weights))
    matrix *= scales
    matrix *= scales[:, None]
    r, pivots, pivot_count, _ = lapack.dpstrf(matrix.T, tol=0.0, overwrite_a=True)
    kept = pivots[: min(rank, pivot_count)] - 1
    inverse = np.zeros(matrix.shape)
    if len(kept):
        upper = np.triu(lapack.dpotri(r[: len(kept), : len(kept)], overwrite_c=True)[0])
        upper *= scales[kept]
        upper *= scales[kept, None]
        upper += np.triu(upper, 1).T
        inverse[np.ix_(kept, kept)] = upper
    return inverse
