"""Out-of-fold predictions and losses of fitted models, in memory or on a stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from formreg.data.chunk import Chunk, DataSource
from formreg.design.conforming import find_unseen_level_rows
from formreg.design.frame import ModelFrame, build_model_frame
from formreg.design.prediction_frame import expand_to_chunk_rows
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.design.subset import FilteredSource
from formreg.errors import DataError, FormregError, format_list
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.covariance.sandwich import UNIT_LEVERAGE_THRESHOLD
from formreg.estimators.frequencies import get_frequencies
from formreg.estimators.protocols import (
    SupportsCategories,
    SupportsOutcomes,
    SupportsSumsOfSquares,
    SupportsWald,
)
from formreg.estimators.tuning.fold_factors import iter_training_r_factors
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.estimators.tuning.frequency_folds import FrequencySplitter
from formreg.formula.syntax import FunctionCall
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.postestimation.classification import OutcomeTable, has_binary_response
from formreg.postestimation.hypothesis.comparability import align_frame_rows
from formreg.progress import ProgressBar

# Stateful transforms whose span, together with the constant, does not depend on the training rows.
_SPAN_PRESERVING_TRANSFORMS = {"poly", "scale", "center"}

type _OutcomeTables = dict[int, OutcomeTable]


@dataclass(frozen=True)
class CandidateModel:
    """A model under cross-validation.

    `refit` repeats, on other rows and weights, the whole procedure that produced `result`.
    `is_single_fit` is True if that procedure included no selection of terms.
    """

    label: str
    result: FitResult
    refit: Callable[[DataSource, Variable | None], FitResult]
    is_single_fit: bool

    @property
    def sample(self) -> Sample:
        """The rows that `result` was fitted to."""
        return self.result.require_sample("cross-validation")

    def fit_training_rows(
        self, fold: int, source: DataSource, weights: Variable | None = None
    ) -> FitResult:
        """Refit on `source`, the rows outside `fold`, and name the fold in any error.

        `weights` replaces the weights of `result`.
        """
        try:
            result = self.refit(source, weights or self.sample.frame_spec.weights)
            _check_same_outcomes(self.result, result)
            return result
        except FormregError as error:
            raise type(error)(
                f"{self.label} cannot be fitted without fold {fold + 1}: {error}"
            ) from None


@dataclass(frozen=True)
class FoldLosses:
    """Weighted sums over the held-out rows that every model can predict.

    `weights` has shape (fold_count,). `squared_errors`, `deviances` and `misclassifications` have
    shape (fold_count, model_count).
    `unseen_levels` names the levels absent from some training set.
    `outcomes` has the out-of-fold probabilities of each binomial model, by its index.
    """

    weights: Array
    squared_errors: Array
    deviances: Array
    misclassifications: Array
    unscored_count: int
    unseen_levels: set[str]
    outcomes: _OutcomeTables


def _check_same_outcomes(full_result: FitResult, training_result: FitResult) -> None:
    """Raise DataError if the training rows lack a level of the response."""
    full = get_capability(full_result, SupportsOutcomes)
    training = get_capability(training_result, SupportsOutcomes)
    if full and training and (absent := [o for o in full.outcomes if o not in training.outcomes]):
        raise DataError(
            f"that fold has every row of the outcome {format_list(absent)}. Merge rare levels, or "
            "use other folds."
        )


def compute_fold_losses(candidates: Sequence[CandidateModel], splitter: FoldSplitter) -> FoldLosses:
    """Compute the out-of-fold losses of `candidates`, which must share their rows and weights."""
    unseen_levels = set[str]()
    if isinstance(splitter, FrequencySplitter):
        sums, outcomes = _sum_frequency_losses(candidates, splitter, unseen_levels)
    elif candidates[0].sample.is_in_memory:
        sums, outcomes = _sum_losses_in_memory(candidates, splitter, unseen_levels)
    else:
        sums, outcomes = _sum_streamed_losses(candidates, splitter, unseen_levels)
    weights, squared_errors, deviances, misclassifications, unscored_counts = sums.transpose(
        2, 0, 1
    )
    unscored_count = int(unscored_counts[:, 0].sum())
    return FoldLosses(
        weights[:, 0],
        squared_errors,
        deviances,
        misclassifications,
        unscored_count,
        unseen_levels,
        outcomes,
    )


def _compute_row_losses(result: FitResult, frame: ModelFrame, link_values: Array) -> Array:
    """Return `result.compute_losses`, and then the weight of each misclassified row.

    Only a model of categories misclassifies: it does when another level is the most probable.
    """
    losses = result.compute_losses(frame, link_values)
    is_misclassified = np.zeros(frame.row_count, dtype=bool)
    if get_capability(result, SupportsCategories):
        codes = result.get_observations(frame).y[frame.get_row_indexer()]
        is_misclassified = result.invert_link(link_values).argmax(axis=0) != codes
    return np.vstack([losses, losses[0] * is_misclassified])


def _mask_unscored_rows(losses: Sequence[Array]) -> Array:
    """Zero the rows at which any model's `losses` are NaN, and append an indicator of those rows.

    Each entry of `losses` has shape (4, row_count), as from `_compute_row_losses`. The result has
    shape (model_count, 5, row_count).
    """
    stacked = np.array(losses)
    is_unscored = np.isnan(stacked).any(axis=(0, 1))
    indicators = np.broadcast_to(is_unscored, (len(stacked), 1, len(is_unscored)))
    return np.concatenate([np.where(is_unscored, 0.0, stacked), indicators], axis=1)


def _score_predictions(
    results: Sequence[FitResult], frames: Sequence[ModelFrame], predictions: Sequence[Array]
) -> tuple[Array, _OutcomeTables]:
    """Return the masked losses and the outcome tables of each model's linear `predictions`."""
    models = list(zip(results, frames, predictions, strict=True))
    losses = _mask_unscored_rows(
        [_compute_row_losses(result, frame, link_values) for result, frame, link_values in models]
    )
    is_unscored = losses[0, -1] > 0
    outcomes = {
        index: OutcomeTable.tabulate_frame(result, frame, np.where(is_unscored, np.nan, values))
        for index, (result, frame, values) in enumerate(models)
        if has_binary_response(result)
    }
    return losses, outcomes


