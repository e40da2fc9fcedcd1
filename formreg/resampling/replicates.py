"""The loop that fits a procedure to each sample, and counts the failures."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any, Protocol

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.errors import FormregError, collect_warnings
from formreg.estimators.resampling import BatchRefitter
from formreg.numerics.arrays import Array
from formreg.parallel import serial_blas
from formreg.progress import ProgressBar
from formreg.resampling.cases import RowResampler
from formreg.resampling.procedure import FittingProcedure

# A batch of samples has about this many rows in total. Smaller matrix products are less efficient.
_BATCH_ROW_COUNT = 1_000_000
# Limits the memory of the information matrices of a batch.
_BATCH_MATRIX_CELL_COUNT = 2_000_000
# The jackknife omits at most this many groups in turn. The error that grouping adds to the
# acceleration has a standard deviation of about 0.65 over this count.
_MAX_JACKKNIFE_COUNT = 200
_MAX_BATCH_JACKKNIFE_COUNT = 1000


class Resampler[Draws](Protocol):
    """A scheme that draws bootstrap samples. A draw determines one sample."""

    @property
    def description(self) -> str:
        """A phrase that says what is resampled."""

    def draw_batch(self, generator: np.random.Generator, count: int) -> Draws:
        """Return a sequence of `count` draws."""

    def fit_batch(self, refitter: BatchRefitter, draws: Draws) -> Array:
        """Return the coefficients that `refitter` finds for `draws`."""

    def build_frame(self, draw: Any) -> ModelFrame:
        """Return the model frame of the sample `draw`."""


@dataclass(frozen=True, eq=False)
class Replicates:
    """The fits that succeeded, whose positions among all the samples are `indices`.

    `values` and `is_selected` have a row of `ReplicateEstimates` for each. `failure_counts` counts
    the other fits by reason, and `warning_counts` the fits that issued each warning.
    """

    indices: Array
    values: Array
    is_selected: Array
    failure_counts: Counter[str]
    warning_counts: Counter[str]


def fit_replicates(
    procedure: FittingProcedure,
    resampler: Resampler[Any],
    refitter: BatchRefitter | None,
    count: int,
    seed: int,
) -> Replicates:
    """Fit `procedure` to `count` samples of `resampler`, in batches if there is a `refitter`."""
    generator, batch_size = np.random.default_rng(seed), _get_batch_size(procedure, refitter)
    batches = (
        resampler.draw_batch(generator, min(batch_size, count - start))
        for start in range(0, count, batch_size)
    )
    return _fit_batches(procedure, resampler, refitter, batches, count)


def estimate_acceleration(
    procedure: FittingProcedure,
    resampler: RowResampler,
    refitter: BatchRefitter | None,
    tolerances: Array,
) -> Array:
    """Return the BCa acceleration of each estimate: a sixth of its influence values' skewness.

    The influence values come from a jackknife with a bounded number of fits. If all those of an
    estimate are within its entry of `tolerances`, they are rounding error, and the result is 0.
    """
    max_count = _MAX_JACKKNIFE_COUNT if refitter is None else _MAX_BATCH_JACKKNIFE_COUNT
    all_weights: list[float] = []

    def iter_draws() -> Iterator[Array]:
        for draw, weight in resampler.iter_jackknife_draws(max_count):
            all_weights.append(weight)
            yield draw

    batches = batched(iter_draws(), _get_batch_size(procedure, refitter), strict=False)
    jackknife = _fit_batches(procedure, resampler, refitter, batches, None)
    weights = np.array(all_weights)[jackknife.indices]
    with np.errstate(invalid="ignore", divide="ignore"):
        influence = weights @ jackknife.values / weights.sum() - jackknife.values
        magnitudes = np.abs(influence).max(axis=0, initial=0.0)
        influence /= np.where(magnitudes > tolerances, magnitudes, np.nan)
        skewness = weights @ influence**3 / (weights @ influence**2) ** 1.5
    return np.asarray(np.nan_to_num(skewness) / 6)


def _get_batch_size(procedure: FittingProcedure, refitter: BatchRefitter | None) -> int:
    """Return the number of samples to draw at a time."""
    if refitter is None:
        return 1
    matrix_limit = _BATCH_MATRIX_CELL_COUNT // (procedure.scope.column_count + 1) ** 2
    return max(min(_BATCH_ROW_COUNT // procedure.frame.row_count, matrix_limit), 1)


def _fit_batches(
    procedure: FittingProcedure,
    resampler: Resampler[Any],
    refitter: BatchRefitter | None,
    batches: Iterable[Any],
    total: int | None,
) -> Replicates:
    """Fit each draw of `batches`. `total` is their number, if it is known."""
    original = procedure.original_estimates
    is_estimable = ~np.isnan(original.values)
    outputs: list[tuple[Array, Array, Array]] = []
    failure_counts: Counter[str] = Counter()
    warning_counts: Counter[str] = Counter()
    with (
        ProgressBar("bootstrap", total) as progress,
        serial_blas,
        collect_warnings() as messages,
    ):
        for draws in batches:
            if refitter is None:
                values = np.empty((len(draws), len(original.values)))
                is_fitted = np.zeros(len(draws), dtype=bool)
            else:
                values = resampler.fit_batch(refitter, draws)
                is_fitted = np.isfinite(values[:, is_estimable]).all(axis=1)
            is_selected = np.zeros((len(draws), len(original.is_selected)), dtype=bool)
            for index in np.flatnonzero(~is_fitted).tolist():
                messages.clear()
                try:
                    frame = resampler.build_frame(draws[index])
                    values[index], is_selected[index] = procedure.fit_frame(frame)
                except FormregError as error:
                    failure_counts[_get_first_sentence(error)] += 1
                else:
                    is_fitted[index] = True
                    warning_counts.update(dict.fromkeys(map(_get_first_sentence, messages), 1))
            outputs.append((is_fitted, values[is_fitted], is_selected[is_fitted]))
            progress.add_progress(len(draws))
    is_fitted, values, is_selected = map(np.concatenate, zip(*outputs, strict=True))
    return Replicates(
        np.flatnonzero(is_fitted), values, is_selected, failure_counts, warning_counts
    )


def _get_first_sentence(message: object) -> str:
    """Return the cause that an error or warning states, without its remedy."""
    return str(message).partition("\n")[0].partition(". ")[0].removesuffix(".")
