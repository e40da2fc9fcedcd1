"""R factors of cross-validation folds, from which least-squares fits are trained and scored."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.r_factors import compute_frame_r_factor
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import map_in_threads

# Factorize the folds in threads when a chunk's design matrix has more cells than this.
_MIN_THREADED_CELL_COUNT = 300_000
# Reading one value or factor code costs about as much as this many multiplications in a merge.
_READ_COST = 150


def compute_fold_r_factors(
    spec: DesignSpec,
    sample: Sample,
    splitter: FoldSplitter,
    split_frame: Callable[[ModelFrame], list[ModelFrame]] | None = None,
) -> list[RFactor]:
    """Compute the R factor of [X y] for each fold's held-out rows, with one common shift.

    `split_frame` replaces `splitter.split_frame`, for a caller that excludes some rows.
    """
    split_frame = split_frame or splitter.split_frame

    def factorize_folds(frame: ModelFrame) -> list[RFactor]:
        is_large = frame.row_count * spec.column_count > _MIN_THREADED_CELL_COUNT
        return map_in_threads(partial(compute_frame_r_factor, spec), split_frame(frame), is_large)

    merge = partial(merge_by_fold, RFactor.merge_factor)
    r_factors = sample.map_reduce(factorize_folds, merge, splitter.column_names)
    return [r_factor.apply_shift(r_factors[0].shift) for r_factor in r_factors]


def merge_by_fold[Part](
    merge: Callable[[Part, Part], Part], first: list[Part], second: list[Part]
) -> list[Part]:
    """Apply `merge` to two lists that each have one entry per fold."""
    return list(map(merge, first, second, strict=True))


def should_refactorize_folds(spec: DesignSpec, sample: Sample) -> bool:
    """Return whether factorizing each training set costs less than merging the folds' R factors.

    That is the case for an in-memory `sample` whose factors have many levels.
    """
    storage = spec.column_layout.coded_storage
    if not (sample.is_in_memory and storage.indicator_terms):
        return False
    reads_per_row = len(storage.dense_columns) + 3 * len(storage.indicator_terms)
    read_cost = _READ_COST * sample.metadata.row_counts.used_count * reads_per_row
    return read_cost < spec.column_count**3


def compute_training_r_factor(
    spec: DesignSpec, frame: ModelFrame, splitter: FoldSplitter, fold: int
) -> RFactor:
    """Compute the R factor of [X y] from the rows of `frame` that are outside `fold`."""
    return compute_frame_r_factor(spec, splitter.select_training_rows(fold, frame))


def merge_training_sets[Part](
    folds: Sequence[Part], merge: Callable[[Part, Part], Part]
) -> list[Part]:
    """Return, for each fold, the `merge` of all the other `folds`.

    Prefix and suffix merges keep the cost linear in the number of folds.
    """
    prefixes = list(accumulate(folds[:-1], merge))
    suffixes = list(accumulate(folds[:0:-1], merge))[::-1]
    interior = map(merge, prefixes, suffixes[1:], strict=False)
    return [suffixes[0], *interior, prefixes[-1]]


def merge_training_r_factors(fold_factors: Sequence[RFactor]) -> list[RFactor]:
    """Return, for each fold, the R factor of all the other `fold_factors`."""
    return merge_training_sets(fold_factors, RFactor.merge_factor)


def iter_training_r_factors(
    spec: DesignSpec, sample: Sample, frame: ModelFrame, splitter: FoldSplitter
) -> Iterable[RFactor]:
    """Return each fold's training R factor for `frame`, the rows of an in-memory `sample`."""
    if should_refactorize_folds(spec, sample):
        folds = range(splitter.fold_count)
        return (compute_training_r_factor(spec, frame, splitter, fold) for fold in folds)
    return merge_training_r_factors(compute_fold_r_factors(spec, sample, splitter))


def compute_rss(
    r_factor: RFactor, columns: Array | slice, response_index: int, coefficients: Array
) -> Array:
    """Compute the residual sum of squares of `coefficients` on the rows that `r_factor` holds.

    `coefficients` has shape (..., len(columns)), and the result has shape (...).
    """
    residuals = r_factor.r[:, response_index] - coefficients @ r_factor.r[:, columns].T
    return np.asarray(np.vecdot(residuals, residuals))
