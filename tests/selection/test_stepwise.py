"""Stepwise selection."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import load_case_data, parametrize_r_cases, simulate_dataset
from tests.selection.hierarchy import is_hierarchical, normalize_terms

CRITERIA = ["aic", "bic", "cp", "adj_r2", "cv", "p"]


@parametrize_r_cases("step")
def test_step_selects_same_terms_as_r(case):
    d = load_case_data(case)[0]
    model = (
        fr.lm(case["formula"], d)
        if case["family"] == "gaussian"
        else fr.glm(case["formula"], d, case["family"])
    )
    assert normalize_terms(model.step().terms) == normalize_terms(case["backward"])
    assert normalize_terms(model.step("forward").terms) == normalize_terms(case["forward"])
    assert normalize_terms(model.step("both", "bic").terms) == normalize_terms(case["both_bic"])


@given(
    st.integers(0, 999), st.sampled_from(CRITERIA), st.sampled_from(["backward", "forward", "both"])
)
def test_step_preserves_hierarchy_and_matches_direct_fit(seed, criterion, direction):
    d = simulate_dataset(60, seed).assign(y=lambda d: d.y + d.z * d.u + d.x**2)
    start = fr.lm("y ~ (x + z + u + g)^2 + I(x^2)", d)
    selected = start.step(direction, criterion)
    terms = set() if direction == "forward" else set(start.terms)
    for move in selected.path.index[1:]:
        terms ^= {move[2:]}
        assert is_hierarchical(terms)
    assert terms == set(selected.terms)
    assert_allclose(selected.fitted, fr.lm(selected.formula, d).fitted, atol=1e-9)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_step_selects_strong_effects_with_every_criterion(d, criterion):
    selected = fr.lm("y ~ 1", d).step(scope="~ x + z + g + u", criterion=criterion)
    assert {"x", "z", "g"} <= set(selected.terms)
    assert "ignore the search" in selected.summary().notes[-1]


def test_step_respects_keep_and_protect_powers(d):
    model = fr.lm("I(u^2 + z / 9) ~ u + I(u^2) + h", d.assign(u=np.linspace(-2, 2, 120)))
    assert model.step(criterion="bic").terms == ["u", "I(u^2)"]
    assert model.step(criterion="bic", protect_powers=False).terms == ["I(u^2)"]
    assert "h" in model.step(criterion="bic", keep=["h"]).terms


def test_step_uses_rows_complete_over_whole_scope(d):
    d.loc[:9, "u"] = np.nan
    selected = fr.lm("y ~ x", d).step(scope="~ . + z + u", criterion="bic")
    assert (selected.terms, selected.nobs, selected.update(vcov="HC3").nobs) == (
        ["x", "z"],
        110,
        110,
    )


def test_step_without_intercept_recodes_next_factor_after_drop(d):
    selected = fr.lm("y ~ 0 + h + g + x + z", d).step(criterion="bic")
    assert list(selected.coef.index) == ["g[a]", "g[b]", "g[c]", "x", "z"]


def test_forward_step_accepts_more_columns_than_rows():
    d = pd.DataFrame(np.random.default_rng(0).normal(size=(25, 81))).add_prefix("x")
    selected = fr.lm("I(5 * x7 - 4 * x9 + x0) ~ 1", d).step(
        "forward", scope="~ " + " + ".join(d.columns[1:])
    )
    assert selected.df_resid >= 1
    with pytest.raises(fr.FitError, match="forward"):
        fr.lm("x0 ~ .", d).step()


def test_step_trace_prints_candidates_at_each_step(d, capsys):
    fr.lm("y ~ x + z + u", d).step(criterion="bic", trace=True)
    assert capsys.readouterr().out.count("<none>") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scope": "~ 1"}, "no terms"),
        ({"criterion": "AIC"}, "'aic'"),
        ({"keep": "zz"}, "keep names zz"),
        ({"direction": "both", "criterion": "p", "enter": 0.2}, "must not exceed"),
    ],
)
def test_step_rejects_invalid_options(d, options, message):
    with pytest.raises(fr.FormregError, match=message):
        fr.lm("y ~ x + z", d).step(**options)


def test_step_by_cv_keeps_factor_with_singleton_level(d):
    d.loc[0, "g"] = "rare"
    with pytest.warns(fr.FormregWarning, match="lack a level"):
        assert "g" in fr.lm("y ~ x + z + g", d).step(criterion="cv").terms


@pytest.mark.parametrize("criterion", ["aic", "p"])
def test_searches_can_select_saturated_poisson_model(criterion):
    d = {"a": list("aabb"), "b": list("uvuv"), "n": [100, 5, 5, 100]}
    model = fr.glm("n ~ a * b", d, "poisson")
    assert model.step(criterion=criterion).terms == model.terms
    assert model.update("n ~ a + b").step(scope="~ a * b", keep="a + b").terms == model.terms
    assert model.best_subsets().best("aic").terms == model.terms


def test_step_by_cv_rejects_out_of_range_held_out_mean():
    rng = np.random.default_rng(2)
    d = {"x": rng.normal(size=100), "z": rng.normal(size=100)}
    d["y"] = rng.gamma(5, np.exp(0.7 * d["x"]) / 5)
    with pytest.raises(fr.FitError, match="outside the family's range"):
        fr.glm("y ~ x + z", d, "gamma").step("forward", "cv")


def test_step_warns_of_term_with_more_df_than_clusters(d):
    model = fr.lm("y ~ x + h", d, cluster="g")
    assert "cannot test the whole term" in " ".join(model.drop1().notes)
    with pytest.warns(fr.FormregWarning, match="'- h' has no test"):
        model.step(criterion="p")
