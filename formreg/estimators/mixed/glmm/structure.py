"""The sparsity structure of the random-effects matrix Z.

Rows are sorted by the largest grouping. A *unit* is a run of rows with the same row of Z, so with
random intercepts alone the linear algebra costs nothing for each row. The *nested* groupings are
the largest and a chain in which each contains the one before. The others are *crossed*.

A vector of random effects is flat: the (q, level_count) values of each nested grouping, then those
of each crossed one. Its *local* form, of shape (column_count, unit_count), has the entries that
each unit multiplies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from formreg.numerics.arrays import Array

# Rows are merged into units only if that at least halves their number.
_MIN_ROWS_PER_UNIT = 2
# A coupling matrix is stored densely if at least this fraction of its entries are nonzero, or if
# it is so small that constructing a sparse matrix takes longer than a dense product.
_MIN_DENSE_FRACTION, _SMALL_MATRIX_SIZE = 0.1, 20_000
# The number of matrix entries that a sparse product gathers at a time, which fit in the cache.
_GATHER_SIZE = 100_000


def sum_by_index(indices: Array, values: Array, size: int) -> Array:
    """Return the sums, shape (..., size), of `values`, shape (..., n), by `indices`, shape (n,)."""
    rows = values.reshape(-1, len(indices))
    sums = np.empty((len(rows), size))
    for row, total in zip(rows, sums, strict=True):
        total[:] = np.bincount(indices, row, size)
    return sums.reshape(*values.shape[:-1], size)


class Runs:
    """A partition of the last axis of an array into runs, which begin where `is_start` is True."""

    def __init__(self, is_start: Array) -> None:
        self.starts = np.flatnonzero(is_start)
        self.lengths = np.diff(self.starts, append=len(is_start))
        self.is_identity = len(self.starts) == len(is_start)

    def sum_values(self, values: Array) -> Array:
        """Return the sum of each run of `values`, which may be `values` itself."""
        return values if self.is_identity else np.add.reduceat(values, self.starts, axis=-1)

    def repeat_values(self, values: Array) -> Array:
        """Return the value of each run at each of its elements, which may be `values` itself."""
        return values if self.is_identity else values.repeat(self.lengths, axis=-1)


@dataclass(frozen=True, eq=False)
class Coupling:
    """The nonzero *cells* of the matrix between a nested grouping and the crossed effects.

    Cell i joins level `levels[i]` to crossed effect `effects[i]`, in row-major order of a matrix
    of `shape`. Values have shape (q, cell_count), for q columns of the grouping.
    """

    levels: Array
    effects: Array
    shape: tuple[int, int]

    @classmethod
    def from_pairs(
        cls, levels: Array, effects: Array, shape: tuple[int, int]
    ) -> tuple[Coupling, Array]:
        """Return the cells of the broadcast `levels` and `effects`, and each pair's cell index."""
        keys, cell_indices = np.unique((levels * shape[1] + effects).ravel(), return_inverse=True)
        return cls(keys // shape[1], keys % shape[1], shape), cell_indices

    @cached_property
    def level_runs(self) -> Runs:
        """The cells of each level."""
        return Runs(np.diff(self.levels, prepend=-1))

    @cached_property
    def _is_dense(self) -> bool:
        """Whether products are faster with a dense matrix."""
        max_size = max(len(self.levels) / _MIN_DENSE_FRACTION, _SMALL_MATRIX_SIZE)
        return self.shape[0] * self.shape[1] <= max_size

    @cached_property
    def _flat_indices(self) -> Array:
        """The index of each cell in the flattened matrix."""
        return np.asarray(self.levels * self.shape[1] + self.effects)

    @cached_property
    def _cell_batches(self) -> list[Array]:
        """The cell indices, shape (levels, cells), of batches of levels with equal cell counts."""
        runs, batches = self.level_runs, []
        for length in np.unique(runs.lengths).tolist():
            cells = runs.starts[runs.lengths == length, None] + np.arange(length)
            batch_size = max(_GATHER_SIZE // length**2, 1)
            batches += np.split(cells, range(batch_size, len(cells), batch_size))
        return batches

    def _build_dense(self, values: Array) -> Array:
        """Return the matrices of `values`, stacked to shape (q * level_count, effect_count)."""
        matrix = np.zeros((len(values), self.shape[0] * self.shape[1]))
        for row, row_values in zip(matrix, values, strict=True):
            row[self._flat_indices] = row_values
        return matrix.reshape(-1, self.shape[1])

    def _build_sparse(self, values: Array) -> scipy.sparse.csr_array:
        """Return the matrix of `_build_dense` in sparse form."""
        count = len(values)
        pointers = np.append(0, np.tile(self.level_runs.lengths, count).cumsum())
        return scipy.sparse.csr_array(
            (values.ravel(), np.tile(self.effects, count), pointers),
            (count * self.shape[0], self.shape[1]),
        )

    def compute_cross_product(self, left: Array, right: Array) -> Array:
        """Return L'R, shape (effect_count, effect_count), for the values `left` and `right`."""
        if self._is_dense:
            return np.asarray(self._build_dense(left).T @ self._build_dense(right))
        return np.asarray((self._build_sparse(left).T @ self._build_sparse(right)).toarray())

    def multiply_at_cells(self, values: Array, symmetric: Array) -> Array:
        """Return the entries at the cells of the product of `values` and a `symmetric` matrix."""
        if self._is_dense:
            dense_product = self._build_dense(values) @ symmetric
            return np.asarray(dense_product.reshape(len(values), -1).take(self._flat_indices, 1))
        product = np.empty(values.shape)
        for cells in self._cell_batches:
            effects = self.effects[cells]
            blocks = symmetric.take(effects[:, :, None] * self.shape[1] + effects[:, None, :])
            product[:, cells] = (values[:, cells].swapaxes(0, 1) @ blocks).swapaxes(0, 1)
        return product


@dataclass(frozen=True, eq=False)
class NestedGrouping:
    """One nested grouping, whose effects are at `effect_slice` of a flat vector.

    `parent_levels` and `parent_cells` map its levels and the cells of its `coupling` to those of
    the next nested grouping, and are None for the last. `coupling` is None if nothing is crossed.
    """

    column_count: int
    level_count: int
    effect_slice: slice
    coupling: Coupling | None
    parent_levels: Array | None
    parent_cells: Array | None


class RandomStructure:
    """The units of Z, and the positions of their random effects.

    Parameters
    ----------
    codes
        The level of each row, shape (n,), for each grouping in elimination order.
    columns
        The random-effect columns, shape (q, n), for each grouping.
    nested_count
        The number of leading groupings that are nested.

    Attributes
    ----------
    unit_rows, group_units : Runs
        The sorted rows of each unit, and the units of each level of the first grouping.
    columns : ndarray, shape (column_count, unit_count)
        The columns of all groupings.
    unit_codes : list of ndarray, shape (unit_count,)
        The level of each unit, for each grouping.
    crossed_indices : ndarray, shape (crossed column count, unit_count)
        The index among the crossed effects that each unit's crossed columns multiply.
    unit_cells : ndarray, shape (crossed_indices.size,)
        The corresponding cells of the first grouping's coupling.
    """

    def __init__(self, codes: Sequence[Array], columns: Sequence[Array], nested_count: int) -> None:
        level_counts = [int(values.max()) + 1 for values in codes]
        self._row_order = _find_row_order(codes[0], level_counts[0])
        sorted_codes = self.sort_rows(np.array(codes))
        sorted_columns = self.sort_rows(np.concatenate(columns))
        self.unit_rows = _find_units(sorted_codes, sorted_columns)
        self.columns = sorted_columns.take(self.unit_rows.starts, axis=1)
        self.unit_codes = list(sorted_codes.take(self.unit_rows.starts, axis=1))
        self.group_units = Runs(np.diff(self.unit_codes[0], prepend=-1))
        self.shapes = [(len(q), count) for q, count in zip(columns, level_counts, strict=True)]
        offsets = np.cumsum([0, *(q * count for q, count in self.shapes)]).tolist()
        self.effect_slices = list(map(slice, offsets[:-1], offsets[1:], strict=True))
        self.effect_count, self.crossed_start = offsets[-1], offsets[nested_count]
        self.crossed_count = self.effect_count - self.crossed_start
        self.nested_column_count = sum(q for q, _ in self.shapes[:nested_count])
        indices = np.concatenate(
            [
                offset + count * np.arange(q)[:, None] + unit_codes
                for offset, (q, count), unit_codes in zip(
                    offsets[:-1], self.shapes, self.unit_codes, strict=True
                )
            ]
        )
        self._nested_indices = indices[: self.nested_column_count, self.group_units.starts]
        self.crossed_indices = indices[self.nested_column_count :] - self.crossed_start
        coupling, self.unit_cells = None, np.zeros(0, np.intp)
        if self.crossed_count:
            coupling, self.unit_cells = Coupling.from_pairs(
                self.unit_codes[0], self.crossed_indices, (level_counts[0], self.crossed_count)
            )
        self.nested = self._link_nested_groupings(nested_count, coupling)

    def _link_nested_groupings(
        self, nested_count: int, coupling: Coupling | None
    ) -> list[NestedGrouping]:
        """Return the nested groupings, given the `coupling` of the first."""
        nested = []
        for index, (column_count, level_count) in enumerate(self.shapes[:nested_count]):
            parent_levels = parent_cells = parent_coupling = None
            if index + 1 < nested_count:
                parent_levels = np.empty(level_count, np.intp)
                parent_levels[self.unit_codes[index]] = self.unit_codes[index + 1]
                if coupling is not None:
                    shape = self.shapes[index + 1][1], self.crossed_count
                    parent_coupling, parent_cells = Coupling.from_pairs(
                        parent_levels[coupling.levels], coupling.effects, shape
                    )
            effects = self.effect_slices[index]
            nested.append(
                NestedGrouping(
                    column_count, level_count, effects, coupling, parent_levels, parent_cells
                )
            )
            coupling = parent_coupling
        return nested

    @cached_property
    def crossed_pair_indices(self) -> Array:
        """The flat index in the crossed Gram matrix of each pair of a unit's crossed columns."""
        return np.asarray(self.crossed_indices[:, None] * self.crossed_count + self.crossed_indices)

    def sort_rows(self, values: Array) -> Array:
        """Return `values`, shape (..., n), with the rows in sorted order."""
        if self._row_order is None:
            return np.ascontiguousarray(values)
        # One vector at a time is three times faster than `take` along the last axis.
        output = np.empty(values.shape, values.dtype)
        for index in np.ndindex(values.shape[:-1]):
            values[index].take(self._row_order, out=output[index], mode="clip")
        return output

    def gather_effects(self, effects: Array) -> Array:
        """Return the local form of the flat vector `effects`."""
        nested = self.group_units.repeat_values(effects.take(self._nested_indices))
        if not self.crossed_count:
            return nested
        return np.concatenate([nested, effects[self.crossed_start :].take(self.crossed_indices)])

    def scatter_sums(self, local_values: Array) -> Array:
        """Return the flat vector of the sums of `local_values`: the adjoint of `gather_effects`."""
        group_sums = self.group_units.sum_values(local_values[: self.nested_column_count]).ravel()
        sums = np.bincount(self._nested_indices.ravel(), group_sums, self.effect_count)
        if self.crossed_count:
            crossed_values = local_values[self.nested_column_count :].ravel()
            sums[self.crossed_start :] = np.bincount(self.crossed_indices.ravel(), crossed_values)
        return sums


def _find_row_order(codes: Array, level_count: int) -> Array | None:
    """Return the indices that sort `codes` stably, or None if they are sorted."""
    if not np.count_nonzero(codes[1:] < codes[:-1]):
        return None
    # numpy uses a radix sort for integers of at most 16 bits.
    return np.argsort(codes.astype(np.min_scalar_type(level_count)), kind="stable")


def _find_units(codes: Array, columns: Array) -> Runs:
    """Return the runs with equal `codes` and `columns`, or single rows if most are short."""
    is_start = np.ones(codes.shape[1], dtype=bool)
    is_start[1:] = (codes[:, 1:] != codes[:, :-1]).any(axis=0)
    is_start[1:] |= (columns[:, 1:] != columns[:, :-1]).any(axis=0)
    if _MIN_ROWS_PER_UNIT * np.count_nonzero(is_start) > len(is_start):
        is_start[:] = True
    return Runs(is_start)
