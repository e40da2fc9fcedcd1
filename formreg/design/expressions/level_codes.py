"""as.numeric() of a factor: its level codes, or its labels parsed as numbers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from formreg.data.text.numbers import parse_float
from formreg.data.text.validation import diagnose_text_values
from formreg.data.values import Factor
from formreg.design.encoding.contrasts import MAX_LISTED_LEVELS
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.expressions.operands import ExpressionDataError
from formreg.errors import format_list
from formreg.numerics.arrays import Array


def collect_levels(factor: Factor) -> ObservedLevels:
    """Return the levels of `factor` that get a code. As in R, unused declared categories do."""
    is_inferred = factor.is_text or factor.has_inferred_levels
    codes = _list_present_codes(factor) if is_inferred else range(len(factor.values))
    sort_key_by_label = {factor.labels[code]: factor.sort_keys[code] for code in codes}
    has_text = any(isinstance(factor.values[code], str) for code in codes)
    return ObservedLevels(sort_key_by_label, factor.contrast, factor.reference_level, has_text)


def order_levels(name: str, levels: ObservedLevels, is_raw_text: bool) -> list[str]:
    """Return the labels of `levels` in code order.

    Raise ExpressionDataError if most are numbers stored as text or, with `is_raw_text`, if they
    look like formatted numbers or dates.
    """
    labels = list(levels.order_labels(name)) if levels.sort_key_by_label else []
    number_count = sum(not np.isnan(parse_float(label)) for label in labels)
    if levels.is_text and 2 * number_count > len(labels):
        raise ExpressionDataError(
            f"the levels {format_list(labels)} are numbers stored as text, so level codes would "
            f"not be their values. For the values, write as.numeric(as.character({name}))."
        )
    if is_raw_text and (diagnosis := diagnose_text_values(labels)):
        raise ExpressionDataError(
            f"{name} {diagnosis}. For level codes, write as.numeric(factor({name}))."
        )
    return labels


def encode_levels(factor: Factor, levels: Sequence[str]) -> Array:
    """Return the 1-based position in `levels` of each row of `factor`, with NaN where missing."""
    position_by_label = {label: index + 1.0 for index, label in enumerate(levels)}
    positions = np.array([position_by_label.get(label, np.nan) for label in factor.labels])
    if unseen_labels := _find_unconverted_labels(factor, positions):
        raise ExpressionDataError(
            f"{format_list(unseen_labels)} has no level code: the levels in the fit were "
            f"{format_list(levels, MAX_LISTED_LEVELS)}."
        )
    return factor.map_levels(positions, np.nan)


def parse_labels(factor: Factor) -> Array:
    """Return the label of each row of `factor` parsed as a number, with NaN where missing."""
    numbers = np.array([parse_float(label) for label in factor.labels])
    if invalid_labels := _find_unconverted_labels(factor, numbers):
        raise ExpressionDataError(
            f"{format_list(invalid_labels)} cannot be read as a number. Correct the values, or "
            "exclude their rows with subset=."
        )
    return factor.map_levels(numbers, np.nan)


def _list_present_codes(factor: Factor) -> list[int]:
    """Return the non-missing codes of `factor`, in order of first appearance."""
    return [code for code in pd.unique(factor.codes).tolist() if code >= 0]


def _find_unconverted_labels(factor: Factor, number_by_code: Array) -> list[str]:
    """Return the labels that occur in `factor` and have NaN in `number_by_code`."""
    if not np.isnan(number_by_code).any():
        return []
    codes = _list_present_codes(factor)
    return [factor.labels[code] for code in codes if np.isnan(number_by_code[code])]
