"""Submodel evaluators that need only an estimator's `refit`, and so serve every estimator."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from operator import add

import numpy as np

from formreg.data.chunk import Chunk
from formreg.design.frame import ModelFrame, ModelFrameSpec, build_model_frame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError
from formreg.estimators.base import FitResult
from formreg.estimators.submodels import (
    ColumnBasisFinder,
    ColumnIndices,
    FoldFilters,
    RowFilter,
    RowSubmodelEvaluator,
    SubmodelStatistics,
)
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
lazy from formreg.design.subset import FilteredSource


class RefitSubmodelEvaluator[Result: FitResult](RowSubmodelEvaluator):
    """Fits each submodel from the rows. Its columns must be those of a subset of the terms.

    `get_sample` is called only when a fit is needed, since a loaded model may have no rows.
    `get_statistics` returns a result's rank, deviance and log-likelihood.
    """

    def __init__(
        self,
        estimator_name: str,
        spec: DesignSpec,
        get_sample: Callable[[], Sample],
        refit: Callable[[DesignSpec, Sample], Result],
        get_statistics: Callable[[Result], tuple[int, float, float]],
    ) -> None:
        self._estimator_name = estimator_name
        self._spec = spec
        self._get_sample = get_sample
        self._refit = refit
        self._get_statistics = get_statistics

    def _select_terms(self, columns: ColumnIndices) -> DesignSpec:
        """Return the design of the terms whose columns are all in `columns`."""
        spec, selected = self._spec, set(columns)
        terms = []
        for index, term in enumerate(spec.terms):
            if spec.by_subspace:
                term_columns = spec.find_spanning_columns([term])
            else:
                term_columns = np.flatnonzero(spec.term_index_by_column == index).tolist()
            if selected.issuperset(term_columns):
                terms.append(term)
        subset = replace(spec.replace_terms(terms), by_subspace=spec.by_subspace)
        if subset.column_count != len(selected):
            raise OptionError(
                f"this term test is not defined for a model from {self._estimator_name}: its "
                f"submodel '{subset.formula}' lacks a margin of one of its terms. Use "
                "anova(type=2) or drop1() on a formula with an intercept."
            )
        return subset

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the statistics of each of `models`."""
        sample = self._get_sample()
        results = (self._refit(self._select_terms(columns), sample) for columns in models)
        return SubmodelStatistics.stack_rows(list(map(self._get_statistics, results)))

    def compute_held_out_deviance(
        self, fold_filters: FoldFilters, extra_columns: Collection[str], columns: ColumnIndices
    ) -> tuple[float, bool]:
        """Return the total out-of-fold deviance, and whether no training fold lost rank."""
        sample, spec = self._get_sample(), self._select_terms(columns)
        rank = self.evaluate_models([columns]).rank[0]
        deviance, is_full_rank = 0.0, True
        for fold, (select_training, select_held_out) in enumerate(fold_filters):
            result = self._refit(spec, _filter_sample(sample, select_training, extra_columns, fold))
            is_full_rank &= bool(self._get_statistics(result)[0] == rank)
            task = partial(_compute_filtered_deviance, result.without_sample, select_held_out)
            deviance += sample.map_reduce(task, add, extra_columns)
        return deviance, is_full_rank


class RankOnlySubmodelEvaluator[Result: FitResult](RefitSubmodelEvaluator[Result]):
    """For an estimator with no likelihood, whose Wald tests need only each submodel's rank."""

    def __init__(
        self,
        estimator_name: str,
        spec: DesignSpec,
        get_sample: Callable[[], Sample],
        refit: Callable[[DesignSpec, Sample], Result],
        get_statistics: Callable[[Result], tuple[int, float, float]],
        r_factor: RFactor,
    ) -> None:
        super().__init__(estimator_name, spec, get_sample, refit, get_statistics)
        self._basis_finder = ColumnBasisFinder(spec, r_factor)

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the rank of each of `models`, with NaN for its deviance and log-likelihood."""
        ranks = (len(self._basis_finder.find_basis(sorted(columns))[0]) for columns in models)
        return SubmodelStatistics.stack_rows([(rank, math.nan, math.nan) for rank in ranks])


def _filter_sample(
    sample: Sample, row_filter: RowFilter, filter_columns: Collection[str], fold: int
) -> Sample:
    """Return the rows of `sample` that `row_filter` keeps, with the same transform state."""
    if sample.is_in_memory:
        return Sample.wrap_frame(row_filter(sample.require_frame("")))
    select_indices = partial(_select_row_indices, sample.worker_frame_spec, row_filter)
    columns = {*filter_columns, *sample.column_names}
    return Sample(FilteredSource(sample.source, select_indices, columns, fold), sample.frame_spec)


def _select_row_indices(frame_spec: ModelFrameSpec, row_filter: RowFilter, chunk: Chunk) -> Array:
    """Return the indices of the rows of `chunk` that are used and pass `row_filter`."""
    return row_filter(build_model_frame(frame_spec, chunk)).used_indices


def _compute_filtered_deviance(
    result: FitResult, row_filter: RowFilter, frame: ModelFrame
) -> float:
    """Return the deviance of `result` on the rows of `frame` that pass `row_filter`."""
    return result.compute_frame_deviance(row_filter(frame))
