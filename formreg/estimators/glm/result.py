"""The result of fitting a generalised linear model."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import format_list
from formreg.estimators.base import FitResult, ResidualKind
from formreg.estimators.covariance.estimator import serialize_robust_covariance
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.protocols import ScoreRows, SupportsScores
from formreg.estimators.r_factors import serialize_solution
from formreg.estimators.response import ResponseModel, serialize_response
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import NegativeBinomial
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.tables.number_format import format_column, format_number
lazy from formreg.estimators.batch_refitting import GlmRefitter, can_refit_in_batches
lazy from formreg.estimators.glm.irls_problem import IrlsProblem
lazy from formreg.estimators.glm.separation import find_separating_terms, find_separation_direction
lazy from formreg.estimators.glm.submodels import GlmSubmodelEvaluator
lazy from formreg.estimators.glm.theta import fit_coefficients, maximize_likelihood
lazy from formreg.estimators.resampling import BatchRefitter, ResamplingRules, get_family_rules
lazy from formreg.serialization.values import encode_value


class GlmScoreRows(ScoreRows):
    """A GLM result on the rows of one frame."""

    def evaluate_block(self, block: DesignBlock) -> Array:
        """Return the linear predictor, with values within the margin of a bound set to it."""
        return self.result.response.snap_to_boundary(super().evaluate_block(block))

    def _get_response_and_weights(self, block: DesignBlock) -> tuple[Array, Array | float]:
        """Return the block's numeric response and prior weights."""
        observations = self.result.get_observations(self.frame)
        y = self.take_block_rows(observations.y, block)
        if observations.weights is None:
            return y, 1.0
        return y, self.take_block_rows(observations.weights, block)

    def compute_working_values(self, block: DesignBlock) -> tuple[Array, Array]:
        """Return the working residuals and the working weights of IRLS."""
        eta = self.evaluate_block(block)
        y, prior_weights = self._get_response_and_weights(block)
        mean = self.result.invert_link(eta)
        residuals, unit_weights = self.result.response.compute_working_values(y, eta, mean)
        return residuals, prior_weights * unit_weights

    def compute_residuals(self, block: DesignBlock, kind: ResidualKind) -> Array:
        """Return the block's residuals of the given `kind`."""
        y, weights = self._get_response_and_weights(block)
        return self.result.response.compute_residuals(kind, y, self.evaluate_block(block), weights)


