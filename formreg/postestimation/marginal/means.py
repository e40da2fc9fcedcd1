"""Estimated marginal means, and slopes by group."""

import math

import numpy as np

from formreg.errors import OptionError, check_flag, check_fraction
from formreg.estimators.protocols import SupportsWald
from formreg.numerics.arrays import Array
from formreg.postestimation.back_transforms import EstimateScale
from formreg.postestimation.marginal.absorbed_variables import check_not_absorbed
from formreg.postestimation.marginal.contrast_families import create_pairwise_family
from formreg.postestimation.marginal.family_tests import compute_family_tests
from formreg.postestimation.marginal.grid import ReferenceGrid
from formreg.postestimation.marginal.grid_tables import (
    GridValues,
    VariableNames,
    apply_inverse_link,
    build_table,
    compute_inference_columns,
    format_group_scope,
    get_response_label,
    list_cells,
    resolve_axes,
)
from formreg.postestimation.marginal.letters import assign_letters
from formreg.postestimation.marginal.outcome_rows import OutcomeRows
from formreg.tables.table import Table


def build_means_table(
    fit: SupportsWald,
    names: VariableNames,
    by: VariableNames,
    at: GridValues,
    level: float,
    scale: EstimateScale,
    letters: bool,
) -> Table:
    """Build the table of marginal means for each combination of the factors `names` and `by`."""
    check_fraction("level", level)
    check_flag("letters", letters)
    outcome_rows = OutcomeRows(fit, scale)
    transforms = outcome_rows.transforms
    grid = ReferenceGrid(fit, at)
    focal_axes, group_axes = resolve_axes(fit.spec.formula, grid, names, by)
    grid.add_derived_factor_axes()
    axes = [*group_axes, *focal_axes]
    design, offset = outcome_rows.compute_rows(grid, axes)
    columns = compute_inference_columns(fit, design, offset, level, is_mean=True)
    del columns["statistic"], columns["p_value"]
    for transform in transforms:
        columns |= apply_inverse_link(transform.link, columns)
    notes = [
        *grid.format_notes(axes),
        *grid.format_interaction_notes(focal_axes, axes),
        *outcome_rows.format_scale_notes(),
    ]
    if letters:
        mean_count = len(list_cells(grid, focal_axes))
        columns["letters"] = _compute_letters(fit, design, offset, columns, mean_count, level)
        notes.append(
            f"Means that share a letter{format_group_scope(group_axes)} do not differ "
            f"significantly by Tukey's test at the {1 - level:.4g} level, which does not show that "
            "they are equal."
        )
    response_label = transforms[-1].result_label if transforms else get_response_label(fit)
    heading = f"Estimated marginal means of {response_label}"
    index = outcome_rows.build_index(list_cells(grid, axes), axes)
    return build_table(fit, columns, index, heading, notes, level)


def build_slopes_table(
    fit: SupportsWald, name: str, by: VariableNames, at: GridValues, level: float
) -> Table:
    """Build the table of the linear predictor's derivative in covariate `name`.

    It has a row for each group of `by`, and for each value of a covariate in `at`.
    """
    check_fraction("level", level)
    grid = ReferenceGrid(fit, at)
    covariate = grid.resolve_axis(name)
    check_not_absorbed(fit.spec.formula, [covariate])
    _, group_axes = resolve_axes(fit.spec.formula, grid, None, by)
    if covariate not in grid.covariate_moments:
        raise OptionError(
            f"{covariate} is a factor, so it has no slope. Compare its levels with pairwise()."
        )
    listed_covariates = [
        axis
        for axis in grid.covariate_moments
        if len(grid.axis_values[axis]) > 1 and axis not in group_axes
    ]
    group_axes = [*listed_covariates, *group_axes]
    grid.add_derived_factor_axes(covariate)
    r_factor = fit.solution.r_factor
    column_norms = r_factor.unshifted_norms[: fit.spec.column_count]
    column_scales = column_norms / math.sqrt(r_factor.total_weight)
    design, offset = grid.compute_design_derivatives(covariate, group_axes, column_scales)
    outcome_rows = OutcomeRows(fit, "link")
    columns = compute_inference_columns(fit, *outcome_rows.expand_link_rows(design, offset), level)
    del columns["statistic"], columns["p_value"]
    notes = [*grid.format_notes(group_axes), *outcome_rows.format_scale_notes()]
    if np.isnan(design).any():
        notes.append("A slope is NA if it is infinite or its finite differences do not converge.")
    heading = f"Slope of {get_response_label(fit)} in {covariate}"
    index = outcome_rows.build_index(list_cells(grid, group_axes), group_axes)
    return build_table(fit, columns, index, heading, notes, level)


def _compute_letters(
    fit: SupportsWald,
    design: Array,
    offset: Array,
    columns: dict[str, Array],
    mean_count: int,
    level: float,
) -> Array:
    """Return the letters of each mean, within each group of `mean_count` consecutive rows.

    A mean without an interval in `columns` has no letter.
    """
    p_values = np.ones((len(design) // mean_count, mean_count, mean_count))
    if mean_count > 1:
        family = create_pairwise_family([(index,) for index in range(mean_count)], "-")
        tests = compute_family_tests(fit, design, offset, family, "tukey", level)
        first, second = np.triu_indices(mean_count, 1)
        p_values[:, first, second] = tests.columns["p_value"].reshape(len(p_values), -1)
    is_different = (p_values < 1 - level) | (p_values.mT < 1 - level)
    means = np.where(np.isnan(columns["lower"]), np.nan, columns["estimate"])
    letters = map(assign_letters, means.reshape(-1, mean_count), is_different, strict=True)
    return np.concatenate(list(letters))
