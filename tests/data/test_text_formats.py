"""Numbers and dates in any supported spelling read back equal, or raise DataError."""

import csv
import datetime

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import formreg as fr

FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
NUMBER_MARKS = [(".", ""), (",", ""), (".", ","), (",", "."), (",", "\xa0"), (".", "'"), (".", " ")]
DATE_FORMATS = [
    *("%Y-%m-%d", "%d.%m.%Y", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%-m/%-d/%Y", "%d-%m-%Y"),
    *("%d %b %Y", "%B %d, %Y", "%d-%b-%Y", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p"),
]
MISSING_MARKERS = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "#DIV/0!", "#N/A", " NA "]


def write_column(path, cells, sep=","):
    frame = pd.DataFrame({"x": cells, "y": np.arange(len(cells)) ** 2 % 7})
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    else:
        frame.to_csv(path, index=False, sep=sep)
    return path


def read_through_model(source):
    """Return column x as a model reads it, which also works for a stream."""
    identity = fr.lm("y ~ 0 + offset(x)", {"x": [1.0, 2.0], "y": [1.0, 3.0]})
    return identity.predict(source).to_numpy()


@settings(max_examples=40)
@given(
    values=st.lists(st.integers(-(10**9), 10**9) | st.none(), min_size=1, max_size=40),
    digit_count=st.integers(0, 4),
    marks=st.sampled_from(NUMBER_MARKS),
    marker=st.sampled_from(MISSING_MARKERS),
    sep=st.sampled_from(",;\t|"),
    translation=st.sampled_from([{}, {}, FULL_WIDTH, {ord("-"): "−"}]),
)
def test_numbers_read_back_equal_or_raise(
    tmp_path, read_mode, values, digit_count, marks, marker, sep, translation
):
    expected = np.array(values, float) / 10**digit_count
    cells = [
        marker
        if np.isnan(value)
        else f"{value:,.{digit_count}f}".translate({46: marks[0], 44: marks[1]}).translate(
            translation
        )
        for value in expected
    ]
    path = write_column(tmp_path / "d.csv", cells, sep)
    explicit = fr.File(path, decimal=marks[0])
    assert_allclose(read_through_model(explicit), expected, rtol=1e-15)
    if marks == (",", ".") and digit_count == 0:
        # 1.234 alone is a plain number by definition.
        return
    try:
        assert_allclose(read_through_model(path), expected, rtol=1e-15)
    except fr.DataError as error:
        assert "decimal=" in str(error)
        assert digit_count in (0, 3)


@settings(max_examples=30)
@given(
    dates=st.lists(
        st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)), min_size=3, max_size=40
    ),
    date_format=st.sampled_from(DATE_FORMATS),
    suffix=st.sampled_from([".csv", ".csv", ".xlsx"]),
)
def test_dates_read_back_equal_or_raise(tmp_path, read_mode, dates, date_format, suffix):
    path = write_column(tmp_path / f"d{suffix}", [date.strftime(date_format) for date in dates])
    expected = fr.lm("y ~ 0 + x", {"x": dates, "y": np.arange(len(dates)) ** 2 % 7}).coef
    try:
        assert_allclose(fr.lm("y ~ 0 + x", path).coef, expected, rtol=1e-9)
    except fr.DataError as error:
        assert "date_format=" in str(error)
        assert all(date.day <= 12 for date in dates)


@pytest.mark.parametrize(
    ("cells", "option"),
    [
        (["01/02/2024", "03/02/2024", "04/05/2024"], "date_format="),
        (["1/31/24", "2/1/24", "2/2/24"], "date_format="),
        (["1,234", "2,345", "17"], "decimal="),
    ],
)
def test_ambiguous_column_raises_only_when_used_as_values(tmp_path, read_mode, cells, option):
    path = write_column(tmp_path / "d.csv", cells * 4)
    with pytest.raises(fr.DataError, match=option):
        fr.lm("y ~ x", path)
    assert fr.lm("y ~ 1", path).nobs == 12
    assert fr.lm("y ~ C(x)", path).rank == 3
    assert fr.File(path).read()["x"].tolist() == cells * 4


def test_plain_numbers_with_three_decimals_stay_plain_beside_decimal_commas(write_text):
    path = write_text("x;y\n60.323;1,5\n61.122;2,5\n")
    assert fr.File(path).read().to_dict("list") == {"x": [60.323, 61.122], "y": [1.5, 2.5]}


@pytest.mark.parametrize("rows", ["1.234;1.000,5\n2.500;2,5\n", "1.234;1,5\n17;2,5\n"])
def test_possible_thousands_point_in_decimal_comma_file_raises(write_text, rows):
    path = write_text("x;y\n" + rows)
    with pytest.raises(fr.DataError, match=r"'1\.234'.*decimal="):
        fr.lm("y ~ x", path)
    assert fr.File(path, decimal=",").read()["x"][0] == 1234


@pytest.mark.parametrize(
    ("fitted_cells", "new_cell", "expected"),
    [
        (["13/01/2024", "14/01/2024", "20/01/2024"], "01/02/2024", pd.Timestamp("2024-02-01")),
        (["1/13/2024", "1/14/2024", "1/20/2024"], "01/02/2024", pd.Timestamp("2024-01-02")),
        (["1,5", "2,5", "4,5"], "1,234", 1.234),
        (["1.5", "2.5", "4.5"], "1,234", 1234),
        (["1.000,5", "2.000,5", "4,5"], "1.234", 1234),
        (["1,5", "2,5", "4,5"], "1.234", 1.234),
    ],
)
def test_predict_resolves_ambiguity_by_fitted_format(
    tmp_path, read_mode, fitted_cells, new_cell, expected
):
    model = fr.lm("y ~ x", write_column(tmp_path / "d.csv", fitted_cells))
    model.save(tmp_path / "m.json")
    new_path = write_column(tmp_path / "new.csv", [new_cell])
    for candidate in (model, fr.load(tmp_path / "m.json")):
        assert_allclose(candidate.predict(new_path), model.predict({"x": [expected]}))


