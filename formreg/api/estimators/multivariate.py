"""The model class of `lm` with several responses."""

from collections.abc import Iterable

import pandas as pd

from formreg.api.estimators.linear import lm
from formreg.api.registry import register_estimator
from formreg.api.regression import LikelihoodModel
from formreg.estimators.multivariate.estimator import MultivariateEstimator
from formreg.estimators.multivariate.result import MultivariateResult
from formreg.labels import create_string_index


class MultivariateModel(LikelihoodModel[MultivariateResult]):
    """A linear model of several responses, from `lm` with a ``cbind()`` response.

    Coefficients are indexed by (outcome, column). `predict`, `fitted` and `residuals` have a
    column for each response, and `anova` gives multivariate tests.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "u": [1, 3, 2, 5, 4], "v": [9, 7, 8, 4, 1]}
    >>> fr.lm("cbind(u, v) ~ x", data).coef["v"].round(2).to_dict()
    {'Intercept': 11.5, 'x': -1.9}
    """

    def _create_response_series(self, values: Iterable[float], name: str) -> "pd.Series[float]":
        """Return `values`, indexed by response."""
        return pd.Series(list(values), create_string_index(self._result.outcomes), name=name)

    @property
    def rss(self) -> "pd.Series[float]":
        """The weighted residual sum of squares of each response."""
        results = self._result.response_results
        return self._create_response_series((result.deviance for result in results), "rss")

    @property
    def sigma(self) -> "pd.Series[float]":
        """The residual standard error of each response."""
        results = self._result.response_results
        return self._create_response_series((result.scale for result in results), "sigma")

    @property
    def r2(self) -> "pd.Series[float]":
        """The R² of each response."""
        results = self._result.response_results
        return self._create_response_series((result.r2 for result in results), "r2")

    @property
    def adj_r2(self) -> "pd.Series[float]":
        """The adjusted R² of each response."""
        results = self._result.response_results
        return self._create_response_series((result.adj_r2 for result in results), "adj_r2")

    @property
    def residual_cov(self) -> pd.DataFrame:
        """The unbiased estimate of the covariance matrix of the errors, as R's `estVar`."""
        factor, index = self._result.residual_sd_factor, create_string_index(self._result.outcomes)
        return pd.DataFrame(factor.T @ factor, index, index.view())

    def glance(self) -> pd.DataFrame:
        """Return the joint fit's statistics, and the test that all slopes are zero.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid, loglik, aic, bic, statistic, df and
            p_value. The test is Hotelling and Lawley's, or a Wald test with a robust covariance.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "u": [1, 3, 2, 5, 4], "v": [9, 7, 8, 4, 1]}
        >>> fr.lm("cbind(u, v) ~ x", data).glance()["df"].tolist()
        [2]
        """
        test = self.f_test
        row = self._collect_statistics("loglik", "aic", "bic")
        row |= {"statistic": test.statistic, "df": test.df1, "p_value": test.p_value}
        return pd.DataFrame([row])


register_estimator(lm, MultivariateEstimator, MultivariateModel)
