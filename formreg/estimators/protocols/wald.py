"""Results with coefficients, and results with a covariance for Wald inference."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from formreg.design.absorbed import WithinMatrix
from formreg.design.frame import ModelFrame
from formreg.design.predictor import BoundPredictor, LinearPredictor
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed_effects import AbsorbedEffects
from formreg.estimators.base import FitResult
from formreg.estimators.coefficient_labels import CoefficientLabels
from formreg.estimators.covariance_matrix import Covariance, CovarianceOptions
from formreg.estimators.r_factors import compute_sample_r_factor
from formreg.estimators.refit_submodels import RankOnlySubmodelEvaluator
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.tables.table import Table
lazy from formreg.numerics.absorption.indicators import LevelIndicators

# Residuals within this multiple of the solution's rounding bound count as zero.
_ROUNDING_SAFETY_FACTOR = 1e3


class ContrastEstimates(NamedTuple):
    """Estimates of k linear functions of the coefficients.

    `whitened_functions`, of shape (k, rank), holds their weights on the effects. Passing it to the
    methods of `Covariance` avoids forming the covariance matrix, which would lose digits.
    """

    values: Array
    whitened_functions: Array
    is_estimable: Array


class SupportsCoefficients(FitResult):
    """A result whose linear predictor is the design matrix times a coefficient vector."""

    @property
    @abstractmethod
    def coefficients(self) -> Array:
        """One estimate for each of `coefficient_labels`; NaN for an aliased column."""

    @property
    def hides_intercept(self) -> bool:
        """Whether other parameters absorb the design's intercept, which is then no coefficient."""
        return False

    @property
    def coefficient_labels(self) -> CoefficientLabels:
        """The design column of each coefficient, and its outcome if there are several."""
        spec, start = self.spec, int(self.hides_intercept)
        return CoefficientLabels(spec.column_names[start:], np.arange(start, spec.column_count))


