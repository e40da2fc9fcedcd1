"""The Gaussian elastic net for a design in which one factor has most of the columns."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.predictor import LinearPredictor
from formreg.design.sample import Sample
from formreg.estimators.regularized.level_statistics import LargeFactor, LevelStatistics
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.tuning.fold_factors import merge_by_fold, merge_training_sets
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.estimators.tuning.result import ValidationCurve
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.standardization import StandardizedProblem
from formreg.numerics.solvers.indicator_elastic_net import IndicatorProblem, IndicatorSolver
from formreg.parallel import map_in_threads, split_rows
from formreg.progress import ProgressBar

# Training sets are solved in batches of about this many cells, which stay in the CPU cache.
_BATCH_CELL_COUNT = 300_000
# A column duplicates an indicator if their squared correlation is within this distance of 1.
_DUPLICATE_TOLERANCE = 1e-13


class TrainingSet:
    """The standardized `problem` for the `statistics` of some rows.

    Its rows are the means of the levels, and then the R factor of the deviations from them.
    `scales`, shape (column_count,), standardizes the design's columns, and is infinite for those
    that are fixed at zero. It is 0 for the indicators of another large factor.
    """

    def __init__(
        self, factor: LargeFactor, statistics: LevelStatistics, options: PenaltyOptions
    ) -> None:
        self._factor, self._l1_ratio = factor, options.l1_ratio
        levels, other_count = factor.levels, len(factor.other_columns)
        rows = np.zeros((factor.level_count + other_count + 1, other_count + 1), order="F")
        rows[: factor.level_count] = np.sqrt(statistics.weights)[:, None] * statistics.means
        rows[factor.level_count :][: len(statistics.within_r)] = statistics.within_r
        r_factor = RFactor(rows, statistics.shift, 1)
        r_factor.check_response_scale(other_count)
        self._other = other = StandardizedProblem(
            [r_factor], other_count, True, options.standardize
        )

        fractions = statistics.weights[levels] / statistics.weights.sum()
        deviations = np.sqrt(fractions * (1 - fractions))
        scales = np.where(deviations > 0, deviations if options.standardize else 1.0, np.inf)
        if options.drops_duplicates:
            other.drop_duplicate_columns()
            self._drop_duplicate_indicators(scales, fractions)
        self.scales = np.zeros(factor.spec.column_count)
        self.scales[factor.other_columns] = other.scales
        self.scales[factor.indicator_columns] = scales
        indicator_values = np.zeros(len(rows))
        indicator_values[levels] = np.sqrt(fractions) / scales
        z = other.z.copy()
        z[0] = r_factor.ones_column / np.sqrt(r_factor.total_weight)
        self.problem = IndicatorProblem(z, other.y, indicator_values)

    def _drop_duplicate_indicators(self, scales: Array, fractions: Array) -> None:
        """Fix at zero the later of each indicator and other column that are equal up to sign.

        `scales`, which is modified, and `fractions` of the total weight belong to the indicators.
        """
        factor, other = self._factor, self._other
        entries, variances = other.z[:, factor.levels], other.compute_variances()
        indices = np.abs(entries).argmax(axis=1)
        for column, index in enumerate(indices.tolist()):
            variance, complement = variances[column], 1 - fractions[index]
            indicator_variance = fractions[index] * complement / scales[index] ** 2
            if (
                entries[column, index] ** 2 > (1 - _DUPLICATE_TOLERANCE) * variance * complement
                and abs(variance - indicator_variance) < _DUPLICATE_TOLERANCE * variance
            ):
                if factor.other_columns[column] < factor.indicator_columns[index]:
                    scales[index] = np.inf
                else:
                    other.z[column], other.scales[column] = 0.0, np.inf

    def complete_path(self, path: Array, penalties: Array) -> tuple[Array, Array]:
        """Return the coefficients of the other columns, and each level's effect, for `path`.

        `path`, shape (len(penalties), k), solves `problem`. The results have the shapes of `path`
        and (len(penalties), level_count), and are in the units of the shifted columns.
        """
        factor = self._factor
        coefficients = self._other.unscale_coefficients(path)
        coefficients[:, 0] += path[:, 0]
        effects = self.problem.solve_indicators(path, penalties, self._l1_ratio)
        level_scales = np.ones(factor.level_count)
        level_scales[factor.levels] = self.scales[factor.indicator_columns]
        return coefficients, effects[:, : factor.level_count] / level_scales

    def compute_design_path(self, path: Array, penalties: Array) -> Array:
        """Return the coefficients, shape (len(penalties), column_count), for `path`."""
        factor, (coefficients, effects) = self._factor, self.complete_path(path, penalties)
        design_path = np.empty((len(path), factor.spec.column_count))
        design_path[:, factor.other_columns] = coefficients
        design_path[:, factor.indicator_columns] = effects[:, factor.levels]
        return design_path


def _compute_rss(statistics: LevelStatistics, coefficients: Array, effects: Array) -> Array:
    """Compute the RSS on the rows of `statistics`, for each solution of `complete_path`."""
    combinations = np.column_stack([-coefficients, np.ones(len(coefficients))])
    within_residuals = combinations @ statistics.within_r.T
    mean_residuals = combinations @ statistics.means.T
    mean_residuals -= effects
    between_sums = np.square(mean_residuals, out=mean_residuals) @ statistics.weights
    return np.asarray(np.vecdot(within_residuals, within_residuals) + between_sums)


class LargeFactorSolver:
    """The elastic net of `factor.spec` on `sample`, with the folds of `splitter` if it is given."""

    def __init__(
        self,
        factor: LargeFactor,
        sample: Sample,
        options: PenaltyOptions,
        splitter: FoldSplitter | None,
    ) -> None:
        def summarize_folds(frame: ModelFrame) -> list[LevelStatistics]:
            frames = splitter.split_frame(frame) if splitter else [frame]
            return map_in_threads(factor.summarize_frame, frames)

        self._factor, self._options = factor, options
        extra_columns = splitter.column_names if splitter else []
        merge = LevelStatistics.merge_statistics
        folds = sample.map_reduce(summarize_folds, partial(merge_by_fold, merge), extra_columns)
        self._folds = [fold.apply_shift(folds[0].shift) for fold in folds]
        self._training_statistics: list[LevelStatistics] = []
        self._statistics = self._folds[0]
        if splitter:
            self._training_statistics = merge_training_sets(self._folds, merge)
            self._statistics = merge(self._statistics, self._training_statistics[0])
        self._full_set = TrainingSet(factor, self._statistics, options)
        self.problem, self.scales = self._full_set.problem, self._full_set.scales
        self._path = np.zeros((0, len(factor.other_columns)))

    def solve_path(self, penalties: Array) -> tuple[Array, ValidationCurve | None]:
        """Return the shifted coefficients at each of `penalties`, and any validation curve."""
        fold_count, options = len(self._training_statistics), self._options

        def solve_batch(folds: Sequence[int]) -> list[Array]:
            """Return each held-out RSS or, after the last fold, the path on all rows."""
            training_sets = [
                TrainingSet(self._factor, self._training_statistics[fold], options)
                if fold < fold_count
                else self._full_set
                for fold in folds
            ]
            solver = IndicatorSolver([each.problem for each in training_sets], options.l1_ratio)
            results = []
            paths = solver.solve_paths(penalties)
            for fold, training_set, path in zip(folds, training_sets, paths, strict=True):
                progress.add_progress()
                if fold == fold_count:
                    results.append(path)
                else:
                    solutions = training_set.complete_path(path, penalties)
                    results.append(_compute_rss(self._folds[fold], *solutions))
            return results

        batch_size = max(_BATCH_CELL_COUNT // self.problem.z.size, 1)
        batches = [range(fold_count + 1)[rows] for rows in split_rows(fold_count + 1, batch_size)]
        with ProgressBar("folds", fold_count + 1) as progress:
            results = map_in_threads(solve_batch, batches)
        *losses, self._path = (result for batch in results for result in batch)
        curve = None
        if losses and isinstance(options.rule, str):
            weights = np.array([fold.weights.sum() for fold in self._folds])
            curve = ValidationCurve.build_from_losses(
                penalties, np.array(losses), weights, options.rule
            )
        return self._full_set.compute_design_path(self._path, penalties), curve

    def build_predictor(self, index: int, penalty: float) -> tuple[LinearPredictor, float]:
        """Return the predictor and the training RSS for row `index` of the last path."""
        solver = IndicatorSolver([self.problem], self._options.l1_ratio)
        path = solver.refine_solution(self._path[index], penalty)[None]
        penalties = np.array([penalty])
        rss = _compute_rss(self._statistics, *self._full_set.complete_path(path, penalties))[0]
        coefficients = self._full_set.compute_design_path(path, penalties)[0]
        spec, shift = self._factor.spec, self._statistics.shift
        design_shift = np.zeros(spec.column_count)
        design_shift[self._factor.other_columns] = shift[:-1]
        return LinearPredictor(spec, design_shift, coefficients, float(shift[-1])), float(rss)
