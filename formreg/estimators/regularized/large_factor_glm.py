"""Elastic-net GLMs with large factors, by proximal Newton steps in time linear in their levels.

One pass over the rows serves a batch of training folds. The information is reused between steps and
penalties, until the coefficients have moved too far or the iteration converges slowly.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import override

import numpy as np

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.regularized.batched_glm_path import (
    CONVERGENCE_TOLERANCE,
    HESSIAN_DRIFT_TOLERANCE,
    MAX_BATCH_FOLDS,
)
from formreg.estimators.regularized.glm_solver import DEVIANCE_OFFSET, create_null_model_error
from formreg.estimators.regularized.large_factor_objective import BatchObjective, Information
from formreg.estimators.regularized.level_statistics import LargeFactor
from formreg.estimators.regularized.penalty import PenalizedProblem, PenaltyOptions
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.numerics.arrays import Array
from formreg.numerics.solvers.indicator_elastic_net import compute_l1_changes
from formreg.progress import ProgressBar

# Limits on the cells in the information of one model, and of a batch.
_MAX_MODEL_CELLS = 50_000_000
_MAX_BATCH_CELLS = 4_000_000
# The tolerance of the reported fit, which is the error that `IrlsSolver` leaves.
_FINAL_TOLERANCE = 1e-18
# The tolerance of a sweep over several factors, relative to that of the Newton decrement, and
# its maximum relative to the deviance, which is small because sweeps can converge slowly.
_SWEEP_TOLERANCE_RATIO, _MAX_SWEEP_TOLERANCE = 1e-3, 1e-15
# The most that the last step at a penalty may change the coefficient of a level.
_MAX_LEVEL_STEP = 1e-2
# The tolerance of a sweep for a Gaussian response, relative to the response's variance.
_GAUSSIAN_SWEEP_TOLERANCE = 1e-20
_MAX_ITERATIONS, _MAX_HALVINGS = 500, 60
# The information is recomputed if a decrement exceeds this fraction of the previous one.
_SLOW_CONVERGENCE_RATE = 0.1
# A step is halved if it raises the objective by this fraction of the deviance, or if the slope at
# its end is this fraction of the decrement, as it is when Fisher scoring oscillates.
_INCREASE_TOLERANCE, _OVERSHOOT_TOLERANCE = 1e-9, 0.5
# A level's information is raised until its squared working residual is at most this multiple of
# the deviance, because the tolerance of `IndicatorSolver` is relative to the residuals.
_MAX_RESIDUAL_RATIO = 1e4


class _NewtonIteration:
    """Proximal Newton iteration on `objective`, in its standardized coefficients."""

    def __init__(self, objective: BatchObjective) -> None:
        self._objective = objective
        self._is_penalized = np.arange(objective.scales.shape[1]) > 0
        self._information: Information | None = None
        # The coefficients at which `_information` was computed.
        self._origin = np.zeros(objective.scales.shape)

    def _compute_gradients(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the gradients, and the deviances plus the offset of the convergence test."""
        gradients, deviances = self._objective.compute_gradients(coefficients)
        return gradients, deviances + DEVIANCE_OFFSET / self._objective.total_weights[:, 0]

    def solve_path(self, penalties: Array, shifted_start: Array, progress: ProgressBar) -> Array:
        """Return shifted coefficients of shape (len(folds), len(penalties), column_count)."""
        paths = np.empty((len(self._origin), len(penalties), len(shifted_start)))
        previous = latest = self._objective.scale_coefficients(shifted_start)
        log_steps = np.diff(np.log(penalties)).tolist()
        for index, penalty in enumerate(penalties.tolist()):
            # The path is extrapolated in the logarithm of the penalty, up to a sign change.
            is_extrapolated = index > 1 and log_steps[index - 2] < 0
            ratio = min(log_steps[index - 1] / log_steps[index - 2], 1) if is_extrapolated else 0
            start = latest + ratio * (latest - previous)
            start *= (start * latest > 0) | ~self._is_penalized
            solution = self.solve_at_penalty(penalty, start, latest, CONVERGENCE_TOLERANCE)
            previous, latest = latest, solution
            paths[:, index] = solution / self._objective.scales
            progress.add_progress(len(paths))
        return paths

    @np.errstate(all="ignore")
    def solve_at_penalty(
        self, penalty: float, start: Array, fallback_start: Array, tolerance: float
    ) -> Array:
        """Iterate until each Newton decrement is at most `tolerance` times the deviance.

        A model with a mean out of range at `start` begins at `fallback_start`.
        """
        l1 = self._objective.options.l1_ratio * penalty * self._is_penalized
        l2 = penalty * self._is_penalized - l1
        coefficients, (gradients, deviances) = start, self._compute_gradients(start)
        if np.isnan(deviances).any():
            coefficients = np.where(np.isnan(deviances)[:, None], fallback_start, start)
            gradients, deviances = self._compute_gradients(coefficients)
        solutions, is_pending = np.empty(start.shape), np.ones(len(start), bool)
        previous_decrements, is_slow = np.full(len(start), np.inf), False
        for _ in range(_MAX_ITERATIONS):
            if np.isnan(deviances).any():
                break
            information = self._information
            if (
                is_slow
                or not information
                or self._has_drifted(information, coefficients, deviances)
            ):
                min_diagonal = gradients**2 / (_MAX_RESIDUAL_RATIO * deviances[:, None])
                information = self._objective.compute_information(coefficients, min_diagonal)
                self._information, self._origin = information, coefficients
            sweep_tolerances = (
                min(_SWEEP_TOLERANCE_RATIO * tolerance, _MAX_SWEEP_TOLERANCE) * deviances
            )
            steps = information.solve_steps(coefficients, gradients, penalty, sweep_tolerances)
            decrements = information.compute_squared_norms(steps) + np.vecdot(l2 * steps, steps)
            solutions[is_pending] = (coefficients + steps)[is_pending]
            is_pending &= ~(decrements <= tolerance * deviances) | self._has_long_level_step(steps)
            if not is_pending.any():
                return solutions
            steps[~is_pending] = 0.0
            is_slow = (decrements > _SLOW_CONVERGENCE_RATE * previous_decrements)[is_pending].any()
            previous_decrements = decrements
            coefficients, gradients, deviances = self._search_line(
                coefficients, steps, decrements, deviances, (l1, l2)
            )
        raise FitError(
            f"the proximal Newton solver did not converge at penalty {penalty:g} for the "
            f"{self._objective.problem.response_model.name} family. A fitted mean may tend to "
            "zero or infinity. Use a larger penalty, or remove terms."
        )

    def _has_long_level_step(self, steps: Array) -> Array:
        """Return a mask of the models whose `steps` change a level's log odds or log mean much.

        The decrement does not show that for a level whose mean is near a bound.
        """
        objective = self._objective
        if not objective.problem.response_model.is_canonical:
            return np.zeros(len(steps), bool)
        level_steps = (steps / objective.scales).take(objective.indicator_columns, 1)
        return np.asarray(np.abs(level_steps).max(axis=1) > _MAX_LEVEL_STEP)

    def _has_drifted(self, information: Information, coefficients: Array, deviances: Array) -> bool:
        """Return whether any model's `coefficients` are too far from those of `information`."""
        drifts = information.compute_squared_norms(coefficients - self._origin)
        return bool((drifts > HESSIAN_DRIFT_TOLERANCE * deviances).any())

    def _search_line(
        self,
        start: Array,
        steps: Array,
        decrements: Array,
        start_deviances: Array,
        penalty_weights: tuple[Array, Array],
    ) -> tuple[Array, Array, Array]:
        """Halve each of `steps` until it is acceptable, for the L1 and L2 `penalty_weights`.

        Return the new coefficients, gradients and deviances. A deviance is NaN after a failure.
        """
        (l1, l2), sizes = penalty_weights, np.ones(len(start))
        for _ in range(_MAX_HALVINGS):
            changes = sizes[:, None] * steps
            coefficients = start + changes
            gradients, deviances = self._compute_gradients(coefficients)
            l1_changes = compute_l1_changes(start, changes, l1)
            penalty_changes = l1_changes + np.vecdot(l2 * (start + changes / 2), changes)
            increases = deviances - start_deviances + 2 * penalty_changes
            end_slopes = l1_changes + np.vecdot(l2 * coefficients - gradients, changes)
            is_accepted = increases <= _INCREASE_TOLERANCE * start_deviances
            is_accepted &= end_slopes <= _OVERSHOOT_TOLERANCE * sizes * decrements
            if is_accepted.all():
                break
            sizes[~is_accepted] /= 2
        return coefficients, gradients, np.where(is_accepted, deviances, np.nan)


