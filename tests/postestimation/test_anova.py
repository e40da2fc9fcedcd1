"""ANOVA tables of terms, and F tests between nested models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases


@parametrize_r_cases("lm")
def test_anova_and_drop1_match_r(case):
    d, weights, _ = load_case_data(case)
    model = fr.lm(case["formula"], d, weights=weights if case["weighted"] else None)
    for anova_type in (1, 2, 3):
        assert_matches_r(
            model.anova(type=anova_type).to_frame()[["df", "sum_sq", "p_value"]],
            case[f"type{anova_type}"],
        )
    assert_matches_r(model.drop1().to_frame()[["rss", "p_value"]], case["drop1"])
    assert_matches_r(model.update(vcov="HC3").anova(type=2)["statistic"], case["robust_type2"])


def test_type3_anova_is_invariant_to_contrast_coding(d):
    treatment, helmert = fr.lm("y ~ g * h", d), fr.lm("y ~ C(g, contr.helmert) * h", d)
    assert_allclose(treatment.anova(type=3)["sum_sq"], helmert.anova(type=3)["sum_sq"])


def test_empty_cell_reduces_interaction_df_and_type3_raises(d):
    model = fr.lm("y ~ g * h", d[(d.g != "c") | (d.h != "h01")])
    assert model.anova(type=2)["df"]["g:h"] == 5
    with pytest.raises(fr.FitError, match="empty cells"):
        model.anova(type=3)


def test_unsorted_nested_models_match_sequential_anova(d):
    models = [fr.lm(formula, d) for formula in ("y ~ x + g + z", "y ~ x", "y ~ x + g")]
    table = fr.anova(*models, models[1])
    assert_allclose(table["p_value"].iloc[1:], models[0].anova()["p_value"][["g", "z"]])


@pytest.mark.parametrize(
    ("small", "large"),
    [("x", "poly(x, 2)"), ("count", "C(count)"), ("I(x + z)", "x + z"), ("1", "0 + g")],
)
def test_nesting_is_determined_by_column_space(d, small, large):
    first, second = fr.lm(f"y ~ {small}", d), fr.lm(f"y ~ {large}", d)
    assert first.anova(second)["sum_sq"].iloc[1] == pytest.approx(first.rss - second.rss)


@pytest.mark.parametrize(
    ("fit_other_model", "message"),
    [
        (lambda d: fr.lm("y ~ x + z", d[1:]), "different rows"),
        (lambda d: fr.lm("I(2 * y) ~ x + z", d[:-1]), "response"),
        (lambda d: fr.lm("y ~ x + z", d[:-1], weights="w"), "weights"),
        (lambda d: fr.lm("y ~ x + z + offset(u)", d[:-1]), "offset"),
        (lambda d: fr.lm("y ~ z + g", d[:-1]), "not nested"),
        (lambda d: fr.lm("y ~ x + z", d[:-1].assign(x=d.u)), "not nested"),
        (lambda d: fr.lasso("y ~ x + z", d[:-1], penalty=1), "cross_validate"),
    ],
)
def test_anova_rejects_incomparable_models(d, fit_other_model, message):
    with pytest.raises(fr.ComparisonError, match=message):
        fr.anova(fr.lm("y ~ x", d[:-1]), fit_other_model(d))


def test_rows_common_matches_refit_on_complete_rows(d):
    d.loc[:4, "z"] = np.nan
    actual = fr.anova(fr.lm("y ~ x", d), fr.lm("y ~ x + z", d), rows="common")
    assert_allclose(actual, fr.anova(fr.lm("y ~ x", d[5:]), fr.lm("y ~ x + z", d[5:])))


def test_all_term_tests_use_clustered_covariance(d):
    small, large = (fr.lm(formula, d, cluster="count") for formula in ("y ~ x", "y ~ x + u"))
    expected = large.tidy()["p_value"]["u"]
    for table in (fr.anova(small, large), small.add1("~ . + u"), large.drop1()):
        assert table["p_value"].iloc[-1] == pytest.approx(expected)
        assert "clustered by count" in str(table)
    assert large.test("u = 0").p_value == pytest.approx(expected)
    assert large.anova()["p_value"]["u"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "formula", ["y ~ x + g + z", "y ~ 0 + g + x + z", "y ~ x + g + I(2 * x) + z"]
)
def test_robust_sequential_anova_tests_orthogonal_effects_of_each_term(d, formula):
    model = fr.lm(formula, d, vcov="HC0")
    table = model.anova().to_frame()[:-1].query("df > 0")
    basis = np.linalg.qr(fr.model_matrix(formula, d).loc[:, model.coef.notna()])[0]
    end_columns = model.rank - table["df"].sum() + table["df"].cumsum()
    for term, end in end_columns.items():
        term_basis = basis[:, end - table["df"][term] : end]
        effects, scores = d.y @ term_basis, term_basis * model.residuals.to_numpy()[:, None]
        expected = effects @ np.linalg.solve(scores.T @ scores, effects) / len(effects)
        assert table["statistic"][term] == pytest.approx(expected)
    assert table["p_value"]["z"] == pytest.approx(model.anova(type=2)["p_value"]["z"])


def test_robust_sequential_anova_is_invariant_to_later_effects():
    a, b = np.tile([0, 1], 100), np.repeat([0, 1], 100)
    noise = np.random.default_rng(0).normal(size=200) * np.where(a == b, 1, 2)
    fits = (fr.lm("y ~ a + b", {"a": a, "b": b, "y": k * b + noise}, vcov="HC3") for k in (0, 10))
    assert_allclose(*(fit.anova()["statistic"]["a"] for fit in fits))


def test_nonconvex_glm_has_lower_deviance_than_its_submodel():
    generator = np.random.default_rng(39)
    d = {name: generator.uniform(0, high, 30) for name, high in zip("xzw", (3, 3, 1), strict=True)}
    d["y"] = generator.gamma(2, 0.5, 30) / (0.2 + d["x"] + 0.5 * d["z"])
    model = fr.glm("y ~ x + z + w", d, "inverse_gaussian", "identity")
    reduced = model.update(". ~ . - w")
    assert reduced.deviance > model.deviance
    for table in model.drop1(), model.anova(type=2):
        assert table["sum_sq"]["w"] == pytest.approx(reduced.deviance - model.deviance)
