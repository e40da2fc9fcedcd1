"""The group-lasso path of a formula's terms, on all rows and by training fold."""

from dataclasses import dataclass

import numpy as np

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.regularized.result import CoefficientPath
from formreg.estimators.tuning.folds import FoldOptions
from formreg.numerics.arrays import Array
lazy from formreg.estimators.group_lasso.basis import TermBasis
lazy from formreg.estimators.regularized.least_squares import RegularizedLeastSquares
lazy from formreg.numerics.linalg.standardization import StandardizedProblem
lazy from formreg.numerics.solvers.group_lasso import solve_group_lasso_path


@dataclass(frozen=True, eq=False)
class TermPath(CoefficientPath):
    """A path with `term_norms`, the norm of each term's orthonormal coefficients.

    `term_norms` has shape (len(penalties), term_count).
    """

    term_norms: Array


class GroupLassoSolver:
    """The problem of `spec` on `sample`, which is split into `folds` unless that is None.

    `margin_indices` lists each term's margins.
    """

    def __init__(
        self,
        spec: DesignSpec,
        sample: Sample,
        margin_indices: list[list[int]],
        folds: FoldOptions | None,
    ) -> None:
        self._term_count = len(spec.terms)
        unit_scales = np.ones(spec.column_count)
        self.least_squares = RegularizedLeastSquares(spec, sample, folds, unit_scales)
        self.basis = TermBasis(spec, margin_indices, self.least_squares.fold_factors)
        self.full_design = self.basis.orthonormalize_problem(self.least_squares.full_problem)

    def solve_training_path(self, centered: StandardizedProblem, penalties: Array) -> Array:
        """Return the slopes, shape (len(penalties), column_count), for one training set."""
        design = self.basis.orthonormalize_problem(centered)
        return design.map_to_design(solve_group_lasso_path(design.problem, penalties))

    def solve_full_path(self, penalties: Array) -> TermPath:
        """Return the path on all rows."""
        design = self.full_design
        solutions = solve_group_lasso_path(design.problem, penalties)
        term_norms = np.zeros((len(penalties), self._term_count))
        term_norms[:, design.term_indices] = design.problem.groups.compute_norms(solutions.T).T
        slopes = design.map_to_design(solutions)
        coefficients = self.least_squares.full_problem.unscale_coefficients(slopes)
        return TermPath(penalties, coefficients, term_norms)
