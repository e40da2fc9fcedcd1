"""Maximum-likelihood estimation of a GLM's coefficients and the negative binomial theta."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from operator import add

import numpy as np
lazy from scipy.optimize import brentq

from formreg.errors import FitError
from formreg.estimators.glm.boundary import fit_bounded_link
from formreg.estimators.glm.irls_problem import IrlsProblem, require_convergence
from formreg.estimators.glm.restarts import MIN_RELATIVE_IMPROVEMENT, find_restarts
from formreg.estimators.glm.row_values import GlmRows
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import NegativeBinomial
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.solvers.irls import IrlsResult
from formreg.parallel import limit_blas_threads

# Above this theta the score is rounding error, and the fit equals the Poisson fit to many digits.
_MAX_THETA = 1e7
_MIN_LOG_THETA = -40
_MAX_ALTERNATIONS = 100
# The relative tolerance of theta. It is multiplied by theta above 1, where the likelihood is flat.
_THETA_TOLERANCE = 1e-8
# The relative change in theta is capped at this value, which is also assumed at the start.
_MAX_THETA_CHANGE = 0.1
# While the relative change in theta exceeds _MIN_INEXACT_CHANGE, the coefficients are fitted only
# to a tolerance of _INEXACT_TOLERANCE_FACTOR times that change.
_MIN_INEXACT_CHANGE = 3e-8
_INEXACT_TOLERANCE_FACTOR = 1e3
# The relative rounding error allowed when testing that a step did not increase the deviance.
_DEVIANCE_TOLERANCE = 1e-9
# Two thetas within this ratio are assumed to lead to the same local maximum.
_MIN_RESTART_RATIO = 5
_MIN_RESTART_THETA = 0.01
# A restart from other coefficients, or from a low theta, must raise the log-likelihood this much.
_MIN_COEFFICIENT_RESTART_GAIN = 1e-6
MIN_THETA_RESTART_GAIN = 1e-4
# The bracket for log(theta) widens by _BRACKET_GROWTH at each step, within these widths.
_MIN_BRACKET_WIDTH, _MOMENT_BRACKET_WIDTH, _MAX_BRACKET_WIDTH = 1e-9, 0.5, 2.0
_BRACKET_GROWTH = 4
# The tolerance of the root in log(theta): relative to the bracket's width, and absolute.
_ROOT_RELATIVE_TOLERANCE, _ROOT_ABSOLUTE_TOLERANCE = 1e-4, 1e-10

# Returns the prior-weighted sum over rows of a function of the response and the fitted mean.
type RowSummer = Callable[[Callable[[Array, Array], Array]], Array]
# The problem at the estimated theta and boundary margin, and the final state of its solver.
type _Solution = tuple[IrlsProblem, IrlsResult]


def maximize_likelihood(
    problem: IrlsProblem, columns: ColumnIndices | None = None, start: Array | None = None
) -> _Solution:
    """Maximise the likelihood over the coefficients of `columns`, or of all, and any free theta.

    Return the problem at the estimated theta and boundary margin, and the solver's result. A
    likelihood that can have several local maxima is also fitted from other starting values.
    """
    has_free_theta = problem.response_model.family.has_free_shape
    fit_locally = _fit_theta_and_coefficients if has_free_theta else fit_coefficients
    with limit_blas_threads(problem.spec.column_count):
        best = fit_locally(problem, columns, start)
        if has_free_theta:
            best = _restart_from_low_theta(best, columns)
        for restart in find_restarts(best[0], columns, best[1]):
            with suppress(FitError):
                candidate = fit_locally(best[0], columns, restart)
                if _has_higher_likelihood(candidate, best):
                    best = candidate
        return best


def fit_coefficients(
    problem: IrlsProblem, columns: ColumnIndices | None = None, start: Array | None = None
) -> _Solution:
    """Find a local maximum over the coefficients of `columns`, or of all, with theta held fixed."""
    if problem.response_model.predictor_bounds:
        return fit_bounded_link(problem, columns, start)
    result = problem.run_irls(problem.create_irls(columns), start)
    return problem, require_convergence(result, problem.response_model)


def _has_higher_likelihood(candidate: _Solution, incumbent: _Solution) -> bool:
    """Return whether `candidate` improves on `incumbent` by more than the solver's error."""
    if incumbent[0].response_model.family.has_free_shape:
        threshold = _compute_log_likelihood(*incumbent) + _MIN_COEFFICIENT_RESTART_GAIN
        return _compute_log_likelihood(*candidate) > threshold
    return candidate[1].deviance < (1 - MIN_RELATIVE_IMPROVEMENT) * incumbent[1].deviance


