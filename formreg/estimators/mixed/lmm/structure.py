"""The order in which the groupings are eliminated, from their nesting in the data.

A *chain* of groupings, each nested in the next, is eliminated group by group in linear time. The
other groupings are *crossed*: they join the fixed effects in one dense Schur complement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from formreg.design.random_effects import Grouping
from formreg.estimators.mixed.identifiability import check_crossed_size, count_random_effects
from formreg.estimators.mixed.nesting import ParentCodes, find_largest_chain
from formreg.numerics.arrays import Array

# Dense cross-products between the chain and the crossed groupings have at most this many cells.
MAX_DENSE_CELL_COUNT = 20_000_000
# Approximate nanoseconds per evaluation: of one cell of dense cross-products, of one
# multiplication in a dense or sparse product, and of scipy's overhead for sparse matrices.
_CELL_COST, _DENSE_PRODUCT_COST, _SPARSE_PRODUCT_COST, _SPARSE_OVERHEAD = 40.0, 0.1, 1.0, 3e6


@dataclass(frozen=True, eq=False)
class EliminationOrder:
    """The indices of the groupings in the `chain`, innermost first, and of the `crossed` ones.

    The *depth* of a grouping is its position in the chain. Levels are sorted so that the groups
    within any parent are consecutive: `level_codes[depth]` has their codes in that order, and
    `starts[depth]` the position of each one's first innermost group. With `is_sparse`, the chain
    has one grouping, and its cross-products with the crossed groupings are sparse.
    """

    chain: tuple[int, ...]
    crossed: tuple[int, ...]
    is_sparse: bool
    level_codes: tuple[Array, ...]
    starts: tuple[Array, ...]

    @property
    def indices(self) -> tuple[int, ...]:
        """The indices of all groupings, in order of elimination."""
        return self.chain + self.crossed

    def _find_first_children(self, depth: int, parent_depth: int) -> Array:
        """Return the position at `depth` of the first group within each at `parent_depth`."""
        parent_starts = self.starts[parent_depth]
        return np.searchsorted(self.starts[depth], parent_starts) if depth else parent_starts

    def sum_to_parents(self, values: Array, depth: int, parent_depth: int) -> Array:
        """Sum the last axis of `values`, over the groups at `depth`, within each parent."""
        return np.add.reduceat(values, self._find_first_children(depth, parent_depth), axis=-1)

    def repeat_for_children(self, values: Array, depth: int, parent_depth: int) -> Array:
        """Repeat the last axis of `values`, over the parents, for each group at `depth`."""
        first_children = self._find_first_children(depth, parent_depth)
        counts = np.diff(first_children, append=len(self.starts[depth]))
        return np.repeat(values, counts, axis=-1)


def choose_elimination_order(
    groupings: Sequence[Grouping], parent_codes: ParentCodes, row_count: int
) -> EliminationOrder:
    """Return the fastest order, or raise DataError if too many effects are crossed."""
    effect_counts = list(map(count_random_effects, groupings))
    chain = find_largest_chain(groupings, parent_codes)
    largest = int(np.argmax(effect_counts))
    is_sparse = len(chain) < len(groupings) and _is_sparse_faster(
        groupings, chain, largest, row_count
    )
    if is_sparse:
        chain = (largest,)
    crossed = tuple(index for index in range(len(groupings)) if index not in chain)
    check_crossed_size([groupings[index] for index in crossed])
    ancestors = [np.arange(groupings[chain[0]].level_count)]
    if len(chain) == 1:
        return EliminationOrder(chain, crossed, is_sparse, (ancestors[0],), (ancestors[0],))
    for pair in pairwise(chain):
        ancestors.append(parent_codes[pair][ancestors[-1]])
    sorted_ancestors = np.take(ancestors, np.lexsort(ancestors), axis=1)
    starts = tuple(np.flatnonzero(np.diff(codes, prepend=-1)) for codes in sorted_ancestors)
    level_codes = tuple(map(np.take, sorted_ancestors, starts, strict=True))
    return EliminationOrder(chain, crossed, is_sparse, level_codes, starts)


def _is_sparse_faster(
    groupings: Sequence[Grouping], chain: tuple[int, ...], largest: int, row_count: int
) -> bool:
    """Return whether to eliminate only the `largest` grouping, in place of the whole `chain`."""
    effect_counts = list(map(count_random_effects, groupings))
    chain_column_count = sum(sum(groupings[index].block_sizes) for index in chain)
    dense_size = sum(effect_counts) - sum(effect_counts[index] for index in chain)
    cell_count = groupings[chain[0]].level_count * chain_column_count * dense_size
    if cell_count > MAX_DENSE_CELL_COUNT:
        return True
    dense_cost = cell_count * (_CELL_COST + _DENSE_PRODUCT_COST * dense_size)
    dense_cost += 3 * _DENSE_PRODUCT_COST * dense_size**3
    size = sum(effect_counts) - effect_counts[largest]
    column_count = sum(groupings[largest].block_sizes)
    other_column_count = sum(sum(grouping.block_sizes) for grouping in groupings) - column_count
    entry_count = min(row_count * column_count * other_column_count, effect_counts[largest] * size)
    sparse_cost = _SPARSE_PRODUCT_COST * entry_count * (column_count * size + _CELL_COST)
    sparse_cost += _DENSE_PRODUCT_COST * size**3 + _SPARSE_OVERHEAD
    return sparse_cost < dense_cost
