"""Correlation structures, as linear maps that make the errors independent with equal variances.

A structure holds compressed rows, transposed, so that an array has shape (width, count). Its
correlation is `sign * tanh(theta)` times a constant, for theta >= 0.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from formreg.design.variable_levels import encode_integers, encode_labels
from formreg.errors import DataError
from formreg.estimators.gls.layout import ErrorLayout
from formreg.numerics.arrays import Array
lazy from formreg.estimators.gls.compression import (
    AugmentedRows,
    compress_classes,
    sort_by_code,
    split_batches,
)

# tanh(theta) is then within 1e-10 of 1, where whitening still keeps ten digits.
_MAX_THETA = 12.0
# Stands for the logarithm of a correlation of 0.
_MIN_LOG_CORRELATION = -700.0


class Whitened(NamedTuple):
    """The whitened `rows`, and the log-determinant of the correlation matrix.

    `differentiate` takes the derivative of a function with respect to `rows`. It returns the
    derivatives of that function plus `log_determinant` with respect to theta and each log SD.
    """

    rows: Array
    log_determinant: float
    compute_derivatives: Callable[[Array], tuple[float, Array]]


class CorrelationEstimate(NamedTuple):
    """The correlation of two rows that are `distance` apart in time."""

    value: float
    distance: float = 1.0


@dataclass(frozen=True, eq=False)
class CompressedRows(ABC):
    """Compressed `rows`, with the variance stratum of each in `strata`.

    `signs` are the possible signs of the correlation, and are empty if there is none.
    """

    rows: Array
    strata: Array
    signs: tuple[int, ...]
    max_theta: float

    def transform_columns(self, transform: Array) -> Self:
        """Return the structure of the columns times `transform`, shape (width, new width)."""
        return replace(self, rows=transform.T @ self.rows)

    @abstractmethod
    def whiten_rows(self, sign: int, theta: float, inverse_sds: Array) -> Whitened:
        """Return the rows after removing the correlation and the SD of each stratum."""

    @abstractmethod
    def compute_correlation(self, sign: int, theta: float) -> CorrelationEstimate:
        """Return the correlation of the closest pair of rows."""


def _sum_products(first: Array, second: Array) -> Array:
    """Return the inner product of each row of two transposed matrices, shape (count,)."""
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _compute_tanh_complement(theta: float) -> float:
    """Return 1 - tanh(`theta`) without cancellation."""
    return 2 / (math.exp(2 * theta) + 1)


@dataclass(frozen=True, eq=False)
class SerialRows(CompressedRows):
    """AR(1) errors, of which each depends only on the previous one of its group.

    `previous` holds those earlier rows, and `gap_codes` indexes their distances in `gaps`. Of the
    original rows, `gap_counts` have each distance. The first distance is 0, and marks a row without
    a predecessor. tanh(theta) is the size of the correlation at the second, which is the smallest.
    """

    previous: Array
    previous_strata: Array
    gap_codes: Array
    gaps: Array
    gap_counts: Array

    def transform_columns(self, transform: Array) -> Self:
        """Return the structure of the columns times `transform`, shape (width, new width)."""
        return replace(super().transform_columns(transform), previous=transform.T @ self.previous)

    def _compute_correlations(self, sign: int, theta: float) -> tuple[Array, Array, Array]:
        """Return, for each gap, the correlation a, 1 - a², and the derivative of a by theta."""
        complement = _compute_tanh_complement(theta)
        log_size = math.log1p(-complement) if complement < 1 else _MIN_LOG_CORRELATION
        powers = self.gaps[1:] / self.gaps[1:2]
        signs = np.power(sign, self.gaps[1:]) if sign < 0 else 1.0
        correlations, variances, derivatives = table = np.zeros((3, len(self.gaps)))
        table[1, 0] = 1.0
        correlations[1:] = signs * np.exp(powers * log_size)
        variances[1:] = -np.expm1(2 * powers * log_size)
        tanh_derivative = complement * (2 - complement)
        derivatives[1:] = signs * tanh_derivative * powers * np.exp((powers - 1) * log_size)
        return correlations, variances, derivatives

    def whiten_rows(self, sign: int, theta: float, inverse_sds: Array) -> Whitened:
        """Return each row's standardized innovation, given the previous row."""
        correlations, variances, derivatives = self._compute_correlations(sign, theta)
        codes = self.gap_codes
        scales = 1 / np.sqrt(variances)[codes]
        current_factors = scales * inverse_sds[self.strata]
        previous_scales = scales * inverse_sds[self.previous_strata]
        previous_factors = previous_scales * correlations[codes]
        whitened = self.rows * current_factors
        whitened -= self.previous * previous_factors

        def compute_derivatives(adjoint: Array) -> tuple[float, Array]:
            previous_products = _sum_products(adjoint, self.previous)
            current_parts = current_factors * _sum_products(adjoint, self.rows)
            previous_parts = previous_factors * previous_products
            by_sd = np.bincount(self.previous_strata, previous_parts, len(inverse_sds))
            by_sd -= np.bincount(self.strata, current_parts, len(inverse_sds))
            log_scale_derivatives = derivatives * correlations / variances
            by_theta = (current_parts - previous_parts) @ log_scale_derivatives[codes]
            by_theta -= (previous_scales * previous_products) @ derivatives[codes]
            return float(by_theta - 2 * self.gap_counts @ log_scale_derivatives), by_sd

        return Whitened(whitened, float(self.gap_counts @ np.log(variances)), compute_derivatives)

    def compute_correlation(self, sign: int, theta: float) -> CorrelationEstimate:
        """Return the correlation at the smallest gap, with the sign that it has at a gap of 1."""
        return CorrelationEstimate(sign * math.tanh(theta), float(self.gaps[1:2].sum()))


