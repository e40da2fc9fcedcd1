"""The design matrix of a formula, or of a fitted model."""

from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from formreg.api.argument_types import (
    DataArgument,
    Environment,
    FormulaArgument,
    HierarchyPolicy,
    MissingPolicy,
    RowArgument,
)
from formreg.api.entry_points import mark_public
from formreg.api.pipeline import expand_formula
from formreg.api.specification import list_column_names
from formreg.data.chunk import Chunk
from formreg.data.sources import open_source
from formreg.design.expressions.shifts import reject_streamed_shifts
from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.row_options import attach_row_options
from formreg.design.sample import build_sample
from formreg.design.spec import DesignSpec
from formreg.estimators.base import FitResult
from formreg.formula.formula import Formula, convert_partial_formula
from formreg.formula.parts import check_formula_parts
from formreg.labels import create_string_index
from formreg.numerics.arrays import Array
lazy from formreg.design.extrapolation import warn_spline_extrapolation
lazy from formreg.design.prediction_frame import build_prediction_frame, expand_to_chunk_rows


@mark_public
def model_matrix(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> pd.DataFrame:
    """Build the design matrix of a formula's right-hand side.

    Parameters
    ----------
    formula : str, Formula or formulaic.Formula
        The terms. The response and the ``~`` may be omitted.
    data, subset, missing, hierarchy, env
        As in `lm`. The data must be in memory.

    Returns
    -------
    DataFrame
        One column for each coefficient, and one row for each row used, with the data's index.

    Examples
    --------
    >>> model_matrix("~ g + x", {"g": ["a", "b"], "x": [5, 7]})
       Intercept  g[T.b]    x
    0        1.0     0.0  5.0
    1        1.0     1.0  7.0
    """
    spec, frame = learn_design(formula, data, subset, missing, hierarchy, env)
    return _label_design(spec, DesignMatrix.build_transposed(spec, frame), frame.index)


def learn_design(
    formula: FormulaArgument,
    data: DataArgument,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> tuple[DesignSpec, ModelFrame]:
    """Return the design that `formula` learns from `data` in memory, and the frame of `data`."""
    written_formula = convert_partial_formula(formula)
    check_formula_parts(written_formula, "model_matrix")
    opened = open_source(data, list_column_names([written_formula], [subset]), is_kept=False)
    source, bound_env, variables = attach_row_options(opened, env, subset=subset)
    expanded = expand_formula(written_formula, source, hierarchy)
    sample = build_sample(
        expanded, source, bound_env, subset=variables.get("subset"), missing=missing
    )
    frame = sample.require_frame("model_matrix")
    return DesignSpec.learn_from_sample(expanded, sample), frame


def build_fitted_design(result: FitResult, data: DataArgument | None) -> Any:
    """Return the design of `result` on `data`, or on its training rows; lazily for Dask data."""
    spec = result.spec
    if data is None:
        frame = result.get_frame("model_matrix() without data")
        return _label_design(spec, DesignMatrix.build_transposed(spec, frame), frame.index)
    names = [name for variable in spec.formula.variables for name in variable.iterate_names()]
    source = open_source(data, names, result.fitted_columns, is_kept=False)
    build_chunk_design = partial(build_new_design, spec, result.column_kinds)
    if isinstance(source, Chunk):
        return build_chunk_design(source)
    reject_streamed_shifts(spec.formula.variables, spec.env)
    return source.map_rows(build_chunk_design, names)


def build_new_design(spec: DesignSpec, column_kinds: dict[str, str], chunk: Chunk) -> pd.DataFrame:
    """Return the design of `spec` on every row of `chunk`, with NaN in an incomplete row."""
    # The design does not read the columns of offsets or absorbed effects, so `chunk` may lack them.
    formula = Formula.from_parts(None, replace(spec.formula.rhs, offsets=(), absorbed_terms=()))
    frame = build_prediction_frame(replace(spec, formula=formula), column_kinds, chunk)
    warn_spline_extrapolation(frame)
    columns = expand_to_chunk_rows(frame, DesignMatrix.build_transposed(spec, frame))
    return _label_design(spec, columns, chunk.index)


def _label_design(spec: DesignSpec, columns: Array, index: "pd.Index[Any]") -> pd.DataFrame:
    """Return `columns`, of shape (column_count, row_count), as a DataFrame without a copy.

    Absorbed effects take the place of the intercept, whose column is then left out.
    """
    start = 1 if spec.formula.absorbed_terms else 0
    names = create_string_index(spec.column_names[start:])
    return pd.DataFrame(columns[start:].T, index.view(), names, copy=False)
