"""Exact derivatives of the profiled deviance with respect to the entries of Psi.

Let E_a be the derivative of Psi by its entry a, repeated over the groups, and nu the residual df.
Let u = Z'Py / r and q_a = u'E_a u. Let W be Z'PZ under REML, and Z'V⁻¹Z under maximum likelihood.

    gradient: tr(W E_a) - nu q_a
    Hessian:  nu (2 u'E_a Z'PZ E_b u - q_a q_b) - tr(W E_a W E_b)

Each stage, and X under REML, subtracts a term G G' from W. Its effect on the traces needs only
G'E_a G, and inner products of the columns of E_a G under the earlier stages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formreg.estimators.mixed.lmm.batched import multiply_batches
from formreg.estimators.mixed.lmm.inverse import SelectedInverse
from formreg.estimators.mixed.lmm.layout import GroupingLayout
from formreg.estimators.mixed.lmm.stage_inverses import CrossedInverse
from formreg.numerics.arrays import Array
from formreg.parallel import split_rows

# The cells of the vectors E_a G that are built at once.
_BLOCK_CELL_COUNT = 200_000


class Derivatives(NamedTuple):
    """Derivatives with respect to the k entries of Psi, on its principal axes.

    Attributes
    ----------
    gradient : ndarray, shape (k,)
    hessian : ndarray, shape (k, k)
    traces : ndarray, shape (k,)
        tr(W E_a).
    information : ndarray, shape (k, k)
        The expected value of `hessian`.
    target_forms : ndarray, shape (k, t, t)
        G'E_a G for the `target_products` G. The last diagonal entry is q_a.
    """

    gradient: Array
    hessian: Array
    traces: Array
    information: Array
    target_forms: Array


def compute_derivatives(inverse: SelectedInverse, reml: bool) -> Derivatives:
    """Return the derivatives of the deviance at the point where `inverse` was computed."""
    traces = _Traces(inverse)
    columns, groupings = inverse.target_products, inverse.layout.groupings
    forms = np.concatenate(list(map(_compute_forms, groupings, columns, strict=True)))
    products = _compute_column_products(inverse, columns if reml else [c[-1:] for c in columns])
    if reml:
        traces.subtract_stage(forms[:, :-1, :-1, None], products[:-1].sum(axis=0))
    df = inverse.factorization.problem.count_residual_df(reml)
    response_forms, mixed_forms = forms[:, -1, -1], forms[:, -1, :-1]
    projected = products[-1] - mixed_forms @ mixed_forms.T
    return Derivatives(
        traces.first - df * response_forms,
        df * (2 * projected - response_forms[:, None] * response_forms) - traces.second,
        traces.first,
        traces.second - traces.first[:, None] * traces.first / df,
        forms,
    )


def apply_basis(grouping: GroupingLayout, columns: Array) -> Array:
    """Return E_a G, shape (b, k, q, m), for the grouping's part of G, shape (b, q, m)."""
    stacked = grouping.basis.reshape(-1, grouping.column_count)
    product = stacked @ columns if len(stacked) > 1 else columns
    return np.asarray(product).reshape(len(columns), len(grouping.basis), *columns.shape[1:])


def _compute_forms(grouping: GroupingLayout, columns: Array) -> Array:
    """Return G'E_a G, shape (k, b, b), for the grouping's part of G, shape (b, q, m)."""
    count, size, _ = columns.shape
    flattened = columns.reshape(count * size, -1)
    gram = np.dot(flattened, flattened.T).reshape(count, size, count, size)
    by_entry = gram.transpose(1, 3, 0, 2).reshape(size * size, -1)
    forms: Array = np.dot(grouping.basis.reshape(-1, size * size), by_entry)
    return forms.reshape(-1, count, count)


