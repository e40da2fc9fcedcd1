"""A publication table of one model."""

import math
from collections.abc import Sequence

import numpy as np

from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsWald
from formreg.reporting.coefficient_rows import CoefficientRow, align_coefficients
from formreg.reporting.context import ReportContext
from formreg.reporting.display_names import format_variable, list_reference_levels
from formreg.reporting.fit_statistics import (
    collect_statistics,
    format_statistic,
    format_statistic_name,
)
from formreg.reporting.notes import list_absorption_notes, list_comparison_notes, list_row_notes
from formreg.reporting.table_options import Statistic, TableOptions
from formreg.tables.blocks import CENTERED_COLUMN, NUMBER_COLUMN, DocumentBlock, TableBlock, Text
from formreg.tables.journal_notation import format_journal_p_value, format_star_legend
from formreg.tables.number_format import format_p_value, format_stars
from formreg.tables.table import Table

_RATIO_TITLE_BY_LINK = {"logit": "Odds ratio", "cloglog": "Hazard ratio"}


class ModelTable(Table):
    """A table with a row for each coefficient: its estimate, its `statistics` and its p-value.

    A table with a `heading` is part of a report. It has no fit statistics and no notes on the fit,
    because the report gives them.
    """

    def __init__(
        self,
        context: ReportContext,
        options: TableOptions,
        statistics: Sequence[Statistic],
        heading: str = "",
    ) -> None:
        result, is_standalone = context.result, not heading
        has_tests = get_capability(result, SupportsWald) is not None
        self._options = options
        self._rows = align_coefficients([result], options)
        self._statistics = list(dict.fromkeys([*statistics, "p"])) if has_tests else []
        self._estimate_title = get_ratio_title(result) if options.exponentiate else "Estimate"
        self._footer = [
            (format_statistic_name(name, options.labels or {}), format_statistic(name, value))
            for name, (value,) in (collect_statistics([result]) if is_standalone else {}).items()
        ]
        notes = _list_coding_notes(result, self._rows, options)
        if is_standalone:
            notes = [*_list_response_notes(result, options), *notes, *_list_fit_notes(context)]
        names = ["estimate", "se", "p_value", "lower", "upper"]
        entries = np.array([row.entries[0] for row in self._rows]).reshape(-1, len(names))
        columns = dict(zip(names if has_tests else names[:1], entries.T, strict=False))
        super().__init__(
            columns, [row.name for row in self._rows], options.caption or heading, notes
        )
        self.title = options.caption or f"Coefficients of {result.spec.formula}"

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the table and its notes."""
        table = self._build_table_block(is_journal=False)
        legend = self._build_legend(is_journal=False)
        return [table, *legend, *(Text(note, "note") for note in self.notes)]

    def _build_legend(self, is_journal: bool) -> list[Text]:
        """Return the legend of the stars, if the table can have any."""
        symbols = self._options.get_star_symbols(is_journal)
        if not (symbols and self._statistics):
            return []
        journal_form = None if is_journal else self._build_legend(is_journal=True)
        return [Text(format_star_legend(symbols), "note", journal_form)]

    def _build_table_block(self, is_journal: bool) -> TableBlock:
        """Return the printed table, in journal or console notation."""
        options = self._options
        titles = {"se": "SE", "ci": options.interval_title, "p": "p" if is_journal else "p-value"}
        header = ["", self._estimate_title, "", *(titles[name] for name in self._statistics)]
        rows = [self._format_row(row, is_journal) for row in self._rows]
        rows += [[name, text, *[""] * (len(header) - 2)] for name, text in self._footer]
        value_names = {"se": ["se"], "ci": ["lower", "upper"], "p": ["p_value"]}
        names = [name for statistic in self._statistics for name in value_names[statistic]]
        value_columns = [self._columns[name].tolist() for name in ("estimate", *names)]
        row_labels = [row.get_label(is_journal) for row in self._rows]
        number_type = CENTERED_COLUMN if is_journal else NUMBER_COLUMN
        return TableBlock(
            self.heading,
            header,
            rows,
            values=list(zip(row_labels, *value_columns, strict=True)),
            column_types=f"l{number_type}s{number_type * len(self._statistics)}",
            rule_indices=[len(self._rows)] if self._footer else [],
            value_header=["", self._estimate_title, *(self.titles.get(n) or n for n in names)],
            label=options.float_label,
            journal_form=None if is_journal else [self._build_table_block(is_journal=True)],
        )

    def _format_row(self, row: CoefficientRow, is_journal: bool) -> list[str]:
        """Return the cells of one coefficient."""
        options, (entry,) = self._options, row.entries
        assert entry is not None
        estimate, standard_error, lower, upper = (
            options.format_value(value, row.smallest_magnitude)
            for value in (entry.estimate, entry.standard_error, entry.lower, entry.upper)
        )
        format_p = format_journal_p_value if is_journal else format_p_value
        cells = {"se": standard_error, "ci": f"[{lower}, {upper}]", "p": format_p(entry.p_value)}
        if math.isnan(entry.standard_error):
            cells = dict.fromkeys(cells, "")
        stars = format_stars(entry.p_value, options.get_star_symbols(is_journal))
        return [
            row.get_label(is_journal),
            estimate,
            stars,
            *map(cells.__getitem__, self._statistics),
        ]


def get_ratio_title(result: FitResult) -> str:
    """Return what the exponentiated coefficients of `result` are, such as "Odds ratio"."""
    family, link = result.response.family, result.response.link
    if link.name in _RATIO_TITLE_BY_LINK:
        return _RATIO_TITLE_BY_LINK[link.name]
    if family.name in ("binomial", "quasibinomial"):
        return "Risk ratio"
    return "Rate ratio" if family.is_discrete or family.name == "quasipoisson" else "Ratio"


def _list_response_notes(result: FitResult, options: TableOptions) -> list[str]:
    """Return a note that names the response, with its event level if it is a factor."""
    response = result.spec.formula.response
    if response is None:
        return []
    event = f" = {result.response.event}" if result.response.event else ""
    return [f"Response: {format_variable(response, options.labels or {}, is_factor=True)}{event}."]


def _list_coding_notes(
    result: FitResult, rows: Sequence[CoefficientRow], options: TableOptions
) -> list[str]:
    """Return the notes on the reference levels of `rows`, and on exponentiation."""
    shown_keys = {row.term.key for row in rows if row.term}
    variables = [
        term.variables[0]
        for term in result.spec.terms
        if len(term.variables) == 1 and term.key in shown_keys
    ]
    entries = list_reference_levels(result.spec, variables, options.labels or {})
    notes = [f"Reference level{'s' * (len(entries) > 1)}: {'; '.join(entries)}."] if entries else []
    if options.exponentiate and get_capability(result, SupportsWald):
        notes.append("Intervals are Wald intervals, computed on the link scale.")
    if options.exponentiate and any(
        row.term is None and row.column_name == "Intercept" for row in rows
    ):
        notes.append("The exponentiated intercept is a baseline value, not a ratio.")
    if options.exponentiate and any(
        not row.term and row.column_name != "Intercept" for row in rows
    ):
        notes.append("The exponentiated thresholds are baseline values, not ratios.")
    return notes


def _list_fit_notes(context: ReportContext) -> list[str]:
    """Return the notes on dropped rows, the fit, the covariance and any selection."""
    result = context.result
    notes = [
        *list_absorption_notes(result),
        *list_row_notes(result),
        *list_comparison_notes(result),
    ]
    if wald_result := get_capability(result, SupportsWald):
        notes += wald_result.covariance.notes
    return [*notes, context.selection.note] if context.selection else notes
