"""The result of generalised least squares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import DataError
from formreg.estimators.base import FitResult, ResidualKind, get_capability
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.gls.innovations import compute_innovations, correlate_errors
from formreg.estimators.gls.layout import ErrorLayout, ErrorStructure, explain_unnested_layout
from formreg.estimators.gls.structures import CorrelationEstimate
from formreg.estimators.protocols import SupportsLikelihoodRatio, SupportsWald
from formreg.estimators.protocols.normalized_residuals import SupportsNormalizedResiduals
from formreg.estimators.r_factors import serialize_solution
from formreg.estimators.refit_submodels import RefitSubmodelEvaluator
from formreg.estimators.submodels import ColumnIndices, SubmodelEvaluator, SubmodelStatistics
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.tables.number_format import format_number
from formreg.tables.table import Table
lazy from formreg.estimators.gls.solver import GlsProblem
lazy from formreg.estimators.resampling import ResamplingRules, ResponseSimulator

_INDEPENDENT = ErrorStructure(None, None, None, None)
# The relative tolerance between the whitened RSS of a fit and its value on reattached data.
_RSS_TOLERANCE = 1e-5


class _CompressedSubmodelEvaluator(RefitSubmodelEvaluator["GlsResult"]):
    """Fits every submodel from one compression of the rows. Only folds need a refit."""

    def __init__(self, result: GlsResult, spec: DesignSpec, sample: Sample) -> None:
        super().__init__(
            result.estimator_name,
            spec,
            lambda: sample,
            partial(fit_gls, structure=result.structure, reml=False),
            lambda fit: (fit.rank, -2 * fit.log_likelihood, fit.log_likelihood),
        )
        self._problem = _create_problem(spec, sample, result.structure)

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Fit each of `models` by maximum likelihood, with -2 log L as its deviance."""
        return self._problem.evaluate_models(models)


