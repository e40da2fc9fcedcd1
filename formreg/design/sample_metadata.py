"""Row counts, factor levels and column kinds of a sample, merged over chunks."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice

import numpy as np

from formreg import limits
from formreg.data.text.validation import check_text_levels
from formreg.data.values import Factor
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.encoding.variables import NumericEncoding, VariableSummary
from formreg.design.frame import ModelFrame
from formreg.errors import DataError
from formreg.formula.syntax import Name
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array

# A column read directly from the data was rounded when it was recorded, by up to this resolution.
_STORED_ENCODING_BY_DTYPE = {
    np.dtype(np.float32): NumericEncoding(resolution=1e-6),
    np.dtype(np.float64): NumericEncoding(resolution=1e-10),
}
_EXACT_ENCODING = NumericEncoding()
# A sample of this size is enough to detect numbers stored as text, and bounds a summary's size.
_MAX_UNUSED_LABELS = 50
# All levels of a factor usually occur within this many rows, and the rest need not be read.
_LEVEL_PROBE_ROW_COUNT = 16_384


class LevelLimitError(DataError):
    """The factor with the key `variable_key` has more levels than a design has columns."""

    variable_key = ""


@dataclass(frozen=True)
class RowCounts:
    """The numbers of rows read, used and dropped, with sums over the used rows' weights.

    `missing_by_variable` counts missing values by variable label; a row may count more than once.
    `excluded_count` counts the complete rows that the estimator would fit perfectly.
    """

    read_count: int
    used_count: int
    zero_weight_count: int
    missing_by_variable: dict[str, int]
    total_weight: float
    sum_log_weights: float
    excluded_count: int = 0

    @property
    def missing_count(self) -> int:
        """The number of rows dropped for a missing value."""
        return self.read_count - self.used_count - self.zero_weight_count - self.excluded_count

    @property
    def is_weighted(self) -> bool:
        """Whether any used row has a weight other than 1."""
        # The arithmetic and geometric means are both 1 only if every weight is 1.
        return self.total_weight != self.used_count or self.sum_log_weights != 0

    def merge_counts(self, other: RowCounts) -> RowCounts:
        """Return the sum of these counts and `other`."""
        return RowCounts(
            self.read_count + other.read_count,
            self.used_count + other.used_count,
            self.zero_weight_count + other.zero_weight_count,
            dict(Counter(self.missing_by_variable) + Counter(other.missing_by_variable)),
            self.total_weight + other.total_weight,
            self.sum_log_weights + other.sum_log_weights,
            self.excluded_count + other.excluded_count,
        )


@dataclass(frozen=True)
class SampleMetadata:
    """A mergeable summary of the model frames of one or more chunks.

    `variable_summaries` is keyed by variable key, `column_kinds` by column name, and
    `used_count_by_chunk` by chunk sequence number.
    """

    row_counts: RowCounts
    variable_summaries: dict[str, VariableSummary] = field(default_factory=dict)
    column_kinds: dict[str, str] = field(default_factory=dict)
    used_count_by_chunk: dict[int, int] = field(default_factory=dict)

    @classmethod
    def summarize_frame(cls, frame: ModelFrame) -> SampleMetadata:
        """Return the metadata of `frame`."""
        variables = frame.frame_spec.list_value_variables()
        return cls(
            _count_rows(frame),
            {variable.key: _summarize_variable(variable, frame) for variable in variables},
            frame.column_kinds,
            {frame.chunk.sequence_number: frame.row_count},
        )

    def merge_metadata(self, other: SampleMetadata) -> SampleMetadata:
        """Return the metadata of these chunks followed by those of `other`."""
        row_counts = self.row_counts.merge_counts(other.row_counts)
        # The column types of a chunk with no used rows are not informative.
        if not self.row_counts.used_count:
            return replace(other, row_counts=row_counts)
        if not other.row_counts.used_count:
            return replace(self, row_counts=row_counts)
        summaries = {
            key: _merge_summaries(key, summary, other.variable_summaries[key])
            for key, summary in self.variable_summaries.items()
        }
        used_count_by_chunk = self.used_count_by_chunk | other.used_count_by_chunk
        return SampleMetadata(row_counts, summaries, self.column_kinds, used_count_by_chunk)


def find_used_codes(factor: Factor, frame: ModelFrame) -> Array:
    """Return the sorted codes of `factor` that occur in the used rows of `frame`."""
    is_used = np.zeros(len(factor.values), dtype=bool)
    is_used[factor.codes[frame.get_row_indexer(slice(_LEVEL_PROBE_ROW_COUNT))]] = True
    if frame.row_count > _LEVEL_PROBE_ROW_COUNT and not is_used.all():
        is_used[factor.codes[frame.get_row_indexer(slice(_LEVEL_PROBE_ROW_COUNT, None))]] = True
    return is_used.nonzero()[0]


def _count_rows(frame: ModelFrame) -> RowCounts:
    """Return the row counts of `frame`, including the rows that a pickle omitted."""
    total_weight, sum_log_weights = float(frame.row_count), 0.0
    if frame.weights is not None:
        weights = frame.weights[frame.get_row_indexer()]
        total_weight, sum_log_weights = float(weights.sum()), float(np.log(weights).sum())
    counts = RowCounts(
        frame.chunk.row_count,
        frame.row_count,
        frame.zero_weight_count,
        frame.missing_by_variable,
        total_weight,
        sum_log_weights,
        frame.excluded_count,
    )
    omitted = frame.frame_spec.omitted_rows
    if omitted is None:
        return counts
    omitted_counts = RowCounts(
        omitted.row_count, 0, omitted.zero_weight_count, omitted.missing_by_variable, 0.0, 0.0
    )
    return counts.merge_counts(replace(omitted_counts, excluded_count=omitted.excluded_count))


def _summarize_variable(variable: Variable, frame: ModelFrame) -> VariableSummary:
    """Return the numeric encoding of `variable`, or its levels in the used rows of `frame`."""
    if variable.key in frame.basis_suffixes:
        return NumericEncoding(frame.basis_suffixes[variable.key])
    value = frame.values[variable.key]
    if isinstance(value, Factor):
        return _collect_used_levels(variable, value, frame)
    if isinstance(variable.node, Name) and isinstance(value, np.ndarray):
        return _STORED_ENCODING_BY_DTYPE.get(value.dtype, _EXACT_ENCODING)
    return _EXACT_ENCODING


def _collect_used_levels(variable: Variable, factor: Factor, frame: ModelFrame) -> ObservedLevels:
    """Return the levels of `factor` that occur in the used rows of `frame`."""
    used_codes = find_used_codes(factor, frame)
    labels, sort_keys = factor.labels, factor.sort_keys
    if len(used_codes) > limits.MAX_COLUMNS:
        if factor.is_text:
            check_text_levels(variable.label, labels)
        raise _create_level_limit_error(variable.key, variable.label, f"{len(used_codes):,}")
    sort_key_by_label = {labels[code]: sort_keys[code] for code in used_codes.tolist()}
    unused_labels: tuple[str, ...] = ()
    if factor.is_text:
        all_unused = filterfalse(sort_key_by_label.__contains__, labels)
        unused_labels = tuple(islice(all_unused, _MAX_UNUSED_LABELS))
    return ObservedLevels(
        sort_key_by_label, factor.contrast, factor.reference_level, factor.is_text, unused_labels
    )


def _merge_summaries(key: str, first: VariableSummary, second: VariableSummary) -> VariableSummary:
    """Merge the summaries `first` and `second` of the variable `key` in consecutive chunks."""
    if isinstance(first, NumericEncoding) and isinstance(second, NumericEncoding):
        return first
    if isinstance(first, NumericEncoding) or isinstance(second, NumericEncoding):
        raise DataError(
            f"{key} is numbers in one part of the data and text in another. Give it the same type "
            "in every chunk."
        )
    merged = first.merge_levels(second)
    if len(merged.sort_key_by_label) > limits.MAX_COLUMNS:
        raise _create_level_limit_error(key, key, f"over {limits.MAX_COLUMNS:,}")
    return merged


def _create_level_limit_error(key: str, name: str, level_count_text: str) -> DataError:
    """Return the error for a factor `name` that has more levels than a design has columns."""
    error = LevelLimitError(
        f"{name} has {level_count_text} levels, and a model has at most {limits.MAX_COLUMNS:,} "
        f"columns. If it is an identifier, leave it out with - {name}."
    )
    error.variable_key = key
    return error
