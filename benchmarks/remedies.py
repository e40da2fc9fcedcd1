"""Quantile, robust and generalised least-squares fits, from the formula to the table."""

import numpy as np

import formreg as fr
from benchmarks.simulated import create_data_options, join_predictors, simulate_numeric
from benchmarks.workload import Workload, extract_estimates_and_se

_ROW_COUNT, _COLUMN_COUNT = 500_000, 15
_FORMULA = f"y ~ {join_predictors(_COLUMN_COUNT)}"
_SERIES_LENGTH, _RHO = 10, 0.6
# All three peers stop iterating at about this accuracy.
_PEER_TOLERANCE = 1e-4


def simulate_heavy_tails(row_count):
    """Simulate errors that include a t variate on 3 degrees of freedom."""
    table = simulate_numeric(row_count, _COLUMN_COUNT)
    table["y"] += np.random.default_rng(1).standard_t(3, row_count)
    return table


def simulate_series(row_count):
    """Simulate subjects whose errors include an AR(1) series over their visits."""
    table = simulate_numeric(row_count, _COLUMN_COUNT)
    table["subject"], table["visit"] = np.divmod(np.arange(row_count), _SERIES_LENGTH)
    visits = np.arange(_SERIES_LENGTH)
    covariance = 4 * _RHO ** np.abs(np.subtract.outer(visits, visits))
    rng, subject_count = np.random.default_rng(1), row_count // _SERIES_LENGTH
    table["y"] += rng.multivariate_normal(0 * visits, covariance, subject_count).ravel()
    return table


WORKLOADS = [
    Workload(
        "rq, median: n=5e5, p=15",
        run_formreg=lambda data: fr.rq(_FORMULA, data).tidy(),
        extract_values=extract_estimates_and_se,
        r_peers={
            "quantreg": f"coef(summary(quantreg::rq({_FORMULA}, data = d, "
            "method = if (nrow(d) > 5000) 'pfn' else 'br'), se = 'nid'))[, 1:2]"
        },
        rtol=_PEER_TOLERANCE,
        target_speedup=6,
        **create_data_options(simulate_heavy_tails, _ROW_COUNT),
    ),
    Workload(
        "rlm, Huber: n=5e5, p=15",
        run_formreg=lambda data: fr.rlm(_FORMULA, data).tidy(),
        extract_values=extract_estimates_and_se,
        r_peers={"MASS": f"coef(summary(MASS::rlm({_FORMULA}, d)))[, 1:2]"},
        rtol=_PEER_TOLERANCE,
        target_speedup=10,
        **create_data_options(simulate_heavy_tails, _ROW_COUNT),
    ),
    Workload(
        "gls, AR(1) in 50,000 groups: n=5e5, p=15",
        run_formreg=lambda data: fr.gls(
            _FORMULA, data, correlation="ar1", group="subject", time="visit"
        ).tidy(),
        extract_values=extract_estimates_and_se,
        r_peers={
            "nlme": f"coef(summary(nlme::gls({_FORMULA}, d, "
            "nlme::corAR1(form = ~ visit | subject))))[, 1:2]"
        },
        rtol=_PEER_TOLERANCE,
        **create_data_options(simulate_series, _ROW_COUNT),
    ),
]
