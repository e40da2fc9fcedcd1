"""Removal of the groups that a GLM's absorbed effects fit perfectly.

If every response of a level is at the same end of the mean's range, and the link maps that end to
infinity, the level's effect has no finite estimate and its rows carry no information on the slopes.
"""

from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from formreg.design.absorbed import AbsorbedDesign
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.errors import DataError
from formreg.estimators.response import ResponseModel
from formreg.formula.formula import Formula
from formreg.numerics.absorption.singletons import Singletons
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class _LevelExclusion:
    """Excludes the rows with a level that is marked in `is_excluded`, or is not in `design`."""

    design: AbsorbedDesign
    is_excluded: Array

    def __call__(self, frame: ModelFrame) -> Array:
        """Return a mask over the used rows of `frame`."""
        mask, start = np.zeros(frame.row_count, dtype=bool), 0
        for levels in self.design.levels:
            # The code of an unseen level is -1, which selects the appended entry.
            is_excluded = np.append(self.is_excluded[start : start + len(levels)], True)
            mask |= is_excluded[levels.encode_frame(frame)]
            start += len(levels)
        return mask


def list_limiting_means(response: ResponseModel) -> list[float]:
    """Return the possible responses that a mean reaches only at an infinite linear predictor."""
    if not response.family.is_discrete:
        return []
    bounds = zip(
        response.family.mean_bounds, response.predictor_bounds or (-np.inf, np.inf), strict=True
    )
    return [mean for mean, predictor in bounds if np.isfinite(mean) and np.isinf(predictor)]


def exclude_perfect_groups(response: ResponseModel, formula: Formula, sample: Sample) -> Sample:
    """Return `sample` after repeated removal of the levels that are fitted perfectly."""
    if not (means := list_limiting_means(response)):
        return sample
    design = AbsorbedDesign.learn_from_sample(formula, sample)
    is_excluded = np.zeros(sum(design.level_counts), dtype=bool)
    while True:
        count_rows = partial(_count_other_responses, response, means, design, is_excluded)
        is_perfect = (sample.map_reduce(count_rows, add) == 0).any(axis=0)
        if is_perfect.all():
            values = " or ".join(f"all {mean:g}" for mean in means)
            labels = " and ".join(levels.label for levels in design.levels)
            raise DataError(
                f"no rows are left to fit: the effects of {labels} fit every row perfectly, since "
                f"the responses of each level are {values}. Absorb fewer or coarser factors."
            )
        has_changed = not np.array_equal(is_perfect, is_excluded)
        is_excluded = is_perfect
        # Removing rows at the only limiting mean cannot make another level perfect.
        if not has_changed or len(means) == 1 or len(design.levels) == 1:
            break
    if not is_excluded.any():
        return sample
    frame_spec = replace(sample.frame_spec, find_excluded_rows=_LevelExclusion(design, is_excluded))
    if not sample.is_in_memory:
        return Sample(sample.source, frame_spec)
    frame = replace(sample.require_frame(""), frame_spec=frame_spec)
    return Sample.wrap_frame(frame.exclude_rows())


def extend_singletons(
    response: ResponseModel,
    design: AbsorbedDesign,
    sample: Sample,
    row_count: int,
    singletons: Singletons,
) -> Singletons:
    """Return `singletons` after repeated removal of both perfectly fitted levels and singletons.

    If a level's only positive count is a singleton of another factor, its other rows are fitted
    perfectly. Their scores are zero, like those of singletons. `sample` has `row_count` rows.
    """
    means, factor_count = list_limiting_means(response), len(design.levels)
    if not (means and singletons.row_count and factor_count > 1):
        return singletons
    is_removed = singletons.is_removed
    while True:
        # Every response differs from NaN, so the last counts are those of all remaining rows.
        count_rows = partial(_count_other_responses, response, [*means, np.nan], design, is_removed)
        counts = sample.map_reduce(count_rows, add)
        is_uninformative = (counts == 0).any(axis=0) | (counts[-1] == 1)
        if not counts[-1, is_uninformative].any():
            remaining_count = int(counts[-1].sum()) // factor_count
            return Singletons(is_uninformative, row_count - remaining_count)
        is_removed = is_uninformative


def _count_other_responses(
    response: ResponseModel,
    means: list[float],
    design: AbsorbedDesign,
    is_excluded: Array,
    frame: ModelFrame,
) -> Array:
    """Count each level's remaining rows whose response is not each of `means`: shape (k, L)."""
    indicators = design.encode_frame(frame)
    y = response.get_observations(frame).y[frame.get_row_indexer()]
    is_remaining = ~indicators.find_rows(is_excluded) if is_excluded.any() else True
    return np.array([indicators.sum_by_level((y != mean) & is_remaining) for mean in means])
