"""The reference grid: design rows averaged over factor levels, with covariates at their means.

The full grid is never built. Only the axes that one term reads are crossed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.chunk import Chunk
from formreg.data.columns import convert_to_column
from formreg.data.stores import ArrayStore
from formreg.data.values import DateColumn, Factor, format_level, parse_time_zone
from formreg.design.expressions.factors import MISSING_LEVEL
from formreg.design.expressions.operands import convert_to_numeric
from formreg.design.extrapolation import find_b_spline_calls, warn_spline_extrapolation
from formreg.design.frame import ModelFrame, ModelFrameSpec, build_model_frame
from formreg.design.matrix import DesignMatrix
from formreg.errors import DataError, OptionError, format_list
from formreg.estimators.base import FitResult
from formreg.numerics.arrays import Array
from formreg.numerics.derivatives import compute_numerical_derivatives
from formreg.postestimation.marginal.grid_axes import GridAxes
from formreg.postestimation.marginal.grid_columns import compute_rank_table, find_rank_calls
from formreg.postestimation.marginal.grid_comparisons import (
    COMPARISON_RESULT_LABELS,
    evaluate_comparison,
)
from formreg.postestimation.marginal.nested_factors import compute_cell_weights

# Rows times columns of one design matrix: 400 MB of floats.
_MAX_DESIGN_ENTRIES = 50_000_000


class _GridStore(ArrayStore):
    """The columns of a grid, with `labels` for those read both as labels and as numbers."""

    def __init__(self, arrays: Mapping[str, Any], labels: Mapping[str, Factor]) -> None:
        super().__init__(list(arrays), list(arrays.values()))
        self._labels = labels

    def get_labels(self, name: str) -> Factor | None:
        """Return the labels of column `name`, or None if it is read in only one way."""
        return self._labels.get(name)


class ReferenceGrid(GridAxes):
    """Evaluates a model's design on the axes of `GridAxes`, whose parameters it takes."""

    def __init__(
        self, fit: FitResult, at: Mapping[str, Any] | None = None, with_response: bool = False
    ) -> None:
        super().__init__(fit, at, with_response)
        self._rank_calls = find_rank_calls(self._variables, fit.spec.env)
        self._rank_tables = {
            call.key: compute_rank_table(call, self._fit.get_frame()) for call in self._rank_calls
        }
        for variable in self._variables:
            is_specified = not self.specified_axes.isdisjoint(variable.iterate_names())
            if is_specified and find_b_spline_calls(variable):
                warn_spline_extrapolation(self._build_frame(self._list_varying_axes([variable])))

    def compute_design_rows(self, kept_axes: Sequence[str]) -> tuple[Array, Array]:
        """Compute the design and offset in each cell of `kept_axes`, averaged over other axes.

        The shapes are (cell_count, column_count) and (cell_count,). The first axis varies slowest.
        """
        spec = self._fit.spec
        shape = self._get_shape(kept_axes)
        self._check_size(shape)
        design, offset = np.zeros((*shape, spec.column_count)), np.zeros(shape)
        columns_by_axes: dict[tuple[str, ...], list[int]] = {}
        for term, column_range in zip(spec.coded_terms, spec.column_ranges, strict=True):
            axes = self._list_varying_axes(term.variables, kept_axes)
            columns_by_axes.setdefault(axes, []).extend(column_range)
        for axes, columns in columns_by_axes.items():
            values = DesignMatrix.build_transposed(spec, self._build_frame(axes))[columns]
            design[..., columns] = self._compute_marginal_averages(values, axes, kept_axes)
        if spec.formula.rhs.offsets:
            axes = self._list_varying_axes(spec.formula.rhs.offsets, kept_axes)
            values = np.asarray(self._build_frame(axes).offset)[None]
            offset += self._compute_marginal_averages(values, axes, kept_axes)[..., 0]
        return design.reshape(offset.size, spec.column_count), offset.ravel()

    def average_function(
        self, function: Callable[[Array, Array], Array], kept_axes: Sequence[str], width: int
    ) -> Array:
        """Average a nonlinear `function` of the design and offset over the axes that are not kept.

        `function` and the result have `width` columns. This crosses every axis of the grid.
        """
        axes = self._list_varying_axes(self._variables, kept_axes)
        self._check_size(self._get_shape(axes), width)
        frame = self._build_frame(axes)
        design = DesignMatrix.build_transposed(self._fit.spec, frame).T
        values = function(design, np.zeros(len(design)) if frame.offset is None else frame.offset)
        averages = self._compute_marginal_averages(values.T, axes, kept_axes)
        return np.broadcast_to(averages, (*self._get_shape(kept_axes), width)).reshape(-1, width)

    def compute_design_derivatives(
        self, covariate: str, kept_axes: Sequence[str], column_scales: Array
    ) -> tuple[Array, Array]:
        """Differentiate the results of `compute_design_rows(kept_axes)` in `covariate`.

        `column_scales`, of shape (column_count,), holds the typical magnitude of each design
        column, which determines the rounding error of the finite differences.
        """
        for call in self._rank_calls:
            if covariate in call.iterate_names():
                raise OptionError(
                    f"{call.label} is a step function of {covariate}, so it has no slope. Use its "
                    "coefficient, or compute the ranks as a column first."
                )
        trial_grid = self.copy_axes()
        other_axes = [axis for axis in kept_axes if axis != covariate]
        other_shape = self._get_shape(other_axes)

        def evaluate_design(points: Array) -> tuple[Array, Array]:
            """Return `points` as the column's type rounds them, and the design and offset."""
            trial_grid.axis_values[covariate] = points.tolist()
            column = convert_to_column(covariate, trial_grid._create_column(covariate))
            rows = trial_grid.compute_design_rows([covariate, *other_axes])
            return convert_to_numeric(column), np.column_stack(rows)

        points, moments = np.array(self.axis_values[covariate]), self.covariate_moments[covariate]
        value_scales = np.tile(np.append(column_scales, 0.0), math.prod(other_shape))
        derivatives = compute_numerical_derivatives(
            evaluate_design, points, np.nan_to_num(moments.sd) or 1.0, moments.maximum, value_scales
        ).reshape(len(points), *other_shape, -1)
        if covariate in kept_axes:
            derivatives = np.moveaxis(derivatives, 0, kept_axes.index(covariate))
        else:
            derivatives = derivatives.mean(axis=0)
        derivatives = derivatives.reshape(-1, derivatives.shape[-1])
        return derivatives[:, :-1], derivatives[:, -1]

    def format_notes(self, kept_axes: Sequence[str]) -> list[str]:
        """Return notes on which axes outside `kept_axes` are averaged over or held constant."""
        used_axes = {
            axis
            for variable in self._variables
            for axis in self._list_effective_axes(variable, kept_axes)
        }
        averaged_axes, held_values = [], []
        for axis, values in self.axis_values.items():
            if axis not in used_axes or axis in kept_axes:
                continue
            if len(values) > 1:
                averaged_axes.append(axis)
            else:
                held_values += self._format_held_values(axis)
        notes = []
        if averaged_axes:
            notes.append(f"Averaged with equal weights over: {', '.join(averaged_axes)}.")
        if absorbed_terms := self._fit.spec.formula.absorbed_terms:
            labels = ", ".join(term.label for term in absorbed_terms)
            notes.append(f"Averaged with the fit's weights over the absorbed effects of: {labels}.")
        if held_values:
            notes.append(f"Held at: {', '.join(dict.fromkeys(held_values))}.")
        return notes

    def format_interaction_notes(
        self, focal_axes: Sequence[str], kept_axes: Sequence[str], requires_all: bool = False
    ) -> list[str]:
        """Return a note on the interactions of `focal_axes` with axes outside `kept_axes`.

        If `requires_all`, only terms that contain all of `focal_axes` count.
        """
        term_labels, averaged_axes = [], []
        for term in self._fit.spec.terms:
            axes = self._list_varying_axes(term.variables, kept_axes)
            read_axes = {
                axis
                for variable in term.variables
                for axis in self._list_effective_axes(variable, kept_axes)
            }
            other_axes = [axis for axis in axes if axis in read_axes and axis not in kept_axes]
            is_read = [axis in read_axes for axis in focal_axes]
            if other_axes and (all(is_read) if requires_all else any(is_read)):
                term_labels.append(term.label)
                averaged_axes += other_axes
        if not term_labels:
            return []
        return [
            f"The results average over an interaction ({', '.join(term_labels)}), so they can "
            f"differ between the levels of {' and '.join(dict.fromkeys(averaged_axes))}."
        ]

    def _format_held_values(self, axis: str) -> list[str]:
        """Format the value of a constant `axis`, or for a compared column its comparisons'."""
        comparisons = [
            comparison
            for group in self.comparison_groups.values()
            for comparison in group.comparisons
            if axis in group.column_names - self.specified_axes
            and axis in comparison.iterate_names()
        ]
        if not comparisons:
            value = self.get_display_values(axis)[0]
            text = f"{value:.6g}" if isinstance(value, float) else format_level(value)
            return [f"{axis} = {text}"]
        entries = []
        for comparison in comparisons:
            frame = self._build_frame(self._list_varying_axes([comparison]))
            codes = np.unique(evaluate_comparison(comparison, frame))
            results = " or ".join(COMPARISON_RESULT_LABELS[code] for code in codes)
            entries.append(f"{comparison.label} is {results}")
        return entries

    def _get_shape(self, axes: Sequence[str]) -> list[int]:
        """Return the number of values on each of `axes`."""
        return [len(self.axis_values[axis]) for axis in axes]

    def _check_size(self, shape: Sequence[int], width: int = 0) -> None:
        """Raise OptionError if a grid of `shape` is too large for the design or `width` columns."""
        row_count, column_count = math.prod(shape), max(self._fit.spec.column_count, width)
        if row_count * column_count > _MAX_DESIGN_ENTRIES:
            raise OptionError(
                f"the reference grid would have {row_count:,} rows and {column_count:,} columns, "
                f"over the limit of {_MAX_DESIGN_ENTRIES:,} entries. Select fewer values with at=."
            )

    def _compute_marginal_averages(
        self, values: Array, axes: tuple[str, ...], kept_axes: Sequence[str]
    ) -> Array:
        """Average `values`, of shape (column_count, cells of `axes`), over axes not kept.

        The result has one dimension for each of `kept_axes`, then one for the columns. A kept axis
        that is not in `axes` has length 1, for broadcasting.
        """
        column_count = len(values)
        cells = values.T.reshape(*self._get_shape(axes), column_count)
        labels_by_axis = {axis: list(map(format_level, self.axis_values[axis])) for axis in axes}
        weights = compute_cell_weights(labels_by_axis, self._nestings, kept_axes)[..., None]
        dimensions = tuple(index for index, axis in enumerate(axes) if axis not in kept_axes)
        with np.errstate(invalid="ignore"):
            averages = (cells * weights).sum(axis=dimensions) / weights.sum(axis=dimensions)
        remaining_axes = [axis for axis in axes if axis in kept_axes]
        order = [remaining_axes.index(axis) for axis in kept_axes if axis in remaining_axes]
        shape = [len(self.axis_values[axis]) if axis in remaining_axes else 1 for axis in kept_axes]
        return np.asarray(averages.transpose(*order, len(order)).reshape(*shape, column_count))

    def _build_frame(self, axes: tuple[str, ...]) -> ModelFrame:
        """Build a model frame that crosses `axes`, with every other axis at its first value."""
        shape = self._get_shape(axes)
        self._check_size(shape)
        row_count = math.prod(shape)
        indices = dict.fromkeys(self.axis_values, np.zeros(row_count, np.intp))
        indices.update(zip(axes, np.indices(shape).reshape(len(axes), row_count), strict=True))
        columns = {
            name: self._create_column(name).take(indices[name])
            for name in self.is_discrete_by_column
        }
        labels = {name: self._create_labels(name, indices[name]) for name in self._label_numbers}
        frame_spec = self._fit.spec.build_prediction_frame_spec()
        context = replace(frame_spec.context, rank_tables=self._rank_tables)
        frame_spec = replace(frame_spec, context=context, groupings=())
        for group in self._select_comparison_groups(axes):
            for key, column in group.create_columns(self.axis_values[group.label]).items():
                columns[key] = column.take(indices[group.label])
            frame_spec = replace(
                frame_spec,
                predictors=tuple(map(group.substitute_columns, frame_spec.predictors)),
                offsets=tuple(map(group.substitute_columns, frame_spec.offsets)),
            )
        chunk = Chunk(_GridStore(columns or {"": np.zeros(row_count)}, labels))
        self._check_comparisons(frame_spec, chunk)
        frame = build_model_frame(frame_spec, chunk)
        if frame.row_selection is not None:
            raise DataError(
                f"{format_list(frame.missing_by_variable)} is undefined on the reference grid. "
                "Choose other values with at=."
            )
        for axis, variable in self._derived_factors.items():
            frame.values[variable.key] = Factor(indices[axis], self.axis_values[axis])
        return frame

    def _check_comparisons(self, frame_spec: ModelFrameSpec, chunk: Chunk) -> None:
        """Raise DataError if a variable with a compared column cannot be evaluated on `chunk`.

        The evaluator's own error could disclose the column's values.
        """
        groups = self.comparison_groups.values()
        names = {name for group in groups for name in group.column_names} - self.specified_axes
        for variable in frame_spec.list_variables():
            if names.isdisjoint(variable.iterate_names()):
                continue
            try:
                build_model_frame(replace(frame_spec, predictors=(variable,), offsets=()), chunk)
            except DataError:
                raise DataError(
                    f"{variable.label} cannot be evaluated on the reference grid. Choose "
                    "values with at=, or compute the comparison as a column first."
                ) from None

    def _create_labels(self, name: str, indices: Array) -> Factor:
        """Return the values of axis `name` at `indices`, spelled as in the data file."""
        labels = list(map(format_level, self.axis_values[name]))
        if name in self.covariate_moments:
            number_by_label = self._label_numbers[name]
            spellings = {format_level(number): label for label, number in number_by_label.items()}
            labels = [
                label if label in number_by_label else spellings.get(label, label)
                for label in labels
            ]
        series = pd.Series(labels)
        codes, distinct_labels = pd.factorize(series.mask(series == MISSING_LEVEL))
        return Factor(codes[indices], distinct_labels.tolist(), is_text=True)

    def _create_column(self, name: str) -> "Array | pd.Series[Any] | pd.Categorical":
        """Return the values of axis `name`, with the type that the column has in the data."""
        kind, values = self._fit.column_kinds[name], self.get_display_values(name)
        if name in self.covariate_moments and kind == "numbers":
            return np.array(values)
        number_by_label = self._label_numbers.get(name)
        if self.is_discrete_by_column[name] and number_by_label:
            labels = map(format_level, values)
            numbers = np.array([number_by_label.get(label, np.nan) for label in labels])
            if kind == "numbers":
                return numbers
            dates = DateColumn(numbers, kind == "durations", parse_time_zone(kind))
            return dates.convert_to_series()
        if name in self._relabelings:
            values = [None if format_level(value) == MISSING_LEVEL else value for value in values]
        return pd.Categorical(values) if kind == "categories" else pd.Series(values)
