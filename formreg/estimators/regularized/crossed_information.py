"""The Fisher information of GLMs with several large factors, and proximal Newton steps from it.

A step is solved by block coordinate descent. Each block has the indicators of one factor and all
the columns outside the large factors, so the near dependence of a factor on the intercept does not
slow the iteration. The information between blocks is a sparse matrix. Anderson extrapolation
accelerates the sweeps if few rows connect the factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np
import scipy

from formreg.errors import FitError
from formreg.estimators.regularized.level_information import LevelInformation
from formreg.estimators.regularized.level_statistics import LargeFactor
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.solvers.indicator_elastic_net import compute_l1_changes

# Two indicators are duplicates if their squared cosine is within this distance of 1.
_DUPLICATE_TOLERANCE = 1e-13
# The dense solver costs about this many sweeps, times the squared number of columns.
_SWEEPS_PER_SQUARED_COLUMN = 1e-3
_MIN_SWEEP_LIMIT, _MAX_SWEEP_LIMIT = 2000, 50_000
# The number of sweeps between extrapolations, the damping of their normal equations, and the
# multiples of an extrapolation that are compared.
_EXTRAPOLATION_SWEEPS = 8
_EXTRAPOLATION_DAMPING = 1e-14
_EXTRAPOLATION_SIZES = np.array([0.0, 0.02, 0.15, 1.0])


class SlowDescentError(FitError):
    """Block coordinate descent is too slow for a design, which needs another solver."""


class SweepCounter:
    """A limit on the sweeps of a path, beyond which the dense solver is faster."""

    def __init__(self, column_count: int) -> None:
        limit = int(_SWEEPS_PER_SQUARED_COLUMN * column_count**2)
        self._limit, self._count = min(max(limit, _MIN_SWEEP_LIMIT), _MAX_SWEEP_LIMIT), 0

    def count_sweep(self) -> None:
        """Count one sweep. Raise SlowDescentError if that exceeds the limit."""
        self._count += 1
        if self._count > self._limit:
            raise SlowDescentError(
                f"block coordinate descent did not converge in {self._limit:,} sweeps. Remove a "
                "large factor that is nested in another, or use larger penalties."
            )


def _find_row_columns(factors: Sequence[LargeFactor], block: DesignBlock) -> list[Array]:
    """Return the column of each row's level, or -1 if it has none, for each of `factors`."""
    row_columns = []
    for factor in factors:
        column_by_level = np.full(factor.level_count, -1)
        column_by_level[factor.levels] = factor.indicator_columns
        row_columns.append(column_by_level[block.indicators[factor.set_index].codes])
    return row_columns


class CrossTable:
    """The pairs of indicators of different `factors` that share a row of `block`.

    `columns`, shape (2, pair_count), has the columns of each pair, with the lower index first.
    """

    def __init__(self, factors: Sequence[LargeFactor], block: DesignBlock) -> None:
        self._row_columns = _find_row_columns(factors, block)
        self._column_count = column_count = factors[0].spec.column_count
        pairs = np.sort(list(combinations(self._row_columns, 2)), axis=1)
        pair_indices, rows = (pairs[:, 0] >= 0).nonzero()
        keys = (pairs[:, 0] * column_count + pairs[:, 1])[pair_indices, rows]
        keys, codes = np.unique(keys, return_inverse=True)
        self.columns = np.array(np.divmod(keys, column_count))
        shape = len(keys), block.buffer.shape[1]
        self._incidence = scipy.sparse.csc_array((np.ones(len(rows)), (codes, rows)), shape)

    def has_nested_factors(self) -> bool:
        """Return whether the level of one factor determines that of another."""
        outer_by_inner = np.empty(self._column_count + 1, np.intp)
        for inner, outer in permutations(self._row_columns, 2):
            outer_by_inner[inner] = outer
            if np.array_equal(outer_by_inner[inner], outer):
                return True
        return False

    def sum_weights(self, weights: Array) -> Array:
        """Return the sums, shape (f, pair_count), of the rows' `weights`, shape (f, row_count)."""
        return np.asarray(self._incidence @ weights.T).T

    def find_duplicates(self, weights: Array, scales: Array) -> Array:
        """Return the columns that equal an earlier indicator on the rows with positive `weights`.

        `weights` has shape (row_count,), and `scales`, shape (column_count,), is infinite for the
        columns to ignore.
        """
        totals = np.zeros(self._column_count)
        for columns in self._row_columns:
            totals += np.bincount(columns + 1, weights, self._column_count + 1)[1:]
        first, second = totals[self.columns]
        is_equal = self.sum_weights(weights) ** 2 > (1 - _DUPLICATE_TOLERANCE) * first * second
        return np.asarray(self.columns[1, is_equal & np.isfinite(scales[self.columns[0]])])


@dataclass(frozen=True, eq=False)
class NullProblem:
    """The variances of the penalized columns, and their largest gradient at the null model."""

    variances: Array
    max_gradient: float

    def compute_variances(self) -> Array:
        """Return the variance of each penalized column."""
        return self.variances

    def compute_max_gradient(self) -> float:
        """Return the smallest L1 penalty at which every penalized coefficient is zero."""
        return self.max_gradient


