"""Minimization of the GLMM objective over the coefficients and the variances jointly.

Runs of BFGS steps each start from a Hessian, which is a forward difference of the exact gradient.
Λ is unconstrained, so a boundary is an ordinary stationary point, and the last Hessian verifies
that it is a minimum.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from formreg.errors import FitError
from formreg.estimators.mixed.glmm.marginal import Evaluation
from formreg.numerics.arrays import Array
from formreg.numerics.solvers.line_search import search_by_step_halving

_MAX_HESSIAN_COUNT = 200
# After this many Hessians, the approximation of their block for the coefficients is abandoned.
_MAX_APPROXIMATE_HESSIAN_COUNT = 8
_MAX_BFGS_STEPS = 20
_MAX_STEP_HALVINGS = 25
_SUFFICIENT_DECREASE = 1e-4
# The Newton decrement is the squared distance to the minimum, in standard errors. With much data,
# the Hessian is accurate at a larger decrement, provided that the last step is short in scaled
# coordinates. BFGS only estimates the step, so it applies these tests to a multiple of it.
_DECREMENT_TOLERANCE, _SHORT_STEP_DECREMENT_TOLERANCE, _MAX_SHORT_STEP = 1e-9, 1e-4, 1e-4
_BFGS_SAFETY_FACTOR = 3
# The step of the forward differences, in scaled coordinates. It is their relative error too.
_DIFFERENCE_STEP = 1e-6
# The Hessian is scaled to a unit diagonal, unless an entry is below _MIN_CURVATURE. Eigenvalues are
# then raised to _MIN_EIGENVALUE, and count as zero if their magnitude is below _ZERO_EIGENVALUE.
_MIN_CURVATURE, _MIN_EIGENVALUE, _ZERO_EIGENVALUE = 1e-3, 1e-8, 1e-5
# Limits on one step: of a scaled variance coordinate, and of the typical linear predictor.
_MAX_VARIANCE_STEP, _MAX_PREDICTOR_STEP = 0.7, 5.0
# After a longer step in a scaled variance coordinate, a new Hessian is better than BFGS's update.
_MAX_BFGS_VARIANCE_STEP = 0.3
# The error allowed in the modes, on the scale of eta: relative to the step, and its range.
_MODE_TOLERANCE_PER_STEP, _MIN_MODE_TOLERANCE, _MAX_MODE_TOLERANCE = 1e-2, 1e-9, 1e-3
# The rounding error of the objective, relative to its magnitude plus the sum of the weights.
_OBJECTIVE_ROUNDING = 1e-14
# A standard deviation below this fraction of its resolution changes the objective negligibly.
_MAX_BOUNDARY_SD = 1e-4


class VarianceBlock(NamedTuple):
    """A diagonal block of Λ at `columns`, for a grouping with `level_count` levels."""

    columns: slice
    level_count: int


class Optimum(NamedTuple):
    """A local minimum, and the `information`, shape (p, p), of beta with Λ profiled out."""

    evaluation: Evaluation
    information: Array


def _compute_resolution(evaluation: Evaluation, level_count: int) -> float:
    """Return the standard error of the effect of an average level, at most 1."""
    return math.sqrt(level_count / max(float(evaluation.unit_weights.sum()), level_count))


@dataclass(frozen=True, eq=False)
class _QuadraticModel:
    """The Hessian at `center`, in scaled coordinates: beta, then each block, then the dispersion.

    Unless `is_exact`, the block of beta is that of the working linear mixed model.
    """

    center: Evaluation
    blocks: Sequence[VarianceBlock]
    column_maxima: Array
    is_exact: bool

    @cached_property
    def basis(self) -> Array:
        """The change in the packed parameters for each coordinate: shape (coordinates, packed).

        A block U diag(d) V' of Λ changes by U T V' for a lower triangular T. Unlike the entries of
        a fixed Cholesky factor, these coordinates are regular whichever variance tends to zero.
        """
        problem, parameters = self.center.problem, self.center.parameters
        size = len(self.center.vector)
        directions = list(np.eye(len(self.column_maxima), size) / self.column_maxima[:, None])
        for columns, level_count in self.blocks:
            left, sds, right = np.linalg.svd(parameters.factor[columns, columns])
            scales = np.maximum(sds, _compute_resolution(self.center, level_count))
            for row, column in zip(*np.tril_indices(len(sds)), strict=True):
                directions.append(np.zeros(size))
                factor = problem.unpack_parameters(directions[-1]).factor
                factor[columns, columns] = scales[column] * np.outer(left[:, row], right[column])
        if problem.likelihood.estimates_dispersion:
            resolution = _compute_resolution(self.center, len(problem.likelihood.y))
            directions.append(np.zeros(size))
            directions[-1][-1] = max(abs(parameters.root_dispersion), resolution)
        return np.array(directions)

    @cached_property
    def hessian(self) -> Array:
        """The symmetric Hessian in the coordinates."""
        center, basis, p = self.center, self.basis, len(self.column_maxima)
        hessian = np.empty((len(basis), len(basis)))
        for index in range(0 if self.is_exact else p, len(basis)):
            moved = center.move_parameters(_DIFFERENCE_STEP * basis[index], corrects_modes=False)
            hessian[index] = basis @ (moved.gradient - center.gradient) / _DIFFERENCE_STEP
        if not self.is_exact:
            scales = np.outer(self.column_maxima, self.column_maxima)
            hessian[:p, :p] = center.compute_fixed_information() / scales
            hessian[:p, p:] = hessian[p:, :p].T
        return np.asarray(hessian + hessian.T) / 2

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        """The result of `_decompose_scaled` for the Hessian."""
        return _decompose_scaled(self.hessian)

    @cached_property
    def inverse(self) -> Array:
        """The inverse of the Hessian with absolute eigenvalues, which is positive definite."""
        values, vectors = self._spectrum
        return np.asarray((vectors / np.maximum(np.abs(values), _MIN_EIGENVALUE)) @ vectors.T)

    def find_negative_curvature(self) -> Array | None:
        """Return a long step along which the objective is concave and does not rise, or None."""
        values, vectors = self._spectrum
        if values[0] > -_ZERO_EIGENVALUE:
            return None
        step: Array = vectors[:, 0] / np.abs(vectors[:, 0]).max()
        return -step if step @ self.basis @ self.center.gradient > 0 else step

    def compute_information(self) -> Array:
        """Return the inverse of beta's block of the inverse Hessian in beta and Λ.

        The objective is even in a standard deviation at 0, so that has no mixed derivative with
        beta and needs no special treatment. Directions without curvature are omitted. As in
        `glm`, the negative binomial theta is treated as known.
        """
        p, stop = len(self.column_maxima), len(self.basis)
        stop -= self.center.problem.likelihood.estimates_dispersion
        values, vectors = _decompose_scaled(self.hessian[p:stop, p:stop])
        is_curved = values > _ZERO_EIGENVALUE
        mixed = self.hessian[:p, p:stop] @ vectors[:, is_curved]
        information = self.hessian[:p, :p] - (mixed / values[is_curved]) @ mixed.T
        return np.asarray(information * np.outer(self.column_maxima, self.column_maxima))

    def search_line(self, start: Evaluation, step: Array) -> tuple[Array, Evaluation] | None:
        """Return a fraction of `step` from `start` that decreases the objective, and its end."""
        p = len(self.column_maxima)
        predictor_step = float(np.linalg.norm(step[:p] / self.column_maxima))
        excess = max(
            np.abs(step[p:]).max() / _MAX_VARIANCE_STEP, predictor_step / _MAX_PREDICTOR_STEP
        )
        gradient = self.basis @ start.gradient
        rounding = _OBJECTIVE_ROUNDING * (abs(start.objective) + start.unit_weights.sum())

        def evaluate_step(trial_step: Array) -> Evaluation | None:
            change = trial_step @ self.basis
            tolerance = _MODE_TOLERANCE_PER_STEP * float(np.abs(change).max())
            tolerance = min(max(tolerance, _MIN_MODE_TOLERANCE), _MAX_MODE_TOLERANCE)
            with suppress(np.linalg.LinAlgError):
                moved = start.move_parameters(change, corrects_modes=True)
                trial = moved.converge_modes(tolerance)
                if trial is not None and math.isfinite(trial.objective):
                    return trial
            return None

        def is_acceptable(trial_step: Array, trial: Evaluation) -> bool:
            threshold = _SUFFICIENT_DECREASE * (gradient @ trial_step) + rounding
            return bool(trial.objective - start.objective <= threshold)

        origin, step = np.zeros(len(step)), step / max(excess, 1.0)
        return search_by_step_halving(
            origin, step, evaluate_step, is_acceptable, _MAX_STEP_HALVINGS
        )

    def run_bfgs(self) -> tuple[Evaluation, bool]:
        """Take steps from the center, and return the last point and whether BFGS converged."""
        current, inverse, p = self.center, self.inverse, len(self.column_maxima)
        gradient = self.basis @ current.gradient
        for _ in range(_MAX_BFGS_STEPS):
            step = -inverse @ gradient
            if _is_final_step(_BFGS_SAFETY_FACTOR * step, _BFGS_SAFETY_FACTOR * gradient):
                return current, True
            if (result := self.search_line(current, step)) is None:
                break
            step, current = result
            previous_gradient, gradient = gradient, self.basis @ current.gradient
            change = gradient - previous_gradient
            if step @ change <= 0 or np.abs(step[p:]).max() > _MAX_BFGS_VARIANCE_STEP:
                break
            projection = np.eye(len(step)) - np.outer(step, change) / (step @ change)
            inverse = projection @ inverse @ projection.T + np.outer(step, step) / (step @ change)
        return current, False


def _is_final_step(step: Array, gradient: Array) -> bool:
    """Return whether the Newton `step` from a point with `gradient` needs no successor."""
    is_short = np.abs(step).max() < _MAX_SHORT_STEP
    tolerance = _SHORT_STEP_DECREMENT_TOLERANCE if is_short else _DECREMENT_TOLERANCE
    return bool(-(gradient @ step) < tolerance)


def _decompose_scaled(matrix: Array) -> tuple[Array, Array]:
    """Return increasing values, and V with V' `matrix` V = diag(values), after diagonal scaling."""
    scales = 1 / np.sqrt(np.maximum(np.abs(matrix.diagonal()), _MIN_CURVATURE))
    values, vectors = np.linalg.eigh(matrix * np.outer(scales, scales))
    return values, vectors * scales[:, None]


