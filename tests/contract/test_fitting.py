"""Every estimator selects rows, predicts, refits and reads files in the same way."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.contract.examples import parametrize_examples


def count_observations(example, data):
    if example.has_frequency_weights:
        return round(data[example.options["weights"]].sum())
    return len(data)


def assert_same_fit(example, actual, expected):
    """Assert that two models have the same predictions and, if they have any, standard errors."""
    data = example.simulate_data()
    assert actual.nobs == expected.nobs
    assert actual.terms == expected.terms
    assert_allclose(actual.predict(data), expected.predict(data), example.rtol, example.rtol)
    if hasattr(expected, "se"):
        assert_allclose(actual.se, expected.se, example.rtol)


@parametrize_examples()
def test_fitted_values_equal_predictions_for_the_training_rows(example):
    data = example.simulate_data().rename(index="row{}".format)
    model = example.fit_model(data)
    assert model.nobs == count_observations(example, data)
    assert model.fitted.notna().all(axis=None)
    for predictions in (model.predict(), model.predict(data)):
        assert type(predictions) is type(model.fitted)
        assert all(map(pd.Index.equals, predictions.axes, model.fitted.axes, strict=True))
        assert_allclose(predictions, model.fitted, rtol=1e-10)
    assert model.residuals.index.equals(data.index)
    added_columns = model.augment().filter(regex="(^|:)(fitted|residuals)$")
    assert_allclose(added_columns, np.column_stack([model.fitted, model.residuals]))


@parametrize_examples()
def test_prediction_for_a_row_is_independent_of_the_other_rows(example):
    data, model = example.simulate_data(), example.fit_model()
    assert_allclose(model.predict(data.iloc[[7, 2]]), model.fitted.iloc[[7, 2]], 1e-10)


@parametrize_examples()
def test_fit_is_invariant_to_row_order(example):
    shuffled = example.simulate_data().sample(frac=1, random_state=0)
    assert_same_fit(example, example.fit_model(shuffled), example.fit_model())


@parametrize_examples()
def test_subset_equals_filtering(example):
    data = example.simulate_data()
    mask = data.eval(example.subset)
    assert 0 < mask.sum() < len(data)
    expected = example.fit_model(data[mask])
    for subset in (example.subset, mask.to_numpy()):
        model = example.fit_model(subset=subset)
        assert_same_fit(example, model, expected)
        assert model.fitted.index.equals(data.index[mask])


@parametrize_examples()
def test_incomplete_rows_are_dropped_and_predicted_as_nan(example):
    data = example.simulate_data()
    is_complete = data.eval(example.subset)
    incomplete = data.assign(**{example.factor: data[example.factor].where(is_complete)})
    model = example.fit_model(incomplete)
    # As in R, transforms are learned before incomplete rows are dropped, so only the span of a
    # formula without splines equals that of a fit to the complete rows.
    if "ns(" not in example.formula:
        expected = example.fit_model(data[is_complete])
        assert_allclose(model.fitted, expected.fitted, example.rtol)
    assert model.nobs == count_observations(example, data[is_complete])
    predictions = model.predict(incomplete)
    assert pd.DataFrame(predictions).notna().eq(is_complete, axis=0).all(axis=None)
    assert_allclose(predictions[is_complete], model.fitted, 1e-10)
    with pytest.raises(fr.DataError, match="missing"):
        example.fit_model(incomplete, missing="raise")


@parametrize_examples(with_searches=False)
def test_update_equals_a_new_fit_with_the_same_options(example):
    data, model = example.simulate_data(), example.fit_model()
    formula = fr.Formula(example.formula).update(f". ~ . + {example.extra_term}")
    extended = replace(example, formula=str(formula))
    assert_same_fit(example, model.update(f". ~ . + {example.extra_term}"), extended.fit_model())
    filtered = data[data.eval(example.subset)]
    expected = example.fit_model(filtered)
    assert_same_fit(example, model.update(data=filtered), expected)
    assert_same_fit(example, model.update(subset=example.subset), expected)
    assert model.nobs == count_observations(example, data)


@parametrize_examples(with_searches=False)
def test_unknown_option_raises_type_error(example):
    with pytest.raises(TypeError, match="tolerence"):
        example.fit_model(tolerence=1)
    with pytest.raises(TypeError, match="tolerence"):
        example.fit_model().update(tolerence=1)


@parametrize_examples()
def test_model_is_unaffected_by_later_writes_to_the_data(example):
    data = example.simulate_data()
    model = example.fit_model(data)
    data.loc[:, data.select_dtypes(float).columns] = np.nan
    assert_allclose(model.residuals, example.fit_model().residuals, 1e-12, 1e-12)


@parametrize_examples()
@pytest.mark.usefixtures("streamed")
def test_streamed_file_equals_memory_or_is_refused_by_name(example, tmp_path):
    example.simulate_data().to_parquet(tmp_path / "data.parquet", row_group_size=70)
    try:
        model = example.fit_model(tmp_path / "data.parquet")
    except (fr.DataError, fr.OptionError) as error:
        message = str(error)
    else:
        assert_same_fit(example, model, example.fit_model())
        return
    assert example.function_name in message
    assert "memory" in message
