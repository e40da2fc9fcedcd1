"""The levels of a model's absorbed factors, and a design matrix with their effects removed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from formreg.design.expressions.evaluation import VariableEvaluator
from formreg.design.frame import ModelFrame
from formreg.design.groups import GroupLevels, learn_group_levels
from formreg.design.matrix import DesignMatrix
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.design.variable_levels import VariableLevels
from formreg.errors import DataError, format_list
from formreg.formula.formula import Formula
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
lazy from formreg.numerics.absorption.indicators import LevelIndicators

_MAX_LISTED_LEVELS = 5


@dataclass(frozen=True, eq=False)
class AbsorbedDesign:
    """The `levels` of each absorbed factor, in formula order."""

    levels: tuple[GroupLevels, ...]

    @classmethod
    def learn_from_sample(cls, formula: Formula, sample: Sample) -> AbsorbedDesign:
        """Return the levels that the absorbed factors of `formula` have in `sample`."""
        design = cls(tuple(learn_group_levels(formula.absorbed_terms, sample)))
        for levels in design.levels:
            for variable, entry in zip(levels.term.variables, levels.variable_levels, strict=True):
                _check_integer_levels(variable, entry, sample)
        return design

    @cached_property
    def level_counts(self) -> tuple[int, ...]:
        """The number of levels of each factor."""
        return tuple(map(len, self.levels))

    def encode_frame(self, frame: ModelFrame) -> LevelIndicators:
        """Return the indicators of the used rows of `frame`; raise DataError for a new level."""
        codes = tuple(levels.encode_frame(frame) for levels in self.levels)
        for levels, factor_codes in zip(self.levels, codes, strict=True):
            if factor_codes.min(initial=0) < 0:
                labels = format_list(levels.list_unseen_labels(frame), _MAX_LISTED_LEVELS)
                message = (
                    f"the absorbed factor {levels.label} has {labels}, which the model was not "
                    "fitted to, so it has no effect for those rows. Leave them out."
                )
                raise DataError(levels.term.variables[0].format_error(message))
        return LevelIndicators(codes, self.level_counts)

    def find_unseen_level_rows(self, frame: ModelFrame) -> tuple[Array, list[str]]:
        """Return a mask of the used rows of `frame` that have a new level, and those levels."""
        mask, descriptions = np.zeros(frame.row_count, dtype=bool), []
        for levels in self.levels:
            if (is_unseen := levels.encode_frame(frame) < 0).any():
                mask |= is_unseen
                labels = levels.list_unseen_labels(frame)
                descriptions += [f"{levels.label} = {label}" for label in labels]
        return mask, descriptions


class WithinMatrix(DesignMatrix):
    """The dense matrix X - shift - D @ column_effects, where D is `indicators`.

    `column_effects` has shape (total level count, column_count).
    """

    def __init__(
        self,
        spec: DesignSpec,
        frame: ModelFrame,
        shift: Array,
        indicators: LevelIndicators,
        column_effects: Array,
    ) -> None:
        super().__init__(spec, frame, shift, force_dense=True)
        self.indicators = indicators
        self._column_effects = column_effects

    def get_block(self, rows: slice, target_count: int = 0, writable: bool = False) -> DesignBlock:
        """Return the block of `rows`, with `target_count` uninitialized target columns."""
        block = super().get_block(rows, target_count, writable=True)
        self.indicators.select_rows(rows).subtract_effects(block.dense.T, self._column_effects)
        return block


def _check_integer_levels(variable: Variable, levels: VariableLevels, sample: Sample) -> None:
    """Raise DataError if `variable` is numeric and has a level that is not an integer."""
    numbers = levels.values
    if levels.kind == "text":
        # A file's numeric column keeps its text. The first label rules out most other text.
        if np.isnan(_parse_labels(numbers[:1])).all():
            return
        numbers = _parse_labels(numbers)
    elif levels.kind != "numbers" or numbers.dtype.kind != "f":
        return
    fractions = numbers[numbers % 1 > 0]
    if not fractions.size:
        return
    schema_chunk, context = sample.source.get_schema_chunk(), sample.frame_spec.context
    if isinstance(VariableEvaluator(variable, schema_chunk, context).evaluate_column(), np.ndarray):
        name = variable.label
        message = (
            f"{name} is absorbed, but has non-integer values such as {fractions[0]:g}. To give "
            f"each value its own effect, write C({name}). For an instrument, write "
            f"y ~ x | endogenous ~ {name}."
        )
        raise DataError(variable.format_error(message))


def _parse_labels(labels: Array) -> Array:
    """Return the number that each of `labels` spells, with either decimal mark, or NaN."""
    texts = pd.Series(labels, dtype="str").str.replace(",", ".")
    return np.asarray(pd.to_numeric(texts, errors="coerce"), dtype=np.float64)
