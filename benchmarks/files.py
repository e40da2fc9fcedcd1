"""Fits to a file, from Python and from the command line. The data `d` is the file's path."""

import json
import subprocess
import sys
from functools import partial

import pandas as pd
import statsmodels.formula.api as smf

import formreg as fr
from benchmarks.simulated import SMALL_ROW_COUNT, create_data_options, simulate_mixed_types
from benchmarks.workload import Workload, extract_estimates_and_se

_FORMULA = "y ~ x1 + x2 + x3 + x4*g"
_NUMERIC_FORMULA = "y ~ x1 + x2 + x3 + x4"
_NUMERIC_COLUMNS = ["y", "x1", "x2", "x3", "x4"]
_R_READ_CSV = f"data.table::fread(d, select = all.vars({_FORMULA}))"


def _create_lm_workload(name, suffix, row_count, r_read):
    """Return a workload that fits a linear model to a file, which R reads with `r_read`."""
    return Workload(
        name,
        run_formreg=lambda path: fr.lm(_FORMULA, path).tidy(),
        extract_values=extract_estimates_and_se,
        r_peers={
            "lm": f"coef(summary(lm({_FORMULA}, {r_read})))[, 1:2]",
            "fixest": f"fixest::feols({_FORMULA}, {r_read}, 'iid')$coeftable[, 1:2]",
        },
        suffix=suffix,
        **create_data_options(simulate_mixed_types, row_count),
    )


def _fit_statsmodels_to_parquet(path):
    """Return the standard errors of statsmodels' fit to the used columns at `path`."""
    return smf.ols(_NUMERIC_FORMULA, pd.read_parquet(path, columns=_NUMERIC_COLUMNS)).fit().bse


def _run_python(*arguments):
    """Run a new interpreter with `arguments`, and return its standard output."""
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout


def _run_fit_command(path):
    """Run `formreg fit` on the file at `path`, and return the estimates."""
    summary = json.loads(_run_python("-m", "formreg", "fit", _FORMULA, path, "--json"))
    return [row["estimate"] for row in summary["coefficients"]]


WORKLOADS = [
    _create_lm_workload("lm from CSV: n=1e6", ".csv", 1_000_000, _R_READ_CSV),
    _create_lm_workload("lm from xlsx: n=2e4", ".xlsx", 20_000, "readxl::read_xlsx(d)"),
    Workload(
        "lm from Parquet, streamed: n=1e7",
        run_formreg=lambda path: fr.lm(_NUMERIC_FORMULA, path).se,
        python_peers={"statsmodels": _fit_statsmodels_to_parquet},
        suffix=".parquet",
        **create_data_options(partial(simulate_mixed_types, column_count=4), 10_000_000),
    ),
    Workload(
        "formreg fit, from CSV: n=1e6",
        partial(simulate_mixed_types, 1_000_000),
        _run_fit_command,
        r_peers={"Rscript": f'run_in_new_process("coef(lm({_FORMULA}, {_R_READ_CSV}))", d)'},
        suffix=".csv",
    ),
    Workload(
        f"formreg fit, from CSV: n={SMALL_ROW_COUNT}",
        partial(simulate_mixed_types, SMALL_ROW_COUNT),
        _run_fit_command,
        python_peers={"import pandas": lambda path: _run_python("-c", "import pandas")},
        rtol=None,
        # At most 1.5 times as long.
        target_speedup=0.67,
        suffix=".csv",
    ),
]
