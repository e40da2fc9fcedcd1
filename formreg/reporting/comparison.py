"""A publication table of several models side by side."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsLikelihood, SupportsLoss, SupportsWald
from formreg.postestimation.hypothesis.comparability import describe_sample_mismatch
from formreg.reporting.coefficient_rows import CoefficientEntry, CoefficientRow, align_coefficients
from formreg.reporting.context import ReportContext
from formreg.reporting.display_names import format_variable
from formreg.reporting.fit_statistics import (
    collect_statistics,
    format_statistic,
    format_statistic_name,
)
from formreg.reporting.model_table import get_ratio_title
from formreg.reporting.notes import list_coding_differences, list_comparison_notes
from formreg.reporting.table_options import TableOptions
from formreg.tables.blocks import CENTERED_COLUMN, NUMBER_COLUMN, DocumentBlock, TableBlock, Text
from formreg.tables.journal_notation import format_journal_p_value, format_star_legend
from formreg.tables.number_format import format_p_value, format_stars
from formreg.tables.table import Table

# For each statistic, the suffix of each of its rows in the index, and the field of the entry.
_FIELDS_BY_STATISTIC = {
    "se": {"(se)": "standard_error"},
    "ci": {"(lower)": "lower", "(upper)": "upper"},
    "p": {"(p)": "p_value"},
}


class ComparisonTable(Table):
    """A table with a column for each model: estimates with a statistic, then fit statistics."""

    def __init__(
        self, contexts: Sequence[ReportContext], names: Sequence[str], options: TableOptions
    ) -> None:
        results, labels = [context.result for context in contexts], options.labels or {}
        self._options = options
        self._rows = align_coefficients(results, options)
        withheld_reasons = _find_incomparable_likelihoods(results, names)
        statistics = collect_statistics(results, withheld_reasons.keys())
        descriptions = _describe_models(contexts, labels)
        self._footer = [*descriptions.items()]
        self._footer += [
            (format_statistic_name(name, labels), [format_statistic(name, v) for v in values])
            for name, values in statistics.items()
        ]

        values: dict[str, list[float]] = {}
        self._value_rows: list[list[object]] = []
        for row in self._rows:
            for suffix, field in {
                "": "estimate",
                **_FIELDS_BY_STATISTIC[options.statistic],
            }.items():
                numbers = [getattr(entry, field) if entry else math.nan for entry in row.entries]
                values[f"{row.name} {suffix}" if suffix else row.name] = numbers
                if not (suffix and np.isnan(numbers).all()):
                    self._value_rows.append([suffix or row.console_label, *numbers])
        self._value_rows += [[name, *row] for name, row in descriptions.items()]
        self._value_rows += [[name, *row] for name, row in statistics.items()]
        has_errors = any(
            entry and not math.isnan(entry.standard_error)
            for row in self._rows
            for entry in row.entries
        )
        notes = [self._format_legend(is_journal=False)] if has_errors else []
        notes += _list_model_notes(contexts, names, withheld_reasons.values())
        if options.exponentiate:
            ratios = " or ".join(dict.fromkeys(f"{get_ratio_title(r).lower()}s" for r in results))
            shows_errors = has_errors and options.statistic == "se"
            method = ", with standard errors by the delta method" * shows_errors
            notes.append(f"Estimates are exponentiated to {ratios}{method}.")
        matrix = np.array([*values.values(), *statistics.values()])
        columns = dict(zip(names, matrix.T, strict=True))
        super().__init__(columns, [*values, *statistics], options.caption or "", notes)
        self.title = options.caption or "Comparison of models"

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the table and its notes."""
        legend = self._format_legend(is_journal=False)
        journal_legend = [Text(self._format_legend(is_journal=True), "note")]
        notes = [Text(n, "note", journal_legend if n == legend else None) for n in self.notes]
        return [self._build_table_block(is_journal=False), *notes]

    def _format_legend(self, is_journal: bool) -> str:
        """Return the note that explains the statistic and the stars."""
        options = self._options
        description = {
            "se": "Standard errors in parentheses.",
            "ci": f"{100 * options.level:g}% Wald confidence intervals in brackets.",
            "p": "p-values in parentheses.",
        }[options.statistic]
        return f"{description} {format_star_legend(options.get_star_symbols(is_journal))}".strip()

    def _build_table_block(self, is_journal: bool) -> TableBlock:
        """Return the printed table, with a column of numbers and one of stars for each model."""
        body = [cells for row in self._rows for cells in self._format_rows(row, is_journal)]
        footer = [_add_empty_stars(name, texts) for name, texts in self._footer]
        number_type = CENTERED_COLUMN if is_journal else NUMBER_COLUMN
        return TableBlock(
            self.heading,
            _add_empty_stars("", self.columns),
            [*body, *footer],
            self._value_rows,
            column_types="l" + f"{number_type}s" * len(self.columns),
            rule_indices=[len(body)],
            value_header=["", *self.columns],
            label=self._options.float_label,
            journal_form=None if is_journal else [self._build_table_block(is_journal=True)],
        )

    def _format_rows(self, row: CoefficientRow, is_journal: bool) -> list[list[str]]:
        """Return the printed row of estimates and, if any model has it, of the statistic."""
        options, smallest = self._options, row.smallest_magnitude
        symbols = options.get_star_symbols(is_journal)
        estimates, statistics = [row.get_label(is_journal)], []
        for entry in row.entries:
            estimates.append(options.format_value(entry.estimate, smallest) if entry else "")
            estimates.append(format_stars(entry.p_value, symbols) if entry else "")
            statistics.append(self._format_statistic(entry, smallest, is_journal) if entry else "")
        return [estimates, _add_empty_stars("", statistics)] if any(statistics) else [estimates]

    def _format_statistic(self, entry: CoefficientEntry, smallest: float, is_journal: bool) -> str:
        """Return the text below the estimate of `entry`; empty if it has no standard error."""
        options = self._options
        if math.isnan(entry.standard_error):
            return ""
        if options.statistic == "se":
            return f"({options.format_value(entry.standard_error, smallest)})"
        if options.statistic == "p":
            format_p = format_journal_p_value if is_journal else format_p_value
            return f"({format_p(entry.p_value, na_rep='NA')})"
        lower, upper = (options.format_value(end, smallest) for end in (entry.lower, entry.upper))
        return f"[{lower}, {upper}]"


