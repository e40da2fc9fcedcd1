"""The limits on a search that keep the identifying assumptions of a model with instruments."""

from collections.abc import Iterable

from formreg.design.expressions.shifts import find_shift_calls
from formreg.errors import OptionError
from formreg.estimators.base import FitResult
from formreg.formula.formula import Formula
from formreg.formula.terms import Term, list_term_variables


def list_identifying_terms(formula: Formula) -> list[Term]:
    """Return the terms that a search keeps: the endogenous ones, and the instruments' margins.

    An instrument that spans a dropped margin would make that margin an instrument too.
    """
    margins = [
        term
        for term in formula.rhs.exogenous_terms
        if any(term.key < instrument.key for instrument in formula.instrument_terms)
    ]
    return [*formula.endogenous_terms, *margins]


def check_candidates_exogenous(fit: FitResult, candidates: Iterable[Term]) -> None:
    """Raise OptionError if a new one of `candidates` reads an endogenous or excluded variable."""
    rhs = fit.spec.formula.rhs
    if not rhs.endogenous_terms:
        return
    reserved = _collect_inputs(fit, [*rhs.endogenous_terms, *rhs.instrument_terms])
    reserved -= _collect_inputs(fit, [*rhs.exogenous_terms, *rhs.absorbed_terms])
    for term in candidates:
        if term not in rhs.terms and (shared := reserved & _collect_inputs(fit, [term])):
            raise OptionError(
                f"scope has {term.label}, but {min(shared)} is part of an endogenous term or an "
                "instrument, so adding it as a covariate would change the identifying "
                "assumptions. Remove it from scope, or add it with update()."
            )


def _collect_inputs(fit: FitResult, terms: Iterable[Term]) -> set[str]:
    """Return the names that `terms` read. A variable with shifts counts as those shift calls."""
    inputs = set[str]()
    for variable in list_term_variables(terms):
        shift_keys = [call.key for call in find_shift_calls([variable], fit.spec.env)]
        inputs.update(shift_keys or variable.iterate_names())
    return inputs - fit.spec.env.keys()
