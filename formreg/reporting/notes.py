"""The notes that summaries, comparison tables and reports attach to a model's results."""

from collections.abc import Sequence
from itertools import islice

from formreg.data.values import Contrast, format_level
from formreg.design.expressions.shifts import iterate_value_names
from formreg.errors import format_count, format_list
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import (
    SupportsCategories,
    SupportsScores,
    SupportsSumsOfSquares,
    SupportsWald,
)
from formreg.formula.hierarchy import iterate_missing_margins
from formreg.formula.terms import Variable
from formreg.postestimation.diagnostics.collinearity import format_alias_equations
from formreg.reporting.context import ReportContext

_MAX_LISTED_ITEMS = 8
# A fit's time grows as the cube of its column count, and from here on is no longer negligible.
_SLOW_COLUMN_COUNT = 1000
_UNIT_BY_COLUMN_KIND = {"dates": "days since 1970-01-01", "durations": "days"}


def list_summary_notes(context: ReportContext) -> list[str]:
    """Return the notes on the rows, the design, the fit and the selection, in that order."""
    result = context.result
    notes = [*list_absorption_notes(result), *list_row_notes(result)]
    notes += [*_list_design_notes(result), *_list_event_notes(result)]
    if wald_result := get_capability(result, SupportsWald):
        notes += _list_inference_notes(wald_result)
    else:
        notes += _format_problems(result)
    if context.selection:
        notes.append(context.selection.note)
    return notes + _list_speed_notes(result)


def list_absorption_notes(result: FitResult) -> list[str]:
    """Return the notes on any absorbed factors and their level counts."""
    wald_result = get_capability(result, SupportsWald)
    if wald_result is None or wald_result.absorbed is None:
        return []
    notes = [f"Absorbed effects: {wald_result.absorbed.format_level_counts()}."]
    if not wald_result.absorbed.structure.is_rank_exact:
        notes.append(
            "Some redundant effects may have been counted, so the residual degrees of freedom are "
            "a lower bound."
        )
    return notes


def _list_speed_notes(result: FitResult) -> list[str]:
    """Return the formula that absorbs the large factors of a slow fit, if there is one."""
    is_slow = result.spec.column_count >= _SLOW_COLUMN_COUNT
    if not (is_slow and get_capability(result, SupportsScores)):
        return []
    return list(filter(None, [result.spec.suggest_absorption()]))


def list_row_notes(result: FitResult) -> list[str]:
    """Return the notes on any frequencies, and on each reason why rows were not used."""
    counts, notes = result.row_counts, list(result.spec.source_metadata.notes)
    if result.has_frequency_weights and counts.is_weighted:
        notes.append(
            f"Weights are frequencies: {format_count(result.observation_count, 'observation')} "
            f"in {format_count(counts.used_count, 'row')}."
        )
    if counts.missing_count:
        by_count = sorted(counts.missing_by_variable.items(), key=lambda item: -item[1])
        causes = [f"{name}: {count:,}" for name, count in by_count]
        if len(causes) > _MAX_LISTED_ITEMS:
            causes[_MAX_LISTED_ITEMS:] = ["..."]
        notes.append(
            f"{format_count(counts.missing_count, 'row')} dropped for missing values "
            f"({', '.join(causes)})."
        )
    if counts.zero_weight_count:
        notes.append(f"{format_count(counts.zero_weight_count, 'row')} left out for zero weight.")
    if counts.excluded_count:
        notes.append(
            f"{format_count(counts.excluded_count, 'row')} dropped, in groups that the absorbed "
            "effects fit perfectly."
        )
    return notes


