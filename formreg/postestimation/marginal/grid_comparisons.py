"""Columns that a formula only tests for equality or for missing values.

Such a column is often an identifier, so reports and plots show the comparisons, not its values.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.values import Factor
from formreg.design.expressions.evaluation import VariableEvaluator
from formreg.design.expressions.operands import convert_to_factor
from formreg.design.frame import ModelFrame
from formreg.estimators.base import FitResult
from formreg.formula.comparisons import find_compared_names, is_comparison
from formreg.formula.parser import create_name_node
from formreg.formula.syntax import Group, Node, OperatorChain, UnaryOperation
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array

COMPARISON_RESULT_LABELS = ("False", "True", "NA")


@dataclass(frozen=True)
class ComparisonLevel:
    """One result for each comparison of a group, as indices into COMPARISON_RESULT_LABELS."""

    codes: tuple[int, ...]
    label: str

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class ComparisonGroup:
    """Comparisons that share columns. They form one factor, because their results are dependent."""

    comparisons: tuple[Variable, ...]
    column_names: frozenset[str]

    @property
    def label(self) -> str:
        """The name of the group's axis."""
        if len(self.comparisons) == 1:
            return self.comparisons[0].label
        return f"comparisons of {', '.join(sorted(self.column_names))}"

    def evaluate_factor(self, frame: ModelFrame) -> Factor:
        """Return a factor over the whole chunk, whose values are ComparisonLevel objects."""
        results = np.array(
            [evaluate_comparison(comparison, frame) for comparison in self.comparisons]
        )
        codes = np.zeros(frame.chunk.row_count, np.intp)
        for result in results:
            codes = pd.factorize(codes * len(COMPARISON_RESULT_LABELS) + result)[0]
        first_rows = pd.Series(codes).drop_duplicates().index
        combinations = list(map(tuple, results[:, first_rows].T.tolist()))
        levels = [ComparisonLevel(cell, self._format_level(cell)) for cell in combinations]
        sort_keys = [cell[::-1] for cell in combinations]
        return Factor(codes, levels, sort_keys)

    def _format_level(self, codes: Sequence[int]) -> str:
        """Return the label of the level with the results `codes`, omitting False comparisons."""
        if len(codes) == 1:
            return COMPARISON_RESULT_LABELS[codes[0]]
        parts = []
        for comparison, code in zip(self.comparisons, codes, strict=True):
            if COMPARISON_RESULT_LABELS[code] == "True":
                parts.append(comparison.label)
            elif COMPARISON_RESULT_LABELS[code] == "NA":
                parts.append(f"{comparison.label} is NA")
        return ", ".join(parts) or "all False"

    def create_columns(self, levels: Sequence[ComparisonLevel]) -> dict[str, Any]:
        """Return a boolean column for each comparison, by its key, with a row for each level."""
        return {
            comparison.key: pd.array(
                [(False, True, None)[level.codes[index]] for level in levels], "boolean"
            )
            for index, comparison in enumerate(self.comparisons)
        }

    def substitute_columns(self, variable: Variable) -> Variable:
        """Return `variable` reading the columns of `create_columns` instead of comparing.

        The keys of the variable and its calls do not change, so learned transforms still apply.
        """
        keys = {comparison.key for comparison in self.comparisons}

        def substitute_node(node: Node) -> Node:
            if node.key in keys:
                return create_name_node(node.key, node.start, node.end)
            return replace(node, children=tuple(map(substitute_node, node.children)))

        return replace(variable, node=substitute_node(variable.node))


def evaluate_comparison(comparison: Variable, frame: ModelFrame) -> Array:
    """Return the result in each row of the chunk, as an index into COMPARISON_RESULT_LABELS."""
    evaluator = VariableEvaluator(comparison, frame.chunk, frame.frame_spec.context)
    factor = convert_to_factor(evaluator.evaluate_column())
    return factor.map_levels([0, 1], COMPARISON_RESULT_LABELS.index("NA"))


def _is_logical_expression(node: Node, env: Mapping[str, Any]) -> bool:
    """Return whether `node` is a comparison, or combines only comparisons by !, & and |."""
    is_connective = (
        isinstance(node, Group)
        or (isinstance(node, UnaryOperation) and node.operator == "!")
        or (isinstance(node, OperatorChain) and node.operators[0] in ("&", "|"))
    )
    if is_connective:
        return all(_is_logical_expression(child, env) for child in node.children)
    return is_comparison(node, env)


def find_compared_columns(fit: FitResult) -> set[str]:
    """Return the columns that the formula, with its response, reads only within comparisons."""
    return find_compared_names(fit.spec.formula, fit.spec.env) & fit.column_kinds.keys()


def find_comparison_groups(
    variables: Sequence[Variable], fit: FitResult, compared_names: Collection[str]
) -> list[ComparisonGroup]:
    """Return the outermost comparisons that read `compared_names`, grouped by those columns."""
    env, other_names = fit.spec.env, fit.column_kinds.keys() - set(compared_names)

    def iterate_comparisons(node: Node, source: str) -> Iterator[Variable]:
        expression = Variable.from_node(node, source)
        names = set(expression.iterate_names())
        if names.isdisjoint(compared_names):
            return
        if is_comparison(node, env) or (
            _is_logical_expression(node, env) and names.isdisjoint(other_names)
        ):
            yield expression
        else:
            for child in node.children:
                yield from iterate_comparisons(child, source)

    comparisons = dict.fromkeys(
        comparison
        for variable in variables
        for comparison in iterate_comparisons(variable.node, variable.source)
    )
    # Each set is a connected component of the columns, linked by shared comparisons.
    name_sets: list[frozenset[str]] = []
    for comparison in comparisons:
        column_names = frozenset(comparison.iterate_names()).intersection(compared_names)
        merged_names = column_names.union(*(names for names in name_sets if names & column_names))
        name_sets = [*(names for names in name_sets if not names & column_names), merged_names]
    groups = []
    for names in name_sets:
        members = (member for member in comparisons if not names.isdisjoint(member.iterate_names()))
        groups.append(ComparisonGroup(tuple(members), names))
    return groups
