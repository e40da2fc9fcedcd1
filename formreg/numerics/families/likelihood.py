"""A family with its link: each row's deviance, score and information.

Methods work elementwise and exclude prior weights unless they take `weights`. `link_values` is the
linear predictor, and derivatives are with respect to it.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import Family
from formreg.numerics.families.links import Link
lazy from formreg.numerics.families.binomial_log_space import compute_tail_terms

# The bounds of the linear predictor, where a mean reaches an end of its range at a finite value
# with a finite likelihood.
_PREDICTOR_BOUNDS = {
    ("binomial", "log"): (-math.inf, 0.0),
    ("binomial", "identity"): (0.0, 1.0),
    **{
        (family, link): (0.0, math.inf)
        for family in ("poisson", "negative_binomial")
        for link in ("identity", "sqrt")
    },
}
_CANONICAL_LINKS = (("binomial", "logit"), ("poisson", "log"))
# Predictors on a bound are moved inside by these amounts, so that every logarithm is finite.
_LOWER_INSET, _UPPER_INSET = 1e-100, float(np.finfo(float).eps)
# A negligible floor on the working weight keeps each weighted residual below 1 / this value.
_MIN_ROOT_WEIGHT_PER_SCORE = 1e-8
# The step of the central difference for the observed information.
_RELATIVE_STEP, _MIN_STEP = 1e-4, 1e-300


@dataclass(frozen=True)
class Likelihood:
    """The likelihood of a GLM with a `family` and a `link`.

    `boundary_margin` is positive for a fit whose maximum is on the boundary of the mean's range.
    A linear predictor within that distance of its bound is then treated as on the bound.
    """

    family: Family
    link: Link
    boundary_margin: float = field(default=0.0, kw_only=True)

    @property
    def predictor_bounds(self) -> tuple[float, float] | None:
        """The attainable bounds of the linear predictor, or None if it has none."""
        return _PREDICTOR_BOUNDS.get((self.family.base_name, self.link.name))

    @cached_property
    def is_canonical(self) -> bool:
        """Whether d mean / d eta is the variance, with a link that keeps the mean in range."""
        return (self.family.base_name, self.link.name) in _CANONICAL_LINKS

    def snap_to_boundary(self, link_values: Array) -> Array:
        """Return `link_values` with those within `boundary_margin` of a bound moved onto it."""
        margin = self.boundary_margin
        if not (margin and self.predictor_bounds):
            return link_values
        lower, upper = self.predictor_bounds
        snapped = np.where(abs(link_values - lower) <= margin, lower + _LOWER_INSET, link_values)
        return np.where(abs(link_values - upper) <= margin, upper - _UPPER_INSET, snapped)

    def find_boundary_rows(self, link_values: Array) -> Array:
        """Return a mask of the `link_values` that are on a bound."""
        distances = np.abs(np.subtract.outer(self.predictor_bounds or (), link_values))
        return np.asarray((distances <= self.boundary_margin).any(axis=0))

    def compute_row_derivatives(self, y: Array, link_values: Array, margin: float) -> Array:
        """Return each row's deviance, score and observed information, shape (3, n).

        The deviance is NaN if the linear predictor is more than `margin` outside its bounds.
        """
        if self.predictor_bounds is None:
            mean = self.link.compute_mean(link_values)
            information = self.compute_slopes_and_weights(link_values, mean)[1]
            if not self.is_canonical:
                observed = self.compute_observed_information(y, link_values)
                is_usable = np.isfinite(observed) & (observed != 0)
                information = np.where(is_usable, observed, information)
            scores = self.compute_scores(y, link_values, mean)
            return np.array([self.compute_deviances(y, link_values, mean), scores, information])
        lower, upper = self.predictor_bounds
        clipped = np.clip(link_values, lower + _LOWER_INSET, upper - _UPPER_INSET)
        mean = self.link.compute_mean(clipped)
        min_mean, max_mean = self.family.mean_bounds
        is_below = link_values < np.where(y == min_mean, lower - margin, lower + margin)
        is_above = link_values > np.where(y == max_mean, upper + margin, upper - margin)
        slope = self.link.compute_mean_derivative(clipped, mean)
        second_derivative = self.link.compute_mean_second_derivative(clipped, mean)
        mean_scores, mean_information = self.family.differentiate_log_likelihood(y, mean)
        return np.array(
            [
                np.where(is_below | is_above, np.nan, self.family.compute_unit_deviance(y, mean)),
                mean_scores * slope,
                mean_information * slope * slope - mean_scores * second_derivative,
            ]
        )

    def compute_slopes_and_weights(self, link_values: Array, mean: Array) -> tuple[Array, Array]:
        """Return d mean / d eta and the IRLS working weight (expected information) of each row."""
        slope = self.link.compute_mean_derivative(link_values, mean)
        if self.is_canonical:
            return slope, slope
        return slope, slope * slope / self.family.compute_variance(mean)

    def compute_deviances(self, y: Array, link_values: Array, mean: Array) -> Array:
        """Return each row's unit deviance."""
        deviances = self.family.compute_unit_deviance(y, mean)
        if tail := compute_tail_terms(self.link.name, y, link_values, mean):
            deviances[tail.mask] = tail.deviances
        return deviances

    def compute_scores(self, y: Array, link_values: Array, mean: Array) -> Array:
        """Return the derivative of each row's log-likelihood, or NaN if `mean` is out of range."""
        scores = y - mean
        if not self.is_canonical:
            slope = self.link.compute_mean_derivative(link_values, mean)
            scores *= slope / self.family.compute_variance(mean)
            min_mean, max_mean = self.family.mean_bounds
            scores[(mean <= min_mean) | (mean >= max_mean)] = np.nan
            if tail := compute_tail_terms(self.link.name, y, link_values, mean):
                scores[tail.mask] = tail.scores
        return scores

    def compute_working_values(
        self, y: Array, link_values: Array, mean: Array, out: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the IRLS working residuals, written to `out`, and the working weights.

        Their product is the score.
        """
        if (margin := self.boundary_margin) and self.predictor_bounds:
            # A weight can be infinite on the boundary, so it is evaluated at the margin.
            lower, upper = self.predictor_bounds
            link_values = np.clip(link_values, lower + margin, upper - margin)
            mean = self.link.compute_mean(link_values)
        slope, weights = self.compute_slopes_and_weights(link_values, mean)
        residuals = np.divide(y - mean, slope, out=out)
        if not self.is_canonical and (
            tail := compute_tail_terms(self.link.name, y, link_values, mean)
        ):
            min_weights = (_MIN_ROOT_WEIGHT_PER_SCORE * tail.scores) ** 2
            weights[tail.mask] = np.maximum(weights[tail.mask], min_weights)
            residuals[tail.mask] = tail.scores / weights[tail.mask]
        return residuals, weights

    def compute_observed_information(self, y: Array, link_values: Array) -> Array:
        """Return each row's observed information by a central difference, or NaN at a bound."""
        step = _RELATIVE_STEP * np.abs(link_values) + _MIN_STEP
        lower_scores, upper_scores = (
            self.compute_scores(y, eta, self.link.compute_mean(eta))
            for eta in (link_values - step, link_values + step)
        )
        return np.asarray((lower_scores - upper_scores) / (2 * step))

    @np.errstate(all="ignore")
    def compute_residuals(
        self, kind: str, y: Array, link_values: Array, weights: Array | float
    ) -> Array:
        """Return the residuals of `kind` "deviance", "pearson", "response" or "working"."""
        mean = self.link.compute_mean(link_values)
        if kind == "deviance":
            deviances = np.maximum(weights * self.compute_deviances(y, link_values, mean), 0.0)
            return np.asarray(np.copysign(np.sqrt(deviances), y - mean))
        if kind == "pearson":
            return np.asarray((y - mean) * np.sqrt(weights / self.family.compute_variance(mean)))
        if kind == "response":
            return np.asarray(y - mean)
        return np.asarray((y - mean) / self.link.compute_mean_derivative(link_values, mean))
