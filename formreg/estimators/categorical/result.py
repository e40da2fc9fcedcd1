"""The result that `polr` and `multinom` share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Self

import numpy as np

from formreg.data.values import format_level
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import format_list
from formreg.estimators.base import BaseFields, FitResult
from formreg.estimators.categorical.levels import ResponseLevels
from formreg.estimators.protocols.outcomes import LevelValue, SupportsCategories
from formreg.estimators.r_factors import deserialize_solution, serialize_solution
from formreg.estimators.response import Observations
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.parallel import limit_blas_threads
from formreg.serialization import schema
from formreg.tables.number_format import format_column, format_number
lazy from formreg.estimators.categorical.failures import check_maximum, require_supremum
lazy from formreg.estimators.categorical.likelihood import CategoricalLikelihood
lazy from formreg.estimators.categorical.passes import WhitenedDesign
lazy from formreg.estimators.categorical.problem import CategoricalProblem
lazy from formreg.estimators.categorical.profile import compute_profile_limits
lazy from formreg.estimators.categorical.submodels import CategoricalSubmodelEvaluator
lazy from formreg.numerics.solvers.concave_newton import invert_information_factor
lazy from formreg.serialization.values import decode_array, encode_value

# A linear predictor whose mean variance exceeds this, for weights of mean 1, is not determined.
_MAX_PREDICTOR_VARIANCE = 1e5


class CategoricalFitRecord(schema.WaldFit):
    """The saved result of `polr` or `multinom`, with the fields of `CategoricalResult`."""

    levels: list[bool | int | float | str]
    level_weights: list[float]
    shifted_parameters: schema.Vector
    shifted_whitening: schema.Matrix
    deviance: float
    null_deviance: float


class CategoricalFields(BaseFields):
    """The constructor arguments of a `CategoricalResult`, other than `response`."""

    solution: LeastSquaresSolution
    levels: ResponseLevels
    shifted_parameters: Array
    shifted_whitening: Array
    residual_deviance: float
    null_deviance: float


@dataclass(frozen=True, eq=False)
class CategoricalResult(SupportsCategories):
    """A maximum-likelihood fit to a response with the given `levels`.

    Attributes
    ----------
    shifted_parameters : ndarray of shape (m,)
        The coefficients of the shifted columns in each of the likelihood's linear predictors,
        and then its thresholds.
    shifted_whitening : ndarray of shape (m, rank)
        A square root of their covariance.
    null_deviance
        The deviance of the model with only the constants and the offsets.
    """

    estimation_method = "maximum likelihood"

    levels: ResponseLevels
    shifted_parameters: Array
    shifted_whitening: Array
    residual_deviance: float
    null_deviance: float

    @property
    @abstractmethod
    def likelihood(self) -> CategoricalLikelihood:
        """The likelihood that the fit maximizes."""

    @abstractmethod
    def describe_model(self) -> str:
        """Return the summary's line that states the model."""

    @property
    def outcomes(self) -> Sequence[LevelValue]:
        """The levels of the response."""
        return self.levels.values

    @property
    def deviance(self) -> float:
        """Minus twice the log-likelihood."""
        return self.residual_deviance

    @property
    def log_likelihood(self) -> float:
        """The maximized log-likelihood."""
        return -self.residual_deviance / 2

    def get_observations(self, frame: ModelFrame) -> Observations:
        """Return the level index and the weight of every row of the frame's chunk."""
        return Observations(self.levels.read_codes(frame), frame.weights)

    def create_problem(self, purpose: str) -> tuple[CategoricalProblem, Array]:
        """Return this fit's problem and its maximizer, or raise DataError naming `purpose`."""
        design = WhitenedDesign(self.spec, self.solution, self.levels)
        problem = CategoricalProblem(self.likelihood, design, self.require_sample(purpose))
        return problem, problem.convert_to_whitened(self.shifted_parameters)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator of this likelihood on subsets of the columns of `spec`."""
        create_problem = partial(self._create_submodel_problem, spec, sample)
        return CategoricalSubmodelEvaluator(self.estimator_name, spec, create_problem, self.refit)

    def _create_submodel_problem(
        self, spec: DesignSpec, sample: Sample | None
    ) -> CategoricalProblem:
        """Return the problem of `spec` on `sample`, by default the training sample."""
        if spec is self.spec and sample is self.sample:
            return self.create_problem("refitting with other terms")[0]
        return self.build_problem(spec, self._resolve_sample(sample))

    @abstractmethod
    def build_problem(self, spec: DesignSpec, sample: Sample) -> CategoricalProblem:
        """Return the problem of the same estimator for `spec` on `sample`."""

    def refit(self, spec: DesignSpec, sample: Sample) -> Self:
        """Fit the same estimator to `spec` and `sample`."""
        fields = solve_problem(self.build_problem(spec, sample), self.estimator_name)
        return type(self)(**fields, response=self.response)

    def compute_profile_intervals(self, level: float) -> Array:
        """Return the limits of each coefficient at `level`, shape (coefficients, 2)."""
        problem, estimates = self.create_problem("a profile-likelihood interval")
        shifted = problem.convert_to_shifted(np.eye(len(estimates)))
        functions = self._select_parameters(self.arrange_by_equation(shifted))
        is_estimated = ~np.isnan(self.coefficients)
        limits = np.full((len(is_estimated), 2), np.nan)
        limits[is_estimated] = compute_profile_limits(
            problem, estimates, functions[np.flatnonzero(is_estimated)], level
        )
        return limits

    @abstractmethod
    def arrange_by_equation(self, shifted: Array) -> Array:
        """Convert `shifted`, whose m rows are those of `shifted_parameters`, to (k, p, ...)."""

    @cached_property
    def equation_coefficients(self) -> Array:
        """The coefficients of the shifted columns, shape (k, p)."""
        return self.arrange_by_equation(self.shifted_parameters)

    @cached_property
    def equation_whitening(self) -> Array:
        """The weights of `equation_coefficients` on the effects, shape (k, p, rank)."""
        return self.arrange_by_equation(self.shifted_whitening)

    def list_problems(self) -> list[str]:
        """Return a caveat that names the equations in which the likelihood is nearly flat."""
        solution = self.solution
        whitened = solution.kept_r @ self.equation_whitening[:, solution.kept_columns]
        is_flat = np.square(whitened).sum(axis=(1, 2)) > _MAX_PREDICTOR_VARIANCE * self.nobs
        if not (labels := list(map(format_level, compress(self.equation_labels, is_flat)))):
            return []
        return [
            f"the levels are almost separated at {format_list(labels)}, so the likelihood is "
            "nearly flat, and estimates with very large standard errors are not determined."
        ]

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the model, the deviances and the AIC."""
        null, residual = format_column([self.null_deviance, self.deviance], 5, "NaN")
        constant_count = self.equation_count * self.spec.formula.rhs.intercept
        null_df = self.df_resid + self.rank - constant_count
        return [
            self.describe_model(),
            f"    Null deviance: {null:>{len(residual)}} on {null_df} degrees of freedom",
            f"Residual deviance: {residual:>{len(null)}} on {self.df_resid} degrees of freedom",
            f"AIC: {format_number(self.aic, 5)}",
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the residual deviance."""
        return {"Deviance": self.deviance}

    def serialize(self) -> dict[str, object]:
        """Return the fields of `CategoricalFitRecord`."""
        return serialize_solution(self.solution) | {
            "levels": list(self.levels.values),
            "level_weights": list(self.levels.weights),
            "shifted_parameters": encode_value(self.shifted_parameters),
            "shifted_whitening": encode_value(self.shifted_whitening),
            "deviance": self.deviance,
            "null_deviance": self.null_deviance,
        }


def solve_problem(problem: CategoricalProblem, estimator_name: str) -> CategoricalFields:
    """Return the fields of the result that maximizes `problem`, or raise FitError."""
    design, spec, subspace = problem.design, problem.design.spec, problem.create_subspace()
    result = problem.maximize_likelihood(subspace)
    check_maximum(problem, result, estimator_name)
    null_deviance = design.levels.null_deviance
    if spec.formula.rhs.offsets or not spec.formula.rhs.intercept:
        constants = problem.create_subspace([0] if spec.formula.rhs.intercept else [])
        null_result = problem.maximize_likelihood(constants, needs_estimates=False)
        null_deviance = -2 * require_supremum(null_result, f"the null model of {estimator_name}")
    with limit_blas_threads(len(result.parameters)):
        whitening = subspace.basis @ invert_information_factor(result.information)
        shifted_whitening = problem.convert_to_shifted(whitening)
    return CategoricalFields(
        **FitResult.get_base_fields(spec, problem.sample),
        solution=design.solution,
        levels=design.levels,
        shifted_parameters=problem.convert_to_shifted(result.parameters),
        shifted_whitening=shifted_whitening,
        residual_deviance=-2 * result.log_likelihood,
        null_deviance=null_deviance,
    )


def deserialize_fields(record: CategoricalFitRecord, base_fields: BaseFields) -> CategoricalFields:
    """Return the fields of the result that was saved as `record`."""
    return CategoricalFields(
        **base_fields,
        solution=deserialize_solution(record, base_fields["spec"]),
        levels=ResponseLevels(tuple(record.levels), tuple(record.level_weights)),
        shifted_parameters=decode_array(record.shifted_parameters),
        shifted_whitening=decode_array(record.shifted_whitening),
        residual_deviance=record.deviance,
        null_deviance=record.null_deviance,
    )
