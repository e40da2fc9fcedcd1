"""The model class of `lm` with instruments."""

from functools import cached_property

import pandas as pd

from formreg.api.estimators.absorbed import AbsorbedLinearModel, AbsorbedMembers
from formreg.api.estimators.linear import LinearModel, lm
from formreg.api.registry import register_estimator
from formreg.estimators.instrumental.estimator import TwoStageEstimator
from formreg.estimators.instrumental.result import TwoStageResult
from formreg.tables.table import Table
lazy from formreg.api.first_stages import iterate_first_stages
lazy from formreg.postestimation.diagnostics.instruments import build_instrument_check_table


class InstrumentalModel(AbsorbedMembers[TwoStageResult]):
    """A linear model fitted by two-stage least squares, from `lm` with ``y ~ x | p ~ z``.

    Fitted values, residuals and predictions use the observed values of the endogenous terms. The
    model has no likelihood, so its terms are tested by Wald statistics.

    Examples
    --------
    >>> data = {"z": [0, 0, 0, 1, 1, 1], "p": [1, 2, 3, 4, 5, 9], "y": [2, 5, 5, 9, 12, 15]}
    >>> lm("y ~ 1 | p ~ z", data).coef.round(2).abs().to_dict()
    {'Intercept': 0.0, 'p': 2.0}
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
        """One minus the ratio of `rss` to the total sum of squares. It can be negative."""
        return self._result.r2

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the residual degrees of freedom."""
        return self._result.adj_r2

    @property
    def within_r2(self) -> float:
        """R² of the variation within the absorbed levels; `r2` if there are none."""
        return self._result.within_r2

    @cached_property
    def _first_stages(self) -> dict[str, LinearModel]:
        """The value of `first_stages`, which returns a copy."""
        model_class = AbsorbedLinearModel if self._result.absorbed else LinearModel
        stages = iterate_first_stages(self._specification, self._result)
        return {name: model_class(specification, result) for name, specification, result in stages}

    @property
    def first_stages(self) -> dict[str, LinearModel]:
        """The regression of each endogenous column on the covariates and the instruments.

        The keys are the names in `coef`. Each model has this one's rows, weights, absorbed effects
        and covariance options.
        """
        return dict(self._first_stages)

    def check(self) -> Table:
        """Test the instruments' strength, endogeneity, and the overidentifying restrictions.

        Returns
        -------
        Table
            The rows weak_instruments, wu_hausman and sargan, with the columns statistic, df,
            den_df, p_value and finding. The first two are F tests with the model's covariance, and
            the last is the classical chi-squared test. With several endogenous columns, each has a
            row ``weak_instruments (name)``, and weak_instruments is the smallest of them.

        Examples
        --------
        >>> data = {"z": [0, 0, 0, 1, 1, 1], "p": [1, 2, 3, 4, 5, 9], "y": [2, 5, 5, 9, 12, 15]}
        >>> print(lm("y ~ 1 | p ~ z", data).check()["statistic"]["weak_instruments"].round(2))
        6.0
        """
        return build_instrument_check_table(self._result)

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics and its overall Wald test.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid, rss, sigma, r2 and adj_r2, the test's
            statistic, df and p_value and, with absorbed effects, within_r2.

        Examples
        --------
        >>> data = {"z": [0, 0, 0, 1, 1, 1], "p": [1, 2, 3, 4, 5, 9], "y": [2, 5, 5, 9, 12, 15]}
        >>> lm("y ~ 1 | p ~ z", data).glance()[["nobs", "rss"]].round(3)
           nobs   rss
        0     6  16.0
        """
        test, row = self.f_test, self._collect_statistics("rss", "sigma", "r2", "adj_r2")
        row |= {"statistic": test.statistic, "df": test.df1, "p_value": test.p_value}
        if self._result.absorbed:
            row["within_r2"] = self.within_r2
        return pd.DataFrame([row])


register_estimator(lm, TwoStageEstimator, InstrumentalModel)
