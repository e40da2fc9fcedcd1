"""Families of contrasts among marginal means: their weights and labels."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy import sparse

from formreg.data.values import format_level
from formreg.errors import OptionError, check_choice, format_list
from formreg.numerics.arrays import Array
from formreg.postestimation.marginal.grid_columns import select_levels
from formreg.postestimation.marginal.grid_tables import Cell

# The weight of each named level, or of every level in order.
type ContrastWeights = Mapping[object, float] | Sequence[float] | Array
type ContrastsArgument = (
    Mapping[str, ContrastWeights] | Literal["poly", "consecutive", "interaction"]
)
# The values of each compared variable. The last varies fastest in the means.
type LevelsByAxis = Mapping[str, Sequence[object]]

# As in emmeans, polynomial contrasts stop at the sixth degree.
_POLYNOMIAL_LABELS = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")
# Just over the number of pairs of 632 means.
_MAX_CONTRAST_COUNT = 200_000
# Weights whose sum is below this fraction of their absolute sum add up to zero.
_WEIGHT_SUM_TOLERANCE = 1e-8
_PLANNED_EXAMPLE = "{'a vs b': {'a': 1, 'b': -1}}"

# An alias is evaluated lazily, so defining the named tuple does not import scipy.sparse.
type _SparseWeights = sparse.csr_array


class ContrastFamily(NamedTuple):
    """Contrasts that are adjusted together, with `weights` of shape (contrasts, means).

    The weights are sparse, so that a mean that is not estimable affects only its own contrasts.
    """

    labels: list[str]
    weights: _SparseWeights
    notes: Sequence[str] = ()


def create_pairwise_family(
    cells: Sequence[Cell], operator: str, reverse: bool = False
) -> ContrastFamily:
    """Return each earlier minus each later of `cells` or, if `reverse`, later minus earlier."""
    count = len(cells)
    _check_contrast_count(math.comb(count, 2))
    first, second = np.tril_indices(count, -1) if reverse else np.triu_indices(count, 1)
    return _create_difference_family(cells, operator, first, second)


def create_control_family(
    levels_by_axis: LevelsByAxis, operator: str, control: object, reverse: bool
) -> ContrastFamily:
    """Return each mean minus that of `control` or, if `reverse`, the opposite."""
    cells = list(product(*levels_by_axis.values()))
    control_index = _find_cell_index(levels_by_axis, control, "control")
    others = np.delete(np.arange(len(cells)), control_index)
    controls = np.full(len(others), control_index)
    first, second = (controls, others) if reverse else (others, controls)
    return _create_difference_family(cells, operator, first, second)


def create_requested_family(
    levels_by_axis: LevelsByAxis, operator: str, contrasts: ContrastsArgument
) -> ContrastFamily:
    """Return the family that the user's argument `contrasts` names or spells out."""
    if isinstance(contrasts, Mapping) and contrasts:
        return _create_planned_family(levels_by_axis, contrasts)
    if not isinstance(contrasts, str):
        raise OptionError(
            f"contrasts must be a name such as 'poly', or a dict such as {_PLANNED_EXAMPLE}, not "
            f"{contrasts!r}."
        )
    check_choice("contrasts", contrasts, ("poly", "consecutive", "interaction"))
    if contrasts == "interaction":
        return _create_interaction_family(levels_by_axis, operator)
    if len(levels_by_axis) > 1:
        raise OptionError(
            f"contrasts={contrasts!r} requires one factor, but names has "
            f"{format_list(reversed(list(levels_by_axis)))}. Move the others to by=."
        )
    (levels,) = levels_by_axis.values()
    if contrasts == "poly":
        return _create_polynomial_family(levels)
    indices = np.arange(len(levels))
    return _create_difference_family(list(zip(levels)), operator, indices[1:], indices[:-1])


def _check_contrast_count(count: int) -> None:
    """Raise OptionError if a family of `count` contrasts is too large."""
    if count > _MAX_CONTRAST_COUNT:
        raise OptionError(
            f"names= gives {count:,} comparisons, over the limit of {_MAX_CONTRAST_COUNT:,} (the "
            "pairs of 632 means). Name other factors, or select levels with at=."
        )


def format_operand(cell: Cell) -> str:
    """Return the label of `cell`, in parentheses if it contains a contrast's operator."""
    text = " ".join(map(format_level, cell[::-1]))
    return f"({text})" if " - " in text or " / " in text else text


def _create_difference_family(
    cells: Sequence[Cell], operator: str, first: Array, second: Array
) -> ContrastFamily:
    """Return the differences between the means at the indices `first` and `second`."""
    operands = list(map(format_operand, cells))
    pairs = zip(first.tolist(), second.tolist(), strict=True)
    identity = sparse.eye_array(len(cells), format="csr")
    return ContrastFamily(
        [f"{operands[left]} {operator} {operands[right]}" for left, right in pairs],
        identity[first] - identity[second],
    )


