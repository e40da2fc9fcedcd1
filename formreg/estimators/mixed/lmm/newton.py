"""Newton's method for the profiled deviance, from one starting point.

Each step changes the lower triangle of Lambda on the current principal axes of Psi. That amounts to
pivoting, so a zero variance never makes the other parameters redundant. There are no bounds: a
boundary optimum is a stationary point, and the Hessian there has a negative eigenvalue if and only
if the deviance decreases towards the interior.
"""

import math
from functools import cached_property

import numpy as np

from formreg.estimators.mixed.lmm.batched import invert_nonzero
from formreg.estimators.mixed.lmm.derivatives import Derivatives, compute_derivatives
from formreg.estimators.mixed.lmm.factorization import Factorization, factorize_model
from formreg.estimators.mixed.lmm.inverse import SelectedInverse
from formreg.estimators.mixed.lmm.problem import LmmProblem, SparseStatistics
from formreg.estimators.mixed.parameterization import PrincipalAxes, compute_principal_axes
from formreg.estimators.mixed.whitening import list_block_slices
from formreg.numerics.arrays import Array
from formreg.numerics.solvers.line_search import search_by_step_halving

MAX_ITERATIONS = 200
# After this many iterations, each one also tries a step in Psi.
_SLOW_ITERATION_COUNT = 8
_MAX_STEP_HALVINGS = 30
# The fraction of the first-order decrease in deviance that a step must achieve.
_ARMIJO_FRACTION = 1e-3
# The iteration ends when Newton's step would decrease the deviance by less than this.
_DECREMENT_TOLERANCE = 1e-12
# It also ends after a few steps below this decrement, which only rounding error keeps from falling.
_STALL_DECREMENT, _MAX_STALLED_STEPS = 1e-8, 3
# Below this decrement the deviance is nearly quadratic, and will fall by about half the decrement.
_QUADRATIC_DECREMENT, _MIN_GAIN_FRACTION = 1e-2, 0.4
# The relative rounding error of the terms of the deviance.
_DEVIANCE_ROUNDING = 1e-14
# Steps are measured in `Iterate.units`. A direction of negative curvature gets at least the first.
_MIN_ESCAPE_STEP, _MAX_STEP = 0.3, 2.0
# Curvature above minus this, times the root of the largest, changes the deviance negligibly.
_CURVATURE_TOLERANCE = 1e-5
# Eigenvalues of the Hessian below this are zero.
_MIN_EIGENVALUE = 1e-10
# A scale below this many units is zero. So is one that a step shrinks by the second factor.
_ZERO_SCALE, _ZERO_SHRINKAGE = 1e-6, 0.25
# Fisher scoring replaces Newton steps that are longer than this, while it gains this much deviance.
_MIN_SCORING_STEP, _MIN_SCORING_GAIN = 0.3, 1.0
# One scoring step divides sigma² by at most 1000, and keeps variances above 1% of their noise.
_MIN_VARIANCE_RATIO, _MIN_NOISE_FRACTION = 1e-3, 1e-2


