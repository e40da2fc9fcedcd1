"""The highest maximum of the likelihood of a GLM with absorbed effects, over theta and starts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from operator import add

import numpy as np

from formreg.errors import FitError
from formreg.estimators.absorbed.glm_dummy_fit import DummyFit, fit_dummy_variables
from formreg.estimators.absorbed.glm_newton import (
    NewtonFit,
    create_convergence_error,
    minimize_deviance,
)
from formreg.estimators.absorbed.glm_problem import AbsorbedGlmProblem
from formreg.estimators.glm.restarts import MIN_RELATIVE_IMPROVEMENT, has_local_optima
from formreg.estimators.glm.theta import (
    MIN_THETA_RESTART_GAIN,
    RowSummer,
    ThetaIteration,
    propose_low_theta,
)
from formreg.estimators.response import ResponseModel
from formreg.numerics.absorption.tables import split_levels
from formreg.numerics.arrays import Array

# The changes tried in each effect, in standard deviations of the initial working response.
_EFFECT_SHIFTS = np.array([0.0, *np.outer([-1, 1], 2.0 ** np.arange(-1, 5)).ravel()])
# The multiples of the slopes that are tried as starts.
_SLOPE_MULTIPLES = (0.0, 2.0, 4.0)
_MAX_RESTART_ROUNDS = 10
# Under separation, deviances that differ by less than this only stopped at different iterations.
_SEPARATION_DEVIANCE_TOLERANCE = 1e-3


def maximize_likelihood(
    problem: AbsorbedGlmProblem, response: ResponseModel, start: Array | None = None
) -> NewtonFit:
    """Maximise the likelihood over the slopes, the effects and any free theta."""
    dummy_fit = fit_dummy_variables(problem, response) if has_local_optima(response) else None
    best = _fit_locally(problem, response, start)
    if response.family.has_free_shape:
        assert best.response.theta is not None
        if low_theta := propose_low_theta(_create_row_summer(problem, best), best.response.theta):
            low_response = response.replace_theta(low_theta)
            best = _try_restart(problem, best, low_response, get_warm_start(best))
    if not has_local_optima(response):
        return best
    best = _search_restarts(problem, best)
    if dummy_fit and _is_dummy_fit_better(problem, dummy_fit, best):
        # A FitError is not suppressed here, since `best` is known not to be the maximum.
        best = _fit_locally(problem, dummy_fit.response, dummy_fit.parameters)
        best = _search_restarts(problem, best)
        if _is_dummy_fit_better(problem, dummy_fit, best):
            raise create_convergence_error(response, best.iteration_count)
    return best


def _is_dummy_fit_better(problem: AbsorbedGlmProblem, dummy_fit: DummyFit, fit: NewtonFit) -> bool:
    """Return whether `dummy_fit` is at a higher maximum than `fit`."""
    if fit.is_separated and abs(fit.deviance - dummy_fit.deviance) < _SEPARATION_DEVIANCE_TOLERANCE:
        return False
    return _is_improvement(problem, dummy_fit, fit)


def _search_restarts(problem: AbsorbedGlmProblem, best: NewtonFit) -> NewtonFit:
    """Return the best fit after restarts near `best`, which repeat while they improve on it."""
    if best.is_separated:
        return best
    for _ in range(_MAX_RESTART_ROUNDS):
        previous = best
        for restart in _iter_restarts(problem, previous):
            best = _try_restart(problem, best, best.response, restart)
        if best is previous:
            break
    return best


def compute_log_likelihood(problem: AbsorbedGlmProblem, fit: NewtonFit | DummyFit) -> float:
    """Return the log-likelihood of `fit`; NaN for a quasi family."""
    totals = fit.response.compute_totals(problem.sample)
    with np.errstate(all="ignore"):
        return float(fit.response.family.compute_log_likelihood(np.array(fit.deviance), totals))


def get_warm_start(fit: NewtonFit) -> Array | None:
    """Return the parameters of `fit`, or None if they diverge and would grow with each restart."""
    return None if fit.is_separated else fit.parameters


def _alternate_theta_and_parameters(
    problem: AbsorbedGlmProblem, response: ResponseModel, start: Array | None
) -> NewtonFit:
    """Maximise over the parameters and over theta alternately, until theta converges."""
    assert response.theta is not None
    iteration, iteration_count = ThetaIteration(response.theta), 0
    while True:
        fit = minimize_deviance(problem, response.replace_theta(iteration.theta), start)
        start, iteration_count = get_warm_start(fit), iteration_count + fit.iteration_count
        iteration.update_theta(_create_row_summer(problem, fit))
        if iteration.has_converged:
            return replace(fit, iteration_count=iteration_count)


def _create_row_summer(problem: AbsorbedGlmProblem, fit: NewtonFit) -> RowSummer:
    """Return the function that sums a function of the responses and the means of `fit`."""
    response, parameters = fit.response, fit.parameters
    return lambda function: problem.map_reduce(
        lambda rows: rows.sum_weighted_values(response, parameters, function), add
    )


def _fit_locally(
    problem: AbsorbedGlmProblem, response: ResponseModel, start: Array | None
) -> NewtonFit:
    """Return the local maximum that is reached from `start`."""
    if response.family.has_free_shape:
        return _alternate_theta_and_parameters(problem, response, start)
    return minimize_deviance(problem, response, start)


def _try_restart(
    problem: AbsorbedGlmProblem, incumbent: NewtonFit, response: ResponseModel, start: Array | None
) -> NewtonFit:
    """Return the fit from `start` if it improves on `incumbent`, and otherwise `incumbent`."""
    with suppress(FitError):
        candidate = _fit_locally(problem, response, start)
        if _is_improvement(problem, candidate, incumbent):
            return candidate
    return incumbent


def _is_improvement(
    problem: AbsorbedGlmProblem, candidate: NewtonFit | DummyFit, incumbent: NewtonFit
) -> bool:
    """Return whether `candidate` improves on `incumbent` by more than the solver's error."""
    if candidate.response.family.has_free_shape:
        threshold = compute_log_likelihood(problem, incumbent) + MIN_THETA_RESTART_GAIN
        return compute_log_likelihood(problem, candidate) > threshold
    return candidate.deviance < (1 - MIN_RELATIVE_IMPROVEMENT) * incumbent.deviance


def _iter_restarts(problem: AbsorbedGlmProblem, fit: NewtonFit) -> Iterator[Array]:
    """Yield starts with better effects for one factor, if there are any, and with other slopes."""
    response, parameters, r_factor = fit.response, fit.parameters, problem.r_factor
    shifts = _EFFECT_SHIFTS * r_factor.column_norms[-1] / r_factor.column_norms[0]
    deviances = problem.map_reduce(
        lambda rows: rows.sum_shifted_deviances(response, parameters, shifts), add
    )
    first_level = problem.rank
    for best in split_levels(deviances.argmin(axis=1), problem.absorbed.design.level_counts):
        if best.any():
            start = parameters.copy()
            start[first_level : first_level + len(best)] += shifts[best]
            yield start
        first_level += len(best)
    for multiple in _SLOPE_MULTIPLES if problem.rank else ():
        yield parameters + fit.step.lift_coordinates((multiple - 1) * parameters[: problem.rank])
