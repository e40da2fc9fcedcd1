"""Linear algebra on one small matrix per group, vectorised over the groups.

A *batch* has shape (column_count, row_count, group_count). With the groups on the last axis, each
operation is a few passes over contiguous memory, and many times faster than `np.linalg`'s loop.
"""

import numpy as np

from formreg.numerics.arrays import Array

# A Cholesky pivot below this fraction of its diagonal entry is rounding error.
PIVOT_TOLERANCE = 1e-12


def multiply_batches(left: Array, right: Array) -> Array:
    """Return A B for each group. `right` may have more leading axes."""
    product: Array = np.einsum("kim,...km->...im", left, right)
    return product


def multiply_transposed_batches(left: Array, right: Array) -> Array:
    """Return A'B for each group. `right` may have more leading axes."""
    product: Array = np.einsum("ikm,...km->...im", left, right)
    return product


def transform_columns(batch: Array, transform: Array) -> Array:
    """Return A T for each group's A, and one `transform` T."""
    flattened = batch.reshape(len(batch), -1)
    product: Array = np.dot(transform.T, flattened)
    return product.reshape(transform.shape[1], *batch.shape[1:])


def invert_nonzero(values: Array) -> Array:
    """Return the reciprocals of the nonnegative `values`, with zero in place of infinity."""
    return np.asarray(1 / np.where(values > 0, values, np.inf))


def factorize_semidefinite(gram: Array) -> tuple[Array, Array]:
    """Return the upper Cholesky factor R of each positive semidefinite matrix, and R⁻ᵀ.

    Both have a row of zeros for each column that depends on earlier ones.
    """
    size = len(gram)
    identity = np.broadcast_to(np.eye(size)[:, :, None], gram.shape)
    rows = np.concatenate([gram, identity])
    for index in range(size):
        pivots = rows[index, index]
        is_positive = pivots > PIVOT_TOLERANCE * gram[index, index]
        rows[index:, index] *= np.sqrt(invert_nonzero(pivots * is_positive))
        rows[:index, index] = 0.0
        later = slice(index + 1, size)
        rows[index + 1 :, later] -= rows[index + 1 :, index, None] * rows[later, index]
    return rows[:size], rows[size:]


def invert_penalized_factor(batch: Array) -> tuple[Array, Array]:
    """Return U⁻¹ and the diagonal of U, shape (q, m), for the triangular U with U'U = I + A'A.

    Gram-Schmidt on A stacked on I keeps the digits that adding I to a large A'A would lose.
    """
    size, row_count, group_count = batch.shape
    stacked = np.zeros((size, row_count + size, group_count))
    stacked[:, :row_count] = batch
    diagonal = np.empty((size, group_count))
    for index in range(size):
        column = stacked[index, : row_count + index + 1]
        column[-1] = 1.0
        column /= np.sqrt(np.einsum("km,km->m", column, column), out=diagonal[index])
        if index + 1 < size:
            later = stacked[index + 1 :, : len(column)]
            later -= np.einsum("ckm,km->cm", later, column)[:, None] * column
    return stacked[:, row_count:], diagonal
