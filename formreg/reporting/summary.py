"""A model's summary, in R's layout."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsCoefficients, SupportsSumsOfSquares, SupportsWald
from formreg.postestimation.hypothesis.wald import (
    compute_coefficient_tests,
    compute_extra_parameter_tests,
    compute_overall_test,
    format_journal_test,
    get_statistic_letter,
)
from formreg.reporting.context import ReportContext
from formreg.reporting.notes import list_summary_notes
from formreg.tables.blocks import DocumentBlock, TableBlock, Text
from formreg.tables.document import Document
from formreg.tables.journal_notation import typeset_numbers
from formreg.tables.number_format import format_column
from formreg.tables.renderers.plain_text import render_text
from formreg.tables.table import Table

_MAX_BRIEF_COEFFICIENTS = 30
_QUARTILE_DIGITS = 5
# This ratio of the largest residual to the central quartiles leaves those three digits.
_MAX_QUARTILE_RATIO = 100
# Relative to the largest residual, central quartiles below this may be rounding error.
_QUARTILE_ROUNDING_ERROR = 1e-11
_LABELLED_NUMBER = re.compile(r"(?<=: )-?\d[\d.]*(e[-+]\d+)?(?=,| |$)")


class Summary(Document):
    """A model's summary. It prints, renders in notebooks, and saves in any table format.

    Attributes
    ----------
    coefficients : Table or None
        The coefficient table, if the model has coefficients.
    notes : list of str
        The notes on dropped rows, the design, the fit and any selection.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
    >>> fr.lm("y ~ x", data).summary().coefficients["estimate"].round(2).to_dict()
    {'Intercept': 0.13, 'x': 0.97}
    """

    def __init__(self, context: ReportContext) -> None:
        self._context = context
        self.title = f"Summary of {context.result.spec.formula}"

    def __getstate__(self) -> dict[str, object]:
        """Keep only what is printed."""
        names = ("title", "coefficients", "notes", "_blocks", "_input_keys")
        return {name: getattr(self, name) for name in names}

    @cached_property
    def coefficients(self) -> Table | None:
        """The coefficient table, if the model has coefficients."""
        result = self._context.result
        if wald_result := get_capability(result, SupportsWald):
            table = _build_test_table(wald_result)
        elif coefficient_result := get_capability(result, SupportsCoefficients):
            table = _build_estimate_table(coefficient_result)
        else:
            return None
        table.protect_inputs(self._input_keys)
        return table

    @cached_property
    def notes(self) -> list[str]:
        """The notes on dropped rows, the design, the fit and any selection."""
        return list_summary_notes(self._context)

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the call, the residual quartiles, the results and the notes."""
        return list(self._blocks)

    @cached_property
    def _blocks(self) -> list[DocumentBlock]:
        """The value of `build_blocks`, which a pickle stores."""
        notes = [Text(note, "note" if index else "body") for index, note in enumerate(self.notes)]
        quartiles = self._context.compute_residual_quartiles()
        return [
            Text(f"Call:\n{self._context.call}", "code"),
            *([_build_quartile_block(self._context.result, quartiles)] if quartiles else []),
            *self.build_result_blocks(),
            *notes,
        ]

    def build_result_blocks(self, tables: Sequence[Table] = ()) -> list[DocumentBlock]:
        """Return the coefficient table and the lines of fit statistics.

        Parameters
        ----------
        tables : sequence of Table, optional
            Tables that replace the coefficient table.
        """
        lines = self._context.result.format_summary_lines()
        journal_lines = [_convert_to_journal_line(line) for line in lines]
        result = get_capability(self._context.result, SupportsSumsOfSquares)
        if result and result.df_null > result.df_resid:
            overall_test = compute_overall_test(result)
            lines.append(overall_test.format_line())
            journal_lines.append(format_journal_test(overall_test))
        tables = tables or self._list_estimate_tables()
        all_tables = [*self._context.result.build_summary_tables(), *filter(None, tables)]
        journal_form = [Text(line, "note") for line in journal_lines]
        return [
            *(block for table in all_tables for block in table.build_blocks()),
            Text("\n".join(lines), "code", journal_form),
        ]

    def _list_estimate_tables(self) -> list[Table]:
        """Return the tables of the coefficients and of any extra parameters."""
        tables = [] if self.coefficients is None else [self.coefficients]
        result = get_capability(self._context.result, SupportsWald)
        if result and result.extra_parameter_names:
            tables.append(_build_threshold_table(result))
        return tables

    def format_brief(self) -> str:
        """Return the call and the first coefficients, for a model's `repr`."""
        blocks: list[DocumentBlock] = [Text(self._context.call, "code")]
        result = get_capability(self._context.result, SupportsCoefficients)
        if result and len(result.coefficients):
            names, shown = result.coefficient_labels.create_index(), slice(_MAX_BRIEF_COEFFICIENTS)
            hidden_count = len(names) - _MAX_BRIEF_COEFFICIENTS
            notes = [f"... and {hidden_count:,} more: see .coef."] if hidden_count > 0 else []
            columns = {"estimate": result.coefficients[shown]}
            blocks += Table(columns, names[shown], "", notes, na_rep="NA").build_blocks()
        return render_text(blocks)


