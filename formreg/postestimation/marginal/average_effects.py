"""Tables of average marginal effects and of average predictions."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from formreg.errors import OptionError, check_flag, check_fraction, format_count, format_list
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsCategories, SupportsWald
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis.delta_method import build_delta_method_table
from formreg.postestimation.marginal.contrast_families import format_operand
from formreg.postestimation.marginal.effect_errors import (
    compute_effect_errors,
    includes_effect_errors,
)
from formreg.postestimation.marginal.focal_variables import (
    Covariate,
    DiscreteVariable,
    FocalVariables,
)
from formreg.postestimation.marginal.grid_tables import (
    Cell,
    VariableNames,
    build_index,
    get_response_label,
    list_names,
)
from formreg.postestimation.marginal.row_averages import Estimand, sum_estimands
from formreg.postestimation.shifts import expose_shift_columns
from formreg.tables.table import Table

_DERIVATIVE_LABEL = "dY/dX"
# Each combination of levels costs one evaluation of the model on every row.
_MAX_PREDICTION_CELLS = 10_000

# The indices of a table row's group, its estimand, and any estimand that is subtracted from it.
type _RowSource = tuple[int, int, int | None]


def build_marginal_effects_table(
    fit: SupportsWald, names: VariableNames, by: VariableNames, weighted: bool | None, level: float
) -> Table:
    """Build the table of average derivatives, and of average differences from the baseline."""
    fit = expose_shift_columns(fit)
    focal = FocalVariables(fit, None if names is None else list_names(names), list_names(by))
    if not focal.variables:
        raise OptionError(
            f"marginal_effects() has no variable to vary: the formula is {fit.spec.formula}, and "
            f"variables={names!r}. For the mean prediction, use average_predictions()."
        )
    estimands = [estimand for item in focal.variables for estimand in _list_estimands(item)]
    averages = _Averages(fit, estimands, focal, weighted, level)
    effects, labels, notes, start = [], list[Cell](), [], 0
    row_sources: list[_RowSource] = []
    for variable in focal.variables:
        values = averages.values[start : start + len(_list_estimands(variable))]
        indices, baseline_index = range(start, start + len(values)), None
        start += len(values)
        if isinstance(variable, Covariate):
            contrasts = [_DERIVATIVE_LABEL]
            if not values.any():
                notes.append(f"The terms are step functions of {variable.name}, so its slope is 0.")
            elif focal.has_jumps(variable.name):
                notes.append(f"The slope in {variable.name} omits the jumps of its derived factor.")
        else:
            baseline, *other_levels = (format_operand((label,)) for label in variable.settings)
            contrasts = [f"{other} - {baseline}" for other in other_levels]
            values = values[1:] - values[0]
            indices, baseline_index = indices[1:], indices[0]
        groups = range(len(averages.cells))
        row_sources += [(group, index, baseline_index) for group in groups for index in indices]
        effects.append(np.concatenate(values.swapaxes(0, 1)))
        labels += [(variable.name, *cell, name) for cell in averages.cells for name in contrasts]
    return averages.build_table(
        np.concatenate(effects),
        row_sources,
        labels,
        ["term", *focal.group_levels, "contrast"],
        f"Average marginal effects on {_describe_response(fit)}",
        notes,
    )


def _list_estimands(variable: Covariate | DiscreteVariable) -> list[Estimand]:
    """Return the derivative in a covariate, or the mean at each level of a discrete variable."""
    if isinstance(variable, Covariate):
        return [variable]
    return [(setting,) for setting in variable.settings.values()]


def build_average_predictions_table(
    fit: SupportsWald, names: VariableNames, by: VariableNames, weighted: bool | None, level: float
) -> Table:
    """Build the table of mean predictions with every row set to each level of `names`."""
    fit = expose_shift_columns(fit)
    focal = FocalVariables(fit, list_names(names), list_names(by))
    variables: list[DiscreteVariable] = []
    for variable in focal.variables:
        if isinstance(variable, Covariate):
            raise OptionError(
                f"{variable.name} is a covariate, not a factor or a 0/1 column. Use "
                f"marginal_effects({variable.name!r}), or fit it as C({variable.name})."
            )
        if variable.name in focal.group_levels:
            raise OptionError(
                f"{variable.name} is in both variables= and by=. Name it once: in by=, it keeps "
                "its observed values."
            )
        variables.append(variable)
    variable_names = [variable.name for variable in variables]
    cell_count = math.prod(len(variable.settings) for variable in variables)
    if cell_count > _MAX_PREDICTION_CELLS:
        raise OptionError(
            f"{format_list(variable_names)} have {cell_count:,} combinations of levels, and the "
            f"limit is {_MAX_PREDICTION_CELLS:,}. Name fewer variables."
        )
    estimands = list(product(*(variable.settings.values() for variable in variables)))
    averages = _Averages(fit, estimands, focal, weighted, level)
    notes = [f"Every row was set to each level of {' and '.join(variable_names)}."]
    combinations = product(*(variable.levels for variable in variables))
    groups = range(len(averages.cells))
    return averages.build_table(
        np.concatenate(averages.values),
        [(group, index, None) for index in range(len(estimands)) for group in groups],
        [(*levels, *cell) for levels in combinations for cell in averages.cells],
        [*variable_names, *focal.group_levels],
        f"Average predictions of {_describe_response(fit)}",
        notes if variables else [],
        with_tests=False,
    )


class _Averages:
    """The averages of `estimands` in each group of `focal`.

    `values` has shape (estimands, groups, 1 + columns): each average, then its gradient. For a
    categorical response, the last axis is replaced by (outcomes, 1 + stacked columns).
    `cells` has the values of the grouping columns in each group.
    """

    def __init__(
        self,
        fit: SupportsWald,
        estimands: Sequence[Estimand],
        focal: FocalVariables,
        weighted: bool | None,
        level: float,
    ) -> None:
        check_fraction("level", level)
        if weighted is None:
            weighted = fit.has_frequency_weights
        self._fit, self._level, self._is_weighted = fit, level, check_flag("weighted", weighted)
        self._group_names = list(focal.group_levels)
        groups = sum_estimands(fit, estimands, self._group_names, weighted)
        if not groups:
            raise OptionError(
                f"no row is complete in by={self._group_names!r}. Group by fewer columns."
            )
        levels = list(focal.group_levels.values())
        ranks = [{label: rank for rank, label in enumerate(labels)} for labels in levels]
        keys = sorted(groups, key=lambda key: list(map(dict.get, ranks, key, strict=True)))
        self.cells = [tuple(map(dict.get, levels, key, strict=True)) for key in keys]
        self._row_count = sum(group.row_count for group in groups.values())
        self.values = np.stack([groups[key].sums / groups[key].total_weight for key in keys], 1)
        self._groups = [groups[key] for key in keys]

    def _compute_level_gradient(self, source: _RowSource) -> Array:
        """Return the gradient of a table row in the absorbed effects, shape (L,)."""
        group_index, index, baseline_index = source
        group = self._groups[group_index]
        assert group.level_gradients is not None
        gradient = group.level_gradients[[index]].toarray()[0]
        if baseline_index is not None:
            gradient -= group.level_gradients[[baseline_index]].toarray()[0]
        return np.asarray(gradient / group.total_weight)

    def build_table(
        self,
        values: Array,
        row_sources: list[_RowSource],
        labels: list[Cell],
        label_names: list[str],
        heading: str,
        notes: list[str],
        with_tests: bool = True,
    ) -> Table:
        """Build the table of `values`, which has a row of `self.values` for each of `labels`."""
        solution, categorical = self._fit.solution, get_capability(self._fit, SupportsCategories)
        if categorical:
            labels = [(outcome, *label) for outcome in categorical.outcomes for label in labels]
            label_names = ["outcome", *label_names]
            values = np.concatenate(values.transpose(1, 0, 2))
        is_defined = np.isfinite(values).all(axis=1)
        gradients = np.where(is_defined[:, None], values[:, 1:], 0.0)
        if categorical:
            _, whitened_gradients, is_estimable = categorical.estimate_shifted_functions(gradients)
        else:
            whitened_gradients = gradients @ solution.inverse_r
            is_estimable = solution.is_estimable(gradients)
        if includes_effect_errors(self._fit):
            level_gradients = map(self._compute_level_gradient, row_sources)
            # The classical covariance is a multiple of the identity, so this adds a variance.
            errors = compute_effect_errors(self._fit, level_gradients)
            whitened_gradients = np.column_stack([whitened_gradients, errors])
        problems = {
            "Not estimable, because of aliased columns or empty cells": ~is_estimable,
            "Undefined, because a row has no prediction or no finite derivative": ~is_defined,
        }
        notes = [*self._format_notes(), *notes]
        for problem, mask in problems.items():
            if row_names := [" ".join(map(str, labels[index])) for index in np.flatnonzero(mask)]:
                notes.append(f"{problem}: {format_list(row_names)}.")
        return build_delta_method_table(
            self._fit,
            np.where(is_defined & is_estimable, values[:, 0], np.nan),
            whitened_gradients,
            build_index(labels, label_names),
            heading,
            notes,
            self._level,
            with_tests,
        )

    def _format_notes(self) -> list[str]:
        """Return notes on the rows that are averaged, their weights, and any random effects."""
        fit = self._fit
        note = f"Averaged over {format_count(self._row_count, 'row')}"
        if self._group_names:
            note += f", within each {' and '.join(self._group_names)}"
        if fit.row_counts.is_weighted or _has_trial_counts(fit):
            weighting = "the fit's weights" if self._is_weighted else "equal weights"
            note += f", with {weighting} (weighted={self._is_weighted})"
        notes = [f"{note}."]
        if omitted_count := fit.nobs - self._row_count:
            notes.append(f"Omitted for a missing group: {format_count(omitted_count, 'row')}.")
        if fit.prediction_random_design is not None:
            notes.append(
                "Random effects are held at their conditional modes. Standard errors reflect only "
                "the fixed effects."
            )
        if fit.absorbed:
            notes.append("Each row keeps its absorbed effects.")
            if not includes_effect_errors(fit):
                notes[-1] += (
                    " Robust standard errors reflect the coefficients and the mean effect, but not "
                    "the error of each level's own effect."
                )
        return notes


def _has_trial_counts(fit: SupportsWald) -> bool:
    """Return whether the response of `fit` is cbind(successes, failures)."""
    response = fit.spec.formula.response
    return response is not None and response.key.startswith("cbind(")


def _describe_response(fit: SupportsWald) -> str:
    """Return the quantity that `fit` predicts, such as "P(sold = yes)"."""
    label, response = get_response_label(fit), fit.response
    if get_capability(fit, SupportsCategories):
        return f"P({label} = outcome)"
    if _has_trial_counts(fit):
        return f"the proportion of successes in {label}"
    if response.event is None:
        return label
    return f"P({label})" if response.event == "True" else f"P({label} = {response.event})"