def _extrapolate_iterates(iterates: Array) -> Array:
    """Return Anderson's estimate of the limit of `iterates`, shape (f, count, column_count)."""
    differences = np.diff(iterates, axis=1)
    gram = differences @ differences.mT
    traces = np.trace(gram, axis1=1, axis2=2)[:, None, None]
    gram = gram / (traces + (traces == 0)) + _EXTRAPOLATION_DAMPING * np.eye(gram.shape[1])
    weights = np.linalg.solve(gram, np.ones(gram.shape[1]))
    weights /= weights.sum(axis=1, keepdims=True)
    latest = iterates[:, -1]
    return np.asarray(latest + np.vecmat(weights, iterates[:, 1:] - latest[:, None]))


class CrossedInformation:
    """The information of f models, with the methods of `LevelInformation`.

    `blocks` has the information of each factor. `pair_information`, shape (f, pair_count), has that
    between the standardized indicators `pair_columns`, shape (2, pair_count).
    """

    def __init__(
        self,
        blocks: Sequence[LevelInformation],
        pair_columns: Array,
        pair_information: Array,
        counter: SweepCounter,
    ) -> None:
        self._blocks, self._counter = blocks, counter
        column_count = blocks[0].factor.spec.column_count
        offsets = column_count * np.arange(len(pair_information))[:, None]
        rows, columns = np.concatenate([pair_columns, pair_columns[::-1]], axis=1)
        values = np.tile(pair_information, 2)
        shape = (column_count * len(offsets),) * 2
        # Each matrix has one factor's rows, and is block diagonal over the models.
        self._cross_matrices = []
        for block in blocks:
            entries = np.isin(rows, block.factor.indicator_columns).nonzero()[0]
            indices = (rows[entries] + offsets).ravel(), (columns[entries] + offsets).ravel()
            matrix = scipy.sparse.csr_array((values.take(entries, 1).ravel(), indices), shape)
            self._cross_matrices.append(matrix)

    def _multiply_off_block(self, index: int, steps: Array) -> Array:
        """Return the part of Hd in the rows of block `index` that is due to the other factors."""
        products = np.reshape(self._cross_matrices[index] @ steps.ravel(), steps.shape)
        for other_index, block in enumerate(self._blocks):
            if other_index != index:
                products[:, block.factor.other_columns] += block.multiply_level_steps(steps)
        return products

    def multiply_steps(self, steps: Array) -> Array:
        """Return Hd for each model's information H and its row d of `steps`."""
        products = np.empty(steps.shape)
        for index, block in enumerate(self._blocks):
            block_products = block.multiply_steps(steps) + self._multiply_off_block(index, steps)
            for columns in (block.factor.other_columns, block.factor.indicator_columns):
                products[:, columns] = block_products[:, columns]
        return products

    def compute_squared_norms(self, steps: Array) -> Array:
        """Return d'Hd, shape (f,), for each model's information H and its row d of `steps`."""
        return np.asarray(np.vecdot(steps, self.multiply_steps(steps)))

    def build_null_problem(self, gradients: Array) -> NullProblem:
        """Return the first model's problem, for its `gradients` at a null model."""
        first, *others = problems = [block.build_null_problem(gradients) for block in self._blocks]
        shared_count = len(first.z) - 1
        variances = [problem.compute_variances()[shared_count:] for problem in others]
        return NullProblem(
            np.concatenate([first.compute_variances(), *variances]),
            max(problem.compute_max_gradient() for problem in problems),
        )

    def solve_steps(
        self, coefficients: Array, gradients: Array, penalty: float, tolerances: Array
    ) -> Array:
        """Return the proximal Newton steps from `coefficients`, which have the `gradients`.

        The iteration ends when no sweep's squared change exceeds `tolerances`, shape (f,).
        """
        steps = np.zeros(coefficients.shape)
        iterates = [steps.copy()]
        while True:
            self._counter.count_sweep()
            squared_changes = np.zeros(len(steps))
            for index, block in enumerate(self._blocks):
                block_gradients = gradients - self._multiply_off_block(index, steps)
                squared_changes += block.update_steps(steps, coefficients, block_gradients, penalty)
            if (squared_changes <= tolerances).all():
                return steps
            iterates.append(steps.copy())
            if len(iterates) > _EXTRAPOLATION_SWEEPS:
                changes = _extrapolate_iterates(np.stack(iterates, axis=1)) - steps
                current_gradients = gradients - self.multiply_steps(steps)
                steps += self._limit_changes(
                    coefficients + steps, current_gradients, changes, penalty
                )
                iterates = [steps.copy()]

    def _limit_changes(
        self, coefficients: Array, gradients: Array, changes: Array, penalty: float
    ) -> Array:
        """Return the multiple of each of `changes` that gives the least objective, among a few."""
        strengths = penalty * (np.arange(coefficients.shape[1]) > 0)
        l1 = self._blocks[0].l1_ratio * strengths
        l2 = strengths - l1
        slopes = np.vecdot(l2 * coefficients - gradients, changes)
        curvatures = self.compute_squared_norms(changes) + np.vecdot(l2 * changes, changes)
        increases = [
            size * (slopes + size * curvatures / 2)
            + compute_l1_changes(coefficients, size * changes, l1)
            for size in _EXTRAPOLATION_SIZES
        ]
        return np.asarray(_EXTRAPOLATION_SIZES[np.argmin(increases, axis=0), None] * changes)
