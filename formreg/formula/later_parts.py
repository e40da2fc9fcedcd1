"""Expansion of the parts after the first bar: absorbed effects, endogenous terms, instruments."""

from dataclasses import replace

from formreg.errors import FormulaError, format_source_error
from formreg.formula.algebra import expand_terms, sort_by_degree
from formreg.formula.right_hand_side import RightHandSide
from formreg.formula.syntax import Dot, FormulaNodes, Node
from formreg.formula.terms import Term, Variable, format_term_sum


def expand_later_parts(nodes: FormulaNodes, source: str, previous: RightHandSide) -> RightHandSide:
    """Return a right-hand side that has only the later parts of `nodes`, parsed from `source`.

    `previous` is the formula being updated. It supplies each omitted part and the meaning of a dot.
    """
    absorbed = _expand_part(nodes.absorbed, source, previous.absorbed_terms, is_absorbed=True)
    endogenous = _expand_part(nodes.endogenous, source, previous.endogenous_terms)
    instruments = _expand_part(nodes.instruments, source, previous.instrument_terms)
    if instruments and not endogenous:
        message = "there are instruments but no endogenous term. Name it before the second ~."
        raise FormulaError(instruments[0].variables[0].format_error(message))
    return RightHandSide(
        endogenous,
        absorbed_terms=absorbed,
        declared_endogenous=endogenous,
        declared_instruments=instruments,
    )


def combine_parts(
    first_part: RightHandSide, later_parts: RightHandSide, response: Variable | None
) -> RightHandSide:
    """Return the whole right-hand side, or raise FormulaError if its parts conflict."""
    absorbed, endogenous = later_parts.absorbed_terms, later_parts.endogenous_terms
    if not (absorbed or endogenous):
        return first_part
    # An exogenous term is its own instrument, so listing it again changes nothing.
    instruments = tuple(
        term for term in later_parts.instrument_terms if term not in first_part.terms
    )
    for term in (*absorbed, *endogenous, *instruments):
        if term.variables == (response,):
            raise _create_error(f"the response {term.label} cannot follow a bar. Remove it.", term)
    _check_absorbed_terms(first_part, absorbed, endogenous, response)
    for term in endogenous:
        _check_endogenous_term(term, first_part.terms, instruments)
    return replace(
        first_part,
        terms=sort_by_degree([*first_part.terms, *endogenous]),
        # Absorbed effects span the constant, so removing the intercept does not change the model.
        intercept=first_part.intercept or bool(absorbed),
        absorbed_terms=absorbed,
        declared_endogenous=endogenous,
        declared_instruments=instruments,
    )


def _expand_part(
    node: Node | None, source: str, previous_terms: tuple[Term, ...], is_absorbed: bool = False
) -> tuple[Term, ...]:
    """Return the terms of the part `node`, in which a dot means `previous_terms`."""
    if node is None:
        return previous_terms
    dot = RightHandSide(previous_terms)
    part = expand_terms(node, source, dot, None, is_absorbed=is_absorbed)
    if part.offsets or part.random_terms or part.error_terms:
        message = "an offset, a random-effects term or Error() belongs before the first bar."
    elif part.unmatched_removals:
        message = f"- {part.unmatched_removals[0].label} removes no term of this part. Delete it."
    elif part.terms and not part.intercept:
        message = "the intercept is removed before the first bar, as in y ~ 0 + x | ..."
    else:
        return part.terms
    raise FormulaError(format_source_error(message, source, node.start, node.end))


def has_dot_in_later_parts(nodes: FormulaNodes) -> bool:
    """Return whether a part after the first bar contains a dot."""
    roots = filter(None, (nodes.absorbed, nodes.endogenous, nodes.instruments))
    return any(isinstance(node, Dot) for root in roots for node in root.iterate_nodes())


def _create_error(message: str, term: Term) -> FormulaError:
    """Return a FormulaError with `message` and carets under the first variable of `term`."""
    return FormulaError(term.variables[0].format_error(message))


def _check_absorbed_terms(
    first_part: RightHandSide,
    absorbed: tuple[Term, ...],
    endogenous: tuple[Term, ...],
    response: Variable | None,
) -> None:
    """Raise FormulaError for a term on both sides of the bar, which is AER's instrument syntax."""
    repeated = [term for term in absorbed if term in first_part.terms]
    if endogenous or not repeated:
        return
    message = (
        f"{repeated[0].label} is on both sides of the bar, and terms after a bar are absorbed. To "
        "absorb it, remove it from the covariates."
    )
    regressors = [term for term in first_part.terms if term not in absorbed]
    instruments = [term for term in absorbed if term not in repeated]
    if regressors and instruments:
        covariates = replace(first_part, terms=tuple(repeated)).format_text()
        message += (
            f" For instrumental variables write {response.label if response else 'y'} ~ "
            f"{covariates} | {format_term_sum(regressors)} ~ {format_term_sum(instruments)}."
        )
    else:
        message += " For instrumental variables write y ~ x | endogenous ~ instruments."
    raise _create_error(message, repeated[0])


def _check_endogenous_term(
    term: Term, exogenous: tuple[Term, ...], instruments: tuple[Term, ...]
) -> None:
    """Raise FormulaError if the endogenous `term` lacks instruments, or is used as exogenous."""
    if not instruments:
        message = (
            f"too few instruments: the endogenous term {term.label} has none. After the second ~, "
            "name a term that is not a covariate."
        )
        raise _create_error(message, term)
    for other in (*exogenous, *instruments):
        if term.key <= other.key:
            role = "a covariate" if other in exogenous else "an instrument"
            message = (
                f"{term.label} is endogenous, so {other.label} cannot be {role}. Remove it, or "
                "list it among the endogenous terms only."
            )
            raise _create_error(message, other)
