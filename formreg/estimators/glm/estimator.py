"""The options and the saved form of `glm`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import emit_warning
from formreg.estimators.base import BaseFields
from formreg.estimators.covariance.estimator import SandwichEstimator, deserialize_robust_covariance
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.glm.result import GlmResult, fit_glm
from formreg.estimators.r_factors import deserialize_solution
from formreg.estimators.response import (
    FamilyName,
    LinkName,
    ResponseModel,
    deserialize_response,
    reset_family_options,
)
from formreg.serialization import schema
lazy from formreg.serialization.values import decode_array


@dataclass(frozen=True, eq=False, kw_only=True)
class GlmEstimator(SandwichEstimator[GlmResult]):
    """A generalised linear model, by maximum likelihood."""

    name = "glm"
    options_record = schema.GlmOptions
    result_record: ClassVar[type[schema.GlmFit]] = schema.GlmFit

    family: FamilyName = field(default="gaussian", metadata={"help": "The response's family."})
    link: LinkName | None = field(default=None, metadata={"help": "The link, if not R's default."})
    theta: float | None = field(
        default=None, metadata={"help": "A fixed theta for negative_binomial."}
    )

    def fit(self, spec: DesignSpec, sample: Sample) -> GlmResult:
        """Fit `spec` to `sample`, warn of any problem, and compute the requested covariance."""
        covariance_options = self.covariance_options
        response = ResponseModel.from_names(self.family, self.link, self.theta)
        result = self._maximize_likelihood(response.resolve_event_level(sample), spec, sample)
        if result.non_integer_count is not None:
            response.warn_non_integer_count(result.non_integer_count)
        for problem in result.list_problems():
            emit_warning(problem)
        return apply_robust_covariance(result, covariance_options)

    def _maximize_likelihood(
        self, response: ResponseModel, spec: DesignSpec, sample: Sample
    ) -> GlmResult:
        """Return the fit with the classical covariance."""
        return fit_glm(response, spec, sample)

    def replace_options(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`. A new family resets a `link` or `theta` that it rejects."""
        return super().replace_options(reset_family_options(changes, self.link))

    def deserialize_result(self, record: schema.GlmFit, base_fields: BaseFields) -> GlmResult:
        """Return the result that was saved as `record`."""
        solution = deserialize_solution(record, base_fields["spec"])
        direction = record.separation_direction
        return GlmResult(
            **base_fields,
            solution=solution,
            covariance_options=self.covariance_options,
            robust_covariance=deserialize_robust_covariance(record, solution),
            response=deserialize_response(record.response, self.theta),
            residual_deviance=float(record.deviance),
            iteration_count=record.iteration_count,
            separated_terms=record.separated_terms,
            separation_direction=None if direction is None else decode_array(direction),
            statistics_cache={
                "null_deviance": float(record.null_deviance),
                "log_likelihood": float(record.log_likelihood),
            },
        )
