"""Sandwich covariances: heteroscedasticity-consistent (HC), clustered and Newey-West (HAC).

The meat of each is a sum of products of the rows' scores, weight * residual * x. It is stored as
a factor, which preserves the relative accuracy of a small variance next to a much larger one.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np

from formreg.errors import OptionError, emit_warning, format_count
from formreg.estimators.base import get_capability, require_capability
from formreg.estimators.covariance_matrix import Covariance, CovarianceOptions
from formreg.estimators.protocols import ScoreRows, SupportsResponses, SupportsScores, SupportsWald
from formreg.numerics.arrays import Array, compute_norms, solve_upper
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.factorization import factorize_block_matrix
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import limit_blas_threads
lazy from formreg.estimators.covariance.clusters import compute_cluster_meat
lazy from formreg.estimators.covariance.hac import HacFactor, compute_hac_factor
lazy from formreg.estimators.covariance.joint_scores import JointScores
lazy from formreg.numerics.linalg.gram_factors import (
    clip_negative_eigenvalues,
    reduce_signed_factor,
    stack_factors,
    try_cholesky,
)

# A leverage at or above this value is treated as 1.
UNIT_LEVERAGE_THRESHOLD = 1 - 1e-10
# The noise floor is at most this fraction of the largest standard deviation.
_MAX_RELATIVE_NOISE = 3e-6
# The floor for several responses, which are scaled alike and solved without iteration.
_JOINT_RELATIVE_NOISE = 1e-8
# The noise floor's safety factor on the solver's error, and its relative rounding error.
_SOLVER_ERROR_FACTOR, _ROUNDING_ERROR = 10, 2e-15


def apply_robust_covariance[Result: SupportsWald](
    result: Result, options: CovarianceOptions
) -> Result:
    """Return `result` with the sandwich covariance that `options` specifies, if any."""
    if options.kind == "classical":
        return result
    if multivariate := get_capability(result, SupportsResponses):
        multivariate.check_response_scale()
        first_response = multivariate.response_results[0]
        covariance = _compute_sandwich(first_response, options, JointScores(multivariate))
    else:
        score_model = require_capability(result.get_score_model(), SupportsScores, "vcov=")
        covariance = _compute_sandwich(score_model, options)
    return replace(result, covariance_options=options, robust_covariance=covariance)


def _compute_sandwich(
    fit: SupportsScores, options: CovarianceOptions, joint: JointScores | None = None
) -> Covariance:
    """Return the HC, HAC or clustered covariance of the effects of `fit`, or of all in `joint`."""
    fit.check_response_scale()
    df, signs, numerator, df_resid = fit.covariance.df, [1.0], fit.nobs, fit.df_resid
    if options.clusters:
        meat = compute_cluster_meat(fit, options.clusters, joint)
        factors, signs, group_counts = meat.factors, meat.signs, meat.group_counts
        numerator, df_resid = meat.row_count - 1, meat.df_resid
        df = min(group_counts) - 1
        cluster_text = " and ".join(
            f"{variable.label} ({count:,} groups)"
            for variable, count in zip(options.clusters, group_counts, strict=True)
        )
        description = f"clustered by {cluster_text}, {options.kind}, with t on {df:,} df"
        if meat.singleton_count:
            description += f", not counting {format_count(meat.singleton_count, 'singleton row')}"
    elif options.kind == "HAC":
        lags = resolve_lags(options.lags, fit.nobs)
        if joint:
            moving_sums = fit.map_reduce(
                partial(joint.factor_hac_scores, lags), HacFactor.merge_adjacent
            )
            factors = [moving_sums.complete_windows()]
        else:
            factors = [compute_hac_factor(fit, lags)]
        description = f"Newey-West (HAC) with {lags} lags, in the order of the rows"
    else:
        if fit.absorbed and options.kind in ("HC2", "HC3"):
            fit.absorbed.require_variances(f"vcov={options.kind!r}", "Use vcov='HC1' or cluster=.")
        factors = [_compute_hc_factor(fit, options.kind)]
        if joint:
            factors = [_extend_hc_factor(fit, options.kind, factors[0], joint)]
        description = f"heteroscedasticity-consistent ({options.kind})"
    if options.kind == "HC1" and df_resid > 0:
        factors = [math.sqrt(numerator / df_resid) * factor for factor in factors]
    scale = 1.0 if min(df_resid, fit.df_resid) > 0 else np.nan
    combine_factors = (
        _combine_within_factors if fit.absorbed else partial(_combine_factors, joint=joint)
    )
    factor, noise_floor, is_repaired = combine_factors(fit, factors, signs)
    return Covariance(scale, df, factor, description, noise_floor, is_repaired)


def resolve_lags(lags: int | None, row_count: int) -> int:
    """Return `lags`, or Newey and West's rule of thumb if it is None, checked against the rows."""
    if lags is None:
        lags = math.floor(4 * (row_count / 100) ** (2 / 9))
    if lags >= row_count:
        raise OptionError(
            f"lags must be less than the number of rows, {row_count:,}, not {lags:,}."
        )
    return lags


