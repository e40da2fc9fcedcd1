"""Checks that two fits use the same observations, and that one is nested in the other."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import or_

import numpy as np

from formreg.data.values import Factor, MatrixColumn
from formreg.design.frame import ModelFrame, build_model_frame
from formreg.design.matrix import DesignMatrix
from formreg.design.sample import MergeFunction, Sample
from formreg.design.spec import DesignSpec
from formreg.errors import ComparisonError, format_list
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.protocols import SupportsSumsOfSquares, SupportsWald
from formreg.numerics.arrays import Array, solve_upper
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor

type FrameMatcher = Callable[[ModelFrame], ModelFrame]

_SAMPLE_ASPECTS = ("rows", "response", "weights", "offset")
# Two spellings of one response, weight or offset can differ in their last few bits.
_VALUE_TOLERANCE = 1e-14
# The rounding error allowed between two computations of the cross-products of unit columns.
_CROSS_PRODUCT_TOLERANCE = 1e-11


def describe_sample_mismatch(
    first: FitResult, second: FitResult, aspects: Sequence[str] = _SAMPLE_ASPECTS
) -> str | None:
    """Return a sentence on the first of `aspects` in which the two samples differ, or None.

    The aspects are "rows", "response", "weights" and "offset".
    """
    first_sample = first.require_sample("a comparison")
    second_sample = second.require_sample("a comparison")
    if first_sample is second_sample:
        return None
    if first.nobs != second.nobs:
        variables = sorted(
            set(first.row_counts.missing_by_variable) ^ set(second.row_counts.missing_by_variable)
        )
        cause = f", because of missing values in {format_list(variables)}" if variables else ""
        return f"they were fitted to different rows ({first.nobs:,} and {second.nobs:,}){cause}."
    is_in_memory = first_sample.is_in_memory and second_sample.is_in_memory
    if not is_in_memory and first_sample.source.identity != second_sample.source.identity:
        return "their rows come from different sources, which cannot be matched chunk by chunk."
    mismatches = map_reduce_frame_pairs(first_sample, second_sample, _find_frame_mismatches, or_)
    mismatches = mismatches.intersection(aspects)
    if "rows" in mismatches:
        return "they were fitted to different rows, although the row counts are equal."
    if "response" in mismatches:
        first_response, second_response = first.spec.formula.response, second.spec.formula.response
        assert first_response is not None and second_response is not None
        if first_response == second_response:
            return (
                f"the values of the response {first_response.label} differ, so the rows or the "
                "data are not the same."
            )
        return (
            f"the response is {first_response.label} in one and {second_response.label} in the "
            "other."
        )
    for aspect in ("weights", "offset"):
        if aspect in mismatches:
            return f"they differ in their {aspect}."
    return None


def align_frame_rows(first: ModelFrame, second: ModelFrame) -> ModelFrame:
    """Return `second`, in the row order of `first` if both have the same unique index labels."""
    first_index, second_index = first.index, second.index
    if (
        len(first_index) != len(second_index)
        or first_index.equals(second_index)
        or not (first_index.is_unique and second_index.is_unique)
    ):
        return second
    order = second_index.get_indexer(first_index)
    if (order < 0).any():
        return second
    return replace(second, row_selection=second.used_indices[order])


def create_frame_matcher(sample: Sample) -> FrameMatcher:
    """Return the function that gives the frame of `sample` on the rows of another sample's."""
    if sample.is_in_memory:
        return partial(align_frame_rows, second=sample.require_frame(""))
    frame_spec = sample.worker_frame_spec
    return lambda frame: build_model_frame(frame_spec, frame.chunk)


def map_reduce_frame_pairs[Result](
    first: Sample,
    second: Sample,
    function: Callable[[ModelFrame, ModelFrame], Result],
    merge: MergeFunction[Result],
) -> Result:
    """Apply `function` to the two samples' frames of each chunk, and `merge` the results."""
    match_frame = create_frame_matcher(second)
    return first.map_reduce(
        lambda frame: function(frame, match_frame(frame)), merge, second.column_names
    )


def _get_response_values(frame: ModelFrame) -> Array:
    """Return the response for each row of the chunk: numbers, or the labels of a factor."""
    assert frame.frame_spec.response is not None
    response = frame.values[frame.frame_spec.response.key]
    if isinstance(response, Factor):
        if response.values == [False, True]:
            return response.codes
        return response.map_levels(np.array(response.labels, object), None)
    return response.columns.T if isinstance(response, MatrixColumn) else response


def _find_frame_mismatches(first: ModelFrame, second: ModelFrame) -> set[str]:
    """Return the members of `_SAMPLE_ASPECTS` in which `first` and `second` differ."""

    def are_equal(first_values: Array | None, second_values: Array | None, default: float) -> bool:
        """Compare two columns over the rows used. An absent column equals `default`."""
        left = default if first_values is None else first_values[first.get_row_indexer()]
        right = default if second_values is None else second_values[second.get_row_indexer()]
        if np.ndim(left) and np.ndim(right) and np.shape(left) != np.shape(right):
            return False
        if bool(np.all(left == right)):
            return True
        is_float = np.result_type(left, right).kind == "f"
        return is_float and np.allclose(left, right, rtol=_VALUE_TOLERANCE, atol=0)

    if first.row_count != second.row_count:
        return {"rows"}
    has_same_rows = first.index.equals(second.index)
    if has_same_rows and not first.index.is_unique and first.chunk.index.equals(second.chunk.index):
        has_same_rows = np.array_equal(first.used_indices, second.used_indices)
    is_equal_by_aspect = {
        "rows": has_same_rows,
        "response": are_equal(_get_response_values(first), _get_response_values(second), 0.0),
        "weights": are_equal(first.weights, second.weights, 1.0),
        "offset": are_equal(first.offset, second.offset, 0.0),
    }
    return {aspect for aspect, is_equal in is_equal_by_aspect.items() if not is_equal}


