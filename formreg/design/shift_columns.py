"""The values of lag(), lead() and diff() calls as columns, which no longer need the other rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from formreg.data.chunk import Chunk
from formreg.data.values import Column
from formreg.design.expressions.evaluation import EvaluationContext, VariableEvaluator
from formreg.design.expressions.shifts import find_shift_calls
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.formula.formula import Formula
from formreg.formula.parser import create_name_node
from formreg.formula.right_hand_side import RightHandSide
from formreg.formula.syntax import Node
from formreg.formula.terms import Variable


def evaluate_shifts(
    variables: Iterable[Variable], chunk: Chunk, context: EvaluationContext
) -> dict[Variable, Column]:
    """Return the value on `chunk` of each outermost shift call within `variables`."""
    return {
        call: VariableEvaluator(call, chunk, context).evaluate_column()
        for call in find_shift_calls(variables, context.env)
    }


def convert_shifts_to_columns(spec: DesignSpec, sample: Sample) -> tuple[DesignSpec, Sample] | None:
    """Return `spec` and `sample` with each shift call replaced by a column named by its label.

    The keys of the variables, and so the design, do not change. Return None if there is no shift.
    """
    frame_spec = sample.frame_spec
    variables = frame_spec.list_value_variables()
    if not find_shift_calls(variables, spec.env):
        return None
    frame = sample.require_frame("a shift")
    columns = evaluate_shifts(variables, frame.chunk.select_all_rows(), frame_spec.context)
    chunk = frame.chunk.attach_extra_columns({call.label: columns[call] for call in columns})
    name_by_key = {call.key: call.label for call in columns}

    def convert_variable(variable: Variable) -> Variable:
        return replace(variable, node=_substitute_columns(variable.node, name_by_key))

    def convert_variables(items: Iterable[Variable]) -> tuple[Variable, ...]:
        return tuple(map(convert_variable, items))

    def convert_rhs(rhs: RightHandSide) -> RightHandSide:
        terms = (replace(term, variables=convert_variables(term.variables)) for term in rhs.terms)
        random_terms = (
            replace(term, effects=convert_rhs(term.effects)) for term in rhs.random_terms
        )
        return replace(
            rhs,
            terms=tuple(terms),
            offsets=convert_variables(rhs.offsets),
            random_terms=tuple(random_terms),
        )

    frame_spec = replace(
        frame_spec,
        context=replace(frame_spec.context, source=chunk),
        response=frame_spec.response and convert_variable(frame_spec.response),
        predictors=convert_variables(frame_spec.predictors),
        offsets=convert_variables(frame_spec.offsets),
    )
    formula = spec.formula
    formula = Formula.from_parts(
        formula.response and convert_variable(formula.response),
        convert_rhs(formula.rhs),
        str(formula),
    )
    return replace(spec, formula=formula), Sample(chunk, frame_spec).select_rows(
        frame.row_selection
    )


def _substitute_columns(node: Node, name_by_key: Mapping[str, str]) -> Node:
    """Return `node` with each subtree whose key is in `name_by_key` replaced by that column."""
    if node.key in name_by_key:
        return create_name_node(name_by_key[node.key], node.start, node.end)
    children = tuple(_substitute_columns(child, name_by_key) for child in node.children)
    return replace(node, children=children)
