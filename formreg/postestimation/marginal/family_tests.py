"""Tests and intervals for a family of contrasts, adjusted for multiplicity."""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy import sparse

from formreg.errors import OptionError
from formreg.estimators.protocols import SupportsWald
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.distributions import (
    compute_f_p_value,
    compute_f_quantile,
    compute_t_critical_value,
)
from formreg.numerics.simultaneous.maximum_t import MaximumT
from formreg.numerics.simultaneous.multivariate_t import create_dunnett_distribution
from formreg.numerics.simultaneous.studentized_range import create_tukey_distribution
from formreg.postestimation.marginal.contrast_families import ContrastFamily
from formreg.postestimation.marginal.grid_tables import compute_inference_columns

type PValueAdjustment = Literal[
    "tukey", "dunnett", "sidak", "scheffe", "holm", "bonferroni", "fdr", "none"
]

NOTE_BY_ADJUSTMENT = {
    "tukey": "P-values and intervals: Tukey's method",
    "dunnett": "P-values and intervals: Dunnett's method (multivariate t)",
    "sidak": "P-values and intervals: Sidak's method",
    "scheffe": "P-values and intervals: Scheffe's method",
    "holm": "P-values: Holm's method; intervals: Bonferroni's",
    "bonferroni": "P-values and intervals: Bonferroni's method",
    "fdr": "P-values: Benjamini and Hochberg's false discovery rate; intervals: Bonferroni's",
    "none": "P-values and intervals are not adjusted for the number of comparisons",
}
# Contrasts times design columns in one block: 2 MB, which stays in the cache.
_BLOCK_ENTRY_COUNT = 2**18
# A sum below this fraction of the magnitudes of its terms is rounding error.
_CANCELLATION_TOLERANCE = 1e-14
# The cost of the multivariate t grows with the square of the number of contrasts.
_MAX_DUNNETT_CONTRASTS = 1000
# Correlations that agree to this many decimals differ only by rounding.
_CORRELATION_DECIMALS = 12
# Eigenvalues below this fraction of the largest do not count towards the rank of a family.
_RANK_TOLERANCE = 1e-10


class FamilyTests(NamedTuple):
    """The table columns, and the largest standard error of any simulated p-value."""

    columns: dict[str, Array]
    integration_error: float


def compute_family_tests(
    fit: SupportsWald,
    design: Array,
    offset: Array,
    family: ContrastFamily,
    adjust: PValueAdjustment,
    level: float,
) -> FamilyTests:
    """Test `family` in each group of consecutive means, and adjust each group separately.

    `design`, of shape (means, columns), and `offset` define the means of all groups.
    """
    group_count = len(design) // family.weights.shape[1]
    adjuster = _FamilyAdjuster(fit, family, adjust, level)
    groups = [
        adjuster.adjust_columns(_estimate_family(fit, family, rows, offsets, level), rows)
        for rows, offsets in zip(
            np.split(design, group_count), np.split(offset, group_count), strict=True
        )
    ]
    return FamilyTests(_concatenate_columns(groups), adjuster.integration_error)


