"""The coefficients of several models, aligned in rows for a comparison table."""

import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from formreg.data.values import format_level
from formreg.errors import OptionError, format_suggestion
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsCoefficients, SupportsWald
from formreg.formula.terms import Term
from formreg.postestimation.hypothesis.wald import (
    compute_coefficient_tests,
    compute_extra_parameter_tests,
)
from formreg.reporting.display_names import format_coefficient
from formreg.reporting.table_options import TableOptions, convert_to_names

# A coefficient name's components: the text between colons outside brackets and backticks.
_NAME_COMPONENT = re.compile(r"(?:`[^`]*`|\[[^\]]*\]|\([^)]*\)|[^:])+")

# The term index of a parameter that has no design column. Its rows come last.
_EXTRA_PARAMETER = -2


class CoefficientEntry(NamedTuple):
    """One model's coefficient. Without standard errors, all fields but the first are NaN."""

    estimate: float
    standard_error: float = math.nan
    p_value: float = math.nan
    lower: float = math.nan
    upper: float = math.nan

    @np.errstate(over="ignore")
    def convert_to_ratio(self) -> CoefficientEntry:
        """Return the exponentiated estimate and limits, with a delta-method standard error."""
        ratio, lower, upper = np.exp([self.estimate, self.lower, self.upper]).tolist()
        return CoefficientEntry(ratio, ratio * self.standard_error, self.p_value, lower, upper)


class CoefficientRow(NamedTuple):
    """A coefficient in each model.

    Attributes
    ----------
    name
        The row's key in the table's index.
    console_label, journal_label
        The printed names.
    term
        The coefficient's term, or None for the intercept.
    entries
        The entry of each model; None for a model that lacks the coefficient.
    column_name
        `name` without its outcome.
    """

    name: str
    console_label: str
    journal_label: str
    term: Term | None
    entries: list[CoefficientEntry | None]
    column_name: str

    @property
    def smallest_magnitude(self) -> float:
        """The smallest positive standard error or, without one, absolute estimate; else 0."""
        magnitudes = (
            entry.standard_error if entry.standard_error > 0 else abs(entry.estimate)
            for entry in filter(None, self.entries)
        )
        return min((magnitude for magnitude in magnitudes if magnitude > 0), default=0.0)

    def get_label(self, is_journal: bool) -> str:
        """Return the printed name, in journal or console notation."""
        return self.journal_label if is_journal else self.console_label


def align_coefficients(results: Sequence[FitResult], options: TableOptions) -> list[CoefficientRow]:
    """Return a row for each selected coefficient, grouped by term, with lower-order terms first.

    Different spellings of one coefficient, such as a:b and b:a, share a row.
    """
    labels = options.labels or {}
    _check_label_keys(results, labels)
    rows: dict[object, CoefficientRow] = {}
    sort_keys: dict[object, tuple[int, int, int]] = {}
    outcome_positions: dict[str, int] = {}
    term_positions: dict[frozenset[str], int] = {}
    for model_index, result in enumerate(results):
        spec = result.spec
        for (outcome, name, term_index), entry in zip(
            _list_parameters(result), _list_entries(result, options), strict=True
        ):
            term = spec.terms[term_index] if term_index >= 0 else None
            term_key = term.key if term else frozenset()
            row_key = outcome, term_key, _normalize_name(name)
            if row_key not in rows:
                term_position = term_positions.setdefault(term_key, len(term_positions))
                outcome_position = outcome_positions.setdefault(outcome, len(outcome_positions))
                if term_index == _EXTRA_PARAMETER:
                    outcome_position = sys.maxsize
                sort_keys[row_key] = outcome_position, len(term_key), term_position
                label = format_coefficient(name, term, spec, labels)
                entries: list[CoefficientEntry | None] = [None] * len(results)
                flat_name = f"{outcome}:{name}" if outcome else name
                if outcome:
                    label = f"{labels.get(outcome, outcome)}: {label}"
                rows[row_key] = CoefficientRow(
                    flat_name, label if labels else flat_name, label, term, entries, name
                )
            rows[row_key].entries[model_index] = entry
    ordered = [rows[row_key] for row_key in sorted(rows, key=sort_keys.__getitem__)]
    indices = _select_row_indices(ordered, options)
    if options.rename:
        names = _rename_coefficients([row.name for row in ordered], options.rename)
        ordered = [
            row
            if name == row.name
            else row._replace(name=name, console_label=name, journal_label=name)
            for name, row in zip(names, ordered, strict=True)
        ]
    return [ordered[index] for index in indices]


def _list_parameters(result: FitResult) -> list[tuple[str, str, int]]:
    """Return the outcome or "", the name and the term index of each parameter of `result`."""
    coefficient_result = get_capability(result, SupportsCoefficients)
    if coefficient_result is None:
        return []
    labels = coefficient_result.coefficient_labels
    outcomes = map(format_level, labels.outcomes or [""] * len(labels.names))
    term_indices = result.spec.term_index_by_column[labels.columns].tolist()
    parameters = list(zip(outcomes, labels.names, term_indices, strict=True))
    if wald_result := get_capability(result, SupportsWald):
        parameters += [("", name, _EXTRA_PARAMETER) for name in wald_result.extra_parameter_names]
    return parameters