def factor_stored_meat(
    covariance: Covariance, meat: Array, solution: LeastSquaresSolution
) -> Covariance:
    """Return `covariance` with a factor of `meat`, for a saved model that stores no factor."""
    if not np.isfinite(meat).all():
        return replace(covariance, meat_factor=meat)
    eigenvalues, eigenvectors = np.linalg.eigh(meat)
    factor = (eigenvectors * np.sqrt(np.abs(eigenvalues))).T
    noise_floor = _MAX_RELATIVE_NOISE * math.sqrt(np.abs(eigenvalues).max(initial=0.0))
    is_kept = (eigenvalues > 0) | (eigenvalues < -(noise_floor**2))
    signs = np.sign(eigenvalues[is_kept])
    factor, is_repaired = _repair_factor(factor[is_kept], signs, _map_to_coefficients(solution))
    return replace(covariance, meat_factor=factor, noise_floor=noise_floor, is_repaired=is_repaired)


def _combine_factors(
    fit: SupportsScores,
    factors: list[Array],
    signs: list[float],
    start: int = 0,
    joint: JointScores | None = None,
) -> tuple[Array, float, bool]:
    """Return a factor of the sum of sign * F'F, its noise floor, and whether it was repaired.

    Each F has the whitened coordinates from `start` on, or those of all responses in `joint`.
    """
    if np.isnan(factors[0]).any():
        return factors[0], 0.0, False
    with limit_blas_threads(fit.rank):
        grams = [factor.T @ factor for factor in factors]
        meat = reduce(add, (sign * gram for sign, gram in zip(signs, grams, strict=True)))
        norm = float(np.abs(reduce(add, grams)).sum(axis=0).max(initial=0.0))
        if (cholesky := try_cholesky(meat, norm)) is not None:
            return cholesky, 0.0, False
    if joint:
        noise_floor = _JOINT_RELATIVE_NOISE * math.sqrt(norm)
    else:
        noise_floor = _estimate_noise_floor(fit, math.sqrt(norm))
    if len(factors) == 1:
        return factors[0], noise_floor, False
    with limit_blas_threads(fit.rank):
        row_signs = np.repeat(signs, list(map(len, factors)))
        reduced = reduce_signed_factor(np.vstack(factors), row_signs, noise_floor)
        to_coefficients = _map_to_coefficients(fit.solution)[start:, start:]
        if joint:
            to_coefficients = np.kron(np.diag(joint.scales), to_coefficients)
        factor, is_repaired = _repair_factor(*reduced, to_coefficients)
    return factor, noise_floor, is_repaired


def _combine_within_factors(
    fit: SupportsScores, factors: list[Array], signs: list[float]
) -> tuple[Array, float, bool]:
    """Return `_combine_factors` for absorbed effects, judging the meat by the slopes alone.

    The scores of the constant, which is the first coordinate, sum to zero in any cluster that
    consists of whole levels. That must not make the meat count as singular or indefinite.
    """
    if np.isnan(factors[0]).any():
        return factors[0], 0.0, False
    slope_factors = [stack_factors(factor[:, 1:]) for factor in factors]
    slope_factor, noise_floor, is_repaired = _combine_factors(fit, slope_factors, signs, start=1)
    if len(factors) == 1:
        return factors[0], noise_floor, False
    pairs = zip(signs, factors, strict=True)
    constant_products = np.sum([sign * (factor[:, 0] @ factor) for sign, factor in pairs], axis=0)
    combined = np.zeros((fit.rank, fit.rank))
    combined[1:, 1:] = slope_factor
    if not noise_floor:
        combined[1:, 0] = solve_upper(slope_factor, constant_products[1:], transposed=True)
    combined[0, 0] = math.sqrt(max(constant_products[0] - combined[:, 0] @ combined[:, 0], 0.0))
    return combined, noise_floor, is_repaired


