"""Summaries of the data's columns for a reference grid: levels, moments and ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.text.numbers import parse_number
from formreg.data.values import Column, Factor, MatrixColumn, format_level, take_column_rows
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.expressions.arguments import bind_arguments
from formreg.design.expressions.evaluation import VariableEvaluator
from formreg.design.expressions.functions import FUNCTION_DESCRIPTORS, LABEL_FUNCTIONS
from formreg.design.expressions.operands import convert_to_factor, convert_to_numeric
from formreg.design.expressions.streaming_statistics import Moments, drop_missing_values
from formreg.design.frame import ModelFrame
from formreg.errors import DataError, OptionError, format_list
from formreg.formula.syntax import FunctionCall, Name, Node, strip_parentheses
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.postestimation.marginal.grid_comparisons import ComparisonGroup
from formreg.postestimation.marginal.grid_relabeling import Relabeling

_MAX_LISTED_LEVELS = 12


@dataclass(frozen=True)
class LevelSummary:
    """The levels of a discrete column: the value of each label, and the labels' sort order."""

    value_by_label: dict[str, Any]
    levels: ObservedLevels

    def merge_summary(self, other: LevelSummary) -> LevelSummary:
        """Return the union of these levels and those of `other`."""
        return LevelSummary(
            self.value_by_label | other.value_by_label, self.levels.merge_levels(other.levels)
        )


@dataclass(frozen=True)
class ColumnSummaries:
    """Mergeable summaries of the columns that a formula reads, each keyed by column name.

    `label_numbers` has the number that each label denotes, for the columns of a file that the
    formula reads both as labels and as numbers.
    """

    levels: dict[str, LevelSummary]
    moments: dict[str, Moments]
    label_numbers: dict[str, dict[str, float]]

    def merge_summaries(self, other: ColumnSummaries) -> ColumnSummaries:
        """Return the summaries of these rows together with the rows of `other`."""
        return ColumnSummaries(
            merge_level_summaries(self.levels, other.levels),
            {
                name: moments.merge_moments(other.moments[name])
                for name, moments in self.moments.items()
            },
            {
                name: self.label_numbers.get(name, {}) | other.label_numbers.get(name, {})
                for name in self.label_numbers.keys() | other.label_numbers.keys()
            },
        )


def summarize_columns(
    is_discrete_by_column: Mapping[str, bool], frame: ModelFrame
) -> ColumnSummaries:
    """Return the levels of the discrete columns of `frame`, and the moments of the others."""
    levels, moments, label_numbers = {}, {}, {}
    for name, is_discrete in is_discrete_by_column.items():
        column = read_discrete_column(frame, name) if is_discrete else frame.read_column(name)
        column = take_column_rows(column, frame.get_row_indexer())
        if is_discrete:
            levels[name] = _summarize_levels(column)
        else:
            moments[name] = _compute_covariate_moments(name, column)
        if number_by_label := _collect_label_numbers(name, frame):
            label_numbers[name] = number_by_label
    return ColumnSummaries(levels, moments, label_numbers)


def summarize_factors(
    factors: Mapping[str, Relabeling | ComparisonGroup], frame: ModelFrame
) -> dict[str, LevelSummary]:
    """Return the levels that each of `factors` takes on the rows of `frame`."""
    row_indexer = frame.get_row_indexer()
    return {
        name: _summarize_levels(take_column_rows(factor.evaluate_factor(frame), row_indexer))
        for name, factor in factors.items()
    }


def merge_level_summaries(
    first: dict[str, LevelSummary], second: dict[str, LevelSummary]
) -> dict[str, LevelSummary]:
    """Merge the summaries that `first` and `second` hold under each name."""
    return {name: summary.merge_summary(second[name]) for name, summary in first.items()}


def _summarize_levels(column: Column) -> LevelSummary:
    """Return the non-missing levels that occur in `column`."""
    factor = convert_to_factor(column)
    codes = [code for code in pd.unique(factor.codes).tolist() if code >= 0]
    sort_keys = {factor.labels[code]: factor.sort_keys[code] for code in codes}
    values = {factor.labels[code]: factor.values[code] for code in codes}
    return LevelSummary(values, ObservedLevels(sort_keys, factor.contrast, None, False))


