"""What all tables on a reference grid share: axes, inference columns, labels and notes."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from formreg.errors import OptionError, format_list
from formreg.estimators.protocols import SupportsWald
from formreg.formula.formula import Formula
from formreg.formula.syntax import Name
from formreg.numerics.arrays import Array
from formreg.numerics.families.links import Link
from formreg.postestimation.hypothesis.wald import (
    compute_t_columns,
    estimate_linear_functions,
    format_inference_notes,
    get_statistic_letter,
)
from formreg.postestimation.marginal.absorbed_variables import check_not_absorbed
from formreg.postestimation.marginal.grid import ReferenceGrid
from formreg.tables.table import Table

VariableNames = str | Sequence[str] | None
GridValues = Mapping[str, Any] | None
# One value for each of some axes of the reference grid.
type Cell = tuple[object, ...]

_COLUMN_TITLES = {"p_value": "p-value", "cohens_d": "Cohen's d", "letters": "Letters"}


def list_names(names: VariableNames) -> list[Any]:
    """Return `names` as a list. Its items are unvalidated user input."""
    if names is None:
        return []
    return list(names) if isinstance(names, list | tuple) else [names]


def resolve_axes(
    formula: Formula, grid: ReferenceGrid, names: VariableNames, by: VariableNames
) -> tuple[list[str], list[str]]:
    """Return the axes of `grid`, the reference grid of `formula`, for `names` and for `by`.

    Each list is reversed, so that the first variable named varies fastest in the table.
    """
    check_not_absorbed(formula, list_names(names))
    focal_axes = [grid.resolve_axis(name) for name in list_names(names)][::-1]
    check_not_absorbed(formula, focal_axes)
    group_axes = [grid.resolve_axis(name) for name in list_names(by)][::-1]
    axes = [*focal_axes, *group_axes]
    for axis in axes:
        if axes.count(axis) > 1:
            raise OptionError(
                f"{axis} occurs more than once in names= and by=. Name each variable only once."
            )
    for axis in axes:
        if axis in grid.covariate_moments and axis not in grid.specified_axes:
            raise OptionError(
                f"{axis} is a covariate, not a factor. Specify its values, as in "
                f"at={{{axis!r}: [1, 2]}}, or fit it as C({axis})."
            )
    return focal_axes, group_axes


def list_cells(grid: ReferenceGrid, axes: Sequence[str]) -> list[Cell]:
    """Return every combination of the values of `axes`, with the first axis varying slowest."""
    return list(product(*map(grid.get_display_values, axes)))


def compute_inference_columns(
    fit: SupportsWald, design: Array, offset: Array, level: float, is_mean: bool = False
) -> dict[str, Array]:
    """Compute estimate, se, df, statistic, p_value, lower and upper for each row of `design`."""
    estimates, standard_errors, df = estimate_linear_functions(fit, design)
    estimates = estimates + offset
    if is_mean:
        estimates = fit.response.snap_to_boundary(estimates)
    # emmeans uses z for the quasi and inverse Gaussian families, although their summaries use t.
    family = fit.response.family
    if (family.quasi or family.base_name == "inverse_gaussian") and not fit.robust_covariance:
        df = np.full(len(df), np.inf)
    df_column = np.where(np.isnan(estimates), np.nan, df)
    leading_columns = {"estimate": estimates, "se": standard_errors, "df": df_column}
    return leading_columns | compute_t_columns(estimates, standard_errors, df, level)


def apply_inverse_link(link: Link, columns: dict[str, Array]) -> dict[str, Array]:
    """Return the estimate, delta-method standard error and interval under the inverse of `link`."""
    eta = columns["estimate"]
    estimates = link.compute_mean(eta)
    lower, upper = link.transform_interval(eta, columns["lower"], columns["upper"])
    standard_errors = columns["se"] * np.abs(link.compute_mean_derivative(eta, estimates))
    return {"estimate": estimates, "se": standard_errors, "lower": lower, "upper": upper}


def get_response_label(fit: SupportsWald) -> str:
    """Return the response of `fit` without the backticks of a column or a factor's declaration."""
    response = fit.spec.formula.response
    if response is None:
        return ""
    return response.node.name if isinstance(response.node, Name) else response.short_name


def format_scale_notes(fit: SupportsWald, inverted_link: Link | None) -> list[str]:
    """Return a note that names the scale of the estimates, unless the link is the identity."""
    if inverted_link:
        return [
            f"Averages, tests and intervals were computed on the {inverted_link.name} scale and "
            "back-transformed."
        ]
    link_name = fit.response.link.name
    if link_name == "identity":
        return []
    return [f"Estimates are on the {link_name} scale, not the response scale."]


def format_group_scope(group_axes: Sequence[str]) -> str:
    """Return a phrase such as " within each wool", or "" if there are no `group_axes`."""
    return f" within each {' and '.join(group_axes)}" if group_axes else ""


def build_index(cells: list[Cell], names: list[str]) -> "pd.Index[Any]":
    """Build a row index of `cells` with one level for each of `names`."""
    if not names:
        return pd.Index(["overall"])
    if len(names) == 1:
        return pd.Index([cell[0] for cell in cells], name=names[0])
    return pd.MultiIndex.from_tuples(cells, names=names)


def build_table(
    fit: SupportsWald,
    columns: dict[str, Array],
    index: "pd.Index[Any]",
    heading: str,
    notes: list[str],
    level: float,
) -> Table:
    """Build a table of `columns`, adding notes on NA values and on the inference."""
    if (is_missing := np.isnan(columns["estimate"])).any():
        rows = index[is_missing]
        labels = (", ".join(map(str, row)) if rows.nlevels > 1 else str(row) for row in rows)
        notes = [
            *notes,
            "NA marks a non-estimable value, such as one that involves an empty cell: "
            f"{format_list(labels)}.",
        ]
    statistic_name = get_statistic_letter(columns["df"])
    return Table(
        columns,
        index,
        heading,
        [*notes, *format_inference_notes(fit, level)],
        titles={"statistic": f"{statistic_name} value", **_COLUMN_TITLES},
        na_rep="NA",
    )
