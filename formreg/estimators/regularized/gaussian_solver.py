"""The Gaussian elastic net from the R factors of a design, and the choice of a solver."""

from functools import partial

import numpy as np

from formreg import limits
from formreg.design.predictor import LinearPredictor
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.regularized.large_factor import LargeFactorSolver
from formreg.estimators.regularized.least_squares import RegularizedLeastSquares
from formreg.estimators.regularized.level_statistics import LargeFactor
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.tuning.folds import FoldOptions
from formreg.estimators.tuning.result import ValidationCurve
from formreg.numerics.arrays import Array
from formreg.numerics.solvers.elastic_net import refine_coefficients, solve_elastic_net_path

# The statistics of the folds, their prefix and suffix merges, and the training sets coexist.
_STATISTICS_COPY_COUNT = 4


class RFactorSolver:
    """The elastic net of `spec` on `sample`, which is cross-validated unless `folds` is None."""

    def __init__(
        self, spec: DesignSpec, sample: Sample, options: PenaltyOptions, folds: FoldOptions | None
    ) -> None:
        self._l1_ratio, self._rule = options.l1_ratio, options.rule if folds else None
        self._least_squares = RegularizedLeastSquares(
            spec, sample, folds, options.standardize, options.drops_duplicates
        )
        self.problem = self._least_squares.full_problem
        self.scales = self.problem.scales
        self._path = np.zeros((0, spec.column_count))

    def solve_path(self, penalties: Array) -> tuple[Array, ValidationCurve | None]:
        """Return the shifted coefficients at each of `penalties`, and any validation curve."""
        solve = partial(solve_elastic_net_path, penalties=penalties, l1_ratio=self._l1_ratio)
        curve = None
        if isinstance(self._rule, str):
            curve, self._path = self._least_squares.cross_validate_path(
                penalties, solve, self._rule
            )
        else:
            self._path = solve(self.problem)
        return self.problem.unscale_coefficients(self._path), curve

    def build_predictor(self, index: int, penalty: float) -> tuple[LinearPredictor, float]:
        """Return the predictor and the training RSS for row `index` of the last path."""
        solution = refine_coefficients(self.problem, self._path[index], penalty, self._l1_ratio)
        return self._least_squares.build_predictor(solution)


def create_gaussian_solver(
    spec: DesignSpec, sample: Sample, options: PenaltyOptions, folds: FoldOptions | None
) -> RFactorSolver | LargeFactorSolver:
    """Return the solver that suits `spec`. Without `folds`, it does not cross-validate."""
    # At a penalty of zero, the minimum-norm solution needs the spectrum of the whole design.
    if not options.includes_zero and (factor := LargeFactor.find_in_design(spec)):
        splitter = folds.create_splitter(sample) if folds else None
        copy_count = _STATISTICS_COPY_COUNT * (splitter.fold_count if splitter else 1)
        if copy_count * factor.cell_count <= limits.MAX_R_FACTOR_CELLS:
            return LargeFactorSolver(factor, sample, options, splitter)
    spec.check_column_limit(sample)
    return RFactorSolver(spec, sample, options, folds)
