"""The design matrix of one model frame, built one row block at a time."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from formreg.data.values import Factor, MatrixColumn
from formreg.design.conforming import conform_frame
from formreg.design.encoding.coded_terms import CodedTerm
from formreg.design.frame import ModelFrame
from formreg.design.spec import DesignSpec
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import (
    BlockLayout,
    BlockMatrix,
    DesignBlock,
    IndicatorColumns,
    allocate_buffer,
)
from formreg.numerics.linalg.factorization import factorize_block_matrix
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import (
    UNTHREADED_CELL_COUNT,
    VECTOR_BLOCK_ROW_COUNT,
    map_in_threads,
    map_partitions,
    split_rows,
)

# Writes a block's target columns, and returns the weights of its rows or None.
type TargetWriter = Callable[[DesignBlock], Array | None]
# Returns a variable's values in one block, given its key. See `DesignMatrix._read_variable`.
type _VariableReader = Callable[[str], Array]

# The mean of this many leading rows is close enough to the center, even if the rows are sorted.
_SHIFT_ROW_COUNT = 256
# With fewer rows than this, the cost of building a block is mostly Python overhead.
_MIN_BLOCK_ROW_COUNT = 2048
# In a design within both limits, every factor is stored densely. That avoids building the sparse
# block layout, which would nearly double the time of a 200-row fit.
_SMALL_DESIGN_CELL_COUNT = 50_000
_SMALL_DESIGN_COLUMN_COUNT = 200
# Up to this many columns, writing all indicator values is faster than scattering the ones.
_MAX_DENSE_OUTPUT_COLUMNS = 48
# A materialized matrix is written in at least this many blocks, to give every thread work.
_MIN_OUTPUT_BLOCK_COUNT = 8


class DesignMatrix:
    """The matrix X - shift, where X has the columns of `spec` and the used rows of `frame`.

    Blocks are built on demand, and a matrix that fits in one block is cached.

    Parameters
    ----------
    spec
        The columns and their encodings.
    frame
        The rows. Its values are converted in place to the types in `spec`.
    shift
        Of shape (column_count,), and 0 outside `spec.column_layout.shiftable_mask`. If it is None,
        `compute_r_factor` chooses one.
    force_dense
        Store every factor as dense columns, and none as integer codes.
    single_pass
        The matrix will be read only once, so cache it only if it is short.
    """

    def __init__(
        self,
        spec: DesignSpec,
        frame: ModelFrame,
        shift: Array | None = None,
        force_dense: bool = False,
        single_pass: bool = False,
    ) -> None:
        self.spec = spec
        self.frame = frame
        self.row_count = frame.row_count
        column_count = spec.column_count
        is_small = (
            self.row_count * column_count <= _SMALL_DESIGN_CELL_COUNT
            and column_count <= _SMALL_DESIGN_COLUMN_COUNT
        )
        if is_small or force_dense:
            self._storage = spec.column_layout.dense_storage
        else:
            self._storage = spec.column_layout.coded_storage
        if self._storage.indicator_terms:
            self.layout = spec.block_layout
        else:
            self.layout = BlockLayout(column_count, column_count)
        self._code_maps = conform_frame(spec, frame)
        self._shift: Array | None = None
        self._dense_shift: Array | None = None
        self._cached_block: DesignBlock | None = None
        cache_limit = _MIN_BLOCK_ROW_COUNT if single_pass else self.layout.get_block_row_count()
        if self.row_count <= cache_limit:
            self._cached_block = self._build_block(slice(0, self.row_count))
        if shift is not None:
            self._set_shift(shift)

    def get_block(self, rows: slice, target_count: int = 0, writable: bool = False) -> DesignBlock:
        """Return the block of `rows`, with `target_count` uninitialized target columns.

        Without targets and without `writable`, its buffer may be a read-only view of the cache.
        """
        if self._cached_block is None:
            return self._build_block(rows, target_count)
        buffer = dense = self._cached_block.buffer[:, rows]
        if target_count or writable:
            buffer = allocate_buffer(len(dense) + target_count, dense.shape[1])
            buffer[: len(dense)] = dense
        else:
            dense.flags.writeable = False
        indicators = [
            IndicatorColumns(
                cached.codes[rows], None if cached.values is None else cached.values[rows]
            )
            for cached in self._cached_block.indicators
        ]
        return DesignBlock(self.layout, rows, buffer, indicators)

    def map_blocks[Result](
        self, function: Callable[[DesignBlock], Result], scratch_per_row: int = 0
    ) -> list[Result]:
        """Apply `function` to each block in parallel, and return the results in row order.

        `scratch_per_row` is the number of temporary values that `function` allocates per row,
        which reduces the block size. A matrix with no rows has one empty block.
        """
        row_slices = self._split_rows(scratch_per_row)
        is_large = self._is_large(scratch_per_row)
        return map_in_threads(lambda rows: function(self.get_block(rows)), row_slices, is_large)

    def reduce_blocks[Result](
        self,
        function: Callable[[DesignBlock], Result],
        merge: Callable[[Result, Result], Result],
        scratch_per_row: int = 0,
    ) -> Result:
        """Apply `function` to each block as `map_blocks` does, and `merge` the results in order.

        Each thread merges as it proceeds, so the results are never all in memory.
        """

        def reduce_partition(row_slices: Iterable[slice]) -> Result:
            return reduce(merge, map(function, map(self.get_block, row_slices)))

        row_slices, is_large = self._split_rows(scratch_per_row), self._is_large(scratch_per_row)
        return reduce(merge, map_partitions(reduce_partition, row_slices, is_large))

    def sum_blocks(self, function: Callable[[DesignBlock], Array]) -> Array:
        """Return the sum of `function` over all blocks."""
        return self.reduce_blocks(function, np.add)

    def concatenate_blocks(self, function: Callable[[DesignBlock], Array]) -> Array:
        """Return the results of `function` on all blocks, joined to shape (..., row_count)."""
        results = self.map_blocks(function)
        return results[0] if len(results) == 1 else np.concatenate(results, axis=-1)

    def append_targets(
        self, target_count: int, write_targets: TargetWriter, target_shift: Array | None = None
    ) -> BlockMatrix:
        """Return the block matrix sqrt(W) [X - shift, Y - target_shift].

        For each block, `write_targets` writes the `target_count` columns of Y and returns the
        weights W. `target_shift` has shape (target_count, 1).
        """
        return _AugmentedMatrix(self, target_count, write_targets, target_shift)

    def estimate_shift(self) -> Array:
        """Return a shift of shape (column_count,) that approximately centers the columns."""
        return self.compute_leading_means(0, lambda block: None)

    def compute_r_factor(
        self, target_count: int, write_targets: TargetWriter, center_targets: bool = True
    ) -> RFactor:
        """Return the R factor of the weighted, shifted matrix [X Y] of `append_targets`.

        With `center_targets`, Y is shifted by its leading rows' means, and so is X if it has no
        shift yet. Otherwise Y is not shifted, and X keeps its shift or has none.
        """
        column_count = self.spec.column_count
        if center_targets:
            shift = self.compute_leading_means(target_count, write_targets)
        else:
            shift = np.zeros(column_count + target_count)
        if self._shift is None:
            self._set_shift(shift[:column_count])
        else:
            shift[:column_count] = self._shift
        target_shift = shift[column_count:, None] if center_targets else None
        augmented = self.append_targets(target_count, write_targets, target_shift)
        return RFactor(factorize_block_matrix(augmented), shift, self.spec.constant_column_count)

    @staticmethod
    def build_transposed(spec: DesignSpec, frame: ModelFrame) -> Array:
        """Return X' for `spec` on `frame`, as a dense array of shape (column_count, row_count)."""
        force_dense = spec.column_count <= _MAX_DENSE_OUTPUT_COLUMNS
        matrix = DesignMatrix(spec, frame, force_dense=force_dense)
        if matrix._cached_block is not None:
            return matrix._cached_block.get_dense_columns()
        output = np.zeros((spec.column_count, frame.row_count))
        if matrix.layout.coding is None:
            # Nothing is read back, so blocks need not fit in the CPU cache.
            block_size = min(frame.row_count // _MIN_OUTPUT_BLOCK_COUNT, VECTOR_BLOCK_ROW_COUNT)
            row_slices = split_rows(frame.row_count, max(block_size, _MIN_BLOCK_ROW_COUNT))
            map_in_threads(lambda rows: matrix._write_block(rows, output[:, rows]), row_slices)
        else:
            matrix.map_blocks(lambda block: block.write_columns(output[:, block.rows]))
        return output

    def _is_large(self, scratch_per_row: int) -> bool:
        """Return whether a pass has enough cells for a thread pool or BLAS to start threads."""
        return self.row_count * (self.spec.column_count + scratch_per_row) > UNTHREADED_CELL_COUNT

    def _split_rows(self, scratch_per_row: int) -> list[slice]:
        """Return the rows of each block, or one empty slice if the matrix has no rows."""
        block_size = self.layout.get_block_row_count(scratch_per_row)
        return split_rows(self.row_count, block_size) or [slice(0, 0)]

    def _set_shift(self, shift: Array) -> None:
        """Subtract `shift` from the cached block and all later ones. Call this at most once."""
        self._shift = shift
        self._dense_shift = shift[self._storage.dense_columns, None]
        if self._cached_block is not None:
            self._cached_block.buffer -= self._dense_shift

    def compute_leading_means(self, target_count: int, write_targets: TargetWriter) -> Array:
        """Return the weighted means of the leading rows of [X Y], for use as a shift.

        The result has shape (column_count + target_count,). It is 0 for columns that cannot be
        shifted, and for all columns if the design has no constant to absorb a shift.
        """
        column_count, dense_count = self.spec.column_count, self.layout.dense_count
        shift = np.zeros(column_count + target_count)
        if not (self.spec.constant_column_count and self.row_count):
            return shift
        block = self.get_block(slice(0, min(_SHIFT_ROW_COUNT, self.row_count)), target_count)
        weights = write_targets(block)
        if weights is None:
            means = np.add.reduce(block.buffer, axis=1) / block.buffer.shape[1]
        else:
            means = np.dot(block.buffer, weights / weights.sum())
        shift[column_count:] = means[dense_count:]
        shift[self._storage.dense_columns] = means[:dense_count]
        shift[:column_count] *= self.spec.column_layout.shiftable_mask
        return shift

    def _build_block(self, rows: slice, target_count: int = 0) -> DesignBlock:
        """Build the block of `rows` in a new buffer with `target_count` target columns."""
        block_row_count = min(rows.stop, self.row_count) - rows.start
        buffer = allocate_buffer(self.layout.dense_count + target_count, block_row_count)
        return self._write_block(rows, buffer)

    def _write_block(self, rows: slice, buffer: Array) -> DesignBlock:
        """Write the shifted dense columns of `rows` to `buffer`, and return the block."""
        indexer = self.frame.get_row_indexer(rows)
        values_by_key: dict[str, Array] = {}

        def read_variable(key: str) -> Array:
            if key not in values_by_key:
                values_by_key[key] = self._read_variable(key, indexer)
            return values_by_key[key]

        self._write_numeric_columns(indexer, buffer)
        for term, buffer_rows in self._storage.dense_terms:
            self._write_dense_term(term, read_variable, buffer, buffer_rows)
        indicators = [
            columns
            for term, _ in self._storage.indicator_terms
            for columns in self._build_indicator_columns(term, read_variable)
        ]
        return DesignBlock(self.layout, rows, buffer, indicators)

    def _read_variable(self, key: str, indexer: Array | slice) -> Array:
        """Return the variable `key` in the chunk rows that `indexer` selects.

        A factor gives indices into its fitted levels, of shape (block_row_count,). A numeric
        variable has shape (its column count, block_row_count).
        """
        value = self.frame.values[key]
        if isinstance(value, Factor):
            codes, code_map = value.codes[indexer], self._code_maps[key]
            return codes.astype(np.intp, copy=False) if code_map is None else code_map.take(codes)
        if isinstance(value, MatrixColumn):
            return value.columns[:, indexer]
        return value[indexer][None]

    def _write_numeric_columns(self, indexer: Array | slice, buffer: Array) -> None:
        """Write the rows `indexer` of each single-column numeric term, shifted, to `buffer`."""
        values, shift = self.frame.values, self._dense_shift
        row_by_key = self._storage.row_by_numeric_key
        if len(row_by_key) > self.frame.chunk.row_count:
            # With more columns than rows, one copy of them all is faster than a call for each.
            rows = list(row_by_key.values())
            stacked = np.array([values[key] for key in row_by_key], np.float64)[:, indexer]
            buffer[rows] = stacked if shift is None else stacked - shift[rows]
            return
        for key, row in row_by_key.items():
            column = values[key]
            assert isinstance(column, np.ndarray)
            if shift is None:
                buffer[row] = column[indexer]
            else:
                np.subtract(column[indexer], shift[row], buffer[row])

    def _write_dense_term(
        self, term: CodedTerm, read_variable: _VariableReader, buffer: Array, buffer_rows: slice
    ) -> None:
        """Write the shifted columns of `term` to `buffer[buffer_rows]`."""
        if not term.variables:
            buffer[buffer_rows] = 1.0
            return
        key = term.variables[0].key
        if len(term.variables) == 1 and key in self._code_maps and not buffer.flags.c_contiguous:
            # The buffer is a view of the unshifted output of `build_transposed`. Each of its rows
            # is contiguous, so `take` can write there without a temporary array.
            coding = self.spec.get_coding_matrix(term, key).dense_transpose
            for value_by_level, output in zip(coding, buffer[buffer_rows], strict=True):
                value_by_level.take(read_variable(key), out=output, mode="clip")
            return
        operands = []
        for variable in term.variables:
            values = read_variable(variable.key)
            if variable.key in self._code_maps:
                coding = self.spec.get_coding_matrix(term, variable.key).dense_transpose
                values = coding.take(values, axis=1)
            operands.append(values)
        product = _compute_khatri_rao_product(operands)
        if self._dense_shift is None:
            buffer[buffer_rows] = product
        else:
            np.subtract(product, self._dense_shift[buffer_rows], buffer[buffer_rows])

    def _build_indicator_columns(
        self, term: CodedTerm, read_variable: _VariableReader
    ) -> list[IndicatorColumns]:
        """Return the cell codes of the factors of `term`, once for each of its numeric columns.

        The first factor varies fastest in the cell codes, as in `build_block_layout`.
        """
        cell_codes: Array | None = None
        stride, numeric_operands = 1, []
        for variable in term.variables:
            values = read_variable(variable.key)
            if encoding := self.spec.factors.get(variable.key):
                cell_codes = values if cell_codes is None else cell_codes + stride * values
                stride *= len(encoding.levels)
            else:
                numeric_operands.append(values)
        assert cell_codes is not None
        if not numeric_operands:
            return [IndicatorColumns(cell_codes, None)]
        product = _compute_khatri_rao_product(numeric_operands).astype(np.float64, copy=False)
        return [IndicatorColumns(cell_codes, column) for column in product]


class _AugmentedMatrix:
    """The `BlockMatrix` that `DesignMatrix.append_targets` returns."""

    def __init__(
        self,
        matrix: DesignMatrix,
        target_count: int,
        write_targets: TargetWriter,
        target_shift: Array | None,
    ) -> None:
        self.row_count = matrix.row_count
        self.layout = matrix.layout
        self.target_count = target_count
        self._matrix = matrix
        self._write_targets = write_targets
        self._target_shift = target_shift

    def read_block(self, rows: slice) -> DesignBlock:
        """Return the block of `rows` with its shifted targets, scaled by sqrt(weights)."""
        block = self._matrix.get_block(rows, self.target_count, writable=True)
        weights = self._write_targets(block)
        if self._target_shift is not None:
            targets = block.target_columns
            targets -= self._target_shift
        if weights is not None:
            block.scale_rows(np.sqrt(weights))
        return block


def _compute_khatri_rao_product(operands: list[Array]) -> Array:
    """Return every elementwise product of one row from each of `operands`.

    For shapes (k_i, block_row_count) the result has shape (prod(k_i), block_row_count), and the
    first operand varies fastest.
    """
    product = operands[0]
    for operand in operands[1:]:
        if len(operand) == 1 or len(product) == 1:
            product = np.multiply(operand, product, dtype=np.float64)
        else:
            pairs = np.multiply(operand[:, None], product[None], dtype=np.float64)
            product = pairs.reshape(len(operand) * len(product), operand.shape[1])
    return product