@dataclass(frozen=True, eq=False)
class ExchangeableRows(CompressedRows):
    """Errors with one correlation between any two rows of a group.

    A *cell* is the part of a group in one stratum. A row is a deviation from its cell's mean, or
    that mean times the root of the cell's size. Blocks of `block_lengths` consecutive rows hold the
    cells of a group of size `block_group_sizes`, whose mean is along the unit vector `loadings`. A
    deviation is a block of its own, with a loading of 0. `size_counts` counts the groups by size.
    """

    loadings: Array
    block_lengths: Array
    block_group_sizes: Array
    size_counts: Array

    def _get_limit(self, sign: int) -> float:
        """Return the bound on the correlation that keeps its matrix positive definite."""
        return 1.0 if sign > 0 else -1 / (len(self.size_counts) - 2)

    def _project_on_means(self, rows: Array) -> Array:
        """Return the component of `rows` along the mean of each group."""
        starts = self.block_lengths.cumsum() - self.block_lengths
        sums = np.add.reduceat(rows * self.loadings, starts, axis=1)
        return np.asarray(sums.repeat(self.block_lengths, axis=1) * self.loadings)

    def whiten_rows(self, sign: int, theta: float, inverse_sds: Array) -> Whitened:
        """Scale the group means and the deviations by the inverse roots of their eigenvalues."""
        limit, complement = self._get_limit(sign), _compute_tanh_complement(theta)
        neighbor_counts = np.maximum(np.arange(len(self.size_counts)) - 1, 0)
        # 1 - rho and 1 + (size - 1) rho, in forms that do not cancel near the limit.
        within = (1 - limit) + limit * complement
        between = (1 + neighbor_counts * limit) - neighbor_counts * limit * complement
        sizes = self.block_group_sizes.repeat(self.block_lengths)
        within_scale, between_scales = within**-0.5, between[sizes] ** -0.5
        scaled = self.rows * inverse_sds[self.strata]
        means = self._project_on_means(scaled)
        deviations = scaled - means
        whitened = deviations * within_scale
        whitened += means * between_scales

        def compute_derivatives(adjoint: Array) -> tuple[float, Array]:
            pulled_back = self._project_on_means(adjoint) * (between_scales - within_scale)
            pulled_back += adjoint * within_scale
            by_sd = -np.bincount(self.strata, _sum_products(pulled_back, scaled), len(inverse_sds))
            by_rho = within_scale**3 * np.vdot(adjoint, deviations) / 2
            by_rho -= _sum_products(adjoint, means) @ (between_scales**3 * (sizes - 1)) / 2
            by_rho += (self.size_counts * neighbor_counts) @ (1 / between - 1 / within)
            return float(by_rho * limit * complement * (2 - complement)), by_sd

        log_determinants = neighbor_counts * math.log(within) + np.log(between)
        return Whitened(whitened, float(self.size_counts @ log_determinants), compute_derivatives)

    def compute_correlation(self, sign: int, theta: float) -> CorrelationEstimate:
        """Return the correlation of any two rows of a group."""
        return CorrelationEstimate(self._get_limit(sign) * math.tanh(theta))


