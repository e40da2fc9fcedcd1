"""Elastic-net GLM paths for all training folds at once, by batched proximal Newton steps.

One pass over the rows gives the gradient for every fold and, on small data, for several penalties.
The iteration starts from a linear extrapolation of the path, updates only a working set of columns,
and reuses its Hessian until the coefficients have moved too far from where it was computed. A model
that does not converge in a few steps falls back to IRLS.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.row_values import GlmRows, RowMask
from formreg.estimators.regularized.glm_solver import PenalizedGlmSolver
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.solvers.block_pivoting import BlockPivotingSolver
from formreg.numerics.solvers.conjugate_gradient import solve_ridge_systems
from formreg.parallel import split_rows
from formreg.progress import ProgressBar

# A model has converged when its Newton decrement is at most this fraction of its mean deviance.
CONVERGENCE_TOLERANCE = 1e-8
# Conjugate gradients solve for a step well within the convergence tolerance.
_CONJUGATE_GRADIENT_TOLERANCE = 0.01 * CONVERGENCE_TOLERANCE
# Recompute the Hessians when the squared distance moved exceeds this fraction of the mean deviance.
HESSIAN_DRIFT_TOLERANCE = 3e-3
# The fallback can be loose, because the selected penalty is solved again at full accuracy.
_IRLS_TOLERANCE = 1e-2
# Relative allowance for rounding in the KKT condition |gradient| <= l1.
_KKT_TOLERANCE = 1e-9
# A column with |gradient| / l1 above this is likely to become active, so it joins the working set.
_WORKING_SET_KKT_RATIO = 0.8
_MAX_NEWTON_STEPS = 10
# Limits on memory: columns per Hessian, folds per batch, and Hessian cells per batch.
_MAX_HESSIAN_COLUMNS = 1000
MAX_BATCH_FOLDS = 24
_MAX_HESSIAN_CELLS = 12_000_000
# With more active columns per row than this, a Hessian costs more than Hessian-free steps.
_MAX_ACTIVE_COLUMNS_PER_ROW = 1.5
# The interpreter's overhead per pass is negligible at this many design cells, over all models.
_TARGET_PASS_CELLS = 600_000
# The most penalties to solve at once. With no more rows than columns, the path cannot be
# extrapolated far.
_MAX_TALL_BATCH_PENALTIES = 8
_MAX_WIDE_BATCH_PENALTIES = 2
# Above this many multiplications per Hessian, it is faster to use factor codes, model by model.
_MAX_DENSE_HESSIAN_COST = 2e7
# The length of the finite-difference step for a Hessian-vector product, and a floor on the norm of
# the direction that prevents division by zero.
_DIFFERENCE_STEP = 1e-6
_MIN_DIRECTION_NORM = 1e-150


def compute_glm_paths(
    full_solver: PenalizedGlmSolver, splitter: FoldSplitter | None, penalties: Array
) -> Array:
    """Compute shifted coefficients of shape (fold_count + 1, len(penalties), column_count).

    The first axis has each training fold of `splitter`, if any, and then the fit to all rows. The
    IRLS problem of `full_solver` must also read `splitter.column_names`.
    """
    folds = np.arange(splitter.fold_count + 1 if splitter else 1)
    hessian_size = min(full_solver.irls_problem.spec.column_count, _MAX_HESSIAN_COLUMNS)
    folds_per_batch = min(_MAX_HESSIAN_CELLS // hessian_size**2, MAX_BATCH_FOLDS)
    with ProgressBar("penalties", len(folds) * len(penalties)) as progress:
        paths = [
            _compute_batch_paths(full_solver, splitter, batch, penalties, progress)
            for batch in np.array_split(folds, math.ceil(len(folds) / folds_per_batch))
        ]
    return np.concatenate(paths)


def _compute_batch_paths(
    full_solver: PenalizedGlmSolver,
    splitter: FoldSplitter | None,
    folds: Array,
    penalties: Array,
    progress: ProgressBar,
) -> Array:
    """Compute the paths of `folds`, where the index after the last fold means all the rows."""
    problem = full_solver.irls_problem

    def create_fold_solver(fold: int) -> PenalizedGlmSolver:
        if splitter is None or fold == splitter.fold_count:
            return full_solver
        row_filter = partial(splitter.select_training_rows, fold)
        return PenalizedGlmSolver(replace(problem, row_filter=row_filter), full_solver.options)

    row_count = problem.sample.metadata.row_counts.used_count
    column_count = problem.spec.column_count
    penalties_per_batch = min(
        _TARGET_PASS_CELLS // (row_count * column_count * len(folds)) + 1,
        _MAX_TALL_BATCH_PENALTIES if row_count > column_count else _MAX_WIDE_BATCH_PENALTIES,
        len(penalties),
    )
    mask = None
    if splitter:
        mask = partial(splitter.get_training_mask, np.tile(folds, penalties_per_batch))
    fold_solvers = [create_fold_solver(fold) for fold in folds]
    solver = _BatchedNewtonSolver(problem, fold_solvers, penalties_per_batch, mask)
    return solver.solve_path(penalties, full_solver.null_coefficients, progress)


@dataclass(frozen=True)
class _HessianCache:
    """Each model's mean Hessian on its working set of standardized columns."""

    # Shape (model_count, working_set_size): indices into a flat (model_count, column_count) array.
    flat_indices: Array
    # The coefficients of the working set, and the mean deviances, where the Hessians were computed.
    origin: Array
    deviances: Array
    solver: BlockPivotingSolver

    def find_incomplete_models(self, is_required: Array) -> Array:
        """Return a mask of the models with an `is_required` column outside their working set."""
        is_missing = is_required.copy()
        is_missing.ravel()[self.flat_indices] = False
        return np.asarray(is_missing.any(axis=1))

    def is_reusable(self, coefficients: Array, is_required: Array) -> bool:
        """Return whether all Hessians have their required columns and are near `coefficients`."""
        if self.find_incomplete_models(is_required).any():
            return False
        displacements = coefficients.take(self.flat_indices) - self.origin
        drifts = self.solver.compute_squared_norms(displacements)
        return not (drifts > HESSIAN_DRIFT_TOLERANCE * self.deviances).any()


