"""The blocks of a document. They hold unescaped text, which each renderer escapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# The codes of `TableBlock.column_types`. The HTML template uses them as CSS class names.
CENTERED_COLUMN = "c"
LABEL_COLUMN = "l"
NUMBER_COLUMN = "r"
PROSE_COLUMN = "p"
STARS_COLUMN = "s"
# The prefix of a row label that is subordinate to an earlier row.
INDENT = "  "


@dataclass(frozen=True)
class Heading:
    """A section heading. Level 1 is the document's title."""

    text: str
    level: int = 2


@dataclass(frozen=True)
class Text:
    """A paragraph. The style "code" preserves line breaks, and "note" uses a small font.

    `journal_form`, if given, replaces the paragraph in HTML, LaTeX and Word.
    """

    text: str
    style: Literal["body", "code", "note"] = "body"
    journal_form: Sequence[Text] | None = None


@dataclass(frozen=True)
class TableBlock:
    """A table with formatted cells.

    Attributes
    ----------
    caption
        Text above the table, which may have several lines.
    header
        The title of each column.
    rows
        The formatted cells, row by row.
    values
        The unformatted values of `rows`, for spreadsheets.
    column_types
        One code for each column: "l" for labels, "r" for right-aligned numbers, "p" for prose
        that may wrap, and "s" for significance stars. A journal form may also have "c", for
        centered numbers.
    rule_indices
        Indices of the rows that have a horizontal rule above them.
    value_header
        The title of each column of `values`, if they differ from the printed columns.
    label
        If not None, LaTeX sets the table as a numbered float, with this cross-reference key unless
        it is empty.
    journal_form
        The blocks that replace this one in HTML, LaTeX and Word, if the notation differs.
    """

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    values: Sequence[Sequence[object]]
    column_types: str
    rule_indices: Sequence[int] = ()
    value_header: Sequence[str] = ()
    label: str | None = None
    journal_form: Sequence[TableBlock] | None = None


@dataclass(frozen=True)
class Image:
    """A PNG image, with `description` as its alternative text."""

    png: bytes
    description: str
    width_inches: float


type DocumentBlock = Heading | Text | TableBlock | Image
