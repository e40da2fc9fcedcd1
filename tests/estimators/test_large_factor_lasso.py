"""The elastic net with a large factor, which must equal the fit from the whole R factor."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg import limits
from formreg.estimators.regularized import (
    batched_glm_path,
    crossed_information,
    elastic_net,
    level_statistics,
)
from formreg.estimators.regularized.level_statistics import LargeFactor
from tests.datasets import simulate_dataset


def simulate_levels(level_count=30, row_count=400):
    """Simulate a factor `level` with levels of unequal sizes, and a covariate of the levels."""
    data, rng = simulate_dataset(row_count, level_count=8), np.random.default_rng(1)
    codes = (level_count * rng.uniform(size=row_count) ** 2).astype(int)
    effects, covariate = rng.normal(size=(2, level_count))
    return data.assign(
        level=pd.Categorical(codes), size=covariate[codes], y=data.y + (effects + covariate)[codes]
    )


@pytest.fixture
def fit_by_both_solvers(monkeypatch):
    """Return a function that fits by the solver for large factors, and from the R factor."""

    def fit_models(formula, data, **options):
        expected = fr.elastic_net(formula, data, **options)
        assert len(expected.path)
        with monkeypatch.context() as patch:
            patch.setattr(level_statistics, "_MAX_NARROW_COLUMN_COUNT", 10)
            patch.setattr(level_statistics, "_MIN_CROSSED_COLUMN_COUNT", 10)
            patch.setattr(level_statistics, "_BLOCK_CELL_COUNT", 1000)
            patch.setattr("formreg.design.matrix._SMALL_DESIGN_COLUMN_COUNT", 10)
            actual = fr.elastic_net(formula, data, **options)
            spec = actual._result.spec
            assert LargeFactor.find_in_design(spec) or LargeFactor.find_crossed_factors(spec)
            assert len(actual.path)
        return actual, expected

    return fit_models


@pytest.mark.parametrize("l1_ratio", [1, 0.4, 0])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ level", {}),
        ("y ~ x + level + size + h + offset(z)", {"weights": "w", "penalty": "1se"}),
        ("y ~ level + x * g + I(z + 1e6)", {"standardize": False, "weights": "w"}),
    ],
)
def test_tuned_fit_equals_that_from_the_r_factor(fit_by_both_solvers, formula, options, l1_ratio):
    data = simulate_levels()
    actual, expected = fit_by_both_solvers(formula, data, l1_ratio=l1_ratio, folds=3, **options)
    for column in expected.cv.columns:
        assert_allclose(actual.cv[column], expected.cv[column], rtol=1e-6)
    assert_allclose(actual.path, expected.path, rtol=1e-6, atol=1e-6)
    assert_allclose(actual.coef, expected.coef, rtol=1e-8, atol=1e-8)
    assert_allclose(actual.fitted, expected.fitted, atol=1e-8)
    assert_allclose(actual.deviance, expected.deviance)


@pytest.mark.parametrize("formula", ["y ~ I(level == 3) + level", "y ~ level + I(level != 3)"])
def test_first_of_an_indicator_and_its_duplicate_is_used(fit_by_both_solvers, formula):
    actual, expected = fit_by_both_solvers(formula, simulate_levels(), l1_ratio=1, penalty=1e-3)
    assert_allclose(actual.coef, expected.coef, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_dependent_columns_in_any_unit_give_the_same_fit(fit_by_both_solvers, l1_ratio, scale):
    data = simulate_levels().assign(region=lambda data: data.level.cat.codes % 7)
    formula = f"I({scale} * y) ~ x + z + I(x + z) + C(region) + size + level"
    options = {"l1_ratio": l1_ratio, "penalty": 1e-4 * scale, "penalties": [scale]}
    actual, expected = fit_by_both_solvers(formula, data, standardize=False, **options)
    assert_allclose(actual.fitted, expected.fitted, atol=1e-8 * scale)


def test_collinear_columns_keep_their_accuracy(fit_by_both_solvers):
    formula = "y ~ poly(I(x + 20), 4, raw=True) + level"
    actual, expected = fit_by_both_solvers(formula, simulate_levels(), l1_ratio=1, penalty=1e-7)
    assert_allclose(actual.coef, expected.coef, rtol=1e-6, atol=1e-8)


def simulate_response(data, family, seed):
    """Return `data` with a `response` of `family` whose mean increases with `y`."""
    rng, mean = np.random.default_rng(seed), np.exp(data.y / data.y.std() / 2)
    if family == "binomial":
        return data.assign(response=rng.binomial(1, mean / (mean + mean.median())))
    return data.assign(response=rng.poisson(mean) if family == "poisson" else rng.gamma(5, mean))


@pytest.mark.filterwarnings("ignore:1 row left out of the tuning")
@pytest.mark.parametrize("l1_ratio", [1, 0.4, 0])
@pytest.mark.parametrize(
    ("family", "terms", "options"),
    [
        ("binomial", "level", {}),
        ("binomial", "x + level + size + h + offset(z)", {"weights": "w", "penalty": "1se"}),
        ("poisson", "level + x * g + I(z + 1e6)", {"standardize": False, "weights": "w"}),
        ("gamma", "x + level", {"penalty": "1se"}),
    ],
)
def test_tuned_glm_equals_that_from_the_r_factor(
    fit_by_both_solvers, family, terms, options, l1_ratio
):
    data = simulate_response(simulate_levels(), family, 0)
    actual, expected = fit_by_both_solvers(
        f"response ~ {terms}", data, family=family, l1_ratio=l1_ratio, folds=3, **options
    )
    assert_allclose(actual.cv.index, expected.cv.index, rtol=1e-9)
    # Both paths stop at a squared step of 1e-8, which leaves errors of about 1e-4.
    assert_allclose(actual.cv["error"], expected.cv["error"], rtol=5e-4)
    assert_allclose(actual.path, expected.path, rtol=5e-4, atol=5e-4)
    assert_allclose(actual.coef, expected.coef, rtol=1e-7, atol=1e-8)
    assert_allclose(actual.deviance, expected.deviance)


@pytest.mark.parametrize("seed", range(20))
def test_glm_at_a_random_penalty_equals_that_from_the_r_factor(fit_by_both_solvers, seed):
    rng = np.random.default_rng(seed)
    family = ["binomial", "poisson", "gamma", "inverse_gaussian"][seed % 4]
    data = simulate_response(simulate_levels(row_count=rng.choice([80, 300])), family, seed)
    terms = rng.choice(["x + z + I(x + z)", "size + h", "poly(I(x + 20), 3, raw=True)"])
    penalty = 10 ** rng.uniform(-5, -1)
    actual, expected = fit_by_both_solvers(
        f"response ~ {terms} + level",
        data,
        family=family,
        l1_ratio=rng.choice([1, 0.5, 0]),
        penalty=penalty,
        penalties=[penalty],
        standardize=bool(rng.integers(2)),
    )
    assert_allclose(actual.fitted, expected.fitted, rtol=1e-7, atol=1e-8)


def simulate_crossed_levels(family, seed):
    """Simulate the crossed factors `level`, `second` and `third`, and `region`, which is outer."""
    data, rng = simulate_levels(), np.random.default_rng(seed)
    second, third = rng.integers(20, size=(2, len(data)))
    # The last levels of `level` and `second` have the same rows, so their indicators are equal.
    second[data.level == data.level.cat.categories[-1]] = 20
    data = data.assign(
        second=pd.Categorical(second),
        third=pd.Categorical(third),
        region=pd.Categorical(data.level.cat.codes // 2),
        y=data.y + rng.normal(size=21)[second],
    )
    if family == "gaussian":
        return data.assign(response=data.y)
    return simulate_response(data, family, seed)


@pytest.mark.parametrize("l1_ratio", [1, 0.4, 0])
@pytest.mark.parametrize(
    ("family", "terms", "options", "path_tolerance"),
    [
        ("gaussian", "level + second", {}, 1e-7),
        ("gaussian", "second + x + h + level + third + offset(z)", {"weights": "w"}, 1e-7),
        ("binomial", "x + level + second", {}, 5e-4),
        ("poisson", "level + second + x * h", {"standardize": False, "weights": "w"}, 5e-4),
    ],
)
def test_crossed_factors_equal_the_fit_from_the_r_factor(
    fit_by_both_solvers, monkeypatch, family, terms, options, path_tolerance, l1_ratio
):
    monkeypatch.setattr("formreg.estimators.regularized.penalty._GRID_SIZE", 15)
    # The expected path is solved to full accuracy, so the tolerances bound the actual one's error.
    monkeypatch.setattr(batched_glm_path, "CONVERGENCE_TOLERANCE", 1e-14)
    monkeypatch.setattr(batched_glm_path, "_IRLS_TOLERANCE", 1e-13)
    # Without this exception type to catch, a fallback to the dense solver fails the test.
    monkeypatch.setattr(elastic_net, "SlowDescentError", ZeroDivisionError)
    data = simulate_crossed_levels(family, 0)
    actual, expected = fit_by_both_solvers(
        f"response ~ {terms}", data, family=family, l1_ratio=l1_ratio, folds=3, **options
    )
    assert_allclose(actual.cv.index, expected.cv.index, rtol=1e-9)
    assert_allclose(actual.cv["error"], expected.cv["error"], rtol=path_tolerance)
    assert_allclose(actual.coef, expected.coef, rtol=1e-7, atol=1e-7)
    assert_allclose(actual.deviance, expected.deviance)
    assert str(actual.summary()) == str(expected.summary())


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("terms", ["level + region", "level + second"])
def test_nested_factors_and_the_sweep_limit_select_another_solver(
    fit_by_both_solvers, monkeypatch, family, terms
):
    monkeypatch.setattr(crossed_information, "_MAX_SWEEP_LIMIT", 2)
    options = {"family": family, "l1_ratio": 1, "penalty": 0.01, "penalties": [0.01]}
    data = simulate_crossed_levels(family, 1)
    actual, expected = fit_by_both_solvers(f"response ~ x + {terms}", data, **options)
    assert_allclose(actual.fitted, expected.fitted, atol=1e-8)


def test_constant_binomial_response_is_rejected():
    data = simulate_levels(400, 4000).assign(response=0)
    with pytest.raises(fr.DataError, match="constant"):
        fr.lasso("response ~ x + level", data, family="binomial", penalty=0.1)


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_streamed_file_equals_memory(tmp_path, family):
    data = simulate_response(simulate_levels(400, 4000), family, 0).astype({"level": int})
    data.to_parquet(tmp_path / "data.parquet", row_group_size=1500)
    options = {"penalties": [0.1, 0.02], "folds": 3, "family": family}
    streamed = fr.lasso("response ~ x + C(level)", tmp_path / "data.parquet", **options)
    expected = fr.lasso("response ~ x + C(level)", data, **options)
    assert_allclose(streamed.cv["error"], expected.cv["error"])
    assert_allclose(streamed.coef, expected.coef, atol=1e-9)


def test_limit_on_the_r_factor_applies_only_if_it_is_computed(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_R_FACTOR_CELLS", 300**2)
    data = simulate_levels(400, 4000)
    model = fr.lasso("y ~ x + level", data, penalty=0.05)
    model.save(tmp_path / "model.json")
    assert_allclose(fr.load(tmp_path / "model.json", data).fitted, model.fitted)
    assert fr.lasso("count ~ x + level", data, family="poisson", penalty=0.05).nobs == len(data)
    for family in ("gaussian", "poisson"):
        with pytest.raises(fr.DataError, match="the limit is 300"):
            fr.lasso("count ~ x + level", data, family=family, penalty=0)


@pytest.mark.parametrize("level_count", [199, 200, 201])
def test_levels_of_one_row_are_soft_thresholded(level_count):
    y = np.random.default_rng(0).normal(size=level_count)
    data = {"y": y, "level": np.arange(level_count)}
    model = fr.lasso("y ~ C(level)", data, penalty=1 / level_count, standardize=False)
    expected = (y - model.coef["Intercept"]).clip(-1, 1)
    assert_allclose(model.residuals[1:], expected[1:], atol=1e-9)
    assert abs(model.residuals.sum()) < 1e-8
