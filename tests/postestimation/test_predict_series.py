"""Prediction for one row given as a Series."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import formreg as fr


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    columns = {
        "y": generator.normal(size=40),
        "x": generator.normal(size=40),
        "size": generator.integers(1, 4, 40),
        "g": generator.choice(["a", "b"], 40),
        "flag": generator.random(40) < 0.5,
        "category": pd.Categorical(generator.choice([10, 20], 40)),
        "day": pd.date_range("2024-01-01", periods=40, tz="Europe/Paris"),
    }
    return pd.DataFrame(columns, index=[f"row{index}" for index in range(40)])


@pytest.mark.parametrize("label", ["row0", "row7"])
def test_series_row_matches_one_row_frame(table, label):
    table.loc["row7", "g"] = None
    model = fr.lm("y ~ x + C(size) + g + flag + category + day", table)
    expected = model.predict(table.loc[[label]], "confidence")
    assert_frame_equal(model.predict(table.loc[label], "confidence"), expected)


def test_numeric_series_keeps_integer_levels(table):
    model = fr.lm("y ~ x + C(size)", table)
    result = model.predict(table[["x", "size"]].iloc[3])
    assert result.to_dict() == {"row3": pytest.approx(model.fitted["row3"])}


def test_column_series_is_rejected(table):
    with pytest.raises(fr.DataError, match="to_frame"):
        fr.lm("y ~ x", table).predict(table.x)
