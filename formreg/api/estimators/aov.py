"""`aov` and its model class."""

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
from formreg.api.estimators.linear import LinearModel
from formreg.api.pipeline import parse_model_formula, run_pipeline
from formreg.api.registry import fit_model, register_estimator
from formreg.api.regression import RegressionModel
from formreg.api.specification import FitRequest
from formreg.estimators.linear.estimator import LeastSquaresEstimator
from formreg.estimators.strata.estimator import StrataEstimator, StrataResult
from formreg.labels import create_string_index


class StrataModel(RegressionModel[StrataResult]):
    """A balanced design with several error strata, from `aov`."""

    @property
    def strata(self) -> pd.DataFrame:
        """The residuals of each stratum, in the columns df_resid, sum_sq and mean_sq."""
        strata = self._result.analysis.strata
        return pd.DataFrame(
            [(stratum.df_resid, stratum.rss, stratum.mean_square) for stratum in strata],
            create_string_index([stratum.label for stratum in strata]),
            ["df_resid", "sum_sq", "mean_sq"],
        )

    @property
    def rss(self) -> float:
        """The residual sum of squares of all strata."""
        return self._result.deviance

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid and rss. The last two are sums over the
            strata.
        """
        return pd.DataFrame([self._collect_statistics("rss")])


@mark_public
def aov(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> StrataModel | LinearModel:
    """Fit an analysis of variance in which each term is tested against the error of its stratum.

    Parameters
    ----------
    formula : str or Formula
        A model formula whose `Error()` term names the units of the design, as in
        `"y ~ a * b + Error(block/a)"`. Variables in `Error()` are factors, whatever their type.
    data
        As in `lm`. With an `Error()` term, the rows must be in memory.
    weights : str or array-like, optional
        As in `lm`, for a formula without an `Error()` term.
    subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    StrataModel or LinearModel
        The model from `lm` if the formula has no `Error()` term.

    Raises
    ------
    DataError
        If the units of a stratum differ in size, or a term is estimated in more than one stratum.
        The message gives the equivalent formula for `lmer`.

    Examples
    --------
    >>> data = {
    ...     "subject": [1, 1, 2, 2, 3, 3],
    ...     "dose": ["low", "high"] * 3,
    ...     "y": [10, 12, 20, 23, 30, 34],
    ... }
    >>> table = aov("y ~ dose + Error(subject/dose)", data).anova()
    >>> table.loc["dose", ["df", "den_df", "statistic"]].astype(float).round(2).tolist()
    [1.0, 2.0, 27.0]
    """
    arguments = (formula, data, weights, subset, missing, hierarchy, env)
    request = FitRequest(StrataEstimator(), *arguments)
    if parse_model_formula(request).error_terms:
        return StrataModel(*run_pipeline(request))
    model: LinearModel = fit_model(FitRequest(LeastSquaresEstimator(), *arguments))
    return model


register_estimator(aov, StrataEstimator, StrataModel)
