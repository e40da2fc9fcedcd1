"""The random terms of a GLMM in whitened coordinates, and their estimates in the original ones."""

import math

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.random_effects import RandomDesign
from formreg.estimators.mixed.glmm.marginal import Evaluation
from formreg.estimators.mixed.glmm.optimizer import VarianceBlock
from formreg.estimators.mixed.glmm.structure import RandomStructure
from formreg.estimators.mixed.identifiability import (
    check_column_rank,
    check_crossed_size,
    check_level_count,
    create_flat_likelihood_error,
)
from formreg.estimators.mixed.nesting import find_largest_chain, find_parent_codes
from formreg.estimators.mixed.parameterization import (
    compute_principal_axes,
    describe_boundary,
    list_parameter_indices,
)
from formreg.estimators.mixed.solution import GroupingEstimates
from formreg.estimators.mixed.whitening import RANK_TOLERANCE, compute_whitening, list_block_slices
from formreg.numerics.arrays import compute_r_factor

# A singular value of a block of Λ below this fraction of the largest is a rounded zero.
_SINGULAR_VALUE_ROUNDING = 1e-13
# With a few more random vectors than parameters, a chance near-singularity is very unlikely.
_EXTRA_PROBE_COUNT = 3
# A grouping takes part in an unidentifiable direction of Psi if it has an entry above this.
_MIN_LOADING = 1e-3


class RandomPart:
    """The validated random terms on the used rows of `frame`.

    Attributes
    ----------
    groupings : list of Grouping
        The groupings in elimination order, which is also that of `structure`.
    structure : RandomStructure
        The whitened columns.
    blocks : list of VarianceBlock
        The diagonal blocks of Λ.
    """

    def __init__(self, random_design: RandomDesign, frame: ModelFrame) -> None:
        groupings = random_design.groupings
        for grouping in groupings:
            check_level_count(grouping, frame.row_count, has_residual_variance=False)
        rows = random_design.evaluate_frame(frame)
        codes, columns = zip(*rows, strict=True)
        nested = list(find_largest_chain(groupings, find_parent_codes(groupings, rows)))
        self._order = nested + [index for index in range(len(groupings)) if index not in nested]
        self.groupings = [groupings[index] for index in self._order]
        check_crossed_size(self.groupings[len(nested) :])
        self._transforms, whitened = [], []
        for index in self._order:
            r = compute_r_factor(columns[index].T / math.sqrt(frame.row_count))
            check_column_rank(groupings[index], r)
            transform = compute_whitening(r, groupings[index].block_sizes).block_transform
            self._transforms.append(transform)
            # BLAS may round equal rows differently, which would split the units.
            whitened.append(np.einsum("ji,jn->in", transform, columns[index]))
        self.structure = RandomStructure([codes[i] for i in self._order], whitened, len(nested))
        sizes, level_counts = zip(
            *((size, group.level_count) for group in self.groupings for size in group.block_sizes),
            strict=True,
        )
        self.blocks = list(map(VarianceBlock, list_block_slices(sizes), level_counts, strict=True))
        if len(self.structure.columns) > 1:
            self._check_identifiability()

    def _check_identifiability(self) -> None:
        """Raise DataError if different covariances Psi give the same matrix Z Psi Z'.

        That matrix is linear in Psi, and its quadratic forms in random vectors have the same rank.
        """
        structure, rng = self.structure, np.random.default_rng(0)
        indices = [list_parameter_indices(grouping.block_sizes) for grouping in self.groupings]
        owners = np.repeat(np.arange(len(indices)), [len(rows) for rows, _ in indices])
        forms = np.empty((len(owners) + _EXTRA_PROBE_COUNT, len(owners)))
        for row in forms:
            probe = rng.random(structure.columns.shape[1]) - 0.5
            sums = structure.scatter_sums(structure.columns * probe)
            for position, entries in enumerate(indices):
                values = sums[structure.effect_slices[position]].reshape(structure.shapes[position])
                row[owners == position] = (values @ values.T)[entries]
        _, singular_values, directions = np.linalg.svd(forms)
        if singular_values[-1] < RANK_TOLERANCE * singular_values[0]:
            positions = np.unique(owners[np.abs(directions[-1]) > _MIN_LOADING])
            raise create_flat_likelihood_error(self.groupings[position] for position in positions)

    def compute_estimates(self, evaluation: Evaluation) -> tuple[GroupingEstimates, ...]:
        """Return the estimates at `evaluation` for each grouping, in formula order."""
        structure, estimates = self.structure, {}
        column_slices = list_block_slices([q for q, _ in structure.shapes])
        for position, grouping in enumerate(self.groupings):
            columns = column_slices[position]
            whitened_factor = evaluation.parameters.factor[columns, columns]
            factor = self._transforms[position] @ whitened_factor
            modes = evaluation.modes[structure.effect_slices[position]].reshape(len(factor), -1)
            variances = np.empty(modes.shape)
            for contrast, output in zip(factor, variances, strict=True):
                vectors = np.zeros(structure.columns.shape)
                vectors[columns] = contrast[:, None]
                products = evaluation.precision.multiply_local_inverse(vectors)
                output[structure.unit_codes[position]] = contrast @ products[columns]
            scales = compute_principal_axes(whitened_factor, grouping.block_sizes).scales
            scales[scales <= _SINGULAR_VALUE_ROUNDING * scales.max()] = 0.0
            estimates[self._order[position]] = GroupingEstimates(
                covariance=factor @ factor.T,
                conditional_modes=(factor @ modes).T + 0.0,
                conditional_sds=np.sqrt(variances).T,
                boundary_descriptions=describe_boundary(
                    scales, grouping.block_sizes, grouping.column_names
                ),
            )
        return tuple(estimates[index] for index in sorted(estimates))
