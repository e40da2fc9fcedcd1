"""`rlm`: R's values, and the properties of an M-estimate."""

import json
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.estimators.robust import solver
from tests.datasets import assert_matches_r, load_case_data, simulate_dataset

R_CASES = json.loads((Path(__file__).parents[1] / "r" / "robust.json").read_text("utf-8"))
FORMULA = "y ~ x * g + z + offset(u / 10)"
PSI_FUNCTIONS = {
    "huber": lambda u: np.clip(u, -1.345, 1.345),
    "bisquare": lambda u: u * np.maximum(1 - (u / 4.685) ** 2, 0) ** 2,
}
parametrize_psi = pytest.mark.parametrize("psi", PSI_FUNCTIONS)


def simulate_contaminated_data(row_count=120, seed=0):
    """Simulate the default data set, with an outlying response in every tenth row."""
    data = simulate_dataset(row_count, seed)
    return data.assign(y=data.y + 15 * (data.index % 10 == 0))


def assert_same_estimates(actual, expected):
    assert_allclose(actual.coef, expected.coef, rtol=1e-8, atol=1e-10)
    assert_allclose(actual.vcov, expected.vcov, rtol=1e-8, atol=1e-12)
    assert actual.sigma == pytest.approx(expected.sigma, rel=1e-8)


@pytest.mark.parametrize("case", R_CASES, ids=lambda case: f"{case['psi']}: {case['formula']}")
def test_estimates_and_wald_tests_match_r(case):
    data, weights, _ = load_case_data(case)
    weights = weights if case["is_weighted"] else None
    model = fr.rlm(case["formula"], data, psi=case["psi"], weights=weights)
    for name in ("coef", "se", "sigma", "robustness_weights"):
        assert_matches_r(getattr(model, name), case[name], atol=1e-9)
    table = model.anova(type=2).to_frame().loc[model.terms]
    assert_matches_r(table["statistic"], case["anova_statistic"])
    assert_matches_r(table["p_value"], case["anova_p_value"])


@parametrize_psi
@pytest.mark.parametrize("row_count", [25, 40, 120, 20_000])
@pytest.mark.parametrize("seed", range(3))
def test_estimating_equations_hold(psi, row_count, seed):
    data = simulate_contaminated_data(row_count, seed)
    model = fr.rlm("y ~ x + g + offset(u / 10)", data, psi=psi, weights="w")
    root_weights = np.sqrt(data.w.to_numpy())
    design = fr.model_matrix("x + g", data).to_numpy()
    residuals = root_weights * (data.y - data.u / 10 - design @ model.coef.to_numpy()).to_numpy()
    assert model.sigma == pytest.approx(np.median(np.abs(residuals)) / 0.6745, rel=1e-12)
    scores = PSI_FUNCTIONS[psi](residuals / model.sigma)
    assert_allclose((root_weights * scores) @ design, 0, atol=1e-8 * np.sqrt(row_count))
    assert_allclose(model.robustness_weights * residuals / model.sigma, scores, atol=1e-10)


@parametrize_psi
@pytest.mark.parametrize(("multiplier", "shift"), [(-3, 0), (1e-100, 0), (1e100, 0), (1, 1e4)])
def test_fit_is_equivariant_to_scale_and_shift_of_the_response(psi, multiplier, shift):
    data = simulate_contaminated_data()
    expected = fr.rlm("y ~ x + g", data, psi=psi)
    transformed = data.assign(y=multiplier * data.y + shift * (1 + data.x))
    model = fr.rlm("y ~ x + g", transformed, psi=psi)
    assert_allclose((model.coef - [shift, shift, 0, 0]) / multiplier, expected.coef, atol=1e-8)
    assert_allclose(model.se / abs(multiplier), expected.se, rtol=1e-8)
    assert_allclose(model.robustness_weights, expected.robustness_weights, atol=1e-8)


@parametrize_psi
def test_fit_is_invariant_to_units_of_predictors_and_weights(psi):
    data = simulate_contaminated_data()
    rescaled = data.assign(x=1e-3 * data.x + 1e3, z=1e12 * data.z, w=1e6 * data.w)
    expected, model = (fr.rlm(FORMULA, rows, psi=psi, weights="w") for rows in (data, rescaled))
    assert_allclose(model.fitted, expected.fitted, atol=1e-7)
    assert model.sigma == pytest.approx(1e3 * expected.sigma)


