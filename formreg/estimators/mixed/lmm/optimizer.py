"""The global minimum of the profiled deviance.

The deviance can have several local minima if a grouping has few informative levels, or if its
uncorrelated effects have collinear columns. Such groupings are restarted from both extremes.
"""

import numpy as np

from formreg.errors import FitError
from formreg.estimators.mixed.identifiability import create_flat_likelihood_error, format_terms
from formreg.estimators.mixed.lmm.newton import (
    MAX_ITERATIONS,
    Iterate,
    evaluate_axes,
    minimize_locally,
)
from formreg.estimators.mixed.lmm.problem import LmmProblem
from formreg.estimators.mixed.parameterization import PrincipalAxes, compute_principal_axes

# The information about a direction of Psi, per level and at Psi = I, is zero below the first bound
# plus the second times the squared change that the direction makes to the covariance of the rows.
_MIN_INFORMATION, _MIN_RELATIVE_INFORMATION = 1e-14, 1e-10
# A grouping takes part in a direction without information if it has an entry above this.
_MIN_LOADING = 1e-3
# A grouping is restarted if fewer levels than this inform some direction of its covariance, unless
# each of its variances is at least this fraction of the variance of its least-squares effects.
_MIN_INFORMATIVE_LEVELS, _MIN_RELIABILITY = 10.0, 0.95
# It takes part in such a direction if it has an entry above this.
_MIN_WEAK_LOADING = 0.2
# It is also restarted if its whitened columns have a singular value below this.
_MIN_SINGULAR_VALUE = 0.7
# The large start has scales of this many units.
_LARGE_SCALE = 10.0


def minimize_deviance(problem: LmmProblem, reml: bool) -> Iterate:
    """Return the optimum. Raise DataError if it is not unique, and FitError if it is not found."""
    size = len(problem.layout.level_counts)
    start = evaluate_axes(problem, PrincipalAxes(np.eye(size), np.ones(size)), reml)
    optimum = None
    if start is not None:
        _check_information(start)
        optimum = minimize_locally(start, uses_scoring=True)
    if optimum is None:
        if dense_problem := problem.convert_to_dense():
            return minimize_deviance(dense_problem, reml)
        raise FitError(
            f"the variances of {format_terms(problem.groupings)} did not converge: either the "
            "residual variance is lost in the rounding error of the others, or Newton's method "
            f"needs more than {MAX_ITERATIONS} iterations. Check the response, or remove random "
            "terms."
        )
    for axes in _list_restarts(optimum):
        start = evaluate_axes(problem, axes, reml)
        other = start and minimize_locally(start, False, optimum.deviance)
        if other is not None and other.deviance < optimum.deviance - optimum.rounding_error:
            optimum = other
    return optimum


def _list_restarts(optimum: Iterate) -> list[PrincipalAxes]:
    """Return the starts for the groupings that need a restart, with the others as at `optimum`.

    Their scales are all large, all zero, or have one axis moved onto or off the boundary.
    """
    problem, (rotation, scales) = optimum.problem, optimum.axes
    eigenvalues, eigenvectors = np.linalg.eigh(optimum.scaled_information)
    is_weak = np.abs(eigenvectors[:, eigenvalues < _MIN_INFORMATIVE_LEVELS]) > _MIN_WEAK_LOADING
    has_shrinkage = np.square(scales / optimum.units) < _MIN_RELIABILITY
    small_scales, large_scales = scales.copy(), scales.copy()
    for whitening, grouping in zip(problem.whitenings, problem.layout.groupings, strict=True):
        norms = np.linalg.norm(whitening.block_coordinates, axis=1)
        singular_value, columns = norms[norms > 0].min(), grouping.columns
        if singular_value < _MIN_SINGULAR_VALUE or (
            is_weak[grouping.parameters].any() and has_shrinkage[columns].any()
        ):
            small_scales[columns] = 0.0
            large_scales[columns] = _LARGE_SCALE * optimum.units[columns].max() / singular_value
    opposite_scales = np.where(scales > 0, small_scales, large_scales)
    single_changes = np.where(np.diag(has_shrinkage), opposite_scales, scales)
    starts = dict.fromkeys(map(tuple, (scales, large_scales, small_scales, *single_changes)))
    block_sizes = problem.layout.block_sizes
    return [compute_principal_axes(rotation * start, block_sizes) for start in list(starts)[1:]]


def _check_information(start: Iterate) -> None:
    """Raise DataError if the likelihood is constant along some direction of Psi."""
    layout = start.problem.layout
    scaling = layout.level_counts[layout.parameter_rows] ** -0.5
    information = start.derivatives.information * scaling * scaling[:, None]
    for whitening, grouping in zip(start.problem.whitenings, layout.groupings, strict=True):
        coordinates, own = whitening.block_coordinates, grouping.parameters
        changes = (coordinates @ grouping.basis @ coordinates.T).reshape(len(grouping.basis), -1)
        information[own, own] -= _MIN_RELATIVE_INFORMATION * changes @ changes.T
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    if eigenvalues[0] > _MIN_INFORMATION:
        return
    groupings = [
        grouping
        for grouping, positions in zip(start.problem.groupings, layout.groupings, strict=True)
        if np.abs(eigenvectors[positions.parameters, 0]).max() > _MIN_LOADING
    ]
    raise create_flat_likelihood_error(groupings)
