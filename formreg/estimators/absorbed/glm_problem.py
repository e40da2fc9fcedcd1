"""A GLM with absorbed effects on a sample: its basis, starting values and data passes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add

import numpy as np

from formreg.design.absorbed import AbsorbedDesign
from formreg.design.frame import ModelFrame
from formreg.design.matrix import TargetWriter
from formreg.design.sample import MergeFunction, Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed.glm_rows import AbsorbedGlmRows, WithinBasis
from formreg.estimators.absorbed.partialling import partial_out
from formreg.estimators.absorbed_effects import AbsorbedEffects, WithinRFactor
from formreg.estimators.glm.irls_problem import create_start_error
from formreg.estimators.response import ResponseModel
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.absorption.tables import invert_positive, order_factors
from formreg.numerics.arrays import Array, invert_upper
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.rank import RankTolerance, find_independent_columns

# Newton's method projects the basis again, so the first projection only has to reveal the columns
# that the effects nearly determine.
_INITIAL_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class AbsorbedGlmProblem:
    """The likelihood of the design's `columns` and the absorbed effects.

    `r_factor` and `absorbed` are the least-squares problem of the first IRLS iteration, for all
    columns. They define the basis Q of `glm_rows`. `response` is used only to read the rows.
    """

    response: ResponseModel
    spec: DesignSpec
    sample: Sample
    r_factor: WithinRFactor
    absorbed: AbsorbedEffects
    columns: ColumnIndices

    @classmethod
    def from_sample(
        cls, response: ResponseModel, spec: DesignSpec, sample: Sample
    ) -> AbsorbedGlmProblem:
        """Return the problem of all columns of `spec`."""
        design = AbsorbedDesign.learn_from_sample(spec.formula, sample)
        totals, weights = sample.map_reduce(partial(_sum_responses, response, design), add)
        level_means, mean = totals * invert_positive(weights), totals.sum() / weights.sum()
        create_writer = partial(_create_initial_writer, response, design, level_means, mean)
        r_factor, absorbed = partial_out(
            spec, sample, design, create_writer, tolerance=_INITIAL_TOLERANCE
        )
        return cls(response, spec, sample, r_factor, absorbed, range(spec.column_count))

    def select_columns(self, columns: ColumnIndices) -> AbsorbedGlmProblem:
        """Return the problem of the intercept and the design columns with the indices `columns`."""
        return replace(self, columns=sorted({0, *columns}))

    @cached_property
    def basis(self) -> WithinBasis:
        """The basis of the independent columns, which is orthogonal to the intercept."""
        spec, columns = self.spec, np.array(self.columns)
        tolerance = RankTolerance(self.r_factor, spec.resolution)
        kept, rotated = find_independent_columns(self.r_factor.r, columns, tolerance, columns[:0])
        whitening = np.zeros((spec.column_count, len(kept) - 1))
        whitening[columns[kept]] = invert_upper(rotated[: len(kept), kept])[:, 1:]
        shift, absorbed = self.r_factor.shift[: spec.column_count], self.absorbed
        return WithinBasis(spec, absorbed.design, shift, absorbed.column_effects, whitening)

    @property
    def rank(self) -> int:
        """The number of columns of Q."""
        return int(self.basis.whitening.shape[1])

    @cached_property
    def coordinates(self) -> Array:
        """The projections on Q of the within columns of [X z], shape (rank, column_count + 1)."""
        r = self.r_factor.r
        return np.asarray((r[:, :-1] @ self.basis.whitening).T @ r)

    @cached_property
    def column_means(self) -> Array:
        """The initial weighted means of the within columns of [X z], shape (column_count + 1,)."""
        return np.asarray(self.r_factor.r[0] / self.r_factor.r[0, 0])

    def convert_parameters(self, source: AbsorbedGlmProblem, parameters: Array) -> Array:
        """Return the projection of the `parameters` of `source`, which has other columns."""
        slopes = source.basis.whitening @ parameters[: source.rank]
        return np.concatenate([self.coordinates[:, :-1] @ slopes, parameters[source.rank :]])

    def iter_starts(self) -> Iterator[Array]:
        """Yield the parameters after the first IRLS iteration, then those of a constant mean."""
        first_factor = slice(self.rank, self.rank + self.absorbed.design.level_counts[0])
        parameters = np.concatenate([self.coordinates[:, -1], self.absorbed.response_effects])
        parameters[first_factor] += self.r_factor.shift[-1] + self.column_means[-1]
        yield parameters
        parameters = np.zeros(len(parameters))
        with np.errstate(all="ignore"):
            mean = np.array(self.response.compute_mean_response(self.sample))
            parameters[first_factor] = self.response.link.transform_mean(mean)
        yield parameters

    @cached_property
    def _in_memory_rows(self) -> AbsorbedGlmRows:
        """The rows of an in-memory sample, which are built once for all passes."""
        return AbsorbedGlmRows(self.response, self.basis, self.sample.require_frame(""))

    def map_reduce[Result](
        self, function: Callable[[AbsorbedGlmRows], Result], merge: MergeFunction[Result]
    ) -> Result:
        """Apply `function` to the rows of each frame, and combine the results with `merge`."""
        if self.sample.is_in_memory:
            return function(self._in_memory_rows)
        # The task must not capture `self`, whose sample would be sent to each worker.
        build_rows = partial(AbsorbedGlmRows, self.response, self.basis)
        return self.sample.map_reduce(lambda frame: function(build_rows(frame)), merge)


def _sum_responses(response: ResponseModel, design: AbsorbedDesign, frame: ModelFrame) -> Array:
    """Sum the weighted responses and the weights by level of the largest factor: shape (2, m)."""
    factor = order_factors(design.level_counts)[0]
    codes, level_count = design.encode_frame(frame).codes[factor], design.level_counts[factor]
    observations, rows = response.get_observations(frame), frame.get_row_indexer()
    y, weights = observations.y[rows], observations.weights
    if weights is not None:
        weights = weights[rows]
        y = y * weights
    return np.array([np.bincount(codes, values, level_count) for values in (y, weights)], float)


def _create_initial_writer(
    response: ResponseModel,
    design: AbsorbedDesign,
    level_means: Array,
    overall_mean: float,
    frame: ModelFrame,
) -> TargetWriter:
    """Return the writer of the working response and weights at the initial means.

    A row's initial mean is halfway between its response and its level's mean or, if that is out of
    range, `overall_mean`.
    """
    observations = response.get_observations(frame)
    codes = design.encode_frame(frame).codes[order_factors(design.level_counts)[0]]
    lower, upper = response.family.mean_bounds

    @np.errstate(all="ignore")
    def write_working_response(block: DesignBlock) -> Array:
        rows = frame.get_row_indexer(block.rows)
        y = observations.y[rows]
        mean = (y + level_means.take(codes[block.rows])) / 2
        eta = response.link.transform_mean(mean)
        if not (is_valid := np.isfinite(eta) & (lower < mean) & (mean < upper)).all():
            mean = np.where(is_valid, mean, overall_mean)
            eta = response.link.transform_mean(mean)
        target, weights = response.compute_working_values(y, eta, mean, block.target_columns[0])
        target += eta if frame.offset is None else eta - frame.offset[rows]
        if not np.isfinite(weights @ target):
            raise create_start_error(response)
        return weights if observations.weights is None else weights * observations.weights[rows]

    return write_working_response
