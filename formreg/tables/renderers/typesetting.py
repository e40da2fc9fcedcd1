"""Tables as HTML, LaTeX and Word set them: aligned decimals, superscript stars, minus signs."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from formreg.tables.blocks import (
    CENTERED_COLUMN,
    INDENT,
    NUMBER_COLUMN,
    STARS_COLUMN,
    DocumentBlock,
    Heading,
    Image,
    TableBlock,
    Text,
)
from formreg.tables.journal_notation import select_journal_blocks, typeset_numbers

# A cell that holds only formatted numbers, and so none of the user's text.
_NUMERIC_CELL = re.compile(r"(?:[\d.,()\[\] %<]|(?<!\d)-|e[-+]\d|Inf|NA)+")
# The text up to the alignment point: the end of the first integer part, or an interval's comma.
_ALIGNMENT_PREFIXES = (re.compile(r"\(?(?:< )?−?[\d,]+"), re.compile(r"\[[^,]*,"))
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


class Cell(NamedTuple):
    """A cell's text, with its stars, and the invisible text on each side that aligns it."""

    text: str
    stars: str = ""
    left_padding: str = ""
    right_padding: str = ""
    is_number: bool = False
    is_indented: bool = False


@dataclass(frozen=True)
class Column:
    """A column's title, its code as in `TableBlock.column_types`, and its cells."""

    title: str
    column_type: str
    cells: Sequence[Cell]

    @cached_property
    def longest_stars(self) -> str:
        """The longest stars of any cell. They extend into the space to the right of the column."""
        return max((cell.stars for cell in self.cells), key=len, default="")


@dataclass(frozen=True)
class TypesetTable:
    """A table by columns. The other attributes are those of `TableBlock`."""

    columns: Sequence[Column]
    caption: str
    label: str | None
    rule_indices: Sequence[int]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        """The cells, row by row."""
        return list(zip(*(column.cells for column in self.columns), strict=True))

    @property
    def caption_lines(self) -> list[str]:
        """The lines of the caption that are not blank."""
        return [line for line in self.caption.split("\n") if line.strip()]


type TypesetBlock = Heading | Text | Image | TypesetTable


def typeset_blocks(blocks: Iterable[DocumentBlock]) -> Iterator[TypesetBlock]:
    """Yield `blocks` in journal notation, with each table typeset."""
    for block in select_journal_blocks(blocks):
        yield _typeset_table(block) if isinstance(block, TableBlock) else block


def _typeset_table(table: TableBlock) -> TypesetTable:
    """Return `table` with aligned numbers, and each column of stars merged into the preceding."""
    columns: list[Column] = []
    for index, column_type in enumerate(table.column_types):
        texts = [row[index] for row in table.rows]
        if column_type == STARS_COLUMN:
            pairs = zip(columns[-1].cells, texts, strict=True)
            cells = [cell._replace(stars=stars) for cell, stars in pairs]
            columns[-1] = replace(columns[-1], cells=cells)
            continue
        if column_type in (NUMBER_COLUMN, CENTERED_COLUMN):
            cells = _align_numbers(texts, pads_left=column_type == CENTERED_COLUMN)
        else:
            cells = [
                Cell(text.removeprefix(INDENT), is_indented=text.startswith(INDENT))
                for text in texts
            ]
        columns.append(Column(table.header[index], column_type, cells))
    return TypesetTable(columns, table.caption, table.label, table.rule_indices)


def _align_numbers(texts: Sequence[str], pads_left: bool) -> list[Cell]:
    """Return the cells of a numeric column, padded so that their alignment points coincide.

    Numbers are aligned with one another, and so are intervals.
    """
    cells = [
        Cell(typeset_numbers(text), is_number=True) if _NUMERIC_CELL.fullmatch(text) else Cell(text)
        for text in texts
    ]
    for pattern in _ALIGNMENT_PREFIXES:
        matches = {
            index: match
            for index, cell in enumerate(cells)
            if cell.is_number and (match := pattern.match(cell.text))
        }
        left = _compute_paddings([match[0] * pads_left for match in matches.values()])
        right = _compute_paddings([match.string[match.end() :] for match in matches.values()])
        for index, left_padding, right_padding in zip(matches, left, right, strict=True):
            cells[index] = cells[index]._replace(
                left_padding=left_padding, right_padding=right_padding
            )
    return cells


def _compute_paddings(texts: Sequence[str]) -> list[str]:
    """Return the characters that pad `texts` to one width, if all digits are equally wide."""
    shapes = [text.translate(_DIGITS_TO_ZERO) for text in texts]
    counts = {shape: Counter(shape) for shape in shapes}
    union: Counter[str] = Counter()
    for count in counts.values():
        union |= count
    paddings = {shape: "".join((union - count).elements()) for shape, count in counts.items()}
    return [paddings[shape] for shape in shapes]
