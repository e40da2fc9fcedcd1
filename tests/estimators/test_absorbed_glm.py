"""`glm` with absorbed effects, against the model with dummy variables and against fixest."""

import json
import pickle
import warnings
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.numerics.families.exponential import FAMILIES

FIXEST = json.loads((Path(__file__).parents[1] / "r" / "absorbed_glm.json").read_text("utf-8"))
# The model with dummy variables evaluates its covariance one step before convergence.
TOLERANCE = {"rtol": 2e-6, "atol": 1e-8}


def simulate_panel(seed=0, row_count=240, component_count=1):
    """Simulate an unbalanced panel, in which firm 0 has no counts and firm 1 only events."""
    generator = np.random.default_rng(seed)
    component = np.arange(row_count) % component_count
    data = pd.DataFrame(
        {
            "firm": generator.integers(10, size=row_count) * component_count + component,
            "year": generator.integers(4, size=row_count) * component_count + component + 2000,
            "shift": generator.choice(list("pqr"), row_count),
            "g": generator.choice(list("abc"), row_count),
            "w": generator.integers(1, 4, row_count),
            **{name: generator.normal(size=row_count) for name in "xzu"},
        }
    )
    signal = data.x / 2 - data.z / 4 + np.cos(data.firm) / 2 + data.year % 3 / 4 - 0.3
    probability = np.where(data.firm == 1, 1, 1 / (1 + np.exp(-signal)))
    return data.assign(
        count=generator.poisson(np.exp(signal) * generator.gamma(1, 3, row_count))
        * (data.firm > 0),
        event=generator.binomial(1, probability),
        successes=generator.binomial(40, 0.4 + signal / 20),
        size=generator.poisson(100 + 10 * signal),
    )


def fit_both(formula, data, family, link=None, effects=("firm", "year"), **options):
    """Return the model that absorbs `effects`, and the one with their dummies on the same rows."""
    model = fr.glm(f"{formula} | {' + '.join(effects)}", data, family, link, **options)
    dummies = " + ".join(f"interaction({effect.replace(':', ', ')})" for effect in effects)
    retained = data.loc[model.fitted.index]
    return model, fr.glm(formula.replace("~", f"~ {dummies} +"), retained, family, link, **options)


def assert_same_fit(model, expected):
    """Assert that `model` has the estimates and statistics of `expected`."""
    columns = ["estimate", "se"]
    assert_allclose(
        model.tidy()[columns], expected.tidy().loc[model.coef.index, columns], **TOLERANCE
    )
    assert_allclose(model.glance(), expected.glance(), **TOLERANCE)


@pytest.mark.parametrize(
    ("family", "link"),
    [(name, link) for name, family in FAMILIES.items() for link in family.link_names],
)
def test_every_family_and_link_equals_the_dummy_variable_model(family, link):
    response = "size"
    if FAMILIES[family].base_name == "binomial":
        response = "cbind(successes, 40 - successes)"
    data = simulate_panel(row_count=120)
    if family == "negative_binomial":
        data["size"] = np.random.default_rng(0).negative_binomial(20, 20 / (20 + data["size"]))
    model, expected = fit_both(f"{response} ~ x + z", data, family, link)
    assert_same_fit(model, expected)
    assert_allclose(model.fitted, expected.fitted, **TOLERANCE)
    assert_allclose(model.theta, expected.theta, **TOLERANCE)


