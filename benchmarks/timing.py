"""Timing of formreg and its peers, and comparison of their results."""

import tempfile
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.data_files import save_table
from benchmarks.sessions import PythonSession, RSession
from benchmarks.timer import time_function
from benchmarks.workload import Workload, flatten_values


@dataclass(frozen=True)
class Measurement:
    """The times of formreg and of each peer on one table."""

    seconds: float
    seconds_by_peer: dict[str, float]

    @property
    def fastest_peer(self) -> str:
        """The name of the peer with the least time."""
        return min(self.seconds_by_peer, key=self.seconds_by_peer.get)

    def compute_speedup(self, peer: str | None = None) -> float:
        """Return the time of `peer`, by default the fastest, divided by formreg's."""
        return self.seconds_by_peer[peer or self.fastest_peer] / self.seconds


def measure_workload(
    workload: Workload,
    data: pd.DataFrame | Path,
    r_session: RSession,
    python_session: PythonSession,
) -> Measurement:
    """Time `workload` on `data` in formreg and each peer, and assert that their values agree."""
    with warnings.catch_warnings(action="ignore"):
        seconds, result = time_function(partial(workload.run_formreg, data))
        # Each is (seconds, values).
        peer_results = {
            name: time_function(partial(run_peer, data))
            for name, run_peer in workload.python_peers.items()
        }
    peer_results |= python_session.time_peers(workload.external_peers, data)
    peer_results |= r_session.time_peers(workload.r_peers, data)
    if workload.rtol is not None:
        formreg_values = flatten_values(workload.extract_values(result))
        if workload.extract_scales:
            scales = workload.extract_scales(result)
        else:
            scales = np.nanmax(np.abs(formreg_values))
        for name, (_, values) in peer_results.items():
            np.testing.assert_allclose(
                flatten_values(values) / scales,
                formreg_values / scales,
                atol=workload.rtol,
                err_msg=f"{workload.name}: {name} disagrees",
            )
    return Measurement(seconds, {name: result[0] for name, result in peer_results.items()})


def measure_all(
    workloads: Iterable[Workload], rscript: str, peer_python: str
) -> Iterator[tuple[Workload, Measurement, Measurement | None]]:
    """Yield each of `workloads`, with its measurements on the large and on the small table."""
    with RSession(rscript) as r_session, PythonSession(peer_python) as python_session:

        def measure_table(workload: Workload, table: pd.DataFrame) -> Measurement:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, f"data{workload.suffix}")
                data = save_table(table, path) if workload.suffix else table
                return measure_workload(workload, data, r_session, python_session)

        for workload in workloads:
            # The small table goes first, so that first-call initialization is not in a long time.
            create_small_data = workload.create_small_data
            small = measure_table(workload, create_small_data()) if create_small_data else None
            yield workload, measure_table(workload, workload.create_data()), small
