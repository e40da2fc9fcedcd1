"""`lm` with absorbed effects, against the model with dummy variables and against fixest."""

import json
import pickle
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import formreg as fr
from formreg import limits
from formreg.estimators import absorbed_effects

FIXEST = json.loads((Path(__file__).parents[1] / "r" / "absorbed.json").read_text("utf-8"))
TOLERANCE = {"rtol": 1e-8, "atol": 1e-10}


def simulate_panel(seed=0, row_count=240, component_count=1):
    """Simulate an unbalanced panel whose firms and years form `component_count` components."""
    generator = np.random.default_rng(seed)
    component = np.arange(row_count) % component_count
    data = pd.DataFrame(
        {
            "firm": generator.integers(12, size=row_count) * component_count + component,
            "year": generator.integers(4, size=row_count) * component_count + component + 2000,
            "shift": generator.choice(list("pqr"), row_count),
            "g": generator.choice(list("abc"), row_count),
            "w": generator.uniform(0.5, 2, row_count),
        }
    )
    data["state"] = data.firm % 5
    for name in ("x", "z", "u"):
        data[name] = generator.normal(size=row_count) + np.sin(data.firm)
    signal = data.x - data.z / 2 + (data.g == "b") + np.cos(data.firm) + data.year % 3
    return data.assign(y=10 + signal + generator.normal(size=row_count))


def fit_both(covariates, data, effects=("firm", "year"), **options):
    """Return the model that absorbs `effects`, and the one that has their dummies first."""
    dummies = " + ".join(f"interaction({effect.replace(':', ', ')})" for effect in effects)
    return (
        fr.lm(f"y ~ {covariates} | {' + '.join(effects)}", data, **options),
        fr.lm(f"y ~ {dummies} + {covariates}", data, **options),
    )


def assert_same_fit(model, expected):
    """Assert that `model` has the estimates and statistics of `expected`."""
    assert_allclose(model.tidy(), expected.tidy().loc[model.coef.index], **TOLERANCE)
    for name in ("nobs", "rank", "df_resid", "r2", "adj_r2", "sigma", "loglik", "aic", "bic"):
        assert_allclose(getattr(model, name), getattr(expected, name), **TOLERANCE, err_msg=name)


@pytest.mark.parametrize("vcov", ["classical", "HC0", "HC1", "HC2", "HC3", "HAC"])
@pytest.mark.parametrize(
    ("covariates", "effects", "component_count", "weights"),
    [
        ("x + z", ["firm"], 1, None),
        ("x * g + offset(z)", ["firm", "year"], 1, "w"),
        ("poly(x, 2) + x:z", ["year", "firm"], 3, "w"),
        ("x + g", ["firm", "year", "shift"], 2, None),
        ("x", ["firm", "state:year"], 1, None),
        ("1", ["firm", "year"], 2, "w"),
    ],
)
def test_fit_equals_the_dummy_variable_model(covariates, effects, component_count, weights, vcov):
    data = simulate_panel(component_count=component_count)
    model, expected = fit_both(covariates, data, effects, weights=weights, vcov=vcov)
    assert "Intercept" not in model.coef
    assert_same_fit(model, expected)
    assert_allclose(model.fitted, expected.fitted, **TOLERANCE)
    assert_allclose(model.residuals, expected.residuals, **TOLERANCE)


@pytest.mark.parametrize("ratio", [1, 10, 1e4])
def test_fit_on_a_chain_of_firms_equals_the_dummy_variable_model(ratio):
    generator, rows = np.random.default_rng(1), np.arange(1200)
    # Only one row of each worker is at the next firm, so each link of the chain is a bridge.
    data = pd.DataFrame({"worker": rows // 6, "firm": (rows + 1) // 6})
    trend = ratio * (data.firm / 200 + np.sin(data.worker))
    data["x"], data["w"] = trend + generator.normal(size=1200), 10 ** generator.uniform(-2, 2, 1200)
    data["y"] = data.x + trend + generator.normal(size=1200)
    model, expected = fit_both("x", data, ["worker", "firm"], weights="w", vcov="HC1")
    assert_same_fit(model, expected)
    assert_allclose(model.residuals, expected.residuals, rtol=0, atol=1e-8)


def test_repaired_two_way_covariance_is_the_same_in_every_test():
    model = fr.lm("y ~ x * g + z + u | firm", simulate_panel(), cluster="shift + year")
    assert any("negative eigenvalues" in note for note in model.summary().notes)
    statistic = model.tidy().loc["z", "statistic"] ** 2
    for table in (model.anova(type=2), model.anova(type=3), model.drop1()):
        assert_allclose(table["statistic"]["z"], statistic)


@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e6])
def test_variation_between_levels_costs_no_accuracy(ratio):
    data = simulate_panel(row_count=3000)
    data = data.assign(x=np.round(data.x * 2**20) / 2**20, y=np.round(data.y * 2**20) / 2**20)
    expected = fr.lm("y ~ x + z | firm + year", data, cluster="state")
    between = np.round(ratio * np.sin(data.firm)) + np.round(ratio * np.cos(data.year))
    model = expected.update(data=data.assign(x=data.x + between, y=data.y - 3 * between))
    assert_allclose(model.tidy()[["estimate", "se"]], expected.tidy()[["estimate", "se"]], 1e-9)


