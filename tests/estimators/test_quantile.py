"""`rq`: quantreg's values, and the optimum of the linear program."""

import json
import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import formreg as fr
from formreg.estimators.quantile import simplex, solver
from tests.datasets import assert_matches_r, load_case_data, simulate_dataset

R_CASES = json.loads((Path(__file__).parents[1] / "r" / "remedies.json").read_text("utf-8"))["rq"]
allow_nonunique = pytest.mark.filterwarnings("ignore:the solution is not unique")


def solve_dual_program(model, response, weights):
    """Return the minimum check loss, from an independent solver of the dual linear program."""
    design = np.asarray(model.model_matrix())[:, model.coef.notna()]
    bounds = np.outer(weights, [model.quantile - 1, model.quantile])
    return -linprog(-response, A_eq=design.T, b_eq=np.zeros(model.rank), bounds=bounds).fun


@pytest.mark.parametrize("case", R_CASES, ids=lambda case: f"{case['formula']} {case['options']}")
def test_estimates_and_wald_test_match_quantreg(case):
    data, weights, _ = load_case_data(case)
    weights = weights if case["is_weighted"] else None
    model = fr.rq(case["formula"], data, weights=weights, **case["options"])
    assert_matches_r(model.coef, case["coef"])
    assert_matches_r(model.objective, case["objective"])
    # quantreg subtracts 1.5e-8 from each difference of fitted quantiles.
    assert_matches_r(model.se, case["se"], rtol=1e-4)
    for table in (model.anova(), model.drop1()):
        assert_matches_r(table["statistic"].iloc[-1], case["last_term_statistic"], rtol=1e-4)
    if weights is None:
        assert_matches_r(model.aic, case["aic"])


@allow_nonunique
@pytest.mark.parametrize("uses_working_set", [False, True])
@pytest.mark.parametrize("quantile", [0.001, 0.25, 0.5, 0.98])
@pytest.mark.parametrize(
    ("response", "terms"),
    [
        ("y", "x + I(2 * x) + g * rare"),
        ("count", "g + h"),
        ("event", "0 + x + z"),
        ("censored", "x + round(z)"),
        ("heavy", "x + z"),
    ],
)
def test_solution_is_an_optimal_vertex(response, terms, quantile, uses_working_set, monkeypatch):
    if uses_working_set:
        monkeypatch.setattr(solver, "_MIN_WORKING_ROW_COUNT", 1)
        monkeypatch.setattr(solver, "_MIN_WORKING_ROWS_PER_COLUMN", 1)
    data = simulate_dataset(600)
    data = data.assign(rare=data.index < 5, censored=data.y.clip(2), heavy=data.x + data.y / data.u)
    weights = data.w if quantile < 0.5 else np.ones(len(data))
    model = fr.rq(f"{response} ~ {terms}", data, quantile=quantile, weights=weights)
    residuals = model.residuals
    assert model.objective == pytest.approx(
        solve_dual_program(model, data[response], weights), 1e-10
    )
    assert model.objective == pytest.approx(weights @ (residuals * (quantile - (residuals < 0))))
    assert (residuals.abs() < 1e-10).sum() >= model.rank


@allow_nonunique
@pytest.mark.parametrize("quantile", [1e-30, 0.1, 0.5, 0.777, 1 - 1e-12])
def test_intercept_is_the_lower_sample_quantile(quantile):
    y = np.random.default_rng(0).normal(size=20_000)
    model = fr.rq("y ~ 1", {"y": y}, quantile=quantile)
    assert model.coef.item() == pytest.approx(
        np.quantile(y, quantile, method="inverted_cdf"), 1e-12
    )


def test_nonunique_solution_is_reported(tmp_path):
    with pytest.warns(fr.FormregWarning, match="not unique"):
        model = fr.rq("y ~ 1", {"y": [4, 1, 3, 2]})
    model.save(tmp_path / "model.json")
    assert not model.is_unique
    assert "not unique" in str(fr.load(tmp_path / "model.json").summary())
    # Tied rows leave a flat edge of length 0.
    assert fr.rq("y ~ 1", {"y": [4, 2, 1, 2]}).is_unique


@allow_nonunique
def test_nonunique_solution_is_invariant_to_row_order_and_coding():
    data = simulate_dataset()
    model = fr.rq("y ~ g + h", data)
    other = fr.rq("y ~ C(h, contr.helmert) + g", data.sample(frac=1, random_state=0))
    assert not model.is_unique
    assert_allclose(other.fitted.sort_index(), model.fitted)


