"""Results with a score for each row, and those that also decompose into sums of squares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from formreg.design.frame import ModelFrame
from formreg.design.sample import MergeFunction
from formreg.errors import check_choice
from formreg.estimators.base import ResidualKind
from formreg.estimators.protocols.likelihood import SupportsLikelihood
from formreg.estimators.protocols.wald import SolutionRows
from formreg.estimators.response import RESIDUAL_KINDS
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
lazy from formreg.numerics.absorption.singletons import Singletons, find_singleton_levels


class SupportsScores(SupportsLikelihood):
    """A result that solves sum(working weight * working residual * x) = 0 over independent rows.

    `solution` is the weighted least-squares problem at convergence. Sandwich covariances,
    leverages and case-deletion diagnostics follow from it.
    """

    @abstractmethod
    def bind_frame(self, frame: ModelFrame) -> ScoreRows:
        """Return a view of this result on the rows of `frame`, with their scores."""

    @property
    def has_leverages(self) -> bool:
        """Whether exact leverages are affordable, as they are without many absorbed effects."""
        return self.absorbed is None or self.absorbed.variances is not None

    def find_singletons(self) -> Singletons:
        """Return the absorbed levels whose rows clustered standard errors do not count."""
        assert self.absorbed is not None and self.absorbed.tables is not None
        return find_singleton_levels(self.absorbed.tables)

    def bind_rows_in_memory(self, purpose: str) -> ScoreRows:
        """Return the view on the training rows, or raise DataError naming `purpose`."""
        return self.bind_frame(self.get_frame(purpose))

    def map_reduce[Value](
        self,
        function: Callable[[ScoreRows], Value],
        merge: MergeFunction[Value],
        extra_columns: Collection[str] = (),
    ) -> Value:
        """Apply `function` to the view on each chunk of the sample, and `merge` the values."""
        result = self.without_sample
        return self.require_sample().map_reduce(
            lambda frame: function(result.bind_frame(frame)), merge, extra_columns
        )

    def compute_residuals(self, kind: ResidualKind) -> Array:
        """Return the residuals of the training rows."""
        check_choice("kind", kind, RESIDUAL_KINDS)
        rows = self.bind_frame(self.get_frame())
        return rows.matrix.concatenate_blocks(lambda block: rows.compute_residuals(block, kind))


class SupportsSumsOfSquares(SupportsScores):
    """A result whose `solution` is the exact R factor of the weighted data [X y].

    Its deviance decomposes into sums of squares, which give R², Mallows' Cp, normal-theory
    prediction intervals and closed-form cross-validation.
    """

    @property
    def r2(self) -> float:
        """R², about the mean if the columns span a constant; NaN for a constant response."""
        total_norm = math.hypot(self.explained_norm, self.solution.residual_norm)
        if not total_norm > self.solution.residual_tolerance:
            return math.nan
        return (self.explained_norm / total_norm) ** 2

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the residual degrees of freedom."""
        return 1 - (1 - self.r2) * self.df_null / self.df_resid if self.df_resid else math.nan


class ScoreRows(SolutionRows, ABC):
    """Adds each row's contribution to the estimating equations."""

    result: SupportsScores

    @abstractmethod
    def compute_working_values(self, block: DesignBlock) -> tuple[Array, Array | None]:
        """Return the working residuals, and the working weights or None if all are 1."""

    @abstractmethod
    def compute_residuals(self, block: DesignBlock, kind: ResidualKind) -> Array:
        """Return the block's residuals of the given `kind`."""

    def compute_scores(self, block: DesignBlock) -> tuple[Array, Array | float]:
        """Return each row's working weight times its working residual, and the weights."""
        residuals, weights = self.compute_working_values(block)
        return (residuals, 1.0) if weights is None else (residuals * weights, weights)
