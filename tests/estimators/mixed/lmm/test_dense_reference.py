"""Every estimate against dense matrices, for each way of eliminating the groupings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from formreg.estimators.mixed.lmm import derivatives, sparse_coupling, structure
from formreg.estimators.mixed.lmm.solver import solve_lmm
from tests.estimators.mixed.lmm.reference import (
    DenseModel,
    build_designs,
    simulate_groups,
    whiten_coefficients,
)

NESTED_FORMULAS = [
    "y ~ x + f + (1 | a)",
    "y ~ x + offset(o) + (x | a)",
    "y ~ x + I(2 * x) + z + (x + z || a)",
    "y ~ 0 + x + z + (0 + f | b)",
    "y ~ 0 + f + (1 | b) + (0 + x + z | b)",
    "y ~ 0 + (x | a)",
    "y ~ x + (1 | c) + (1 | a) + (1 | b)",
    "y ~ x + (1 | a) + (x | b) + (x || c)",
    "y ~ x + (x | a) + (0 + z | b)",
]
CROSSED_FORMULAS = [
    "y ~ x + (1 | d) + (1 | a)",
    "y ~ x + f + (x | a) + (x + z | d) + (1 | e)",
    "y ~ x + (x | a) + (x | b) + (1 | c) + (x || d)",
    "y ~ 0 + (1 | d) + (1 | e) + (1 | d:e)",
]
CASES = [(formula, False) for formula in NESTED_FORMULAS] + [
    (formula, is_sparse) for formula in CROSSED_FORMULAS for is_sparse in (False, True)
]


@pytest.mark.parametrize(("formula", "is_sparse"), CASES)
@pytest.mark.parametrize(
    ("reml", "weights", "scale"), [(True, "w", 1.0), (False, None, 1.0), (True, None, 0.1)]
)
def test_solution_matches_dense_matrices(monkeypatch, formula, is_sparse, reml, weights, scale):
    monkeypatch.setattr(structure, "_is_sparse_faster", lambda *arguments: is_sparse)
    if weights:
        monkeypatch.setattr(derivatives, "_BLOCK_CELL_COUNT", 100)
        monkeypatch.setattr(sparse_coupling, "_BLOCK_CELL_COUNT", 100)
    designs = build_designs(formula, simulate_groups(scale=scale), weights)
    solution = solve_lmm(*designs, reml=reml, df_method="satterthwaite")
    dense = DenseModel(designs, solution, reml)
    gradient, hessian, _ = dense.compute_cholesky_derivatives()
    assert gradient @ np.linalg.pinv(hessian) @ gradient < 1e-10
    assert np.linalg.eigvalsh(hessian)[0] > -1e-8
    assert_allclose(solution.log_likelihood, dense.compute_log_likelihood(), rtol=1e-11)
    fixed, whitened = solution.fixed_effects, whiten_coefficients(solution)
    assert_allclose(fixed.compute_coefficients()[fixed.kept_columns], dense.coefficients, rtol=1e-8)
    assert_allclose(solution.covariance.compute_matrix(whitened), dense.vcov, rtol=1e-8)
    df = solution.covariance.compute_contrast_df(whitened)
    assert_allclose(df, dense.compute_satterthwaite_df(), rtol=1e-5)
    for index, estimates in enumerate(solution.grouping_estimates):
        modes, sds = dense.compute_modes_and_sds(index)
        assert_allclose(estimates.conditional_modes, modes, atol=1e-9)
        assert_allclose(estimates.conditional_sds, sds, atol=1e-9)
    if reml:
        covariance = solve_lmm(*designs, reml=True, df_method="kenward_roger").covariance
        adjusted, df = dense.compute_kenward_roger()
        assert_allclose(covariance.compute_matrix(whitened), adjusted, rtol=1e-8)
        assert_allclose(covariance.compute_contrast_df(whitened), df, rtol=1e-8)