def _create_interaction_family(levels_by_axis: LevelsByAxis, operator: str) -> ContrastFamily:
    """Return every product of one pairwise difference of each factor."""
    if len(levels_by_axis) < 2:
        raise OptionError(
            "contrasts='interaction' requires two or more factors, but names has only "
            f"{format_list(levels_by_axis)}. Give a list, such as names=['a', 'b']."
        )
    _check_contrast_count(
        math.prod(math.comb(len(levels), 2) for levels in levels_by_axis.values())
    )
    families = [
        create_pairwise_family(list(zip(levels)), operator) for levels in levels_by_axis.values()
    ]
    weights = families[0].weights
    for family in families[1:]:
        weights = sparse.kron(weights, family.weights, format="csr")
    weights.eliminate_zeros()
    labels = [
        ":".join(f"({label})" for label in reversed(differences))
        for differences in product(*(family.labels for family in families))
    ]
    return ContrastFamily(labels, weights)


def _create_polynomial_family(levels: Sequence[object]) -> ContrastFamily:
    """Return the orthogonal polynomials on equally spaced `levels`, as the smallest integers."""
    count = len(levels)
    # Python's integers keep the recurrence of the discrete Chebyshev polynomials exact.
    linear = np.array(range(1 - count, count, 2), dtype=object)
    previous, current, rows = np.ones(count, dtype=object), linear, []
    labels = list(_POLYNOMIAL_LABELS[: count - 1])
    for degree in range(1, len(labels) + 1):
        rows.append(current // math.gcd(*current))
        following = (2 * degree + 1) * linear * current - degree * (count**2 - degree**2) * previous
        previous, current = current, following // (degree + 1)
    order = format_list(map(format_level, levels), max_items=12)
    note = f"The levels are treated as equally spaced, in the order {order}."
    return ContrastFamily(labels, sparse.csr_array(np.array(rows, dtype=float)), [note])


def _create_planned_family(
    levels_by_axis: LevelsByAxis, contrasts: Mapping[str, ContrastWeights]
) -> ContrastFamily:
    """Return the family with the user's weights, and a note on any that do not add up to zero."""
    labels = list(map(str, contrasts))
    weights = np.array(
        [
            _convert_weights(levels_by_axis, weights, f"contrasts[{label!r}]")
            for label, weights in contrasts.items()
        ]
    )
    tolerances = _WEIGHT_SUM_TOLERANCE * np.abs(weights).sum(axis=1)
    is_unbalanced = np.abs(weights.sum(axis=1)) > tolerances
    notes = []
    if unbalanced := [labels[index] for index in np.flatnonzero(is_unbalanced)]:
        notes.append(
            f"The weights of {format_list(unbalanced)} do not add up to zero, so the estimate "
            "depends on the overall mean."
        )
    return ContrastFamily(labels, sparse.csr_array(weights), notes)


def _convert_weights(levels_by_axis: LevelsByAxis, weights: object, option: str) -> Array:
    """Validate the `weights` of `option`, and return one for each mean."""
    mean_count = math.prod(map(len, levels_by_axis.values()))
    # A Series is not a Mapping, but its labels must be matched too.
    if isinstance(weights, np.ndarray):
        weights = weights.tolist()
    if hasattr(weights, "items"):
        items = [
            (_find_cell_index(levels_by_axis, key, option), value) for key, value in weights.items()
        ]
    elif isinstance(weights, list | tuple) and len(weights) == mean_count:
        items = list(enumerate(weights))
    else:
        raise OptionError(
            f"{option} must be a dict of weights by level or a list of {mean_count} weights, not "
            f"{weights!r}. For example, use {_PLANNED_EXAMPLE}."
        )
    if len(dict(items)) < len(items):
        raise OptionError(f"{option} names a level twice. Give each level one weight.")
    row = np.zeros(mean_count)
    for index, value in items:
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise OptionError(f"{option} has the weight {value!r}. Use finite numbers.")
        row[index] = float(value)
    if not row.any():
        raise OptionError(f"{option} has no nonzero weight. Give at least one level a weight.")
    return row


def _find_cell_index(levels_by_axis: LevelsByAxis, key: object, option: str) -> int:
    """Return the index of the mean that `key` names: a level, or a tuple with one per factor."""
    values = key if isinstance(key, tuple | list) else (key,)
    if len(values) != len(levels_by_axis):
        example = tuple(format_level(levels[0]) for levels in levels_by_axis.values())[::-1]
        raise OptionError(
            f"{option} has {key!r}, but requires one level for each of "
            f"{format_list(reversed(list(levels_by_axis)))}, such as {example!r}."
        )
    index = 0
    for (axis, levels), value in zip(levels_by_axis.items(), reversed(values), strict=True):
        (level,) = select_levels(axis, [value], levels, option)
        index = index * len(levels) + levels.index(level)
    return index
