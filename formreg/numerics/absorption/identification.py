"""The rank and null space of the indicators of several factors, and a normalisation of effects.

Each connected component of a pair of factors gives a null vector, and two factors have no others.
With more factors the others are found numerically: a random vector minus a solution for its image
under D'D is a random null vector, and a few more of these than the nullity span the null space.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.linalg import svdvals

from formreg.numerics.absorption.tables import LevelSums, LevelTables, split_levels
from formreg.numerics.arrays import Array
lazy from formreg.numerics.absorption.indicators import LevelIndicators
lazy from formreg.numerics.absorption.solver import EffectSolver, demean_columns

# Two random null vectors miss a given direction with a probability of about 1e-8.
_MIN_PROBE_COUNT = 2
# Null vectors have entries of order 1, and errors many orders of magnitude below this.
_NULL_TOLERANCE = 1e-4
# Limits on the probe count times the table entries (time), and times the levels (memory).
_MAX_PROBE_WORK, _MAX_PROBE_CELL_COUNT = 300_000_000, 20_000_000


@dataclass(frozen=True, eq=False)
class EffectStructure:
    """The rank of D, which is an upper bound unless `is_rank_exact`.

    `null_vectors`, shape (L, m), are generic: a combination of levels is estimable if and only if
    it is orthogonal to them. They are NaN at levels without rows.
    """

    level_counts: tuple[int, ...]
    rank: int
    is_rank_exact: bool
    null_vectors: Array

    def is_estimable(self, indicators: LevelIndicators) -> Array:
        """Return a mask, shape (n,), of the rows whose sum of effects is identified."""
        products = indicators.expand_effects(self.null_vectors)
        return np.asarray((np.abs(products) <= _NULL_TOLERANCE).all(axis=1))


def analyze_effects(tables: LevelTables) -> EffectStructure:
    """Return the rank and generic null vectors of the indicators that `tables` summarise."""
    largest, *others = tables.essential_factors
    rank, is_exact = tables.observed_counts[largest], True
    if others:
        rank += tables.observed_counts[others[0]]
        rank -= tables.find_components(largest, others[0]).component_count
    if len(others) > 1:
        added_rank, is_exact, null_vectors = _probe_null_space(tables)
        rank += added_rank
    else:
        null_vectors = _build_component_null_vector(tables)
    null_vectors[tables.row_counts == 0] = np.nan
    return EffectStructure(tables.level_counts, rank, is_exact, null_vectors)


def normalize_effects(tables: LevelTables, effects: Array) -> Array:
    """Return effects, shape (L,) or (L, k), with the same sum in every row as `effects`.

    In each component that a factor forms with the first factor, its first level has the effect 0.
    """
    normalized = effects.copy()
    parts = split_levels(normalized, tables.level_counts)
    # Pairs with the first factor come last, so that no later shift undoes their zeros.
    for earlier, later in reversed(list(combinations(range(len(parts)), 2))):
        component_count, earlier_labels, later_labels = tables.find_components(earlier, later)
        first_levels = np.unique(later_labels, return_index=True)[1][:component_count]
        shifts = np.zeros((component_count + 1, *effects.shape[1:]))
        shifts[:-1] = parts[later][first_levels]
        parts[later] -= shifts[later_labels]
        parts[earlier] += shifts[earlier_labels]
    return normalized


def _build_component_null_vector(tables: LevelTables) -> Array:
    """Return a generic combination, shape (L, 1), of the null vectors of all pairs of factors."""
    generator, vector = np.random.default_rng(0), np.zeros((len(tables.row_counts), 1))
    parts = split_levels(vector[:, 0], tables.level_counts)
    for first, second in tables.cross_counts:
        component_count, first_labels, second_labels = tables.find_components(first, second)
        # Integers this large are distinct in practice, and add without rounding.
        values = generator.integers(2**46, size=component_count + 1)
        parts[first] += values[first_labels]
        parts[second] -= values[second_labels]
    return vector


def _probe_null_space(tables: LevelTables) -> tuple[int, bool, Array]:
    """Return the rank that factors after the second add, whether it is exact, and null vectors."""
    solver, generator = EffectSolver(tables.remove_weights()), np.random.default_rng(0)
    extra_factors = tables.essential_factors[2:]
    known_spaces = [_KnownNullSpace(tables, factor) for factor in extra_factors]
    rank_bound = sum(space.complement_dimension for space in known_spaces)
    entry_count = sum(table.nnz for table in tables.cross_counts.values())
    max_probe_count = min(
        _MAX_PROBE_WORK // entry_count, _MAX_PROBE_CELL_COUNT // len(tables.row_counts)
    )
    probes = null_vectors = _draw_null_vectors(solver, generator, _MIN_PROBE_COUNT)
    remainders = np.empty((sum(tables.observed_counts[factor] for factor in extra_factors), 0))
    while True:
        new_remainders = np.vstack([space.remove_from(probes) for space in known_spaces])
        remainders = np.hstack([remainders, new_remainders])
        nullity = int(np.count_nonzero(svdvals(remainders) > _NULL_TOLERANCE))
        probe_count = remainders.shape[1]
        is_exact = nullity + _MIN_PROBE_COUNT <= probe_count or nullity == rank_bound
        if is_exact or probe_count >= max_probe_count:
            return rank_bound - nullity, is_exact, null_vectors
        probes = _draw_null_vectors(
            solver, generator, min(probe_count, max_probe_count - probe_count)
        )


def _draw_null_vectors(solver: EffectSolver, generator: np.random.Generator, count: int) -> Array:
    """Return `count` random null vectors of D, shape (L, count)."""
    tables = solver.tables
    vectors = generator.standard_normal((len(tables.row_counts), count))
    # The other factors' entries determine a null vector's entries for the largest factor.
    split_levels(vectors, tables.level_counts)[tables.essential_factors[0]][:] = 0.0
    norms = np.sqrt(tables.level_weights @ vectors**2) * len(tables.level_counts)
    return np.asarray(
        vectors - solver.solve_effects(LevelSums(tables.multiply_gram(vectors), norms))
    )


class _KnownNullSpace:
    """The entries for `factor` of the null vectors that it forms with the two largest factors."""

    def __init__(self, tables: LevelTables, factor: int) -> None:
        self._tables, self._factor = tables, factor
        self._is_observed = tables.observed_masks[factor]
        partitions = [
            tables.find_components(other, factor) for other in tables.essential_factors[:2]
        ]
        self._indicators = LevelIndicators(
            tuple(partition.column_labels[self._is_observed] for partition in partitions),
            tuple(partition.component_count for partition in partitions),
        )
        self._solver = EffectSolver(self._indicators.tabulate())
        dimension = analyze_effects(self._solver.tables).rank
        self.complement_dimension = tables.observed_counts[factor] - dimension

    def remove_from(self, vectors: Array) -> Array:
        """Return the rows of `vectors` at the factor's observed levels, less their projection."""
        entries: Array = split_levels(vectors, self._tables.level_counts)[self._factor]
        entries = entries[self._is_observed]
        demean_columns(self._indicators, self._solver, entries)
        return entries
