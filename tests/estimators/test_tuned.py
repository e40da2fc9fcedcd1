"""Properties that the estimators with a tuning parameter share, and nearest neighbours."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases


@parametrize_r_cases("tuned")
def test_regularized_fits_match_r_after_documented_penalty_conversion(case):
    d, weights, _ = load_case_data(case)
    assert_matches_r(
        fr.lasso("medv ~ .", d, penalty=0.1, weights=weights).coef, case["lasso"], rtol=1e-6
    )
    assert_matches_r(fr.ridge("medv ~ .", d, penalty=0.2).coef, case["ridge"], rtol=1e-6)
    assert_matches_r(
        fr.elastic_net("medv ~ .", d, penalty=0.2).coef, case["elastic_net"], rtol=1e-6
    )
    assert_matches_r(
        fr.elastic_net("medv > 22 ~ .", d, penalty=0.01, family="binomial").coef,
        case["binomial"],
        rtol=1e-5,
    )
    assert_matches_r(
        fr.ridge("round(medv) ~ .", d, penalty=0.3, family="poisson").coef,
        case["poisson"],
        rtol=1e-5,
    )
    assert_matches_r(fr.pcr("medv ~ .", d, 4).predict(d[:4]), case["pcr"])


@pytest.mark.parametrize(
    "formula", ["y ~ x * g", "y ~ 0 + g + x", "y ~ 0 + x + z", "y ~ x + offset(z)"]
)
def test_unregularized_fits_match_least_squares(d, formula):
    expected = fr.lm(formula, d, weights="w")
    column_count = expected.rank - ("0" not in formula)
    for fit_model, options in (
        (fr.ridge, {"penalty": 0}),
        (fr.lasso, {"penalty": 1e-9}),
        (fr.pcr, {"components": column_count}),
    ):
        assert_allclose(
            fit_model(formula, d, weights="w", **options).fitted, expected.fitted, atol=1e-6
        )


@pytest.mark.parametrize("fit_model", [fr.ridge, fr.lasso, fr.elastic_net, fr.pcr, fr.knn])
def test_validation_error_is_equivariant_to_rescaling(d, fit_model):
    model = fit_model("y ~ x + z + u", d.assign(y=d.y * 1e6, x=d.x / 1e4))
    assert model.cv["error"].min() / 1e12 == pytest.approx(
        fit_model("y ~ x + z + u", d).cv["error"].min(), rel=0.01
    )


@pytest.mark.parametrize("column_count", [2, 12], ids=["k-d tree", "brute force"])
def test_knn_predicts_mean_of_nearest_rows(column_count):
    rng = np.random.default_rng(0)
    d = pd.DataFrame(
        rng.normal(size=(700, column_count)) * np.arange(1, column_count + 1)
    ).add_prefix("x")
    y, scaled = rng.normal(size=600), (d / d[:600].std()).to_numpy()
    nearest = np.argsort(np.square(scaled[600:, None] - scaled[:600]).sum(axis=2))[:, :7]
    assert_allclose(
        fr.knn("y ~ .", d[:600].assign(y=y), k=7).predict(d[600:]), y[nearest].mean(axis=1)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: fr.lasso("y ~ x", d, penalty=-1), "not negative"),
        (lambda d: fr.ridge("y ~ x", d, penalties=[1, -1]), "negative"),
        (lambda d: fr.elastic_net("y ~ x", d, l1_ratio=2), "l1_ratio"),
        (lambda d: fr.lasso("y ~ x", d, folds=121), "121 folds but only 120 rows"),
        (lambda d: fr.lasso("y ~ x", d, standardize="False"), "True or False"),
        (lambda d: fr.lasso("y ~ 1", d), "no terms"),
        (lambda d: fr.lasso("y == max(y) ~ x", d, family="binomial"), "0 in all but 1 row"),
        (lambda d: fr.ridge("y < max(y) ~ x", d, family="binomial"), "1 in all but 1 row"),
        (lambda d: fr.knn("y ~ x", d, k=121), "only 120 rows"),
        (lambda d: fr.pcr("y ~ x + z", d, 3), "only 2"),
        (
            lambda d: fr.ridge("y ~ x", d).predict(d, "confidence"),
            "not defined for a model from .* no standard errors",
        ),
    ],
)
def test_tuned_estimators_reject_invalid_options(d, call, message):
    with pytest.raises(fr.FormregError, match=message):
        call(d)
