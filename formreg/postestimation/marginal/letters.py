"""The compact letter display, in which two means share a letter unless they differ."""

from collections.abc import Iterator
from string import ascii_letters

import numpy as np

from formreg.numerics.arrays import Array


def assign_letters(means: Array, is_different: Array) -> Array:
    """Return the letters of each of `means`, given the symmetric mask of pairs that differ.

    The lowest mean has "a", and a NaN has none. If 52 letters do not suffice, they repeat with a
    number, and spaces separate them.
    """
    order = np.argsort(means, kind="stable")[: np.count_nonzero(~np.isnan(means))]
    cliques = _cover_with_cliques(~is_different[np.ix_(order, order)])
    symbols: list[list[str]] = [[] for _ in means]
    for clique_index, clique in enumerate(cliques):
        cycle, letter_index = divmod(clique_index, len(ascii_letters))
        for index in order[clique]:
            symbols[index].append(f"{ascii_letters[letter_index]}{cycle or ''}")
    separator = " " if len(cliques) > len(ascii_letters) else ""
    return np.array(list(map(separator.join, symbols)), dtype=object)


def _cover_with_cliques(is_adjacent: Array) -> list[list[int]]:
    """Return maximal cliques, none redundant, that cover every true entry of `is_adjacent`.

    The search is greedy, because the smallest cover is NP-hard to find. It is the smallest if
    adjacency depends only on the distance between the sorted means, as in a balanced design.
    """
    cover_counts = np.zeros(is_adjacent.shape, np.intp)
    cliques = []
    for vertex, neighbors in enumerate(is_adjacent):
        while (uncovered := np.flatnonzero(neighbors & (cover_counts[vertex] == 0))).size:
            cliques.append(sorted(_grow_clique(is_adjacent, uncovered, vertex)))
            cover_counts[np.ix_(cliques[-1], cliques[-1])] += 1
    necessary_cliques = []
    for clique in cliques:
        entries = np.ix_(clique, clique)
        if cover_counts[entries].min() > 1:
            cover_counts[entries] -= 1
        else:
            necessary_cliques.append(clique)
    return sorted(necessary_cliques)


def _grow_clique(is_adjacent: Array, preferred: Array, vertex: int) -> Iterator[int]:
    """Yield the members of a maximal clique with `vertex`, trying those in `preferred` first."""
    is_candidate = is_adjacent[vertex].copy()
    for candidate in [vertex, *preferred.tolist(), *np.flatnonzero(is_candidate).tolist()]:
        if is_candidate[candidate]:
            yield candidate
            is_candidate &= is_adjacent[candidate]
            is_candidate[candidate] = False
