"""The case bootstrap: samples of rows, clusters, blocks of rows, or counted observations.

A *draw* is the array that determines one sample. Draws are taken in order from one generator, so
they do not depend on how many are taken at a time.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.errors import format_count
from formreg.estimators.resampling import BatchRefitter
from formreg.estimators.strata.partitions import Partition
from formreg.numerics.arrays import Array
from formreg.resampling.frames import copy_frame_rows
from formreg.resampling.units import SamplingUnits


class RowResampler:
    """Draws the rows of `frame` with replacement. A draw has the indices of the drawn units."""

    def __init__(self, frame: ModelFrame) -> None:
        self._frame = frame
        self._unit_count = frame.row_count

    @property
    def description(self) -> str:
        """A phrase that says what is resampled."""
        return f"resampling {format_count(self._unit_count, 'row')}"

    def draw_batch(self, generator: np.random.Generator, count: int) -> Array:
        """Return `count` draws, as the rows of an array."""
        return generator.integers(self._unit_count, size=(count, self._unit_count))

    def fit_batch(self, refitter: BatchRefitter, draws: Array) -> Array:
        """Return the coefficients that `refitter` finds for `draws`."""
        counts = np.empty((len(draws), self._unit_count))
        for unit_counts, draw in zip(counts, draws, strict=True):
            unit_counts[:] = np.bincount(draw, minlength=self._unit_count)
        return refitter.fit_counts(counts)

    def build_frame(self, draw: Array) -> ModelFrame:
        """Return the model frame of the sample `draw`."""
        return copy_frame_rows(self._frame, draw)

    def iter_jackknife_draws(self, max_count: int) -> Iterator[tuple[Array, float]]:
        """Yield at most `max_count` draws that each omit some units, with the weight of each.

        Every unit is omitted once: alone if possible, and otherwise in a random group.
        """
        ranks = np.random.default_rng(0).permutation(self._unit_count)
        groups = ranks % max_count
        for group in range(min(max_count, self._unit_count)):
            yield np.flatnonzero(groups != group), 1.0


class BlockResampler(RowResampler):
    """Draws blocks of `block_length` consecutive rows, which wrap around at the last row."""

    def __init__(self, frame: ModelFrame, block_length: int) -> None:
        super().__init__(frame)
        self._block_length = block_length

    @property
    def description(self) -> str:
        """A phrase that says what is resampled."""
        return f"{super().description} in circular blocks of {self._block_length:,}"

    def draw_batch(self, generator: np.random.Generator, count: int) -> Array:
        """Return `count` draws, as the rows of an array."""
        row_count = self._unit_count
        starts = generator.integers(row_count, size=(count, -(-row_count // self._block_length), 1))
        rows = (starts + np.arange(self._block_length)).reshape(count, -1)
        return np.asarray(rows[:, :row_count] % row_count)

    def iter_jackknife_draws(self, max_count: int) -> Iterator[tuple[Array, float]]:
        """Yield draws that each omit one run of rows, which is at least a block long."""
        group_count = max(min(max_count, self._unit_count // self._block_length), 2)
        groups = np.arange(self._unit_count) * group_count // self._unit_count
        for group in range(group_count):
            yield np.flatnonzero(groups != group), 1.0


class ClusterResampler(RowResampler):
    """Draws whole `clusters`. A cluster that is drawn twice becomes two clusters."""

    def __init__(self, frame: ModelFrame, units: SamplingUnits, clusters: Partition) -> None:
        super().__init__(frame)
        self._units = units
        self._unit_count = clusters.unit_count
        self._sizes = clusters.sizes
        self._starts = np.cumsum(clusters.sizes) - clusters.sizes
        self._rows_by_cluster = np.argsort(clusters.codes, kind="stable")

    @property
    def description(self) -> str:
        """A phrase that says what is resampled."""
        return f"resampling {self._unit_count:,} clusters of {self._units.cluster_label}"

    def build_frame(self, draw: Array) -> ModelFrame:
        """Return the model frame of the sample `draw`."""
        sizes = self._sizes[draw]
        copies = np.repeat(np.arange(len(draw)), sizes)
        shifts = self._starts[draw] - (np.cumsum(sizes) - sizes)
        rows = self._rows_by_cluster[np.arange(len(copies)) + shifts[copies]]
        frame = copy_frame_rows(self._frame, rows)
        labels = {
            key: copies * (codes.max() + 1) + codes[rows]
            for key, codes in self._units.nested_codes.items()
        }
        return replace(frame, group_labels=frame.group_labels | labels)


class FrequencyResampler(RowResampler):
    """Draws the observations that the rows count. A draw has each row's new frequency."""

    def __init__(self, frame: ModelFrame, frequencies: Array) -> None:
        super().__init__(frame)
        self._frequencies = frequencies
        self._total = max(round(float(frequencies.sum())), 1)

    @property
    def description(self) -> str:
        """A phrase that says what is resampled."""
        return f"resampling the {format_count(self._total, 'observation')} that the weights count"

    def draw_batch(self, generator: np.random.Generator, count: int) -> Array:
        """Return `count` draws, as the rows of an array."""
        probabilities = self._frequencies / self._frequencies.sum()
        return generator.multinomial(self._total, probabilities, size=count)

    def fit_batch(self, refitter: BatchRefitter, draws: Array) -> Array:
        """Return the coefficients that `refitter` finds for `draws`."""
        return refitter.fit_counts(np.asarray(draws) / self._frequencies)

    def build_frame(self, draw: Array) -> ModelFrame:
        """Return the model frame of the sample `draw`."""
        rows = np.flatnonzero(draw)
        return copy_frame_rows(self._frame, rows).replace_weights(draw[rows])

    def iter_jackknife_draws(self, max_count: int) -> Iterator[tuple[Array, float]]:
        """Yield draws that omit one observation of a row, or else a random group of them."""
        frequencies = self._frequencies
        if self._unit_count <= max_count:
            for row, frequency in enumerate(frequencies.tolist()):
                draw = frequencies.copy()
                draw[row] = max(frequency - 1, 0.0)
                yield draw, frequency
            return
        generator, remaining = np.random.default_rng(0), np.ceil(frequencies).astype(np.int64)
        for group_count in range(max_count, 0, -1):
            omitted = generator.binomial(remaining, 1 / group_count)
            remaining -= omitted
            yield np.maximum(frequencies - omitted, 0.0), 1.0


def create_case_resampler(
    frame: ModelFrame, units: SamplingUnits, has_frequency_weights: bool
) -> RowResampler:
    """Return the resampler of the `units` of `frame`, which uses all its rows."""
    if units.clusters is not None:
        return ClusterResampler(frame, units, units.clusters)
    if units.block_length > 1:
        return BlockResampler(frame, units.block_length)
    if has_frequency_weights and frame.weights is not None:
        return FrequencyResampler(frame, frame.weights)
    return RowResampler(frame)
