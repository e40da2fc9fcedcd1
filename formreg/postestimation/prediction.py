"""Predictions for the rows of a frame, with their standard errors and intervals."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from formreg.design.expressions.evaluation import VariableEvaluator
from formreg.design.expressions.operands import ExpressionDataError, convert_to_numeric
from formreg.design.frame import ModelFrame
from formreg.design.row_options import is_attached_array
from formreg.errors import DataError, OptionError, check_choice, check_flag, check_fraction
from formreg.estimators.base import FitResult, get_capability, require_capability
from formreg.estimators.protocols import (
    SolutionRows,
    SupportsCategories,
    SupportsResponses,
    SupportsSumsOfSquares,
    SupportsWald,
)
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.postestimation.back_transforms import EstimateScale
from formreg.postestimation.hypothesis.wald import compute_wald_limits
from formreg.postestimation.outcome_predictions import (
    compute_probability_limits,
    predict_categories,
)

type IntervalKind = Literal["confidence", "prediction"]
type PredictionScale = EstimateScale | Literal["class"]


@dataclass(frozen=True)
class PredictionOptions:
    """The options of `predict`. `weights` are the new rows', for a prediction interval."""

    interval: IntervalKind | None = None
    level: float = 0.95
    scale: PredictionScale = "response"
    se: bool = False
    weights: Variable | float | None = None

    def __post_init__(self) -> None:
        check_choice("interval", self.interval, (None, "confidence", "prediction"))
        check_choice("scale", self.scale, ("response", "link", "class"))
        check_fraction("level", self.level)
        check_flag("se", self.se)
        if self.scale == "class" and (self.interval or self.se):
            raise OptionError(
                "scale='class' has no interval or standard error. Use scale='response' for those "
                "of the probabilities."
            )

    @property
    def columns(self) -> list[str]:
        """The names of the output columns."""
        return ["fit", *(["lower", "upper"] if self.interval else []), *(["se"] if self.se else [])]


def predict_rows(result: FitResult, options: PredictionOptions, frame: ModelFrame) -> Array:
    """Return the predictions for the used rows of `frame`: shape (output columns, rows).

    The output has each of `options.columns` for each outcome, with the outcome varying fastest.
    For scale="class", it has the index of the most probable outcome.
    """
    if categorical := get_capability(result, SupportsCategories):
        return _predict_categories(categorical, options, frame)
    if options.scale == "class":
        remedy = "It is for a response with levels, as in multinom and polr."
        require_capability(result, SupportsCategories, "predict(scale='class')", remedy)
    if multivariate := get_capability(result, SupportsResponses):
        parts = [predict_rows(part, options, frame) for part in multivariate.response_results]
        return np.concatenate(np.stack(parts, axis=1))
    if options.interval or options.se:
        operation = (
            f"predict(interval={options.interval!r})" if options.interval else "predict(se=)"
        )
        remedy = "It has no standard errors."
        wald_result = require_capability(result, SupportsWald, operation, remedy)
        return _predict_with_uncertainty(wald_result, options, frame)
    link_values = result.predict_link(frame)
    return (result.invert_link(link_values) if options.scale == "response" else link_values)[None]


def _predict_categories(
    result: SupportsCategories, options: PredictionOptions, frame: ModelFrame
) -> Array:
    """Return the result of `predict_rows` for a categorical response."""
    if options.interval == "prediction":
        _require_residual_sd(result)
    is_link_scale, with_se = options.scale == "link", bool(options.interval or options.se)
    values, standard_errors = predict_categories(result, frame, is_link_scale, with_se)
    if options.scale == "class":
        return np.where(np.isnan(values[:1]), np.nan, values.argmax(axis=0))
    if standard_errors is None:
        return values
    columns = [values]
    if options.interval and is_link_scale:
        columns += compute_wald_limits(values, standard_errors, np.inf, options.level)
    elif options.interval:
        columns += compute_probability_limits(values, standard_errors, options.level)
    return np.concatenate([*columns, standard_errors] if options.se else columns)


