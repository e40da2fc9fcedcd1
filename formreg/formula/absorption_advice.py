"""The spelling of a formula that absorbs its large factors in place of coding them as dummies."""

from collections.abc import Sequence
from dataclasses import replace

from formreg.formula.formula import Formula
from formreg.formula.syntax import FunctionCall, Name
from formreg.formula.terms import Term, Variable, format_term_sum

_FACTOR_FUNCTIONS = frozenset({"C", "factor", "as.factor"})


def format_absorption_advice(formula: Formula, factor_terms: Sequence[Term]) -> str:
    """Return a sentence with `formula` rewritten to absorb `factor_terms`, or "" if it cannot be.

    Each of `factor_terms` is a factor or a product of factors. One that interacts with a remaining
    term would still need its columns.
    """
    remaining = tuple(term for term in formula.rhs.terms if term not in factor_terms)
    if (
        not factor_terms
        or formula.response is None
        or formula.random_terms
        or formula.error_terms
        or any(term.key <= other.key for term in factor_terms for other in remaining)
    ):
        return ""
    terms = [Term.from_variables(*map(_unwrap_factor, term.variables)) for term in factor_terms]
    absorbed_terms = tuple(dict.fromkeys([*formula.absorbed_terms, *terms]))
    rhs = replace(formula.rhs, terms=remaining, intercept=True, absorbed_terms=absorbed_terms)
    return (
        f"lm and glm can absorb {format_term_sum(terms)}, which is much faster and needs no dummy "
        f"columns: {formula.response.label} ~ {rhs.format_text()}"
    )


def _unwrap_factor(variable: Variable) -> Variable:
    """Return the column inside a call such as `C(firm)`, or else `variable`."""
    node = variable.node
    is_declaration = isinstance(node, FunctionCall) and node.function in _FACTOR_FUNCTIONS
    if is_declaration and isinstance(node.children[0], Name):
        return Variable.from_node(node.children[0], variable.source)
    return variable
