"""`rlm` and its model class."""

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
from formreg.api.regression import RegressionModel
from formreg.api.specification import FitRequest
from formreg.estimators.robust.estimator import RobustEstimator, RobustResult
from formreg.estimators.robust.psi import PsiName


class RobustModel(RegressionModel[RobustResult]):
    """A linear model fitted by M-estimation, from `rlm`."""

    @property
    def sigma(self) -> float:
        """The robust scale: the median absolute residual divided by 0.6745."""
        return self._result.scale

    @property
    def robustness_weights(self) -> "pd.Series[float]":
        """The weight, from 0 to 1, that the psi function gives each row used."""
        weights = self._result.compute_robustness_weights()
        return self._create_row_series(weights, "robustness_weights")

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid and sigma.
        """
        return pd.DataFrame([self._collect_statistics("sigma")])


@mark_public
def rlm(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    psi: PsiName = "huber",
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> RobustModel:
    """Fit a linear model by M-estimation, which limits the influence of outlying responses.

    The estimates are those of MASS's `rlm`, iterated to convergence.

    Parameters
    ----------
    formula, data
        As in `lm`.
    psi : {"huber", "bisquare"}, default "huber"
        Huber's function bounds the influence of a large residual. Tukey's bisquare gives it zero
        weight.
    weights : str or array-like, optional
        Inverse variances, as in `lm`.
    subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    RobustModel

    Raises
    ------
    FitError
        If the iteration does not converge, or at least half of the rows are fitted exactly.

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [1.1, 1.9, 3.2, 14.0, 4.9, 6.1, 6.8]}
    >>> model = rlm("y ~ x", data, psi="bisquare")
    >>> model.robustness_weights.round(1).tolist()
    [1.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0]
    """
    estimator = RobustEstimator(psi=psi)
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return RobustModel(*run_pipeline(request))


register_estimator(rlm, RobustEstimator, RobustModel)
