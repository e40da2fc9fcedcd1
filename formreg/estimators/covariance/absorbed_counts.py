"""fixest's counts of rows and parameters, for clustered errors with absorbed effects.

Singletons are removed first, repeatedly. They have zero scores, so only the counts change. Then a
factor counts for its levels less one, unless it is nested in a cluster variable.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from formreg.estimators.absorbed_effects import AbsorbedEffects
from formreg.formula.terms import Variable
from formreg.numerics.absorption.indicators import LevelIndicators
from formreg.numerics.absorption.singletons import Singletons
from formreg.numerics.absorption.tables import split_levels
from formreg.numerics.arrays import Array

# Marks a level without rows. Cluster codes are never negative, and a hash is this once in 2**64.
_NO_CLUSTER = -1
# If a factor is not nested in the clusters, this many leading rows usually show it.
_PROBE_ROW_COUNT = 16_384


@dataclass(frozen=True)
class NestingEvidence:
    """For each factor that the rows so far leave nested, by index, the cluster of each level."""

    clusters_by_factor: dict[int, Array]

    def merge_evidence(self, other: NestingEvidence) -> NestingEvidence:
        """Return the evidence of both sets of rows."""
        merged = {}
        for index in self.clusters_by_factor.keys() & other.clusters_by_factor.keys():
            first, second = self.clusters_by_factor[index], other.clusters_by_factor[index]
            clusters = np.where(first == _NO_CLUSTER, second, first)
            if ((second == clusters) | (second == _NO_CLUSTER)).all():
                merged[index] = clusters
        return NestingEvidence(merged)


class AbsorbedCounter:
    """Counts the `singletons` of `absorbed`, and its effects that are not nested in `clusters`."""

    def __init__(
        self, absorbed: AbsorbedEffects, singletons: Singletons, clusters: Sequence[Variable]
    ) -> None:
        assert absorbed.tables is not None
        self.singleton_count = singletons.row_count
        self._is_removed = singletons.is_removed
        is_present = (absorbed.tables.row_counts > 0) & ~singletons.is_removed
        masks = split_levels(is_present, absorbed.design.level_counts)
        # A factor that has a cluster variable among its own variables is nested by definition.
        self._level_count_by_factor = {
            index: int(np.count_nonzero(masks[index]))
            for index, levels in enumerate(absorbed.design.levels)
            if not any(variable in levels.term.variables for variable in clusters)
        }

    def find_counted_rows(self, indicators: LevelIndicators) -> Array | slice:
        """Return an indexer of the rows of `indicators` that are not singletons."""
        return ~indicators.find_rows(self._is_removed) if self.singleton_count else slice(None)

    def collect_evidence(
        self, indicators: LevelIndicators, row_clusters: Array, counted_rows: Array | slice
    ) -> NestingEvidence:
        """Return the factors that are nested in `row_clusters`, shape (n,), in `counted_rows`."""
        clusters_by_factor, row_clusters = {}, row_clusters[counted_rows]
        for index in self._level_count_by_factor:
            codes = indicators.codes[index][counted_rows]
            clusters = np.full(indicators.level_counts[index], _NO_CLUSTER, np.int64)
            for rows in (slice(_PROBE_ROW_COUNT), slice(None)):
                clusters[codes[rows]] = row_clusters[rows]
                if (clusters.take(codes[rows]) != row_clusters[rows]).any():
                    break
            else:
                clusters_by_factor[index] = clusters
        return NestingEvidence(clusters_by_factor)

    def count_effects(self, evidence: Sequence[NestingEvidence]) -> int:
        """Return the effects' share of K, given the `evidence` for each cluster variable."""
        return sum(
            level_count - 1
            for index, level_count in self._level_count_by_factor.items()
            if not any(index in entry.clusters_by_factor for entry in evidence)
        )