@pytest.mark.parametrize(
    "case", FIXEST["cases"], ids=lambda case: "{effects} by {cluster}".format(**case)
)
def test_clustered_errors_equal_fixest(case):
    weights = "w" if case["weighted"] else None
    formula = f"y ~ x + z | {case['effects']}"
    model = fr.lm(formula, FIXEST["panel"], weights=weights, cluster=case["cluster"])
    assert model.nobs == len(FIXEST["panel"]["y"])
    assert_allclose(model.se, case["se"], 1e-6)
    assert_allclose(model.tidy()["p_value"], case["p_value"], 1e-5)


@pytest.mark.parametrize(
    "options",
    [{"weights": "w"}, {"vcov": "HC1"}, {"cluster": "state"}, {"cluster": "firm + year"}],
    ids=str,
)
@pytest.mark.usefixtures("streamed")
def test_streamed_fit_equals_the_fit_in_memory(options, tmp_path):
    data = pd.DataFrame(FIXEST["panel"]).assign(firm=lambda data: "f" + data.firm.astype(str))
    data.loc[:45, "z"] = np.nan
    data.to_csv(tmp_path / "panel.csv", index=False)
    expected = fr.lm("y ~ x + z | worker + firm", data, **options)
    for source in (tmp_path / "panel.csv", dd.from_pandas(data, 4)):
        model = expected.update(data=source)
        assert_same_fit(model, expected)
        assert_allclose(model.predict(data.dropna()), expected.fitted, **TOLERANCE)


def test_fixed_effects_are_the_dummy_coefficients():
    data = simulate_panel()
    effects = fr.lm("y ~ x + g | firm + year", data, weights="w").fixed_effects
    expected = fr.lm("y ~ 0 + C(firm) + C(year) + x + g", data, weights="w").coef
    assert list(effects["year"].index) == [2000, 2001, 2002, 2003]
    assert_allclose(effects["firm"], expected.filter(like="firm"), **TOLERANCE)
    assert_allclose(effects["year"], [0, *expected.filter(like="year")], **TOLERANCE)


def test_within_r2_is_the_share_of_the_effects_residual_sum_of_squares():
    model = fr.lm("y ~ x + z | firm + year", simulate_panel(), weights="w")
    assert_allclose(model.within_r2, 1 - model.rss / model.update(". ~ 1").rss)


def test_determined_covariate_is_aliased_with_the_absorbing_factor_named():
    data = simulate_panel().assign(
        size=lambda data: np.sin(data.firm),
        trend=lambda data: data.year / 7,
        tenure=lambda data: data.x + data["size"],
    )
    model, expected = fit_both("size + x + trend + tenure", data)
    assert_same_fit(model, expected)
    assert model.aliases() == {
        "size": "the absorbed effects of firm",
        "trend": "the absorbed effects of year",
        "tenure": "x + the absorbed effects of firm",
    }
    assert_allclose(model.predict(data), expected.fitted, **TOLERANCE)
    assert model.predict(data.assign(size=5.0)).isna().all()


def test_predictions_and_intervals_equal_the_dummy_variable_model():
    data = simulate_panel(component_count=2)
    model, expected = fit_both("x + g", data, weights="w")
    new_rows = data.assign(year=data.year.to_numpy()[::-1], x=data.z).sample(frac=1, random_state=0)
    new_rows = pd.concat([data, new_rows])
    actual = model.predict(new_rows, "prediction", se=True)
    assert actual["fit"].isna().any()
    assert_allclose(actual, expected.predict(new_rows, "prediction", se=True), **TOLERANCE)
    with pytest.raises(fr.DataError, match="absorbed factor firm has '99'"):
        model.predict(data.assign(firm=99))
    with pytest.raises(fr.OptionError, match="robust"):
        model.update(cluster="firm").predict(data, "confidence")


