"""Out-of-sample use of `polr` and `multinom`: cross-validation and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.sklearn import FormulaClassifier
from tests.datasets import simulate_categorical_dataset


@pytest.mark.parametrize("function", [fr.polr, fr.multinom])
def test_cross_validation_scores_the_held_out_probabilities(function):
    data = simulate_categorical_dataset()
    model, folds = function("grade ~ x + g", data, weights="w"), data.index.to_numpy() % 2
    probabilities = pd.concat(
        model.update(data=data[folds != fold]).predict(data[folds == fold]) for fold in (0, 1)
    ).sort_index()
    observed = probabilities.to_numpy()[data.index, data.grade - 1]
    table = fr.cross_validate(model, folds=folds)
    assert_allclose(table["deviance"], np.average(-2 * np.log(observed), weights=data.w))
    is_misclassified = probabilities.idxmax(axis=1) != data.grade
    assert_allclose(table["error_rate"], np.average(is_misclassified, weights=data.w))


@pytest.mark.parametrize("estimator", ["polr", "multinom"])
def test_classifier_has_sorted_classes_and_keeps_the_declared_order(estimator):
    data, labels = simulate_categorical_dataset(), ["low", "medium", "high", "extreme", "unused"]
    y = pd.Series(pd.Categorical.from_codes(data.grade - 1, labels, ordered=True))
    classifier = FormulaClassifier("x + g", estimator).fit(data, y)
    expected = getattr(fr, estimator)("grade ~ x + g", data).fitted
    assert classifier.classes_.tolist() == ["extreme", "high", "low", "medium"]
    assert_allclose(classifier.predict_proba(data), expected[[4, 3, 1, 2]], rtol=1e-9)
    assert classifier.predict(data).tolist() == [labels[k - 1] for k in expected.idxmax(axis=1)]
    assert_allclose(classifier.fit(data, data.grade).predict_proba(data), expected, rtol=1e-9)


def test_ordinal_classifier_refuses_plain_text():
    data = simulate_categorical_dataset()
    with pytest.raises(fr.DataError, match="no declared order"):
        FormulaClassifier("x", "polr").fit(data, data.choice)
