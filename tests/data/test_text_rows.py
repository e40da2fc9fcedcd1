"""A CSV has the same rows whether it is read whole or streamed."""

import gzip

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyarrow import csv

import formreg as fr
from formreg.data.readers import csv_reader, csv_rows
from formreg.data.sources import open_source

TABLE = pd.DataFrame({"y": [k % 7 for k in range(400)], "x": range(400), "note": "ok"})


def use_small_blocks(monkeypatch):
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(csv_rows, "_SEGMENT_BYTES", 200)


@pytest.fixture(params=["in memory", "in blocks", "streamed"])
def write_csv(request, tmp_path, monkeypatch):
    if request.param == "in blocks":
        use_small_blocks(monkeypatch)
    if request.param == "streamed":
        request.getfixturevalue("streamed")

    def write_file(text, name="d.csv", encoding="utf-8", **options):
        data = text.encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return fr.File(tmp_path / name, encoding=encoding, **options)

    return write_file


def format_csv(table=TABLE, **options):
    return table.to_csv(index=False, **{"lineterminator": "\n", **options})


def format_csv_with_cells(column, cells, order=tuple(TABLE)):
    """Return `TABLE` as unquoted CSV, with `cells` (text by row index) replaced in `column`."""
    table = TABLE.astype(str)[list(order)]
    table.loc[list(cells), column] = list(cells.values())
    return "".join(",".join(row) + "\n" for row in [order, *table.to_numpy()])


def assert_fit_matches_table(file, table=TABLE):
    model = fr.lm("y ~ x", file)
    assert_allclose(model.coef, fr.lm("y ~ x", table).coef)
    assert len(model.predict(file)) == len(table)


@pytest.mark.parametrize("order", [("y", "x", "note"), ("y", "note", "x"), ("note", "y", "x")])
@pytest.mark.parametrize(
    "cells",
    [
        {350: '"big one'},
        {0: '"big one'},
        {20: '"', 360: '"'},
        {20: '"', 21: '"'},
        {9: '"a', 10: '"b"'},
        {9: '"a', 10: '5"'},
    ],
)
def test_unterminated_quote_raises(write_csv, order, cells):
    with pytest.raises(fr.DataError, match="a quote opens in the line"):
        fr.lm("y ~ x", write_csv(format_csv_with_cells("note", cells, order)))


def test_read_csv_accepts_quote_inside_unquoted_field(write_csv):
    assert_fit_matches_table(
        write_csv(format_csv_with_cells("note", {3: '5" pipe', 300: '2" by 4"'}))
    )


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('a ,"\n', max_size=12), min_size=1, max_size=7),
    st.permutations(list(TABLE)),
    st.sampled_from(["\n", "\r\n"]),
)
def test_quoted_field_may_contain_separators_quotes_and_newlines(write_csv, notes, order, ending):
    table = TABLE.assign(note=(notes * 400)[:400])[order]
    assert_fit_matches_table(write_csv(format_csv(table, lineterminator=ending)))


def test_quoted_crlf_at_block_boundary_adds_no_level(tmp_path):
    (path := tmp_path / "d.csv").write_bytes(b"y    ,g\r\n" + b'1,"a\r\nz"\r\n' * 30_000)
    assert set(fr.File(path).read()["g"]) == {"a\nz"}


@pytest.mark.parametrize(
    "ending", ["{},{},Total\n", "{},{},Total\nSource: survey\n", "{},{},Total\n,,\n,,\n"]
)
@pytest.mark.parametrize("file_options", [{}, {"name": "d.csv.gz"}, {"encoding": "utf-16"}])
@pytest.mark.filterwarnings("ignore:Skipped")
def test_labelled_total_row_is_skipped(write_csv, ending, file_options):
    assert_fit_matches_table(
        write_csv(format_csv() + ending.format(TABLE.y.sum(), TABLE.x.sum()), **file_options)
    )


def test_last_row_with_large_values_is_kept(write_csv):
    table = pd.concat([TABLE, pd.DataFrame({"y": [5000], "x": [9000], "note": "ok"})])
    assert_fit_matches_table(write_csv(format_csv(table)), table)


def test_row_of_empty_cells_is_predicted_as_nan(write_csv):
    file = write_csv(format_csv().replace("\n3,", "\n,,\n\n3,", 1) + ",,\n\n")
    model = fr.lm("y ~ x", file)
    predictions = model.predict(file)
    assert predictions.index[predictions.isna()].tolist() == [3, 401]
    assert_allclose(predictions.dropna(), fr.lm("y ~ x", TABLE).fitted)


def test_unnamed_columns_get_distinct_names(write_csv):
    text = (
        TABLE[["y", "x"]].set_index([TABLE.x % 5, TABLE.x % 3]).rename_axis([None, None]).to_csv()
    )
    assert fr.lm("y ~ . + `Unnamed: 0` + `Unnamed: 1`", write_csv(text, skip=0)).rank == 4


