"""Orthonormal bases of the terms, each residualized against the intercept and the term's margins.

The basis on all rows is computed by QR, with the rank rule of `lm`. Each training fold starts from
that basis, which is unique up to a rotation within each term. Its minimum-norm solutions therefore
depend on no coding, even where the fold lacks a level that the held-out rows have.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from formreg.design.spec import DesignSpec
from formreg.numerics.arrays import Array, compute_r_factor
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.standardization import StandardizedProblem
from formreg.numerics.solvers.group_lasso import GroupedProblem, GroupPartition
from formreg.numerics.ties import merge_near_ties

# A direction of unit variance on all rows is constant in a training fold below this variance.
_MIN_TRAINING_VARIANCE = 1e-12
# Relative differences within which two terms have equal hashes, and span the same space.
_HASH_TOLERANCE, _DUPLICATE_TOLERANCE = 1e-7, 1e-12


class _BlockBatch(NamedTuple):
    """The k blocks of shape (a, d) of a block-sparse matrix.

    `blocks` has shape (k, a, d), `rows` shape (k, a), and `columns` shape (k, d).
    """

    rows: Array
    columns: Array
    blocks: Array


@dataclass(frozen=True, eq=False)
class _BlockTransform:
    """A block-sparse matrix T of `shape` (p, r), in which each column belongs to one block."""

    shape: tuple[int, int]
    batches: list[_BlockBatch]

    def transform_columns(self, z: Array) -> Array:
        """Return T'z, shape (r, m), for `z` of shape (p, m)."""
        transformed = np.empty((self.shape[1], z.shape[1]))
        for rows, columns, blocks in self.batches:
            transformed[columns] = blocks.mT @ z[rows]
        return transformed

    def map_coefficients(self, coefficients: Array) -> Array:
        """Return T times `coefficients`, shape (r, k), with shape (p, k)."""
        mapped = np.zeros((self.shape[0], coefficients.shape[1]))
        for rows, columns, blocks in self.batches:
            np.add.at(mapped, rows, blocks @ coefficients[columns])
        return mapped


def _stack_by_shape(items: Iterable[tuple[Array, ...]]) -> list[list[Array]]:
    """Group the `items` whose arrays have equal shapes, and stack each group's arrays."""
    items_by_shapes = defaultdict(list)
    for item in items:
        items_by_shapes[tuple(array.shape for array in item)].append(item)
    return [list(map(np.array, zip(*group, strict=True))) for group in items_by_shapes.values()]


def _compute_whitening(columns: Array) -> Array:
    """Return W, shape (k, d, d), that orthonormalizes `columns`, shape (k, d, m), as W'columns.

    W has a column of zeros for each direction without variance.
    """
    variances, vectors = np.linalg.eigh(columns @ columns.mT)
    variances[variances < _MIN_TRAINING_VARIANCE] = np.inf
    return np.asarray(vectors / np.sqrt(variances)[:, None, :])


@dataclass(frozen=True, eq=False)
class OrthonormalDesign:
    """The group-lasso `problem` of one training set.

    `term_indices` has the formula term of each group. `basis_columns` has the index, among the
    columns of the last of `transforms`, of each column of `problem`.
    """

    problem: GroupedProblem
    term_indices: Array
    basis_columns: Array
    transforms: tuple[_BlockTransform, _BlockTransform]

    def map_to_design(self, path: Array) -> Array:
        """Convert the k solutions `path` of `problem` to shape (k, column_count)."""
        full_transform, fold_transform = self.transforms
        padded = np.zeros((fold_transform.shape[1], len(path)))
        padded[self.basis_columns] = path.T
        return full_transform.map_coefficients(fold_transform.map_coefficients(padded)).T


