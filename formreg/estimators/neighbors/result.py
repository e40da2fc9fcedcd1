"""k-nearest-neighbours regression."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError, check_count
from formreg.estimators.tuning.folds import FoldOptions
from formreg.estimators.tuning.result import TunedResult, ValidationCurve, require_terms
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.linalg.rank import STORAGE_TOLERANCE
from formreg.parallel import get_worker_count, map_in_threads, split_rows
from formreg.serialization import schema
lazy from formreg.numerics.solvers.neighbor_values import NeighborIndex
lazy from formreg.progress import ProgressBar
lazy from formreg.serialization.values import encode_value

# Tuning evaluates every k up to this value.
_MAX_TUNED_K = 100
# Query coordinates are clipped at this multiple of the largest scaled column norm. From much
# farther away, rounding would make all the training rows equidistant.
_MAX_COORDINATE_RATIO = 1e6
# Limits on the size of a block of rows, which bound the memory of each thread.
_BLOCK_CELL_COUNT = 200_000
_MAX_BLOCK_QUERY_COUNT = 2048
# Search in threads when query_count * row_count * column_count exceeds this.
_MIN_THREADED_COST = 3_000_000


def _build_points(spec: DesignSpec, frame: ModelFrame) -> Array:
    """Build the design matrix of `frame` without the intercept column."""
    return DesignMatrix.build_transposed(spec, frame)[int(spec.formula.rhs.intercept) :].T


def _map_point_blocks[Result](function: Callable[[slice], Result], points: Array) -> list[Result]:
    """Apply `function` to slices that cover the rows of `points`, in threads."""
    blocks = split_rows(len(points), _BLOCK_CELL_COUNT // points.shape[1] + 1)
    return map_in_threads(function, blocks, is_large=len(blocks) > 1)


def _get_offset(frame: ModelFrame) -> Array | float:
    """Return the offset of the used rows of `frame`, or 0 if there is none."""
    return 0.0 if frame.offset is None else frame.offset[frame.get_row_indexer()]


class _ColumnScaling(NamedTuple):
    """Each column's center and scale, and the largest norm of a centered and scaled column."""

    centers: Array
    scales: Array
    max_norm: float


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training rows of a nearest-neighbours model.

    `points` has shape (row_count, column_count). `targets` is the response minus any offset.
    """

    points: Array
    targets: Array
    weights: Array
    standardize: bool

    def select_rows(self, rows: Array) -> TrainingSet:
        """Return the training set restricted to the mask or indices `rows`."""
        return TrainingSet(
            self.points[rows], self.targets[rows], self.weights[rows], self.standardize
        )

    @cached_property
    def _scaling(self) -> _ColumnScaling:
        """The column scaling. A constant column gets an infinite scale, so distances ignore it."""
        points, centers = self.points, self.points.mean(axis=0)
        tolerances = STORAGE_TOLERANCE * abs(points[0])

        def summarize_block(rows: slice) -> tuple[Array, Array]:
            varies = (abs(points[rows] - points[0]) > tolerances).any(axis=0)
            return compute_norms(points[rows] - centers), varies

        block_norms, block_varies = zip(*_map_point_blocks(summarize_block, points), strict=True)
        norms = compute_norms(np.array(block_norms))
        scales = np.where(np.any(block_varies, axis=0), norms if self.standardize else 1.0, np.inf)
        return _ColumnScaling(centers, scales, float((norms / scales).max()))

    def _scale_points(self, points: Array) -> Array:
        """Return `points`, centered and scaled as the training columns are."""
        centers, scales, _ = self._scaling
        scaled = np.empty(points.shape)
        _map_point_blocks(
            lambda rows: np.divide(points[rows] - centers, scales, out=scaled[rows]), points
        )
        return scaled

    @cached_property
    def _index(self) -> NeighborIndex:
        """The search index, which holds each row's weighted target and weight."""
        values = np.array([self.weights * self.targets, self.weights])
        scaled_centers = self._scaling.centers / self._scaling.scales
        return NeighborIndex(self._scale_points(self.points), values, scaled_centers)

    def map_neighbor_blocks(
        self, queries: Array, k: int, function: Callable[[slice, Array, Array], Array]
    ) -> list[Array]:
        """Apply `function` to the `k` nearest neighbours of each block of `queries`.

        `function` receives the block's slice, then the neighbours' weighted targets and weights,
        each of shape (block_size, k) with the nearest first.
        """
        index, limit = self._index, _MAX_COORDINATE_RATIO * self._scaling.max_norm

        def process_block(rows: slice) -> Array:
            scaled = self._scale_points(queries[rows]).clip(-limit, limit)
            return function(rows, *index.find_neighbor_values(scaled, k))

        if len(queries) * self.points.size <= _MIN_THREADED_COST:
            return [process_block(slice(0, len(queries)))]
        block_size = min(_BLOCK_CELL_COUNT // k, len(queries) // get_worker_count()) + 1
        blocks = split_rows(len(queries), min(block_size, _MAX_BLOCK_QUERY_COUNT))
        return map_in_threads(process_block, blocks)


@dataclass(frozen=True, eq=False)
class NeighborsResult(TunedResult):
    """A nearest-neighbours fit with k equal to `parameter_value`.

    `saved_deviance` is set only on a loaded model. Otherwise the deviance is computed on first use,
    because it costs as much as predicting every row.
    """

    estimator_name = "knn"

    training_set: TrainingSet
    saved_deviance: float | None = None

    @property
    def parameter_title(self) -> str:
        """The tuning parameter's name in tables and plots."""
        return "k"

    def _predict_points(self, points: Array) -> Array:
        """Return the weighted mean target of the k nearest neighbours of each row of `points`."""

        def compute_means(rows: slice, weighted_targets: Array, weights: Array) -> Array:
            return np.asarray(weighted_targets.sum(axis=1) / weights.sum(axis=1))

        k = int(self.parameter_value)
        return np.concatenate(self.training_set.map_neighbor_blocks(points, k, compute_means))

    def predict_link(self, frame: ModelFrame) -> Array:
        """Return the prediction, including any offset, for the used rows of `frame`."""
        return self._predict_points(_build_points(self.spec, frame)) + _get_offset(frame)

    def predict_from_design(self, design: Array) -> Array:
        """Return the prediction, without offsets, for `design` (row_count, column_count)."""
        return self._predict_points(design[:, int(self.spec.formula.rhs.intercept) :])

    @cached_property
    def _fitted_values(self) -> Array:
        """The predictions for the training rows."""
        return self.predict_link(self.get_frame())

    def compute_link_values(self) -> Array:
        """Return a copy of the cached predictions for the training rows."""
        return self._fitted_values.copy()

    @property
    def deviance(self) -> float:
        """The weighted RSS on the training rows."""
        if self.saved_deviance is not None:
            return self.saved_deviance
        _, _, deviances = self.compute_losses(self.get_frame(), self._fitted_values)
        return float(deviances.sum())

    def iter_summary_notes(self) -> Iterator[str]:
        """Yield the caveats about the training error and the stored rows."""
        yield "Each row is its own neighbour, so the training error is optimistic."
        yield "This model stores its training rows, and so does a saved copy."

    def serialize(self) -> dict[str, object]:
        """Return the fields of `schema.KnnFit`."""
        training_rows = schema.TrainingRows(
            points=encode_value(self.training_set.points),
            targets=encode_value(self.training_set.targets),
            weights=encode_value(self.training_set.weights),
        )
        return super().serialize() | {"training_rows": training_rows}


def fit_neighbors(
    spec: DesignSpec, sample: Sample, k: int | Literal["cv"], folds: FoldOptions, standardize: bool
) -> NeighborsResult:
    """Fit a regression on `k` nearest neighbours, or tune `k` on `folds`."""
    if not (isinstance(k, str) and k == "cv"):
        check_count("k, unless 'cv',", k, 1)
    require_terms(spec)
    frame = sample.require_frame("knn")
    rows = frame.get_row_indexer()
    weights = np.ones(frame.row_count) if frame.weights is None else frame.weights[rows].copy()
    targets = frame.response[rows] - _get_offset(frame)
    training_set = TrainingSet(_build_points(spec, frame), targets, weights, standardize)
    curve = None
    if isinstance(k, str):
        curve = _cross_validate_k(training_set, folds.create_splitter(sample).assign_folds(frame))
        k = int(curve.parameter_values[curve.selected_index])
    elif k > frame.row_count:
        raise OptionError(f"k={k:,}, but there are only {frame.row_count:,} rows.")
    return NeighborsResult(
        **TunedResult.get_base_fields(spec, sample),
        parameter_value=int(k),
        validation_curve=curve,
        training_set=training_set,
    )


def _cross_validate_k(training_set: TrainingSet, folds: Array) -> ValidationCurve:
    """Compute the validation curve over decreasing k, given the fold index of each row."""
    fold_sizes = np.bincount(folds)
    max_k = min(len(folds) - int(fold_sizes.max()), _MAX_TUNED_K)

    def compute_fold_rss(fold: int) -> Array:
        """Compute the held-out RSS of `fold` for each k from 1 to `max_k`."""
        held_out = training_set.select_rows(folds == fold)

        def compute_block_rss(rows: slice, weighted_targets: Array, weights: Array) -> Array:
            errors = weighted_targets.cumsum(axis=1) / weights.cumsum(axis=1)
            errors -= held_out.targets[rows, None]
            return np.asarray(held_out.weights[rows] @ np.square(errors))

        progress.add_progress()
        training = training_set.select_rows(folds != fold)
        block_rss = training.map_neighbor_blocks(held_out.points, max_k, compute_block_rss)
        return np.asarray(np.sum(block_rss, axis=0))

    with ProgressBar("folds", len(fold_sizes)) as progress:
        losses = np.array([compute_fold_rss(fold)[::-1] for fold in range(len(fold_sizes))])
    fold_weights = np.bincount(folds, training_set.weights)
    return ValidationCurve.build_from_losses(np.arange(max_k, 0, -1), losses, fold_weights, "min")
