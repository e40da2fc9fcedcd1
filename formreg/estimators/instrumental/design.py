"""The joint design of two-stage least squares: the instruments, then the other regressors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from formreg.design.encoding.coded_terms import CodedTerm
from formreg.design.encoding.variables import VariableEncoding
from formreg.design.spec import DesignSpec
from formreg.formula.algebra import sort_by_degree
from formreg.formula.formula import Formula
from formreg.numerics.arrays import Array


def build_instrument_formula(formula: Formula) -> Formula:
    """Return the right-hand side of the first stages: exogenous terms, instruments and effects."""
    rhs = formula.rhs
    terms = sort_by_degree([*rhs.exogenous_terms, *rhs.instrument_terms])
    first_stage = replace(
        rhs,
        terms=terms,
        offsets=(),
        unmatched_removals=(),
        declared_endogenous=(),
        declared_instruments=(),
    )
    return Formula.from_parts(None, first_stage)


@dataclass(frozen=True, eq=False)
class JointDesign:
    """The regressors X of `regressor_spec`, and the instruments Z of `instrument_spec`.

    Each is coded as a formula of its own. Neither has an `env`, since their columns are built from
    variables that are already evaluated.
    """

    regressor_spec: DesignSpec
    instrument_spec: DesignSpec

    @classmethod
    def from_encodings(
        cls, spec: DesignSpec, instrument_encodings: Mapping[str, VariableEncoding]
    ) -> JointDesign:
        """Return the design of `spec`, whose own encodings override `instrument_encodings`."""
        formula = build_instrument_formula(spec.formula)
        known_encodings = {**instrument_encodings, **spec.encodings}
        encodings = {item.key: known_encodings[item.key] for item in formula.variables}
        spec = replace(spec, env={})
        return cls(spec, replace(spec, formula=formula, encodings=encodings))

    @cached_property
    def spec(self) -> DesignSpec:
        """The joint design E: Z, followed by the columns of X that are not columns of Z."""
        regressors, instruments = self.regressor_spec, self.instrument_spec
        terms = (*instruments.terms, *regressors.formula.endogenous_terms)
        index_by_term = {term: index for index, term in enumerate(terms)}
        coded_terms = {_get_coding_key(term): term for term in instruments.coded_terms}
        for term in regressors.coded_terms:
            if (key := _get_coding_key(term)) not in coded_terms:
                term_index = term.term_index
                index = index_by_term[regressors.terms[term_index]] if term_index >= 0 else -1
                coded_terms[key] = replace(term, term_index=index)
        rhs = replace(instruments.formula.rhs, terms=terms)
        return replace(
            regressors,
            formula=Formula.from_parts(regressors.formula.response, rhs),
            encodings={**instruments.encodings, **regressors.encodings},
            given_coded_terms=tuple(coded_terms.values()),
        )

    @cached_property
    def regressor_columns(self) -> Array:
        """The index in E of each column of X."""
        keys = map(_get_coding_key, self.spec.coded_terms)
        range_by_key = dict(zip(keys, self.spec.column_ranges, strict=True))
        terms = self.regressor_spec.coded_terms
        return _concatenate_ranges(range_by_key[_get_coding_key(term)] for term in terms)

    @cached_property
    def endogenous_coded_terms(self) -> dict[CodedTerm, range]:
        """The columns in X of each coded term that is instrumented."""
        spec = self.regressor_spec
        return {
            term: columns
            for term, columns in zip(spec.coded_terms, spec.column_ranges, strict=True)
            if term.term_index >= 0 and spec.terms[term.term_index] in spec.formula.endogenous_terms
        }

    @cached_property
    def endogenous_columns(self) -> Array:
        """The indices in X of the columns that are instrumented."""
        return _concatenate_ranges(self.endogenous_coded_terms.values())

    @property
    def shares_constant(self) -> bool:
        """Whether X starts with the columns of E that sum to 1, so that both allow one shift."""
        count = self.spec.constant_column_count
        return np.array_equal(self.regressor_columns[:count], np.arange(count))

    def build_control_function_spec(self) -> DesignSpec:
        """Return a design with the columns of X, and one more for each endogenous column."""
        spec = self.regressor_spec
        return replace(spec, given_coded_terms=(*spec.coded_terms, *self.endogenous_coded_terms))


def _get_coding_key(term: CodedTerm) -> tuple[object, ...]:
    """Return a key that is equal for coded terms with the same columns."""
    return term.variables, term.indicator_keys


def _concatenate_ranges(ranges: Iterable[range]) -> Array:
    """Return the members of `ranges` as one array of indices."""
    return np.array([index for indices in ranges for index in indices], dtype=np.intp)
