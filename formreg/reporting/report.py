"""A report on one or more models."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from formreg.design.row_options import is_attached_array
from formreg.errors import FormregError, OptionError, format_count
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsCoefficients, SupportsScores, SupportsWald
from formreg.estimators.protocols.common_slopes import SupportsCommonSlopes
from formreg.estimators.protocols.instruments import SupportsInstruments
from formreg.postestimation.diagnostics.checks import SIGNIFICANCE_LEVEL, build_check_table
from formreg.postestimation.diagnostics.instruments import build_instrument_check_table
from formreg.postestimation.diagnostics.proportional_odds import build_proportional_odds_table
from formreg.postestimation.hypothesis.anova import create_anova_table
from formreg.postestimation.hypothesis.nested_models import (
    create_nested_anova_table,
    sort_by_parameter_count,
)
from formreg.reporting.comparison import ComparisonTable
from formreg.reporting.context import ReportContext
from formreg.reporting.data_description import build_level_count_blocks, build_variable_table
from formreg.reporting.equation import format_equation
from formreg.reporting.model_table import ModelTable
from formreg.reporting.notes import list_row_notes
from formreg.reporting.plots.canvas import FigureSpec, render_user_figure
from formreg.reporting.plots.dispatch import get_plot_builders
from formreg.reporting.summary import Summary
from formreg.reporting.table_options import TableOptions
from formreg.tables.blocks import DocumentBlock, Heading, TableBlock, Text
from formreg.tables.document import Document
from formreg.tables.table import Table


class Report(Document):
    """A document with sections on the data, the comparison of the models, and each model."""

    def __init__(
        self,
        contexts: Sequence[ReportContext],
        labels: Sequence[str],
        title: str | None,
        include: Sequence[Document | Figure] = (),
    ) -> None:
        included_blocks = _build_included_section(include)
        responses = filter(None, (context.result.spec.formula.response for context in contexts))
        response_names = dict.fromkeys(response.short_name for response in responses)
        self.title = title or f"Regression of {' and '.join(response_names)}"
        self._blocks: list[DocumentBlock] = [Heading(self.title, 1)]
        self._blocks += _build_data_section(contexts, labels)
        if len(contexts) > 1:
            self._blocks += _build_comparison_section(contexts, labels)
        for context, label in zip(contexts, labels, strict=True):
            self._blocks += _build_model_section(context, label)
        self._blocks += included_blocks
        for item in include:
            if isinstance(item, Document):
                self.protect_inputs(item._input_keys)

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the blocks of all sections."""
        return list(self._blocks)


def _build_included_section(include: Sequence[Document | Figure]) -> list[DocumentBlock]:
    """Return the blocks of the documents and figures in `include`, in order."""
    if not isinstance(include, list | tuple):
        raise OptionError(
            f"include must be a list, not {type(include).__name__}. Write include=[item]."
        )
    blocks: list[DocumentBlock] = [Heading("Further results")] if include else []
    for index, item in enumerate(include):
        if isinstance(item, Document):
            blocks += item.build_blocks()
        elif isinstance(item, Figure):
            blocks.append(render_user_figure(item))
        else:
            raise OptionError(
                f"include[{index}] must be a formreg table or document, or a matplotlib Figure, "
                f"not {type(item).__name__}. For a DataFrame, pass fr.Table(frame, frame.index); "
                "for an Axes, pass ax.figure."
            )
    return blocks


def _build_optional_part(build: Callable[[], Sequence[DocumentBlock]]) -> Sequence[DocumentBlock]:
    """Return the blocks from `build` or, if it raises a FormregError, a note with the reason."""
    try:
        return build()
    except FormregError as error:
        return [Text(f"Not shown: {error}", "note")]


def _describe_used_rows(context: ReportContext) -> str:
    """Return which rows the model uses, and why it drops any."""
    counts = context.result.row_counts
    if counts.used_count == counts.read_count:
        description = f"all {format_count(counts.read_count, 'row')}"
    else:
        description = f"{counts.used_count:,} of {counts.read_count:,} rows"
    if subset := context.subset:
        description += " of a subset" if is_attached_array(subset) else f" where {subset.label}"
    return " ".join([f"{description}.", *list_row_notes(context.result)])


def _build_data_section(
    contexts: Sequence[ReportContext], labels: Sequence[str]
) -> Iterator[DocumentBlock]:
    """Yield the description of each model's rows, and the table of variables."""
    yield Heading("Data")
    labels_by_description: dict[str, list[str]] = {}
    for context, label in zip(contexts, labels, strict=True):
        labels_by_description.setdefault(_describe_used_rows(context), []).append(label)
    for description, group in labels_by_description.items():
        subject = (
            f"{', '.join(group[:-1])} and {group[-1]} use" if group[1:] else f"{group[0]} uses"
        )
        yield Text(f"{subject} {description}")
    results = [context.result for context in contexts]
    variable_blocks = _build_optional_part(lambda: [build_variable_table(results)])
    yield from variable_blocks
    if len(labels_by_description) > 1:
        yield Text(
            "Each variable is described over the rows of the first model that has it.", "note"
        )
    # The model with the most terms usually has the variables of the others.
    index = max(range(len(results)), key=lambda index: len(results[index].spec.terms))
    if isinstance(variable_blocks[0], TableBlock):
        yield from build_level_count_blocks(
            results[index], f"Levels, over the rows of {labels[index]}"
        )


