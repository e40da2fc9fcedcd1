"""The model frame: the values of a model's variables on one chunk, and the rows that are used."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.chunk import Chunk
from formreg.data.text.validation import diagnose_text_values, explain_text_column
from formreg.data.values import (
    Column,
    DateColumn,
    Factor,
    LogicalColumn,
    MatrixColumn,
    format_level,
    get_missing_mask,
    take_column_rows,
)
from formreg.design.expressions.evaluation import EvaluationContext, VariableEvaluator
from formreg.design.expressions.operands import convert_to_factor
from formreg.design.expressions.shifts import find_shift_calls
from formreg.errors import DataError, format_count, format_list
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.parallel import VECTOR_BLOCK_ROW_COUNT, map_row_blocks

type VariableValue = Array | MatrixColumn | Factor

# Values per thread task in the scan for non-finite values; smaller tasks are mostly overhead.
_SCAN_BLOCK_CELL_COUNT = 4_000_000
# How many row labels, input columns, and values of each column an error message lists.
_MAX_LISTED_ROWS = 5
_MAX_LISTED_COLUMNS = 3
_MAX_LISTED_VALUES = 4
# The variable of replaced weights. That of the original weights may also be a predictor.
FREQUENCY_NAME = "(frequency)"


@dataclass(frozen=True)
class OmittedRows:
    """Counts of the unused rows that a pickle omitted, and the `weights` variable of that fit."""

    row_count: int
    zero_weight_count: int
    missing_by_variable: dict[str, int]
    weights: Variable | None
    excluded_count: int


@dataclass(frozen=True)
class ModelFrameSpec:
    """The variables of a model frame, and the `context` in which they are evaluated.

    A row with a missing value in any variable is dropped if `missing` is "drop", and is an error
    if it is "raise". With `is_binomial`, a two-column response is cbind(successes, failures).
    `groupings` are read as labels, and may have any number of levels. A variable can be both a
    predictor and a grouping. `find_excluded_rows` returns a mask over the complete rows of a frame,
    of those that the estimator leaves out because it would fit them perfectly.
    """

    context: EvaluationContext
    response: Variable | None
    predictors: tuple[Variable, ...]
    offsets: tuple[Variable, ...] = ()
    weights: Variable | None = None
    missing: str = "drop"
    is_binomial: bool = False
    omitted_rows: OmittedRows | None = None
    groupings: tuple[Variable, ...] = ()
    find_excluded_rows: Callable[[ModelFrame], Array] | None = None

    def list_variables(self) -> list[Variable]:
        """Return the variables of `list_value_variables`, followed by the groupings."""
        return [*self.list_value_variables(), *self.groupings]

    def list_value_variables(self) -> list[Variable]:
        """Return the response, predictors, offsets and weights that are present, in that order."""
        return [*filter(None, (self.response, *self.predictors, *self.offsets, self.weights))]


@dataclass
class ModelFrame:
    """The variables of `frame_spec`, evaluated on `chunk`.

    Attributes
    ----------
    values
        Value of each variable by key, over all rows of the chunk, including the unused ones.
    group_labels
        Labels of each grouping variable by key, over all rows of the chunk.
    column_kinds
        Kind of each data column that the variables read, by name.
    basis_suffixes
        Column name suffixes of each basis, by key. A one-column basis is a 1-D array in `values`.
    row_selection
        Chunk indices of the used rows, or None if all rows are used.
    missing_by_variable
        Number of missing values of each incomplete variable, by label.
    zero_weight_count
        Number of complete rows dropped for zero weight or zero binomial trials.
    excluded_count
        Number of complete rows dropped by `frame_spec.find_excluded_rows`.
    original_rows
        For a bootstrap sample, the index of the training row that each chunk row is a copy of.
    cache
        Storage for values that other modules compute once over the whole chunk.
    """

    frame_spec: ModelFrameSpec
    chunk: Chunk
    values: dict[str, VariableValue] = field(default_factory=dict)
    group_labels: dict[str, Column] = field(default_factory=dict)
    column_kinds: dict[str, str] = field(default_factory=dict)
    basis_suffixes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    row_selection: Array | None = None
    missing_by_variable: dict[str, int] = field(default_factory=dict)
    zero_weight_count: int = 0
    excluded_count: int = 0
    original_rows: Array | None = None
    cache: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        """The number of used rows."""
        return self.chunk.row_count if self.row_selection is None else len(self.row_selection)

    @property
    def index(self) -> "pd.Index[Any]":
        """The index labels of the used rows."""
        index = self.chunk.index
        return index if self.row_selection is None else index.take(self.row_selection)

    @property
    def used_indices(self) -> Array:
        """The chunk indices of the used rows, of shape (row_count,)."""
        return np.arange(self.chunk.row_count) if self.row_selection is None else self.row_selection

    @property
    def table_indices(self) -> Array:
        """The indices of the used rows in the table before `subset`, of shape (row_count,)."""
        indices = np.arange(self.chunk.table_row_count)[self.chunk.table_row_indices]
        return np.asarray(indices[self.get_row_indexer()])

    def get_row_indexer(self, rows: slice = slice(None)) -> Array | slice:
        """Return the indexer that selects `rows` of the used rows from an array over the chunk."""
        return rows if self.row_selection is None else self.row_selection[rows]

    def exclude_rows(self) -> ModelFrame:
        """Return this frame without the rows that `frame_spec.find_excluded_rows` marks."""
        if self.frame_spec.find_excluded_rows is None or not self.row_count:
            return self
        rows = self.used_indices[~self.frame_spec.find_excluded_rows(self)]
        excluded_count = self.excluded_count + self.row_count - len(rows)
        return replace(self, row_selection=rows, excluded_count=excluded_count)

    def replace_weights(self, weights: Array) -> ModelFrame:
        """Return this frame with other `weights`, which has a value for each row of the chunk."""
        variable = Variable.from_column_name(FREQUENCY_NAME)
        return replace(
            self,
            frame_spec=replace(self.frame_spec, weights=variable),
            values=self.values | {variable.key: weights.astype(np.float64)},
            cache={},
        )

    def read_column(self, name: str) -> Column:
        """Return the column `name` over the whole chunk, as labels if the variables read it so."""
        is_text = self.column_kinds.get(name) in ("text", "categories")
        return self.chunk.read_labels(name) if is_text else self.chunk.get_column(name)

    def require_numeric(self, variable: Variable, role: str) -> Array:
        """Return `variable` as a 1-D array over the chunk, or raise a DataError naming its `role`.

        Booleans are converted to 0 and 1, and a factor whose rows are all missing to NaN.
        """
        value = self.values[variable.key]
        if isinstance(value, np.ndarray):
            return value
        if isinstance(value, MatrixColumn):
            message = f"{role} must be one column, and {variable.label} has {len(value.columns)}."
            if variable is self.frame_spec.response:
                message += " Only lm fits several, as cbind(y1, y2) in a formula with no | part."
        elif value.values == [False, True] or not (value.codes >= 0).any():
            return np.where(value.codes < 0, np.nan, value.codes)
        else:
            explanation = explain_text_column(variable.label, value.labels)
            message = f"{role} must be numbers, but {explanation}"
            if variable is self.frame_spec.response and len(value.values) == 2:
                message += " For two outcomes, use glm with family='binomial'."
            elif variable is self.frame_spec.response and not diagnose_text_values(value.labels):
                message += " To model its levels, use multinom, or polr if they are ordered."
        raise DataError(variable.format_error(message))

    @cached_property
    def response(self) -> Array:
        """The numeric response over the whole chunk."""
        assert self.frame_spec.response is not None
        return self.require_numeric(self.frame_spec.response, "the response")

    @cached_property
    def weights(self) -> Array | None:
        """The prior weights over the whole chunk, or None if there are none."""
        variable = self.frame_spec.weights
        if variable is None:
            return None
        return self.require_numeric(variable, "weights").astype(np.float64, copy=False)

    @cached_property
    def offset(self) -> Array | None:
        """The sum of the offset terms over the whole chunk, or None if there are none."""
        offsets = [self.require_numeric(offset, "an offset") for offset in self.frame_spec.offsets]
        return sum(offsets[1:], offsets[0]) if offsets else None

    def describe_rows(self, indices: Array) -> str:
        """Return the count and labels of the chunk rows at `indices`: "2 rows (index 4, 7)"."""
        # One more label than is listed makes format_list mark the truncation.
        labels = self.chunk.index.take(indices[: _MAX_LISTED_ROWS + 1]).tolist()
        return (
            f"{format_count(len(indices), 'row')} (index {format_list(labels, _MAX_LISTED_ROWS)})"
        )


def build_model_frame(frame_spec: ModelFrameSpec, chunk: Chunk) -> ModelFrame:
    """Evaluate the variables of `frame_spec` on `chunk`, and select the rows to use.

    Rows with a missing value or zero weight are dropped. Raise DataError if a remaining row has
    an infinite value, or a NaN that is not due to a missing input, such as log(-1).
    """
    frame = ModelFrame(frame_spec, chunk)
    evaluators = _evaluate_variables(frame)
    values = frame.values
    if frame_spec.groupings:
        values = values | _evaluate_groupings(frame, evaluators)
    if not all(map(chunk.has_exact_name, frame.column_kinds)):
        _check_column_aliases(chunk, frame.column_kinds)
    is_dropped, undefined_masks = _mask_missing_rows(frame, values, evaluators)
    if (has_zero_weight := _mask_zero_weight_rows(frame)) is not None:
        if is_dropped is None:
            is_dropped = has_zero_weight
        else:
            has_zero_weight = has_zero_weight & ~is_dropped
            is_dropped = is_dropped | has_zero_weight
        frame.zero_weight_count = int(np.count_nonzero(has_zero_weight))
    if is_dropped is not None and (frame.missing_by_variable or frame.zero_weight_count):
        frame.row_selection = (~is_dropped).nonzero()[0]
    for key, is_undefined in undefined_masks.items():
        is_invalid = is_undefined if is_dropped is None else is_undefined & ~is_dropped
        if is_invalid.any():
            raise _create_undefined_value_error(frame, evaluators[key], np.flatnonzero(is_invalid))
    return frame.exclude_rows()


def _evaluate_variables(frame: ModelFrame) -> dict[str, VariableEvaluator]:
    """Fill the values, column kinds and suffixes of `frame`, and return the evaluators by key."""
    variables = frame.frame_spec.list_variables()
    frame.chunk.prepare_columns(name for variable in variables for name in variable.iterate_names())
    evaluators = {}
    for variable in frame.frame_spec.list_value_variables():
        if variable.key in evaluators:
            continue
        evaluator = VariableEvaluator(variable, frame.chunk, frame.frame_spec.context)
        evaluators[variable.key] = evaluator
        column = evaluator.evaluate_column()
        if isinstance(column, MatrixColumn):
            frame.basis_suffixes[variable.key] = column.suffixes
        frame.values[variable.key] = _convert_to_variable_value(column)
        _record_column_kinds(frame, evaluator)
    return evaluators


def _evaluate_groupings(
    frame: ModelFrame, evaluators: dict[str, VariableEvaluator]
) -> dict[str, VariableValue]:
    """Fill the group labels of `frame`, and return them as values to check for missing rows.

    The results, and the entries added to `evaluators`, have keys that no variable has.
    """
    values = {}
    for variable in frame.frame_spec.groupings:
        evaluator = VariableEvaluator(variable, frame.chunk, frame.frame_spec.context)
        labels = frame.group_labels[variable.key] = evaluator.read_labels()
        if isinstance(labels, MatrixColumn):
            message = f"the grouping {variable.label} is a matrix. Group by a single column."
            raise DataError(variable.format_error(message))
        key = f"|{variable.key}"
        evaluators[key], values[key] = evaluator, _convert_to_variable_value(labels)
        _record_column_kinds(frame, evaluator)
    return values


def _record_column_kinds(frame: ModelFrame, evaluator: VariableEvaluator) -> None:
    """Add the kinds of the columns that `evaluator` read to `frame`."""
    for name, kind in evaluator.column_kinds.items():
        # A column that is read both as labels and as values has the kind of its values.
        if frame.column_kinds.get(name, "text") == "text":
            frame.column_kinds[name] = kind


def _convert_to_variable_value(column: Column) -> VariableValue:
    """Return `column` with booleans as a factor, and dates or a one-column basis as a 1-D array."""
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, LogicalColumn):
        return convert_to_factor(column)
    if isinstance(column, MatrixColumn) and len(column.columns) == 1:
        return np.asarray(column.columns[0])
    return column.numbers if isinstance(column, DateColumn) else column


def _check_column_aliases(chunk: Chunk, names: Iterable[str]) -> None:
    """Raise DataError if two of `names`, which would be two variables, are one file column."""
    name_by_column: dict[str | None, str] = {}
    for name in names:
        if (first_name := name_by_column.setdefault(chunk.find_name(name), name)) != name:
            raise DataError(f"the model names one column as both {first_name} and {name}. Use one.")


def _mask_missing_rows(
    frame: ModelFrame,
    values: Mapping[str, VariableValue],
    evaluators: Mapping[str, VariableEvaluator],
) -> tuple[Array | None, dict[str, Array]]:
    """Count missing values into `frame`, and return masks of the missing and the undefined rows.

    The first result marks rows with any missing value, and is None if there are none. The second
    maps a variable's key to its rows that are infinite, or NaN without a missing input. Each mask
    has shape (chunk.row_count,).
    """
    chunk = frame.chunk
    if chunk.store.write_detector:
        # The write detector has already read the plain data columns, so skip the finite ones.
        values = {
            key: value
            for key, value in values.items()
            if not (key in evaluators[key].column_kinds and chunk.is_known_finite(key))
        }
    has_missing: Array | None = None
    undefined_masks = {}
    for key in _screen_nonfinite_variables(values, chunk.row_count):
        value, evaluator = values[key], evaluators[key]
        variable = evaluator.variable
        is_nan = get_missing_mask(value)
        is_data_column = variable.key in evaluator.column_kinds
        is_missing = is_nan if is_data_column else is_nan & evaluator.get_allowed_missing_mask()
        if missing_count := int(np.count_nonzero(is_missing)):
            if frame.frame_spec.missing == "raise":
                rows = frame.describe_rows(np.flatnonzero(is_missing))
                message = f"{variable.label} is missing in {rows}, and missing='raise'."
                raise DataError(variable.format_error(message))
            frame.missing_by_variable[variable.label] = missing_count
            has_missing = is_missing if has_missing is None else has_missing | is_missing
        is_undefined = (is_nan | _mask_infinite_rows(value)) & ~is_missing
        if is_undefined.any():
            undefined_masks[key] = is_undefined
    return has_missing, undefined_masks


def _screen_nonfinite_variables(values: Mapping[str, VariableValue], row_count: int) -> list[str]:
    """Return the keys of the `values` that may contain a missing or infinite value.

    The test is a non-finite sum of squares, which takes one pass. Overflow gives a false positive.
    """
    if row_count == 0:
        return []
    flagged_keys: set[str] = set()
    vectors: list[tuple[str, Array]] = []
    for key, value in values.items():
        if isinstance(value, Factor):
            if value.codes[value.codes.argmin()] < 0:
                flagged_keys.add(key)
        elif isinstance(value, MatrixColumn):
            vectors += [(key, vector) for vector in value.columns]
        elif value.dtype.kind == "f":
            vectors.append((key, value))

    def scan_block(rows: slice) -> list[str]:
        # Unlike dot, vdot does not warn of overflow.
        return [
            key
            for key, vector in vectors
            if not math.isfinite(np.vdot(block := vector[rows], block))
        ]

    block_size = max(_SCAN_BLOCK_CELL_COUNT // (len(vectors) + 1), VECTOR_BLOCK_ROW_COUNT)
    flagged_keys.update(*map_row_blocks(scan_block, row_count, block_size))
    return [key for key in values if key in flagged_keys]


def _mask_infinite_rows(value: VariableValue) -> Array:
    """Return a mask, of shape (chunk.row_count,), of the rows in which `value` is infinite."""
    if isinstance(value, Factor):
        return np.zeros(len(value.codes), dtype=bool)
    if isinstance(value, MatrixColumn):
        return np.asarray(np.isinf(value.columns).any(axis=0))
    return np.isinf(value)


def _mask_zero_weight_rows(frame: ModelFrame) -> Array | None:
    """Return a mask of the chunk rows of `frame` with zero weight or zero binomial trials.

    Return None if the frame has neither weights nor a cbind(successes, failures) response.
    """
    frame_spec = frame.frame_spec
    mask: Array | None = None
    if frame.weights is not None:
        _check_nonnegative_weights(frame, frame.weights)
        mask = frame.weights == 0
    if frame_spec.is_binomial and frame_spec.response is not None:
        response = frame.values[frame_spec.response.key]
        if isinstance(response, MatrixColumn) and len(response.columns) == 2:
            has_no_trials = np.asarray((response.columns == 0).all(axis=0))
            mask = has_no_trials if mask is None else mask | has_no_trials
    return mask


def _check_nonnegative_weights(frame: ModelFrame, weights: Array) -> None:
    """Raise DataError if any of the `weights` of `frame` is negative."""
    indices = (weights < 0).nonzero()[0]
    if indices.size:
        assert frame.frame_spec.weights is not None
        raise DataError(
            f"weights cannot be negative, but {frame.frame_spec.weights.label} is "
            f"{format_list(map(float, weights[indices]), 3)} in {frame.describe_rows(indices)}."
        )


def _create_undefined_value_error(
    frame: ModelFrame, evaluator: VariableEvaluator, indices: Array
) -> DataError:
    """Return the error for a variable that is undefined in the chunk rows at `indices`."""
    variable, inputs = evaluator.variable, []
    # A shift reads other rows, so the values in these would mislead.
    has_shift = find_shift_calls([variable], frame.frame_spec.context.env)
    for name in [] if has_shift else list(evaluator.column_kinds)[:_MAX_LISTED_COLUMNS]:
        column = take_column_rows(frame.read_column(name), indices[:_MAX_LISTED_VALUES])
        if isinstance(column, np.ndarray):
            distinct_values = dict.fromkeys(map(format_level, column.tolist()))
            inputs.append(f"{name} is {', '.join(distinct_values)}")
    input_clause = f", where {' and '.join(inputs)}" if inputs else ""
    message = (
        f"{variable.label} is infinite or undefined in {frame.describe_rows(indices)}"
        f"{input_clause}. Change the term, or leave those rows out with subset=."
    )
    return DataError(variable.format_error(message))