@pytest.mark.parametrize("options", [{"weights": "w"}, {"vcov": "HC3"}], ids=str)
def test_term_tests_equal_the_dummy_variable_model(options):
    model, expected = fit_both("x * g + z", simulate_panel(), **options)
    tables = [(model.anova(type=kind), expected.anova(type=kind)) for kind in (1, 2, 3)]
    tables += [(model.drop1(), expected.drop1()), (model.add1("~ . + u"), expected.add1("~ . + u"))]
    for actual, reference in tables:
        actual = actual.to_frame()
        assert_allclose(actual, reference.to_frame().loc[actual.index], **TOLERANCE)


@pytest.mark.parametrize("criterion", ["aic", "bic", "cp", "adj_r2", "p", "cv"])
def test_step_selects_the_covariates_of_the_dummy_variable_model(criterion):
    data = simulate_panel()
    data.loc[data.firm == 3, "u"] = np.nan
    model, expected = fit_both("x + z + w", data)
    options = {"criterion": criterion, "scope": "~ . + u + x * g"}
    selected, expected = model.step(**options), expected.step(**options, keep=expected.terms[:2])
    assert_same_fit(selected, expected)
    assert_allclose(selected.path.to_frame(), expected.path.to_frame(), **TOLERANCE)


def test_searches_do_not_absorb_again(monkeypatch):
    model, expected = fit_both("x + z + w + u", simulate_panel())
    monkeypatch.delattr("formreg.estimators.absorbed.partialling.EffectSolver")
    subsets = expected.best_subsets(keep=expected.terms[:2])
    assert_same_fit(model.step(criterion="bic"), subsets.best("bic"))
    assert_same_fit(model.best_subsets().best("bic"), subsets.best("bic"))
    columns = ["rss", "r2", "adj_r2", "cp", "aic"]
    actual, reference = (
        search.table.to_frame()[columns] for search in (model.best_subsets(), subsets)
    )
    assert_allclose(actual, reference.tail(4), **TOLERANCE)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("x | firm", "x + z | firm + year"),
        ("x", "x | firm"),
        ("x | state", "x | firm"),
        ("x + C(year)", "x + z | state:year"),
        ("x | state", "x + C(firm)"),
        ("x | year + state", "x + C(year) | firm"),
    ],
)
def test_anova_proves_nesting_across_formula_parts(small, large):
    data = simulate_panel()
    first, second = (fr.lm(f"y ~ {terms}", data, weights="w") for terms in (small, large))
    df = first.df_resid - second.df_resid
    expected = [df, (first.rss - second.rss) / df / second.sigma**2]
    assert_allclose(fr.anova(second, first).to_frame()[["df", "statistic"]].iloc[1], expected)


def test_anova_refuses_effects_that_the_larger_model_lacks():
    data = simulate_panel()
    with pytest.raises(fr.ComparisonError, match="the effects of year"):
        fr.anova(fr.lm("y ~ x | year", data), fr.lm("y ~ x + z | firm", data))


def test_robust_anova_tests_covariates_but_not_effects():
    model = fr.lm("y ~ x + z + u | firm", simulate_panel(), cluster="firm")
    expected = model.test(["z = 0", "u = 0"]).statistic
    for formula in ("y ~ x | firm", "y ~ x + C(firm) | 0"):
        assert_allclose(fr.anova(model.update(formula), model)["statistic"].iloc[1], expected)
    with pytest.raises(fr.ComparisonError, match="differ in their absorbed effects"):
        fr.anova(model, model.update(". ~ . | firm + year"))


def test_diagnostics_equal_the_dummy_variable_model():
    model, expected = fit_both("x + g", simulate_panel(), weights="w")
    assert_allclose(model.influence(), expected.influence(), **TOLERANCE)
    assert_allclose(model.dfbetas(), expected.dfbetas()[model.coef.index], **TOLERANCE)
    assert_allclose(model.boxcox().interval, expected.boxcox().interval, 1e-6)
    names = ["breusch_pagan", "shapiro_wilk", "reset", "outlier", "leverage"]
    actual, reference = (
        fit.check().to_frame().loc[names, ["statistic", "p_value"]] for fit in (model, expected)
    )
    assert_allclose(actual, reference, **TOLERANCE)


