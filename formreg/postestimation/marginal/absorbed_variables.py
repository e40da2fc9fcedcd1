"""The columns that absorbed effects read, which a marginal estimate cannot vary."""

from collections.abc import Iterable

from formreg.errors import OptionError
from formreg.formula.formula import Formula
from formreg.formula.terms import list_term_variables


def find_absorbed_names(formula: Formula) -> set[str]:
    """Return the names that the absorbed factors of `formula` read."""
    variables = list_term_variables(formula.absorbed_terms)
    return {name for variable in variables for name in variable.iterate_names()}


def check_not_absorbed(formula: Formula, names: Iterable[object]) -> None:
    """Raise OptionError if one of `names` is absorbed, since varying it would omit its effects."""
    absorbed_names = find_absorbed_names(formula)
    for name in names:
        if isinstance(name, str) and name in absorbed_names:
            raise OptionError(
                f"{name} is absorbed, so its effects have no standard errors and it cannot be "
                f"varied. See fixed_effects, or write C({name}) among the covariates instead."
            )
