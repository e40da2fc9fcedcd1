"""The formula functions that transform the labels of a column."""

from collections.abc import Callable

import numpy as np

from formreg.data.values import Factor
from formreg.design.expressions.factors import MISSING_LEVEL
from formreg.design.expressions.operands import ExpressionArgumentError, Operand, convert_to_factor

_WHITESPACE = " \t\r\n"
_STRIP_METHODS = {"both": str.strip, "left": str.lstrip, "right": str.rstrip}


def _map_labels(x: Operand, transform: Callable[[str], str]) -> Factor:
    """Apply `transform` to each label of `x`, merging equal results. Levels sort as text."""
    factor = convert_to_factor(x)
    code_by_label: dict[str, int] = {}
    new_codes = []
    for value, label in zip(factor.values, factor.labels, strict=True):
        if label == MISSING_LEVEL and not factor.is_text:
            new_codes.append(-1)
        else:
            new_label = transform(label.upper() if isinstance(value, bool) else label)
            new_codes.append(code_by_label.setdefault(new_label, len(code_by_label)))
    codes = factor.map_levels(np.array(new_codes, dtype=np.intp), -1)
    return Factor(
        codes,
        list(code_by_label),
        is_text=factor.is_text,
        has_inferred_levels=True,
        normalize=factor.normalize,
    )


def _convert_case(x: Operand, convert: Callable[[str], str]) -> Factor:
    """Apply `convert` to the labels of `x` one character to one, as R does, so ß is not SS."""

    def convert_label(text: str) -> str:
        if text.isascii():
            return convert(text)
        return "".join(new if len(new := convert(old)) == 1 else old for old in text)

    return _map_labels(x, convert_label)


def convert_to_lower(x: Operand) -> Factor:
    """Return tolower(): `x` as a factor with lower-case labels."""
    return _convert_case(x, str.lower)


def convert_to_upper(x: Operand) -> Factor:
    """Return toupper(): `x` as a factor with upper-case labels."""
    return _convert_case(x, str.upper)


def convert_to_text(x: Operand) -> Factor:
    """Return as.character(): `x` as a factor whose levels sort as text."""
    return _map_labels(x, str)


def trim_whitespace(x: Operand, which: Operand = "both") -> Factor:
    """Return trimws(): `x` without whitespace on the side of each label that `which` names."""
    if not (isinstance(which, str) and which in _STRIP_METHODS):
        raise ExpressionArgumentError(
            f"which must be 'both', 'left' or 'right', not {which!r:.60}."
        )
    return _map_labels(x, lambda text: _STRIP_METHODS[which](text, _WHITESPACE))
