"""Conversion of a formulaic Formula to text. formulaic is untyped and is not imported here."""

from typing import Any

from formreg.errors import FormulaError
from formreg.formula.parser import escape_name, parse_expression
from formreg.formula.syntax import is_operation


def format_formulaic_formula(formula: Any) -> str:
    """Return the text of the formulaic `formula`. Raise FormulaError for any other type."""
    if not type(formula).__module__.startswith("formulaic"):
        raise FormulaError(
            f"formula must be a string such as 'y ~ x', not {type(formula).__name__}. "
            "Pass the formula first and the data second."
        )
    responses = _format_terms(formula.lhs) if hasattr(formula, "lhs") else []
    if len(responses) > 1:
        raise FormulaError(
            f"the formula has {len(responses)} responses, but a model has one response. "
            "For a sum write I(a + b) ~ ..."
        )
    labels = _format_terms(getattr(formula, "rhs", formula))
    if "1" in labels:
        labels = [label for label in labels if label != "1"] or ["1"]
    else:
        labels = ["0", *labels]
    return f"{''.join(responses)} ~ {' + '.join(labels)}"


def _format_terms(terms: Any) -> list[str]:
    """Return the label of each of the formulaic `terms` of one side."""
    if isinstance(terms, tuple):
        raise FormulaError("a formula with parts separated by '|' is not supported.")
    return [":".join(map(_format_factor, term.factors)) for term in terms]


def _format_factor(factor: Any) -> str:
    """Return the text of a formulaic `factor`, which is a variable in formreg's terminology."""
    if factor.eval_method.value == "lookup":
        return escape_name(factor.expr)
    return f"I({factor.expr})" if is_operation(parse_expression(factor.expr)) else str(factor.expr)
