"""Newton's method for a GLM, subject to every mean lying in the closure of its range.

Each step solves a quadratic program. Only the rows whose constraints a trial step violates are
collected, so the data is read in passes, as IRLS reads it.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from formreg.errors import FitError
from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.row_values import GlmRows
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.solvers.least_distance import solve_least_distance
from formreg.numerics.solvers.line_search import search_by_step_halving

_MAX_ITERATIONS = 500
_MAX_HALVINGS = 50
_CONSTRAINTS_PER_PASS = 64
# The boundary margin is the larger of these fractions of the predictor's scale and of the largest
# |x| @ |coefficients|. The second covers the rounding error of a linear predictor.
_RELATIVE_MARGIN, _ROUNDING_MARGIN = 1e-8, 1e-13
# A constraint is violated if its slack is below minus this fraction of the margin.
_FEASIBILITY_TOLERANCE = 1e-3
# The distances from the bounds, relative to the predictor's scale, to try for a feasible start.
_START_INSETS = (0.5, 1e-2, 1e-4, 1e-6)
# The weight of the penalised objective in the scale of the next three tolerances.
_OBJECTIVE_WEIGHT = 1e-3
# Iteration stops at a Newton decrement of _CONVERGED_DECREMENT. Below _SMALL_DECREMENT it also
# stops on separation, or when the ratio of successive decrements exceeds _STAGNATION_RATIO.
_CONVERGED_DECREMENT, _SMALL_DECREMENT = 1e-18, 1e-10
# The line search accepts this increase in the objective as rounding error.
_LINE_SEARCH_TOLERANCE = 1e-12
_STAGNATION_RATIO = 0.99
# The curvature added along the normals of active constraints, in whitened coordinates.
_ACTIVE_CONSTRAINT_CURVATURE = 10
_MIN_CURVATURE = 1e-10
# The longest step along an eigenvector, in whitened coordinates, relative to sqrt(objective).
_MAX_RELATIVE_STEP = 100


@dataclass(frozen=True)
class QuadraticPenalty:
    """The penalty `weight * (contrast @ coefficients - target)²`, added to the deviance."""

    contrast: Array
    target: float
    weight: float


@dataclass(frozen=True)
class _NewtonPoint:
    """The objective, which is the deviance plus any penalty, and its derivatives at a point.

    `score` is the gradient of -objective / 2, and `information` the Hessian of objective / 2, both
    in whitened coordinates.
    """

    coefficients: Array
    deviance: float
    objective: float
    score: Array
    information: Array


@dataclass(frozen=True)
class NewtonResult:
    """The final iterate. `has_diverged` means that the last `step` is a direction of separation."""

    coefficients: Array
    deviance: float
    step: Array
    iteration_count: int
    has_diverged: bool = False


class ConstrainedNewton:
    """A solver that minimises the deviance over the coefficients of `columns`, or of all columns.

    `whitening`, of shape (column_count, rank), maps coordinates in which the information at the
    family's initial means is the identity to coefficients of the shifted columns.
    """

    def __init__(self, problem: IrlsProblem, columns: ColumnIndices | None = None) -> None:
        self._problem = problem = problem.replace_boundary_margin(0.0)
        if (initial := problem.approximate_deviance(None)) is None:
            raise FitError(
                f"the {problem.response_model.name} fit has no initial means, because the link is "
                "undefined at some value of the response. Use another link."
            )
        self.whitening, effects = problem.compute_whitening(initial.r_factor, columns)
        self._initial_coefficients = self.whitening @ effects
        # Rows of (a, b) for the constraints a @ coefficients >= b found so far.
        self._constraints = np.zeros((0, problem.spec.column_count + 1))

    @property
    def kept_columns(self) -> Array:
        """The indices, in increasing order, of the columns whose coefficients are estimated."""
        return np.flatnonzero(self.whitening.any(axis=1))

    @cached_property
    def margin(self) -> float:
        """The distance from its bound within which a linear predictor is on the boundary."""
        problem = self._problem
        if problem.response_model.predictor_bounds is None:
            return 0.0
        magnitude = problem.map_reduce(
            partial(_compute_max_absolute_sum, self._initial_coefficients), max
        )
        return max(_RELATIVE_MARGIN * problem.predictor_scale, _ROUNDING_MARGIN * magnitude)

    def minimize_deviance(
        self, start: Array | None, penalty: QuadraticPenalty | None = None
    ) -> NewtonResult:
        """Minimise the deviance plus `penalty`, from `start` if it is feasible."""
        problem, model = self._problem, self._problem.response_model
        current = None if start is None else self._evaluate_objective(start, penalty)
        if current is None and model.predictor_bounds:
            current = self._find_feasible_point(penalty)
        if current is None:
            raise FitError(
                f"no coefficients keep every mean in the range of the {model.name} family. Add an "
                "intercept, or use another link."
            )
        offset, previous_decrement = problem.deviance_offset, math.inf
        for iteration_count in range(1, _MAX_ITERATIONS + 1):
            step, decrement = self._compute_step(current, current.objective + offset)
            scale = current.deviance + offset + _OBJECTIVE_WEIGHT * current.objective
            is_small = decrement <= _SMALL_DECREMENT * scale
            trial = self._search_line(current, step, penalty, _LINE_SEARCH_TOLERANCE * scale)
            if trial is None and not is_small:
                break
            current = trial or current
            has_diverged = is_small and penalty is None and problem.is_separation_direction(step)
            has_stagnated = is_small and (
                trial is None or decrement > _STAGNATION_RATIO * previous_decrement
            )
            if has_diverged or has_stagnated or decrement <= _CONVERGED_DECREMENT * scale:
                return NewtonResult(
                    current.coefficients, current.deviance, step, iteration_count, has_diverged
                )
            previous_decrement = decrement
        raise FitError(
            f"Newton's method did not converge after {iteration_count} iterations for the "
            f"{model.name} family. Use another link, or remove terms."
        )

    def _find_feasible_point(self, penalty: QuadraticPenalty | None) -> _NewtonPoint | None:
        """Project the initial coefficients into the feasible region. Return None if it is empty."""
        initial = self._initial_coefficients
        for inset in self._problem.predictor_scale * np.array(_START_INSETS):
            step = self._project_onto_constraints(initial, self.whitening, inset)
            # These constraints include the inset, so they do not apply to later steps.
            self._constraints = self._constraints[:0]
            if step is not None and (
                point := self._evaluate_objective(initial + self.whitening @ step, penalty)
            ):
                return point
        return None

    def _evaluate_objective(
        self, coefficients: Array, penalty: QuadraticPenalty | None
    ) -> _NewtonPoint | None:
        """Return the objective and its derivatives, or None if a mean is out of range."""
        sum_rows = partial(_sum_derivatives, coefficients, self.whitening, self.margin)
        sums: Array = self._problem.map_reduce(sum_rows, np.add)
        rank = self.whitening.shape[1]
        if not np.isfinite(sums).all():
            return None
        deviance, score = float(sums[0]), sums[1 : rank + 1]
        information = sums[rank + 1 :].reshape(rank, rank)
        if penalty is None:
            return _NewtonPoint(coefficients, deviance, deviance, score, information)
        whitened_contrast = penalty.contrast @ self.whitening
        residual = penalty.target - float(penalty.contrast @ coefficients)
        return _NewtonPoint(
            coefficients,
            deviance,
            deviance + penalty.weight * residual**2,
            score + penalty.weight * residual * whitened_contrast,
            information + penalty.weight * np.outer(whitened_contrast, whitened_contrast),
        )

    def _compute_step(self, point: _NewtonPoint, scale: float) -> tuple[Array, float]:
        """Return the constrained Newton step, and its squared length in units of deviance."""
        # Curvature along the normals of active constraints does not change a step that keeps them
        # active. It separates their directions from the free ones in the eigendecomposition.
        slacks = self._constraints @ np.append(point.coefficients, -1.0)
        normals = self._constraints[slacks <= self.margin, :-1] @ self.whitening
        normals /= compute_norms(normals, axis=1)[:, None]
        curvatures, eigenvectors = np.linalg.eigh(
            point.information + _ACTIVE_CONSTRAINT_CURVATURE * normals.T @ normals
        )
        slopes = point.score @ eigenvectors
        # The deviance can be linear or concave along an eigenvector; this bounds the step there.
        max_step = _MAX_RELATIVE_STEP * math.sqrt(scale)
        min_curvatures = np.maximum(np.abs(slopes) / max_step, _MIN_CURVATURE)
        sqrt_curvatures = np.sqrt(np.maximum(np.abs(curvatures), min_curvatures))
        basis = self.whitening @ (eigenvectors / sqrt_curvatures)
        unconstrained_step = slopes / sqrt_curvatures
        correction = self._project_onto_constraints(
            point.coefficients + basis @ unconstrained_step, basis, -math.inf
        )
        step = unconstrained_step if correction is None else unconstrained_step + correction
        return basis @ step, float(step @ step)

    def _project_onto_constraints(
        self, coefficients: Array, basis: Array, inset: float
    ) -> Array | None:
        """Return the shortest x for which `coefficients + basis @ x` is feasible, or None.

        A row may reach a bound if its response does. Other rows stay `inset` inside the bound.
        """
        if self._problem.response_model.predictor_bounds is None:
            return np.zeros(basis.shape[1])
        while True:
            normals, bounds = self._constraints[:, :-1], self._constraints[:, -1]
            shortest = solve_least_distance(normals @ basis, bounds - normals @ coefficients)
            if shortest is None:
                return None
            trial = coefficients + basis @ shortest
            search = partial(_find_violations, trial, inset, _FEASIBILITY_TOLERANCE * self.margin)
            violated = self._problem.map_reduce(search, _merge_violations)[:, 1:]
            constraints = np.unique(np.vstack([self._constraints, violated]), axis=0)
            if len(constraints) == len(self._constraints):
                return shortest
            self._constraints = constraints

    def _search_line(
        self, point: _NewtonPoint, step: Array, penalty: QuadraticPenalty | None, tolerance: float
    ) -> _NewtonPoint | None:
        """Halve `step` until the objective increases by at most `tolerance`, or return None."""
        accepted = search_by_step_halving(
            point.coefficients,
            step,
            lambda coefficients: self._evaluate_objective(coefficients, penalty),
            lambda _, trial: trial.objective <= point.objective + tolerance,
            _MAX_HALVINGS,
        )
        return None if accepted is None else accepted[1]


def compute_boundary_distance(problem: IrlsProblem, coefficients: Array) -> float:
    """Return the least distance of a linear predictor from a bound that its row may reach."""

    def measure_rows(rows: GlmRows) -> float:
        expanded = rows.matrix.layout.expand_coefficients(coefficients)

        def measure_block(block: DesignBlock) -> float:
            eta, y = rows.compute_linear_predictor(block, expanded), rows.y[block.rows]
            return float(_compute_slacks(rows, y, eta, -math.inf).min(initial=math.inf))

        return rows.matrix.reduce_blocks(measure_block, min)

    return problem.map_reduce(measure_rows, min)


def _compute_slacks(rows: GlmRows, y: Array, eta: Array, inset: float) -> Array:
    """Return the distances of `eta` above its lower bound and below its upper, shape (2, n).

    `inset` is subtracted in the rows whose response `y` is not on that bound.
    """
    model = rows.response_model
    assert model.predictor_bounds is not None
    lower, upper = model.predictor_bounds
    insets = np.where([y == bound for bound in model.family.mean_bounds], 0.0, inset)
    return np.asarray(np.array([eta - lower, upper - eta]) - insets)


def _find_violations(coefficients: Array, inset: float, tolerance: float, rows: GlmRows) -> Array:
    """Return rows of (slack, a, b) for the most violated constraints a @ coefficients >= b."""
    expanded = rows.matrix.layout.expand_coefficients(coefficients)

    def search_block(block: DesignBlock) -> Array:
        y, eta = rows.y[block.rows], rows.compute_linear_predictor(block, expanded)
        slacks = _compute_slacks(rows, y, eta, inset)
        sides, indices = np.nonzero(slacks < -tolerance)
        if not indices.size:
            return np.zeros((0, len(coefficients) + 2))
        worst = np.unique(slacks[sides, indices], return_index=True)[1][:_CONSTRAINTS_PER_PASS]
        sides, indices = sides[worst], indices[worst]
        offsets = np.zeros(len(y)) if rows.offset is None else rows.offset[block.rows]
        normals = (block.get_dense_columns()[:, indices] * (1 - 2 * sides)).T
        bounds = -_compute_slacks(rows, y, offsets, inset)[sides, indices]
        return np.column_stack([slacks[sides, indices], normals, bounds])

    return rows.matrix.reduce_blocks(search_block, _merge_violations)


def _merge_violations(first: Array, second: Array) -> Array:
    """Return the distinct rows of `first` and `second` that have the most negative slacks."""
    return np.unique(np.vstack([first, second]), axis=0)[:_CONSTRAINTS_PER_PASS]


def _compute_max_absolute_sum(coefficients: Array, rows: GlmRows) -> float:
    """Return the largest |x| @ |coefficients|, which scales a linear predictor's rounding error."""

    def measure_block(block: DesignBlock) -> float:
        return float((np.abs(coefficients) @ np.abs(block.get_dense_columns())).max(initial=0.0))

    return rows.matrix.reduce_blocks(measure_block, max)


def _sum_derivatives(coefficients: Array, whitening: Array, margin: float, rows: GlmRows) -> Array:
    """Return the deviance, the score and the flattened observed information, as one vector."""
    expanded = rows.matrix.layout.expand_coefficients(coefficients)
    expanded_whitening = rows.matrix.layout.expand_coefficients(whitening)

    @np.errstate(all="ignore")
    def sum_block(block: DesignBlock) -> Array:
        y, eta = rows.y[block.rows], rows.compute_linear_predictor(block, expanded)
        derivatives = rows.response_model.compute_row_derivatives(y, eta, margin)
        deviances, scores, curvatures = rows.apply_prior_weights(derivatives, block)
        whitened = block.multiply_coefficients(expanded_whitening)
        information = (whitened * curvatures) @ whitened.T
        return np.concatenate([[deviances.sum()], whitened @ scores, information.ravel()])

    with np.errstate(all="ignore"):
        return rows.matrix.reduce_blocks(sum_block, np.add, scratch_per_row=2 * whitening.shape[1])
