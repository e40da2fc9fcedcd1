"""Diagnosis of separation, under which a GLM's likelihood has no maximum."""

from dataclasses import replace

import numpy as np

from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.theta import fit_coefficients
from formreg.formula.formula import Formula
from formreg.formula.right_hand_side import RightHandSide
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array

# A component of the last step below this fraction of the largest has a finite limit.
_MIN_DIVERGENT_FRACTION = 1e-5
# Each candidate term costs a fit, so more terms than this are reported together.
_MAX_TERMS_FITTED_ALONE = 20


def find_separation_direction(problem: IrlsProblem, last_step: Array) -> Array:
    """Return `last_step` of a divergent IRLS run, with zeros for coefficients that converge."""
    initial = problem.approximate_deviance(None)
    assert initial is not None
    predictor_changes = np.abs(last_step) * initial.r_factor.column_norms[: len(last_step)]
    is_divergent = predictor_changes > _MIN_DIVERGENT_FRACTION * predictor_changes.max()
    return np.where(is_divergent, last_step, 0.0)


def find_separating_terms(problem: IrlsProblem, direction: Array) -> tuple[str, ...]:
    """Return the labels of the minimal terms that separate alone, or else of all in `direction`."""
    spec = problem.spec
    term_indices = np.unique(spec.term_index_by_column[direction != 0])
    terms = [spec.terms[index] for index in term_indices if index >= 0]
    if 1 < len(terms) <= _MAX_TERMS_FITTED_ALONE:
        sufficient = [term for term in terms if _is_separating_term(problem, term)]
        minimal = [
            term for term in sufficient if not any(other.key < term.key for other in sufficient)
        ]
        terms = minimal or terms
    return tuple(term.label for term in terms) or ("Intercept",)


def _is_separating_term(problem: IrlsProblem, term: Term) -> bool:
    """Return whether the fit of `term` and an intercept diverges."""
    formula = Formula.from_parts(problem.spec.formula.response, RightHandSide((term,)))
    spec = replace(problem.spec, formula=formula, by_subspace=False)
    single = IrlsProblem.from_sample(problem.response_model, spec, problem.sample)
    if single.response_model.predictor_bounds:
        return fit_coefficients(single)[1].status == "diverged"
    return single.run_irls(single.create_irls()).status == "diverged"
