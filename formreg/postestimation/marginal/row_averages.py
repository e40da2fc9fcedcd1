"""Averages over the sample of predictions and their derivatives, with analytic gradients.

An average is accumulated as a vector of shape (1 + column_count,): the weighted sum of the values,
then its gradient in the shifted coefficients. If the standard errors include the error of absorbed
effects, the vector of a block ends with the derivative in each row's linear predictor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from formreg.data.values import MatrixColumn
from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.predictor import evaluate_linear_predictor
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsCategories, SupportsWald
from formreg.formula.terms import Variable
from formreg.numerics.absorption.tables import SparseTable
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import BlockLayout
from formreg.parallel import map_in_threads, split_rows
from formreg.postestimation.marginal.counterfactuals import (
    apply_setting,
    differentiate_variable,
    extract_rows,
    find_dependent_variables,
    replace_values,
    split_into_groups,
)
from formreg.postestimation.marginal.effect_errors import includes_effect_errors, sum_rows_by_level
from formreg.postestimation.marginal.focal_variables import Covariate, Setting, read_group_factor

# The derivative of the mean in a covariate, or the mean under some settings.
type Estimand = Covariate | tuple[Setting, ...]
type GroupKey = tuple[str, ...]

# The step of a central difference in a linear predictor, which leaves ten correct digits.
_LINK_STEP = 1e-5


@dataclass(frozen=True)
class GroupSums:
    """The row count and total weight of a group, and `sums` of shape (estimands, 1 + columns).

    `level_gradients`, shape (estimands, L), are the gradients in the absorbed effects, if needed.
    """

    row_count: int
    total_weight: float
    sums: Array
    level_gradients: SparseTable | None

    def merge_sums(self, other: GroupSums) -> GroupSums:
        """Return the sums over these rows and those of `other`."""
        level_gradients = self.level_gradients
        if level_gradients is not None and other.level_gradients is not None:
            level_gradients = level_gradients + other.level_gradients
        return GroupSums(
            self.row_count + other.row_count,
            self.total_weight + other.total_weight,
            self.sums + other.sums,
            level_gradients,
        )


def sum_estimands(
    fit: SupportsWald, estimands: Sequence[Estimand], group_names: Sequence[str], weighted: bool
) -> dict[GroupKey, GroupSums]:
    """Sum `estimands` over the sample of `fit`, in each cell of the columns `group_names`.

    If `weighted`, each row counts by its prior weight.
    """
    sum_frame = partial(_sum_frame, fit.without_sample, estimands, group_names, weighted)
    return fit.require_sample().map_reduce(sum_frame, _merge_groups, group_names)


def _merge_groups(
    first: dict[GroupKey, GroupSums], second: dict[GroupKey, GroupSums]
) -> dict[GroupKey, GroupSums]:
    """Add the sums in `second` to `first`, and return `first`."""
    for key, sums in second.items():
        first[key] = first[key].merge_sums(sums) if key in first else sums
    return first


def _sum_frame(
    fit: SupportsWald,
    estimands: Sequence[Estimand],
    group_names: Sequence[str],
    weighted: bool,
    frame: ModelFrame,
) -> dict[GroupKey, GroupSums]:
    """Sum `estimands` over the used rows of `frame`, by group, one row block at a time."""
    frame_spec = fit.spec.build_prediction_frame_spec(fit.prediction_random_design)
    frame_spec = replace(frame_spec, context=frame.frame_spec.context)
    weights = fit.get_observations(frame).weights if weighted else None
    groups = split_into_groups(frame, [read_group_factor(frame, name) for name in group_names])
    layout = fit.spec.block_layout if fit.spec.column_count else BlockLayout(0, 0)
    block_size = layout.get_block_row_count()
    absorbed = fit.absorbed if includes_effect_errors(fit) else None
    if absorbed:
        # Each block takes time in proportion to the level count.
        block_size = max(block_size, sum(absorbed.design.level_counts))
    blocks = [
        (key, rows if indices is None else indices[rows])
        for key, indices in groups.items()
        for rows in split_rows(frame.row_count if indices is None else len(indices), block_size)
    ]

    has_levels = get_capability(fit, SupportsCategories) is not None
    block_class = _BlockProbabilities if has_levels else _BlockPredictions

    def sum_block(block: tuple[GroupKey, Array | slice]) -> dict[GroupKey, GroupSums]:
        key, rows = block
        block_frame = extract_rows(frame, rows, frame_spec)
        row_count = block_frame.row_count
        block_weights = np.ones(row_count) if weights is None else weights[rows]
        with np.errstate(all="ignore"):
            predictions = block_class(fit, block_frame, block_weights)
            sums = np.array(list(map(predictions.sum_estimand, estimands)))
        level_gradients = None
        if absorbed:
            indicators = absorbed.design.encode_frame(block_frame)
            level_gradients = sum_rows_by_level(indicators, sums[:, -row_count:])
            sums = sums[:, :-row_count].copy()
        return {key: GroupSums(row_count, float(block_weights.sum()), sums, level_gradients)}

    merged: dict[GroupKey, GroupSums] = {}
    for block_sums in map_in_threads(sum_block, blocks, frame.row_count > block_size):
        _merge_groups(merged, block_sums)
    return merged


class _DesignRows:
    """The rows of `matrix`, as one block."""

    def __init__(self, matrix: DesignMatrix) -> None:
        self.block = matrix.get_block(slice(0, matrix.row_count))

    def multiply_coefficients(self, coefficients: Array) -> Array:
        """Return X b, shape (row_count,)."""
        return self.block.multiply_coefficients(self.block.layout.expand_coefficients(coefficients))

    def sum_rows(self, factors: Array) -> Array:
        """Return X'v, shape (column_count,), for the row `factors` v."""
        return self.block.layout.collapse_sums(self.block.multiply_transposed(factors[None]))[:, 0]


