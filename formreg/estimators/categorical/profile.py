"""Profile-likelihood confidence limits of linear functions of a categorical model's parameters."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy

from formreg.estimators.categorical.failures import require_supremum
from formreg.estimators.categorical.problem import CategoricalProblem, Subspace
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_t_critical_value
from formreg.numerics.solvers.concave_newton import invert_information_factor
from formreg.progress import ProgressBar

# The accuracy of a limit, in standard errors.
_LIMIT_TOLERANCE = 1e-7
# Steps with the information at the estimate are abandoned unless they shrink by this factor.
_MAX_CONTRACTION = 0.4
# The root mean square change in the linear predictors at the first refit.
_MAX_FIRST_CHANGE = 2.0


def compute_profile_limits(
    problem: CategoricalProblem, estimates: Array, functions: Array, level: float
) -> Array:
    """Return the limits of `functions @ parameters`, shape (len(functions), 2).

    `estimates` are the parameters that maximize `problem`.
    """
    log_likelihood, _, information = problem.compute_derivatives(estimates, True)
    assert information is not None
    subspace = problem.create_subspace()
    search = _LimitSearch(
        problem,
        subspace.basis,
        estimates,
        log_likelihood,
        information,
        subspace.basis @ invert_information_factor(subspace.restrict_information(information)),
        compute_t_critical_value(level, math.inf),
    )
    limits = np.empty((len(functions), 2))
    with ProgressBar("profiling", len(functions)) as progress:
        for row, function in zip(limits, functions, strict=True):
            row[:] = -search.find_upper_limit(-function), search.find_upper_limit(function)
            progress.add_progress()
    return limits


@dataclass(frozen=True, eq=False)
class _LimitSearch:
    """The search for points whose signed root deviance is `critical_value`.

    `basis` spans the free parameters, and their covariance is `whitening @ whitening.T`.
    """

    problem: CategoricalProblem
    basis: Array
    estimates: Array
    log_likelihood: float
    information: Array
    whitening: Array
    critical_value: float

    def find_upper_limit(self, function: Array) -> float:
        """Return the upper limit of `function @ parameters`."""
        whitened = function @ self.whitening
        standard_error = math.hypot(*whitened.tolist())
        distance = self._iterate_with_fixed_information(whitened / standard_error)
        if distance is None:
            distance = self._solve_by_refitting(function, whitened / standard_error)
        return float(function @ self.estimates) + distance * standard_error

    def _iterate_with_fixed_information(self, direction: Array) -> float | None:
        """Return the limit in standard errors by Venzon and Moolgavkar's method, if it contracts.

        `direction` is the unit gradient of the function in the whitened coordinates.
        """
        point, previous_size = self.critical_value * direction, self.critical_value
        while True:
            parameters = self.estimates + self.whitening @ point
            log_likelihood, score, _ = self.problem.compute_derivatives(parameters, False)
            if not math.isfinite(log_likelihood):
                return None
            score = score @ self.whitening
            slack = self.critical_value**2 + 2 * (log_likelihood - self.log_likelihood)
            step = score + math.sqrt(max(slack + score @ score, 0.0)) * direction
            point, size = point + step, float(np.linalg.norm(step))
            # The error in the function is of second order in that of the point.
            if size * size <= _LIMIT_TOLERANCE * self.critical_value:
                return float(direction @ point)
            if not size < _MAX_CONTRACTION * previous_size:
                return None
            previous_size = size

    def _solve_by_refitting(self, function: Array, direction: Array) -> float:
        """Return the limit in standard errors, as a root of the profile log-likelihood."""
        free_basis = self.basis @ scipy.linalg.null_space((function @ self.basis)[None])
        # The change in the parameters for each standard error, at each distance fitted so far.
        slope_by_distance = {0.0: self.whitening @ direction}

        @cache
        def compute_root_deviance(distance: float) -> float:
            if not distance:
                return 0.0
            nearest = min(slope_by_distance, key=lambda other: abs(other - distance))
            origin = self.estimates + distance * slope_by_distance[nearest]
            result = self.problem.maximize_likelihood(
                Subspace(free_basis, origin), origin, self.information, needs_estimates=False
            )
            decrease = self.log_likelihood - require_supremum(result, "the profile likelihood")
            slope_by_distance[distance] = (result.parameters - self.estimates) / distance
            return math.sqrt(2 * max(decrease, 0.0))

        # Near separation, the Wald limit can be far beyond any point with a finite likelihood.
        safe_distance = _MAX_FIRST_CHANGE / float(np.linalg.norm(slope_by_distance[0.0]))
        critical_value = self.critical_value
        near, far = 0.0, min(critical_value, safe_distance)
        while compute_root_deviance(far) < critical_value:
            near, far = far, 2 * far
        return float(
            scipy.optimize.brentq(
                lambda distance: compute_root_deviance(distance) - critical_value,
                near,
                far,
                xtol=_LIMIT_TOLERANCE * far,
            )
        )
