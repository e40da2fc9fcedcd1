"""The coefficients of a submodel, expressed in the columns of the whole scope of a search."""

from dataclasses import replace

import numpy as np

from formreg.data.values import Factor, MatrixColumn
from formreg.design.frame import ModelFrame, VariableValue
from formreg.design.matrix import DesignMatrix
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.numerics.arrays import Array

# An entry of a recoding matrix below this fraction of its column's largest is rounding error.
_RECODING_TOLERANCE = 1e-9


def build_column_map(spec: DesignSpec, scope: DesignSpec, frame: ModelFrame) -> Array:
    """Return T, of shape (scope columns, spec columns), with X(spec) = X(scope) @ T.

    T selects columns, unless a term of `spec` is coded in another way because it lacks a margin.
    """
    columns_by_coding = {
        (term.variables, term.indicator_keys): columns
        for term, columns in zip(scope.coded_terms, scope.column_ranges, strict=True)
    }
    column_map = np.zeros((scope.column_count, spec.column_count))
    for term, columns in zip(spec.coded_terms, spec.column_ranges, strict=True):
        scope_columns = columns_by_coding.get((term.variables, term.indicator_keys))
        if scope_columns is None:
            return _solve_column_map(spec, scope, frame)
        column_map[scope_columns, columns] = 1.0
    return column_map


def _solve_column_map(spec: DesignSpec, scope: DesignSpec, frame: ModelFrame) -> Array:
    """Return the map of `build_column_map` by least squares on the rows of `frame`.

    The map does not depend on the numeric variables, so well-conditioned noise replaces them.
    """
    generator = np.random.default_rng(0)

    def replace_numbers(value: VariableValue) -> VariableValue:
        if isinstance(value, Factor):
            return value
        if isinstance(value, MatrixColumn):
            return replace(value, columns=generator.standard_normal(value.columns.shape))
        return generator.standard_normal(len(value))

    values = {key: replace_numbers(value) for key, value in frame.values.items()}
    frame = replace(frame, values=values, cache={})
    scope_design, design = (DesignMatrix.build_transposed(each, frame).T for each in (scope, spec))
    column_map, _, rank, _ = np.linalg.lstsq(scope_design, design)
    if rank < scope.column_count:
        raise FitError(
            f"the coefficients of '{spec.formula}' have no unique equivalent in '{scope.formula}', "
            "which is rank deficient. Remove the terms that have empty cells from the search."
        )
    magnitudes = np.abs(column_map)
    return np.where(magnitudes > _RECODING_TOLERANCE * magnitudes.max(axis=0), column_map, 0.0)
