"""A profile-likelihood confidence limit, by a sequence of penalised fits.

A fit with a quadratic penalty on the distance of a contrast from a target lies on the profile
curve, so root finding on the target locates the limit. Unlike Venzon and Moolgavkar's method, this
can follow the boundary of the mean's range.
"""

import math
from functools import cache

lazy from scipy.optimize import brentq

from formreg.estimators.glm.constrained_newton import ConstrainedNewton, QuadraticPenalty
from formreg.numerics.arrays import Array, compute_norms

# The target moves outward by factors of 2. A limit beyond the last target is infinite.
_MAX_DOUBLINGS = 24
# The penalty's curvature, relative to that of the deviance at the family's initial means.
_RELATIVE_PENALTY_WEIGHT = 1e3
# In units of the Wald half-width: the tolerance of the root, and the largest change in the contrast
# that counts as none.
_ROOT_TOLERANCE, _STATIONARY_TOLERANCE = 1e-9, 1e-8


def find_anchored_profile_limit(
    newton: ConstrainedNewton,
    estimate: Array,
    contrast: Array,
    deviance: float,
    deviance_increase: float,
) -> float:
    """Return the largest `contrast @ coefficients` within `deviance_increase` of `deviance`.

    `estimate` holds the coefficients, of the shifted columns, at which the deviance is `deviance`.
    """
    unscaled_error = float(compute_norms((contrast @ newton.whitening)[:, None])[0])
    center, half_width = float(contrast @ estimate), unscaled_error * math.sqrt(deviance_increase)
    start = estimate

    @cache
    def fit_target(distance: float) -> tuple[float, float]:
        """Return the deviance minus the cutoff, and the distance that the contrast attains.

        The target is at `distance`. Distances are from `center`, in units of `half_width`.
        """
        nonlocal start
        if distance == 0:
            return -deviance_increase, 0.0
        weight = _RELATIVE_PENALTY_WEIGHT / unscaled_error**2
        penalty = QuadraticPenalty(contrast, center + distance * half_width, weight)
        result = newton.minimize_deviance(start, penalty)
        excess = result.deviance - deviance - deviance_increase
        if excess < 0:
            start = result.coefficients
        return excess, (float(contrast @ result.coefficients) - center) / half_width

    inner = 0.0
    for doubling_count in range(_MAX_DOUBLINGS):
        outer = 2.0**doubling_count
        excess, attained = fit_target(outer)
        if excess >= 0:
            root = brentq(lambda target: fit_target(target)[0], inner, outer, xtol=_ROOT_TOLERANCE)
            return center + half_width * fit_target(root)[1]
        if abs(attained - fit_target(inner)[1]) <= _STATIONARY_TOLERANCE:
            # The range of the mean bounds the contrast before the deviance reaches the cutoff.
            return center + half_width * attained
        inner = outer
    return math.inf