@pytest.mark.parametrize("seed", range(18))
def test_unbalanced_disconnected_and_weighted_panels_equal_the_dummy_variable_model(seed):
    data = simulate_panel(seed, 300, component_count=1 + seed % 2)
    response, family = [("count", "poisson"), ("event", "binomial")][seed // 9]
    model, expected = fit_both(
        f"{response} ~ x * g + offset(z / 5)",
        data,
        family,
        effects=[["firm"], ["year", "firm"], ["firm", "year:shift", "shift"]][seed // 3 % 3],
        weights="w" if seed % 3 else None,
        vcov=["classical", "HC0", "HC1", "HC2", "HC3", "HAC"][seed % 6],
    )
    assert model.perfect_row_count == len(data) - model.nobs > 0
    assert_same_fit(model, expected)
    assert_allclose(model.coef, expected.coef[model.coef.index], rtol=1e-8)
    assert_allclose(model.residuals, expected.residuals, **TOLERANCE)


@pytest.mark.parametrize("case", FIXEST["cases"])
def test_clustered_errors_equal_fixest(case):
    with warnings.catch_warnings():
        # Two-way covariances of so few years may need repair, which fixest also applies.
        warnings.simplefilter("ignore", fr.FormregWarning)
        model = fr.glm(
            f"{case['response']} ~ x + z | {case['effects']}",
            FIXEST["panel"],
            case["family"],
            case["link"],
            weights="w" if case["weighted"] else None,
            cluster=case["cluster"].split(" + "),
        )
    assert_allclose(model.coef, case["coef"], rtol=1e-6)
    assert_allclose(model.se, case["se"], rtol=1e-6)


def test_inference_and_predictions_equal_the_dummy_variable_model():
    model, expected = fit_both("count ~ x + g + u", simulate_panel(), "poisson")
    assert_allclose(model.confint(), expected.confint().loc[model.coef.index], rtol=1e-5)
    terms = ["x", "g", "u"]
    assert_allclose(model.drop1().loc[terms], expected.drop1().loc[terms], **TOLERANCE)
    for anova_type in 1, 2:
        table = model.anova(type=anova_type)
        assert_allclose(table.loc[terms], expected.anova(type=anova_type).loc[terms], **TOLERANCE)
    assert_allclose(model.influence(), expected.influence(), rtol=1e-5, atol=1e-8)
    new_rows = simulate_panel(1).query("firm > 0")
    assert_allclose(
        model.predict(new_rows, interval="confidence"),
        expected.predict(new_rows, interval="confidence"),
        **TOLERANCE,
    )
    assert_allclose(
        model.marginal_effects("x"),
        expected.marginal_effects("x"),
        rtol=1e-5,
    )
    assert model.step().formula.terms == [
        term for term in expected.step().formula.terms if term in terms
    ]


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [("size", "gamma", "log"), ("count", "negative_binomial", None), ("event", "binomial", None)],
)
@pytest.mark.parametrize("effects", [["firm"], ["firm", "year", "shift"]])
def test_averages_include_the_error_of_the_effects(response, family, link, effects):
    data = simulate_panel(component_count=2).assign(is_high=lambda data: data.u > 0)
    formula = f"{response} ~ x * g + I(x^2) + z"
    model, expected = fit_both(formula, data, family, link, effects, weights="w")
    for by in None, "is_high":
        for method, names in ("marginal_effects", ["x", "g", "z"]), ("average_predictions", "g"):
            tables = [getattr(fit, method)(names, by=by) for fit in (model, expected)]
            for column in "estimate", "se":
                assert_allclose(*(table[column] for table in tables), **TOLERANCE)


def simulate_cauchit_panel(seed, level_count=10, row_count=60):
    """Simulate binary outcomes in small groups, whose cauchit likelihood has several maxima."""
    generator = np.random.default_rng(seed)
    firm, year = (generator.integers(count, size=row_count) for count in (level_count, 4))
    x = generator.normal(size=row_count)
    signal = 2 * x + generator.normal(size=level_count)[firm]
    event = signal + generator.standard_cauchy(row_count) > 0
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "event": event})


@pytest.mark.parametrize(("seed", "effects"), [(10, ["firm"]), (21, ["firm", "year"])])
def test_nonconvex_deviance_reaches_the_optimum_of_the_dummy_variable_model(seed, effects):
    data = simulate_cauchit_panel(seed)
    model, expected = fit_both("event ~ x", data, "binomial", "cauchit", effects)
    assert_allclose(model.deviance, expected.deviance, rtol=1e-8)
    assert_allclose(model.coef["x"], expected.coef["x"], rtol=1e-5)


def test_nonconvex_deviance_with_many_levels_names_the_dummy_variable_formula():
    data = simulate_panel().assign(unit=np.arange(240))
    with pytest.raises(fr.OptionError, match=r"link='log'.*size ~ x \+ C\(unit\) \+ interaction"):
        fr.glm("size ~ x | unit + unit:year + unit:g", data, "gaussian", "log")


