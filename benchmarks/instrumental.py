"""Two-stage least squares, from the formula to the coefficient table."""

from functools import partial

import numpy as np
import pandas as pd

import formreg as fr
from benchmarks.simulated import SMALL_ROW_COUNT, join_predictors, simulate_numeric
from benchmarks.workload import Workload, extract_estimates_and_se

_COVARIATE_COUNT = 5
_FORMULA = f"y ~ {join_predictors(_COVARIATE_COUNT)} | worker + firm | p ~ z1 + z2"
_ROWS_PER_WORKER, _ROWS_PER_FIRM = 10, 200
# fixest's default tolerance for its iterations over two factors.
_FIXEST_TOLERANCE = 1e-5


def simulate_instruments(row_count: int) -> pd.DataFrame:
    """Simulate a panel of workers and firms, with an endogenous p and instruments z1 and z2."""
    rng = np.random.default_rng(11)
    table = simulate_numeric(row_count, _COVARIATE_COUNT)
    table["z1"], table["z2"], confounder, noise = rng.normal(size=(4, row_count))
    table["worker"] = np.arange(row_count) // _ROWS_PER_WORKER
    table["firm"] = rng.integers(max(row_count // _ROWS_PER_FIRM, 5), size=row_count)
    table["p"] = table["z1"] + 0.5 * table["z2"] + confounder + noise + np.sin(table["worker"])
    table["y"] += table["p"] + confounder + np.cos(table["firm"])
    return table


WORKLOADS = [
    Workload(
        "lm, instruments and two absorbed factors: n=2e6",
        partial(simulate_instruments, 2_000_000),
        lambda data: fr.lm(_FORMULA, data, cluster="worker").tidy(),
        # fixest lists the endogenous coefficient before the covariates.
        lambda tidy: extract_estimates_and_se(tidy.loc[["p", "x1"]]),
        {"fixest": f"fixest::feols({_FORMULA}, d, ~worker)$coeftable[c('fit_p', 'x1'), 1:2]"},
        rtol=_FIXEST_TOLERANCE,
        create_small_data=partial(simulate_instruments, SMALL_ROW_COUNT),
    )
]
