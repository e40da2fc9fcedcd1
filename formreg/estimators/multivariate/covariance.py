"""The classical covariance of a multivariate regression, with its small-sample joint tests."""

from dataclasses import dataclass, field

import numpy as np

from formreg.estimators.covariance_matrix import Covariance
from formreg.numerics.arrays import Array, compute_norms

# Singular values below this fraction of the largest are rounding error.
_RANK_TOLERANCE = 1e-10
# This exceeds the tolerance at which the residuals of the responses count as dependent.
_SINGULAR_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class KroneckerCovariance(Covariance):
    """Independent effects of unit variance: a block of the design's rank for each response.

    `is_singular` is True if the residual covariance is.
    """

    response_count: int = field(kw_only=True)
    is_singular: bool = field(kw_only=True)

    def compute_joint_df(self, whitened_functions: Array) -> tuple[float, float]:
        """Return the denominator df and the scaling of the Hotelling-Lawley F test.

        That applies to a hypothesis C B M = D, on the same functions of each of some combinations
        of the responses. It is exact if C has one row or M one column. Any other hypothesis gets
        the Wald F test on the residual df. The scaling is NaN if there is no test.
        """
        count = len(whitened_functions)
        norms = compute_norms(whitened_functions, axis=1)
        if not (norms > 0).all():
            return self.df, np.nan
        directions = whitened_functions / norms[:, None]
        if self.is_singular and np.linalg.matrix_rank(directions, rtol=_SINGULAR_TOLERANCE) < count:
            return self.df, np.nan
        blocks = directions.reshape(count, self.response_count, -1)
        response_rank, design_rank = (
            int(np.linalg.matrix_rank(np.concatenate(stack), rtol=_RANK_TOLERANCE))
            for stack in (blocks.mT, blocks)
        )
        if response_rank * design_rank != count:
            return self.df, 1.0
        root_count = min(response_rank, design_rank)
        denominator_df = root_count * (self.df - response_rank - 1) + 2
        if denominator_df <= 0:
            return self.df, np.nan
        return denominator_df, denominator_df / (root_count * self.df)
