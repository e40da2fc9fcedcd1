"""Influence measures, collinearity, residual tests and the Box-Cox power."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases


@parametrize_r_cases("lm")
def test_influence_and_vif_match_r(case):
    d, weights, _ = load_case_data(case)
    model = fr.lm(case["formula"], d, weights=weights if case["weighted"] else None)
    assert_matches_r(model.influence()[:4], case["influence"])
    assert_matches_r(model.dfbetas()[:2], case["dfbetas"])
    assert_matches_r(model.vif()["vif"], case["vif"])


@parametrize_r_cases("checks")
def test_residual_tests_match_lmtest(case):
    table = fr.lm(case["formula"], load_case_data(case)[0]).check().to_frame()[:5]
    assert_matches_r(table["statistic"], case["statistic"], rtol=1e-6)
    assert_matches_r(table["p_value"], case["p_value"], rtol=1e-5)


def test_unit_leverage_gives_nan_influence_and_hc3(d):
    d.loc[0, "g"] = "singleton"
    model = fr.lm("y ~ x + g", d)
    assert model.influence().iloc[0].isna().tolist() == [False] + [True] * 5
    assert "leverage 1" in model.check()["finding"]["leverage"]
    with pytest.warns(fr.FormregWarning, match="leverage 1"):
        assert model.update(vcov="HC3").se.isna().all()


@pytest.mark.parametrize(
    ("add_violation", "check_name", "expected_text"),
    [
        (lambda d: d.assign(y=d.y + 3 * d.x**2), "reset", "poly()"),
        (lambda d: d.assign(y=d.u * np.exp(d.x)), "breusch_pagan", 'vcov="HC3"'),
        (lambda d: d.assign(y=d.u.cumsum()), "breusch_godfrey", 'vcov="HAC"'),
        (lambda d: d.assign(y=d.y + 12 * (d.index == 17)), "outlier", "Row 17"),
        (lambda d: d.assign(z=d.x + 0.45 * d.u), "collinearity", "Moderate"),
        (lambda d: d.assign(z=d.x + 0.1 * d.u), "collinearity", "Severe"),
    ],
)
def test_check_detects_simulated_violation(d, add_violation, check_name, expected_text):
    assert expected_text not in fr.lm("y ~ x + z + g", d).check()["finding"][check_name]
    assert expected_text in fr.lm("y ~ x + z + g", add_violation(d)).check()["finding"][check_name]


def test_correlations_and_alias_equations_match_data(d):
    model = fr.lm("y ~ x + z + I(x - 2 * z + 3)", d)
    assert model.correlations()["x"]["z"] == pytest.approx(d.x.corr(d.z))
    assert model.aliases() == {"I(x - 2 * z + 3)": "3 * Intercept + x - 2 * z"}


@pytest.mark.parametrize("row_count", [30, 50_000])
def test_intercept_only_boxcox_matches_scipy(row_count):
    y = np.random.default_rng(0).gamma(3, size=row_count)
    _, power, interval = stats.boxcox(y, alpha=0.05)
    result = fr.lm("y ~ 1", {"y": y}).boxcox()
    assert_allclose([result.power, *result.interval], [power, *interval], atol=1e-5)


def test_correlations_are_labeled_weighted_when_weights_sum_to_nobs(d):
    assert "Weighted" in str(fr.lm("y ~ x + z", d, weights=[0.5, 1.5] * 60).correlations())


def test_autocorrelation_finding_acknowledges_clustered_covariance(d):
    text = str(
        fr.lm("y ~ z", d.sort_values("x"), cluster="h").check()["finding"]["breusch_godfrey"]
    )
    assert "within each cluster" in text
