"""The likelihood of each row given its linear predictor eta, and its derivatives.

A *loss* is a negative log-likelihood, up to a constant. All values include the prior weights. No
mean is clipped, because the derivatives must be those of the loss at every eta.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
import scipy
from numpy.polynomial.polynomial import polyval

from formreg.numerics.arrays import Array
from formreg.numerics.families.binomial_log_space import compute_log_probabilities

# exp(-eta) is finite above this, and the probability is 0 to machine precision below it.
_MIN_LOGIT = -300.0
# exp(eta) is finite below this. Above it, an event has no loss and a non-event an enormous one.
_MAX_CLOGLOG = 300.0
# A product of this many probabilities does not underflow if their logits are above this bound.
_PRODUCT_LENGTH, _MIN_PRODUCT_LOGIT = 16, -40.0
# Below this |x|, the derivative of log1p(x) / x cancels, and its Taylor series is exact to 1e-15.
_MAX_SERIES_ARGUMENT = 0.01
_LOG1P_RATIO_SLOPE_SERIES = np.array([(-1) ** k * k / (k + 1) for k in range(1, 9)])
# The odd coefficients of Stirling's series in 1 / z, which is exact to 1e-15 for z above 20.
_STIRLING_SERIES = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188])
_MAX_STIRLING_RECIPROCAL = 1 / 20


class DispersionSlopes(NamedTuple):
    """The derivatives of each row's values with respect to the dispersion, each of shape (n,)."""

    losses: Array
    scores: Array
    expected_weights: Array


class RowValues(ABC):
    """The likelihood of n rows at one linear predictor. Every array has shape (n,).

    `scores` is minus the derivative of the loss in eta, `observed_weights` is its second
    derivative, and `expected_weights` is the expectation of that: the working weight of IRLS.
    """

    scores: Array
    observed_weights: Array
    expected_weights: Array

    @abstractmethod
    def compute_losses(self) -> Array:
        """Return the loss of each row."""

    def compute_total_loss(self) -> float:
        """Return the sum of the losses."""
        return float(self.compute_losses().sum())

    @abstractmethod
    def compute_weight_slopes(self) -> Array:
        """Return the derivative of `expected_weights` with respect to eta, as a new array."""

    def compute_dispersion_slopes(self) -> DispersionSlopes | None:
        """Return the derivatives with respect to the dispersion, or None if it is not estimated."""
        return None


