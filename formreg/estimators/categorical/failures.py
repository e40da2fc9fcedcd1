"""The errors for a categorical likelihood with no maximum, or whose maximum was not found."""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from formreg.errors import FitError, format_list
from formreg.estimators.categorical.problem import CategoricalProblem
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.numerics.solvers.concave_newton import NewtonResult

# A component of the last step below this fraction of the largest has a finite limit.
_MIN_DIVERGENT_FRACTION = 1e-3
# Each candidate term costs a fit, so more terms than this are reported together.
_MAX_TERMS_FITTED_ALONE = 20
# Under complete separation, the log-likelihood for each unit of weight tends to 0.
_COMPLETE_SEPARATION_LOG_LIKELIHOOD = -1e-9


def require_supremum(result: NewtonResult, subject: str) -> float:
    """Return the supremum of the log-likelihood, or raise FitError naming `subject`."""
    if result.status == "stalled":
        raise FitError(
            f"{subject} did not converge after {result.iteration_count} iterations. Check the "
            "offsets and covariates for extreme values, or remove terms."
        )
    return result.log_likelihood


def check_maximum(problem: CategoricalProblem, result: NewtonResult, estimator_name: str) -> None:
    """Raise FitError unless `result` attains a maximum, naming any terms that separate the levels.

    In the thin tails of probit and cloglog, a likelihood can be flat to rounding error around a
    finite maximum. The logit link then shows whether the levels are separated.
    """
    mean_log_likelihood = require_supremum(result, estimator_name) / problem.design.root_weight**2
    if result.status == "converged":
        return
    if (likelihood := problem.likelihood.logit_equivalent) != problem.likelihood:
        logit_problem = replace(problem, likelihood=likelihood)
        logit_result = logit_problem.maximize_likelihood(logit_problem.create_subspace())
        if logit_result.status == "converged" and not lapack.dpotrf(result.information)[1]:
            return
        if logit_result.status == "diverged":
            problem, result = logit_problem, logit_result
    kind = "quasi-complete"
    consequence = "some rows have a level whose fitted probability is numerically 0"
    if mean_log_likelihood > _COMPLETE_SEPARATION_LOG_LIKELIHOOD:
        kind, consequence = "complete", "every row is predicted perfectly"
    labels = [term.label for term in _find_separating_terms(problem, result.step)]
    raise FitError(
        f"{kind} separation by {format_list(labels or ['Intercept'])}: {consequence}, so the "
        f"likelihood has no distinct maximum, and the estimates of {estimator_name} are not "
        "determined. Remove those terms, or merge rare levels of the factors or of the response."
    )


def _find_separating_terms(problem: CategoricalProblem, direction: Array) -> list[Term]:
    """Return the terms that separate alone or, if none does, all that vary along `direction`."""
    design, spec = problem.design, problem.design.spec
    coefficient_count = len(direction) - problem.likelihood.threshold_count
    whitened = direction[:coefficient_count].reshape(-1, design.solution.rank)
    changes = np.abs(whitened @ design.whitening.T).max(axis=0)
    changes *= design.solution.r_factor.column_norms[: spec.column_count]
    term_indices = spec.term_index_by_column
    is_divergent = (changes > _MIN_DIVERGENT_FRACTION * changes.max()) & (term_indices >= 0)
    candidates = np.unique(term_indices[is_divergent]).tolist()

    def separates_alone(index: int) -> bool:
        columns = np.flatnonzero(np.isin(term_indices, (-1, index))).tolist()
        return problem.maximize_likelihood(problem.create_subspace(columns)).status == "diverged"

    if 1 < len(candidates) <= _MAX_TERMS_FITTED_ALONE:
        candidates = list(filter(separates_alone, candidates)) or candidates
    return [spec.terms[index] for index in candidates]
