"""Standardized least-squares problems for regularized fits, on all rows and by training fold."""

from collections.abc import Callable

import numpy as np

from formreg.design.predictor import LinearPredictor
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.r_factors import compute_sample_r_factor
from formreg.estimators.tuning.fold_factors import (
    compute_fold_r_factors,
    compute_rss,
    compute_training_r_factor,
    should_refactorize_folds,
)
from formreg.estimators.tuning.folds import FoldOptions
from formreg.estimators.tuning.result import SelectionRule, ValidationCurve, require_terms
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.standardization import StandardizedProblem
from formreg.parallel import map_in_threads
from formreg.progress import ProgressBar

# Solve the folds in threads only above this problem size, where the time is spent in BLAS, which
# releases the GIL.
_MIN_THREADED_CELL_COUNT = 1_500_000


def prepare_r_factor(spec: DesignSpec, r_factor: RFactor) -> RFactor:
    """Return `r_factor` as `StandardizedProblem` needs it: unshifted if there is no intercept."""
    return r_factor if spec.formula.rhs.intercept else r_factor.remove_shift_and_append_ones()


class RegularizedLeastSquares:
    """The rows of `sample` as one R factor per fold, or as a single one if `folds` is None.

    `full_problem` is the standardized problem on all the rows. `standardize` is its `scales`.
    With `drops_duplicates`, a column that duplicates an earlier one is fixed at zero.
    """

    def __init__(
        self,
        spec: DesignSpec,
        sample: Sample,
        folds: FoldOptions | None,
        standardize: bool | Array,
        drops_duplicates: bool = False,
    ) -> None:
        require_terms(spec)
        self._spec, self._sample = spec, sample
        self._standardize, self._drops_duplicates = standardize, drops_duplicates
        self._splitter = folds.create_splitter(sample) if folds else None
        if self._splitter:
            r_factors = compute_fold_r_factors(spec, sample, self._splitter)
        else:
            r_factors = [compute_sample_r_factor(spec, sample)]
        self.fold_factors = [prepare_r_factor(spec, r_factor) for r_factor in r_factors]
        self._shift = r_factors[0].shift
        r_factors[0].check_response_scale(spec.column_count)
        # No row is in a fold with this index.
        self.full_problem = self._build_training_problem(len(r_factors))

    def _build_training_problem(self, fold: int) -> StandardizedProblem:
        """Build the standardized problem on the rows outside `fold`."""
        spec = self._spec
        if self._splitter and should_refactorize_folds(spec, self._sample):
            frame = self._sample.require_frame("")
            r_factor = compute_training_r_factor(spec, frame, self._splitter, fold)
            r_factors = [prepare_r_factor(spec, r_factor.apply_shift(self._shift))]
        else:
            r_factors = [*self.fold_factors[:fold], *self.fold_factors[fold + 1 :]]
        problem = StandardizedProblem(
            r_factors, spec.column_count, spec.formula.rhs.intercept, self._standardize
        )
        if self._drops_duplicates:
            problem.drop_duplicate_columns()
        return problem

    def _compute_fold_rss(self, fold: int, shifted_coefficients: Array) -> Array:
        """Compute the RSS on the rows of `fold`, for coefficients of shape (..., column_count)."""
        column_count = self._spec.column_count
        r_factor = self.fold_factors[fold]
        return compute_rss(r_factor, slice(column_count), column_count, shifted_coefficients)

    def cross_validate_path(
        self,
        parameter_values: Array,
        solve_path: Callable[[StandardizedProblem], Array],
        rule: SelectionRule,
        full_path: Array | None = None,
    ) -> tuple[ValidationCurve, Array]:
        """Return the validation curve of `solve_path`, and its solution for all the rows.

        `solve_path` returns standardized coefficients of shape (len(parameter_values),
        column_count). Each training set is standardized separately. `full_path` is the solution
        for all the rows, if the caller has it.
        """
        fold_count = len(self.fold_factors)

        def solve_fold(fold: int) -> Array:
            """Return the held-out RSS of `fold` or, after the last fold, the path on all rows."""
            progress.add_progress()
            if fold == fold_count:
                return solve_path(self.full_problem) if full_path is None else full_path
            problem = self._build_training_problem(fold)
            return self._compute_fold_rss(fold, problem.unscale_coefficients(solve_path(problem)))

        is_large = self.full_problem.z.size > _MIN_THREADED_CELL_COUNT
        with ProgressBar("folds", fold_count + 1) as progress:
            *losses, solutions = map_in_threads(solve_fold, range(fold_count + 1), is_large)
        weights = np.array([r_factor.total_weight for r_factor in self.fold_factors])
        curve = ValidationCurve.build_from_losses(parameter_values, np.array(losses), weights, rule)
        return curve, solutions

    def build_predictor(self, standardized_coefficients: Array) -> tuple[LinearPredictor, float]:
        """Return the predictor for a solution of `full_problem`, and its training RSS."""
        coefficients = self.full_problem.unscale_coefficients(standardized_coefficients)
        folds = range(len(self.fold_factors))
        rss = sum(float(self._compute_fold_rss(fold, coefficients)) for fold in folds)
        shift, response_index = self.fold_factors[0].shift, self._spec.column_count
        predictor = LinearPredictor(
            self._spec, shift[:response_index], coefficients, float(shift[response_index])
        )
        return predictor, rss
