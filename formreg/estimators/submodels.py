"""The interface to fits on subsets of a design's columns, which term tests and searches use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed_effects import AbsorbedEffects
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.rank import RankTolerance, find_independent_columns
from formreg.parallel import limit_blas_threads

type ColumnIndices = Sequence[int]
type RowFilter = Callable[[ModelFrame], ModelFrame]
# For each fold, the filter of its training rows and the filter of its held-out rows.
type FoldFilters = Sequence[tuple[RowFilter, RowFilter]]


@dataclass(frozen=True)
class SubmodelStatistics:
    """One entry for each submodel; NaN if it lacks the statistic. Ranks count absorbed effects."""

    rank: Array
    deviance: Array
    log_likelihood: Array

    @classmethod
    def stack_rows(cls, rows: Sequence[tuple[int, float, float]]) -> SubmodelStatistics:
        """Return the statistics from one (rank, deviance, log-likelihood) for each submodel."""
        return cls(*map(np.array, zip(*rows, strict=True)))


class SubmodelEvaluator(ABC):
    """Fits one estimator to subsets of the columns of one design, on one sample."""

    # The effects that every submodel absorbs, with the projections of all the design's columns.
    absorbed: AbsorbedEffects | None = None

    @abstractmethod
    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the statistics of each of `models`."""

    def evaluate_sequence(self, columns: ColumnIndices, sizes: Sequence[int]) -> SubmodelStatistics:
        """Evaluate `columns[:size]` for each of `sizes`, the last of which is `len(columns)`."""
        statistics = self.evaluate_neighbors(columns, [columns[size:] for size in sizes[:-1]], [])
        return SubmodelStatistics(
            np.roll(statistics.rank, -1),
            np.roll(statistics.deviance, -1),
            np.roll(statistics.log_likelihood, -1),
        )

    def evaluate_neighbors(
        self, current: ColumnIndices, drops: Sequence[ColumnIndices], adds: Sequence[ColumnIndices]
    ) -> SubmodelStatistics:
        """Evaluate `current`, then it without each of `drops`, then it with each of `adds`."""
        reduced_models = [remove_indices(current, drop) for drop in drops]
        extended_models = [[*current, *add] for add in adds]
        return self.evaluate_models([current, *reduced_models, *extended_models])


class RowSubmodelEvaluator(SubmodelEvaluator):
    """An evaluator that reads the rows, and so can fit and score any subset of them."""

    @abstractmethod
    def compute_held_out_deviance(
        self, fold_filters: FoldFilters, extra_columns: Collection[str], columns: ColumnIndices
    ) -> tuple[float, bool]:
        """Return the total out-of-fold deviance, and whether no training fold lost rank.

        `extra_columns` are the data columns that `fold_filters` read.
        """


class ColumnBasisFinder:
    """Finds the linearly independent columns in subsets of a design, from its R factor."""

    def __init__(self, spec: DesignSpec, r_factor: RFactor) -> None:
        # Every submodel keeps an intercept, but not always a factor that substitutes for one.
        self.r_factor = r_factor if spec.formula.rhs.intercept else r_factor.remove_shift()
        self.rank_tolerance = RankTolerance(self.r_factor, spec.resolution)
        self.response_index = spec.column_count
        self.r_factor.check_response_scale(self.response_index)

    def find_basis(
        self, columns: ColumnIndices, extra_columns: ColumnIndices = ()
    ) -> tuple[Array, Array]:
        """Return the positions in `columns` of the independent ones, and a rotated R factor.

        The factor holds [columns, extra_columns, response], triangular in the independent ones.
        """
        trailing_columns = np.array([*extra_columns, self.response_index])
        with limit_blas_threads(len(columns)):
            return find_independent_columns(
                self.r_factor.r, np.array(columns, np.intp), self.rank_tolerance, trailing_columns
            )


def remove_indices(indices: Sequence[int], removed: Sequence[int]) -> list[int]:
    """Return `indices` without those in `removed`, in order."""
    excluded = set(removed)
    return [index for index in indices if index not in excluded]
