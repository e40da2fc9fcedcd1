"""The normal equations of the effects after exact elimination of the largest factor.

With W1 the weights of the largest factor's levels, C its table with the m other levels and G the
Gram matrix of those, the Schur complement is S = G - C' W1^-1 C. The diagonal block of each factor
is a graph Laplacian, in which two levels are adjacent if they share a level of the largest factor.
"""

from functools import cached_property
from itertools import combinations

import numpy as np
lazy from scipy import sparse

from formreg.numerics.absorption.coupling import Coupling, is_dense
from formreg.numerics.absorption.multilevel import (
    MAX_DENSE_ORDER,
    Preconditioner,
    build_dense_preconditioner,
    build_laplacian,
    build_multilevel_preconditioner,
    remove_diagonal,
)
from formreg.numerics.absorption.tables import LevelTables, invert_positive, split_levels
from formreg.numerics.arrays import Array

# A block of S is formed only if that takes at most this many products for each table entry.
_MAX_PRODUCTS_PER_ENTRY = 25
# Dense products are at least this many times faster than sparse ones, for each multiplication.
_DENSE_SPEEDUP = 30
# Work that takes less time than the overhead of a few iterations, in sparse multiplications.
_NEGLIGIBLE_WORK = 300_000


class SchurComplement:
    """The matrix S, shape (m, m), of the essential factors of `tables`."""

    def __init__(self, tables: LevelTables) -> None:
        self._tables = tables
        self.largest_factor, *self.other_factors = tables.essential_factors
        self.level_counts = [tables.level_counts[factor] for factor in self.other_factors]
        self.order = sum(self.level_counts)
        self._factor_weights = split_levels(tables.level_weights, tables.level_counts)
        self.inverse_largest_weights = invert_positive(self._factor_weights[self.largest_factor])
        self.level_weights = self.gather_levels(tables.level_weights)
        self.coupling_tables = [
            tables.cross_weights[self.largest_factor, factor] for factor in self.other_factors
        ]
        self._adjacencies: dict[int, sparse.csr_array] = {}
        self._matrix: sparse.csr_array | Array | None = None

    def gather_levels(self, array: Array) -> Array:
        """Return the m rows of `array`, shape (L, ...), that belong to the unknowns of S."""
        parts = split_levels(array, self._tables.level_counts)
        return np.concatenate([array[:0], *(parts[factor] for factor in self.other_factors)])

    @cached_property
    def coupling(self) -> Coupling:
        """The operator C."""
        return Coupling(self.coupling_tables, self.inverse_largest_weights)

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return S @ `vectors`, shape (m, k)."""
        if self._matrix is not None:
            return np.asarray(self._matrix @ vectors)
        if len(self.other_factors) == 1:
            diagonal_part = self.jacobi_diagonal[:, None] * vectors
            return np.asarray(diagonal_part - self._link_coupling.multiply_gram(vectors))
        product: Array = self.level_weights[:, None] * vectors
        product -= self.coupling.multiply_gram(vectors)
        inputs = split_levels(vectors, self.level_counts)
        outputs = split_levels(product, self.level_counts)
        for first, second in combinations(range(len(inputs)), 2):
            table = self._get_cross_table(first, second)
            outputs[first] += table @ inputs[second]
            outputs[second] += table.T @ inputs[first]
        return product

    @cached_property
    def jacobi_diagonal(self) -> Array:
        """An upper bound on the diagonal of S, shape (m,), that is 0 where the diagonal is."""
        parts = zip(self._links, self.coupling_tables, self.other_factors, strict=True)
        return np.concatenate(
            [
                self._factor_weights[factor] if links is coupling else links.sum(axis=0)
                for (links, _), coupling, factor in parts
            ]
        )

    @property
    def is_cheap_to_factorize(self) -> bool:
        """Whether a dense factorisation costs no more than a few iterations."""
        entry_count = sum(coupling.nnz for coupling in self.coupling_tables)
        dense_work = (len(self.inverse_largest_weights) + self.order) * self.order**2
        return bool(dense_work <= _DENSE_SPEEDUP * (4 * entry_count + _NEGLIGIBLE_WORK)) and (
            self.order <= MAX_DENSE_ORDER
        )

    def build_dense_matrix(self) -> Array:
        """Return S as a dense array."""
        return np.asarray(self._build_sparse_matrix().toarray())

    def build_strong_preconditioner(self) -> Preconditioner:
        """Return a preconditioner that is effective on poorly connected graphs.

        If S is sparse enough, it is also formed, for use by `multiply`.
        """
        if self.order <= MAX_DENSE_ORDER:
            self._matrix = matrix = self.build_dense_matrix()
            # Only a Laplacian is computed without cancellation.
            is_laplacian = len(self.other_factors) == 1
            term_sizes = matrix.diagonal() if is_laplacian else self.level_weights
            return build_dense_preconditioner(matrix, term_sizes, self.level_weights)
        if self._is_product_affordable([links for links, _ in self._links]):
            self._matrix = self._build_sparse_matrix()
        blocks = list(map(self._build_block_preconditioner, range(len(self.other_factors))))

        def apply_preconditioner(residuals: Array) -> Array:
            parts = zip(blocks, split_levels(residuals, self.level_counts), strict=True)
            return np.concatenate([solve_block(part) for solve_block, part in parts])

        return apply_preconditioner

    @cached_property
    def _link_coupling(self) -> Coupling:
        """The operator of the first entry of `_links`."""
        links, inverse_weights = self._links[0]
        return (
            self.coupling
            if links is self.coupling_tables[0]
            else Coupling([links], inverse_weights)
        )

    @cached_property
    def _links(self) -> list[tuple[sparse.csr_array, Array]]:
        """For each block of C, its rows with several entries, and their inverse weights.

        The other rows cancel out of the block's Laplacian. A few of them are not worth a copy.
        """
        result = []
        for coupling in self.coupling_tables:
            rows = np.flatnonzero(np.diff(coupling.indptr) > 1)
            if 10 * (coupling.shape[0] - len(rows)) < coupling.nnz:
                result.append((coupling, self.inverse_largest_weights))
            else:
                result.append((coupling[rows], self.inverse_largest_weights[rows]))
        return result

    def _get_cross_table(self, first: int, second: int) -> sparse.csr_array:
        """Return the block of G with the indices `first` < `second`."""
        return self._tables.cross_weights[self.other_factors[first], self.other_factors[second]]

    def _compute_adjacency(self, block: int) -> sparse.csr_array:
        """Return the negated off-diagonal entries of a diagonal block of S."""
        if block not in self._adjacencies:
            links, inverse_weights = self._links[block]
            product = _multiply_tables(links, inverse_weights, links)
            self._adjacencies[block] = remove_diagonal(product)
        return self._adjacencies[block]

    def _build_sparse_matrix(self) -> sparse.csr_array:
        """Return S as a sparse array."""
        indices = range(len(self.other_factors))
        blocks = {(i, i): build_laplacian(self._compute_adjacency(i)) for i in indices}
        if len(blocks) == 1:
            return blocks[0, 0]
        for i, j in combinations(indices, 2):
            product = _multiply_tables(
                self.coupling_tables[i], self.inverse_largest_weights, self.coupling_tables[j]
            )
            blocks[i, j] = self._get_cross_table(i, j) - product
            blocks[j, i] = blocks[i, j].T
        return sparse.block_array([[blocks[i, j] for j in indices] for i in indices], format="csr")

    def _is_product_affordable(self, tables: list[sparse.csr_array]) -> bool:
        """Return whether the Gram matrices of `tables` take time linear in the size of C."""
        work = sum(min(_count_multiplications(table, table)) for table in tables)
        entry_count = sum(coupling.nnz for coupling in self.coupling_tables)
        return bool(work <= _MAX_PRODUCTS_PER_ENTRY * entry_count + _NEGLIGIBLE_WORK)

    def _build_block_preconditioner(self, block: int) -> Preconditioner:
        """Return a multilevel preconditioner for a diagonal block of S."""
        links, inverse_weights = self._links[block]
        weights = self._factor_weights[self.other_factors[block]]
        if self._is_product_affordable([links]):
            return build_multilevel_preconditioner(self._compute_adjacency(block), weights)
        # The block is the Schur complement of the bipartite graph's Laplacian, which stays sparse.
        bipartite = sparse.block_array([[None, links.T], [links, None]], format="csr")
        node_weights = np.append(weights, invert_positive(inverse_weights))
        solve_bipartite = build_multilevel_preconditioner(bipartite, node_weights)

        def apply_preconditioner(residuals: Array) -> Array:
            padded = np.pad(residuals, [(0, links.shape[0]), (0, 0)])
            return solve_bipartite(padded)[: len(residuals)]

        return apply_preconditioner


def _count_multiplications(left: sparse.csr_array, right: sparse.csr_array) -> tuple[float, float]:
    """Return the costs of `left`' @ `right` in sparse and dense form, in sparse multiplications."""
    sparse_work = np.diff(left.indptr).astype(float) @ np.diff(right.indptr).astype(float)
    if not (is_dense(left) and is_dense(right)):
        return float(sparse_work), np.inf
    return float(sparse_work), left.shape[0] * left.shape[1] * right.shape[1] / _DENSE_SPEEDUP


def _multiply_tables(
    left: sparse.csr_array, row_scales: Array, right: sparse.csr_array
) -> sparse.csr_array:
    """Return `left`' @ diag(`row_scales`) @ `right`."""
    data = right.data * row_scales.repeat(np.diff(right.indptr))
    scaled = sparse.csr_array((data, right.indices, right.indptr), right.shape)
    if not is_dense(right):
        return left.T.tocsr() @ scaled
    return sparse.csr_array((left.toarray() if is_dense(left) else left).T @ scaled.toarray())
