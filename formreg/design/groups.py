"""The levels of a grouping, which is a product of variables, and the level of each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from formreg.data.values import Factor, format_level, take_column_rows
from formreg.design.expressions.operands import ExpressionDataError
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.variable_levels import (
    VariableLevels,
    encode_integers,
    encode_labels,
    merge_levels,
)
from formreg.errors import DataError
from formreg.formula.terms import Term, Variable
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class GroupLevels:
    """The observed combinations of the variables of `term`, sorted with the last varying fastest.

    `level_codes` has shape (variable_count, level_count), and indexes `variable_levels`.
    """

    term: Term
    variable_levels: tuple[VariableLevels, ...]
    level_codes: Array

    def __len__(self) -> int:
        return int(self.level_codes.shape[1])

    @property
    def label(self) -> str:
        """The names of the variables, joined by colons."""
        return ":".join(variable.display_name for variable in self.term.variables)

    @cached_property
    def index(self) -> "pd.Index[Any]":
        """The levels: the values of a single variable, or else labels joined by colons."""
        if len(self.variable_levels) == 1:
            return self.variable_levels[0].index.rename(self.label)
        first, *others = (
            pd.Index(levels.format_labels(), dtype="str").take(codes)
            for levels, codes in zip(self.variable_levels, self.level_codes, strict=True)
        )
        for labels in others:
            first = first + ":" + labels
        return first.rename(self.label)

    def encode_frame(self, frame: ModelFrame) -> Array:
        """Return the level index of each used row of `frame`, or -1: shape (row_count,)."""
        codes, frame_levels = read_grouping_codes(frame, self.term)
        if frame_levels is self:
            return codes
        return self._match_levels(frame_levels, frame).take(codes)

    def list_unseen_labels(self, frame: ModelFrame) -> list[str]:
        """Return the label of each level in the used rows of `frame` that is not a level here."""
        frame_levels = read_grouping_codes(frame, self.term).levels
        is_unseen = self._match_levels(frame_levels, frame) < 0
        return list(map(format_level, frame_levels.index[is_unseen].tolist()))

    def _match_levels(self, other: GroupLevels, frame: ModelFrame) -> Array:
        """Return the index here of each level of `other`, the levels of `frame`, or -1."""
        matched_codes: list[Array] = []
        for variable, levels, other_levels, codes in zip(
            self.term.variables,
            self.variable_levels,
            other.variable_levels,
            other.level_codes,
            strict=True,
        ):
            if frame.frame_spec.context.source is None or levels.kind != other_levels.kind:
                column = frame.group_labels[variable.key]
                is_normalized = isinstance(column, Factor) and column.normalize is not None
                indices = levels.match_new_levels(variable.label, other_levels, is_normalized)
            else:
                indices = levels.find_levels(other_levels)
            matched_codes.append(indices.take(codes))
        if len(matched_codes) == 1:
            return matched_codes[0]
        return self._combination_index.get_indexer(pd.MultiIndex.from_arrays(matched_codes))

    @cached_property
    def _combination_index(self) -> pd.MultiIndex:
        """An index of the columns of `level_codes`."""
        return pd.MultiIndex.from_arrays(list(self.level_codes))


class GroupCodes(NamedTuple):
    """`codes` has shape (row_count,), is read-only, and indexes `levels`."""

    codes: Array
    levels: GroupLevels


def read_grouping_codes(frame: ModelFrame, term: Term) -> GroupCodes:
    """Return the codes of the used rows of `frame`, among the levels of `term` in those rows.

    The variables of `term` must be groupings of the frame.
    """
    cache_key = (read_grouping_codes, term.variables)
    # Frames that differ only in their row selection share one cache.
    row_selection, result = frame.cache.get(cache_key, (None, None))
    if not isinstance(result, GroupCodes) or row_selection is not frame.row_selection:
        if len(term.variables) == 1:
            encoded = [_encode_variable(frame, term.variables[0])]
        else:
            margins = [
                read_grouping_codes(frame, margin)
                for margin in map(Term.from_variables, term.variables)
            ]
            encoded = [(codes, levels.variable_levels[0]) for codes, levels in margins]
        result = _combine_variables(term, encoded)
        result.codes.flags.writeable = False
        frame.cache[cache_key] = (frame.row_selection, result)
    return result


def learn_group_levels(terms: Sequence[Term], sample: Sample) -> list[GroupLevels]:
    """Return the levels of each of `terms` in the used rows of `sample`, in one pass."""
    parts_by_term = sample.map_reduce(partial(_collect_levels, terms), _merge_chunks)
    return list(map(_merge_parts, parts_by_term))


def _encode_variable(frame: ModelFrame, variable: Variable) -> tuple[Array, VariableLevels]:
    """Return the codes and the levels of the grouping `variable` in the used rows of `frame`."""
    column = frame.group_labels[variable.key]
    if frame.row_selection is not None:
        column = take_column_rows(column, frame.row_selection)
    try:
        return encode_labels(column)
    except ExpressionDataError as error:
        raise DataError(variable.format_error(f"in {variable.label}, {error}")) from None


def _combine_variables(term: Term, encoded: Sequence[tuple[Array, VariableLevels]]) -> GroupCodes:
    """Return the codes and levels of `term`, given those of each of its variables."""
    codes, first_levels = encoded[0]
    level_codes = np.arange(len(first_levels))[None]
    for variable_codes, levels in encoded[1:]:
        # Recoding after each variable keeps the product below row_count**2, so it cannot overflow.
        codes, cells = encode_integers(codes * len(levels) + variable_codes)
        outer_codes, inner_codes = np.divmod(cells, len(levels))
        level_codes = np.vstack([level_codes[:, outer_codes], inner_codes])
    return GroupCodes(codes, GroupLevels(term, tuple(entry[1] for entry in encoded), level_codes))


def _collect_levels(terms: Sequence[Term], frame: ModelFrame) -> list[list[GroupLevels]]:
    """Return, for each of `terms`, a list with its levels in `frame`; empty if no row is used."""
    return [[read_grouping_codes(frame, term).levels] if frame.row_count else [] for term in terms]


def _merge_chunks(
    first: list[list[GroupLevels]], second: list[list[GroupLevels]]
) -> list[list[GroupLevels]]:
    """Concatenate two results of `_collect_levels`.

    A list is merged only once its other parts outgrow its first. That bounds the memory by a
    multiple of the level count, and keeps the total work linear in the chunks' level counts.
    """
    return [
        [_merge_parts(parts)] if parts and sum(map(len, parts)) > 2 * len(parts[0]) else parts
        for parts in map(list.__add__, first, second, strict=True)
    ]


def _merge_parts(parts: Sequence[GroupLevels]) -> GroupLevels:
    """Return the union of `parts`, the levels of one grouping in consecutive chunks."""
    if len(parts) == 1:
        return parts[0]
    term, encoded = parts[0].term, []
    for index, variable in enumerate(term.variables):
        part_levels = [part.variable_levels[index] for part in parts]
        code_map, levels = merge_levels(variable.label, part_levels)
        starts = np.cumsum([0, *map(len, part_levels[:-1])])
        codes = [part.level_codes[index] + start for part, start in zip(parts, starts, strict=True)]
        encoded.append((code_map.take(np.concatenate(codes)), levels))
    return _combine_variables(term, encoded).levels