def _require_residual_sd(result: SupportsWald) -> float:
    """Return the residual standard deviation, or raise OptionError if it gives no interval."""
    operation, remedy = "predict(interval='prediction')", "It has interval='confidence' only."
    return require_capability(result, SupportsSumsOfSquares, operation, remedy).scale


def _predict_with_uncertainty(
    result: SupportsWald, options: PredictionOptions, frame: ModelFrame
) -> Array:
    """Return the predictions with their interval limits and standard errors."""
    if result.absorbed:
        operation = "predict() with interval= or se="
        if result.robust_covariance:
            raise OptionError(
                f"{operation} is not defined for a model from {result.estimator_name} with "
                "absorbed effects and robust standard errors, which the effects do not have. Use "
                "vcov='classical' without cluster=, or means()."
            )
        result.absorbed.require_variances(operation, "Use means().")
    residual_sds = None
    if options.interval == "prediction":
        residual_sds = _compute_residual_sds(result, options, frame)
    rows, link = result.bind_frame(frame), result.response.link
    transforms_scale = options.scale == "response" and result.response.has_family
    output = np.empty((len(options.columns), frame.row_count))

    def write_block(block: DesignBlock) -> None:
        link_values = rows.compute_estimable_values(block)
        predictions = result.invert_link(link_values) if transforms_scale else link_values
        # Adding 0 * link_values propagates the NaN of a row that is not estimable.
        standard_errors = _compute_standard_errors(rows, block) + 0 * link_values
        columns = [predictions]
        if options.interval:
            sds = standard_errors
            if residual_sds is not None:
                sds = np.hypot(standard_errors, residual_sds[block.rows])
            df: Array | float = result.covariance.df
            if result.covariance.has_variable_df:
                df = result.covariance.compute_contrast_df(rows.whiten_rows(block).T)
            limits = compute_wald_limits(link_values, sds, df, options.level)
            columns += link.transform_interval(link_values, *limits) if transforms_scale else limits
        if options.se:
            if transforms_scale:
                standard_errors *= np.abs(link.compute_mean_derivative(link_values, predictions))
            columns.append(standard_errors)
        output[:, block.rows] = columns

    rows.matrix.map_blocks(write_block)
    return output


def _compute_standard_errors(rows: SolutionRows, block: DesignBlock) -> Array:
    """Return the standard error of the linear predictor in each row of `block`."""
    covariance = rows.result.covariance
    if covariance.meat_factor is None:
        return covariance.scale * np.sqrt(rows.compute_unweighted_leverages(block))
    return covariance.compute_standard_errors(rows.whiten_rows(block).T)


def _compute_residual_sds(
    result: SupportsWald, options: PredictionOptions, frame: ModelFrame
) -> Array:
    """Return the standard deviation of a new observation around its mean, for each used row."""
    scale = _require_residual_sd(result)
    if options.weights is None:
        return np.broadcast_to(scale, frame.row_count)
    if isinstance(options.weights, Variable):
        weights = _evaluate_weights(options.weights, frame)
    else:
        weights = np.array(options.weights)
    if (weights < 0).any():
        raise DataError(f"weights cannot be negative, but one is {np.nanmin(weights):g}.")
    with np.errstate(divide="ignore"):
        return np.broadcast_to(scale / np.sqrt(weights), frame.row_count)


def _evaluate_weights(variable: Variable, frame: ModelFrame) -> Array:
    """Return the values of the weights `variable` in the used rows of `frame`."""
    try:
        evaluator = VariableEvaluator(variable, frame.chunk, frame.frame_spec.context)
        return np.asarray(convert_to_numeric(evaluator.evaluate_column())[frame.get_row_indexer()])
    except (DataError, ExpressionDataError) as error:
        cause = "" if is_attached_array(variable) else f" Reading them failed: {error}"
        raise DataError(
            "a prediction interval from a weighted fit needs the weights of the new rows: pass "
            f"weights=.{cause}"
        ) from None
