"""The scores of several responses side by side, from which their joint meat follows."""

from functools import partial
from itertools import combinations
from operator import add

import numpy as np

from formreg.estimators.covariance.hac import HacFactor
from formreg.estimators.protocols import ScoreRows, SupportsResponses, SupportsScores
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.factorization import factorize_block_matrix
from formreg.numerics.linalg.gram_factors import stack_factors, try_cholesky


class JointScores:
    """The k * rank scores of `result`: each response's, divided by its `response_scales`.

    Passes run on the rows of the first response, whose frames hold every response.
    """

    def __init__(self, result: SupportsResponses) -> None:
        self._result = result.without_sample
        self.scales = result.response_scales

    def bind_responses(self, rows: ScoreRows) -> list[ScoreRows]:
        """Return the view of each response on the frame of `rows`."""
        return self._result.bind_responses(rows.frame)

    def expand_whitening(self, whitening: Array) -> Array:
        """Return the map to the joint effects, given one response's `whitening`."""
        return np.kron(np.diag(1 / self.scales), whitening)

    def _compute_scores(self, views: list[ScoreRows], power: float, block: DesignBlock) -> Array:
        """Return each response's scaled scores, divided by (1 - leverage) ** `power`: (k, rows)."""
        scores = np.array([view.compute_scores(block)[0] for view in views]) / self.scales[:, None]
        if power:
            weights = views[0].compute_scores(block)[1]
            scores /= (1 - weights * views[0].compute_unweighted_leverages(block)) ** power
        return np.asarray(scores)

    def _whiten_scores(self, views: list[ScoreRows], power: float, block: DesignBlock) -> Array:
        """Return the joint scores of `block` in whitened coordinates: shape (k * rank, rows)."""
        scores = self._compute_scores(views, power, block)
        return np.concatenate(scores[:, None] * views[0].whiten_rows(block))

    def compute_hc_factor(self, first_response: SupportsScores, power: float) -> Array:
        """Return a factor of the HC meat, with the scores divided by (1 - leverage) ** `power`."""
        if first_response.spec.block_layout.cell_counts:
            meat = first_response.map_reduce(partial(self._compute_coded_meat, power), add)
            if (factor := try_cholesky(meat)) is not None:
                return factor
        return first_response.map_reduce(partial(self._factor_dense_scores, power), stack_factors)

    def _compute_coded_meat(self, power: float, rows: ScoreRows) -> Array:
        """Return the HC meat of `rows`, without expanding large factors to columns.

        The block for scores a and b has the weights ab = ((a + b)² - a² - b²) / 2.
        """
        views, inverse_r = self.bind_responses(rows), rows.solution.inverse_r
        scores = rows.matrix.concatenate_blocks(partial(self._compute_scores, views, power))

        def compute_gram(weights: Array) -> Array:
            matrix = rows.matrix.append_targets(0, lambda block: weights[block.rows])
            factor = factorize_block_matrix(matrix) @ inverse_r
            return np.asarray(factor.T @ factor)

        diagonal = list(map(compute_gram, np.square(scores)))
        blocks = [[gram] * len(views) for gram in diagonal]
        for i, j in combinations(range(len(views)), 2):
            gram = compute_gram(np.square(scores[i] + scores[j]))
            blocks[i][j] = blocks[j][i] = (gram - diagonal[i] - diagonal[j]) / 2
        return np.block(blocks)

    def _factor_dense_scores(self, power: float, rows: ScoreRows) -> Array:
        """Return a factor of the HC meat of `rows`, even if that is singular."""
        views = self.bind_responses(rows)

        def factor_block(block: DesignBlock) -> Array:
            scores = self._whiten_scores(views, power, block)
            factor = try_cholesky(scores @ scores.T)
            return stack_factors(scores.T) if factor is None else factor

        return rows.matrix.reduce_blocks(factor_block, stack_factors, len(views) * rows.result.rank)

    def factor_hac_scores(self, lags: int, rows: ScoreRows) -> HacFactor:
        """Return the factor of the moving sums of the scores of `rows`."""
        whiten_scores = partial(self._whiten_scores, self.bind_responses(rows), 0.0)
        return rows.matrix.reduce_blocks(
            lambda block: HacFactor.from_scores(lags, whiten_scores(block)),
            HacFactor.merge_adjacent,
            len(self.scales) * rows.result.rank,
        )
