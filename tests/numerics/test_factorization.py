"""Accuracy of every method of computing the R factor, and rank detection."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import simulate_dataset

LARGE_DATA = simulate_dataset(70_000, level_count=12)


def solve_exact_least_squares(x, y):
    """Return the coefficients and RSS by Gauss-Jordan elimination in rational arithmetic."""
    columns = np.array(
        [[Fraction(value) for value in column] for column in np.column_stack([x, y]).T.tolist()]
    )
    gram = columns @ columns.T
    for pivot in range(len(gram) - 1):
        gram[pivot] = gram[pivot] / gram[pivot, pivot]
        for row in set(range(len(gram))) - {pivot}:
            gram[row] = gram[row] - gram[row, pivot] * gram[pivot]
    return gram[:-1, -1].astype(float), float(gram[-1, -1])


@pytest.mark.parametrize("copy_count", [1, 1500], ids=["householder", "blocks"])
@pytest.mark.parametrize(
    ("formula", "noise_sd", "digits"),
    [
        ("y ~ poly(t, 10, raw=TRUE)", 0.01, 6),
        ("y ~ year + I(year^2) + I(year^3)", 0.01, 6),
        ("y ~ x + timestamp", 1, 9),
        ("y ~ x + near_x", 1, 8),
        ("y ~ x + t", 1e-7, 6),
    ],
    ids=["degree 10", "calendar years", "timestamps", "VIF 1e10", "near-perfect"],
)
def test_ill_conditioned_fit_matches_exact_arithmetic(formula, noise_sd, digits, copy_count):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "t": rng.uniform(-9, -3, 60),
            "x": rng.normal(size=60),
            "year": np.arange(1960.0, 2020),
        }
    )
    data = data.assign(
        timestamp=1.7e9 + np.arange(60.0), near_x=data.x + 1e-5 * rng.normal(size=60)
    )
    data["y"] = 1 + data.x + data.t + noise_sd * rng.normal(size=60)
    coefficients, rss = solve_exact_least_squares(fr.model_matrix(formula, data), data.y)
    model = fr.lm(formula, pd.concat([data] * copy_count))
    assert_allclose(model.coef, coefficients, rtol=10.0**-digits)
    assert model.rss / copy_count == pytest.approx(rss, rel=10.0**-digits)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * h + g",
        "y ~ g * h + z",
        "y ~ 0 + h + x:g",
        "y ~ C(h, contr.helmert) * poly(x, 2)",
        "y ~ 0 + x + h:z",
    ],
)
@pytest.mark.parametrize("row_count", [6000, None], ids=["one block", "many blocks"])
def test_indicator_coded_factors_match_dense_qr(formula, row_count):
    data = LARGE_DATA.assign(x=LARGE_DATA.x.mask(LARGE_DATA.u > 2))[:row_count]
    model = fr.lm(formula, data, weights="w", vcov="HC3")
    matrix = fr.model_matrix(formula, data)
    root_weights = np.sqrt(data.w[matrix.index].to_numpy())
    q, r = np.linalg.qr(matrix.to_numpy() * root_weights[:, None])
    y = data.y[matrix.index].to_numpy() * root_weights
    leverage = np.square(q).sum(axis=1)
    scores = np.linalg.solve(r, q.T * (y - q @ (q.T @ y)))
    assert_allclose(model.coef, np.linalg.solve(r, q.T @ y), rtol=1e-8, atol=1e-10)
    assert_allclose(model.influence()["leverage"], leverage, rtol=1e-8)
    assert_allclose(model.se, np.linalg.norm(scores / (1 - leverage), axis=1), rtol=1e-8)
    cluster_scores = pd.DataFrame(scores.T).groupby(data["count"][matrix.index].to_numpy()).sum()
    cluster_correction = len(cluster_scores) / (len(cluster_scores) - 1)
    assert_allclose(
        model.update(vcov="HC0", cluster="count").se ** 2,
        cluster_correction * np.square(cluster_scores).sum(),
        rtol=1e-7,
    )


@pytest.mark.parametrize("row_count", [200, 70_000])
def test_last_collinear_column_is_aliased(row_count):
    data = LARGE_DATA[:row_count].assign(
        total=lambda data: 0.1 * data.x + 3 * data.z + 1e6,
        fixed=0.1,
        nested=lambda data: data.h < "h05",
    )
    model = fr.lm("y ~ x + z + total + fixed + h + nested + u", data)
    assert list(model.coef.index[model.coef.isna()]) == ["total", "fixed", "nested[T.True]"]
    assert_allclose(model.coef.dropna(), fr.lm("y ~ x + z + h + u", data).coef, rtol=1e-7)


@pytest.mark.parametrize("row_count", [200, 70_000])
@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_t_statistics_are_invariant_to_extreme_predictor_scale(row_count, scale):
    data = LARGE_DATA[:row_count]
    assert_allclose(
        fr.lm("y ~ x + z", data.assign(x=data.x * scale)).tidy()["statistic"],
        fr.lm("y ~ x + z", data).tidy()["statistic"],
        rtol=1e-8,
    )


@pytest.mark.parametrize("scale", [1e-170, 1e170])
@pytest.mark.parametrize(
    "operation",
    [
        lambda model, data: model.anova(),
        lambda model, data: model.anova(model.update(". ~ x")),
        lambda model, data: model.step(),
        lambda model, data: model.influence(),
        lambda model, data: model.dfbetas(),
        lambda model, data: model.update(vcov="HC3"),
        lambda model, data: fr.lasso("y ~ x + z", data),
    ],
)
def test_extreme_response_scale_fits_but_raises_in_postestimation(scale, operation):
    data = LARGE_DATA[:200].assign(y=lambda data: data.y * scale)
    model = fr.lm("y ~ x + z", data)
    assert_allclose(model.r2, fr.lm("y ~ x + z", LARGE_DATA[:200]).r2)
    with pytest.raises(fr.DataError, match="Change its units"):
        operation(model, data)