def refit_on_common_rows(fits: Sequence[SupportsWald]) -> list[SupportsWald]:
    """Refit each of `fits`, with its covariance options, to the rows that all of them use."""
    samples = [fit.require_sample("a comparison") for fit in fits]
    if all(sample.is_in_memory for sample in samples):
        row_indices = _find_common_row_indices([sample.require_frame("") for sample in samples])
        samples = list(map(Sample.select_rows, samples, row_indices, strict=True))
    else:
        frame_specs = [sample.frame_spec for sample in samples]
        variables = [variable for spec in frame_specs for variable in spec.list_value_variables()]
        groupings = [variable for spec in frame_specs for variable in spec.groupings]
        samples = [sample.include_variables(variables, groupings) for sample in samples]
    return [
        apply_robust_covariance(
            fit.refit(DesignSpec.learn_from_sample(fit.spec.formula, sample, fit.spec), sample),
            fit.covariance_options,
        )
        for fit, sample in zip(fits, samples, strict=True)
    ]


def _find_common_row_indices(frames: list[ModelFrame]) -> list[Array]:
    """Return, for each of `frames`, the indices in its chunk of the rows that all frames use."""
    if all(frame.chunk.index.equals(frames[0].chunk.index) for frame in frames):
        use_counts = np.bincount(np.concatenate([frame.used_indices for frame in frames]))
        row_indices = [np.flatnonzero(use_counts == len(frames))] * len(frames)
    elif all(frame.index.is_unique for frame in frames):
        labels = frames[0].index
        for frame in frames[1:]:
            labels = labels.intersection(frame.index, sort=False)
        row_indices = [frame.used_indices[frame.index.get_indexer(labels)] for frame in frames]
    else:
        raise ComparisonError(
            "the models' rows cannot be matched, because index labels repeat. Give the data a "
            "unique index."
        )
    if not len(row_indices[0]):
        raise ComparisonError("the models have no rows in common.")
    return row_indices


def compute_nested_basis(small: SupportsWald, large: SupportsWald) -> Array | str:
    """Compute a basis of the column space of `small` in the whitened coordinates of `large`.

    Its shape is the two designs' ranks. If `small` is not nested in `large`, return the
    label of a term that lies outside the column space of `large`.
    """
    solution, small_columns = large.solution, small.solution.kept_columns
    shared_columns = _find_shared_columns(small, large)
    if shared_columns is not None:
        return solution.rotated_r[: large.solution.rank, shared_columns[small_columns]]
    r_factor = map_reduce_frame_pairs(
        large.require_sample(),
        small.require_sample(),
        partial(_compute_joint_r_factor, large.spec, solution.shift, small.spec, small_columns),
        RFactor.merge_factor,
    )
    if small.solution.rank == 0:
        return np.zeros((large.solution.rank, 0))
    joint = LeastSquaresSolution(r_factor, large.spec.resolution)
    target_columns = large.spec.column_count + np.arange(small.solution.rank)
    outside_columns = small_columns[~joint.spans_columns(target_columns)]
    if outside_columns.size:
        term_index = small.spec.term_index_by_column[outside_columns[0]]
        return "the intercept" if term_index < 0 else small.spec.terms[term_index].label
    coefficients = np.zeros((large.spec.column_count, small.solution.rank))
    coefficients[joint.kept_columns] = solve_upper(
        joint.kept_r, joint.rotated_r[: joint.rank, target_columns]
    )
    coefficients[: large.spec.constant_column_count] += r_factor.shift[target_columns]
    return np.asarray(
        solution.rotated_r[: large.solution.rank, : large.spec.column_count] @ coefficients
    )


def _find_shared_columns(small: SupportsWald, large: SupportsWald) -> Array | None:
    """Return the index in `large` of each column of `small`, without a pass over the data.

    Return None unless the columns have the same names and the same cross-products.
    """
    if not all(
        get_capability(fit, SupportsSumsOfSquares) and fit.spec.formula.rhs.intercept
        for fit in (small, large)
    ):
        return None
    index_by_name = {name: index for index, name in enumerate(large.spec.column_names)}
    if not all(name in index_by_name for name in small.spec.column_names):
        return None
    response_column = large.spec.column_count
    columns = np.array(
        [*(index_by_name[name] for name in small.spec.column_names), response_column]
    )
    small_factor, large_factor = small.solution.r_factor, large.solution.r_factor
    subset_factor = RFactor(large_factor.r[:, columns], large_factor.shift[columns], 1)
    subset_factor = subset_factor.apply_shift(small_factor.shift)
    scales = np.where(small_factor.column_norms > 0, small_factor.column_norms, 1.0)
    small_r, subset_r = small_factor.r / scales, subset_factor.r / scales
    max_difference = np.abs(small_r.T @ small_r - subset_r.T @ subset_r).max()
    return columns[:-1] if max_difference < _CROSS_PRODUCT_TOLERANCE else None


def _compute_joint_r_factor(
    large_spec: DesignSpec,
    shift: Array,
    small_spec: DesignSpec,
    small_columns: Array,
    large_frame: ModelFrame,
    small_frame: ModelFrame,
) -> RFactor:
    """Compute the R factor of the large design followed by `small_columns` of the small design."""
    small_matrix = DesignMatrix(small_spec, small_frame)

    def write_targets(block: DesignBlock) -> None:
        small_block = small_matrix.get_block(block.rows)
        block.target_columns[:] = small_block.get_dense_columns()[small_columns]

    large_matrix = DesignMatrix(large_spec, large_frame, shift)
    return large_matrix.compute_r_factor(len(small_columns), write_targets)
