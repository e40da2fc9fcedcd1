"""`gls` and its model class."""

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
from formreg.estimators.gls.estimator import GlsEstimator
from formreg.estimators.gls.layout import CorrelationName
from formreg.estimators.gls.result import GlsResult


class GlsModel(LikelihoodModel[GlsResult]):
    """A linear model from `gls`. Under REML, `loglik`, `aic` and `bic` are restricted."""

    @property
    def rho(self) -> float:
        """The correlation at a distance of 1 in `time`, or within a group; 0 if there is none."""
        return self._result.rho

    @property
    def sigma(self) -> float:
        """The standard deviation of an error with weight 1 and an `sd_ratios` entry of 1."""
        return self._result.scale

    @property
    def sd_ratios(self) -> "pd.Series[float]":
        """The errors' standard deviation in each level of `variance_by`, divided by `sigma`."""
        return pd.Series(self._result.sd_ratios, dtype=float, name="sd_ratios")

    @property
    def normalized_residuals(self) -> "pd.Series[float]":
        """The residuals without their correlation and scale, for checking the structure."""
        residuals = self._result.compute_normalized_residuals()
        return self._create_row_series(residuals, "normalized_residuals")

    @property
    def deviance(self) -> float:
        """Minus twice `loglik`."""
        return -2 * self._result.log_likelihood

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid, sigma, rho, loglik, aic and bic.
        """
        return pd.DataFrame([self._collect_statistics("sigma", "rho", "loglik", "aic", "bic")])


@mark_public
def gls(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    correlation: CorrelationName | None = None,
    group: RowArgument | None = None,
    time: RowArgument | None = None,
    variance_by: RowArgument | None = None,
    reml: bool = True,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> GlsModel:
    """Fit a linear model whose errors are correlated or have unequal variances.

    The estimates are those of nlme's `gls`.

    Parameters
    ----------
    formula, data
        As in `lm`. The data must fit in memory.
    correlation : {"ar1", "exchangeable"}, optional
        The correlation of two rows in a group: rho to the power of their distance in `time`, or
        rho for every pair. By default the errors are independent.
    group : str or array-like, optional
        Labels of the groups, whose errors are independent of each other. Without it, "ar1" treats
        all rows as one series.
    time : str or array-like, optional
        Numbers, or dates, which count days. They may be unsorted and have gaps. By default, "ar1"
        uses the order of the rows in each group.
    variance_by : str or array-like, optional
        Labels of strata, each of which has its own error variance.
    reml : bool, default True
        Whether to maximize the restricted likelihood, rather than the likelihood.
    weights : str or array-like, optional
        Known inverse variances, as in `lm`.
    subset, missing, hierarchy, env
        As in `lm`. `missing` also applies to `group`, `time` and `variance_by`.

    Returns
    -------
    GlsModel

    Raises
    ------
    DataError
        If a time occurs twice in a group, for "ar1".
    FitError
        If the likelihood has no maximum, or the iteration does not converge.

    Examples
    --------
    >>> data = {"t": range(10), "y": [1.0, 2.4, 3.9, 4.6, 4.9, 5.2, 6.1, 7.6, 9.3, 10.4]}
    >>> model = gls("y ~ t", data, correlation="ar1", time="t", reml=False)
    >>> round(model.rho, 2)
    0.6
    """
    estimator = GlsEstimator(
        correlation=correlation, group=group, time=time, variance_by=variance_by, reml=reml
    )
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return GlsModel(*run_pipeline(request))


register_estimator(gls, GlsEstimator, GlsModel)
