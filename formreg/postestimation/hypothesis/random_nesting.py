"""Whether one model's random-effect covariances are a special case of another's."""

from typing import NamedTuple

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.random_effects import Grouping
from formreg.errors import ComparisonError, format_list
from formreg.estimators.base import get_capability
from formreg.estimators.mixed.whitening import list_block_slices
from formreg.estimators.protocols import SupportsRandomEffects, SupportsWald
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor
from formreg.postestimation.hypothesis.comparability import map_reduce_frame_pairs

# A column whose residual norm is below this fraction of its norm lies in the span.
_SPAN_TOLERANCE = 1e-11
# The relative rounding error of a basis column. Cancellation amplifies it, as in (x + 1e6) - 1e6.
_ROUNDING_TOLERANCE = 1e-14


class _GroupingComparison(NamedTuple):
    """How one grouping of the reduced model relates to one of the full model.

    `code_ranges` has the least and the greatest code of the full grouping in each level of the
    reduced one. `r` is the R factor of the full grouping's columns followed by the reduced one's,
    which are repeated for each cell, with zeros outside it.
    """

    code_ranges: tuple[Array, Array]
    r: Array

    def merge_comparison(self, other: _GroupingComparison) -> _GroupingComparison:
        """Return the comparison over the rows of both."""
        minima = np.minimum(self.code_ranges[0], other.code_ranges[0])
        maxima = np.maximum(self.code_ranges[1], other.code_ranges[1])
        return _GroupingComparison((minima, maxima), compute_r_factor(np.vstack([self.r, other.r])))


def require_nested_random_effects(reduced: SupportsWald, full: SupportsWald) -> None:
    """Raise ComparisonError unless `full` can reproduce every random term of `reduced`.

    Each block of correlated columns must lie in the span of one block of a grouping that
    partitions the rows in the same way, whatever its name. A block by `g:f` is equivalent to one
    block by `g` for each level of `f`, with zeros in the rows of the other levels.
    """
    reduced_mixed = get_capability(reduced, SupportsRandomEffects)
    if reduced_mixed is None:
        return
    full_mixed = get_capability(full, SupportsRandomEffects)
    for index, grouping in enumerate(reduced_mixed.random_design.groupings):
        uncovered_blocks = list_block_slices(grouping.block_sizes)
        if full_mixed:
            for full_index in range(len(full_mixed.random_design.groupings)):
                covered_blocks = _list_covered_blocks(reduced_mixed, index, full_mixed, full_index)
                uncovered_blocks = [
                    block for block in uncovered_blocks if block not in covered_blocks
                ]
        if uncovered_blocks:
            names = format_list(grouping.column_names[uncovered_blocks[0]])
            raise ComparisonError(
                f"the models are not nested: '{full.spec.formula}' cannot reproduce the random "
                f"effects {names} by {grouping.label} of '{reduced.spec.formula}'. Set them side "
                "by side with fr.compare."
            )


def _list_covered_blocks(
    reduced: SupportsRandomEffects, reduced_index: int, full: SupportsRandomEffects, full_index: int
) -> list[slice]:
    """Return the blocks of one grouping of `reduced` that one grouping of `full` reproduces."""
    grouping = reduced.random_design.groupings[reduced_index]
    full_grouping = full.random_design.groupings[full_index]
    if grouping.level_count < full_grouping.level_count:
        return []
    cell_codes = _encode_cells(grouping, full_grouping)
    cell_count, full_column_count = cell_codes.max() + 1, len(full_grouping.column_names)
    if cell_count > full_column_count:
        return []
    (minima, maxima), r = _compare_groupings(reduced, reduced_index, full, full_index, cell_codes)
    pair_count = len(np.unique(minima * cell_count + cell_codes))
    if not np.array_equal(minima, maxima) or pair_count < grouping.level_count:
        return []
    columns_by_cell = np.hsplit(r[:, full_column_count:], cell_count)
    bases = [r[:, block] for block in list_block_slices(full_grouping.block_sizes)]
    return [
        block
        for block in list_block_slices(grouping.block_sizes)
        if all(
            any(_is_spanned(columns[:, block], basis) for basis in bases)
            for columns in columns_by_cell
        )
    ]


def _encode_cells(grouping: Grouping, full_grouping: Grouping) -> Array:
    """Return a code for each level of `grouping`, from the variables that `full_grouping` lacks.

    The codes are all 0 if `grouping` has no more levels than `full_grouping`.
    """
    levels = grouping.group_levels
    full_keys = {variable.key for variable in full_grouping.group_levels.term.variables}
    is_extra = [variable.key not in full_keys for variable in levels.term.variables]
    if grouping.level_count <= full_grouping.level_count or not any(is_extra):
        return np.zeros(grouping.level_count, np.intp)
    return np.unique(levels.level_codes[is_extra], axis=1, return_inverse=True)[1]


def _compare_groupings(
    reduced: SupportsRandomEffects,
    reduced_index: int,
    full: SupportsRandomEffects,
    full_index: int,
    cell_codes: Array,
) -> _GroupingComparison:
    """Compare a grouping of each model, in one pass over their shared rows."""
    reduced_design, full_design = reduced.random_design, full.random_design
    level_count, cells = len(cell_codes), range(cell_codes.max() + 1)

    def compare_frames(reduced_frame: ModelFrame, full_frame: ModelFrame) -> _GroupingComparison:
        reduced_rows = reduced_design.evaluate_frame(reduced_frame)[reduced_index]
        full_rows = full_design.evaluate_frame(full_frame)[full_index]
        minima, maxima = np.full(level_count, level_count), np.full(level_count, -1)
        np.minimum.at(minima, reduced_rows.codes, full_rows.codes)
        np.maximum.at(maxima, reduced_rows.codes, full_rows.codes)
        row_cells = cell_codes[reduced_rows.codes]
        cell_columns = [reduced_rows.columns * (row_cells == cell) for cell in cells]
        columns = np.vstack([full_rows.columns, *cell_columns])
        return _GroupingComparison((minima, maxima), compute_r_factor(columns.T))

    return map_reduce_frame_pairs(
        reduced.require_sample(),
        full.require_sample(),
        compare_frames,
        _GroupingComparison.merge_comparison,
    )


def _is_spanned(targets: Array, basis: Array) -> bool:
    """Return whether the columns of `basis` span those of `targets`, to within rounding."""
    norms = compute_norms(basis)
    unit_basis = basis / np.where(norms > 0, norms, 1.0)
    coefficients = np.linalg.lstsq(unit_basis, targets)[0]
    residual_norms = compute_norms(targets - unit_basis @ coefficients)
    rounding_bounds = _ROUNDING_TOLERANCE * np.abs(coefficients).sum(axis=0)
    tolerances = _SPAN_TOLERANCE * compute_norms(targets) + rounding_bounds
    return bool((residual_norms <= tolerances).all())
