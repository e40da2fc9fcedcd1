"""Cross-validation of fitted models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr

PROCEDURES = {
    "fixed span": lambda d: fr.lm("y ~ poly(x, 2) + g", d, weights="w"),
    "data-dependent span": lambda d: fr.lm("y ~ ns(x, df=4) + poly(z, 2):g", d, weights="w"),
    "stepwise": lambda d: fr.lm("y ~ (x + z + u + h)^2", d, weights="w").step(),
    "best subsets": lambda d: (
        fr.lm("y ~ x + z + u + h + count", d, weights="w").best_subsets().best("aic")
    ),
    "glm": lambda d: fr.glm("y ~ x + g", d, weights="w"),
    "lasso": lambda d: fr.lasso(
        "y ~ x + z + u + h", d, weights="w", folds=3, penalties=[1, 0.1, 0.01]
    ),
    "pcr": lambda d: fr.pcr("y ~ x + z + u", d, weights="w", folds=3),
    "knn": lambda d: fr.knn("y ~ x + z", d, weights="w", folds=3),
}


def compute_reference_mse(procedure, d, folds):
    """Compute the weighted out-of-fold MSE of `procedure` by explicit refits."""
    fold_rss = [
        (d.y[folds == fold] - procedure(d[folds != fold]).predict(d[folds == fold])) ** 2
        @ d.w[folds == fold]
        for fold in set(folds)
    ]
    return sum(fold_rss) / d.w.sum()


@pytest.mark.parametrize("name", PROCEDURES)
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_cross_validate_repeats_fitting_procedure_in_each_fold(d, name, leave_one_out):
    d = d[:45]
    folds = np.arange(45) % (45 if leave_one_out else 4)
    table = fr.cross_validate(PROCEDURES[name](d), folds="loo" if leave_one_out else folds)
    assert table["mse"].iloc[0] == pytest.approx(compute_reference_mse(PROCEDURES[name], d, folds))


def test_fold_assignment_is_invariant_to_row_order(d):
    shuffled = fr.lm("y ~ x", d.sample(frac=1, random_state=0))
    first, second = fr.cross_validate(fr.lm("y ~ x", d), shuffled)["mse"]
    assert first == pytest.approx(second)
    with pytest.raises(fr.ComparisonError, match="rows"):
        fr.cross_validate(shuffled, fr.lm("y ~ x", d[1:]))


def test_cross_validate_reports_mean_deviance_for_glm(d):
    probabilities = np.array([d.event.drop(row).mean() for row in d.index])
    expected = -2 * np.log(np.where(d.event, probabilities, 1 - probabilities)).mean()
    table = fr.cross_validate(fr.glm("event ~ 1", d, "binomial"), folds="loo")
    assert table["deviance"].iloc[0] == pytest.approx(expected)


@pytest.mark.parametrize("folds", [5, "loo"])
def test_cross_validate_warns_of_level_missing_from_training_fold(d, folds):
    d.loc[0, "g"] = "rare"
    with pytest.warns(fr.FormregWarning, match="1 row.*g = rare"):
        table = fr.cross_validate(fr.lm("y ~ x + g", d), fr.lm("y ~ x", d), folds=folds)
    assert table["mse"].notna().all()
    assert "rare" in table.notes[0]


def test_stateful_response_transform_is_not_relearned_in_folds():
    model = fr.lm("I(y - mean(y)) ~ 1", {"y": [1, 2, 3]})
    assert fr.cross_validate(model, folds="loo")["mse"].iloc[0] == pytest.approx(1.5)


def test_fold_label_series_aligns_with_duplicate_index(d):
    d = d.assign(fold=np.arange(len(d)) % 4).set_axis(np.arange(len(d)) % 7)
    model = fr.lm("y ~ x", d, subset="x > 0")
    by_series, by_name = (fr.cross_validate(model, folds=folds) for folds in (d.fold, "fold"))
    assert_allclose(by_series["mse"], by_name["mse"])


@pytest.mark.parametrize("rows", ["table", "used"])
@pytest.mark.parametrize(
    "fit_with_folds",
    [
        lambda d, folds: fr.knn("y ~ x + z", d, folds=folds, subset="w > 0.7"),
        lambda d, folds: fr.lasso("y ~ x * z * g", d, folds=folds, subset="w > 0.7"),
        lambda d, folds: fr.lm("y ~ x * z * w", d, subset="w > 0.7").step(
            criterion="cv", folds=folds
        ),
    ],
)
def test_nested_tuning_preserves_array_fold_labels(d, fit_with_folds, rows):
    d["z"] = d.z.mask(d.index % 17 == 0)
    labels = d.h if rows == "table" else d.h[(d.w > 0.7) & d.z.notna()]
    errors = fr.cross_validate(
        fit_with_folds(d, "h"), fit_with_folds(d, labels.to_numpy()), folds=3
    )["mse"]
    assert errors.iloc[0] == pytest.approx(errors.iloc[1])


def test_negative_binomial_deviances_use_common_theta():
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"x": rng.normal(size=300)})
    d["y"] = rng.negative_binomial(2, 2 / (2 + np.exp(2 + 0.6 * d.x)))
    null_model, true_model = (fr.glm(f"y ~ {rhs}", d, "negative_binomial") for rhs in ("1", "x"))
    deviances = fr.cross_validate(null_model, true_model)["deviance"]
    assert deviances.iloc[0] > 1.3 * deviances.iloc[1]
    assert deviances.iloc[1] == pytest.approx(fr.cross_validate(true_model)["deviance"].iloc[0])
    path = true_model.step(criterion="cv", direction="forward").path
    assert_allclose(path["cv"], deviances, rtol=1e-6)
