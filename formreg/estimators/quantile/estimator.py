"""The options, the result and the saved form of `rq`."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import check_fraction, emit_warning, format_count
from formreg.estimators.base import BaseFields, Estimator, FitResult
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.protocols import SupportsLoss
from formreg.estimators.quantile.covariance import (
    DeferredSandwich,
    DensitySandwich,
    estimate_density_sandwich,
)
from formreg.estimators.r_factors import (
    compute_sample_r_factor,
    deserialize_solution,
    serialize_solution,
)
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.parallel import serial_blas
from formreg.serialization import schema
from formreg.tables.number_format import format_number
lazy from formreg.estimators.quantile.rows import WhitenedRows
lazy from formreg.estimators.quantile.solver import solve_quantile
lazy from formreg.estimators.resampling import ResamplingRules
lazy from formreg.serialization.values import decode_array, encode_value

_NONUNIQUE_MESSAGE = (
    "the solution is not unique: other coefficients have the same check loss. A slightly "
    "different quantile= often has a unique solution."
)
_COVARIANCE_DESCRIPTION = "from a local density estimate for each row (Hendricks-Koenker)"


class QuantileOptionsRecord(schema.Options, kw_only=True):
    """The saved options of `rq`."""

    quantile: float


class QuantileFitRecord(schema.WaldFit):
    """The saved result of `rq`. `sandwich_scale` is None if there are no standard errors."""

    objective: float
    is_unique: bool
    sandwich_scale: float | None
    sandwich_factor: schema.Matrix | None
    zero_density_count: int


def _compute_check_losses(residuals: Array, quantile: float) -> Array:
    """Return r * (quantile - [r < 0]) for each of the `residuals` r."""
    losses: Array = np.subtract(quantile, residuals < 0)
    losses *= residuals
    return losses


@dataclass(frozen=True, eq=False)
class QuantileResult(SupportsLoss):
    """A regression quantile, whose weighted check loss is `objective`.

    `solution` has the R factor of the weighted design, with a response that reproduces the
    coefficients. The asymmetric Laplace likelihood serves only for information criteria.
    """

    estimator_name = "rq"
    estimates_dispersion = True
    loss_name = "check_loss"
    # As in quantreg, the scale is not counted.
    extra_parameter_count = 0

    quantile: float
    objective: float
    is_unique: bool
    sandwich: DeferredSandwich

    @property
    def estimation_method(self) -> str:
        """The method and its quantile."""
        return f"quantile regression with quantile={self.quantile}"

    @property
    def classical_covariance(self) -> Covariance:
        """The sandwich covariance, with t tests on the residual degrees of freedom."""
        scale, factor, _ = self.sandwich.get_value()
        return Covariance(scale, self.df_resid, factor, _COVARIANCE_DESCRIPTION)

    @property
    def deviance(self) -> float:
        """The weighted check loss."""
        return self.objective

    @property
    def scale(self) -> float:
        """The scale of the asymmetric Laplace distribution, which is the mean check loss."""
        return self.objective / self.nobs

    @property
    def log_likelihood(self) -> float:
        """The asymmetric Laplace log-likelihood, in which a weight divides the row's scale."""
        # Losses below the rounding error tie, so that it cannot rank perfect fits.
        rounding = self.residual_tolerance * math.sqrt(self.row_counts.total_weight) / self.nobs
        variance = self.quantile * (1 - self.quantile)
        scale = max(self.scale, variance * rounding, math.ulp(0.0))
        per_row = math.log(variance) - math.log(scale) - 1
        return self.nobs * per_row + self.row_counts.sum_log_weights

    def refit(self, spec: DesignSpec, sample: Sample) -> QuantileResult:
        """Fit `spec` to `sample` at the same quantile."""
        return _fit_quantile(spec, sample, self.quantile)

    def compute_losses(self, frame: ModelFrame, link_values: Array) -> Array:
        """Return the weights, weighted squared errors and check losses: shape (3, used rows)."""
        losses = super().compute_losses(frame, link_values)
        residuals = frame.response[frame.get_row_indexer()] - link_values
        losses[2] = losses[0] * _compute_check_losses(residuals, self.quantile)
        return losses

    def compute_deviance_tolerance(self, sample: Sample) -> float:
        """Return the absolute difference that rounding allows in the check loss."""
        return self.residual_tolerance * math.sqrt(self.row_counts.total_weight)

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the methods that preserve the quantile of the errors."""
        return ResamplingRules(("case", "residual"), has_zero_mean_errors=False)

    def list_problems(self) -> list[str]:
        """Return messages on a solution that is not unique, and on densities of zero."""
        problems = [] if self.is_unique else [_NONUNIQUE_MESSAGE]
        scale, _, zero_density_count = self.sandwich.get_value()
        rows = format_count(zero_density_count, "row")
        if math.isnan(scale):
            problems.append(
                f"there are no standard errors: the fits at neighboring quantiles coincide or "
                f"cross in {rows}, as with a discrete response or few rows. Use bootstrap()."
            )
        elif zero_density_count:
            problems.append(
                f"the fits at neighboring quantiles coincide or cross in {rows}, whose density is "
                "taken as 0 in the standard errors. Check them with bootstrap()."
            )
        return problems

    def format_summary_lines(self) -> list[str]:
        """Return the line for the quantile and the check loss."""
        return [
            f"Quantile: {self.quantile},  check loss: {format_number(self.objective)} on "
            f"{self.df_resid} degrees of freedom"
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the quantile and the check loss."""
        return {"Quantile": self.quantile, "Check loss": self.objective}

    def serialize(self) -> dict[str, object]:
        """Return the fields of `QuantileFitRecord`."""
        scale, factor, zero_density_count = self.sandwich.get_value()
        return serialize_solution(self.solution) | {
            "objective": self.objective,
            "is_unique": self.is_unique,
            "sandwich_scale": None if math.isnan(scale) else scale,
            "sandwich_factor": encode_value(factor),
            "zero_density_count": zero_density_count,
        }


