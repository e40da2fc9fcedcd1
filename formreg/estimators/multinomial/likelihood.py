"""The multinomial logit likelihood, with the first level as the baseline."""

from itertools import combinations_with_replacement
from typing import override

import numpy as np

from formreg.estimators.categorical.likelihood import CategoricalLikelihood, RowDerivatives
from formreg.numerics.arrays import Array

# A sum of exponentials of log odds up to this value cannot overflow.
_MAX_LOG_ODDS = 600


class MultinomialLikelihood(CategoricalLikelihood):
    """Linear predictor j is the log odds of level j + 1 against level 0."""

    @property
    @override
    def predictor_pairs(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(range(self.predictor_count), 2))

    @override
    def compute_null_constants(self, level_weights: Array) -> Array:
        return np.asarray(np.log(level_weights[1:] / level_weights[0]))

    @override
    def differentiate_rows(
        self,
        predictors: Array,
        thresholds: Array,
        codes: Array,
        weights: Array | None,
        needs_information: bool,
    ) -> RowDerivatives:
        scores = (codes == np.arange(1, self.level_count, dtype=codes.dtype)[:, None]).astype(float)
        log_probabilities = np.einsum("ij,ij->j", scores, predictors)
        baseline_odds: Array | float = 1.0
        if predictors.max(initial=0.0) > _MAX_LOG_ODDS:
            largest = predictors.max(axis=0, initial=0.0)
            predictors -= largest
            log_probabilities -= largest
            baseline_odds = np.exp(-largest)
        probabilities = np.exp(predictors, out=predictors)
        totals = probabilities.sum(axis=0) + baseline_odds
        log_probabilities -= np.log(totals)
        probabilities *= 1 / totals
        scores -= probabilities
        if weights is not None:
            scores *= weights
            log_probabilities *= weights
        derivatives = RowDerivatives(float(log_probabilities.sum()), scores, np.zeros(0))
        if not needs_information:
            return derivatives
        pairs = self.predictor_pairs
        weighted = probabilities if weights is None else probabilities * weights
        pair_weights = np.empty((len(pairs), len(codes)))
        for row, (j, k) in zip(pair_weights, pairs, strict=True):
            np.multiply(weighted[j], 1 - probabilities[j] if j == k else probabilities[k], out=row)
        return derivatives._replace(pair_weights=pair_weights)
