"""Descriptive statistics of a data source."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from formreg.api.argument_types import DataArgument
from formreg.api.entry_points import mark_public
from formreg.data.sources import open_source
from formreg.errors import DataError, check_count
from formreg.reporting.table_options import (
    TableOptions,
    check_text_mapping,
    check_text_options,
    convert_to_names,
)
from formreg.tables.table import Table
lazy from formreg.reporting.column_summaries import DataSummary
lazy from formreg.reporting.descriptive_table import MAX_DEFAULT_LEVEL_COUNT, DescriptiveTable


@mark_public
def describe(
    data: DataArgument,
    columns: str | Sequence[str] | None = None,
    by: str | None = None,
    *,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> Table:
    """Tabulate the mean (SD) of numbers, the n (%) of levels, and the missing values.

    Parameters
    ----------
    data : table, mapping, str, path-like or File
        Any data that `lm` accepts. Large files are read once, in chunks.
    columns : str or sequence of str, optional
        The columns to describe. The default is all but `by`; a column with more than 20 levels
        then gets only a count of them.
    by : str, optional
        A column whose values define groups of rows.
    labels : mapping of str to str, optional
        Display names, by column. The default for a file is its variable labels.
    digits : int, optional
        Decimal places of means and SDs. The default shows three digits of each overall SD.
    caption, label : str, optional
        As in `compare`.

    Returns
    -------
    Table
        The column "Overall" and one for each group. Its rows are "N", and such as "x (mean)",
        "x (sd)", "x (missing)", "g[a] (n)" and "g[a] (%)". Percentages exclude missing values.

    Examples
    --------
    >>> describe({"x": [1, 2, 6, None], "g": ["a", "a", "a", "b"]})
                      Overall
    N                       4
    x, mean (SD)  3.00 (2.65)
      Missing               1
    g, n (%)
      a             3 (75.0%)
      b             1 (25.0%)
    """
    check_text_mapping("labels", labels)
    check_text_options(by=by, caption=caption, label=label)
    if digits is not None:
        check_count("digits", digits, 0)
    requested_names = convert_to_names("columns", columns)
    group_names = [] if by is None else [by]
    source = open_source(data, requested_names and [*requested_names, *group_names], is_kept=False)
    schema = source.get_schema_chunk()
    for option, values in {"columns": requested_names, "by": group_names, "labels": labels}.items():
        for name in values or ():
            if name not in schema:
                raise DataError(f"{option}: {schema.explain_unknown_column(name)}")
    names = requested_names
    if names is None:
        names = [name for name in schema.list_dot_names(group_names) if name != by]
    used_names = [*names, *group_names]
    summarize_chunk = partial(DataSummary.from_chunk, names=names, by=by)
    summary = source.map_reduce(summarize_chunk, DataSummary.merge_summary, used_names)
    metadata = schema.store.get_metadata(used_names)
    all_labels = {**metadata.variable_labels, **(labels or {})}
    options = TableOptions(labels=all_labels, caption=caption, label=label)
    max_level_count = MAX_DEFAULT_LEVEL_COUNT if columns is None else math.inf
    table = DescriptiveTable(summary, by, options, digits, max_level_count)
    table.notes += metadata.notes
    table.protect_inputs(metadata.input_keys)
    return table
