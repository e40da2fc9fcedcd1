"""The parts of a formula that only some fitting functions accept."""

from collections.abc import Container
from typing import Literal

from formreg.errors import FormulaError
from formreg.formula.formula import Formula
from formreg.formula.syntax import FunctionCall

type FormulaPart = Literal["random", "error", "absorbed", "instruments", "responses"]


def list_formula_parts(formula: Formula) -> set[FormulaPart]:
    """Return the parts that `formula` has. "responses" is a cbind() of several columns."""
    response_nodes = formula.response.node.iterate_nodes() if formula.response else ()
    is_present: dict[FormulaPart, object] = {
        "random": formula.random_terms,
        "error": formula.error_terms,
        "absorbed": formula.absorbed_terms,
        "instruments": formula.endogenous_terms,
        "responses": any(
            isinstance(node, FunctionCall) and node.function == "cbind" and len(node.children) > 1
            for node in response_nodes
        ),
    }
    return {part for part, value in is_present.items() if value}


def check_formula_parts(
    formula: Formula,
    function_name: str,
    accepted_parts: Container[FormulaPart] = (),
    mixed_function: str = "lmer",
) -> None:
    """Raise FormulaError if `formula` has a part that is not in `accepted_parts`.

    For a random term, the message recommends `mixed_function`. The response's width is checked
    when it is evaluated.
    """
    if formula.random_terms and "random" not in accepted_parts:
        term = formula.random_terms[0]
        message = (
            f"{function_name} does not accept the random-effects term {term.label}. Fit a mixed "
            f"model with {mixed_function}, or write I(a | b) for 'a or b'."
        )
        raise FormulaError(term.grouping.variables[0].format_error(message))
    if formula.error_terms and "error" not in accepted_parts:
        message = f"{function_name} does not accept an Error() term. Fit error strata with aov."
        raise FormulaError(formula.error_terms[0].variables[0].format_error(message))
    if formula.endogenous_terms and "instruments" not in accepted_parts:
        message = (
            f"{function_name} does not accept instruments. Fit two-stage least squares with lm, "
            "and one response."
        )
        raise FormulaError(formula.endogenous_terms[0].variables[0].format_error(message))
    if formula.absorbed_terms and "absorbed" not in accepted_parts:
        absorbed = formula.absorbed_terms[0]
        message = (
            f"{function_name} does not accept the absorbed effect {absorbed.label}: lm and glm do, "
            "with one response. Add it as a factor with + C(...). A random-effects term needs "
            "parentheses, as in y ~ x + (1 | g), and 'a or b' is I(a | b)."
        )
        raise FormulaError(absorbed.variables[0].format_error(message))