def test_nested_models_compare_by_likelihood_ratio():
    data = simulate_panel()
    small, expected_small = fit_both("count ~ x", data, "poisson", effects=["firm"])
    large, expected_large = fit_both("count ~ x + z", data, "poisson")
    assert_allclose(fr.anova(small, large), fr.anova(expected_small, expected_large), **TOLERANCE)


def test_fixed_effects_and_slopes_sum_to_the_linear_predictor():
    data = simulate_panel(component_count=2)
    model = fr.glm("count ~ x | firm + year", data, "poisson")
    rows, effects = data.loc[model.fitted.index], model.fixed_effects
    predictor = rows.firm.map(effects["firm"]) + rows.year.map(effects["year"])
    assert_allclose(np.exp(predictor + model.coef["x"] * rows.x), model.fitted, rtol=1e-10)


def test_perfect_groups_are_dropped_repeatedly_and_counted():
    # Dropping year 9, which has only events, leaves firm 99 with none.
    extra = pd.DataFrame({"firm": [99, 99, 2], "year": [9, 2000, 9], "event": [1, 0, 1], "x": 0.0})
    panel = simulate_panel()
    data = pd.concat([panel, extra], ignore_index=True)
    data.loc[panel.index[panel.firm == 5][0], "x"] = np.nan
    model = fr.glm("event ~ x | firm + year", data, "binomial")
    expected_count = (data.firm == 1).sum() + 3
    assert (model.perfect_row_count, model.nobs) == (expected_count, len(data) - expected_count - 1)
    notes = " ".join(model.summary().notes)
    assert f"{expected_count} rows dropped, in groups" in notes
    assert "1 row dropped for missing values" in notes
    with pytest.raises(fr.DataError, match=r"'firm = 1'.*dropped it as a perfectly fitted"):
        model.predict(data)
    with pytest.raises(fr.DataError, match="fit every row perfectly"):
        fr.glm("I(firm > 4) ~ x | firm", data, "binomial")


def test_wider_scope_drops_the_groups_that_become_perfect():
    data = simulate_panel()
    data.loc[(data.firm == 3) & (data["count"] > 0), "u"] = np.nan
    table = fr.glm("count ~ x | firm", data, "poisson").add1("~ u")
    expected = fr.glm("count ~ x | firm", data.query("firm != 3"), "poisson").add1("~ u")
    assert_allclose(table, expected, rtol=1e-9)


def test_dropped_groups_survive_saving_and_pickling(tmp_path):
    data = simulate_panel()
    model = fr.glm("count ~ x | firm + year", data, "poisson", cluster="firm")
    model.save(tmp_path / "model.json")
    unpickled = pickle.loads(pickle.dumps(model))
    reattached = fr.load(tmp_path / "model.json", data=data)
    for copy in fr.load(tmp_path / "model.json"), reattached, unpickled:
        assert str(copy.summary()) == str(model.summary())
    assert_allclose(reattached.fitted, model.fitted, rtol=1e-10)


@pytest.mark.parametrize("is_dask", [False, True])
def test_pickle_omits_the_dropped_groups(is_dask):
    data = simulate_panel()
    data.loc[data.firm == 0, "x"] = 1234.5678
    data["firm"] = data.firm.astype(str).replace("0", "dropped firm")
    rows = dd.from_pandas(data, npartitions=2) if is_dask else data
    model = fr.glm("count ~ x + z | firm + year", rows, "poisson", cluster="firm")
    pickled = pickle.dumps(model)
    assert b"dropped firm" not in pickled
    assert np.float64(1234.5678).tobytes() not in pickled
    unpickled = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert str(unpickled.update(". ~ . - z").summary()) == str(model.update(". ~ . - z").summary())
    assert_allclose(unpickled.drop1(), model.drop1(), rtol=1e-8)
    for formula, family in (". ~ .", "gaussian"), (". ~ . | year", "poisson"):
        with pytest.raises(fr.DataError, match=r"perfectly fitted groups.*data="):
            unpickled.update(formula, family=family)
    assert unpickled.update(data=data, family="gaussian").nobs == len(data)


