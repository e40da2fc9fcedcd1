"""Which groupings are nested in which, according to the data."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from formreg.design.random_effects import Grouping, GroupingRows
from formreg.estimators.mixed.identifiability import count_random_effects
from formreg.numerics.arrays import Array

# For each pair (child, parent) of nested groupings, the parent's level for each of the child's
# levels, or -1 for a level that has not occurred.
type ParentCodes = dict[tuple[int, int], Array]


def _sort_by_level_count(groupings: Sequence[Grouping]) -> list[int]:
    """Return the indices of `groupings`, from the most levels to the fewest."""
    return sorted(range(len(groupings)), key=lambda index: -groupings[index].level_count)


def find_parent_codes(groupings: Sequence[Grouping], rows: Sequence[GroupingRows]) -> ParentCodes:
    """Return the pairs of `groupings` that are nested in one chunk's `rows`."""
    parent_codes = {}
    for child, parent in combinations(_sort_by_level_count(groupings), 2):
        codes = np.full(groupings[child].level_count, -1)
        codes[rows[child].codes] = rows[parent].codes
        if np.array_equal(codes[rows[child].codes], rows[parent].codes):
            parent_codes[child, parent] = codes
    return parent_codes


def merge_parent_codes(first: ParentCodes, second: ParentCodes) -> ParentCodes:
    """Return the pairs that are nested in the rows of both chunks together."""
    return {
        pair: np.maximum(codes, second[pair])
        for pair, codes in first.items()
        if pair in second
        and ((codes == second[pair]) | (np.minimum(codes, second[pair]) < 0)).all()
    }


def find_largest_chain(groupings: Sequence[Grouping], parent_codes: ParentCodes) -> tuple[int, ...]:
    """Return the chain of nested groupings with the most random effects."""

    def count_effects(chain: tuple[int, ...]) -> int:
        return sum(count_random_effects(groupings[index]) for index in chain)

    chains: list[tuple[int, ...]] = []
    for index in _sort_by_level_count(groupings):
        inner_chains = [chain for chain in chains if (chain[-1], index) in parent_codes]
        chains.append((*max(inner_chains, key=count_effects, default=()), index))
    return max(chains, key=count_effects)
