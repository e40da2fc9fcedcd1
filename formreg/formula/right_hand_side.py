"""The expanded right-hand side of a formula."""

from collections.abc import Iterable
from dataclasses import dataclass

from formreg.formula.terms import Term, Variable, format_term_sum, list_term_variables


@dataclass(frozen=True, slots=True, eq=False)
class RightHandSide:
    """The expanded right-hand side of a formula.

    `terms` are the fixed terms. `unmatched_removals` has those that were subtracted with `-` but
    were not present. `error_terms` are the terms inside Error(), in stratum order.

    `terms` includes the endogenous terms. `declared_endogenous` also has those that a submodel
    dropped, so that a term is still endogenous if it is restored. `declared_instruments` are the
    excluded instruments.
    """

    terms: tuple[Term, ...]
    intercept: bool = True
    offsets: tuple[Variable, ...] = ()
    unmatched_removals: tuple[Term, ...] = ()
    random_terms: tuple[RandomTerm, ...] = ()
    error_terms: tuple[Term, ...] = ()
    absorbed_terms: tuple[Term, ...] = ()
    declared_endogenous: tuple[Term, ...] = ()
    declared_instruments: tuple[Term, ...] = ()

    @property
    def exogenous_terms(self) -> tuple[Term, ...]:
        """The terms that are not instrumented."""
        return tuple(term for term in self.terms if term not in self.declared_endogenous)

    @property
    def endogenous_terms(self) -> tuple[Term, ...]:
        """The terms that are instrumented."""
        return tuple(term for term in self.declared_endogenous if term in self.terms)

    @property
    def instrument_terms(self) -> tuple[Term, ...]:
        """The excluded instruments; empty if no term is instrumented."""
        return self.declared_instruments if self.endogenous_terms else ()

    def format_text(self) -> str:
        """Return formula text that lists every term and offset."""
        labels = [] if self.intercept else ["0"]
        labels += [term.label for term in self.exogenous_terms]
        labels += [offset.label for offset in self.offsets]
        labels = (labels or ["1"]) + [term.label for term in self.random_terms]
        if self.error_terms:
            labels.append(f"Error({format_term_sum(self.error_terms)})")
        return " + ".join(labels) + self.format_later_parts()

    def format_later_parts(self) -> str:
        """Return the text from the first bar on: the absorbed effects and the instruments."""
        text = f" | {format_term_sum(self.absorbed_terms)}" if self.absorbed_terms else ""
        if endogenous := self.endogenous_terms:
            text += f" | {format_term_sum(endogenous)} ~ {format_term_sum(self.instrument_terms)}"
        return text


@dataclass(frozen=True, slots=True, eq=False)
class RandomTerm:
    """A random-effects term: `(effects | grouping)`, or with `||` if not `is_correlated`.

    `effects` has only terms and an intercept. Each observed combination of the variables of
    `grouping` is one level.
    """

    effects: RightHandSide
    grouping: Term
    is_correlated: bool = True

    @property
    def label(self) -> str:
        """The term as formula text, with its parentheses."""
        bar = "|" if self.is_correlated else "||"
        return f"({self.effects.format_text()} {bar} {self.grouping.label})"

    def _get_comparison_key(self) -> tuple[object, ...]:
        """Return the tuple that determines equality and the hash."""
        effects = self.effects
        return frozenset(effects.terms), effects.intercept, self.grouping, self.is_correlated

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RandomTerm)
            and self._get_comparison_key() == other._get_comparison_key()
        )

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())


def list_effect_variables(random_terms: Iterable[RandomTerm]) -> tuple[Variable, ...]:
    """Return the distinct variables left of the bars of `random_terms`."""
    return list_term_variables(effect for term in random_terms for effect in term.effects.terms)