def _compute_column_products(inverse: SelectedInverse, columns: Sequence[Array]) -> Array:
    """Return g'E_a Z'V⁻¹Z E_b g, shape (b, k, k), for each of the b columns g of G.

    `columns` has the part of G for each of the leading groupings.
    """
    pairs = list(zip(inverse.layout.groupings, columns, strict=False))
    cell_count = sum(len(grouping.basis) * block[0].size for grouping, block in pairs)
    return np.concatenate(
        [
            inverse.compute_inner_products(
                [apply_basis(grouping, block[selected]) for grouping, block in pairs]
            )
            for selected in split_rows(len(columns[0]), _BLOCK_CELL_COUNT // cell_count + 1)
        ]
    )


def _compute_block_gram(left: Array, right: Array) -> Array:
    """Return the sums over the last axis of the products of the entries of two batches."""
    entry_count = left.shape[0] * left.shape[1]
    flattened = left.reshape(entry_count, -1)
    other = flattened if right is left else right.reshape(entry_count, -1)
    return np.dot(flattened, other.T).reshape(left.shape[:2] * 2)


def _contract_block_gram(first: GroupingLayout, second: GroupingLayout, gram: Array) -> Array:
    """Return the sum of tr(E_a B E_b C') over blocks, from the `_compute_block_gram` of B and C.

    The rows of the blocks belong to `first`, and their columns to `second`.
    """
    by_entry = gram.transpose(1, 3, 0, 2).reshape(first.column_count**2, -1)
    first_basis = first.basis.reshape(len(first.basis), -1)
    return np.asarray(first_basis @ by_entry @ second.basis.reshape(len(second.basis), -1).T)


class _Traces:
    """The traces tr(W E_a) in `first` and tr(W E_a W E_b) in `second`, for W = Z'V⁻¹Z."""

    def __init__(self, inverse: SelectedInverse) -> None:
        self._inverse, self._layout = inverse, inverse.layout
        self.first = np.zeros(self._layout.parameter_count)
        self.second = np.zeros((len(self.first), len(self.first)))
        for depth, (grouping, stage) in enumerate(
            zip(self._layout.chain, inverse.chain, strict=True)
        ):
            self._add_diagonal_blocks(grouping, stage.information.sum(axis=2))
            self._add_blocks(grouping, grouping, stage.information)
            if depth:
                self._add_parent_stage(depth)
        if inverse.crossed is not None:
            self._add_crossed_blocks(inverse.crossed)
            if inverse.order.is_sparse:
                self._add_sparse_stage()
            else:
                self._add_dense_stage(inverse.crossed)

    def subtract_stage(self, forms: Array, inner_products: Array) -> None:
        """Subtract G G' from the block of W for the leading k parameters.

        `forms` is G'E_a G, of shape (k, b, b, m) for a G that is block diagonal in m groups.
        `inner_products` is tr(G'E_a W E_b G).
        """
        count = len(forms)
        flattened = forms.reshape(count, forms[0].size)
        self.first[:count] -= np.einsum("aiim->a", forms)
        self.second[:count, :count] += np.dot(flattened, flattened.T) - 2 * inner_products

    def _add_diagonal_blocks(self, grouping: GroupingLayout, total: Array) -> None:
        """Add to `first` the diagonal blocks of W, whose sum is `total`, of shape (q, q)."""
        self.first[grouping.parameters] += np.einsum("aij,ij->a", grouping.basis, total)

    def _add_blocks(self, first: GroupingLayout, second: GroupingLayout, blocks: Array) -> None:
        """Add the batch of `blocks` of W, with the rows of `first` and the columns of `second`."""
        self._add_block_gram(first, second, _compute_block_gram(blocks, blocks))

    def _add_block_gram(self, first: GroupingLayout, second: GroupingLayout, gram: Array) -> None:
        """Add blocks of W as `_add_blocks` does, from their `_compute_block_gram`."""
        traces = _contract_block_gram(first, second, gram)
        self.second[first.parameters, second.parameters] += traces
        if first is not second:
            self.second[second.parameters, first.parameters] += traces.T

    def _add_parent_stage(self, parent: int) -> None:
        """Add the effect of the grouping at depth `parent` on those that are nested in it."""
        inverse, order, chain = self._inverse, self._inverse.order, self._layout.chain
        columns, forms = [], []
        for depth, grouping in enumerate(chain[:parent]):
            complement = order.repeat_for_children(inverse.chain[parent].complement, depth, parent)
            blocks = multiply_batches(inverse.couplings[depth, parent], complement)
            self._add_blocks(grouping, chain[parent], blocks)
            columns.append(inverse.whiten_coupling(depth, parent))
            products = np.einsum("bim,caim->abcm", columns[-1], apply_basis(grouping, columns[-1]))
            forms.append(order.sum_to_parents(products, depth, parent))
        inner_products = _compute_column_products(inverse, columns).sum(axis=0)
        self.subtract_stage(np.concatenate(forms), inner_products)

    def _add_crossed_blocks(self, crossed: CrossedInverse) -> None:
        """Add the blocks of W between the crossed effects."""
        for index, first in enumerate(self._layout.crossed):
            for second in self._layout.crossed[index:]:
                shape = second.column_count, second.level_count, -1, first.level_count
                blocks = crossed.information[second.effects, first.effects].reshape(shape)
                self._add_blocks(first, second, blocks.swapaxes(1, 2))
                if first is second:
                    self._add_diagonal_blocks(first, np.einsum("igjg->ij", blocks))

    def _add_dense_stage(self, crossed: CrossedInverse) -> None:
        """Add the effect of the crossed stage on the chain, from dense couplings."""
        columns = []
        for grouping, coupling in zip(
            self._layout.chain, self._inverse.crossed_couplings, strict=True
        ):
            shape = grouping.column_count, grouping.level_count
            columns.append(np.dot(crossed.covariance_root.T, coupling.T).reshape(-1, *shape))
            products = np.dot(crossed.complement.T, coupling.T)
            for other in self._layout.crossed:
                blocks = products[other.effects].reshape(other.column_count, -1, *shape)
                self._add_blocks(grouping, other, blocks.swapaxes(1, 2))
        forms = np.concatenate(list(map(_compute_forms, self._layout.chain, columns, strict=True)))
        inner_products = _compute_column_products(self._inverse, columns).sum(axis=0)
        self.subtract_stage(forms[..., None], inner_products)

    def _add_sparse_stage(self) -> None:
        """Add the effect of the crossed stage on the chain's grouping, from a sparse coupling."""
        (grouping,), (stage,) = self._layout.chain, self._inverse.chain
        summary = self._inverse.sparse_summary
        self._add_diagonal_blocks(grouping, -summary.diagonal_blocks.sum(axis=2))
        mixed_gram = _compute_block_gram(stage.information, summary.diagonal_blocks)
        self._add_block_gram(grouping, grouping, -2 * mixed_gram)
        self.second[grouping.parameters, grouping.parameters] += summary.pair_traces
        for other, gram in zip(self._layout.crossed, summary.block_grams, strict=True):
            self._add_block_gram(grouping, other, gram)
