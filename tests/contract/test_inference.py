"""In every model with standard errors, the tests and intervals agree with the covariance."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import formreg as fr
from formreg.api.regression import RegressionModel
from tests.contract.examples import list_flat_names, parametrize_examples
from tests.contract.test_operations import OPERATIONS

parametrize_regressions = parametrize_examples(RegressionModel, with_searches=False)


@parametrize_regressions
def test_covariance_is_symmetric_with_squared_standard_errors_on_its_diagonal(example):
    model = example.fit_model()
    names = model.coef.dropna().index
    covariance = model.vcov.loc[names, names].to_numpy()
    # An equation for each outcome repeats the design's columns, and thresholds are not in coef.
    # Nor are absorbed effects, of which each factor after the first has a reference level.
    level_counts = list(map(len, getattr(model, "fixed_effects", {}).values()))
    effect_count = sum(level_counts) - len(level_counts[1:])
    assert len(names) + len(getattr(model, "thresholds", ())) + effect_count in {
        model.rank,
        model.rank * len(pd.DataFrame(model.fitted).columns),
    }
    assert model.se.isna().equals(model.coef.isna())
    assert_allclose(covariance, covariance.T, atol=1e-14)
    assert_allclose(np.sqrt(np.diag(covariance)), model.se[names], rtol=1e-10)
    assert np.linalg.eigvalsh(covariance)[0] > 0


@parametrize_regressions
def test_aliased_column_has_no_estimate_and_changes_no_other(example, tmp_path):
    model = example.fit_model().update(f". ~ . + {example.extra_term}")
    data = example.simulate_data()
    data["duplicate"] = data[example.extra_term]
    aliased = model.update(". ~ . + duplicate", data=data)
    aliased.save(tmp_path / "model.json")
    for candidate in (aliased, fr.load(tmp_path / "model.json")):
        assert candidate.rank == model.rank
        assert candidate.coef.isna().any()
        assert_allclose(candidate.coef.dropna(), model.coef, example.rtol)
        assert_allclose(candidate.se.dropna(), model.se, example.rtol)
        assert_allclose(candidate.predict(data), model.fitted, example.rtol)


@parametrize_regressions
def test_tidy_agrees_with_coef_se_and_confint(example):
    model = example.fit_model()
    table = model.tidy()
    assert_allclose(table[["estimate", "se"]].T, [model.coef, model.se], rtol=1e-12)
    assert_allclose(table["statistic"], model.coef / model.se, rtol=1e-12)
    # A likelihood model may default to profile intervals, which only approximate Wald's.
    deviations = (model.confint() - table[["lower", "upper"]]).div(model.se, axis=0)
    assert deviations.dropna().abs().max(axis=None) < 0.5
    assert model.glance()["nobs"].tolist() == [model.nobs]


@parametrize_regressions
def test_wald_interval_at_the_level_of_the_p_value_ends_at_zero(example):
    model = example.fit_model()
    p_values = model.tidy()["p_value"]
    name = p_values.idxmax()
    limits = model.tidy(1 - p_values[name]).loc[name, ["lower", "upper"]]
    assert limits.abs().min() < 1e-8 * model.se[name]


@parametrize_regressions
def test_linear_hypothesis_statistic_follows_from_the_covariance(example):
    model = example.fit_model()
    first, second = model.coef.dropna().index[-2:]
    first_name, second_name = list_flat_names([first, second])
    assert model.test(f"{first_name} = 0").p_value == pytest.approx(model.tidy()["p_value"][first])
    variance = np.array([1, -2]) @ model.vcov.loc[[first, second], [first, second]] @ [1, -2]
    expected = (model.coef[first] - 2 * model.coef[second] - 0.5) ** 2 / variance
    test = model.test(f"{first_name} - 2 * {second_name} = 0.5")
    assert test.statistic == pytest.approx(expected)
    # No reference distribution has lighter tails than the asymptotic one.
    assert test.p_value >= stats.chi2.sf(expected, 1) * (1 - 1e-6)


@parametrize_regressions
def test_pairwise_estimates_are_differences_of_means(example):
    model = example.fit_model()
    level_count = example.simulate_data()[example.factor].nunique()
    means = model.means(example.factor)["estimate"].to_numpy().reshape(-1, level_count)
    first, second = np.triu_indices(level_count, 1)
    differences = (means[:, first] - means[:, second]).ravel()
    assert_allclose(model.pairwise(example.factor)["estimate"], differences, 1e-9)


@parametrize_regressions
@pytest.mark.parametrize(
    "operation",
    ["anova_1", "anova_2", "anova_3", "drop1", "add1", "step_p", "means", "pairwise", "slopes"],
)
def test_result_is_invariant_to_contrast_coding(example, operation):
    if operation in example.unsupported or (operation == "slopes" and not example.covariate):
        pytest.skip(f"{operation} is not defined for this example")
    recoded_factor = f"C({example.factor}, contr.helmert)"
    formula = re.sub(rf"\b{example.factor}\b", recoded_factor, example.formula, count=1)
    models = example.fit_model(), replace(example, formula=formula).fit_model()
    expected, actual = (
        OPERATIONS[operation].run(model, example).to_frame().select_dtypes("number")
        for model in models
    )
    assert expected.notna().any(axis=None)
    assert_allclose(actual, expected, rtol=100 * example.rtol, atol=example.rtol)


@parametrize_regressions
def test_comparison_of_nested_models_equals_add1(example):
    if "add1" in example.unsupported:
        pytest.skip("add1 is not defined for this example")
    model = example.fit_model()
    comparison = fr.anova(model, model.update(f". ~ . + {example.extra_term}")).to_frame()
    addition = OPERATIONS["add1"].run(model, example).to_frame()
    assert comparison["df"].iloc[-1] == addition["df"].iloc[-1]
    # As in MASS, add1 fixes theta, and a comparison of two models estimates it in each.
    if example.options.get("family") != "negative_binomial":
        assert comparison["p_value"].iloc[-1] == pytest.approx(addition["p_value"].iloc[-1], 1e-5)
