"""Sums over the rows of one frame, for a GLM with absorbed effects.

The linear predictor is offset + Q g + D a. The columns of Q are a basis of the within columns, and
are orthonormal under the initial working weights, so their normal equations are well conditioned.
A vector of parameters stacks the r coordinates g and the L effects a.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from formreg.design.absorbed import AbsorbedDesign, WithinMatrix
from formreg.design.frame import ModelFrame
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed.glm_groups import list_limiting_means
from formreg.estimators.response import ResponseModel
from formreg.numerics.absorption.tables import LevelSums, LevelTables
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.parallel import map_row_blocks

# The observed information can be zero or negative, so it is kept above this share of the expected.
_MIN_INFORMATION_SHARE = 0.01
# A row is fitted perfectly if its response is an end of the range, and its mean is this near it.
_PERFECT_FIT_TOLERANCE = 1e-3
# These links have a bound or a pole at 0, so changes in the predictor are measured relative to it.
_RELATIVE_LINKS = ("identity", "sqrt", "inverse", "1/mu^2")


@dataclass(frozen=True, eq=False)
class WithinBasis:
    """Q = (X - `shift` - D @ `column_effects`) @ `whitening`, with `whitening` of shape (p, r)."""

    spec: DesignSpec
    design: AbsorbedDesign
    shift: Array
    column_effects: Array
    whitening: Array


@dataclass(frozen=True, eq=False)
class NewtonSums:
    """The deviance, and the normal equations of [Q z] for working residuals z and weights W.

    `gram` is [Q z]'W[Q z], `level_sums` is D'W[Q z], and `tables` is D'WD.
    """

    deviance: float
    gram: Array
    level_sums: LevelSums
    tables: LevelTables


def merge_newton_sums(first: NewtonSums | None, second: NewtonSums | None) -> NewtonSums | None:
    """Return the sums over two sets of rows, or None if either has a mean out of range."""
    if first is None or second is None:
        return None
    return NewtonSums(
        first.deviance + second.deviance,
        first.gram + second.gram,
        first.level_sums.merge_sums(second.level_sums),
        first.tables.merge_tables(second.tables),
    )


class AbsorbedGlmRows:
    """The basis, levels, response, prior weights and offset of the used rows of one frame."""

    def __init__(self, response: ResponseModel, basis: WithinBasis, frame: ModelFrame) -> None:
        self._indicators = indicators = basis.design.encode_frame(frame)
        observations, rows = response.get_observations(frame), frame.get_row_indexer()
        self._y = observations.y[rows]
        self._weights = None if observations.weights is None else observations.weights[rows]
        self._offset = None if frame.offset is None else frame.offset[rows]
        # [Q z], whose last column is overwritten by each call of `compute_newton_sums`.
        self._matrix = np.empty((frame.row_count, basis.whitening.shape[1] + 1))
        padded_whitening = np.pad(basis.whitening, [(0, 0), (0, 1)])

        def write_columns(block: DesignBlock) -> None:
            np.dot(block.dense.T, padded_whitening, out=self._matrix[block.rows])

        matrix = WithinMatrix(basis.spec, frame, basis.shift, indicators, basis.column_effects)
        matrix.map_blocks(write_columns)

    def _multiply_parameters(self, parameters: Array, rows: slice) -> Array:
        """Return Q g + D a in `rows`."""
        rank = self._matrix.shape[1] - 1
        values = self._indicators.select_rows(rows).expand_effects(parameters[rank:])
        values += self._matrix[rows, :-1] @ parameters[:rank]
        return values

    def _compute_predictor(self, parameters: Array, rows: slice) -> Array:
        """Return the linear predictor in `rows`."""
        values = self._multiply_parameters(parameters, rows)
        return values if self._offset is None else values + self._offset[rows]

    def _apply_prior_weights(self, values: Array, rows: slice) -> Array:
        """Multiply `values`, shape (..., row_count), by the prior weights of `rows`."""
        return values if self._weights is None else values * self._weights[rows]

    def _map_blocks[Result](self, function: Callable[[slice], Result]) -> list[Result]:
        """Return `function` of each block of rows, without floating-point warnings."""
        return map_row_blocks(np.errstate(all="ignore")(function), len(self._y))

    def compute_newton_sums(
        self, response: ResponseModel, parameters: Array, use_observed_information: bool
    ) -> NewtonSums | None:
        """Return the sums at `parameters`, or None if a mean is out of range."""
        weights = np.empty(len(self._y))

        def sum_block(rows: slice) -> tuple[float, Array]:
            y, eta = self._y[rows], self._compute_predictor(parameters, rows)
            mean = response.link.compute_mean(eta)
            residuals, unit_weights = response.compute_working_values(y, eta, mean)
            if use_observed_information and not response.is_canonical:
                shares = response.compute_observed_information(y, eta) / unit_weights
                is_usable = np.isfinite(shares) & (eta != 0)
                shares = np.where(is_usable, np.maximum(shares, _MIN_INFORMATION_SHARE), 1.0)
                residuals, unit_weights = residuals / shares, unit_weights * shares
            weights[rows] = self._apply_prior_weights(unit_weights, rows)
            block = self._matrix[rows]
            block[:, -1] = residuals
            gram = np.multiply(block.T, weights[rows], order="C") @ block
            deviances = self._apply_prior_weights(response.compute_deviances(y, eta, mean), rows)
            lower, upper = response.family.mean_bounds
            is_in_range = response.is_canonical or ((lower < mean) & (mean < upper)).all()
            return float(deviances.sum()) if is_in_range else math.nan, gram

        deviances, grams = zip(*self._map_blocks(sum_block), strict=True)
        with np.errstate(all="ignore"):
            deviance, gram = sum(deviances), np.sum(grams, axis=0)
        if not (math.isfinite(deviance) and np.isfinite(gram).all()):
            return None
        level_sums = LevelSums(
            self._indicators.sum_rows(self._matrix, weights), np.sqrt(gram.diagonal())
        )
        return NewtonSums(deviance, gram, level_sums, self._indicators.tabulate(weights))

    def sum_weighted_values(
        self, response: ResponseModel, parameters: Array, function: Callable[[Array, Array], Array]
    ) -> Array:
        """Return the prior-weighted sum of `function(y, mean)`, of shape (..., row_count)."""

        def sum_block(rows: slice) -> Array:
            mean = response.link.compute_mean(self._compute_predictor(parameters, rows))
            values = self._apply_prior_weights(function(self._y[rows], mean), rows)
            return np.asarray(values.sum(axis=-1))

        return np.asarray(np.sum(self._map_blocks(sum_block), axis=0))

    def export_rows(self, parameters: Array) -> Array:
        """Return y, the prior weights, the offset, Q g + D a and each factor's codes, as rows.

        `parameters` has shape (r + L, k), and the result (3 + k + factor_count, row_count).
        """
        rows, ones = slice(None), np.ones(len(self._y))
        weights = self._apply_prior_weights(ones, rows)
        offset = np.zeros_like(ones) if self._offset is None else self._offset
        columns = self._multiply_parameters(parameters, rows).T
        return np.vstack([self._y, weights, offset, columns, *self._indicators.codes])

    def sum_shifted_deviances(
        self, response: ResponseModel, parameters: Array, shifts: Array
    ) -> Array:
        """Return each level's deviance with each of `shifts` added to its effect, shape (L, k)."""
        eta, (lower, upper) = (
            self._compute_predictor(parameters, slice(None)),
            response.family.mean_bounds,
        )
        sums = []
        with np.errstate(all="ignore"):
            for shift in shifts:
                mean = response.link.compute_mean(eta + shift)
                deviances = response.compute_deviances(self._y, eta + shift, mean)
                deviances[~((lower < mean) & (mean < upper) & np.isfinite(deviances))] = np.inf
                sums.append(
                    self._indicators.sum_by_level(self._apply_prior_weights(deviances, slice(None)))
                )
        return np.column_stack(sums)

    def measure_step(self, response: ResponseModel, parameters: Array, step: Array) -> Array:
        """Return the largest changes that `step` makes in the linear predictor, shape (2,).

        The first is over the rows that are not fitted perfectly after it, and the second over the
        others. Under a link with a bound or a pole, a change is relative to the distance from it.
        """
        measure = partial(self._measure_block, response, parameters, step)
        return np.asarray(np.max(self._map_blocks(measure), axis=0))

    def _measure_block(
        self, response: ResponseModel, parameters: Array, step: Array, rows: slice
    ) -> Array:
        """Return `measure_step` for `rows`."""
        y, eta = self._y[rows], self._compute_predictor(parameters, rows)
        changes = self._multiply_parameters(step, rows)
        sizes, is_perfect = np.abs(changes), np.zeros(len(y), dtype=bool)
        if limiting_means := list_limiting_means(response):
            distances = np.abs(y - response.link.compute_mean(eta + changes))
            is_perfect = (distances < _PERFECT_FIT_TOLERANCE) & np.isin(y, limiting_means)
        if response.predictor_bounds:
            lower, upper = response.predictor_bounds
            sizes /= np.minimum(eta - lower, upper - eta).clip(max=1.0 if lower else None)
        elif response.link.name in _RELATIVE_LINKS:
            is_linear = response.family.base_name == "gaussian" and response.link.name == "identity"
            sizes = np.zeros(len(y)) if is_linear else sizes / np.abs(eta)
        imperfect_sizes = np.where(is_perfect, 0.0, sizes)
        return np.array([imperfect_sizes.max(initial=0.0), sizes[is_perfect].max(initial=0.0)])