def _estimate_sandwich(
    spec: DesignSpec, sample: Sample, solution: LeastSquaresSolution, quantile: float
) -> DensitySandwich:
    """Return the sandwich on `sample`, or raise DataError if its rows were modified."""
    sample.check_unchanged()
    rows = WhitenedRows(spec, sample.require_frame(QuantileResult.estimator_name), solution)
    with serial_blas:
        return estimate_density_sandwich(rows, quantile, solution.effects)


def _fit_quantile(spec: DesignSpec, sample: Sample, quantile: float) -> QuantileResult:
    """Minimize the check loss of `spec` on `sample`, which must be in memory."""
    frame = sample.require_frame(QuantileResult.estimator_name)
    least_squares = LeastSquaresSolution(compute_sample_r_factor(spec, sample), spec.resolution)
    least_squares.r_factor.check_response_scale(spec.column_count)
    rows = WhitenedRows(spec, frame, least_squares)
    start = least_squares.effects
    if rows.constant_coordinates is not None:
        start = start + (least_squares.response_shift - rows.center) * rows.constant_coordinates
    with serial_blas:
        effects, residuals, is_unique = solve_quantile(rows, quantile, start)
    solution = least_squares.replace_effects(effects, rows.center)
    losses = _compute_check_losses(residuals, quantile)
    return QuantileResult(
        **FitResult.get_base_fields(spec, sample),
        solution=solution,
        quantile=quantile,
        objective=float(losses.sum() if frame.weights is None else losses @ rows.weights),
        is_unique=is_unique,
        sandwich=DeferredSandwich(partial(_estimate_sandwich, spec, sample, solution, quantile)),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantileEstimator(Estimator[QuantileResult]):
    """A linear model of one conditional quantile."""

    name = "rq"
    options_record = QuantileOptionsRecord
    result_record = QuantileFitRecord

    quantile: float = field(default=0.5, metadata={"help": "The quantile to model, for rq."})

    def fit(self, spec: DesignSpec, sample: Sample) -> QuantileResult:
        """Fit `spec` to `sample`, and warn if the solution is not unique."""
        check_fraction("quantile", self.quantile)
        result = _fit_quantile(spec, sample, float(self.quantile))
        if not result.is_unique:
            emit_warning(_NONUNIQUE_MESSAGE)
        return result

    def adapt_to_training_fold(self, sample: Sample, needs_covariance: bool) -> QuantileEstimator:
        """Return the estimator without its warning."""
        return _FoldEstimator(quantile=self.quantile)

    def deserialize_result(
        self, record: QuantileFitRecord, base_fields: BaseFields
    ) -> QuantileResult:
        """Return the result that was saved as `record`."""
        sandwich = DensitySandwich(
            math.nan if record.sandwich_scale is None else record.sandwich_scale,
            None if record.sandwich_factor is None else decode_array(record.sandwich_factor),
            record.zero_density_count,
        )
        return QuantileResult(
            **base_fields,
            solution=deserialize_solution(record, base_fields["spec"]),
            quantile=self.quantile,
            objective=record.objective,
            is_unique=record.is_unique,
            sandwich=DeferredSandwich(sandwich),
        )


class _FoldEstimator(QuantileEstimator):
    """The estimator for folds and resamples, for which any of several solutions serves."""

    def fit(self, spec: DesignSpec, sample: Sample) -> QuantileResult:
        """Fit `spec` to `sample`."""
        return _fit_quantile(spec, sample, float(self.quantile))
