"""The fit with dummy variables, as a start for a GLM whose deviance is not convex.

It has the multi-start search of `glm`, which changes the slopes and many effects at once.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formreg.data.chunk import Chunk
from formreg.data.stores import ArrayStore
from formreg.design.sample import build_sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError, OptionError
from formreg.estimators.absorbed.glm_problem import AbsorbedGlmProblem
from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.theta import maximize_likelihood
from formreg.estimators.response import ResponseModel
from formreg.formula.formula import Formula
from formreg.formula.terms import Term, Variable
from formreg.numerics.absorption.tables import split_levels
from formreg.numerics.arrays import Array

# The search takes time in proportion to the cube of the parameter count, and holds all rows.
_MAX_PARAMETER_COUNT, _MAX_ROW_COUNT = 500, 1_000_000


class DummyFit(NamedTuple):
    """A maximum of the likelihood of `response`, with the `parameters` of the absorbed problem."""

    response: ResponseModel
    parameters: Array
    deviance: float


def fit_dummy_variables(problem: AbsorbedGlmProblem, response: ResponseModel) -> DummyFit | None:
    """Fit `problem` with dummy variables. Return None if the fit fails.

    Raise OptionError if `problem` is too large.
    """
    level_counts = problem.absorbed.design.level_counts
    row_count = problem.sample.metadata.row_counts.used_count
    if problem.rank + sum(level_counts) > _MAX_PARAMETER_COUNT or row_count > _MAX_ROW_COUNT:
        raise OptionError(
            f"link={response.link.name!r} gives the {response.family.name} likelihood several "
            f"maxima, so with absorbed effects it is limited to {_MAX_PARAMETER_COUNT} levels and "
            f"slopes, and {_MAX_ROW_COUNT:,} rows. This model has "
            f"{problem.rank + sum(level_counts):,} and {row_count:,}. Use another link, or dummy "
            f"variables: {_build_dummy_formula(problem.spec.formula)}"
        )
    # Each independent design column, less a constant, is Q g + D a for a column of this matrix.
    columns = np.flatnonzero(problem.basis.whitening[1:].any(axis=1)) + 1
    column_parameters = np.vstack([problem.coordinates[:, :-1], problem.absorbed.column_effects])
    column_parameters = column_parameters[:, columns]
    table = problem.map_reduce(
        lambda rows: rows.export_rows(column_parameters),
        lambda first, second: np.hstack([first, second]),
    )
    covariates = [f"x{index}" for index in range(len(columns))]
    factors = [f"f{index}" for index in range(len(level_counts))]
    pairs = zip(factors, level_counts, strict=True)
    terms = ["offset(o)", *covariates, *(f"C({name})" for name, count in pairs if count > 1)]
    formula = Formula(f"y ~ {' + '.join(terms)}")
    source = Chunk(ArrayStore(["y", "w", "o", *covariates, *factors], list(table), None))
    sample = build_sample(formula, source, {}, weights=Variable.from_column_name("w"))
    spec = DesignSpec.learn_from_sample(formula, sample)
    try:
        solved, result = maximize_likelihood(IrlsProblem.from_sample(response, spec, sample))
    except FitError:
        return None
    coefficients = result.coefficients
    slopes, contrasts = np.split(coefficients[1:], [len(columns)])
    parameters = column_parameters @ slopes
    effects_by_factor = split_levels(parameters[problem.rank :], level_counts)
    effects_by_factor[0] += coefficients[0] - solved.shift @ coefficients
    contrasts_by_factor = split_levels(contrasts, [count - 1 for count in level_counts])
    for effects, factor_contrasts in zip(effects_by_factor, contrasts_by_factor, strict=True):
        effects[1:] += factor_contrasts
    if response.family.has_free_shape:
        assert solved.response_model.theta is not None
        response = response.replace_theta(solved.response_model.theta)
    return DummyFit(response, parameters, result.deviance)


def _build_dummy_formula(formula: Formula) -> Formula:
    """Return `formula` with a factor in place of each absorbed term."""
    terms = list(formula.rhs.terms)
    for term in formula.absorbed_terms:
        function = "C" if len(term.variables) == 1 else "interaction"
        arguments = ", ".join(variable.label for variable in term.variables)
        terms.append(Term.from_variables(Variable.parse_text(f"{function}({arguments})")))
    rhs = replace(formula.rhs, terms=tuple(terms), absorbed_terms=())
    return Formula.from_parts(formula.response, rhs)