class Iterate:
    """A point of the iteration, whose derivatives are computed on demand."""

    def __init__(self, factorization: Factorization, reml: bool) -> None:
        self.factorization, self.reml = factorization, reml
        self.problem, self.axes = factorization.problem, factorization.axes
        self.deviance = factorization.compute_deviance(reml)

    @cached_property
    def inverse(self) -> SelectedInverse:
        """The blocks of Z'V⁻¹Z."""
        return SelectedInverse(self.factorization)

    @cached_property
    def derivatives(self) -> Derivatives:
        """The derivatives with respect to Psi."""
        return compute_derivatives(self.inverse, self.reml)

    @cached_property
    def is_diagonal(self) -> Array:
        """A mask of the parameters on the diagonal of Lambda."""
        layout = self.problem.layout
        return np.asarray(layout.parameter_rows == layout.parameter_columns)

    @cached_property
    def units(self) -> Array:
        """For each scale, the standard deviation of a group's least-squares effect on its axis.

        That is the scale itself if it is large, and the size of the sampling noise if it is small.
        """
        traces = np.abs(self.derivatives.traces[self.is_diagonal])
        return np.asarray(np.sqrt(self.problem.layout.level_counts / traces))

    @cached_property
    def entry_units(self) -> Array:
        """For each entry of Psi, the product of the `units` of its row and its column."""
        layout = self.problem.layout
        return np.asarray(self.units[layout.parameter_rows] * self.units[layout.parameter_columns])

    @property
    def scaled_information(self) -> Array:
        """The expected Hessian in `entry_units`. Its eigenvalues count the informative groups."""
        return np.asarray(
            self.derivatives.information * self.entry_units * self.entry_units[:, None]
        )

    @cached_property
    def jacobian(self) -> Array:
        """The derivative of each entry of Psi by its step parameter; all others are zero."""
        layout = self.problem.layout
        factors = self.units[layout.parameter_rows] * self.axes.scales[layout.parameter_columns]
        return np.asarray(factors * (1 + self.is_diagonal))

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """The eigenvalues and eigenvectors of the Hessian in the parameters of `apply_step`."""
        layout, gradient = self.problem.layout, self.derivatives.gradient
        rows, columns = layout.parameter_rows, layout.parameter_columns
        # This is twice the gradient as a symmetric matrix.
        gradient_matrix = np.zeros((len(self.units), len(self.units)))
        gradient_matrix[rows, columns] = gradient * self.entry_units
        gradient_matrix += gradient_matrix.T
        hessian = self.derivatives.hessian * self.jacobian * self.jacobian[:, None]
        hessian += gradient_matrix[rows[:, None], rows] * (columns[:, None] == columns)
        hessian += np.diag(2 * gradient * self.is_diagonal * self.axes.scales[rows] ** 2)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        return eigenvalues, eigenvectors

    @property
    def is_accurate(self) -> bool:
        """Whether the penalised sum of squares, if it is a difference, has kept enough digits."""
        statistics = self.problem.statistics
        if not isinstance(statistics, SparseStatistics):
            return True
        return bool(self.factorization.target_r[-1, -1] ** 2 >= statistics.min_residual_fraction)

    @property
    def rounding_error(self) -> float:
        """A bound on the rounding error of `deviance`."""
        residual_fraction = abs(float(self.factorization.target_r[-1, -1]))
        amplification = residual_fraction ** (-2 if self.problem.order.is_sparse else -1)
        row_count = self.problem.row_counts.used_count
        return _DEVIANCE_ROUNDING * (abs(self.deviance) + row_count * amplification)

    def compute_newton_step(self) -> tuple[Array, float, bool]:
        """Return the step, its decrement, and whether the Hessian is positive semidefinite."""
        eigenvalues, eigenvectors = self.spectrum
        gradient = (self.jacobian * self.derivatives.gradient) @ eigenvectors
        step = -gradient / np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE)
        decrement = -float(gradient @ step)
        is_convex = eigenvalues[0] > -_CURVATURE_TOLERANCE * math.sqrt(max(eigenvalues[-1], 1.0))
        if not is_convex:
            step[0] = math.copysign(max(abs(step[0]), _MIN_ESCAPE_STEP), step[0])
        return eigenvectors @ step.clip(-_MAX_STEP, _MAX_STEP), decrement, bool(is_convex)

    def apply_step(self, step: Array) -> Iterate | None:
        """Return the point after `step`, or None if it cannot be evaluated.

        A diagonal parameter acts on the logarithm of a large scale, and linearly on a small one.
        """
        layout, units, old_scales = self.problem.layout, self.units, self.axes.scales
        diagonal_step = step[self.is_diagonal]
        scales = old_scales * np.cosh(diagonal_step) + units * np.sinh(diagonal_step)
        factor = np.zeros(self.axes.rotation.shape)
        factor[layout.parameter_rows, layout.parameter_columns] = (
            step * units[layout.parameter_rows]
        )
        np.fill_diagonal(factor, scales)
        is_vanishing = (scales < _ZERO_SHRINKAGE * old_scales) & (old_scales > 0)
        factor[:, is_vanishing & (self.derivatives.gradient[self.is_diagonal] > 0)] = 0.0
        return self._move_axes(*compute_principal_axes(factor, layout.block_sizes))

    def apply_scoring_step(self) -> Iterate | None:
        """Return the point after a Fisher scoring step, which is exact for balanced data."""
        derivatives = self.derivatives
        step = self._solve_for_entries(derivatives.information, derivatives.gradient)
        ratio = 1 - derivatives.traces @ step / self.problem.count_residual_df(self.reml)
        floors = _MIN_NOISE_FRACTION * np.abs(np.square(self.units) - np.square(self.axes.scales))
        return self._add_to_entries(step / max(ratio, _MIN_VARIANCE_RATIO), floors)

    def apply_linear_step(self) -> Iterate | None:
        """Return the point after a Newton step in Psi, which ends where a variance reaches zero.

        If only a sum of variances is well determined, the valley of the deviance is straight in
        Psi, but curved in Lambda.
        """
        is_free, variances = self.jacobian > 0, np.square(self.axes.scales)
        hessian = self.derivatives.hessian * is_free * is_free[:, None]
        step = self._solve_for_entries(hessian, self.derivatives.gradient * is_free) * is_free
        largest_decrease = np.max(-step[self.is_diagonal] * invert_nonzero(variances))
        return self._add_to_entries(step / max(largest_decrease, 1.0), np.zeros(len(variances)))

    def _solve_for_entries(self, curvature: Array, gradient: Array) -> Array:
        """Return the descent step for the entries of Psi, with absolute eigenvalues."""
        scaling = self.entry_units
        eigenvalues, eigenvectors = np.linalg.eigh(curvature * scaling * scaling[:, None])
        divisors = np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE)
        return np.asarray(
            -scaling * (eigenvectors @ (scaling * gradient @ eigenvectors / divisors))
        )

    def _add_to_entries(self, step: Array, floors: Array) -> Iterate | None:
        """Return the point Psi + `step`, with eigenvalues of at least their block's `floors`."""
        layout, variances = self.problem.layout, np.square(self.axes.scales)
        covariance, rotation = np.diag(variances), np.eye(len(variances))
        covariance[layout.parameter_rows, layout.parameter_columns] += step
        for block in list_block_slices(layout.block_sizes):
            eigenvalues, eigenvectors = np.linalg.eigh(covariance[block, block])
            variances[block] = np.maximum(eigenvalues[::-1], floors[block].min())
            rotation[block, block] = eigenvectors[:, ::-1]
        return self._move_axes(rotation, np.sqrt(variances))

    def _move_axes(self, rotation: Array, scales: Array) -> Iterate | None:
        """Return the point with `scales` on the current axes times `rotation`."""
        scales[scales < _ZERO_SCALE * self.units] = 0.0
        axes = PrincipalAxes(self.axes.rotation @ rotation, scales)
        return evaluate_axes(self.problem, axes, self.reml)