class _BlockPredictions:
    """The predictions of `fit` on the rows of `frame`, which count by `weights`."""

    def __init__(self, fit: SupportsWald, frame: ModelFrame, weights: Array) -> None:
        self._fit, self._frame, self._weights = fit, frame, weights

    @cached_property
    def _design(self) -> _DesignRows:
        """The shifted design, less its projection on any absorbed effects."""
        fit = self._fit
        if fit.absorbed:
            return _DesignRows(fit.bind_frame(self._frame).matrix)
        return _DesignRows(DesignMatrix(fit.spec, self._frame, fit.predictor.shift))

    @cached_property
    def _link_values(self) -> Array:
        """The linear predictor, with any offsets and conditional modes."""
        fit, block = self._fit, self._design.block
        if fit.prediction_random_design is not None or fit.absorbed:
            return fit.predict_link(self._frame)
        coefficients = block.layout.expand_coefficients(fit.predictor.coefficients)
        return evaluate_linear_predictor(self._frame, block, coefficients) + fit.predictor.constant

    @cached_property
    def _means(self) -> Array:
        """The predicted means."""
        return self._fit.invert_link(self._link_values)

    @cached_property
    def _weighted_slopes(self) -> Array:
        """The weights times the derivative of the mean in the linear predictor."""
        slopes = self._fit.response.link.compute_mean_derivative(self._link_values, self._means)
        return np.asarray(self._weights * slopes)

    @cached_property
    def _weighted_curvatures(self) -> Array:
        """The weights times the second derivative of the mean in the linear predictor."""
        link = self._fit.response.link
        curvatures = link.compute_mean_second_derivative(self._link_values, self._means)
        return np.asarray(self._weights * curvatures)

    @cached_property
    def _unit_slope_sums(self) -> Array:
        """The sums for a covariate in which the linear predictor has the fixed slope 1."""
        gradient = self._compute_gradient(self._weighted_curvatures)
        return np.append(self._weighted_slopes.sum(), gradient)

    def _compute_gradient(self, link_derivatives: Array) -> Array:
        """Return the gradient of a sum with the given derivative in each row's linear predictor."""
        gradient = self._design.sum_rows(link_derivatives)
        if includes_effect_errors(self._fit):
            return np.append(gradient, link_derivatives)
        return gradient

    def sum_estimand(self, estimand: Estimand) -> Array:
        """Return the sum of `estimand` and its gradient; NaN if it is undefined in some row."""
        if isinstance(estimand, Covariate):
            return self._sum_slopes(estimand)
        frame = self._frame
        for setting in estimand:
            counterfactual = apply_setting(self._fit.spec, frame, setting)
            if counterfactual is None:
                return np.full_like(self._sum_means(), np.nan)
            frame = counterfactual
        return type(self)(self._fit, frame, self._weights)._sum_means()

    def _sum_means(self) -> Array:
        """Return the sum of the predicted means, and its gradient."""
        return np.append(self._weights @ self._means, self._compute_gradient(self._weighted_slopes))

    def _sum_slopes(self, covariate: Covariate) -> Array:
        """Return the sum of the mean's derivatives in `covariate`, and its gradient.

        With the inverse link h and the design's derivative D, a row's derivative is h'(Xb) Db, and
        its gradient in b is h''(Xb) (Db) X + h'(Xb) D.
        """
        fit, frame = self._fit, self._frame
        variables = self._list_numeric_variables(covariate)
        if (column := self._find_linear_column(covariate.name, variables)) is not None:
            sums = self._unit_slope_sums * fit.predictor.coefficients[column]
            sums[1 + column] += self._unit_slope_sums[0]
            return np.asarray(sums)
        link_slopes, gradient = np.zeros(frame.row_count), np.zeros(fit.spec.column_count)
        for variable in variables:
            derivative = differentiate_variable(frame, variable, covariate)
            if variable in frame.frame_spec.offsets:
                link_slopes += np.asarray(derivative)
                continue
            # By the product rule, the terms with `variable` contribute their columns with its
            # derivative in its place.
            derivative_frame = replace_values(frame, {variable.key: derivative})
            design = _DesignRows(DesignMatrix(fit.spec, derivative_frame))
            mask = self._mask_columns(variable)
            gradient += mask * design.sum_rows(self._weighted_slopes)
            if fit.prediction_random_design is None:
                link_slopes += design.multiply_coefficients(mask * fit.predictor.coefficients)
            else:
                zero_frame = replace_values(frame, {variable.key: _create_zeros(derivative)})
                link_slopes += fit.predict_link(derivative_frame) - fit.predict_link(zero_frame)
        total_gradient = self._compute_gradient(self._weighted_curvatures * link_slopes)
        total_gradient[: len(gradient)] += gradient
        return np.append(self._weighted_slopes @ link_slopes, total_gradient)

    def _list_numeric_variables(self, covariate: Covariate) -> list[Variable]:
        """Return the variables that read `covariate` and are not factors."""
        variables = find_dependent_variables(self._frame.frame_spec, covariate.name)
        return [variable for variable in variables if variable.key not in self._fit.spec.factors]

    def _mask_columns(self, variable: Variable) -> Array:
        """Return a mask, shape (column_count,), of the columns whose term has `variable`."""
        spec = self._fit.spec
        has_variable = [variable in term.variables for term in spec.coded_terms]
        return np.repeat(has_variable, list(map(len, spec.column_ranges)))

    def _find_linear_column(self, name: str, variables: Sequence[Variable]) -> int | None:
        """Return the design column that equals the covariate `name`, if it has no other effect."""
        spec, plain = self._fit.spec, Variable.from_column_name(name)
        if list(variables) != [plain] or plain in spec.formula.effect_variables:
            return None
        column, *other_columns = np.flatnonzero(self._mask_columns(plain)).tolist()
        is_main_effect = len(spec.terms[spec.term_index_by_column[column]].variables) == 1
        return column if is_main_effect and not other_columns else None


