"""Additional starting values for a GLM whose deviance is not convex in the coefficients.

A multi-start search runs in memory, on a bounded subsample of the rows. Its results are only
starting values: each is refitted on all rows, and kept only if its likelihood is higher.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.row_values import GlmRows
from formreg.estimators.response import ResponseModel
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.solvers.irls import IrlsResult

# A smaller relative decrease in the deviance of all rows is within the solver's error.
MIN_RELATIVE_IMPROVEMENT = 1e-8
# The same threshold on the subsample, where the search converges only to _DESCENT_TOLERANCE.
_MIN_SUBSAMPLE_IMPROVEMENT = 1e-5
_DESCENT_TOLERANCE = 1e-7
_NONCONVEX_LINKS = {
    "gaussian": ("log", "inverse"),
    "binomial": ("cauchit",),
    "gamma": ("identity",),
    "inverse_gaussian": ("identity", "log"),
    "negative_binomial": ("identity", "sqrt"),
}
_MIN_SUBSAMPLE_ROWS, _MIN_ROWS_PER_COLUMN = 1000, 5
_MAX_STARTS, _MIN_STARTS = 72, 6
# The number of multiplications that one iteration of all starts may take.
_ITERATION_BUDGET = 20_000_000
_MAX_ITERATIONS = 40
_MAX_RESTARTS = 3
# The step size is multiplied by these factors after an accepted and a rejected step.
_STEP_GROWTH, _STEP_SHRINKAGE = 2, 0.3
# A ridge penalty, relative to the trace and absolute, that keeps the normal equations nonsingular.
_RELATIVE_RIDGE, _ABSOLUTE_RIDGE = 1e-12, 1e-300
# Random weights decay with this power of a row's rank, so that about `rank` rows dominate.
_WEIGHT_DECAY_EXPONENT = -8.0
# A random plane spans between 1 and 10**_MAX_LOG10_SLOPE times the range of the responses.
_MAX_LOG10_SLOPE = 2.5
# An infeasible start is contracted toward a feasible one by this factor, at most this many times.
_CONTRACTION_FACTOR, _MAX_CONTRACTIONS = 0.7, 30


def has_local_optima(response_model: ResponseModel) -> bool:
    """Return whether the deviance of `response_model` can have several local minima."""
    return response_model.link.name in _NONCONVEX_LINKS.get(response_model.family.base_name, ())


@np.errstate(all="ignore")
def find_restarts(
    problem: IrlsProblem, columns: ColumnIndices | None, result: IrlsResult
) -> list[Array]:
    """Return coefficients from which a fit may reach a lower deviance than `result`."""
    if not has_local_optima(problem.response_model) or result.status == "diverged":
        return []
    # The working weights of a poor local optimum can vanish, so the basis does not use them.
    r_factor = problem.map_reduce(GlmRows.compute_prior_r_factor, RFactor.merge_factor)
    whitening = problem.compute_whitening(r_factor, columns)[0]
    if not (rank := whitening.shape[1]):
        return []
    size = max(_MIN_SUBSAMPLE_ROWS, _MIN_ROWS_PER_COLUMN * rank)
    table = problem.map_reduce(
        partial(_draw_rows, result.coefficients, whitening, size), partial(_merge_rows, size)
    )
    subsample = _Subsample(problem.response_model, table[1], table[2], table[3], table[4:])
    start_count = _ITERATION_BUDGET // (table.shape[1] * rank**2)
    changes = subsample.draw_starts(min(max(start_count, _MIN_STARTS), _MAX_STARTS))
    deviances = subsample.minimize_deviances(changes)
    best = np.argsort(deviances)[:_MAX_RESTARTS]
    restarts = result.coefficients + changes[best] @ whitening.T
    # The search stalls at a boundary, so with a bounded link its deviances are only upper bounds.
    if problem.response_model.predictor_bounds:
        return list(restarts[best > 0])
    # Start 0 is the current optimum, so deviances[0] is its counterpart on the subsample.
    is_better = deviances[best] < (1 - _MIN_SUBSAMPLE_IMPROVEMENT) * deviances[0]
    full_deviances = problem.compute_deviance(restarts.T)
    is_better |= full_deviances < (1 - MIN_RELATIVE_IMPROVEMENT) * result.deviance
    return list(restarts[is_better])


@dataclass(frozen=True)
class _Subsample:
    """Rows whose linear predictor is `eta + change @ design`, for a change in the coefficients.

    `design` is whitened, with shape (rank, row_count). The methods take a batch of `changes`, with
    shape (start_count, rank).
    """

    response_model: ResponseModel
    y: Array
    weights: Array
    eta: Array
    design: Array

    def compute_deviances(self, changes: Array) -> Array:
        """Return the deviance for each row of `changes`; infinite if a mean is out of range."""
        model, eta = self.response_model, self.eta + changes @ self.design
        mean, (lower, upper) = model.link.compute_mean(eta), model.family.mean_bounds
        is_valid = (lower < mean) & (mean < upper)
        if model.link.name == "inverse":
            # A mean may cross the link's pole only toward the sign of its response.
            is_valid &= (eta * self.eta > 0) | (eta * self.y > 0)
        deviances: Array = model.compute_deviances(self.y, eta, mean) @ self.weights
        return np.where(is_valid.all(axis=1) & np.isfinite(deviances), deviances, np.inf)

    def solve_least_squares(self, targets: Array, weights: Array) -> Array:
        """Return the weighted least-squares coefficients for each row of `weights`."""
        relative_weights: Array = weights / weights.max(axis=1)[:, None]
        relative_weights = np.nan_to_num(relative_weights)
        weighted: Array = self.design * relative_weights[:, None]
        gram = weighted @ self.design.T
        ridge = _RELATIVE_RIDGE * np.trace(gram, axis1=1, axis2=2) + _ABSOLUTE_RIDGE
        gram += ridge[:, None, None] * np.eye(len(self.design))
        return np.asarray(np.linalg.solve(gram, weighted @ targets[..., None])[..., 0])

    def draw_starts(self, count: int) -> Array:
        """Return `count` feasible changes: zero, the constant model, and random starts."""
        targets, weights = self._draw_regression_problems(count)
        starts = self.solve_least_squares(targets - self.eta, weights)
        starts[0] = 0.0
        constant = self.response_model.link.transform_mean(np.average(self.y, weights=self.weights))
        center = self.solve_least_squares(constant - self.eta, self.weights[None])
        if not np.isfinite(self.compute_deviances(center)[0]):
            center = starts[:1]
        starts[1] = center
        for _ in range(_MAX_CONTRACTIONS):
            is_infeasible = np.isinf(self.compute_deviances(starts))
            if not is_infeasible.any():
                break
            starts[is_infeasible] = center + _CONTRACTION_FACTOR * (starts[is_infeasible] - center)
        return starts

    def _draw_regression_problems(self, count: int) -> tuple[Array, Array]:
        """Return random targets on the link scale and weights, each of shape (count, row_count)."""
        model, rng = self.response_model, np.random.default_rng(0)
        initial_mean = model.family.compute_initial_mean(self.y, self.weights)
        initial_eta = model.link.transform_mean(initial_mean)
        is_finite = np.isfinite(initial_eta)
        responses = np.where(is_finite, initial_eta, self.eta)
        targets = np.tile(responses, (count, 1))
        # There are three kinds. First, fits that a few random rows dominate.
        ranks = np.argsort(rng.random(targets.shape), axis=1) / len(self.design)
        weights = (1 + ranks) ** _WEIGHT_DECAY_EXPONENT
        # Second, fits that favour the rows whose deviance has the narrowest minimum.
        working_weights = model.compute_slopes_and_weights(responses, initial_mean)[1]
        weights[1::3] = np.where(is_finite, working_weights, 0.0) * np.sqrt(weights[1::3])
        # Third, steep planes through a row on the convex hull. The deviance of other rows is
        # asymptotically constant as their means tend to zero or infinity.
        heights = rng.normal(size=(len(targets[2::3]), len(self.design))) @ self.design
        pivots = responses[heights.argmin(axis=1), None]
        heights = (heights - heights.min(axis=1)[:, None]) / np.ptp(heights, axis=1)[:, None]
        slopes = np.ptp(responses) * 10 ** rng.uniform(0, _MAX_LOG10_SLOPE, pivots.shape)
        if (model.family.name, model.link.name) == ("gaussian", "log"):
            slopes = -slopes
        targets[2::3], weights[2::3] = pivots + slopes * np.nan_to_num(heights), 1.0
        return targets, weights

    def minimize_deviances(self, changes: Array) -> Array:
        """Improve each row of `changes` in place by damped IRLS, and return the deviances."""
        model = self.response_model
        deviances, step_sizes = self.compute_deviances(changes), np.ones(len(changes))
        active = np.flatnonzero(np.isfinite(deviances))
        for _ in range(_MAX_ITERATIONS):
            if not active.size:
                break
            eta = self.eta + changes[active] @ self.design
            mean = model.link.compute_mean(eta)
            residuals, weights = model.compute_working_values(self.y, eta, mean)
            steps = self.solve_least_squares(residuals, weights * self.weights)
            trials = changes[active] + step_sizes[active, None] * steps
            decreases = deviances[active] - self.compute_deviances(trials)
            is_better = decreases > 0
            changes[active[is_better]] = trials[is_better]
            deviances[active[is_better]] -= decreases[is_better]
            factors = np.where(is_better, _STEP_GROWTH, _STEP_SHRINKAGE)
            step_sizes[active] = np.minimum(step_sizes[active] * factors, 1.0)
            active = active[np.abs(decreases) > _DESCENT_TOLERANCE * deviances[active]]
        return np.asarray(self.compute_deviances(changes))


def _draw_rows(coefficients: Array, whitening: Array, size: int, rows: GlmRows) -> Array:
    """Return a column of (key, y, weight, eta, whitened x) for the `size` rows with the least keys.

    A key is a hash of the row's values, so the subsample does not depend on order or partitions.
    """
    expanded = rows.matrix.layout.expand_coefficients(coefficients)
    expanded_whitening = rows.matrix.layout.expand_coefficients(whitening)

    def draw_block(block: DesignBlock) -> Array:
        y, eta = rows.y[block.rows], rows.compute_linear_predictor(block, expanded)
        keys = pd.util.hash_array(pd.util.hash_array(y) ^ pd.util.hash_array(eta.astype("f4")))
        weights = rows.apply_prior_weights(np.ones(len(y)), block)
        whitened = block.multiply_coefficients(expanded_whitening)
        return _merge_rows(size, np.vstack([keys, y, weights, eta, whitened]))

    return rows.matrix.reduce_blocks(draw_block, partial(_merge_rows, size))


def _merge_rows(size: int, *tables: Array) -> Array:
    """Return the `size` columns of `tables` with the least keys, which are in the first row."""
    table = np.hstack(tables)
    return table[:, np.argsort(table[0])[:size]]
