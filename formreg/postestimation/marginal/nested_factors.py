"""Detection of nested factors, such as plots within fields, and their weights in a mean."""

from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np

from formreg.design.expressions.operands import convert_to_factor
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.postestimation.marginal.grid_columns import read_discrete_column

# The (inner, outer) level labels that occur together in the data.
type _LevelPairs = set[tuple[str, str]]
# The level pairs of each (inner, outer) pair of column names.
type Nestings = dict[tuple[str, str], _LevelPairs]


def find_nestings(sample: Sample, names: Sequence[str], terms: Sequence[Term]) -> Nestings:
    """Return the pairs of the factors `names` in which the first is nested in the second.

    The data imply nesting if each inner level occurs with one outer level. `terms` can imply it
    too: `field / plot` nests plots whose labels repeat between fields.
    """

    def collect_level_pairs(frame: ModelFrame) -> Nestings:
        factors = {name: convert_to_factor(read_discrete_column(frame, name)) for name in names}
        level_pairs = {}
        for key in permutations(names, 2):
            inner, outer = (factors[name] for name in key)
            outer_count = len(outer.values)
            cell_codes = inner.codes.astype(np.intp) * outer_count + outer.codes
            level_pairs[key] = {
                (inner.labels[code // outer_count], outer.labels[code % outer_count])
                for code in np.unique(cell_codes[frame.get_row_indexer()]).tolist()
            }
        return level_pairs

    candidates = sample.map_reduce(
        collect_level_pairs, lambda first, second: {key: first[key] | second[key] for key in first}
    )
    names_by_term = [
        {name for variable in term.variables for name in variable.iterate_names()} for term in terms
    ]

    def requires_column(name: str, other: str) -> bool:
        """Return whether every term that reads `name` also reads `other`."""
        return all(other in term_names for term_names in names_by_term if name in term_names)

    return {
        (inner, outer): pairs
        for (inner, outer), pairs in candidates.items()
        if _has_unique_inner_labels(pairs)
        or (requires_column(inner, outer) and not requires_column(outer, inner))
    }


def _has_unique_inner_labels(pairs: _LevelPairs) -> bool:
    """Return whether each inner level in `pairs` occurs with only one outer level."""
    return len(dict(pairs)) == len(pairs)


def compute_cell_weights(
    labels_by_axis: Mapping[str, Sequence[str]], nestings: Nestings, kept_axes: Sequence[str]
) -> Array:
    """Compute each grid cell's weight in a marginal mean, with one dimension for each axis.

    As in emmeans, nested levels that never occur together have weight 0, and all outer levels have
    the same total weight.
    """
    axes = list(labels_by_axis)
    weights = np.ones([len(labels) for labels in labels_by_axis.values()])
    for (inner, outer), pairs in nestings.items():
        if inner not in axes or outer not in axes:
            continue
        # The mean of an inner label that repeats between outer levels must cover all of them.
        if inner in kept_axes and not _has_unique_inner_labels(pairs):
            continue
        row_by_label, column_by_label = (
            {label: index for index, label in enumerate(labels_by_axis[axis])}
            for axis in (inner, outer)
        )
        is_observed = np.zeros((len(labels_by_axis[inner]), len(labels_by_axis[outer])), bool)
        for inner_label, outer_label in pairs:
            if inner_label in row_by_label and outer_label in column_by_label:
                is_observed[row_by_label[inner_label], column_by_label[outer_label]] = True
        # Inner levels divide the weight of their direct parent only, not of its ancestors too.
        is_direct = not any(
            (inner, axis) in nestings and (axis, outer) in nestings for axis in axes
        )
        shares = is_observed / np.maximum(is_observed.sum(axis=0), 1) if is_direct else is_observed
        np.moveaxis(weights, (axes.index(inner), axes.index(outer)), (-2, -1))[...] *= shares
    return weights
