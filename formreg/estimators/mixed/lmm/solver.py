"""The fit of a linear mixed model, and its estimates in the units of the data."""

import math
from typing import Literal

import numpy as np

from formreg.design.random_effects import RandomDesign
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.mixed.solution import GroupingEstimates, MixedSolution
from formreg.estimators.response import GAUSSIAN_RESPONSE
from formreg.numerics.arrays import Array, compute_r_factor
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import limit_blas_threads
lazy from formreg.estimators.mixed.lmm.batched import multiply_batches
lazy from formreg.estimators.mixed.lmm.degrees_of_freedom import (
    build_kenward_roger_covariance,
    build_satterthwaite_covariance,
)
lazy from formreg.estimators.mixed.lmm.factorization import Factorization
lazy from formreg.estimators.mixed.lmm.inverse import SelectedInverse
lazy from formreg.estimators.mixed.lmm.optimizer import minimize_deviance
lazy from formreg.estimators.mixed.lmm.problem import build_problem
lazy from formreg.estimators.mixed.parameterization import describe_boundary

type DfMethod = Literal["satterthwaite", "kenward_roger", "asymptotic"]


def solve_lmm(
    spec: DesignSpec,
    random_design: RandomDesign,
    sample: Sample,
    *,
    reml: bool,
    df_method: DfMethod,
) -> MixedSolution:
    """Maximise the likelihood of the model on `sample`, or the restricted one if `reml`."""
    if df_method == "kenward_roger" and not reml:
        raise OptionError(
            "df='kenward_roger' requires reml=True, not reml=False. Use df='satterthwaite' for a "
            "fit by maximum likelihood."
        )
    problem = build_problem(spec, random_design, sample)
    with limit_blas_threads(problem.layout.crossed_count + spec.column_count):
        optimum = minimize_deviance(problem, reml)
    sigma = optimum.factorization.compute_sigma(reml)
    covariance = Covariance(sigma, math.inf)
    if df_method == "satterthwaite":
        covariance = build_satterthwaite_covariance(optimum, sigma)
    elif df_method == "kenward_roger":
        covariance = build_kenward_roger_covariance(optimum, sigma)
    estimates = tuple(
        _estimate_grouping(optimum.inverse, problem.order.indices.index(index), sigma)
        for index in range(len(problem.groupings))
    )
    fixed_effects = _build_fixed_effects(optimum.factorization)
    log_likelihood = -optimum.deviance / 2
    return MixedSolution(
        fixed_effects, covariance, estimates, sigma, log_likelihood, GAUSSIAN_RESPONSE
    )


def _build_fixed_effects(factorization: Factorization) -> LeastSquaresSolution:
    """Return the generalised least-squares solution, with the columns of the ordinary one.

    Its whitened coordinates are those of the `target_products`. A trailing column of ones keeps
    its ordinary residual on [X y], which shows whether X spans it.
    """
    ordinary = factorization.problem.least_squares
    rank, column_count = ordinary.rank, ordinary.column_count
    residual_r = compute_r_factor(ordinary.rotated_r[rank:, column_count:].copy())
    residual_r *= np.sign(residual_r[0, 0])
    r = ordinary.rotated_r[: rank + len(residual_r)].copy()
    r[rank:, :column_count], r[rank:, column_count:] = 0.0, residual_r
    r[: rank + 1] = factorization.target_r @ r[: rank + 1]
    r_factor = RFactor(r, ordinary.r_factor.shift, ordinary.r_factor.constant_count)
    return LeastSquaresSolution(r_factor, ordinary.resolution)


def _estimate_grouping(inverse: SelectedInverse, position: int, sigma: float) -> GroupingEstimates:
    """Return the estimates for the grouping at `position` in the order of elimination."""
    factorization = inverse.factorization
    problem, axes = factorization.problem, factorization.axes
    grouping, columns = problem.groupings[position], problem.layout.groupings[position].columns
    scales = axes.scales[columns]
    transform = problem.whitenings[position].block_transform @ axes.rotation[columns, columns]
    factor = transform * scales
    residual_norm = factorization.target_r[-1, -1] * problem.least_squares.residual_norm
    modes = (residual_norm * factor * scales) @ inverse.target_products[position][-1]
    covariances = _compute_conditional_covariances(inverse, position)
    variances = np.einsum("ijm,ij->im", np.tensordot(transform, covariances, 1), transform)
    # The last axis of both is in the chain's sorted order.
    values = np.array([modes, sigma * np.sqrt(np.maximum(variances, 0.0))])
    if position < len(problem.order.chain):
        values[:, :, problem.order.level_codes[position]] = values.copy()
    return GroupingEstimates(
        (sigma * factor) @ (sigma * factor).T,
        values[0].T,
        values[1].T,
        describe_boundary(scales, grouping.block_sizes, grouping.column_names),
    )


def _compute_conditional_covariances(inverse: SelectedInverse, position: int) -> Array:
    """Return the covariance of each group's effects given y and beta, over sigma²: (q, q, m)."""
    grouping, crossed = inverse.layout.groupings[position], inverse.crossed
    shape = grouping.column_count, grouping.level_count
    if crossed is not None and position >= len(inverse.chain):
        block = crossed.covariance[grouping.effects, grouping.effects]
        return np.asarray(np.einsum("igjg->ijg", block.reshape(shape * 2)))
    # The uncertainty of the later stages' effects propagates through the couplings.
    propagated = np.zeros((shape[0], *shape))
    for parent in range(position + 1, len(inverse.chain)):
        propagated += _multiply_by_transpose(inverse.whiten_coupling(position, parent))
    if inverse.order.is_sparse:
        propagated += inverse.sparse_summary.diagonal_blocks
    elif crossed is not None:
        whitened = np.dot(crossed.covariance_root.T, inverse.crossed_couplings[position].T)
        propagated += _multiply_by_transpose(whitened.reshape(-1, *shape))
    stage = inverse.chain[position]
    propagated *= stage.variances * stage.variances[:, None]
    return np.asarray(_multiply_by_transpose(stage.covariance_root) + propagated)


def _multiply_by_transpose(batch: Array) -> Array:
    """Return A A' for each group."""
    return multiply_batches(batch, batch.swapaxes(0, 1))
