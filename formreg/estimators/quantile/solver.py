"""An exact regression quantile, in a few passes over the rows.

Only the rows near the fit decide which vertex is optimal (Portnoy and Koenker, 1997). Newton steps
approach the solution, the simplex method solves a *working set* of the nearest rows with the signs
of the others fixed, and a pass over all rows verifies those signs.
"""

import math
from typing import NamedTuple

import numpy as np

from formreg.errors import FitError
from formreg.estimators.quantile.rows import WhitenedRows
from formreg.estimators.quantile.simplex import NO_ROW, CheckLossProblem, Vertex, solve_by_simplex
from formreg.numerics.arrays import Array

# The working set has this multiple of sqrt(rows * rank) rows, and at least the two minimums.
_WORKING_SET_FACTOR = 1.5
_MIN_WORKING_ROW_COUNT, _MIN_WORKING_ROWS_PER_COLUMN = 1000, 20
# Selecting a working set costs more than it saves, unless there are this many times more rows.
_MIN_REDUCTION_FACTOR = 4
# The Hessian is estimated from this multiple of the working set's size.
_HESSIAN_ROW_FACTOR = 3
# A start is kept if its squared score on a subsample is below this multiple of its expectation.
_MAX_SCORE_RATIO = 2.0
_MAX_NEWTON_PASSES = 8
# Newton's method stops when a step is below this fraction of the working set's half-width.
_MAX_FINAL_STEP = 0.4
# A rare level may have no row near the fit. Eigenvalues of the Hessian are raised to this fraction
# of their mean.
_MIN_RELATIVE_EIGENVALUE = 0.25
# The response is perturbed by these multiples of its spread, in turn, until the basis is optimal
# for the exact response. That prevents stalling at a vertex with tied rows.
_PERTURBATION_SIZES = (1e-9, 1e-13, 0.0)
# The relative rounding errors of a residual at a vertex, and of the slope of an edge.
RESIDUAL_TOLERANCE = 1e-12
_SLOPE_TOLERANCE = 1e-13
# Closer to 0 or 1, the slopes are lost to rounding. The solution is constant in that range.
_MIN_TAIL_PROBABILITY = 1e-9


class QuantileSolution(NamedTuple):
    """An optimal vertex in whitened coordinates, with the residual of every row."""

    coefficients: Array
    residuals: Array
    is_unique: bool


class _VerifiedVertex(NamedTuple):
    """A vertex that is optimal for the exact response."""

    coefficients: Array
    residuals: Array
    has_flat_edge: bool