@dataclass(frozen=True, eq=False)
class GlmResult(SupportsScores):
    """A GLM fitted by maximum likelihood. `solution` is that of the last IRLS iteration.

    Under separation, the likelihood increases without bound along `separation_direction`, a
    vector of shifted coefficients, and `separated_terms` names the terms responsible.
    `non_integer_count` is a response value that is not an integer, if the family expects counts.
    """

    estimator_name = "glm"
    estimation_method = "maximum likelihood"

    residual_deviance: float
    iteration_count: int
    separated_terms: tuple[str, ...]
    separation_direction: Array | None = None
    non_integer_count: float | None = None
    # Statistics that cost a pass over the rows. Unlike cached properties, they survive `replace`.
    statistics_cache: dict[str, float] = field(default_factory=dict)

    def refit(self, spec: DesignSpec, sample: Sample) -> GlmResult:
        """Fit the same family and link to `spec` and `sample`, with the classical covariance."""
        return fit_glm(self.response, spec, sample)

    def create_irls_problem(self, purpose: str) -> IrlsProblem:
        """Return this model's IRLS problem, or raise DataError naming `purpose` without rows."""
        sample = self.require_sample(purpose)
        return IrlsProblem(self.response, self.spec, sample, self.solution.shift)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that fits neighbouring submodels in batches."""
        sample = self._resolve_sample(sample)
        if not spec.formula.rhs.intercept:
            # Shifting the columns requires a constant, which a submodel may lack.
            no_shift = np.zeros(spec.column_count)
            return GlmSubmodelEvaluator(IrlsProblem(self.response, spec, sample, no_shift))
        if spec is self.spec and sample is self.sample:
            start = None if self.separated_terms else self.solution.shifted_coefficients
            return GlmSubmodelEvaluator(self.create_irls_problem(""), start)
        return GlmSubmodelEvaluator(IrlsProblem.from_sample(self.response, spec, sample))

    def bind_frame(self, frame: ModelFrame) -> GlmScoreRows:
        """Return a view of this result on the rows of `frame`."""
        return GlmScoreRows(self, frame)

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the methods that the family allows."""
        return get_family_rules(self.response, self.get_frame())

    @property
    def has_finite_estimates(self) -> bool:
        """Whether there is no separation."""
        return not self.separated_terms

    def get_other_parameters(self) -> dict[str, float]:
        """Return a negative binomial theta, if it is estimated."""
        return self.response.get_estimated_shape()

    def create_batch_refitter(self, unit_codes: Array | None) -> BatchRefitter | None:
        """Return a refitter by Fisher scoring, unless there are bounds or a theta to estimate."""
        is_regular = not (self.response.predictor_bounds or self.estimates_shape)
        return GlmRefitter(self, unit_codes) if is_regular and can_refit_in_batches(self) else None

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance of the effects; NaN if the estimate is on the boundary."""
        covariance = super().covariance
        return replace(covariance, scale=math.nan) if self.is_on_boundary else covariance

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the family has a dispersion parameter."""
        return self.response.family.estimates_dispersion

    @property
    def estimates_shape(self) -> bool:
        """Whether this is a negative binomial fit that estimates theta."""
        return self.response.estimates_theta

    def keep_shape_fixed(self) -> GlmResult:
        """Return a result whose submodels use this model's theta."""
        if not isinstance(family := self.response.family, NegativeBinomial):
            return self
        family = replace(family, is_theta_shared=True)
        return replace(self, response=replace(self.response, family=family))

    @property
    def deviance(self) -> float:
        """The residual deviance."""
        return self.residual_deviance

    @property
    def scale(self) -> float:
        """The square root of Pearson's estimate of the dispersion, or 1 if that is known."""
        if not self.estimates_dispersion:
            return 1.0
        return self.root_mean_square_residual

    @property
    def log_likelihood(self) -> float:
        """The maximized log-likelihood; NaN for a quasi family."""
        if "log_likelihood" not in self.statistics_cache:
            totals = self.response.compute_totals(self.require_sample())
            with np.errstate(all="ignore"):
                value = self.response.family.compute_log_likelihood(np.array(self.deviance), totals)
            self.statistics_cache["log_likelihood"] = float(value)
        return self.statistics_cache["log_likelihood"]

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with only the intercept, if any, and the offsets."""
        if "null_deviance" not in self.statistics_cache:
            spec = self.spec.replace_terms([])
            no_shift = np.zeros(spec.column_count)
            problem = IrlsProblem(self.response, spec, self.require_sample(), no_shift)
            if self.response.predictor_bounds and spec.column_count:
                deviance = fit_coefficients(problem)[1].deviance
            else:
                deviance = float(problem.compute_deviance(problem.fit_null_coefficients()))
            self.statistics_cache["null_deviance"] = deviance
        return self.statistics_cache["null_deviance"]

    def list_problems(self) -> list[str]:
        """Return a message for separation, a boundary estimate, or an infinite theta."""
        problems = []
        if self.separated_terms:
            problems.append(
                f"separation by {format_list(self.separated_terms)}: some outcomes are predicted "
                "perfectly, so the likelihood has no maximum, and those estimates, standard errors "
                "and Wald tests are invalid. Use drop1() or confint(), merge levels, or fit with "
                "ridge()."
            )
        if self.is_on_boundary:
            problems.append(
                "the maximum of the likelihood is on the boundary of the mean's range, so Wald "
                "standard errors, intervals and tests are NaN. Without vcov= or cluster=, "
                "confint() and drop1() use the likelihood instead. "
                f"link={self.response.family.link_names[0]!r} has no boundary."
            )
        return [*problems, *self.response.list_theta_problems()]

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the family, the deviances, the AIC and the iteration count."""
        dispersion = "taken to be 1"
        if self.estimates_dispersion:
            dispersion = f"estimated as {format_number(self.dispersion)}"
        lines = [f"Family: {self.response.name}, with dispersion {dispersion}"]
        lines += self.response.format_theta_lines()
        null, residual = format_column([self.null_deviance, self.deviance], 5, "NaN")
        # As in R, the null model has a constant only if the formula has an intercept.
        null_df = self.nobs - self.spec.formula.rhs.intercept
        return [
            *lines,
            f"    Null deviance: {null:>{len(residual)}} on {null_df} degrees of freedom",
            f"Residual deviance: {residual:>{len(null)}} on {self.df_resid} degrees of freedom",
            f"AIC: {format_number(self.aic, 5).replace('NaN', 'NA')}",
            f"Number of Fisher scoring iterations: {self.iteration_count}",
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the residual deviance."""
        return {"Deviance": self.deviance}

    def serialize(self) -> dict[str, object]:
        """Return the last R factor, the response model, and the statistics that need rows."""
        return {
            **serialize_solution(self.solution),
            **serialize_robust_covariance(self),
            "response": serialize_response(self.response),
            "deviance": encode_value(self.deviance),
            "null_deviance": encode_value(self.null_deviance),
            "log_likelihood": encode_value(self.log_likelihood),
            "iteration_count": self.iteration_count,
            "separated_terms": self.separated_terms,
            "separation_direction": encode_value(self.separation_direction),
        }


def fit_glm(response: ResponseModel, spec: DesignSpec, sample: Sample) -> GlmResult:
    """Maximize the likelihood of `spec` on `sample`, and diagnose separation if IRLS diverges."""
    problem, irls_result = maximize_likelihood(IrlsProblem.from_sample(response, spec, sample))
    direction = None
    if irls_result.status == "diverged":
        direction = find_separation_direction(problem, irls_result.step)
    return GlmResult(
        **FitResult.get_base_fields(spec, sample),
        solution=LeastSquaresSolution(irls_result.approximation.r_factor, spec.resolution),
        response=problem.response_model,
        residual_deviance=irls_result.deviance,
        iteration_count=irls_result.iteration_count + 1,
        separated_terms=() if direction is None else find_separating_terms(problem, direction),
        separation_direction=direction,
        non_integer_count=problem.non_integer_count,
    )
