"""The cross-validated loss of a scope's submodels, for stepwise search with criterion="cv"."""

from functools import partial

import numpy as np

from formreg.design.absorbed import AbsorbedDesign
from formreg.design.sample import Sample
from formreg.errors import FitError
from formreg.estimators.absorbed.partialling import factorize_within_rows, partial_out
from formreg.estimators.linear.submodels import LinearSubmodelEvaluator
from formreg.estimators.submodels import ColumnIndices, RowSubmodelEvaluator
from formreg.estimators.tuning.fold_factors import (
    compute_fold_r_factors,
    compute_rss,
    merge_training_r_factors,
)
from formreg.estimators.tuning.folds import FoldOptions
from formreg.estimators.tuning.frequency_folds import create_model_splitter
from formreg.numerics.arrays import solve_upper
from formreg.numerics.linalg.r_factor import RFactor
from formreg.selection.scope import SearchScope
from formreg.selection.scored_rows import ScoredRows, find_scored_rows


class HeldOutLoss:
    """The mean out-of-fold deviance of any subset of the columns of `scope`.

    As in `cross_validate`, a row that its training set cannot predict is excluded for every subset.
    """

    def __init__(self, scope: SearchScope, folds: FoldOptions) -> None:
        self._scope = scope
        sample = scope.sample or scope.fit.require_sample("cross-validation")
        splitter = create_model_splitter(folds, sample, scope.fit.has_frequency_weights)
        self._splitter = splitter
        spec, evaluator = scope.spec, scope.submodels
        if not isinstance(evaluator, LinearSubmodelEvaluator):
            self._scored_rows = find_scored_rows(scope, sample, splitter)
            return
        if evaluator.absorbed:
            self._scored_rows = find_scored_rows(scope, sample, splitter)
            self._absorb_in_each_fold(sample, evaluator.absorbed.design)
            return
        self._fold_factors = compute_fold_r_factors(spec, sample, splitter)
        if not scope.intercept_columns:
            self._fold_factors = [r_factor.remove_shift() for r_factor in self._fold_factors]
        self._training_evaluators = [
            LinearSubmodelEvaluator(spec, r_factor, scope.row_counts)
            for r_factor in merge_training_r_factors(self._fold_factors)
        ]
        _, is_identified = self._compute_held_out_rss(evaluator, list(range(spec.column_count)))
        if is_identified:
            total_weight = scope.row_counts.total_weight
            self._scored_rows = ScoredRows(splitter.create_row_filters(), 0, total_weight)
            return
        self._scored_rows = find_scored_rows(scope, sample, splitter)
        shift = self._fold_factors[0].shift
        scored_factors = compute_fold_r_factors(
            spec, sample, splitter, self._scored_rows.split_frame
        )
        self._fold_factors = [r_factor.apply_shift(shift) for r_factor in scored_factors]

    def _absorb_in_each_fold(self, sample: Sample, design: AbsorbedDesign) -> None:
        """Factorize each fold's training and held-out rows, less the training rows' effects."""
        spec, names = self._scope.spec, self._splitter.column_names
        self._fold_factors, self._training_evaluators = [], []
        for select_training, select_held_out in self._scored_rows.fold_filters:
            r_factor, absorbed = partial_out(
                spec, sample, design, extra_columns=names, row_filter=select_training
            )
            self._training_evaluators.append(
                LinearSubmodelEvaluator(spec, r_factor, self._scope.row_counts)
            )
            factorize = partial(
                factorize_within_rows, spec, r_factor.shift, absorbed, select_held_out
            )
            self._fold_factors.append(sample.map_reduce(factorize, RFactor.merge_factor, names))

    @property
    def unscored_count(self) -> int:
        """The number of rows that are excluded from the loss."""
        return self._scored_rows.unscored_count

    def compute_mean_loss(self, columns: ColumnIndices) -> float:
        """Compute the mean out-of-fold deviance of the submodel with these design `columns`."""
        evaluator, scored_rows = self._scope.submodels, self._scored_rows
        if isinstance(evaluator, LinearSubmodelEvaluator):
            total_loss, is_identified = self._compute_held_out_rss(evaluator, columns)
        else:
            assert isinstance(evaluator, RowSubmodelEvaluator)
            total_loss, is_identified = evaluator.compute_held_out_deviance(
                scored_rows.fold_filters, self._splitter.column_names, columns
            )
        if not (is_identified or scored_rows.is_estimable):
            raise FitError(
                "criterion='cv' is undefined: a candidate model is rank deficient in a training "
                "fold, and most held-out rows are not estimable under the whole scope. Use a "
                "smaller scope, or another criterion."
            )
        return total_loss / scored_rows.total_weight

    def _compute_held_out_rss(
        self, evaluator: LinearSubmodelEvaluator, columns: ColumnIndices
    ) -> tuple[float, bool]:
        """Return the out-of-fold RSS of `columns`, and whether no training set loses rank."""
        full_rank = len(evaluator.find_basis(columns)[0])
        column_indices = np.array(columns, np.intp)
        rss, is_identified = 0.0, True
        for training, held_out in zip(self._training_evaluators, self._fold_factors, strict=True):
            basis, rotated = training.find_basis(columns)
            rank = len(basis)
            is_identified &= rank == full_rank
            coefficients = solve_upper(rotated[:rank, basis], rotated[:rank, -1])
            rss += float(
                compute_rss(held_out, column_indices[basis], evaluator.response_index, coefficients)
            )
        return max(rss, evaluator.residual_norm_floor**2), is_identified
