"""`lmer` and `glmer`, and their model classes."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np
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
from formreg.errors import OptionError, check_choice, check_flag, check_fraction
from formreg.estimators.mixed.generalized import (
    GeneralizedMixedEstimator,
    GeneralizedMixedResult,
    MixedFamilyName,
)
from formreg.estimators.mixed.linear import LinearMixedEstimator, LinearMixedResult
from formreg.estimators.mixed.lmm.solver import DfMethod
from formreg.estimators.mixed.result import MixedResult
from formreg.estimators.response import LinkName
from formreg.overwrite import PathLike
from formreg.postestimation.hypothesis.wald import compute_coefficient_tests, exponentiate_columns
from formreg.tables.table import Table
lazy from formreg.api.prediction import predict_data
lazy from formreg.estimators.mixed.lmm.profile import compute_lmm_profile_intervals
lazy from formreg.postestimation.hypothesis.likelihood_ratio import create_random_term_table
lazy from formreg.postestimation.prediction import IntervalKind, PredictionOptions, PredictionScale


class MixedModel[Result: MixedResult](LikelihoodModel[Result]):
    """A model with random effects. `coef`, `se`, `vcov` and `tidy` describe its fixed effects."""

    @property
    def random_cov(self) -> dict[str, pd.DataFrame]:
        """The covariance matrix of the random effects, by grouping."""
        return {
            grouping.label: pd.DataFrame(
                estimates.covariance, grouping.column_names, grouping.column_names, copy=True
            )
            for grouping, estimates in self._result.iter_groupings()
        }

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The conditional modes of the random effects, by grouping, with a row for each level."""
        return {
            grouping.label: pd.DataFrame(
                estimates.conditional_modes,
                grouping.levels.rename(grouping.label),
                grouping.column_names,
                copy=True,
            )
            for grouping, estimates in self._result.iter_groupings()
        }

    @property
    def sigma(self) -> float:
        """The residual standard deviation; 1 for a generalised model."""
        return self._result.scale

    @property
    def df_resid(self) -> int:
        """The number of rows minus the number of parameters, as in lme4. No test uses it."""
        return self._result.df_resid - self._result.extra_parameter_count

    @property
    def is_singular(self) -> bool:
        """Whether a variance is 0, or a covariance matrix is otherwise not of full rank."""
        return any(
            estimates.boundary_descriptions for _, estimates in self._result.iter_groupings()
        )

    @property
    def icc(self) -> float:
        """The intraclass correlation: the random variance over itself plus the residual one."""
        _, random, residual = self._result.compute_variance_components()
        return random / (random + residual)

    @property
    def r2_marginal(self) -> float:
        """Nakagawa's marginal R²: the proportion of variance due to the fixed effects."""
        fixed, random, residual = self._result.compute_variance_components()
        return fixed / (fixed + random + residual)

    @property
    def r2_conditional(self) -> float:
        """Nakagawa's conditional R²: the proportion due to the fixed and the random effects."""
        fixed, random, residual = self._result.compute_variance_components()
        return (fixed + random) / (fixed + random + residual)

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with nobs, rank, df_resid, sigma, loglik, aic, bic, icc, r2_marginal and
            r2_conditional.
        """
        names = ("sigma", "loglik", "aic", "bic", "icc", "r2_marginal", "r2_conditional")
        return pd.DataFrame([self._collect_statistics(*names)])

    def test_random(self) -> Table:
        """Test each random term by the likelihood ratio, as lmerTest's `ranova` does.

        A term with one effect is removed. From any other, each slope is removed in turn.

        Returns
        -------
        Table
            A row for each reduction, with the columns df, statistic and p_value.

        Examples
        --------
        >>> data = {"g": list("aabbcc"), "y": [1.0, 2.0, 5.0, 6.0, 9.0, 10.0]}
        >>> lmer("y ~ 1 + (1 | g)", data).test_random()["statistic"].round(2).to_dict()
        {'(1 | g)': 8.01}
        """
        return create_random_term_table(self._result)

    def predict(
        self,
        data: "DataArgument | pd.Series[Any] | None" = None,
        interval: IntervalKind | None = None,
        level: float = 0.95,
        *,
        random_effects: bool = True,
        scale: PredictionScale = "response",
        se: bool = False,
        weights: RowArgument | None = None,
        to: PathLike | None = None,
    ) -> Any:
        """Predict one row for each row of `data`, with NaN where an input is missing.

        Parameters
        ----------
        data, interval, level
            As in `Model.predict`. An interval requires `random_effects=False`.
        random_effects : bool, default True
            Add each group's conditional modes. A group that the fit did not see gets zero effects,
            with a warning. If False, `data` needs only the variables of the fixed effects.
        scale, se, weights, to
            As in `Model.predict`. `se` requires `random_effects=False`.

        Returns
        -------
        Series or DataFrame
            As from `Model.predict`.

        Examples
        --------
        >>> data = {"g": list("aabbcc"), "y": [1.0, 2.0, 5.0, 6.0, 9.0, 10.0]}
        >>> model = lmer("y ~ 1 + (1 | g)", data)
        >>> model.predict({"g": ["a"]}).round(2).item()
        1.56
        >>> model.predict({"g": ["a"]}, random_effects=False).round(2).item()
        5.5
        """
        options = PredictionOptions(interval, level, scale, se, self._specification.weights)
        if check_flag("random_effects", random_effects) and (interval or se):
            option = f"interval={interval!r}" if interval else "se=True"
            raise OptionError(
                f"predict({option}) is not defined for a model from {self._result.estimator_name} "
                "with its random effects. Pass random_effects=False, for the fixed effects alone."
            )
        result = replace(self._result, predicts_random_effects=bool(random_effects))
        return predict_data(result, options, data, weights, to)


class LinearMixedModel(MixedModel[LinearMixedResult]):
    """A linear mixed model, from `lmer`. Under REML, `loglik`, `aic` and `bic` are restricted."""

    @property
    def deviance(self) -> float:
        """Minus twice `loglik`, which under REML is the REML criterion."""
        return -2 * self._result.log_likelihood

    def confint(
        self, level: float = 0.95, method: Literal["wald", "profile"] = "wald"
    ) -> pd.DataFrame:
        """Return confidence intervals.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.
        method : {"wald", "profile"}, default "wald"
            "wald" gives t intervals for the fixed effects, on the model's degrees of freedom.
            "profile" profiles the unrestricted likelihood, and adds a row for each standard
            deviation.

        Returns
        -------
        DataFrame
            The columns lower and upper.

        Examples
        --------
        >>> data = {"g": list("aabbcc"), "y": [1.0, 2.0, 5.0, 6.0, 9.0, 10.0]}
        >>> lmer("y ~ 1 + (1 | g)", data).confint(method="profile").index.tolist()
        ['Intercept', 'sd(Intercept | g)', 'sigma']
        """
        check_choice("method", method, ("wald", "profile"))
        if method == "wald":
            return super().confint(level)
        check_fraction("level", level)
        result = self._result
        fixed_limits, sd_limits, sigma_limits = compute_lmm_profile_intervals(
            result.spec, result.random_design, result.require_sample("a profile interval"), level
        )
        sd_names = [
            f"sd({name} | {grouping.label})"
            for grouping in result.random_design.groupings
            for name in grouping.column_names
        ]
        return pd.DataFrame(
            np.vstack([fixed_limits, *sd_limits, sigma_limits]),
            [*result.spec.column_names, *sd_names, "sigma"],
            ["lower", "upper"],
        )


class GeneralisedMixedModel(MixedModel[GeneralizedMixedResult]):
    """A generalised linear mixed model, from `glmer`."""

    @property
    def family(self) -> str:
        """The name of the family."""
        return self._result.response.family.name

    @property
    def link(self) -> str:
        """The name of the link function."""
        return self._result.response.link.name

    @property
    def theta(self) -> float:
        """The negative binomial's theta, in the variance mean + mean² / theta; otherwise NaN."""
        theta = self._result.response.theta
        return math.nan if theta is None else float(theta)

    def confint(self, level: float = 0.95, method: Literal["wald"] = "wald") -> pd.DataFrame:
        """Return confidence intervals for the fixed effects, on the link scale.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.
        method : {"wald"}, default "wald"
            The kind of interval. Unlike `glm` and `lmer`, `glmer` has no profile intervals.

        Returns
        -------
        DataFrame
            The columns lower and upper.

        Examples
        --------
        >>> data = {"g": list("aabbcc"), "y": [1, 2, 8, 9, 20, 25]}
        >>> glmer("y ~ 1 + (1 | g)", data, "poisson").confint(method="wald").shape
        (1, 2)
        """
        if not (isinstance(method, str) and method == "wald"):
            raise OptionError(
                f"confint(method={method!r}) is not defined for a model from glmer. "
                "Use method='wald'."
            )
        return super().confint(level)

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return the fixed effects with their Wald tests and intervals.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.
        exponentiate : bool, default False
            Give the estimate and its interval as odds or rate ratios. `se` stays on the link scale.

        Returns
        -------
        DataFrame
            The columns estimate, se, statistic, p_value, lower and upper.

        Examples
        --------
        >>> data = {"g": list("aabbcc"), "y": [1, 2, 8, 9, 20, 25]}
        >>> model = glmer("y ~ 1 + (1 | g)", data, "poisson")
        >>> model.tidy(exponentiate=True)["estimate"].round().item()
        7.0
        """
        columns = compute_coefficient_tests(self._result, level)
        if check_flag("exponentiate", exponentiate):
            columns = exponentiate_columns(self._result.response, columns)
        return self._create_coefficient_frame(columns)


@mark_public
def lmer(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    reml: bool = True,
    df: DfMethod = "satterthwaite",
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> LinearMixedModel:
    """Fit a linear mixed model, as lme4 does with lmerTest.

    Parameters
    ----------
    formula : str or Formula
        A formula with random terms, such as ``y ~ x + (x | subject) + (1 | school/class)``.
        ``(x || g)`` makes the effects uncorrelated.
    data
        As in `lm`.
    reml : bool, default True
        Maximise the restricted likelihood. If False, maximise the likelihood.
    df : {"satterthwaite", "kenward_roger", "asymptotic"}, default "satterthwaite"
        The denominator degrees of freedom of tests and intervals. "kenward_roger" also adjusts the
        standard errors, and requires REML.
    weights, subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    LinearMixedModel

    Raises
    ------
    FitError
        If the optimizer does not converge.

    Examples
    --------
    >>> data = {"g": list("aabbcc"), "y": [1.0, 2.0, 5.0, 6.0, 9.0, 10.0]}
    >>> model = lmer("y ~ 1 + (1 | g)", data)
    >>> model.random_cov["g"].round(4).squeeze().item(), round(model.sigma**2, 4)
    (15.75, 0.5)
    """
    estimator = LinearMixedEstimator(reml=reml, df=df)
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return LinearMixedModel(*run_pipeline(request))


@mark_public
def glmer(
    formula: FormulaArgument,
    data: DataArgument,
    family: MixedFamilyName,
    link: LinkName | None = None,
    *,
    theta: float | None = None,
    quadrature_points: int = 1,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> GeneralisedMixedModel:
    """Fit a generalised linear mixed model by maximum likelihood, as lme4 does.

    Parameters
    ----------
    formula
        As in `lmer`.
    data
        As in `lm`. The rows must fit in memory.
    family : {"binomial", "poisson", "negative_binomial"}
        The distribution of the response, given the random effects.
    link, theta
        As in `glm`.
    quadrature_points : int, default 1
        The number of adaptive Gauss-Hermite points; 1 is the Laplace approximation. More than one
        requires a single random term with one column.
    weights, subset, missing, hierarchy, env
        As in `glm`.

    Returns
    -------
    GeneralisedMixedModel

    Raises
    ------
    FitError
        If the fixed effects separate the response, or the optimizer does not converge.

    Examples
    --------
    >>> data = {"g": list("aabbcc"), "y": [1, 2, 8, 9, 20, 25]}
    >>> glmer("y ~ 1 + (1 | g)", data, "poisson").fitted.round().tolist()
    [2.0, 2.0, 8.0, 8.0, 22.0, 22.0]
    """
    estimator = GeneralizedMixedEstimator(
        family=family, link=link, theta=theta, quadrature_points=quadrature_points
    )
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return GeneralisedMixedModel(*run_pipeline(request))


register_estimator(lmer, LinearMixedEstimator, LinearMixedModel)
register_estimator(glmer, GeneralizedMixedEstimator, GeneralisedMixedModel)
