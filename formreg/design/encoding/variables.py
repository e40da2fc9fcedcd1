"""The encoding of one variable as design columns: numeric or categorical."""

from dataclasses import dataclass

from formreg.data.text.validation import check_near_duplicates, check_text_levels
from formreg.data.values import Contrast
from formreg.design.encoding.contrasts import align_contrast
from formreg.design.encoding.levels import ObservedLevels
from formreg.errors import DataError
from formreg.formula.terms import Variable


@dataclass(frozen=True)
class NumericEncoding:
    """The encoding of a numeric variable or a basis.

    `suffixes` has the name suffix of each column. `resolution` is the fraction of the column's
    spread that rank detection treats as recording error; it is 0 for a computed variable.
    """

    suffixes: tuple[str, ...] = ("",)
    resolution: float = 0.0


@dataclass(frozen=True)
class CategoricalEncoding:
    """The encoding of a factor: its `levels` in order, and a `contrast` aligned with them."""

    levels: tuple[str, ...]
    contrast: Contrast


type VariableEncoding = NumericEncoding | CategoricalEncoding
# What a pass over the rows finds for a variable, before its levels are ordered and validated.
type VariableSummary = NumericEncoding | ObservedLevels


def resolve_encoding(
    variable: Variable, summary: VariableSummary, validate_text: bool
) -> VariableEncoding:
    """Return the encoding of `variable`, given its `summary` over all used rows.

    Raise DataError for a factor with one level. With `validate_text`, also check text levels for
    numbers or dates stored as text, and for near duplicates.
    """
    if isinstance(summary, NumericEncoding):
        return summary
    levels = summary.order_labels(variable.label)
    if len(levels) < 2:
        message = (
            f"{variable.label} has only the level {levels[0]!r} in the rows used, but a factor "
            "requires at least 2 levels. Remove it from the formula."
        )
        raise DataError(variable.format_error(message))
    if validate_text and summary.is_text:
        check_text_levels(variable.label, levels, summary.unused_labels)
        check_near_duplicates(variable.label, levels)
    return CategoricalEncoding(levels, align_contrast(variable.label, levels, summary.contrast))
