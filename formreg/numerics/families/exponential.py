"""The response distributions of generalised linear models.

Methods work elementwise: `y`, `mean`, `weights` and `trials` have shape (n,), or broadcast.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
import scipy

from formreg.numerics.arrays import Array

# Replaces y = 0 inside a logarithm, so that y log(y) is 0 and not NaN.
_MIN_LOG_ARGUMENT = 1e-300


@dataclass(frozen=True)
class LikelihoodTotals:
    """The sums over rows that, with the deviance, determine the log-likelihood.

    `constant` is the sum of `Family.compute_log_likelihood_constant`.
    """

    row_count: int
    weight_sum: float
    log_weight_sum: float
    constant: float


@dataclass(frozen=True)
class Family:
    """The Gaussian family, and the base class of the others.

    A `quasi` family has a dispersion parameter and no likelihood.
    """

    quasi: bool = False

    base_name: ClassVar[str] = "gaussian"
    # The supported links, with the default first.
    link_names: ClassVar[tuple[str, ...]] = ("identity", "log", "inverse")
    # The open range of the mean. The response of a discrete family may equal a bound.
    mean_bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    is_discrete: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The value of the `family` option, such as "quasipoisson"."""
        return f"quasi{self.base_name}" if self.quasi else self.base_name

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the dispersion is estimated, and not fixed at 1."""
        return self.quasi or not self.is_discrete

    @property
    def has_free_shape(self) -> bool:
        """Whether each fit estimates a parameter of the variance function."""
        return False

    def compute_variance(self, mean: Array) -> Array:
        """Return the variance function V(`mean`)."""
        return np.ones_like(mean)

    def compute_unit_deviance(self, y: Array, mean: Array) -> Array:
        """Return each row's deviance, without its prior weight."""
        return np.asarray(np.square(y - mean))

    def differentiate_log_likelihood(self, y: Array, mean: Array) -> tuple[Array, Array]:
        """Return the first and minus the second derivative of each log-likelihood term in `mean`.

        Discrete families implement this, without cancellation at the bounds of the mean.
        """
        raise NotImplementedError

    def compute_initial_mean(self, y: Array, weights: Array | float) -> Array:
        """Return the means from which IRLS starts."""
        return y

    def compute_log_likelihood_constant(self, y: Array, weights: Array, trials: Array) -> float:
        """Return the term of the log-likelihood that does not depend on the fitted means."""
        return 0.0

    def compute_log_likelihood(self, deviance: Array, totals: LikelihoodTotals) -> Array:
        """Return the log-likelihood for each `deviance`, or NaN for a quasi family."""
        if self.is_discrete:
            return totals.constant - deviance / 2 + (np.nan if self.quasi else 0.0)
        n = totals.row_count
        log_variance_term = n * (np.log(2 * np.pi * deviance / n) + 1)
        return np.asarray((totals.log_weight_sum - log_variance_term) / 2)


def _compute_y_log_ratio(y: Array, mean: Array) -> Array:
    """Return y log(y / mean), which is 0 where `y` is 0."""
    return np.asarray(y * np.log(np.maximum(y, _MIN_LOG_ARGUMENT) / mean))


class Binomial(Family):
    """The binomial family, where `y` is the proportion of events."""

    base_name = "binomial"
    link_names = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
    mean_bounds = (0.0, 1.0)
    is_discrete = True

    @override
    def compute_variance(self, mean: Array) -> Array:
        return np.asarray(mean * (1 - mean))

    @override
    def compute_unit_deviance(self, y: Array, mean: Array) -> Array:
        complement = 1 - y
        if not np.count_nonzero(y * complement):
            # Each response is 0 or 1, so one logarithm suffices.
            return np.asarray(-2 * np.log(np.abs(mean - complement)))
        return np.asarray(
            2 * (_compute_y_log_ratio(y, mean) + _compute_y_log_ratio(complement, 1 - mean))
        )

    @override
    def differentiate_log_likelihood(self, y: Array, mean: Array) -> tuple[Array, Array]:
        event, nonevent = y / mean, (1 - y) / (1 - mean)
        return event - nonevent, event / mean + nonevent / (1 - mean)

    @override
    def compute_initial_mean(self, y: Array, weights: Array | float) -> Array:
        return np.asarray((weights * y + 0.5) / (weights + 1))

    @override
    def compute_log_likelihood_constant(self, y: Array, weights: Array, trials: Array) -> float:
        is_interior = (y > 0) & (y < 1)
        y, weights, trials = y[is_interior], weights[is_interior], trials[is_interior]
        log_choose = -np.log1p(trials) - scipy.special.betaln(trials * y + 1, trials * (1 - y) + 1)
        return float(weights @ (log_choose / trials + y * np.log(y) + (1 - y) * np.log1p(-y)))


