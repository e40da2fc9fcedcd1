"""Exact nearest-neighbour search, by a k-d tree or by brute force where a tree cannot prune."""

import math

import numpy as np
import scipy

from formreg.numerics.arrays import Array, compute_norms
from formreg.parallel import map_row_blocks, split_rows

# A tile of query-to-point distances stays in cache.
_TILE_CELL_COUNT, _TILE_POINT_COUNT = 2_000_000, 16_384
_MIN_GROUP_COUNT = 256
# Queries are clipped to this many times the largest point norm, so that float32 squares are finite.
_MAX_QUERY_COORDINATE = 1e15
# Bounds on the float32 error of a distance: relative, per term of the dot product, and absolute.
_FLOAT32_ROUNDING, _FLOAT32_UNDERFLOW = 4e-7, 1e-30


class TreeSearch:
    """A k-d tree over `points`, shape (n, d)."""

    def __init__(self, points: Array) -> None:
        self._tree = scipy.spatial.KDTree(points, balanced_tree=False)

    def find_nearest(self, queries: Array, k: int) -> tuple[Array, Array]:
        """Return the sorted distances and indices, shape (q, k), of each query's nearest points."""
        distances, indices = self._tree.query(queries, k)
        return distances.reshape(-1, k), indices.reshape(-1, k)


class BruteForceSearch:
    """A search of `points`, shape (n, d), that screens in float32 and ranks in float64."""

    def __init__(self, points: Array) -> None:
        self._points = points
        norms = compute_norms(points, axis=1)
        self._scale = norms.max() or 1.0
        # Each column is [-2 x, |x|²] for a scaled point x, so [q, 1] times it is |q - x|² - |q|².
        self._augmented = augmented = np.empty((len(points), points.shape[1] + 1), np.float32).T
        map_row_blocks(
            lambda rows: np.divide(points[rows].T, -self._scale / 2, out=augmented[:-1, rows]),
            len(points),
        )
        augmented[-1] = np.square(norms / self._scale)

    def find_nearest(self, queries: Array, k: int) -> tuple[Array, Array]:
        """Return the sorted distances and indices, shape (q, k), of each query's nearest points."""
        distances, indices = np.empty((len(queries), k)), np.empty((len(queries), k), np.intp)
        group_count = min(max(8 * k, _MIN_GROUP_COUNT), len(self._points))
        group_size = math.ceil(min(_TILE_POINT_COUNT, len(self._points)) / group_count)
        for rows in split_rows(len(queries), _TILE_CELL_COUNT // (group_size * group_count) + 1):
            batch = queries[rows]
            query_indices, point_indices = self._screen_points(batch, k, group_size, group_count)
            differences = batch[query_indices] - self._points[point_indices]
            exact_distances = np.sqrt(np.einsum("ij,ij->i", differences, differences))
            order = np.lexsort((exact_distances, query_indices))
            starts = np.searchsorted(query_indices[order], np.arange(len(batch)))
            nearest = order[starts[:, None] + np.arange(k)]
            distances[rows], indices[rows] = exact_distances[nearest], point_indices[nearest]
        return distances, indices

    def _screen_points(
        self, queries: Array, k: int, group_size: int, group_count: int
    ) -> tuple[Array, Array]:
        """Return the query and point indices of pairs that include each query's `k` nearest.

        Each tile of points is divided into `group_count` groups of `group_size`. The k-th smallest
        of the groups' minimum distances bounds the k-th distance, and few points are within it.
        """
        scaled = np.ones((len(queries), len(self._augmented)), np.float32)
        scaled[:, :-1] = np.clip(
            queries / self._scale, -_MAX_QUERY_COORDINATE, _MAX_QUERY_COORDINATE
        )
        error_scales = 4 * np.einsum("ij,ij->i", scaled[:, :-1], scaled[:, :-1])
        relative_error = _FLOAT32_ROUNDING * (scaled.shape[1] + 3)
        tile = np.empty((len(scaled), group_size * group_count), np.float32)
        grouped_tile = tile.reshape(-1, group_size, group_count)
        running_minima = np.full((len(scaled), group_count), np.inf, np.float32)
        candidates = []
        for tile_number, rows in enumerate(split_rows(len(self._points), tile.shape[1]), 1):
            point_count = rows.stop - rows.start
            np.matmul(scaled, self._augmented[:, rows], out=tile[:, :point_count])
            tile[:, point_count:] = np.inf
            minima = grouped_tile.min(axis=1)
            np.minimum(running_minima, minima, out=running_minima)
            # The bounds decrease ever more slowly, so they are updated at powers of two.
            if tile_number.bit_count() == 1 or rows.stop == len(self._points):
                bounds = np.partition(running_minima, k - 1, axis=1)[:, k - 1]
                bounds += relative_error * (np.abs(bounds) + error_scales) + _FLOAT32_UNDERFLOW
            query_indices, groups = np.divmod(
                np.flatnonzero(minima <= bounds[:, None]), group_count
            )
            group_distances = grouped_tile[query_indices, :, groups]
            pairs, members = np.nonzero(group_distances <= bounds[query_indices, None])
            point_indices = rows.start + members * group_count + groups[pairs]
            candidates.append(
                (query_indices[pairs], point_indices, group_distances[pairs, members])
            )
        query_indices, point_indices, distances = map(np.concatenate, zip(*candidates, strict=True))
        is_within_bound = distances <= bounds[query_indices]
        return query_indices[is_within_bound], point_indices[is_within_bound]


def build_point_search(points: Array) -> TreeSearch | BruteForceSearch:
    """Return the faster search structure for `points`, shape (n, d)."""
    # A tree visits most of its leaves unless n is far above 2**d.
    max_tree_dimension = max(math.log2(len(points)) - 6, 4)
    return TreeSearch(points) if points.shape[1] <= max_tree_dimension else BruteForceSearch(points)
