"""The options, the result and the saved form of `rlm`."""

from dataclasses import dataclass, field

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import check_choice
from formreg.estimators.base import BaseFields, Estimator, FitResult
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.r_factors import deserialize_solution, serialize_solution
from formreg.estimators.robust.psi import PSI_FUNCTIONS, PsiName
from formreg.numerics.arrays import Array
from formreg.serialization import schema
from formreg.tables.number_format import format_number
lazy from formreg.estimators.resampling import ResamplingRules
lazy from formreg.estimators.robust.solver import ResidualRows, solve_m_estimate


class RobustOptionsRecord(schema.Options, kw_only=True):
    """The saved options of `rlm`."""

    psi: PsiName


class RobustFitRecord(schema.WaldFit):
    """The saved result of `rlm`."""

    scale: float
    effect_sd: float
    rss: float


@dataclass(frozen=True, eq=False)
class RobustResult(SupportsWald):
    """An M-estimate. `scale` is the MAD of the residuals; see `MEstimate` for the other fields."""

    estimator_name = "rlm"

    psi: PsiName
    scale: float
    effect_sd: float
    rss: float

    @property
    def estimation_method(self) -> str:
        """The method and its psi function."""
        return f"M-estimation with psi={self.psi!r}"

    @property
    def classical_covariance(self) -> Covariance:
        """Huber's covariance, with t tests on the residual degrees of freedom."""
        return Covariance(self.effect_sd, self.df_resid)

    @property
    def deviance(self) -> float:
        """The sum of squared residuals, with the prior weights but no robustness weights."""
        return self.rss

    def refit(self, spec: DesignSpec, sample: Sample) -> RobustResult:
        """Fit `spec` to `sample` with the same psi function."""
        return RobustEstimator(psi=self.psi).fit(spec, sample)

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the methods that need no distribution of the errors."""
        return ResamplingRules(("case", "residual", "wild"), has_zero_mean_errors=False)

    def compute_robustness_weights(self) -> Array:
        """Return psi(u) / u for the standardized residual u of each training row."""
        rows = ResidualRows(self.predictor, self.get_frame("robustness_weights"))
        return PSI_FUNCTIONS[self.psi].compute_weights(rows.residuals / self.scale)

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the scale and the method."""
        return [
            f"Residual scale (MAD): {format_number(self.scale)} on {self.df_resid} degrees of "
            "freedom",
            self.estimation_method,
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the robust scale."""
        return {"Residual scale (MAD)": self.scale}

    def serialize(self) -> dict[str, object]:
        """Return the fields of `RobustFitRecord`."""
        return serialize_solution(self.solution) | {
            "scale": self.scale,
            "effect_sd": self.effect_sd,
            "rss": self.rss,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class RobustEstimator(Estimator[RobustResult]):
    """M-estimation of a linear model."""

    name = "rlm"
    options_record = RobustOptionsRecord
    result_record = RobustFitRecord

    psi: PsiName = field(default="huber", metadata={"help": "The psi function, for rlm."})

    def fit(self, spec: DesignSpec, sample: Sample) -> RobustResult:
        """Solve the estimating equations of `spec` on `sample`."""
        check_choice("psi", self.psi, PSI_FUNCTIONS)
        estimate = solve_m_estimate(spec, sample, PSI_FUNCTIONS[self.psi])
        return RobustResult(
            **FitResult.get_base_fields(spec, sample), psi=self.psi, **estimate._asdict()
        )

    def deserialize_result(self, record: RobustFitRecord, base_fields: BaseFields) -> RobustResult:
        """Return the result that was saved as `record`."""
        return RobustResult(
            **base_fields,
            solution=deserialize_solution(record, base_fields["spec"]),
            psi=self.psi,
            scale=record.scale,
            effect_sd=record.effect_sd,
            rss=record.rss,
        )
