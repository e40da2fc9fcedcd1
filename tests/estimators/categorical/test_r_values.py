"""`polr` and `multinom` against ordinal, nnet, car, emmeans and marginaleffects."""

import json
from pathlib import Path

import pandas as pd
import pytest

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data

R_CASES = json.loads((Path(__file__).parents[2] / "r" / "categorical.json").read_text("utf-8"))


def parametrize_cases(group):
    cases = R_CASES[group]
    names = [f"{case.get('link', 'logit')}: {case['formula']}" for case in cases]
    return pytest.mark.parametrize("case", cases, ids=names)


def fit_case(function, case, **options):
    """Return the model of `case`, and its data."""
    data = load_case_data(case)[0]
    response = case["formula"].split()[0]
    data[response] = pd.Categorical(data[response], case["levels"], ordered=True)
    return function(case["formula"], data, weights=case["weights"], **options), data


@parametrize_cases("ordinal")
def test_polr_matches_clm(case):
    model, data = fit_case(fr.polr, case, link=case["link"])
    for name in ("coef", "se", "thresholds", "loglik", "aic", "bic", "df_resid"):
        assert_matches_r(getattr(model, name), case[name], rtol=1e-7)
    thresholds = model.estimate([f"`{name}`" for name in model.thresholds.index])
    assert_matches_r(thresholds["se"], case["threshold_se"], rtol=1e-7)
    assert_matches_r(model.predict(data.head(4)), case["probabilities"])
    predictions = model.predict(data.head(4), se=True)
    assert_matches_r(predictions["se"], case["probability_se"], rtol=1e-7)
    assert_matches_r(model.drop1()["statistic"].iloc[1:], case["drop1_statistic"])
    # R interpolates its profile by a spline.
    assert_matches_r(model.confint(), case["confint"], atol=1e-6)
    checks = model.check().to_frame().iloc[1:]
    assert_matches_r(checks["df"], case["nominal_df"])
    assert_matches_r(checks["statistic"], case["nominal_statistic"], atol=1e-8)
    means = model.means(case["variables"][0])
    assert_matches_r(means["estimate"], case["means"], rtol=1e-7)
    assert_matches_r(means["se"], case["mean_se"], rtol=1e-7)


@parametrize_cases("multinomial")
def test_multinom_matches_nnet(case):
    model, data = fit_case(fr.multinom, case)
    for name in ("loglik", "aic", "bic"):
        assert_matches_r(getattr(model, name), case[name])
    for anova_type in (2, 3):
        statistics = model.anova(type=anova_type)["statistic"][model.terms]
        # car refits with nnet's default tolerance, 1e-8 of the deviance.
        assert_matches_r(
            statistics, case[f"type{anova_type}_statistic"], atol=1e-8 * model.deviance
        )
    # nnet's quasi-Newton iteration stops about six digits from the maximum.
    tolerances = {"rtol": 1e-6, "atol": 1e-6}
    assert_matches_r(model.coef, case["coef"], **tolerances)
    assert_matches_r(model.se, case["se"], **tolerances)
    assert_matches_r(model.predict(data.head(4)), case["probabilities"], **tolerances)
    means = model.means(case["variables"][0], scale="response")
    assert_matches_r(means["estimate"], case["means"], **tolerances)
    assert_matches_r(means["se"], case["mean_se"], **tolerances)
    effects = model.marginal_effects(case["variables"][1], weighted=False)
    assert_matches_r(effects["estimate"], case["effects"], **tolerances)
    assert_matches_r(effects["se"], case["effect_se"], **tolerances)
