"""Model selection criteria. Lower values are better, except for R² and adjusted R²."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import numpy as np

from formreg.errors import FitError, OptionError, check_choice
from formreg.estimators.base import get_capability, require_capability
from formreg.estimators.protocols import SupportsLikelihood, SupportsSumsOfSquares, SupportsWald
from formreg.estimators.submodels import SubmodelStatistics
from formreg.numerics.arrays import Array
lazy from formreg.estimators.linear.submodels import LinearSubmodelEvaluator
lazy from formreg.selection.scope import SearchScope

type SubsetCriterion = Literal["aic", "bic", "cp", "adj_r2"]
type Criterion = SubsetCriterion | Literal["cv", "p"]

CRITERION_TITLES = {
    "aic": "AIC",
    "bic": "BIC",
    "cp": "Cp",
    "adj_r2": "Adj. R^2",
    "cv": "CV error",
    "p": "p-value",
}


def check_criterion(
    fit: SupportsWald, criterion: str, choices: Collection[str] = CRITERION_TITLES
) -> None:
    """Raise OptionError unless `criterion` is in `choices` and is defined for `fit`."""
    check_choice("criterion", criterion, choices)
    operation = f"criterion={criterion!r}"
    if criterion in ("cp", "adj_r2"):
        remedy = "It is only for linear models. Use 'aic', 'bic', 'cv' or 'p'."
        require_capability(fit, SupportsSumsOfSquares, operation, remedy)
    if criterion in ("aic", "bic"):
        remedy = "It has no likelihood. Use criterion='p' or 'cv'."
        if math.isnan(
            require_capability(fit, SupportsLikelihood, operation, remedy).log_likelihood
        ):
            raise OptionError(
                f"{operation} is undefined, because the {fit.response.name} family has no "
                "likelihood. Use criterion='p' or 'cv'."
            )


def require_fitted_submodels(fit: SupportsWald, statistics: SubmodelStatistics) -> None:
    """Raise FitError if `fit` has a likelihood and a submodel has no deviance."""
    if get_capability(fit, SupportsLikelihood) and np.isnan(statistics.deviance).any():
        raise FitError(
            "a model in the search cannot be fitted with this link, so it has no criterion. "
            "Try another link, such as 'log', or keep= the terms that every model needs."
        )


class CriterionEvaluator:
    """The criteria that depend only on a submodel's rank, deviance and log-likelihood."""

    def __init__(self, scope: SearchScope) -> None:
        self._scope = scope

    def compute_values(
        self, criterion: SubsetCriterion | Literal["r2"], statistics: SubmodelStatistics
    ) -> Array:
        """Compute `criterion` for each model in `statistics`, with shape (model_count,)."""
        row_count = self._scope.row_counts.used_count
        deviance, rank = statistics.deviance, statistics.rank
        if criterion in ("aic", "bic"):
            fit = require_capability(self._scope.fit, SupportsLikelihood, criterion)
            penalty = 2 if criterion == "aic" else math.log(self._scope.observation_count)
            return fit.compute_information_criterion(penalty, statistics)
        with np.errstate(divide="ignore", invalid="ignore"):
            if criterion == "cp":
                return np.asarray(deviance / self._full_model_variance - row_count + 2 * rank)
            null_deviance, null_df = self._null_deviance_and_df
            if criterion == "r2":
                return 1 - deviance / null_deviance
            null_variance = np.divide(null_deviance, null_df)
            return np.asarray(1 - deviance / (row_count - rank) / null_variance)

    def require_cp_variance(self) -> None:
        """Raise FitError if the full model gives no variance estimate for Mallows' Cp."""
        if math.isnan(self._full_model_variance):
            raise FitError(
                "criterion='cp' estimates the variance from the model with every term in the "
                "scope, which has df_resid=0. Use a smaller scope, or another criterion."
            )

    @cached_property
    def _full_model_variance(self) -> float:
        """The residual variance of the model with every term, or NaN if it is saturated."""
        scope = self._scope
        full_model = scope.submodels.evaluate_models([range(scope.spec.column_count)])
        df_resid = scope.row_counts.used_count - full_model.rank[0]
        return float(full_model.deviance[0] / df_resid) if df_resid else math.nan

    @cached_property
    def _null_deviance_and_df(self) -> tuple[float, int]:
        """The baseline of R², common to all submodels: about the mean if the scope spans it."""
        scope = self._scope
        if scope.submodels.absorbed and isinstance(scope.submodels, LinearSubmodelEvaluator):
            total_norm = scope.submodels.r_factor.column_norms[scope.spec.column_count]
            return float(total_norm**2), scope.row_counts.used_count - 1
        null_columns = scope.intercept_columns or scope.spec.constant_columns
        null_model = scope.submodels.evaluate_models([null_columns])
        return float(null_model.deviance[0]), int(scope.row_counts.used_count - null_model.rank[0])
