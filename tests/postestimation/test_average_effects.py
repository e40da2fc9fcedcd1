"""Average marginal effects and average predictions."""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, simulate_dataset

R_CASES = json.loads((Path(__file__).parent.parent / "r" / "effects.json").read_text("utf-8"))


def get_estimates_and_se(table):
    return table.to_frame()[["estimate", "se"]]


def compute_difference_quotient(model, data, name, step=1e-6):
    """Return the mean central difference of the predictions of `model` in column `name`."""
    upper, lower = (model.predict(data.assign(**{name: data[name] + h})) for h in (step, -step))
    return (upper - lower).mean() / (2 * step)


@pytest.mark.parametrize("case", R_CASES, ids=lambda case: case["formula"])
def test_averages_and_measures_match_r(case):
    data, weights, _ = load_case_data(case)
    weights = None if case["weights"] == "none" else weights
    model = fr.glm(case["formula"], data, case["family"], case["link"], weights=weights)
    options = {"by": case["by"], "weighted": case["weights"] == "average"}
    # R differentiates numerically, in the covariate and in the coefficients.
    for name, expected in case["effects"].items():
        assert_matches_r(
            get_estimates_and_se(model.marginal_effects(name, **options)), expected, 1e-4
        )
    predictions = model.average_predictions(case["factor"], **options)
    assert_matches_r(get_estimates_and_se(predictions), case["predictions"], 1e-5)
    if "measures" in case:
        assert_matches_r([model.auc, model.brier, model.pseudo_r2], case["measures"], 1e-6)


@pytest.mark.parametrize("options", [{}, {"vcov": "HC3"}, {"cluster": "h"}])
def test_effects_of_additive_linear_model_are_its_coefficients(d, options):
    model = fr.lm("y ~ x + g + event", d, **options)
    assert_allclose(model.marginal_effects().to_frame(), model.tidy().iloc[1:], 1e-9)


@settings(max_examples=15)
@given(
    terms=st.sets(
        st.sampled_from(
            [
                *("x", "x:g", "x:z", "ns(x, 3)", "exp(x / 3):h", "I(x * w)"),
                *("poly(x, z, degree=2)", "offset(x / 10)", "tanh(x):sin(x)"),
            ]
        ),
        min_size=1,
        max_size=2,
    ),
    row_count=st.sampled_from([150, 9000]),
)
def test_slope_equals_difference_quotient_of_predictions(terms, row_count):
    data = simulate_dataset(row_count, level_count=12)
    model = fr.glm(f"count ~ g + {' + '.join(sorted(terms))}", data, "poisson")
    expected = compute_difference_quotient(model, data, "x")
    assert model.marginal_effects("x")["estimate"].item() == pytest.approx(expected, 1e-6, 1e-9)


@pytest.mark.parametrize("formula", ["poly(x, 2) * C(g, contr.sum)", "0 + g / (x + I(x^2))"])
def test_effects_are_invariant_to_parameterization(d, formula):
    expected = fr.glm("event ~ (x + I(x^2)) * g", d, "binomial").marginal_effects(["x", "g"])
    actual = fr.glm(f"event ~ {formula}", d, "binomial").marginal_effects(["x", "g"])
    assert_allclose(actual, expected, 1e-5)


def test_slope_is_accurate_near_zero_and_far_from_zero(d):
    d["dose"], d["time"] = np.exp(6 * d.z), 1e9 + d.x
    model = fr.lm("y ~ log(dose) + poly(time, 1)", d)
    linear = fr.lm("y ~ log(dose) + x", d).coef
    expected = [linear["log(dose)"] * (1 / d.dose).mean(), linear["x"]]
    assert_allclose(model.marginal_effects()["estimate"], expected, 1e-5)


def test_slope_omits_jump_at_observed_value(d):
    d["age"] = np.arange(len(d)) % 10
    for term in ("I(age >= 5)", "ifelse(age >= 5, 1, 0)"):
        model = fr.lm(f"y ~ age + {term}", d)
        assert model.marginal_effects("age")["estimate"].item() == pytest.approx(model.coef["age"])


def test_step_function_has_zero_slope_with_note(d):
    table = fr.lm("y ~ floor(x)", d).marginal_effects()
    assert table["estimate"].item() == 0
    assert "step functions of x" in str(table)


def test_offset_alone_has_exact_slope(d):
    table = fr.lm("y ~ 0 + offset(2 * x)", d).marginal_effects()
    assert_allclose(get_estimates_and_se(table), [[2, 0]])


