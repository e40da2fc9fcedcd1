"""`glm` and its model class."""

import math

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
from formreg.api.profile_model import ProfileModel
from formreg.api.registry import fit_model, register_estimator
from formreg.api.specification import FitRequest
from formreg.estimators.covariance.estimator import ClusterArgument, CovarianceKind
from formreg.estimators.glm.estimator import GlmEstimator
from formreg.estimators.glm.result import GlmResult
from formreg.estimators.response import FamilyName, LinkName
from formreg.numerics.arrays import Array
lazy from formreg.estimators.glm.profile import compute_profile_intervals


class GeneralisedModel(ProfileModel[GlmResult]):
    """A generalised linear model fitted by maximum likelihood, from `glm`.

    Examples
    --------
    >>> model = glm("y ~ g", {"g": list("aabb"), "y": [1, 3, 5, 7]}, "poisson")
    >>> model.family, model.link
    ('poisson', 'log')
    """

    @property
    def family(self) -> str:
        """The name of the family."""
        return self._result.response.family.name

    @property
    def link(self) -> str:
        """The name of the link function."""
        return self._result.response.link.name

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with only the intercept and the offsets."""
        return self._result.null_deviance

    @property
    def dispersion(self) -> float:
        """Pearson's estimate of the dispersion, or 1 for a family that has none."""
        return self._result.dispersion

    @property
    def theta(self) -> float:
        """The negative binomial's theta, in the variance mean + mean² / theta; otherwise NaN."""
        theta = self._result.response.theta
        return math.nan if theta is None else float(theta)

    def _compute_profile_intervals(self, level: float) -> Array:
        """Return the profile-likelihood limits of each coefficient, shape (coefficients, 2)."""
        return compute_profile_intervals(self._result, level)

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid, deviance, null_deviance, dispersion,
            loglik, aic and bic.

        Examples
        --------
        >>> model = glm("y ~ g", {"g": list("aabb"), "y": [1, 3, 5, 7]}, "poisson")
        >>> model.glance()[["deviance", "null_deviance"]].round(2)
           deviance  null_deviance
        0      1.38           5.57
        """
        names = ("deviance", "null_deviance", "dispersion", "loglik", "aic", "bic")
        return pd.DataFrame([self._collect_statistics(*names)])


@mark_public
def glm(
    formula: FormulaArgument,
    data: DataArgument,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    *,
    theta: float | None = None,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    vcov: CovarianceKind | None = None,
    cluster: ClusterArgument | None = None,
    lags: int | None = None,
    env: Environment | None = None,
) -> GeneralisedModel:
    """Fit a generalised linear model by maximum likelihood or quasi-likelihood.

    The coefficients b minimise the family's deviance, where ``link(mean) = X @ b + offset``.

    Parameters
    ----------
    formula, data
        As in `lm`. A binomial response is 0 or 1, boolean, a factor with two levels, a proportion
        with `weights`, or ``cbind(successes, failures)``.
    family : str, default "gaussian"
        One of "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "quasibinomial",
        "quasipoisson" and "negative_binomial".
    link : str, optional
        One of "identity", "log", "logit", "probit", "cloglog", "cauchit", "inverse", "sqrt" and
        "1/mu^2" that `family` allows. The default is R's for that family.
    theta : float, optional
        For "negative_binomial", a known theta in the variance ``mean + mean**2 / theta``. By
        default theta is estimated. The dispersion is 1 in either case.
    weights : str or array-like, optional
        Prior weights, in the forms that `lm` accepts. For a proportion, the number of trials.
    subset, missing, hierarchy, vcov, cluster, lags, env
        As in `lm`.

    Returns
    -------
    GeneralisedModel

    Raises
    ------
    FitError
        If the iteration does not converge.

    Examples
    --------
    >>> model = glm("y ~ g", {"g": list("aabb"), "y": [1, 3, 5, 7]}, "poisson")
    >>> model.predict({"g": ["a", "b"]}).round(6).tolist()
    [2.0, 6.0]
    """
    estimator = GlmEstimator(
        family=family, link=link, theta=theta, vcov=vcov, cluster=cluster, lags=lags
    )
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    model: GeneralisedModel = fit_model(request)
    return model


register_estimator(glm, GlmEstimator, GeneralisedModel)
