"""The formula functions that build vectors and matrices: c, matrix and cbind."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from formreg.data.values import MatrixColumn
from formreg.design.encoding.contrasts import format_column_suffixes
from formreg.design.expressions.labeled_constants import LabeledConstant, attach_labels, get_labels
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    Constant,
    ExpressionArgumentError,
    Operand,
    align_constants,
    flatten_constant,
    require_boolean,
    require_integer,
    require_numeric_column,
    require_numeric_constants,
)
from formreg.errors import format_list
from formreg.numerics.arrays import Array


def concatenate_constants(*items: Operand) -> Constant:
    """Return c() or [...]: `items` as a vector, or as matrix rows if all have equal length."""
    if len(items) == 1 and isinstance(items[0], LabeledConstant) and items[0].labels.row_labels:
        return items[0]
    scalars = [scalar for item in items for scalar in flatten_constant(item)]
    rows = [item for item in items if isinstance(item, tuple)]
    is_matrix = len(rows) == len(items) and len(set(map(len, rows))) == 1
    return tuple(rows) if is_matrix else tuple(scalars)


def build_matrix(
    data: Operand, nrow: Operand = None, ncol: Operand = None, byrow: Operand = False
) -> Constant:
    """Return matrix(): `data` reshaped to a tuple of rows, column-major unless `byrow`."""
    entries = np.array(require_numeric_constants("data", data))
    if nrow is None and ncol is None:
        ncol = 1.0
    shape = [
        -1 if size is None else require_integer(name, size, 1, len(entries))
        for name, size in (("nrow", nrow), ("ncol", ncol))
    ]
    try:
        matrix = entries.reshape(shape, order="C" if require_boolean("byrow", byrow) else "F")
    except ValueError:
        raise ExpressionArgumentError(
            f"data has {len(entries)} numbers, which is incompatible with nrow and ncol."
        ) from None
    return tuple(map(tuple, matrix.tolist()))


def bind_columns(
    arguments: Sequence[Operand], keywords: Sequence[str | None]
) -> MatrixColumn | LabeledConstant:
    """Return cbind(): `arguments` side by side, with `keywords` as column names.

    The result is a MatrixColumn if the arguments are columns, and otherwise a constant matrix.
    """
    if not arguments:
        raise ExpressionArgumentError("cbind needs at least one argument.")
    if any(isinstance(argument, COLUMN_TYPES) for argument in arguments):
        names = [keyword or "" for keyword in keywords]
        suffixes = format_column_suffixes("cbind", names, len(arguments))
        return MatrixColumn(np.array(list(map(require_numeric_column, arguments))), suffixes)
    aligned, labels = align_constants(arguments)
    blocks = [_convert_to_block(argument) for argument in aligned]
    if len(set(map(len, blocks))) > 1:
        raise ExpressionArgumentError(
            f"the arguments of cbind must have equal lengths, not {format_list(map(len, blocks))}."
        )
    column_names: list[str] = []
    for keyword, argument, block in zip(keywords, arguments, blocks, strict=True):
        if keyword and block.shape[1] == 1:
            column_names.append(keyword)
        else:
            column_names += get_labels(argument).column_names or [""] * block.shape[1]
    rows = map(tuple, np.hstack(blocks).tolist())
    return attach_labels(rows, replace(labels, column_names=tuple(column_names)))


def _convert_to_block(constant: Operand) -> Array:
    """Return a scalar, vector or matrix `constant` as a 2-D array. A vector is one column."""
    rows: Sequence[Operand] = constant if isinstance(constant, tuple) else (constant,)
    entries = [require_numeric_constants("a matrix", row) for row in rows]
    if len(set(map(len, entries))) != 1:
        raise ExpressionArgumentError("a matrix must have one or more rows, all of equal length.")
    return np.array(entries)
