"""lag(), lead() and diff(), which read the row of the same group that is k periods away."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from formreg.data.values import Column, Factor, MatrixColumn, get_missing_mask, take_column_rows
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    ExpressionArgumentError,
    ExpressionDataError,
    Operand,
    convert_to_factor,
    convert_to_numeric,
    require_integer,
)
from formreg.errors import DataError, emit_warning, format_count, format_list
from formreg.formula.syntax import FunctionCall, Name, Node, OperatorChain, strip_parentheses
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
lazy from formreg.design.expressions.arguments import bind_arguments
lazy from formreg.design.expressions.time_units import encode_times

SHIFT_FUNCTIONS = ("lag", "lead", "diff")
STREAMED_SHIFT_MESSAGE = (
    "a shift reads other rows of the table, so it cannot be computed chunk by chunk. Pass a table "
    "in memory, such as fr.File(path).read(), or compute it as a column first."
)
_MAX_SHIFT = 10**15
# (group, time) cells are found by a lookup table if it has at most this many entries per row.
_MAX_CELLS_PER_ROW = 8


def _declare_shift_parameters(
    x: object, k: object = 1, by: object = None, time: object = None
) -> None:
    """Define the signature that `bind_arguments` matches a shift call against."""


@dataclass(frozen=True)
class ShiftArguments:
    """The argument nodes of a shift call. `by` has one node for each grouping column."""

    x: Node
    k: Node | None
    by: tuple[Node, ...]
    time: Node | None

    @classmethod
    def from_call(cls, call: FunctionCall) -> ShiftArguments:
        """Bind the arguments of `call`. `by` may be written a:b, a + b or c(a, b)."""
        bound = bind_arguments(call, _declare_shift_parameters, is_stateful=False)[0].arguments
        nodes = {name: node for name, node in bound.items() if node.key not in ("NULL", "None")}
        by = tuple(_iterate_groupings(nodes["by"])) if "by" in nodes else ()
        return cls(bound["x"], nodes.get("k"), by, nodes.get("time"))


def _iterate_groupings(node: Node) -> Iterator[Node]:
    """Yield the grouping columns that the `by` argument `node` lists."""
    node = strip_parentheses(node)
    is_chain = isinstance(node, OperatorChain) and set(node.operators) <= {":", "+"}
    if is_chain or (isinstance(node, FunctionCall) and node.builtin_name == "c"):
        for child in node.children:
            yield from _iterate_groupings(child)
    else:
        yield node


def is_shift_call(node: Node, env: Mapping[str, object]) -> bool:
    """Return whether `node` calls a shift function that `env` does not override."""
    return (
        isinstance(node, FunctionCall)
        and node.builtin_name in SHIFT_FUNCTIONS
        and not callable(env.get(node.function))
    )


def find_shift_calls(variables: Iterable[Variable], env: Mapping[str, object]) -> list[Variable]:
    """Return the distinct outermost shift calls within `variables`."""

    def iterate_calls(node: Node, source: str) -> Iterator[Variable]:
        if is_shift_call(node, env):
            yield Variable.from_node(node, source)
        else:
            for child in node.children:
                yield from iterate_calls(child, source)

    calls = (call for item in variables for call in iterate_calls(item.node, item.source))
    return list(dict.fromkeys(calls))


def iterate_value_names(node: Node, env: Mapping[str, object]) -> Iterator[str]:
    """Yield the names in `node`, except those in the `k`, `by` and `time` of a shift."""
    if isinstance(node, Name):
        yield node.name
    elif isinstance(node, FunctionCall) and is_shift_call(node, env):
        yield from iterate_value_names(ShiftArguments.from_call(node).x, env)
    else:
        for child in node.children:
            yield from iterate_value_names(child, env)


def reject_streamed_shifts(variables: Iterable[Variable], env: Mapping[str, object]) -> None:
    """Raise DataError if any of `variables`, which are evaluated on a stream, has a shift."""
    for call in find_shift_calls(variables, env):
        raise DataError(call.format_error(f"in {call.label}, {STREAMED_SHIFT_MESSAGE}"))


def warn_ungrouped_shifts(
    variables: Iterable[Variable], grouping: Variable, env: Mapping[str, object]
) -> None:
    """Warn of each shift in `variables` that has neither `by` nor `time`, despite `grouping`.

    With `time` alone, the times that a panel repeats already raise DataError.
    """
    for call in find_shift_calls(variables, env):
        assert isinstance(call.node, FunctionCall)
        arguments = ShiftArguments.from_call(call.node)
        if not (arguments.by or arguments.time):
            emit_warning(
                f"{call.label} has no by=, so it reads adjacent rows of the whole table, even "
                f"across the groups of {grouping.label}. In a panel, pass the unit as by=. In a "
                "single series, pass time=."
            )


def get_stored_shift_name(key: str) -> str:
    """Return the name of the extra column that may hold the values of the shift call `key`."""
    return f"({key})"


def require_shift_column(parameter: str, value: Operand) -> Column:
    """Return `value`, the argument `parameter` of a shift, if it is a single column."""
    if isinstance(value, MatrixColumn):
        if len(value.columns) == 1:
            return convert_to_numeric(value)
        raise ExpressionArgumentError(
            f"{parameter} must be one column, not {len(value.columns)}. Shift the input of the "
            "basis, as in poly(lag(x), 2)."
        )
    if not isinstance(value, COLUMN_TYPES):
        raise ExpressionArgumentError(
            f"{parameter} must be a column, not the constant {value!r:.60}. Write its name "
            "without quotes."
        )
    return value


def compute_period_offset(function_name: str, k: Operand) -> int:
    """Return the number of periods from a row to the row that the shift function reads."""
    if isinstance(k, tuple):
        raise ExpressionArgumentError(
            f"k must be one integer. Write a term for each, as in {function_name}(x, 1) + "
            f"{function_name}(x, 2)."
        )
    if isinstance(k, COLUMN_TYPES):
        raise ExpressionArgumentError(
            f"k must be an integer, not a column. Name a grouping as in {function_name}(x, by=g)."
        )
    period_count = require_integer("k", k, -_MAX_SHIFT, _MAX_SHIFT)
    return period_count if function_name == "lead" else -period_count


@dataclass(frozen=True)
class Panel:
    """The group and the period of each row of a table.

    Attributes
    ----------
    row_labels
        The index of the table.
    complete_rows
        The rows whose `by` and `time` are not missing, or None for all. The codes cover only these.
    group_codes, time_codes
        Codes from 0. `time_codes` index `periods`, and are None if the rows are in time order.
    periods
        The sorted distinct times, as integers.
    date_unit
        The length of one period, if the times are dates.
    """

    row_labels: pd.Index
    complete_rows: Array | None
    group_codes: Array
    time_codes: Array | None = None
    periods: Array | None = None
    date_unit: str | None = None

    @classmethod
    def from_columns(
        cls, row_labels: pd.Index, by: Sequence[Column], time: Column | None, date_unit: str | None
    ) -> Panel:
        """Encode the columns `by` and `time`. For dates, `date_unit` is inferred if it is None."""
        is_missing = np.zeros(len(row_labels), dtype=bool)
        for column in by if time is None else [*by, time]:
            is_missing |= get_missing_mask(column)
        complete_rows = np.flatnonzero(~is_missing) if is_missing.any() else None
        rows = slice(None) if complete_rows is None else complete_rows
        group_codes = np.zeros(len(is_missing[rows]), np.intp)
        for index, column in enumerate(by):
            factor = convert_to_factor(take_column_rows(column, rows))
            group_codes = group_codes * len(factor.values) + factor.codes
            if index:
                group_codes = pd.factorize(group_codes)[0]
        if time is None or not len(group_codes):
            return cls(row_labels, complete_rows, group_codes)
        encoded_times = encode_times(take_column_rows(time, rows), date_unit)
        return cls(row_labels, complete_rows, group_codes, *encoded_times)

    def find_source_rows(self, offset: int) -> Array:
        """Return the row that is `offset` periods after each row in its group, or -1."""
        if self.time_codes is None:
            sources = self._find_by_row_order(offset)
        else:
            sources = self._find_by_time(offset)
        if self.complete_rows is None:
            return sources
        all_sources = np.full(len(self.row_labels), -1)
        all_sources[self.complete_rows] = np.append(self.complete_rows, -1).take(sources)
        return all_sources

    def check_spacing(self, offset: int) -> None:
        """Raise ExpressionDataError if no two times are `offset` periods apart."""
        if self.periods is None or len(self.periods) < 2:
            return
        if not np.isin(self.periods + offset, self.periods).any():
            unit = self.date_unit or "unit"
            raise ExpressionDataError(
                f"no two values of time are k = {format_count(abs(offset), unit)} apart; the "
                f"closest are {format_count(int(np.diff(self.periods).min()), unit)} apart. Change "
                "k, or number the periods with time=as.integer(factor(t))."
            )

    def _find_by_row_order(self, offset: int) -> Array:
        """Return `find_source_rows` for the complete rows, whose order is that of time."""
        codes, row_count = self.group_codes, len(self.group_codes)
        sources = np.full(row_count, -1)
        if abs(offset) >= row_count:
            return sources
        # Sorting a packed key is several times faster than a stable argsort.
        groups, order = np.divmod(np.sort(codes * row_count + np.arange(row_count)), row_count)
        earlier, later = slice(row_count - abs(offset)), slice(abs(offset), None)
        current, other = (earlier, later) if offset > 0 else (later, earlier)
        sources[order[current]] = np.where(groups[current] == groups[other], order[other], -1)
        return sources

    def _find_by_time(self, offset: int) -> Array:
        """Return `find_source_rows` for the complete rows. Reject duplicated cells."""
        assert self.periods is not None and self.time_codes is not None
        row_count, period_count = len(self.group_codes), len(self.periods)
        # Each group has one more cell, which stays empty, for the periods that do not occur.
        target_codes = pd.Index(self.periods).get_indexer(pd.Index(self.periods + offset))
        target_codes[target_codes < 0] = period_count
        group_starts = self.group_codes * (period_count + 1)
        cells = group_starts + self.time_codes
        target_cells = group_starts + target_codes.take(self.time_codes)
        cell_count = int(group_starts.max()) + period_count + 1
        if cell_count <= _MAX_CELLS_PER_ROW * row_count:
            row_by_cell = np.full(cell_count, -1)
            row_by_cell[cells] = np.arange(row_count)
            if np.count_nonzero(row_by_cell >= 0) == row_count:
                return np.asarray(row_by_cell.take(target_cells))
        elif (cell_index := pd.Index(cells)).is_unique:
            return np.asarray(cell_index.get_indexer(pd.Index(target_cells)))
        raise self._create_duplicate_error(cells)

    def _create_duplicate_error(self, cells: Array) -> ExpressionDataError:
        """Return the error that names the rows of the first duplicated entry of `cells`."""
        is_repeat = pd.Index(cells).duplicated()
        rows = np.flatnonzero(cells == cells[is_repeat.argmax()])
        rows = rows if self.complete_rows is None else self.complete_rows[rows]
        return ExpressionDataError(
            f"time must be unique within each group of by, but is duplicated in "
            f"{format_count(int(is_repeat.sum()), 'row')}; the rows at index "
            f"{format_list(self.row_labels.take(rows[:4]).tolist(), 3)} have the same by and time. "
            "Remove the duplicates, or add the columns that identify a unit to by."
        )


def take_source_rows(column: Column, source_rows: Array) -> Column:
    """Return `column` at `source_rows`, with a missing value where the row is -1."""
    if isinstance(column, Factor):
        return replace(column, codes=np.append(column.codes, np.int8(-1)).take(source_rows))
    assert not isinstance(column, MatrixColumn)
    if not isinstance(column, np.ndarray):
        return replace(column, numbers=np.append(column.numbers, np.nan).take(source_rows))
    dtype = column.dtype if column.dtype.kind == "f" else np.dtype(np.float64)
    return np.append(column, dtype.type(np.nan)).astype(dtype, copy=False).take(source_rows)