def _map_to_coefficients(solution: LeastSquaresSolution) -> Array:
    """Return the matrix that maps whitened coordinates to the coefficients that are not aliased."""
    return np.asarray(solution.convert_to_unshifted(solution.inverse_r)[solution.kept_columns])


def _repair_factor(factor: Array, signs: Array, to_coefficients: Array) -> tuple[Array, bool]:
    """Return a square factor of F' diag(`signs`) F, and whether that matrix was indefinite.

    F is `factor`. Negative eigenvalues of the coefficients' covariance are set to zero, as by
    sandwich's vcovCL(fix=TRUE).
    """
    if is_indefinite := bool((signs < 0).any()):
        factor = clip_negative_eigenvalues(factor, signs, to_coefficients)
    return stack_factors(factor), is_indefinite


def _estimate_noise_floor(fit: SupportsScores, factor_norm: float) -> float:
    """Return the largest singular value that numerical error could give a singular meat factor.

    The scores sum to zero at the exact solution, so their sum measures the error of the solver.
    The other terms bound the rounding of the residuals and of the whitening.
    """

    def sum_scores(rows: ScoreRows) -> Array:
        sums = rows.matrix.sum_blocks(
            lambda block: block.multiply_transposed(rows.compute_scores(block)[0][None])
        )
        return np.asarray(rows.whitening.T @ sums)

    solution, column_count = fit.solution, fit.spec.column_count
    column_norms = solution.r_factor.column_norms[:column_count]
    response_norm = solution.r_factor.column_norms[column_count]
    solver_error = compute_norms(fit.map_reduce(sum_scores, add))[0]
    predictor_size = response_norm + column_norms @ np.abs(solution.shifted_coefficients)
    condition = (compute_norms(solution.inverse_r, axis=1) * column_norms).max(initial=1.0)
    rounding_error = _ROUNDING_ERROR * (predictor_size + condition * factor_norm)
    noise = _SOLVER_ERROR_FACTOR * solver_error + rounding_error
    return float(min(noise, _MAX_RELATIVE_NOISE * factor_norm))


def _compute_hc_factor(fit: SupportsScores, kind: str) -> Array:
    """Return a square factor of the HC meat in whitened coordinates, or NaN if it is undefined."""
    # Scores divided by this scale cannot overflow when they multiply the columns.
    score_scale = fit.solution.residual_norm or 1.0
    r_factor, has_unit_leverage = fit.map_reduce(
        partial(_factor_hc_scores, kind, score_scale),
        lambda first, second: (first[0].merge_factor(second[0]), first[1] or second[1]),
    )
    if not has_unit_leverage:
        with limit_blas_threads(fit.rank):
            return score_scale * stack_factors(r_factor.r @ fit.solution.inverse_r)
    if fit.df_resid and not fit.is_on_boundary:
        emit_warning(
            f"{kind} standard errors are undefined, because a row has leverage 1: it alone "
            "determines a coefficient, as the only row of a level does. Merge such levels or use "
            "vcov='HC1'."
        )
    return np.full((fit.rank, fit.rank), np.nan)


def _extend_hc_factor(fit: SupportsScores, kind: str, factor: Array, joint: JointScores) -> Array:
    """Return the HC factor of all responses; NaN if `factor`, which is that of `fit`, is NaN."""
    if np.isnan(factor).any():
        return joint.expand_whitening(factor)
    return joint.compute_hc_factor(fit, {"HC2": 0.5, "HC3": 1.0}.get(kind, 0.0))


def _factor_hc_scores(kind: str, score_scale: float, rows: ScoreRows) -> tuple[RFactor, bool]:
    """Return the R factor of the leverage-adjusted scores of `rows`, divided by `score_scale`.

    Also return whether `kind` is undefined because a row has leverage 1.
    """
    has_unit_leverage = False

    def compute_squared_scores(block: DesignBlock) -> Array:
        nonlocal has_unit_leverage
        scores, weights = rows.compute_scores(block)
        squares: Array = np.square(scores / score_scale)
        if kind in ("HC2", "HC3"):
            one_minus_leverage = 1 - weights * rows.compute_unweighted_leverages(block)
            if one_minus_leverage.min(initial=1.0) <= 1 - UNIT_LEVERAGE_THRESHOLD:
                has_unit_leverage = True
            else:
                squares /= one_minus_leverage if kind == "HC2" else np.square(one_minus_leverage)
        return squares

    factor = factorize_block_matrix(rows.matrix.append_targets(0, compute_squared_scores))
    return RFactor(factor, np.zeros(factor.shape[1]), 0), has_unit_leverage
