"""The Word (.docx) writer."""

import io
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

lazy import docx
lazy from docx.document import Document as WordDocument
lazy from docx.oxml.parser import parse_xml
lazy from docx.shared import Inches, Pt

from formreg.errors import import_extra
from formreg.tables.blocks import LABEL_COLUMN, PROSE_COLUMN, DocumentBlock, Heading, Image, Text
from formreg.tables.renderers.page_layout import (
    COLUMN_GAP,
    INDENT_WIDTH,
    PageFormat,
    TablePart,
    estimate_stars_width,
    estimate_text_width,
    fit_table_to_page,
)
from formreg.tables.renderers.plain_text import escape_unprintable
from formreg.tables.renderers.templates import load_template
from formreg.tables.renderers.typesetting import Cell, Column, TypesetTable, typeset_blocks

# The page layout has this font's widths, and most systems have it or a metric-compatible one.
_FONT_NAME = "Times New Roman"
# US Letter with margins of one inch. The scale allows for rounding.
_PAGE = PageFormat(width_in_points=468, font_scale=1.04)
_POINTS_PER_INCH = 72
_TWIPS_PER_POINT = 20
# In ems. It is less than half the column gap, so that a number in a wider font does not wrap.
_CELL_MARGIN = 0.2
_IMAGE_SCALE = 0.85


def write_docx(blocks: Iterable[DocumentBlock], path: Path) -> None:
    """Write `blocks` to `path` as a Word document."""
    import_extra("docx", "word")
    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    section = document.sections[0]
    section.left_margin = section.right_margin = Inches(1)
    document.styles["Normal"].font.name = _FONT_NAME
    document.styles["Normal"].font.size = Pt(11)
    for block, next_block in pairwise([*typeset_blocks(blocks), None]):
        match block:
            case Heading():
                document.add_heading(escape_unprintable(block.text), block.level - 1)
            case Text():
                _add_paragraph(document, block)
            case Image():
                _add_image(document, block)
            case TypesetTable():
                has_notes = isinstance(next_block, Text) and next_block.style == "note"
                parts = list(fit_table_to_page(block, _PAGE))
                for part in parts:
                    _add_table(document, part, has_notes and part is parts[-1])
    document.save(str(path))


def _add_paragraph(document: WordDocument, block: Text) -> None:
    """Append the text `block` to `document`, with the font and spacing of its style."""
    paragraph = document.add_paragraph()
    run = paragraph.add_run("\n".join(map(escape_unprintable, block.text.split("\n"))))
    run.font.size = None if block.style == "body" else Pt(9)
    run.font.name = "Consolas" if block.style == "code" else None
    paragraph.paragraph_format.space_before = Pt(2 if block.style == "note" else 8)
    paragraph.paragraph_format.space_after = Pt(2 if block.style == "note" else 6)


def _add_image(document: WordDocument, image: Image) -> None:
    """Append `image` to `document`, with its description as alternative text."""
    width = min(_IMAGE_SCALE * image.width_inches, _PAGE.width_in_points / _POINTS_PER_INCH)
    run = document.add_paragraph().add_run()
    run.add_picture(io.BytesIO(image.png), width=Inches(width))
    # python-docx has no property for alternative text, which is an attribute of wp:docPr.
    (drawing_properties,) = run.element.xpath(".//wp:docPr")
    drawing_properties.set("descr", escape_unprintable(image.description))


def _add_table(document: WordDocument, part: TablePart, has_notes: bool) -> None:
    """Append the table `part` and its caption, on one page with what follows if it `has_notes`."""
    table, twips_per_em = part.table, _TWIPS_PER_POINT * part.font_size
    # Word would merge two tables that have no paragraph between them.
    caption = document.add_paragraph()
    if table.caption_lines:
        first, *rest = map(escape_unprintable, table.caption_lines)
        caption.add_run(first).bold = True
        caption.add_run("".join(f"\n{line}" for line in rest))
        caption.paragraph_format.space_before = Pt(10)
    caption.paragraph_format.keep_with_next = True
    caption.paragraph_format.space_after = Pt(4)
    rows = [
        [
            (cell, *(round(twips_per_em * indent) for indent in _compute_indents(cell, column)))
            for cell, column in zip(row, table.columns, strict=True)
        ]
        for row in ([Cell(column.title) for column in table.columns], *table.rows)
    ]
    widths = [
        width + _PAGE.font_scale * estimate_stars_width(column.longest_stars) + COLUMN_GAP
        for width, column in zip(part.widths, table.columns, strict=True)
    ]
    # The XML comes from a template because python-docx takes 0.5 ms to format each cell.
    xml = load_template("table.xml.jinja").render(
        table=table,
        rows=rows,
        widths=[round(twips_per_em * width) for width in widths],
        margin=round(twips_per_em * _CELL_MARGIN),
        font_size=part.font_size,
        has_notes=has_notes,
    )
    document.element.body.sectPr.addprevious(parse_xml(xml))


def _compute_indents(cell: Cell, column: Column) -> tuple[float, float]:
    """Return the left and right indents in ems that align `cell` within `column`."""
    left = estimate_text_width(cell.left_padding) + INDENT_WIDTH * cell.is_indented
    if column.column_type in (LABEL_COLUMN, PROSE_COLUMN):
        return left + COLUMN_GAP - 2 * _CELL_MARGIN, 0.0
    absent_stars = estimate_stars_width(column.longest_stars) - estimate_stars_width(cell.stars)
    return left, estimate_text_width(cell.right_padding) + absent_stars
