"""`lm` with several responses equals R's mlm, and agrees with the fit of each response alone."""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, simulate_dataset

R_CASES = json.loads((Path(__file__).parents[1] / "r" / "multivariate.json").read_text("utf-8"))
TESTS = ("pillai", "wilks", "hotelling", "roy")
TEST_COLUMNS = ["df", "value", "statistic", "num_df", "den_df", "p_value"]
FORMULA = "cbind(y, count, u) ~ x * g + z"

parametrize_cases = pytest.mark.parametrize("case", R_CASES, ids=lambda case: case["formula"])


def fit_case(case, **options):
    data, weights, _ = load_case_data(case)
    return fr.lm(case["formula"], data, weights=weights if case["is_weighted"] else None, **options)


@pytest.fixture(scope="module")
def data():
    return simulate_dataset().assign(cluster=lambda table: table.index % 30)


@parametrize_cases
def test_estimates_equal_r(case):
    model = fit_case(case)
    assert_matches_r(model.coef, case["coef"])
    assert_matches_r(model.se, case["se"])
    assert_matches_r(model.residuals.head(6), case["residuals"])
    if not case["is_weighted"]:
        assert_matches_r(model.vcov, case["vcov"])


@parametrize_cases
@pytest.mark.parametrize("anova_type", [1, 2, 3])
def test_term_tests_equal_manova_and_car(case, anova_type):
    model = fit_case(case)
    for test in TESTS:
        table = model.anova(type=anova_type, test=test).to_frame()
        assert list(table) == TEST_COLUMNS
        assert table.loc["Residuals", "df"] == model.df_resid
        assert_matches_r(table.dropna(), case[f"type{anova_type}"][test], atol=0)


@pytest.mark.parametrize("case", [case for case in R_CASES if "nested" in case])
def test_nested_comparison_equals_r(case):
    full = fit_case(case)
    for test in TESTS:
        table = fr.anova(full.update(case["reduced"]), full, test=test).to_frame()
        assert_matches_r(table.iloc[-1][TEST_COLUMNS[1:]], case["nested"][test], atol=0)