def compress_rows(source: AugmentedRows, layout: ErrorLayout) -> CompressedRows:
    """Return the rows of `source` under the correlation structure of `layout`."""
    correlation, group, _, _ = layout.structure
    if correlation is None:
        return _compress_independent_rows(source, layout)
    if layout.group_codes.max() + 1 == layout.frame.row_count:
        subject = f"every level of group={group.label!r}" if group else "the data"
        raise DataError(
            f"{subject} has one row, so correlation={correlation!r} cannot be estimated. Use a "
            "group with repeated rows, or correlation=None."
        )
    if correlation == "ar1":
        return _compress_serial_rows(source, layout)
    return _compress_exchangeable_rows(source, layout)


def _compress_independent_rows(source: AugmentedRows, layout: ErrorLayout) -> SerialRows:
    """Return the rows as series of length 1, in classes by stratum."""
    rows, indices = compress_classes(layout.stratum_codes, source.width, source.read_rows)
    strata = layout.stratum_codes[indices]
    return SerialRows(
        rows, strata, (), 0.0, rows, strata, np.zeros_like(strata), np.zeros(1), np.zeros(1)
    )


def _compress_serial_rows(source: AugmentedRows, layout: ErrorLayout) -> SerialRows:
    """Return the pairs of consecutive rows, in classes by their gap and their two strata."""
    gap_codes, gap_levels = encode_labels(layout.gaps)
    gaps, gap_counts = gap_levels.values.astype(np.float64), np.bincount(gap_codes)
    order, stratum_count = layout.order, len(layout.stratum_sizes)
    previous_order = np.where(gap_codes > 0, np.roll(order, 1), order)
    class_codes = gap_codes
    if stratum_count > 1:
        for indices in (order, previous_order):
            class_codes, _ = encode_integers(
                class_codes * stratum_count + layout.stratum_codes[indices]
            )

    def read_pairs(positions: Array) -> Array:
        return np.concatenate(
            [source.read_rows(rows[positions]) for rows in (order, previous_order)]
        )

    pairs, positions = compress_classes(class_codes, 2 * source.width, read_pairs)
    # A negative correlation has powers only for integer gaps, and is identified only by odd ones.
    is_sign_identified = (gaps % 1 == 0).all() and (gaps % 2 == 1).any()
    return SerialRows(
        rows=pairs[: source.width],
        strata=layout.stratum_codes[order[positions]],
        signs=(1, -1) if is_sign_identified else (1,),
        # The correlation at the mean gap must be able to approach 1 too.
        max_theta=_MAX_THETA + math.log(np.average(gaps[1:], weights=gap_counts[1:]) / gaps[1]) / 2,
        previous=pairs[source.width :],
        previous_strata=layout.stratum_codes[previous_order[positions]],
        gap_codes=gap_codes[positions],
        gaps=gaps,
        gap_counts=gap_counts,
    )