@pytest.mark.parametrize(
    ("early", "late"),
    [
        (["1", "2"], "2.6"),
        (["1", "2"], "2,5"),
        (["1.5", "2.5"], "n/a"),
        (["1.500", "2.250"], "1.000,5"),
        (["1", "2"], "3+"),
        (["1.5", "2.50"], "other"),
        (["", "NA"], "2024-01-31"),
        (["0", "1"], "TRUE"),
        (["01/02/2024", "01/03/2024"], "13/01/2024"),
    ],
)
def test_late_change_of_type_gives_in_memory_result(tmp_path, request, early, late):
    path = write_column(tmp_path / "d.csv", early * 400 + [late] * 3)
    expected = fr.lm("y ~ 0 + x", fr.File(path).read()).coef
    request.getfixturevalue("streamed")
    pd.testing.assert_series_equal(fr.lm("y ~ 0 + x", path).coef, expected)


@pytest.mark.parametrize(
    ("quoting", "options", "levels"),
    [
        (csv.QUOTE_MINIMAL, {}, {"n/a", "NULL", "a"}),
        (csv.QUOTE_ALL, {}, {"NA", "n/a", "NULL", "a"}),
        (csv.QUOTE_MINIMAL, {"keep_default_na": False}, {"NA", "n/a", "NULL", "a"}),
        (csv.QUOTE_ALL, {"na": "NA"}, {"n/a", "NULL", "a"}),
    ],
)
def test_text_column_has_few_missing_markers(tmp_path, quoting, options, levels):
    frame = pd.DataFrame({"g": ["NA", "n/a", "NULL", "a", "", "#N/A"], "x": ["NA", *"12345"]})
    frame.to_csv(tmp_path / "d.csv", index=False, quoting=quoting)
    table = fr.File(tmp_path / "d.csv", **options).read()
    assert set(table["g"].dropna()) == levels
    assert_allclose(table["x"], [np.nan, 1, 2, 3, 4, 5])


@pytest.mark.parametrize("cells", [["0x10", "0x11"], ["10²", "11²"], ["31.02.2024", "13.01.2024"]])
def test_text_that_only_resembles_values_stays_text(tmp_path, cells):
    assert fr.File(write_column(tmp_path / "d.csv", cells)).read()["x"].tolist() == cells


def test_offsets_and_times_of_day_are_converted(write_text):
    table = fr.File(write_text("t,clock\n2024-01-31T10:00+01:00,06:00\n2024-01-31T10:00Z,18:00:00"))
    matrix = fr.model_matrix("0 + t + clock", table)
    assert_allclose(np.diff(matrix, axis=0), [[1 / 24, 0.5]])


def test_date_format_reads_all_digit_dates(write_text):
    file = fr.File(write_text("t,y\n20240131,0\n20240202,4\n"), date_format="%Y%m%d")
    assert fr.lm("y ~ t", file).coef["t"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("late", "formula"),
    [("01", "y ~ C(x)"), ("other", "y ~ I(x == 'other')"), ("2,5", "y ~ poly(x, 2)")],
)
def test_stream_revises_assumption_from_first_block(tmp_path, request, late, formula):
    path = write_column(tmp_path / "d.csv", ["1", "2"] * 400 + [late] * 3)
    expected = fr.lm(formula, path).coef
    request.getfixturevalue("streamed")
    pd.testing.assert_series_equal(fr.lm(formula, path).coef, expected)
    pd.testing.assert_series_equal(fr.lm("y ~ 1", path).update(formula).coef, expected)


def test_stream_of_plain_numbers_is_parsed_once(tmp_path, streamed, monkeypatch):
    path = write_column(tmp_path / "d.csv", np.arange(5000) + 0.5)
    parsed_sizes, read_csv = [], pyarrow.csv.read_csv

    def record_size(text, *options):
        parsed_sizes.append(len(text))
        return read_csv(text, *options)

    monkeypatch.setattr(pyarrow.csv, "read_csv", record_size)
    assert fr.lm("y ~ x", path).nobs == 5000
    assert sum(parsed_sizes) < 1.1 * path.stat().st_size


def test_decimal_comma_in_another_file_or_in_the_fit_makes_thousands_points_ambiguous(
    write_text, tmp_path, read_mode
):
    write_text("y;x\n" + "1;1.250\n" * 50 + "3;900\n", "1.csv")
    write_text("y;x\n0,125;1.250\n", "2.csv")
    with pytest.raises(fr.DataError, match="decimal="):
        fr.lm("y ~ x", tmp_path / "?.csv")
    model = fr.lm("y ~ x", write_text("y;x\n1;900,5\n2;850,25\n", "fit.csv"))
    with pytest.raises(fr.DataError, match="decimal="):
        model.predict(tmp_path / "1.csv")


def test_quoted_list_does_not_make_plain_numbers_ambiguous(write_text):
    assert fr.File(write_text('x,k\n1.125,"1,2"\n2,"3,4"\n')).read()["x"].tolist() == [1.125, 2]


def test_options_do_not_alter_other_numbers(tmp_path):
    path = write_column(tmp_path / "d.xlsx", [1.234, 2.125, "n/a"])
    assert_allclose(fr.File(path, thousands=".").read()["x"], [1.234, 2.125, np.nan])
    path = write_column(tmp_path / "d.csv", [202411, 201512])
    assert fr.File(path, date_format="%Y%m%d").read()["x"].tolist() == [202411, 201512]
