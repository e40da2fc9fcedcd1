"""Columns whose levels a formula merges, as tolower() does, or extends, as addNA() does.

A reference grid gives each of the resulting levels equal weight, as if the data had been cleaned.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from formreg.data.chunk import Chunk
from formreg.data.values import Factor
from formreg.design.expressions.evaluation import VariableEvaluator
from formreg.design.expressions.factors import add_missing_level
from formreg.design.expressions.operands import convert_to_factor
from formreg.design.frame import ModelFrame
from formreg.design.sample import MergeFunction, Sample
from formreg.formula.syntax import FunctionCall, Name, Node, strip_parentheses
from formreg.formula.terms import Variable

# These are idempotent, so their results are valid inputs for the formula.
_MERGING_FUNCTIONS = {"tolower", "toupper", "trimws"}
_LABEL_PRESERVING_FUNCTIONS = {"as.character", "factor", "as.factor"}


@dataclass(frozen=True)
class Relabeling:
    """The mapping from a column's raw levels to the levels that the formula uses.

    `expression` is the column itself, or the calls that merge its levels wherever it is used.
    `has_missing_level` is True if missing values form a level.
    """

    expression: Variable
    has_missing_level: bool

    def evaluate_factor(self, frame: ModelFrame) -> Factor:
        """Return the relabeled column over the whole chunk of `frame`."""
        evaluator = VariableEvaluator(self.expression, frame.chunk, frame.frame_spec.context)
        factor = convert_to_factor(evaluator.read_labels())
        return add_missing_level(factor) if self.has_missing_level else factor


def _find_merged_column(node: Node, env: Mapping[str, object]) -> str | None:
    """Return the column that `node` wraps only in built-in label functions, or None."""
    node = strip_parentheses(node)
    if isinstance(node, Name):
        return node.name
    if not isinstance(node, FunctionCall) or callable(env.get(node.function)):
        return None
    if node.builtin_name in _MERGING_FUNCTIONS or (
        node.builtin_name in _LABEL_PRESERVING_FUNCTIONS and len(node.children) == 1
    ):
        return _find_merged_column(node.children[0], env)
    return None


def _iterate_column_uses(node: Node, env: Mapping[str, object]) -> Iterator[tuple[str, Node]]:
    """Yield each name with the outermost merging call around it, or else with its own node."""
    is_merging = isinstance(node, FunctionCall) and node.builtin_name in _MERGING_FUNCTIONS
    if (is_merging or isinstance(node, Name)) and (name := _find_merged_column(node, env)):
        yield name, node
    else:
        for child in node.children:
            yield from _iterate_column_uses(child, env)


def find_relabelings(
    variables: Sequence[Variable], column_names: Collection[str], env: Mapping[str, object]
) -> dict[str, Relabeling]:
    """Return the relabeling of each of `column_names` that has one."""
    uses: defaultdict[str, set[Variable]] = defaultdict(set)
    names_in_add_na: set[str] = set()
    for variable in variables:
        for name, node in _iterate_column_uses(variable.node, env):
            uses[name].add(Variable.from_node(node, variable.source))
        for node in variable.node.iterate_nodes():
            if isinstance(node, FunctionCall) and node.builtin_name == "addNA":
                names_in_add_na.update(Variable.from_node(node, variable.source).iterate_names())
    relabelings = {}
    for name in column_names:
        expression = uses[name].pop() if len(uses[name]) == 1 else Variable.from_column_name(name)
        if isinstance(expression.node, FunctionCall) or name in names_in_add_na:
            relabelings[name] = Relabeling(expression, name in names_in_add_na)
    return relabelings


class RelabeledSample(Sample):
    """A view of `sample` whose chunks hold only the factors in `relabelings`."""

    def __init__(self, sample: Sample, relabelings: Mapping[str, Relabeling]) -> None:
        self._sample = sample
        self._relabelings = relabelings

    def map_reduce[Result](
        self,
        function: Callable[[ModelFrame], Result],
        merge: MergeFunction[Result],
        extra_columns: Collection[str] = (),
    ) -> Result:
        """Apply `function` to each relabeled frame, and `merge` the results."""
        relabelings = self._relabelings

        def run_on_relabeled_frame(frame: ModelFrame) -> Result:
            factors = {name: relabelings[name].evaluate_factor(frame) for name in relabelings}
            columns = {
                name: pd.Categorical.from_codes(factor.codes, pd.Index(factor.labels))
                for name, factor in factors.items()
            }
            return function(replace(frame, chunk=Chunk(columns)) if columns else frame)

        return self._sample.map_reduce(run_on_relabeled_frame, merge, extra_columns)