def _concatenate_columns(parts: list[dict[str, Array]]) -> dict[str, Array]:
    """Return the columns of `parts`, joined by name."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _combine_means(weights: sparse.csr_array, values: Array) -> Array:
    """Return `weights @ values`, with exact zeros where the terms cancel up to rounding.

    A contrast that the model fixes at zero would otherwise get a test of its rounding error.
    """
    sums: Array = weights @ values
    if (np.diff(weights.indptr) > 2).any():
        sums[np.abs(sums) < _CANCELLATION_TOLERANCE * (abs(weights) @ np.abs(values))] = 0.0
    return sums


def _estimate_family(
    fit: SupportsWald, family: ContrastFamily, design: Array, offset: Array, level: float
) -> dict[str, Array]:
    """Return the unadjusted table columns of `family`, for the means of one group."""
    block_size = max(_BLOCK_ENTRY_COUNT // max(design.shape[1], 1), 1)
    starts = range(0, len(family.labels), block_size)
    blocks = (family.weights[start : start + block_size] for start in starts)
    return _concatenate_columns(
        [
            compute_inference_columns(
                fit, _combine_means(weights, design), _combine_means(weights, offset), level
            )
            for weights in blocks
        ]
    )


class _FamilyAdjuster:
    """Adjusts the tests of `family` in one group after another, which share distributions."""

    def __init__(
        self, fit: SupportsWald, family: ContrastFamily, adjust: PValueAdjustment, level: float
    ) -> None:
        self._fit, self._weights, self._adjust, self._level = fit, family.weights, adjust, level
        self._get_tukey_distribution = cache(create_tukey_distribution)
        self._dunnett_distributions: dict[bytes, MaximumT] = {}

    @property
    def integration_error(self) -> float:
        """The largest standard error of the distributions used so far."""
        distributions = self._dunnett_distributions.values()
        return max((distribution.integration_error for distribution in distributions), default=0.0)

    def adjust_columns(self, columns: dict[str, Array], design: Array) -> dict[str, Array]:
        """Adjust the p-values and intervals in `columns` in place. NaN rows do not count."""
        tested = np.flatnonzero(~np.isnan(columns["p_value"]))
        if self._adjust == "none" or len(tested) < 2:
            return columns
        tests = {name: values[tested] for name, values in columns.items()}
        if self._adjust in ("tukey", "dunnett"):
            distribution = self._select_distribution(design, tested)
            p_values = distribution.compute_p_values(tests["statistic"], tests["df"])
            critical_values = distribution.compute_critical_values(self._level, tests["df"])
        elif self._adjust == "scheffe":
            rank = self._compute_rank(design, tested)
            p_values = compute_f_p_value(np.square(tests["statistic"]) / rank, rank, tests["df"])
            critical_values = np.sqrt(rank * compute_f_quantile(self._level, rank, tests["df"]))
        else:
            p_values, single_level = _adjust_p_values(tests["p_value"], self._adjust, self._level)
            critical_values = compute_t_critical_value(single_level, tests["df"])
        columns["p_value"][tested] = p_values
        columns["lower"][tested] = tests["estimate"] - critical_values * tests["se"]
        columns["upper"][tested] = tests["estimate"] + critical_values * tests["se"]
        return columns

    def _select_distribution(self, design: Array, tested: Array) -> MaximumT:
        """Return the distribution of the largest statistic among the contrasts `tested`."""
        if self._adjust == "tukey":
            return self._get_tukey_distribution(len(np.unique(self._weights[tested].indices)))
        if len(tested) > _MAX_DUNNETT_CONTRASTS:
            raise OptionError(
                f"adjust='dunnett' supports {_MAX_DUNNETT_CONTRASTS:,} contrasts in a family, not "
                f"{len(tested):,}. Use adjust='sidak', or 'tukey' for all pairs."
            )
        whitened = self._whiten_contrasts(design, tested)
        covariance = self._fit.covariance.compute_matrix(whitened)
        sds = np.sqrt(np.diag(covariance))
        # A contrast without variance is treated as independent of the others.
        sds = np.where(sds > 0, sds, 1.0)
        correlation = np.round(covariance / sds / sds[:, None], _CORRELATION_DECIMALS)
        np.fill_diagonal(correlation, 1.0)
        key = correlation.tobytes()
        if key not in self._dunnett_distributions:
            self._dunnett_distributions[key] = create_dunnett_distribution(correlation)
        return self._dunnett_distributions[key]

    def _whiten_contrasts(self, design: Array, tested: Array) -> Array:
        """Return the weights of the contrasts `tested` on the effects: shape (contrasts, rank)."""
        functions = _combine_means(self._weights[tested], design)
        return self._fit.estimate_contrasts(functions).whitened_functions

    def _compute_rank(self, design: Array, tested: Array) -> int:
        """Return the dimension of the space that the contrasts `tested` span."""
        whitened = self._whiten_contrasts(design, tested)
        norms = compute_norms(whitened, axis=1)
        directions = whitened[norms > 0] / norms[norms > 0, None]
        gram = directions.T @ directions
        return max(int(np.linalg.matrix_rank(gram, rtol=_RANK_TOLERANCE, hermitian=True)), 1)


def _adjust_p_values(p_values: Array, adjust: str, level: float) -> tuple[Array, float]:
    """Return the adjusted `p_values`, and the level of each interval for the joint `level`."""
    count = len(p_values)
    if adjust == "sidak":
        with np.errstate(divide="ignore"):
            return -np.expm1(count * np.log1p(-p_values)), level ** (1 / count)
    adjusted, order = p_values * count, np.argsort(p_values)
    ranks = np.arange(1, count + 1)
    if adjust == "holm":
        adjusted[order] = np.maximum.accumulate(p_values[order] * ranks[::-1])
    elif adjust == "fdr":
        adjusted[order[::-1]] = np.minimum.accumulate((adjusted[order] / ranks)[::-1])
    return np.minimum(adjusted, 1.0), 1 - (1 - level) / count
