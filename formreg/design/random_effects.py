"""The random-effects design Z, as a level code and a few columns for each grouping."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from formreg.data.metadata import NO_METADATA
from formreg.design.frame import ModelFrame
from formreg.design.groups import GroupLevels, learn_group_levels
from formreg.design.matrix import DesignMatrix
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.formula.formula import Formula
from formreg.formula.right_hand_side import RandomTerm
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array


class GroupingRows(NamedTuple):
    """One grouping's part of Z on the used rows of a frame. Neither array may be modified.

    `codes` has shape (row_count,): each row's level index, or -1 for a level that the fit did not
    see. `columns` has shape (column_count, row_count).
    """

    codes: Array
    columns: Array


@dataclass(frozen=True, eq=False)
class Grouping:
    """One grouping factor, with the columns of all its `terms` side by side.

    `term_specs` has the design of each term's effects, which are coded as in a fixed formula.
    """

    terms: tuple[RandomTerm, ...]
    term_specs: tuple[DesignSpec, ...]
    group_levels: GroupLevels

    @property
    def label(self) -> str:
        """The grouping's name, such as "Subject" or "a:b"."""
        return self.group_levels.label

    @property
    def levels(self) -> "pd.Index[Any]":
        """The sorted levels. Those of an interaction are labels joined by colons."""
        return self.group_levels.index

    @property
    def level_count(self) -> int:
        """The number of levels that occur in the used rows."""
        return len(self.group_levels)

    @property
    def column_names(self) -> list[str]:
        """The name of each random-effect column."""
        return [name for spec in self.term_specs for name in spec.column_names]

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The sizes of the consecutive blocks of correlated columns; `||` gives blocks of 1."""
        sizes: list[int] = []
        for term, spec in zip(self.terms, self.term_specs, strict=True):
            sizes += [spec.column_count] if term.is_correlated else [1] * spec.column_count
        return tuple(sizes)

    def build_columns(self, frame: ModelFrame) -> Array:
        """Return the random-effect columns on `frame`, of shape (column_count, row_count)."""
        blocks = [DesignMatrix.build_transposed(spec, frame) for spec in self.term_specs]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


@dataclass(frozen=True, eq=False)
class RandomDesign:
    """The groupings of a formula's random terms, in formula order. It holds no rows."""

    groupings: tuple[Grouping, ...]

    @classmethod
    def learn_from_sample(cls, formula: Formula, sample: Sample) -> RandomDesign:
        """Return the design of the random terms of `formula`, with the levels in `sample`."""
        terms_by_grouping = split_by_grouping(formula)
        all_levels = learn_group_levels([terms[0].grouping for terms in terms_by_grouping], sample)
        return cls(
            tuple(
                Grouping(terms, tuple(_learn_term_spec(term, sample) for term in terms), levels)
                for terms, levels in zip(terms_by_grouping, all_levels, strict=True)
            )
        )

    @property
    def random_terms(self) -> tuple[RandomTerm, ...]:
        """The terms of all groupings."""
        return tuple(term for grouping in self.groupings for term in grouping.terms)

    def evaluate_frame(self, frame: ModelFrame) -> list[GroupingRows]:
        """Return each grouping's codes and columns on `frame`, of training rows or new data."""
        return [
            GroupingRows(grouping.group_levels.encode_frame(frame), grouping.build_columns(frame))
            for grouping in self.groupings
        ]

    def rebind(self, env: Mapping[str, Any]) -> RandomDesign:
        """Return this design with `env`, which has only the entries that a pickle needs."""
        groupings = []
        for grouping in self.groupings:
            term_specs = tuple(replace(spec, env=env) for spec in grouping.term_specs)
            groupings.append(replace(grouping, term_specs=term_specs))
        return RandomDesign(tuple(groupings))


def split_by_grouping(formula: Formula) -> list[tuple[RandomTerm, ...]]:
    """Return the random terms of `formula` for each distinct grouping, in formula order."""
    terms_by_grouping: dict[Term, list[RandomTerm]] = {}
    for term in formula.random_terms:
        terms_by_grouping.setdefault(term.grouping, []).append(term)
    return list(map(tuple, terms_by_grouping.values()))


def _learn_term_spec(term: RandomTerm, sample: Sample) -> DesignSpec:
    """Return the design of the effects of `term`. The fixed design has the source's metadata."""
    spec = DesignSpec.learn_from_sample(Formula.from_parts(None, term.effects), sample)
    return replace(spec, source_metadata=NO_METADATA)
