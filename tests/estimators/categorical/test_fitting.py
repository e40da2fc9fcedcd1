"""The properties of the maximum-likelihood fits of `polr` and `multinom`."""

from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import formreg as fr
from formreg.estimators.categorical import problem
from formreg.estimators.ordinal.intervals import INTERVAL_FUNCTIONS
from formreg.numerics.solvers.concave_newton import ConcaveNewton
from tests.datasets import simulate_categorical_dataset

FUNCTIONS = {
    **{link: partial(fr.polr, link=link) for link in INTERVAL_FUNCTIONS},
    "multinom": fr.multinom,
}
parametrize_functions = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
parametrize_links = pytest.mark.parametrize("link", INTERVAL_FUNCTIONS)


@pytest.fixture
def data():
    return simulate_categorical_dataset()


def assert_same_estimates(actual, expected, rtol=1e-7):
    assert_allclose(actual.coef, expected.coef, rtol=rtol, atol=1e-10)
    assert_allclose(actual.se, expected.se, rtol=rtol)
    assert actual.loglik == pytest.approx(expected.loglik, rel=1e-11)


@pytest.mark.parametrize("terms", ["x * g + offset(z)", "0 + g + x", "0 + x + z"])
def test_multinom_with_two_levels_is_logistic_regression(data, terms):
    model, expected = (
        fr.multinom(f"event ~ {terms}", data),
        fr.glm(f"event ~ {terms}", data, "binomial"),
    )
    assert_same_estimates(model, expected, rtol=1e-6)
    assert model.null_deviance == pytest.approx(expected.null_deviance)
    assert_allclose(model.confint(method="profile"), expected.confint(), atol=1e-6)
    assert_allclose(model.anova()["statistic"], expected.anova()["statistic"], rtol=1e-7)


@parametrize_links
def test_polr_with_two_levels_is_a_binomial_model_of_the_lower_level(data, link):
    model = fr.polr("event ~ x + g + offset(z / 5)", data, link=link)
    expected = fr.glm("1 - event ~ x + g + offset(-z / 5)", data, "binomial", link)
    assert_allclose([*model.thresholds, *-model.coef], expected.coef, atol=1e-6)
    assert model.aic == pytest.approx(expected.aic)
    assert model.null_deviance == pytest.approx(expected.null_deviance)


@parametrize_functions
def test_weights_are_frequencies(data, function):
    data["frequency"] = data.index % 4
    model = function("grade ~ x + g", data, weights="frequency")
    expanded = function("grade ~ x + g", data.loc[data.index.repeat(data.frequency)])
    assert_same_estimates(model, expanded)
    assert (model.bic, model.df_resid) == pytest.approx((expanded.bic, expanded.df_resid))
    for factor in (1e-9, 1e9):
        scaled = function("grade ~ x + g", data, weights=data.frequency * factor)
        assert_allclose(scaled.coef, model.coef, rtol=1e-9)


@parametrize_functions
def test_model_without_terms_reproduces_the_proportions(data, function):
    model = function("grade ~ 1", data)
    assert_allclose(model.fitted.iloc[0], data.grade.value_counts(normalize=True).sort_index())
    assert model.pseudo_r2 == pytest.approx(0, abs=1e-12)
    assert "Residual deviance" in str(model.summary())


@parametrize_functions
@pytest.mark.parametrize("column", ["x + 1e4", "x * 1e-150", "x * 1e150"])
def test_fit_is_invariant_to_the_origin_and_unit_of_a_covariate(data, function, column):
    expected = function("grade ~ poly(x, 2) + z", data)
    model = function("grade ~ t + I(t**2) + z", data.assign(t=data.eval(column)))
    assert_allclose(model.fitted, expected.fitted, rtol=1e-5)
    assert model.se.iloc[-1] == pytest.approx(expected.se.iloc[-1], rel=1e-7)