@parametrize_psi
@pytest.mark.parametrize("outlier", [1e3, 1e9, 1e12, 1e20])
@pytest.mark.parametrize("formula", [FORMULA, "y ~ 0 + g + x + I(2 * x) + z", "y ~ 0 + x"])
def test_fit_is_independent_of_the_size_of_an_outlier(psi, outlier, formula):
    data = simulate_dataset()
    expected, model = (
        fr.rlm(formula, data.assign(y=data.y.mask(data.index == 0, value)), psi=psi)
        for value in (100, outlier)
    )
    assert_same_estimates(model, expected)


@parametrize_psi
def test_reusing_the_least_squares_factor_equals_irls(psi, monkeypatch):
    def record_irls_call(*arguments):
        irls_calls.append(arguments)
        return original_function(*arguments)

    data, irls_calls, original_function = (
        simulate_contaminated_data(5000),
        [],
        solver._compute_irls_step,
    )
    monkeypatch.setattr(solver, "_compute_irls_step", record_irls_call)
    model = fr.rlm(FORMULA, data, psi=psi, weights="w")
    default_call_count = len(irls_calls)
    irls_calls.clear()
    monkeypatch.setattr(solver, "_MIN_ROWS_PER_COLUMN", len(data))
    assert_same_estimates(model, fr.rlm(FORMULA, data, psi=psi, weights="w"))
    assert default_call_count < len(irls_calls) / 2


@parametrize_psi
def test_streamed_file_and_dask_frame_equal_memory(psi, streamed, tmp_path):
    data = simulate_contaminated_data()
    data.loc[::7, "z"] = np.nan
    data.to_parquet(tmp_path / "data.parquet", row_group_size=70)
    expected = fr.rlm(FORMULA, data, psi=psi, weights="w")
    with dask.config.set(scheduler="synchronous"):
        for source in (tmp_path / "data.parquet", dd.from_pandas(data, npartitions=2)):
            model = fr.rlm(FORMULA, source, psi=psi, weights="w")
            assert_same_estimates(model, expected)
            with pytest.raises(fr.DataError, match="robustness_weights"):
                _ = model.robustness_weights


@parametrize_psi
@pytest.mark.parametrize("row_count", [30, 500])
def test_aliased_column_changes_no_other_estimate(psi, row_count):
    data = simulate_contaminated_data(row_count)
    model = fr.rlm("y ~ x + I(1 - 2 * x) + g", data, psi=psi)
    expected = fr.rlm("y ~ x + g", data, psi=psi)
    assert list(model.aliases()) == ["I(1 - 2 * x)"]
    assert_allclose(model.tidy().dropna(), expected.tidy(), rtol=1e-7)


@pytest.mark.parametrize(
    ("formula", "y"),
    [
        ("y ~ x", np.arange(9) / 10 + 1),
        ("y ~ 1", [3] * 9),
        ("y ~ 1", [0, 0, 0, 0, 0, 0, 0, 1, 5]),
        ("y ~ C(x)", np.sqrt(np.arange(9))),
    ],
)
@parametrize_psi
def test_zero_scale_raises_fit_error(formula, y, psi):
    with pytest.raises(fr.FitError, match="half of the rows are fitted exactly"):
        fr.rlm(formula, {"x": np.arange(9), "y": y}, psi=psi)


def test_level_with_zero_robustness_weights_raises_fit_error(d):
    d.loc[:1, ["g", "y"]] = [["rare", -100], ["rare", 100]]
    with pytest.raises(fr.FitError, match=r"zero weight.*g\[T.rare\]"):
        fr.rlm("y ~ x + g", d, psi="bisquare")


def test_iteration_limit_raises_fit_error(d, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 2)
    with pytest.raises(fr.FitError, match="did not converge after 2 iterations"):
        fr.rlm(FORMULA, d)


def test_unknown_psi_raises_option_error(d):
    with pytest.raises(fr.OptionError, match=r"psi.*hampel"):
        fr.rlm(FORMULA, d, psi="hampel")


def test_outlier_does_not_round_the_residual_quartiles_to_zero(d):
    d.loc[0, "y"] = 99999
    model = fr.rlm("y ~ x", d)
    lines = str(model.summary()).splitlines()
    printed = [float(cell) for cell in lines[lines.index("Residuals:") + 2].split()]
    assert_allclose(printed, np.quantile(model.residuals, [0, 0.25, 0.5, 0.75, 1]), atol=0.006)
