"""Several responses: the fit and its MANOVA table."""

import numpy as np

import formreg as fr
from benchmarks.simulated import create_data_options, join_predictors, simulate_numeric
from benchmarks.workload import Workload

_FORMULA = f"cbind(y, y2, y3) ~ {join_predictors(15)}"


def _simulate_responses(row_count):
    """Simulate 15 correlated predictors, and three responses with correlated errors."""
    table = simulate_numeric(row_count, 15, 8, correlation=0.4, effect_scale=0.1)
    noise = np.random.default_rng(3).normal(size=(2, row_count))
    return table.assign(y2=0.5 * table["y"] + noise[0], y3=0.1 * table["x1"] + noise.sum(axis=0))


WORKLOADS = [
    Workload(
        "lm, MANOVA of 3 responses: n=5e5, p=15",
        **create_data_options(_simulate_responses, 500_000),
        run_formreg=lambda data: fr.lm(_FORMULA, data).anova(),
        extract_values=lambda table: table["value"].dropna(),
        r_peers={"manova": f"head(summary(manova({_FORMULA}, d))$stats[, 2], -1)"},
    )
]
