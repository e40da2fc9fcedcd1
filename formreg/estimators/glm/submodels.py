"""GLM fits to subsets of a design's columns.

The neighbours of a model are fitted as a batch by quasi-Newton steps. They share its information
matrix, so a step for all of them costs two matrix products and no factorisation. A neighbour that
converges slowly is refitted by IRLS.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from formreg.errors import FitError
from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.restarts import has_local_optima
from formreg.estimators.glm.row_values import GlmRows
from formreg.estimators.glm.theta import maximize_likelihood
from formreg.estimators.submodels import (
    ColumnIndices,
    FoldFilters,
    RowSubmodelEvaluator,
    SubmodelStatistics,
    remove_indices,
)
from formreg.numerics.arrays import Array, invert_upper
from formreg.numerics.families.exponential import LikelihoodTotals
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.solvers.irls import IrlsResult
from formreg.parallel import limit_blas_threads, serial_blas

_MAX_BATCH_ITERATIONS = 14
# The limits on a batch: the entries of its whitening matrices, and its models.
_MAX_BATCH_CELLS, _MAX_BATCH_MODELS = 4_000_000, 32
# Recompute each submodel's information matrix when row_count * column_count**2 is below this
# threshold: the saved iterations cost more than the recomputation.
_MAX_RECOMPUTATION_COST = 400_000
# The tolerance for the Newton decrement, and a floor that keeps ratios of decrements finite. Both
# are relative to the current model's deviance.
_DECREMENT_TOLERANCE, _DECREMENT_FLOOR = 1e-10, 1e-20
# A decrement bounds the remaining error only if successive decrements fall at least this fast.
_MAX_CONVERGENCE_RATE = 0.25


class _Statistics(NamedTuple):
    """The entries of `SubmodelStatistics` for one model."""

    rank: int
    deviance: float
    log_likelihood: float


class GlmSubmodelEvaluator(RowSubmodelEvaluator):
    """Fits submodels of `problem`. `start` holds starting coefficients for the full model."""

    def __init__(self, problem: IrlsProblem, start: Array | None = None) -> None:
        self._problem = problem.replace_boundary_margin(0.0)
        self._column_count = problem.spec.column_count
        self._start_by_columns: dict[frozenset[int], Array] = {}
        if start is not None:
            self._start_by_columns[frozenset(range(self._column_count))] = start

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Fit each of `models` by IRLS, and return their statistics."""
        return _stack_statistics([self._fit_model(columns)[1] for columns in models])

    def evaluate_neighbors(
        self, current: ColumnIndices, drops: Sequence[ColumnIndices], adds: Sequence[ColumnIndices]
    ) -> SubmodelStatistics:
        """Return the statistics of `current`, then without each of `drops`, then with each add.

        The deviance and log-likelihood of a model that cannot be fitted are NaN.
        """
        result, current_statistics = self._try_fit_model(current)
        models = [
            *(remove_indices(current, drop) for drop in drops),
            *([*current, *addition] for addition in adds),
        ]
        self._start_by_columns = {}
        batched: dict[int, _Statistics] = {}
        if result and result.status == "converged" and self._supports_batches:
            r_factor, deviance = result.approximation.r_factor, current_statistics.deviance
            size = min(max(_MAX_BATCH_CELLS // (self._column_count**2 + 1), 1), _MAX_BATCH_MODELS)
            for first in range(0, len(models), size):
                with limit_blas_threads(self._column_count):
                    batch = self._fit_batch(models[first : first + size], r_factor, deviance)
                batched.update({first + index: entry for index, entry in batch.items()})
        neighbor_statistics = [
            batched.get(index) or self._try_fit_model(columns)[1]
            for index, columns in enumerate(models)
        ]
        return _stack_statistics([current_statistics, *neighbor_statistics])

    def compute_held_out_deviance(
        self, fold_filters: FoldFilters, extra_columns: Collection[str], columns: ColumnIndices
    ) -> tuple[float, bool]:
        """Return the cross-validated deviance of `columns`, and whether no fold lost rank."""
        result, statistics = self._fit_model(columns)
        start = result.coefficients if result.status == "converged" else None
        deviance, has_same_rank = 0.0, True
        for training_filter, test_filter in fold_filters:
            problem = replace(
                self._problem, row_filter=training_filter, extra_columns=extra_columns
            )
            fitted_problem, fold_result = maximize_likelihood(problem, columns, start)
            rank = self._compute_rank(fold_result.approximation.r_factor, columns)
            has_same_rank &= rank == statistics.rank
            # The test deviance keeps the original theta. The fold's own estimate decreases as the
            # fit worsens, which would hide the increase in deviance.
            problem = problem.replace_boundary_margin(fitted_problem.response_model.boundary_margin)
            test_problem = replace(problem, row_filter=test_filter)
            deviance += float(test_problem.compute_deviance(fold_result.coefficients))
        return deviance, has_same_rank

    @property
    def _supports_batches(self) -> bool:
        """Whether the likelihood has a single maximum and no free theta."""
        model = self._problem.response_model
        return not (model.family.has_free_shape or has_local_optima(model))

    @cached_property
    def _totals(self) -> LikelihoodTotals:
        """The terms of the log-likelihood that are the same for every submodel."""
        return self._problem.response_model.compute_totals(self._problem.sample)

    def _compute_rank(self, r_factor: RFactor, columns: ColumnIndices) -> int:
        """Return the number of `columns` that are linearly independent in `r_factor`."""
        return len(self._problem.find_basis(r_factor, columns)[0])

    def _fit_model(self, columns: ColumnIndices) -> tuple[IrlsResult, _Statistics]:
        """Fit the model with `columns`, from a stored start if there is one."""
        start = self._start_by_columns.get(frozenset(columns))
        problem, result = maximize_likelihood(self._problem, columns, start)
        model, deviance = problem.response_model, result.deviance
        totals = self._totals if problem is self._problem else model.compute_totals(problem.sample)
        with np.errstate(all="ignore"):
            log_likelihood = float(model.family.compute_log_likelihood(np.array(deviance), totals))
        rank = self._compute_rank(result.approximation.r_factor, columns)
        return result, _Statistics(rank, deviance, log_likelihood)

    def _try_fit_model(self, columns: ColumnIndices) -> tuple[IrlsResult | None, _Statistics]:
        """Fit the model with `columns`, or return None and a NaN deviance if that fails.

        A submodel can be infeasible although the full model is not, for example with the inverse
        link and no constant.
        """
        try:
            return self._fit_model(columns)
        except FitError:
            if (initial := self._problem.approximate_deviance(None)) is None:
                raise
            return None, _Statistics(self._compute_rank(initial.r_factor, columns), np.nan, np.nan)

    def _fit_batch(
        self, models: Sequence[ColumnIndices], r_factor: RFactor, deviance: float
    ) -> dict[int, _Statistics]:
        """Return the statistics of the `models` whose quasi-Newton steps converge, by index.

        `r_factor` and `deviance` are those of the current model.
        """
        problem, column_count = self._problem, self._column_count
        whitenings = np.zeros((len(models), column_count, column_count))
        coefficients = np.zeros((len(models), column_count))
        ranks = []
        for index, columns in enumerate(models):
            kept, factor, effects = problem.find_basis(r_factor, columns)
            whitenings[index, kept, : len(kept)] = inverse = invert_upper(factor)
            coefficients[index, kept] = inverse @ effects
            ranks.append(len(kept))
        converged, active = self._iterate_batch(whitenings, coefficients, deviance)
        for index in (*converged, *active):
            self._start_by_columns[frozenset(models[index])] = coefficients[index]
        if not converged:
            return {}
        deviances = problem.compute_deviance(coefficients[converged].T)
        family = problem.response_model.family
        with np.errstate(all="ignore"):
            log_likelihoods = family.compute_log_likelihood(deviances, self._totals)
        return {
            index: _Statistics(ranks[index], model_deviance, log_likelihood)
            for index, model_deviance, log_likelihood in zip(
                converged, deviances.tolist(), log_likelihoods.tolist(), strict=True
            )
            if np.isfinite(model_deviance)
        }

    def _iterate_batch(
        self, whitenings: Array, coefficients: Array, deviance: float
    ) -> tuple[list[int], list[int]]:
        """Update `coefficients`, shape (model_count, column_count), by quasi-Newton steps in place.

        For each W in `whitenings`, W @ W.T approximates a model's inverse information. Return the
        indices of the models that converged, and of those that were still converging.
        """
        row_count = self._problem.sample.metadata.row_counts.used_count
        recomputes_information = row_count * self._column_count**2 < _MAX_RECOMPUTATION_COST
        max_rate = 1.0 if recomputes_information else _MAX_CONVERGENCE_RATE
        active = np.arange(len(coefficients))
        previous_decrements = np.full(len(coefficients), np.inf)
        converged: list[int] = []
        for iteration in range(_MAX_BATCH_ITERATIONS):
            if recomputes_information and iteration % 2 == 0:
                whitenings[active] = self._update_whitenings(
                    whitenings[active], coefficients[active]
                )
            gradients = self._problem.map_reduce(
                partial(GlmRows.compute_gradient, coefficients=coefficients[active].T), add
            )
            with np.errstate(all="ignore"), serial_blas:
                whitened = gradients.T[:, None, :] @ whitenings[active]
                coefficients[active] += (whitenings[active] @ whitened.transpose(0, 2, 1))[:, :, 0]
                decrements = np.square(whitened).sum(axis=(1, 2))
                rates = decrements / previous_decrements
            has_converged = (
                (decrements <= _DECREMENT_TOLERANCE * deviance)
                & (rates < _MAX_CONVERGENCE_RATE)
                & np.isfinite(previous_decrements)
            )
            converged += active[has_converged].tolist()
            is_active = ~has_converged & (rates < max_rate)
            active = active[is_active]
            previous_decrements = decrements[is_active] + _DECREMENT_FLOOR * deviance
            if not active.size:
                break
        return converged, active.tolist()

    @np.errstate(all="ignore")
    def _update_whitenings(self, whitenings: Array, coefficients: Array) -> Array:
        """Return `whitenings`, corrected in place to whiten the information at `coefficients`.

        A model whose information is not positive definite keeps its matrix.
        """
        columns = np.broadcast_to(np.arange(self._column_count), coefficients.shape)
        information = self._problem.map_reduce(
            lambda rows: rows.compute_information(coefficients.T, columns, None)[0], add
        )
        whitened = whitenings.transpose(0, 2, 1) @ information @ whitenings
        # A unit diagonal in the unused coordinates keeps each matrix nonsingular.
        whitened += np.eye(self._column_count) * ~whitenings.any(axis=1, keepdims=True)
        for whitening, whitened_information in zip(whitenings, whitened, strict=True):
            factor, error_code = lapack.dpotrf(whitened_information)
            if not error_code:
                whitening[:] = np.dot(whitening, invert_upper(factor))
        return whitenings


def _stack_statistics(statistics: Sequence[_Statistics]) -> SubmodelStatistics:
    """Return the `statistics` of several models as one array for each field."""
    return SubmodelStatistics(*map(np.array, zip(*statistics, strict=True)))
