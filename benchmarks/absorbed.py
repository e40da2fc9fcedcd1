"""Linear models with absorbed effects, from the formula to the table of clustered errors."""

from functools import partial

import numpy as np
import pandas as pd

import formreg as fr
from benchmarks.simulated import SMALL_ROW_COUNT, join_predictors, simulate_numeric
from benchmarks.workload import Workload, extract_estimates_and_se

_ROW_COUNT, _YEAR_COUNT, _ROWS_PER_FIRM, _PREDICTOR_COUNT = 2_000_000, 10, 200, 5
# The peers iterate to a loose tolerance, and pyfixest miscounts K on large data.
_PEER_TOLERANCE = 1e-4


def simulate_workers(row_count: int, move_rate: float = 1.0, as_text: bool = False) -> pd.DataFrame:
    """Simulate workers over ten years, who draw a new firm with probability `move_rate` a year."""
    rng = np.random.default_rng(11)
    worker_count, firm_count = row_count // _YEAR_COUNT, max(row_count // _ROWS_PER_FIRM, 2)
    workers, years = np.indices((worker_count, _YEAR_COUNT)).reshape(2, -1)
    has_moved = (years == 0) | (rng.random(row_count) < move_rate)
    spell_starts = np.maximum.accumulate(np.where(has_moved, np.arange(row_count), 0))
    firms = rng.integers(firm_count, size=row_count)[spell_starts]
    effects = rng.normal(size=worker_count)[workers] + rng.normal(size=firm_count)[firms]
    table = simulate_numeric(row_count, _PREDICTOR_COUNT)
    table = table.assign(worker=workers, firm=firms, year=years, w=rng.uniform(0.5, 2, row_count))
    table["x1"] += 0.5 * effects
    table["y"] += effects
    if as_text:
        table = table.assign(
            worker="w" + table.worker.astype(str), firm="f" + table.firm.astype(str)
        )
    return table


def _create_workload(
    name: str, effects: str, target_speedup: float, weights: str | None = None, **data_options
) -> Workload:
    """Return the workload that absorbs `effects`, with errors clustered by worker."""
    formula = f"y ~ {join_predictors(_PREDICTOR_COUNT)} | {effects}"
    r_weights = f", weights = ~{weights}" if weights else ""
    return Workload(
        f"lm, absorbed, {name}: n=2e6, 2e5 workers",
        partial(simulate_workers, _ROW_COUNT, **data_options),
        lambda data: fr.lm(formula, data, weights=weights, cluster="worker").tidy(),
        extract_estimates_and_se,
        r_peers={"fixest": f"fixest::feols({formula}, d, ~worker{r_weights})$coeftable[, 1:2]"},
        external_peers={
            "pyfixest": f"fit_pyfixest({formula!r}, d, vcov={{'CRV1': 'worker'}}, "
            f"weights={weights!r})"
        },
        rtol=_PEER_TOLERANCE,
        target_speedup=target_speedup,
        target_peer="fixest",
        create_small_data=partial(simulate_workers, SMALL_ROW_COUNT, **data_options),
    )


WORKLOADS = [
    _create_workload("one factor", "worker", 5),
    _create_workload("1e4 firms at random", "worker + firm", 2.5),
    _create_workload("1e4 firms, 2% move", "worker + firm", 25, move_rate=0.02),
    _create_workload("firms and years, weighted", "worker + firm + year", 2, "w"),
    _create_workload("firms, text identifiers", "worker + firm", 2, as_text=True),
]
