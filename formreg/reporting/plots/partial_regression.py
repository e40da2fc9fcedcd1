"""Added-variable and partial residual plots, which show one predictor given the others."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from formreg.design.matrix import DesignMatrix
from formreg.estimators.protocols import SupportsScores
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.postestimation.shifts import expose_shift_columns
from formreg.reporting.plots.canvas import (
    HIGHLIGHT_COLOR,
    MAX_PANELS,
    FigureSpec,
    format_truncation_note,
    set_axis_labels,
)
from formreg.reporting.plots.scatter import (
    MAX_SCATTER_POINTS,
    draw_scatter,
    draw_smoother,
    mark_extreme_points,
)


def build_added_variable_plot(result: SupportsScores, x: str | None) -> FigureSpec:
    """Plot the response against each column, with both residualized on the other columns.

    The slope of each panel is that column's coefficient. `x` selects one column or term.
    """
    spec, solution = result.spec, result.solution
    term_labels = list(spec.formula.terms)
    candidates = [
        column
        for column in solution.kept_columns
        if (term_index := spec.term_index_by_column[column]) >= 0
        and x in (None, spec.column_names[column], term_labels[term_index])
    ]
    columns = candidates[:MAX_PANELS]
    # With C = (X'X)^-1, column j residualized on the others is X C[:, j] / C[j, j].
    inverse_r_rows = solution.inverse_r[columns]
    residuals, residualized_columns = _compute_residuals_and_products(
        result, solution.inverse_r @ inverse_r_rows.T / np.square(inverse_r_rows).sum(axis=1)
    )
    response_label = spec.formula.response.label if spec.formula.response else ""
    row_labels = result.get_frame().index

    def draw_panel(column: int, x_residuals: Array, ax: Axes) -> None:
        slope = solution.compute_coefficients()[column]
        y_residuals = residuals + slope * x_residuals
        line_x = np.array([x_residuals.min(), x_residuals.max()])
        draw_scatter(ax, x_residuals, y_residuals)
        ax.plot(line_x, slope * line_x, color=HIGHLIGHT_COLOR, linewidth=1.4)
        set_axis_labels(ax, f"{spec.column_names[column]} | others", f"{response_label} | others")
        mark_extreme_points(ax, x_residuals, y_residuals, residuals * x_residuals, row_labels)

    return FigureSpec(
        [partial(draw_panel, *pair) for pair in zip(columns, residualized_columns, strict=True)],
        note=format_truncation_note(len(candidates), "columns"),
    )


def build_partial_residual_plot(result: SupportsScores, x: str | None) -> FigureSpec:
    """Plot each covariate's component of the linear predictor plus the working residuals.

    Covariates in interactions are omitted. `x` selects one covariate.
    """
    result = expose_shift_columns(result)
    spec, frame = result.spec, result.get_frame("a plot")
    names_by_term = [
        {name for variable in term.variables for name in variable.iterate_names()}
        & result.column_kinds.keys()
        for term in spec.terms
    ]
    candidates = [
        name for name in _list_additive_covariates(result, names_by_term) if x in (None, name)
    ]
    covariates = candidates[:MAX_PANELS]
    column_masks = np.zeros((len(covariates), spec.column_count), dtype=bool)
    for mask, covariate in zip(column_masks, covariates, strict=True):
        term_indices = [index for index, names in enumerate(names_by_term) if names == {covariate}]
        mask[:] = np.isin(spec.term_index_by_column, term_indices)
    residuals, components = _compute_residuals_and_products(
        result, (column_masks * result.solution.shifted_coefficients).T, keeps_effects=True
    )

    def draw_panel(covariate: str, component: Array, ax: Axes) -> None:
        values = np.asarray(frame.chunk.get_column(covariate), dtype=float)[frame.get_row_indexer()]
        component = component - component.mean()
        partial_residuals = component + residuals
        draw_scatter(ax, values, partial_residuals)
        rows = np.arange(0, len(values), len(values) // MAX_SCATTER_POINTS + 1)
        rows = rows[np.argsort(values[rows])]
        ax.plot(values[rows], component[rows], color="black", linewidth=1.1, linestyle="--")
        draw_smoother(ax, values, partial_residuals)
        set_axis_labels(ax, covariate, "Component + residual")

    truncation_note = format_truncation_note(len(candidates), "variables")
    return FigureSpec(
        [partial(draw_panel, *pair) for pair in zip(covariates, components, strict=True)],
        note=f"Dashed: the model. Solid: a smoother. {truncation_note}",
    )


def _list_additive_covariates(result: SupportsScores, names_by_term: list[set[str]]) -> list[str]:
    """Return the numeric data columns that have a non-factor term and are in no interaction.

    `names_by_term` has the names of the data columns that each term reads.
    """
    spec = result.spec
    interacting_names = {name for names in names_by_term if len(names) > 1 for name in names}
    covariates = (
        name
        for term, names in zip(spec.terms, names_by_term, strict=True)
        if term.key.isdisjoint(spec.factors)
        for name in names - interacting_names
        if result.column_kinds[name] == "numbers"
    )
    return list(dict.fromkeys(covariates))


def _compute_residuals_and_products(
    result: SupportsScores, coefficients: Array, keeps_effects: bool = False
) -> tuple[Array, Array]:
    """Return the working residuals and (X @ `coefficients`).T, in one pass over the rows.

    `coefficients` has shape (column_count, k) and applies to the shifted columns. The results
    have shapes (row_count,) and (k, row_count). X has any absorbed effects removed, unless
    `keeps_effects`.
    """
    rows = result.bind_rows_in_memory("a plot")
    expanded_coefficients = rows.matrix.layout.expand_coefficients(coefficients)
    raw_matrix = None
    if keeps_effects and result.absorbed:
        raw_matrix = DesignMatrix(result.spec, rows.frame, result.solution.shift, force_dense=True)

    def evaluate_block(block: DesignBlock) -> Array:
        working_residuals = rows.compute_working_values(block)[0]
        if raw_matrix:
            block = raw_matrix.get_block(block.rows)
        return np.vstack([working_residuals, block.multiply_coefficients(expanded_coefficients)])

    values = rows.matrix.concatenate_blocks(evaluate_block)
    return values[0], values[1:]
