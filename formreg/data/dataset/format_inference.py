"""Inference of a text column's format from all of its values, one block at a time."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from formreg.data.columns import ArrowColumn
from formreg.data.readers.layout import CommaEvidence
from formreg.data.readers.options import FileOptions
from formreg.data.text.formats import (
    PLAIN_NUMBER,
    TEXT,
    TextFormat,
    convert_text_column,
    has_leading_word,
    list_date_formats,
    normalize_cells,
)
from formreg.errors import DataError

_GROUPED_DECIMAL_POINT = TextFormat("number", "., '")
_GROUPED_DECIMAL_COMMA = TextFormat("number", ",. '")
_DECIMAL_COMMA = TextFormat("number", ",")
_EVIDENCE_BY_FORMAT: dict[TextFormat | None, CommaEvidence] = {
    _DECIMAL_COMMA: CommaEvidence.DECIMAL_COMMA,
    _GROUPED_DECIMAL_COMMA: CommaEvidence.THOUSANDS_POINT,
}


class FormatInference:
    """The formats that fit every value seen so far.

    Candidates are tried in groups, by priority. When a block eliminates the last candidate of a
    group, the next group has not been checked on earlier blocks, and `needs_restart` is set.

    Parameters
    ----------
    options : FileOptions
        The reading options, which restrict the candidates.
    fitted_format : TextFormat or None
        The format that the column had in the fit. It resolves an ambiguity.
    evidence : CommaEvidence
        The evidence in other cells that a number such as `1.234` has a thousands point.
    """

    def __init__(
        self, options: FileOptions, fitted_format: TextFormat | None, evidence: CommaEvidence
    ) -> None:
        self._options = options
        self._fitted_format = fitted_format
        self._evidence = max(evidence, _EVIDENCE_BY_FORMAT.get(fitted_format, CommaEvidence.NONE))
        self._has_value_without_point = False
        self._example = ""
        self._ambiguous_example = ""
        self._group_index = 0
        self.needs_restart = False
        self._block_count = 0
        self._candidates = self._get_group()
        self._conflicts: set[frozenset[TextFormat]] = set()

    def start_pass(self) -> None:
        """Prepare for a pass over the blocks, from the current group of candidates."""
        if self._block_count:
            self.needs_restart, self._block_count = False, 0
            self._candidates, self._conflicts = self._get_group(), set()

    def _iter_groups(self) -> Iterator[list[TextFormat]]:
        """Yield the groups of candidate formats, in order of priority."""
        options, fitted_format = self._options, self._fitted_format
        if fitted_format != TEXT:
            # A column that the given date_format fits is dates, even if it is all digits.
            if options.date_format:
                yield [TextFormat("date", options.date_format)]
            yield from self._iter_number_groups()
            yield [TextFormat("boolean")]
            yield [TextFormat("iso_date")]
            yield [TextFormat("iso_date", "UTC")]
            yield [TextFormat("time")]
            if not options.date_format:
                yield list_date_formats(self._example)
        yield [TEXT]

    def _iter_number_groups(self) -> Iterator[list[TextFormat]]:
        """Yield the groups of number formats that the `decimal` and `thousands` options allow."""
        decimal, thousands = self._options.decimal, self._options.thousands
        if thousands:
            marks = (decimal or ("," if thousands == "." else ".")) + thousands
            explicit = [TextFormat("number", marks.replace("\xa0", " ").replace("\u202f", " "))]
            yield from ([[PLAIN_NUMBER], explicit] if marks[0] == "." else [explicit])
            if decimal is None and thousands not in ".,":
                yield [TextFormat("number", "," + explicit[0].pattern[1])]
        elif decimal == ",":
            yield from ([_DECIMAL_COMMA], [_GROUPED_DECIMAL_COMMA])
        elif decimal == ".":
            yield from ([PLAIN_NUMBER], [_GROUPED_DECIMAL_POINT])
        else:
            yield [PLAIN_NUMBER, _GROUPED_DECIMAL_COMMA] if self._evidence else [PLAIN_NUMBER]
            yield [TextFormat("number", ".")]
            yield [_DECIMAL_COMMA, _GROUPED_DECIMAL_POINT, _GROUPED_DECIMAL_COMMA]
        yield [PLAIN_NUMBER]

    def _get_group(self) -> list[TextFormat]:
        """Return the current group of candidate formats."""
        groups = enumerate(self._iter_groups())
        return next(group for index, group in groups if index == self._group_index)

    @property
    def needs_text(self) -> bool:
        """Whether a candidate could read the cells differently from Arrow's number parser."""
        return self._candidates != [PLAIN_NUMBER]

    @property
    def is_text(self) -> bool:
        """Whether the column has been found to be text."""
        return self._candidates == [TEXT]

    def update_candidates(self, cells: ArrowColumn) -> dict[TextFormat, ArrowColumn]:
        """Eliminate the candidates that `cells` do not fit; return the others' converted columns.

        `cells` is text, or numbers that the reader has already parsed.
        """
        na_values = self._options.get_na_values()
        if cells.type != pa.string() or self.is_text:
            columns = self._convert_by_candidates(cells)
        elif not self._options.date_format and has_leading_word(cells, na_values):
            self.needs_restart |= self._block_count > 0
            self._fitted_format, self._group_index, columns = TEXT, 0, {TEXT: cells}
        elif self.needs_text or na_values or not (columns := self._convert_by_candidates(cells)):
            # Plain numbers rarely have spaces or markers, so they are first tried as they are.
            cells = normalize_cells(cells, na_values)
            columns = self._convert_by_candidates(cells)
        while not columns:
            if cells.type == pa.string():
                self._example = cells[pc.index(cells.is_valid(), True).as_py()].as_py()
            self._group_index += 1
            self._candidates = self._get_group()
            self.needs_restart |= self._block_count > 0
            columns = self._convert_by_candidates(cells)
        self._candidates = list(columns)
        self._block_count += 1
        self._record_conflicts(cells, columns)
        return columns

    def _convert_by_candidates(self, cells: ArrowColumn) -> dict[TextFormat, ArrowColumn]:
        """Return `cells` converted by each candidate format that fits all of them."""
        if cells.type != pa.string():
            return {
                candidate: cells
                for candidate in self._candidates
                if candidate.kind in ("number", "text")
            }
        columns = {}
        for candidate in self._candidates:
            if (column := convert_text_column(cells, candidate)) is not None:
                columns[candidate] = column
            elif candidate == PLAIN_NUMBER:
                # The other candidate of its group only detects ambiguity; a later group repeats it.
                return {}
        return columns

    def _record_conflicts(self, cells: ArrowColumn, columns: dict[TextFormat, ArrowColumn]) -> None:
        """Record each pair of formats whose converted `columns` differ for one of `cells`."""
        formats = list(columns)
        if len(formats) > 1 and PLAIN_NUMBER in formats and cells.type == pa.string():
            has_points = pc.all(pc.match_substring(cells, "."), min_count=0).as_py()
            self._has_value_without_point |= not has_points
        for index, first in enumerate(formats):
            for second in formats[:index]:
                pair = columns[first], columns[second]
                if first.kind == "number":
                    pair = (
                        pair[0].cast(pa.float64(), safe=False),
                        pair[1].cast(pa.float64(), safe=False),
                    )
                differs = pc.not_equal(*pair)
                if (row_index := pc.index(differs, True).as_py()) >= 0:
                    self._conflicts.add(frozenset((first, second)))
                    self._ambiguous_example = cells[row_index].as_py()

    def get_format(self) -> TextFormat | None:
        """Return the format of the column, or None if two that fit give different values."""
        if not any(conflict <= set(self._candidates) for conflict in self._conflicts):
            return self._candidates[0]
        fitted_format = self._fitted_format
        if PLAIN_NUMBER in self._candidates:
            if fitted_format == _GROUPED_DECIMAL_COMMA:
                return fitted_format
            is_weak = self._evidence == CommaEvidence.DECIMAL_COMMA
            return PLAIN_NUMBER if is_weak and not self._has_value_without_point else None
        if fitted_format is None:
            return None
        return next(
            (
                candidate
                for candidate in self._candidates
                if _has_same_convention(candidate, fitted_format)
            ),
            None,
        )

    def create_ambiguity_error(self, name: str) -> DataError:
        """Return the error for column `name`, for which `get_format` returns None."""
        if self._candidates[0].kind == "date":
            options = [f"date_format={candidate.pattern!r}" for candidate in self._candidates]
        else:
            options = ["decimal='.'", "decimal=','"]
        return DataError(
            f"column {name!r} is ambiguous: {self._ambiguous_example!r} has two interpretations, "
            f"and both fit every value. Use fr.File with {' or '.join(options)}. If the values are "
            f"labels, write C({name})."
        )


def _has_same_convention(first: TextFormat, second: TextFormat) -> bool:
    """Return whether `first` and `second` share their decimal mark, or their day-month order."""
    length = 1 if first.kind == "number" else 2
    first_prefix, second_prefix = first.pattern[:length] or ".", second.pattern[:length] or "."
    return first.kind == second.kind and first_prefix == second_prefix
