"""Variable selection, and models that are tuned by cross-validation."""

from functools import partial

import numpy as np
from sklearn.linear_model import LassoCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import formreg as fr
from benchmarks.simulated import (
    SMALL_ROW_COUNT,
    add_glm_responses,
    create_data_options,
    join_predictors,
    list_predictors,
    simulate_numeric,
)
from benchmarks.workload import Workload

_FOLD_COUNT, _PENALTY_COUNT = 10, 100
_R_FOLDS = f"(seq_len(nrow(d)) - 1) %% {_FOLD_COUNT} + 1"
_LOGISTIC_FORMULA = f"event ~ {join_predictors(20)}"
_PREDICTED_ROW_COUNT = 10_000


def _assign_folds(data):
    """Return the fold of each row of `data`, as `_R_FOLDS` does."""
    return np.arange(len(data)) % _FOLD_COUNT


def _create_lasso_workload(name, max_penalty, min_penalty_ratio, family="gaussian", **fields):
    """Return a workload that cross-validates a lasso of the first column on the others.

    All peers use the same penalties and folds. Their tolerances are set so that their error curves
    are within 0.1% of the exact curve.
    """
    penalties = np.geomspace(max_penalty, max_penalty * min_penalty_ratio, _PENALTY_COUNT)

    def run_formreg(data):
        formula, folds = f"{data.columns[0]} ~ .", _assign_folds(data)
        return fr.lasso(formula, data, family=family, penalties=penalties, folds=folds).cv["error"]

    glmnet = (
        f"glmnet::cv.glmnet(as.matrix(d[-1]), d[[1]], family = '{family}', thresh = 1e-9, "
        f"lambda = {max_penalty} * {min_penalty_ratio}^seq(0, 1, length = {_PENALTY_COUNT}), "
        f"foldid = {_R_FOLDS})$cvm"
    )
    return Workload(name, run_formreg=run_formreg, r_peers={"glmnet": glmnet}, rtol=1e-3, **fields)


def _cross_validate_sklearn_lasso(data):
    """Return the cross-validated mean squared error of scikit-learn's lasso, by penalty."""
    folds, columns = _assign_folds(data), StandardScaler().fit_transform(data.iloc[:, 1:])
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(_FOLD_COUNT)]
    penalties = np.geomspace(1.5, 1.5e-4, _PENALTY_COUNT)
    model = LassoCV(alphas=penalties, cv=splits, tol=1e-5, n_jobs=-1)
    return model.fit(columns, data["y"]).mse_path_.mean(axis=1)


def _simulate_wide_binary_data():
    """Simulate a binary response, followed by 2,000 correlated predictors, in 200 rows."""
    table = add_glm_responses(simulate_numeric(200, 2000, 12, 0.3))
    return table[["event", *list_predictors(2000)]]


def _predict_sklearn_knn(data):
    """Predict shifted copies of the first rows from their 10 nearest neighbours."""
    model = make_pipeline(StandardScaler(), KNeighborsRegressor(10, n_jobs=-1))
    predictors = data.drop(columns="y")
    return model.fit(predictors, data["y"]).predict(predictors[:_PREDICTED_ROW_COUNT] + 0.1)


def _create_subsets_workload(name, **fields):
    """Return a workload that finds the best subset of each size."""
    return Workload(
        name,
        run_formreg=lambda data: fr.lm("y ~ .", data).best_subsets().table["rss"],
        r_peers={
            "leaps": "summary(leaps::regsubsets(y ~ ., d, nvmax = 40, really.big = TRUE))$rss"
        },
        target_speedup=25,
        **fields,
    )


WORKLOADS = [
    Workload(
        "step, both directions: n=5e4, 40 terms",
        partial(simulate_numeric, 50_000, 40, 20),
        lambda data: fr.lm("y ~ .", data).step("both").aic,
        r_peers={"R": "AIC(step(lm(y ~ ., d), direction = 'both', trace = 0))"},
        target_speedup=1500,
        create_small_data=partial(simulate_numeric, SMALL_ROW_COUNT, 10, 5),
    ),
    Workload(
        "step, logistic: n=5e3, 20 terms",
        run_formreg=lambda data: fr.glm(_LOGISTIC_FORMULA, data, "binomial").step("both").aic,
        r_peers={
            "R": f"AIC(step(glm({_LOGISTIC_FORMULA}, binomial, d), direction = 'both', trace = 0))"
        },
        **create_data_options(
            lambda row_count: add_glm_responses(simulate_numeric(row_count, 20, 8)), 5000
        ),
    ),
    _create_subsets_workload(
        "best_subsets, 10 effects: n=5e3, p=40",
        create_data=partial(simulate_numeric, 5000, 40, 10),
        create_small_data=partial(simulate_numeric, SMALL_ROW_COUNT, 20, 5),
    ),
    _create_subsets_workload(
        "best_subsets, small correlated effects: n=5e3, p=40",
        create_data=partial(simulate_numeric, 5000, 40, 40, 0.5, 0.02),
    ),
    _create_lasso_workload(
        "lasso, tall, 10 folds: n=1e5, p=100",
        1.5,
        1e-4,
        create_data=partial(simulate_numeric, 100_000, 100, 20, 0.2, 0.5),
        python_peers={"scikit-learn": _cross_validate_sklearn_lasso},
        target_speedup=15,
    ),
    _create_lasso_workload(
        "lasso, wide, 10 folds: n=500, p=5,000",
        1.5,
        0.01,
        create_data=partial(simulate_numeric, 500, 5000, 20, 0.2, 0.5),
        create_small_data=partial(simulate_numeric, SMALL_ROW_COUNT, 20, 10, 0.2, 0.5),
    ),
    _create_lasso_workload(
        "lasso, logistic, 10 folds: n=200, p=2,000",
        0.3,
        0.02,
        "binomial",
        create_data=_simulate_wide_binary_data,
    ),
    Workload(
        "pcr, 10 folds: n=1e5, p=20",
        run_formreg=lambda data: fr.pcr("y ~ .", data, folds=_assign_folds(data)).cv["error"][1:],
        r_peers={
            "pls": "pls::mvr(y ~ ., data = d, method = 'svdpc', scale = TRUE, validation = 'CV', "
            f"segments = split(seq_len(nrow(d)), {_R_FOLDS}))$validation$PRESS / nrow(d)"
        },
        **create_data_options(partial(simulate_numeric, column_count=20), 100_000),
    ),
    Workload(
        "knn, predicting 1e4 rows: n=1e5, p=4",
        run_formreg=lambda data: fr.knn("y ~ .", data, k=10).predict(
            data[:_PREDICTED_ROW_COUNT] + 0.1
        ),
        python_peers={"scikit-learn": _predict_sklearn_knn},
        **create_data_options(partial(simulate_numeric, column_count=4), 100_000),
    ),
]
