"""Files give the same model as the table that was saved, or an error with a remedy."""

import gzip
import io
import pickle

import pandas as pd
import polars as pl
import pytest

import formreg as fr
from formreg.data.readers import sheet_reader
from formreg.data.sources import open_source

FORMULA = "y ~ x + g"
# A transformation of a plain CSV text, and the options that are needed to read the result.
CSV_VARIANTS = {
    "semicolons": (lambda text: text.replace(",", ";"), {}),
    "tabs": (lambda text: text.replace(",", "\t"), {}),
    "windows": (lambda text: "\ufeff" + text.replace("\n", "\r\n"), {}),
    "spaces": (lambda text: text.replace(",", " , "), {}),
    "title": (lambda text: "Trial 7\n\n" + text, {}),
    "empty rows": (lambda text: text.replace("\n", "\n\n,,\n", 3) + "  \n", {}),
    "decimal commas": (lambda text: text.replace(",", ";").replace(".", ","), {}),
    "second header": (lambda text: "cm,kind,kg\n" + text, {"skip": 1}),
}


@pytest.fixture
def table(d):
    return d[["x", "g", "y"]]


def assert_same_model(source, table):
    pd.testing.assert_series_equal(fr.lm(FORMULA, source).coef, fr.lm(FORMULA, table).coef)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_fit_is_invariant_to_csv_dialect(table, tmp_path, variant):
    transform, options = CSV_VARIANTS[variant]
    path = tmp_path / "d.csv"
    path.write_bytes(transform(table.to_csv(index=False, lineterminator="\n")).encode())
    assert_same_model(fr.File(path, **options), table)
    for option in options:
        with pytest.raises(fr.DataError, match=f"{option}="):
            fr.lm(FORMULA, path)


def test_fit_is_invariant_to_file_format(table, tmp_path):
    table.to_parquet(tmp_path / "d.parquet")
    table.to_excel(tmp_path / "d.xlsx", index=False, startrow=2)
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(table.to_csv().encode()))
    for name in ("d.parquet", "d.xlsx", "d.csv.gz"):
        assert_same_model(tmp_path / name, table)


def test_decode_error_suggests_encoding_option(table, tmp_path):
    table, path = table.replace({"a": "à"}), tmp_path / "d.csv"
    table.to_csv(path, encoding="cp1252")
    with pytest.raises(fr.DataError, match="encoding="):
        fr.lm(FORMULA, path)
    assert_same_model(fr.File(path, encoding="cp1252"), table)


def test_unknown_column_error_lists_other_sheets(table, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "d.xlsx") as book:
        pd.DataFrame({"read me": ["hello"]}).to_excel(book, sheet_name="About")
        table.to_excel(book, sheet_name="Data")
    with pytest.raises(fr.DataError, match="sheet= chooses 'Data'"):
        fr.lm(FORMULA, path)
    assert_same_model(fr.File(path, sheet="Data"), table)


def test_units_row_error_suggests_na_option(table, tmp_path):
    header, rest = table.to_csv(index=False).split("\n", 1)
    (path := tmp_path / "d.csv").write_text(f"{header}\ncm,,\n{rest}")
    with pytest.raises(fr.DataError, match=r"'cm'.*na="):
        fr.lm(FORMULA, path)
    assert_same_model(fr.File(path, na="cm"), table)


def test_labelled_total_row_is_skipped_with_note(table, tmp_path):
    table = table.assign(x=table.x + 10)
    (path := tmp_path / "d.csv").write_text(
        table.to_csv(index=False) + f"{table.x.sum()},Total,{table.y.sum()}\n"
    )
    assert_same_model(path, table)
    assert fr.lm(FORMULA, path).summary().notes == [
        "Skipped 1 row at the end of d.csv, from 'Total'."
    ]


def test_date_format_and_thousands_options_are_applied(tmp_path):
    (path := tmp_path / "d.csv").write_text('t,y\n01/02/2024,"1,000"\n03/02/2024,"1,004"\n')
    table = fr.File(path, date_format="%d/%m/%Y", thousands=",")
    assert fr.lm("y ~ t", table).coef["t"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.csv", b"", "empty"),
        ("d.csv", b"x,g,y\n1,a,2\n1,a,2,3\n2,b,3\n", "this row has 4"),
        ("d.csv", b"x,x,g,y\n1,1,a,2\n", "2 columns are named 'x'"),
        ("d.parquet", b"PAR1 and no added_terms", "d.parquet cannot be read"),
        ("d.xlsx", b"not a workbook", "d.xlsx cannot be read"),
    ],
)
def test_malformed_file_raises_with_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fr.DataError, match=cause):
        fr.lm(FORMULA, tmp_path / name)


