"""Quasi-Monte Carlo estimates of P(max |Z| > limit) for correlated standard normal variables.

The points have a fixed seed, so the results are reproducible.
"""

import math
from functools import partial

import numpy as np
import scipy
lazy from scipy.stats import qmc

from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_t_p_value
from formreg.parallel import map_in_threads

_SEED = 0
_POINT_BITS = 30
# Randomly shifted copies of the points, whose spread estimates the error.
_REPLICATE_COUNT = 8
# The points of each replicate in the first round, and at most in one array.
_INITIAL_POINT_COUNT, _MAX_BATCH_POINT_COUNT = 128, 2048
# Sampling stops at this standard error, or after this many points times variables for one limit.
_TARGET_STANDARD_ERROR = 5e-6
_MAX_EVALUATION_COUNT = 2**23
# The points of importance sampling, which give a relative error of about 1e-3.
_IMPORTANCE_POINT_COUNT = 2**13
# A conditional variance below this is zero: the variable is a combination of the earlier ones.
_VARIANCE_TOLERANCE = 1e-10
# Keeps the normal quantile finite.
_MIN_PROBABILITY = 1e-16


class _PointSequence:
    """A scrambled Sobol sequence in `dimension` dimensions, with several digital shifts."""

    def __init__(self, dimension: int, replicate_count: int) -> None:
        generator = np.random.default_rng(_SEED)
        self._engine = qmc.Sobol(dimension, bits=_POINT_BITS, rng=generator)
        self._shifts = generator.integers(2**_POINT_BITS, size=(dimension, replicate_count, 1))

    def draw_points(self, count: int) -> Array:
        """Return `count` more points of each replicate: shape (dimension, replicates * count)."""
        digits = np.ldexp(self._engine.random(count).T, _POINT_BITS).astype(np.int64)
        shifted_digits = (digits[:, None, :] ^ self._shifts).reshape(len(digits), -1)
        return np.asarray((shifted_digits + 0.5) / 2**_POINT_BITS)


class _ConditionalSampler:
    """Genz's separation of variables, for the Cholesky `factor` of shape (variables, rank).

    Each variable bounds the last independent normal coordinate on which it depends.
    """

    def __init__(self, factor: Array) -> None:
        is_nonzero = np.square(factor) > _VARIANCE_TOLERANCE
        last_columns = factor.shape[1] - 1 - is_nonzero[:, ::-1].argmax(axis=1)
        self._constraints = []
        for column in range(factor.shape[1]):
            rows = factor[last_columns == column]
            pivots = rows[:, column : column + 1]
            self._constraints.append((-rows[:, :column] / pivots, 1 / np.abs(pivots)))

    def sum_tails(self, points: Array, limit: float) -> Array:
        """Return the sum of the tail estimates at `points`, for each replicate."""
        coordinates, inside = np.empty_like(points), np.ones(points.shape[1])
        # The other variables exceed the limit mostly where the first is near it, so that is sampled
        # more densely than its probability. By symmetry, its positive half suffices.
        bound, complements = limit * self._constraints[0][1].min(), 1 - points[0]
        coordinates[0] = bound * (1 - np.square(complements))
        densities = np.exp(-np.square(coordinates[0]) / 2) / math.sqrt(2 * math.pi)
        weights = 4 * bound * complements * densities
        for column, (slopes, half_widths) in enumerate(self._constraints[1:], 1):
            centers = slopes @ coordinates[:column]
            lower = scipy.special.ndtr((centers - limit * half_widths).max(axis=0))
            upper = scipy.special.ndtr((centers + limit * half_widths).min(axis=0))
            widths = np.maximum(upper - lower, 0.0)
            inside *= widths
            if column + 1 < len(self._constraints):
                probabilities = lower + points[column] * widths
                coordinates[column] = scipy.special.ndtri(
                    np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
                )
        tails = compute_t_p_value(bound, math.inf) + weights * (1 - inside)
        return np.asarray(tails.reshape(_REPLICATE_COUNT, -1).sum(axis=1))


def estimate_central_tails(
    correlation: Array, limits: Array, control_correlation: Array, control_tails: Array
) -> tuple[Array, float]:
    """Return the tail at each of `limits`, and the largest standard error.

    `control_correlation` is a positive definite matrix with the known tails `control_tails`. It is
    a control variate, if that halves the error and so repays its cost.
    """
    factor, order = _compute_pivoted_factor(correlation)
    sampler = _ConditionalSampler(factor)
    control = _ConditionalSampler(np.linalg.cholesky(control_correlation[np.ix_(order, order)]))
    sequence = _PointSequence(len(correlation), _REPLICATE_COUNT)
    point_count = _INITIAL_POINT_COUNT
    points = sequence.draw_points(point_count)
    sums = np.array([sampler.sum_tails(points, limit) for limit in limits])
    differences = sums - [control.sum_tails(points, limit) for limit in limits]
    uses_control = 2 * differences.std(axis=1).max() < sums.std(axis=1).max()
    if uses_control:
        sums = differences
    counts = np.full((len(limits), 1), point_count)

    def sum_batch(points: Array, limit: float) -> Array:
        batch_sums = sampler.sum_tails(points, limit)
        return batch_sums - control.sum_tails(points, limit) if uses_control else batch_sums

    while True:
        errors = (sums / counts).std(axis=1, ddof=1) / math.sqrt(_REPLICATE_COUNT)
        active = np.flatnonzero(errors > _TARGET_STANDARD_ERROR)
        if not active.size or _REPLICATE_COUNT * point_count * len(order) > _MAX_EVALUATION_COUNT:
            break
        # Sobol points are balanced when their count is a power of 2.
        batch_size = min(point_count, _MAX_BATCH_POINT_COUNT)
        for _ in range(point_count // batch_size):
            points = sequence.draw_points(batch_size)
            sums[active] += map_in_threads(partial(sum_batch, points), limits[active].tolist())
        point_count *= 2
        counts[active] = point_count
    tails = (sums / counts).mean(axis=1)
    return tails + control_tails if uses_control else tails, float(errors.max())


def estimate_extreme_tails(correlation: Array, limits: Array) -> Array:
    """Return the tail at each of `limits`, with a relative error that is bounded for any limit.

    Each sample is conditioned on one variable exceeding the limit. The tail is the Bonferroni
    bound times the mean reciprocal of the number of variables that exceed it.
    """
    variable_count = len(correlation)
    points = _PointSequence(variable_count + 2, 1).draw_points(_IMPORTANCE_POINT_COUNT)
    selected = (points[0] * variable_count).astype(np.intp)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    # The symmetric root is continuous in the matrix, so similar matrices get similar samples.
    root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))) @ eigenvectors.T
    samples = root @ scipy.special.ndtri(points[2:])
    slopes = correlation[:, selected]
    residuals = samples - slopes * samples[selected, np.arange(len(selected))]
    tails = []
    for limit, single_tail in zip(limits, compute_t_p_value(limits, math.inf), strict=True):
        exceeding_values = -scipy.special.ndtri(points[1] * single_tail / 2)
        counts = (np.abs(residuals + slopes * exceeding_values) > limit).sum(axis=0)
        tails.append(variable_count * single_tail * np.mean(1 / np.maximum(counts, 1)))
    return np.array(tails)


def _compute_pivoted_factor(correlation: Array) -> tuple[Array, Array]:
    """Return the Cholesky factor, of shape (variables, rank), and the order of its variables."""
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
        correlation, tol=_VARIANCE_TOLERANCE, lower=True
    )
    return np.tril(factor)[:, :rank], pivots - 1
