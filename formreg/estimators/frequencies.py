"""Weights that count the observations in each row."""

from operator import or_

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.numerics.arrays import Array


def has_whole_weights(sample: Sample) -> bool:
    """Return whether the weights of `sample` are whole numbers, and not all 1."""
    is_weighted = sample.metadata.row_counts.is_weighted
    return is_weighted and not sample.map_reduce(_has_fractional_weights, or_)


def _has_fractional_weights(frame: ModelFrame) -> bool:
    """Return whether the weight of a used row is not a whole number."""
    assert frame.weights is not None
    return bool((frame.weights[frame.get_row_indexer()] % 1).any())


def get_frequencies(frame: ModelFrame) -> Array:
    """Return the weights of the used rows as integers."""
    assert frame.weights is not None
    return frame.weights[frame.get_row_indexer()].astype(np.int64)