@dataclass(frozen=True, eq=False)
class GlsResult(SupportsLikelihoodRatio, SupportsNormalizedResiduals):
    """A linear model whose errors have `structure`. See `GlsEstimates` for the other fields."""

    estimator_name = "gls"
    estimation_method = "maximum likelihood"
    estimates_dispersion = True

    structure: ErrorStructure
    reml: bool
    correlation: CorrelationEstimate | None
    is_at_limit: bool
    sd_ratios: dict[str, float]
    maximized_log_likelihood: float
    rss: float

    @property
    def is_restricted(self) -> bool:
        """Whether the fit is by REML."""
        return self.reml

    @property
    def log_likelihood(self) -> float:
        """The maximized log-likelihood, or restricted log-likelihood."""
        return self.maximized_log_likelihood

    @property
    def _likelihood_df(self) -> int:
        """The number of observations or, under REML, of error contrasts."""
        return self.df_resid if self.reml else self.nobs

    @property
    def bic(self) -> float:
        """Schwarz's criterion, which under REML counts the error contrasts, as in nlme."""
        return float(self.compute_information_criterion(math.log(self._likelihood_df)))

    @property
    def scale(self) -> float:
        """The standard deviation of an error with weight 1 in the reference stratum."""
        return self.solution.residual_norm / math.sqrt(self._likelihood_df)

    @property
    def has_common_scale(self) -> bool:
        """Whether all rows are in one variance stratum."""
        return len(self.sd_ratios) <= 1

    @property
    def classical_covariance(self) -> Covariance:
        """The inverse information, which under ML is multiplied by n / (n - rank)."""
        return Covariance(self.solution.residual_norm / math.sqrt(self.df_resid), self.df_resid)

    @property
    def deviance(self) -> float:
        """The sum of squared residuals, with the prior weights alone."""
        return self.rss

    @property
    def extra_parameter_count(self) -> int:
        """The number of variances, plus 1 for any correlation."""
        return max(len(self.sd_ratios), 1) + (self.correlation is not None)

    @property
    def rho(self) -> float:
        """The correlation at a distance of 1 in time, or within a group; 0 if there is none."""
        if self.correlation is None:
            return 0.0
        value, distance = self.correlation
        return math.copysign(abs(value) ** (1 / distance), value) or 0.0

    @property
    def error_description(self) -> str:
        """The covariance structure in words."""
        return str(self.structure)

    def refit(self, spec: DesignSpec, sample: Sample) -> GlsResult:
        """Fit `spec` to `sample` with the same structure and criterion."""
        return fit_gls(spec, sample, self.structure, self.reml)

    def refit_by_maximum_likelihood(self) -> GlsResult:
        """Return this model, refitted by maximum likelihood if it was fitted by REML."""
        if not self.reml:
            return self
        sample = self.require_sample("a likelihood-ratio test")
        return fit_gls(self.spec, sample, self.structure, reml=False)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that fits by maximum likelihood, with -2 log L as the deviance."""
        return _CompressedSubmodelEvaluator(self, spec, self._resolve_sample(sample))

    def explain_unnested_errors(
        self, full: SupportsWald, frame: ModelFrame, full_frame: ModelFrame
    ) -> str | None:
        """Return the part of this covariance that `full` cannot reproduce, or None."""
        full_gls = get_capability(full, GlsResult)
        full_layout = ErrorLayout(full_gls.structure if full_gls else _INDEPENDENT, full_frame)
        return explain_unnested_layout(ErrorLayout(self.structure, frame), full_layout)

    def _get_layout(self) -> ErrorLayout:
        """Return the layout of the training rows."""
        return ErrorLayout(self.structure, self.get_frame())

    def _get_row_sd_ratios(self, layout: ErrorLayout) -> Array:
        """Return the SD of each row's stratum, relative to that of the reference stratum."""
        ratios = [self.sd_ratios[label] for label in layout.stratum_labels] or [1.0]
        return np.array(ratios).take(layout.stratum_codes)

    def compute_residuals(self, kind: ResidualKind) -> Array:
        """Return the residuals; "deviance" and "pearson" ones all have the variance sigma²."""
        residuals = super().compute_residuals(kind)
        if kind in ("response", "working"):
            return residuals
        return np.asarray(residuals / self._get_row_sd_ratios(self._get_layout()))

    def compute_normalized_residuals(self) -> Array:
        """Return residuals that are independent with variance 1 if the model holds."""
        residuals = self.compute_residuals("pearson") / self.scale
        if self.correlation is None:
            return residuals
        return compute_innovations(residuals, self._get_layout(), self.correlation)

    def verify_sample(self) -> None:
        """Raise DataError if the groups, times or strata differ from those of the fit."""
        has_same_strata = self.sd_ratios.keys() == set(self._get_layout().stratum_labels)
        if not has_same_strata or not math.isclose(
            np.square(self.compute_normalized_residuals()).sum(),
            self._likelihood_df,
            rel_tol=_RSS_TOLERANCE + self.residual_tolerance / self.solution.residual_norm,
        ):
            raise DataError(
                "this is not the data that the model was fitted to: its errors "
                f"({self.structure}) would have another covariance matrix."
            )

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the methods that preserve the correlation: whole groups, or simulation."""
        group = self.structure.group
        if self.correlation and group is None:
            return ResamplingRules(("parametric",))
        groupings = (Term.from_variables(group),) if group else ()
        return ResamplingRules(
            ("case", "wild", "parametric"), groupings, has_optional_parameters=True
        )

    def get_other_parameters(self) -> dict[str, float]:
        """Return any correlation, and the standard deviation of the errors in each stratum.

        `scale` alone is not comparable between samples, whose reference strata can differ.
        """
        parameters = {} if self.correlation is None else {"rho": self.rho}
        _, group, _, variance_by = self.structure
        if variance_by is None:
            return parameters | {"sigma": self.scale}
        # Resampled groups get new labels, which match no original stratum.
        ratios = {} if variance_by == group else self.sd_ratios
        return parameters | {f"sigma[{key}]": self.scale * ratio for key, ratio in ratios.items()}

    def create_response_simulator(self) -> ResponseSimulator:
        """Return a function that draws normal errors with the fitted covariance."""
        layout, fitted, correlation = (
            self._get_layout(),
            self.compute_fitted_values(),
            self.correlation,
        )
        sds = self.scale * self._get_row_sd_ratios(layout)
        if (weights := layout.frame.weights) is not None:
            sds /= np.sqrt(weights[layout.frame.get_row_indexer()])

        def draw_response(generator: np.random.Generator) -> Array:
            errors = generator.standard_normal(len(fitted))
            if correlation is not None:
                errors = correlate_errors(errors, layout, correlation)
            return np.asarray(fitted + sds * errors)

        return draw_response

    def list_problems(self) -> list[str]:
        """Return a message if the correlation is at a limit of its range."""
        if self.correlation is None:
            return []
        if self.is_at_limit:
            return [
                f"rho is at the limit of its range ({self.rho:.3g}), so sigma and the standard "
                "errors of terms that are constant within a group are not reliable. Model the "
                "differences or a trend, or use another correlation."
            ]
        if (
            self.structure.time
            and self.structure.correlation == "ar1"
            and self.rho == 0 == self.correlation.value
        ):
            return [
                "rho is 0, the lower limit for these times. A negative rho needs integer "
                "differences of time, some of them odd."
            ]
        return []

    def build_summary_tables(self) -> list[Table]:
        """Return the table of standard deviations by stratum, if there are strata."""
        variable = self.structure.variance_by
        if variable is None:
            return []
        ratios = np.array(list(self.sd_ratios.values()))
        return [
            Table(
                {"sd": self.scale * ratios, "ratio": ratios},
                list(self.sd_ratios),
                f"Residual standard deviations by {variable.label}:",
                titles={"sd": "Std. Dev.", "ratio": "Ratio"},
            )
        ]

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the correlation, the scale and the likelihood."""
        lines = []
        if self.correlation is not None:
            value, distance = self.correlation
            line = f"Correlation: {self.structure.describe_correlation()},  "
            line += f"rho: {format_number(self.rho)}"
            if distance != 1:
                line += f" (size {format_number(abs(value))} at a distance of {distance:g})"
            lines.append(line)
        return [
            *lines,
            f"Residual standard error: {format_number(self.scale)} on {self.df_resid} degrees of "
            "freedom",
            f"Fitted by {'REML' if self.reml else 'maximum likelihood'}.  AIC: {self.aic:.1f},  "
            f"BIC: {self.bic:.1f},  log-likelihood: {self.log_likelihood:.1f}",
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the residual standard error and any correlation."""
        statistics = {"Residual SE": self.scale}
        if self.correlation is not None:
            name = "AR(1)" if self.structure.correlation == "ar1" else "Exchangeable"
            statistics[f"{name} correlation"] = self.rho
        return statistics

    def serialize(self) -> dict[str, object]:
        """Return the fields of `GlsFitRecord`."""
        return serialize_solution(self.solution) | {
            "correlation": self.correlation and tuple(self.correlation),
            "is_at_limit": self.is_at_limit,
            "sd_ratios": self.sd_ratios,
            "log_likelihood": self.log_likelihood,
            "rss": self.rss,
        }


def _create_problem(spec: DesignSpec, sample: Sample, structure: ErrorStructure) -> GlsProblem:
    """Return the compressed rows of `sample`, or raise DataError if it is not in memory."""
    frame = sample.require_frame(GlsResult.estimator_name)
    return GlsProblem(spec, frame, sample.metadata.row_counts, structure)


def fit_gls(spec: DesignSpec, sample: Sample, structure: ErrorStructure, reml: bool) -> GlsResult:
    """Fit `spec` to `sample`, whose frame has the variables of `structure`."""
    estimates = _create_problem(spec, sample, structure).solve_model(reml)
    return GlsResult(
        **FitResult.get_base_fields(spec, sample),
        structure=structure,
        reml=reml,
        **estimates._asdict(),
    )