def _build_comparison_section(
    contexts: Sequence[ReportContext], labels: Sequence[str]
) -> Iterator[DocumentBlock]:
    """Yield the side-by-side table, and the tests between the models with standard errors."""
    yield Heading("Comparison")
    options = TableOptions(exponentiate=all(map(_has_odds_ratios, contexts)))
    yield from ComparisonTable(contexts, labels, options).build_blocks()
    label_by_result = {
        result: label
        for context, label in zip(contexts, labels, strict=True)
        if (result := get_capability(context.result, SupportsWald))
    }
    if len(label_by_result) > 1:
        yield Heading("Tests between nested models", 3)
        yield from _build_optional_part(lambda: _build_nested_tests(label_by_result))


def _build_nested_tests(label_by_result: dict[SupportsWald, str]) -> list[DocumentBlock]:
    """Return the ANOVA table of nested models, and a sentence for each test."""
    results = sort_by_parameter_count(label_by_result)
    labels = [label_by_result[result] for result in results]
    rows = "same" if len({result.nobs for result in results}) == 1 else "common"
    table = create_nested_anova_table(results, rows, labels)
    blocks, p_values = table.build_blocks(), table["p_value"].tolist()[1:]
    for (reduced, full), p_value in zip(pairwise(labels), p_values, strict=True):
        if np.isfinite(p_value):
            verb = "fits" if p_value < SIGNIFICANCE_LEVEL else "does not fit"
            blocks.append(
                Text(
                    f"{full} {verb} significantly better than {reduced}, at the "
                    f"{SIGNIFICANCE_LEVEL:.0%} level."
                )
            )
    return blocks


def _build_model_section(context: ReportContext, label: str) -> Iterator[DocumentBlock]:
    """Yield one model's equation, summary, term tests, selection, effects and diagnostics."""
    result, summary, plot_builders = context.result, Summary(context), get_plot_builders(context)

    def render_plot(kind: str, description: str) -> Sequence[DocumentBlock]:
        if kind not in plot_builders:
            return []
        alt_text = f"{description} of {label}"
        return _build_optional_part(lambda: _render_figure(plot_builders[kind](), alt_text))

    yield Heading(label)
    yield Text(context.call, "code")
    if coefficient_result := get_capability(result, SupportsCoefficients):
        yield Heading("Equation", 3)
        yield Text(format_equation(coefficient_result), "code")
    yield from summary.build_result_blocks(_build_coefficient_tables(context))
    yield from (Text(note, "note") for note in summary.notes)
    if result.spec.terms and (wald_result := get_capability(result, SupportsWald)):
        yield Heading("Terms", 3)
        yield from _build_optional_part(lambda: create_anova_table(wald_result, 2).build_blocks())
    if "path" in plot_builders or "cv" in plot_builders:
        yield Heading("Selection", 3)
        if context.selection:
            yield from context.selection.path.build_blocks()
        yield from render_plot("cv", "Cross-validation")
        yield from render_plot("path", "The path")
    if result.spec.terms:
        yield Heading("Effects", 3)
        yield from render_plot("effects", "The effects")
    if "random_effects" in plot_builders:
        yield Heading("Random effects", 3)
        yield from render_plot("random_effects", "The random effects")
    yield Heading("Diagnostics", 3)
    if score_result := get_capability(result, SupportsScores):
        yield from _build_optional_part(lambda: build_check_table(score_result).build_blocks())
    if instrumented_result := get_capability(result, SupportsInstruments):
        yield from build_instrument_check_table(instrumented_result).build_blocks()
    if ordinal_result := get_capability(result, SupportsCommonSlopes):
        yield from _build_optional_part(
            lambda: build_proportional_odds_table(ordinal_result).build_blocks()
        )
    yield from render_plot("diagnostics", "Residual plots")


def _has_odds_ratios(context: ReportContext) -> bool:
    """Return whether the model's exponentiated coefficients are odds ratios."""
    result = get_capability(context.result, SupportsCoefficients)
    return result is not None and result.response.link.name == "logit"


def _build_coefficient_tables(context: ReportContext) -> list[Table]:
    """Return any table of odds ratios, and the table of coefficients with standard errors."""
    tables: list[Table] = []
    has_odds_ratios = _has_odds_ratios(context)
    if has_odds_ratios:
        options = TableOptions(exponentiate=True)
        tables.append(ModelTable(context, options, ["ci"], heading="Odds ratios"))
    if get_capability(context.result, SupportsWald):
        heading = "Coefficients (log odds)" if has_odds_ratios else "Coefficients"
        tables.append(ModelTable(context, TableOptions(), ["se", "ci"], heading=heading))
    return tables


def _render_figure(figure_spec: FigureSpec, alt_text: str) -> list[DocumentBlock]:
    """Return `figure_spec` as an image block, or no block if it has no panels."""
    return [figure_spec.render_image(alt_text)] if figure_spec.panels else []
