"""Comparison of fitted models by their out-of-fold error on common folds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from formreg.design.expressions.evaluation import has_cross_row_dependency
from formreg.errors import ComparisonError, DataError, emit_warning, format_count, format_list
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsCategories, SupportsLoss, SupportsOutcomes
from formreg.estimators.tuning.folds import FoldOptions
from formreg.estimators.tuning.frequency_folds import create_model_splitter
from formreg.estimators.tuning.result import pool_fold_losses
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis.comparability import describe_sample_mismatch
from formreg.selection.out_of_fold import CandidateModel, FoldLosses, compute_fold_losses
from formreg.tables.table import Table

_COLUMN_TITLES = {
    "mse": "MSE",
    "rmse": "RMSE",
    "se": "SE of MSE",
    "deviance": "Mean deviance",
    "deviance_se": "SE of deviance",
    "auc": "AUC",
    "error_rate": "Error rate",
}


def build_cross_validation_table(candidates: Sequence[CandidateModel], folds: FoldOptions) -> Table:
    """Build the table of out-of-fold errors, with one row for each of `candidates`."""
    _check_comparable(candidates)
    candidates, theta_notes = _apply_common_theta(candidates)
    has_frequency_weights = any(candidate.result.has_frequency_weights for candidate in candidates)
    splitter = create_model_splitter(folds, candidates[0].sample, has_frequency_weights)
    losses = compute_fold_losses(candidates, splitter)
    notes = []
    if losses.unscored_count:
        cause = "are rank deficient"
        if losses.unseen_levels:
            cause = f"lack {format_list(sorted(losses.unseen_levels))}"
        if not losses.weights.any():
            raise DataError(f"no row could be scored: the training folds {cause}.")
        notes.append(
            f"{format_count(losses.unscored_count, 'row')} left out for every model, because the "
            f"training folds {cause}."
        )
        emit_warning(notes[-1])
    notes += theta_notes
    if any(get_capability(candidate.result, SupportsOutcomes) for candidate in candidates):
        notes.append("A row's squared error is the sum over the outcomes.")

    mse, standard_errors = pool_fold_losses(losses.squared_errors, losses.weights)
    columns = {"mse": mse, "rmse": np.sqrt(mse), "se": standard_errors}
    capabilities = [
        get_capability(candidate.result, SupportsCategories) for candidate in candidates
    ]
    is_categorical: Array = np.fromiter(map(bool, capabilities), bool)
    if any(candidate.result.response.has_family for candidate in candidates):
        columns["deviance"], columns["deviance_se"] = pool_fold_losses(
            losses.deviances, losses.weights
        )
        family_names = {candidate.result.response.family.base_name for candidate in candidates}
        if is_categorical.any() and not is_categorical.all():
            notes.append(
                "The MSE of polr and multinom is not comparable with that of other models. Their "
                "deviance is comparable only with that of a binomial model."
            )
        elif len(family_names) > 1 and not is_categorical.all():
            notes.append("Deviances of different families are not comparable. Compare the MSE.")
    loss_columns, loss_titles = _pool_own_losses(candidates, losses)
    columns |= loss_columns
    loss_results = (get_capability(candidate.result, SupportsLoss) for candidate in candidates)
    if len(methods := dict.fromkeys(fit.estimation_method for fit in loss_results if fit)) > 1:
        notes.append(
            f"Each method has its own loss, so they are not comparable: {format_list(methods)}."
        )
    if losses.outcomes:
        columns["auc"], columns["error_rate"] = np.full((2, len(candidates)), np.nan)
        for index, outcomes in losses.outcomes.items():
            columns["auc"][index] = outcomes.compute_auc()
            columns["error_rate"][index] = outcomes.compute_error_rate()
        notes.append("The AUC pools the folds. The error rate is at the threshold 0.5.")
    if is_categorical.any():
        error_rates = pool_fold_losses(losses.misclassifications, losses.weights)[0]
        columns["error_rate"] = np.where(
            is_categorical, error_rates, columns.get("error_rate", np.nan)
        )
    is_leave_one_out = splitter.fold_count == (splitter.row_count or candidates[0].result.nobs)
    method = "Leave-one-out" if is_leave_one_out else f"{splitter.fold_count:,}-fold"
    return Table(
        columns,
        [candidate.label for candidate in candidates],
        f"{method} cross-validation",
        notes,
        titles={**_COLUMN_TITLES, **loss_titles},
    )


def _pool_own_losses(
    candidates: Sequence[CandidateModel], losses: FoldLosses
) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the columns and titles of the losses that `candidates` minimize; NaN for others."""
    columns: dict[str, Array] = {}
    titles: dict[str, str] = {}
    for index, candidate in enumerate(candidates):
        if result := get_capability(candidate.result, SupportsLoss):
            name, title = result.loss_name, result.loss_title
            titles |= {name: title, f"{name}_se": f"SE of {title.lower()}"}
            pooled = pool_fold_losses(losses.deviances[:, [index]], losses.weights)
            for key, values in zip((name, f"{name}_se"), pooled, strict=True):
                columns.setdefault(key, np.full(len(candidates), np.nan))[index] = values[0]
    return columns, titles


def _check_comparable(candidates: Sequence[CandidateModel]) -> None:
    """Raise unless `candidates` share their rows, weights and a row-wise response."""
    first = candidates[0]
    for other in candidates[1:]:
        if reason := describe_sample_mismatch(
            first.result, other.result, ("rows", "response", "weights")
        ):
            raise ComparisonError(f"{first.label} and {other.label} cannot be compared: {reason}")
    for candidate in candidates:
        frame_spec = candidate.sample.frame_spec
        response = frame_spec.response
        if response and has_cross_row_dependency([response], frame_spec.context):
            raise DataError(
                f"the response {response.label} depends on the other rows, so each "
                "cross-validation fold would have its own scale. Compute it as a column first."
            )


def _apply_common_theta(
    candidates: Sequence[CandidateModel],
) -> tuple[list[CandidateModel], list[str]]:
    """Return `candidates` with negative binomial ones scored at the largest theta, and any note.

    A worse model estimates a smaller theta, at which its deviance can be the lower one.
    """
    thetas = [candidate.result.response.theta for candidate in candidates]
    common_theta = max((theta for theta in thetas if theta is not None), default=None)
    adjusted = list(candidates)
    if common_theta is None:
        return adjusted, []
    for index, candidate in enumerate(candidates):
        if thetas[index] is not None:
            response = candidate.result.response.replace_theta(common_theta)
            adjusted[index] = replace(
                candidate, result=replace(candidate.result, response=response)
            )
    return adjusted, [
        f"Negative binomial deviances are all computed at theta = {common_theta:.4g}."
    ]