@dataclass(frozen=True, eq=False)
class RowLikelihood(ABC):
    """The response `y` and the prior `weights`, or None for ones, each of shape (n,)."""

    y: Array
    weights: Array | None

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the `dispersion` argument of the methods is used."""
        return False

    @property
    def is_convex(self) -> bool:
        """Whether the loss is convex in eta and any estimated dispersion."""
        return not self.estimates_dispersion

    @abstractmethod
    def evaluate_rows(self, eta: Array, dispersion: float) -> RowValues:
        """Return the values at the linear predictor `eta`. `dispersion` is 1 / theta."""

    @abstractmethod
    def compute_constant_loss(self, dispersion: float) -> tuple[float, float]:
        """Return the loss that does not depend on eta, and its derivative in `dispersion`.

        With it, the total loss is zero for the saturated binomial or Poisson model.
        """

    def apply_weights(self, values: Array) -> Array:
        """Return `values` times the prior weights."""
        return values if self.weights is None else values * self.weights


@dataclass(frozen=True, eq=False)
class BinomialLikelihood(RowLikelihood):
    """The binomial likelihood of the proportions `y`."""

    link_name: str

    @property
    @override
    def is_convex(self) -> bool:
        return self.link_name != "cauchit"

    @override
    def evaluate_rows(self, eta: Array, dispersion: float) -> RowValues:
        return _LogitValues(self, eta) if self.link_name == "logit" else _BinomialValues(self, eta)

    @override
    def compute_constant_loss(self, dispersion: float) -> tuple[float, float]:
        return -self._entropy, 0.0

    @cached_property
    def _entropy(self) -> float:
        """The loss of the saturated model."""
        is_interior = (self.y > 0) & (self.y < 1)
        y = self.y[is_interior]
        entropies = scipy.special.entr(y) + scipy.special.entr(1 - y)
        weights = 1.0 if self.weights is None else self.weights[is_interior]
        return float(np.sum(entropies * weights))


class _LogitValues(RowValues):
    """Binomial rows under the canonical link."""

    def __init__(self, likelihood: BinomialLikelihood, eta: Array) -> None:
        self._likelihood, self._eta = likelihood, eta
        self._min_eta = eta.min()
        self._clipped_eta = eta if self._min_eta > _MIN_LOGIT else np.maximum(eta, _MIN_LOGIT)
        odds = np.negative(self._clipped_eta)
        np.exp(odds, out=odds)
        mean = odds + 1
        self._mean = np.divide(1.0, mean, out=mean)
        self.scores = likelihood.apply_weights(likelihood.y - mean)
        odds *= mean
        odds *= mean
        self.observed_weights = self.expected_weights = likelihood.apply_weights(odds)

    @override
    def compute_losses(self) -> Array:
        losses = np.log(self._mean)
        losses += self._likelihood.y * self._eta
        return self._likelihood.apply_weights(np.subtract(self._clipped_eta, losses, out=losses))

    @override
    def compute_total_loss(self) -> float:
        if self._likelihood.weights is not None or not self._min_eta > _MIN_PRODUCT_LOGIT:
            return super().compute_total_loss()
        # The logarithm dominates the cost, so it is taken of products of probabilities.
        stop = len(self._mean) - len(self._mean) % _PRODUCT_LENGTH
        products = self._mean[:stop].reshape(_PRODUCT_LENGTH, -1).prod(axis=0)
        log_sum = np.log(products).sum() + np.log(self._mean[stop:]).sum()
        return float(self._eta.sum() - self._likelihood.y @ self._eta - log_sum)

    @override
    def compute_weight_slopes(self) -> Array:
        slopes: Array = self._mean * -2.0
        slopes += 1
        slopes *= self.expected_weights
        return slopes


class _BinomialValues(RowValues):
    """Binomial rows under the probit, cloglog or cauchit link, with probabilities p and q = 1 - p.

    The two hazards are p' / p and p' / q, and the density's log-slope is p'' / p'.
    """

    def __init__(self, likelihood: BinomialLikelihood, eta: Array) -> None:
        self._likelihood = likelihood
        self._log_p, self._log_q, log_density, log_slope = _evaluate_link(likelihood.link_name, eta)
        event_hazard = np.exp(log_density - self._log_p)
        nonevent_hazard = np.exp(log_density - self._log_q)
        self._event_log_slope = log_slope - event_hazard
        self._nonevent_log_slope = log_slope + nonevent_hazard
        event_scores = likelihood.y * event_hazard
        nonevent_scores = (1 - likelihood.y) * nonevent_hazard
        observed = nonevent_scores * self._nonevent_log_slope
        observed -= event_scores * self._event_log_slope
        self.scores = likelihood.apply_weights(event_scores - nonevent_scores)
        self.observed_weights = likelihood.apply_weights(observed)
        self.expected_weights = likelihood.apply_weights(event_hazard * nonevent_hazard)

    @override
    def compute_losses(self) -> Array:
        y = self._likelihood.y
        return self._likelihood.apply_weights((y - 1) * self._log_q - y * self._log_p)

    @override
    def compute_weight_slopes(self) -> Array:
        log_slopes = self._event_log_slope + self._nonevent_log_slope
        return np.asarray(self.expected_weights * log_slopes)


def _evaluate_link(link_name: str, eta: Array) -> tuple[Array, Array, Array, Array]:
    """Return log(p), log(1 - p), log(p') and p'' / p' at `eta`, for a non-canonical link."""
    if link_name == "cauchit":
        reciprocal = 1 / (1 + eta * eta)
        log_p, log_q = np.log(np.arctan2(1, np.array([-eta, eta])) / np.pi)
        return log_p, log_q, np.log(reciprocal / np.pi), -2 * eta * reciprocal
    if link_name == "probit":
        return *compute_log_probabilities(link_name, eta), -eta
    log_p, log_q, log_density = compute_log_probabilities(link_name, np.minimum(eta, _MAX_CLOGLOG))
    return log_p, log_q, log_density, 1 + log_q


@dataclass(frozen=True, eq=False)
class CountLikelihood(RowLikelihood):
    """The likelihood of counts with variance mean + dispersion * mean², under the log link.

    `fixed_dispersion` is 0 for the Poisson family, and None if the dispersion is estimated.
    """

    fixed_dispersion: float | None

    @property
    @override
    def estimates_dispersion(self) -> bool:
        return self.fixed_dispersion is None

    @cached_property
    def log_y(self) -> Array:
        """The logarithm of each count, or 0 for a count of 0."""
        return np.asarray(np.log(self.y + (self.y == 0)))

    @cached_property
    def _frequency_table(self) -> tuple[Array, Array]:
        """The distinct counts, and the sum of the prior weights of each."""
        counts, codes = np.unique(self.y, return_inverse=True)
        return counts, np.bincount(codes, self.weights)

    @override
    def evaluate_rows(self, eta: Array, dispersion: float) -> RowValues:
        if self.fixed_dispersion == 0:
            return _PoissonValues(self, eta)
        return _NegativeBinomialValues(self, eta, self.fixed_dispersion or dispersion)

    @override
    def compute_constant_loss(self, dispersion: float) -> tuple[float, float]:
        if self.fixed_dispersion == 0:
            return 0.0, 0.0
        # Stirling's formula cancels the log-gamma terms analytically as the dispersion tends to 0.
        dispersion = self.fixed_dispersion or dispersion
        counts, frequencies = self._frequency_table
        ratios = 1 / (1 + dispersion * counts)
        errors, slopes = _compute_stirling_error(dispersion * np.append(ratios, 1.0))
        losses = np.log1p(dispersion * counts) / 2 + (errors[-1] - errors[:-1])
        loss_slopes = counts * ratios / 2 + (slopes[-1] - slopes[:-1] * ratios * ratios)
        return float(frequencies @ losses), float(frequencies @ loss_slopes)


def _compute_stirling_error(reciprocal: Array) -> tuple[Array, Array]:
    """Return log(gamma(z)) minus Stirling's formula, and its derivative in `reciprocal` = 1 / z."""
    is_large = reciprocal < _MAX_STIRLING_RECIPROCAL
    squares = reciprocal * reciprocal
    series = reciprocal * polyval(squares, _STIRLING_SERIES)
    series_slope = polyval(squares, _STIRLING_SERIES * np.arange(1, 2 * len(_STIRLING_SERIES), 2))
    z = 1 / np.maximum(reciprocal, _MAX_STIRLING_RECIPROCAL)
    direct = scipy.special.gammaln(z) - (z - 0.5) * np.log(z) + z - math.log(2 * math.pi) / 2
    direct_slope = (np.log(z) - scipy.special.digamma(z)) * z * z - z / 2
    return np.where(is_large, series, direct), np.where(is_large, series_slope, direct_slope)


class _PoissonValues(RowValues):
    """Poisson rows."""

    def __init__(self, likelihood: CountLikelihood, eta: Array) -> None:
        self._likelihood, self._eta = likelihood, eta
        mean = np.exp(eta)
        self.scores = likelihood.apply_weights(likelihood.y - mean)
        self.observed_weights = self.expected_weights = likelihood.apply_weights(mean)

    @override
    def compute_losses(self) -> Array:
        log_ratios = self._likelihood.log_y - self._eta
        log_ratios *= self._likelihood.y
        return np.asarray(self._likelihood.apply_weights(log_ratios) - self.scores)

    @override
    def compute_weight_slopes(self) -> Array:
        return self.expected_weights.copy()


class _NegativeBinomialValues(RowValues):
    """Negative binomial rows, in a form that is accurate down to a `dispersion` of 0."""

    def __init__(self, likelihood: CountLikelihood, eta: Array, dispersion: float) -> None:
        self._likelihood, self._eta, self._dispersion = likelihood, eta, dispersion
        mean = np.exp(eta)
        self._residuals = likelihood.y - mean
        self._variance_ratios = 1 + dispersion * mean
        self._count_ratios = 1 + dispersion * likelihood.y
        self._unit_weights = mean / self._variance_ratios
        self.scores = likelihood.apply_weights(self._residuals / self._variance_ratios)
        self.expected_weights = likelihood.apply_weights(self._unit_weights)
        self.observed_weights = self.expected_weights * self._count_ratios / self._variance_ratios

    @cached_property
    def _log1p_ratio(self) -> tuple[Array, Array]:
        """The relative excess x of the variance ratio over the count ratio, and log1p(x) / x."""
        x = -self._dispersion * self._residuals / self._count_ratios
        return x, np.divide(np.log1p(x), x, out=np.ones(len(x)), where=x != 0)

    @override
    def compute_losses(self) -> Array:
        losses = self._likelihood.y * (self._likelihood.log_y - self._eta)
        losses -= self._residuals * self._log1p_ratio[1]
        return self._likelihood.apply_weights(losses)

    @override
    def compute_weight_slopes(self) -> Array:
        return np.asarray(self.expected_weights / self._variance_ratios)

    @override
    def compute_dispersion_slopes(self) -> DispersionSlopes | None:
        if not self._likelihood.estimates_dispersion:
            return None
        x, ratios = self._log1p_ratio
        slopes = (1 / (1 + x) - ratios) / x
        small = np.flatnonzero(np.abs(x) < _MAX_SERIES_ARGUMENT)
        slopes[small] = polyval(x[small], _LOG1P_RATIO_SLOPE_SERIES)
        slopes *= np.square(self._residuals / self._count_ratios)
        return DispersionSlopes(
            self._likelihood.apply_weights(slopes),
            -self.scores * self._unit_weights,
            -self.expected_weights * self._unit_weights,
        )