@pytest.mark.parametrize(
    "text", ["x\n1\nNA\n3\n", "x,g\n1,a\nNA,NA\n\n3,a\n", "x,g\n1,a\n,\n3,a\n", "x\n1\n\n3\n\n"]
)
def test_missing_row_is_predicted_as_nan_at_same_index(table, tmp_path, text):
    (tmp_path / "new.csv").write_text(text)
    assert fr.lm("y ~ x", table).predict(tmp_path / "new.csv").isna().tolist() == [
        False,
        True,
        False,
    ]


def test_polars_categorical_in_parquet_sorts_by_text(d, tmp_path):
    answer = pl.Series(["yes", *d.event.map({0: "no", 1: "yes"})[1:]], dtype=pl.Categorical)
    pl.DataFrame({"answer": answer, "x": d.x}).write_parquet(tmp_path / "d.parquet")
    assert fr.glm("answer ~ x", tmp_path / "d.parquet", "binomial").coef["x"] > 0


def test_dot_excludes_unnamed_row_labels(table, tmp_path):
    table.to_csv(tmp_path / "d.csv")
    assert fr.lm("y ~ .", tmp_path / "d.csv").terms == ["x", "g"]
    assert fr.lm("y ~ . + `Unnamed: 0`", tmp_path / "d.csv").rank == 5
    assert fr.lm("y ~ . - `Unnamed: 0`", tmp_path / "d.csv").terms == ["x", "g"]


