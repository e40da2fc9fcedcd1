"""The simplex method for quantile regression, with Barrodale and Roberts's long steps.

It minimizes sum(w * rho(y - Z b)) - b'g, where rho is the check function and g is the score of
rows that are held on one side of the fit. A vertex interpolates `rank` *basic* rows. Each pivot
releases one of them, and follows that edge past any number of other rows to its minimum.
"""

from typing import NamedTuple

import numpy as np

from formreg.errors import FitError
from formreg.numerics.arrays import Array, compute_norms

# Marks a basis position that holds a coordinate axis, because no row has entered it yet.
NO_ROW = -1
# A row whose cosine with an edge is below this value is parallel to it.
_PIVOT_TOLERANCE = 1e-11
# Most steps pass fewer rows than this, so the others need not be sorted.
_SORTED_BREAKPOINT_COUNT = 128
# The updated inverse is recomputed after this many pivots plus the rank.
_REFACTORIZATION_INTERVAL = 50
# A fit takes about five pivots for each column. The limit is this many refactorizations.
_MAX_REFACTORIZATIONS = 200
# The relative rounding error of the slope of the secondary objective.
_TIE_BREAK_TOLERANCE = 1e-10


class CheckLossProblem(NamedTuple):
    """The `design` Z, shape (rows, rank), with its `response` y and `weights` w.

    `fixed_score` is g. An edge is flat if its slope per unit length is within `slope_tolerance`.
    Among the minimizers, the solution minimizes b'`tie_break`, if that is given.
    """

    design: Array
    response: Array
    weights: Array
    quantile: float
    fixed_score: Array
    slope_tolerance: float
    tie_break: Array | None = None


class Vertex(NamedTuple):
    """The final state of the simplex method.

    `basis` has the index of each basic row, or `NO_ROW`. `signs` is the side of the fit on which
    each row is counted, and 0 for a basic row. The vertex is optimal if `is_bounded`, and is the
    only optimum unless it `has_flat_edge`.
    """

    coefficients: Array
    basis: Array
    signs: Array
    is_bounded: bool
    has_flat_edge: bool