@dataclass(frozen=True, eq=False)
class SupportsWald(SupportsCoefficients):
    """A result whose coefficients have an approximately normal sampling distribution.

    `solution` represents that approximation. Its R factor is the Cholesky factor of the
    information matrix, up to the scale in `classical_covariance`, and its last column is R times
    the coefficients. For least squares, it is the factor of [X y]. For another estimator, it is
    that of [X z], with working weights and a working response z that reproduce the estimates.

    With `absorbed` effects, `solution` is that of the within columns. Its intercept is the mean
    effect, and is not among the coefficients.
    """

    solution: LeastSquaresSolution
    covariance_options: CovarianceOptions = field(default=CovarianceOptions(), kw_only=True)
    # Set by `apply_robust_covariance`, unless `covariance_options` are classical.
    robust_covariance: Covariance | None = field(default=None, kw_only=True)
    absorbed: AbsorbedEffects | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def estimation_method(self) -> str:
        """A description that nested models must share, such as "maximum likelihood"."""

    @property
    @abstractmethod
    def classical_covariance(self) -> Covariance:
        """The model-based covariance of the effects."""

    @abstractmethod
    def refit(self, spec: DesignSpec, sample: Sample) -> Self:
        """Fit the same estimator to `spec` and `sample`, with the classical covariance."""

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance that every test and interval uses."""
        return self.robust_covariance or self.classical_covariance

    @property
    def dispersion(self) -> float:
        """The classical variance of each effect."""
        return self.classical_covariance.scale**2

    @property
    def uses_wald_tests(self) -> bool:
        """Whether terms are tested by Wald statistics, and not by changes in deviance."""
        return True

    @property
    def min_df_resid(self) -> int:
        """The fewest residual degrees of freedom with which terms can be tested."""
        return 1

    def get_score_model(self) -> SupportsWald:
        """Return the result, with the same `solution`, whose scores a sandwich covariance sums."""
        return self

    @property
    def design_solution(self) -> LeastSquaresSolution:
        """A solution whose R factor is that of the weighted design columns themselves."""
        return self.solution

    def keep_shape_fixed(self) -> Self:
        """Return a result whose submodels share its shape parameter, as R's term tests do."""
        return self

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator of this estimator on subsets of the columns of `spec`."""
        return RankOnlySubmodelEvaluator(
            self.estimator_name,
            spec,
            partial(self._resolve_sample, sample),
            self.refit,
            lambda result: (result.rank, math.nan, math.nan),
            self.get_r_factor(spec, sample),
        )

    def _resolve_sample(self, sample: Sample | None) -> Sample:
        """Return `sample`, or by default the training sample."""
        return sample or self.require_sample("refitting with other terms")

    def get_r_factor(self, spec: DesignSpec, sample: Sample | None) -> RFactor:
        """Return the solution's R factor or, for another `spec` or `sample`, that of [X y]."""
        if spec is self.spec and sample is self.sample:
            return self.solution.r_factor
        return compute_sample_r_factor(spec, self._resolve_sample(sample))

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self.solution.rank

    @property
    def absorbed_rank(self) -> int:
        """The number of identified absorbed effects, which `rank` does not count."""
        return self.absorbed.rank if self.absorbed else 0

    @property
    def hides_intercept(self) -> bool:
        """Whether absorbed effects take the place of the intercept."""
        return self.absorbed is not None

    @property
    def total_rank(self) -> int:
        """The rank of the equivalent design with a dummy variable for each absorbed effect."""
        return self.rank + self.absorbed_rank

    @property
    def extra_parameter_count(self) -> int:
        """The number of parameters, other than coefficients, that comparisons count."""
        return 0

    @property
    def is_restricted(self) -> bool:
        """Whether the fit is by REML, whose likelihoods compare only for equal fixed effects."""
        return False

    def convert_to_design_ranks(self, ranks: Array) -> Array:
        """Return the rank of the design of each submodel, given its value of `rank`."""
        return ranks

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self.observation_count - self.total_rank

    @property
    def root_mean_square_residual(self) -> float:
        """The solution's residual norm over the square root of `df_resid`; NaN if that is 0."""
        return self.solution.residual_norm / math.sqrt(self.df_resid) if self.df_resid else math.nan

    @property
    def df_null(self) -> int:
        """The residual degrees of freedom of any absorbed effects and any constant alone."""
        return self.nobs - self.absorbed_rank - (self.constant_coordinates is not None)

    @cached_property
    def constant_coordinates(self) -> Array | None:
        """The column of ones in whitened coordinates; None if the columns do not span it."""
        top_rows, spec = self.solution.rotated_r[: self.solution.rank], self.spec
        if spec.constant_column_count:
            return np.asarray(top_rows[:, : spec.constant_column_count].sum(axis=1))
        ones_index = spec.column_count + 1
        is_spanned = self.solution.spans_columns(np.array([ones_index]))[0]
        return top_rows[:, ones_index] if is_spanned else None

    @cached_property
    def explained_norm(self) -> float:
        """The norm of the effects, after projecting out the constant if the columns span it."""
        effects, constant = self.solution.effects, self.constant_coordinates
        if constant is not None:
            effects = compute_r_factor(np.column_stack([constant, effects]))[1:, 1]
        return float(compute_norms(effects[:, None])[0])

    @cached_property
    def predictor(self) -> LinearPredictor:
        """The linear predictor, in shifted columns."""
        solution = self.solution
        return LinearPredictor(
            self.spec, solution.shift, solution.shifted_coefficients, solution.response_shift
        )

    @cached_property
    def coefficients(self) -> Array:
        """One estimate for each of `coefficient_labels`; NaN for an aliased column."""
        return self.solution.compute_coefficients()[int(self.hides_intercept) :]

    @cached_property
    def whitened_coefficients(self) -> Array:
        """The weights of each coefficient on the effects: shape (coefficients, rank)."""
        whitened = self.solution.convert_to_unshifted(self.solution.inverse_r)
        return whitened[int(self.hides_intercept) :]

    @cached_property
    def standard_errors(self) -> Array:
        """The standard error of each coefficient; NaN for an aliased column."""
        standard_errors = self.covariance.compute_standard_errors(self.whitened_coefficients)
        return np.where(np.isnan(self.coefficients), np.nan, standard_errors)

    def estimate_contrasts(self, functions: Array) -> ContrastEstimates:
        """Estimate the linear functions in the rows of `functions`, of shape (k, columns)."""
        solution = self.solution
        shifted_functions, constants = solution.shift_linear_functions(functions)
        return ContrastEstimates(
            shifted_functions @ solution.shifted_coefficients + constants,
            shifted_functions @ solution.inverse_r,
            solution.is_estimable(shifted_functions),
        )

    @property
    def extra_parameter_names(self) -> list[str]:
        """The names of the parameters that have standard errors but are not coefficients."""
        return []

    @property
    def parameter_names(self) -> list[str]:
        """The names of `parameters`, by which hypotheses refer to them."""
        return [*self.coefficient_labels.flat_names, *self.extra_parameter_names]

    @property
    def parameters(self) -> Array:
        """The coefficients, and then the extra parameters."""
        return self.coefficients

    @property
    def whitened_parameters(self) -> Array:
        """The weights of each of `parameters` on the effects: shape (parameters, effects)."""
        return self.whitened_coefficients

    def estimate_parameter_functions(self, functions: Array) -> ContrastEstimates:
        """Estimate the linear `functions` of `parameters`, of shape (k, parameters)."""
        return self.estimate_contrasts(np.pad(functions, ((0, 0), (int(self.hides_intercept), 0))))

    def predict_from_design(self, design: Array) -> Array:
        """Return the linear predictor, without offsets, for `design`; NaN where not estimable."""
        estimates = self.estimate_contrasts(design)
        return np.where(estimates.is_estimable, estimates.values, np.nan)

    def bind_frame(self, frame: ModelFrame) -> SolutionRows:
        """Return a view of this result on the rows of `frame`."""
        return SolutionRows(self, frame)

    def predict_link(self, frame: ModelFrame) -> Array:
        """Return the linear predictor of the used rows of `frame`; NaN where not estimable."""
        rows = self.bind_frame(frame)
        return rows.matrix.concatenate_blocks(rows.compute_estimable_values)

    def compute_fitted_values(self) -> Array:
        """Return the fitted means of the training rows, which are all estimable."""
        rows = self.bind_frame(self.get_frame())
        return rows.matrix.concatenate_blocks(
            lambda block: self.invert_link(rows.evaluate_block(block))
        )

    @property
    def residual_tolerance(self) -> float:
        """The norm of the residuals that rounding alone could produce."""
        return _ROUNDING_SAFETY_FACTOR * self.solution.residual_tolerance

    def compute_residual_tolerance(self, sample: Sample) -> float:
        """Return `residual_tolerance`, which needs no pass over `sample`."""
        return self.residual_tolerance

    def check_response_scale(self) -> None:
        """Raise DataError if the squares of the response would overflow or underflow."""
        self.solution.r_factor.check_response_scale(self.spec.column_count)


