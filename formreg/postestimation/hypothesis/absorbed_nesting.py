"""Nesting between two models, of which one or both have absorbed effects.

A factor's indicators lie in a column space if one random combination of them does, with
probability 1. So the proof takes one column for each absorbed factor, whatever its level count.
"""

from functools import partial

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix, TargetWriter
from formreg.estimators.absorbed.partialling import project_columns
from formreg.estimators.protocols import SupportsWald
from formreg.numerics.absorption.tables import split_levels
from formreg.numerics.arrays import Array, solve_upper
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.postestimation.hypothesis.comparability import FrameMatcher, create_frame_matcher

# A column of the smaller model has no within variation below this fraction of its norm.
_RANK_TOLERANCE = 1e-9


def compute_absorbed_basis(small: SupportsWald, large: SupportsWald) -> Array | str:
    """Compute a basis of the span of `compute_within_coordinates`, or return its label."""
    coordinates = compute_within_coordinates(small, large)
    if isinstance(coordinates, str):
        return coordinates
    scales = small.solution.r_factor.column_norms[small.solution.kept_columns]
    directions, singular_values, _ = np.linalg.svd(coordinates / scales, full_matrices=False)
    return np.asarray(directions[:, singular_values > _RANK_TOLERANCE])


def compute_within_coordinates(small: SupportsWald, large: SupportsWald) -> Array | str:
    """Return the independent columns of `small` in the whitened coordinates of `large`.

    They are taken less the effects that `large` absorbs, and up to a constant. If `small` is not
    nested in `large`, return the label of a term or an absorbed factor that `large` does not span.
    """
    columns = small.solution.kept_columns
    labels = [
        "the intercept" if index < 0 else small.spec.terms[index].label
        for index in small.spec.term_index_by_column[columns]
    ]
    if small.absorbed:
        labels += [f"the effects of {label}" for label in small.absorbed.labels]
    r_factor = _compute_joint_r_factor(small, large, len(labels))
    joint, column_count = (
        LeastSquaresSolution(r_factor, large.spec.resolution),
        large.spec.column_count,
    )
    is_spanned = joint.spans_columns(column_count + np.arange(len(labels)))
    if not is_spanned.all():
        return labels[int(is_spanned.argmin())]
    targets = column_count + np.arange(len(columns))
    coefficients = np.zeros((column_count, len(columns)))
    coefficients[joint.kept_columns] = solve_upper(
        joint.kept_r, joint.rotated_r[: joint.rank, targets]
    )
    constants = r_factor.shift[targets] - small.solution.shift[columns]
    coefficients[: large.spec.constant_column_count] += constants
    return np.asarray(large.solution.rotated_r[: large.solution.rank, :column_count] @ coefficients)


def _compute_joint_r_factor(small: SupportsWald, large: SupportsWald, target_count: int) -> RFactor:
    """Return the unweighted R factor of the within columns of `large`, then those of `small`."""
    sample, small_sample = large.require_sample(), small.require_sample()
    create_writer = partial(
        _create_span_writer, small.without_sample, create_frame_matcher(small_sample)
    )
    spec, extra_columns = large.spec, small_sample.column_names
    if large.absorbed:
        design = large.absorbed.design
        return project_columns(spec, sample, design, create_writer, target_count, extra_columns)[0]
    shift = large.solution.shift
    return sample.map_reduce(
        lambda frame: DesignMatrix(spec, frame, shift).compute_r_factor(
            target_count, create_writer(frame)
        ),
        RFactor.merge_factor,
        extra_columns,
    )


def _create_span_writer(
    small: SupportsWald, match_frame: FrameMatcher, large_frame: ModelFrame
) -> TargetWriter:
    """Return the writer of the independent columns of `small`, and one for each absorbed factor."""
    frame, columns = match_frame(large_frame), small.solution.kept_columns
    matrix, factor_columns = DesignMatrix(small.spec, frame), []
    if small.absorbed:
        design = small.absorbed.design
        weights = np.random.default_rng(0).standard_normal(sum(design.level_counts))
        weights_by_factor = split_levels(weights, design.level_counts)
        codes = design.encode_frame(frame).codes
        factor_columns = list(map(np.take, weights_by_factor, codes, strict=True))

    def write_targets(block: DesignBlock) -> None:
        targets = block.target_columns
        targets[: len(columns)] = matrix.get_block(block.rows).get_dense_columns()[columns]
        for target, values in zip(targets[len(columns) :], factor_columns, strict=True):
            target[:] = values[block.rows]

    return write_targets
