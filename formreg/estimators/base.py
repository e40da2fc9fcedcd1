"""The two base classes of every estimator: its options, and its result.

An `Estimator` holds the options of one fitting function and turns a design and a sample into a
`FitResult`. What else a result can do is declared by the classes in `protocols.py`, which shared
code requests with `get_capability` or `require_capability`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from operator import add
from typing import Any, ClassVar, Literal, Self, TypedDict

import numpy as np

from formreg.data.metadata import FittedColumns
from formreg.design.frame import ModelFrame
from formreg.design.random_effects import RandomDesign
from formreg.design.sample import Sample
from formreg.design.sample_metadata import RowCounts
from formreg.design.spec import DesignSpec
from formreg.errors import DataError, OptionError, check_choice
from formreg.estimators.response import (
    GAUSSIAN_RESPONSE,
    RESIDUAL_KINDS,
    Observations,
    ResponseModel,
)
from formreg.formula.formula import Formula
from formreg.formula.parts import FormulaPart
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.serialization import schema
from formreg.tables.table import Table
lazy from formreg.design.extrapolation import warn_spline_extrapolation
lazy from formreg.estimators.resampling import BatchRefitter, ResamplingRules, ResponseSimulator
lazy from formreg.estimators.simulation import FamilySampler

type ResidualKind = Literal["deviance", "pearson", "response", "working"]

# The relative rounding error of a predicted value.
_PREDICTION_ROUNDING = 1e-14
# A deviance near zero is known only to the convergence tolerance of IRLS.
_IRLS_DEVIANCE_TOLERANCE = 1e-9


class BaseFields(TypedDict):
    """The constructor arguments that all results share."""

    spec: DesignSpec
    row_counts: RowCounts
    column_kinds: dict[str, str]
    sample: Sample | None


@dataclass(frozen=True, eq=False)
class FitResult(ABC):
    """A fitted model of the mean response.

    `column_kinds` maps each data column to the kind of its values, such as "numbers" or "text".
    `sample` is None for a model that was loaded without its data.
    """

    # Whether a row's weight is always its number of observations.
    has_frequency_weights: ClassVar[bool] = False

    spec: DesignSpec
    row_counts: RowCounts
    column_kinds: dict[str, str]
    sample: Sample | None
    response: ResponseModel = field(default=GAUSSIAN_RESPONSE, kw_only=True)

    @staticmethod
    def get_base_fields(spec: DesignSpec, sample: Sample) -> BaseFields:
        """Return the shared constructor arguments of a result for `spec` on `sample`."""
        metadata = sample.metadata
        return BaseFields(
            spec=spec,
            row_counts=metadata.row_counts,
            column_kinds=metadata.column_kinds,
            sample=sample,
        )

    @property
    @abstractmethod
    def estimator_name(self) -> str:
        """The name of the fitting function, for error messages."""

    @property
    @abstractmethod
    def deviance(self) -> float:
        """The deviance on the training rows: the weighted RSS, unless there is a GLM family."""

    @abstractmethod
    def predict_link(self, frame: ModelFrame) -> Array:
        """Return the linear predictor of the used rows of `frame`; NaN where not estimable."""

    @abstractmethod
    def predict_from_design(self, design: Array) -> Array:
        """Return the linear predictor, without offsets, for `design` of shape (rows, columns)."""

    @abstractmethod
    def format_summary_lines(self) -> list[str]:
        """Return the lines that the summary prints below the coefficients."""

    @abstractmethod
    def get_fit_statistics(self) -> dict[str, float]:
        """Return the statistics for the footer of `compare`, by row label."""

    @abstractmethod
    def serialize(self) -> dict[str, object]:
        """Return the fields of the estimator's `result_record` that `schema.Fit` lacks."""

    def list_problems(self) -> list[str]:
        """Return the caveats that every table of these estimates must carry."""
        return []

    def list_comparison_notes(self) -> list[str]:
        """Return what a table of the estimates must say about the method, unlike a summary."""
        return []

    def build_summary_tables(self) -> list[Table]:
        """Return any tables that the summary prints above the coefficients."""
        return []

    @property
    def prediction_random_design(self) -> RandomDesign | None:
        """The random effects whose variables `predict_link` reads, if there are any."""
        return None

    def check_prediction_frame(self, frame: ModelFrame) -> None:
        """Warn of new rows whose predictions extrapolate beyond the fit."""
        warn_spline_extrapolation(frame)

    def rebind(self, spec: DesignSpec, sample: Sample | None) -> Self:
        """Return this result on an equivalent `spec` and `sample`, with no other data."""
        return replace(self, spec=spec, sample=sample)

    @cached_property
    def without_sample(self) -> Self:
        """A copy without the rows, which a task can send to another process."""
        return replace(self, sample=None)

    @property
    def fitted_columns(self) -> FittedColumns:
        """How the fit interpreted each data column, which new data must follow."""
        return FittedColumns(self.spec.source_metadata.text_formats, self.column_kinds)

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return self.row_counts.used_count

    def count_observations(self, row_counts: RowCounts) -> float:
        """Return the sample size for BIC and the residual df, of a fit to `row_counts`."""
        return row_counts.total_weight if self.has_frequency_weights else row_counts.used_count

    @property
    def observation_count(self) -> int:
        """The number of rows used, or the rounded sum of their frequencies."""
        return round(self.count_observations(self.row_counts))

    @property
    def is_on_boundary(self) -> bool:
        """Whether a fitted mean is at an end of its range, which invalidates Wald inference."""
        return self.response.boundary_margin > 0

    def require_sample(self, purpose: str = "this") -> Sample:
        """Return the sample, or raise DataError naming `purpose` if it is absent or modified."""
        if self.sample is None:
            raise DataError(
                f"{purpose} needs the rows, and a saved model has none. Load it with "
                "fr.load(path, data=...)."
            )
        self.sample.check_unchanged()
        return self.sample

    def restrict_sample(self, sample: Sample) -> Sample:
        """Return the rows of `sample` that a refit of this model would use."""
        return sample

    def get_frame(self, purpose: str = "a result for each row") -> ModelFrame:
        """Return the model frame, or raise DataError naming `purpose` if it is not in memory."""
        return self.require_sample(purpose).require_frame(purpose)

    def get_observations(self, frame: ModelFrame) -> Observations:
        """Return the numeric response and the prior weights of every row of the frame's chunk."""
        return self.response.get_observations(frame)

    def invert_link(self, link_values: Array) -> Array:
        """Return the means that correspond to `link_values`."""
        if not self.response.has_family:
            return link_values
        with np.errstate(all="ignore"):
            return self.response.link.compute_mean(self.response.snap_to_boundary(link_values))

    def compute_link_values(self) -> Array:
        """Return the linear predictor of the training rows."""
        return self.predict_link(self.get_frame())

    def compute_fitted_values(self) -> Array:
        """Return the fitted means of the training rows."""
        return self.invert_link(self.compute_link_values())

    def compute_residuals(self, kind: ResidualKind) -> Array:
        """Return the residuals of the training rows."""
        check_choice("kind", kind, RESIDUAL_KINDS)
        frame = self.get_frame()
        observations, rows = self.get_observations(frame), frame.get_row_indexer()
        weights = 1.0 if observations.weights is None else observations.weights[rows]
        return self.response.compute_residuals(
            kind, observations.y[rows], self.compute_link_values(), weights
        )

    def compute_losses(self, frame: ModelFrame, link_values: Array) -> Array:
        """Return the weights, weighted squared errors and deviances: shape (3, used rows)."""
        observations, rows = self.get_observations(frame), frame.get_row_indexer()
        y, mean = observations.y[rows], self.invert_link(link_values)
        weights = np.ones(len(y)) if observations.weights is None else observations.weights[rows]
        with np.errstate(all="ignore"):
            deviances = squared_errors = weights * np.square(y - mean)
            if self.response.has_family:
                deviances = weights * self.response.compute_deviances(y, link_values, mean)
        return np.array([weights, squared_errors, deviances])

    def compute_frame_deviance(self, frame: ModelFrame) -> float:
        """Return the deviance of this model's predictions for the used rows of `frame`."""
        return float(self.compute_losses(frame, self.predict_link(frame))[2].sum())

    def compute_deviance(self, sample: Sample) -> float:
        """Return the deviance of this model's predictions for `sample`."""
        return float(sample.map_reduce(self.without_sample.compute_frame_deviance, add))

    def compute_deviance_tolerance(self, sample: Sample) -> float:
        """Return the absolute difference that numerical error allows in `compute_deviance`."""
        error_norm = self.compute_residual_tolerance(sample)
        rounding = error_norm * (error_norm + 2 * math.sqrt(abs(self.deviance)))
        return rounding + (_IRLS_DEVIANCE_TOLERANCE if self.response.has_family else 0.0)

    def compute_residual_tolerance(self, sample: Sample) -> float:
        """Return the norm of the residuals that rounding alone could produce on `sample`."""
        result = self.without_sample
        sum_of_squares = sample.map_reduce(
            lambda frame: result.compute_losses(frame, np.zeros(frame.row_count))[1].sum(), add
        )
        return _PREDICTION_ROUNDING * math.sqrt(sum_of_squares)

    def get_resampling_rules(self) -> ResamplingRules:
        """Return how the bootstrap may resample. By default, it draws independent rows."""
        return ResamplingRules()

    @property
    def has_finite_estimates(self) -> bool:
        """Whether the objective has an optimum, which it lacks under separation."""
        return True

    def list_selected_terms(self) -> Sequence[Term] | None:
        """Return the terms that the estimator itself selected, or None if it selects none."""
        return None

    def get_other_parameters(self) -> dict[str, float]:
        """Return the estimates that the bootstrap reports apart from the coefficients, by name."""
        return {}

    def estimate_dispersion(self) -> float:
        """Return the variance of an error of unit weight, divided by any variance function."""
        return float(np.square(self.compute_residuals("pearson")).mean())

    def create_response_simulator(self) -> ResponseSimulator:
        """Return a function that draws a response from the model; by default, row by row."""
        sampler = FamilySampler(self.response, self.get_frame(), self.estimate_dispersion())
        return partial(sampler.draw_response, self.compute_fitted_values())

    def create_batch_refitter(self, unit_codes: Array | None) -> BatchRefitter | None:
        """Return a faster equivalent of refitting to each bootstrap sample, if there is one.

        `unit_codes` numbers the cluster of each used row from 0, or is None if each row is a unit.
        """
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimator[Result: FitResult](ABC):
    """The options of one fitting function, apart from those that choose and weight rows.

    Each field is a keyword of the public function, with the same default. Its metadata has a
    "help" entry for the command line. `options_record` and `result_record` define the keys of a
    saved model. The pipeline refuses a formula with a part, such as random terms, that is not in
    `accepted_formula_parts`. A variant of a fitting function, for other parts, has the same `name`
    and fields, and its own `registry_key`.
    """

    name: ClassVar[str]
    registry_key: ClassVar[str | None] = None
    accepted_formula_parts: ClassVar[frozenset[FormulaPart]] = frozenset()
    # If False, `fit` calls `DesignSpec.check_column_limit` before it computes an R factor.
    always_factorizes_design: ClassVar[bool] = True
    options_record: ClassVar[type[schema.Options]]
    result_record: ClassVar[type[schema.Fit]]

    @abstractmethod
    def fit(self, spec: DesignSpec, sample: Sample) -> Result:
        """Validate the options, and fit the design `spec` to `sample`."""

    @abstractmethod
    def deserialize_result(self, record: Any, base_fields: BaseFields) -> Result:
        """Return the result that was saved as `record`, an instance of `result_record`."""

    @classmethod
    def get_registry_key(cls) -> str:
        """Return the key of this class in the registry and in saved models."""
        return cls.registry_key or cls.name

    @property
    def options(self) -> dict[str, Any]:
        """The value of each option, by keyword."""
        return {option.name: getattr(self, option.name) for option in fields(self)}

    def replace_options(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`. An override resets the options that they invalidate."""
        return replace(self, **changes)

    def restrict_sample(self, formula: Formula, sample: Sample) -> Sample:
        """Return the rows of `sample` from which the design is learned, and which `fit` uses."""
        return sample

    def adapt_to_training_fold(
        self, sample: Sample, needs_covariance: bool
    ) -> Estimator[FitResult]:
        """Return the estimator that cross-validation fits to a subset of `sample`.

        Unless `needs_covariance`, only the predictions of that fit are used.
        """
        return self


def get_capability[Capability: FitResult](
    result: FitResult, capability: type[Capability]
) -> Capability | None:
    """Return `result` if it implements `capability`, and None otherwise."""
    return result if isinstance(result, capability) else None


def require_capability[Capability: FitResult](
    result: FitResult, capability: type[Capability], operation: str, remedy: str = ""
) -> Capability:
    """Return `result` if it implements `capability`; else raise OptionError naming `operation`."""
    if (capable_result := get_capability(result, capability)) is None:
        raise OptionError(
            f"{operation} is not defined for a model from {result.estimator_name}. {remedy}".strip()
        )
    return capable_result
