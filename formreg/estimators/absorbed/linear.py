"""Least squares with absorbed effects."""

import math
from dataclasses import dataclass

from formreg.design.absorbed import AbsorbedDesign
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed.records import (
    AbsorbedRecord,
    deserialize_absorbed,
    serialize_absorbed,
)
from formreg.estimators.base import BaseFields, FitResult
from formreg.estimators.covariance.estimator import SandwichEstimator, deserialize_robust_covariance
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.linear.result import LeastSquaresResult
from formreg.estimators.r_factors import deserialize_solution
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.serialization import schema
from formreg.tables.number_format import format_number
lazy from formreg.estimators.absorbed.partialling import partial_out
lazy from formreg.estimators.linear.submodels import LinearSubmodelEvaluator


class AbsorbedLinearRecord(schema.SandwichFit):
    """The result of `lm` with absorbed effects."""

    absorbed: AbsorbedRecord


@dataclass(frozen=True, eq=False)
class AbsorbedLinearResult(LeastSquaresResult):
    """A linear model with absorbed effects, fitted by weighted least squares."""

    def refit(self, spec: DesignSpec, sample: Sample) -> AbsorbedLinearResult:
        """Fit `spec` to `sample`, with the classical covariance."""
        return fit_absorbed_least_squares(spec, sample)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that works on the R factor of the within columns of `spec`."""
        is_same_fit = spec is self.spec and sample is self.sample
        fit = self if is_same_fit else self.refit(spec, self._resolve_sample(sample))
        return LinearSubmodelEvaluator(spec, fit.solution.r_factor, fit.row_counts, fit.absorbed)

    @property
    def within_r2(self) -> float:
        """R² of the within columns; NaN if the effects determine the response."""
        return super().r2

    @property
    def r2(self) -> float:
        """R² of the covariates and the effects together; NaN for a constant response."""
        solution = self.solution
        total_norm = float(solution.r_factor.column_norms[self.spec.column_count])
        if not total_norm > solution.residual_tolerance:
            return math.nan
        return max(1 - (solution.residual_norm / total_norm) ** 2, 0.0)

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the degrees of freedom of the covariates and the effects."""
        return 1 - (1 - self.r2) * (self.nobs - 1) / self.df_resid if self.df_resid else math.nan

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the residual standard error and R²."""
        r2_line = (
            f"Multiple R-squared: {format_number(self.r2)},  "
            f"Adjusted R-squared: {format_number(self.adj_r2)}"
        )
        if self.df_null > self.df_resid:
            r2_line += f",  Within R-squared: {format_number(self.within_r2)}"
        return [super().format_summary_lines()[0], r2_line]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return R², adjusted R², the residual standard error and the within R²."""
        return super().get_fit_statistics() | {"Within R²": self.within_r2}

    def serialize(self) -> dict[str, object]:
        """Return the R factor, the robust covariance and the effects."""
        return super().serialize() | {"absorbed": serialize_absorbed(self)}


def fit_absorbed_least_squares(spec: DesignSpec, sample: Sample) -> AbsorbedLinearResult:
    """Fit `spec` to `sample`, absorbing the effects in its formula."""
    design = AbsorbedDesign.learn_from_sample(spec.formula, sample)
    r_factor, absorbed = partial_out(spec, sample, design)
    return AbsorbedLinearResult(
        **FitResult.get_base_fields(spec, sample),
        solution=LeastSquaresSolution(r_factor, spec.resolution),
        absorbed=absorbed,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbedLinearEstimator(SandwichEstimator[AbsorbedLinearResult]):
    """Weighted least squares with absorbed effects."""

    name = "lm"
    registry_key = "lm_absorbed"
    accepted_formula_parts = frozenset({"absorbed"})
    options_record = schema.SandwichOptions
    result_record = AbsorbedLinearRecord

    def fit(self, spec: DesignSpec, sample: Sample) -> AbsorbedLinearResult:
        """Fit `spec` to `sample`, and compute the requested covariance."""
        options = self.covariance_options
        return apply_robust_covariance(fit_absorbed_least_squares(spec, sample), options)

    def deserialize_result(
        self, record: AbsorbedLinearRecord, base_fields: BaseFields
    ) -> AbsorbedLinearResult:
        """Return the result that was saved as `record`."""
        spec = base_fields["spec"]
        solution = deserialize_solution(record, spec)
        solution, absorbed = deserialize_absorbed(record.absorbed, spec, solution)
        return AbsorbedLinearResult(
            **base_fields,
            solution=solution,
            covariance_options=self.covariance_options,
            robust_covariance=deserialize_robust_covariance(record, solution),
            absorbed=absorbed,
        )
