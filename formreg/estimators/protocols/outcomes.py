"""Results that predict several outcomes from one design: several responses, or several levels.

Shapes count K outcomes, k equations, p design columns, q free parameters and n rows. A *stacked*
function has k * p weights on the equations' coefficients, with the equation varying slowest.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from formreg.design.frame import ModelFrame, VariableValue
from formreg.design.predictor import LinearPredictor
from formreg.errors import check_choice
from formreg.estimators.base import ResidualKind
from formreg.estimators.coefficient_labels import CoefficientLabels
from formreg.estimators.protocols.likelihood import SupportsLikelihood
from formreg.estimators.protocols.wald import ContrastEstimates
from formreg.estimators.simulation import take_value_rows
from formreg.numerics.arrays import Array
lazy from formreg.estimators.resampling import ResamplingRules, ResponseSimulator

# Replaces a probability that underflowed to 0, so that its logarithm is finite.
_MIN_PROBABILITY = 1e-300

# The label of an outcome: a level of a categorical response, or the name of a response.
type LevelValue = bool | int | float | str


class SupportsOutcomes(SupportsLikelihood):
    """A result whose K means are a function of k linear predictors, which are its *equations*.

    `solution` describes only the design: its shift, its rank and its estimable functions. Linear
    predictors have shape (k, n), and fitted values and residuals have shape (K, n).

    If `shares_slopes`, the equations differ only in their intercepts. The coefficients are then
    the slopes, and minus the intercepts are extra parameters, named by `equation_labels`.
    """

    shares_slopes: ClassVar[bool] = False

    @property
    @abstractmethod
    def outcomes(self) -> Sequence[LevelValue]:
        """The K names of the responses, or levels of the response."""

    @property
    @abstractmethod
    def equation_labels(self) -> Sequence[LevelValue]:
        """The k labels of the equations."""

    @property
    @abstractmethod
    def equation_coefficients(self) -> Array:
        """The coefficients of the shifted columns, shape (k, p), with 0 for an aliased column."""

    @property
    @abstractmethod
    def equation_whitening(self) -> Array:
        """The weights of `equation_coefficients` on the effects, shape (k, p, q).

        `covariance` is that of the effects.
        """

    @abstractmethod
    def invert_link(self, link_values: Array) -> Array:
        """Return the means, shape (K, n), for `link_values` of shape (k, n)."""

    @abstractmethod
    def compute_mean_jacobian(self, link_values: Array) -> Array:
        """Return the derivatives of the means in `link_values`, shape (K, k, n)."""

    @property
    def equation_count(self) -> int:
        """The number of equations."""
        return len(self.equation_labels)

    @property
    def hides_intercept(self) -> bool:
        """Whether thresholds absorb the intercept."""
        return self.shares_slopes

    @cached_property
    def coefficient_labels(self) -> CoefficientLabels:
        """The design column and the equation of each coefficient."""
        if self.shares_slopes:
            return super().coefficient_labels
        return CoefficientLabels.from_outcomes(self.spec, self.equation_labels)

    @property
    def extra_parameter_names(self) -> list[str]:
        """The names of the thresholds, if the equations share their slopes."""
        return list(map(str, self.equation_labels)) if self.shares_slopes else []

    def _select_parameters(self, shifted: Array) -> Array:
        """Convert `shifted`, of shape (k, p, ...), to a row for each parameter."""
        unshifted = np.array(list(map(self.solution.convert_to_unshifted, shifted)))
        if self.shares_slopes:
            return np.concatenate([unshifted[0, 1:], -unshifted[:, 0]])
        return unshifted.reshape(math.prod(shifted.shape[:2]), *shifted.shape[2:])

    @cached_property
    def parameters(self) -> Array:
        """The coefficients, with NaN for an aliased column, and then the extra parameters."""
        parameters = self._select_parameters(self.equation_coefficients)
        is_aliased = np.isin(self.coefficient_labels.columns, self.solution.aliased_columns)
        parameters[np.flatnonzero(is_aliased)] = np.nan
        return parameters

    @cached_property
    def whitened_parameters(self) -> Array:
        """The weights of each of `parameters` on the effects: shape (parameters, q)."""
        return self._select_parameters(self.equation_whitening)

    @cached_property
    def coefficients(self) -> Array:
        """One estimate for each of `coefficient_labels`; NaN for an aliased column."""
        return self.parameters[: len(self.coefficient_labels.names)]

    @cached_property
    def whitened_coefficients(self) -> Array:
        """The weights of each coefficient on the effects: shape (coefficients, q)."""
        return self.whitened_parameters[: len(self.coefficients)]

    def estimate_shifted_functions(self, functions: Array) -> ContrastEstimates:
        """Estimate the stacked `functions`, of shape (count, k * p), of the shifted columns."""
        equation_count, column_count, effect_count = self.equation_whitening.shape
        by_equation = functions.reshape(len(functions) * equation_count, column_count)
        return ContrastEstimates(
            functions @ self.equation_coefficients.ravel(),
            functions @ self.equation_whitening.reshape(functions.shape[1], effect_count),
            self.solution.is_estimable(by_equation).reshape(-1, equation_count).all(axis=1),
        )

    def estimate_contrasts(self, functions: Array) -> ContrastEstimates:
        """Estimate the stacked `functions`, of shape (count, k * p)."""
        shape = (len(functions) * self.equation_count, self.spec.column_count)
        shifted_functions = self.solution.shift_linear_functions(functions.reshape(shape))[0]
        return self.estimate_shifted_functions(shifted_functions.reshape(functions.shape))

    def estimate_parameter_functions(self, functions: Array) -> ContrastEstimates:
        """Estimate the linear `functions` of `parameters`, of shape (count, parameters)."""
        if not self.shares_slopes:
            return self.estimate_contrasts(functions)
        slope_count = self.spec.column_count - 1
        stacked = np.zeros((len(functions), self.equation_count, slope_count + 1))
        stacked[:, 0, 1:] = functions[:, :slope_count]
        stacked[:, :, 0] = -functions[:, slope_count:]
        return self.estimate_contrasts(stacked.reshape(len(functions), -1))

    @cached_property
    def predictor(self) -> LinearPredictor:
        """The k linear predictors, in shifted columns."""
        return LinearPredictor(self.spec, self.solution.shift, self.equation_coefficients.T, 0.0)

    def predict_from_design(self, design: Array) -> Array:
        """Return the linear predictors, without offsets, for `design`; NaN where not estimable."""
        shifted_design = self.solution.shift_linear_functions(design)[0]
        link_values = self.equation_coefficients @ shifted_design.T
        return np.where(self.solution.is_estimable(shifted_design), link_values, np.nan)

    def get_other_parameters(self) -> dict[str, float]:
        """Return the thresholds, if the equations share their slopes."""
        values = self.parameters[len(self.coefficients) :].tolist()
        return dict(zip(self.extra_parameter_names, values, strict=True))


class SupportsCategories(SupportsOutcomes):
    """A result for a categorical response, whose means are the probabilities of its levels.

    `get_observations` returns each row's index in `outcomes`. Weights are frequencies.
    """

    has_frequency_weights = True
    has_common_scale = False
    estimates_dispersion = False
    scale = 1.0

    @property
    def rank(self) -> int:
        """The number of free parameters."""
        if self.shares_slopes:
            return self.solution.rank + self.equation_count - 1
        return self.solution.rank * self.equation_count

    @property
    def df_null(self) -> int:
        """The residual degrees of freedom of the constants alone, if the columns span one."""
        constant_count = 0 if self.constant_coordinates is None else self.equation_count
        return self.df_resid + self.rank - constant_count

    def convert_to_design_ranks(self, ranks: Array) -> Array:
        """Return the rank of the design of each submodel, given its number of parameters."""
        count = self.equation_count
        return ranks - (count - 1) if self.shares_slopes else ranks // count

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the case method and, if each row is one observation, the parametric method."""
        if self.row_counts.is_weighted:
            return ResamplingRules(has_frequency_weights=True)
        return ResamplingRules(("case", "parametric"))

    def create_response_simulator(self) -> ResponseSimulator:
        """Return a function that draws a level for each row, with the fitted probabilities."""
        frame = self.get_frame()
        assert frame.frame_spec.response is not None
        observed = frame.values[frame.frame_spec.response.key]
        row_by_level = frame.used_indices[self._read_indicators(frame)[0].argmax(axis=1)]
        cumulative = self.compute_fitted_values()[:-1].cumsum(axis=0)

        def simulate_response(generator: np.random.Generator) -> VariableValue:
            levels = (generator.random(frame.row_count) > cumulative).sum(axis=0)
            return take_value_rows(observed, row_by_level[levels])

        return simulate_response

    def _read_indicators(self, frame: ModelFrame) -> tuple[Array, Array]:
        """Return the indicators of the levels, shape (K, n), and the weights of the used rows."""
        observations, rows = self.get_observations(frame), frame.get_row_indexer()
        indicators = observations.y[rows] == np.arange(len(self.outcomes))[:, None]
        if observations.weights is None:
            return indicators, np.ones(frame.row_count)
        return indicators, observations.weights[rows]

    def compute_residuals(self, kind: ResidualKind) -> Array:
        """Return the residuals of the indicators, shape (K, n).

        The squares of the Pearson and deviance residuals sum to those two statistics.
        """
        kinds = ("deviance", "pearson", "response")
        check_choice(f"kind, for a model from {self.estimator_name},", kind, kinds)
        indicators, weights = self._read_indicators(self.get_frame())
        probabilities = self.compute_fitted_values()
        residuals: Array = indicators - probabilities
        if kind == "response":
            return residuals
        probabilities = np.maximum(probabilities, _MIN_PROBABILITY)
        if kind == "pearson":
            return np.asarray(residuals * np.sqrt(weights) / np.sqrt(probabilities))
        half_deviances = np.where(indicators, -np.log(probabilities), 0.0) - residuals
        magnitudes = np.sqrt(2 * weights * np.maximum(half_deviances, 0.0))
        return np.asarray(np.copysign(magnitudes, residuals))

    def compute_losses(self, frame: ModelFrame, link_values: Array) -> Array:
        """Return the weights, weighted Brier scores and deviances: shape (3, n)."""
        indicators, weights = self._read_indicators(frame)
        probabilities = self.invert_link(link_values)
        observed = np.maximum((probabilities * indicators).sum(axis=0), _MIN_PROBABILITY)
        brier_scores = np.square(indicators - probabilities).sum(axis=0)
        return np.array([weights, weights * brier_scores, -2 * weights * np.log(observed)])
