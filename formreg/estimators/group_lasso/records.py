"""The JSON keys of a saved group-lasso model."""

from typing import Any

from formreg.serialization import schema
from formreg.serialization.schema import Matrix, Vector


class GroupLassoOptions(schema.Options, kw_only=True):
    """The options of `group_lasso`."""

    folds: schema.FoldRule
    seed: int
    penalty: int | float | str
    penalties: schema.Number | list[Any] | None


class TermPath(schema.Record):
    """Both matrices have one row for each penalty."""

    penalties: Vector
    shifted_coefficients: Matrix
    term_norms: Matrix


class GroupLassoFit(schema.RegularizedFit):
    """The result of `group_lasso`. Each row of `null_space` has an entry for each column."""

    margin_indices: list[list[int]]
    term_norms: Vector
    null_space: Matrix
    null_tolerances: Vector
    path: TermPath | None
