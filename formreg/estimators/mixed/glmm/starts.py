"""The starting values of a GLMM, and restarts where its likelihood can have several maxima."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from formreg.errors import FitError
from formreg.estimators.mixed.glmm.marginal import GlmmProblem, Parameters, evaluate_at_zero_modes
from formreg.estimators.mixed.glmm.optimizer import Optimum, VarianceBlock, minimize_objective
from formreg.numerics.arrays import Array

# Standard deviations of the whitened random effects, on the scale of eta. Estimates above
# _LARGE_SD arise from nearly separated groups.
_SMALL_SD, _INITIAL_SD, _LARGE_SD = 0.05, 0.6, 3.0
# In simulations, a second maximum occurred only with a large standard deviation, or with few
# levels and either a correlation or a loss that is not convex. Only small data is restarted.
_MAX_RESTART_LEVEL_COUNT, _MAX_RESTART_ROW_COUNT = 15, 5000
# A smaller decrease in the objective is within the error of the optimizer.
_MIN_IMPROVEMENT = 1e-7


def find_best_optimum(
    problem: GlmmProblem,
    coefficients: Array,
    blocks: Sequence[VarianceBlock],
    needs_covariance: bool,
) -> Optimum:
    """Return the lowest minimum of the objective from the starting `coefficients`.

    Raise FitError if the first start does not converge.
    """
    root_dispersion = _INITIAL_SD * problem.likelihood.estimates_dispersion
    factor = _INITIAL_SD * np.eye(len(problem.structure.columns))
    start = Parameters(coefficients, factor, root_dispersion)
    best = _minimize_from_start(problem, start, blocks, needs_covariance)
    for restart in _iter_restarts(problem, start, best.evaluation.parameters, blocks):
        with suppress(FitError):
            candidate = _minimize_from_start(problem, restart, blocks, False).evaluation
            if candidate.objective < best.evaluation.objective - _MIN_IMPROVEMENT:
                best = minimize_objective(candidate, blocks, needs_covariance)
    return best


def _minimize_from_start(
    problem: GlmmProblem, start: Parameters, blocks: Sequence[VarianceBlock], needs_covariance: bool
) -> Optimum:
    """Return the local minimum that is reached from `start`, or raise FitError."""
    try:
        return minimize_objective(evaluate_at_zero_modes(problem, start), blocks, needs_covariance)
    except np.linalg.LinAlgError:
        raise FitError(
            "glmer did not converge: the working weights overflowed. Check the offset and the "
            "predictors for extreme values."
        ) from None


def _iter_restarts(
    problem: GlmmProblem, start: Parameters, estimate: Parameters, blocks: Sequence[VarianceBlock]
) -> Iterator[Parameters]:
    """Yield starts with other variances than `start`, if `estimate` may be only a local optimum."""
    if len(problem.likelihood.y) > _MAX_RESTART_ROW_COUNT:
        return
    has_large_sd = np.linalg.norm(estimate.factor, 2) > _LARGE_SD
    uncertain = [
        columns
        for columns, level_count in blocks
        if has_large_sd or level_count <= _MAX_RESTART_LEVEL_COUNT
    ]
    correlated = [columns for columns in uncertain if columns.stop - columns.start > 1]
    coefficients, identity = start.coefficients, np.eye(len(start.factor))
    is_nonconvex = not problem.likelihood.is_convex
    if has_large_sd or correlated or (uncertain and is_nonconvex):
        yield Parameters(coefficients, _LARGE_SD * identity, _SMALL_SD * start.root_dispersion)
    if uncertain and is_nonconvex:
        yield Parameters(coefficients, _SMALL_SD * identity, start.root_dispersion)
    for sign in (1, -1) if correlated else ():
        # Every column of the block is correlated almost perfectly with the first.
        factor = start.factor.copy()
        for columns in correlated:
            block = factor[columns, columns]
            block *= _SMALL_SD
            block[0, 0], block[1:, 0] = 1.0, sign
        yield Parameters(coefficients, factor, start.root_dispersion)
