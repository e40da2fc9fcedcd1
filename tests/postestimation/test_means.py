"""Marginal means, pairwise contrasts and slopes on the reference grid."""

from operator import methodcaller

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr


def test_mean_over_empty_cell_is_nan(d):
    model = fr.lm("y ~ g * h", d[(d.g != "c") | (d.h != "h01")])
    assert model.means("g")["estimate"].isna().tolist() == [False, False, True]
    assert_allclose(model.pairwise("g")["p_value"], model.pairwise("g", adjust="none")["p_value"])


@pytest.mark.parametrize("formula", ["y ~ g / plot", "y ~ g + plot"])
def test_means_average_nested_levels_within_outer_level(d, formula):
    d["plot"] = d.g + np.where(d.g == "a", d.h, d.event.astype(str))
    expected = d.groupby(["g", "plot"]).y.mean().groupby("g").mean()
    assert_allclose(fr.lm(formula, d).means("g")["estimate"], expected)


def test_means_of_log_response_are_back_transformed(d):
    model, geometric_means = fr.lm("log(w) ~ g", d), np.exp(np.log(d.w).groupby(d.g).mean())
    assert_allclose(model.means("g", scale="response")["estimate"], geometric_means)
    assert model.pairwise("g", scale="response")["estimate"]["a / b"] == pytest.approx(
        geometric_means["a"] / geometric_means["b"]
    )
    with pytest.raises(fr.OptionError, match="can invert"):
        fr.lm("I(w^3) ~ g", d).means("g", scale="response")


@pytest.mark.parametrize(
    "factor_term", ["cut(x, c(-9, -0.5, 0.5, 9))", "factor(x > 0)", "ifelse(x > 0, 'high', 'low')"]
)
def test_derived_factor_matches_precomputed_factor_column(d, factor_term):
    d["band"] = np.digitize(d.x, [-0.5, 0.5] if "cut" in factor_term else [0]).astype(str)
    model, expected = (fr.lm(f"y ~ (g + z) * {band}", d) for band in (factor_term, "band"))
    for compute_table in (
        methodcaller("means", "g"),
        methodcaller("pairwise", "g"),
        methodcaller("slopes", "z"),
    ):
        assert_allclose(compute_table(model).to_frame(), compute_table(expected).to_frame())
    assert "x = " not in str(model.means("g"))
    means_at_point = model.means("g", at={"x": 1, "z": 0})["estimate"]
    assert_allclose(means_at_point, model.predict({"g": means_at_point.index, "x": 1, "z": 0}))


def test_means_average_nested_levels_with_repeated_labels(d):
    d = d[(d.g != "c") | (d.h != "h01")]
    model = fr.lm("y ~ g / h", d)
    expected = d.groupby(["g", "h"]).y.mean().groupby("g").mean()
    assert_allclose(model.means("g")["estimate"], expected)
    assert np.isnan(model.means("h")["estimate"]["h01"])


@pytest.mark.parametrize(
    ("response", "transform", "inverse_transform"),
    [
        ("log(w + 1)", np.log1p, np.expm1),
        ("log(1 + w)", np.log1p, np.expm1),
        ("sqrt(w - 0.1)", lambda w: np.sqrt(w - 0.1), lambda root: root**2 + 0.1),
    ],
)
def test_back_transform_subtracts_constant_added_to_response(
    d, response, transform, inverse_transform
):
    model = fr.lm(f"{response} ~ g", d)
    table = model.means("g", scale="response")
    assert_allclose(table["estimate"], inverse_transform(transform(d.w).groupby(d.g).mean()))
    assert_allclose(table["lower"], inverse_transform(model.means("g")["lower"]))
    assert table.heading.endswith("means of w")


def test_back_transform_inverts_link_and_response_transform(d):
    model = fr.glm("sqrt(w) ~ g", d, "gamma", "log")
    expected = np.sqrt(d.w).groupby(d.g).mean() ** 2
    assert_allclose(model.means("g", scale="response")["estimate"], expected)
    assert model.pairwise("g", scale="response").heading.endswith("ratios in sqrt(w)")


