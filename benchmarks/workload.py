"""The definition of a benchmark workload."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd


def flatten_values(result: Any) -> np.ndarray:
    """Flatten `result` to a float vector in column-major order, as R does."""
    return np.asarray(result, dtype=float).ravel(order="F")


@dataclass(frozen=True)
class Workload:
    """One computation, as implemented by formreg and by each of its peers.

    Attributes
    ----------
    name
        The row label in docs/performance.md, which `--only` matches.
    create_data
        Simulates the large table.
    run_formreg
        The timed formreg call, which takes the data.
    extract_values
        Extracts from formreg's result the numbers that each peer must reproduce.
    r_peers
        R expressions in the data `d`, by peer name. They call packages as `package::function`.
    python_peers
        Functions of the data, by peer name.
    rtol
        Tolerance of the comparison, relative to each value's scale. None if there are no values.
    target_speedup
        The goal for the fastest peer's time divided by formreg's, on the large table.
    target_peer
        The peer to which `target_speedup` refers, if that is not the fastest.
    suffix
        If given, the table is saved to a file with this suffix, and the data is its path.
    external_peers
        Expressions in `d` that another interpreter evaluates in external_peers.py, by peer name.
    extract_scales
        Extracts from formreg's result the scale of each value. The default scale is the largest
        absolute value.
    create_small_data
        Simulates a small table for the same calls.
    """

    name: str
    create_data: Callable[[], pd.DataFrame]
    run_formreg: Callable[[Any], Any]
    extract_values: Callable[[Any], Any] = flatten_values
    r_peers: dict[str, str] = field(default_factory=dict)
    python_peers: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    rtol: float | None = 1e-7
    target_speedup: float = 2.0
    target_peer: str | None = None
    suffix: str | None = None
    external_peers: dict[str, str] = field(default_factory=dict)
    extract_scales: Callable[[Any], np.ndarray] | None = None
    create_small_data: Callable[[], pd.DataFrame] | None = None


def extract_estimates_and_se(tidy: pd.DataFrame) -> np.ndarray:
    """Return the estimates of the coefficient table `tidy`, followed by their standard errors."""
    return flatten_values(tidy[["estimate", "se"]])
