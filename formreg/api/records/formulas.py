"""The saved form of variables and formulas."""

from typing import Any

from formreg.formula.formula import Formula
from formreg.formula.right_hand_side import RandomTerm, RightHandSide
from formreg.formula.terms import Term, Variable
from formreg.serialization import schema


def serialize_variable(variable: Variable) -> schema.Variable:
    """Return the label and the source text of `variable`."""
    expression = variable.source[variable.node.start : variable.node.end]
    return schema.Variable(label=variable.label, expression=expression)


def deserialize_variable(record: schema.Variable) -> Variable:
    """Parse the variable in `record`, and keep its saved label."""
    parsed = Variable.parse_text(record.expression)
    return Variable(parsed.key, record.label, parsed.node, parsed.source)


def _serialize_term(term: Term) -> list[bool | schema.Variable]:
    """Return `term` as [is_nested, variable, ...]."""
    return [term.is_nested, *map(serialize_variable, term.variables)]


def _serialize_random_term(term: RandomTerm) -> schema.RandomTerm:
    """Return the record of the random `term`."""
    return schema.RandomTerm(
        has_intercept=term.effects.intercept,
        effects=list(map(_serialize_term, term.effects.terms)),
        grouping=_serialize_term(term.grouping),
        is_correlated=term.is_correlated,
    )


def serialize_formula(formula: Formula) -> schema.Formula:
    """Return the text and the expanded terms of `formula`."""
    rhs = formula.rhs
    return schema.Formula(
        text=str(formula),
        response=serialize_variable(formula.response) if formula.response else None,
        has_intercept=rhs.intercept,
        terms=list(map(_serialize_term, rhs.terms)),
        offsets=list(map(serialize_variable, rhs.offsets)),
        random_terms=list(map(_serialize_random_term, rhs.random_terms)),
        error_terms=list(map(_serialize_term, rhs.error_terms)),
        absorbed_terms=list(map(_serialize_term, rhs.absorbed_terms)),
        endogenous_terms=list(map(_serialize_term, rhs.endogenous_terms)),
        instrument_terms=list(map(_serialize_term, rhs.instrument_terms)),
    )


def _deserialize_term(record: list[Any]) -> Term:
    """Return the term in `record`, which is [is_nested, variable, ...]."""
    is_nested, *variables = record
    return Term.from_variables(*map(deserialize_variable, variables), is_nested=is_nested)


def _deserialize_random_term(record: schema.RandomTerm) -> RandomTerm:
    """Return the random term in `record`."""
    effects = RightHandSide(tuple(map(_deserialize_term, record.effects)), record.has_intercept)
    return RandomTerm(effects, _deserialize_term(record.grouping), record.is_correlated)


def deserialize_formula(record: schema.Formula) -> Formula:
    """Return the formula in `record`, with its terms in the saved order."""
    terms, offsets = map(_deserialize_term, record.terms), map(deserialize_variable, record.offsets)
    rhs = RightHandSide(
        tuple(terms),
        record.has_intercept,
        tuple(offsets),
        random_terms=tuple(map(_deserialize_random_term, record.random_terms)),
        error_terms=tuple(map(_deserialize_term, record.error_terms)),
        absorbed_terms=tuple(map(_deserialize_term, record.absorbed_terms)),
        declared_endogenous=tuple(map(_deserialize_term, record.endogenous_terms)),
        declared_instruments=tuple(map(_deserialize_term, record.instrument_terms)),
    )
    response = deserialize_variable(record.response) if record.response else None
    return Formula.from_parts(response, rhs, record.text)