def test_averages_equal_the_dummy_variable_model():
    model, expected = fit_both("x * g + z", simulate_panel())
    columns = ["estimate", "se"]
    for compute_table in (
        lambda fit: fit.marginal_effects(["x", "g"]),
        lambda fit: fit.average_predictions("g"),
        lambda fit: fit.pairwise("g"),
    ):
        actual, reference = (compute_table(fit).to_frame()[columns] for fit in (model, expected))
        assert_allclose(actual, reference, **TOLERANCE)
    at_means = simulate_panel().assign(x=lambda data: data.x.mean(), z=lambda data: data.z.mean())
    means = [expected.predict(at_means.assign(g=level)).mean() for level in "abc"]
    assert_allclose(model.means("g")["estimate"], means)


@pytest.mark.parametrize("folds", [4, "loo"])
def test_cross_validation_equals_the_dummy_variable_model(folds):
    data = simulate_panel(row_count=120)
    actual, expected = (fr.cross_validate(fit, folds=folds) for fit in fit_both("x + z", data))
    assert_allclose(actual["rmse"], expected["rmse"], **TOLERANCE)


def test_costly_leverages_refuse_hc3_but_not_checks(monkeypatch):
    monkeypatch.setattr(absorbed_effects, "build_effect_variances", lambda tables, rank: None)
    model = fr.lm("y ~ x | firm + year", simulate_panel())
    with pytest.raises(fr.OptionError, match=r"HC3.*HC1.*cluster"):
        model.update(vcov="HC3")
    with pytest.raises(fr.OptionError, match="influence"):
        model.influence()
    assert "reset" in model.check().index


def test_saved_and_pickled_models_reopen_whole(tmp_path):
    data = simulate_panel(component_count=2)
    model = fr.lm("y ~ x + g + u | firm + shift:year", data, weights="w", cluster="state")
    model.save(tmp_path / "model.json")
    with_data = fr.load(tmp_path / "model.json", data=data)
    for reopened in (
        fr.load(tmp_path / "model.json"),
        with_data,
        pickle.loads(pickle.dumps(model)),
    ):
        assert str(reopened.summary()) == str(model.summary())
        assert_allclose(reopened.predict(data), model.fitted, **TOLERANCE)
        for name, effects in model.fixed_effects.items():
            pd.testing.assert_series_equal(reopened.fixed_effects[name], effects)
    assert_allclose(with_data.influence(), model.influence(), **TOLERANCE)
    assert_same_fit(with_data.step(), model.step())


def test_summary_and_compare_name_the_absorbed_factors():
    data = simulate_panel()
    model = fr.lm("y ~ x | firm + year", data)
    assert "firm (12 levels), year (4 levels)" in str(model.summary())
    table = str(fr.compare(fr.lm("y ~ x", data), model.update(". ~ . | firm"), model))
    rows = [line.split() for line in table.splitlines() if line.startswith("Fixed effects")]
    assert [row[2:] for row in rows] == [["firm", "No", "Yes", "Yes"], ["year", "No", "No", "Yes"]]


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize("is_file", [False, True])
def test_absorbing_non_integer_numbers_needs_c(is_file, tmp_path):
    data = simulate_panel().assign(dose=lambda data: data.firm / 2)
    data.to_csv(tmp_path / "panel.csv", index=False)
    source = tmp_path / "panel.csv" if is_file else data
    with pytest.raises(fr.DataError, match=r"C\(dose\)"):
        fr.lm("y ~ x | dose", source)
    assert_same_fit(fr.lm("y ~ x | C(dose)", source), fr.lm("y ~ x | firm", data))


