"""The ranks of the submodels of a fit that has absorbed effects and no likelihood."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from formreg.design.sample import Sample
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.refit_submodels import RankOnlySubmodelEvaluator
from formreg.estimators.submodels import ColumnIndices, SubmodelStatistics


class AbsorbedRankEvaluator(RankOnlySubmodelEvaluator[SupportsWald]):
    """Evaluates subsets of the within columns of `full_fit`, for the estimator of `fit`.

    The ranks count the absorbed effects.
    """

    def __init__(
        self, fit: SupportsWald, full_fit: SupportsWald, get_sample: Callable[[], Sample]
    ) -> None:
        super().__init__(
            fit.estimator_name,
            full_fit.spec,
            get_sample,
            fit.refit,
            lambda result: (result.total_rank, math.nan, math.nan),
            full_fit.solution.r_factor,
        )
        self.absorbed, self._absorbed_rank = full_fit.absorbed, full_fit.absorbed_rank

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the rank of each of `models`, with NaN for its deviance and log-likelihood."""
        statistics = super().evaluate_models(models)
        return replace(statistics, rank=statistics.rank + self._absorbed_rank)
