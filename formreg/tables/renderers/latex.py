"""The LaTeX renderer."""

import re
from collections.abc import Iterable, Sequence

from formreg.tables.blocks import CENTERED_COLUMN, NUMBER_COLUMN, DocumentBlock, Text
from formreg.tables.journal_notation import SUPERSCRIPT_CHARACTERS
from formreg.tables.renderers.page_layout import (
    COLUMN_GAP,
    PageFormat,
    TablePart,
    estimate_cell_width,
    fit_table_to_page,
)
from formreg.tables.renderers.plain_text import escape_unprintable
from formreg.tables.renderers.templates import load_template
from formreg.tables.renderers.typesetting import Cell, TypesetBlock, TypesetTable, typeset_blocks

# pdflatex has no text-mode form of these characters. LaTeX has no macro for omicron.
_MATH_CHARACTERS = "αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥≠≈∞√"
_MATH_MACRO_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma "
    "sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega "
    "leq geq neq approx infty surd"
)
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Without braces, a bracket or asterisk is parsed as an option of a preceding `\\`.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\symbol{34}}",
        "\N{MINUS SIGN}": "$-$",
        "×": r"$\times$",
        "†": r"\dag{}",
        **{
            character: f"$\\{name}$"
            for character, name in zip(_MATH_CHARACTERS, _MATH_MACRO_NAMES.split(), strict=True)
        },
    }
)
_SUPERSCRIPT_RUN = re.compile(f"[{SUPERSCRIPT_CHARACTERS}]+")
_FROM_SUPERSCRIPT = str.maketrans(SUPERSCRIPT_CHARACTERS, "0123456789−")
# TeX would interpret these characters in the key of a cross-reference, which has no escapes.
_UNSAFE_LABEL_CHARACTER = re.compile(r"[\\{}%#$&~^]")
# The text width of the article class, and Computer Modern, which is widest at small sizes.
_PAGE = PageFormat(width_in_points=345, font_scale=1.2)
_FONT_COMMAND_BY_SIZE = {10: "", 9: r"\small", 8: r"\footnotesize"}
_ALIGNMENT_BY_COLUMN_TYPE = {NUMBER_COLUMN: r"\raggedleft", CENTERED_COLUMN: r"\centering"}


def render_latex(blocks: Iterable[DocumentBlock]) -> str:
    """Render `blocks` as a LaTeX fragment that requires the booktabs package."""
    template = load_template(
        "document.tex.jinja",
        escape_latex=_escape_latex,
        sanitize_label=_sanitize_label,
        fit_to_page=_fit_to_page,
        format_font_commands=_format_font_commands,
        format_column_specs=_format_column_specs,
        format_header=_format_header,
        format_row=_format_row,
    )
    return template.render(blocks=_attach_notes(typeset_blocks(blocks)))


def _attach_notes(blocks: Iterable[TypesetBlock]) -> list[tuple[TypesetBlock, list[Text]]]:
    """Pair each table with the notes that follow it, which must be in the same float."""
    pairs: list[tuple[TypesetBlock, list[Text]]] = []
    for block in blocks:
        follows_table = bool(pairs) and isinstance(pairs[-1][0], TypesetTable)
        if follows_table and isinstance(block, Text) and block.style == "note":
            pairs[-1][1].append(block)
        else:
            pairs.append((block, []))
    return pairs


def _escape_latex(text: str) -> str:
    """Escape the special characters in `text`, and prevent dash ligatures."""

    def format_superscript(match: re.Match[str]) -> str:
        return rf"\textsuperscript{{{match[0].translate(_FROM_SUPERSCRIPT).translate(_ESCAPES)}}}"

    escaped = re.sub(r"-(?=-)", "-{}", escape_unprintable(text).translate(_ESCAPES))
    return _SUPERSCRIPT_RUN.sub(format_superscript, escaped)


def _sanitize_label(label: str) -> str:
    """Return the cross-reference key `label`, with a hyphen for each unsafe character."""
    return _UNSAFE_LABEL_CHARACTER.sub("-", escape_unprintable(label))


def _fit_to_page(table: TypesetTable) -> list[TablePart]:
    """Return the parts of `table` that fit the text width of the article class."""
    return fit_table_to_page(table, _PAGE)


def _format_font_commands(part: TablePart) -> str:
    """Return the commands that set the font size and the column gap of `part`."""
    font_command = _FONT_COMMAND_BY_SIZE[part.font_size]
    return rf"{font_command}\setlength{{\tabcolsep}}{{{COLUMN_GAP / 2:g}em}}"


def _format_stars(stars: str) -> str:
    """Return `stars` as a superscript."""
    return rf"\textsuperscript{{{stars if set(stars) == {'*'} else _escape_latex(stars)}}}"


def _format_column_specs(part: TablePart) -> str:
    """Return the column specification of `part`, with space after each column for its stars."""
    specs = ""
    for column in part.table.columns:
        specs += column.column_type if column.column_type in _ALIGNMENT_BY_COLUMN_TYPE else "l"
        if stars := column.longest_stars:
            specs += rf"@{{\hphantom{{{_format_stars(stars)}}}\hspace{{2\tabcolsep}}}}"
    return specs


def _format_header(part: TablePart) -> str:
    """Return the row of column titles of `part`."""
    return _format_row([Cell(column.title) for column in part.table.columns], part, "b")


def _format_row(cells: Sequence[Cell], part: TablePart, baseline: str = "t") -> str:
    """Return the row `cells`. A wrapped cell aligns its top ("t") or bottom ("b") line."""
    texts = []
    for cell, column, width in zip(cells, part.table.columns, part.widths, strict=True):
        text = _format_cell(cell)
        if (
            not cell.is_number
            and round(_PAGE.font_scale * estimate_cell_width(cell) - width, 6) > 0
        ):
            alignment = _ALIGNMENT_BY_COLUMN_TYPE.get(column.column_type, r"\raggedright")
            text = rf"\parbox[{baseline}]{{{width:.1f}em}}{{{alignment}\strut {text}\strut}}"
        texts.append(text)
    return " & ".join(texts)


def _format_cell(cell: Cell) -> str:
    """Return the text of `cell`, with its indent, its stars and its padding."""
    left, right = (
        rf"\hphantom{{{_escape_latex(padding).replace(' ', '~')}}}" if padding else ""
        for padding in (cell.left_padding, cell.right_padding)
    )
    indent = r"\quad " if cell.is_indented else ""
    stars = rf"\rlap{{{_format_stars(cell.stars)}}}" if cell.stars else ""
    return f"{indent}{left}{_escape_latex(cell.text)}{stars}{right}"
