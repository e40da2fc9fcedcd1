"""A Poisson model with two absorbed factors, from the formula to the table of clustered errors."""

from functools import partial

import numpy as np
import pandas as pd

import formreg as fr
from benchmarks.absorbed import simulate_workers
from benchmarks.simulated import SMALL_ROW_COUNT, join_predictors
from benchmarks.workload import Workload, extract_estimates_and_se

_ROW_COUNT, _PREDICTOR_COUNT = 1_000_000, 5
_FORMULA = f"y ~ {join_predictors(_PREDICTOR_COUNT)} | worker + firm"
# The peers iterate to a loose tolerance, and pyfixest miscounts K on large data.
_PEER_TOLERANCE = 1e-4


def simulate_counts(row_count: int) -> pd.DataFrame:
    """Simulate counts with a mean near 1, so that some workers have none."""
    table, rng = simulate_workers(row_count), np.random.default_rng(12)
    worker_effects, firm_effects = (
        rng.normal(0, 0.5, codes.max() + 1)[codes] for codes in (table.worker, table.firm)
    )
    predictor = 0.2 * table.x1 - 0.1 * table.x2 + worker_effects + firm_effects
    return table.assign(y=rng.poisson(np.exp(predictor)))


WORKLOADS = [
    Workload(
        "glm, Poisson, absorbed, two factors: n=1e6, 1e5 workers",
        partial(simulate_counts, _ROW_COUNT),
        lambda data: fr.glm(_FORMULA, data, "poisson", cluster="worker").tidy(),
        extract_estimates_and_se,
        r_peers={"fixest": f"fixest::fepois({_FORMULA}, d, ~worker)$coeftable[, 1:2]"},
        external_peers={
            "pyfixest": f"pyfixest.fepois({_FORMULA!r}, d, vcov={{'CRV1': 'worker'}})"
            ".tidy().iloc[:, :2]"
        },
        rtol=_PEER_TOLERANCE,
        target_speedup=3,
        target_peer="fixest",
        create_small_data=partial(simulate_counts, SMALL_ROW_COUNT),
    )
]
