"""The elimination of the random effects at one value of Lambda, and the profiled deviance.

V = I + Z Psi Z' is the covariance of the weighted response, relative to sigma². Each stage adds the
term of some groupings to V. Columns of Z are rotated to the principal axes of Psi, which is then
diagonal: products keep their relative accuracy however much its eigenvalues differ.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
from scipy.linalg import lapack

from formreg.estimators.mixed.lmm.batched import (
    invert_nonzero,
    invert_penalized_factor,
    multiply_batches,
    multiply_transposed_batches,
    transform_columns,
)
from formreg.estimators.mixed.lmm.data_passes import SparseMatrix
from formreg.estimators.mixed.lmm.problem import (
    DenseStatistics,
    LmmProblem,
    SparseStatistics,
    build_block_diagonal,
)
from formreg.estimators.mixed.parameterization import PrincipalAxes
from formreg.numerics.arrays import Array, compute_r_factor


class ChainStage(NamedTuple):
    """The elimination of one grouping of the chain, with q columns and m groups.

    Attributes
    ----------
    scales : ndarray, shape (q,)
        The diagonal of Lambda.
    rows : ndarray, shape (q, q, m)
        A square root of each group's Z'V⁻¹Z, before this stage.
    whitener : ndarray, shape (q, q, m)
        The inverse of a square root of the covariance that this stage gives to `rows`.
    products : ndarray, shape (q + k, q, m)
        Z'V⁻¹ after this stage, times Z and the k later columns.
    log_determinant : float
        The increase in log|V|.
    """

    scales: Array
    rows: Array
    whitener: Array
    products: Array
    log_determinant: float


class CrossedStage(NamedTuple):
    """The elimination of the c crossed effects, after the chain.

    Attributes
    ----------
    scales : ndarray, shape (c,)
        The diagonal of Lambda.
    gram : ndarray, shape (c + t, c + t)
        The cross-products of the crossed effects and the targets under V⁻¹, before this stage.
    r : ndarray, shape (c + t, c + t)
        The Cholesky factor of `gram`, scaled by Lambda and with the identity added to its effects.
    sparse_products : sparse matrix or None, shape (q * m, c)
        The crossed effects' part of the chain's `products`, for sparse statistics.
    """

    scales: Array
    gram: Array
    r: Array
    sparse_products: SparseMatrix | None = None


@dataclass(frozen=True, eq=False)
class Factorization:
    """The model at `axes`. `target_r`, shape (t, t), is the R factor of the targets under V⁻¹."""

    problem: LmmProblem
    axes: PrincipalAxes
    chain: list[ChainStage]
    crossed: CrossedStage | None
    target_r: Array

    @property
    def log_determinant(self) -> float:
        """The logarithm of the determinant of V."""
        total = sum(stage.log_determinant for stage in self.chain)
        if self.crossed is not None:
            total += _sum_log_squares(self.crossed.r.diagonal()[: len(self.crossed.scales)])
        return total

    def compute_sigma(self, reml: bool) -> float:
        """Return the residual standard deviation that maximises the likelihood at `axes`."""
        norm = abs(float(self.target_r[-1, -1])) * self.problem.least_squares.residual_norm
        return norm / math.sqrt(self.problem.count_residual_df(reml))

    def compute_deviance(self, reml: bool) -> float:
        """Return -2 times the full or restricted log-likelihood, profiled over beta and sigma."""
        problem = self.problem
        deviance = self.log_determinant - problem.row_counts.sum_log_weights
        if reml:
            diagonal = self.target_r.diagonal()[:-1] * problem.least_squares.kept_r.diagonal()
            deviance += _sum_log_squares(diagonal)
        per_df = 1 + math.log(2 * math.pi) + 2 * math.log(self.compute_sigma(reml))
        return deviance + problem.count_residual_df(reml) * per_df


def factorize_model(problem: LmmProblem, axes: PrincipalAxes) -> Factorization | None:
    """Eliminate all random effects at `axes`. Return None if rounding error prevents that."""
    transforms = [
        whitening.block_coordinates @ axes.rotation[grouping.columns, grouping.columns]
        for whitening, grouping in zip(problem.whitenings, problem.layout.groupings, strict=True)
    ]
    statistics = problem.statistics
    if isinstance(statistics, SparseStatistics):
        return _factorize_sparse(problem, statistics, axes, transforms)
    return _factorize_dense(problem, statistics, axes, transforms)


def _sum_log_squares(values: Array) -> float:
    """Return the sum of the logarithms of the squares of `values`."""
    return 2 * float(np.log(np.abs(values)).sum())


def _eliminate_grouping(rows: Array, scales: Array) -> tuple[ChainStage, Array]:
    """Eliminate the first q columns of the batch `rows`, which has q rows.

    Return the stage, and the whitened rows of the other columns.
    """
    size = len(scales)
    inverse, diagonal = invert_penalized_factor(rows[:size].swapaxes(0, 1) * scales[:, None])
    whitener = inverse.swapaxes(0, 1)
    whitened = multiply_batches(whitener, rows)
    products = multiply_transposed_batches(whitened[:size], whitened)
    stage = ChainStage(scales, rows[:size].copy(), whitener, products, _sum_log_squares(diagonal))
    return stage, whitened[size:]


def _eliminate_parent(problem: LmmProblem, depth: int, rows: Array, scales: Array) -> ChainStage:
    """Eliminate the grouping at `depth`, whose columns lead `rows`, and update the others in place.

    Gram-Schmidt within each parent reduces the rows of its innermost groups to q rows.
    """
    order, size = problem.order, len(scales)
    reduced = np.zeros((len(rows), size, problem.layout.chain[depth].level_count))
    for index in range(size):
        later, column = rows[index + 1 :], rows[index]
        sums = order.sum_to_parents(np.einsum("crm,rm->cm", rows[index:], column), 0, depth)
        inverse_norms = np.sqrt(invert_nonzero(sums[0]))
        reduced[index:, index] = sums * inverse_norms
        column *= order.repeat_for_children(inverse_norms, 0, depth)
        later -= order.repeat_for_children(reduced[index + 1 :, index], 0, depth)[:, None] * column
    stage, whitened = _eliminate_grouping(reduced, scales)
    rows[size:] += multiply_batches(rows[:size], order.repeat_for_children(whitened, 0, depth))
    return stage


def _rotate_crossed_effects(problem: LmmProblem, columns: Array, transforms: list[Array]) -> None:
    """Apply `transforms` in place to the crossed effects, the leading entries of `columns`."""
    layout = problem.layout
    for grouping, transform in zip(layout.crossed, transforms[len(layout.chain) :], strict=True):
        if grouping.column_count > 1:
            effects = columns[grouping.effects]
            rotated = transform.T @ effects.reshape(grouping.column_count, -1)
            effects[:] = rotated.reshape(effects.shape)


def _repeat_crossed_scales(problem: LmmProblem, axes: PrincipalAxes) -> Array:
    """Return the scale of each crossed effect, shape (c,)."""
    start = problem.layout.chain[-1].columns.stop
    return np.repeat(axes.scales[start:], problem.layout.level_counts[start:])


def _factorize_dense(
    problem: LmmProblem, statistics: DenseStatistics, axes: PrincipalAxes, transforms: list[Array]
) -> Factorization:
    """Eliminate the chain, then the crossed effects by Householder QR."""
    layout, rows = problem.layout, statistics.group_rows.copy()
    for grouping, transform in zip(layout.chain, transforms, strict=False):
        rows[grouping.columns] = transform_columns(rows[grouping.columns], transform)
    remaining = rows[layout.chain[-1].columns.stop :]
    _rotate_crossed_effects(problem, remaining, transforms)
    size = layout.chain[0].column_count
    innermost, rows[size:, :size] = _eliminate_grouping(rows[:, :size], axes.scales[:size])
    chain = [innermost]
    for depth, grouping in enumerate(layout.chain[1:], 1):
        scales = axes.scales[grouping.columns]
        chain.append(_eliminate_parent(problem, depth, rows[grouping.columns.start :], scales))
    column_count, crossed_count = len(remaining), layout.crossed_count
    within_rows = statistics.within_rows.copy()
    _rotate_crossed_effects(problem, within_rows, transforms)
    blocks = [np.zeros((column_count, crossed_count)), remaining.reshape(column_count, -1)]
    stacked = np.concatenate([*blocks, within_rows], axis=1)
    if not crossed_count:
        return Factorization(problem, axes, chain, None, compute_r_factor(stacked.T))
    scales, gram = _repeat_crossed_scales(problem, axes), stacked @ stacked.T
    stacked[:crossed_count] *= scales[:, None]
    np.fill_diagonal(stacked[:crossed_count, :crossed_count], 1.0)
    r = compute_r_factor(stacked.T)
    target_r = r[crossed_count:, crossed_count:]
    return Factorization(problem, axes, chain, CrossedStage(scales, gram, r), target_r)


def _factorize_sparse(
    problem: LmmProblem, statistics: SparseStatistics, axes: PrincipalAxes, transforms: list[Array]
) -> Factorization | None:
    """Eliminate the largest grouping, then the crossed effects by Cholesky factorisation."""
    layout, rows = problem.layout, statistics.group_rows.copy()
    size, crossed_count = layout.chain[0].column_count, layout.crossed_count
    rows[:size] = transform_columns(rows[:size], transforms[0])
    stage, _ = _eliminate_grouping(rows, axes.scales[:size])
    inverse_covariance = multiply_transposed_batches(stage.whitener, stage.whitener)
    shrinkage = np.eye(size)[:, :, None] - inverse_covariance
    crossed_rows, target_rows = statistics.crossed_rows, rows[size:]
    shrinkage_targets = multiply_batches(shrinkage, target_rows).reshape(len(target_rows), -1).T
    gram, effects = statistics.gram.copy(), slice(crossed_count)
    shrinkage_effects = build_block_diagonal(shrinkage) @ crossed_rows
    gram[effects, effects] -= (crossed_rows.T.tocsr() @ shrinkage_effects).toarray()
    gram[effects, crossed_count:] -= crossed_rows.T @ shrinkage_targets
    gram[crossed_count:, effects] = gram[effects, crossed_count:].T
    gram[crossed_count:, crossed_count:] -= (
        target_rows.reshape(len(target_rows), -1) @ shrinkage_targets
    )
    multiplier = multiply_transposed_batches(rows[:size], inverse_covariance)
    products = build_block_diagonal(multiplier) @ crossed_rows
    if any(grouping.column_count > 1 for grouping in layout.crossed):
        _rotate_crossed_effects(problem, gram, transforms)
        _rotate_crossed_effects(problem, gram.T, transforms)
        blocks = [
            scipy.sparse.kron(transform, scipy.sparse.eye_array(grouping.level_count))
            for transform, grouping in zip(transforms[1:], layout.crossed, strict=True)
        ]
        products = products @ scipy.sparse.block_diag(blocks, format="csr")
    scales = _repeat_crossed_scales(problem, axes)
    padded_scales = np.concatenate([scales, np.ones(len(target_rows))])
    penalized = gram * padded_scales
    penalized *= padded_scales[:, None]
    penalized[np.diag_indices(crossed_count)] += 1.0
    r, status = lapack.dpotrf(penalized.T, overwrite_a=True)
    if status:
        return None
    crossed = CrossedStage(scales, gram, r, products)
    return Factorization(problem, axes, [stage], crossed, r[crossed_count:, crossed_count:])