def _list_design_notes(result: FitResult) -> list[str]:
    """Return the notes on missing margins, the units of dates, and labelled columns."""
    formula, metadata, notes = result.spec.formula, result.spec.source_metadata, []
    missing_margins = iterate_missing_margins(formula, result.column_kinds)
    if labels := [term.label for term in islice(missing_margins, _MAX_LISTED_ITEMS + 1)]:
        notes.append(
            f"The formula lacks the margins {format_list(labels, _MAX_LISTED_ITEMS)}; "
            "hierarchy='complete' would add them."
        )
    variables = filter(None, (*formula.variables, formula.response))
    # The dates that order a shift are not counted in days.
    env = result.spec.env
    used_names = {name for item in variables for name in iterate_value_names(item.node, env)}
    for kind, unit in _UNIT_BY_COLUMN_KIND.items():
        names = [
            name
            for name, column_kind in result.column_kinds.items()
            if column_kind.startswith(kind) and name in used_names
        ]
        if names:
            notes.append(f"{kind.title()} ({', '.join(names)}) count {unit}.")
    notes += [
        f"{name} is numeric, with the labelled codes {codes}."
        for name, codes in metadata.value_labels.items()
    ]
    if legend := metadata.format_legend():
        notes.append(legend)
    return notes


def _list_event_notes(result: FitResult) -> list[str]:
    """Return a note that names the level coded as 1, if the response is a factor."""
    event, response = result.response.event, result.spec.formula.response
    return [f"The event is {response.label} = {event}."] if event and response else []


def _format_problems(result: FitResult) -> list[str]:
    """Return the result's problems as capitalized sentences."""
    return [problem[0].upper() + problem[1:] for problem in result.list_problems()]


def _list_inference_notes(result: SupportsWald) -> list[str]:
    """Return the notes on aliased columns, and on whatever limits the tests."""
    equations = [
        f"Aliased: {name} = {equation}."
        for name, equation in format_alias_equations(result).items()
    ]
    notes = equations[:_MAX_LISTED_ITEMS]
    if hidden_count := len(equations) - len(notes):
        notes.append(f"{hidden_count:,} more columns are aliased: see aliases().")
    notes += _format_problems(result)
    if result.df_resid == 0:
        notes.append("No residual degrees of freedom are left.")
    elif not result.response.has_family and result.solution.is_perfect:
        notes.append(
            "The fit is essentially perfect, so its standard errors and tests measure only "
            "rounding error."
        )
    slope_count = result.df_null - result.df_resid
    if result.covariance_options.clusters and result.covariance.df < slope_count:
        notes.append("There are too few clusters to test all the coefficients at once.")
    return [*notes, *result.covariance.notes]


def list_coding_differences(results: Sequence[FitResult], labels: Sequence[str]) -> list[str]:
    """Return the reasons why coefficients of the same name differ in meaning between models."""
    notes, event_notes = [], list(map(_list_event_notes, results))
    if len(set(map(tuple, event_notes))) > 1:
        for label, model_notes in zip(labels, event_notes, strict=True):
            notes += [f"{label}: {note}" for note in model_notes]
    baselines: dict[Variable, set[tuple[str, ...]]] = {}
    for spec in (result.spec for result in results):
        for variable in spec.formula.variables:
            factor = spec.factors.get(variable.key)
            if factor and not isinstance(factor.contrast.base, str):
                # Default treatment contrasts depend on the first level, and others on all levels.
                baseline = factor.levels[:1] if factor.contrast == Contrast() else factor.levels
                baselines.setdefault(variable, set()).add(baseline)
    return notes + [
        f"The models have different levels of {variable.label}, so its coefficients are measured "
        "against different baselines."
        for variable, distinct_baselines in baselines.items()
        if len(distinct_baselines) > 1
    ]


def list_comparison_notes(result: FitResult) -> list[str]:
    """Return what a column of estimates and fit statistics does not show about `result`."""
    notes = [*result.list_comparison_notes(), *_format_problems(result)]
    categorical = get_capability(result, SupportsCategories)
    if categorical and not categorical.shares_slopes:
        baseline = format_level(categorical.outcomes[0])
        notes.append(f"Each outcome's coefficients are against the outcome {baseline}.")
    if offsets := result.spec.formula.rhs.offsets:
        notes.append(f"With {' + '.join(offset.label for offset in offsets)}.")
    linear_result = get_capability(result, SupportsSumsOfSquares)
    if linear_result and linear_result.constant_coordinates is None:
        notes.append("There is no constant, so R² is measured from zero and not from the mean.")
    return notes