@pytest.mark.parametrize("step_term", ["I(t >= 0)", "I(t > 0)", "as.numeric(t >= 0)", "sign(t)"])
def test_slope_excludes_discontinuity_at_evaluation_point(step_term):
    t = np.arange(-10.0, 11)
    model = fr.lm(f"y ~ t + {step_term}", {"t": t, "y": t / 2 + 3 * (t >= 0) + np.sin(t)})
    assert_allclose(model.slopes("t")["estimate"], model.coef["t"], rtol=1e-9)


@pytest.mark.parametrize(
    ("term", "at", "derivative"),
    [
        ("log(mass)", [0.005, 1, 1e7], lambda x: 1 / x),
        ("log(mass + 1)", [0], lambda x: 1 / (x + 1)),
        ("I(mass^3)", [0, 2], lambda x: 3 * x**2),
        ("sqrt(mass)", [0, 4], lambda x: np.array([np.nan, 0.25])),
        ("log(100001 - mass)", [1e5], lambda x: -1 / (100001 - x)),
    ],
)
def test_slopes_of_skewed_covariate_match_analytic_derivative(d, term, at, derivative):
    model = fr.lm(f"y ~ g + {term}", d.assign(mass=np.geomspace(0.005, 1e5, len(d))))
    slopes = model.slopes("mass", by=["mass", "g"], at={"mass": at})["estimate"]
    expected = np.tile(model.coef.iloc[-1] * derivative(np.array(at, float)), 3)
    assert_allclose(slopes, expected, rtol=1e-7, atol=1e-9 * abs(model.coef.iloc[-1]))


@pytest.mark.parametrize("unit", ["s", "D"])
@pytest.mark.parametrize("origin", [pd.Timestamp("2024-05-01"), pd.Timedelta(0)])
def test_slope_in_date_or_duration_is_per_day(d, unit, origin):
    d["time"] = origin + pd.to_timedelta(np.arange(len(d)), unit)
    d["days"] = (d["time"] - origin) / pd.Timedelta(days=1)
    actual, expected = (
        fr.lm(f"y ~ poly({x}, 3)", d).slopes(x)["estimate"] for x in ("time", "days")
    )
    assert_allclose(actual, expected, rtol=1e-5)


def test_derived_factor_is_evaluated_at_mean_of_covariate_in_model(d):
    model = fr.lm("y ~ x * cut(x, 3) + g", d)
    means = model.means("g")["estimate"]
    assert_allclose(means, model.predict({"g": means.index, "x": d.x.mean()}))


@pytest.mark.filterwarnings("ignore:some rows lie beyond")
@pytest.mark.parametrize("basis", ["bs(x, df=6)", "ns(x, df=4)"])
def test_spline_slope_matches_central_difference_at_knots_and_boundaries(d, basis):
    model = fr.lm(f"y ~ {basis}", d)
    at = np.add.outer(d.x.quantile([0.25, 0.5, 0.75]).to_numpy(), [-1e-3, 0, 1e-4, 1e-2]).ravel()
    at = np.append(at, [d.x.min(), d.x.max()])
    expected = (model.predict({"x": at + 1e-5}) - model.predict({"x": at - 1e-5})) / 2e-5
    assert_allclose(model.slopes("x", by="x", at={"x": at})["estimate"], expected, rtol=1e-6)


def test_slope_is_accurate_for_function_with_rounded_output(d):
    model = fr.lm("y ~ f(w)", d, env={"f": lambda w: np.log(w).round(8)})
    assert_allclose(model.slopes("w")["estimate"], model.coef.iloc[1] / d.w.mean(), rtol=1e-2)


@pytest.mark.parametrize("rhs", ["x + pmax(x - 200, 0)", "pmin(x, 200)", "ns(x, df=4)"])
@pytest.mark.parametrize("at", [0, 50])
def test_slope_near_breakpoint_is_unaffected_by_covariate_outliers(rhs, at):
    generator = np.random.default_rng(0)
    x = np.append(np.ceil(generator.lognormal(4.5, 2, 498)), [2e7, 6e7])
    model = fr.lm(f"y ~ {rhs}", {"x": x, "y": np.log(x) + generator.normal(0, 0.3, 500)})
    expected = np.diff(model.predict({"x": [at - 0.01, at + 0.01]})) / 0.02
    assert_allclose(model.slopes("x", at={"x": at})["estimate"], expected, rtol=1e-5)