class SupportsTermTable(SupportsWald):
    """A result whose terms have different error terms, and which builds its own ANOVA table."""

    @abstractmethod
    def build_term_table(self, anova_type: int, heading: str, notes: Sequence[str]) -> Table:
        """Return the table with a test of each term, for `anova_type` 1, 2 or 3.

        For type 3, the result has sum-to-zero contrasts wherever the coding affects a test.
        """


class SolutionRows(BoundPredictor):
    """The linear predictor of each row, and its coordinates in the whitened basis.

    With absorbed effects, `matrix` has the within columns, and `indicators` the rows' levels.
    """

    def __init__(self, result: SupportsWald, frame: ModelFrame) -> None:
        predictor, matrix = result.predictor, None
        self.indicators: LevelIndicators | None = None
        if absorbed := result.absorbed:
            self.indicators = absorbed.design.encode_frame(frame)
            matrix = WithinMatrix(
                predictor.spec, frame, predictor.shift, self.indicators, absorbed.column_effects
            )
        super().__init__(predictor, frame, matrix)
        self.result = result
        self.solution = result.solution

    def _get_block_indicators(self, block: DesignBlock) -> LevelIndicators:
        """Return the indicators of the absorbed factors in the rows of `block`."""
        assert self.indicators is not None
        return self.indicators.select_rows(block.rows)

    def evaluate_centered(self, block: DesignBlock) -> Array:
        """Return the predictor on `block` without the constant, but with any absorbed effects."""
        values = super().evaluate_centered(block)
        if absorbed := self.result.absorbed:
            values += self._get_block_indicators(block).expand_effects(absorbed.response_effects)
        return values

    @cached_property
    def whitening(self) -> Array:
        """R⁻¹, expanded to the block layout, which maps a design row to whitened coordinates."""
        return self.matrix.layout.expand_coefficients(self.solution.inverse_r)

    @cached_property
    def _inverse_gram(self) -> Array:
        """(X'WX)⁻¹, expanded to the block layout."""
        inverse_gram: Array = self.whitening @ self.whitening.T
        return inverse_gram

    @cached_property
    def works_on_codes(self) -> bool:
        """Whether quadratic forms may use factor codes, which squares the condition number."""
        return bool(self.matrix.layout.cell_counts) and self.solution.is_well_conditioned

    def whiten_rows(self, block: DesignBlock) -> Array:
        """Return the block's rows in whitened coordinates: shape (rank, rows)."""
        return block.multiply_coefficients(self.whitening)

    def compute_unweighted_leverages(self, block: DesignBlock) -> Array:
        """Return x'(X'WX)⁻¹x for each row x. Multiplied by the row's weight, it is the leverage."""
        if self.works_on_codes:
            return block.compute_quadratic_forms(self._inverse_gram)
        whitened = self.whiten_rows(block)
        squared_norms: Array = np.einsum("ij,ij->j", whitened, whitened)
        if absorbed := self.result.absorbed:
            variances = absorbed.require_variances("this")
            # The absorbed effects span the constant, which is the first whitened coordinate.
            squared_norms -= np.square(whitened[0])
            squared_norms += variances.evaluate_rows(self._get_block_indicators(block))
        return squared_norms

    def compute_estimable_values(self, block: DesignBlock) -> Array:
        """Return the linear predictor, with NaN for a row outside the training row space."""
        values, solution = self.evaluate_block(block), self.solution
        if solution.rank < solution.column_count:
            null_space = self.matrix.layout.expand_coefficients(solution.null_space)
            null_components = block.multiply_coefficients(null_space)
            tolerance = solution.compute_null_tolerance(self.result.row_counts.total_weight)
            values[..., (np.abs(null_components) > tolerance[:, None]).any(axis=0)] = np.nan
        if absorbed := self.result.absorbed:
            values[~absorbed.structure.is_estimable(self._get_block_indicators(block))] = np.nan
        return values
