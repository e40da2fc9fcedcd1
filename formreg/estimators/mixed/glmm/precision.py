"""The factorization of H = I + A'WA, the precision of the spherical random effects, with A = ZΛ.

Each nested grouping is block diagonal once those before it are eliminated, so all its levels are
eliminated at once. The crossed effects remain in a dense Schur complement.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from formreg.estimators.mixed.glmm.structure import NestedGrouping, RandomStructure, sum_by_index
from formreg.numerics.arrays import Array, solve_cholesky


class _Elimination(NamedTuple):
    """The elimination of one nested grouping with q columns, before r later nested columns.

    With D the diagonal blocks, `inverse` is D⁻¹, shape (q, q, level_count). `multipliers`, shape
    (q, r, level_count), and `cell_multipliers`, shape (q, cell_count), are D⁻¹ times the blocks
    that join it to the later nested groupings and to the crossed effects.
    """

    grouping: NestedGrouping
    inverse: Array
    multipliers: Array
    cell_multipliers: Array


class PrecisionFactor:
    """The factorization of H for the `design` A, in local form, and the `weights` of the units.

    Raise LinAlgError if H is not positive definite, which needs negative or non-finite weights.
    """

    def __init__(self, structure: RandomStructure, design: Array, weights: Array) -> None:
        self._structure = structure
        self._eliminations: list[_Elimination] = []
        self.log_determinant = 0.0
        count, crossed_count = structure.nested_column_count, structure.crossed_count
        weighted = design * weights
        gram = np.empty((count, count, structure.nested[0].level_count))
        for index in range(count):
            sums = structure.group_units.sum_values(weighted[index] * design[index:count])
            gram[index, index:] = gram[index:, index] = sums
        cell_values = schur = np.zeros((0, 0))
        if (coupling := structure.nested[0].coupling) is not None:
            crossed_design = design[count:]
            products = (weighted[:count, None] * crossed_design).reshape(count, -1)
            cell_values = sum_by_index(structure.unit_cells, products, len(coupling.levels))
            products = (weighted[count:, None] * crossed_design).ravel()
            schur = np.bincount(structure.crossed_pair_indices.ravel(), products, crossed_count**2)
            schur[:: crossed_count + 1] += 1
            schur = schur.reshape(crossed_count, crossed_count)
        for grouping in structure.nested:
            gram, cell_values = self._eliminate_grouping(grouping, gram, cell_values, schur)
        if crossed_count:
            self._crossed_factor, status = lapack.dpotrf(schur.T, overwrite_a=True)
            if status:
                raise np.linalg.LinAlgError
            self.log_determinant += 2 * float(np.log(self._crossed_factor.diagonal()).sum())
        if not np.isfinite(self.log_determinant):
            raise np.linalg.LinAlgError

    def _eliminate_grouping(
        self, grouping: NestedGrouping, gram: Array, cell_values: Array, schur: Array
    ) -> tuple[Array, Array]:
        """Eliminate `grouping` from `schur` in place, and return its parent's `gram` and cells."""
        q, coupling = grouping.column_count, grouping.coupling
        inverse, log_determinant = _invert_blocks(gram[:q, :q] + np.eye(q)[:, :, None])
        self.log_determinant += log_determinant
        multipliers = np.einsum("ijg,jkg->ikg", inverse, gram[:q, q:])
        cell_multipliers = own_values = cell_values[:q]
        if coupling is not None:
            cell_inverses = coupling.level_runs.repeat_values(inverse)
            cell_multipliers = np.einsum("ijc,jc->ic", cell_inverses, own_values)
            schur -= coupling.compute_cross_product(own_values, cell_multipliers)
        self._eliminations.append(_Elimination(grouping, inverse, multipliers, cell_multipliers))
        if grouping.parent_levels is None:
            return gram, cell_values
        parent = self._structure.nested[len(self._eliminations)]
        remainder = gram[q:, q:] - np.einsum("jig,jkg->ikg", gram[:q, q:], multipliers)
        gram = sum_by_index(grouping.parent_levels, remainder, parent.level_count)
        if coupling and parent.coupling and grouping.parent_cells is not None:
            repeated = coupling.level_runs.repeat_values(multipliers)
            remainder = cell_values[q:] - np.einsum("jic,jc->ic", repeated, own_values)
            cell_count = len(parent.coupling.levels)
            cell_values = sum_by_index(grouping.parent_cells, remainder, cell_count)
        return gram, cell_values

    def solve(self, rhs: Array) -> Array:
        """Return H⁻¹ `rhs` for a flat vector."""
        structure, solution = self._structure, rhs.copy()
        crossed = solution[structure.crossed_start :]
        carried = np.zeros((structure.nested_column_count, 1))
        for index, (grouping, _, multipliers, cell_multipliers) in enumerate(self._eliminations):
            q, coupling = grouping.column_count, grouping.coupling
            own = solution[grouping.effect_slice].reshape(q, -1)
            own += carried[:q]
            if coupling is not None:
                repeated = coupling.level_runs.repeat_values(own)
                products = np.einsum("ic,ic->c", cell_multipliers, repeated)
                crossed -= np.bincount(coupling.effects, products)
            if grouping.parent_levels is not None:
                remainder = carried[q:] - np.einsum("ijg,ig->jg", multipliers, own)
                parent_count = structure.nested[index + 1].level_count
                carried = sum_by_index(grouping.parent_levels, remainder, parent_count)
        if structure.crossed_count:
            crossed[:] = solve_cholesky(self._crossed_factor, crossed)
        for grouping, inverse, multipliers, cell_multipliers in reversed(self._eliminations):
            own = solution[grouping.effect_slice].reshape(grouping.column_count, -1)
            own[:] = np.einsum("ijg,jg->ig", inverse, own)
            if (coupling := grouping.coupling) is not None:
                own -= coupling.level_runs.sum_values(cell_multipliers * crossed[coupling.effects])
            if grouping.parent_levels is None:
                carried = own
            else:
                carried = carried.take(grouping.parent_levels, axis=1)
                own -= np.einsum("ijg,jg->ig", multipliers, carried)
                carried = np.concatenate([own, carried])
        return solution

    @cached_property
    def _selected_inverse(self) -> tuple[Array, Array, Array]:
        """The entries of H⁻¹ where H is nonzero, by Takahashi's recurrence.

        They are the blocks among the nested columns for each level of the first grouping, the
        values of those columns at its cells, and the matrix among the crossed effects.
        """
        crossed = cell_values = np.zeros((0, 0))
        if self._structure.crossed_count:
            upper = lapack.dpotri(self._crossed_factor)[0]
            crossed = np.ascontiguousarray(upper + upper.T)
            np.fill_diagonal(crossed, upper.diagonal())
        blocks = np.zeros((0, 0, self._structure.nested[-1].level_count))
        for grouping, inverse, multipliers, cell_multipliers in reversed(self._eliminations):
            q, coupling = grouping.column_count, grouping.coupling
            later_blocks = blocks
            if grouping.parent_levels is not None:
                later_blocks = blocks.take(grouping.parent_levels, axis=2)
            blocks = np.empty((q + len(later_blocks), q + len(later_blocks), grouping.level_count))
            blocks[q:, q:] = later_blocks
            blocks[:q, :q] = inverse
            blocks[:q, q:] = -np.einsum("ijg,jkg->ikg", multipliers, later_blocks)
            if coupling is not None:
                own_values = -coupling.multiply_at_cells(cell_multipliers, crossed)
                if grouping.parent_cells is None:
                    cell_values = own_values
                else:
                    cell_values = cell_values.take(grouping.parent_cells, axis=1)
                    repeated = coupling.level_runs.repeat_values(multipliers)
                    own_values -= np.einsum("ijc,jc->ic", repeated, cell_values)
                    cell_values = np.concatenate([own_values, cell_values])
                blocks[:q] -= coupling.level_runs.sum_values(
                    cell_multipliers[:, None] * cell_values
                )
            blocks[:q, :q] -= np.einsum("ijg,kjg->ikg", multipliers, blocks[:q, q:])
            blocks[q:, :q] = blocks[:q, q:].swapaxes(0, 1)
        return blocks, cell_values, crossed

    def multiply_local_inverse(self, vectors: Array) -> Array:
        """Return each unit's block of H⁻¹ times its column of `vectors`, in local form."""
        structure, count = self._structure, self._structure.nested_column_count
        blocks, cell_values, crossed = self._selected_inverse
        product = np.empty(vectors.shape)
        for index in range(count):
            repeated = structure.group_units.repeat_values(blocks[index])
            np.einsum("ju,ju->u", repeated, vectors[:count], out=product[index])
        if structure.crossed_count:
            between = cell_values.take(structure.unit_cells, axis=1)
            between = between.reshape(count, *structure.crossed_indices.shape)
            within = crossed.take(structure.crossed_pair_indices)
            product[:count] += np.einsum("iju,ju->iu", between, vectors[count:])
            product[count:] = np.einsum("iju,iu->ju", between, vectors[:count])
            product[count:] += np.einsum("iju,ju->iu", within, vectors[count:])
        return product


def _invert_blocks(blocks: Array) -> tuple[Array, float]:
    """Invert `blocks`, shape (q, q, count), in place, and sum their log-determinants.

    The sum is NaN unless every block is positive definite.
    """
    log_determinant = 0.0
    for index in range(len(blocks)):
        column = blocks[:, index].copy()
        log_determinant += float(np.log(column[index]).sum())
        column[index], pivot = 0.0, column[index].copy()
        blocks[:, index] = 0.0
        blocks[index, index] = 1.0
        blocks[index] /= pivot
        blocks -= column[:, None] * blocks[index]
    return blocks, log_determinant
