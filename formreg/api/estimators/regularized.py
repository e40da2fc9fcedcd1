"""`elastic_net`, `lasso`, `ridge` and `pcr`, and their model classes."""

from collections.abc import Sequence
from typing import Literal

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
from formreg.api.specification import FitRequest
from formreg.api.tuned import TunedModel
from formreg.estimators.regularized.elastic_net import ElasticNetResult
from formreg.estimators.regularized.estimators import (
    ElasticNetEstimator,
    LassoEstimator,
    PenaltyArgument,
    PrincipalComponentsEstimator,
    RidgeEstimator,
)
from formreg.estimators.regularized.principal_components import PrincipalComponentsResult
from formreg.estimators.regularized.result import PenalizedResult, RegularizedResult
from formreg.estimators.response import FamilyName
from formreg.estimators.tuning.folds import FoldsArgument
from formreg.numerics.arrays import Array


class RegularizedModel[Result: RegularizedResult](TunedModel[Result]):
    """A linear predictor with shrunken coefficients."""

    @property
    def coef(self) -> "pd.Series[float]":
        """The coefficients, in the original units of the columns."""
        return self._create_coefficient_series(self._result.coefficients, "estimate")


class PenalisedModel[Result: PenalizedResult = ElasticNetResult](RegularizedModel[Result]):
    """A penalised fit, from `ridge`, `lasso` or `elastic_net`.

    Examples
    --------
    >>> data = {"x": [-1, -1, 1, 1], "y": [0, 0, 6, 6]}
    >>> lasso("y ~ x", data, penalty=1).penalty
    1.0
    """

    def tidy(self) -> pd.DataFrame:
        """Return the coefficients, which have no valid standard errors after shrinkage.

        Returns
        -------
        DataFrame
            The column estimate, with one row for each coefficient.

        Examples
        --------
        >>> data = {"x": [-1, -1, 1, 1], "y": [0, 0, 6, 6]}
        >>> lasso("y ~ x", data, penalty=1).tidy().round(6)
                   estimate
        Intercept       3.0
        x               2.0
        """
        return self.coef.to_frame()

    @property
    def penalty(self) -> float:
        """The given or the cross-validated penalty."""
        return self._result.parameter_value

    @property
    def path(self) -> pd.DataFrame:
        """The coefficients at each penalty, with the largest penalty first."""
        path = self._result.path
        return pd.DataFrame(
            self._result.unshift_coefficients(path.shifted_coefficients),
            pd.Index(path.penalties, name="penalty", copy=True),
            self._coefficient_index.view(),
        )


class ComponentsModel(RegularizedModel[PrincipalComponentsResult]):
    """A principal-components regression, from `pcr`.

    Examples
    --------
    >>> data = {"a": [1, 2, 3], "b": [1, 3, 2], "y": [4, 8, 12]}
    >>> pcr("y ~ a + b", data, components=1).explained.round(6).to_dict()
    {1: 0.75, 2: 0.25}
    """

    @property
    def components(self) -> int:
        """The given or the cross-validated number of components."""
        return int(self._result.parameter_value)

    @property
    def explained(self) -> "pd.Series[float]":
        """The proportion of the columns' variance that each component explains."""
        ratios = self._result.explained_variance_ratios
        return pd.Series(ratios, pd.Index(np.arange(len(ratios)) + 1, name="component"), copy=True)


