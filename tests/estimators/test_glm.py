"""Generalised lm_fit models, against R and against direct maximisation of the likelihood."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases, simulate_dataset


@parametrize_r_cases("glm")
def test_glm_matches_r(case):
    model = fr.glm(case["formula"], load_case_data(case)[0], case["family"], case["link"])
    assert_matches_r(model.tidy().iloc[:, :3], case["tidy"][: 3 * model.rank], rtol=1e-6)
    assert_matches_r(
        [model.deviance, model.null_deviance, model.dispersion, model.aic],
        case["glance"],
        rtol=1e-6,
    )
    # R interpolates its profile, so its limits are compared in units of the standard error.
    standardized_errors = (
        model.confint().to_numpy().T - np.reshape(case["profile"], (2, -1))
    ) / model.se.to_numpy()
    assert_allclose(standardized_errors, 0, atol=1e-5)
    assert_matches_r(model.anova()["p_value"][:-1], case["type1"], rtol=1e-5)
    assert_matches_r(model.drop1()["p_value"][1:], case["drop1"], rtol=1e-5)
    influence = model.influence()
    row_statistics = np.column_stack(
        [model.residuals, model.resid("pearson"), influence["leverage"], influence["cooks_d"]]
    )
    assert_matches_r(row_statistics[:3], case["residuals"], rtol=1e-6)
    assert_matches_r(model.update(vcov="HC3").se, case["hc3"], rtol=1e-6)


@parametrize_r_cases("negative_binomial")
def test_negative_binomial_matches_mass_glm_nb(case):
    model = fr.glm(case["formula"], load_case_data(case)[0], "negative_binomial")
    assert_matches_r(model.tidy().iloc[:, :2], case["tidy"], rtol=1e-6)
    assert_matches_r([model.theta, model.deviance, model.aic], case["glance"], rtol=1e-6)
    assert_matches_r(model.anova()["statistic"][:-1], case["type1"], rtol=1e-6)
    assert_matches_r(model.drop1()["aic"], case["drop1"], rtol=1e-6)
    assert_matches_r(model.influence()["studentized"][:3], case["studentized"], rtol=1e-6)


def test_binomial_response_encodings_give_equal_coefficients(d):
    data = d.assign(answer=d.event.map({0: "no", 1: "yes"}), is_event=d.event == 1)
    cells = data.groupby("g", as_index=False).agg(
        successes=("event", "sum"), trials=("event", "size")
    )
    expected = fr.glm("event ~ g", d, "binomial").tidy()
    for model in (
        fr.glm("answer ~ g", data, "binomial"),
        fr.glm("is_event ~ g", data, "binomial"),
        fr.glm("cbind(successes, trials - successes) ~ g", cells, "binomial"),
        fr.glm("successes / trials ~ g", cells, "binomial", weights="trials"),
    ):
        assert_allclose(model.tidy(), expected, rtol=1e-6, atol=1e-8)
    assert fr.glm("answer ~ g", data, "binomial").summary().notes == ["The event is answer = yes."]


def test_warm_started_fit_solves_score_equations():
    d = simulate_dataset(80_000, level_count=20)
    model = fr.glm("event ~ x + h + I(2 * x)", d, "binomial")
    assert_allclose(fr.model_matrix("x + h", d).T @ model.resid("response"), 0, atol=1e-5)
    assert np.isnan(model.coef["I(2 * x)"])


def test_intervals_are_back_transformed_from_link_scale(d):
    model = fr.glm("count ~ x", d, "poisson")
    assert_allclose(
        model.predict(d, "confidence"), np.exp(model.predict(d, "confidence", scale="link"))
    )
    assert_allclose(
        model.tidy(exponentiate=True)["lower"], np.exp(model.confint(method="wald")["lower"])
    )


@pytest.mark.parametrize(
    ("build_response", "family", "term"),
    [
        (lambda d: d.z > 0.2, "binomial", "z"),
        (lambda d: d.event | (d.g == "b"), "binomial", "g"),
        (lambda d: d["count"] * (d.g != "c"), "poisson", "g"),
    ],
    ids=["complete", "quasi-complete", "zero counts"],
)
def test_separation_warning_names_separating_term(d, build_response, family, term):
    with pytest.warns(fr.FormregWarning, match=f"separation by '{term}':"):
        model = fr.glm("y ~ x + z + g", d.assign(y=build_response(d)), family)
    assert f"Separation by '{term}'" in str(model.summary())


def test_large_finite_coefficient_is_not_reported_as_separation(d):
    d["y"] = (d.z > 0) ^ (d.z.abs() < 0.08)
    assert fr.glm("y ~ z", d, "binomial").summary().notes == ["The event is y = True."]


@pytest.mark.parametrize(
    ("formula", "family", "message_pattern"),
    [
        ("count ~ x", "binomial", "0 to 1.*count is"),
        ("x ~ z", "poisson", "0 or more.*x is -"),
        ("count ~ x", "gamma", "count is 0"),
        ("g ~ x", "binomial", "two levels"),
    ],
)
def test_out_of_range_response_raises_with_offending_value(d, formula, family, message_pattern):
    with pytest.raises(fr.DataError, match=message_pattern):
        fr.glm(formula, d, family)


def test_check_detects_poisson_overdispersion(d):
    assert (
        "quasipoisson"
        in fr.glm("I(3 * count) ~ x", d, "poisson").check()["finding"]["overdispersion"]
    )


def test_gaussian_identity_glm_equals_lm(d):
    glm_fit, lm_fit = fr.glm("y ~ x * g", d, weights="w"), fr.lm("y ~ x * g", d, weights="w")
    assert_allclose(glm_fit.tidy(), lm_fit.tidy(), rtol=1e-7)
    assert_allclose(glm_fit.pairwise("g"), lm_fit.pairwise("g"), rtol=1e-7)
    assert_allclose(glm_fit.anova(type=3)["p_value"], lm_fit.anova(type=3)["p_value"], rtol=1e-6)
    assert glm_fit.aic == pytest.approx(lm_fit.aic)


def test_mean_diverging_to_link_pole_raises_fit_error():
    with pytest.raises(fr.FitError, match="did not converge"):
        fr.glm("y ~ x", {"x": range(1, 7), "y": [1, 1, 2, 5, 30, 8]}, "inverse_gaussian", "inverse")


def test_inverse_link_deviance_is_below_null_deviance():
    data = {"x": range(1, 9), "y": [1.2, 2.6, 0.7, 2.2, 9.1, 3.2, 4.4, 3.8]}
    model = fr.glm("y ~ x", data, "gaussian", "inverse")
    assert model.deviance < model.null_deviance


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
def test_separation_is_detected_for_each_binomial_link(link):
    with pytest.warns(fr.FormregWarning, match="separation by 'x'"):
        fr.glm("y ~ x", {"x": range(8), "y": [0] * 4 + [1] * 4}, "binomial", link)


@pytest.mark.parametrize("seed", [2, 15, 25, 28])
@pytest.mark.parametrize("link", ["log", "identity"])
def test_small_negative_binomial_fit_has_zero_gradient(seed, link):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=30).round(1)
    y = rng.poisson(np.exp(1 + 0.5 * x) * rng.gamma(1, 1, 30))
    model = fr.glm("y ~ x", {"x": x, "y": y}, "negative_binomial", link)

    def compute_loglik(intercept, slope, theta):
        mean = intercept + slope * x if link == "identity" else np.exp(intercept + slope * x)
        return stats.nbinom.logpmf(y, theta, theta / (theta + mean)).sum()

    estimate = np.array([*model.coef, model.theta])
    assert compute_loglik(*estimate) == pytest.approx(model.loglik)
    gradient = [
        (compute_loglik(*estimate + step) - compute_loglik(*estimate - step)) / 2e-5
        for step in 1e-5 * np.eye(3)
    ]
    assert gradient == pytest.approx([0, 0, 0], abs=1e-5)


def test_negative_binomial_fit_on_the_boundary_warns():
    rng = np.random.default_rng(3)
    x = rng.normal(size=30).round(1)
    y = rng.poisson(np.exp(1 + 0.5 * x) * rng.gamma(1, 1, 30))
    with pytest.warns(fr.FormregWarning, match="boundary"):
        fr.glm("y ~ x", {"x": x, "y": y}, "negative_binomial", "sqrt")


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_interaction_fit_is_invariant_to_large_covariate_origin(family):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        d = pd.DataFrame({"x": rng.integers(1, 5, 150), "g": rng.choice(list("abc"), 150)})
        d["k"] = rng.negative_binomial(3, 3 / (4 + d.x))
        centered, shifted = (
            fr.glm("k ~ x * g", d.assign(x=d.x + origin), family) for origin in (0, 1.7e9)
        )
        assert_allclose(shifted.fitted, centered.fitted, rtol=1e-5)


def test_anova_is_nan_only_for_terms_with_infeasible_submodel(d):
    model = fr.glm("w ~ 0 + g + x", d, "gamma")
    expected_row = fr.glm("w ~ g + x", d, "gamma").anova().to_frame().loc["x"]
    for table in (model.anova(), model.anova(type=2)):
        assert table["df"]["g"] == 3 and np.isnan(table["p_value"]["g"])
        assert table["p_value"]["x"] == pytest.approx(expected_row["p_value"])
        assert "cannot be fitted" in str(table)
    assert np.isfinite(model.update(vcov="HC0").anova(type=2)["p_value"]["g"])
    with pytest.raises(fr.FitError, match="cannot be fitted"):
        model.step()


@pytest.mark.parametrize(
    "response",
    [
        "relevel(factor(event + 1), ref=2)",
        "relevel(factor(event == 1), ref=TRUE)",
        "factor(event == 1, levels=c(TRUE, FALSE))",
    ],
)
def test_binomial_event_is_second_declared_level(d, response):
    flipped, original = (fr.glm(f"{lhs} ~ x", d, "binomial") for lhs in (response, "event"))
    assert_allclose(flipped.coef, -original.coef)
    assert "The event is" in str(fr.compare(flipped, original))


def test_update_family_keeps_link_only_if_supported(d):
    probit = fr.glm("event ~ x", d, "binomial", "probit")
    assert_allclose(probit.update(family="quasibinomial").coef, probit.coef)
    assert probit.update(family="poisson").link == "log"


def test_check_detects_overdispersion_when_all_proportions_are_0_or_1():
    checks = fr.glm("cbind(s, 10 - s) ~ 1", {"s": [0, 10] * 10}, "binomial").check()
    assert checks["statistic"]["overdispersion"] == pytest.approx(200 / 19)
    assert checks["p_value"]["overdispersion"] < 1e-20


def test_theta_is_global_maximum_despite_one_large_count():
    y = np.array(
        [0] * 10 + [1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 25, 2000]
    )
    model = fr.glm("y ~ g", {"y": y, "g": ["a"] * 30 + ["b"]}, "negative_binomial")
    means = np.append(np.full(30, y[:30].mean()), 2000)
    optimum = optimize.minimize_scalar(
        lambda theta: -stats.nbinom.logpmf(y, theta, theta / (theta + means)).sum(), bounds=(0.1, 9)
    )
    assert_allclose([model.theta, model.loglik], [optimum.x, -optimum.fun], rtol=1e-4)


def test_profile_limit_is_infinite_when_zero_mean_is_within_cutoff():
    y = np.array([1, 0.3, 2, 0.7, 5, 7, 9, 4])
    model = fr.glm("y ~ g", {"y": y, "g": list("aaaabbbb")}, "gaussian", "log")
    half_width = stats.norm.isf(0.025) * np.sqrt(model.dispersion / 4)
    assert_allclose(
        model.confint().iloc[0], [-np.inf, np.log(y[:4].mean() + half_width)], rtol=1e-6
    )


@pytest.mark.filterwarnings("ignore:separation")
def test_profile_interval_for_ratio_of_zero_rates_is_unbounded():
    d = {"y": [0] * 10 + [3, 2, 5, 1, 4], "g": np.repeat(list("abc"), 5)}
    assert fr.glm("y ~ g", d, "poisson").confint().iloc[1].tolist() == [-np.inf, np.inf]


def test_anova_rejects_models_with_different_events(d):
    d["answer"] = np.where(d.event, "yes", "no")
    formulas = "relevel(answer, 'yes') ~ x", "answer ~ x + z"
    with pytest.raises(fr.ComparisonError, match="the event is 'no' in one"):
        fr.anova(*(fr.glm(formula, d, "binomial", "cloglog") for formula in formulas))


LOG_PROBABILITIES = {
    "logit": lambda eta: (special.log_expit(eta), special.log_expit(-eta)),
    "probit": lambda eta: (special.log_ndtr(eta), special.log_ndtr(-eta)),
    "cloglog": lambda eta: (np.log(-np.expm1(-np.exp(eta))), -np.exp(eta)),
}


@pytest.mark.parametrize(
    ("link", "row_count"), [("logit", 10_000), ("probit", 500), ("cloglog", 500)]
)
@pytest.mark.parametrize("event", [0, 1])
def test_deviance_is_exact_for_row_with_extreme_probability(link, row_count, event):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    y = (rng.random(row_count) < special.expit(2 * x)) * 1
    x[0], y[0] = 30 if link == "logit" else 12, 0
    model = fr.glm("y ~ x", {"x": x, "y": y == event}, "binomial", link)

    def compute_deviance(intercept, slope):
        return -2 * np.where(y == event, *LOG_PROBABILITIES[link](intercept + slope * x)).sum()

    optimum = optimize.minimize(
        lambda b: compute_deviance(*b), [0, 0.01], method="Nelder-Mead", tol=1e-9
    )
    assert_allclose([*model.coef, model.deviance], [*optimum.x, optimum.fun], atol=1e-5)
    assert np.square(model.residuals).sum() == pytest.approx(optimum.fun)
    for limit in model.confint().loc["x"]:
        profiled = optimize.minimize_scalar(compute_deviance, bounds=(-3, 3), args=(limit,)).fun
        assert profiled - optimum.fun == pytest.approx(stats.chi2.isf(0.05, 1), abs=1e-4)


@pytest.mark.filterwarnings("ignore:separation")
def test_theta_is_unchanged_by_levels_with_only_zero_counts():
    d = pd.DataFrame({"y": [0, 4, 0, 0, 0, 80, 13, 0, 13, 0, 0, 45, 0, 0, 12, 0, 0, 0]})
    d["x"] = np.array([-6, 10, -6, -1, 2, 24, 13, -3, 14, -8, -5, 19, 8, -4, 12, 4, -7, -14]) / 10
    d["g"] = list("abcdef") * 3
    full_fit, nonzero_fit = (
        fr.glm("y ~ x + g", rows, "negative_binomial") for rows in (d, d[~d.g.isin(["d", "e"])])
    )
    assert full_fit.theta == pytest.approx(nonzero_fit.theta, rel=1e-5)