class _BlockProbabilities(_BlockPredictions):
    """The probabilities of a categorical response. Sums have shape (K, 1 + k * column_count)."""

    _fit: SupportsCategories

    def _sum_gradients(self, design: _DesignRows, jacobian: Array) -> Array:
        """Return the weighted sums of `jacobian` times the rows of `design`: shape (K, k, p)."""
        factors = (jacobian * self._weights).reshape(-1, self._frame.row_count)
        sums = design.block.layout.collapse_sums(design.block.multiply_transposed(factors))
        return sums.T.reshape(*jacobian.shape[:2], -1)

    @cached_property
    def _jacobian(self) -> Array:
        """The derivatives of the probabilities in the linear predictors, shape (K, k, rows)."""
        return self._fit.compute_mean_jacobian(self._link_values)

    def _sum_means(self) -> Array:
        """Return the sum of each probability, and its gradient."""
        gradients = self._sum_gradients(self._design, self._jacobian)
        return np.column_stack([self._means @ self._weights, gradients.reshape(len(gradients), -1)])

    def _sum_slopes(self, covariate: Covariate) -> Array:
        """Return the sum of each probability's derivatives in `covariate`, and its gradient.

        A row's derivative is J d, for the Jacobian J and the slopes d of the linear predictors.
        Second derivatives are symmetric, so the gradient of J d is the derivative of J along d.
        """
        fit, frame, jacobian = self._fit, self._frame, self._jacobian
        link_slopes = np.zeros_like(self._link_values)
        gradients = np.zeros((*jacobian.shape[:2], fit.spec.column_count))
        for variable in self._list_numeric_variables(covariate):
            derivative = differentiate_variable(frame, variable, covariate)
            if variable in frame.frame_spec.offsets:
                link_slopes += np.asarray(derivative)
                continue
            derivative_frame = replace_values(frame, {variable.key: derivative})
            design = _DesignRows(DesignMatrix(fit.spec, derivative_frame))
            mask = self._mask_columns(variable)
            gradients += mask * self._sum_gradients(design, jacobian)
            link_slopes += design.multiply_coefficients((mask * fit.equation_coefficients).T)
        magnitudes = np.abs(link_slopes).max(axis=0)
        steps = _LINK_STEP * link_slopes / np.where(magnitudes > 0, magnitudes, 1.0)
        upper, lower = (fit.compute_mean_jacobian(self._link_values + s) for s in (steps, -steps))
        curvatures = (upper - lower) * (magnitudes / (2 * _LINK_STEP))
        gradients += self._sum_gradients(self._design, curvatures)
        sums = np.einsum("men,en->m", jacobian, link_slopes * self._weights)
        return np.column_stack([sums, gradients.reshape(len(gradients), -1)])


def _create_zeros(value: Array | MatrixColumn) -> Array | MatrixColumn:
    """Return zeros with the shape of the numeric variable `value`."""
    if isinstance(value, MatrixColumn):
        return replace(value, columns=np.zeros_like(value.columns))
    return np.zeros_like(value)
