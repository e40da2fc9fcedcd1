"""Blocks of Z'V⁻¹Z and Z'V⁻¹[X y], from a factorization. Z'V⁻¹Z itself is never formed.

A stage's *coupling* with an earlier grouping is F = Z_earlier'V⁻¹Z, before the stage is eliminated.
See `stage_inverses` for its matrices M, N and D.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from formreg.estimators.mixed.lmm.batched import (
    multiply_batches,
    multiply_transposed_batches,
    transform_columns,
)
from formreg.estimators.mixed.lmm.data_passes import SparseMatrix
from formreg.estimators.mixed.lmm.factorization import Factorization
from formreg.estimators.mixed.lmm.sparse_coupling import CouplingSummary, summarize_sparse_coupling
from formreg.estimators.mixed.lmm.stage_inverses import ChainInverse, CrossedInverse
from formreg.estimators.mixed.whitening import list_block_slices
from formreg.numerics.arrays import Array, invert_upper


class SelectedInverse:
    """The couplings between all stages of `factorization`.

    Attributes
    ----------
    couplings : dict
        F for each pair of depths (child, parent), as a batch of shape (q_parent, q_child, m_child).
    crossed_couplings : list
        F of each depth with the crossed effects, of shape (q * m, c), if there are any.
    target_products : list of ndarray, shape (t, q, m)
        For each grouping, Z'V⁻¹ times the targets, after these are orthonormalised under V⁻¹. The
        last one is Z'Py / r, for the residual projection P and r² = y'Py.
    """

    def __init__(self, factorization: Factorization) -> None:
        self.factorization = factorization
        self.order, self.layout = factorization.problem.order, factorization.problem.layout
        self.chain = [ChainInverse(stage) for stage in factorization.chain]
        self.crossed = factorization.crossed and CrossedInverse(factorization.crossed)
        self.couplings: dict[tuple[int, int], Array] = {}
        self.crossed_couplings: list[Array | SparseMatrix] = []
        products = [self._eliminate_later_stages(depth) for depth in range(len(self.chain))]
        if self.crossed is not None:
            for grouping in self.layout.crossed:
                block = self.crossed.target_products[grouping.effects].T
                products.append(block.reshape(len(block), -1, grouping.level_count))
        inverse_r = invert_upper(factorization.target_r)
        self.target_products = [transform_columns(block, inverse_r) for block in products]

    def _eliminate_later_stages(self, depth: int) -> Array:
        """Store the couplings of the grouping at `depth`; return its Z'V⁻¹ times the targets."""
        stages, crossed_stage = self.factorization.chain, self.factorization.crossed
        products = stages[depth].products[len(stages[depth].scales) :]
        for parent in range(depth + 1, len(stages)):
            size = len(stages[parent].scales)
            coupling = self.couplings[depth, parent] = products[:size]
            modes = self.chain[parent].variances * stages[parent].products[size:]
            repeated_modes = self.order.repeat_for_children(modes, depth, parent)
            products = products[size:] - multiply_batches(coupling, repeated_modes)
        if crossed_stage is None or self.crossed is None:
            return products
        crossed_coupling = crossed_stage.sparse_products
        if crossed_coupling is None:
            size = self.layout.crossed_count
            crossed_coupling, products = products[:size].reshape(size, -1).T, products[size:]
        self.crossed_couplings.append(crossed_coupling)
        explained = crossed_coupling @ self.crossed.target_modes
        return np.asarray(products - explained.T.reshape(products.shape))

    @cached_property
    def sparse_summary(self) -> CouplingSummary:
        """The summary of the only crossed coupling, for an order with `is_sparse`."""
        assert self.crossed is not None
        return summarize_sparse_coupling(self.crossed_couplings[0], self.crossed, self.layout)

    def whiten_coupling(self, depth: int, parent: int) -> Array:
        """Return F L for the square root L of the `parent`'s M, shape (q_parent, q, m)."""
        root = self.order.repeat_for_children(self.chain[parent].covariance_root, depth, parent)
        return multiply_batches(self.couplings[depth, parent], root)

    def compute_inner_products(self, vectors: Sequence[Array]) -> Array:
        """Return v'Z'V⁻¹Z w for all pairs of vectors of effects, in b sets: shape (b, k, k).

        `vectors[i]` has shape (b, k_i, q, m), and holds k_i vectors that are zero outside grouping
        i. If only leading groupings of the chain are given, V has the terms of those alone.
        """
        ranges = list_block_slices([block.shape[1] for block in vectors])
        set_count, size = len(vectors[0]), ranges[-1].stop
        products = np.zeros((set_count, size, size))
        for depth, (stage, own, block) in enumerate(zip(self.chain, ranges, vectors, strict=False)):
            products[:, own, own] = _contract(block, multiply_batches(stage.information, block))
            if depth:
                sums = np.concatenate(
                    [self._sum_coupled(vectors[child], child, depth) for child in range(depth)], 1
                )
                _add_stage_products(
                    products[:, : own.stop, : own.stop],
                    _contract(sums, multiply_batches(stage.complement, block)),
                    _contract(*[multiply_transposed_batches(stage.covariance_root, sums)] * 2),
                )
        if self.crossed is not None and len(vectors) > len(self.chain):
            self._add_crossed_products(self.crossed, vectors, ranges, products)
        return products

    def _sum_coupled(self, vectors: Array, depth: int, parent: int) -> Array:
        """Return F'v for `vectors` of the grouping at `depth`, shape (b, k, q_parent, m_parent)."""
        coupled = multiply_transposed_batches(self.couplings[depth, parent], vectors)
        return self.order.sum_to_parents(coupled, depth, parent)

    def _add_crossed_products(
        self,
        crossed: CrossedInverse,
        vectors: Sequence[Array],
        ranges: list[slice],
        products: Array,
    ) -> None:
        """Add the crossed stage's part of `compute_inner_products` to `products`."""
        set_count, chain_length = len(products), len(self.chain)
        start, crossed_count = ranges[chain_length].start, self.layout.crossed_count
        embedded = np.zeros((set_count, ranges[-1].stop, crossed_count))
        for index, (grouping, own) in enumerate(zip(self.layout.groupings, ranges, strict=True)):
            flattened = vectors[index].reshape(-1, vectors[index][0, 0].size)
            effects = grouping.effects
            if index < chain_length:
                flattened, effects = flattened @ self.crossed_couplings[index], slice(None)
            embedded[:, own, effects] = flattened.reshape(set_count, -1, flattened.shape[1])
        sums, block = embedded[:, :start], embedded[:, start:]

        def multiply(matrix: Array, operand: Array) -> Array:
            return np.asarray(operand.reshape(-1, crossed_count) @ matrix.T).reshape(operand.shape)

        products[:, start:, start:] = _contract(block, multiply(crossed.information, block))
        _add_stage_products(
            products,
            _contract(sums, multiply(crossed.complement, block)),
            _contract(sums, multiply(crossed.covariance, sums)),
        )


def _contract(left: Array, right: Array) -> Array:
    """Return the inner products, shape (b, j, k), of `left` (b, j, ...) and `right` (b, k, ...)."""
    flattened_left = left.reshape(*left.shape[:2], -1)
    return np.asarray(flattened_left @ right.reshape(*right.shape[:2], -1).swapaxes(1, 2))


def _add_stage_products(products: Array, mixed: Array, explained: Array) -> None:
    """Set the `mixed` block of earlier and later vectors, and subtract `explained` from earlier."""
    start = mixed.shape[1]
    products[:, :start, start:] = mixed
    products[:, start:, :start] = mixed.swapaxes(1, 2)
    products[:, :start, :start] -= explained
