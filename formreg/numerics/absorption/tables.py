"""Mergeable sums by level, which are sufficient statistics for the effects of factors.

D denotes the indicator columns of all levels, and W the row weights. Arrays over levels have
length L, and stack the factors in their given order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
lazy from scipy import sparse

from formreg.numerics.absorption.components import Components, find_table_components
from formreg.numerics.arrays import Array

# An alias is evaluated on demand, so a dataclass field of this type does not import scipy.sparse.
type SparseTable = sparse.csr_array
type FactorPair = tuple[int, int]


def split_levels(array: Array, level_counts: Sequence[int]) -> list[Array]:
    """Return a view of `array`, shape (L, ...), for each factor."""
    return [array[start:stop] for start, stop in pairwise(accumulate(level_counts, initial=0))]


def order_factors(level_counts: Sequence[int]) -> list[int]:
    """Return the indices of the factors, by decreasing level count."""
    return sorted(range(len(level_counts)), key=lambda factor: -level_counts[factor])


def invert_positive(values: Array) -> Array:
    """Return the reciprocal of each positive entry of `values`, and 0 for the others."""
    return np.asarray(np.divide(1.0, values, out=np.zeros(values.shape), where=values > 0))


@dataclass(frozen=True, eq=False)
class LevelSums:
    """`sums` is D'WX, shape (L, k), and `norms`, shape (k,), has the weighted norms of X."""

    sums: Array
    norms: Array

    def merge_sums(self, other: LevelSums) -> LevelSums:
        """Return the sums over the rows of both this object and `other`."""
        return LevelSums(self.sums + other.sums, np.hypot(self.norms, other.norms))


@dataclass(frozen=True, eq=False)
class LevelTables:
    """The blocks of D'WD, and those of D'D over the rows of positive weight.

    `level_weights` and `row_counts`, shape (L,), are the diagonals. `cross_weights` and
    `cross_counts` have a table for each pair of factors, in the order of `order_factors`. They are
    the same object if the rows have no weights.
    """

    level_counts: tuple[int, ...]
    level_weights: Array
    row_counts: Array
    cross_weights: dict[FactorPair, SparseTable]
    cross_counts: dict[FactorPair, SparseTable]
    # Tables with one sparsity pattern may share this dictionary.
    known_components: dict[FactorPair, Components] = field(default_factory=dict)

    def merge_tables(self, other: LevelTables) -> LevelTables:
        """Return the tables of the rows of both this object and `other`."""
        counts = {
            pair: table + other.cross_counts[pair] for pair, table in self.cross_counts.items()
        }
        weights = counts
        if any(part.cross_weights is not part.cross_counts for part in (self, other)):
            weights = {
                pair: self.cross_weights[pair] + other.cross_weights[pair] for pair in counts
            }
        level_weights = self.level_weights + other.level_weights
        row_counts = self.row_counts + other.row_counts
        return LevelTables(self.level_counts, level_weights, row_counts, weights, counts)

    def remove_weights(self) -> LevelTables:
        """Return the tables of the same rows with unit weights."""
        counts, weights = self.cross_counts, self.row_counts.astype(float)
        return LevelTables(
            self.level_counts, weights, self.row_counts, counts, counts, self.known_components
        )

    @cached_property
    def observed_masks(self) -> list[Array]:
        """For each factor, a mask of the levels that have rows."""
        return split_levels(self.row_counts > 0, self.level_counts)

    @cached_property
    def observed_counts(self) -> list[int]:
        """For each factor, the number of levels that have rows."""
        return [int(np.count_nonzero(mask)) for mask in self.observed_masks]

    @cached_property
    def essential_factors(self) -> list[int]:
        """The factors in which no larger factor is nested, largest first. They span D."""
        factors: list[int] = []
        for factor in order_factors(self.level_counts):
            if not any(self.is_nested(inner, factor) for inner in factors):
                factors.append(factor)
        return factors

    def is_nested(self, inner: int, outer: int) -> bool:
        """Return whether each level of factor `inner` occurs with one level of factor `outer`."""
        if inner == outer:
            return True
        pair = (inner, outer) if (inner, outer) in self.cross_counts else (outer, inner)
        return bool(self.cross_counts[pair].nnz == self.observed_counts[inner])

    def find_components(self, first: int, second: int) -> Components:
        """Return the components of the table of factor `first` (rows) by factor `second`."""
        if (first, second) not in self.cross_counts:
            component_count, second_labels, first_labels = self.find_components(second, first)
            return Components(component_count, first_labels, second_labels)
        if (first, second) not in self.known_components:
            self.known_components[first, second] = find_table_components(
                self.cross_counts[first, second], self.observed_masks[second]
            )
        return self.known_components[first, second]

    def multiply_gram(self, effects: Array) -> Array:
        """Return D'WD @ `effects`, shape (L, k)."""
        product: Array = self.level_weights[:, None] * effects
        inputs = split_levels(effects, self.level_counts)
        outputs = split_levels(product, self.level_counts)
        for (first, second), table in self.cross_weights.items():
            outputs[first] += table @ inputs[second]
            outputs[second] += table.T @ inputs[first]
        return product