@parametrize_functions
def test_subsample_start_with_a_rare_level_gives_the_same_fit(function, monkeypatch):
    data = simulate_categorical_dataset(20_000)
    data["grade"] = data.grade.where(data.index % 4000 > 0, 2.5)
    formula = "grade ~ x + z"
    model = function(formula, data, weights="w")
    assert model.levels == [1, 2, 2.5, 3, 4]
    monkeypatch.setattr(problem, "_MAX_SUBSAMPLE_FRACTION", 0)
    assert_same_estimates(model, function(formula, data, weights="w"), rtol=1e-6)


@pytest.mark.parametrize("function", [fr.polr, fr.multinom])
def test_factors_stored_as_codes_equal_their_dummy_columns(function):
    data = simulate_categorical_dataset(3000)
    data["a"], data["b"] = (pd.Categorical(data.index % count) for count in (11, 13))
    model = function("grade ~ a * x + b", data, weights="w")
    dummies = pd.DataFrame(model.model_matrix().to_numpy()[:, 1:]).add_prefix("v")
    assert_same_estimates(
        model, function("grade ~ .", dummies.assign(grade=data.grade), weights=data.w)
    )


@pytest.mark.parametrize("function", [fr.polr, fr.multinom])
def test_dask_partitions_that_lack_levels_equal_memory(data, function):
    data = data.sort_values("grade", ignore_index=True)
    expected = function("grade ~ x + g", data, weights="w", subset="grade > 1")
    with dask.config.set(scheduler="synchronous"):
        model = expected.update(data=dd.from_pandas(data, npartitions=5))
    assert_same_estimates(model, expected)


@parametrize_functions
def test_term_tests_equal_refitting(data, function):
    model = function("grade ~ x * g + z + I(2 * z)", data, weights="w")
    table = model.drop1().to_frame()
    reduced = model.update(". ~ . - x:g")
    assert table.loc["x:g", "statistic"] == pytest.approx(reduced.deviance - model.deviance, 1e-8)
    assert table.loc[["x:g", "z"], "df"].tolist() == [model.rank - reduced.rank, 0]


@parametrize_links
@pytest.mark.parametrize("row_count", [15, 240])
def test_profile_limits_are_where_the_deviance_reaches_the_cutoff(link, row_count):
    data = simulate_categorical_dataset(row_count)
    model = fr.polr("grade ~ x + z", data, link=link)
    for limit in model.confint(0.99).loc["x"]:
        constrained = model.update(f"grade ~ z + offset({limit} * x)")
        assert constrained.deviance - model.deviance == pytest.approx(stats.chi2.ppf(0.99, 1), 1e-5)


@pytest.mark.parametrize(
    ("link", "distribution"),
    [("logit", stats.logistic), ("probit", stats.norm), ("cloglog", stats.gumbel_l)],
)
def test_interval_terms_are_accurate_in_both_tails(link, distribution):
    def compute_terms(upper, lower):
        with np.errstate(all="ignore"):
            return INTERVAL_FUNCTIONS[link](upper, lower, upper - lower)

    lower = np.array([-600, -45, -9, -0.2, 3, *([5] if link == "cloglog" else [45, 600])])
    upper, step = lower + 0.5, 1e-4
    log_cdfs = np.where(
        lower < 0, distribution.logcdf([upper, lower]), distribution.logsf([lower, upper])
    )
    terms = compute_terms(upper, lower)
    expected = special.logsumexp(log_cdfs, axis=0, b=[[1], [-1]])
    assert_allclose(terms.log_probability, expected, rtol=1e-12)
    for end, sign, (upper_step, lower_step) in (("upper", 1, (step, 0)), ("lower", -1, (0, step))):
        after, before = (
            compute_terms(upper + k * upper_step, lower + k * lower_step) for k in (1, -1)
        )
        slope = (after.log_probability - before.log_probability) / (2 * step)
        assert_allclose(sign * getattr(terms, f"{end}_score"), slope, rtol=1e-5, atol=1e-6)
        change = getattr(before, f"{end}_score") - getattr(after, f"{end}_score")
        curvature = getattr(terms, f"{end}_curvature") + terms.coupling
        assert_allclose(curvature, sign * change / (2 * step), rtol=1e-3, atol=1e-6)


