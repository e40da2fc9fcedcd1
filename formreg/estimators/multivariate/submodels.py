"""The residual covariance and likelihood of a multivariate regression, and of its submodels."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from formreg.design.sample import Sample
from formreg.design.sample_metadata import RowCounts
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.estimators.linear.submodels import compute_gaussian_log_likelihood
from formreg.estimators.protocols import SupportsResponses
from formreg.estimators.refit_submodels import RefitSubmodelEvaluator
from formreg.estimators.submodels import ColumnBasisFinder, ColumnIndices, SubmodelStatistics
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor

# Residuals are dependent if those of the earlier responses leave this fraction of their norm, which
# is the rank tolerance of the design, or no more than this fraction of the stored response's norm.
_DEPENDENCE_TOLERANCE, _ROUNDING_TOLERANCE = 1e-7, 1e-13


class ResidualFactor(NamedTuple):
    """The R factor `r`, shape (k, k), of the residuals on a design of the given `rank`.

    `dependent_index` is the first response whose residuals the earlier ones determine, if any.
    """

    rank: int
    r: Array
    dependent_index: int | None

    @classmethod
    def from_columns(
        cls, basis_finder: ColumnBasisFinder, columns: ColumnIndices, response_count: int
    ) -> ResidualFactor:
        """Regress the responses in the R factor of `basis_finder` on the design's `columns`."""
        start = basis_finder.response_index
        response_columns = range(start, start + response_count)
        kept_positions, rotated = basis_finder.find_basis(sorted(columns), response_columns)
        residuals = rotated[len(kept_positions) :, len(columns) : -1]
        r = compute_r_factor(np.vstack([residuals, np.zeros((response_count, response_count))]))
        stored_norms = basis_finder.r_factor.unshifted_norms[response_columns]
        tolerances = _DEPENDENCE_TOLERANCE * compute_norms(r) + _ROUNDING_TOLERANCE * stored_norms
        dependent_indices = np.flatnonzero(np.abs(r.diagonal()) <= tolerances).tolist()
        return cls(len(kept_positions), r, min(dependent_indices, default=None))

    def compute_log_likelihood(self, row_counts: RowCounts) -> float:
        """Return the maximized log-likelihood, which is infinite for a singular covariance."""
        if self.dependent_index is not None:
            return math.inf
        # The density factors into that of each response given the earlier ones.
        return float(compute_gaussian_log_likelihood(np.abs(self.r.diagonal()), row_counts).sum())

    def explain_singularity(self, names: Sequence[object], row_count: int) -> str:
        """Return why the residual covariance of the responses `names` is singular, and a remedy."""
        assert self.dependent_index is not None
        if (df_resid := row_count - self.rank) < len(names):
            return (
                f"df_resid={df_resid} is less than the {len(names)} responses. Remove responses "
                "or terms."
            )
        return (
            f"the response {names[self.dependent_index]} is a linear combination of the design's "
            "columns and of any responses before it. Remove that response."
        )


class MultivariateSubmodelEvaluator(RefitSubmodelEvaluator[SupportsResponses]):
    """Evaluates submodels from the R factor of [X Y]. Only cross-validation reads the rows."""

    def __init__(self, full_result: SupportsResponses, get_sample: Callable[[], Sample]) -> None:
        spec: DesignSpec = full_result.spec
        super().__init__(
            full_result.estimator_name,
            spec,
            get_sample,
            full_result.refit,
            lambda result: (result.rank, result.deviance, result.log_likelihood),
        )
        self._basis_finder = ColumnBasisFinder(spec, full_result.joint_r_factor)
        self._names, self._row_counts = full_result.outcomes, full_result.row_counts

    def _evaluate_model(self, columns: ColumnIndices) -> tuple[int, float, float]:
        """Return the rank, the total residual sum of squares and the log-likelihood."""
        names, row_count = self._names, self._row_counts.used_count
        factor = ResidualFactor.from_columns(self._basis_finder, columns, len(names))
        if factor.dependent_index is None:
            log_likelihood = factor.compute_log_likelihood(self._row_counts)
        elif row_count - factor.rank < len(names):
            # A search skips such a model by its rank.
            log_likelihood = math.nan
        else:
            raise FitError(
                "terms cannot be compared, because the residual covariance is singular: "
                + factor.explain_singularity(names, row_count)
            )
        return factor.rank, float(np.square(factor.r).sum()), log_likelihood

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the statistics of each of `models`."""
        return SubmodelStatistics.stack_rows(list(map(self._evaluate_model, models)))
