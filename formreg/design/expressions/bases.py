"""The stateful transforms scale, center, poly, bs and ns, with R's parameters and R's values.

Saved models contain the state lists, so their layouts must not change.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from operator import add

import numpy as np
lazy from scipy.interpolate import BSpline

from formreg import limits
from formreg.data.values import MatrixColumn
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    ExpressionArgumentError,
    ExpressionDataError,
    Operand,
    require_boolean,
    require_integer,
    require_numeric_column,
    require_numeric_constants,
)
from formreg.design.expressions.streaming_statistics import ColumnStatistics, StateGetter
from formreg.errors import format_list
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.rank import STORAGE_TOLERANCE
from formreg.parallel import map_row_blocks

# Up to this many knots, comparing with each one is faster than a binary search.
_MAX_LINEAR_SEARCH_KNOTS = 32


def scale_column(
    get_state: StateGetter, x: Operand, center: Operand = True, scale: Operand = True
) -> Array:
    """Return scale(): `(x - center) / scale`, by default with the training mean and SD.

    The state is [center, scale].
    """

    def estimate_state(statistics: ColumnStatistics) -> list[float]:
        moments = statistics.moments
        if isinstance(center, bool):
            shift = moments.mean if center else 0.0
        else:
            shift = _require_scalar("center", center)
        if not isinstance(scale, bool):
            return [shift, _require_scalar("scale", scale)]
        if not scale:
            return [shift, 1.0]
        # R divides by the root mean square about `shift`, which need not be the mean.
        root_count = math.sqrt(moments.count)
        norm = math.hypot(moments.centered_norm, (moments.mean - shift) * root_count)
        if norm <= STORAGE_TOLERANCE * abs(moments.mean) * root_count or moments.count < 2:
            raise ExpressionDataError("a constant cannot be scaled.")
        return [shift, norm / math.sqrt(moments.count - 1)]

    values = require_numeric_column(x)
    shift, divisor = get_state(estimate_state)
    return np.asarray((values - shift) / divisor)


def center_column(get_state: StateGetter, x: Operand) -> Array:
    """Return center(): `x` minus its training mean."""
    return scale_column(get_state, x, scale=False)


def _require_scalar(name: str, value: Operand) -> float:
    """Return `value`, the argument `name` of scale(), as one float."""
    numbers = require_numeric_constants(name, value)
    if len(numbers) != 1:
        raise ExpressionArgumentError(
            f"{name} must be TRUE, FALSE or one number, not {len(numbers)} numbers."
        )
    return numbers[0]


def build_polynomial_basis(
    state_getters: list[StateGetter],
    x: Operand,
    *more: Operand,
    degree: Operand = None,
    raw: Operand = False,
    simple: Operand = False,
) -> MatrixColumn:
    """Return poly(): orthonormal or `raw` polynomials of `x` and `more`, up to a total `degree`.

    As in R, a constant last positional argument is the degree. `simple` has no effect.
    """
    variables = [x, *more]
    if degree is None and more and not isinstance(more[-1], COLUMN_TYPES):
        degree = variables.pop()
    max_degree = require_integer("degree", 1 if degree is None else degree, 1, limits.MAX_DEGREE)
    _check_basis_size(math.comb(max_degree + len(variables), max_degree))
    bases = []
    columns = map(require_numeric_column, variables)
    for get_state, values in zip(state_getters, columns, strict=False):
        if require_boolean("raw", raw):
            evaluate = partial(_compute_raw_powers, max_degree)
        else:
            state = get_state(partial(_estimate_recurrence, max_degree))
            evaluate = partial(_evaluate_orthonormal_polynomials, state)
        bases.append(_evaluate_in_blocks(evaluate, values, max_degree))
    if len(bases) == 1:
        return MatrixColumn.create_numbered(bases[0])
    return _multiply_polynomial_bases(bases, max_degree)


def _check_basis_size(size: int) -> None:
    """Raise ExpressionArgumentError if `size` exceeds the limit on the columns of a basis."""
    if size > limits.MAX_BASIS_COLUMNS:
        raise ExpressionArgumentError(
            f"the basis exceeds the limit of {limits.MAX_BASIS_COLUMNS:,} columns."
        )


def _multiply_polynomial_bases(bases: list[Array], max_degree: int) -> MatrixColumn:
    """Return the products of univariate `bases` with total degree 1 to `max_degree`, in R's order.

    Each basis has shape (max_degree, row_count).
    """
    multi_indices: list[tuple[int, ...]] = [()]
    for _ in bases:
        multi_indices = [
            (*prefix, degree)
            for degree, prefix in product(range(max_degree + 1), multi_indices)
            if sum(prefix) + degree <= max_degree
        ]
    columns, suffixes = [], []
    for degrees in multi_indices[1:]:
        # The factor of degree 0 is 1, but NaN where the variable is missing.
        factors = [
            basis[degree - 1] if degree else 1 + 0 * basis[0]
            for basis, degree in zip(bases, degrees, strict=True)
        ]
        columns.append(np.prod(factors, axis=0))
        suffixes.append(f"[{'.'.join(map(str, degrees))}]")
    return MatrixColumn(np.array(columns), tuple(suffixes))


def _compute_raw_powers(degree: int, values: Array) -> list[Array]:
    """Return `values` raised to each power from 1 to `degree`."""
    return [values**power for power in range(1, degree + 1)]


def _estimate_recurrence(degree: int, statistics: ColumnStatistics) -> list[float]:
    """Return the three-term recurrence of the orthonormal polynomials up to `degree`.

    This is the Stieltjes procedure on the standardised values z, with one pass for each degree.
    The state is [mean, sd, b0, a0, b1, a1, ...], where p[0] = 1 / b[0] and
    b[k + 1] p[k + 1] = (z - a[k]) p[k] - b[k] p[k - 1].
    """
    distinct_count = statistics.count_distinct(degree + 1)
    if distinct_count <= degree:
        raise ExpressionDataError(
            f"a polynomial of degree {degree} needs {degree + 1} distinct values, and there "
            f"are {distinct_count}. Lower the degree."
        )
    moments = statistics.moments
    state = [moments.mean, moments.sd, math.sqrt(moments.count), 0.0]
    for _ in range(degree):
        squared_norm, first_moment = statistics.map_reduce(
            partial(_compute_recurrence_sums, state), add
        )
        state = [*state, math.sqrt(squared_norm), float(first_moment / squared_norm)]
    return state


def _compute_recurrence_sums(state: list[float], values: Array) -> Array:
    """Return [sum(p**2), sum(z * p**2)] for the next, unnormalised polynomial p after `state`."""
    mean, sd = state[:2]

    def sum_block(rows: slice) -> list[Array]:
        polynomial = _evaluate_orthonormal_polynomials([*state, 1.0, 0.0], values[rows])[-1]
        return [polynomial @ polynomial, polynomial**2 @ ((values[rows] - mean) / sd)]

    return np.asarray(np.add.reduce(map_row_blocks(sum_block, len(values))))


def _evaluate_orthonormal_polynomials(state: list[float], values: Array) -> list[Array]:
    """Return the polynomials of degree 1 and above that `state` defines, evaluated at `values`."""
    standardized = (values - state[0]) / state[1]
    norms, shifts = state[2::2], state[3::2]
    previous: Array | float = 0.0
    current: Array | float = 1 / norms[0]
    polynomials = []
    for degree in range(len(norms) - 1):
        unnormalized = (standardized - shifts[degree]) * current - norms[degree] * previous
        polynomials.append(unnormalized / norms[degree + 1])
        previous, current = current, polynomials[-1]
    return polynomials


def _evaluate_in_blocks(
    evaluate: Callable[[Array], Array | list[Array]], values: Array, column_count: int
) -> Array:
    """Return `evaluate(values)`, of shape (column_count, row_count), computed by row blocks."""
    columns = np.empty((column_count, len(values)))

    def fill_block(rows: slice) -> None:
        with np.errstate(all="ignore"):
            columns[:, rows] = evaluate(values[rows])

    map_row_blocks(fill_block, len(values))
    return columns


def build_b_spline_basis(
    get_state: StateGetter,
    x: Operand,
    df: Operand = None,
    knots: Operand = None,
    degree: Operand = 3,
    intercept: Operand = False,
    boundary_knots: Operand = None,
) -> MatrixColumn:
    """Return bs(): the B-spline basis of `x`. The state is the sorted list of all knots."""
    spline_degree = require_integer("degree", degree, 1, limits.MAX_DEGREE)
    first_column = 0 if require_boolean("intercept", intercept) else 1
    values = require_numeric_column(x)
    min_df = spline_degree + 1 - first_column
    all_knots = get_state(partial(_estimate_knots, df, min_df, knots, boundary_knots))
    coefficients = _compute_b_spline_coefficients(all_knots, spline_degree)[:, :, first_column:]
    return _evaluate_piecewise_polynomials(values, all_knots, coefficients)


def build_natural_spline_basis(
    get_state: StateGetter,
    x: Operand,
    df: Operand = None,
    knots: Operand = None,
    intercept: Operand = False,
    boundary_knots: Operand = None,
) -> MatrixColumn:
    """Return ns(): the natural cubic spline basis of `x`. The state is as for bs()."""
    first_column = 0 if require_boolean("intercept", intercept) else 1
    values = require_numeric_column(x)
    all_knots = get_state(partial(_estimate_knots, df, 2 - first_column, knots, boundary_knots))
    coefficients = _compute_b_spline_coefficients(all_knots, 3)[:, :, first_column:]
    # Project onto the null space of the second derivatives at the boundary knots.
    boundary_curvature = coefficients[2, [0, -1]]
    coefficients = coefficients @ np.linalg.qr(boundary_curvature.T, mode="complete")[0][:, 2:]
    # Extrapolate linearly.
    coefficients[2:, [0, -1]] = 0.0
    return _evaluate_piecewise_polynomials(values, all_knots, coefficients)


def _estimate_knots(
    df: Operand, min_df: int, knots: Operand, boundary_knots: Operand, statistics: ColumnStatistics
) -> list[float]:
    """Return the sorted knots of a spline, including the two boundary knots.

    `boundary_knots` defaults to the range of the data, and `knots` to `df - min_df` equally spaced
    quantiles of the data within the boundary.
    """
    if boundary_knots is None:
        boundary = statistics.compute_range()
        if not boundary[0] < boundary[1]:
            raise ExpressionDataError("a spline needs at least two distinct values.")
    else:
        boundary = sorted(set(require_numeric_constants("Boundary.knots", boundary_knots)))
        if len(boundary) != 2 or not np.isfinite(boundary).all():
            raise ExpressionArgumentError("Boundary.knots must be two different finite numbers.")
        statistics = statistics.filter_range(*boundary)
    lower, upper = boundary
    interior = sorted(require_numeric_constants("knots", knots))
    if knots is None and df is not None:
        interior_count = require_integer("df", df, min_df, limits.MAX_BASIS_COLUMNS) - min_df
        if interior_count:
            probabilities = np.linspace(0, 1, interior_count + 2)[1:-1].tolist()
            quantiles = statistics.compute_quantiles(probabilities)
            interior = _move_knots_off_boundary(quantiles, boundary)
    _check_basis_size(len(interior))
    if interior and not lower < interior[0] <= interior[-1] < upper:
        raise ExpressionDataError(
            f"the knots {format_list(interior)} must lie strictly between {lower:g} and "
            f"{upper:g}. Pass other knots, or wider Boundary.knots."
        )
    return [lower, *interior, upper]


def _move_knots_off_boundary(knots: list[float], boundary: list[float]) -> list[float]:
    """Move `knots` that equal a `boundary` knot 1/8 of the way to the nearest other, as R does."""
    for bound, get_nearest in zip(boundary, (min, max), strict=True):
        other_knots = [knot for knot in knots if knot != bound]
        if other_knots:
            moved_knot = bound + (get_nearest(other_knots) - bound) / 8
            knots = [moved_knot if knot == bound else knot for knot in knots]
    return knots


def _compute_b_spline_coefficients(knots: list[float], degree: int) -> Array:
    """Return the Taylor coefficients of the B-splines of `degree` on each interval of `knots`.

    The shape is (degree + 1, len(knots) + 1, column_count), indexed by power, interval and basis
    column. The first and last intervals are outside the boundary knots. The argument is scaled
    so that the boundary knots are 0 and 1.
    """
    scaled_knots = (np.array(knots) - knots[0]) / (knots[-1] - knots[0])
    padded_knots = np.concatenate([np.zeros(degree), scaled_knots, np.ones(degree)])
    spline = BSpline.construct_fast(padded_knots, np.eye(len(padded_knots) - degree - 1), degree)
    origins = np.append(0.0, scaled_knots)
    return np.array(
        [spline(origins, nu=power) / math.factorial(power) for power in range(degree + 1)]
    )


def _evaluate_piecewise_polynomials(
    values: Array, knots: list[float], coefficients: Array
) -> MatrixColumn:
    """Evaluate at `values`, by Horner's rule, `coefficients` of shape (power, interval, column)."""
    edges = np.array(knots)
    origins = np.append(edges[0], edges)
    coefficients_by_power = np.ascontiguousarray(coefficients.transpose(0, 2, 1))

    def evaluate_block(block: Array) -> Array:
        if len(edges) <= _MAX_LINEAR_SEARCH_KNOTS:
            is_above = block >= edges[:, None]
            intervals = np.add.reduce(is_above, axis=0, dtype=np.uint8).astype(np.intp)
        else:
            intervals = edges.searchsorted(block, side="right")
        offsets = (block - origins.take(intervals)) / (edges[-1] - edges[0])
        result: Array = coefficients_by_power[-1].take(intervals, axis=1, mode="clip")
        for power_coefficients in coefficients_by_power[-2::-1]:
            result *= offsets
            result += power_coefficients.take(intervals, axis=1, mode="clip")
        return result

    columns = _evaluate_in_blocks(evaluate_block, values, coefficients.shape[2])
    return MatrixColumn.create_numbered(columns)
