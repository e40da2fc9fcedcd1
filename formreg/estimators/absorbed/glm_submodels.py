"""Fits of a GLM with absorbed effects to subsets of its columns, and with one slope held fixed."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
lazy from scipy.optimize import brentq

from formreg.errors import FitError
from formreg.estimators.absorbed.glm_newton import NewtonFit, minimize_deviance
from formreg.estimators.absorbed.glm_problem import AbsorbedGlmProblem
from formreg.estimators.absorbed.glm_search import (
    compute_log_likelihood,
    get_warm_start,
    maximize_likelihood,
)
from formreg.estimators.response import ResponseModel
from formreg.estimators.submodels import ColumnIndices, SubmodelStatistics
from formreg.numerics.arrays import Array, solve_cholesky

# The search for a confidence limit doubles its distance from the estimate at most this many times.
_MAX_DOUBLINGS = 30
# The tolerance of a limit, relative to its distance from the estimate.
_LIMIT_TOLERANCE = 1e-7
# A slope diverges if the last step changes its term by more than this, in root mean square.
_MIN_DIVERGENT_CHANGE = 1e-5


def fit_submodels(
    problem: AbsorbedGlmProblem, response: ResponseModel, models: Sequence[ColumnIndices]
) -> SubmodelStatistics:
    """Return the statistics of each of `models`, which start from the fit of the first.

    The deviance and log-likelihood of a model that cannot be fitted are NaN.
    """
    rows: list[tuple[int, float, float]] = []
    first_problem = problem
    first_parameters: Array | None = None
    for columns in models:
        subproblem = problem.select_columns(columns)
        start: Array | None = None
        if first_parameters is not None:
            start = subproblem.convert_parameters(first_problem, first_parameters)
        rank = subproblem.rank + problem.absorbed.structure.rank
        try:
            fit = maximize_likelihood(subproblem, response, start)
        except FitError:
            rows.append((rank, math.nan, math.nan))
            continue
        if not rows:
            first_problem, first_parameters = subproblem, get_warm_start(fit)
        rows.append((rank, fit.deviance, compute_log_likelihood(problem, fit)))
    return SubmodelStatistics.stack_rows(rows)


def find_divergent_slopes(problem: AbsorbedGlmProblem, fit: NewtonFit) -> Array:
    """Return the last step of each column's slope if it diverges, and 0 otherwise, shape (p,)."""
    steps = problem.basis.whitening @ fit.step.change[: problem.rank]
    changes = np.abs(steps * _compute_within_scales(problem))
    is_divergent = fit.is_separated & (changes > _MIN_DIVERGENT_CHANGE)
    return np.asarray(np.where(is_divergent, steps, 0.0))


def find_profile_limit(
    problem: AbsorbedGlmProblem, fit: NewtonFit, column: int, sign: float, root_increase: float
) -> float:
    """Return the slope of `column`, on the side `sign`, that adds `root_increase`² to the deviance.

    The limit is infinite in a direction of separation, and NaN if a fit fails.
    """
    if sign * find_divergent_slopes(problem, fit)[column] > 0:
        return sign * math.inf
    constraint = sign * problem.basis.whitening[column]
    origin = fit.parameters
    direction = solve_cholesky(fit.step.r, constraint)
    distance = root_increase * math.sqrt(constraint @ direction)
    estimate = float(constraint @ origin[: problem.rank])
    if fit.is_separated:
        # The information at a divergent fit is singular, so the search starts afresh.
        origin, direction = next(problem.iter_starts()), constraint
        distance = min(distance, 1 / _compute_within_scales(problem)[column])
        path = np.concatenate([direction, np.zeros(len(origin) - problem.rank)])
    else:
        path = fit.step.lift_coordinates(direction)
    path /= constraint @ direction

    @cache
    def compute_excess(offset: float) -> float:
        if not offset:
            return -root_increase
        start = origin + (estimate + offset - constraint @ origin[: problem.rank]) * path
        deviance = minimize_deviance(problem, fit.response, start, constraint).deviance
        return math.sqrt(max(deviance - fit.deviance, 0.0)) - root_increase

    inner = 0.0
    try:
        for _ in range(_MAX_DOUBLINGS):
            if compute_excess(distance) > 0:
                offset = brentq(compute_excess, inner, distance, xtol=_LIMIT_TOLERANCE * distance)
                return sign * (estimate + float(offset))
            inner, distance = distance, 2 * distance
    except FitError:
        return math.nan
    return sign * math.inf


def _compute_within_scales(problem: AbsorbedGlmProblem) -> Array:
    """Return the initial weighted root mean square of each within column, shape (p,)."""
    norms = np.linalg.norm(problem.coordinates[:, :-1], axis=0)
    return np.asarray(norms / abs(problem.r_factor.r[0, 0]))
