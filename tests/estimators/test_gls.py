"""`gls`: nlme's values, the dense Gaussian likelihood, and its per-row options."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import formreg as fr
from formreg.estimators.gls import compression
from formreg.numerics.solvers import quasi_newton
from tests.datasets import assert_matches_r, load_case_data, simulate_dataset

R_CASES = json.loads((Path(__file__).parents[1] / "r" / "remedies.json").read_text("utf-8"))["gls"]
AR1 = {"correlation": "ar1", "group": "subject", "time": "visit"}
EXCHANGEABLE = {"correlation": "exchangeable", "group": "subject"}
parametrize_structures = pytest.mark.parametrize(
    "options",
    [
        AR1,
        AR1 | {"variance_by": "g", "weights": "w"},
        AR1 | {"time": "I(visit + w / 3)"},
        EXCHANGEABLE | {"weights": "w"},
        EXCHANGEABLE | {"variance_by": "g"},
        {"variance_by": "g"},
    ],
    ids=lambda options: "-".join(options.values()),
)


def simulate_panel(rho=0.6, subject_count=30, seed=0):
    """Simulate six visits with AR(1) errors, then drop a fifth of the rows and shuffle the rest."""
    rng = np.random.default_rng([seed, 2])
    data = simulate_dataset(6 * subject_count, seed)
    data["subject"], data["visit"] = np.divmod(np.arange(len(data)), 6)
    covariance = rho ** np.abs(np.subtract.outer(np.arange(6), np.arange(6)))
    errors = rng.multivariate_normal(np.zeros(6), covariance, subject_count).ravel()
    data["y"] = 1 + 2 * data.x + errors * np.where(data.g == "b", 2, 1)
    return data.sample(frac=0.8, random_state=rng)


def build_covariance(data, model, options, rho=None, sd_factor=1.0):
    """Return the dense covariance of the errors, with `sd_factor` applied to level b of g."""
    rho = model.rho if rho is None else rho
    powers = 1 - np.eye(len(data))
    if "time" in options:
        times = data.eval(options["time"].removeprefix("I")).to_numpy()
        powers = np.abs(np.subtract.outer(times, times))
    sds = np.full(len(data), model.sigma)
    if "variance_by" in options:
        sds *= model.sd_ratios[data.g].to_numpy() * np.where(data.g == "b", sd_factor, 1)
    if "weights" in options:
        sds /= np.sqrt(data.w)
    is_same_subject = np.equal.outer(*[data.subject.to_numpy()] * 2)
    return is_same_subject * rho**powers * np.outer(sds, sds)


@pytest.mark.parametrize("case", R_CASES, ids=lambda case: f"{case['formula']} {case['options']}")
def test_estimates_match_nlme(case):
    data, weights, _ = load_case_data(case)
    weights = weights if case["is_weighted"] else None
    model = fr.gls(case["formula"], data, weights=weights, **case["options"])
    for name in ("loglik", "aic", "bic"):
        assert_matches_r(getattr(model, name), case[name], rtol=0, atol=1e-6)
    # nlme's optimizer stops at about four digits.
    for name in ("coef", "se", "sigma", "rho"):
        assert_matches_r(getattr(model, name), case[name], rtol=2e-4)
    assert_matches_r(model.anova()["statistic"], case["anova_statistic"], rtol=5e-4)


@parametrize_structures
def test_fit_maximizes_the_dense_likelihood(options):
    data = simulate_panel()
    model = fr.gls("y ~ x + z", data, reml=False, **options)
    covariance, design = build_covariance(data, model, options), np.asarray(model.model_matrix())
    information = design.T @ np.linalg.solve(covariance, design)
    assert_allclose(design.T @ np.linalg.solve(covariance, model.residuals), 0, atol=1e-9)
    assert_allclose(model.vcov, np.linalg.inv(information) * model.nobs / model.df_resid, 1e-9)
    density = stats.multivariate_normal.logpdf
    assert model.loglik == pytest.approx(density(model.residuals, cov=covariance), abs=1e-9)
    assert np.square(model.normalized_residuals).sum() == pytest.approx(model.nobs)
    for step in (-1e-4, 1e-4):
        changes = [{"rho": model.rho + step}] if "correlation" in options else []
        for change in [*changes, {"sd_factor": 1 + step}]:
            changed = build_covariance(data, model, options, **change)
            assert density(model.residuals, cov=changed) < model.loglik + 1e-11


@parametrize_structures
def test_compression_and_batches_do_not_change_the_fit(options, monkeypatch):
    data = simulate_panel(subject_count=300)
    monkeypatch.setattr(compression, "_MIN_COMPRESSED_ROW_COUNT", len(data) + 1)
    expected = fr.gls("y ~ x", data, **options)
    monkeypatch.setattr(compression, "_MIN_COMPRESSED_ROW_COUNT", 1)
    monkeypatch.setattr(compression, "_MIN_COMPRESSION_RATIO", 1)
    monkeypatch.setattr(compression, "_BATCH_CELL_COUNT", 500)
    actual = fr.gls("y ~ x", data, **options)
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-8)
    assert_allclose(actual.tidy(), expected.tidy(), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("options", [AR1 | {"variance_by": "g"}, EXCHANGEABLE | {"weights": "w"}])
def test_simulated_responses_have_the_fitted_covariance(options):
    data = simulate_panel(rho=-0.4, subject_count=6)
    model, rng = fr.gls("y ~ x", data, **options), np.random.default_rng(0)
    simulate = model._result.create_response_simulator()
    expected = build_covariance(data, model, options)
    observed = np.cov([simulate(rng) for _ in range(3000)], rowvar=False)
    sds = np.sqrt(expected.diagonal())
    assert np.abs((observed - expected) / np.outer(sds, sds)).max() < 0.1


def test_negative_rho_is_estimated_across_gaps():
    data = simulate_panel(rho=-0.7, subject_count=200)
    model = fr.gls("y ~ x", data, variance_by="g", **AR1)
    assert model.rho == pytest.approx(-0.7, abs=0.05)
    assert "negative rho needs integer" in str(model.update(time="I(visit / 2)").summary())


def test_rho_is_per_unit_of_time_and_dates_count_days():
    data = simulate_panel()
    data["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * data.visit, "D")
    data["instant"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.visit, "h")
    model = fr.gls("y ~ x", data, **AR1)
    for time, spacing in [
        ("date", 7),
        (data.date, 7),
        ("instant", 1 / 24),
        ("I(visit * 1e6)", 1e6),
    ]:
        rescaled = model.update(time=time)
        assert rescaled.rho**spacing == pytest.approx(model.rho)
        assert rescaled.loglik == pytest.approx(model.loglik)


def test_row_order_is_the_time_by_default():
    data = simulate_panel()
    expected = fr.gls("y ~ x", data, **AR1 | {"time": data.groupby("subject").cumcount()})
    assert_allclose(fr.gls("y ~ x", data, **AR1 | {"time": None}).tidy(), expected.tidy())


@pytest.mark.parametrize("formula", ["y ~ x + offset(z)", "y ~ 0 + x", "y ~ 0 + g + x", "y ~ 0"])
def test_independent_errors_equal_lm(formula):
    data = simulate_panel()
    model, expected = (
        fr.gls(formula, data, weights="w", reml=False),
        fr.lm(formula, data, weights="w"),
    )
    assert_allclose(model.tidy(), expected.tidy())
    assert_allclose(
        [model.loglik, model.aic, model.bic], [expected.loglik, expected.aic, expected.bic]
    )


def test_exchangeable_errors_equal_a_random_intercept():
    data = simulate_panel()
    model, expected = fr.gls("y ~ x", data, **EXCHANGEABLE), fr.lmer("y ~ x + (1 | subject)", data)
    assert_allclose([model.loglik, model.rho], [expected.loglik, expected.icc], rtol=1e-6)
    assert_allclose(model.vcov, expected.vcov, rtol=1e-6)


def test_fit_is_invariant_to_origin_and_scale():
    data = simulate_panel()
    model = fr.gls("y ~ x", data, variance_by="g", **AR1)
    moved = model.update(data=data.assign(x=data.x + 1e6, y=1e-30 * (data.y + 1e6)))
    assert_allclose([moved.rho, 1e30 * moved.se["x"]], [model.rho, model.se["x"]], rtol=1e-7)


@pytest.mark.parametrize("formula", ["y ~ x + g + z", "y ~ 0 + g + x + z"])
def test_drop1_and_step_compare_by_maximum_likelihood(formula):
    model = fr.gls(formula, simulate_panel(), variance_by="g", **AR1)
    table, full = model.drop1().to_frame(), model.update(reml=False)
    for term in model.terms:
        reduced = full.update(f". ~ . - {term}")
        assert table.loc[term, "aic"] == pytest.approx(reduced.aic)
        assert table.loc[term, "statistic"] == pytest.approx(2 * (full.loglik - reduced.loglik))
    selected = model.step()
    assert selected.loglik == pytest.approx(model.update(selected.formula).loglik)


def test_anova_compares_nested_structures_by_likelihood_ratio():
    data = simulate_panel()
    full = fr.gls("y ~ x + z", data, variance_by="g", **AR1)
    middle = full.update("y ~ x", variance_by="g == 'b'", time="I(visit * 3 + 1)")
    table = fr.anova(full, fr.lm("y ~ x", data), middle)
    expected = [fr.lm("y ~ x", data), middle.update(reml=False), full.update(reml=False)]
    assert_allclose(table["loglik"], [model.loglik for model in expected])
    assert table["df"].tolist()[1:] == [2, 2]
    assert fr.anova(full, full.update(correlation=None))["df"].iloc[-1] == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"correlation": "exchangeable"},
        {"group": "interaction(subject, h)"},
        {"time": "I(visit^2)"},
        {"time": None},
        {"variance_by": "h"},
    ],
)
def test_anova_refuses_structures_that_are_not_nested(changes):
    model = fr.gls("y ~ x", simulate_panel(), variance_by="g", **AR1)
    with pytest.raises(fr.ComparisonError, match="not nested"):
        fr.anova(model, model.update(". ~ . + z", **changes))
    with pytest.raises(fr.ComparisonError, match="not nested"):
        fr.anova(model, fr.lm("y ~ x * g * z", simulate_panel()))


@pytest.mark.parametrize("column", ["subject", "visit", "g"])
def test_rows_with_a_missing_option_are_dropped(column):
    data = simulate_panel()
    incomplete = data.assign(**{column: data[column].where(data.u < 1)})
    model = fr.gls("y ~ x", incomplete, variance_by="g", **AR1)
    assert_allclose(model.tidy(), model.update(data=data[data.u < 1]).tidy())
    assert model.predict(data[["x"]]).notna().all()
    with pytest.raises(fr.DataError, match=f"{column} is missing"):
        model.update(missing="raise")


def test_dot_excludes_the_group():
    data = simulate_panel()[["y", "x", "subject", "visit"]]
    assert fr.gls("y ~ .", data, **AR1).terms == ["x", "visit"]
    assert fr.gls("y ~ . - subject - visit", data, **AR1).terms == ["x"]


def test_array_options_survive_pickling_and_loading(tmp_path):
    data = simulate_panel()
    arrays = {"group": data.subject.to_numpy(), "time": data.visit, "variance_by": list(data.g)}
    model = fr.gls("y ~ x + z", data, correlation="ar1", subset="u < 1", **arrays).step()
    model.save(tmp_path / "model.json")
    for copy in (
        pickle.loads(pickle.dumps(model)),
        fr.load(tmp_path / "model.json", data, **arrays),
    ):
        assert_allclose(copy.normalized_residuals, model.normalized_residuals)
        assert copy.update(reml=False).loglik == pytest.approx(model.update(reml=False).loglik)
    with pytest.raises(fr.OptionError, match="Pass group= again"):
        model.update(data=data)
    assert model.update(data=data, correlation=None, variance_by=None).rho == 0
    for name in arrays:
        changed = arrays | {
            name: data.visit**2 if name == "time" else data.index + 1000 * (name != "group")
        }
        with pytest.raises(fr.DataError, match="not the data"):
            fr.load(tmp_path / "model.json", data, **changed)


def test_csv_file_has_labels_as_groups_and_dates_as_times(tmp_path):
    data = simulate_panel()
    labels = [f"{subject // 2:0{2 + subject % 2}}" for subject in data.subject]
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.visit, "D")
    data.assign(subject=labels, visit=dates).to_csv(tmp_path / "data.csv", index=False)
    model = fr.gls("y ~ x", tmp_path / "data.csv", **AR1)
    assert_allclose(model.tidy(), fr.gls("y ~ x", data, **AR1).tidy(), rtol=1e-7)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"correlation": "ar2"}, fr.OptionError, "correlation must be"),
        ({"group": "subject"}, fr.OptionError, "correlation=None"),
        ({"correlation": "exchangeable"}, fr.OptionError, "requires group="),
        (AR1 | {"group": "subject/g"}, fr.OptionError, "interaction"),
        (AR1 | {"group": "g"}, fr.DataError, "time='visit' has duplicate"),
        (AR1 | {"group": None}, fr.DataError, "group= to separate"),
        (AR1 | {"time": "g"}, fr.DataError, "time must be numbers"),
        (AR1 | {"group": "subjct"}, fr.DataError, "subject"),
        (AR1 | {"group": "x"}, fr.DataError, "has one row"),
        ({"variance_by": "x"}, fr.DataError, "only one row"),
        ({"reml": "no"}, fr.OptionError, "reml"),
    ],
)
def test_invalid_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fr.gls("y ~ x", simulate_panel(), **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + C(subject)", EXCHANGEABLE, "does not depend"),
        ("y ~ x + C(subject)", EXCHANGEABLE | {"reml": False}, "without bound"),
        ("subject ~ x", AR1, "without bound"),
        ("I(2 * x) ~ x", AR1, "exactly"),
        (
            "ifelse(g == 'a', x, y) ~ x",
            {"variance_by": "g"},
            "variance of 0 for variance_by='g' at 'a'",
        ),
    ],
)
def test_likelihood_without_a_maximum_raises(formula, options, message):
    with pytest.raises(fr.FitError, match=message):
        fr.gls(formula, simulate_panel(), **options)


def test_unconverged_fit_raises(monkeypatch):
    monkeypatch.setattr(quasi_newton, "_MAX_ITERATIONS", 1)
    with pytest.raises(fr.FitError, match="did not converge"):
        fr.gls("y ~ x", simulate_panel(), **AR1)


def test_unit_root_is_reported_and_gives_the_regression_of_differences():
    data = simulate_dataset()
    data["y"] = data.x + data.z.cumsum().cumsum()
    model = fr.gls("y ~ x", data, correlation="ar1")
    assert "limit of its range" in str(model.summary())
    expected = fr.lm("y ~ 0 + x", data[["x", "y"]].diff())
    assert_allclose(model.tidy().loc["x"], expected.tidy().loc["x"], rtol=1e-6)


def test_intervals_cover_at_the_nominal_rate():
    data, rng = simulate_panel(), np.random.default_rng(5)
    covariance = np.equal.outer(*[data.subject.to_numpy()] * 2) * 0.7 ** np.abs(
        np.subtract.outer(*[data.visit.to_numpy()] * 2)
    )
    errors = rng.multivariate_normal(np.zeros(len(data)), covariance, 150, method="cholesky")
    p_values = [
        fr.gls("y ~ x + subject", data.assign(y=y), **AR1).tidy()["p_value"] for y in errors
    ]
    assert 0.92 < (np.array(p_values) > 0.05).mean() < 0.98