def test_fit_is_equivariant_and_ignores_the_size_of_an_outlier():
    data = simulate_dataset()
    model = fr.rq("y ~ x + z", data, quantile=0.3)
    moved = fr.rq("I(-1e-20 * (y + x)) ~ I(x + 1e5) + z", data, quantile=0.7)
    assert_allclose(-1e20 * moved.coef[1:], model.coef[1:] + np.array([1, 0]), rtol=1e-8)
    assert_allclose(1e20 * moved.se[1:], model.se[1:], rtol=1e-7)
    outlying = data.y.mask(model.residuals == model.residuals.max(), 1e15)
    assert_allclose(model.update(data=data.assign(y=outlying)).tidy(), model.tidy(), rtol=1e-9)


def test_integer_weights_equal_repeated_rows():
    data = simulate_dataset()
    model = fr.rq("y ~ x + offset(z)", data, quantile=0.41, weights="count")
    expected = model.update(data=data.loc[data.index.repeat(data["count"])], weights=None)
    assert_allclose([*model.coef, model.objective], [*expected.coef, expected.objective])


def test_discrete_response_has_no_standard_errors_and_says_so(tmp_path):
    model = fr.rq("event ~ g", simulate_dataset(), quantile=0.9)
    model.save(tmp_path / "model.json")
    for candidate in (model, fr.load(tmp_path / "model.json")):
        assert candidate.se.isna().all()
        assert "bootstrap()" in str(candidate.summary())
        assert "no standard errors" in str(candidate.anova())


def test_deferred_standard_errors_never_reflect_a_write_to_the_data():
    data = {name: column.to_numpy(copy=True) for name, column in simulate_dataset().items()}
    expected = fr.rq("y ~ x", data).se
    model, unpickled = fr.rq("y ~ x", data), pickle.loads(pickle.dumps(fr.rq("y ~ x", data)))
    data["y"][::2] = 0.0
    assert_allclose(unpickled.se, expected)
    with suppress(fr.DataError):
        assert_allclose(model.se, expected)


def test_step_and_cross_validation_use_the_check_loss():
    data = simulate_dataset()
    model, folds = fr.rq("y ~ x + z + u", data, quantile=0.8), np.arange(len(data)) % 2
    assert model.drop1()["aic"]["u"] == pytest.approx(model.update(". ~ . - u").aic)
    assert model.step().aic == pytest.approx(model.drop1()["aic"].min())
    predictions = [model.update(data=data[folds != fold]).predict(data) for fold in (0, 1)]
    errors = data.y - np.choose(folds, predictions)
    losses = fr.cross_validate(model, fr.lm("y ~ x", data), folds=folds)["check_loss"]
    assert_allclose(losses, [np.maximum(0.8 * errors, -0.2 * errors).mean(), np.nan])


def test_models_of_different_quantiles_are_not_compared():
    model = fr.rq("y ~ x", simulate_dataset())
    with pytest.raises(fr.ComparisonError, match=r"quantile=0\.3"):
        fr.anova(model, model.update(". ~ . + z", quantile=0.3))
    with pytest.raises(fr.OptionError, match=r"effect_size=True .* rq"):
        model.update(". ~ . + g", quantile=0.31).pairwise("g", effect_size=True)


@pytest.mark.parametrize(
    "quantile", [0, 1, 0.0, 1.0, -0.1, 50, float("nan"), "0.5", [0.1, 0.9], None]
)
def test_quantile_outside_the_unit_interval_is_refused(quantile):
    with pytest.raises(fr.OptionError, match="quantile must be"):
        fr.rq("y ~ x", simulate_dataset(), quantile=quantile)


def test_unconverged_fit_raises(monkeypatch):
    monkeypatch.setattr(simplex, "_MAX_REFACTORIZATIONS", 1)
    with pytest.raises(fr.FitError, match="did not converge"):
        fr.rq("y ~ x", simulate_dataset())


@pytest.mark.parametrize("function", [fr.rq, fr.rlm])
def test_intervals_cover_at_the_nominal_rate(function):
    data, rng = simulate_dataset(201), np.random.default_rng(3)
    responses = rng.standard_t(3, (120, len(data)))
    p_values = [function("y ~ x + z", data.assign(y=y)).tidy()["p_value"] for y in responses]
    assert 0.9 < (np.array(p_values) > 0.05).mean() < 0.98


def test_quantile_and_level_may_be_single_precision(d, tmp_path):
    model = fr.rq("y ~ x", d, quantile=np.float32(0.375))
    model.save(tmp_path / "model.json")
    actual = fr.load(tmp_path / "model.json").confint(np.float32(0.75))
    assert_allclose(actual, fr.rq("y ~ x", d, quantile=0.375).confint(0.75), rtol=1e-6)


def test_best_subsets_titles_the_check_loss(d):
    assert "Check loss" in str(fr.rq("y ~ x + z", d, quantile=0.37).best_subsets())