@pytest.mark.parametrize(
    ("response", "family"), [("event", "binomial"), ("count", "negative_binomial")]
)
def test_dask_equals_the_fit_in_memory(response, family):
    data = simulate_panel().sort_values("firm", ignore_index=True)
    options = {"theta": 2.0} if family == "negative_binomial" else {}
    model, expected = (
        fr.glm(f"{response} ~ x + g | firm + year", rows, family, cluster="firm", **options)
        for rows in (dd.from_pandas(data, chunksize=100), data)
    )
    assert model.perfect_row_count == expected.perfect_row_count > 0
    assert_allclose(model.tidy(), expected.tidy(), rtol=1e-8)


def test_covariate_that_the_effects_determine_is_aliased():
    data = simulate_panel().assign(age=lambda data: np.sqrt(data.firm) * 1e4 + data.year)
    model = fr.glm("count ~ age + x | firm + year", data, "poisson")
    expected = fr.glm("count ~ x | firm + year", data, "poisson")
    assert np.isnan(model.coef["age"])
    assert_allclose(model.tidy().loc[["x"]], expected.tidy(), rtol=1e-8)
    assert model.df_resid == expected.df_resid
    assert any("age" in note and "firm" in note for note in model.summary().notes)


def test_slopes_are_invariant_to_large_variation_between_levels():
    data = simulate_panel()
    model = fr.glm("count ~ I(x + 1e4 * sin(firm)) + z | firm + year", data, "poisson")
    expected = fr.glm("count ~ x + z | firm + year", data, "poisson")
    assert_allclose(model.tidy(), expected.tidy(), rtol=1e-8)


@pytest.mark.parametrize(("response", "family"), [("count", "poisson"), ("event", "binomial")])
def test_separation_by_a_covariate_warns_and_leaves_other_slopes_exact(response, family):
    data = simulate_panel()
    data["flag"] = ((data[response] == 0) & (data.u > 0.5)).astype(float)
    with pytest.warns(fr.FormregWarning, match="separation by 'flag':"):
        model = fr.glm(f"{response} ~ x + flag | firm + year", data, family)
    expected = fr.glm(f"{response} ~ x | firm + year", data.query("flag == 0"), family)
    assert_allclose(model.tidy().loc[["x"]], expected.tidy(), rtol=1e-7)
    limits = model.confint()
    assert limits.loc["flag", "lower"] == -np.inf < limits.loc["flag", "upper"] < 0
    assert_allclose(limits.loc[["x"]], expected.confint(), rtol=1e-5)


def test_complete_separation_warns():
    data = simulate_panel().assign(event=lambda data: data.x > np.sin(data.firm))
    with pytest.warns(fr.FormregWarning, match="separation by 'x'"):
        fr.glm("event ~ x | firm + year", data, "binomial")


def test_separation_by_a_combination_of_levels_leaves_the_slopes_exact():
    # The only row that links the two components has a count of 0.
    data = simulate_panel(component_count=2)
    link = pd.DataFrame({"firm": [2], "year": [2001], "count": [0], "x": [1.0]})
    model, expected = (
        fr.glm("count ~ x | firm + year", rows, "poisson")
        for rows in (pd.concat([data, link], ignore_index=True), data)
    )
    assert_allclose([model.coef, model.se], [expected.coef, expected.se], rtol=1e-8)
    assert "combination of levels" in str(model.summary())


def test_maximum_on_the_boundary_raises():
    with pytest.raises(fr.FitError, match="link='log'"):
        fr.glm("count ~ x | firm", simulate_panel(), "poisson", "identity")


def test_cross_validation_skips_levels_that_a_fold_drops():
    data = simulate_panel()
    data.loc[data.index[data.firm == 0][0], "count"] = 1
    model = fr.glm("count ~ x + u | firm + year", data, "poisson")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fr.FormregWarning)
        assert np.isfinite(np.asarray(fr.cross_validate(model, folds=3), float)).all()
        assert "x" in model.step(criterion="cv", folds=3).formula.terms