def evaluate_axes(problem: LmmProblem, axes: PrincipalAxes, reml: bool) -> Iterate | None:
    """Return the point at `axes`, or None if rounding error prevents its evaluation."""
    factorization = factorize_model(problem, axes)
    return None if factorization is None else Iterate(factorization, reml)


def minimize_locally(
    current: Iterate, uses_scoring: bool, known_deviance: float = math.inf
) -> Iterate | None:
    """Return a local minimum from the start `current`, or None if the iteration fails.

    Also return None as soon as the minimum is seen not to be below `known_deviance`.
    """
    stalled_count = 0
    for iteration in range(MAX_ITERATIONS):
        if not current.is_accurate:
            return None
        step, decrement, is_convex = current.compute_newton_step()
        predicted_deviance = current.deviance - _MIN_GAIN_FRACTION * decrement
        if is_convex and decrement < _QUADRATIC_DECREMENT and predicted_deviance > known_deviance:
            return None
        if is_convex and decrement < _DECREMENT_TOLERANCE:
            return current
        if is_convex and decrement < _STALL_DECREMENT:
            stalled_count += 1
            if stalled_count > _MAX_STALLED_STEPS:
                return current
        if uses_scoring and np.abs(step).max() > _MIN_SCORING_STEP:
            trial = current.apply_scoring_step()
            if trial is not None and trial.deviance < current.deviance - _MIN_SCORING_GAIN:
                current = trial
                continue
        uses_scoring = False
        trial = _search_line(current, step)
        if trial is None:
            return current if decrement < _STALL_DECREMENT else None
        linear_trial = current.apply_linear_step() if iteration >= _SLOW_ITERATION_COUNT else None
        is_linear_better = (
            linear_trial and linear_trial.deviance < trial.deviance - _STALL_DECREMENT
        )
        current = linear_trial if linear_trial and is_linear_better else trial
    return None


def _search_line(current: Iterate, step: Array) -> Iterate | None:
    """Return the first point, as `step` is halved, that decreases the deviance enough."""
    bound = current.deviance + current.rounding_error
    slopes = _ARMIJO_FRACTION * current.jacobian * current.derivatives.gradient
    found = search_by_step_halving(
        np.zeros(len(step)),
        step,
        current.apply_step,
        lambda point, trial: trial.deviance <= bound + float(slopes @ point),
        _MAX_STEP_HALVINGS,
    )
    return found and found[1]
