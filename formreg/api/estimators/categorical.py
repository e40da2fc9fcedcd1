"""`polr`, `multinom` and their model classes."""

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
from formreg.api.profile_model import ProfileModel
from formreg.api.registry import register_estimator
from formreg.api.specification import FitRequest
from formreg.estimators.categorical.result import CategoricalResult
from formreg.estimators.multinomial.estimator import MultinomialEstimator, MultinomialResult
from formreg.estimators.ordinal.estimator import OrdinalEstimator, OrdinalResult
from formreg.estimators.ordinal.intervals import OrdinalLinkName
from formreg.estimators.protocols.outcomes import LevelValue
from formreg.labels import create_string_index
from formreg.numerics.arrays import Array
from formreg.tables.table import Table
lazy from formreg.postestimation.diagnostics.proportional_odds import build_proportional_odds_table


class CategoricalModel[Result: CategoricalResult](ProfileModel[Result]):
    """A model of the probabilities of a response's levels."""

    @property
    def levels(self) -> list[LevelValue]:
        """The levels of the response, in order."""
        return list(self._result.outcomes)

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with only the intercepts or thresholds, and the offsets."""
        return self._result.null_deviance

    @property
    def pseudo_r2(self) -> float:
        """McFadden's R², against the observed proportions of the levels."""
        return 1 - self._result.deviance / self._result.levels.null_deviance

    def _compute_profile_intervals(self, level: float) -> Array:
        """Return the profile-likelihood limits of each coefficient, shape (coefficients, 2)."""
        return self._result.compute_profile_intervals(level)

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid, deviance, null_deviance, loglik, aic
            and bic.
        """
        names = ("deviance", "null_deviance", "loglik", "aic", "bic")
        return pd.DataFrame([self._collect_statistics(*names)])


class OrdinalModel(CategoricalModel[OrdinalResult]):
    """A cumulative link model of an ordered response, from `polr`.

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7, 8], "y": [1, 2, 1, 3, 2, 1, 3, 3]}
    >>> polr("y ~ x", data).thresholds.round(2).to_dict()
    {'1|2': 1.74, '2|3': 3.13}
    """

    @property
    def link(self) -> str:
        """The name of the link function."""
        return self._result.response.link.name

    @property
    def thresholds(self) -> "pd.Series[float]":
        """The threshold between each two consecutive levels, labelled as "low|high"."""
        result = self._result
        index = create_string_index(result.equation_labels)
        return pd.Series(result.parameters[-len(index) :], index, name="thresholds", copy=True)

    def check(self) -> Table:
        """Test proportional odds: that the slopes are the same at every threshold.

        Each test is a likelihood ratio against separate slopes, as in ordinal's `nominal_test`.

        Returns
        -------
        Table
            The columns statistic, p_value, df and finding. The row proportional_odds tests all
            terms together. If there are several terms, a row for each follows.

        Examples
        --------
        >>> data = {"g": list("aaaaabbbbb"), "y": [1, 1, 2, 2, 3, 1, 2, 3, 3, 3]}
        >>> polr("y ~ g", data).check()["p_value"].round(2).to_dict()
        {'proportional_odds': 0.58}
        """
        return build_proportional_odds_table(self._result)


class MultinomialModel(CategoricalModel[MultinomialResult]):
    """A multinomial logit model, from `multinom`.

    Examples
    --------
    >>> multinom("y ~ 1", {"y": list("cabbcc")}).levels
    ['a', 'b', 'c']
    """

    _default_interval_method = "wald"


@mark_public
def polr(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    link: OrdinalLinkName = "logit",
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> OrdinalModel:
    """Fit a cumulative link model to an ordered response, by maximum likelihood.

    The model is ``link(P(y <= level j)) = thresholds[j] - X @ coef - offset``, as in ordinal's
    `clm`. A positive coefficient moves the response towards its higher levels.

    Parameters
    ----------
    formula, data
        As in `lm`. The response is an ordered categorical, numbers, a column with value labels,
        or ``ordered(y, levels=c(...))``.
    link : {"logit", "probit", "cloglog"}, default "logit"
        "logit" gives proportional odds, and "cloglog" proportional hazards.
    weights : str or array-like, optional
        Frequencies, in the forms that `lm` accepts.
    subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    OrdinalModel

    Raises
    ------
    DataError
        If the response has no order, only one level, or a level with no rows.
    FitError
        If the terms separate the levels, or the iteration does not converge.

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7, 8], "y": [1, 2, 1, 3, 2, 1, 3, 3]}
    >>> polr("y ~ x", data).predict({"x": [8]}).round(2)
          1     2    3
    0  0.06  0.14  0.8
    """
    estimator = OrdinalEstimator(link=link)
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return OrdinalModel(*run_pipeline(request))


@mark_public
def multinom(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> MultinomialModel:
    """Fit a multinomial logistic regression, by maximum likelihood.

    The model is ``log(P(y = level) / P(y = first level)) = X @ coef[level]``, as in nnet.

    Parameters
    ----------
    formula, data
        As in `lm`. The response is text, a categorical, or numbers, which are levels sorted by
        value. ``relevel(y, ref="b")`` chooses another baseline.
    weights : str or array-like, optional
        Frequencies, in the forms that `lm` accepts.
    subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    MultinomialModel
        Its coefficients are indexed by outcome and column.

    Raises
    ------
    DataError
        If the response has only one level, or a declared level with no rows.
    FitError
        If the terms separate the levels, or the iteration does not converge.

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7, 8], "y": list("abacbacc")}
    >>> multinom("y ~ x", data).coef["c"].round(2).to_dict()
    {'Intercept': -4.02, 'x': 0.82}
    """
    estimator = MultinomialEstimator()
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return MultinomialModel(*run_pipeline(request))


register_estimator(polr, OrdinalEstimator, OrdinalModel)
register_estimator(multinom, MultinomialEstimator, MultinomialModel)
