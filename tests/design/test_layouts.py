"""Results must not depend on the block size, or on whether factors are stored as codes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.design import matrix
from formreg.estimators.covariance import lagged_products
from formreg.estimators.tuning import fold_factors
from formreg.numerics.linalg import factorization
from formreg.numerics.linalg.block import BlockLayout
from tests.datasets import simulate_dataset

DATA = simulate_dataset(300, level_count=9)
DATA.loc[::17, "x"] = np.nan


def fit_weighted_lm(**options):
    return fr.lm("y ~ x * h + g + z", DATA, weights="w", **options)


def fit_poisson_glm(**options):
    return fr.glm("count ~ x + h + offset(log(w))", DATA, "poisson", **options)


CALLS = {
    "model_matrix": lambda: fr.model_matrix("~ x * h + C(g, contr.sum)", DATA),
    "HC1": lambda: fit_weighted_lm(vcov="HC1").se,
    "HC3": lambda: fit_weighted_lm(vcov="HC3").se,
    "HAC": lambda: fit_weighted_lm(vcov="HAC", lags=3).se,
    "HAC, two factors": lambda: fr.lm("y ~ x + h + C(count %% 7)", DATA, vcov="HAC", lags=70).se,
    "glm HAC": lambda: fit_poisson_glm(vcov="HAC", lags=0).se,
    "clusters": lambda: fit_weighted_lm(cluster="count").se,
    "predict": lambda: fit_weighted_lm().predict(DATA, "prediction"),
    "influence": lambda: fit_weighted_lm().influence(),
    "dfbetas": lambda: fit_weighted_lm().dfbetas(),
    "check": lambda: fit_weighted_lm().check().to_frame()[["statistic", "p_value"]],
    "boxcox": lambda: fr.lm("exp(y / 4) ~ x + h", DATA).boxcox().power,
    "folds": lambda: fr.cross_validate(fit_weighted_lm(), folds=3)["mse"],
    "loo": lambda: fr.cross_validate(fit_weighted_lm(), folds="loo")["mse"],
    "glm HC2": lambda: fit_poisson_glm(vcov="HC2").se,
    "glm drop1": lambda: fit_poisson_glm().drop1()["deviance"],
    "profile": lambda: fit_poisson_glm().confint(),
    "theta": lambda: fr.glm("count ~ x + h", DATA, "negative_binomial").theta,
    "lasso": lambda: fr.lasso("y ~ x + h", DATA, folds=3).cv["error"],
    "ridge, no intercept": lambda: fr.ridge("y ~ 0 + h + x", DATA, weights="w", folds=3).cv[
        "error"
    ],
    "empty cells": lambda: fr.lm("y ~ h * C(count > 2) * g", DATA).tidy(),
    "logistic lasso": lambda: fr.lasso("event ~ x + h", DATA, family="binomial", folds=3).cv[
        "error"
    ],
    "knn": lambda: fr.knn("y ~ x + h", DATA, k=5).fitted,
}


@pytest.mark.parametrize("force_sparse", [False, True], ids=["few levels", "many levels"])
@pytest.mark.parametrize("block_row_count", [1000, 64], ids=["one block", "many blocks"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_coded_blocks_match_single_dense_block(call, block_row_count, force_sparse, monkeypatch):
    expected = call()
    if force_sparse:
        monkeypatch.setattr(lagged_products, "_SPARSE_COST", 0)
        monkeypatch.setattr(fold_factors, "_READ_COST", 0)
    monkeypatch.setattr(matrix, "_SMALL_DESIGN_CELL_COUNT", 0)
    monkeypatch.setattr(factorization, "_SMALL_FLOPS", 0)
    monkeypatch.setattr(
        BlockLayout, "get_block_row_count", lambda layout, scratch_per_row=0: block_row_count
    )
    assert_allclose(call(), expected, rtol=1e-6, atol=1e-9)
