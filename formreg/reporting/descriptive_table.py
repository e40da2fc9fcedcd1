"""A table of descriptive statistics: means with SDs, counts with percentages, missing values."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from formreg.data.values import DateColumn, format_level
from formreg.design.expressions.streaming_statistics import Moments
from formreg.errors import DataError
from formreg.reporting.column_summaries import (
    ColumnSummary,
    DataSummary,
    GroupLabel,
    check_group_count,
)
from formreg.reporting.table_options import TableOptions
from formreg.tables.blocks import INDENT, DocumentBlock, TableBlock, Text
from formreg.tables.table import Table

_SD_SIGNIFICANT_DIGITS = 3
# A column with more levels, such as an identifier, is listed only if `columns` names it.
MAX_DEFAULT_LEVEL_COUNT = 20
_NO_MOMENTS = Moments.from_values(np.empty(0))


class DescriptiveTable(Table):
    """A table with rows for each variable, and columns for all rows and for each group of `by`.

    `options` supplies the labels and the caption. `digits` is the number of decimals of means and
    SDs, or None to derive it from each SD. A variable with more than `max_level_count` levels gets
    only a count of them.
    """

    def __init__(
        self,
        summary: DataSummary,
        by: str | None,
        options: TableOptions,
        digits: int | None = None,
        max_level_count: float = MAX_DEFAULT_LEVEL_COUNT,
    ) -> None:
        labels = options.labels or {}
        groups_by_title = _list_groups(summary, by, labels)
        self._group_sets = list(groups_by_title.values())
        self._row_counts = [
            sum(summary.row_counts[group] for group in groups) for groups in self._group_sets
        ]
        self._float_label = options.float_label
        self._printed_rows = [["N", *(f"{count:,}" for count in self._row_counts)]]
        self._values: list[tuple[str, Sequence[float]]] = [("N", self._row_counts)]
        notes = []
        for name, column in summary.columns.items():
            label = labels.get(name, name)
            has_levels = any(column.level_counts.values())
            if has_levels and any(moments.count for moments in column.moments.values()):
                raise DataError(
                    f"column {name!r} has numbers in some rows and text in others. Convert it to "
                    "one type."
                )
            if has_levels:
                counts = self._add_level_rows(name, label, column, max_level_count)
            else:
                counts = self._add_moment_rows(name, label, column, digits)
            missing_counts = np.subtract(self._row_counts, counts).tolist()
            self._values.append((f"{name} (missing)", missing_counts))
            if missing_counts[0]:
                self._printed_rows.append([f"{INDENT}Missing", *(f"{n:,}" for n in missing_counts)])
                if has_levels:
                    notes = ["Percentages exclude missing values."]
        index, value_rows = zip(*self._values, strict=True)
        columns = dict(zip(groups_by_title, np.array(value_rows, float).T, strict=True))
        super().__init__(columns, index, options.caption or "", notes)
        self.title = options.caption or "Descriptive statistics"

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the table and its notes."""
        table = TableBlock(
            self.heading,
            ["", *self.columns],
            self._printed_rows,
            values=[[name, *values] for name, values in self._values],
            column_types="l" + "r" * len(self.columns),
            label=self._float_label,
        )
        journal_table = replace(table, column_types="l" + "c" * len(self.columns))
        notes = [Text(note, "note") for note in self.notes]
        return [replace(table, journal_form=[journal_table]), *notes]

    def _add_level_rows(
        self, name: str, label: str, column: ColumnSummary, max_level_count: float
    ) -> list[int]:
        """Add the rows of a categorical `column`, and return its non-missing counts."""
        assert column.levels is not None
        counters = [
            sum((column.level_counts.get(group, Counter()) for group in groups), Counter[str]())
            for groups in self._group_sets
        ]
        totals = [counter.total() for counter in counters]
        if len(counters[0]) > max_level_count:
            level_counts = list(map(len, counters))
            self._values.append((f"{name} (distinct)", level_counts))
            self._printed_rows.append(
                [f"{label}, distinct values", *(f"{n:,}" for n in level_counts)]
            )
            return totals
        self._printed_rows.append([f"{label}, n (%)", *[""] * len(counters)])
        for level in column.levels.order_labels(name):
            counts = [counter[level] for counter in counters]
            percents = [
                100 * count / total if total else math.nan
                for count, total in zip(counts, totals, strict=True)
            ]
            self._values += [(f"{name}[{level}] (n)", counts), (f"{name}[{level}] (%)", percents)]
            cells = [
                "0" if math.isnan(percent) else f"{count:,} ({percent:.1f}%)"
                for count, percent in zip(counts, percents, strict=True)
            ]
            self._printed_rows.append([INDENT + level, *cells])
        return totals

    def _add_moment_rows(
        self, name: str, label: str, column: ColumnSummary, digits: int | None
    ) -> list[int]:
        """Add the row of a `column` of numbers or dates, and return its non-missing counts."""
        group_moments = [
            reduce(
                Moments.merge_moments,
                (column.moments.get(g, _NO_MOMENTS) for g in groups),
                _NO_MOMENTS,
            )
            for groups in self._group_sets
        ]
        means = [moments.mean if moments.count else math.nan for moments in group_moments]
        sds = [moments.sd for moments in group_moments]
        self._values += [(f"{name} (mean)", means), (f"{name} (sd)", sds)]
        date_type = column.date_type
        if date_type and not date_type.is_duration:
            cells = [_format_date_range(date_type, moments) for moments in group_moments]
            self._printed_rows.append([f"{label}, range", *cells])
        else:
            decimals = _choose_decimals(means[0], sds[0]) if digits is None else digits
            cells = [_format_mean(mean, sd, decimals) for mean, sd in zip(means, sds, strict=True)]
            unit = " in days" if date_type else ""
            self._printed_rows.append([f"{label}{unit}, mean (SD)", *cells])
        return [moments.count for moments in group_moments]


def _list_groups(
    summary: DataSummary, by: str | None, labels: Mapping[str, str]
) -> dict[str, list[GroupLabel]]:
    """Return the groups that each column of the table covers, by column title."""
    groups_by_title = {"Overall": list(summary.row_counts)}
    if by is None or summary.group_levels is None:
        return groups_by_title
    check_group_count(by, len(summary.row_counts))
    label = labels.get(by, by)
    for level in summary.group_levels.order_labels(by):
        groups_by_title[f"{label}: {level}"] = [level]
    if summary.row_counts[None]:
        groups_by_title[f"{label} missing"] = [None]
    return groups_by_title


def _choose_decimals(mean: float, sd: float) -> int:
    """Return the decimals that show three digits of `sd` or, if it is 0 or NaN, of `mean`."""
    magnitude = next((value for value in (sd, abs(mean)) if value > 0), 1.0)
    return max(0, _SD_SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude)))


def _format_mean(mean: float, sd: float, decimals: int) -> str:
    """Return "mean (SD)", with NA for a value that is not defined."""
    mean_text, sd_text = (
        "NA" if math.isnan(value) else f"{value:z,.{decimals}f}" for value in (mean, sd)
    )
    return mean_text if math.isnan(mean) else f"{mean_text} ({sd_text})"


def _format_date_range(date_type: DateColumn, moments: Moments) -> str:
    """Return the first and the last date of `moments`, or "NA" if it has no values."""
    if not moments.count:
        return "NA"
    limits = replace(date_type, numbers=np.array([moments.minimum, moments.maximum]))
    return " to ".join(map(format_level, limits.convert_to_series()))