def test_glob_accepts_header_only_file(write_csv, tmp_path):
    write_csv(format_csv(), "1.csv")
    write_csv(format_csv(TABLE[:0]), "2.csv")
    assert_fit_matches_table(tmp_path / "*.csv")


def test_format_options_apply_to_last_block(write_csv):
    file = write_csv(format_csv_with_cells("x", {390: " NA", 391: '"1,700"'}), thousands=",")
    assert_fit_matches_table(file, TABLE.assign(x=TABLE.x.replace(391, 1700).mask(TABLE.x == 390)))


def test_undecodable_byte_in_last_block_suggests_encoding_option(write_csv):
    file = write_csv(format_csv_with_cells("note", {390: "café"}), encoding="cp1252")
    with pytest.raises(fr.DataError, match="encoding="):
        fr.lm("y ~ note", file.path)


@pytest.mark.parametrize("na_value", [-99, -99.0, "-99"])
def test_numeric_na_option_matches_by_value(write_csv, na_value):
    assert (
        fr.lm(
            "y ~ x", write_csv(format_csv_with_cells("x", {5: "-99", 390: "-99.0"}), na=[na_value])
        ).nobs
        == 398
    )


def test_date_column_accepts_times_in_last_block(write_csv):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(TABLE.x + (TABLE.x > 380) / 2, "D")
    text = format_csv(TABLE.assign(x=days)).replace(" 00:00:00", "")
    assert_fit_matches_table(write_csv(text), TABLE.assign(x=days))


@pytest.mark.parametrize("ending", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize(
    "note",
    ["Flat 2\n12, 3, High Street", "[\n 1, 2,\n 3\n]", "a, b\rc", "a,\n" + "b" * 140_000],
    ids=lambda note: repr(note[:9]),
)
def test_multiline_value_that_resembles_rows_is_one_field(write_csv, note, ending):
    assert_fit_matches_table(
        write_csv(
            format_csv_with_cells("note", {60: "@"}).replace("\n", ending).replace("@", f'"{note}"')
        )
    )


@pytest.mark.parametrize("row", [3, 200, 399])
def test_read_csv_accepts_megabyte_field(write_csv, row):
    assert_fit_matches_table(
        write_csv(format_csv_with_cells("note", {row: f'"POLYGON ({"1 2, " * 300_000})"'}))
    )


@pytest.mark.parametrize(
    ("columns", "note"),
    [
        (["note", "y"], "Rent 1,200\nper month"),
        (["y", "note"], "salary\n45,000"),
        (["y", "note", "x"], "12 High St,\n10115,Berlin"),
    ],
)
def test_two_line_value_in_narrow_file_is_one_field(write_csv, columns, note):
    table = TABLE.assign(note=TABLE.note.mask(TABLE.x == 9, note))
    assert fr.lm("y ~ 1", write_csv(format_csv(table[columns]))).nobs == len(TABLE)


def test_multiline_value_is_detected_between_literal_quotes(write_csv):
    rows = (f'{y},{x},5" a,"b\n{"c" * 29}",6" d\n' for y, x in zip(TABLE.y, TABLE.x, strict=True))
    assert_fit_matches_table(write_csv("y,x,a,b,c\n" + "".join(rows)))


def test_last_row_of_rare_indicators_is_not_detected_as_total(write_csv):
    table = TABLE.assign(a=TABLE.x.isin([3, 399]) * 1, b=TABLE.x.isin([9, 399]) * 1)
    assert_fit_matches_table(write_csv(format_csv(table)))


def test_na_option_is_parsed_with_column_format(write_csv):
    file = write_csv("y;x\n-1;3\n-1.000;4\n-1000,0;5\n", decimal=",", thousands=".", na="-1.000")
    assert file.read()["y"].isna().tolist() == [False, True, True]


CONVERT_OPTIONS = csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
CELLS = ["", "1", "0", "2.5", "TRUE", "?", "2020-01-31", "2020-01-31 10:00:00", "9007199254740993"]


@given(st.lists(st.sampled_from(CELLS), min_size=2, max_size=4).filter(any))
def test_inferred_column_type_matches_arrow_inference(tmp_path, monkeypatch, cells):
    column = pd.Series(cells).repeat(400 // len(cells))
    (path := tmp_path / "d.csv").write_text(format_csv(column.to_frame("x").assign(y=0.5)))
    inferred = csv.read_csv(path, None, None, CONVERT_OPTIONS)
    expected = open_source(inferred).to_pandas()
    if expected.x.dtype.kind == "M":
        expected["x"] = expected.x.dt.as_unit("us")
    if {"", CELLS[-1]} <= set(cells) <= {"", "1", "0", CELLS[-1]}:
        # Floating point would round this identifier.
        expected["x"] = pd.array(column.replace("", None).tolist(), "string[pyarrow]")
    with monkeypatch.context() as patch:
        pd.testing.assert_frame_equal(fr.File(path).read(), expected, check_exact=True)
        use_small_blocks(patch)
        pd.testing.assert_frame_equal(fr.File(path).read(), expected, check_exact=True)