def test_predict_overwrites_only_prediction_files(table, tmp_path):
    table.to_csv(data := tmp_path / "d.csv", index=False)
    model = fr.lm(FORMULA, data)
    with pytest.raises(fr.OptionError, match="will not be overwritten"):
        model.predict(to=data)
    for _ in range(2):
        model.predict(to=tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["fit"].tolist() == pytest.approx(model.fitted.tolist())


@pytest.fixture
def wide_table(table):
    """Return `table` with additional columns, which a fit of `FORMULA` leaves unparsed."""
    extra_columns = {f"m{k}": table["x"].abs() + k + 1 for k in range(8)}
    return table.assign(**extra_columns, note=["a, b", "c"] * (len(table) // 2))


def append_total_row(text, label, summed_names):
    rows = pd.read_csv(io.StringIO(text))
    total_row = rows.iloc[0].to_dict() | {name: rows[name].sum() for name in summed_names} | label
    return text + pd.DataFrame([total_row]).to_csv(header=False, index=False)


CSV_IRREGULARITIES = {
    "plain": lambda text: text,
    "a label in an unused column": lambda text: append_total_row(text, {"note": " Total"}, ["m3"]),
    "totals, then empty rows": lambda text: (
        append_total_row(text, {"g": "Sum"}, ["m0"]) + "," * 11 + "\n"
    ),
    "a line break in a cell": lambda text: append_total_row(
        text, {"g": "Total", "note": "p\nq"}, ["m0", "m5"]
    ),
    "a row with only unused values": lambda text: text.replace("\n", "\n,,,1,1,1,1,1,1,1,1,z\n", 1),
    "an empty row": lambda text: text.replace("\n", "\n" + "," * 11 + "\n", 1),
    "an empty column": lambda text: text.replace("\n", ",\n"),
    "a title": lambda text: "Trial 7\n\n" + text.replace("\n", "\r\n"),
    "a repeated name": lambda text: text.replace("m1", "m0", 1),
}


@pytest.mark.parametrize("variant", CSV_IRREGULARITIES)
def test_csv_rows_are_independent_of_selected_columns(wide_table, tmp_path, variant):
    path = tmp_path / "d.csv"
    path.write_bytes(
        CSV_IRREGULARITIES[variant](wide_table.to_csv(index=False, lineterminator="\n")).encode()
    )
    model, fully_parsed = fr.lm(FORMULA, path), fr.lm(FORMULA, open_source(path))
    assert model.nobs == len(wide_table)
    assert str(model.summary()) == str(fully_parsed.summary())
    if variant != "a repeated name":
        pd.testing.assert_frame_equal(model.augment(), fully_parsed.augment())


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_unparsed_columns_remain_available_after_file_is_overwritten(
    wide_table, tmp_path, kind, count
):
    for index in range(count):
        getattr(wide_table[index::count], f"to_{kind}")(tmp_path / f"{index}.{kind}", index=False)
    model = fr.lm(FORMULA, tmp_path / f"*.{kind}")
    for path in tmp_path.iterdir():
        path.write_text("gone")
    for added_terms in ("note", "m1 + m2", "m3"):
        expected = fr.lm(f"{FORMULA} + {added_terms}", wide_table).coef
        pd.testing.assert_series_equal(model.update(f"~ . + {added_terms}").coef, expected)
    assert list(model.augment())[: wide_table.shape[1]] == list(wide_table)


def test_type_mismatch_between_files_raises_only_for_used_column(wide_table, tmp_path):
    wide_table[:50].to_csv(tmp_path / "1.csv", index=False)
    wide_table[50:].assign(m1="none").to_csv(tmp_path / "2.csv", index=False)
    assert_same_model(tmp_path / "*.csv", wide_table)
    model = fr.lm(FORMULA, tmp_path / "*.csv")
    assert [model.update(f"~ . + {name}").rank - model.rank for name in ("m2", "m3")] == [1, 1]
    with pytest.raises(fr.DataError, match="'m1' holds numbers, but also 'none'"):
        model.update("~ . + m1")


def test_model_of_streamed_workbook_can_be_pickled(table, tmp_path, streamed):
    table.to_excel(tmp_path / "d.xlsx", index=False)
    model = pickle.loads(pickle.dumps(fr.lm("y ~ x", tmp_path / "d.xlsx")))
    pd.testing.assert_series_equal(model.update(FORMULA).coef, fr.lm(FORMULA, table).coef)


def round_trip_workbook_column(tmp_path, cells, **options):
    pd.DataFrame({"x": pd.Series(cells, dtype=object)}).to_excel(tmp_path / "d.xlsx", index=False)
    return fr.File(tmp_path / "d.xlsx", **options).read()["x"]


@pytest.mark.parametrize("options", [{"na": [-99.5]}, {"na": "-99,50", "decimal": ","}])
def test_na_option_matches_numeric_workbook_cell(tmp_path, options):
    assert round_trip_workbook_column(tmp_path, [1.5, -99.5, 3], **options).isna().tolist() == [
        0,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([True, False, 1, 0], [True, False, True, False]),
        ([True, "TRUE", "unsure"], ["TRUE", "TRUE", "unsure"]),
        ([str(2**60), str(2**60 + 1)], [2**60, 2**60 + 1]),
        ([str(2**70), str(2**70 + 1)], [str(2**70), str(2**70 + 1)]),
    ],
)
def test_workbook_preserves_mixed_cells_and_long_integers(tmp_path, cells, values):
    assert round_trip_workbook_column(tmp_path, cells).tolist() == values


def test_mix_of_date_cells_and_text_dates_raises(tmp_path):
    cells = [pd.Timestamp("2020-01-02"), "13/02/2020", "14/02/2020"]
    pd.DataFrame({"t": cells, "y": [1, 2, 4]}).to_excel(path := tmp_path / "d.xlsx")
    with pytest.raises(fr.DataError, match="swapped their days and months"):
        fr.lm("y ~ t", fr.File(path, date_format="%d/%m/%Y"))


def test_text_in_last_batch_makes_workbook_column_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet_reader, "_BATCH_CELL_COUNT", 1)
    column = round_trip_workbook_column(tmp_path, [*range(450), "?"])
    assert column.tolist() == [*map(str, range(450)), "?"]


def test_workbook_table_may_have_row_and_column_offset(table, tmp_path):
    table.to_excel(path := tmp_path / "d.xlsx", startrow=2, startcol=3)
    assert list(fr.File(path).read()) == ["Unnamed: 3", *table]
    assert_same_model(fr.File(path, skip=2), table)


def test_read_returns_writable_frame_with_stored_dtypes(tmp_path):
    table = pd.DataFrame(
        {
            "number": [0.5, 1.5],
            "count": [1, 2],
            "truth": pd.array([True, None], "boolean"),
            "text": pd.array(["a", None], "string[pyarrow]"),
            "level": pd.Categorical(["b", "a"], ["b", "a"]),
            "day": pd.to_datetime(["2024-01-31", "2024-02-01"]).as_unit("us"),
        }
    )
    table.to_parquet(tmp_path / "d.parquet")
    actual = fr.File(tmp_path / "d.parquet").read()
    pd.testing.assert_frame_equal(actual, table, check_categorical=False)
    for index in range(len(table.columns)):
        actual.iat[1, index] = actual.iat[0, index]
    assert actual.duplicated().tolist() == [False, True]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_na_option_applies_to_parquet(d, tmp_path, request, is_streamed):
    if is_streamed:
        request.getfixturevalue("streamed")
    d["h"] = d.h.astype("category").cat.add_categories("?")
    d.loc[0, "x"], d.loc[1, "count"], d.loc[2, "g"], d.loc[3, "h"] = -99, -99, "?", "?"
    d.to_parquet(tmp_path / "d.parquet")
    formula, file = "y ~ x + count + g + h", fr.File(tmp_path / "d.parquet", na=[-99, "?"])
    pd.testing.assert_series_equal(fr.lm(formula, file).coef, fr.lm(formula, d[4:]).coef)


def test_sheet_string_matches_name_before_index(tmp_path):
    with pd.ExcelWriter(tmp_path / "d.xlsx") as book:
        for name in ("1", "2"):
            pd.DataFrame({"x": [int(name)]}).to_excel(book, sheet_name=name, index=False)
    values = [fr.File(tmp_path / "d.xlsx", sheet=sheet).read().x[0] for sheet in ("1", 1, "0")]
    assert values == [1, 2, 1]
