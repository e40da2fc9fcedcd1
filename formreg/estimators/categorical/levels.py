"""The levels of a categorical response, and the level code of each row."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from formreg.data.text.numbers import parse_number
from formreg.data.values import Factor, MatrixColumn, format_level
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.encoding.variables import resolve_encoding
from formreg.design.expressions.operands import ExpressionDataError, convert_to_factor
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.sample_metadata import find_used_codes
from formreg.errors import DataError, format_list
from formreg.estimators.protocols.outcomes import LevelValue
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array

# Each level adds parameters to a dense information matrix. A response with more is continuous.
MAX_LEVEL_COUNT = 500
_MAX_LISTED_LEVELS = 12


@dataclass(frozen=True)
class ResponseLevels:
    """The `values` of a response's levels in order, and the sum of the weights of each."""

    values: tuple[LevelValue, ...]
    weights: tuple[float, ...]

    @cached_property
    def labels(self) -> list[str]:
        """The label of each level."""
        return list(map(format_level, self.values))

    @property
    def null_deviance(self) -> float:
        """Minus twice the log-likelihood of the observed proportions."""
        weights = np.array(self.weights)
        return float(-2 * weights @ np.log(weights / weights.sum()))

    def read_codes(self, frame: ModelFrame) -> Array:
        """Return the level index of each row of the frame's chunk, or -1 in an unused row.

        Raise DataError if a used row has another level.
        """
        factor = _read_factor(frame)
        if factor.labels == self.labels:
            return factor.codes
        index_by_label = {label: index for index, label in enumerate(self.labels)}
        indices = [index_by_label.get(label, -1) for label in factor.labels]
        used_codes = find_used_codes(factor, frame) if -1 in indices else ()
        if unseen := [factor.labels[code] for code in used_codes if indices[code] < 0]:
            raise _create_error(
                frame.frame_spec.response,
                f"has {format_list(unseen)}, which the model was not fitted to. Its levels are "
                f"{format_list(self.labels, _MAX_LISTED_LEVELS)}. Merge rare levels.",
            )
        return factor.map_levels(np.array(indices, np.int16), np.int16(-1))


@dataclass(frozen=True)
class _LevelCounts:
    """The levels in some chunks, by label. `value_by_label` includes declared, unused levels."""

    value_by_label: dict[str, LevelValue]
    weight_by_label: Counter[str]
    is_ordered: bool

    def merge_counts(self, other: _LevelCounts) -> _LevelCounts:
        """Return the counts of both these chunks and those of `other`."""
        return _LevelCounts(
            self.value_by_label | other.value_by_label,
            self.weight_by_label + other.weight_by_label,
            self.is_ordered and other.is_ordered,
        )


def learn_response_levels(
    sample: Sample, estimator_name: str, *, requires_order: bool
) -> ResponseLevels:
    """Return the levels of the response of `sample`, or raise DataError if they are invalid."""
    response = sample.frame_spec.response
    assert response is not None
    counts = sample.map_reduce(partial(_count_levels, estimator_name), _LevelCounts.merge_counts)
    _check_level_count(response, len(counts.weight_by_label), estimator_name)
    summary = sample.metadata.variable_summaries[response.key]
    if isinstance(summary, ObservedLevels):
        labels = list(summary.order_labels(response.label))
    else:
        labels = sorted(counts.weight_by_label, key=float)
    if len(labels) < 2:
        raise _create_error(
            response,
            f"has only the level {labels[0]!r} in the rows used, but {estimator_name} requires at "
            "least 2 levels. Check subset= and the rows with missing values.",
        )
    resolve_encoding(response, summary, validate_text=True)
    is_text = isinstance(summary, ObservedLevels) and summary.is_text
    if requires_order and (is_text or not (counts.is_ordered or _is_numeric_scale(labels))):
        raise _create_error(
            response,
            f"has no declared order, which {estimator_name} requires. Its levels are "
            f"{format_list(labels, _MAX_LISTED_LEVELS)}. List them from lowest to highest in "
            "ordered(y, levels=c(...)), use an ordered categorical, or fit multinom.",
        )
    if empty_labels := [label for label in counts.value_by_label if label not in labels]:
        raise _create_error(
            response,
            f"has no rows with the level {format_list(empty_labels)} among the rows used, so "
            f"{estimator_name} cannot estimate its probability. Remove the level, or drop unused "
            f"levels with {'ordered' if requires_order else 'factor'}().",
        )
    return ResponseLevels(
        tuple(counts.value_by_label[label] for label in labels),
        tuple(float(counts.weight_by_label[label]) for label in labels),
    )