class _LeastSquaresIteration(_NewtonIteration):
    """The iteration for a Gaussian response, whose quadratic model at `null_start` is exact."""

    def __init__(self, objective: BatchObjective, null_start: Array) -> None:
        super().__init__(objective)
        self._origin = objective.scale_coefficients(null_start)
        self._null_gradients, self._null_deviances = objective.compute_gradients(self._origin)
        self._hessians = objective.compute_information(self._origin, np.zeros(self._origin.shape))

    @override
    def solve_at_penalty(
        self, penalty: float, start: Array, fallback_start: Array, tolerance: float
    ) -> Array:
        """Take one step. For the final `tolerance`, its gradient comes from the residuals."""
        if tolerance == _FINAL_TOLERANCE:
            gradients = self._objective.compute_gradients(start)[0]
        else:
            gradients = self._null_gradients - self._hessians.multiply_steps(start - self._origin)
        tolerances = _GAUSSIAN_SWEEP_TOLERANCE * self._null_deviances
        return start + self._hessians.solve_steps(start, gradients, penalty, tolerances)


def find_large_factors(
    spec: DesignSpec, sample: Sample, options: PenaltyOptions, allows_crossed: bool
) -> list[LargeFactor]:
    """Return the factors for a `LargeFactorGlmSolver`, or none if it does not apply.

    There is at most one unless `allows_crossed`.
    """
    if options.includes_zero:
        return []
    factors = []
    if allows_crossed and sample.is_in_memory:
        factors = LargeFactor.find_crossed_factors(spec)
    if not factors and (factor := LargeFactor.find_in_design(spec)):
        factors = [factor]
    return factors if _count_model_cells(factors, sample) <= _MAX_MODEL_CELLS else []