class TermBasis:
    """The orthonormal basis of each term of `spec`, on the rows that `r_factors` hold together.

    `margin_indices` lists each term's margins. The factors share one shift.
    """

    def __init__(
        self, spec: DesignSpec, margin_indices: Sequence[list[int]], r_factors: Sequence[RFactor]
    ) -> None:
        self._spec, self._margin_indices = spec, margin_indices
        self._stacked = np.concatenate([r_factor.r.T for r_factor in r_factors], axis=1)
        self._shift = r_factors[0].shift
        self._total_weight = sum(r_factor.total_weight for r_factor in r_factors)
        self._columns_by_term: list[list[int]] = [[] for _ in spec.terms]
        for column, term_index in enumerate(spec.term_index_by_column.tolist()[1:], start=1):
            self._columns_by_term[term_index].append(column)

        blocks = [self._compute_term_block(index) for index in range(len(spec.terms))]
        ranks = np.array([block.shape[1] for _, block in blocks])
        self._term_by_column = np.arange(len(ranks)).repeat(ranks)
        basis_columns = np.split(np.arange(ranks.sum()), ranks.cumsum()[:-1])
        used_terms = np.flatnonzero(ranks).tolist()
        batches = _stack_by_shape(
            (blocks[index][0], basis_columns[index], blocks[index][1]) for index in used_terms
        )
        self._transform = _BlockTransform(
            (spec.column_count, int(ranks.sum())), [_BlockBatch(*batch) for batch in batches]
        )
        # The basis columns of each term's margins, and its own.
        self._column_batches = _stack_by_shape(
            (
                np.concatenate([np.arange(0), *(basis_columns[m] for m in margin_indices[index])]),
                basis_columns[index],
            )
            for index in used_terms
        )

    def _factorize_term(self, term_index: int) -> tuple[Array, LeastSquaresSolution]:
        """Return the columns of the intercept, the margins and the term, and their QR."""
        terms = [*self._margin_indices[term_index], term_index]
        columns = [0, *(column for index in terms for column in self._columns_by_term[index])]
        with_response = [*columns, self._spec.column_count]
        r = compute_r_factor(self._stacked[with_response].T)
        r_factor = RFactor(r, self._shift[with_response], 1)
        return np.array(columns), LeastSquaresSolution(r_factor, self._spec.resolution[columns])

    def _compute_term_block(self, term_index: int) -> tuple[Array, Array]:
        """Return design columns, and the matrix that maps them, centered, to the term's basis."""
        columns, solution = self._factorize_term(term_index)
        first_own = len(columns) - len(self._columns_by_term[term_index])
        block = solution.inverse_r[1:, solution.kept_columns >= first_own]
        return columns[1:], block * math.sqrt(self._total_weight)

    def compute_null_space(self, term_indices: Iterable[int]) -> tuple[Array, Array]:
        """Return the dependencies among the shifted columns of each term and its margins.

        They have shape (q, column_count). The basis of the terms is determined at a row whose
        products with them are within the returned tolerances, shape (q,).
        """
        vectors, tolerances = [np.zeros((0, self._spec.column_count))], [np.zeros(0)]
        for columns, solution in map(self._factorize_term, term_indices):
            if solution.rank < len(columns):
                vectors.append(np.zeros((len(columns) - solution.rank, self._spec.column_count)))
                vectors[-1][:, columns] = solution.null_space.T
                tolerances.append(solution.compute_null_tolerance(self._total_weight))
        return np.concatenate(vectors), np.concatenate(tolerances)

    def orthonormalize_problem(self, centered: StandardizedProblem) -> OrthonormalDesign:
        """Residualize and orthonormalize each term on the rows of the unscaled `centered`."""
        z = self._transform.transform_columns(centered.z)
        batches, is_used = [], np.zeros(len(z), dtype=bool)
        for margin_columns, own_columns in self._column_batches:
            margins, residuals = z[margin_columns], z[own_columns]
            margin_whitening = _compute_whitening(margins)
            slopes = margin_whitening @ (margin_whitening.mT @ (margins @ residuals.mT))
            if margins.size:
                residuals -= slopes.mT @ margins
            whitening = _compute_whitening(residuals)
            is_used[own_columns] = whitening.any(axis=1)
            blocks = np.concatenate([-slopes @ whitening, whitening], axis=1)
            rows = np.concatenate([margin_columns, own_columns], axis=1)
            batches.append(_BlockBatch(rows, own_columns, blocks))
        transform = _BlockTransform((len(z), len(z)), batches)
        z = transform.transform_columns(z)
        is_used[is_used] = ~_find_duplicate_terms(z[is_used], self._term_by_column[is_used])
        term_indices, sizes = np.unique(self._term_by_column[is_used], return_counts=True)
        problem = GroupedProblem(z[is_used], centered.y, GroupPartition(sizes))
        transforms = self._transform, transform
        return OrthonormalDesign(problem, term_indices, np.flatnonzero(is_used), transforms)


def _find_duplicate_terms(z: Array, term_by_column: Array) -> Array:
    """Return a mask of the columns `z`, shape (p, m), of terms that span an earlier term's space.

    The solution would not be unique with both terms.
    """
    groups = GroupPartition(np.unique(term_by_column, return_counts=True)[1])
    # The length of a fixed vector's projection does not depend on the basis of a term.
    projections = groups.compute_norms(z @ np.cos(np.arange(z.shape[1]) ** 2.0))
    hashes = merge_near_ties(projections, _HASH_TOLERANCE)
    _, first_indices, hash_indices = np.unique(hashes, return_index=True, return_inverse=True)
    is_duplicate = first_indices[hash_indices] != np.arange(len(hashes))
    for index in np.flatnonzero(is_duplicate):
        pair = [index, first_indices[hash_indices[index]]]
        later, first = (z[groups.starts[group] :][: groups.sizes[group]] for group in pair)
        overlap = np.square(later @ first.T).sum() / groups.sizes[pair].max()
        is_duplicate[index] = overlap > 1 - _DUPLICATE_TOLERANCE
    return groups.repeat_by_column(is_duplicate)
