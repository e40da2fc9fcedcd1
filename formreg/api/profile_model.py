"""The public members of models with a link function and profile-likelihood intervals."""

from abc import abstractmethod
from typing import ClassVar, Literal

import pandas as pd

from formreg.api.regression import LikelihoodModel
from formreg.errors import OptionError, check_choice, check_flag, check_fraction
from formreg.estimators.protocols import SupportsLikelihood
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis.wald import compute_coefficient_tests, exponentiate_columns

type IntervalMethod = Literal["profile", "wald"]


class ProfileModel[Result: SupportsLikelihood](LikelihoodModel[Result]):
    """A model whose coefficients, on a link scale, have profile-likelihood intervals."""

    _default_interval_method: ClassVar[IntervalMethod] = "profile"

    def _compute_intervals(self, level: float, method: IntervalMethod | None) -> dict[str, Array]:
        """Return the "lower" and "upper" confidence limits of each coefficient."""
        check_fraction("level", level)
        check_choice("method", method, ("profile", "wald", None))
        is_robust = self._result.robust_covariance is not None
        if is_robust and method == "profile":
            raise OptionError(
                "a profile-likelihood interval has no robust form. Use method='wald'."
            )
        if is_robust or (method or self._default_interval_method) == "wald":
            columns = compute_coefficient_tests(self._result, level)
            return {end: columns[end] for end in ("lower", "upper")}
        lower, upper = self._compute_profile_intervals(level).T
        return {"lower": lower, "upper": upper}

    @abstractmethod
    def _compute_profile_intervals(self, level: float) -> Array:
        """Return the profile-likelihood limits of each coefficient, shape (coefficients, 2)."""

    def confint(self, level: float = 0.95, method: IntervalMethod | None = None) -> pd.DataFrame:
        """Compute confidence intervals for the coefficients, on the link scale.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.
        method : {"profile", "wald"}, optional
            Profile-likelihood or Wald intervals. As in R, the default is "profile", but "wald"
            for `multinom`. With a robust covariance, "wald" is the only choice.

        Returns
        -------
        DataFrame
            The columns lower and upper, with one row for each coefficient.

        Examples
        --------
        >>> import formreg as fr
        >>> model = fr.glm("y ~ g", {"g": list("aabb"), "y": [1, 3, 5, 7]}, "poisson")
        >>> model.confint().round(2)
                   lower  upper
        Intercept  -0.48   1.54
        g[T.b]      0.04   2.37
        """
        return self._create_coefficient_frame(self._compute_intervals(level, method))

    def tidy(
        self, level: float = 0.95, *, exponentiate: bool = False, method: IntervalMethod = "wald"
    ) -> pd.DataFrame:
        """Return the coefficients with their Wald tests and confidence intervals.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.
        exponentiate : bool, default False
            Convert estimate, lower and upper to ratios, such as odds or rate ratios. The column
            se stays on the link scale.
        method : {"wald", "profile"}, default "wald"
            The kind of interval, as in `confint`.

        Returns
        -------
        DataFrame
            The columns estimate, se, statistic, p_value, lower and upper, with one row for each
            coefficient.

        Examples
        --------
        >>> import formreg as fr
        >>> model = fr.glm("y ~ g", {"g": list("aabb"), "y": [1, 3, 5, 7]}, "poisson")
        >>> model.tidy(exponentiate=True)["estimate"].round(6).to_dict()
        {'Intercept': 2.0, 'g[T.b]': 3.0}
        """
        columns = compute_coefficient_tests(self._result, level)
        columns |= self._compute_intervals(level, method)
        if check_flag("exponentiate", exponentiate):
            columns = exponentiate_columns(self._result.response, columns)
        return self._create_coefficient_frame(columns)
