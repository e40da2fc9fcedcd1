"""Moments and exact quantiles of a column, independent of how its rows are split into chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from formreg.design.expressions.operands import ExpressionDataError
from formreg.numerics.arrays import Array, compute_norms

# Applies a function to the values of each chunk, and merges the results pairwise.
type MapReduce = Callable[[Callable[[Array], Any], Callable[[Any, Any], Any]], Any]
# Computes the parameters of a transform from the training values of its argument.
type StateEstimator = Callable[[ColumnStatistics], list[float]]
# Returns the stored parameters of a transform, calling the estimator only if there are none.
type StateGetter = Callable[[StateEstimator], list[float]]
# The count of values below each edge, and the minimum and maximum ordinal in each bin.
type _Histograms = tuple[Array, Array, Array]

# Each pass resolves 14 of the 64 bits of an order statistic.
_BIN_COUNT = 2**14
_SIGN_BIT = np.int64(-(2**63))
# Successive partitions are faster than one sort for this few ranks among this many values.
_MAX_PARTITION_RANKS, _MIN_PARTITION_SIZE = 8, 10_000
# `count_distinct` first searches a prefix with this many rows for each value that it needs.
_PREFIX_ROWS_PER_VALUE = 20


@dataclass(frozen=True)
class Moments:
    """Mergeable summary statistics of a numeric column.

    `centered_norm` is the Euclidean norm of the deviations from the mean. It is stored instead of
    their sum of squares, which can overflow.
    """

    count: int
    mean: float
    centered_norm: float
    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, values: Array) -> Moments:
        """Compute the moments of the 1-D array `values`, which has no NaN."""
        if values.size == 0:
            return cls(0, 0.0, 0.0, np.inf, -np.inf)
        mean = values.mean()
        deviations = values - mean
        centered_norm = float(compute_norms(deviations[:, None])[0])
        corrected_mean = float(mean + deviations.mean())
        return cls(values.size, corrected_mean, centered_norm, values.min(), values.max())

    @classmethod
    def from_frequencies(cls, values: Array, frequencies: Array) -> Moments:
        """Compute the moments of `values`, each repeated by its positive entry in `frequencies`."""
        moments = cls.from_values(values)
        if not moments.count:
            return moments
        mean = moments.mean + float(np.average(values - moments.mean, weights=frequencies))
        deviations = (values - mean) * np.sqrt(frequencies)
        centered_norm = float(compute_norms(deviations[:, None])[0])
        return cls(int(frequencies.sum()), mean, centered_norm, moments.minimum, moments.maximum)

    def merge_moments(self, other: Moments) -> Moments:
        """Return the moments of the values of `self` and `other` together."""
        if not (self.count and other.count):
            return self if self.count else other
        count, mean_difference = self.count + other.count, other.mean - self.mean
        between_norm = mean_difference * math.sqrt(self.count * other.count / count)
        return Moments(
            count,
            self.mean + mean_difference * other.count / count,
            math.hypot(self.centered_norm, other.centered_norm, between_norm),
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
        )

    @property
    def sd(self) -> float:
        """The sample standard deviation, or NaN for fewer than two values."""
        return self.centered_norm / math.sqrt(self.count - 1) if self.count > 1 else np.nan


def drop_missing_values(values: Array) -> Array:
    """Return the 1-D array `values` without NaNs. Raise ExpressionDataError for an infinity."""
    if np.isfinite(values.sum()):
        return values
    if infinite_count := np.isinf(values).sum():
        raise ExpressionDataError(f"its argument is infinite in {infinite_count:,} of the rows.")
    return values[~np.isnan(values)]


class ColumnStatistics:
    """Statistics of the non-missing values of one expression, computed on demand by map-reduce.

    `is_in_memory` is True if the values can be gathered into one array.
    """

    def __init__(self, map_reduce: MapReduce, is_in_memory: bool) -> None:
        self._map_reduce = map_reduce
        self._is_in_memory = is_in_memory

    def map_reduce[Result](
        self, function: Callable[[Array], Result], merge: Callable[[Result, Result], Result]
    ) -> Result:
        """Apply `function` to the values of each chunk, and combine the results with `merge`."""
        result: Result = self._map_reduce(function, merge)
        return result

    def filter_range(self, lower: float, upper: float) -> ColumnStatistics:
        """Return the statistics of the values from `lower` to `upper` inclusive."""

        def map_reduce[Result](
            function: Callable[[Array], Result], merge: Callable[[Result, Result], Result]
        ) -> Result:
            return self.map_reduce(lambda x: function(x[(x >= lower) & (x <= upper)]), merge)

        return ColumnStatistics(map_reduce, self._is_in_memory)

    @cached_property
    def moments(self) -> Moments:
        """The moments of the values. Raises ExpressionDataError if there are no values."""
        moments = self.map_reduce(Moments.from_values, Moments.merge_moments)
        if moments.count == 0:
            raise ExpressionDataError(
                "the transform's parameters cannot be estimated: every row is missing."
            )
        return moments

    def compute_range(self) -> list[float]:
        """Return [minimum, maximum], which is [inf, -inf] if there are no values."""
        minimum, maximum = self.map_reduce(
            lambda values: (values.min(initial=np.inf), values.max(initial=-np.inf)),
            lambda first, second: (min(first[0], second[0]), max(first[1], second[1])),
        )
        return [float(minimum), float(maximum)]

    def count_distinct(self, limit: int) -> int:
        """Return the number of distinct values, or `limit` if there are more."""

        def find_distinct(values: Array) -> Array:
            distinct = np.unique(values[: _PREFIX_ROWS_PER_VALUE * limit])
            return (distinct if len(distinct) >= limit else np.unique(values))[:limit]

        def merge_distinct(first: Array, second: Array) -> Array:
            return np.union1d(first, second)[:limit]

        return len(self.map_reduce(find_distinct, merge_distinct))

    def compute_quantiles(self, probabilities: Sequence[float]) -> list[float]:
        """Return the exact quantiles at `probabilities`, by R's default definition (type 7)."""
        values = self.map_reduce(np.copy, np.append) if self._is_in_memory else np.empty(0)
        count = len(values) or self.moments.count
        # The operations are in R's order, since rounding decides whether a knot equals a tie.
        fractional_ranks = 1 + (count - 1) * np.asarray(probabilities)
        lower_ranks, upper_ranks = np.floor(fractional_ranks), np.ceil(fractional_ranks)
        ranks = np.concatenate([lower_ranks, upper_ranks]).astype(np.int64) - 1
        if len(values):
            order_statistics = _select_order_statistics(values, ranks)
        else:
            order_statistics = self._search_order_statistics(ranks)
        lower, upper = order_statistics.reshape(2, -1)
        fraction = fractional_ranks - lower_ranks
        interpolated = (1 - fraction) * lower + fraction * upper
        return list(np.where(lower == upper, lower, interpolated).tolist())

    def _search_order_statistics(self, ranks: Array) -> Array:
        """Return the order statistics at the zero-based `ranks`, in at most five passes.

        Each pass computes a histogram over the interval of ordinals that contains each order
        statistic, and narrows the interval to the range of the values in one bin.
        """
        extremes = np.array([self.moments.minimum, self.moments.maximum])
        full_interval = tuple(_convert_to_ordinals(extremes).tolist())
        interval_by_rank = dict.fromkeys(ranks.tolist(), full_interval)
        while unresolved := sorted(
            {pair for pair in interval_by_rank.values() if pair[0] < pair[1]}
        ):
            edges = np.array([_compute_bin_edges(*interval) for interval in unresolved])
            counts_below, minima, maxima = self.map_reduce(
                partial(_compute_histograms, edges), _merge_histograms
            )
            for rank, interval in interval_by_rank.items():
                if interval in unresolved:
                    row = unresolved.index(interval)
                    column = np.searchsorted(counts_below[row], rank, side="right") - 1
                    interval_by_rank[rank] = (int(minima[row, column]), int(maxima[row, column]))
        ordinals = np.array([interval_by_rank[rank][0] for rank in ranks.tolist()])
        return _reflect_negatives(ordinals).view(np.float64)


