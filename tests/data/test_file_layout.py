"""Detection of headers and footers, and reading of archives and partitioned datasets."""

import lzma
import zipfile
from contextlib import nullcontext
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import formreg as fr

FORMULA = "y ~ x + g"
ROWS = "g,x,y\n" + "a,1,2\nb,2,5\na,3,5\nb,4,9\n" * 20


@pytest.fixture
def table(d):
    return d[["g", "x", "y"]]


def assert_same_fit(data, expected_data, formula=FORMULA):
    model, expected = fr.lm(formula, data), fr.lm(formula, expected_data)
    pd.testing.assert_series_equal(model.coef, expected.coef)
    assert model.nobs == expected.nobs


@settings(max_examples=25)
@given(
    title=st.sampled_from(["", "Trial 7\n", "Trial 7\n\n", "sep=;\n", "# export\n# v2\n"]),
    footer=st.sampled_from(
        [
            *("", "\n\n", "Total,1,2\n", "\nGrand total,,2\n\nSource: survey, 2020\n"),
            *("Source: survey,,\n", "\nAll figures are provisional\n", "SUM,1,2\nn = 80,,\n"),
        ]
    ),
    sep=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    bom=st.sampled_from(["", "\ufeff"]),
    convert_header=st.sampled_from([str, str.upper]),
)
def test_layout_does_not_change_rows(
    write_text, read_mode, title, footer, sep, line_end, bom, convert_header
):
    body = convert_header(ROWS[:6]) + ROWS[6:] + footer
    path = write_text(bom + (title + body.replace(",", sep)).replace("\n", line_end))
    model = fr.lm(FORMULA, path)
    assert_same_fit(path, write_text(ROWS, "clean.csv"))
    with pytest.warns(match="skip_footer=0") if footer.strip() else nullcontext():
        assert len(model.predict(path)) == 80
    assert len(model.summary().notes) == bool(footer.strip())


def test_repeated_total_label_is_not_footer(write_text, read_mode):
    assert fr.lm(FORMULA, write_text(ROWS.replace("b,", "Total,"))).nobs == 80


def test_last_row_with_missing_values_is_predicted(write_text, read_mode):
    model = fr.lm("y ~ g", write_text(ROWS.replace("b,", "New South Wales,")))
    predictions = model.predict(write_text("g,x,y\na,1,2\nNew South Wales,,\n", "new.csv"))
    assert_allclose(predictions, [3.5, 7])


@pytest.mark.parametrize("label", ["", "Gesamt"])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_unlabelled_total_raises_in_a_fit(table, tmp_path, read_mode, label, suffix):
    total = pd.DataFrame({"g": [label], "x": table.x.sum(), "y": table.y.sum()})
    with_total, path = pd.concat([table, total]), tmp_path / f"d{suffix}"
    write_table = with_total.to_csv if suffix == ".csv" else with_total.to_excel
    write_table(path, index=False)
    with pytest.raises(fr.DataError, match=r"d\..*skip_footer=1"):
        fr.lm("y ~ 1", path)
    assert_same_fit(fr.File(path, skip_footer=1), table)
    model = fr.lm("y ~ x", fr.File(path, skip_footer=0))
    assert model.nobs == len(model.predict(path)) == len(with_total)


@pytest.mark.parametrize(
    "text",
    [
        "t,x,y\n" + "5,0,0\n" * 6 + "5,1,500\n5,1,500\n",
        "g,x,y\n" + "a,0,0\n" * 6 + "b,1,500\nb,1,500\n",
    ],
)
def test_real_last_row_that_equals_sums_is_kept(write_text, read_mode, text):
    assert fr.lm("y ~ x", write_text(text)).nobs == 8


@pytest.mark.parametrize("last_row", ["a,1", "a", "a,1,2,3", ","])
def test_ragged_row_raises(write_text, read_mode, last_row):
    with pytest.raises(fr.DataError, match=r"d\.csv: the header has 3 fields"):
        fr.lm(FORMULA, write_text(ROWS + last_row + "\n"))


def test_unclosed_quote_in_header_raises(write_text):
    with pytest.raises(fr.DataError, match=r"d\.csv"):
        fr.lm("y ~ x", write_text(ROWS.replace("g,x,y", 'x,y,"g')))


def test_unused_column_never_raises(tmp_path, read_mode):
    (path := tmp_path / "d.csv").write_bytes(b"x,y,z,z,caf\xe9\n" + b"1,2,,,\xe9\n2,5,,,a\n" * 3)
    assert_allclose(fr.lm("y ~ x", path).coef, [-1, 3])


