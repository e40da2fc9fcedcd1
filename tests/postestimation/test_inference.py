"""Robust covariances, linear hypotheses, and the coverage of intervals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases


@parametrize_r_cases("lm")
def test_robust_standard_errors_match_r_sandwich(case):
    d, weights, clusters = load_case_data(case)
    model = fr.lm(case["formula"], d, weights=weights if case["weighted"] else None)
    assert_matches_r(np.transpose([model.update(vcov=f"HC{k}").se for k in range(4)]), case["hc"])
    assert_matches_r(model.update(cluster=clusters).se, case["clustered"])
    assert_matches_r(model.update(vcov="HAC", lags=3).se, case["hac"])


def test_two_way_cluster_covariance_follows_inclusion_exclusion(d):
    def compute_covariance(cluster):
        return fr.lm("y ~ x + z", d.assign(both=d.h + d["count"].astype(str)), cluster=cluster).vcov

    values, vectors = np.linalg.eigh(
        compute_covariance("h") + compute_covariance("count") - compute_covariance("both")
    )
    assert_allclose(
        compute_covariance(["h", "count"]), (vectors * np.maximum(values, 0)) @ vectors.T
    )


@parametrize_r_cases("means")
def test_means_and_hypotheses_match_emmeans_and_car(case):
    model = fr.lm(case["formula"], load_case_data(case)[0])
    assert_matches_r(
        model.means("rank", "discipline").to_frame()[["estimate", "se", "lower"]], case["means"]
    )
    tukey = model.pairwise("rank", "discipline").to_frame()
    assert_matches_r(tukey[["estimate", "p_value", "lower"]], case["tukey"], rtol=1e-5, atol=1e-9)
    assert_matches_r(model.pairwise("rank", "discipline", "holm")["p_value"], case["holm"])
    assert_matches_r(
        model.slopes("yrs.service", "sex").to_frame()[["estimate", "se"]], case["slopes"]
    )
    assert_matches_r(
        model.test(["rank[T.Prof] = 2 * rank[T.AsstProf]", "yrs.service = 100"]).statistic,
        case["hypothesis"],
    )
    assert_matches_r(model.boxcox().power, case["boxcox"], rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: fr.lm("y ~ x + z", d).test("x = zz"), "no coefficient 'zz'"),
        (lambda d: fr.lm("y ~ x + z", d).test("x * z = 0"), "linear"),
        (lambda d: fr.lm("y ~ x", d).test(["x = 0", "x = 1"]), "contradicts"),
        (lambda d: fr.lm("y ~ x", d.assign(site=1), cluster="site"), "site has a single group"),
        (
            lambda d: fr.lm("y ~ x", d.assign(site=d.g.mask(d.index == 7)), cluster="site"),
            r"site is missing.*index 7",
        ),
        (lambda d: fr.lm("y ~ x", d, vcov="HC4"), "'HC3'"),
        (lambda d: fr.lm("y ~ x + g", d).means("x"), "covariate"),
    ],
)
def test_error_message_identifies_invalid_input(d, call, message):
    with pytest.raises(fr.FormregError, match=message):
        call(d)


def test_intervals_and_f_test_have_nominal_level():
    generator, is_covered, trial_count = np.random.default_rng(0), [], 1000
    for _ in range(trial_count):
        x, z, noise = generator.normal(size=(3, 61))
        d = {
            "x": x[1:],
            "z": z[1:],
            "y": (x + noise)[1:],
            "y_heteroskedastic": (x + np.abs(x) * noise)[1:],
        }
        model = fr.lm("y ~ x", d)
        intervals = (
            (model.confint().loc["x"], 1),
            (model.predict({"x": x[:1]}, "confidence").iloc[0], x[0]),
            (model.predict({"x": x[:1]}, "prediction").iloc[0], x[0] + noise[0]),
            (fr.lm("y_heteroskedastic ~ x", d, vcov="HC3").confint().loc["x"], 1),
        )
        is_not_rejected = model.anova(fr.lm("y ~ x * z", d))["p_value"].iloc[1] > 0.05
        is_covered.append(
            [
                *(
                    limits["lower"] < true_value < limits["upper"]
                    for limits, true_value in intervals
                ),
                is_not_rejected,
            ]
        )
    assert_allclose(np.mean(is_covered, axis=0), 0.95, atol=3 * np.sqrt(0.05 * 0.95 / trial_count))


def test_cluster_sum_expression_is_two_way_clustering(d):
    d["firm"], d["year"] = d.index // 10, d.index % 10
    two_way = fr.lm("y ~ x", d, cluster=["firm", "year"]).se
    assert_allclose(fr.lm("y ~ x", d, cluster="firm + year").se, two_way)
    assert_allclose(fr.lm("y ~ x", d, cluster=d[["firm", "year"]].to_numpy()).se, two_way)
    one_way = fr.lm("y ~ x", d, cluster=d.firm + d.year).se
    assert_allclose(fr.lm("y ~ x", d, cluster="I(firm + year)").se, one_way)
    with pytest.raises(fr.OptionError, match=r"interaction\(firm, year\)"):
        fr.lm("y ~ x", d, cluster="firm * year")


def test_hypothesis_sign_applies_to_whole_interaction_name(d):
    model = fr.lm("y ~ x * g", d)
    assert model.test("-x:g[T.b] = 1").statistic == pytest.approx(
        model.test("x:g[T.b] = -1").statistic
    )


def test_boxcox_suggestion_parenthesizes_compound_response():
    x = np.arange(1.0, 21)
    model = fr.lm("y + 1 ~ x", {"x": x, "y": 1 / (0.01 * x + 0.001 * np.sin(x)) - 1})
    assert "I(1 / (y + 1))" in str(model.boxcox())
