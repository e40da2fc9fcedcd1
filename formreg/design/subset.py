"""Row filters on a data source, as for the `subset` option."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from formreg.data.chunk import Chunk, DataSource
from formreg.data.values import LogicalColumn, get_column_kind
from formreg.design.expressions.evaluation import (
    WORKER_SOURCE,
    EvaluationContext,
    VariableEvaluator,
)
from formreg.design.row_options import select_env_entries
from formreg.errors import DataError, format_count
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array


class FilteredSource:
    """A streamed `source`, restricted to the row indices that `row_filter` returns for each chunk.

    `filter_columns` are the columns that `row_filter` reads. `key` identifies the filter: two
    instances with the same source and key have the same `identity`.
    """

    def __init__(
        self,
        source: DataSource,
        row_filter: Callable[[Chunk], Array],
        filter_columns: Collection[str],
        key: object,
    ) -> None:
        self.identity = (source.identity, key)
        self._source = source
        self._row_filter = row_filter
        self._filter_columns = set(filter_columns)

    @property
    def columns(self) -> Sequence[str]:
        """The column names of the underlying source."""
        return self._source.columns

    def get_schema_chunk(self) -> Chunk:
        """Return the schema chunk of the underlying source, unfiltered."""
        return self._source.get_schema_chunk()

    def map_reduce[Result](
        self,
        job: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result],
        columns: Collection[str],
    ) -> Result:
        """Run `job` on the selected rows of each chunk, and `merge` the results in row order."""
        # The lambda is sent to workers, so it must not capture `self` and with it the source.
        row_filter = self._row_filter
        return self._source.map_reduce(
            lambda chunk: job(chunk.take_rows(row_filter(chunk))),
            merge,
            self._filter_columns | set(columns),
        )


def apply_subset(
    source: DataSource, condition: Variable, env: Mapping[str, Any], missing: str
) -> DataSource:
    """Return the rows of `source` for which `condition` is true.

    A row for which it is missing is dropped, or raises DataError if `missing` is "raise".
    """
    context = EvaluationContext(select_env_entries(env, [condition]), source)
    # For a stream, this evaluation learns the state of the condition's transforms.
    indices = _find_matching_rows(condition, missing, context, source.get_schema_chunk())
    if isinstance(source, Chunk):
        return source.take_rows(indices)
    worker_context = replace(context, source=WORKER_SOURCE)
    row_filter = partial(_find_matching_rows, condition, missing, worker_context)
    return FilteredSource(source, row_filter, list(condition.iterate_names()), condition.key)


def _find_matching_rows(
    condition: Variable, missing: str, context: EvaluationContext, chunk: Chunk
) -> Array:
    """Return the indices of the rows of `chunk` for which `condition` is true."""
    column = VariableEvaluator(condition, chunk, context).evaluate_column()
    if not isinstance(column, LogicalColumn):
        if chunk.row_count == 0:
            return np.arange(0)
        raise DataError(
            "subset must be true or false for each row, such as 'x > 0', not "
            f"{get_column_kind(column)}."
        )
    if missing == "raise" and (missing_count := int(np.count_nonzero(np.isnan(column.numbers)))):
        rows = format_count(missing_count, "row")
        raise DataError(f"{condition.label} is missing in {rows}, and missing='raise'.")
    return np.flatnonzero(column.numbers == 1)
