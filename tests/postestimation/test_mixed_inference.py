"""Tests of terms, nested comparisons, means and searches for mixed models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import chi2

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, simulate_grouped_dataset

R_CASES = json.loads((Path(__file__).parents[1] / "r" / "mixed_inference.json").read_text())
# lmerTest differentiates numerically, which limits the accuracy of its df.
R_TOLERANCE = 2e-4
# So does glmer, whose variances differ by 1e-3 between finite-difference schemes.
R_HESSIAN_TOLERANCE = 2e-3
# The absolute accuracy of R's ptukey at small df.
R_P_VALUE_TOLERANCE = 1e-6


def load_unbalanced_data(case):
    data = load_case_data(case)[0]
    return data[np.arange(1, len(data) + 1) % 7 != 0]


def assert_table_matches_r(table, columns, expected, rtol=R_TOLERANCE):
    frame = table if isinstance(table, pd.DataFrame) else table.to_frame()
    assert_matches_r(frame[columns], expected, rtol=rtol, atol=R_P_VALUE_TOLERANCE)


def assert_comparisons_match_r(model, reduced_model, expected):
    nested = fr.anova(model, reduced_model).to_frame()[1:]
    assert_table_matches_r(nested, ["n_params", "bic", "statistic", "df"], expected["nested"])
    assert_table_matches_r(model.drop1().to_frame()[1:], ["aic", "statistic"], expected["drop1"])


@pytest.fixture
def grouped():
    return simulate_grouped_dataset()


@pytest.mark.parametrize("case", R_CASES["linear"], ids=lambda case: f"{case['data']}-{case['df']}")
def test_lmer_inference_matches_lmertest_and_emmeans(case):
    data, expected = load_unbalanced_data(case), case["values"]
    model = fr.lmer(case["formula"], data, df=case["df"])
    assert_table_matches_r(model.tidy(), ["estimate", "se", "df"], expected["coefficients"])
    for anova_type in (1, 2, 3):
        columns = ["df", "den_df", "statistic", "p_value"]
        assert_table_matches_r(model.anova(type=anova_type), columns, expected[f"type{anova_type}"])
    means, pairwise = model.means(case["factor"]), model.pairwise(case["factor"])
    assert_table_matches_r(means, ["estimate", "se", "df", "lower"], expected["means"])
    assert_table_matches_r(pairwise, ["df", "p_value", "lower"], expected["pairwise"])
    assert_comparisons_match_r(model, fr.lmer(case["reduced_formula"], data), expected)
    random_tests = model.test_random().to_frame().apply(np.sort)
    assert_table_matches_r(random_tests, ["df", "statistic"], expected["random"])


@pytest.mark.parametrize("case", R_CASES["generalised"], ids=lambda case: case["data"])
def test_glmer_inference_matches_car_and_emmeans(case):
    data, expected = load_unbalanced_data(case), case["values"]
    model = fr.glmer(case["formula"], data, case["family"])
    assert_table_matches_r(
        model.anova(type=2), ["df", "statistic"], expected["type2"], R_HESSIAN_TOLERANCE
    )
    means = model.means(case["factor"], scale="response")
    assert_table_matches_r(
        means, ["estimate", "se", "lower"], expected["means"], R_HESSIAN_TOLERANCE
    )
    assert_comparisons_match_r(model, model.update(case["reduced_formula"]), expected)


@pytest.mark.parametrize("case", R_CASES["profile"], ids=lambda case: case["data"])
def test_profile_intervals_match_lme4(case):
    limits = fr.lmer(case["formula"], load_unbalanced_data(case)).confint(method="profile")
    expected = case["values"]["limits"]
    assert_table_matches_r(limits.sort_values("upper"), ["lower", "upper"], expected)


def test_profile_limit_of_a_coefficient_attains_the_likelihood_threshold(grouped):
    model = fr.lmer("y ~ x + z + (x | h) + (1 | g)", grouped, weights="w", reml=False)
    for limit in model.confint(0.9, method="profile").loc["x"]:
        constrained = model.update(f". ~ . - x + offset({limit!r} * x)")
        assert_allclose(2 * (model.loglik - constrained.loglik), chi2.ppf(0.9, 1), rtol=1e-5)


def compute_dense_deviance(response, columns, groups, factor, sigma):
    """Return -2 log L, profiled over the fixed effects, with `columns` as both X and Z."""
    loadings = columns @ factor
    covariance = (groups[:, None] == groups) * (loadings @ loadings.T)
    root = np.linalg.cholesky(covariance + sigma**2 * np.eye(len(groups)))
    whitened = np.linalg.solve(root, np.column_stack([columns, response]))
    rss = np.linalg.qr(whitened, mode="r")[-1, -1] ** 2
    return 2 * np.log(root.diagonal()).sum() + len(groups) * np.log(2 * np.pi) + rss


def test_profile_limits_of_a_correlated_sd_attain_the_likelihood_threshold():
    data = load_unbalanced_data({"data": "lme4/sleepstudy"})
    model = fr.lmer("Reaction ~ Days + (Days | Subject)", data, reml=False)
    arrays = data.Reaction, np.column_stack([np.ones(len(data)), data.Days]), data.Subject.values
    for sd in model.confint(method="profile").loc["sd(Intercept | Subject)"]:
        optimum = minimize(
            lambda free, sd=sd: compute_dense_deviance(*arrays, [[sd, 0], free[:2]], free[2]),
            [3.0, 5.0, 27.0],
        )
        assert_allclose(optimum.fun + 2 * model.loglik, chi2.ppf(0.95, 1), rtol=1e-5)


def test_profile_limits_of_a_singular_fit_attain_the_likelihood_threshold():
    data = load_unbalanced_data({"data": "lme4/Dyestuff2"})
    model = fr.lmer("Yield ~ 1 + (1 | Batch)", data, reml=False)
    limits = model.confint(method="profile")
    assert limits.loc["sd(Intercept | Batch)", "lower"] == 0
    arrays = data.Yield, np.ones((len(data), 1)), data.Batch.to_numpy()
    for sigma in limits.loc["sigma"]:
        optimum = minimize(
            lambda sd, sigma=sigma: compute_dense_deviance(*arrays, [sd], sigma), [1]
        )
        assert_allclose(optimum.fun + 2 * model.loglik, chi2.ppf(0.95, 1), rtol=1e-5)


def test_single_coefficient_test_agrees_with_its_t_test(grouped):
    model = fr.lmer("y ~ x + g + (x | h)", grouped)
    test, row = model.test("x = 0"), model.tidy().loc["x"]
    assert_allclose([test.statistic, test.df2], [row.statistic**2, row.df])
    assert_allclose(test.p_value, row.p_value)


@pytest.mark.parametrize(
    ("reduced", "full", "df"),
    [
        ("(1 | h)", "(x | h)", 2),
        ("(x || h)", "(x | h)", 1),
        ("(0 + x | h)", "(I(x + 5) | h)", 2),
        ("(1 | h)", "(1 | copy) + (1 | g)", 1),
        ("(x || h)", "(I(x + 1e7) | h)", 1),
        ("(1 | h/g)", "(g | h)", 4),
        ("(1 | g:h)", "(0 + g || h)", 2),
    ],
)
def test_nested_random_structures_are_recognized_by_their_span(grouped, reduced, full, df):
    data = grouped.assign(copy="id" + grouped.h.str[::-1])
    models = [fr.lmer(f"y ~ x + {terms}", data) for terms in (full, reduced)]
    table = fr.anova(*models)
    log_likelihoods = [model.update(reml=False).loglik for model in models]
    assert table["df"].iloc[1] == df
    assert_allclose(table["statistic"].iloc[1], 2 * (log_likelihoods[0] - log_likelihoods[1]))


@pytest.mark.parametrize(
    ("reduced", "full"),
    [
        ("x + (1 | g)", "x + (x | h)"),
        ("x + (0 + z | h)", "x + (x | h)"),
        ("x + (x | h)", "x + z + u + (x || h)"),
        ("x + (x || h)", "x + z + (I(x + 5) || h)"),
        ("z + (1 | h)", "x + (x | h)"),
        ("x + (0 + z | h)", "x + (I(x + 1e7) | h)"),
        ("x + (1 | h:g)", "x + (x + z | h)"),
        ("x + (1 | h:g)", "x + (g || h)"),
        ("x + (1 | g)", "x + (0 + g | h)"),
    ],
)
def test_anova_refuses_mixed_models_that_are_not_nested(grouped, reduced, full):
    with pytest.raises(fr.ComparisonError, match="not nested"):
        fr.anova(fr.lmer(f"y ~ {reduced}", grouped), fr.lmer(f"y ~ {full}", grouped))


def test_anova_refuses_a_larger_linear_model_without_the_random_term(grouped):
    with pytest.raises(fr.ComparisonError, match="not nested"):
        fr.anova(fr.lmer("y ~ x + (1 | h)", grouped), fr.lm("y ~ x + z + u + g", grouped))


def test_anova_of_mixed_models_requires_the_same_rows(grouped):
    grouped.loc[:4, "z"] = np.nan
    reduced, full = fr.lmer("y ~ x + (1 | h)", grouped), fr.lmer("y ~ x + z + (x | h)", grouped)
    with pytest.raises(fr.ComparisonError, match="different rows"):
        fr.anova(reduced, full)
    expected = fr.anova(reduced.update(data=grouped[5:]), full)["statistic"]
    assert_allclose(fr.anova(reduced, full, rows="common")["statistic"], expected)


@pytest.mark.parametrize("weights", [None, "w"])
def test_random_term_test_is_zero_at_a_zero_variance(grouped, weights):
    # The REML likelihood of the model without random terms must be on the same scale.
    data = grouped.assign(y=fr.lm("y ~ x + h", grouped, weights=weights).residuals)
    model = fr.lmer("y ~ x + (1 | h)", data, weights=weights)
    assert model.is_singular
    assert_allclose(model.test_random()["statistic"], 0, atol=1e-8)


def test_step_compares_by_maximum_likelihood_and_returns_a_reml_fit(grouped):
    selected = fr.lmer("y ~ x + z + u + (x | h)", grouped).step(criterion="bic")
    expected = fr.lmer("y ~ x + z + (x | h)", grouped)
    assert_allclose(selected.loglik, expected.loglik)
    assert_allclose(selected.path["bic"].iloc[-1], expected.update(reml=False).bic)


def test_compare_withholds_reml_criteria_of_different_fixed_effects(grouped):
    first, second = (fr.lmer(f"y ~ {terms} + (1 | h)", grouped) for terms in ("x", "x + z"))
    assert "AIC" not in fr.compare(first, second).to_frame().index
    assert "AIC" in fr.compare(first, first.update(". ~ . + (0 + x | h)")).to_frame().index


def test_prediction_for_an_unseen_group_uses_the_fixed_effects(grouped):
    model = fr.lmer("y ~ x + (x | h)", grouped)
    new_rows = pd.DataFrame({"x": [1.0, 1.0, 1.0, 1.0], "h": ["h00", "new", "other", None]})
    with pytest.warns(fr.FormregWarning, match="2 groups of h"):
        predictions = model.predict(new_rows)
    fixed = model.coef.sum()
    seen = fixed + model.random_effects["h"].loc["h00"].sum()
    assert_allclose(predictions, [seen, fixed, fixed, np.nan])
    assert_allclose(model.predict(new_rows[["x"]], random_effects=False), fixed)
    with pytest.raises(fr.OptionError, match="random_effects=False"):
        model.predict(new_rows, interval="confidence")


def test_cross_validation_by_group_scores_fixed_effect_predictions(grouped):
    squared_errors = []
    for _, held_out in grouped.groupby("h"):
        model = fr.lmer("y ~ x + (1 | h)", grouped.drop(held_out.index))
        squared_errors += list((held_out.y - model.predict(held_out, random_effects=False)) ** 2)
    table = fr.cross_validate(fr.lmer("y ~ x + (1 | h)", grouped), folds="h")
    assert_allclose(table["mse"], np.mean(squared_errors))


def test_variance_partition_follows_nakagawa_and_johnson(grouped):
    model = fr.lmer("y ~ x + z + offset(u) + (x | h)", grouped)
    fixed = np.var(grouped[["x", "z"]] @ model.coef[1:], ddof=1)
    columns = np.column_stack([np.ones(len(grouped)), grouped.x])
    random = np.trace(columns @ model.random_cov["h"].to_numpy() @ columns.T) / len(grouped)
    total = fixed + random + model.sigma**2
    assert_allclose(
        [model.icc, model.r2_marginal, model.r2_conditional],
        [random / (total - fixed), fixed / total, (fixed + random) / total],
    )
