"""The members of models with absorbed effects, and the variant of `lm` that fits them."""

import pandas as pd

from formreg.api.estimators.linear import LinearModel, lm
from formreg.api.registry import register_estimator
from formreg.api.regression import RegressionModel
from formreg.estimators.absorbed.linear import AbsorbedLinearEstimator, AbsorbedLinearResult
from formreg.estimators.protocols import SupportsWald


class AbsorbedMembers[Result: SupportsWald](RegressionModel[Result]):
    """The members that every model with absorbed effects has."""

    @property
    def fixed_effects(self) -> "dict[str, pd.Series[float]]":
        """The effect of each level, by absorbed factor.

        A row's effects and its covariates' terms sum to its linear predictor. The first factor's
        effects include the constant. Each later factor has an effect of 0 at its first level in
        each connected component.
        """
        absorbed = self._result.absorbed
        if absorbed is None:
            return {}
        effects = absorbed.compute_level_effects(self._result.solution)
        return {
            levels.label: pd.Series(values, levels.index.view(), name="effect")
            for levels, values in zip(absorbed.design.levels, effects, strict=True)
        }


class AbsorbedLinearModel(LinearModel, AbsorbedMembers[AbsorbedLinearResult]):
    """A linear model with absorbed effects, from `lm` with a formula such as ``y ~ x | firm``.

    Examples
    --------
    >>> data = {"firm": list("aaabbb"), "x": [1, 2, 3, 1, 2, 4], "y": [1, 3, 4, 6, 8, 11]}
    >>> model = lm("y ~ x | firm", data)
    >>> model.coef.round(2).to_dict()
    {'x': 1.6}
    >>> model.fixed_effects["firm"].round(2).to_dict()
    {'a': -0.53, 'b': 4.6}
    """

    _result: AbsorbedLinearResult

    @property
    def within_r2(self) -> float:
        """The share of the variation within the absorbed levels that the covariates explain."""
        return self._result.within_r2

    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics and the F test of its covariates.

        Returns
        -------
        DataFrame
            One row, with the columns of `LinearModel.glance`, and within_r2.
        """
        return super().glance().assign(within_r2=self.within_r2)


register_estimator(lm, AbsorbedLinearEstimator, AbsorbedLinearModel)