class _Tableau:
    """The current vertex. Column j of `_edges` changes the fit of basic row j alone, by 1."""

    def __init__(self, problem: CheckLossProblem, coefficients: Array, basis: Array) -> None:
        self._problem = problem
        self._coefficients, self._basis = coefficients, basis.copy()
        self._residuals = problem.response - problem.design @ coefficients
        self._signs = np.where(self._residuals < 0, -1.0, 1.0)
        self._signs[basis[basis != NO_ROW]] = 0.0
        self._pivot_thresholds = _PIVOT_TOLERANCE * compute_norms(problem.design, axis=1)
        self._is_unbounded = np.zeros(len(basis), dtype=bool)
        self._has_flat_edge = False

    def refactorize_basis(self) -> None:
        """Recompute the edges, coefficients, residuals and score, to discard rounding errors."""
        problem, has_row = self._problem, self._basis != NO_ROW
        rows = self._basis[has_row]
        matrix, targets = np.eye(len(has_row)), self._coefficients.copy()
        matrix[has_row], targets[has_row] = problem.design[rows], problem.response[rows]
        self._edges = np.linalg.inv(matrix)
        self._coefficients = np.linalg.solve(matrix, targets)
        self._residuals = problem.response - problem.design @ self._coefficients
        self._basic_weights = np.where(has_row, problem.weights[self._basis], 0.0)
        derivatives = np.where(self._signs == 0, 0.0, problem.quantile - (self._signs < 0))
        self._score = problem.fixed_score + (problem.weights * derivatives) @ problem.design

    def pivot_basis(self) -> bool:
        """Follow the steepest descending edge. Return False if there is none."""
        problem = self._problem
        lengths = np.sqrt(np.einsum("ij,ij->j", self._edges, self._edges))
        # The slopes are `weight / 2 -+ imbalance`, for raising and for lowering the fit.
        imbalances = self._score @ self._edges + (problem.quantile - 0.5) * self._basic_weights
        slopes = (0.5 * self._basic_weights - np.abs(imbalances)) / lengths
        slopes[self._is_unbounded] = np.inf
        directions = np.where(imbalances < 0, -1.0, 1.0)
        position = self._select_edge(slopes, directions / lengths)
        if position is None:
            return False
        descent = (-slopes[position] - problem.slope_tolerance) * lengths[position]
        self._follow_edge(position, directions[position], descent, lengths[position])
        return True

    def _select_edge(self, slopes: Array, unit_factors: Array) -> int | None:
        """Return the basis position to release. `unit_factors` orient and normalize the edges."""
        is_axis = (self._basis == NO_ROW) & ~self._is_unbounded
        if is_axis.any():
            return int(np.where(is_axis, slopes, np.inf).argmin())
        position, tolerance = int(slopes.argmin()), self._problem.slope_tolerance
        if slopes[position] < -tolerance:
            return position
        self._has_flat_edge = bool(slopes[position] <= tolerance)
        tie_break = self._problem.tie_break
        if tie_break is None:
            return None
        secondary = np.where(slopes <= tolerance, (tie_break @ self._edges) * unit_factors, 0.0)
        position = int(secondary.argmin())
        is_descending = secondary[position] < -_TIE_BREAK_TOLERANCE * np.linalg.norm(tie_break)
        return position if is_descending else None

    def _follow_edge(self, position: int, direction: float, descent: float, length: float) -> None:
        """Move along an edge until the rows that it passes have raised its slope by `descent`."""
        design, weights, signs = self._problem.design, self._problem.weights, self._signs
        edge = direction * self._edges[:, position]
        rates = design @ edge
        candidates = (signs * rates > length * self._pivot_thresholds).nonzero()[0]
        candidate_rates = rates[candidates]
        steps = self._residuals[candidates] / candidate_rates
        order = _find_passed_breakpoints(
            steps, weights[candidates] * np.abs(candidate_rates), descent
        )
        if order is None:
            self._is_unbounded[position] = True
            return
        passed, entering = candidates[order[:-1]], candidates[order[-1]]
        step = steps[order[-1]]
        self._residuals -= step * rates
        self._coefficients = self._coefficients + step * edge
        self._score -= (signs[passed] * weights[passed]) @ design[passed]
        signs[passed] *= -1
        self._score -= self._compute_row_score(entering)
        signs[entering] = 0.0
        if (leaving := self._basis[position]) != NO_ROW:
            signs[leaving] = -direction
            self._score += self._compute_row_score(leaving)
        self._basis[position], self._basic_weights[position] = entering, weights[entering]
        new_edge = edge / rates[entering]
        self._edges -= new_edge[:, None] * (design[entering] @ self._edges)
        self._edges[:, position] = new_edge

    def _compute_row_score(self, row: int) -> Array:
        """Return the contribution of the nonbasic `row` to the score, shape (rank,)."""
        problem = self._problem
        derivative = problem.quantile - (self._signs[row] < 0)
        return np.asarray(problem.weights[row] * derivative * problem.design[row])

    def get_vertex(self) -> Vertex:
        """Return the current state."""
        is_bounded = not self._is_unbounded.any()
        return Vertex(self._coefficients, self._basis, self._signs, is_bounded, self._has_flat_edge)


def _find_passed_breakpoints(steps: Array, increments: Array, total: float) -> Array | None:
    """Return the indices of the smallest `steps`, in order, until their `increments` reach `total`.

    Return None if they never do.
    """
    count = _SORTED_BREAKPOINT_COUNT
    while True:
        is_complete = 4 * count >= len(steps)
        if is_complete:
            order = steps.argsort()
        else:
            nearest = steps.argpartition(count)[:count]
            order = nearest[steps[nearest].argsort()]
        last = int(increments[order].cumsum().searchsorted(total))
        if last < len(order):
            return order[: last + 1]
        if is_complete:
            return None
        count *= 8


def solve_by_simplex(problem: CheckLossProblem, coefficients: Array, basis: Array) -> Vertex:
    """Minimize `problem` from `coefficients`, which interpolate any rows in `basis`.

    The method can stall if more than `rank` rows lie on one hyperplane, so callers perturb the
    response.
    """
    tableau = _Tableau(problem, coefficients, basis)
    for _ in range(_MAX_REFACTORIZATIONS):
        tableau.refactorize_basis()
        if not tableau.pivot_basis():
            return tableau.get_vertex()
        for _ in range(_REFACTORIZATION_INTERVAL + len(basis)):
            if not tableau.pivot_basis():
                break
    raise FitError(
        f"rq did not converge at quantile={problem.quantile:g}: the simplex method reached its "
        "pivot limit. Remove nearly collinear terms."
    )
