"""Predictions, storage and options of mixed models."""

import pickle

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import simulate_grouped_dataset


@pytest.fixture
def grouped():
    return simulate_grouped_dataset()


@pytest.mark.parametrize("term", ["(scale(z) | h)", "(poly(z, 2) || h)", "(0 + g | h)"])
def test_random_terms_keep_their_learned_state(grouped, term, tmp_path):
    model = fr.lmer(f"y ~ x + {term}", grouped.assign(unused="private value"))
    model.save(tmp_path / "model.json")
    pickled = pickle.dumps(model)
    assert b"private value" not in pickled
    for copy in (model, fr.load(tmp_path / "model.json"), pickle.loads(pickled)):
        assert_allclose(copy.predict(grouped[5:7]), model.fitted[5:7])


def test_streamed_file_gives_the_in_memory_fit(grouped, streamed, tmp_path):
    data = grouped.assign(h=[f"{code:03}" for code in pd.factorize(grouped.h)[0]])
    data.to_csv(tmp_path / "data.csv", index=False)
    formula = "y ~ x + (scale(x) | h)"
    actual, expected = fr.lmer(formula, tmp_path / "data.csv"), fr.lmer(formula, data)
    assert_allclose(actual.tidy(), expected.tidy())
    assert_allclose(actual.icc, expected.icc)
    pd.testing.assert_frame_equal(actual.random_effects["h"], expected.random_effects["h"])


def test_prediction_without_the_grouping_column_names_the_remedy(grouped):
    model = fr.lmer("y ~ x + (1 | h)", grouped)
    with pytest.raises(fr.DataError, match=r"no column 'h'.*random_effects=False"):
        model.predict(grouped[["x"]])


def test_glmer_has_only_wald_intervals(grouped):
    model = fr.glmer("y > 2 ~ x + (1 | h)", grouped, "binomial")
    assert_allclose(model.confint(0.9, method="wald"), model.tidy(0.9)[["lower", "upper"]])
    with pytest.raises(fr.OptionError, match=r"method='profile'.*glmer"):
        model.confint(method="profile")