def _converge_modes(evaluation: Evaluation, tolerance: float) -> Evaluation:
    """Return `evaluation` with its modes within `tolerance`, or raise FitError."""
    if (converged := evaluation.converge_modes(tolerance)) is None:
        raise FitError(
            "glmer did not converge: Newton's method found no conditional modes. Check the "
            "offset and the predictors for extreme values, or use another link."
        )
    return converged


def minimize_objective(
    start: Evaluation, blocks: Sequence[VarianceBlock], needs_covariance: bool
) -> Optimum:
    """Return the local minimum that is reached from `start`, or raise FitError.

    Unless `needs_covariance`, the information may be approximate.
    """
    columns = start.problem.fixed_columns
    column_maxima = np.maximum(columns.max(axis=1), -columns.min(axis=1))
    current, is_exact = _converge_modes(start, _MAX_MODE_TOLERANCE), False
    for count in range(1, _MAX_HESSIAN_COUNT + 1):
        model = _QuadraticModel(current, blocks, column_maxima, is_exact)
        gradient = model.basis @ current.gradient
        step = -model.inverse @ gradient
        if not _is_final_step(step, gradient):
            current, has_converged = model.run_bfgs()
            if current is model.center:
                # The line search failed, which an inexact mode or Hessian can cause.
                current = _converge_modes(current, _MIN_MODE_TOLERANCE)
                if is_exact and current is model.center:
                    break
            is_exact = count >= _MAX_APPROXIMATE_HESSIAN_COUNT or current is model.center
            is_exact |= has_converged and needs_covariance
            continue
        direction = model.find_negative_curvature()
        if not is_exact and (needs_covariance or direction is not None):
            is_exact = True
            continue
        escape = None if direction is None else model.search_line(current, direction)
        if escape is not None and escape[1].objective < current.objective - _DECREMENT_TOLERANCE:
            current = escape[1]
            continue
        final = _snap_to_boundary(current, blocks, current.vector + step @ model.basis)
        return Optimum(final, model.compute_information())
    raise FitError(
        f"glmer did not converge after {count} Newton iterations. A variance or a coefficient may "
        "tend to infinity. Remove a random or a fixed term."
    )


def _snap_to_boundary(
    current: Evaluation, blocks: Sequence[VarianceBlock], vector: Array
) -> Evaluation:
    """Return the evaluation at the nearby `vector`, with negligible standard deviations at 0."""
    factor = current.problem.unpack_parameters(vector).factor
    for columns, level_count in blocks:
        left, sds, right = np.linalg.svd(factor[columns, columns])
        sds[sds < _MAX_BOUNDARY_SD * _compute_resolution(current, level_count)] = 0.0
        factor[columns, columns] = (left * sds) @ right
    row_count = len(current.problem.likelihood.y)
    if abs(vector[-1]) < _MAX_BOUNDARY_SD * _compute_resolution(current, row_count):
        vector[-1] = 0.0
    moved = current.move_parameters(vector - current.vector, corrects_modes=True)
    return _converge_modes(moved, _MIN_MODE_TOLERANCE)
