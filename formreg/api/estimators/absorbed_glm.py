"""The variant of `glm` that fits absorbed effects."""

from formreg.api.estimators.absorbed import AbsorbedMembers
from formreg.api.estimators.glm import GeneralisedModel, glm
from formreg.api.registry import register_estimator
from formreg.estimators.absorbed.glm import AbsorbedGlmEstimator, AbsorbedGlmResult
from formreg.numerics.arrays import Array


class AbsorbedGeneralisedModel(GeneralisedModel, AbsorbedMembers[AbsorbedGlmResult]):
    """A GLM with absorbed effects, from `glm` with a formula such as ``y ~ x | firm``.

    The groups that the effects fit perfectly, such as a firm whose counts are all 0, are dropped.

    Examples
    --------
    >>> data = {"firm": list("aabbcc"), "x": [0, 1, 0, 1, 0, 1], "y": [1, 3, 4, 7, 0, 0]}
    >>> model = glm("y ~ x | firm", data, "poisson")
    >>> model.coef.round(3).to_dict()
    {'x': 0.693}
    >>> model.nobs, model.perfect_row_count
    (4, 2)
    """

    _result: AbsorbedGlmResult

    @property
    def perfect_row_count(self) -> int:
        """The number of rows that were dropped, in groups that the effects fit perfectly."""
        return self._result.row_counts.excluded_count

    def _compute_profile_intervals(self, level: float) -> Array:
        """Return the profile-likelihood limits of each coefficient, shape (coefficients, 2)."""
        return self._result.compute_profile_intervals(level)[
            self._result.coefficient_labels.columns
        ]


register_estimator(glm, AbsorbedGlmEstimator, AbsorbedGeneralisedModel)
