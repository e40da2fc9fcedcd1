"""Changes of basis that make the random-effect columns of a grouping well conditioned.

The likelihood is invariant to any change of basis within a block of correlated columns, and to the
scale of each column. Without one, a slope on `year + 2000` has a nearly singular Hessian.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from formreg.numerics.arrays import Array, compute_r_factor, invert_upper

# Columns of unit scale are linearly dependent if a singular value is below this bound.
RANK_TOLERANCE = 1e-13


class Whitening(NamedTuple):
    """Two bases for the q columns Z of a grouping. All matrices have shape (q, q).

    `Z @ block_transform` has orthonormal columns within each block. The covariance parameters
    refer to these *whitened* columns. `Z @ joint_transform` is orthonormal across blocks too, with
    zero columns for linear dependencies, so its cross-products lose no digits. Its product with
    `block_coordinates` gives the whitened columns.
    """

    block_transform: Array
    joint_transform: Array
    block_coordinates: Array


def list_block_slices(block_sizes: Sequence[int]) -> list[slice]:
    """Return the range of each of the consecutive blocks with `block_sizes`."""
    return list(starmap(slice, pairwise(accumulate(block_sizes, initial=0))))


def compute_whitening(r: Array, block_sizes: Sequence[int]) -> Whitening:
    """Return the whitening of the columns whose mean cross-products are `r.T @ r`.

    `r` is upper triangular, of shape (q, q), and has passed `check_column_rank`.
    """
    if len(block_sizes) == 1:
        transform = invert_upper(r)
        return Whitening(transform, transform, np.eye(len(r)))
    transform = np.zeros(r.shape)
    for block in list_block_slices(block_sizes):
        transform[block, block] = invert_upper(compute_r_factor(r[:, block].copy()))
    _, singular_values, right_vectors = np.linalg.svd(r @ transform)
    singular_values[singular_values <= RANK_TOLERANCE] = 0.0
    divisors = np.where(singular_values > 0, singular_values, np.inf)
    joint_transform = transform @ right_vectors.T / divisors
    return Whitening(transform, joint_transform, singular_values[:, None] * right_vectors)
