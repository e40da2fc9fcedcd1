"""The result classes that penalized and principal-components regressions share."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.predictor import BoundPredictor, LinearPredictor
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.protocols import SupportsCoefficients
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.tuning.folds import FoldOptions
from formreg.estimators.tuning.result import TunedResult
from formreg.numerics.arrays import Array
lazy from formreg.estimators.resampling import ResamplingRules, get_family_rules
lazy from formreg.serialization.values import encode_value


@dataclass(frozen=True, eq=False)
class RegularizedResult(TunedResult, SupportsCoefficients):
    """A tuned fit with a linear predictor but no coefficient covariance."""

    predictor: LinearPredictor
    training_deviance: float

    @property
    def deviance(self) -> float:
        """The deviance on the training rows, without the penalty."""
        return self.training_deviance

    def predict_link(self, frame: ModelFrame) -> Array:
        """Return the linear predictor for the used rows of `frame`."""
        bound_predictor = BoundPredictor(self.predictor, frame)
        return bound_predictor.matrix.concatenate_blocks(bound_predictor.evaluate_block)

    def predict_from_design(self, design: Array) -> Array:
        """Return the linear predictor, without offsets, for `design` (row_count, column_count)."""
        predictor = self.predictor
        return np.asarray((design - predictor.shift) @ predictor.coefficients + predictor.constant)

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the methods that the family allows."""
        return get_family_rules(self.response, self.get_frame())

    def unshift_coefficients(self, shifted_coefficients: Array) -> Array:
        """Convert coefficients of the shifted columns, shape (..., column_count), to the original.

        Only the intercept changes.
        """
        coefficients = shifted_coefficients.copy()
        if self.spec.formula.rhs.intercept:
            predictor = self.predictor
            coefficients[..., 0] += predictor.constant - shifted_coefficients @ predictor.shift
        return coefficients

    @cached_property
    def coefficients(self) -> Array:
        """The coefficients of the design columns in their original units."""
        return self.unshift_coefficients(self.predictor.coefficients)

    def rebind(self, spec: DesignSpec, sample: Sample | None) -> Self:
        """Return this result, and its predictor, on an equivalent `spec` and `sample`."""
        return replace(super().rebind(spec, sample), predictor=replace(self.predictor, spec=spec))

    def serialize(self) -> dict[str, object]:
        """Return the fields of `schema.RegularizedFit`."""
        return super().serialize() | {
            "shift": encode_value(self.predictor.shift),
            "coefficients": encode_value(self.predictor.coefficients),
            "constant": encode_value(self.predictor.constant),
        }


@dataclass(frozen=True, eq=False)
class CoefficientPath:
    """The solutions at decreasing `penalties`.

    `shifted_coefficients` has shape (len(penalties), column_count).
    """

    penalties: Array
    shifted_coefficients: Array


class PathCurves(NamedTuple):
    """The `values`, shape (penalty_count, len(labels)), and the axis `title` of a path plot."""

    labels: list[str]
    values: Array
    title: str


@dataclass(frozen=True, eq=False)
class PenalizedResult(RegularizedResult):
    """A fit at the penalty `parameter_value`, on a path of solutions."""

    options: PenaltyOptions

    @property
    @abstractmethod
    def path(self) -> CoefficientPath:
        """The solutions on the grid of penalties."""

    @abstractmethod
    def compute_path_curves(self) -> PathCurves:
        """Return the size of each penalized effect along `path`."""

    @property
    def parameter_title(self) -> str:
        """The tuning parameter's name in tables and plots."""
        return "Penalty"

    def rebind(self, spec: DesignSpec, sample: Sample | None) -> Self:
        """Return this result without its folds, whose labels may cover rows that it omits."""
        options = replace(self.options, folds=FoldOptions(None))
        return replace(super().rebind(spec, sample), options=options)

    def _count_nonzero(self, coefficients: Array) -> Array:
        """Count the nonzero `coefficients` along the last axis, without the intercept."""
        first_penalized = int(self.spec.formula.rhs.intercept)
        return np.asarray(np.count_nonzero(coefficients[..., first_penalized:], axis=-1))

    def _compute_extra_curve_columns(self) -> dict[str, Array]:
        """Compute the number of nonzero coefficients at each penalty."""
        return {"nonzero": self._count_nonzero(self.path.shifted_coefficients)}

    def iter_summary_notes(self) -> Iterator[str]:
        """Yield a note if the grid of penalties may be too short."""
        curve = self.validation_curve
        if curve and 0 < curve.selected_index == len(curve.parameter_values) - 1:
            yield "The smallest penalty in the grid was selected, so a smaller one may be better."
