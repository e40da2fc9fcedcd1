"""Tests of the instruments' strength, of endogeneity, and of overidentifying restrictions."""

import math
from collections.abc import Mapping

import numpy as np

from formreg.estimators.instrumental.system import TwoStageSystem
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.protocols.instruments import InstrumentDiagnostics, InstrumentTest
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_chi2_p_value, compute_f_p_value

# Absorbing k effects inflates Sargan's statistic by n / (n - k). Up to this k / n, a test at the
# 5% level on 1 df has a size below 5.6%.
_MAX_UNCORRECTED_EFFECT_SHARE = 0.05


def compute_diagnostics(
    system: TwoStageSystem, first_stages: Mapping[str, SupportsWald], control_function: SupportsWald
) -> InstrumentDiagnostics:
    """Return the tests. All but Sargan's use the covariances of the given regressions."""
    exogenous_columns = np.setdiff1d(
        system.ordinary_solution.kept_columns, system.instrumented_columns
    )
    weak_instruments = {}
    for name, stage in first_stages.items():
        solution = stage.solution
        weights = system.projection_weights[: solution.column_count, exogenous_columns]
        basis = solution.rotated_r[: solution.rank, : solution.column_count] @ weights
        complement = np.linalg.qr(basis, mode="complete")[0][:, len(exogenous_columns) :]
        weak_instruments[name] = _run_wald_test(stage, complement)
    rank = system.solution.rank
    wu_hausman = _run_wald_test(control_function, np.eye(control_function.solution.rank)[:, rank:])
    row_count, effect_count = system.joint.nobs, system.joint.absorbed_rank
    sargan, corrected_sargan = _run_sargan_test(system, row_count), None
    if sargan.df and effect_count > _MAX_UNCORRECTED_EFFECT_SHARE * row_count:
        corrected_sargan = _run_sargan_test(system, row_count - effect_count)
    return InstrumentDiagnostics(weak_instruments, wu_hausman, sargan, corrected_sargan)


def _run_sargan_test(system: TwoStageSystem, row_count: int) -> InstrumentTest:
    """Test `row_count` times the R² of the structural residuals on the instruments."""
    df = system.instrument_rank - system.solution.rank
    if not df:
        return InstrumentTest(math.nan, 0, math.nan, math.nan)
    statistic = row_count * system.explained_residual_share
    return InstrumentTest(statistic, df, math.nan, float(compute_chi2_p_value(statistic, df)))


def _run_wald_test(regression: SupportsWald, directions: Array) -> InstrumentTest:
    """Test that the effects of `regression` are zero along the orthonormal `directions`."""
    covariance, df = regression.covariance, directions.shape[1]
    distances = regression.solution.effects @ directions
    statistic = covariance.compute_wald_statistic(directions, distances) / df if df else math.nan
    p_value = float(compute_f_p_value(statistic, df, covariance.df))
    return InstrumentTest(statistic, df, float(covariance.df), p_value)
