"""Coding matrices for factors. This is the only module that calls formulaic."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
lazy from formulaic.transforms import contrasts as formulaic_contrasts
lazy from scipy.sparse import csr_array, eye_array

from formreg.data.values import Contrast
from formreg.errors import DataError, format_list, format_suggestion
from formreg.numerics.arrays import Array

# R's contr.poly has the same limit: higher degrees cannot be computed accurately.
_MAX_POLYNOMIAL_LEVELS = 95
_LEVEL_PREFIX_BY_KIND = {"treatment": "T.", "SAS": "T.", "sum": "S.", "helmert": "H.", "sdif": "D."}
# The number of a factor's levels that an error message lists.
MAX_LISTED_LEVELS = 12


class CodingMatrix:
    """A factor's coding. `sparse` is a CSR array of shape (level_count, column_count)."""

    def __init__(self, matrix: Any) -> None:
        self.sparse = csr_array(matrix)

    @cached_property
    def dense_transpose(self) -> Array:
        """The transpose as a C-contiguous array of shape (column_count, level_count)."""
        return np.ascontiguousarray(self.sparse.T.toarray())


class _IndicatorCodingMatrix(CodingMatrix):
    """A coding with one indicator column for each level in `level_indices`.

    The default treatment coding uses this class, which avoids importing formulaic (0.1 s).
    """

    def __init__(self, level_count: int, level_indices: Array) -> None:
        self._level_count = level_count
        self._level_indices = level_indices

    @cached_property
    def sparse(self) -> Any:
        """The selected columns of the identity matrix, as a CSR array."""
        return eye_array(self._level_count, format="csr")[:, self._level_indices]

    @cached_property
    def dense_transpose(self) -> Array:
        """The selected rows of the identity matrix, of shape (column_count, level_count)."""
        return np.equal.outer(self._level_indices, np.arange(self._level_count)).astype(np.float64)


@lru_cache(maxsize=128)
def get_indicator_coding(level_count: int) -> CodingMatrix:
    """Return the identity coding, with one indicator column for each of `level_count` levels."""
    return _IndicatorCodingMatrix(level_count, np.arange(level_count))


def build_contrast_coding(
    name: str, levels: Sequence[str], contrast: Contrast
) -> tuple[CodingMatrix, tuple[str, ...]]:
    """Return the coding of the factor `name` under `contrast`, and each column's name suffix.

    The coding has shape (len(levels), len(levels) - 1).
    """
    level_count, kind = len(levels), contrast.kind
    if kind == "matrix":
        coding = _complete_contrast_matrix(name, level_count, contrast)
        return coding, format_column_suffixes(name, contrast.column_names, level_count - 1)
    if kind == "poly" and level_count > _MAX_POLYNOMIAL_LEVELS:
        raise DataError(
            f"{name} has {level_count} levels, but polynomial coding supports at most "
            f"{_MAX_POLYNOMIAL_LEVELS}. Use poly() with a lower degree."
        )
    scores = tuple(row[0] for row in contrast.matrix)
    if scores and len(scores) != level_count:
        raise DataError(
            f"{name} has {level_count} levels in the rows used, but {len(scores)} scores. "
            "Pass one score for each level."
        )
    base_index = _find_base_index(name, levels, contrast.base)
    coding, column_keys = _build_named_coding(kind, level_count, base_index, scores)
    if kind == "poly":
        return coding, tuple(f"[{degree_name}]" for degree_name in column_keys)
    prefix = _LEVEL_PREFIX_BY_KIND[kind]
    return coding, tuple(f"[{prefix}{levels[index]}]" for index in column_keys)


def format_column_suffixes(
    name: str, column_names: Sequence[str], column_count: int
) -> tuple[str, ...]:
    """Return `column_count` suffixes: "[name]" for a named column, else "[number]" from 1."""
    padded_names = [*column_names, *[""] * column_count][:column_count]
    suffixes = tuple(f"[{text or index + 1}]" for index, text in enumerate(padded_names))
    if len(set(suffixes)) < column_count:
        raise DataError(f"{name} has duplicate column names: {format_list(suffixes)}. Rename them.")
    return suffixes


