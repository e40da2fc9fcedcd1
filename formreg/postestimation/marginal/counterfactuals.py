"""Blocks of a model frame's rows, with a column set to one level or differentiated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from formreg.data.chunk import Chunk
from formreg.data.stores import ColumnStore
from formreg.data.values import (
    Column,
    DateColumn,
    Factor,
    MatrixColumn,
    take_column_rows,
)
from formreg.design.conforming import find_unseen_level_rows
from formreg.design.expressions.evaluation import VariableEvaluator, has_cross_row_dependency
from formreg.design.expressions.operands import convert_to_numeric
from formreg.design.frame import ModelFrame, ModelFrameSpec, VariableValue, build_model_frame
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError
from formreg.formula.syntax import Name
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.numerics.derivatives import compute_row_derivatives
from formreg.postestimation.marginal.focal_variables import Covariate, FactorSetting, Setting


class _RowStore(ColumnStore):
    """The `rows` of the columns that `frame` reads.

    `replacements` has other values and labels for some columns, by name.
    """

    def __init__(
        self,
        frame: ModelFrame,
        rows: Array | slice,
        replacements: Mapping[str, tuple[Column, Column]],
    ) -> None:
        super().__init__(list(frame.column_kinds))
        self._chunk, self._rows, self._replacements = frame.chunk, rows, replacements

    def count_rows(self) -> int:
        """Return the number of rows."""
        rows = self._rows
        return len(range(self._chunk.row_count)[rows] if isinstance(rows, slice) else rows)

    def get_column(self, name: str) -> Column:
        """Return the values of column `name`."""
        if name in self._replacements:
            return self._replacements[name][0]
        return take_column_rows(self._chunk.get_column(name), self._rows)

    def get_labels(self, name: str) -> Factor | None:
        """Return the labels of column `name`, or None if it holds numbers."""
        if name in self._replacements:
            labels = self._replacements[name][1]
        else:
            labels = take_column_rows(self._chunk.read_labels(name), self._rows)
        return labels if isinstance(labels, Factor) else None


def extract_rows(frame: ModelFrame, rows: Array | slice, frame_spec: ModelFrameSpec) -> ModelFrame:
    """Return the variables of `frame_spec` on the chunk `rows` of `frame`, with every row used."""
    values = {
        variable.key: cast("VariableValue", take_column_rows(frame.values[variable.key], rows))
        for variable in frame_spec.list_value_variables()
    }
    group_labels = {
        variable.key: take_column_rows(frame.group_labels[variable.key], rows)
        for variable in frame_spec.groupings
    }
    chunk = Chunk(_RowStore(frame, rows, {}))
    return ModelFrame(frame_spec, chunk, values, group_labels, frame.column_kinds)


def replace_values(frame: ModelFrame, values: Mapping[str, VariableValue]) -> ModelFrame:
    """Return `frame` with other `values` for some variables, by key."""
    return replace(frame, values={**frame.values, **values}, cache={})


def apply_setting(spec: DesignSpec, frame: ModelFrame, setting: Setting) -> ModelFrame | None:
    """Return `frame`, from `extract_rows`, with every row at the level `setting`.

    Return None if a variable then is missing, or has a level that `spec` lacks.
    """
    first_rows = np.zeros(frame.row_count, np.intp)
    if isinstance(setting, FactorSetting):
        level = replace(setting.level, codes=setting.level.codes[first_rows])
        return replace_values(frame, {setting.key: level})
    values = labels = take_column_rows(setting.values, first_rows)
    if setting.labels is not setting.values:
        labels = take_column_rows(setting.labels, first_rows)
    chunk = Chunk(_RowStore(frame, slice(None), {setting.name: (values, labels)}))
    variables = find_dependent_variables(frame.frame_spec, setting.name)
    changed = build_model_frame(ModelFrameSpec(frame.frame_spec.context, None, variables), chunk)
    if changed.row_selection is not None:
        return None
    counterfactual = replace(replace_values(frame, changed.values), chunk=chunk)
    combines_columns = any(len(set(variable.iterate_names())) > 1 for variable in variables)
    if combines_columns and find_unseen_level_rows(spec, counterfactual)[1]:
        return None
    return counterfactual


def find_dependent_variables(frame_spec: ModelFrameSpec, name: str) -> tuple[Variable, ...]:
    """Return the variables of `frame_spec` that read the column `name`, which must be row-wise."""
    variables = tuple(
        variable
        for variable in frame_spec.list_value_variables()
        if name in variable.iterate_names()
    )
    for variable in variables:
        if has_cross_row_dependency([variable], frame_spec.context):
            raise OptionError(
                f"{variable.label} depends on the other rows, so {name} has no effect within a "
                "row. Name other variables, or compute the term as a column first."
            )
    return variables


def differentiate_variable(
    frame: ModelFrame, variable: Variable, covariate: Covariate
) -> Array | MatrixColumn:
    """Return the derivative of the numeric `variable` in `covariate`, for each row of `frame`.

    It is 0 where the covariate is missing, and NaN where it does not exist.
    """
    if isinstance(variable.node, Name):
        return np.ones(frame.row_count)
    name = covariate.name
    column = frame.chunk.get_column(name)
    points = convert_to_numeric(column)

    def evaluate_variable(rows: Array | slice, trial_points: Array) -> Array:
        values: Column = trial_points
        if isinstance(column, DateColumn):
            values = replace(column, numbers=trial_points)
        chunk = Chunk(_RowStore(frame, rows, {name: (values, values)}))
        result = VariableEvaluator(variable, chunk, frame.frame_spec.context).evaluate_column()
        if isinstance(result, MatrixColumn):
            return result.columns
        return convert_to_numeric(result)[None]

    derivatives = compute_row_derivatives(evaluate_variable, points, covariate.scale)
    value = frame.values[variable.key]
    return (
        replace(value, columns=derivatives) if isinstance(value, MatrixColumn) else derivatives[0]
    )


def split_into_groups(
    frame: ModelFrame, factors: Sequence[Factor]
) -> dict[tuple[str, ...], Array | None]:
    """Return the chunk indices of the used rows in each cell of `factors`, by the cell's labels.

    Rows with a missing label are omitted. Without factors, None denotes all rows of the chunk.
    """
    if not factors:
        return {(): frame.row_selection}
    rows = frame.used_indices
    codes = np.array([factor.codes[rows] for factor in factors])
    order = np.lexsort(codes)
    starts = np.flatnonzero(np.diff(codes[:, order], prepend=-2).any(axis=0))
    return {
        tuple(factor.labels[factor.codes[cell_rows[0]]] for factor in factors): cell_rows
        for cell_rows in np.split(rows[order], starts)[1:]
        if all(factor.codes[cell_rows[0]] >= 0 for factor in factors)
    }
