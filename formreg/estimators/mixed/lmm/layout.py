"""The positions of each grouping's columns, effects and covariance parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from formreg.design.random_effects import Grouping
from formreg.estimators.mixed.parameterization import list_parameter_indices
from formreg.numerics.arrays import Array


class GroupingLayout(NamedTuple):
    """One grouping, with q columns and k parameters.

    `columns` is its range in Lambda, and `parameters` among all parameters. `effects` is its range
    among the crossed effects, and is empty in the chain. `basis`, of shape (k, q, q), holds the
    derivative E of Psi with respect to each of its distinct entries.
    """

    level_count: int
    columns: slice
    parameters: slice
    effects: slice
    basis: Array

    @property
    def column_count(self) -> int:
        """The number of random-effect columns."""
        return int(self.basis.shape[1])


@dataclass(frozen=True, eq=False)
class EffectLayout:
    """All groupings in order of elimination, with one block-diagonal Lambda for all of them.

    `parameter_rows` and `parameter_columns` locate each parameter in Lambda. `level_counts` has an
    entry for each column of Lambda.
    """

    chain: tuple[GroupingLayout, ...]
    crossed: tuple[GroupingLayout, ...]
    block_sizes: tuple[int, ...]
    parameter_rows: Array
    parameter_columns: Array
    level_counts: Array

    @classmethod
    def from_groupings(cls, groupings: Sequence[Grouping], chain_length: int) -> EffectLayout:
        """Return the layout of `groupings`, of which the first `chain_length` are the chain."""
        layouts: list[GroupingLayout] = []
        columns = parameters = effects = slice(0, 0)
        for grouping in groupings:
            basis = _build_basis(grouping.block_sizes)
            effect_count = grouping.level_count * basis.shape[1] * (len(layouts) >= chain_length)
            columns = slice(columns.stop, columns.stop + basis.shape[1])
            parameters = slice(parameters.stop, parameters.stop + len(basis))
            effects = slice(effects.stop, effects.stop + effect_count)
            layouts.append(
                GroupingLayout(grouping.level_count, columns, parameters, effects, basis)
            )
        block_sizes = tuple(size for grouping in groupings for size in grouping.block_sizes)
        return cls(
            tuple(layouts[:chain_length]),
            tuple(layouts[chain_length:]),
            block_sizes,
            *list_parameter_indices(block_sizes),
            np.array([item.level_count for item in layouts for _ in range(item.column_count)]),
        )

    @property
    def groupings(self) -> tuple[GroupingLayout, ...]:
        """The chain, then the crossed groupings."""
        return self.chain + self.crossed

    @property
    def crossed_count(self) -> int:
        """The number of crossed effects."""
        return int(self.groupings[-1].effects.stop)

    @property
    def parameter_count(self) -> int:
        """The number of covariance parameters."""
        return len(self.parameter_rows)


def _build_basis(block_sizes: Sequence[int]) -> Array:
    """Return the symmetric indicator matrix of each parameter, shape (k, q, q)."""
    rows, columns = list_parameter_indices(block_sizes)
    basis = np.zeros((len(rows), sum(block_sizes), sum(block_sizes)))
    indices = np.arange(len(rows))
    basis[indices, rows, columns] = basis[indices, columns, rows] = 1.0
    return basis
