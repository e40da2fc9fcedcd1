"""The cumulative link likelihood: P(y <= level j) = F(threshold j - linear predictor)."""

from dataclasses import dataclass
from typing import override

import numpy as np

from formreg.estimators.categorical.likelihood import CategoricalLikelihood, RowDerivatives
from formreg.estimators.ordinal.intervals import INTERVAL_FUNCTIONS, IntervalTerms, bound_thresholds
from formreg.numerics.arrays import Array
from formreg.numerics.families.links import LINKS


@dataclass(frozen=True)
class CumulativeLikelihood(CategoricalLikelihood):
    """The model with one linear predictor, and a threshold between each two levels."""

    link_name: str

    @property
    @override
    def predictor_count(self) -> int:
        return 1

    @property
    @override
    def threshold_count(self) -> int:
        return self.level_count - 1

    @property
    @override
    def logit_equivalent(self) -> CumulativeLikelihood:
        return CumulativeLikelihood(self.level_count, "logit")

    @property
    @override
    def predictor_pairs(self) -> list[tuple[int, int]]:
        return [(0, 0)]

    @override
    def compute_null_constants(self, level_weights: Array) -> Array:
        cumulative = level_weights.cumsum()
        return LINKS[self.link_name].transform_mean(cumulative[:-1] / cumulative[-1])

    @override
    def differentiate_rows(
        self,
        predictors: Array,
        thresholds: Array,
        codes: Array,
        weights: Array | None,
        needs_information: bool,
    ) -> RowDerivatives:
        bounds, codes = bound_thresholds(thresholds), codes.astype(np.intp)
        upper, lower = (ends.take(codes) - predictors[0] for ends in (bounds[1:], bounds))
        terms = _compute_weighted_terms(
            self.link_name, upper, lower, np.diff(bounds).take(codes), weights
        )

        def sum_by_level(values: Array) -> Array:
            return np.bincount(codes, values, self.level_count)

        derivatives = RowDerivatives(
            float(terms.log_probability.sum()),
            (terms.lower_score - terms.upper_score)[None],
            sum_by_level(terms.upper_score)[:-1] - sum_by_level(terms.lower_score)[1:],
        )
        if not needs_information:
            return derivatives
        cross_weights = _scatter_to_thresholds(
            -terms.upper_curvature, -terms.lower_curvature, codes, self.level_count
        )
        couplings = sum_by_level(terms.coupling)
        information = np.diag(couplings[:-1] + couplings[1:] - cross_weights.sum(axis=1))
        information -= np.diag(couplings[1:-1], 1) + np.diag(couplings[1:-1], -1)
        return derivatives._replace(
            pair_weights=np.maximum(terms.upper_curvature + terms.lower_curvature, 0.0)[None],
            cross_weights=cross_weights,
            threshold_information=information,
        )


@dataclass(frozen=True)
class NonproportionalLikelihood(CategoricalLikelihood):
    """The model with a linear predictor for each threshold, which its intercept replaces."""

    link_name: str

    @property
    @override
    def predictor_pairs(self) -> list[tuple[int, int]]:
        count = self.predictor_count
        return [*((j, j) for j in range(count)), *((j, j + 1) for j in range(count - 1))]

    @override
    def compute_null_constants(self, level_weights: Array) -> Array:
        proportional = CumulativeLikelihood(self.level_count, self.link_name)
        return -proportional.compute_null_constants(level_weights)

    @override
    def differentiate_rows(
        self,
        predictors: Array,
        thresholds: Array,
        codes: Array,
        weights: Array | None,
        needs_information: bool,
    ) -> RowDerivatives:
        bounds, rows, level_count = (
            bound_thresholds(-predictors),
            np.arange(len(codes)),
            self.level_count,
        )
        upper, lower = bounds[1:][codes, rows], bounds[codes, rows]
        terms = _compute_weighted_terms(self.link_name, upper, lower, upper - lower, weights)
        scores = _scatter_to_thresholds(-terms.upper_score, terms.lower_score, codes, level_count)
        derivatives = RowDerivatives(float(terms.log_probability.sum()), scores, np.zeros(0))
        if not needs_information:
            return derivatives
        coupling = terms.coupling
        diagonal = _scatter_to_thresholds(
            terms.upper_curvature + coupling, terms.lower_curvature + coupling, codes, level_count
        )
        adjacent = coupling * (codes == np.arange(1, level_count - 1)[:, None])
        return derivatives._replace(
            pair_weights=np.concatenate([np.maximum(diagonal, 0.0), adjacent])
        )


def _compute_weighted_terms(
    link_name: str, upper: Array, lower: Array, width: Array, weights: Array | None
) -> IntervalTerms:
    """Return the terms of the intervals from `lower` to `upper`, times `weights`."""
    terms = INTERVAL_FUNCTIONS[link_name](upper, lower, width)
    return terms if weights is None else IntervalTerms(*(values * weights for values in terms))


def _scatter_to_thresholds(
    upper_values: Array, lower_values: Array, codes: Array, level_count: int
) -> Array:
    """Return zeros of shape (thresholds, n), with each row's values at its two thresholds."""
    scattered, rows = np.zeros((level_count + 1, len(codes))), np.arange(len(codes))
    scattered[1:][codes, rows], scattered[codes, rows] = upper_values, lower_values
    return scattered[1:-1]
