"""The conversion of a dataset's blocks to columns, by the formats that the scans found."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from formreg.data.columns import ArrowColumn, convert_arrow_to_pandas, convert_to_column
from formreg.data.dataset.column_scans import ColumnScanner
from formreg.data.text.formats import (
    ERROR_CODES,
    PLAIN_NUMBER,
    TEXT,
    TextFormat,
    convert_text_column,
    mask_numbers,
    normalize_cells,
)
from formreg.data.text.labels import (
    encode_long_integers,
    encode_number_text,
    encode_text,
)
from formreg.data.text.numbers import is_plain_number
from formreg.data.values import Column, Factor


class ColumnConverter:
    """Converts the blocks of columns that `scanner` has scanned."""

    def __init__(self, scanner: ColumnScanner) -> None:
        self.scanner = scanner
        self.dataset = scanner.dataset
        self._has_numeric_labels: dict[str, bool] = {}

    def convert_blocks(
        self,
        name: str,
        blocks: Sequence[ArrowColumn],
        values: Sequence[Mapping[TextFormat, ArrowColumn]] = (),
    ) -> ArrowColumn:
        """Return the `blocks` of column `name` as one converted Arrow column.

        `values` holds the conversions of each block that the scan has already made, if any.
        """
        na_values = self.dataset.options.get_na_values()
        inference = self.scanner.get_inference(name)
        if inference is None:
            column = _concatenate_blocks(blocks, self.dataset.get_type(name))
            return mask_numbers(column, na_values, PLAIN_NUMBER)
        if (text_format := inference.get_format()) is None:
            raise inference.create_ambiguity_error(name)
        if text_format == TEXT:
            return _concatenate_blocks(blocks, pa.string())
        converted = [candidates[text_format] for candidates in values] or [
            convert_text_column(self._normalize_cells(cells), text_format)
            if cells.type == pa.string()
            else cells
            for cells in blocks
        ]
        return mask_numbers(
            _concatenate_blocks(converted, _find_common_type(converted)), na_values, text_format
        )

    def _normalize_cells(self, cells: ArrowColumn) -> ArrowColumn:
        """Return `cells` trimmed, with null for missing values."""
        return normalize_cells(cells, self.dataset.options.get_na_values())

    def create_column(
        self,
        name: str,
        blocks: Sequence[ArrowColumn],
        values: Sequence[Mapping[TextFormat, ArrowColumn]] = (),
    ) -> Column:
        """Convert the `blocks` of column `name` to numbers, dates, booleans or a factor."""
        if name in self.scanner.label_names and (labels := self.create_labels(name, blocks)):
            return labels
        column = self.convert_blocks(name, blocks, values)
        if not is_text_type(column.type):
            return convert_to_column(name, convert_arrow_to_pandas(column))
        factor = self.encode_text(column)
        if column.type == pa.large_string() and self._are_labels_numeric(name):
            return replace(factor, ranks=[(float(text), text) for text in factor.values])
        return factor

    def encode_text(self, column: ArrowColumn) -> Factor:
        """Return the factor of the text `column`, applying the options for missing values."""
        options, is_unconverted = self.dataset.options, column.type == pa.string()
        na_values = list(map(str, options.get_na_values()))
        return encode_text(
            column,
            {*na_values, "", *ERROR_CODES} if is_unconverted else na_values,
            is_csv_text=is_unconverted,
            is_na_missing=options.keep_default_na,
        )

    def create_labels(self, name: str, blocks: Sequence[ArrowColumn]) -> Factor | None:
        """Return the text in column `name`'s `blocks` as a factor; None if its values suffice."""
        if (stored_type := self.dataset.get_type(name)) != pa.string():
            is_integer = pa.types.is_integer(stored_type)
            return encode_long_integers(self.convert_blocks(name, blocks)) if is_integer else None
        text_format = self.scanner.get_format(name)
        if text_format is None or text_format.kind == "time":
            return self.encode_text(_concatenate_blocks(blocks, pa.string()))
        if text_format.kind != "number" or not self.scanner.has_inexact_labels(name):
            return None
        cells = self._normalize_cells(
            _concatenate_blocks(self.scanner.scans[name].cells or blocks, pa.string())
        )
        if na_values := self.dataset.options.get_na_values():
            numbers = mask_numbers(convert_text_column(cells, text_format), na_values, text_format)
            cells = pc.if_else(numbers.is_valid(), cells, None)
        return encode_number_text(cells, text_format)

    def _are_labels_numeric(self, name: str) -> bool:
        """Return whether every value of the stored text column `name` is a plain number."""
        if name not in self._has_numeric_labels:
            self._has_numeric_labels[name] = all(
                all(map(is_plain_number, self.encode_text(cells).values))
                for cells in self.scanner.iter_text_blocks(name)
            )
        return self._has_numeric_labels[name]


def is_text_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is text, or a dictionary of text."""
    value_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return value_type in (pa.string(), pa.large_string(), pa.string_view())


def _find_common_type(blocks: Sequence[ArrowColumn]) -> pa.DataType:
    """Return the type that holds all `blocks`, which may mix integers and floats."""
    types = {block.type for block in blocks if block.null_count < len(block)} or {blocks[0].type}
    if len(types) == 1:
        return types.pop()
    schemas = [pa.schema([("", arrow_type)]) for arrow_type in types]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _concatenate_blocks(blocks: Sequence[ArrowColumn], arrow_type: pa.DataType) -> ArrowColumn:
    """Return `blocks` as one column of `arrow_type`, casting only where necessary."""
    if len(blocks) == 1 and blocks[0].type == arrow_type:
        return blocks[0]
    chunks = [
        chunk if chunk.type == arrow_type else chunk.cast(arrow_type, safe=False)
        for block in blocks
        for chunk in getattr(block, "chunks", [block])
    ]
    return pa.chunked_array(chunks, arrow_type)