@parametrize_cases
def test_robust_covariances_equal_sandwich(case):
    row_numbers = np.arange(fit_case(case).nobs) + 1
    options_by_key = {
        "hc0": {"vcov": "HC0"},
        "hc3": {"vcov": "HC3"},
        "hac": {"vcov": "HAC", "lags": 2},
        "clustered": {"vcov": "HC0", "cluster": row_numbers % 9},
        "two_way": {"vcov": "HC0", "cluster": [row_numbers % 9, row_numbers // 5]},
    }
    for key in options_by_key.keys() & case.keys():
        model = fit_case(case, **options_by_key[key])
        assert_matches_r(model.vcov, case[key], rtol=1e-7, atol=1e-10)
        assert_allclose(model.se**2, np.diag(model.vcov), rtol=1e-10)


@pytest.mark.parametrize("options", [{}, {"vcov": "HC1"}, {"cluster": "cluster"}], ids=str)
def test_each_response_has_the_results_of_its_separate_fit(data, options):
    incomplete = data.assign(u=data.u.mask(data.index < 5))
    model = fr.lm(FORMULA, incomplete, weights="w", **options)
    separate = fr.lm("count ~ x * g + z", data.iloc[5:], weights="w", **options)
    assert model.r2["count"] == pytest.approx(separate.r2)
    assert_allclose(model.tidy().loc["count"], separate.tidy(), rtol=1e-9)
    for run in (
        lambda fit: fit.pairwise("g", effect_size=True),
        lambda fit: fit.slopes("x", "g"),
        lambda fit: fit.marginal_effects(),
    ):
        assert_allclose(run(model).loc["count"], run(separate), rtol=1e-8)
    for run in (lambda fit: fit.predict(data, "prediction", se=True), lambda fit: fit.influence()):
        assert_allclose(run(model).xs("count", axis=1, level="outcome"), run(separate), rtol=1e-8)


@pytest.mark.parametrize("options", [{}, {"vcov": "HC3"}], ids=str)
def test_term_tests_are_invariant_to_an_affine_map_of_the_responses(data, options):
    mixed = data.assign(y=1e-9 * (data.y + data.u), count=1e6 + data["count"], u=1e9 * data.u)
    for anova_type in (1, 2, 3):
        expected, actual = (
            fr.lm(FORMULA, rows, **options).anova(type=anova_type) for rows in (data, mixed)
        )
        assert_allclose(actual, expected, rtol=1e-7)


def test_robust_term_test_is_the_wald_test_of_its_coefficients(data):
    model = fr.lm("cbind(y, count) ~ x + g", data, cluster="cluster")
    names = [key for key in model.coef.index if key[1].startswith("g")]
    values = model.coef[names].to_numpy()
    statistic = values @ np.linalg.solve(model.vcov.loc[names, names], values) / 4
    expected = [statistic, stats.f.sf(statistic, 4, 29)]
    nested = fr.anova(model.update(". ~ x"), model).to_frame().iloc[-1]
    for row in (
        model.anova().loc["g"],
        model.anova(type=2).loc["g"],
        model.drop1().loc["g"],
        nested,
    ):
        assert_allclose(row[["statistic", "p_value"]], expected)
    with pytest.raises(fr.OptionError, match=r"test='wilks' .* robust"):
        model.anova(test="wilks")


def test_drop1_and_joint_hypotheses_equal_the_multivariate_tests(data):
    model = fr.lm("cbind(y, count, u) ~ x + g", data)
    wilks, hotelling = (model.anova(type=2, test=test).loc["g"] for test in ("wilks", "hotelling"))
    assert_allclose(model.drop1().loc["g", TEST_COLUMNS], wilks)
    test = model.test(
        [f"{name}:g[T.{level}] = 0" for name in ("y", "count", "u") for level in "bc"]
    )
    assert_allclose([test.statistic, test.df1, test.df2, test.p_value], hotelling[TEST_COLUMNS[2:]])


def test_log_likelihood_is_that_of_the_multivariate_normal(data):
    model = fr.lm(FORMULA, data, weights="w")
    scaled = model.resid("pearson").to_numpy()
    covariance = scaled.T @ scaled / model.nobs
    expected = (
        stats.multivariate_normal(cov=covariance).logpdf(scaled).sum() + 1.5 * np.log(data.w).sum()
    )
    assert model.loglik == pytest.approx(expected)
    assert model.aic == pytest.approx(-2 * expected + 2 * (len(model.coef) + 6))
    assert_allclose(model.residual_cov, covariance * model.nobs / model.df_resid)


def test_rows_of_zeros_are_kept_and_keywords_name_the_responses(data):
    model = fr.lm("cbind(first=event, count, log1p(count)) ~ x", data)
    assert ((data.event == 0) & (data["count"] == 0)).any()
    assert model.nobs == len(data)
    assert list(model.fitted) == ["first", "count", "log1p(count)"]
    assert model.coef.index.names == ["outcome", "column"]


@pytest.mark.parametrize(
    ("formula", "row_count", "cause"),
    [
        ("cbind(y, u, total=y + u) ~ x", 120, "response total is a linear combination"),
        ("cbind(y, line=2 * x + 1) ~ x", 120, "response line is a linear combination"),
        ("cbind(y, u, z) ~ x", 4, "df_resid=2 is less than the 3 responses"),
    ],
)
def test_singular_residual_covariance_allows_estimates_but_no_tests(
    data, formula, row_count, cause
):
    model = fr.lm(formula, data.head(row_count))
    assert_allclose(model.se["y"], fr.lm("y ~ x", data.head(row_count)).se)
    assert cause in " ".join(model.summary().notes)
    assert np.isnan(model.f_test.p_value) or "line" in formula
    assert model.test("y:x = 0").p_value == pytest.approx(model.tidy().loc[("y", "x"), "p_value"])
    for operation in (model.anova, model.drop1, lambda: model.add1("~ . + w")):
        with pytest.raises(fr.FitError, match=f"singular.*{cause}"):
            operation()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("log(cbind(w, w + 1)) ~ x", "cbind"),
        ("cbind(y, y) ~ x", "repeat a name"),
        ("cbind(y, g) ~ x", "cbind"),
        ("cbind(y, u) ~ x | g", "one column"),
    ],
)
def test_invalid_response_raises(data, formula, message):
    with pytest.raises(fr.FormregError, match=message):
        fr.lm(formula, data)