class _BatchedNewtonSolver:
    """Proximal Newton iteration for each fold at each of `penalties_per_batch` penalties.

    A model is one (penalty, fold) pair, with the fold varying fastest. Coefficients, gradients and
    the penalty weights `l1` and `l2` have shape (model_count, column_count), and are standardized
    unless they are named shifted. `mask` selects each model's training rows.
    """

    def __init__(
        self,
        problem: IrlsProblem,
        fold_solvers: list[PenalizedGlmSolver],
        penalties_per_batch: int,
        mask: RowMask | None,
    ) -> None:
        self._problem, self._mask = problem, mask
        self._fold_solvers, self._penalties_per_batch = fold_solvers, penalties_per_batch
        self._model_solvers = fold_solvers * penalties_per_batch
        spec = problem.spec
        self._is_penalized = np.arange(spec.column_count) >= spec.formula.rhs.intercept
        scales = [solver.scales for solver in self._model_solvers]
        self._scales = np.where(self._is_penalized, scales, 1.0)
        self._finite_scales = np.where(np.isfinite(self._scales), self._scales, 0.0)
        self._total_weights = np.array([[solver.total_weight] for solver in self._model_solvers])
        self._gradient_divisors = self._total_weights * self._scales
        self._row_count = problem.sample.metadata.row_counts.used_count
        self._hessian_cache: _HessianCache | None = None

    def solve_path(
        self, penalties: Array, null_coefficients: Array, progress: ProgressBar
    ) -> Array:
        """Return shifted coefficients of shape (fold_count, len(penalties), column_count)."""
        # Two copies of the null model start the extrapolation.
        path = [np.tile(null_coefficients, (len(self._fold_solvers), 1))] * 2
        for batch in split_rows(len(penalties), self._penalties_per_batch):
            batch_size = batch.stop - batch.start
            # A short final batch is padded with its last penalty.
            offsets = np.minimum(np.arange(self._penalties_per_batch), batch_size - 1)
            # The path is smooth, so linear extrapolation saves a pass. It stops at a sign change.
            previous, latest = path[-2:]
            starts = latest + (1 + offsets[:, None, None]) * (latest - previous)
            starts *= (starts * latest > 0) | ~self._is_penalized
            solutions = self._run_newton(penalties[batch][offsets], starts)[:batch_size]
            for offset, fold in np.argwhere(np.isnan(solutions[:, :, 0])).tolist():
                fallback_starts = solutions[offset - 1] if offset else starts[0]
                solutions[offset, fold] = self._fold_solvers[fold].solve_at_penalty(
                    penalties[batch][offset], fallback_starts[fold], _IRLS_TOLERANCE
                )
            path.extend(solutions)
            progress.add_progress(len(self._fold_solvers) * batch_size)
        return np.stack(path[2:], axis=1)

    @np.errstate(all="ignore")
    def _run_newton(self, penalties: Array, starts: Array) -> Array:
        """Iterate from the shifted `starts`, shape (len(penalties), fold_count, column_count).

        Return shifted coefficients of that shape, which are NaN for a model that did not converge.
        """
        strengths = np.outer(np.repeat(penalties, len(self._fold_solvers)), self._is_penalized)
        l1 = self._fold_solvers[0].options.l1_ratio * strengths
        l2 = strengths - l1
        coefficients = starts.reshape(self._scales.shape) * self._finite_scales
        for _ in range(_MAX_NEWTON_STEPS):
            steps, decrements, deviances = self._compute_steps(coefficients, l1, l2)
            has_converged = decrements <= CONVERGENCE_TOLERANCE * deviances
            has_failed = np.isnan(decrements)
            steps[has_failed] = 0.0
            coefficients += steps
            if (has_converged | has_failed).all():
                break
        coefficients[~has_converged] = np.nan
        return np.asarray(coefficients / self._scales).reshape(starts.shape)

    def _compute_gradients(self, coefficients: Array) -> Array:
        """Compute the gradient of each model's mean log-likelihood at `coefficients`."""
        shifted = coefficients / self._scales
        compute = partial(GlmRows.compute_gradient, coefficients=shifted.T, mask=self._mask)
        gradient_sums = self._problem.map_reduce(compute, add).T
        return np.asarray(np.divide(gradient_sums, self._gradient_divisors, order="C"))

    def _compute_steps(
        self, coefficients: Array, l1: Array, l2: Array
    ) -> tuple[Array, Array, Array]:
        """Compute each model's proximal Newton step, Newton decrement and mean deviance.

        The decrement is the step's squared length in the Hessian's metric. It is NaN if there is
        no step, and infinite if the working set lacks a column that violates the KKT conditions.
        """
        gradients = self._compute_gradients(coefficients)
        is_active = (coefficients != 0) | (l1 == 0)
        active_count = int(np.add.reduce(is_active, axis=1).max())
        if active_count > min(_MAX_ACTIVE_COLUMNS_PER_ROW * self._row_count, _MAX_HESSIAN_COLUMNS):
            return self._compute_hessian_free_steps(coefficients, gradients, l1, l2)
        is_required = is_active | (np.abs(gradients) > l1 * (1 + _KKT_TOLERANCE))
        cache, is_incomplete = self._hessian_cache, np.zeros(len(l1), dtype=bool)
        if not (cache and cache.is_reusable(coefficients, is_required)):
            kkt_ratios = np.where(is_active, np.inf, np.abs(gradients) / l1)
            cache = self._build_hessian_cache(coefficients, kkt_ratios, active_count)
            self._hessian_cache, is_incomplete = cache, cache.find_incomplete_models(is_required)
        indices, steps = cache.flat_indices, np.zeros(coefficients.shape)
        arguments = (array.take(indices) for array in (gradients, coefficients, l1, l2))
        steps.ravel()[indices], decrements = cache.solver.solve_penalized_steps(*arguments)
        return steps, decrements + np.where(is_incomplete, np.inf, 0.0), cache.deviances

    def _compute_hessian_free_steps(
        self, coefficients: Array, gradients: Array, l1: Array, l2: Array
    ) -> tuple[Array, Array, Array]:
        """Compute ridge steps by conjugate gradients, with the result of `_compute_steps`.

        Hessian-vector products are finite differences of gradients. An L1 penalty gives no step.
        """
        if l1.any():
            return np.zeros(l1.shape), np.full(len(l1), np.nan), np.zeros(len(l1))

        def multiply_hessians(directions: Array) -> Array:
            norms = compute_norms(directions, axis=1)[:, None]
            increments = _DIFFERENCE_STEP / (norms + _MIN_DIRECTION_NORM)
            trial_gradients = self._compute_gradients(coefficients + increments * directions)
            return np.asarray((gradients - trial_gradients) / increments)

        shifted = coefficients / self._scales
        compute = partial(GlmRows.compute_deviance, coefficients=shifted.T, mask=self._mask)
        deviances = self._problem.map_reduce(compute, add) / self._total_weights[:, 0]
        penalized_gradients = gradients - l2 * coefficients
        steps = solve_ridge_systems(
            multiply_hessians, penalized_gradients, l2, _CONJUGATE_GRADIENT_TOLERANCE * deviances
        )
        return steps, np.vecdot(steps, penalized_gradients), deviances

    def _build_hessian_cache(
        self, coefficients: Array, kkt_ratios: Array, active_count: int
    ) -> _HessianCache:
        """Compute the Hessians at `coefficients`, on the columns with the highest `kkt_ratios`.

        A ratio is |gradient| / l1, or infinite for an active column.
        """
        likely_count = int((kkt_ratios > _WORKING_SET_KKT_RATIO).sum(axis=1).max())
        # Limit the working set to a quarter more than the active columns, plus ten.
        size = min(max(likely_count, 1), active_count + active_count // 4 + 10)
        columns = np.sort(np.argpartition(-kkt_ratios, size - 1)[:, :size])
        hessians, deviances = self._compute_information(coefficients / self._scales, columns)
        flat_indices = columns + np.arange(0, kkt_ratios.size, kkt_ratios.shape[1])[:, None]
        divisors = self._scales.take(flat_indices) * np.sqrt(self._total_weights)
        hessians = hessians / divisors[:, :, None]
        hessians /= divisors[:, None]
        return _HessianCache(
            flat_indices,
            coefficients.take(flat_indices),
            deviances / self._total_weights[:, 0],
            BlockPivotingSolver(hessians),
        )

    def _compute_information(
        self, shifted_coefficients: Array, columns: Array
    ) -> tuple[Array, Array]:
        """Compute each model's X'WX on its row of `columns`, and its total deviance.

        `columns` has shape (model_count, size), and the matrices (model_count, size, size).
        """
        model_count, size = columns.shape
        has_factor_codes = self._problem.spec.column_layout.coded_storage.indicator_terms
        if self._row_count * size**2 < _MAX_DENSE_HESSIAN_COST or not has_factor_codes:
            compute = partial(
                GlmRows.compute_information,
                coefficients=shifted_coefficients.T,
                columns=columns,
                mask=self._mask,
            )
            return self._problem.map_reduce(
                compute, lambda first, second: (first[0] + second[0], first[1] + second[1])
            )
        matrices = np.full((model_count, size, size), np.nan)
        deviances = np.full(model_count, np.nan)
        for model, solver in enumerate(self._model_solvers):
            approximation = solver.irls_problem.approximate_deviance(shifted_coefficients[model])
            if approximation:
                factor = approximation.r_factor.r[:, columns[model]]
                matrices[model], deviances[model] = factor.T @ factor, approximation.deviance
        return matrices, deviances
