"""The bootstrap, from the formula to the standard errors.

The two sides draw different samples, so their standard errors agree only to Monte Carlo error.
"""

import math
from functools import partial

import formreg as fr
from benchmarks.mixed import simulate_groups
from benchmarks.simulated import (
    create_data_options,
    simulate_numeric,
)
from benchmarks.workload import Workload

_ROW_COUNT = 10_000
_MIXED_FORMULA = "y ~ x1 + x2 + (x1 | g)"


def _get_tolerance(replicate_count: int) -> float:
    """Return five standard deviations of the relative difference of two bootstrap SEs."""
    return 5 / math.sqrt(replicate_count)


def _format_boot_call(setup: str, statistic: str, replicate_count: int) -> str:
    """Return R code for the SEs of `statistic`, an expression in the resampled rows i."""
    boot_call = f"boot::boot(seq_len(nrow(d)), function(rows, i) {statistic}, {replicate_count})"
    return f"{setup}; apply({boot_call}$t, 2, sd)"


WORKLOADS = [
    Workload(
        "bootstrap of lm, 2,000 replicates: n=1e4, p=15",
        run_formreg=lambda data: fr.lm("y ~ .", data).bootstrap(2000).se,
        r_peers={
            "boot": _format_boot_call(
                "x <- cbind(1, as.matrix(d[-1])); y <- d$y",
                ".lm.fit(x[i, ], y[i])$coefficients",
                2000,
            )
        },
        rtol=_get_tolerance(2000),
        target_speedup=15,
        **create_data_options(partial(simulate_numeric, column_count=14), _ROW_COUNT),
    ),
    Workload(
        "bootstrap after step, 100 replicates: n=1e4, p=10",
        run_formreg=lambda data: fr.lm("y ~ .", data).step().bootstrap(100).se,
        r_peers={
            "boot": _format_boot_call(
                "zeros <- 0 * coef(lm(y ~ ., d))",
                "{ b <- coef(step(lm(y ~ ., d[i, ]), trace = 0)); replace(zeros, names(b), b) }",
                100,
            )
        },
        rtol=_get_tolerance(100),
        **create_data_options(
            partial(simulate_numeric, column_count=9, effect_count=4), _ROW_COUNT
        ),
    ),
    Workload(
        "bootstrap of lmer, 100 replicates: n=1e4",
        run_formreg=lambda data: fr.lmer(_MIXED_FORMULA, data).bootstrap(100).se,
        r_peers={
            "bootMer": f"m <- lme4::lmer({_MIXED_FORMULA}, d); "
            "apply(lme4::bootMer(m, lme4::fixef, 100)$t, 2, sd)"
        },
        rtol=_get_tolerance(100),
        **create_data_options(
            lambda row_count: simulate_groups(row_count, row_count // 20), _ROW_COUNT
        ),
    ),
]
