"""Fallback fonts for the characters that matplotlib's default font lacks."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from formreg.errors import emit_warning, format_list

# This font, which matplotlib bundles, maps every character to a placeholder.
_PLACEHOLDER_FONT_NAME = "Last Resort"
_REGULAR_WEIGHT = 400


def apply_fallback_fonts(figure: Figure) -> None:
    """Add installed fonts to each text of `figure` that has characters its own fonts lack.

    Warn about the characters that no installed font has.
    """
    missing_by_text = {
        text: characters
        for text in figure.findobj(Text)
        if not text.get_text().isascii() and (characters := _find_missing_characters(text))
    }
    if not missing_by_text:
        return
    remaining, families = set[str]().union(*missing_by_text.values()), []
    for entry in _iter_installed_fonts():
        if covered := _find_covered_characters(entry.fname, remaining):
            families.append(entry.name)
            remaining -= covered
        if not remaining:
            break
    for text in missing_by_text:
        text.set_fontfamily([*text.get_fontfamily(), *families])
    if remaining:
        emit_warning(
            f"no installed font has the characters {format_list(sorted(remaining))}, so the plot "
            "shows placeholders. Install a font for their script, such as one of the Noto family."
        )


def _find_missing_characters(text: Text) -> set[str]:
    """Return the visible characters of `text` that none of its font families has."""
    characters = {char for char in text.get_text() if char.isprintable() and not char.isascii()}
    properties = text.get_fontproperties().copy()
    for family in text.get_fontfamily():
        properties.set_family(family)
        characters -= _find_covered_characters(font_manager.findfont(properties), characters)
    return characters


def _find_covered_characters(font_path: str, characters: set[str]) -> set[str]:
    """Return those of `characters` that the font at `font_path` has; none if it is unreadable."""
    try:
        font = font_manager.get_font(font_path)
    except OSError, RuntimeError:
        return set()
    return {character for character in characters if font.get_char_index(ord(character))}


def _iter_installed_fonts() -> Iterator[font_manager.FontEntry]:
    """Yield the fonts in matplotlib's cache, and then those installed since it was written."""
    manager = font_manager.fontManager
    yield from _sort_fonts(manager.ttflist)
    cached_count = len(manager.ttflist)
    cached_paths = {Path(entry.fname) for entry in manager.ttflist}
    for path in sorted(set(map(Path, font_manager.findSystemFonts())) - cached_paths):
        # FreeType rejects some files, such as bitmap fonts.
        with suppress(OSError, RuntimeError):
            manager.addfont(path)
    yield from _sort_fonts(manager.ttflist[cached_count:])


def _sort_fonts(entries: list[font_manager.FontEntry]) -> list[font_manager.FontEntry]:
    """Return the upright fonts among `entries`, with regular sans-serif ones first."""
    return sorted(
        (
            entry
            for entry in entries
            if entry.style == "normal" and not entry.name.startswith(_PLACEHOLDER_FONT_NAME)
        ),
        key=lambda entry: (entry.weight != _REGULAR_WEIGHT, "Sans" not in entry.name, entry.name),
    )