def _merge_outcomes(first: _OutcomeTables, second: _OutcomeTables) -> _OutcomeTables:
    """Return each model's table of the rows of `first`, which may be empty, and of `second`."""
    return second | {index: table.merge_table(second[index]) for index, table in first.items()}


def _sum_losses_in_memory(
    candidates: Sequence[CandidateModel], splitter: FoldSplitter, unseen_levels: set[str]
) -> tuple[Array, _OutcomeTables]:
    """Return the masked losses by fold, shape (fold_count, model_count, 5), and the outcomes."""
    reference_frame = candidates[0].result.get_frame()
    folds = splitter.assign_folds(reference_frame)
    frames, predictions = [], []
    for candidate in candidates:
        frame = align_frame_rows(reference_frame, candidate.result.get_frame())
        link_values = _predict_without_refitting(candidate, frame, splitter)
        if link_values is None or np.isnan(link_values).any():
            link_values = _predict_by_refitting(candidate, frame, splitter, unseen_levels)
        frames.append(frame)
        predictions.append(link_values)
    results = [candidate.result for candidate in candidates]
    losses, outcomes = _score_predictions(results, frames, predictions)
    sums = [
        [np.bincount(folds, row_values, splitter.fold_count) for row_values in model_losses]
        for model_losses in losses
    ]
    return np.array(sums).transpose(2, 0, 1), outcomes


