"""Invariances, extreme variances, boundary fits, data sources and errors of the solver."""

import dask.dataframe as dd
import msgspec
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import formreg as fr
from formreg import limits
from formreg.estimators.mixed.lmm import data_passes, newton, problem, structure
from formreg.estimators.mixed.lmm.records import (
    CovarianceRecord,
    deserialize_covariance,
    serialize_covariance,
)
from tests.estimators.mixed.lmm.reference import (
    build_designs,
    simulate_groups,
    solve_formula,
    whiten_coefficients,
)


def assert_solutions_equal(actual, expected, rtol=1e-8):
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=rtol)
    assert_allclose(*(s.fixed_effects.compute_coefficients() for s in (actual, expected)), rtol)
    dfs = (s.covariance.compute_contrast_df(whiten_coefficients(s)) for s in (actual, expected))
    assert_allclose(*dfs, rtol)
    for first, second in zip(actual.grouping_estimates, expected.grouping_estimates, strict=True):
        assert_allclose(first.conditional_modes, second.conditional_modes, atol=rtol)
        assert_allclose(first.conditional_sds, second.conditional_sds, rtol)


def simulate_balanced(sds, shape=(6, 5, 4)):
    """Simulate a crossed with d, and a:d, whose effects have the three `sds`."""
    rng = np.random.default_rng(3)
    y = rng.normal(size=shape)
    for sd, size in zip(sds, [(shape[0], 1, 1), (1, shape[1], 1), (*shape[:2], 1)], strict=True):
        y += sd * rng.normal(size=size)
    a, d, _ = np.indices(shape).reshape(3, -1)
    return pd.DataFrame({"y": y.ravel(), "a": a, "d": d}), y


@pytest.mark.parametrize("sd", [10, 1e3, 1e5, 1e7])
def test_nested_reml_equals_anova_estimates_at_any_variance_ratio(sd):
    data, y = simulate_balanced((sd, 0, np.sqrt(sd)))
    solution = solve_formula("y ~ 1 + (1 | a/d)", data)
    cells = y.mean(axis=2)
    within, between = y.var(axis=2, ddof=1).mean(), cells.var(axis=1, ddof=1).mean()
    expected = [cells.mean(axis=1).var(ddof=1) - between / 5, between - within / 4]
    assert_allclose([g.covariance[0, 0] for g in solution.grouping_estimates], expected, rtol=1e-6)
    assert_allclose(solution.sigma**2, within, rtol=1e-6)
    assert_allclose(solution.covariance.compute_contrast_df(np.eye(1)), 5, rtol=1e-4)


@pytest.mark.parametrize(("sd", "is_sparse"), [(30, True), (1e3, False), (1e7, True)])
def test_crossed_reml_equals_anova_estimates_at_any_variance_ratio(monkeypatch, sd, is_sparse):
    monkeypatch.setattr(structure, "_is_sparse_faster", lambda *arguments: is_sparse)
    data, y = simulate_balanced((sd, sd, 0))
    solution = solve_formula("y ~ 1 + (1 | a) + (1 | d)", data)
    rows, columns = y.mean(axis=(1, 2), keepdims=True), y.mean(axis=(0, 2), keepdims=True)
    within = np.square(y - rows - columns + y.mean()).sum() / (120 - 10)
    expected = [rows.var(ddof=1) - within / 20, columns.var(ddof=1) - within / 24]
    assert_allclose([g.covariance[0, 0] for g in solution.grouping_estimates], expected, rtol=1e-6)
    assert_allclose(solution.sigma**2, within, rtol=1e-6)