def _list_entries(result: FitResult, options: TableOptions) -> list[CoefficientEntry]:
    """Return an entry for each parameter; none for a result without coefficients."""
    entries = []
    if wald_result := get_capability(result, SupportsWald):
        tests = compute_coefficient_tests(wald_result, options.level)
        if wald_result.extra_parameter_names:
            extra_tests = compute_extra_parameter_tests(wald_result, options.level)
            tests = {name: np.append(tests[name], extra_tests[name]) for name in extra_tests}
        columns = (tests[name].tolist() for name in ("estimate", "se", "p_value", "lower", "upper"))
        entries = list(map(CoefficientEntry, *columns, strict=True))
    elif coefficient_result := get_capability(result, SupportsCoefficients):
        entries = list(map(CoefficientEntry, coefficient_result.coefficients.tolist()))
    if not options.exponentiate:
        return entries
    result.response.require_ratio_link()
    return [entry.convert_to_ratio() for entry in entries]


def _check_label_keys(results: Sequence[FitResult], labels: Mapping[str, str]) -> None:
    """Raise OptionError if a key of `labels` is no column, variable or coefficient of a model."""
    if not labels:
        return
    names = []
    for result in results:
        formula = result.spec.formula
        wald_result = get_capability(result, SupportsWald)
        clusters = wald_result.covariance_options.clusters if wald_result else ()
        for variable in (*formula.list_variables(), *clusters):
            names += [*variable.iterate_names(), variable.label, variable.display_name]
        names += result.spec.column_names
        names += [key for parameter in _list_parameters(result) for key in parameter[:2] if key]
    known_names = dict.fromkeys(names)
    for key in labels:
        if key not in known_names:
            suggestion = format_suggestion(key, known_names, "names")
            raise OptionError(f"labels: no model has the column {key!r}. {suggestion}")


def _select_row_indices(rows: Sequence[CoefficientRow], options: TableOptions) -> list[int]:
    """Return the indices of the `rows` that `keep` lists, in its order, and `omit` does not."""
    kept_names = convert_to_names("keep", options.keep)
    omitted_names = convert_to_names("omit", options.omit) or []
    indices: Iterable[int] = range(len(rows))
    if kept_names is not None:
        indices = [index for name in kept_names for index in _find_rows("keep", name, rows)]
    omitted = {index for name in omitted_names for index in _find_rows("omit", name, rows)}
    return [index for index in dict.fromkeys(indices) if index not in omitted]


def _find_rows(option: str, name: str, rows: Sequence[CoefficientRow]) -> list[int]:
    """Return the indices of the `rows` of the term or coefficient `name`.

    If there are none, `name` may be the column of main effects such as C(name) or poly(name, 2).
    """
    key = _normalize_name("Intercept" if name == "(Intercept)" else name)
    term_indices, column_indices = [], []
    for index, row in enumerate(rows):
        variables = row.term.variables if row.term else ()
        spellings = [row.name, row.column_name]
        if row.term:
            spellings += [row.term.label, ":".join(variable.display_name for variable in variables)]
        if key in map(_normalize_name, spellings):
            term_indices.append(index)
        elif len(variables) == 1 and name in variables[0].iterate_names():
            column_indices.append(index)
    if indices := term_indices or column_indices:
        return indices
    term_labels = dict.fromkeys(row.term.label if row.term else row.name for row in rows)
    suggestion = format_suggestion(name, term_labels, "terms")
    raise OptionError(f"{option}: no model has the term {name!r}. {suggestion}")


def _normalize_name(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a key for `name` that ignores component order, and spacing outside level labels."""
    components = _NAME_COMPONENT.findall(name)
    expressions = ("".join(component.split()).replace("**", "^") for component in components)
    levels = ("".join(re.findall(r"\[.*\]$", component)) for component in components)
    return tuple(sorted(expressions)), tuple(sorted(levels))


def _rename_coefficients(names: list[str], rename: Mapping[str, str]) -> list[str]:
    """Return `names` with `rename` applied to whole names, their components, or variables."""

    def rename_component(component: str) -> str:
        variable, bracket, level = component.partition("[")
        return rename.get(component) or rename.get(variable, variable) + bracket + level

    valid_keys = {
        key
        for name in names
        for component in (name, *_NAME_COMPONENT.findall(name))
        for key in (component, component.partition("[")[0])
    }
    for key in rename:
        if key not in valid_keys:
            suggestion = format_suggestion(str(key), names, "coefficients")
            raise OptionError(f"rename: no model has {key!r}. {suggestion}")
    new_names = [
        rename.get(name) or ":".join(map(rename_component, _NAME_COMPONENT.findall(name)))
        for name in names
    ]
    if len(set(new_names)) < len(set(names)):
        raise OptionError("rename gives two coefficients the same label.")
    return new_names
