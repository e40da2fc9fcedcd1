"""The notation of HTML, LaTeX and Word output, where it differs from that of R's console."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

from formreg.tables.blocks import DocumentBlock, TableBlock, Text

type StarSymbols = Mapping[float, str]

# A dagger replaces R's period, which would be read as a decimal point.
JOURNAL_STARS: StarSymbols = {0.001: "***", 0.01: "**", 0.05: "*", 0.1: "†"}
SUPERSCRIPT_CHARACTERS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_TO_SUPERSCRIPT = str.maketrans("0123456789-", SUPERSCRIPT_CHARACTERS)
_P_VALUE_DECIMALS = 3
_SCIENTIFIC_EXPONENT = re.compile(r"(?<=\d)e([-+]\d+)")
_JOURNAL_TITLES = {
    "Adj. R^2": "Adj. R²",
    "Chisq": "χ²",
    "Den. Df": "Denominator df",
    "Df": "df",
    "F value": "F",
    "GG eps": "ε (GG)",
    "Mean Sq": "Mean square",
    "Partial eta^2": "Partial η²",
    "Partial omega^2": "Partial ω²",
    "Pr(>Chi)": "p",
    "Pr(>F)": "p",
    "Pr(>F[GG])": "p (GG)",
    "Pr(>|t|)": "p",
    "Pr(>|z|)": "p",
    "R^2": "R²",
    "Res.Df": "Residual df",
    "Std. Dev.": "SD",
    "Std. Error": "SE",
    "Sum Sq": "Sum of squares",
    "p-value": "p",
    "p_value": "p",
    "t value": "t",
    "z value": "z",
}


def select_journal_blocks(blocks: Iterable[DocumentBlock]) -> Iterator[DocumentBlock]:
    """Yield `blocks`, each replaced by its journal form if it has one."""
    for block in blocks:
        if isinstance(block, TableBlock | Text) and block.journal_form:
            yield from block.journal_form
        else:
            yield block


def get_journal_title(title: str) -> str:
    """Return the journal equivalent of R's column `title`, or `title` if there is none."""
    return _JOURNAL_TITLES.get(title, title)


def format_journal_p_value(value: float, na_rep: str = "") -> str:
    """Format the p-value `value` with three decimals, or as a bound if it is below 0.001."""
    if math.isnan(value):
        return na_rep
    bound = 10.0**-_P_VALUE_DECIMALS
    return f"< {bound}" if value < bound else f"{value:.{_P_VALUE_DECIMALS}f}"


def format_star_legend(symbols: StarSymbols) -> str:
    """Return the legend of `symbols`, in their order."""
    return ", ".join(f"{symbol} p < {threshold:g}" for threshold, symbol in symbols.items())


def typeset_numbers(text: str) -> str:
    """Return the formatted numbers `text` with minus signs, powers of ten and ∞."""

    def format_power(match: re.Match[str]) -> str:
        return f" × 10{str(int(match[1])).translate(_TO_SUPERSCRIPT)}"

    return _SCIENTIFIC_EXPONENT.sub(format_power, text).replace("-", "−").replace("Inf", "∞")
