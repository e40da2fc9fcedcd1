"""`lm` and its model class."""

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
from formreg.api.registry import fit_model, register_estimator
from formreg.api.regression import LikelihoodModel
from formreg.api.specification import FitRequest
from formreg.estimators.covariance.estimator import ClusterArgument, CovarianceKind
from formreg.estimators.linear.estimator import LeastSquaresEstimator
from formreg.estimators.linear.result import LeastSquaresResult
lazy from formreg.postestimation.diagnostics.boxcox import BoxCoxResult, estimate_box_cox_power


class LinearModel(LikelihoodModel[LeastSquaresResult]):
    """A linear model fitted by least squares, from `lm`.

    Examples
    --------
    >>> model = lm("y ~ x", {"x": [1, 2, 3, 4], "y": [3.1, 4.9, 7.1, 8.9]})
    >>> round(model.r2, 3)
    0.998
    """

    @property
    def rss(self) -> float:
        """The weighted residual sum of squares."""
        return self._result.deviance

    @property
    def sigma(self) -> float:
        """The residual standard error."""
        return self._result.scale

    @property
    def r2(self) -> float:
        """R², measured about the mean whenever the columns span a constant."""
        return self._result.r2

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the residual degrees of freedom."""
        return self._result.adj_r2

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics and its overall F test.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid, rss, sigma, r2, adj_r2, loglik, aic
            and bic, and the test's statistic, df and p_value.

        Examples
        --------
        >>> model = lm("y ~ x", {"x": [1, 2, 3, 4], "y": [3.1, 4.9, 7.1, 8.9]})
        >>> model.glance()[["nobs", "rss", "r2"]].round(3)
           nobs    rss     r2
        0     4  0.032  0.998
        """
        test = self.f_test
        row = self._collect_statistics("rss", "sigma", "r2", "adj_r2", "loglik", "aic", "bic")
        row |= {"statistic": test.statistic, "df": test.df1, "p_value": test.p_value}
        return pd.DataFrame([row])

    def boxcox(self, level: float = 0.95) -> BoxCoxResult:
        """Estimate the Box-Cox power of the response, with its profile-likelihood interval.

        This requires a positive response, an intercept and no offset.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        BoxCoxResult

        Examples
        --------
        >>> model = lm("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.1, 3.9, 9.2, 15.8, 25.1]})
        >>> round(model.boxcox().power, 1)
        0.5
        """
        return estimate_box_cox_power(self._result, level)


@mark_public
def lm(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    vcov: CovarianceKind | None = None,
    cluster: ClusterArgument | None = None,
    lags: int | None = None,
    env: Environment | None = None,
) -> LinearModel:
    """Fit a linear model by least squares.

    The coefficients b minimise ``sum(weights * (y - offset - X @ b) ** 2)``.

    Parameters
    ----------
    formula : str, Formula or formulaic.Formula
        The model in R's syntax, such as ``"y ~ x * g + log(z)"``.
    data : table, mapping, str, path-like or File
        A pandas, polars, pyarrow or Dask table, a mapping of names to arrays, a structured array,
        the path or glob of data files, or a `File`.
    weights : str or array-like, optional
        Inverse variances: a column name, an expression, or one value for each row. Rows of zero
        weight are excluded.
    subset : str or array-like, optional
        The rows to use: an expression such as ``"x > 0"``, or a boolean mask.
    missing : {"drop", "raise"}, default "drop"
        Drop the rows with a missing value in a variable of the model, or raise DataError.
    hierarchy : {"as_written", "complete", "require"}, default "as_written"
        If the formula lacks a margin of a term, such as ``x`` for ``x:z``: fit it unchanged, add
        the margin, or raise FormulaError.
    vcov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, optional
        The covariance estimator of every test and interval. The default is "classical" or, with
        `cluster`, "HC1". `cluster` allows only "HC0" and "HC1".
    cluster : str, array-like or list of them, optional
        Groups for cluster-robust standard errors: a column name, an expression, or one label for
        each row. A list of two, or ``"firm + year"``, gives two-way clustering.
    lags : int, optional
        The maximum lag for ``vcov="HAC"``. The default is ``floor(4 * (nobs / 100) ** (2 / 9))``.
    env : mapping, optional
        Functions, constants and arrays, by the names that the formula uses.

    Returns
    -------
    LinearModel
        The coefficient of an aliased column is NaN.

    Raises
    ------
    FormulaError
        If `formula` is invalid.
    DataError
        If `data` cannot be read, or has values that the model does not accept.
    OptionError
        If an option is invalid, or conflicts with another.

    Examples
    --------
    >>> model = lm("y ~ x", {"x": [1, 2, 3, 4], "y": [3.1, 4.9, 7.1, 8.9]})
    >>> model.coef.round(2).to_dict()
    {'Intercept': 1.1, 'x': 1.96}
    """
    estimator = LeastSquaresEstimator(vcov=vcov, cluster=cluster, lags=lags)
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    model: LinearModel = fit_model(request)
    return model


register_estimator(lm, LeastSquaresEstimator, LinearModel)