@mark_public
def elastic_net(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    l1_ratio: float = 0.5,
    penalty: PenaltyArgument = "min",
    penalties: Sequence[float] | Array | None = None,
    folds: FoldsArgument = None,
    seed: int = 0,
    standardize: bool = True,
    family: FamilyName = "gaussian",
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> PenalisedModel:
    """Fit a linear predictor with a mixture of L1 and L2 penalties.

    The coefficients b minimise the following, where n is the row count and the intercept is not
    penalised::

        RSS / (2 * n) + penalty * (l1_ratio * sum(abs(b)) + (1 - l1_ratio) / 2 * sum(b**2))

    Parameters
    ----------
    formula, data
        As in `lm`.
    l1_ratio : float, default 0.5
        The weight of the L1 penalty, from 0 (ridge) to 1 (lasso).
    penalty : float, "min" or "1se", default "min"
        The penalty, or the rule that selects it. "min" minimises the cross-validated error, and
        "1se" takes the largest penalty within one standard error of that minimum.
    penalties : sequence of float, optional
        The candidates for cross-validation. The default is 100 log-spaced values, from one that
        shrinks the coefficients to zero, or nearly so, to one that barely shrinks them.
    folds : int, str or array-like, optional
        The number of folds, "loo" for leave-one-out, a column name, or one fold label for each
        row. The default is 10, or the row count if that is smaller.
    seed : int, default 0
        The seed of the random assignment of rows to a number of folds.
    standardize : bool, default True
        Penalise the columns at unit variance. `coef` is in the original units in either case.
    family : str, default "gaussian"
        A family of `glm` other than "negative_binomial", with its default link. Its deviance
        replaces the RSS.
    weights, subset, missing, hierarchy, env
        As in `lm`. The weights are scaled to mean 1.

    Returns
    -------
    PenalisedModel

    Examples
    --------
    >>> data = {"x": [-1, -1, 1, 1], "y": [0, 0, 6, 6]}
    >>> elastic_net("y ~ x", data, penalty=2).coef.round(6).to_dict()
    {'Intercept': 3.0, 'x': 1.0}
    """
    estimator = ElasticNetEstimator(
        l1_ratio=l1_ratio,
        penalty=penalty,
        penalties=penalties,
        folds=folds,
        seed=seed,
        standardize=standardize,
        family=family,
    )
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return PenalisedModel(*run_pipeline(request))


@mark_public
def lasso(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    penalty: PenaltyArgument = "min",
    penalties: Sequence[float] | Array | None = None,
    folds: FoldsArgument = None,
    seed: int = 0,
    standardize: bool = True,
    family: FamilyName = "gaussian",
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> PenalisedModel:
    """Fit a linear predictor with an L1 penalty, which sets some coefficients to zero.

    The coefficients b minimise ``RSS / (2 * n) + penalty * sum(abs(b))``, which is `elastic_net`
    with ``l1_ratio=1``.

    Parameters
    ----------
    formula, data
        As in `lm`.
    penalty, penalties, folds, seed, standardize, family
        As in `elastic_net`.
    weights, subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    PenalisedModel

    Examples
    --------
    >>> data = {"x": [-1, -1, 1, 1], "y": [0, 0, 6, 6]}
    >>> lasso("y ~ x", data, penalty=1).coef.round(6).to_dict()
    {'Intercept': 3.0, 'x': 2.0}
    """
    estimator = LassoEstimator(
        penalty=penalty,
        penalties=penalties,
        folds=folds,
        seed=seed,
        standardize=standardize,
        family=family,
    )
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return PenalisedModel(*run_pipeline(request))


@mark_public
def ridge(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    penalty: PenaltyArgument = "min",
    penalties: Sequence[float] | Array | None = None,
    folds: FoldsArgument = None,
    seed: int = 0,
    standardize: bool = True,
    family: FamilyName = "gaussian",
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> PenalisedModel:
    """Fit a linear predictor with an L2 penalty, which shrinks the coefficients.

    The coefficients b minimise ``RSS / (2 * n) + penalty / 2 * sum(b**2)``, which is `elastic_net`
    with ``l1_ratio=0``.

    Parameters
    ----------
    formula, data
        As in `lm`.
    penalty, penalties, folds, seed, standardize, family
        As in `elastic_net`.
    weights, subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    PenalisedModel

    Examples
    --------
    >>> data = {"x": [-1, -1, 1, 1], "y": [0, 0, 6, 6]}
    >>> ridge("y ~ x", data, penalty=1).coef.round(6).to_dict()
    {'Intercept': 3.0, 'x': 1.5}
    """
    estimator = RidgeEstimator(
        penalty=penalty,
        penalties=penalties,
        folds=folds,
        seed=seed,
        standardize=standardize,
        family=family,
    )
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return PenalisedModel(*run_pipeline(request))


@mark_public
def pcr(
    formula: FormulaArgument,
    data: DataArgument,
    components: int | Literal["cv"] = "cv",
    *,
    folds: FoldsArgument = None,
    seed: int = 0,
    standardize: bool = True,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> ComponentsModel:
    """Fit least squares on the leading principal components of the design matrix.

    Parameters
    ----------
    formula, data
        As in `lm`.
    components : int or "cv", default "cv"
        The number of components. "cv" minimises the cross-validated error.
    folds : int, str or array-like, optional
        The number of folds, "loo" for leave-one-out, a column name, or one fold label for each
        row. The default is 10, or the row count if that is smaller.
    seed : int, default 0
        The seed of the random assignment of rows to a number of folds.
    standardize : bool, default True
        Scale the columns to unit variance first. `coef` is in the original units in either case.
    weights, subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    ComponentsModel

    Examples
    --------
    >>> data = {"a": [1, 2, 3], "b": [2, 4, 6], "y": [4, 8, 12]}
    >>> pcr("y ~ a + b", data, components=1).coef[["a", "b"]].round(6).to_dict()
    {'a': 2.0, 'b': 1.0}
    """
    estimator = PrincipalComponentsEstimator(
        components=components, folds=folds, seed=seed, standardize=standardize
    )
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return ComponentsModel(*run_pipeline(request))


register_estimator(ridge, RidgeEstimator, PenalisedModel)
register_estimator(lasso, LassoEstimator, PenalisedModel)
register_estimator(elastic_net, ElasticNetEstimator, PenalisedModel)
register_estimator(pcr, PrincipalComponentsEstimator, ComponentsModel)
