import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import formreg as fr


@pytest.fixture
def data():
    generator, row_count = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {
            "x": 1e8 + generator.normal(size=row_count),
            "g": generator.choice(["a", "b", "c"], row_count),
            "arm": generator.choice([2.0, 10.0], row_count),
        }
    )
    return frame.mask(generator.random(frame.shape) < 0.1)


def test_statistics_equal_those_of_pandas(data):
    table = fr.describe(data, by="arm").to_frame()
    groups = {
        "Overall": data,
        "arm: 2": data[data["arm"] == 2],
        "arm: 10": data[data["arm"] == 10],
        "arm missing": data[data["arm"].isna()],
    }
    assert list(table) == list(groups)
    for title, rows in groups.items():
        expected = {
            "N": len(rows),
            "x (mean)": rows["x"].mean(),
            "x (sd)": (rows["x"] - 1e8).std(),
            "x (missing)": rows["x"].isna().sum(),
            "g[b] (n)": (rows["g"] == "b").sum(),
            "g[b] (%)": 100 * rows["g"].value_counts(normalize=True)["b"],
        }
        assert_allclose(table[title][list(expected)], list(expected.values()), rtol=1e-8)


def test_result_is_independent_of_source(data, tmp_path, streamed):
    data.to_csv(tmp_path / "data.csv", index=False)
    data.to_parquet(tmp_path / "data.parquet", row_group_size=50)
    expected = fr.describe(data, by="g").to_frame()
    for source in pa.table(data), tmp_path / "data.csv", tmp_path / "data.parquet":
        pd.testing.assert_frame_equal(fr.describe(source, by="g").to_frame(), expected, rtol=1e-7)


def test_variable_labels_of_file_are_default_labels(data, tmp_path):
    path = tmp_path / "data.dta"
    data[["x", "arm"]].to_stata(path, write_index=False, variable_labels={"x": "Age", "arm": "A"})
    text = str(fr.describe(path, by="arm", labels={"arm": "Dose"}))
    assert "Age, mean (SD)" in text
    assert "Dose: 10" in text


def test_dates_booleans_identifiers_and_empty_columns():
    data = {
        "day": pd.date_range("2020-01-01", periods=30),
        "flag": np.arange(30) < 3,
        "id": [f"id{index}" for index in range(30)],
        "empty": np.full(30, np.nan),
    }
    text = " ".join(str(fr.describe(data)).split())
    assert "2020-01-01 to 2020-01-30" in text
    assert "True 3 (10.0%)" in text
    assert "id, distinct values 30" in text
    assert "empty, mean (SD) NA Missing 30" in text
    assert "id29" in str(fr.describe(data, "id"))


@pytest.mark.parametrize("options", [{"columns": ["q"]}, {"by": "q"}, {"labels": {"q": "Q"}}])
def test_unknown_column_is_named(data, options):
    with pytest.raises(fr.DataError, match="no column 'q'"):
        fr.describe(data, **options)


def test_continuous_grouping_column_is_rejected(data):
    with pytest.raises(fr.DataError, match=r"by='x' has at least .* distinct values"):
        fr.describe(data, by="x")