def _sum_frequency_losses(
    candidates: Sequence[CandidateModel], splitter: FrequencySplitter, unseen_levels: set[str]
) -> tuple[Array, _OutcomeTables]:
    """Return the results of `_sum_losses_in_memory`, when a row can be in several folds."""
    results = [candidate.result for candidate in candidates]
    frames = [align_frame_rows(results[0].get_frame(), result.get_frame()) for result in results]
    sums = []
    outcomes: _OutcomeTables = {}
    with ProgressBar("folds", splitter.fold_count) as progress:
        for fold in range(splitter.fold_count):
            held_out = [splitter.select_held_out_rows(fold, frame) for frame in frames]
            predictions = []
            for candidate, frame, rows in zip(candidates, frames, held_out, strict=True):
                fit = candidate.fit_training_rows(fold, *splitter.build_training_rows(fold, frame))
                predictions.append(_predict_held_out(fit, rows, unseen_levels))
            losses, fold_outcomes = _score_predictions(results, held_out, predictions)
            losses[:, -1] *= get_frequencies(held_out[0])
            sums.append(losses.sum(axis=2))
            outcomes = _merge_outcomes(outcomes, fold_outcomes)
            progress.add_progress()
    return np.array(sums), outcomes


def _predict_without_refitting(
    candidate: CandidateModel, frame: ModelFrame, splitter: FoldSplitter
) -> Array | None:
    """Return out-of-fold predictions for the used rows of `frame`, from the existing design.

    Return None unless `candidate` is one least-squares fit whose column span is fixed.
    """
    fit = get_capability(candidate.result, SupportsSumsOfSquares)
    if not (fit and candidate.is_single_fit and _has_fixed_span(fit.spec)):
        return None
    if splitter.fold_count == frame.row_count and fit.has_leverages:
        return _predict_leave_one_out(fit, frame)
    if fit.absorbed:
        return None
    sample = candidate.sample.select_rows(frame.row_selection)
    r_factors = iter_training_r_factors(fit.spec, sample, frame, splitter)
    link_values = np.empty(frame.chunk.row_count)
    for held_out, r_factor in zip(splitter.split_frame(frame), r_factors, strict=True):
        training_fit = replace(fit, solution=LeastSquaresSolution(r_factor, fit.spec.resolution))
        link_values[held_out.used_indices] = training_fit.predict_link(held_out)
    return link_values[frame.used_indices]


def _predict_by_refitting(
    candidate: CandidateModel, frame: ModelFrame, splitter: FoldSplitter, unseen_levels: set[str]
) -> Array:
    """Return the out-of-fold linear predictor for the used rows of `frame`, refitting each fold."""
    parts, indices = [], []
    with ProgressBar("folds", splitter.fold_count) as progress:
        for fold, held_out in enumerate(splitter.split_frame(frame)):
            training_rows = splitter.select_training_rows(fold, frame).used_indices
            fit = candidate.fit_training_rows(fold, frame.chunk.take_rows(training_rows))
            parts.append(_predict_held_out(fit, held_out, unseen_levels))
            indices.append(held_out.used_indices)
            progress.add_progress()
    link_values = np.empty((*parts[0].shape[:-1], frame.chunk.row_count))
    link_values[..., np.concatenate(indices)] = np.concatenate(parts, axis=-1)
    return link_values[..., frame.used_indices]


def _has_fixed_span(spec: DesignSpec) -> bool:
    """Return whether relearning the transforms of `spec` on other rows preserves the span."""
    formula = spec.formula
    term_keys = {term.key for term in spec.terms} | {frozenset[str]()}
    for variable in filter(None, (formula.response, *formula.variables, *formula.rhs.offsets)):
        node = variable.node
        stateful_nodes = [
            child for child in node.iterate_nodes() if child.key in spec.transform_state
        ]
        if not stateful_nodes:
            continue
        preserves_span = (
            stateful_nodes == [node]
            and isinstance(node, FunctionCall)
            and node.builtin_name in _SPAN_PRESERVING_TRANSFORMS
        )
        has_margins = formula.rhs.intercept and all(
            key - {variable.key} in term_keys for key in term_keys
        )
        if variable is formula.response or not (preserves_span and has_margins):
            return False
    return True


