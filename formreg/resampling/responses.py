"""The residual, wild and parametric bootstraps, which keep the design and draw new responses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from formreg.data.values import MatrixColumn
from formreg.design.frame import ModelFrame, VariableValue
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsScores, SupportsWald
from formreg.estimators.resampling import BatchRefitter
from formreg.numerics.arrays import Array
from formreg.postestimation.diagnostics.influence import compute_leverage_complements
from formreg.resampling.frames import replace_response
from formreg.resampling.units import SamplingUnits

_RADEMACHER_MULTIPLIERS = np.array([-1.0, 1.0])
# With fewer units than this, signs give too few distinct samples, and Webb's six values are used.
_MIN_RADEMACHER_UNIT_COUNT = 12
_WEBB_MULTIPLIERS = np.outer(_RADEMACHER_MULTIPLIERS, np.sqrt([0.5, 1.0, 1.5])).ravel()


class ParametricResampler:
    """Simulates responses from `result` for the rows of `frame`. A draw is a response."""

    description = "simulating the response"

    def __init__(self, frame: ModelFrame, result: FitResult) -> None:
        self._frame = frame
        self._simulate_response = result.create_response_simulator()

    def draw_batch(self, generator: np.random.Generator, count: int) -> list[VariableValue]:
        """Return `count` draws."""
        return [self._simulate_response(generator) for _ in range(count)]

    def fit_batch(self, refitter: BatchRefitter, draws: Sequence[VariableValue]) -> Array:
        """Return the coefficients that `refitter` finds for `draws`."""
        return refitter.fit_responses(draws)

    def build_frame(self, draw: VariableValue) -> ModelFrame:
        """Return the model frame with the response `draw`."""
        return replace_response(self._frame, draw)


class _ErrorResampler(ABC):
    """Adds errors to the fitted values of `result`. A draw is a response, shaped as those are."""

    def __init__(self, frame: ModelFrame, result: FitResult) -> None:
        self._frame = frame
        self._fitted_values = result.compute_fitted_values()
        self._residuals = result.compute_residuals("response")

    @abstractmethod
    def _draw_errors(self, generator: np.random.Generator, count: int) -> Array:
        """Return a new array of `count` samples of errors, along its first axis."""

    def draw_batch(self, generator: np.random.Generator, count: int) -> Array:
        """Return `count` draws, along the first axis."""
        responses = self._draw_errors(generator, count)
        responses += self._fitted_values
        return responses

    def fit_batch(self, refitter: BatchRefitter, draws: Array) -> Array:
        """Return the coefficients that `refitter` finds for `draws`."""
        return refitter.fit_responses(draws)

    def build_frame(self, draw: Array) -> ModelFrame:
        """Return the model frame with the response `draw`."""
        assert self._frame.frame_spec.response is not None
        observed = self._frame.values[self._frame.frame_spec.response.key]
        if isinstance(observed, MatrixColumn):
            return replace_response(self._frame, MatrixColumn(draw, observed.suffixes))
        return replace_response(self._frame, draw)


class ResidualResampler(_ErrorResampler):
    """Draws errors from the standardized residuals, with replacement."""

    description = "resampling the residuals"

    def __init__(self, frame: ModelFrame, result: FitResult, is_centered: bool) -> None:
        super().__init__(frame, result)
        self._root_weights = None if frame.weights is None else np.sqrt(frame.weights)
        pool = self._residuals * _compute_residual_inflation(result)
        if self._root_weights is not None:
            pool *= self._root_weights
        # A row with leverage 1 has no information about the errors.
        pool = pool[..., ~np.isnan(np.atleast_2d(pool)[0])]
        self._pool = pool - pool.mean(axis=-1, keepdims=True) if is_centered else pool

    def _draw_errors(self, generator: np.random.Generator, count: int) -> Array:
        """Return a new array of `count` samples of errors, along its first axis."""
        indices = generator.integers(self._pool.shape[-1], size=(count, self._frame.row_count))
        errors = np.moveaxis(self._pool.take(indices, axis=-1), -2, 0)
        if self._root_weights is not None:
            errors /= self._root_weights
        return errors


class WildResampler(_ErrorResampler):
    """Multiplies the residuals of each of `units` by a variable of mean 0 and variance 1."""

    def __init__(self, frame: ModelFrame, result: FitResult, units: SamplingUnits) -> None:
        super().__init__(frame, result)
        self._clusters = clusters = units.clusters
        if clusters is None:
            self._unit_count, unit_name = frame.row_count, "row"
            self._residuals = self._residuals * np.nan_to_num(_compute_residual_inflation(result))
        else:
            self._unit_count, unit_name = clusters.unit_count, f"cluster of {units.cluster_label}"
            self._residuals = self._residuals * math.sqrt(self._unit_count / (self._unit_count - 1))
        has_few_units = self._unit_count < _MIN_RADEMACHER_UNIT_COUNT
        self._multipliers = _WEBB_MULTIPLIERS if has_few_units else _RADEMACHER_MULTIPLIERS
        kind = "Webb" if has_few_units else "Rademacher"
        self.description = f"with a {kind} multiplier for each {unit_name}"

    def _draw_errors(self, generator: np.random.Generator, count: int) -> Array:
        """Return a new array of `count` samples of errors, along its first axis."""
        indices = generator.integers(len(self._multipliers), size=(count, self._unit_count))
        multipliers = self._multipliers.take(indices)
        if self._clusters is not None:
            multipliers = multipliers.take(self._clusters.codes, axis=1)
        if self._residuals.ndim > 1:
            return np.asarray(multipliers[:, None] * self._residuals)
        return np.asarray(np.multiply(multipliers, self._residuals, out=multipliers))


def _compute_residual_inflation(result: FitResult) -> Array | float:
    """Return the factor that gives the residuals of `result` the variance of the errors.

    For ordinary least squares it is 1 / sqrt(1 - leverage), and NaN where the leverage is 1.
    """
    score_result, formula = get_capability(result, SupportsScores), result.spec.formula
    if score_result and not (formula.absorbed_terms or formula.instrument_terms):
        return np.asarray(compute_leverage_complements(score_result) ** -0.5)
    if wald_result := get_capability(result, SupportsWald):
        return math.sqrt(result.nobs / wald_result.df_resid)
    mean_square = FitResult.estimate_dispersion(result)
    return math.sqrt(result.estimate_dispersion() / mean_square) if mean_square else 1.0
