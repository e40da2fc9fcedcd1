"""The Markdown renderer."""

import base64
import re
from collections.abc import Iterable, Iterator

from formreg.tables.blocks import NUMBER_COLUMN, DocumentBlock, Heading, Image, TableBlock, Text
from formreg.tables.renderers.plain_text import compute_column_widths, escape_unprintable, pad_cell

_SPECIAL_CHARACTER_PATTERN = re.compile(r"[\\`*_\[\]<>|$&~#!]|^[-+=]")
_LIST_NUMBER_PATTERN = re.compile(r"^\d+(?=[.)]( |$))")
_MIN_DELIMITER_WIDTH = 3


def render_markdown(blocks: Iterable[DocumentBlock]) -> str:
    """Render `blocks` as Markdown with pipe tables and embedded images."""
    return "\n\n".join(paragraph for block in blocks for paragraph in _render_block(block)) + "\n"


def _escape_markdown(text: str) -> str:
    """Escape the characters of the line `text` that Markdown would parse as markup."""
    escaped = _SPECIAL_CHARACTER_PATTERN.sub(r"\\\g<0>", escape_unprintable(text))
    return _LIST_NUMBER_PATTERN.sub(r"\g<0>\\", escaped)


def _render_lines(text: str) -> str:
    """Escape each line of `text`, and join the lines with hard line breaks."""
    return "  \n".join(_escape_markdown(line.strip()) for line in text.split("\n"))


def _render_block(block: DocumentBlock) -> Iterator[str]:
    """Yield the Markdown paragraphs of `block`."""
    match block:
        case Heading():
            yield f"{'#' * block.level} {_escape_markdown(block.text)}"
        case Text():
            yield _render_lines(block.text)
        case Image():
            data = base64.b64encode(block.png).decode()
            yield f"![{_escape_markdown(block.description)}](data:image/png;base64,{data})"
        case TableBlock():
            if block.caption:
                yield _render_lines(block.caption)
            yield "\n".join(_render_table_rows(block))


def _render_table_rows(table: TableBlock) -> Iterator[str]:
    """Yield the header, delimiter and body rows of `table` as a pipe table."""
    # The temporary leading space prevents a minus sign from being escaped as a list marker.
    rows = [
        [_escape_markdown(f" {cell}")[1:] for cell in row] for row in (table.header, *table.rows)
    ]
    widths = [max(width, _MIN_DELIMITER_WIDTH) for width in compute_column_widths(rows)]
    delimiters = [
        ":".rjust(width, "-") if column_type == NUMBER_COLUMN else ":".ljust(width, "-")
        for width, column_type in zip(widths, table.column_types, strict=True)
    ]
    for row in (rows[0], delimiters, *rows[1:]):
        yield f"| {' | '.join(map(pad_cell, row, widths, table.column_types, strict=True))} |"
