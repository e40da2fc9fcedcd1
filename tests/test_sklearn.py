"""The scikit-learn estimators."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import formreg as fr
from formreg.sklearn import FormulaClassifier, FormulaRegressor, FormulaTransformer


def test_importing_formreg_does_not_import_scikit_learn():
    code = "import sys, formreg; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_grid_search_scores_match_cross_validate(d):
    formulas, folds = ["z", "ns(x, 3) + g"], np.arange(len(d)) % 4
    search = GridSearchCV(
        FormulaRegressor("1"),
        {"formula": formulas},
        scoring="neg_mean_squared_error",
        cv=PredefinedSplit(folds),
    ).fit(d.drop(columns="y"), d.y)
    expected = fr.cross_validate(*(fr.lm(f"y ~ {terms}", d) for terms in formulas), folds=folds)
    assert_allclose(-search.cv_results_["mean_test_score"], expected["mse"])


def test_dot_means_features_and_response_matches_by_position(d):
    features, target = d[["x", "y"]], d["count"].set_axis(d.index[::-1])
    regressor = FormulaRegressor(".", "glm", {"family": "poisson"})
    assert is_regressor(regressor)
    expected = fr.glm("count ~ x + y", d, "poisson", weights="w").fitted
    for table in (features, features.to_numpy(), pl.from_pandas(features)):
        assert_allclose(clone(regressor).fit(table, target, d.w).predict(table), expected)


def test_classifier_predicts_sorted_labels(d):
    labels = d.event.map({0: "yes", 1: "no"})
    classifier = pickle.loads(pickle.dumps(FormulaClassifier("x + g").fit(d, labels)))
    probabilities = fr.glm("event ~ x + g", d, "binomial").fitted
    assert is_classifier(classifier)
    assert_allclose(classifier.predict_proba(d)[:, 0], probabilities)
    assert classifier.predict(d).tolist() == np.where(probabilities > 0.5, "no", "yes").tolist()
    pipeline = make_pipeline(StandardScaler(), FormulaClassifier("x0 + x1", "ridge"))
    assert cross_val_score(pipeline, d[["x", "z"]], labels, cv=2, scoring="roc_auc").min() > 0.5
    with pytest.raises(fr.DataError, match="no prediction in 120"):
        classifier.predict(d.assign(x=np.nan))


def test_transformer_keeps_learned_state_and_every_row(d):
    formula, new_rows = "poly(x, 2) * g", d.iloc[[5, 3]]
    model = fr.lm(f"y ~ {formula}", d)
    pipeline = make_pipeline(FormulaTransformer(formula), LinearRegression()).fit(d, d.y)
    assert_allclose(pickle.loads(pickle.dumps(pipeline)).predict(new_rows), model.predict(new_rows))
    transformer = FormulaTransformer(formula).set_output(transform="pandas").fit(d)
    assert transformer.transform(new_rows).equals(model.model_matrix(new_rows))
    assert transformer.transform(new_rows.assign(x=[np.nan, 1])).isna().sum(axis=1).tolist() == [
        9,
        0,
    ]


@pytest.mark.parametrize(
    ("estimator", "target", "message"),
    [
        (FormulaRegressor("y ~ x"), "y", "has a response"),
        (FormulaRegressor("x", "ols"), "y", "estimator must be one of"),
        (FormulaClassifier("x"), "g", "two classes, not 3"),
        (FormulaClassifier("x", "lm"), "event", "for a classifier"),
        (FormulaClassifier("x", options={"family": "poisson"}), "event", "family"),
    ],
)
def test_invalid_parameter_is_named(d, estimator, target, message):
    with pytest.raises(fr.FormregError, match=message):
        estimator.fit(d, d[target])
    with pytest.raises(NotFittedError):
        estimator.predict(d)


@pytest.mark.parametrize(
    ("estimator", "method"),
    [(FormulaRegressor("x0 + x1"), "predict"), (FormulaTransformer("x0 + x1"), "transform")],
)
def test_array_with_other_column_count_is_rejected(d, estimator, method):
    estimator.fit(d[["x", "z"]].to_numpy(), d.y)
    with pytest.raises(fr.DataError, match="3 columns, but had 2"):
        getattr(estimator, method)(d[["w", "x", "z"]].to_numpy())


def test_classifier_accepts_glmer(d):
    classifier = FormulaClassifier("x + (1 | g)", "glmer")
    with warnings.catch_warnings(action="ignore", category=fr.FormregWarning):
        expected = fr.glmer("event ~ x + (1 | g)", d, "binomial").fitted
        assert_allclose(classifier.fit(d, d.event).predict_proba(d)[:, 1], expected)


@pytest.mark.parametrize("key", ["vcoov", "formula", 1])
def test_unknown_option_is_named(d, key):
    with pytest.raises(fr.OptionError, match=f"a key of options, for lm, .*{key}"):
        FormulaRegressor("x", options={key: "HC3"}).fit(d, d.y)


def test_file_is_rejected_instead_of_merging_labels(tmp_path):
    path = tmp_path / "codes.csv"
    path.write_text("code\n007\n7\n8\n")
    with pytest.raises(fr.DataError, match="it is a file"):
        FormulaTransformer("C(code)").fit(path)


def test_rows_keep_their_types_and_must_have_equal_length():
    design = FormulaTransformer("x0 + x1").fit_transform([[2, "a"], [3.5, "b"]])
    assert design.tolist() == [[1, 2, 0], [1, 3.5, 1]]
    with pytest.raises(fr.DataError, match="rows of equal length"):
        FormulaTransformer("x0").fit([[1, 2], [3]])


def test_regressor_accepts_instruments():
    x, z, noise = np.random.default_rng(0).normal(size=(3, 30))
    features = pl.DataFrame({"x": x, "z": z, "p": z + noise})
    y = x + z + 2 * noise
    expected = fr.lm("y ~ x | p ~ z", features.with_columns(y=y)).fitted
    assert_allclose(FormulaRegressor("x | p ~ z").fit(features, y).predict(features), expected)
