"""Likelihood-ratio tests between nested covariance models, and of each random term."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise

import numpy as np

from formreg.errors import ComparisonError
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import (
    SupportsLikelihood,
    SupportsLikelihoodRatio,
    SupportsRandomEffects,
)
from formreg.formula.right_hand_side import RandomTerm
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis.comparability import map_reduce_frame_pairs
from formreg.postestimation.hypothesis.random_nesting import require_nested_random_effects
from formreg.postestimation.hypothesis.term_tests import compute_test_columns, format_model_legend
from formreg.tables.table import Table

_BOUNDARY_NOTE = (
    "A variance of 0 is on the boundary of its range, so the p-value of a random term is "
    "conservative."
)
_COLUMN_TITLES: dict[str, str | None] = {
    "n_params": "Parameters",
    "bic": "BIC",
    "loglik": "logLik",
    "statistic": "Chisq",
    "p_value": "Pr(>Chi)",
}
# A larger model's log-likelihood may be lower by this much, through the optimizer's tolerance.
_LOG_LIKELIHOOD_TOLERANCE = 1e-4


def _compute_test_columns(
    df: Array, reduced_log_likelihoods: Array, full_log_likelihoods: Array | float
) -> dict[str, Array]:
    """Return the columns df, statistic and p_value. A local optimum gives a NaN statistic."""
    gains = full_log_likelihoods - reduced_log_likelihoods
    chi_squared = np.where(gains < -_LOG_LIKELIHOOD_TOLERANCE, np.nan, 2 * gains)
    return {"df": df, **compute_test_columns(df, chi_squared, np.inf, is_f_test=False)}


def create_likelihood_ratio_table(
    results: Sequence[SupportsLikelihood], labels: Sequence[str], notes: Sequence[str]
) -> Table:
    """Return the test of each of `results` against the one before, which must be nested in it.

    The models must share their rows and family. `labels` name them, if any are given.
    """
    notes = list(notes)
    if any(result.is_restricted for result in results):
        notes.append("REML fits were refitted by maximum likelihood.")
    if any(result.robust_covariance for result in results):
        raise ComparisonError(
            "a likelihood-ratio test cannot use vcov= or cluster=. Fit the models without them."
        )
    mixed_results = [get_capability(result, SupportsRandomEffects) for result in results]
    if len({mixed.quadrature_point_count for mixed in mixed_results if mixed}) > 1:
        raise ComparisonError(
            "the models differ in quadrature_points, so their likelihoods have different "
            "approximation errors. Fit them with the same value."
        )
    for reduced, full in pairwise(results):
        require_nested_random_effects(reduced, full)
        _require_nested_errors(reduced, full)
    if any(mixed_results) and len({result.extra_parameter_count for result in results}) > 1:
        notes.append(_BOUNDARY_NOTE)
    fits = [
        fit.refit_by_maximum_likelihood()
        if (fit := get_capability(result, SupportsLikelihoodRatio))
        else result
        for result in results
    ]
    parameter_counts = np.array([fit.total_rank + fit.extra_parameter_count for fit in fits])
    log_likelihoods = np.array([fit.log_likelihood for fit in fits])
    df = np.append(np.nan, np.diff(parameter_counts))
    columns = {
        "n_params": parameter_counts,
        "aic": np.array([fit.aic for fit in fits]),
        "bic": np.array([fit.bic for fit in fits]),
        "loglik": log_likelihoods,
        **_compute_test_columns(df, np.append(np.nan, log_likelihoods[:-1]), log_likelihoods),
    }
    heading = f"Likelihood-Ratio Tests\n\n{format_model_legend(results, labels)}"
    return Table(columns, labels or range(1, len(fits) + 1), heading, notes, titles=_COLUMN_TITLES)


def _require_nested_errors(reduced: SupportsLikelihood, full: SupportsLikelihood) -> None:
    """Raise ComparisonError unless `full` can reproduce the error structure of `reduced`."""
    structured = get_capability(reduced, SupportsLikelihoodRatio)
    if structured is None or not structured.error_description:
        return
    explain = partial(structured.explain_unnested_errors, full)
    if part := map_reduce_frame_pairs(
        reduced.require_sample(), full.require_sample(), explain, lambda left, right: left or right
    ):
        raise ComparisonError(
            f"the models are not nested: '{full.spec.formula}' cannot reproduce {part} of "
            f"'{reduced.spec.formula}'. Set them side by side with fr.compare."
        )


def create_random_term_table(result: SupportsRandomEffects) -> Table:
    """Return the test of each reduction of a random term, by the fit's own criterion."""
    terms, labels, evaluations = result.spec.formula.random_terms, [], []
    for index, term in enumerate(terms):
        for label, replacement in _list_reductions(term):
            labels.append(label)
            evaluations.append(
                result.evaluate_random_terms([*terms[:index], *replacement, *terms[index + 1 :]])
            )
    parameter_counts, log_likelihoods = map(np.array, zip(*evaluations, strict=True))
    df = result.extra_parameter_count - parameter_counts
    # Deleting an intercept only recodes a factor, which leaves nothing to test.
    is_reduced = df > 0
    prefix = "REML " if result.is_restricted else ""
    return Table(
        _compute_test_columns(df[is_reduced], log_likelihoods[is_reduced], result.log_likelihood),
        list(compress(labels, is_reduced)),
        f"{prefix}Likelihood-Ratio Tests of Random Terms\n\nModel: {result.spec.formula}",
        [_BOUNDARY_NOTE],
        titles=_COLUMN_TITLES,
    )


def _list_reductions(term: RandomTerm) -> list[tuple[str, list[RandomTerm]]]:
    """Return a label and the replacement terms for each single deletion from `term`.

    A term with one effect is deleted whole. Otherwise each effect that no other contains is
    deleted, and so is an uncorrelated intercept.
    """
    effects = term.effects
    if len(effects.terms) + effects.intercept == 1:
        return [(term.label, [])]
    reductions = []
    if effects.intercept and not term.is_correlated:
        reduced = replace(term, effects=replace(effects, intercept=False))
        reductions.append((f"1 in {term.label}", [reduced]))
    for effect in effects.terms:
        if not any(effect.key < other.key for other in effects.terms):
            remaining = tuple(other for other in effects.terms if other != effect)
            reduced = replace(term, effects=replace(effects, terms=remaining))
            reductions.append((f"{effect.label} in {term.label}", [reduced]))
    return reductions
