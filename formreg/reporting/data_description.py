"""The tables of variables in a report."""

from collections.abc import Iterator, Sequence

from formreg.data.values import format_level
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.errors import format_count
from formreg.estimators.base import FitResult
from formreg.estimators.frequencies import get_frequencies, has_whole_weights
from formreg.postestimation.marginal.grid import ReferenceGrid
from formreg.postestimation.marginal.grid_comparisons import COMPARISON_RESULT_LABELS
from formreg.postestimation.shifts import expose_shift_columns
from formreg.reporting.column_summaries import DataSummary
from formreg.reporting.descriptive_table import DescriptiveTable
from formreg.reporting.table_options import TableOptions
from formreg.tables.blocks import DocumentBlock, TableBlock
from formreg.tables.number_format import format_number

_MAX_SHOWN_LEVELS = 6
_CATEGORICAL_KINDS = ("text", "categories", "booleans")


def build_variable_table(results: Sequence[FitResult]) -> TableBlock:
    """Return a row for each variable, described over the first of `results` that uses it."""
    rows: dict[str, list[str]] = {}
    for result in results:
        for key, row in _describe_variables(result):
            rows.setdefault(key, row)
    cells = list(rows.values())
    header = ["", "Mean", "SD", "Values"]
    return TableBlock("Variables, over the rows used", header, cells, cells, "lrrp")


def build_level_count_blocks(result: FitResult, heading: str) -> list[DocumentBlock]:
    """Return the n (%) of each categorical column over the rows used; none for a compared one."""
    result = expose_shift_columns(result)
    grid = ReferenceGrid(result, with_response=True)
    grid.add_comparison_axes()
    groups = grid.comparison_groups.values()
    compared_names = {name for group in groups for name in group.column_names}
    names = [
        name
        for name in grid.is_discrete_by_column
        if name not in compared_names and result.column_kinds.get(name) in _CATEGORICAL_KINDS
    ]
    if not names or result.sample is None:
        return []
    summary = _summarize_columns(result.sample, names, _counts_observations(result))
    options = TableOptions(labels=result.spec.source_metadata.variable_labels)
    table = DescriptiveTable(summary, None, options)
    table.heading = heading
    return table.build_blocks()


def _counts_observations(result: FitResult) -> bool:
    """Return whether the weights of `result` count the observations in each row."""
    return result.has_frequency_weights and has_whole_weights(result.require_sample())


def _summarize_columns(sample: Sample, names: Sequence[str], has_frequencies: bool) -> DataSummary:
    """Return the summary of the columns `names` over the used rows, or their observations."""

    def summarize_frame(frame: ModelFrame) -> DataSummary:
        rows = frame.row_selection
        chunk = frame.chunk if rows is None else frame.chunk.take_rows(rows)
        if has_frequencies:
            return DataSummary.from_frequencies(chunk, names, get_frequencies(frame))
        return DataSummary.from_chunk(chunk, names, by=None)

    return sample.map_reduce(summarize_frame, DataSummary.merge_summary)


def _describe_variables(result: FitResult) -> Iterator[tuple[str, list[str]]]:
    """Yield a key and a table row for each variable. A compared column's values are not shown."""
    result = expose_shift_columns(result)
    grid = ReferenceGrid(result, with_response=True)
    grid.add_comparison_axes()
    groups = grid.comparison_groups.values()
    group_label_by_name = {name: group.label for group in groups for name in group.column_names}
    moments_by_name = dict(grid.covariate_moments)
    if _counts_observations(result):
        summary = _summarize_columns(result.require_sample(), list(moments_by_name), True)
        moments_by_name = {name: column.moments[None] for name, column in summary.columns.items()}
    for name in grid.is_discrete_by_column:
        if name in group_label_by_name:
            yield from _describe_comparisons(grid, group_label_by_name[name])
            continue
        moments = moments_by_name.get(name)
        if moments is None:
            cells = _describe_levels(list(map(str, grid.get_display_values(name))))
        elif result.column_kinds[name] == "numbers":
            value_range = f"{format_number(moments.minimum)} to {format_number(moments.maximum)}"
            cells = [format_number(moments.mean), format_number(moments.sd), value_range]
        else:
            grid.axis_values[name] = [moments.minimum, moments.maximum]
            cells = ["", "", " to ".join(map(format_level, grid.get_display_values(name)))]
        yield name, [name, *cells]


def _describe_comparisons(grid: ReferenceGrid, group_label: str) -> Iterator[tuple[str, list[str]]]:
    """Yield a key and a table row for each comparison of a group."""
    for index, comparison in enumerate(grid.comparison_groups[group_label].comparisons):
        codes = sorted({level.codes[index] for level in grid.axis_values[group_label]})
        levels = [COMPARISON_RESULT_LABELS[code] for code in codes]
        yield comparison.key, [comparison.label, *_describe_levels(levels)]


def _describe_levels(levels: Sequence[str]) -> list[str]:
    """Return the Mean, SD and Values cells of a factor."""
    shown = [*levels[:_MAX_SHOWN_LEVELS], *(["..."] if len(levels) > _MAX_SHOWN_LEVELS else [])]
    return ["", "", f"{format_count(len(levels), 'level')}: {', '.join(shown)}"]