def align_contrast(name: str, levels: Sequence[str], contrast: Contrast) -> Contrast:
    """Return `contrast` with its rows in the order of `levels`, and without row labels."""
    if contrast.has_default_index:
        index_labels = [str(index) for index in range(len(contrast.matrix))]
        if set(levels) == set(index_labels) and list(levels) != index_labels:
            raise DataError(
                f"the contrasts or scores of {name} have a default index, which is ambiguous: it "
                f"may give positions or the levels {format_list(levels)}. Pass .to_numpy() to "
                "match by position, or .rename(index=str) to match by label."
            )
        return replace(contrast, has_default_index=False)
    if not contrast.row_labels:
        return contrast
    if sorted(contrast.row_labels) != sorted(levels) or len(contrast.matrix) != len(levels):
        raise DataError(
            f"the contrasts or scores of {name} have the index "
            f"{format_list(contrast.row_labels, MAX_LISTED_LEVELS)}, but the levels in the rows "
            f"used are {format_list(levels, MAX_LISTED_LEVELS)}. Give one row for each level, or "
            "pass .to_numpy() to match by position."
        )
    row_by_label = dict(zip(contrast.row_labels, contrast.matrix, strict=True))
    return replace(contrast, matrix=tuple(row_by_label[level] for level in levels), row_labels=())


def require_level(name: str, levels: Sequence[str], level: str) -> None:
    """Raise DataError unless `level` is among the `levels` of the factor `name`."""
    if level not in levels:
        suggestion = format_suggestion(level, levels, "levels")
        raise DataError(f"{name} has no rows with the level {level!r}. {suggestion}")


def _find_base_index(name: str, levels: Sequence[str], base: str | int | None) -> int:
    """Return the index in `levels` of `base`, which is a label, an index, or None for 0."""
    if isinstance(base, str):
        require_level(name, levels, base)
        return levels.index(base)
    if base is not None and base >= len(levels):
        raise DataError(
            f"{name} has no level number {base + 1}: its levels are {format_list(levels)}."
        )
    return base or 0


@lru_cache(maxsize=128)
def _build_named_coding(
    kind: str, level_count: int, base_index: int, scores: tuple[float, ...]
) -> tuple[CodingMatrix, tuple[Any, ...]]:
    """Return the built-in coding `kind` for `level_count` levels, and a key for each column.

    A key is the index of the level that names the column or, for "poly", a name such as ".L".
    """
    if kind == "treatment":
        non_base_indices = np.delete(np.arange(level_count), base_index)
        coding = _IndicatorCodingMatrix(level_count, non_base_indices)
        return coding, tuple(non_base_indices.tolist())
    scheme = {
        "SAS": formulaic_contrasts.SASContrasts(),
        "sum": formulaic_contrasts.SumContrasts(),
        "helmert": formulaic_contrasts.HelmertContrasts(),
        "sdif": formulaic_contrasts.DiffContrasts(),
        "poly": formulaic_contrasts.PolyContrasts(scores=scores or None),
    }[kind]
    level_indices = list(range(level_count))
    matrix = scheme.get_coding_matrix(level_indices, sparse=True)
    return CodingMatrix(matrix), tuple(scheme.get_coding_column_names(level_indices))


def _complete_contrast_matrix(name: str, level_count: int, contrast: Contrast) -> CodingMatrix:
    """Return `contrast.matrix` extended to `level_count - 1` columns.

    As in R, the added columns are orthogonal to the constant and to the given columns, so the
    factor's column space does not depend on its coding.
    """
    matrix = np.array(contrast.matrix)
    if len(matrix) != level_count:
        raise DataError(
            f"{name} has {level_count} levels, but its matrix has {len(matrix)} rows. "
            "Give one row for each level."
        )
    with_constant = np.column_stack([np.ones(level_count), matrix])
    if np.linalg.matrix_rank(with_constant) < with_constant.shape[1]:
        raise DataError(
            f"the contrasts of {name} are singular: the columns and a constant must be linearly "
            f"independent, so there can be at most {level_count - 1} columns."
        )
    complement = np.linalg.qr(with_constant, mode="complete")[0][:, with_constant.shape[1] :]
    return CodingMatrix(np.column_stack([matrix, complement]))