class _WorkingSetSolver:
    """Solves for one `quantile` of `response`, which is a perturbation of that of `rows`.

    Rows outside the working set keep the signs that they have at the approximate solution. The set
    only grows, so it ends with an optimum or with every row.
    """

    def __init__(self, rows: WhitenedRows, response: Array, quantile: float, start: Array) -> None:
        self._rows, self._response, self._quantile = rows, response, quantile
        self._size = max(
            int(_WORKING_SET_FACTOR * math.sqrt(rows.row_count * rows.rank)),
            _MIN_WORKING_ROW_COUNT,
            _MIN_WORKING_ROWS_PER_COLUMN * rows.rank,
        )
        self._basis = np.full(rows.rank, NO_ROW)
        if _MIN_REDUCTION_FACTOR * self._size >= rows.row_count:
            self._indices = np.arange(rows.row_count)
            self._problem = self._create_problem(self._indices)
            self._coefficients, _ = self._shift_to_quantile(self._problem, start)
            return
        self._approach_solution(self._improve_on_subsample(start))
        self._indices = np.empty(0, np.intp)
        self._add_rows(_find_smallest(self._distances, self._size))

    def _add_rows(self, indices: Array) -> None:
        """Add the rows at `indices` to the working set, and remove them from the fixed score."""
        merged = np.sort(np.concatenate([self._indices, indices]), kind="stable")
        self._indices = indices = merged[np.diff(merged, prepend=-1) > 0]
        self._problem = problem = self._create_problem(indices)
        if len(indices) < self._rows.row_count:
            derivatives = problem.weights * (self._quantile - self._is_negative[indices])
            self._problem = problem._replace(fixed_score=self._score - derivatives @ problem.design)

    def _create_problem(self, indices: Array) -> CheckLossProblem:
        """Return the problem of the rows at `indices` alone."""
        rows = self._rows
        return CheckLossProblem(
            rows.read_design(indices),
            self._response[indices],
            rows.weights[indices],
            self._quantile,
            np.zeros(rows.rank),
            _SLOPE_TOLERANCE * math.sqrt(rows.total_weight),
        )

    def _shift_to_quantile(self, problem: CheckLossProblem, start: Array) -> tuple[Array, Array]:
        """Return `start` with the intercept that suits the quantile, and its residuals.

        If an outlier has made `start` worse than a constant, the constant replaces it.
        """
        residuals = problem.response - problem.design @ start
        if not np.abs(residuals).sum() < np.abs(problem.response).sum():
            start, residuals = np.zeros(len(start)), problem.response
        if (constant := self._rows.constant_coordinates) is None:
            return start, residuals
        rank = int(self._quantile * len(residuals))
        shift = np.partition(residuals, rank)[rank]
        return start + shift * constant, residuals - shift

    def _improve_on_subsample(self, start: Array) -> Array:
        """Return the coefficients for a random subsample, unless `start` is as accurate."""
        generator, quantile = np.random.default_rng(0), self._quantile
        indices = np.sort(generator.integers(self._rows.row_count, size=self._size))
        problem = self._create_problem(indices[np.diff(indices, prepend=-1) > 0])
        start, residuals = self._shift_to_quantile(problem, start)
        weighted = problem.design.T * problem.weights
        score = weighted @ (quantile - (residuals < 0))
        sampling_variance = quantile * (1 - quantile) * np.square(weighted).sum()
        if score @ score < _MAX_SCORE_RATIO * sampling_variance:
            return start
        return solve_by_simplex(problem, start, self._basis).coefficients

    def _approach_solution(self, trial: Array) -> None:
        """Take Newton steps from `trial`, and keep the residuals and score of the best point."""
        rows, lowest_loss = self._rows, math.inf
        for _ in range(_MAX_NEWTON_PASSES):
            residuals, score, loss = rows.compute_score(self._response, trial, self._quantile)
            if not loss < lowest_loss:
                trial = (trial + self._coefficients) / 2
                continue
            self._coefficients, self._score, lowest_loss = trial, score, loss
            self._is_negative = residuals < 0
            if min(self._quantile, 1 - self._quantile) * rows.row_count < self._size / 2:
                # The working set can hold the whole tail, where the density is far from constant.
                self._distances = residuals if self._quantile < 0.5 else -residuals
                return
            self._distances = np.abs(residuals, out=residuals)
            step, is_final = self._compute_newton_step()
            if is_final:
                return
            trial = trial + step

    def _compute_newton_step(self) -> tuple[Array, bool]:
        """Return the step for a uniform kernel's Hessian, and whether the working set spans it."""
        rows = self._rows
        nearest = _find_smallest(self._distances, _HESSIAN_ROW_FACTOR * self._size)
        half_width, design = self._distances[nearest].max(), rows.read_design(nearest)
        eigenvalues, vectors = np.linalg.eigh((design.T * rows.weights[nearest]) @ design)
        eigenvalues = np.maximum(eigenvalues, _MIN_RELATIVE_EIGENVALUE * eigenvalues.mean())
        if not eigenvalues[0] > 0:
            return np.zeros(rows.rank), True
        relative_step = 2 * vectors @ (self._score @ vectors / eigenvalues)
        relative_change = np.linalg.norm(relative_step) / math.sqrt(rows.total_weight)
        is_final = _HESSIAN_ROW_FACTOR * relative_change < _MAX_FINAL_STEP
        return half_width * relative_step, bool(is_final)

    def _solve_working_set(self, tie_break: Array | None) -> tuple[Vertex, Array]:
        """Continue the simplex method on the working set. Return the vertex and its basic rows."""
        indices, problem = self._indices, self._problem._replace(tie_break=tie_break)
        basis = np.where(self._basis == NO_ROW, NO_ROW, indices.searchsorted(self._basis))
        vertex = solve_by_simplex(problem, self._coefficients, basis)
        self._coefficients = vertex.coefficients
        self._basis = np.where(vertex.basis == NO_ROW, NO_ROW, indices[vertex.basis])
        return vertex, problem.design[vertex.basis]

    def _enlarge_working_set(self) -> None:
        """Double the size of the working set, preferring rows with uncertain fitted values."""
        self._size *= 2
        if 2 * self._size >= self._rows.row_count:
            self._add_rows(np.arange(self._rows.row_count))
            return
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = self._distances / self._rows.row_norms
        self._add_rows(_find_smallest(distances, self._size))

    def find_vertex(self, tie_break: Array | None = None) -> _VerifiedVertex | None:
        """Return an optimum for the exact response, or None if the perturbation is too large.

        The simplex method proves that the subgradient contains 0 for its signs. It remains to
        check that no exact residual has the opposite sign.
        """
        rows = self._rows
        while True:
            vertex, basic_design = self._solve_working_set(tie_break)
            indices = self._indices
            has_all_rows = len(indices) == rows.row_count
            if not vertex.is_bounded:
                if has_all_rows:
                    return None
                self._enlarge_working_set()
                continue
            coefficients = np.linalg.solve(basic_design, rows.response[self._basis])
            fitted = rows.multiply_coefficients(coefficients)
            residuals = np.subtract(rows.response, fitted, out=fitted)
            tolerance = RESIDUAL_TOLERANCE * rows.estimate_magnitude(coefficients)
            if not has_all_rows:
                changed = np.flatnonzero((residuals < 0) != self._is_negative)
                changed = changed[np.abs(residuals[changed]) > tolerance]
                violations = np.setdiff1d(changed, indices, assume_unique=True)
                if len(violations) > self._size:
                    self._enlarge_working_set()
                    continue
                if len(violations):
                    self._add_rows(violations)
                    continue
            tolerances = tolerance + RESIDUAL_TOLERANCE * np.abs(rows.response[indices])
            if (vertex.signs * residuals[indices] < -tolerances).any():
                return None
            return _VerifiedVertex(coefficients, residuals, vertex.has_flat_edge)

    @property
    def coefficients(self) -> Array:
        """The current coefficients for the perturbed response."""
        return self._coefficients

    def resolve_ties(self, vertex: _VerifiedVertex) -> QuantileSolution | None:
        """Return a solution that depends on neither the row order nor the coding.

        It has the lowest weighted mean of the fitted values. A flat edge can have length 0, so
        uniqueness is tested by the two extreme solutions in a random direction.
        """
        rows = self._rows
        if not vertex.has_flat_edge:
            return QuantileSolution(vertex.coefficients, vertex.residuals, is_unique=True)
        direction = np.random.default_rng(0).normal(size=rows.rank)
        first, second = self.find_vertex(direction), self.find_vertex(-direction)
        if first is None or second is None:
            return None
        distance = np.abs(first.residuals - second.residuals).max()
        if distance <= RESIDUAL_TOLERANCE * rows.estimate_magnitude(first.coefficients):
            return QuantileSolution(first.coefficients, first.residuals, is_unique=True)
        # Unequal weights break the ties that a balanced design leaves in the plain mean.
        median = np.median(rows.response) if rows.constant_coordinates is not None else 0.0
        deviations = rows.response - median
        factors = 2 + np.tanh(deviations / (np.abs(deviations).mean() or 1.0))
        lowest = self.find_vertex(rows.multiply_transposed(rows.weights * factors))
        return lowest and QuantileSolution(lowest.coefficients, lowest.residuals, is_unique=False)


