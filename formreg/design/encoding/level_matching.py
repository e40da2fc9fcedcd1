"""Matching of the labels in new data to the levels of a fitted factor."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from formreg.data.text.labels import normalize_label
from formreg.data.text.numbers import parse_number
from formreg.data.values import Factor
from formreg.errors import DataError, format_list


def match_levels(name: str, factor: Factor, levels: Sequence[str]) -> list[int]:
    """Return the index in `levels` of each value of `factor`, or -1 if there is none.

    A number matches the level that parses to it, and raises DataError if several do. Text matches
    exactly, or else the one level that differs only by Unicode form, spaces or a suffix of `.0`.
    """
    is_numeric = all(type(value) in (int, float) for value in factor.values)
    # Numbers and text read from a file are already normalized, so an exact match may be ambiguous.
    is_normalized = is_numeric or factor.normalize is not None
    index_by_level = {} if is_normalized else {level: index for index, level in enumerate(levels)}
    indices = [index_by_level.get(label, -1) for label in factor.labels]
    if -1 not in indices:
        return indices

    def get_match_key(label: str) -> Hashable:
        if not is_numeric:
            return normalize_label(label)
        return label if (number := parse_number(label)) is None else number

    indices_by_key: dict[Hashable, list[int]] = defaultdict(list)
    for index, level in enumerate(levels):
        indices_by_key[get_match_key(level)].append(index)
    for code, label in enumerate(factor.labels):
        matches = [indices[code]] if indices[code] >= 0 else indices_by_key[get_match_key(label)]
        if len(matches) > 1 and is_normalized:
            raise DataError(
                f"{name} has the value {label}, which matches the levels "
                f"{format_list(levels[index] for index in matches)}. Pass the column as text, in a "
                "table in memory."
            )
        indices[code] = matches[0] if len(matches) == 1 else -1
    return indices
