"""`rq` and its model class."""

import pandas as pd

from formreg.api.argument_types import (
    DataArgument,
    Environment,
    FormulaArgument,
    HierarchyPolicy,
    MissingPolicy,
    RowArgument,
)
from formreg.api.entry_points import mark_public
from formreg.api.pipeline import run_pipeline
from formreg.api.registry import register_estimator
from formreg.api.regression import LikelihoodModel
from formreg.api.specification import FitRequest
from formreg.estimators.quantile.estimator import QuantileEstimator, QuantileResult


class QuantileModel(LikelihoodModel[QuantileResult]):
    """A linear model of a quantile, from `rq`. Its likelihood is the asymmetric Laplace."""

    @property
    def quantile(self) -> float:
        """The quantile that is modelled."""
        return self._result.quantile

    @property
    def objective(self) -> float:
        """The minimized sum of the weighted check losses."""
        return self._result.objective

    @property
    def is_unique(self) -> bool:
        """Whether no other coefficients attain `objective`."""
        return self._result.is_unique

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid, quantile, objective, loglik, aic and
            bic.
        """
        names = "quantile", "objective", "loglik", "aic", "bic"
        return pd.DataFrame([self._collect_statistics(*names)])


@mark_public
def rq(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    quantile: float = 0.5,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> QuantileModel:
    """Fit a linear model of a conditional quantile, by minimizing the check loss exactly.

    The estimates are those of quantreg's `rq`, with the standard errors of `se="nid"`.

    Parameters
    ----------
    formula, data
        As in `lm`. The data must fit in memory.
    quantile : float, default 0.5
        A probability strictly between 0 and 1. The default models the median.
    weights : str or array-like, optional
        Multipliers of each row's check loss.
    subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    QuantileModel

    Warns
    -----
    FormregWarning
        If the solution is not unique.

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [1.0, 1.9, 3.2, 14.0, 5.0, 6.1, 6.8]}
    >>> model = rq("y ~ x", data, quantile=0.4)
    >>> round(model.objective, 2)
    4.3
    """
    estimator = QuantileEstimator(quantile=quantile)
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return QuantileModel(*run_pipeline(request))


register_estimator(rq, QuantileEstimator, QuantileModel)
