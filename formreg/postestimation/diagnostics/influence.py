"""Leave-one-out influence measures, as R's influence.measures defines them."""

from typing import NamedTuple

import numpy as np

from formreg.estimators.covariance.sandwich import UNIT_LEVERAGE_THRESHOLD
from formreg.estimators.protocols import ScoreRows, SupportsScores
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.linalg.block import DesignBlock

INFLUENCE_MEASURES = ["leverage", "standardized", "studentized", "cooks_d", "dffits", "covratio"]


class _RowStatistics(NamedTuple):
    """The inputs of the influence measures, each of shape (block_row_count,).

    `one_minus_leverage` is NaN for a row whose deletion has no one-step approximation.
    """

    leverage: Array
    one_minus_leverage: Array
    deviance_residuals: Array
    pearson_residuals: Array
    leave_one_out_scale: Array
    weights: Array | None


def _compute_row_statistics(rows: ScoreRows, block: DesignBlock) -> _RowStatistics:
    """Compute the leverage, residuals and leave-one-out scale of each row of `block`."""
    fit = rows.result
    residuals, weights = rows.compute_working_values(block)
    leverage = rows.compute_unweighted_leverages(block)
    if weights is not None:
        leverage *= weights
        residuals = residuals * np.sqrt(weights)
    deviance_residuals = pearson_residuals = residuals
    if fit.response.has_family:
        deviance_residuals = rows.compute_residuals(block, "deviance")
        pearson_residuals = rows.compute_residuals(block, "pearson")
    one_minus_leverage = 1 - leverage
    has_unit_leverage = leverage > UNIT_LEVERAGE_THRESHOLD
    one_minus_leverage[has_unit_leverage], leverage[has_unit_leverage] = np.nan, 1.0
    if fit.is_on_boundary:
        # Deleting such a row can release its constraint, which no one-step formula describes.
        one_minus_leverage[fit.response.find_boundary_rows(rows.evaluate_block(block))] = np.nan
    leave_one_out_deviance = np.maximum(
        fit.deviance - deviance_residuals**2 / one_minus_leverage, 0.0
    )
    leave_one_out_df = fit.df_resid - 1 if fit.df_resid > 1 else np.nan
    return _RowStatistics(
        leverage,
        one_minus_leverage,
        deviance_residuals,
        pearson_residuals,
        np.sqrt(leave_one_out_deviance / leave_one_out_df),
        weights,
    )


def compute_leverage_complements(fit: SupportsScores) -> Array:
    """Compute 1 minus the leverage of each row of `fit`; NaN where the leverage is 1."""
    rows = fit.bind_rows_in_memory("leverage")
    with np.errstate(over="ignore", invalid="ignore"):
        return rows.matrix.concatenate_blocks(
            lambda block: _compute_row_statistics(rows, block).one_minus_leverage
        )


def compute_influence_measures(fit: SupportsScores) -> Array:
    """Compute the `INFLUENCE_MEASURES` of each row of `fit`, with shape (measure_count, nobs)."""
    fit.check_response_scale()
    rows = fit.bind_rows_in_memory("influence")
    if fit.absorbed:
        fit.absorbed.require_variances("influence")
    measures = np.empty((len(INFLUENCE_MEASURES), fit.nobs))
    # R's rstudent divides by the leave-one-out scale for every family but these two.
    is_rescaled = fit.response.family.name not in ("binomial", "poisson")

    @np.errstate(all="ignore")
    def write_measures(block: DesignBlock) -> None:
        statistics = _compute_row_statistics(rows, block)
        residuals, pearson_residuals = statistics.deviance_residuals, statistics.pearson_residuals
        one_minus_leverage = statistics.one_minus_leverage
        leverage_odds = statistics.leverage / one_minus_leverage
        relative_sd = np.sqrt(one_minus_leverage)
        t_values = residuals / (statistics.leave_one_out_scale * relative_sd)
        studentized = t_values
        if fit.response.has_family:
            magnitudes = np.sqrt(residuals**2 + leverage_odds * pearson_residuals**2)
            studentized = np.copysign(magnitudes, residuals)
            if is_rescaled:
                studentized /= statistics.leave_one_out_scale
        scaled_squares = np.square(pearson_residuals / fit.scale)
        variance_ratios = fit.df_resid / (fit.df_resid - 1 + t_values**2)
        measures[:, block.rows] = (
            statistics.leverage,
            residuals / (fit.scale * relative_sd),
            studentized,
            scaled_squares * leverage_odds / (one_minus_leverage * fit.total_rank),
            t_values * np.sqrt(leverage_odds),
            variance_ratios**fit.total_rank / one_minus_leverage,
        )

    rows.matrix.map_blocks(write_measures)
    return measures


def compute_dfbetas(fit: SupportsScores) -> Array:
    """Compute each coefficient's change, in standard errors, when each row of `fit` is deleted.

    The result has shape (column_count, nobs), with NaN for aliased coefficients.
    """
    fit.check_response_scale()
    rows = fit.bind_rows_in_memory("dfbetas")
    if fit.absorbed:
        fit.absorbed.require_variances("dfbetas")
    whitened = fit.whitened_coefficients
    with np.errstate(invalid="ignore"):
        directions = whitened / compute_norms(whitened, axis=1)[:, None]
    projection = rows.matrix.layout.expand_coefficients(fit.solution.inverse_r @ directions.T)
    dfbetas = np.empty((len(directions), fit.nobs))

    @np.errstate(all="ignore")
    def write_dfbetas(block: DesignBlock) -> None:
        statistics = _compute_row_statistics(rows, block)
        residuals = statistics.deviance_residuals
        if statistics.weights is not None:
            residuals = np.sqrt(statistics.weights) * residuals
        multipliers = residuals / (statistics.one_minus_leverage * statistics.leave_one_out_scale)
        np.multiply(
            block.multiply_coefficients(projection), multipliers, out=dfbetas[:, block.rows]
        )

    rows.matrix.map_blocks(write_dfbetas, scratch_per_row=len(directions))
    dfbetas[np.isnan(fit.coefficients)] = np.nan
    return dfbetas
