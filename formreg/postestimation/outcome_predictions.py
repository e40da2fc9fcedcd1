"""Predictions of the probabilities of a categorical response, and of its linear predictors."""

import numpy as np
lazy from scipy import special

from formreg.design.frame import ModelFrame
from formreg.estimators.protocols import SupportsCategories
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.postestimation.hypothesis.wald import compute_wald_limits


def get_link_weights(result: SupportsCategories) -> Array:
    """Return the weights on the k equations of each quantity on the link scale, shape (m, k).

    Equations that share their slopes are averaged, which gives the latent response measured from
    the mean of the thresholds.
    """
    count = result.equation_count
    return np.full((1, count), 1 / count) if result.shares_slopes else np.eye(count)


def predict_categories(
    result: SupportsCategories, frame: ModelFrame, is_link_scale: bool, with_se: bool
) -> tuple[Array, Array | None]:
    """Return the probabilities or linear predictors, shape (m, rows), and any standard errors."""
    rows, link_weights = result.bind_frame(frame), get_link_weights(result)

    def convert_link_values(link_values: Array) -> Array:
        return link_weights @ link_values if is_link_scale else result.invert_link(link_values)

    if not with_se:
        return rows.matrix.concatenate_blocks(
            lambda block: convert_link_values(rows.compute_estimable_values(block))
        ), None
    whitening = list(map(rows.matrix.layout.expand_coefficients, result.equation_whitening))

    def predict_block(block: DesignBlock) -> Array:
        link_values = rows.compute_estimable_values(block)
        whitened = np.array(list(map(block.multiply_coefficients, whitening)))
        if is_link_scale:
            gradients = np.einsum("me,eqn->mnq", link_weights, whitened)
        else:
            jacobian = result.compute_mean_jacobian(link_values)
            gradients = np.einsum("men,eqn->mnq", jacobian, whitened)
        values = convert_link_values(link_values)
        standard_errors = np.array(list(map(result.covariance.compute_standard_errors, gradients)))
        return np.array([values, np.where(np.isnan(values), np.nan, standard_errors)])

    scratch_per_row = 2 * len(result.outcomes) * result.rank
    values, standard_errors = np.concatenate(
        rows.matrix.map_blocks(predict_block, scratch_per_row), axis=-1
    )
    return values, standard_errors


def compute_probability_limits(
    probabilities: Array, standard_errors: Array, level: float
) -> tuple[Array, Array]:
    """Return Wald limits that are computed on the logit scale, and so lie between 0 and 1."""
    variances = probabilities * (1 - probabilities)
    logit_errors = standard_errors / np.where(variances > 0, variances, np.inf)
    lower, upper = compute_wald_limits(special.logit(probabilities), logit_errors, np.inf, level)
    return special.expit(lower), special.expit(upper)
