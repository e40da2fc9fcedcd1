"""The options and the saved form of `lm` with several responses."""

from dataclasses import dataclass

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.base import BaseFields
from formreg.estimators.covariance.estimator import SandwichEstimator, deserialize_robust_covariance
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.multivariate.result import MultivariateResult, fit_responses, solve_response
from formreg.estimators.r_factors import count_target_columns, deserialize_r_factor
from formreg.serialization import schema
lazy from formreg.estimators.multivariate.responses import list_responses


@dataclass(frozen=True, eq=False, kw_only=True)
class MultivariateEstimator(SandwichEstimator[MultivariateResult]):
    """Weighted least squares for each column of a cbind() response."""

    name = "lm"
    registry_key = "lm_multivariate"
    accepted_formula_parts = frozenset({"responses"})
    options_record = schema.SandwichOptions
    result_record = schema.SandwichFit

    def fit(self, spec: DesignSpec, sample: Sample) -> MultivariateResult:
        """Fit `spec` to `sample`, and compute the requested covariance."""
        covariance_options = self.covariance_options
        return apply_robust_covariance(fit_responses(spec, sample), covariance_options)

    def deserialize_result(
        self, record: schema.SandwichFit, base_fields: BaseFields
    ) -> MultivariateResult:
        """Return the result that was saved as `record`."""
        spec = base_fields["spec"]
        response_count = len(list_responses(spec.formula))
        width = spec.column_count + response_count - 1 + count_target_columns(spec)
        r_factor = deserialize_r_factor(record, spec, width)
        solution = solve_response(spec, r_factor, 0)
        return MultivariateResult(
            **base_fields,
            solution=solution,
            r_factor=r_factor,
            covariance_options=self.covariance_options,
            robust_covariance=deserialize_robust_covariance(record, solution, response_count),
        )