@parametrize_functions
def test_extreme_predictions_are_probabilities(data, function):
    probabilities = function("grade ~ x", data).predict({"x": [-1e6, -900, -30, 30, 900, 1e6]})
    assert (probabilities >= 0).all(axis=None)
    assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-12)


@parametrize_functions
def test_separation_is_named(data, function):
    with pytest.raises(fr.FitError, match=r"^complete separation by 'x':"):
        function("cut(x, c(-9, -0.5, 0.5, 9)) ~ x + z", data)
    data["rare"] = (data.grade == 4) & (data.index < 20)
    with pytest.raises(fr.FitError, match=r"^quasi-complete separation by 'rare':"):
        function("grade ~ x + rare + g", data)
    assert function("grade ~ x", data).add1("~ . + rare")["p_value"]["rare"] < 0.5


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_threshold_in_a_wide_gap_is_not_separation(link):
    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    data = pd.DataFrame({"x": x, "y": np.digitize(2 * x + rng.normal(size=80), [-1, 1])})
    expected = fr.polr("y ~ x", data, link=link)
    # The added level is so far above the others that it carries no information on the slope.
    gap = 12 if link == "probit" else 14
    added = pd.DataFrame({"x": gap + rng.uniform(size=5), "y": 3})
    model = fr.polr("y ~ x", pd.concat([data, added]), link=link)
    assert_allclose([model.coef, model.se], [expected.coef, expected.se], rtol=1e-7)
    assert_allclose(model.thresholds[:2], expected.thresholds, rtol=1e-7)
    assert_allclose(model.confint(), expected.confint(), rtol=1e-6)
    assert "almost separated at '2|3'," in " ".join(str(model.summary()).split())
    assert "almost separated" not in str(expected.summary())


@parametrize_functions
def test_outlying_covariate_value_is_not_separation(data, function):
    index = data.grade.idxmax()
    expected = function("grade ~ x + z", data.drop(index))
    data.loc[index, "x"] = 1e5
    assert_same_estimates(function("grade ~ x + z", data), expected, rtol=1e-4)


def test_fit_that_has_not_converged_raises(data, monkeypatch):
    monkeypatch.setattr(problem, "ConcaveNewton", partial(ConcaveNewton, max_iterations=2))
    with pytest.raises(fr.FitError, match="polr did not converge after 2 iterations"):
        fr.polr("grade ~ x", data)


def test_check_finds_the_term_with_nonproportional_odds():
    data = simulate_categorical_dataset(1500)
    data["grade"] = data.grade.mask((data.grade == 2) & (data.u > 0.5), 3)
    table = fr.polr("grade ~ x + u", data).check().to_frame()
    assert (table["p_value"] < 1e-4).tolist() == [True, False, True]
    assert "multinom" in table.loc["proportional_odds", "finding"]
    # Separate slopes for one factor reproduce its table of counts, as a multinomial model does.
    model = fr.polr("grade ~ g", data)
    expected = model.deviance - fr.multinom("grade ~ g", data).deviance
    assert model.check()["statistic"].tolist() == pytest.approx([expected])
    assert "No conclusion" in fr.polr("y ~ x", data.head(20)).check()["finding"].item()
    assert fr.polr("event ~ x", data).check()["p_value"].isna().all()


def test_wald_intervals_have_nominal_coverage():
    rng, replicate_count, covered = np.random.default_rng(0), 120, []
    for _ in range(replicate_count):
        x = rng.normal(size=200)
        grade = np.digitize(x + rng.logistic(size=200), [-1, 1])
        choice = (np.outer(x, [0, 1, 1]) + rng.gumbel(size=(200, 3))).argmax(axis=1)
        models = fr.polr("y ~ x", {"x": x, "y": grade}), fr.multinom("y ~ x", {"x": x, "y": choice})
        covered += [abs(model.coef.iloc[-1] - 1) < 1.96 * model.se.iloc[-1] for model in models]
    assert stats.binomtest(sum(covered), len(covered), 0.95).pvalue > 0.01


def test_effect_size_raises_and_names_the_estimator(data):
    with pytest.raises(fr.OptionError, match=r"effect_size=True is not defined .* from polr"):
        fr.polr("grade ~ g", data).pairwise("g", effect_size=True)