def _compute_covariate_moments(name: str, column: Column) -> Moments:
    """Compute the moments of the non-missing values of `column`, which must be finite scalars."""
    if isinstance(column, MatrixColumn):
        raise DataError(f"{name} is a matrix, but a reference grid requires scalar columns.")
    values = convert_to_numeric(column)
    if np.isinf(values).any():
        raise DataError(f"{name} has infinite values, so it has no mean for a reference grid.")
    return Moments.from_values(drop_missing_values(values))


def _collect_label_numbers(name: str, frame: ModelFrame) -> dict[str, float]:
    """Return the number of each label if column `name` is read both as labels and as numbers."""
    kind = frame.column_kinds.get(name)
    if name not in frame.chunk.label_names or kind in (None, "text", "categories"):
        return {}
    factor = frame.chunk.read_labels(name)
    if not isinstance(factor, Factor):
        return {}
    row_indexer = frame.get_row_indexer()
    codes, first_rows = np.unique(factor.codes[row_indexer], return_index=True)
    values = convert_to_numeric(frame.chunk.get_column(name))[row_indexer][first_rows]
    pairs = zip(codes.tolist(), values.tolist(), strict=True)
    return {factor.labels[code]: value for code, value in pairs if code >= 0}


def read_discrete_column(frame: ModelFrame, name: str) -> Column:
    """Return the discrete column `name` of `frame`, as labels if any variable reads its labels."""
    chunk = frame.chunk
    return chunk.read_labels(name) if name in chunk.label_names else frame.read_column(name)


def find_declared_factors(node: Node) -> set[str]:
    """Return the columns in `node` that are direct arguments of C() or another label function."""
    return {
        argument.name
        for call in node.iterate_nodes()
        if isinstance(call, FunctionCall) and call.builtin_name in LABEL_FUNCTIONS
        for argument in map(strip_parentheses, call.children)
        if isinstance(argument, Name)
    }


def select_levels(
    name: str, requested: Sequence[object], levels: Sequence[Any], option: str
) -> list[Any]:
    """Return the member of `levels` of factor `name` for each value that `option` has `requested`.

    A number matches the level whose label parses to that number.
    """
    level_by_label = {format_level(level): level for level in levels}
    labels_by_number = defaultdict(list)
    for label in level_by_label:
        labels_by_number[parse_number(label)].append(label)
    selected, unknown = [], []
    for value in requested:
        label = format_level(value)
        matches = [label] if label in level_by_label else []
        if not isinstance(value, str) and (number := parse_number(label)) is not None:
            matches = labels_by_number[number]
        if len(matches) > 1:
            raise OptionError(
                f"{option} has the number {label}, which matches the levels "
                f"{format_list(matches)}. Give the level as text, such as {matches[0]!r}."
            )
        if matches:
            selected.append(level_by_label[matches[0]])
        else:
            unknown.append(label)
    if unknown or not selected:
        problem = f"{name} has no level {format_list(unknown)}"
        if not unknown:
            problem = f"{option} is empty"
        raise OptionError(
            f"{problem}. Its levels are {format_list(level_by_label, _MAX_LISTED_LEVELS)}."
        )
    return selected


def find_rank_calls(variables: Sequence[Variable], env: Mapping[str, object]) -> list[Variable]:
    """Return the calls of the built-in rank() within `variables`, unless `env` overrides it."""
    if callable(env.get("rank")):
        return []
    return [
        Variable.from_node(node, variable.source)
        for variable in variables
        for node in variable.node.iterate_nodes()
        if isinstance(node, FunctionCall) and node.builtin_name == "rank"
    ]


def compute_rank_table(call: Variable, frame: ModelFrame) -> tuple[Array, Array]:
    """Return the sorted distinct values of a rank() call's argument, and the mean rank of each."""
    _, (argument,) = bind_arguments(
        call.node, FUNCTION_DESCRIPTORS["rank"].implementation, is_stateful=False
    )
    evaluator = VariableEvaluator(call, frame.chunk, frame.frame_spec.context)
    ranks = pd.Series(convert_to_numeric(evaluator.evaluate_column()))
    mean_ranks = ranks.groupby(convert_to_numeric(evaluator.evaluate_column(argument))).mean()
    return np.asarray(mean_ranks.index), np.asarray(mean_ranks)