def _compute_cell_means(source: AugmentedRows, cell_codes: Array, cell_sizes: Array) -> Array:
    """Return the mean row of each cell, transposed: shape (width, cell_count)."""
    sums = np.zeros((source.width, len(cell_sizes)))
    for indices in split_batches(sort_by_code(cell_codes), source.width):
        codes = cell_codes[indices]
        starts = np.flatnonzero(np.diff(codes, prepend=-1))
        sums[:, codes[0] : codes[-1] + 1] += np.add.reduceat(source.read_rows(indices), starts, 1)
    return np.divide(sums, cell_sizes, out=sums)


def _compress_groups(cells: Array, means: Array, cell_kinds: Array) -> tuple[Array, Array]:
    """Compress the groups whose cell indices are the rows of `cells`, shape (groups, length).

    Groups are in one class if their `cell_kinds` are equal. Return the means of the compressed
    groups' cells, with the source index of each cell.
    """
    width, length = len(means), cells.shape[1]
    class_codes, kind_count = np.zeros(len(cells), np.intp), int(cell_kinds.max()) + 1
    for kinds in cell_kinds[cells.T]:
        class_codes, _ = encode_integers(class_codes * kind_count + kinds)
    rows, sources = compress_classes(
        class_codes,
        width * length,
        lambda groups: means[:, cells[groups].T].reshape(-1, len(groups)),
    )
    cell_means = rows.reshape(width, length, -1).transpose(0, 2, 1).reshape(width, -1)
    return cell_means, cells[sources].ravel()


def _compress_exchangeable_rows(source: AugmentedRows, layout: ErrorLayout) -> ExchangeableRows:
    """Return the deviations in classes by stratum, and the groups in classes by their cells."""
    stratum_count, group_sizes = len(layout.stratum_sizes), np.bincount(layout.group_codes)
    cell_codes, cell_keys = encode_integers(
        layout.group_codes * stratum_count + layout.stratum_codes
    )
    cell_groups, cell_strata = np.divmod(cell_keys, stratum_count)
    cell_sizes = np.bincount(cell_codes)
    means = _compute_cell_means(source, cell_codes, cell_sizes)
    repeated = np.flatnonzero(cell_sizes[cell_codes] > 1)

    def read_deviations(positions: Array) -> Array:
        indices = repeated[positions]
        return np.asarray(source.read_rows(indices) - means.take(cell_codes[indices], axis=1))

    repeated_strata = layout.stratum_codes[repeated]
    deviations, positions = compress_classes(repeated_strata, source.width, read_deviations)
    cell_kinds = cell_sizes * stratum_count + cell_strata
    cell_counts = np.bincount(cell_groups)
    first_cells = cell_counts.cumsum() - cell_counts
    parts = []
    for length in np.unique(cell_counts).tolist():
        group_cells = first_cells[cell_counts == length, None] + np.arange(length)
        parts.append(_compress_groups(group_cells, means, cell_kinds))
    cell_means, cells = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
    groups = cell_groups[cells]
    block_groups = groups[cells == first_cells[groups]]
    ones = np.ones(len(positions), np.intp)
    return ExchangeableRows(
        rows=np.concatenate([deviations, cell_means * np.sqrt(cell_sizes[cells])], axis=1),
        strata=np.concatenate([repeated_strata[positions], cell_strata[cells]]),
        signs=(1, -1),
        max_theta=_MAX_THETA,
        loadings=np.concatenate([0.0 * ones, np.sqrt(cell_sizes[cells] / group_sizes[groups])]),
        block_lengths=np.concatenate([ones, cell_counts[block_groups]]),
        block_group_sizes=np.concatenate([ones, group_sizes[block_groups]]),
        size_counts=np.bincount(group_sizes),
    )
