"""The options and the result of `glmer`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError, check_choice, check_count
from formreg.estimators.base import BaseFields, Estimator, FitResult
from formreg.estimators.glm.result import fit_glm
from formreg.estimators.mixed.records import (
    MixedFitRecord,
    collect_mixed_fields,
    deserialize_mixed_fields,
)
from formreg.estimators.mixed.result import MixedResult, learn_random_design
from formreg.estimators.response import LinkName, ResponseModel, reset_family_options
from formreg.serialization import schema
lazy from formreg.estimators.mixed.glmm.solver import solve_glmm

type MixedFamilyName = Literal["binomial", "poisson", "negative_binomial"]

_FAMILY_NAMES = ("binomial", "poisson", "negative_binomial")
# The variance of the latent error that each binomial link implies.
_LATENT_VARIANCE_BY_LINK = {"logit": math.pi**2 / 3, "probit": 1.0, "cloglog": math.pi**2 / 6}


class GeneralizedMixedOptionsRecord(schema.Options, kw_only=True):
    """The saved options of `glmer`."""

    family: str
    link: str | None
    theta: schema.Number | None
    quadrature_points: int


@dataclass(frozen=True, eq=False)
class GeneralizedMixedResult(MixedResult):
    """A generalised linear mixed model, fitted with the options in `estimator`."""

    estimator_name = "glmer"
    estimation_method = "maximum likelihood"
    estimates_dispersion = False

    estimator: GeneralizedMixedEstimator

    @property
    def estimates_shape(self) -> bool:
        """Whether this is a negative binomial fit that estimates theta."""
        return self.response.estimates_theta

    @property
    def quadrature_point_count(self) -> int:
        """The number of adaptive Gauss-Hermite points."""
        return int(self.estimator.quadrature_points)

    def refit(self, spec: DesignSpec, sample: Sample) -> GeneralizedMixedResult:
        """Fit `spec` to `sample` with the same options."""
        return self.estimator.fit(spec, sample)

    def refit_submodel(self, spec: DesignSpec, sample: Sample) -> GeneralizedMixedResult:
        """Fit `spec` without the Hessian that the standard errors need."""
        return self.estimator.fit(spec, sample, needs_covariance=False)

    def refit_by_maximum_likelihood(self) -> GeneralizedMixedResult:
        """Return this model, which is always fitted by maximum likelihood."""
        return self

    def evaluate_fixed_model(self) -> tuple[int, float]:
        """Return the count of shape parameters, and the log-likelihood, of the GLM."""
        sample = self.require_sample("testing the random terms")
        result = fit_glm(self.estimator.create_response(sample), self.spec, sample)
        return result.extra_parameter_count, result.log_likelihood

    def compute_residual_variance(self) -> float:
        """Return the latent variance of a binomial link, or the lognormal approximation for counts.

        The latter is Nakagawa, Johnson and Schielzeth's (2017), at the mean response.
        """
        if self.response.family.base_name == "binomial":
            return _LATENT_VARIANCE_BY_LINK.get(self.response.link.name, math.nan)
        if self.response.link.name != "log":
            return math.nan
        mean = self.response.compute_mean_response(self.require_sample())
        return math.log1p(1 / mean + 1 / (self.response.theta or math.inf))

    def list_problems(self) -> list[str]:
        """Return the messages on singular groupings, and on an infinite theta."""
        return [*super().list_problems(), *self.response.list_theta_problems()]

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the family and the method, and then those of every mixed model."""
        method = "the Laplace approximation"
        if self.quadrature_point_count > 1:
            method = f"adaptive Gauss-Hermite quadrature with {self.quadrature_point_count} points"
        return [
            f"Family: {self.response.name}, fitted by {method}",
            *self.response.format_theta_lines(),
            *super().format_summary_lines(),
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneralizedMixedEstimator(Estimator[GeneralizedMixedResult]):
    """A generalised linear mixed model, by maximum likelihood."""

    name = "glmer"
    accepted_formula_parts = frozenset({"random"})
    options_record = GeneralizedMixedOptionsRecord
    result_record = MixedFitRecord

    family: MixedFamilyName = field(metadata={"help": "The response's family."})
    link: LinkName | None = field(default=None, metadata={"help": "The link, if not R's default."})
    theta: float | None = field(
        default=None, metadata={"help": "A fixed theta for negative_binomial."}
    )
    quadrature_points: int = field(
        default=1,
        metadata={"help": "Adaptive quadrature points, for glmer; 1 is Laplace's method."},
    )

    def create_response(self, sample: Sample) -> ResponseModel:
        """Return the validated family and link, with the event level of `sample`."""
        if str(self.family) == "gaussian":
            raise OptionError("glmer does not take family='gaussian'. Use lmer.")
        check_choice("family, for glmer,", self.family, _FAMILY_NAMES)
        response = ResponseModel.from_names(self.family, self.link, self.theta)
        return response.resolve_event_level(sample)

    def fit(
        self, spec: DesignSpec, sample: Sample, needs_covariance: bool = True
    ) -> GeneralizedMixedResult:
        """Fit the fixed effects of `spec` and the random terms of its formula to `sample`."""
        check_count("quadrature_points", self.quadrature_points, 1)
        response = self.create_response(sample)
        random_design = learn_random_design(spec, sample, self.name, alternative="glm")
        estimates = solve_glmm(
            spec,
            random_design,
            sample,
            response,
            quadrature_points=int(self.quadrature_points),
            needs_covariance=needs_covariance,
        )
        base_fields = FitResult.get_base_fields(spec, sample)
        return GeneralizedMixedResult(
            **collect_mixed_fields(base_fields, random_design, estimates), estimator=self
        )

    def replace_options(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`. A new family resets a `link` or `theta` that it rejects."""
        return super().replace_options(reset_family_options(changes, self.link))

    def deserialize_result(
        self, record: MixedFitRecord, base_fields: BaseFields
    ) -> GeneralizedMixedResult:
        """Return the result that was saved as `record`."""
        mixed_fields = deserialize_mixed_fields(record, base_fields, self.theta)
        return GeneralizedMixedResult(**mixed_fields, estimator=self)
