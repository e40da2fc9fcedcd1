"""The axes of a reference grid, and the values on each.

An axis is a column of the data, a factor derived from covariates such as `cut(x, 3)`, or a group
of comparisons. Because the axes are columns and not terms, `log(x)` is evaluated at the mean of
`x`, and two terms that read one column vary together.
"""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from formreg.data.text.numbers import parse_number
from formreg.data.values import Column, DateColumn, convert_to_epoch_days, parse_time_zone
from formreg.design.expressions.functions import LABEL_FUNCTIONS
from formreg.design.frame import ModelFrame
from formreg.errors import OptionError, format_suggestion
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsWald
from formreg.formula.syntax import FunctionCall, Name
from formreg.formula.terms import Variable
from formreg.postestimation.marginal.grid_columns import (
    ColumnSummaries,
    LevelSummary,
    find_declared_factors,
    merge_level_summaries,
    read_discrete_column,
    select_levels,
    summarize_columns,
    summarize_factors,
)
from formreg.postestimation.marginal.grid_comparisons import (
    ComparisonGroup,
    find_compared_columns,
    find_comparison_groups,
)
from formreg.postestimation.marginal.grid_relabeling import (
    RelabeledSample,
    Relabeling,
    find_relabelings,
)
from formreg.postestimation.marginal.nested_factors import Nestings, find_nestings
from formreg.postestimation.shifts import expose_shift_columns

DISCRETE_KINDS = ("text", "categories", "booleans")


