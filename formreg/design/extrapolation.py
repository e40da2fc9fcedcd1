"""The warning for new rows outside the boundary knots of a B-spline, where it diverges quickly."""

from formreg.design.expressions.arguments import bind_arguments
from formreg.design.expressions.bases import build_b_spline_basis
from formreg.design.expressions.evaluation import VariableEvaluator
from formreg.design.expressions.operands import convert_to_numeric
from formreg.design.frame import ModelFrame
from formreg.errors import emit_warning
from formreg.formula.syntax import FunctionCall
from formreg.formula.terms import Variable


def find_b_spline_calls(variable: Variable) -> list[FunctionCall]:
    """Return the calls of bs() in `variable`."""
    return [
        node
        for node in variable.node.iterate_nodes()
        if isinstance(node, FunctionCall) and node.builtin_name == "bs"
    ]


def warn_spline_extrapolation(frame: ModelFrame) -> None:
    """Warn for each bs() call whose argument is outside its boundary knots in a row of `frame`."""
    context = frame.frame_spec.context
    if callable(context.env.get("bs")):
        return
    for variable in frame.frame_spec.list_variables():
        for call in find_b_spline_calls(variable):
            _, (argument,) = bind_arguments(call, build_b_spline_basis, is_stateful=True)
            column = VariableEvaluator(variable, frame.chunk, context).evaluate_column(argument)
            values = convert_to_numeric(column)[frame.get_row_indexer()]
            lower, *_, upper = context.transform_state[call.key]
            if ((values < lower) | (values > upper)).any():
                emit_warning(
                    f"some rows lie beyond the knots of {variable.label}, {lower:g} to {upper:g}, "
                    "so their predictions are polynomial extrapolations and may be inaccurate. "
                    "Use ns() for linear extrapolation."
                )
