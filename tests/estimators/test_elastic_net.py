"""Solutions, paths and validation curves of the lasso and the elastic net."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases


@parametrize_r_cases("tuned")
def test_lasso_validation_curve_matches_cv_glmnet(case):
    d, weights, _ = load_case_data(case)
    folds, ratios = (np.arange(len(d)) + 1) % 5, 0.6 ** np.arange(12)
    model = fr.lasso("medv ~ .", d, penalties=5 * ratios, folds=folds, weights=weights)
    assert_matches_r(model.cv.to_frame()[["error", "se", "nonzero"]], case["cv"], rtol=1e-5)
    assert_matches_r([model.penalty, model.update(penalty="1se").penalty], case["chosen"])
    logistic = fr.lasso("medv > 22 ~ .", d, penalties=0.3 * ratios, folds=folds, family="binomial")
    assert_matches_r(logistic.cv["error"], case["binomial_cv"], rtol=1e-4)


@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(60, 8), (12, 40), (30, 30), (25, 150)]),
    correlation=st.sampled_from([0, 0.95]),
    l1_ratio=st.sampled_from([1.0, 1.0, 0.5, 0.02, 0.0]),
    penalty=st.sampled_from([1.0, 0.1, 1e-2, 1e-4]),
)
def test_elastic_net_solution_satisfies_kkt_conditions(seed, shape, correlation, l1_ratio, penalty):
    rng = np.random.default_rng(seed)
    x = np.sqrt(1 - correlation) * rng.normal(size=shape) + np.sqrt(correlation) * rng.normal(
        size=(shape[0], 1)
    )
    x[:, 3], x[:, 4] = x[:, 0], x[:, 1] + x[:, 2]
    d = pd.DataFrame(x * 10.0 ** rng.integers(-3, 4, shape[1])).add_prefix("x")
    model = fr.elastic_net(
        "y ~ .",
        d.assign(fixed=3.0, y=x[:, 0] - x[:, 1] + rng.normal(size=shape[0])),
        penalty=penalty,
        l1_ratio=l1_ratio,
    )
    scales = d.std(ddof=0)
    coefficients = model.coef[d.columns] * scales
    gradients = ((d - d.mean()) / scales).T @ model.residuals / shape[0] - penalty * (
        1 - l1_ratio
    ) * coefficients
    assert_allclose(
        gradients[coefficients != 0],
        penalty * l1_ratio * np.sign(coefficients[coefficients != 0]),
        atol=1e-8,
    )
    assert (gradients.abs() <= penalty * l1_ratio + 1e-8).all()
    assert model.coef["fixed"] == 0
    assert model.residuals.mean() == pytest.approx(0, abs=1e-8)


def test_lasso_path_matches_fixed_penalty_fits_on_wide_data():
    d = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 400))).add_prefix("x")
    model = fr.lasso("x0 ~ .", d, folds=3)
    for penalty in model.path.index[[0, 20, 60, 99]]:
        assert_allclose(model.path.loc[penalty], model.update(penalty=penalty).coef, atol=1e-8)


@pytest.mark.parametrize("shape", [(40, 400), (40, 8), (12, 14)])
def test_lasso_path_matches_fixed_penalty_fits_on_correlated_data(shape):
    x = np.random.default_rng(0).normal(size=shape).cumsum(axis=1)
    model = fr.lasso("x3 ~ .", pd.DataFrame(x).add_prefix("x"), folds=3)
    for penalty in model.path.index[::9]:
        assert_allclose(model.path.loc[penalty], model.update(penalty=penalty).coef, atol=1e-8)


@pytest.mark.parametrize(
    ("formula", "shape", "family", "l1_ratio"),
    [
        ("y > 1 ~ .", (90, 6), "binomial", 1),
        ("y > 1 ~ . + I(x1 + x2) + I(2 * x0)", (90, 6), "binomial", 1),
        ("x0 > 0 ~ x0 + x1 + g", (60, 3), "binomial", 1),
        ("y > 1 ~ .", (45, 120), "binomial", 0.8),
        ("y > 1 ~ .", (30, 60), "binomial", 0),
        ("round(y) ~ 0 + x0 + x1 + offset(x2 / 9)", (90, 3), "poisson", 0.5),
        ("round(y) ~ x0 + C(round(9 * w)) * g", (9000, 1), "poisson", 1),
        ("y ~ x0 + x1 + g", (90, 2), "gamma", 1),
        ("y > 1 ~ .", (24, 90), "binomial", 0.05),
    ],
)
def test_elastic_net_glm_validation_curve_matches_per_fold_fits(formula, shape, family, l1_ratio):
    rng, folds = np.random.default_rng(1), np.arange(shape[0]) % 3
    d = pd.DataFrame(rng.normal(size=shape)).add_prefix("x")
    d["y"] = rng.gamma(3, np.exp(0.4 * d.x0) / 3)
    d["g"], d["w"] = rng.choice(list("abcd"), len(d)), rng.uniform(0.5, 2, len(d))
    options = {"family": family, "l1_ratio": l1_ratio, "weights": "w"}
    curve = fr.elastic_net(
        formula, d, penalties=0.3 * 0.8 ** np.arange(22), folds=folds, **options
    ).cv
    for index in (0, 10, 21):
        fixed_penalty_model = fr.elastic_net(formula, d, penalty=curve["penalty"][index], **options)
        held_out_deviance = fr.cross_validate(fixed_penalty_model, folds=folds)["deviance"].iloc[0]
        assert curve["error"][index] == pytest.approx(held_out_deviance, rel=1e-4)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_lasso_uses_only_one_of_duplicate_columns(d, family):
    path = fr.lasso("event ~ x + z + I(1 * x) + I(3 * x + 1)", d, family=family).path
    assert (path.drop(columns=["Intercept", "z"]) != 0).sum(axis=1).max() == 1


def test_lasso_gamma_path_does_not_converge_to_inverse_link_pole():
    rng = np.random.default_rng(2)
    d = pd.DataFrame(rng.normal(size=(60, 3))).add_prefix("x")
    d["y"] = rng.gamma(3, np.exp(d.x0))
    with pytest.warns(fr.FormregWarning, match="2 rows left out of the tuning"):
        model = fr.lasso("y ~ .", d, family="gamma", folds=3)
    assert model.fitted.mean() == pytest.approx(d.y.mean())
    assert model.cv["error"].notna().all()


@pytest.mark.parametrize("l1_ratio", [1, 0.3, 0.05])
def test_elastic_net_path_starts_at_zero_and_satisfies_kkt_conditions(l1_ratio):
    for seed in range(25):
        d = pd.DataFrame(np.random.default_rng(seed).normal(size=(50, 6)), columns=list("yabcde"))
        model, x = fr.elastic_net("y ~ .", d, l1_ratio=l1_ratio, folds=2), d[list("abcde")]
        assert model.cv["nonzero"][0] == 0
        penalties, scales = model.path.index.to_numpy()[:, None], x.std(ddof=0).to_numpy()
        coefficients, standardized = (
            model.path[x.columns].to_numpy() * scales,
            (x - x.mean()).to_numpy() / scales,
        )
        gradients = (
            d["y"].to_numpy() - coefficients @ standardized.T
        ) @ standardized / 50 - penalties * (1 - l1_ratio) * coefficients
        kkt_violations = np.abs(
            gradients - penalties * l1_ratio * np.sign(coefficients)
        ) - penalties * l1_ratio * (coefficients == 0)
        assert kkt_violations.max() < 1e-9


@pytest.mark.parametrize("formula", ["count ~ 0 + g + w", "count ~ 0 + x + w", "count ~ g + w"])
def test_lasso_glm_path_of_fixed_penalty_fit_contains_its_coefficients(d, formula):
    model = fr.lasso(formula, d, family="poisson", penalty=0.01, penalties=[0.1, 0.01])
    assert_allclose(model.path.loc[0.01], model.coef, atol=1e-4)