def _predict_leave_one_out(fit: SupportsSumsOfSquares, frame: ModelFrame) -> Array:
    """Return leave-one-out predictions, fitted - residual * h / (1 - h) for leverage h.

    A row with leverage 1 gets NaN.
    """
    bound_fit = fit.bind_frame(frame)

    def predict_block(block: DesignBlock) -> Array:
        residuals, weights = bound_fit.compute_working_values(block)
        leverages = bound_fit.compute_unweighted_leverages(block)
        if weights is not None:
            leverages = leverages * weights
        one_minus_leverage = np.where(leverages < UNIT_LEVERAGE_THRESHOLD, 1 - leverages, np.nan)
        fitted = bound_fit.evaluate_block(block)
        return np.asarray(fitted - residuals * leverages / one_minus_leverage)

    return bound_fit.matrix.concatenate_blocks(predict_block)


def _predict_held_out(fit: FitResult, held_out: ModelFrame, unseen_levels: set[str]) -> Array:
    """Return the linear predictor of `fit` for the used rows of `held_out`.

    A row with a level that `fit` lacks gets NaN, and the level is added to `unseen_levels`.
    """
    chunk = held_out.chunk.take_rows(held_out.used_indices)
    frame = build_model_frame(
        fit.spec.build_prediction_frame_spec(fit.prediction_random_design), chunk
    )
    has_unseen_level, levels = find_unseen_level_rows(fit.spec, frame)
    if (wald_fit := get_capability(fit, SupportsWald)) and wald_fit.absorbed:
        has_unseen_effect, absorbed_levels = wald_fit.absorbed.design.find_unseen_level_rows(frame)
        has_unseen_level, levels = has_unseen_level | has_unseen_effect, levels + absorbed_levels
    if levels:
        unseen_levels.update(levels)
        frame = replace(frame, row_selection=frame.used_indices[~has_unseen_level])
    return expand_to_chunk_rows(frame, fit.predict_link(frame))


def _sum_streamed_losses(
    candidates: Sequence[CandidateModel], splitter: FoldSplitter, unseen_levels: set[str]
) -> tuple[Array, _OutcomeTables]:
    """Return the results of `_sum_losses_in_memory` for a stream."""
    sample = candidates[0].sample
    frame_specs = [candidate.sample.worker_frame_spec for candidate in candidates]
    full_fits = [candidate.result.without_sample for candidate in candidates]
    column_names = set(splitter.column_names).union(
        *(candidate.sample.column_names for candidate in candidates)
    )

    def list_training_rows(fold: int, chunk: Chunk) -> Array:
        frame = build_model_frame(frame_specs[0], chunk)
        return splitter.select_training_rows(fold, frame).used_indices

    def score_frame(
        fold: int, training_fits: list[FitResult], frame: ModelFrame
    ) -> tuple[Array, set[str], _OutcomeTables]:
        rows, levels = splitter.select_held_out_rows(fold, frame).used_indices, set[str]()
        frames = [
            replace(build_model_frame(spec, frame.chunk), row_selection=rows)
            for spec in frame_specs
        ]
        predictions = [
            _predict_held_out(fit, held_out, levels)
            for fit, held_out in zip(training_fits, frames, strict=True)
        ]
        losses, outcomes = _score_predictions(full_fits, frames, predictions)
        return losses.sum(axis=2), levels, outcomes

    sums = []
    outcomes: _OutcomeTables = {}
    for fold in range(splitter.fold_count):
        row_filter = partial(list_training_rows, fold)
        source = FilteredSource(sample.source, row_filter, column_names, fold)
        training_fits = [
            candidate.fit_training_rows(fold, source).without_sample for candidate in candidates
        ]
        fold_sums, levels, fold_outcomes = sample.map_reduce(
            partial(score_frame, fold, training_fits),
            lambda first, second: (
                first[0] + second[0],
                first[1] | second[1],
                _merge_outcomes(first[2], second[2]),
            ),
            column_names,
        )
        sums.append(fold_sums)
        unseen_levels.update(levels)
        outcomes = _merge_outcomes(outcomes, fold_outcomes)
    return np.array(sums), outcomes
