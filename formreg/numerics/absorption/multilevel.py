"""An aggregation multigrid preconditioner for graph Laplacians.

Each node is merged with its strongest neighbour, repeatedly, until the graph is small enough for
a Cholesky factorisation. The coarse corrections are accelerated by two conjugate gradient steps
(a K-cycle), which keeps the iteration count nearly independent of the graph's diameter.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack
lazy from scipy import sparse

from formreg.numerics.absorption.components import label_components
from formreg.numerics.absorption.tables import invert_positive
from formreg.numerics.arrays import Array, solve_cholesky

# Maps residuals, shape (m, k), to approximate solutions.
type Preconditioner = Callable[[Array], Array]

# A Cholesky factorisation of this order takes a few milliseconds.
MAX_DENSE_ORDER = 600
# A bound on the rounding error of a pivot, for each unknown of a matrix with a unit diagonal.
_PIVOT_TOLERANCE_PER_NODE = 4e-15
# A node's residual has a rounding error in proportion to its weight. If its links have less than
# this share of that weight, they are ignored, since they would amplify the error without bound.
_MIN_LINK_SHARE = 1e-14
# The damping of Jacobi smoothing that is optimal for a path graph.
_DAMPING = 2 / 3
# Two coarse steps keep the cost of a cycle linear only if the graph shrinks by more than half.
_MAX_ACCELERATED_SHARE = 0.45


def build_dense_preconditioner(
    matrix: Array, term_sizes: Array, node_weights: Array
) -> Preconditioner:
    """Return a solver for the positive semidefinite `matrix`, shape (m, m).

    An unknown gets the solution 0 if its pivot is negligible next to the terms of its diagonal
    entry, `term_sizes`, or next to its entry in `node_weights`. Both have shape (m,).
    """
    tolerances = _PIVOT_TOLERANCE_PER_NODE * len(matrix) * term_sizes
    scales = np.sqrt(invert_positive(tolerances + _MIN_LINK_SHARE * node_weights))[:, None]
    r, pivots, rank, _ = lapack.dpstrf((matrix * scales * scales.T).T, tol=1.0, overwrite_a=True)
    # LAPACK does not compare the first pivot with the tolerance.
    kept = pivots[: rank if r[0, 0] > 1.0 else 0] - 1
    r, scales = np.asfortranarray(r[: len(kept), : len(kept)]), scales[kept]

    def solve_system(residuals: Array) -> Array:
        solution = np.zeros(residuals.shape)
        solution[kept] = scales * solve_cholesky(r, scales * residuals[kept])
        return solution

    return solve_system


def invert_degrees(degrees: Array, node_weights: Array) -> Array:
    """Return the reciprocals of `degrees`, shape (m, 1), with 0 for the negligible ones."""
    return invert_positive(degrees * (degrees > _MIN_LINK_SHARE * node_weights))[:, None]


def build_laplacian(adjacency: sparse.csr_array) -> sparse.csr_array:
    """Return the Laplacian of the symmetric `adjacency`, whose diagonal is zero."""
    return (sparse.diags_array(adjacency.sum(axis=1)) - adjacency).tocsr()


def remove_diagonal(matrix: sparse.csr_array) -> sparse.csr_array:
    """Remove the diagonal entries of the square `matrix` in place, and return it."""
    rows = np.arange(matrix.shape[0], dtype=matrix.indices.dtype).repeat(np.diff(matrix.indptr))
    matrix.data[rows == matrix.indices] = 0.0
    matrix.eliminate_zeros()
    return matrix


def build_multilevel_preconditioner(
    adjacency: sparse.csr_array, node_weights: Array
) -> Preconditioner:
    """Return an approximate solver for the Laplacian of `adjacency`.

    `node_weights`, shape (m,), scale the rounding errors of the residuals. The solver is not
    linear, so it needs a flexible Krylov method.
    """
    return _Level(adjacency, node_weights).apply_cycle


def divide_columns(numerators: Array, denominators: Array) -> Array:
    """Return the ratios of two arrays of shape (k,), with 0 where a denominator is not positive."""
    zeros = np.zeros(len(numerators))
    return np.asarray(np.divide(numerators, denominators, out=zeros, where=denominators > 0))


def dot_columns(first: Array, second: Array) -> Array:
    """Return the inner products, shape (k,), of the columns of two arrays of shape (m, k)."""
    return np.asarray(np.einsum("ij,ij->j", first, second))


class _Level:
    """One graph of the hierarchy, which owns the next coarser one."""

    def __init__(self, adjacency: sparse.csr_array, node_weights: Array) -> None:
        degrees = adjacency.sum(axis=1)
        self._solve_directly: Preconditioner | None = None
        self._laplacian = build_laplacian(adjacency)
        if len(degrees) <= MAX_DENSE_ORDER:
            self._solve_directly = build_dense_preconditioner(
                self._laplacian.toarray(), degrees, node_weights
            )
            return
        self._smoother = _DAMPING * invert_degrees(degrees, node_weights)
        self._prolongation = _aggregate_nodes(adjacency)
        self._restriction = self._prolongation.T.tocsr()
        coarse = remove_diagonal(self._restriction @ (adjacency @ self._prolongation))
        self._coarse = _Level(coarse, self._restriction @ node_weights)
        self._is_accelerated = coarse.nnz <= _MAX_ACCELERATED_SHARE * adjacency.nnz

    def apply_cycle(self, residuals: Array) -> Array:
        """Return an approximate solution for `residuals`, shape (m, k)."""
        if self._solve_directly is not None:
            return self._solve_directly(residuals)
        solution: Array = self._smoother * residuals
        coarse_residuals = self._restriction @ (residuals - self._laplacian @ solution)
        solve_coarse = (
            self._coarse.apply_k_cycle if self._is_accelerated else self._coarse.apply_cycle
        )
        solution += self._prolongation @ solve_coarse(coarse_residuals)
        solution += self._smoother * (residuals - self._laplacian @ solution)
        return solution

    def apply_k_cycle(self, residuals: Array) -> Array:
        """Return the result of two conjugate gradient steps, preconditioned by `apply_cycle`."""
        first = self.apply_cycle(residuals)
        if self._solve_directly is not None:
            return first
        first_product = self._laplacian @ first
        first_energy = dot_columns(first, first_product)
        first_step = divide_columns(dot_columns(first, residuals), first_energy)
        residuals = residuals - first_step * first_product
        second = self.apply_cycle(residuals)
        second -= divide_columns(dot_columns(second, first_product), first_energy) * first
        second_energy = dot_columns(second, self._laplacian @ second)
        second_step = divide_columns(dot_columns(second, residuals), second_energy)
        return np.asarray(first_step * first + second_step * second)


def _aggregate_nodes(adjacency: sparse.csr_array) -> sparse.csr_array:
    """Return the indicator matrix of the aggregates. Isolated nodes belong to none."""
    node_count, edge_counts = adjacency.shape[0], np.diff(adjacency.indptr)
    nodes = edge_counts.nonzero()[0]
    if not len(nodes):
        return sparse.csr_array((node_count, 1))
    tails = nodes.repeat(edge_counts[nodes])
    # A symmetric random factor breaks ties, which would otherwise merge a whole path at once.
    phases = np.random.default_rng(0).random(node_count)
    strengths = adjacency.data * (1.0 + (phases[tails] + phases[adjacency.indices]) % 1.0)
    strongest = np.maximum.reduceat(strengths, adjacency.indptr[nodes])
    is_strongest = strengths == strongest.repeat(edge_counts[nodes])
    labels = label_components(node_count, tails[is_strongest], adjacency.indices[is_strongest])
    distinct_labels, aggregates = np.unique(labels[nodes], return_inverse=True)
    shape = (node_count, len(distinct_labels))
    return sparse.coo_array((np.ones(len(nodes)), (nodes, aggregates)), shape=shape).tocsr()
