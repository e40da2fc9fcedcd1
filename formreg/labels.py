"""Cached construction of a pandas Index of strings, which is slower than a small fit's QR."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

_MAX_CACHED_LENGTH = 100


@lru_cache(maxsize=64)
def _get_cached_index(labels: tuple[str, ...]) -> "pd.Index[str]":
    """Return the shared Index of `labels`, which must not be modified."""
    return pd.Index(labels, dtype=str)


def create_string_index(labels: Iterable[str]) -> "pd.Index[str]":
    """Return a new Index of `labels`, which is a view of a cached Index if it is short."""
    labels = tuple(labels)
    if len(labels) <= _MAX_CACHED_LENGTH:
        return _get_cached_index(labels).view()
    return pd.Index(labels, dtype=str)


def create_outcome_columns(statistics: Sequence[str], outcomes: Sequence[object]) -> pd.MultiIndex:
    """Return the pairs (statistic, outcome), with levels in the given order, not sorted."""
    codes = np.indices((len(statistics), len(outcomes))).reshape(2, -1)
    return pd.MultiIndex(
        [list(statistics), list(outcomes)], codes.tolist(), names=[None, "outcome"]
    )


def flatten_outcome_label(label: object) -> str:
    """Return a column's `label` as text, with (statistic, outcome) as "outcome:statistic"."""
    return ":".join(map(str, label[::-1])) if isinstance(label, tuple) else str(label)