def test_single_column_with_decimal_commas_is_read(write_text):
    assert fr.File(write_text("x\n1,5\n2\n-3,25\n")).read()["x"].tolist() == [1.5, 2, -3.25]


def test_column_names_match_case_insensitively(d, tmp_path, read_mode):
    table = d[["y", "x", "z", "w", "g"]]
    table.rename(columns=str.upper).to_csv(path := tmp_path / "d.csv", index=False)
    for call in (
        lambda data: fr.lm("y ~ . - w", data, weights="w", cluster="g", subset="z > 0").se,
        lambda data: fr.lm("y ~ I(x^2)", data, hierarchy="complete").coef,
        lambda data: fr.lm("y ~ 1", data).step(scope="~ .").aic,
        lambda data: fr.lm("y ~ x", data).update(". ~ . + g").predict(data),
    ):
        assert_allclose(call(path), call(table))


def test_case_insensitive_match_has_lowest_priority(write_text):
    path = write_text("Y,X,K,Ab,aB\n1,1,5,1,1\n3,2,7,1,1\n")
    assert_allclose(fr.lm("y ~ I(x * k)", path, env={"k": 2}).coef, [-1, 1])
    with pytest.raises(fr.DataError, match="no column 'ab'"):
        fr.lm("y ~ ab", path)


@pytest.mark.parametrize(
    "name", ["d.csv.zip", "d.CSV.GZ", "d.csv.xz", "d.tsv.bz2", "d.FEATHER", "d.DTA", "d.Parquet"]
)
def test_containers_give_same_fit(table, tmp_path, read_mode, name):
    path = tmp_path / name.lower()
    writers = {
        ".feather": table.to_feather,
        ".parquet": table.to_parquet,
        ".dta": lambda path: table.to_stata(path, write_index=False),
    }
    writers.get(path.suffix, lambda path: table.to_csv(path, index=False))(path)
    assert_same_fit(path.rename(tmp_path / name), table, "y ~ .")


@pytest.mark.parametrize("member", ["d.xlsx", "d.parquet", "d.dta"])
def test_zip_may_hold_any_format(table, tmp_path, member):
    inner = tmp_path / member
    {".xlsx": table.to_excel, ".dta": table.to_stata}.get(inner.suffix, table.to_parquet)(inner)
    with zipfile.ZipFile(path := tmp_path / "d.zip", "w") as archive:
        archive.write(inner, member)
        archive.writestr("__MACOSX/._d", "")
    assert_same_fit(path, table)


def test_damaged_container_raises(table, tmp_path):
    (tmp_path / "d.csv.xz").write_bytes(lzma.compress(table.to_csv().encode())[:-30])
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.writestr("a.csv", ROWS)
        archive.writestr("b.csv", ROWS)
    pq.write_table(pa.table(table), tmp_path / "d.parquet", write_page_checksum=True)
    content = bytearray((tmp_path / "d.parquet").read_bytes())
    content[600] ^= 1
    (tmp_path / "d.parquet").write_bytes(content)
    for name in ("d.csv.xz", "d.zip", "d.parquet"):
        with pytest.raises(fr.DataError, match=name):
            fr.lm(FORMULA, tmp_path / name)


def test_flipped_bit_in_workbook_never_changes_fit(table, tmp_path):
    table.to_excel(path := tmp_path / "d.xlsx", index=False)
    content, expected, error_count = path.read_bytes(), fr.lm(FORMULA, path).rss, 0
    for offset in range(0, len(content), 53):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        try:
            assert fr.lm(FORMULA, path).rss == expected
        except fr.DataError as error:
            assert "d.xlsx" in str(error)
            error_count += 1
    assert error_count > 50


def test_merged_cells_fill_their_range(table, tmp_path):
    table = table.sort_values("g")
    table.set_index(["g", "x"]).to_excel(path := tmp_path / "d.xlsx", startrow=2, startcol=1)
    book = openpyxl.load_workbook(path)
    for row, text in ((1, "Trial 7"), (len(table) + 5, "Source: simulated")):
        book.active.cell(row, 2, text)
        book.active.merge_cells(start_row=row, end_row=row, start_column=2, end_column=4)
    book.save(path)
    assert_same_fit(path, table, "y ~ .")