class Poisson(Family):
    """The Poisson family."""

    base_name = "poisson"
    link_names = ("log", "identity", "sqrt")
    mean_bounds = (0.0, math.inf)
    is_discrete = True

    @override
    def compute_variance(self, mean: Array) -> Array:
        return mean

    @override
    def compute_unit_deviance(self, y: Array, mean: Array) -> Array:
        return np.asarray(2 * (_compute_y_log_ratio(y, mean) - (y - mean)))

    @override
    def differentiate_log_likelihood(self, y: Array, mean: Array) -> tuple[Array, Array]:
        return y / mean - 1, y / mean / mean

    @override
    def compute_initial_mean(self, y: Array, weights: Array | float) -> Array:
        return y + 0.1

    @override
    def compute_log_likelihood_constant(self, y: Array, weights: Array, trials: Array) -> float:
        return float(weights @ (scipy.special.xlogy(y, y) - y - scipy.special.gammaln(y + 1)))


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """The family with variance mean + mean² / `theta`. An infinite `theta` gives the Poisson.

    `is_theta_fixed` means that the caller gave theta, so it is not a parameter. `is_theta_shared`
    means that it was estimated, and that submodels reuse the estimate.
    """

    theta: float = math.inf
    is_theta_shared: bool = False
    is_theta_fixed: bool = False

    base_name = "negative_binomial"

    @property
    @override
    def has_free_shape(self) -> bool:
        return not (self.is_theta_shared or self.is_theta_fixed)

    @override
    def compute_variance(self, mean: Array) -> Array:
        return np.asarray(mean + mean * mean / self.theta)

    @override
    def compute_unit_deviance(self, y: Array, mean: Array) -> Array:
        if math.isinf(self.theta):
            return super().compute_unit_deviance(y, mean)
        theta_term = (y + self.theta) * np.log1p((y - mean) / (mean + self.theta))
        return np.asarray(2 * (_compute_y_log_ratio(y, mean) - theta_term))

    @override
    def compute_log_likelihood_constant(self, y: Array, weights: Array, trials: Array) -> float:
        theta = self.theta
        if math.isinf(theta):
            return super().compute_log_likelihood_constant(y, weights, trials)
        log_choose = -np.log(y + theta) - scipy.special.betaln(theta, y + 1)
        terms = log_choose + scipy.special.xlogy(y, y / (y + theta)) - theta * np.log1p(y / theta)
        return float(weights @ terms)

    @override
    def differentiate_log_likelihood(self, y: Array, mean: Array) -> tuple[Array, Array]:
        ratio = (1 + y / self.theta) / (1 + mean / self.theta)
        return y / mean - ratio, y / mean / mean - ratio / (mean + self.theta)

    def compute_information_ratio(self, y: Array, mean: Array) -> Array:
        """Return each row's ratio of observed to expected information under the log link."""
        return np.asarray(1 + (y - mean) / (mean + self.theta))

    def compute_theta_score(self, y: Array, mean: Array) -> Array:
        """Return the derivative of each row's log-likelihood with respect to theta."""
        theta = self.theta
        digamma_term = scipy.special.digamma(y + theta) - scipy.special.digamma(theta)
        return np.asarray(digamma_term - np.log1p(mean / theta) + (mean - y) / (mean + theta))


class Gamma(Family):
    """The gamma family."""

    base_name = "gamma"
    link_names: ClassVar[tuple[str, ...]] = ("inverse", "identity", "log")
    mean_bounds = (0.0, math.inf)

    @override
    def compute_variance(self, mean: Array) -> Array:
        return mean * mean

    @override
    def compute_unit_deviance(self, y: Array, mean: Array) -> Array:
        return np.asarray(2 * ((y - mean) / mean - np.log(y / mean)))

    @override
    def compute_log_likelihood_constant(self, y: Array, weights: Array, trials: Array) -> float:
        return -float(weights @ np.log(y))

    @override
    def compute_log_likelihood(self, deviance: Array, totals: LikelihoodTotals) -> Array:
        shape = totals.weight_sum / deviance
        per_weight = shape * (np.log(shape) - 1) - scipy.special.gammaln(shape) - 0.5
        return np.asarray(totals.weight_sum * per_weight + totals.constant)


class InverseGaussian(Gamma):
    """The inverse Gaussian family."""

    base_name = "inverse_gaussian"
    link_names = ("1/mu^2", "inverse", "identity", "log")

    @override
    def compute_variance(self, mean: Array) -> Array:
        return mean**3

    @override
    def compute_unit_deviance(self, y: Array, mean: Array) -> Array:
        return np.asarray(np.square((y - mean) / mean) / y)

    @override
    def compute_log_likelihood(self, deviance: Array, totals: LikelihoodTotals) -> Array:
        weight_sum = totals.weight_sum
        dispersion_term = weight_sum * (1 + np.log(2 * np.pi * deviance / weight_sum))
        return np.asarray((3 * totals.constant - dispersion_term) / 2)


FAMILIES = {
    family.name: family
    for family in (
        Family(),
        Binomial(),
        Poisson(),
        Gamma(),
        InverseGaussian(),
        Binomial(quasi=True),
        Poisson(quasi=True),
        NegativeBinomial(),
    )
}
