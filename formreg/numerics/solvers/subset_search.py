"""The best least-squares subset of each size, by branch and bound on batches of nodes.

A node has decided some columns, and represents every subset of the others, which are *free*. It
stores the fit that includes all free columns: its RSS, and their coefficients b and inverse
cross-products H. Branching on the most significant free column either keeps it or sweeps it out.
Nodes at one depth have equally many free columns, so a batch of them is one array. Batches are
processed depth first.

Dropping a set D increases the RSS by b'(H_DD)⁻¹b. With H scaled to a unit diagonal, that is at
least the largest single-column increase in D, and at least the sum of those increases divided by
H's largest eigenvalue, which Gershgorin's row sums bound.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from formreg.numerics.arrays import Array
from formreg.numerics.solvers.subset_additions import find_best_additions

# Limits on the array cells of the whole stack and of one batch.
_STACK_CELL_COUNT, _BATCH_CELL_COUNT = 6_000_000, 120_000
# Up to this many subsets, enumeration is faster than bounding.
_FEW_SUBSETS = 2**14
# From this many free columns, a node that can keep only two more is completed by trying all pairs.
_MIN_PAIR_SEARCH_COLUMNS = 24
# Below this ratio of RSS to total sum of squares, an RSS from cross-products loses too many digits.
_MIN_UNEXPLAINED_FRACTION = 1e-5
_INCLUDED, _REQUIRED, _FORBIDDEN = range(3)


class _NodeBatch(NamedTuple):
    """A batch of m nodes with f free columns each, out of p columns.

    `tableaus`, shape (m, f + 1, f + 1), are [[-RSS, b'], [b, H]], so that one sweep drops a column.
    `free_columns` has shape (m, f). `masks`, shape (m, 3, p), flag the columns that are included
    (not dropped), required and forbidden.
    """

    tableaus: Array
    free_columns: Array
    masks: Array

    def select_nodes(self, index: Array | slice) -> _NodeBatch:
        """Return the nodes selected by `index`, which are views if it is a slice."""
        return _NodeBatch(self.tableaus[index], self.free_columns[index], self.masks[index])

    def count_included(self) -> Array:
        """Return the number of included columns of each node, shape (m,)."""
        return np.asarray(np.add.reduce(self.masks[:, _INCLUDED], axis=1))

    def get_free_mask(self, kind: int) -> Array:
        """Return the mask `kind` for the free columns only, shape (m, f)."""
        return np.take_along_axis(self.masks[:, kind], self.free_columns, 1)


class SubsetSearch:
    """A search over the subsets of p columns with at most `max_size` members.

    `inverse_gram`, `coefficients` and `rss` describe the fit on all columns. `requires[i, j]`
    means that column i may be included only with column j; it is reflexive and transitive. `keep`
    is a mask of the columns that every subset includes.

    The results are indexed by size: `best_rss`, shape (p + 1,), and the masks `best_subsets`, shape
    (p + 1, p). A size whose `best_rss` is -inf is excluded from the search.
    """

    def __init__(
        self,
        inverse_gram: Array,
        coefficients: Array,
        rss: float,
        requires: Array,
        keep: Array,
        max_size: int,
    ) -> None:
        p = len(coefficients)
        self._requires, self._max_size = requires, max_size
        self._is_unconstrained = np.count_nonzero(requires) + np.count_nonzero(keep) == p
        tableau, masks = np.empty((p + 1, p + 1)), np.zeros((3, p), dtype=bool)
        tableau[0, 0], tableau[1:, 1:] = -rss, inverse_gram
        tableau[0, 1:] = tableau[1:, 0] = coefficients
        masks[_INCLUDED], masks[_REQUIRED] = True, keep
        self._root = _NodeBatch(tableau[None], np.arange(p)[None], masks[None])
        self.best_rss = np.where(np.arange(p + 1) <= max_size, np.inf, -np.inf)
        self.best_subsets = np.zeros((p + 1, p), dtype=bool)

    def search_subsets(self, should_continue: Callable[[float], bool]) -> bool:
        """Run the search, and return whether it finished.

        After each batch, `should_continue` receives the fraction of all subsets that the batch
        evaluated or pruned, and stops the search by returning False.
        """
        p = len(self._requires)
        max_cell_count = min(_BATCH_CELL_COUNT, _STACK_CELL_COUNT // (p + 1))
        if 2**p > _FEW_SUBSETS:
            self._run_backward_elimination()
        stack = [self._root]
        while stack:
            nodes = stack.pop()
            node_count, free_count = nodes.free_columns.shape
            if node_count > (batch_size := max(max_cell_count // free_count**2, 1)):
                stack.append(nodes.select_nodes(slice(batch_size, None)))
                nodes, node_count = nodes.select_nodes(slice(batch_size)), batch_size
            child_count = 0
            if node_count * 2**free_count <= _FEW_SUBSETS or free_count == 1:
                self._enumerate_subsets(nodes)
            elif (children := self._branch_nodes(nodes)) and (
                child_count := len(children.free_columns)
            ):
                stack.append(children)
            if not should_continue((node_count - child_count / 2) * 2.0 ** (free_count - p)):
                return not stack
        return True

    def _record_subset(self, rss: float, subset: Array) -> None:
        """Store the mask `subset` if its `rss` is the lowest so far for its size."""
        size = np.count_nonzero(subset)
        if rss < self.best_rss[size]:
            self.best_rss[size], self.best_subsets[size] = rss, subset

    def _record_nodes(self, nodes: _NodeBatch) -> None:
        """Apply `_record_subset` to the included columns of each of `nodes`."""
        rss = -nodes.tableaus[:, 0, 0]
        for index in (rss < self.best_rss[nodes.count_included()]).nonzero()[0].tolist():
            self._record_subset(rss[index], nodes.masks[index, _INCLUDED])

    def _run_backward_elimination(self) -> None:
        """Record the subsets of backward elimination, as initial bounds for pruning."""
        tableau = self._root.tableaus[0].T.copy("F")
        is_included, is_required, _ = self._root.masks[0].copy()
        strictly_requires = self._requires & ~self._requires.T
        while True:
            self._record_subset(-tableau[0, 0], is_included)
            can_drop = is_included
            if not self._is_unconstrained:
                can_drop = is_included & ~is_required & ~(is_included @ strictly_requires)
            if not (rows := can_drop.nonzero()[0] + 1).size:
                return
            weakest = rows[(tableau[0, rows] ** 2 / tableau[rows, rows]).argmin()] - 1
            for column in (is_included & self._requires[:, weakest]).nonzero()[0].tolist():
                is_included[column] = False
                pivot_row = tableau[:, column + 1].copy()
                tableau = blas.dger(
                    -1 / pivot_row[column + 1], pivot_row, pivot_row, a=tableau, overwrite_a=True
                )

    def _enumerate_subsets(self, nodes: _NodeBatch) -> None:
        """Evaluate every subset of the free columns of `nodes`, and record the best of each size.

        Bit k of a subset's code is set if it keeps the k-th free column from the end.
        """
        free = nodes.free_columns
        node_count, free_count = free.shape
        tableaus = np.ascontiguousarray(nodes.tableaus.T)
        for _ in range(free_count):
            kept = tableaus[:-1, :-1]
            dropped = kept - tableaus[:-1, -1:] * (tableaus[-1:, :-1] / tableaus[-1, -1])
            tableaus = np.concatenate([dropped, kept], axis=2)
        rss = -tableaus[0, 0]
        codes, bits = np.arange(2**free_count)[:, None], 1 << np.arange(free_count)[::-1]
        if not self._is_unconstrained:
            required = nodes.get_free_mask(_REQUIRED)[None] @ bits
            forbidden = nodes.get_free_mask(_FORBIDDEN)[None] @ bits
            for dependencies in (self._requires[free[:, :, None], free[:, None]] @ bits).T[::-1]:
                required = np.concatenate([required, required | dependencies])
            rss[((required & ~codes) | (forbidden & codes) != 0).ravel()] = np.inf
        sizes = (np.bitwise_count(codes) + (nodes.count_included() - free_count)).ravel()
        best_rss = self.best_rss.copy()
        np.minimum.at(best_rss, sizes, rss)
        improved = ((rss == best_rss[sizes]) & (rss < self.best_rss[sizes])).nonzero()[0]
        code, node = np.divmod(improved, node_count)
        subsets = nodes.masks[node, _INCLUDED]
        subsets[np.arange(len(node))[:, None], free[node]] = code[:, None] & bits != 0
        self.best_rss, self.best_subsets[sizes[improved]] = best_rss, subsets

    @cached_property
    def _gram(self) -> Array | None:
        """[X y]'[X y], or None if the pair search does not apply or would be inaccurate."""
        tableau, p = self._root.tableaus[0], len(self._requires)
        if not self._is_unconstrained or self._max_size > p // 2:
            return None
        columns = np.column_stack([np.eye(p), tableau[0, 1:]])
        gram: Array = columns.T @ np.linalg.solve(tableau[1:, 1:], columns)
        gram[-1, -1] -= tableau[0, 0]
        return gram if -tableau[0, 0] > _MIN_UNEXPLAINED_FRACTION * gram[-1, -1] else None

    def _complete_by_pair_search(self, nodes: _NodeBatch, indices: Array) -> Array:
        """Complete the nodes at `indices` that can keep only two more columns; return the rest."""
        kept_count, free_count = max(self._max_size - 2, 0), nodes.free_columns.shape[1]
        if free_count < _MIN_PAIR_SEARCH_COLUMNS:
            return indices
        is_nearly_full = nodes.count_included()[indices] - free_count >= kept_count
        if not is_nearly_full.any() or self._gram is None:
            return indices
        completed = indices[is_nearly_full]
        is_kept, free = nodes.masks[completed, _INCLUDED], nodes.free_columns[completed]
        is_kept[np.arange(len(free))[:, None], free] = False
        kept = is_kept.nonzero()[1].reshape(len(free), kept_count)
        for rss, index, added in find_best_additions(self._gram, kept, free):
            subset = is_kept[index].copy()
            subset[free[index, added]] = True
            self._record_subset(rss, subset)
        return np.asarray(indices[~is_nearly_full])

    def _branch_nodes(self, nodes: _NodeBatch) -> _NodeBatch | None:
        """Prune `nodes`, and return the children of the others, or None if all are pruned.

        The children that keep the branching column precede those that drop it.
        """
        diagonals = nodes.tableaus.diagonal(axis1=1, axis2=2)[:, 1:]
        priorities = rss_increases = np.square(nodes.tableaus[:, 0, 1:]) / diagonals
        if not self._is_unconstrained:
            is_required = nodes.get_free_mask(_REQUIRED)
            is_forced = is_required | nodes.get_free_mask(_FORBIDDEN)
            priorities = np.where(is_forced, np.inf, rss_increases)
            rss_increases = np.where(is_required, np.inf, rss_increases)
        unpruned = self._can_improve(nodes, diagonals, rss_increases).nonzero()[0]
        unpruned = self._complete_by_pair_search(nodes, unpruned)
        if not (count := len(unpruned)):
            return None
        tableaus, free, masks = nodes.select_nodes(unpruned)
        node_indices, positions = np.arange(count), priorities.argmax(axis=1)[unpruned]
        columns, pivot_index = free[node_indices, positions], (node_indices, positions + 1)
        pivot_rows, pivots = tableaus[pivot_index], diagonals[unpruned, positions]
        # Move the last free column to the position of the branching column, then truncate.
        free[node_indices, positions] = free[:, -1]
        pivot_rows[pivot_index] = pivot_rows[:, -1]
        tableaus[pivot_index] = tableaus[:, -1]
        tableaus[node_indices, :, positions + 1] = tableaus[:, :, -1]
        tableaus, free, pivot_rows = tableaus[:, :-1, :-1], free[:, :-1], pivot_rows[:, :-1]

        children = _NodeBatch(*(np.concatenate([part, part]) for part in (tableaus, free, masks)))
        dropped = children.select_nodes(slice(count, None))
        dropped.tableaus[:] -= pivot_rows[:, :, None] * (pivot_rows / pivots[:, None])[:, None]
        dropped.masks[node_indices, _INCLUDED, columns] = False
        if self._is_unconstrained:
            self._record_nodes(dropped)
            return children
        children.masks[:count, _REQUIRED] |= self._requires[columns]
        dropped.masks[:, _FORBIDDEN] |= self._requires.T[columns]
        is_infeasible = masks[node_indices, [[_FORBIDDEN], [_REQUIRED]], columns].ravel()
        children = children.select_nodes(~is_infeasible)
        has_forbidden = (children.masks[:, _FORBIDDEN] & children.masks[:, _INCLUDED]).any(axis=1)
        self._record_nodes(children.select_nodes(np.flatnonzero(~has_forbidden)))
        return children

    def _can_improve(self, nodes: _NodeBatch, diagonals: Array, rss_increases: Array) -> Array:
        """Return a mask of the `nodes` whose lower bound on the RSS beats `best_rss` at some size.

        `diagonals` (of H) and the single-column `rss_increases` have shape (m, f).
        """
        scales = 1 / np.sqrt(diagonals)
        row_sums = (np.abs(nodes.tableaus[:, 1:, 1:]) @ scales[:, :, None])[:, :, 0] * scales
        eigenvalue_bounds = row_sums.max(axis=1, keepdims=True)
        ascending = np.sort(rss_increases, axis=1)
        min_increases = np.maximum(ascending, ascending.cumsum(axis=1) / eigenvalue_bounds)
        sizes = nodes.count_included()[:, None] - np.arange(1, rss_increases.shape[1] + 1)
        lower_bounds = min_increases - nodes.tableaus[:, 0, :1]
        return np.asarray((lower_bounds < self.best_rss[sizes]).any(axis=1))
