"""The result of a least-squares fit of several responses."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.estimators.base import FitResult, ResidualKind
from formreg.estimators.covariance.estimator import serialize_robust_covariance
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.linear.result import LeastSquaresResult
from formreg.estimators.protocols import ScoreRows, SupportsResponses
from formreg.estimators.r_factors import serialize_r_factor
from formreg.estimators.response import Observations
from formreg.estimators.submodels import ColumnBasisFinder, SubmodelEvaluator, SubmodelStatistics
from formreg.formula.formula import Formula
from formreg.numerics.arrays import Array, compute_r_factor
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
lazy from formreg.estimators.multivariate.covariance import KroneckerCovariance
lazy from formreg.estimators.multivariate.responses import (
    compute_joint_r_factor,
    get_response_columns,
    list_responses,
    select_response,
)
lazy from formreg.estimators.multivariate.submodels import (
    MultivariateSubmodelEvaluator,
    ResidualFactor,
)


@dataclass(frozen=True, eq=False)
class MultivariateResult(SupportsResponses):
    """Several responses, each fitted by weighted least squares to one design.

    `r_factor` is that of [X Y], and `solution` is the first response's. The effects of a robust
    covariance are those of each response, divided by its `response_scales`.
    """

    r_factor: RFactor

    estimator_name = "lm with several responses"
    estimation_method = "maximum likelihood"
    estimates_dispersion = True
    # Each submodel has its own residual covariance, so only likelihoods compare.
    estimates_shape = True
    # The residual covariance is part of `equation_whitening`.
    scale = 1.0

    def refit(self, spec: DesignSpec, sample: Sample) -> MultivariateResult:
        """Fit `spec` to `sample` by least squares, with the classical covariance."""
        return fit_responses(spec, sample)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that works on the joint R factor of `spec`."""
        get_sample = partial(self._resolve_sample, sample)
        is_own_fit = spec is self.spec and sample is self.sample
        full_result = self if is_own_fit else self.refit(spec, get_sample())
        return MultivariateSubmodelEvaluator(full_result, get_sample)

    @property
    def joint_r_factor(self) -> RFactor:
        """The R factor of the weighted [X Y], and of ones if X has no constant."""
        return self.r_factor

    @cached_property
    def outcomes(self) -> list[str]:
        """The names of the responses."""
        return list(list_responses(self.spec.formula))

    @property
    def equation_labels(self) -> list[str]:
        """The names of the responses."""
        return self.outcomes

    @cached_property
    def _solutions(self) -> list[LeastSquaresSolution]:
        """The solution for each response."""
        later_indices = range(1, self.equation_count)
        return [
            self.solution,
            *(solve_response(self.spec, self.r_factor, i) for i in later_indices),
        ]

    @cached_property
    def response_scales(self) -> Array:
        """The norm of each response's residuals, or 1 where that is 0."""
        return np.array([solution.residual_norm or 1.0 for solution in self._solutions])

    @cached_property
    def response_results(self) -> list[LeastSquaresResult]:
        """The result for each response alone, on the same rows and with its own covariance."""
        results = []
        for index, variable in enumerate(list_responses(self.spec.formula).values()):
            formula = Formula.from_parts(variable, self.spec.formula.rhs)
            select_column = partial(select_response, self.spec, index)
            results.append(
                LeastSquaresResult(
                    replace(self.spec, formula=formula),
                    self.row_counts,
                    self.column_kinds,
                    self.sample and self.sample.replace_response(variable, select_column),
                    self._solutions[index],
                    covariance_options=self.covariance_options,
                    robust_covariance=self._select_robust_covariance(index),
                )
            )
        return results

    def bind_responses(self, frame: ModelFrame) -> list[ScoreRows]:
        """Return a view of each of `response_results` on the rows of `frame`."""
        return [
            result.bind_frame(select_response(self.spec, index, frame))
            for index, result in enumerate(self.response_results)
        ]

    def _select_robust_covariance(self, index: int) -> Covariance | None:
        """Return the block of the robust covariance, if there is one, for response `index`."""
        covariance = self.robust_covariance
        if covariance is None or covariance.meat_factor is None:
            return None
        block = covariance.meat_factor[:, index * self.rank : (index + 1) * self.rank]
        scale = float(self.response_scales[index])
        factor = compute_r_factor(block * scale)
        return replace(covariance, meat_factor=factor, noise_floor=covariance.noise_floor * scale)

    @cached_property
    def equation_coefficients(self) -> Array:
        """The coefficients of the shifted columns, shape (k, p), with 0 for an aliased column."""
        coefficients = np.array([solution.shifted_coefficients for solution in self._solutions])
        shifts = np.array([solution.response_shift for solution in self._solutions])
        coefficients[:, : self.r_factor.constant_count] += shifts[:, None]
        return coefficients

    @cached_property
    def _residual_factor(self) -> ResidualFactor:
        """The R factor of the weighted residuals."""
        basis_finder = ColumnBasisFinder(self.spec, self.r_factor)
        columns = range(self.spec.column_count)
        return ResidualFactor.from_columns(basis_finder, columns, self.equation_count)

    @property
    def residual_sd_factor(self) -> Array:
        """The upper triangular U, shape (k, k), for which U'U estimates the residual covariance."""
        return self._residual_factor.r / math.sqrt(self.df_resid or math.nan)

    def require_residual_factor(self, operation: str) -> Array:
        """Return the R factor of the weighted residuals, or raise FitError if it is singular."""
        factor = self._residual_factor
        if factor.dependent_index is not None:
            raise FitError(
                f"{operation} is undefined, because the residual covariance is singular: "
                + factor.explain_singularity(self.outcomes, self.nobs)
            )
        return factor.r

    @cached_property
    def equation_whitening(self) -> Array:
        """The weights of `equation_coefficients` on the effects, shape (k, p, k * rank)."""
        mixing = (
            np.diag(self.response_scales) if self.robust_covariance else self.residual_sd_factor
        )
        shape = (self.equation_count, self.spec.column_count, self.equation_count * self.rank)
        return np.kron(mixing.T, self.solution.inverse_r).reshape(shape)

    @property
    def classical_covariance(self) -> Covariance:
        """The covariance of the effects, which have unit variance."""
        is_singular = self._residual_factor.dependent_index is not None
        return KroneckerCovariance(
            1.0, self.df_resid, response_count=self.equation_count, is_singular=is_singular
        )

    @cached_property
    def standard_errors(self) -> Array:
        """The standard error of each coefficient, without forming their joint covariance."""
        return np.concatenate([result.standard_errors for result in self.response_results])

    def invert_link(self, link_values: Array) -> Array:
        """Return `link_values`, which are the means."""
        return link_values

    def compute_mean_jacobian(self, link_values: Array) -> Array:
        """Return an identity matrix for each row: shape (k, k, rows)."""
        count, row_count = link_values.shape
        return np.broadcast_to(np.eye(count)[..., None], (count, count, row_count))

    def get_observations(self, frame: ModelFrame) -> Observations:
        """Return the responses, shape (k, chunk rows), and the weights."""
        return Observations(get_response_columns(self.spec, frame), frame.weights)

    def compute_residuals(self, kind: ResidualKind) -> Array:
        """Return the residuals of the training rows, shape (k, rows)."""
        return np.array([result.compute_residuals(kind) for result in self.response_results])

    def compute_losses(self, frame: ModelFrame, link_values: Array) -> Array:
        """Return the weights and, twice, the weighted squared errors summed over the responses."""
        rows = frame.get_row_indexer()
        weights = np.ones(frame.row_count) if frame.weights is None else frame.weights[rows]
        errors = get_response_columns(self.spec, frame)[:, rows] - link_values
        squared_errors = weights * np.square(errors).sum(axis=0)
        return np.array([weights, squared_errors, squared_errors])

    @property
    def deviance(self) -> float:
        """The total of the responses' weighted residual sums of squares."""
        return sum(solution.rss for solution in self._solutions)

    @property
    def residual_tolerance(self) -> float:
        """The norm of all the residuals that rounding alone could produce."""
        return math.hypot(*(result.residual_tolerance for result in self.response_results))

    @property
    def log_likelihood(self) -> float:
        """The multivariate normal log-likelihood, at the maximum-likelihood covariance."""
        return self._residual_factor.compute_log_likelihood(self.row_counts)

    @property
    def min_df_resid(self) -> int:
        """The number of responses, below which the residual covariance is singular."""
        return self.equation_count

    @property
    def extra_parameter_count(self) -> int:
        """The number of residual variances and covariances."""
        return math.comb(self.equation_count + 1, 2)

    def compute_information_criterion(
        self, penalty: float, statistics: SubmodelStatistics | None = None
    ) -> Array:
        """Return -2 log L + `penalty` * parameter count, which has the rank once per response."""
        later_count = (self.equation_count - 1) * (statistics or self).rank
        return super().compute_information_criterion(penalty, statistics) + penalty * later_count

    def check_response_scale(self) -> None:
        """Raise DataError if the squares of a response would overflow or underflow."""
        for index in range(self.equation_count):
            self.r_factor.check_response_scale(self.spec.column_count + index)

    def list_problems(self) -> list[str]:
        """Return a message if the residual covariance is singular."""
        factor = self._residual_factor
        if factor.dependent_index is None:
            return []
        reason = factor.explain_singularity(self.outcomes, self.nobs)
        return [
            f"the residual covariance is singular, so there are no multivariate tests: {reason}"
        ]

    def format_summary_lines(self) -> list[str]:
        """Return each response's lines for the residual standard error and R²."""
        return [
            line
            for name, result in zip(self.outcomes, self.response_results, strict=True)
            for line in (
                f"Response {name}:",
                *(f"  {text}" for text in result.format_summary_lines()),
            )
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return each response's R² and residual standard error."""
        pairs = list(zip(self.outcomes, self.response_results, strict=True))
        return {f"R² ({name})": result.r2 for name, result in pairs} | {
            f"Residual SE ({name})": result.scale for name, result in pairs
        }

    def serialize(self) -> dict[str, object]:
        """Return the joint R factor and the robust covariance."""
        return serialize_r_factor(self.r_factor) | serialize_robust_covariance(self)


def solve_response(spec: DesignSpec, r_factor: RFactor, index: int) -> LeastSquaresSolution:
    """Return the solution for the response number `index` of the joint `r_factor`."""
    columns = [*range(spec.column_count), spec.column_count + index]
    if not spec.constant_column_count:
        columns.append(len(r_factor.shift) - 1)
    return LeastSquaresSolution(r_factor.select_columns(np.array(columns)), spec.resolution)


def fit_responses(spec: DesignSpec, sample: Sample) -> MultivariateResult:
    """Fit `spec` to `sample` in one pass over the rows."""
    list_responses(spec.formula)
    r_factor = sample.map_reduce(partial(compute_joint_r_factor, spec), RFactor.merge_factor)
    return MultivariateResult(
        **FitResult.get_base_fields(spec, sample),
        solution=solve_response(spec, r_factor, 0),
        r_factor=r_factor,
    )