@pytest.mark.parametrize("column_limit", [1001, 1000])
def test_large_dummy_factor_gets_the_absorbed_spelling(column_limit, monkeypatch):
    data = simulate_panel(row_count=2002).assign(worker=np.arange(2002) // 2)
    advice = "y ~ x | year + worker"
    assert "y ~ x | worker" in str(fr.lm("y ~ x + C(worker)", data).summary().notes)
    monkeypatch.setattr(limits, "MAX_COLUMNS", column_limit)
    with pytest.raises(fr.DataError) as error:
        fr.lm("y ~ x + C(worker) | year", data)
    assert advice in str(error.value)


def test_partial_residual_plot_equals_the_dummy_variable_model():
    figures = [fit.plot("partial_residual", x="x") for fit in fit_both("x + z", simulate_panel())]
    actual, expected = (figure.axes[0].lines[0].get_xydata() for figure in figures)
    pyplot.close("all")
    assert_allclose(actual, expected, **TOLERANCE)


def test_model_matrix_has_a_column_for_each_coefficient():
    data = simulate_panel()
    model = fr.lm("y ~ 0 + g + x | firm", data)
    assert list(model.model_matrix(data[["g", "x"]])) == list(model.coef.index)


def test_absorbed_variable_in_an_interaction_can_group_but_not_vary():
    model = fr.lm("y ~ x:C(year) | firm + year", simulate_panel())
    assert_allclose(model.slopes("x", by="year")["estimate"], model.coef)
    assert len(model.marginal_effects().index) == 1
    for method in (model.means, model.pairwise, model.marginal_effects, model.average_predictions):
        for name in ("year", "C(year)", "firm"):
            with pytest.raises(fr.OptionError, match="is absorbed"):
                method(name)


def test_compare_has_one_row_for_all_spellings_of_an_absorbed_factor():
    parts = ["year", "C(year)", "firm^year", "factor(year):firm"]
    table = str(fr.compare(*(fr.lm(f"y ~ x | {part}", simulate_panel()) for part in parts)))
    rows = [line.split()[-4:] for line in table.splitlines() if line.startswith("Fixed effects")]
    assert rows == [["Yes", "Yes", "No", "No"], ["No", "No", "Yes", "Yes"]]


@pytest.mark.parametrize("link_weight", [1e-6, 1e-13, 1e-25])
def test_rows_of_tiny_weight_are_accurate_or_raise(link_weight):
    # The only row that links the two components has a residual of 0, whatever its weight.
    link = pd.DataFrame({"firm": [2], "year": [2001], "y": [3.0], "x": [1.0], "w": [link_weight]})
    data = pd.concat([simulate_panel(component_count=2), link], ignore_index=True)
    if link_weight > 1e-8:
        model = fr.lm("y ~ x | firm + year", data, weights="w")
        assert_allclose(model.fitted.iloc[-1], 3.0, rtol=1e-6)
    else:
        with pytest.raises(fr.FitError, match=r"firm and year cannot be computed.*weights="):
            fr.lm("y ~ x | firm + year", data, weights="w")


def test_level_of_tiny_weight_has_accurate_fitted_values():
    data = simulate_panel()
    is_light = data.firm == 3
    data.loc[is_light, "w"] *= 1e-30
    model = fr.lm("y ~ x | firm + year", data, weights="w")
    expected = fr.lm("y ~ x | firm + year", data[~is_light], weights="w")
    rows = data[is_light]
    predictor = expected.coef["x"] * rows.x + rows.year.map(expected.fixed_effects["year"])
    predictor += np.average(rows.y - predictor, weights=rows.w)
    assert_allclose(model.fitted[is_light], predictor, **TOLERANCE)


@pytest.mark.parametrize("covariates", ["g:shift", "shift:g", "shift + shift:g", "C(g):shift"])
def test_absorbed_margin_has_no_coefficients(covariates):
    model, expected = fit_both(f"x + {covariates}", simulate_panel(), ["g"])
    assert len(model.coef) == 7
    assert model.coef.notna().all()
    assert_allclose(model.fitted, expected.fitted, **TOLERANCE)
    for method in "drop1", "anova":
        tables = [getattr(fit, method)().to_frame() for fit in (model, expected)]
        last_rows = [table.drop("Residuals", errors="ignore").tail(1) for table in tables]
        assert_allclose(*last_rows, **TOLERANCE)


@pytest.mark.parametrize("is_dask", [False, True])
def test_average_predictions_by_group_include_the_error_of_the_effects(is_dask):
    data = simulate_panel()
    rows = dd.from_pandas(data, npartitions=3) if is_dask else data
    model, expected = fr.lm("y ~ x + g | firm + year", rows), fit_both("x + g", data)[1]
    tables = [fit.average_predictions("g", by="state") for fit in (model, expected)]
    assert_allclose(*tables, **TOLERANCE)


def test_missing_cluster_labels_name_the_option_once():
    data = simulate_panel()
    with pytest.raises(fr.DataError, match=r"^cluster is missing in 1 row"):
        fr.lm("y ~ x | firm", data, cluster=data.state.mask(data.index == 0))