def test_leading_chart_sheet_is_skipped(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "d.xlsx") as book:
        chart = book.add_chart({"type": "line"})
        chart.add_series({"values": "=Data!$A$2:$A$3"})
        book.add_chartsheet().set_chart(chart)
        book.add_worksheet("Data").write_column(0, 0, ["y", 1, 3])
    assert_allclose(fr.lm("y ~ 1", path).coef, [2])


@pytest.mark.parametrize("pattern", ["", "*/*/*.parquet", "**/*.parquet", "*", "**"])
def test_hive_partition_keys_are_columns(d, tmp_path, read_mode, pattern):
    table = d[["y", "x"]].assign(g=d.g.replace("a", "a/b c"), year=2020 + d.event)
    table.to_parquet(root := tmp_path / "run=1" / "data", partition_cols=["g", "year"])
    (root / "_SUCCESS").touch()
    assert_same_fit(root / pattern, table, "y ~ .")


def test_directory_of_other_files_raises(write_text, tmp_path):
    write_text(ROWS)
    with pytest.raises(fr.DataError, match=r"\*\.csv"):
        fr.lm(FORMULA, tmp_path)


@pytest.mark.parametrize("index_name", ["z", None])
def test_stored_index_is_not_part_of_dot(d, tmp_path, read_mode, index_name):
    table = d[["y", "x"]].set_axis(pd.Index(d.z, name=None).rename(index_name))
    table.to_parquet(tmp_path / "d.parquet")
    for data in (tmp_path / "d.parquet", pa.Table.from_pandas(table)):
        assert fr.lm("y ~ .", data).terms == ["x"]
        assert index_name is None or fr.lm("y ~ z", data).rank == 2


def test_variable_labels_and_labelled_codes_appear_in_tables(table, tmp_path):
    table.assign(k=[1, 2, 9] * 40).to_stata(
        path := tmp_path / "d.dta",
        variable_labels={"x": "Body mass", "g": "Unused"},
        value_labels={"k": {9: "refused"}},
    )
    model = fr.lm("y ~ x + k", path)
    model.save(tmp_path / "m.json")
    for document in (fr.load(tmp_path / "m.json").summary(), model.anova(), fr.compare(model)):
        assert "x = Body mass" in str(document)
        assert "Unused" not in str(document)
    assert "9 = refused" in str(model.summary())


@pytest.mark.parametrize("suffix", [".dta", ".sav", ".rds"])
def test_statistical_file_is_read_through_file(suffix):
    table = fr.File(Path(__file__).parents[1] / "files" / f"survey{suffix}").read()
    assert table.select_dtypes("category").shape[1] > 0


@pytest.mark.parametrize(
    "footer", ["Total,200,420\nMean,2.5,5.25\n", ",200,420\n\nConfidential,,\n"]
)
def test_total_above_other_rows_raises(write_text, read_mode, footer):
    path = write_text(ROWS + footer)
    with pytest.raises(fr.DataError, match="skip_footer=2;"):
        fr.lm("y ~ x", path)
    assert_same_fit(fr.File(path, skip_footer=2), write_text(ROWS, "clean.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "y,x,from|to\n1,1,a|b\n3,2,c|d\n",
        "Report | 2024\ny,x,k\n1,1,a|b\n3,2,c|d\n",
        "y,x,k\n1,1,1;2;3;4;5\n3,2,1;2;3;4;5\n",
        "y;x;mass, kg\n1;1;1,5\n3;2;2,5\n",
    ],
)
def test_separator_inside_cells_is_not_chosen(write_text, text):
    assert_allclose(fr.lm("y ~ x", write_text(text)).coef, [-1, 2])


def test_merged_header_and_section_heading_add_no_observation(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "d.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:A2", "x")
        sheet.merge_range("B1:B2", "y")
        sheet.write_row(2, 0, [1, 1])
        sheet.write_row(4, 0, [2, 3])
        sheet.merge_range("A4:B4", 2024)
    model = fr.lm("y ~ x", path)
    assert_allclose(model.coef, [-1, 2])
    assert len(model.predict(path)) == 3


def test_glob_may_mix_formats(table, tmp_path, read_mode):
    table[:50].to_parquet(tmp_path / "1.parquet")
    table[50:].to_csv(tmp_path / "2.csv", index=False)
    assert_same_fit(tmp_path / "*", table)


def test_stray_quotes_in_file_without_numbers_raise(write_text):
    with pytest.raises(fr.DataError, match="a quote opens"):
        fr.File(write_text('g,y\na,yes\n"a,yes\nb,no\nb,yes\na",no\n')).read()
