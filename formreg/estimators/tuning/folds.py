"""Assignment of rows to cross-validation folds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from operator import or_
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from formreg.data.chunk import Chunk, convert_to_array
from formreg.data.stores import copy_array
from formreg.design.frame import ModelFrame
from formreg.design.row_options import resolve_row_option
from formreg.design.sample import Sample
from formreg.design.variable_levels import encode_integers
from formreg.errors import DataError, OptionError, check_count
from formreg.estimators.covariance.clusters import read_group_codes
from formreg.estimators.submodels import FoldFilters
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array

# A fold count, "loo", a column name, one label per row, or None for the default count.
type FoldsArgument = int | str | ArrayLike | None

_DEFAULT_FOLD_COUNT = 10
# Random folds are permuted in blocks of this many used rows, which bounds the memory of a stream.
BLOCK_ROW_COUNT = 2**20


@dataclass(frozen=True, eq=False)
class FoldOptions:
    """The validated `folds=` (as `rule`) and `seed=` arguments."""

    # The `rule` of a saved model that was fitted with one label per row.
    OMITTED_LABELS: ClassVar = "(omitted labels)"

    rule: FoldsArgument = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        labels = self._labels
        if labels is None:
            if not isinstance(self.rule, str | None):
                check_count("folds", self.rule, 2)
        elif np.ndim(labels) > 1:
            raise OptionError(
                f"folds has {np.ndim(labels)} dimensions. Pass one label for each row."
            )
        else:
            object.__setattr__(self, "rule", copy_array(convert_to_array("folds", labels)))

    @property
    def _labels(self) -> ArrayLike | None:
        """The `rule` if it is an array of labels, and otherwise None."""
        return self.rule if self.rule is not None and np.ndim(self.rule) > 0 else None

    @property
    def has_labels(self) -> bool:
        """Whether an array or a column gives the fold of each row."""
        return self._labels is not None or (isinstance(self.rule, str) and self.rule != "loo")

    def expand_labels_to_table(self, sample: Sample) -> FoldOptions:
        """Return options with a label for each row of the table that `sample` was drawn from.

        Any subset of the sample's rows then keeps its labels. Unused rows get the label -1.
        """
        if self._labels is None:
            return self
        frame = sample.require_frame("a fold label for each row")
        labels = np.full(frame.chunk.table_row_count, -1)
        labels[frame.table_indices] = _create_array_splitter(frame, self._labels).fold_indices
        return FoldOptions(labels, self.seed)

    def drop_labels(self) -> FoldOptions:
        """Return the options as a saved model stores them, without per-row labels."""
        return self if self._labels is None else FoldOptions(self.OMITTED_LABELS, self.seed)

    def create_splitter(self, sample: Sample) -> FoldSplitter:
        """Create the splitter for the rows of `sample`.

        In-memory rows are assigned to folds once. Streamed rows are assigned on every pass.
        """
        splitter = self._resolve_rule(sample)
        if not sample.is_in_memory:
            return splitter
        return replace(splitter, fold_indices=splitter.assign_folds(sample.require_frame("")))

    def _resolve_rule(self, sample: Sample) -> FoldSplitter:
        """Return the kind of splitter that `rule` specifies for `sample`."""
        rule = self.rule
        if sample.is_in_memory and (splitter := self._split_copies(sample.require_frame(""))):
            return splitter
        if self._labels is not None:
            frame = sample.require_frame("a fold label for each row")
            return _create_array_splitter(frame, self._labels)
        if rule == self.OMITTED_LABELS:
            raise DataError(
                "this refit needs the fold labels, which a saved model does not store. Pass folds= "
                "to update(), or run step() again."
            )
        if rule == "loo":
            row_count = sample.require_frame("leave-one-out").row_count
            return FoldSplitter(row_count, fold_indices=np.arange(row_count))
        if isinstance(rule, str):
            variable = resolve_row_option(sample.source, "folds", rule)[1]
            return _create_column_splitter(sample, variable)
        return _create_random_splitter(sample, rule, self.seed)

    def _split_copies(self, frame: ModelFrame) -> FoldSplitter | None:
        """Return a splitter that keeps the copies of a row in one fold, for a bootstrap sample.

        Labels must cover the table. Return None if `frame` is not such a sample, or if `rule` names
        a column, whose values the copies share.
        """
        rule = self.rule
        if frame.original_rows is None or (isinstance(rule, str) and rule != "loo"):
            return None
        if self._labels is not None:
            codes, labels = encode_integers(np.asarray(self._labels)[frame.table_indices])
            return FoldSplitter(len(labels), fold_indices=codes)
        codes, rows = encode_integers(frame.original_rows[frame.get_row_indexer()])
        fold_count = len(rows) if rule == "loo" else int(np.asarray(rule or _DEFAULT_FOLD_COUNT))
        fold_count = min(fold_count, len(rows))
        folds = np.random.default_rng(self.seed).permutation(np.arange(len(rows)) % fold_count)
        return FoldSplitter(fold_count, fold_indices=folds[codes])


@dataclass(frozen=True, eq=False)
class FoldSplitter:
    """An assignment of each used row of a frame to a fold, numbered from 0.

    The fold comes from `fold_indices` if that is set, otherwise from the index of the row's value
    of `variable` in `labels`, and otherwise from a random permutation.
    """

    fold_count: int
    seed: int = 0
    fold_indices: Array | None = None
    variable: Variable | None = None
    labels: tuple[str, ...] = ()
    # For random folds: the number of used rows in total, and before each chunk.
    row_count: int = 0
    row_offset_by_chunk: Mapping[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.fold_count < 2:
            raise OptionError(
                f"folds assigns the rows to {self.fold_count} fold, but cross-validation needs at "
                "least two. Tuning within cross_validate on the same labels needs three or more."
            )

    @property
    def column_names(self) -> list[str]:
        """The data columns that a pass must read to assign folds."""
        return list(self.variable.iterate_names()) if self.variable else []

    def count_units(self, frame: ModelFrame) -> int:
        """Return how many of the units that are assigned to folds `frame` uses: here, its rows."""
        return frame.row_count

    def assign_folds(self, frame: ModelFrame) -> Array:
        """Return the fold index of each used row of `frame`, with shape (row_count,)."""
        if self.fold_indices is not None:
            return self.fold_indices
        if self.variable is not None:
            codes, factor = read_group_codes(frame, self.variable, "folds")
            fold_by_label = {label: fold for fold, label in enumerate(self.labels)}
            fold_by_code = [fold_by_label.get(label, -1) for label in factor.labels]
            return np.array(fold_by_code, np.intp)[codes]
        if frame.row_count == 0:
            return np.arange(0)
        start = self.row_offset_by_chunk[frame.chunk.sequence_number]
        last_block = (start + frame.row_count - 1) // BLOCK_ROW_COUNT
        blocks = range(start // BLOCK_ROW_COUNT, last_block + 1)
        folds = np.concatenate([self._permute_block(block) for block in blocks])
        return folds[start % BLOCK_ROW_COUNT :][: frame.row_count]

    def _permute_block(self, block_index: int) -> Array:
        """Return random folds for one fixed range of used rows, independent of the chunking."""
        start = block_index * BLOCK_ROW_COUNT
        folds = np.arange(start, min(start + BLOCK_ROW_COUNT, self.row_count)) % self.fold_count
        return np.random.default_rng([self.seed, block_index]).permutation(folds)

    def select_training_rows(self, fold: int, frame: ModelFrame) -> ModelFrame:
        """Return `frame` restricted to the rows outside `fold`."""
        return replace(frame, row_selection=frame.used_indices[self.assign_folds(frame) != fold])

    def select_held_out_rows(self, fold: int, frame: ModelFrame) -> ModelFrame:
        """Return `frame` restricted to the rows in `fold`."""
        return replace(frame, row_selection=frame.used_indices[self.assign_folds(frame) == fold])

    def get_training_mask(self, folds: Array, frame: ModelFrame, rows: slice) -> Array:
        """Return a mask, shape (len(folds), len(rows)), of the used `rows` outside each fold."""
        if self not in frame.cache:
            frame.cache[self] = self.assign_folds(frame)
        return np.asarray(frame.cache[self][rows] != folds[:, None])

    def create_row_filters(self) -> FoldFilters:
        """Create a (training, held-out) pair of row filters for each fold."""
        return [
            (partial(self.select_training_rows, fold), partial(self.select_held_out_rows, fold))
            for fold in range(self.fold_count)
        ]

    def split_frame(self, frame: ModelFrame) -> list[ModelFrame]:
        """Split `frame` into the held-out rows of each fold."""
        folds = self.assign_folds(frame)
        # A stable sort of narrow integers is a radix sort.
        order = np.argsort(folds.astype(np.min_scalar_type(self.fold_count)), kind="stable")
        boundaries = np.cumsum(np.bincount(folds, minlength=self.fold_count))[:-1]
        return [
            replace(frame, row_selection=rows)
            for rows in np.split(frame.used_indices[order], boundaries)
        ]


def resolve_fold_count(rule: FoldsArgument, row_count: int) -> int:
    """Return the number of folds of `row_count` rows, for a `rule` that is a count or None."""
    fold_count = min(_DEFAULT_FOLD_COUNT, row_count) if rule is None else int(np.asarray(rule))
    if fold_count > row_count:
        raise OptionError(
            f"there are {fold_count:,} folds but only {row_count:,} rows. Reduce folds=."
        )
    return fold_count


def _create_random_splitter(sample: Sample, rule: FoldsArgument, seed: int) -> FoldSplitter:
    """Create a splitter into random folds whose sizes differ by at most one."""
    row_count = sample.metadata.row_counts.used_count
    fold_count = resolve_fold_count(rule, row_count)
    count_by_chunk = sample.metadata.used_count_by_chunk
    chunk_numbers = sorted(count_by_chunk)
    starts = accumulate((count_by_chunk[number] for number in chunk_numbers), initial=0)
    offsets = dict(zip(chunk_numbers, starts, strict=False))
    return FoldSplitter(fold_count, seed, row_count=row_count, row_offset_by_chunk=offsets)


def _create_array_splitter(frame: ModelFrame, labels: ArrayLike) -> FoldSplitter:
    """Create a splitter from `labels` for every row of the data, or for every used row."""
    chunk = frame.chunk
    if isinstance(labels, pd.Series) and chunk.has_index:
        matches = filter(labels.index.equals, (chunk.index, chunk.table_index))
        index = next(matches, frame.index)
        labels = Chunk(pd.DataFrame(index=index)).align_values("folds", labels)
    values = np.asarray(labels)
    if len(values) == chunk.table_row_count != frame.row_count:
        values = values[frame.table_indices]
    elif len(values) == chunk.row_count:
        values = values[frame.get_row_indexer()]
    if len(values) != frame.row_count or values.ndim != 1:
        raise DataError(
            f"folds has {len(values):,} labels for {chunk.table_row_count:,} rows of data."
        )
    codes, unique_labels = pd.factorize(values, sort=True)
    if codes.min() < 0:
        raise DataError(
            f"folds has no label for {frame.describe_rows(frame.used_indices[codes < 0])}."
        )
    return FoldSplitter(len(unique_labels), fold_indices=codes)


def _create_column_splitter(sample: Sample, variable: Variable) -> FoldSplitter:
    """Create a splitter with one fold for each distinct value of `variable` in `sample`."""

    def collect_labels(frame: ModelFrame) -> set[str]:
        codes, factor = read_group_codes(frame, variable, "folds")
        return {factor.labels[code] for code in np.unique(codes)}

    labels = sorted(sample.map_reduce(collect_labels, or_, list(variable.iterate_names())))
    return FoldSplitter(len(labels), variable=variable, labels=tuple(labels))