def _count_model_cells(factors: Sequence[LargeFactor], sample: Sample) -> int:
    """Return a bound on the cells in the information of one model, with its cross table."""
    cell_count = sum(factor.cell_count for factor in factors)
    if pair_count := math.comb(len(factors), 2):
        cell_count += pair_count * sample.metadata.row_counts.used_count
    return cell_count


class LargeFactorGlmSolver:
    """The elastic-net GLM on the rows of `problem`, whose design has the large `factors`.

    `scales` has the scale of each column, shape (column_count,). It is infinite for the intercept
    and for a column that is fixed at zero.
    """

    def __init__(
        self, factors: Sequence[LargeFactor], problem: IrlsProblem, options: PenaltyOptions
    ) -> None:
        self._factors, self._problem, self._options = factors, problem, options
        self._full_objective = BatchObjective(factors, problem, options, None, np.arange(1))
        self.scales = np.append(np.inf, self._full_objective.scales[0, 1:])
        self._null_coefficients = problem.fit_null_coefficients()

    @cached_property
    def null_problem(self) -> PenalizedProblem:
        """The IRLS least-squares problem at the null model, which determines the penalty grid."""
        objective, coefficients = self._full_objective, self._null_coefficients[None]
        gradients, deviances = objective.compute_gradients(coefficients)
        if np.isnan(deviances[0]) or not np.isfinite(coefficients).all():
            raise create_null_model_error(self._problem.response_model)
        information = objective.compute_information(coefficients, np.zeros(gradients.shape))
        return information.build_null_problem(gradients)

    def _create_iteration(self, objective: BatchObjective) -> _NewtonIteration:
        """Create the kind of iteration that suits the family."""
        if self._problem.response_model.family.name == "gaussian":
            return _LeastSquaresIteration(objective, self._null_coefficients)
        return _NewtonIteration(objective)

    def compute_paths(self, splitter: FoldSplitter | None, penalties: Array) -> Array:
        """Compute the result of `compute_glm_paths`, at positive and decreasing `penalties`."""
        folds = np.arange(splitter.fold_count + 1 if splitter else 1)
        cell_count = _count_model_cells(self._factors, self._problem.sample)
        batch_size = min(math.ceil(_MAX_BATCH_CELLS / cell_count), MAX_BATCH_FOLDS)
        paths = []
        with ProgressBar("penalties", len(folds) * len(penalties)) as progress:
            for batch in np.array_split(folds, math.ceil(len(folds) / batch_size)):
                iteration = self._create_iteration(
                    BatchObjective(self._factors, self._problem, self._options, splitter, batch)
                )
                paths.append(iteration.solve_path(penalties, self._null_coefficients, progress))
        return np.concatenate(paths)

    def solve_at_penalty(self, penalty: float, start: Array) -> Array:
        """Return the shifted coefficients at `penalty`, from the shifted coefficients `start`."""
        objective = self._full_objective
        start, null_start = objective.scale_coefficients(start), self._null_coefficients[None]
        iteration = self._create_iteration(objective)
        solution = iteration.solve_at_penalty(penalty, start, null_start, _FINAL_TOLERANCE)
        return np.asarray(solution[0] / objective.scales[0])
