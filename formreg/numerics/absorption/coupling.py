"""Threaded products with the tables C of the largest factor's levels by those of other factors."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from formreg.numerics.absorption.tables import SparseTable, split_levels
from formreg.numerics.arrays import Array
from formreg.parallel import get_worker_count, map_in_threads

# A table with at least this share of nonzero cells is multiplied as a dense array.
_MIN_DENSE_SHARE = 0.25
# A thread repays its start only on this many table entries.
_MIN_PARTITION_ENTRY_COUNT = 150_000


def is_dense(table: sparse.csr_array) -> bool:
    """Return whether `table` has so few zeros that a dense array is the better format."""
    return bool(table.nnz >= _MIN_DENSE_SHARE * table.shape[0] * table.shape[1])


class _Partition(NamedTuple):
    """The `rows` of each table, and their inverse weights, shape (row_count, 1)."""

    rows: slice
    tables: list[SparseTable | Array]
    inverse_weights: Array

    def multiply_vectors(self, parts: Sequence[Array]) -> Array:
        """Return these rows of W1^-1 C times the stacked `parts`."""
        product, *others = (table @ part for table, part in zip(self.tables, parts, strict=True))
        for other in others:
            product += other
        product *= self.inverse_weights
        return np.asarray(product)

    def multiply_transposed(self, vectors: Array) -> Array:
        """Return the transpose of these rows of C times `vectors`."""
        return np.concatenate([table.T @ vectors for table in self.tables])


class Coupling:
    """The matrix C, with m columns, of `tables` side by side, and the weights W1 of its rows."""

    def __init__(self, tables: Sequence[sparse.csr_array], inverse_weights: Array) -> None:
        self._level_counts = [table.shape[1] for table in tables]
        entry_count = sum(table.nnz for table in tables)
        count = max(min(get_worker_count(), entry_count // _MIN_PARTITION_ENTRY_COUNT), 1)
        bounds = (index * len(inverse_weights) // count for index in range(count + 1))
        self._partitions = [
            _Partition(
                rows, [_select_rows(table, rows) for table in tables], inverse_weights[rows, None]
            )
            for rows in (slice(*pair) for pair in pairwise(bounds))
        ]

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return W1^-1 C @ `vectors`, where `vectors` has shape (m, k)."""
        parts = split_levels(vectors, self._level_counts)
        return np.concatenate(
            self._map_partitions(lambda partition: partition.multiply_vectors(parts))
        )

    def multiply_transposed(self, vectors: Array) -> Array:
        """Return C' @ `vectors`, shape (m, k)."""
        return self._sum_partitions(
            lambda partition: partition.multiply_transposed(vectors[partition.rows])
        )

    def multiply_gram(self, vectors: Array) -> Array:
        """Return C' W1^-1 C @ `vectors`, shape (m, k)."""
        parts = split_levels(vectors, self._level_counts)
        return self._sum_partitions(
            lambda partition: partition.multiply_transposed(partition.multiply_vectors(parts))
        )

    def _map_partitions(self, function: Callable[[_Partition], Array]) -> list[Array]:
        """Return `function` of each partition."""
        return map_in_threads(function, self._partitions, len(self._partitions) > 1)

    def _sum_partitions(self, function: Callable[[_Partition], Array]) -> Array:
        """Return the sum of `function` over the partitions."""
        first, *others = self._map_partitions(function)
        return sum(others, first)


def _select_rows(table: sparse.csr_array, rows: slice) -> sparse.csr_array | Array:
    """Return the `rows` of `table`, in the format that multiplies fastest."""
    pointers = table.indptr[rows.start : rows.stop + 1]
    entries, shape = slice(pointers[0], pointers[-1]), (len(pointers) - 1, table.shape[1])
    # This shares the entries' memory, which indexing would copy.
    selected = sparse.csr_array(
        (table.data[entries], table.indices[entries], pointers - pointers[0]), shape
    )
    return selected.toarray() if is_dense(table) else selected