def propose_low_theta(sum_rows: RowSummer, theta: float) -> float | None:
    """Return a theta below `theta` that may lead to a higher local maximum, if there is one.

    A few large counts with small residuals create a local maximum at a large theta, regardless of
    the other rows. The low theta is the reciprocal of the mean squared relative residual.
    """
    total_weight, sum_of_squares = sum_rows(
        lambda y, mean: np.array([np.ones_like(y), (y / mean - 1) ** 2])
    )
    if not sum_of_squares > 0:
        return None
    low_theta = max(float(total_weight / sum_of_squares), _MIN_RESTART_THETA)
    return low_theta if theta > _MIN_RESTART_RATIO * low_theta and low_theta < _MAX_THETA else None


def _restart_from_low_theta(incumbent: _Solution, columns: ColumnIndices | None) -> _Solution:
    """Return the better of `incumbent` and a fit that starts from a low theta."""
    problem, result = incumbent
    sum_rows = partial(_compute_weighted_sums, problem, result.coefficients)
    if low_theta := propose_low_theta(sum_rows, _get_family(problem).theta):
        with suppress(FitError):
            candidate = _fit_theta_and_coefficients(
                _replace_theta(problem, low_theta), columns, _get_warm_start(result)
            )
            threshold = _compute_log_likelihood(*incumbent) + MIN_THETA_RESTART_GAIN
            if _compute_log_likelihood(*candidate) > threshold:
                return candidate
    return incumbent


class ThetaIteration:
    """The estimates of `theta` in an alternation with the coefficients.

    `change` is the last relative change, and `has_converged` says whether it was negligible.
    """

    def __init__(self, theta: float) -> None:
        self.theta, self.change, self.has_converged = theta, _MAX_THETA_CHANGE, False
        self._update_count = 0

    def update_theta(self, sum_rows: RowSummer) -> None:
        """Estimate theta at the means of `sum_rows`; raise FitError after too many updates."""
        if self._update_count == _MAX_ALTERNATIONS:
            raise FitError(
                f"theta did not converge after {_MAX_ALTERNATIONS} iterations. Pass a fixed "
                "theta=, or use family='quasipoisson'."
            )
        self._update_count += 1
        previous_theta, bracket_width = self.theta, max(self.change / 10, _MIN_BRACKET_WIDTH)
        self.theta = theta = _estimate_theta(sum_rows, previous_theta, bracket_width)
        tolerance = _THETA_TOLERANCE * max(1.0, theta)
        self.has_converged = math.isclose(theta, previous_theta, rel_tol=tolerance)
        # The equality test covers two infinite values, whose ratio is NaN.
        change = 0.0 if theta == previous_theta else abs(1 - theta / previous_theta)
        self.change = min(change, _MAX_THETA_CHANGE) / max(1.0, min(theta, _MAX_THETA))


def _fit_theta_and_coefficients(
    problem: IrlsProblem, columns: ColumnIndices | None, start: Array | None
) -> _Solution:
    """Maximise over the coefficients and over theta alternately, until theta converges."""
    iteration = ThetaIteration(_get_family(problem).theta)
    allows_inexact_fit = problem.response_model.link.name == "log"
    while True:
        result = None
        if allows_inexact_fit and iteration.change > _MIN_INEXACT_CHANGE:
            tolerance = _INEXACT_TOLERANCE_FACTOR * iteration.change
            result = _fit_inexactly(problem, columns, start, tolerance)
            allows_inexact_fit = result is not None
        is_exact = result is None
        if result is None:
            problem, result = fit_coefficients(problem, columns, start)
        start = _get_warm_start(result)
        iteration.update_theta(partial(_compute_weighted_sums, problem, result.coefficients))
        if is_exact and iteration.has_converged:
            return problem, result
        problem = _replace_theta(problem, iteration.theta)


