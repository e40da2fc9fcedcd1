"""In-memory tables of every supported library and dtype give the same model."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dateutil import tz
from numpy.testing import assert_allclose

import formreg as fr

FORMULA = "y ~ x * g + count"
CONVERTERS = {
    "polars": pl.from_pandas,
    "lazy polars": lambda d: pl.from_pandas(d).lazy(),
    "arrow": pa.Table.from_pandas,
    "dict of lists": lambda d: d.to_dict("list"),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow-backed": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(x=[Decimal(v) for v in d.x]),
    "categorical with an empty level": lambda d: d.assign(
        g=pd.Categorical(d.g, list("0abc"), ordered=True)
    ),
    "repeated index": lambda d: d.set_axis([7] * len(d)),
}


@pytest.mark.parametrize("table_type", CONVERTERS)
def test_fit_is_invariant_to_table_type(d, table_type):
    d.loc[3, "x"], d.loc[5, "g"] = np.nan, None
    expected, model = fr.lm(FORMULA, d), fr.lm(FORMULA, CONVERTERS[table_type](d))
    pd.testing.assert_series_equal(model.coef, expected.coef)
    assert_allclose(model.predict(CONVERTERS[table_type](d)), expected.predict(d))
    assert model.summary().notes == ["2 rows dropped for missing values (x: 1, g: 1)."]


@pytest.mark.parametrize("row_count", [120, 20_040])
def test_later_write_to_frame_does_not_change_model(d, row_count):
    d = pd.concat([d] * (row_count // 120), ignore_index=True)
    model, original = fr.lm("y ~ x + u", d), d.copy()
    d.loc[:, "y"] = 0.0
    d.loc[0, "z"] = 1e6
    assert_allclose(model.residuals, fr.lm("y ~ x + u", original).residuals)
    assert model.update(". ~ . + z").rss == fr.lm("y ~ x + u + z", original).rss


def test_write_to_results_changes_neither_data_nor_model(d):
    original = d.copy()
    model = fr.lm("y ~ scale(x) + g", d, weights="w")
    for result in (model.coef, model.residuals, model.fitted):
        result.iloc[0] = 99.0
    pd.testing.assert_frame_equal(d, original)
    assert 99.0 not in (model.coef.iloc[0], model.residuals.iloc[0], model.fitted.iloc[0])


def test_weights_series_is_aligned_by_index(d):
    assert_allclose(fr.lm("y ~ x", d, weights=d.w[::-1]).coef, fr.lm("y ~ x", d, weights="w").coef)
    with pytest.raises(fr.DataError, match="lacks 1 of the data's labels"):
        fr.lm("y ~ x", d, weights=d.w[1:])


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_date_coefficient_is_per_day(unit):
    days = pd.date_range("2024-01-01", periods=9, tz="Asia/Tokyo", unit=unit)
    model = fr.lm(
        "y ~ t", {"t": days, "y": 2.0 * np.arange(9) + np.array([1, -2, 1, 0, 0, 0, 0, 0, 0])}
    )
    assert model.coef["t"] == pytest.approx(2)
    assert "days since 1970-01-01" in model.summary().notes[0]


@pytest.mark.parametrize(
    ("format_cell", "remedy"),
    [
        (lambda k: "?" if k == 3 else f"{k}.5", r"'\?'.*na="),
        (lambda k: f"{k},5", "decimal=','"),
        (lambda k: f"{k + 1},000.5", "thousands=','"),
        (lambda k: f"{k} kg", "units"),
        (lambda k: f"{k % 28 + 1}/03/2024", "date_format="),
    ],
)
def test_text_numbers_and_dates_raise_unless_declared_as_factor(d, format_cell, remedy):
    d["mass"] = [format_cell(k % 40) for k in range(len(d))]
    with pytest.raises(fr.DataError, match=f"'mass'.*{remedy}"):
        fr.lm("y ~ mass", d)
    assert fr.lm("y ~ C(mass)", d).rank > 20


@pytest.mark.parametrize("variant", ["CAFÉ", "café ", "cafe\u0301", "café.", "ｃａｆé"])
def test_near_duplicate_levels_raise_unless_declared_as_factor(d, variant):
    d["g"] = d.g.replace({"a": "café", "b": variant})
    with pytest.raises(fr.DataError, match=r"differ only by.*'café'.*tolower\(g\).*C\(g\)"):
        fr.lm("y ~ g", d)
    assert fr.lm("y ~ C(g)", d).rank == fr.lm("y ~ g", d.astype({"g": "category"})).rank == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": "x"}, "weights cannot be negative"),
        ({"weights": [1, 2]}, "2 values for 120 rows"),
        ({"subset": "x > 99"}, "no rows are left"),
        ({"subset": "x"}, "true or false"),
        ({"missing": "raise"}, r"z is missing in 1 row \(index 4\)"),
        ({"missing": "omit"}, "'drop', 'raise'"),
    ],
)
def test_invalid_row_option_raises_with_cause(d, options, cause):
    d.loc[4, "z"] = np.nan
    with pytest.raises(fr.FormregError, match=cause):
        fr.lm("y ~ z", d, **options)


def test_missing_values_in_removed_variable_drop_no_rows(d):
    assert fr.lm("y ~ . - z", d.assign(z=np.nan)).nobs == len(d)


def test_predict_validates_levels_and_types_of_new_data(d):
    model = fr.lm("y ~ x + g", d)
    with pytest.raises(fr.DataError, match="g has 'peat'"):
        model.predict({"x": [0], "g": ["peat"]})
    with pytest.raises(fr.DataError, match="'x' held numbers"):
        model.predict({"x": ["1"], "g": ["a"]})
    assert model.predict({"x": [0, None, 0], "g": ["a", "a", None]}).isna().tolist() == [
        False,
        True,
        True,
    ]
    assert len(model.predict(d[:0])) == 0


def test_write_to_array_wrapped_by_polars_raises(d):
    arrays = {name: np.tile(d[name], 200) for name in "xy"}
    model = fr.lm("y ~ x", pl.DataFrame(arrays))
    arrays["x"] *= 10
    for call in (lambda: model.fitted, lambda: model.update(vcov="HC3"), model.influence):
        with pytest.raises(fr.DataError, match="'x' has changed"):
            call()


def test_update_with_new_data_requires_new_row_arrays(d):
    model = fr.lm("y ~ x + v", d, env={"v": d.z.to_numpy()})
    with pytest.raises(fr.OptionError, match="env= again"):
        model.update(data=d[::-1])
    assert model.update(". ~ I(x * v)", env={"v": 2}).r2 == pytest.approx(fr.lm("y ~ x", d).r2)
    with pytest.raises(fr.OptionError, match="folds= again"):
        fr.ridge("y ~ x", d, folds=np.arange(120) % 3).update(data=d[::-1])


def test_dates_support_year_9999_levels_and_iso_text_in_predict():
    dates = np.array(["2024-01-01", "2024-01-03", "9999-12-31"], "M8[s]")
    assert list(fr.model_matrix("0 + C(t)", {"t": dates}))[-1] == "C(t)[9999-12-31]"
    model = fr.lm("y ~ t", {"t": dates[:2], "y": [0, 4]})
    assert model.predict({"t": ["2024-01-02"]}).tolist() == pytest.approx([2])


def test_multiindex_columns_are_named_by_tuple_text(d):
    multi_indexed = pd.concat({"a": d[["x", "y"]]}, axis=1)
    model = fr.lm("`('a', 'y')` ~ `('a', 'x')`", multi_indexed)
    assert_allclose(model.augment()["fitted"], fr.lm("y ~ x", d).fitted)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_surrogate_in_level_is_escaped(dtype):
    levels = pd.Index(["a", b"caf\xe9".decode(errors="surrogateescape")], dtype=object)
    d = pd.DataFrame({"y": [1, 3, 2, 4], "g": pd.Categorical.from_codes([0, 1, 0, 1], levels)})
    model = fr.lm("y ~ g", d := d.astype({"g": dtype}))
    assert model.means("g")["estimate"].to_dict() == pytest.approx({"a": 1.5, r"caf\udce9": 3.5})
    assert model.predict(d).tolist() == pytest.approx([1.5, 3.5, 1.5, 3.5])


@pytest.mark.parametrize(
    "time_zone", [tz.gettz(), tz.tzoffset("CET", 3600), tz.tzoffset("EDT", -14400)]
)
def test_naive_timestamp_is_localized_to_fitted_time_zone(time_zone):
    d = pd.DataFrame({"when": pd.date_range("2024-07-01", periods=9, freq="h", tz=time_zone)})
    model = fr.lm("y ~ when", d.assign(y=range(9)))
    assert_allclose(model.predict({"when": ["2024-07-01 03:00"]}), 3)


def test_dictionary_encoded_boolean_response_has_true_as_event(d):
    d = d.sort_values("event", ascending=False)
    table = pa.table({"event": pa.array(d.event == 1).dictionary_encode(), "x": d.x})
    assert_allclose(*(fr.glm("event ~ x", data, "binomial").coef for data in (table, d)))


def test_na_option_applies_to_parquet_string_view(d, tmp_path):
    cells = pa.array(d.g.replace("a", "?").tolist(), pa.string_view())
    pq.write_table(pa.table({"y": d.y, "g": cells}), tmp_path / "d.parquet")
    assert fr.lm("y ~ g", fr.File(tmp_path / "d.parquet", na="?")).nobs == (d.g != "a").sum()


@pytest.mark.parametrize("is_consolidated", [False, True])
def test_wide_frame_with_mixed_dtypes_matches_dict_of_columns(is_consolidated):
    values = np.random.default_rng(0).normal(size=(150, 97))
    columns = {f"x{index}": column for index, column in enumerate(values.T)}
    columns["x40"] = np.resize(["a", "b", "c"], 150)
    columns["x41"] = np.arange(150) % 7
    columns["x96"] = pd.Categorical(np.arange(150) % 4)
    frame = pd.DataFrame(columns, copy=is_consolidated)
    model, expected = fr.lm("x0 ~ .", frame), fr.lm("x0 ~ .", columns)
    pd.testing.assert_series_equal(model.coef, expected.coef)
    assert_allclose(model.predict(frame), expected.fitted)
