"""The record of how a model was selected, from which cross-validation repeats the selection."""

from dataclasses import dataclass, replace
from typing import Protocol

from formreg.design.sample import Sample
from formreg.estimators.protocols import SupportsWald
from formreg.formula.formula import Formula
from formreg.formula.terms import Term
from formreg.tables.table import Table


class ModelSearch(Protocol):
    """The options of a search over terms, which can be repeated on other rows."""

    @property
    def criterion(self) -> str:
        """The key in `CRITERION_TITLES` of the criterion that ranks the models."""

    @property
    def description(self) -> str:
        """A phrase that names the search, such as "backward search by AIC"."""

    def list_candidate_terms(self, fit: SupportsWald) -> tuple[Term, ...]:
        """Return the terms that a search from `fit` may add."""

    def repeat_search(self, fit: SupportsWald, full_sample: Sample) -> SupportsWald:
        """Return the model selected from `fit`, which uses a subset of `full_sample`'s rows."""


@dataclass(frozen=True)
class SelectionRecord:
    """The `searches` that ran in sequence from `start_formula`, and the last one's `path`."""

    start_formula: Formula
    searches: tuple[ModelSearch, ...]
    path: Table

    @property
    def uses_tests(self) -> bool:
        """Whether any search uses p-values, and so depends on the covariance options."""
        return any(search.criterion == "p" for search in self.searches)

    def repeat_searches(self, fit: SupportsWald, full_sample: Sample) -> SupportsWald:
        """Repeat every search from `fit`, which uses a subset of `full_sample`'s rows."""
        for search in self.searches:
            fit = search.repeat_search(fit, full_sample)
        return fit

    def build_scope_formula(self, selected: SupportsWald) -> Formula:
        """Return the formula of every term in scope, given the `selected` fit."""
        formula = self.start_formula
        for search in self.searches:
            start = replace(selected, spec=replace(selected.spec, formula=formula))
            terms = [*formula.rhs.terms, *search.list_candidate_terms(start)]
            formula = formula.replace_terms(dict.fromkeys(terms))
        return formula.replace_terms(dict.fromkeys([*formula.rhs.terms, *selected.spec.terms]))

    @property
    def description(self) -> str:
        """A phrase that names the searches."""
        return ", then ".join(search.description for search in self.searches)

    @property
    def note(self) -> str:
        """The summary note that describes the searches and their effect on inference."""
        caveat = "The p-values and intervals ignore the search."
        return " ".join([f"Selected: {self.description}.", caveat, *self.path.notes])
