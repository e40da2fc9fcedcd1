"""Every model survives `save` and pickling."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.contract.examples import parametrize_examples


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def assert_same_estimates(actual, expected, data):
    assert type(actual) is type(expected)
    assert str(actual.summary()) == str(expected.summary())
    assert_allclose(actual.predict(data), expected.predict(data), rtol=1e-13)
    if hasattr(expected, "vcov"):
        assert_allclose(actual.vcov, expected.vcov, rtol=1e-12, atol=1e-15)


@parametrize_examples()
def test_model_loaded_without_data_has_the_same_estimates(example, path):
    model = example.fit_model()
    model.save(path)
    loaded = fr.load(path)
    assert_same_estimates(loaded, model, example.simulate_data())
    with pytest.raises(fr.DataError, match="data="):
        loaded.resid("response")
    loaded.save(path.with_name("resaved.json"))
    assert path.with_name("resaved.json").read_text() == path.read_text()


@parametrize_examples()
def test_model_loaded_with_data_has_the_same_residuals_and_refits(example, path):
    data, model = example.simulate_data(), example.fit_model()
    model.save(path)
    loaded = fr.load(path, data)
    assert_same_estimates(loaded, model, data)
    assert_allclose(loaded.residuals, model.residuals, atol=1e-12)
    assert str(loaded.update().summary()) == str(model.update().summary())
    assert_allclose(*(fr.cross_validate(item, folds=example.folds) for item in (loaded, model)))


@parametrize_examples()
def test_load_rejects_other_data(example, path):
    data = example.simulate_data()
    example.fit_model().save(path)
    permuted_factor = np.random.default_rng(0).permutation(data[example.factor])
    for other in (
        data[data.eval(example.subset)],
        data.assign(**{example.factor: permuted_factor}),
    ):
        with pytest.raises(fr.DataError, match="not the data"):
            fr.load(path, other)


@parametrize_examples()
def test_pickle_has_the_same_estimates_and_no_unused_column(example):
    data = example.simulate_data()
    unused_numbers = np.random.default_rng(1).normal(size=len(data))
    data = data.assign(unused_number=unused_numbers, unused_text="confidential")
    model = example.fit_model(data, env={"unused_entry": "confidential"})
    for value in (model, model.summary()):
        payload = pickle.dumps(value)
        assert b"confidential" not in payload
        assert unused_numbers[0].tobytes() not in payload
    unpickled = pickle.loads(pickle.dumps(model))
    assert_same_estimates(unpickled, model, data)
    assert_allclose(unpickled.residuals, model.residuals, atol=1e-12)