def _fit_inexactly(
    problem: IrlsProblem, columns: ColumnIndices | None, start: Array | None, tolerance: float
) -> IrlsResult | None:
    """Run Newton's method to a loose `tolerance`, which suffices while theta is still changing.

    Return None if it does not converge or if its last step increases the deviance.
    """
    newton_problem = replace(problem, use_observed_information=True)
    solver = newton_problem.create_irls(columns, tolerance=tolerance)
    result = newton_problem.run_irls(solver, start)
    if result.status != "converged":
        return None
    max_deviance = (1 + _DEVIANCE_TOLERANCE) * result.approximation.deviance
    return result if problem.compute_deviance(result.coefficients) <= max_deviance else None


def _estimate_theta(sum_rows: RowSummer, initial_theta: float, bracket_width: float) -> float:
    """Return the root of theta's score, or infinity without overdispersion.

    `bracket_width` is the expected distance of log(theta) from log(`initial_theta`). An infinite
    `initial_theta` is replaced by the moment estimate.
    """

    @cache
    def compute_score(log_theta: float) -> float:
        family = NegativeBinomial(theta=math.exp(log_theta))
        return float(sum_rows(family.compute_theta_score))

    if math.isinf(initial_theta):
        excess_variance, squared_means = sum_rows(
            lambda y, mean: np.array([(y - mean) ** 2 - y, mean**2])
        )
        if excess_variance <= 0:
            return math.inf
        initial_theta = min(squared_means / excess_variance, _MAX_THETA)
        bracket_width = _MOMENT_BRACKET_WIDTH
    inner = math.log(initial_theta)
    direction = math.copysign(1.0, compute_score(inner))
    while direction * compute_score(outer := inner + direction * bracket_width) > 0:
        if outer > math.log(_MAX_THETA):
            return math.inf
        if outer < _MIN_LOG_THETA:
            raise FitError(
                "theta tends to zero, because all or nearly all of the counts are zero. Pass a "
                "fixed theta=, or use family='poisson'."
            )
        inner, bracket_width = outer, min(_BRACKET_GROWTH * bracket_width, _MAX_BRACKET_WIDTH)
    tolerance = max(_ROOT_RELATIVE_TOLERANCE * bracket_width, _ROOT_ABSOLUTE_TOLERANCE)
    return math.exp(brentq(compute_score, inner, outer, xtol=tolerance))


def _compute_log_likelihood(problem: IrlsProblem, result: IrlsResult) -> float:
    """Return the negative binomial log-likelihood: its saturated value minus half the deviance."""
    family = _get_family(problem)

    def compute_saturated_log_likelihood(rows: GlmRows) -> float:
        ones = np.ones(len(rows.y))
        weights = ones if rows.weights is None else rows.weights
        return family.compute_log_likelihood_constant(rows.y, weights, ones)

    return float(problem.map_reduce(compute_saturated_log_likelihood, add)) - result.deviance / 2


def _compute_weighted_sums(
    problem: IrlsProblem, coefficients: Array, function: Callable[[Array, Array], Array]
) -> Array:
    """Return the prior-weighted sum of `function(y, mean)`, shape (..., row_count), over rows."""

    def sum_rows(rows: GlmRows) -> Array:
        def sum_block(block: DesignBlock, eta: Array, mean: Array) -> Array:
            values = function(rows.y[block.rows], mean)
            return np.asarray(rows.apply_prior_weights(values, block).sum(axis=-1))

        return rows.sum_over_blocks(coefficients, sum_block)

    return problem.map_reduce(sum_rows, np.add)


def _get_warm_start(result: IrlsResult) -> Array | None:
    """Return the coefficients of `result`, or None if they diverged.

    Divergent coefficients would grow with each warm start until they overflowed.
    """
    return None if result.status == "diverged" else result.coefficients


def _get_family(problem: IrlsProblem) -> NegativeBinomial:
    """Return the family of `problem`, which must be negative binomial."""
    assert isinstance(problem.response_model.family, NegativeBinomial)
    return problem.response_model.family


def _replace_theta(problem: IrlsProblem, theta: float) -> IrlsProblem:
    """Return `problem` with its family's theta set to `theta`."""
    return replace(problem, response_model=problem.response_model.replace_theta(theta))