def _select_order_statistics(values: Array, ranks: Array) -> Array:
    """Return the order statistics of `values` at the zero-based `ranks`. Reorders `values`."""
    if len(ranks) > _MAX_PARTITION_RANKS or len(values) < _MIN_PARTITION_SIZE:
        values.sort()
    else:
        # numpy's partition is faster than a sort only when it is given one rank at a time.
        start = 0
        for rank in sorted(set(ranks.tolist())):
            tail = values[start:]
            if rank == start:
                minimum_index = int(tail.argmin())
                tail[[0, minimum_index]] = tail[[minimum_index, 0]]
            else:
                tail.partition(rank - start)
            start = rank + 1
    return np.asarray(values[ranks])


def _reflect_negatives(bits: Array) -> Array:
    """Convert the int64 `bits` between sign-magnitude and two's complement, in either direction."""
    return np.where(bits < 0, _SIGN_BIT - bits, bits)


def _convert_to_ordinals(values: Array) -> Array:
    """Map float64 `values` to int64 ordinals, which sort in the same order."""
    return _reflect_negatives(np.ascontiguousarray(values).view(np.int64))


def _compute_bin_edges(lower: int, upper: int) -> list[int]:
    """Return the edges of equal half-open bins that cover the ordinals `lower` to `upper`."""
    return [lower + (upper + 1 - lower) * index // _BIN_COUNT for index in range(_BIN_COUNT + 1)]


def _compute_histograms(edges: Array, values: Array) -> _Histograms:
    """Return a histogram of `values` for each row of `edges`, (interval_count, bin_count + 1).

    The counts have the shape of `edges`, and the minima and maxima have one column fewer.
    """
    int64_range = np.iinfo(np.int64)
    ordinals = np.append(np.sort(_convert_to_ordinals(values)), int64_range.max)
    counts_below = np.searchsorted(ordinals, edges)
    is_occupied = counts_below[:, 1:] > counts_below[:, :-1]
    minima = np.where(is_occupied, ordinals[counts_below[:, :-1]], int64_range.max)
    maxima = np.where(is_occupied, ordinals[counts_below[:, 1:] - 1], int64_range.min)
    return counts_below, minima, maxima


def _merge_histograms(first: _Histograms, second: _Histograms) -> _Histograms:
    """Combine the histograms of two chunks, which have the same edges."""
    return first[0] + second[0], np.minimum(first[1], second[1]), np.maximum(first[2], second[2])