def _add_empty_stars(row_label: str, texts: Iterable[str]) -> list[str]:
    """Return a printed row with an empty cell of stars after each of `texts`."""
    return [row_label, *(cell for text in texts for cell in (text, ""))]


def _list_model_notes(
    contexts: Sequence[ReportContext], labels: Sequence[str], withheld_reasons: Iterable[str]
) -> list[str]:
    """Return the notes on coding, on each fit, on withheld criteria, and on selection."""
    notes = list_coding_differences([context.result for context in contexts], labels)
    notes += _merge_notes(labels, [list_comparison_notes(context.result) for context in contexts])
    notes += dict.fromkeys(withheld_reasons)
    selections = [[context.selection.note] if context.selection else [] for context in contexts]
    return notes + _merge_notes(labels, selections)


def _merge_notes(labels: Sequence[str], notes_by_model: Sequence[Sequence[str]]) -> list[str]:
    """Return each distinct note once, after the labels of the models that have it."""
    labels_by_note: dict[str, list[str]] = {}
    for label, notes in zip(labels, notes_by_model, strict=True):
        for note in notes:
            labels_by_note.setdefault(note, []).append(label)
    return [f"{', '.join(group)}: {note}" for note, group in labels_by_note.items()]


def _describe_models(
    contexts: Sequence[ReportContext], labels: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return the texts for the response, the method and the covariance, by row label."""
    results = [context.result for context in contexts]
    responses = [result.spec.formula.response for result in results]
    names = [format_variable(item, labels, is_factor=True) if item else "" for item in responses]
    texts = {"Response": names}
    function_names = [context.function_name for context in contexts]
    if len(set(function_names)) > 1:
        texts["Estimator"] = function_names
    if any(result.response.has_family for result in results):
        texts["Family"] = [result.response.family.name for result in results]
        texts["Link"] = [result.response.link.name for result in results]
    texts |= _describe_absorbed_effects(results, labels)
    if any(covariances := [_describe_covariance(result, labels) for result in results]):
        texts["Std. errors"] = covariances
    return texts


def _describe_absorbed_effects(
    results: Sequence[FitResult], labels: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return a row for each factor that any of `results` absorbs, which says which of them do."""
    # Terms with the same names share a row, such as year and C(year), or a:b and b:a.
    title_by_key: dict[frozenset[str], str] = {}
    rows: dict[str, list[str]] = {}
    for index, result in enumerate(results):
        for term in result.spec.formula.absorbed_terms:
            names = [format_variable(item, labels, is_factor=True) for item in term.variables]
            title = title_by_key.setdefault(frozenset(names), f"Fixed effects: {' × '.join(names)}")
            rows.setdefault(title, ["No"] * len(results))[index] = "Yes"
    return rows


def _describe_covariance(result: FitResult, labels: Mapping[str, str]) -> str:
    """Return the kind of standard errors, or an empty string if there are none."""
    wald_result = get_capability(result, SupportsWald)
    if wald_result is None:
        return ""
    options = wald_result.covariance_options
    if options.clusters:
        names = (format_variable(variable, labels) for variable in options.clusters)
        return f"by {' and '.join(names)}"
    return "sandwich" if get_capability(result, SupportsLoss) else options.kind


def _describe_likelihood_mismatch(
    first: SupportsLikelihood, second: SupportsLikelihood
) -> str | None:
    """Return why the two likelihoods are not comparable, or None if they are."""
    if first.sample is None or second.sample is None:
        return "a saved model has no rows by which to check that they share their data."
    if first.is_restricted != second.is_restricted:
        return "only one of them was fitted by REML. Use reml=False."
    if first.is_restricted and set(first.spec.column_names) != set(second.spec.column_names):
        return "REML likelihoods compare only for the same fixed effects. Use reml=False."
    if first.response.family.is_discrete != second.response.family.is_discrete:
        return "one likelihood is a probability and the other a density."
    return describe_sample_mismatch(first, second, ("rows", "response", "weights"))


def _find_incomparable_likelihoods(
    results: Sequence[FitResult], labels: Sequence[str]
) -> dict[int, str]:
    """Return a note, by model index, for each model outside the largest comparable group."""
    groups: list[list[int]] = []
    likelihood_results = {
        index: likelihood_result
        for index, result in enumerate(results)
        if (likelihood_result := get_capability(result, SupportsLikelihood))
        and not math.isnan(likelihood_result.log_likelihood)
    }
    for index, result in likelihood_results.items():
        for group in groups:
            if _describe_likelihood_mismatch(likelihood_results[group[0]], result) is None:
                group.append(index)
                break
        else:
            groups.append([index])
    if len(groups) < 2:
        return {}
    largest_group = max(groups, key=len)
    reference, reasons = largest_group[0], {}
    for index in (index for group in groups if group is not largest_group for index in group):
        reason = _describe_likelihood_mismatch(
            likelihood_results[reference], likelihood_results[index]
        )
        reasons[index] = (
            f"AIC and BIC cannot be compared between {labels[reference]} and {labels[index]}: "
            f"{reason}"
        )
    if len(largest_group) == 1:
        reasons[reference] = next(iter(reasons.values()))
    return reasons
