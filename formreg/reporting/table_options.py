"""The options of publication tables, and the number format that they determine."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np

from formreg.errors import OptionError, check_choice, check_count, check_flag, check_fraction
from formreg.tables.journal_notation import JOURNAL_STARS, StarSymbols
from formreg.tables.number_format import CONSOLE_STARS

type Statistic = Literal["se", "ci", "p"]
type TermSelection = str | Sequence[str] | None

# Beyond these limits a value is printed in scientific notation.
_MAX_EXTRA_DECIMALS = 8
_MAX_FIXED_POINT_VALUE = 1e11


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The validated options that `compare` and `Model.table` share."""

    statistic: Statistic = "se"
    keep: TermSelection = None
    omit: TermSelection = None
    labels: Mapping[str, str] | None = None
    rename: Mapping[str, str] | None = None
    stars: bool | StarSymbols = True
    caption: str | None = None
    label: str | None = None
    digits: int = 3
    exponentiate: bool = False
    level: float = 0.95

    def __post_init__(self) -> None:
        check_choice("statistic", self.statistic, ("se", "ci", "p"))
        check_count("digits", self.digits, 0)
        check_flag("exponentiate", self.exponentiate)
        check_fraction("level", self.level)
        check_text_options(caption=self.caption, label=self.label)
        check_text_mapping("labels", self.labels)
        check_text_mapping("rename", self.rename)
        _check_stars(self.stars)

    @property
    def interval_title(self) -> str:
        """The title of a confidence interval, such as "95% CI"."""
        return f"{100 * self.level:g}% CI"

    @property
    def float_label(self) -> str | None:
        """The value of `TableBlock.label`: None unless there is a caption or a label."""
        return (self.label or "") if self.caption or self.label else None

    def get_star_symbols(self, is_journal: bool) -> StarSymbols:
        """Return the symbol of each p-value threshold, in increasing order of threshold."""
        if isinstance(self.stars, Mapping):
            return dict(sorted(self.stars.items()))
        if not self.stars:
            return {}
        return JOURNAL_STARS if is_journal else CONSOLE_STARS

    def format_value(self, value: float, smallest: float) -> str:
        """Return `value` with `digits` decimals, or enough to show two digits of `smallest`."""
        if math.isnan(value):
            return "NA"
        if math.isinf(value):
            return "Inf" if value > 0 else "-Inf"
        decimals = digits = self.digits
        if self.exponentiate and 0 < value < 10.0**-digits:
            # A ratio must not be rounded to zero.
            smallest = min(smallest or value, value)
        if digits and 0 < smallest < 10.0 ** (1 - digits):
            decimals = 1 - math.floor(math.log10(smallest))
        if decimals <= digits + _MAX_EXTRA_DECIMALS and abs(value) < _MAX_FIXED_POINT_VALUE:
            return f"{value:z.{decimals}f}"
        return f"{value:.{max(digits - 1, 1)}e}"


def convert_to_names(option: str, value: TermSelection) -> list[str] | None:
    """Return the `value` of `option` as a list of names, or None if it is None."""
    if value is None:
        return None
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    names = list(value) if is_collection else [value]
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"{option} must be a name or a list of names, not {value!r:.60}.")
    return list(map(str, names))


def check_text_options(**options: object) -> None:
    """Raise OptionError unless each of `options` is a string or None."""
    for option, value in options.items():
        if not isinstance(value, str | None):
            raise OptionError(f"{option} must be a string, not {value!r:.60}.")


def check_text_mapping(option: str, value: object) -> None:
    """Raise OptionError unless the `value` of `option` is None or maps strings to strings."""
    if value is not None and not (
        isinstance(value, Mapping)
        and all(isinstance(text, str) for item in value.items() for text in item)
    ):
        raise OptionError(
            f"{option} must map names to strings, as in {{'x': 'Dose'}}, not {value!r:.60}."
        )


def _check_stars(stars: object) -> None:
    """Raise OptionError unless `stars` is a boolean or maps p-value thresholds to strings."""
    is_valid_mapping = isinstance(stars, Mapping) and all(
        isinstance(threshold, Real) and 0 < float(threshold) <= 1 and isinstance(symbol, str)
        for threshold, symbol in stars.items()
    )
    if not (is_valid_mapping or isinstance(stars, bool | np.bool_)):
        raise OptionError(
            "stars must be True, False or a mapping from p-value thresholds to symbols, as in "
            f"{{0.05: '*', 0.01: '**'}}, not {stars!r:.60}."
        )