def _convert_to_journal_line(line: str) -> str:
    """Return the summary's `line` without console padding, and with R² and minus signs."""
    line = " ".join(line.split()).replace("Multiple R-squared:", "R²:")
    line = line.replace("Adjusted R-squared:", "adjusted R²:")
    line = line.replace("Within R-squared:", "within R²:")
    return _LABELLED_NUMBER.sub(lambda match: typeset_numbers(match[0]), line)


def _build_test_table(result: SupportsWald) -> Table:
    """Return each coefficient with its standard error and its test."""
    columns = compute_coefficient_tests(result)
    del columns["lower"], columns["upper"]
    heading = "Coefficients:"
    if aliased_count := np.count_nonzero(np.isnan(result.coefficients)):
        heading += f" ({aliased_count:,} not defined because of singularities)"
    letter = get_statistic_letter(columns.get("df", result.covariance.df))
    titles = {"statistic": f"{letter} value", "p_value": f"Pr(>|{letter}|)"}
    index = result.coefficient_labels.create_index()
    return Table(columns, index, heading, titles=titles, na_rep="NA")


def _build_threshold_table(result: SupportsWald) -> Table:
    """Return each extra parameter with its standard error. Zero is no natural hypothesis."""
    tests = compute_extra_parameter_tests(result)
    columns = {name: tests[name] for name in ("estimate", "se")}
    return Table(columns, result.extra_parameter_names, "Thresholds:")


def _build_estimate_table(result: SupportsCoefficients) -> Table:
    """Return the nonzero coefficients of a result that has no standard errors."""
    nonzero = np.flatnonzero(result.coefficients)
    heading = "Coefficients:"
    if zero_count := len(result.coefficients) - len(nonzero):
        heading += f" ({zero_count:,} more are zero)"
    names = [result.spec.column_names[index] for index in nonzero]
    return Table({"estimate": result.coefficients[nonzero]}, names, heading)


def _build_quartile_block(result: FitResult, quartiles: Sequence[float]) -> TableBlock:
    """Return the table of residual `quartiles`, rounded to five digits of the largest.

    An outlier does not count as the largest, since it would round the central three to 0.
    """
    title = "Weighted residuals:" if result.row_counts.is_weighted else "Residuals:"
    if result.response.has_family:
        title = "Deviance residuals:"
    largest = max(map(abs, quartiles)) or 1.0
    central = max(map(abs, quartiles[1:-1]))
    if central > _QUARTILE_ROUNDING_ERROR * largest:
        largest = min(largest, _MAX_QUARTILE_RATIO * central)
    decimals, rounded = 0, np.array(quartiles)
    if math.isfinite(largest):
        # Without this rounding, a median of 1e-17 would set the digits of all five.
        decimals = _QUARTILE_DIGITS - 1 - math.floor(math.log10(largest))
        rounded = np.round(rounded, decimals)
    cells = [
        cell if "e" in cell or not cell else f"{float(cell):z.{max(decimals, 0)}f}"
        for cell in format_column(rounded)
    ]
    return TableBlock(title, ["Min", "1Q", "Median", "3Q", "Max"], [cells], [quartiles], "rrrrr")
