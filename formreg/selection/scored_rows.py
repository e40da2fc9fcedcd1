"""The held-out rows that every candidate model of a search can predict."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.estimators.absorbed.partialling import partial_out
from formreg.estimators.linear.result import LeastSquaresResult
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.r_factors import compute_design_r_factor, write_zeros
from formreg.estimators.submodels import FoldFilters, RowFilter
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.selection.scope import SearchScope


@dataclass(frozen=True)
class ScoredRows:
    """The training rows of each fold, and the held-out rows that contribute to the loss."""

    fold_filters: FoldFilters
    unscored_count: int
    total_weight: float
    # Whether the held-out rows are known to be estimable under every candidate.
    is_estimable: bool = False

    def split_frame(self, frame: ModelFrame) -> list[ModelFrame]:
        """Split `frame` into the scored held-out rows of each fold."""
        return [select_held_out(frame) for _, select_held_out in self.fold_filters]


def find_scored_rows(scope: SearchScope, sample: Sample, splitter: FoldSplitter) -> ScoredRows:
    """Find the rows that lie in the row space of their training design, for the whole `scope`.

    Such a row is estimable under every subset of the columns too.
    """
    all_filters, estimable_filters = splitter.create_row_filters(), []
    for select_training, select_held_out in all_filters:
        design_fit = _fit_training_design(scope, sample, select_training, splitter.column_names)
        select_estimable = partial(_select_estimable_rows, design_fit, select_held_out)
        estimable_filters.append((select_training, select_estimable))

    fit = scope.fit.without_sample

    def count_rows(fold_filters: FoldFilters) -> tuple[int, float]:
        count_frame = partial(_count_held_out_rows, fit, splitter, fold_filters)
        count, weight = sample.map_reduce(count_frame, add, splitter.column_names).tolist()
        return round(count), weight

    row_count = scope.row_counts.used_count
    if sample.is_in_memory:
        row_count = splitter.count_units(sample.require_frame(""))
    scored_count, total_weight = count_rows(estimable_filters)
    if scored_count == row_count:
        return ScoredRows(all_filters, 0, total_weight, is_estimable=True)
    if scope.submodels.absorbed and not scored_count:
        raise FitError(
            "criterion='cv' is undefined: no held-out row has absorbed effects that its training "
            "rows identify. Use folds that split each level, or another criterion."
        )
    if 2 * scored_count < row_count and not scope.submodels.absorbed:
        # The scope has more columns than rows, but a forward search can still score small models.
        return ScoredRows(all_filters, 0, count_rows(all_filters)[1])
    return ScoredRows(estimable_filters, row_count - scored_count, total_weight, is_estimable=True)


def _fit_training_design(
    scope: SearchScope, sample: Sample, row_filter: RowFilter, extra_columns: Collection[str]
) -> LeastSquaresResult:
    """Fit the scope's design and any absorbed effects to a response of zeros in the rows."""
    spec, absorbed = scope.spec, scope.submodels.absorbed
    r_factor: RFactor
    if absorbed:
        r_factor, absorbed = partial_out(
            spec, sample, absorbed.design, lambda frame: write_zeros, extra_columns, row_filter
        )
    else:
        factorize = partial(_compute_design_r_factor, spec, row_filter)
        r_factor = sample.map_reduce(factorize, RFactor.merge_factor, extra_columns)
    solution = LeastSquaresSolution(r_factor, spec.resolution)
    return LeastSquaresResult(
        spec, scope.row_counts, scope.fit.column_kinds, None, solution, absorbed=absorbed
    )


def _compute_design_r_factor(spec: DesignSpec, row_filter: RowFilter, frame: ModelFrame) -> RFactor:
    """Compute the R factor of the design on the filtered rows, with a response of zeros."""
    return compute_design_r_factor(spec, row_filter(frame))


def _select_estimable_rows(
    design_fit: SupportsWald, select_held_out: RowFilter, frame: ModelFrame
) -> ModelFrame:
    """Return the held-out rows of `frame` at which the prediction of `design_fit` is estimable."""
    held_out = select_held_out(frame)
    is_estimable = ~np.isnan(design_fit.predict_link(held_out))
    return replace(held_out, row_selection=held_out.used_indices[is_estimable])


def _count_held_out_rows(
    fit: SupportsWald, splitter: FoldSplitter, fold_filters: FoldFilters, frame: ModelFrame
) -> Array:
    """Return [unit count, total weight] of the rows of `frame` that `fold_filters` hold out."""
    totals = np.zeros(2)
    for _, select_held_out in fold_filters:
        held_out = select_held_out(frame)
        weights, rows = fit.get_observations(held_out).weights, held_out.used_indices
        weight = len(rows) if weights is None else weights[rows].sum()
        totals += splitter.count_units(held_out), weight
    return totals
