"""One level of a categorical response, viewed as a binary response for plots."""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy import special

from formreg.data.values import format_level
from formreg.design.frame import ModelFrame
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsCategories, SupportsResponses
from formreg.estimators.response import Observations, ResponseModel
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class LevelResult(FitResult):
    """The probability that `parent` gives its outcome number `index`, on the logit scale.

    It is no separate fit, so its summary and its saved form are those of `parent`.
    """

    parent: SupportsCategories
    index: int

    @classmethod
    def from_parent(cls, parent: SupportsCategories, index: int) -> LevelResult:
        """Return the view of the outcome number `index`."""
        event = format_level(parent.outcomes[index])
        response = replace(ResponseModel.from_names("binomial", "logit"), event=event)
        return cls(
            parent.spec,
            parent.row_counts,
            parent.column_kinds,
            parent.sample,
            parent,
            index,
            response=response,
        )

    @property
    def estimator_name(self) -> str:
        """The name of the function that fitted `parent`."""
        return self.parent.estimator_name

    @property
    def deviance(self) -> float:
        """The binomial deviance of this level against the others."""
        return self.compute_deviance(self.require_sample())

    def _convert_to_logits(self, link_values: Array) -> Array:
        """Return the level's log odds, given the linear predictors of `parent`."""
        return np.asarray(special.logit(self.parent.invert_link(link_values)[self.index]))

    def predict_link(self, frame: ModelFrame) -> Array:
        """Return the level's log odds in the used rows of `frame`."""
        return self._convert_to_logits(self.parent.predict_link(frame))

    def predict_from_design(self, design: Array) -> Array:
        """Return the level's log odds, without offsets, for `design`."""
        return self._convert_to_logits(self.parent.predict_from_design(design))

    def get_observations(self, frame: ModelFrame) -> Observations:
        """Return the level's indicator and the frequencies."""
        observations = self.parent.get_observations(frame)
        return replace(observations, y=(observations.y == self.index).astype(float))

    def format_summary_lines(self) -> list[str]:
        """Return the lines of `parent`."""
        return self.parent.format_summary_lines()

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the statistics of `parent`."""
        return self.parent.get_fit_statistics()

    def serialize(self) -> dict[str, object]:
        """Return the fields of `parent`."""
        return self.parent.serialize()


def split_by_outcome(result: FitResult) -> dict[str, FitResult]:
    """Return a result with one outcome for each response or level; none if `result` has one."""
    if multivariate := get_capability(result, SupportsResponses):
        return dict(
            zip(map(str, multivariate.outcomes), multivariate.response_results, strict=True)
        )
    if categorical := get_capability(result, SupportsCategories):
        return {
            format_level(outcome): LevelResult.from_parent(categorical, index)
            for index, outcome in enumerate(categorical.outcomes)
        }
    return {}
