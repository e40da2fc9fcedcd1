"""The covariance of a grouping's random effects, and its free parameters.

The covariance of the whitened effects, relative to the residual variance, is Psi = Lambda Lambda'.
It is block diagonal, and the parameters theta are the lower triangles of the blocks of Lambda.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formreg.estimators.mixed.whitening import list_block_slices
from formreg.numerics.arrays import Array


class PrincipalAxes(NamedTuple):
    """The factor Lambda = `rotation * scales`, for an orthogonal, block-diagonal `rotation`.

    `scales` has shape (q,), and decreases within each block. A zero is a point on the boundary.
    """

    rotation: Array
    scales: Array


def list_parameter_indices(block_sizes: Sequence[int]) -> tuple[Array, Array]:
    """Return the row and the column in Lambda of each parameter, in column-major order."""
    pairs = [
        (row, column)
        for block in list_block_slices(block_sizes)
        for column in range(block.start, block.stop)
        for row in range(column, block.stop)
    ]
    rows, columns = np.array(pairs).T
    return rows, columns


def compute_principal_axes(factor: Array, block_sizes: Sequence[int]) -> PrincipalAxes:
    """Return the principal axes of `factor @ factor.T`, for a block-diagonal `factor`."""
    rotation, scales = np.eye(len(factor)), np.abs(factor.diagonal())
    for block in list_block_slices(block_sizes):
        if block.stop - block.start > 1:
            rotation[block, block], scales[block], _ = np.linalg.svd(factor[block, block])
    return PrincipalAxes(rotation, scales)


def describe_boundary(
    scales: Array, block_sizes: Sequence[int], column_names: Sequence[str]
) -> tuple[str, ...]:
    """Return a phrase for each variance or correlation that zeros in `scales` put on the boundary.

    `scales` is that of the grouping's `PrincipalAxes`.
    """
    descriptions = []
    for block in list_block_slices(block_sizes):
        names, rank = column_names[block], np.count_nonzero(scales[block])
        if rank == 0:
            descriptions += [f"the variance of {name} is 0" for name in names]
        elif rank == 1 and len(names) == 2:
            descriptions.append(f"the correlation of {names[0]} and {names[1]} is ±1")
        elif rank < len(names):
            descriptions.append(
                f"the covariance matrix of {', '.join(names)} has rank {rank}, not {len(names)}"
            )
    return tuple(descriptions)