@pytest.mark.parametrize("df_method", ["satterthwaite", "kenward_roger"])
@pytest.mark.parametrize("block_count", [2, 3, 6])
def test_joint_df_is_exact_for_randomized_blocks(df_method, block_count):
    data, _ = simulate_balanced((30, 0, 0), (block_count, 3, 1))
    solution = solve_formula("y ~ C(d) + (1 | a)", data, df_method=df_method)
    df_and_scale = solution.covariance.compute_joint_df(whiten_coefficients(solution)[1:])
    assert_allclose(df_and_scale, [2 * (block_count - 1), 1.0], rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_fit_is_invariant_to_origins_and_units(seed):
    data, formula = simulate_groups(seed), "y ~ x + (x | a) + (x | d)"
    moved = data.assign(x=data.x + 1e6, y=1e-30 * (data.y + 1e4), w=data.w * 1e8)
    expected, actual = (solve_formula(formula, table, "w", reml=False) for table in (data, moved))
    shift = len(data) * np.log(1e30)
    assert_allclose(actual.log_likelihood - shift, expected.log_likelihood, rtol=1e-9)
    slopes = [s.grouping_estimates[0].conditional_modes[:, 1] for s in (actual, expected)]
    assert_allclose(1e30 * slopes[0], slopes[1], atol=1e-6)


@pytest.mark.parametrize(("origin", "slope_sd"), [(5, 3), (2000, 50), (1e6, 1000)])
def test_uncorrelated_slope_with_distant_origin_reaches_global_optimum(origin, slope_sd):
    data = simulate_groups(scale=0.0)
    data["y"] += slope_sd * np.random.default_rng(1).normal(size=24)[data.a] * data.x
    data["x"] += origin
    # A local optimum leaves the slopes in the residuals, whose true SD is 1.
    assert solve_formula("y ~ x + (x || a)", data).sigma == pytest.approx(1, abs=0.1)


def test_boundary_fit_has_exact_zeros_and_descriptions():
    data = simulate_groups()
    data["y"] -= data.groupby("a").y.transform("mean")
    (estimates,) = solve_formula("y ~ 1 + (1 | a)", data).grouping_estimates
    assert estimates.boundary_descriptions == ("the variance of Intercept is 0",)
    assert not (estimates.covariance.any() or estimates.conditional_modes.any())
    data, _ = simulate_balanced((1, 0, 0))
    data["y"] -= data.groupby(["a", "d"]).y.transform("mean") * (1 + data.d / 2) * 0.9
    (estimates,) = solve_formula("y ~ d + (d | a)", data).grouping_estimates
    assert estimates.boundary_descriptions == ("the correlation of Intercept and d is ±1",)


def test_nesting_is_detected_from_data():
    designs = build_designs("y ~ x + (1 | c) + (1 | d) + (1 | a) + (1 | b)", simulate_groups())
    order = problem.build_problem(*designs).order
    assert (order.chain, order.crossed) == ((2, 3, 0), (1,))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("scale", [1.0, 300.0])
def test_partitioned_data_gives_in_memory_fit(monkeypatch, is_sparse, scale):
    monkeypatch.setattr(structure, "_is_sparse_faster", lambda *arguments: is_sparse)
    formula = "y ~ x + f + offset(o) + (x | a) + (1 | b) + (1 | d)"
    # Each partition has about one level of d, and the first has no complete row.
    data = simulate_groups(scale=scale).sort_values("d", ignore_index=True)
    data.loc[:24, "x"] = np.nan
    expected = solve_formula(formula, data, "w")
    assert_solutions_equal(solve_formula(formula, dd.from_pandas(data, 6), "w"), expected, 1e-6)
    monkeypatch.setattr(data_passes, "_BLOCK_CELL_COUNT", 1)
    monkeypatch.setattr(data_passes, "_MAX_SCATTER_CELL_COUNT", 0)
    assert_solutions_equal(solve_formula(formula, data, "w"), expected, 1e-6)


@pytest.mark.parametrize("df_method", ["satterthwaite", "kenward_roger", "asymptotic"])
@pytest.mark.parametrize("fixed_part", ["x + f", "0"])
def test_covariance_record_round_trips(df_method, fixed_part):
    solution = solve_formula(f"y ~ {fixed_part} + (x | a)", simulate_groups(), df_method=df_method)
    covariance, whitened = solution.covariance, whiten_coefficients(solution)
    encoded = msgspec.json.encode(serialize_covariance(covariance))
    restored = deserialize_covariance(msgspec.json.decode(encoded, type=CovarianceRecord))
    assert type(restored) is type(covariance)
    for method in ("compute_matrix", "compute_contrast_df", "compute_joint_df"):
        assert_allclose(getattr(restored, method)(whitened), getattr(covariance, method)(whitened))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + (1 | a) + (1 | one)", r"^\(1 \| one\) requires at least 2 levels"),
        ("y ~ x + (1 | row)", r"\(1 \| row\).*a level for each of the 150 rows"),
        ("y ~ x + (x | pair)", r"x \| pair\).*150 random effects"),
        ("y ~ x + (1 | a) + (0 + zero | a)", r"^\(0 \+ zero \| a\).*column zero is zero"),
        ("y ~ x + (x + I(2 * x) | a)", "a linear combination of its earlier columns"),
        ("one ~ x + (1 | a)", r"\(1 \| a\).*the response is constant"),
        ("I(2 * x + 0.1) ~ x + (1 | a)", "fixed effects fit it exactly"),
        ("I(sqrt(a) + x) ~ x + (1 | a)", r"\(1 \| a\) and the fixed effects fit the response"),
        ("I(sqrt(a) + d) ~ x + (1 | a) + (1 | d)", "the residual variance is 0"),
        ("y ~ C(d) + (1 | a) + (1 | d)", r"^\(1 \| d\) is not identifiable: different variances"),
        ("y ~ x + (1 | a) + (1 | copy)", r"\(1 \| a\) \+ \(1 \| copy\) is not identifiable"),
        ("y ~ x + (is_odd | a)", r"is_odd \| a\) is not identifiable"),
    ],
)
def test_unidentifiable_model_raises_error_naming_term(formula, message):
    data = simulate_groups().assign(one=1.0, zero=0.0, row=range(150))
    data = data.assign(pair=data.row // 2, copy=-data.a, is_odd=data.a % 2)
    with pytest.raises(fr.DataError, match=message):
        solve_formula(formula, data)


def test_oversized_crossed_design_is_refused_with_size_and_limit():
    level_count = limits.MAX_CROSSED_EFFECTS + 1
    a, d = np.arange(3 * level_count) % level_count, np.arange(3 * level_count) // 3
    data = pd.DataFrame({"y": np.sin(a + d), "a": a, "d": d})
    with pytest.raises(fr.DataError, match=rf"\(1 \| d\) has {level_count:,}, and the limit is"):
        solve_formula("y ~ 1 + (1 | a) + (1 | d)", data)


def test_unconverged_fit_raises(monkeypatch):
    monkeypatch.setattr(newton, "MAX_ITERATIONS", 1)
    with pytest.raises(fr.FitError, match=r"x \| a\) did not converge"):
        solve_formula("y ~ x + (x | a)", simulate_groups())


def test_large_crossed_fit_raises_if_cancellation_loses_residual_variance(monkeypatch):
    monkeypatch.setattr(structure, "MAX_DENSE_CELL_COUNT", 0)
    monkeypatch.setattr(problem, "MAX_DENSE_CELL_COUNT", 0)
    formula = "y ~ 1 + (1 | a) + (1 | d)"
    sigmas = [solve_formula(formula, simulate_balanced((sd, sd, 0))[0]).sigma for sd in (30, 1e3)]
    assert_allclose(*sigmas, rtol=1e-4)
    with pytest.raises(fr.FitError, match="lost in the rounding error"):
        solve_formula(formula, simulate_balanced((1e7, 1e7, 0))[0])


def test_kenward_roger_requires_reml():
    with pytest.raises(fr.OptionError, match="requires reml=True"):
        solve_formula("y ~ x + (1 | a)", simulate_groups(), reml=False, df_method="kenward_roger")


def test_aliased_columns_are_those_of_least_squares():
    data, fixed_part = simulate_groups(scale=1e3), "y ~ x + I(x + c) + c + f"
    solution = solve_formula(f"{fixed_part} + (1 | a)", data).fixed_effects
    assert_array_equal(
        np.isnan(solution.compute_coefficients()), fr.lm(fixed_part, data).coef.isna()
    )