class GridAxes:
    """The axes of a reference grid: all levels of each factor, and the mean of each covariate.

    Parameters
    ----------
    fit : FitResult
        The model whose columns become the axes.
    at : mapping, optional
        Values that replace the defaults, by variable name.
    with_response : bool
        Whether the columns of the response are axes too.

    Attributes
    ----------
    axis_values : dict
        The values on each axis. Dates and durations are in days.
    is_discrete_by_column : dict
        For each column that the formula reads, whether it is a factor.
    covariate_moments : dict
        The moments of each column that is not a factor.
    comparison_groups : dict
        The groups of comparisons, by label.
    specified_axes : set
        The axes whose values `at` gives.
    """

    def __init__(
        self, fit: FitResult, at: Mapping[str, Any] | None = None, with_response: bool = False
    ) -> None:
        if not isinstance(at, Mapping | None):
            raise OptionError(
                f"at must be a dict, such as {{'x': [1, 2]}}, not {type(at).__name__}."
            )
        self._fit = fit = expose_shift_columns(fit)
        formula = fit.spec.formula
        self._variables = (*formula.variables, *formula.rhs.offsets)
        if with_response and formula.response:
            self._variables = (formula.response, *self._variables)
        declared_factors = set().union(
            *(find_declared_factors(variable.node) for variable in self._variables)
        )
        self.is_discrete_by_column = {
            name: name in declared_factors or fit.column_kinds[name] in DISCRETE_KINDS
            for variable in self._variables
            for name in variable.iterate_names()
            if name in fit.column_kinds
        }
        summaries = fit.require_sample("a reference grid").map_reduce(
            partial(summarize_columns, self.is_discrete_by_column), ColumnSummaries.merge_summaries
        )
        self.covariate_moments = summaries.moments
        self._label_numbers = summaries.label_numbers
        self.axis_values: dict[str, list[Any]] = {
            name: self._sort_levels(name, summaries.levels[name])
            if is_discrete
            else [summaries.moments[name].mean]
            for name, is_discrete in self.is_discrete_by_column.items()
        }
        self.comparison_groups = {
            group.label: group
            for group in find_comparison_groups(self._variables, fit, find_compared_columns(fit))
        }
        self.specified_axes: set[str] = set()
        self._derived_factors: dict[str, Variable] = {}
        self._factor_names = list(summaries.levels)
        self._relabelings = find_relabelings(self._variables, self._factor_names, fit.spec.env)
        self._relabeled_levels = self._collect_levels(self._relabelings)
        self._nestings = self._find_nestings(relabeled_names=())
        for name, values in (at or {}).items():
            self.set_axis_values(self.resolve_axis(name), values)

    def copy_axes(self) -> Self:
        """Return a copy whose axes can be added or replaced without changing this grid."""
        grid = copy(self)
        grid.axis_values = dict(self.axis_values)
        grid._derived_factors = dict(self._derived_factors)
        return grid

    def resolve_axis(self, name: str) -> str:
        """Return the axis that the user's `name` denotes.

        `name` is a column, a variable that only wraps a column such as `C(x)`, or a derived factor
        such as `cut(x, 3)`, which is then added as an axis.
        """
        if isinstance(name, str) and name in self.is_discrete_by_column:
            return name
        for variable in self._fit.spec.formula.variables:
            if "".join(variable.label.split()) != "".join(str(name).split()):
                continue
            columns = [
                column
                for column in variable.iterate_names()
                if column in self.is_discrete_by_column
            ]
            if isinstance(variable.node, Name) or (
                len(columns) == 1 and columns[0] in find_declared_factors(variable.node)
            ):
                return columns[0]
            if variable.key in self._fit.spec.factors:
                self._add_derived_factor_axis(variable)
                return variable.label
        raise OptionError(
            f"the model has no variable {name!r}. "
            f"{format_suggestion(str(name), self.is_discrete_by_column, 'variables')}"
        )

    def set_axis_values(self, name: str, values: Any) -> None:
        """Validate `values`, the scalar or sequence in `at[name]`, and assign it to that axis."""
        values = list(values) if np.ndim(values) else [values]
        if name in self.covariate_moments:
            if (kind := self._fit.column_kinds[name]).startswith("dates"):
                time_zone = parse_time_zone(kind)
                values = [convert_to_epoch_days(pd.Timestamp(value), time_zone) for value in values]
            if not values or not all(
                isinstance(value, int | float | np.number) and np.isfinite(value)
                for value in values
            ):
                raise OptionError(f"at[{name!r}] must be one or more finite numbers.")
            self.axis_values[name] = list(map(float, values))
        else:
            levels = self._relabeled_levels.get(name, self.axis_values[name])
            self.axis_values[name] = select_levels(name, values, levels, f"at[{name!r}]")
        self.specified_axes.add(name)

    def get_display_values(self, name: str) -> list[Any]:
        """Return the values of axis `name`, with days converted back to dates or durations."""
        if name in self.covariate_moments and (kind := self._fit.column_kinds[name]) != "numbers":
            days = np.array(self.axis_values[name])
            dates = DateColumn(days, kind == "durations", parse_time_zone(kind))
            return list(dates.convert_to_series())
        return self.axis_values[name]

    def read_axis(self, name: str, frame: ModelFrame) -> Column | None:
        """Return the value on axis `name` of each row of the chunk; None for a derived factor."""
        if factor := self.comparison_groups.get(name) or self._relabelings.get(name):
            return factor.evaluate_factor(frame)
        if name not in self.is_discrete_by_column:
            return None
        if self.is_discrete_by_column[name]:
            return read_discrete_column(frame, name)
        return frame.read_column(name)

    def list_axes(self, variable: Variable, kept_axes: Collection[str]) -> list[str]:
        """Return the axes of `variable`. A comparison group in `kept_axes` replaces its columns."""
        group_label_by_column = {
            name: group.label
            for group in self._select_comparison_groups(kept_axes)
            for name in group.column_names
        }
        names = (group_label_by_column.get(name, name) for name in variable.iterate_names())
        return [name for name in dict.fromkeys(names) if name in self.axis_values]

    def apply_relabelings(self) -> None:
        """Replace raw levels by those that tolower(), addNA() and similar calls produce."""
        if names := self._relabelings.keys():
            self.axis_values |= {
                name: self._relabeled_levels[name] for name in names - self.specified_axes
            }
            self._nestings = self._find_nestings(names)

    def add_comparison_axes(self) -> None:
        """Add an axis for each comparison group. Where it is kept, it replaces its columns."""
        self.axis_values |= self._collect_levels(self.comparison_groups)

    def add_derived_factor_axes(self, *fixed_axes: str) -> None:
        """Apply the relabelings, and add an axis for each factor such as `cut(x, 3)`.

        The factor is instead evaluated at the value of `x` if `x` is in `at` or `fixed_axes`, or
        is also read by a variable that is not a factor. As in emmeans, a bare comparison does not
        count as a factor.
        """
        self.apply_relabelings()
        free_covariates = self.covariate_moments.keys() - self.specified_axes - set(fixed_axes)
        for group in self._select_comparison_groups(fixed_axes):
            free_covariates -= group.column_names
        factors = []
        for variable in self._variables:
            if self._is_factor(variable):
                factors.append(variable)
            else:
                free_covariates.difference_update(variable.iterate_names())
        for variable in factors:
            columns = self.is_discrete_by_column.keys() & variable.iterate_names()
            if free_covariates.issuperset(columns):
                self._add_derived_factor_axis(variable)

    def _is_factor(self, variable: Variable) -> bool:
        """Return whether `variable` is a factor. A logical is one only in a call such as C()."""
        factor, node = self._fit.spec.factors.get(variable.key), variable.node
        is_declared = isinstance(node, FunctionCall) and node.builtin_name in LABEL_FUNCTIONS
        return factor is not None and (is_declared or factor.levels != ("False", "True"))

    def _add_derived_factor_axis(self, variable: Variable) -> None:
        """Add the factor `variable` as an axis with all its levels, under its label."""
        self._derived_factors[variable.label] = variable
        levels = self._fit.spec.factors[variable.key].levels
        self.axis_values.setdefault(variable.label, list(levels))

    def _list_effective_axes(self, variable: Variable, kept_axes: Collection[str]) -> list[str]:
        """Return the axis of `variable` if it is a derived factor, and else the axes it reads."""
        if variable.label in self._derived_factors:
            return [variable.label]
        return self.list_axes(variable, kept_axes)

    def _list_varying_axes(
        self, variables: Sequence[Variable], kept_axes: Collection[str] = ()
    ) -> tuple[str, ...]:
        """Return the axes that must be crossed to evaluate `variables`, in grid order.

        These are the axes that they read and those linked to them by nesting. An axis with one
        value is omitted, unless it is nested or is a comparison group.
        """
        names = {
            name
            for variable in variables
            for name in self._list_effective_axes(variable, kept_axes)
        }
        # One iteration for each nesting is enough to reach the transitive closure.
        for _ in self._nestings:
            names.update(*(pair for pair in self._nestings if names.intersection(pair)))
        nested_axes = {name for pair in self._nestings for name in pair}
        return tuple(
            name
            for name, values in self.axis_values.items()
            if name in names
            and (len(values) > 1 or name in nested_axes or name in self.comparison_groups)
        )

    def _select_comparison_groups(self, axes: Collection[str]) -> list[ComparisonGroup]:
        """Return the comparison groups among `axes`."""
        # A derived factor such as is.na(x) has the same label as its comparison.
        return [
            group
            for label, group in self.comparison_groups.items()
            if label in axes and label not in self._derived_factors
        ]

    def _collect_levels(
        self, factors: Mapping[str, Relabeling | ComparisonGroup]
    ) -> dict[str, list[Any]]:
        """Return the sorted levels of each of `factors`, from one pass over the sample."""
        if not factors:
            return {}
        summaries = self._fit.require_sample().map_reduce(
            partial(summarize_factors, factors), merge_level_summaries
        )
        return {name: self._sort_levels(name, summary) for name, summary in summaries.items()}

    def _sort_levels(self, name: str, summary: LevelSummary) -> list[Any]:
        """Return the levels of column `name`, in the model's order if a factor has just these."""
        labels = summary.levels.sort_labels()
        for variable in self._variables:
            factor = self._fit.spec.factors.get(variable.key)
            if not (factor and name in variable.iterate_names()):
                continue
            # C(dose, levels=c(1, 0.5)) names the level 0.5, which a file may spell 0.50.
            label_by_number: dict[float | None, str] = {
                number: label for label in labels if (number := parse_number(label)) is not None
            }
            model_labels = tuple(
                label
                if label in summary.value_by_label
                else label_by_number.get(parse_number(label), label)
                for label in factor.levels
            )
            if sorted(model_labels) == sorted(labels):
                labels = model_labels
        return [summary.value_by_label[label] for label in labels]

    def _find_nestings(self, relabeled_names: Collection[str]) -> Nestings:
        """Return the nestings among the factors, after relabeling those in `relabeled_names`."""
        fit = self._fit
        # Nesting matters only if some cells are empty, and empty cells cause aliased columns.
        wald_result = get_capability(fit, SupportsWald)
        if wald_result is None or wald_result.solution.rank == fit.spec.column_count:
            return {}
        sample = fit.require_sample()
        if self._relabelings:
            relabelings = {
                name: self._relabelings[name]
                if name in relabeled_names
                else Relabeling(Variable.from_column_name(name), has_missing_level=True)
                for name in self._factor_names
            }
            sample = RelabeledSample(sample, relabelings)
        return find_nestings(sample, self._factor_names, fit.spec.terms)
