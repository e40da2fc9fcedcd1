"""The values of the k rows nearest to a query, with ties averaged.

Equidistant rows share the ranks that they would occupy, and each of those ranks gets their mean.
That is the average over all ways of breaking the tie, so it does not depend on the row order.
"""

import numpy as np

from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.solvers.point_search import build_point_search
from formreg.parallel import split_rows

# Distances are tied if they differ by less than this fraction of the coordinates' magnitude.
_DISTANCE_TOLERANCE = 4e-15
# A search that may have truncated a tie is repeated with this many times as many points, in batches
# of at most this many query-point pairs.
_GROWTH_FACTOR, _MAX_PAIR_COUNT = 4, 200_000


class NeighborIndex:
    """An index of `points`, shape (n, d), that carry v kinds of `values`, shape (v, n).

    `center`, shape (d,), was subtracted from the points after they were recorded, so it
    contributes to their rounding error.
    """

    def __init__(self, points: Array, values: Array, center: Array) -> None:
        self._row_count, self._center_magnitudes = len(points), np.abs(center)
        ones_and_values = np.concatenate([np.ones((1, len(points))), values])
        self._points, sums = _merge_duplicate_points(points, ones_and_values)
        self._counts, self._value_sums = sums[0], sums[1:]
        self._search = build_point_search(self._points)

    def find_neighbor_values(self, queries: Array, k: int) -> Array:
        """Return the values of the `k` nearest rows to each query, shape (v, q, k), by rank."""
        return self._aggregate_tied_values(queries, k, k + 1)

    def _aggregate_tied_values(self, queries: Array, k: int, search_size: int) -> Array:
        """Compute `find_neighbor_values` from the `search_size` nearest distinct points.

        The search is enlarged for queries whose last tie may extend beyond those points.
        """
        distinct_count = len(self._counts)
        distances, indices = self._search.find_nearest(queries, min(search_size, distinct_count))
        is_group_start = self._find_tie_group_starts(queries, distances, indices)
        if distinct_count == self._row_count and is_group_start.all():
            return self._value_sums.take(indices[:, :k], axis=1)
        counts, starts = self._counts[indices], np.flatnonzero(is_group_start)
        group_sizes = np.add.reduceat(counts.ravel(), starts)
        group_sums = np.add.reduceat(self._value_sums.take(indices.ravel(), axis=1), starts, axis=1)
        means = group_sums / group_sizes
        nearer_counts = (counts.cumsum(axis=1) - counts).ravel()[starts]
        rank_counts = np.clip(k - nearer_counts, 0, group_sizes).astype(np.intp)
        values = means.repeat(rank_counts, axis=1).reshape(len(means), len(queries), k)
        if search_size < distinct_count:
            last_groups = is_group_start.sum(axis=1).cumsum() - 1
            truncated = np.flatnonzero(rank_counts[last_groups])
            larger_size = _GROWTH_FACTOR * search_size
            for rows in split_rows(len(truncated), _MAX_PAIR_COUNT // larger_size + 1):
                batch = truncated[rows]
                values[:, batch] = self._aggregate_tied_values(queries[batch], k, larger_size)
        return np.asarray(values)

    def _find_tie_group_starts(self, queries: Array, distances: Array, indices: Array) -> Array:
        """Return a mask of the sorted `distances`, shape (q, s), that exceed the previous one.

        The tolerance is the rounding error of the coordinates in which the two points differ.
        """
        magnitudes = np.abs(queries) + self._center_magnitudes
        # Each gap in units of the tolerance, less the rounding error of the distance itself.
        gaps = np.full(distances.shape, np.inf)
        gaps[:, 1:] = (distances[:, 1:] - distances[:, :-1]) / _DISTANCE_TOLERANCE - distances[
            :, 1:
        ]
        query, rank = np.nonzero((gaps > 0) & (gaps <= compute_norms(magnitudes, axis=1)[:, None]))
        if len(query):
            differs = self._points[indices[query, rank]] != self._points[indices[query, rank - 1]]
            gaps[query, rank] -= compute_norms(magnitudes[query] * differs, axis=1)
        return gaps > 0


def _merge_duplicate_points(points: Array, values: Array) -> tuple[Array, Array]:
    """Return the m distinct `points`, shape (m, d), and the sums of their `values`, shape (v, m).

    A duplicate that a hash collision hides is harmless: it is treated as a tie.
    """
    # einsum avoids BLAS, whose threads would keep spinning during the search.
    hashes = np.einsum("ij,j->i", points, np.cos(np.arange(1.0, points.shape[1] + 1) ** 2))
    sorted_hashes = np.sort(hashes)
    if (sorted_hashes[1:] != sorted_hashes[:-1]).all():
        return points, values
    order = np.argsort(hashes)
    points = points[order]
    starts = np.flatnonzero(np.append(True, (points[1:] != points[:-1]).any(axis=1)))
    return points[starts], np.add.reduceat(values[:, order], starts, axis=1)