def _is_numeric_scale(labels: list[str]) -> bool:
    """Return whether `labels` are increasing numbers, or False and True."""
    numbers = [number for number in map(parse_number, labels) if number is not None]
    return labels == ["False", "True"] or (
        len(set(numbers)) == len(labels) and numbers == sorted(numbers)
    )


def _read_factor(frame: ModelFrame) -> Factor:
    """Return the response over the frame's chunk as a factor. The frame caches a conversion."""
    response = frame.frame_spec.response
    assert response is not None
    value = frame.values[response.key]
    if isinstance(value, Factor):
        return value
    if isinstance(value, MatrixColumn):
        raise _create_error(
            response,
            f"has {len(value.columns)} columns, but must be one column of levels. For counts, use "
            "a row for each level, with the count as weights=.",
        )
    if (kind := frame.column_kinds.get(response.key, "numbers")) != "numbers":
        raise _create_error(
            response, f"is {kind}. To use each value as a level, write ordered({response.label})."
        )
    # A copy of the frame with another response shares the cache.
    if frame.cache.get(_read_factor, [None])[0] is not value:
        try:
            frame.cache[_read_factor] = value, convert_to_factor(value)
        except ExpressionDataError as error:
            raise _create_error(response, f"is not categorical: {error}") from None
    factor: Factor = frame.cache[_read_factor][1]
    return factor


def _count_levels(estimator_name: str, frame: ModelFrame) -> _LevelCounts:
    """Return the levels of the response in `frame`, with the weight of the used rows of each."""
    factor, rows = _read_factor(frame), frame.get_row_indexer()
    weights = None if frame.weights is None else frame.weights[rows]
    totals = np.bincount(factor.codes[rows], weights, len(factor.values))
    used_codes = np.flatnonzero(totals).tolist()
    _check_level_count(frame.frame_spec.response, len(used_codes), estimator_name)
    is_declared = not (factor.is_text or factor.has_inferred_levels)
    values = {
        code: _convert_level_value(factor.values[code])
        for code in (range(len(totals)) if is_declared else used_codes)
    }
    return _LevelCounts(
        {format_level(value): value for value in values.values()},
        Counter({format_level(values[code]): totals[code] for code in used_codes}),
        factor.is_ordered or not used_codes,
    )


def _convert_level_value(value: object) -> LevelValue:
    """Return a boolean, a number (an integer if it is whole), or else the label of `value`."""
    label = format_level(value)
    if isinstance(value, float):
        return int(label) if label.lstrip("-").isdigit() else value
    return value if isinstance(value, int) else label


def _check_level_count(response: Variable | None, count: int, estimator_name: str) -> None:
    """Raise DataError if `count` exceeds `MAX_LEVEL_COUNT`."""
    if count > MAX_LEVEL_COUNT:
        raise _create_error(
            response,
            f"has {count:,} distinct values or more, but {estimator_name} accepts at most "
            f"{MAX_LEVEL_COUNT:,} levels. Use lm, or group the values with cut().",
        )


def _create_error(response: Variable | None, predicate: str) -> DataError:
    """Return the error whose sentence has `response` as its subject, followed by `predicate`."""
    assert response is not None
    return DataError(response.format_error(f"the response {response.label} {predicate}"))
