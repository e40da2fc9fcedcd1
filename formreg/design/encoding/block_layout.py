"""The sparse matrix T in X = E T, which maps a block's stored columns E to the design X."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array, kron

from formreg.design.encoding.coded_terms import CodedTerm
from formreg.design.encoding.column_layout import ColumnLayout
from formreg.design.encoding.contrasts import CodingMatrix
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import BlockLayout

# Returns the coding of a factor, given by its key, within a coded term.
type CodingGetter = Callable[[CodedTerm, str], CodingMatrix]


def build_block_layout(
    column_layout: ColumnLayout, factor_keys: Collection[str], get_coding: CodingGetter
) -> BlockLayout:
    """Return the block layout of `column_layout.coded_storage`.

    T has shape (dense_count + total cell count, column_count). It has one row for each dense
    column, and then one for each cell of each set of indicator columns. A term has one such set
    for each column of the product of its numeric variables.
    """
    storage = column_layout.coded_storage
    dense_count = len(storage.dense_columns)
    row_indices = [np.arange(dense_count)]
    column_indices = [storage.dense_columns]
    entries = [np.ones(dense_count)]
    row_count = dense_count
    cell_counts: list[int] = []
    # Indicator sets of the same factors share their codes, and so have the same group index.
    group_indices: list[int] = []
    group_index_by_factors: dict[tuple[str, ...], int] = {}
    for term, columns in storage.indicator_terms:
        term_factors = tuple(v.key for v in term.variables if v.key in factor_keys)
        group_index = group_index_by_factors.setdefault(term_factors, len(group_index_by_factors))
        coding = _build_cell_coding([get_coding(term, key) for key in term_factors])
        factor_offsets, numeric_offsets = _compute_column_offsets(column_layout, term, factor_keys)
        for numeric_offset in numeric_offsets:
            row_indices.append(coding.row + row_count)
            column_indices.append(columns.start + numeric_offset + factor_offsets[coding.col])
            entries.append(coding.data)
            cell_counts.append(coding.shape[0])
            group_indices.append(group_index)
            row_count += coding.shape[0]
    column_count = column_layout.column_ranges[-1].stop
    coordinates = (np.concatenate(row_indices), np.concatenate(column_indices))
    matrix = csr_array((np.concatenate(entries), coordinates), (row_count, column_count))
    return BlockLayout(column_count, dense_count, tuple(cell_counts), tuple(group_indices), matrix)


def _build_cell_coding(codings: list[CodingMatrix]) -> Any:
    """Return the Kronecker product of `codings` as a COO array; the first varies fastest."""
    product = codings[0].sparse.tocoo()
    for coding in codings[1:]:
        product = kron(coding.sparse, product, format="coo")
    return product


def _compute_column_offsets(
    column_layout: ColumnLayout, term: CodedTerm, factor_keys: Collection[str]
) -> tuple[Array, Array]:
    """Return the column offsets of the factor product and of the numeric product in `term`.

    Column i of the factors times column j of the numeric variables is the term's column
    `factor_offsets[i] + numeric_offsets[j]`. The first variable varies fastest.
    """
    factor_offsets = numeric_offsets = np.zeros(1, dtype=np.intp)
    stride = 1
    for variable in term.variables:
        uses_indicators = variable.key in term.indicator_keys
        column_count = column_layout.count_variable_columns(variable.key, uses_indicators)
        offsets = stride * np.arange(column_count)
        stride *= column_count
        if variable.key in factor_keys:
            factor_offsets = np.add.outer(offsets, factor_offsets).ravel()
        else:
            numeric_offsets = np.add.outer(offsets, numeric_offsets).ravel()
    return factor_offsets, numeric_offsets