def _find_smallest(values: Array, count: int) -> Array:
    """Return the sorted indices of about `count` of the smallest `values`."""
    # A threshold from a systematic sample of about 500 such values avoids partitioning them all.
    stride = max(count // 500, 1) | 1
    rank = count // stride
    indices = np.flatnonzero(values <= np.partition(values[::stride], rank)[rank])
    if count // 2 <= len(indices) <= 2 * count:
        return indices
    return np.sort(values.argpartition(count)[:count])


def solve_quantile(rows: WhitenedRows, quantile: float, start: Array) -> QuantileSolution:
    """Return a vertex that minimizes the weighted check loss, or raise FitError.

    `start` approximates the whitened coefficients, up to a constant. It affects only the time.
    """
    if not rows.rank:
        return QuantileSolution(np.zeros(0), rows.response, is_unique=True)
    clipped = min(max(quantile, _MIN_TAIL_PROBABILITY), 1 - _MIN_TAIL_PROBABILITY)
    generator = np.random.default_rng(0)
    for size in _PERTURBATION_SIZES:
        response = generator.random(rows.row_count)
        response *= size * rows.spread
        response += rows.response
        solver = _WorkingSetSolver(rows, response, clipped, start)
        if (vertex := solver.find_vertex()) and (solution := solver.resolve_ties(vertex)):
            return solution
        start = solver.coefficients
    raise FitError(
        f"rq did not converge at quantile={quantile:g}: rounding errors exceed the tolerance of "
        "the optimality conditions. Remove nearly collinear terms, or use poly() for powers."
    )
