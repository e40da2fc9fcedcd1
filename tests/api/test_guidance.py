"""Errors, warnings and notes name a remedy that works."""

import numpy as np
import pytest

import formreg as fr


@pytest.fixture
def panel(d):
    return d.assign(firm=np.arange(120) // 10, year=np.arange(120) % 10, day=np.arange(120))


@pytest.mark.parametrize(
    ("fit_model", "formula", "options"),
    [
        (fr.lm, "y ~ lag(x) | firm + year", {}),
        (fr.lm, "diff(y) ~ x", {"cluster": "firm"}),
        (fr.lm, "y ~ z | firm | x ~ lead(u)", {}),
        (fr.gls, "y ~ lag(x)", {"correlation": "ar1", "group": "firm"}),
    ],
)
def test_shift_across_the_groups_of_a_model_warns(panel, fit_model, formula, options):
    with pytest.warns(fr.FormregWarning, match=r"has no by=.*groups of firm"):
        fit_model(formula, panel, **options)


@pytest.mark.parametrize(
    ("formula", "row_count"),
    [("y ~ lag(x)", 119), ("y ~ lag(x, by=firm) | firm", 108), ("y ~ lag(x, time=day) | g", 119)],
)
def test_shift_with_by_or_time_or_without_groups_does_not_warn(panel, formula, row_count):
    assert fr.lm(formula, panel).nobs == row_count


@pytest.mark.parametrize(
    ("options", "error_class", "message"),
    [
        ({"vcov": "cluster"}, fr.OptionError, "name as cluster="),
        ({"vcov": "~firm"}, fr.OptionError, "name as cluster="),
        ({"family": "multinomial"}, fr.OptionError, "Use multinom"),
        ({"correlation": "ar1"}, TypeError, "Use gls"),
        ({"quantile": 0.5}, TypeError, "Use rq"),
    ],
)
def test_option_of_another_function_names_that_function(d, options, error_class, message):
    with pytest.raises(error_class, match=message):
        fr.glm("y ~ x", d, **options)


def test_anova_note_names_a_valid_test_of_absorbed_effects(panel):
    classical = fr.lm("y ~ x | g", panel)
    assert any("give fr.anova a model without" in note for note in classical.anova().notes)
    clustered = classical.update(cluster="firm")
    assert any("as covariates, with C()" in note for note in clustered.anova().notes)
    assert clustered.update("y ~ x + C(g) | 0").anova()["df"]["C(g)"] == 2


@pytest.mark.parametrize("is_file", [False, True])
def test_update_selects_among_the_used_rows_by_their_influence(d, tmp_path, is_file):
    data = d.assign(x=d.x.mask(d.index < 5)).set_axis(d.index[::-1])
    data.to_parquet(tmp_path / "d.parquet", index=False)
    model = fr.lm("y ~ x", tmp_path / "d.parquet" if is_file else data, subset="z > -1")
    is_kept = model.influence()["cooks_d"] < 0.02
    expected = fr.lm("y ~ x", data.dropna().query("z > -1")[is_kept.to_numpy()])
    refit = model.update(subset=is_kept)
    assert refit.nobs == expected.nobs < model.nobs
    np.testing.assert_allclose(refit.coef, expected.coef)
    with pytest.raises(fr.DataError, match="subset"):
        model.update(subset=is_kept.reset_index(drop=True))


def test_check_says_that_robust_standard_errors_account_for_a_finding(d):
    model = fr.lm("I(y * exp(x)) ~ x", d, vcov="HAC", lags=2)
    finding = model.check()["finding"]["breusch_pagan"]
    assert "The standard errors account for that: Newey-West" in finding


def test_text_response_names_the_categorical_models(d):
    with pytest.raises(fr.DataError, match="use multinom, or polr"):
        fr.lm("g ~ x", d)
    with pytest.raises(fr.DataError) as raised:
        fr.lm("y ~ x", d.assign(y=d.y.map("{:.1f} kg".format)))
    assert "multinom" not in str(raised.value)


def test_compare_explains_that_only_one_model_uses_reml(d):
    table = fr.compare(fr.lm("y ~ x", d), fr.gls("y ~ x", d, variance_by="g"))
    assert any("only one of them was fitted by REML" in note for note in table.notes)
