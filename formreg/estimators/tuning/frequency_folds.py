"""Cross-validation folds of the observations that frequency weights count.

A row of a table of counts has every observation of one outcome in one cell. Holding out whole rows
would remove that outcome from the cell, so each row's frequency is divided among the folds.
"""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from formreg.data.chunk import Chunk
from formreg.design.frame import FREQUENCY_NAME, ModelFrame
from formreg.design.sample import Sample
from formreg.estimators.frequencies import get_frequencies, has_whole_weights
from formreg.estimators.tuning.folds import (
    BLOCK_ROW_COUNT,
    FoldOptions,
    FoldSplitter,
    resolve_fold_count,
)
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class FrequencySplitter(FoldSplitter):
    """The random folds of the table that repeats each row by its frequency, in `row_count` rows."""

    @override
    def count_units(self, frame: ModelFrame) -> int:
        return int(get_frequencies(frame).sum())

    @override
    def select_training_rows(self, fold: int, frame: ModelFrame) -> ModelFrame:
        return _apply_frequencies(frame, get_frequencies(frame) - self._count_held_out(fold, frame))

    @override
    def select_held_out_rows(self, fold: int, frame: ModelFrame) -> ModelFrame:
        return _apply_frequencies(frame, self._count_held_out(fold, frame))

    def build_training_rows(self, fold: int, frame: ModelFrame) -> tuple[Chunk, Variable | None]:
        """Return the rows with observations outside `fold`, and the column that counts those."""
        training = self.select_training_rows(fold, frame)
        frequencies = np.zeros(frame.chunk.table_row_count)
        frequencies[training.table_indices] = get_frequencies(training)
        chunk = frame.chunk.take_rows(training.used_indices)
        weights = training.frame_spec.weights
        return chunk.attach_extra_columns({FREQUENCY_NAME: frequencies}), weights

    def _count_held_out(self, fold: int, frame: ModelFrame) -> Array:
        """Return how many observations of each used row are in `fold`: shape (row_count,)."""
        blocks, stops = np.divmod(get_frequencies(frame).cumsum(), BLOCK_ROW_COUNT)
        # A block permutes a cyclic assignment, so the count before it needs no permutation.
        cumulative = (blocks * BLOCK_ROW_COUNT + self.fold_count - 1 - fold) // self.fold_count
        for block in np.unique(blocks).tolist():
            rows = slice(*np.searchsorted(blocks, [block, block + 1]))
            indices = np.flatnonzero(self._permute_block(block) == fold)
            cumulative[rows] += np.searchsorted(indices, stops[rows])
        return np.asarray(np.diff(cumulative, prepend=0))


def create_model_splitter(
    folds: FoldOptions, sample: Sample, has_frequency_weights: bool
) -> FoldSplitter:
    """Create the splitter of `sample`, which divides whole frequencies unless `folds` has labels.

    Fractional frequencies count no observations, so their rows are held out whole.
    """
    if folds.has_labels or not (has_frequency_weights and has_whole_weights(sample)):
        return folds.create_splitter(sample)
    total = int(get_frequencies(sample.require_frame("dividing weights among folds")).sum())
    fold_count = total if folds.rule == "loo" else resolve_fold_count(folds.rule, total)
    return FrequencySplitter(fold_count, folds.seed, row_count=total)


def _apply_frequencies(frame: ModelFrame, frequencies: Array) -> ModelFrame:
    """Return `frame` with `frequencies` as the weights of its used rows, less the rows with 0."""
    weights = np.zeros(frame.chunk.row_count)
    weights[frame.get_row_indexer()] = frequencies
    rows = frame.used_indices[frequencies > 0]
    return replace(frame, row_selection=rows).replace_weights(weights)
