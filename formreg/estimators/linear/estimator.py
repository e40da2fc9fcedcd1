"""The options and the saved form of `lm`."""

from dataclasses import dataclass

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.base import BaseFields
from formreg.estimators.covariance.estimator import SandwichEstimator, deserialize_robust_covariance
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.linear.result import LeastSquaresResult, fit_least_squares
from formreg.estimators.r_factors import deserialize_solution
from formreg.serialization import schema


@dataclass(frozen=True, eq=False, kw_only=True)
class LeastSquaresEstimator(SandwichEstimator[LeastSquaresResult]):
    """Weighted least squares."""

    name = "lm"
    options_record = schema.SandwichOptions
    result_record = schema.SandwichFit

    def fit(self, spec: DesignSpec, sample: Sample) -> LeastSquaresResult:
        """Fit `spec` to `sample`, and compute the requested covariance."""
        covariance_options = self.covariance_options
        return apply_robust_covariance(fit_least_squares(spec, sample), covariance_options)

    def deserialize_result(
        self, record: schema.SandwichFit, base_fields: BaseFields
    ) -> LeastSquaresResult:
        """Return the result that was saved as `record`."""
        solution = deserialize_solution(record, base_fields["spec"])
        return LeastSquaresResult(
            **base_fields,
            solution=solution,
            covariance_options=self.covariance_options,
            robust_covariance=deserialize_robust_covariance(record, solution),
        )