def test_slope_in_date_is_per_day(d):
    d["day"] = np.arange(len(d))
    d["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(d.day, "D")
    actual, expected = (fr.lm(f"y ~ ns({x}, 2)", d).marginal_effects() for x in ("date", "day"))
    assert_allclose(actual, expected, 1e-6)


@pytest.mark.parametrize("term", ["cut(x, 3)", "I(g == 'b')", "tolower(g)", "relevel(g, 'c')"])
def test_derived_factor_effects_are_its_coefficients(d, term):
    model = fr.lm(f"y ~ {term}", d)
    assert_allclose(model.marginal_effects()["estimate"], model.coef.iloc[1:])


def test_groups_average_their_own_complete_rows(d):
    d.loc[:4, "x"], d.loc[5:7, "h"] = np.nan, None
    model = fr.glm("event ~ x * g", d, "binomial", subset="u < 1")
    rows = d.loc[model.fitted.index]
    expected = model.predict(rows.assign(g="b")).groupby(rows.h).mean()
    table = model.average_predictions("g", by="h")
    assert_allclose(table["estimate"]["b"], expected)
    assert f"missing group: {rows.h.isna().sum()} row" in str(table)


def test_weighted_counts_equal_expanded_rows(d):
    counts = d.groupby(["g", "h"]).event.agg(events="sum", total="size").reset_index()
    grouped = fr.glm("cbind(events, total - events) ~ g + h", counts, "binomial")
    expected = fr.glm("event ~ g + h", d, "binomial").marginal_effects()
    assert_allclose(grouped.marginal_effects(weighted=True), expected, 1e-5)
    assert "equal weights" in str(grouped.marginal_effects())


@pytest.mark.parametrize("formula", ["event ~ g * h", "event ~ interaction(g, h)"])
@pytest.mark.filterwarnings("ignore::formreg.FormregWarning")
def test_empty_cell_gives_nan_with_note(formula):
    data = simulate_dataset(400).query("g != 'c' or h != 'h01'")
    table = fr.glm(f"{formula} + x", data, "binomial").marginal_effects(["g", "x"])
    assert table["estimate"].isna().tolist() == [False, True, False]
    assert "'g c - a'" in str(table)


def test_infinite_slope_gives_nan_with_note(d):
    d.loc[0, "w"] = 0.0
    table = fr.lm("y ~ sqrt(w) + x", d).marginal_effects()
    assert table["estimate"].isna().tolist() == [True, False]
    assert "Undefined" in str(table)


def test_mixed_models_average_over_conditional_modes():
    data = simulate_dataset(400, level_count=10)
    deviations = np.random.default_rng(1).normal(0, 0.5, (10, 2))[pd.factorize(data.h)[0]]
    means = np.exp(1 + deviations[:, 0] + (0.3 + deviations[:, 1]) * data.x)
    data["count"] = np.random.default_rng(2).poisson(means)
    model = fr.glmer("count ~ x + g + (x | h)", data, "poisson")
    table = model.marginal_effects()
    difference = (model.predict(data.assign(g="b")) - model.predict(data.assign(g="a"))).mean()
    expected = [compute_difference_quotient(model, data, "x"), difference]
    assert_allclose(table["estimate"].iloc[:2], expected, 1e-6)
    assert "conditional modes" in str(table)
    linear = fr.lmer("log1p(count) ~ x + g + (1 | h)", data)
    assert_allclose(linear.marginal_effects(), linear.tidy().iloc[1:], 1e-7)


@pytest.mark.parametrize("source", ["file", "dask"])
def test_streams_equal_memory(d, source, streamed, tmp_path):
    d = d.sort_values("g", ignore_index=True).assign(
        code=lambda data: "00" + (data["count"] % 2).astype(str)
    )
    d.to_csv(tmp_path / "d.csv", index=False)
    stream = tmp_path / "d.csv" if source == "file" else dd.from_pandas(d, npartitions=5)
    formula = "event ~ poly(x, 2) * g + C(code)"
    actual, expected = (fr.glm(formula, data, "binomial") for data in (stream, d))
    for method, variables in (("marginal_effects", None), ("average_predictions", ["g", "code"])):
        tables = (getattr(model, method)(variables, by="h") for model in (actual, expected))
        pd.testing.assert_frame_equal(*(table.to_frame() for table in tables), rtol=1e-6)
    assert actual.auc == pytest.approx(expected.auc)
    assert_allclose(np.asarray(actual.model_matrix(stream)), expected.model_matrix(), atol=1e-12)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("marginal_effects", {"variables": "xx"}, "no variable 'xx'"),
        ("marginal_effects", {"variables": []}, "no variable to vary"),
        ("marginal_effects", {"variables": "z"}, r"rank\(z\) depends on the other rows"),
        ("marginal_effects", {"variables": "x", "by": "hh"}, "no column 'hh'"),
        ("marginal_effects", {"variables": "x", "by": ["h", "h"]}, "more than once"),
        ("marginal_effects", {"variables": "x", "level": 95}, "level"),
        ("average_predictions", {"variables": "x"}, "x is a covariate"),
        ("average_predictions", {"variables": "g", "by": "g"}, "both"),
    ],
)
def test_invalid_argument_is_named(d, method, arguments, message):
    with pytest.raises(fr.FormregError, match=message):
        getattr(fr.lm("y ~ x + g + rank(z)", d), method)(**arguments)


def test_labels_match_pairwise_for_names_with_operators(d):
    data = d.assign(band=np.where(d.x > d.x.median(), "5 - 9", "0 - 4"), **{"net pay": d.y})
    model = fr.lm("`net pay` ~ band", data)
    effects = model.marginal_effects()
    assert effects["estimate"].index.tolist() == [("band", "(5 - 9) - (0 - 4)")]
    assert str(effects).startswith("Average marginal effects on net pay\n")


def test_heading_names_proportion_for_trial_counts(d):
    model = fr.glm("cbind(count, 3 + event) ~ x", d, "binomial")
    assert "on the proportion of successes in cbind(" in model.marginal_effects().heading