def test_multivariate_options_are_refused_for_one_response(data):
    model = fr.lm("y ~ x", data)
    with pytest.raises(fr.OptionError, match=r"test='roy'.* lm"):
        model.anova(test="roy")
    with pytest.raises(fr.OptionError, match=r"scale='class'.* lm"):
        model.predict(scale="class")


def test_dask_equals_memory(data):
    partitioned = dd.from_pandas(data, npartitions=3)
    expected, actual = (fr.lm(FORMULA, rows, cluster="cluster") for rows in (data, partitioned))
    assert_allclose(actual.vcov, expected.vcov, rtol=1e-8, atol=1e-14)
    assert_allclose(actual.means("g"), expected.means("g"), rtol=1e-8)
    pd.testing.assert_frame_equal(
        actual.predict(partitioned, se=True).compute(), expected.predict(se=True)
    )


@pytest.mark.usefixtures("streamed")
def test_streamed_predictions_are_written_with_a_column_for_each_response(data, tmp_path):
    data.to_csv(tmp_path / "data.csv", index=False)
    model, output_path = fr.lm(FORMULA, tmp_path / "data.csv"), tmp_path / "output.csv"
    for _ in range(2):
        model.predict(tmp_path / "data.csv", to=output_path)
    pd.testing.assert_frame_equal(pd.read_csv(output_path), fr.lm(FORMULA, data).fitted)
    model.predict(tmp_path / "data.csv", se=True, to=tmp_path / "errors.parquet")
    assert list(pd.read_parquet(tmp_path / "errors.parquet"))[2:4] == ["u:fit", "y:se"]


def test_robust_covariance_with_a_large_factor_equals_the_sandwich_formula():
    data = simulate_dataset(1500, level_count=40)
    model = fr.lm("cbind(y, count) ~ x + h", data, weights="w", vcov="HC2")
    design, weights = model.model_matrix().to_numpy(), data.w.to_numpy()
    projection = np.linalg.solve(design.T * weights @ design, design.T * weights)
    residuals = model.residuals.to_numpy().T / np.sqrt(1 - (projection * design.T).sum(axis=0))
    influences = np.concatenate(residuals[:, None] * projection)
    assert_allclose(model.vcov, influences @ influences.T, rtol=1e-8, atol=1e-13)


def test_overall_test_is_the_joint_test_of_the_slopes(data):
    model = fr.lm(FORMULA, data)
    expected = model.test(
        [f"{name}:{column} = 0" for name, column in model.coef.drop("Intercept", level=1).index]
    )
    assert model.f_test.df2 == expected.df2
    assert model.f_test.statistic == pytest.approx(expected.statistic)


@pytest.mark.parametrize(("function", "formula"), [(fr.rlm, "~ x"), (fr.lm, "~ 1 | x")])
def test_unsupported_matrix_response_names_the_supported_call(function, formula):
    data = {"x": [1, 1, 2, 2], "u": [1, 3, 2, 5], "v": [9, 7, 8, 4]}
    with pytest.raises(fr.DataError, match=r"Only lm fits several, as cbind\(y1, y2\)"):
        function(f"cbind(u, v) {formula}", data)
