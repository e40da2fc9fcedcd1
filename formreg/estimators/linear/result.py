"""The result of a least-squares fit."""

from dataclasses import dataclass

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import DataError
from formreg.estimators.base import FitResult, ResidualKind
from formreg.estimators.covariance.estimator import serialize_robust_covariance
from formreg.estimators.protocols import ScoreRows, SupportsSumsOfSquares
from formreg.estimators.r_factors import compute_sample_r_factor, serialize_solution
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.tables.number_format import format_number
lazy from formreg.estimators.batch_refitting import LeastSquaresRefitter, can_refit_in_batches
lazy from formreg.estimators.linear.submodels import (
    LinearSubmodelEvaluator,
    compute_gaussian_log_likelihood,
)
lazy from formreg.estimators.resampling import BOOTSTRAP_METHODS, BatchRefitter, ResamplingRules

# The relative tolerance between the norm of the recomputed residuals and that of the fit.
_RESIDUAL_NORM_TOLERANCE = 1e-7


class LeastSquaresRows(ScoreRows):
    """A least-squares result on the rows of one frame."""

    def compute_working_values(self, block: DesignBlock) -> tuple[Array, Array | None]:
        """Return the residuals, and the prior weights or None."""
        return self.compute_response_residuals(block), self.get_prior_weights(block)

    def compute_residuals(self, block: DesignBlock, kind: ResidualKind) -> Array:
        """Return the residuals; "deviance" and "pearson" ones are scaled by the root weights."""
        residuals, weights = self.compute_working_values(block)
        if weights is None or kind in ("response", "working"):
            return residuals
        return np.asarray(residuals * np.sqrt(weights))


@dataclass(frozen=True, eq=False)
class LeastSquaresResult(SupportsSumsOfSquares):
    """A linear model fitted by weighted least squares."""

    estimator_name = "lm"
    estimation_method = "maximum likelihood"
    estimates_dispersion = True

    def refit(self, spec: DesignSpec, sample: Sample) -> LeastSquaresResult:
        """Fit `spec` to `sample` by least squares, with the classical covariance."""
        return fit_least_squares(spec, sample)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that works on the R factor of `spec`."""
        row_counts = sample.metadata.row_counts if sample else self.row_counts
        return LinearSubmodelEvaluator(spec, self.get_r_factor(spec, sample), row_counts)

    def bind_frame(self, frame: ModelFrame) -> LeastSquaresRows:
        """Return a view of this result on the rows of `frame`."""
        return LeastSquaresRows(self, frame)

    def get_resampling_rules(self) -> ResamplingRules:
        """Return every method."""
        return ResamplingRules(BOOTSTRAP_METHODS)

    def create_batch_refitter(self, unit_codes: Array | None) -> BatchRefitter | None:
        """Return a refitter that works by matrix products."""
        return LeastSquaresRefitter(self, unit_codes) if can_refit_in_batches(self) else None

    def compute_residuals(self, kind: ResidualKind) -> Array:
        """Return the residuals, and raise DataError if they no longer have the fit's norm."""
        residuals = super().compute_residuals(kind)
        if kind in ("deviance", "pearson") or self.get_frame().weights is None:
            expected_norm = self.solution.residual_norm
            tolerance = _RESIDUAL_NORM_TOLERANCE * expected_norm + self.residual_tolerance
            if not abs(compute_norms(residuals[:, None])[0] - expected_norm) <= tolerance:
                raise DataError(
                    "the data has changed since the fit: its table shares memory with an array "
                    "that was written to. Fit the model again."
                )
        return residuals

    @property
    def deviance(self) -> float:
        """The weighted residual sum of squares."""
        return self.solution.rss

    @property
    def scale(self) -> float:
        """The residual standard error."""
        return self.root_mean_square_residual

    @property
    def log_likelihood(self) -> float:
        """The Gaussian log-likelihood, at the maximum-likelihood variance."""
        residual_norm = np.array(self.solution.residual_norm)
        return float(compute_gaussian_log_likelihood(residual_norm, self.row_counts))

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the residual standard error and R²."""
        lines = [
            f"Residual standard error: {format_number(self.scale)} on {self.df_resid} degrees of "
            "freedom"
        ]
        if self.df_null > self.df_resid:
            has_constant = self.constant_coordinates is not None
            lines.append(
                f"Multiple R-squared: {format_number(self.r2)},  "
                f"Adjusted R-squared: {format_number(self.adj_r2)}"
                + ("" if has_constant else " (about zero, as there is no constant)")
            )
        return lines

    def get_fit_statistics(self) -> dict[str, float]:
        """Return R², adjusted R² and the residual standard error."""
        return {"R²": self.r2, "Adj. R²": self.adj_r2, "Residual SE": self.scale}

    def serialize(self) -> dict[str, object]:
        """Return the R factor and the robust covariance."""
        return serialize_solution(self.solution) | serialize_robust_covariance(self)


def fit_least_squares(spec: DesignSpec, sample: Sample) -> LeastSquaresResult:
    """Fit `spec` to `sample` in one pass over the rows."""
    solution = LeastSquaresSolution(compute_sample_r_factor(spec, sample), spec.resolution)
    return LeastSquaresResult(**FitResult.get_base_fields(spec, sample), solution=solution)
