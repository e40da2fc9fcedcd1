"""The group lasso, and the lasso with a large factor."""

from functools import partial

import numpy as np

import formreg as fr
from benchmarks.simulated import (
    SMALL_ROW_COUNT,
    add_factors,
    simulate_numeric,
)
from benchmarks.workload import Workload

_FOLD_COUNT = 10
_PENALTIES = np.geomspace(1.5, 1.5e-4, 100)
_R_PENALTIES = "1.5 * 1e-4^seq(0, 1, length = 100)"
_R_FOLDS = f"(seq_len(nrow(d)) - 1) %% {_FOLD_COUNT} + 1"
# The terms are orthonormalized once, not in each fold, which is equivalent only for many rows.
_GGLASSO = (
    "x <- model.matrix(y ~ ., d); term <- attr(x, 'assign')[-1]; "
    "x <- scale(x[, -1], scale = FALSE); "
    "for (t in unique(term)) x[, term == t] <- sqrt(nrow(x)) * qr.Q(qr(x[, term == t])); "
    f"gglasso::cv.gglasso(x, d$y, term, lambda = {_R_PENALTIES}, foldid = {_R_FOLDS}, "
    "pred.loss = 'L2')$cvm"
)


def _cross_validate_penalties(fit_model, data):
    """Return the cross-validated error of `fit_model` on all of the columns, by penalty."""
    folds = np.arange(len(data)) % _FOLD_COUNT
    return fit_model("y ~ .", data, penalties=_PENALTIES, folds=folds).cv["error"]


def _simulate_terms(row_count):
    """Simulate 15 design columns: eight correlated predictors, and two factors."""
    return add_factors(simulate_numeric(row_count, 8, 4, 0.3, 0.5), g=4, h=5)


def _simulate_large_factor(row_count, level_count):
    """Simulate ten predictors, and a factor of `level_count` levels."""
    return add_factors(simulate_numeric(row_count, 10, 5, 0.2, 0.5), g=level_count)


WORKLOADS = [
    Workload(
        "group_lasso, 10 folds: n=1e5, p=15",
        partial(_simulate_terms, 100_000),
        partial(_cross_validate_penalties, fr.group_lasso),
        r_peers={"gglasso": _GGLASSO},
        rtol=1e-3,
    ),
    Workload(
        "lasso, 10 folds: n=5e4, p=10 and 2,000 levels",
        partial(_simulate_large_factor, 50_000, 2000),
        partial(_cross_validate_penalties, fr.lasso),
        r_peers={
            "glmnet": "glmnet::cv.glmnet(Matrix::sparse.model.matrix(y ~ ., d)[, -1], d$y, "
            f"lambda = {_R_PENALTIES}, foldid = {_R_FOLDS})$cvm"
        },
        rtol=1e-3,
        create_small_data=partial(_simulate_large_factor, SMALL_ROW_COUNT, 50),
    ),
]
