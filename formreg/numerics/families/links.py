"""Link functions. As in R, means are clipped to a rounding error inside their range."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from formreg.numerics.arrays import Array

_EPSILON = float(np.finfo(float).eps)
# The square of this mean does not underflow.
_MIN_LOG_LINK_MEAN = 1e-150
# A subnormal linear predictor, at which the inverse link gives its one-sided limit at zero.
_NEAR_ZERO = 1e-320


@dataclass(frozen=True)
class Link:
    """A link function g, with eta = g(mean).

    `transform_mean(mean)` is g, `compute_mean(eta)` is its inverse, and
    `compute_mean_derivative(eta, mean)` is d mean / d eta. All work elementwise.
    """

    name: str
    transform_mean: Callable[[Array], Array]
    compute_mean: Callable[[Array], Array]
    compute_mean_derivative: Callable[[Array, Array], Array]

    def compute_mean_second_derivative(self, eta: Array, mean: Array) -> Array | float:
        """Return d² mean / d eta², for one of `LINKS`. A constant is returned as a scalar."""
        slope = self.compute_mean_derivative(eta, mean)
        return _SECOND_DERIVATIVES[self.name](eta, mean, slope)

    @np.errstate(all="ignore")
    def transform_interval(self, center: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Convert the link-scale interval (`lower`, `upper`) around `center` to the mean scale."""
        if self.name in ("inverse", "1/mu^2", "sqrt"):
            # These links end at zero, so an interval that crosses it extends to the mean's limit.
            lower = np.where((center > 0) & (lower <= 0), _NEAR_ZERO, lower)
            upper = np.where((center < 0) & (upper >= 0), -_NEAR_ZERO, upper)
        endpoints = self.compute_mean(lower), self.compute_mean(upper)
        return np.minimum(*endpoints), np.maximum(*endpoints)

    def __reduce__(self) -> tuple[Callable[[str], Link], tuple[str]]:
        return get_link, (self.name,)


def _clip_probability(probability: Array) -> Array:
    """Return `probability` clipped to [epsilon, 1 - epsilon]."""
    return np.minimum(np.maximum(probability, _EPSILON), 1 - _EPSILON)


def _floor_derivative(derivative: Array) -> Array:
    """Return `derivative` raised to at least machine epsilon."""
    return np.maximum(derivative, _EPSILON)


LINKS = {
    link.name: link
    for link in (
        Link("identity", np.asarray, np.asarray, lambda eta, mean: np.ones_like(eta)),
        Link(
            "log",
            np.log,
            lambda eta: np.maximum(np.exp(eta), _MIN_LOG_LINK_MEAN),
            lambda eta, mean: mean,
        ),
        Link(
            "logit",
            lambda mean: np.log(mean / (1 - mean)),
            lambda eta: _clip_probability(1 / (1 + np.exp(-eta))),
            lambda eta, mean: mean * (1 - mean),
        ),
        Link(
            "probit",
            lambda mean: scipy.special.ndtri(mean),
            lambda eta: _clip_probability(scipy.special.ndtr(eta)),
            lambda eta, mean: _floor_derivative(np.exp(-0.5 * eta * eta) / np.sqrt(2 * np.pi)),
        ),
        Link(
            "cloglog",
            lambda mean: np.log(-np.log1p(-mean)),
            lambda eta: _clip_probability(-np.expm1(-np.exp(eta))),
            lambda eta, mean: _floor_derivative(np.exp(eta - np.exp(eta))),
        ),
        Link(
            "cauchit",
            lambda mean: np.tan(np.pi * (mean - 0.5)),
            lambda eta: _clip_probability(np.arctan2(1, -eta) / np.pi),
            lambda eta, mean: _floor_derivative(1 / (np.pi * (1 + eta * eta))),
        ),
        Link("inverse", lambda mean: 1 / mean, lambda eta: 1 / eta, lambda eta, mean: -mean * mean),
        Link(
            "1/mu^2",
            lambda mean: mean**-2.0,
            lambda eta: eta**-0.5,
            lambda eta, mean: -(mean**3) / 2,
        ),
        Link(
            "sqrt",
            np.sqrt,
            lambda eta: np.where(eta > 0, eta * eta, np.nan),
            lambda eta, mean: 2 * eta,
        ),
    )
}

# The second derivative of each inverse link, from eta, the mean and the first derivative.
_SECOND_DERIVATIVES: dict[str, Callable[[Array, Array, Array], Array | float]] = {
    "identity": lambda eta, mean, slope: 0.0,
    "log": lambda eta, mean, slope: mean,
    "logit": lambda eta, mean, slope: slope * (1 - 2 * mean),
    "probit": lambda eta, mean, slope: -eta * slope,
    "cloglog": lambda eta, mean, slope: slope * (1 + np.log1p(-mean)),
    "cauchit": lambda eta, mean, slope: -2 * np.pi * eta * slope * slope,
    "inverse": lambda eta, mean, slope: 2 * mean**3,
    "1/mu^2": lambda eta, mean, slope: 0.75 * mean**5,
    "sqrt": lambda eta, mean, slope: 2.0,
}


def get_link(name: str) -> Link:
    """Return the link called `name`. Links are unpickled through this function."""
    return LINKS[name]
