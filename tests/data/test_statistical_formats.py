"""Stata, SPSS, SAS and R files. tests/r/generate_statistical_files.R writes the fixtures."""

import shutil
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formreg as fr
from formreg.data.readers.statistical_formats import STATISTICAL_SUFFIXES, read_statistical_file
from formreg.errors import MissingExtraError

pytestmark = pytest.mark.filterwarnings("error")

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files"
DATES = [date(2024, 2, 29), None, date(1959, 12, 31), date(1970, 1, 1)]


def read_fixture(name, encoding=None):
    return read_statistical_file(FIXTURE_DIRECTORY / name, encoding)


def get_levels(table, name):
    return table[name].chunk(0).dictionary.to_pylist()


def build_datetimes(start):
    return [start, None, start + timedelta(seconds=0.25), start + timedelta(minutes=1)]


@pytest.mark.parametrize("suffix", [".dta", ".sav", ".zsav", ".sas7bdat", ".xpt", ".rds"])
def test_haven_file_keeps_values_and_variable_label(suffix):
    table, is_rds = read_fixture(f"survey{suffix}"), suffix == ".rds"
    assert table["age"].to_pylist() == [31, 8, 9, 45]
    assert table["text"].to_pylist() == ["Zoë", "" if is_rds else None, "NA", "b"]
    assert table["date"].to_pylist() == DATES
    start = datetime(2024, 7, 1, 12, tzinfo=UTC if is_rds else None)
    assert table["datetime"].to_pylist() == build_datetimes(start)
    assert table["answer"].is_null().to_pylist() == [False, True, False, True]
    assert table.field("dose").metadata == {b"label": b"Dose group"}
    assert table.field("text").metadata is None


@pytest.mark.parametrize("suffix", [".dta", ".sav", ".zsav", ".rds"])
def test_value_labels_become_levels_only_if_every_observed_value_has_one(suffix):
    table = read_fixture(f"survey{suffix}")
    assert table["dose"].to_pylist() == ["high", "low", None, "none"]
    assert get_levels(table, "dose") == ["none", "low", "high"]
    assert table["repeated"].to_pylist() == ["other (1)", "main", "other (3)", "other (1)"]
    assert get_levels(table, "answer") == ["yes", "no"]
    assert table.field("age").metadata == {b"value_labels": b"8 = unknown, 9 = refused"}


@pytest.mark.parametrize("suffix", [".sav", ".rds"])
def test_labelled_text_applies_declared_missing_values(suffix):
    assert read_fixture(f"survey{suffix}")["region"].to_pylist() == ["south", None, *["north"] * 2]


@pytest.mark.parametrize("suffix", [".sav", ".sas7bdat", ".xpt", ".rds"])
def test_time_does_not_wrap_at_24_hours(suffix):
    expected = [timedelta(minutes=1), None, timedelta(hours=25), timedelta(0)]
    assert read_fixture(f"survey{suffix}")["time"].to_pylist() == expected


@pytest.mark.parametrize(
    ("catalog_name", "expected"),
    [
        ("study.sas7bcat", ["high", "low", None, "none"]),
        ("FORMATS.SAS7BCAT", ["high", "low", None, "none"]),
        ("unrelated.sas7bcat", [10, 2, None, 1]),
    ],
)
def test_sas_reads_labels_from_sibling_catalog(tmp_path, catalog_name, expected):
    shutil.copy(FIXTURE_DIRECTORY / "survey.sas7bdat", tmp_path / "Study.SAS7BDAT")
    shutil.copy(FIXTURE_DIRECTORY / "survey.sas7bcat", tmp_path / catalog_name)
    assert read_statistical_file(tmp_path / "Study.SAS7BDAT", None)["dose"].to_pylist() == expected


def test_spss_portable_file_keeps_values_and_variable_label(tmp_path):
    frame = pd.DataFrame({"X": [1.5, np.nan], "G": [2.0, 1.0], "T": ["", "a"]})
    pyreadstat.write_por(frame, tmp_path / "data.por", column_labels=["Length", None, None])
    table = read_statistical_file(tmp_path / "data.por", None)
    assert table.to_pydict() == {"X": [1.5, None], "G": [2, 1], "T": [None, "a"]}
    assert table.field("X").metadata == {b"label": b"Length"}


@pytest.mark.parametrize(
    ("display_format", "stored", "expected"),
    [
        ("%tdDDmonCCYY", 366, date(1961, 1, 1)),
        ("%-td", -1, date(1959, 12, 31)),
        ("%td", 1.5, datetime(1960, 1, 2, 12)),
        ("%tcCCYY-NN-DD_HH:MM", 2_035_454_400_123, datetime(2024, 7, 1, 12, 0, 0, 123_000)),
        ("%ty", 2024, 2024),
    ],
)
def test_stata_display_format_sets_temporal_type(tmp_path, display_format, stored, expected):
    path = tmp_path / "data.dta"
    frame = pd.DataFrame({"x": [float(stored)]})
    pyreadstat.write_dta(frame, path, variable_format={"x": display_format})
    assert read_statistical_file(path, None)["x"].to_pylist() == [expected]


@pytest.mark.parametrize("variant", ["gzip", "bzip2", "xz", "zstd", "uncompressed", "version2"])
def test_rds_converts_each_r_type(variant):
    table = read_fixture(f"types_{variant}.rds")
    assert table.to_pydict() == {
        "sequence": [1, 2, 3, 4],
        "double": [1.5, None, None, -np.inf],
        "integer": [7, None, -1, 0],
        "logical": [True, None, False, True],
        "text": ["NA", None, "", "Zoë"],
        "latin1": ["é", "a", "b", "c"],
        "factor": ["low", None, "high", "NA"],
        "ordered": ["b", "a", "b", None],
        "na_level": ["a", "NA", "a", "a"],
        "empty_factor": [None] * 4,
        "date": DATES,
        "datetime": build_datetimes(datetime(2024, 7, 1, 10, tzinfo=UTC)),
        "difftime": [timedelta(hours=1.5), None, timedelta(hours=-2), timedelta(hours=36)],
        "integer64": [2**53 + 1, None, -1, 0],
        "integer_text": ["100000", None, "-3", "0"],
        "double_text": ["0.3", None, "1e+05", "NaN"],
        "sorted": [1, 2, 3, 4],
        "scaled": [-3, -1, 1, 3],
        "named": [1, 2, 3, 4],
        **{name: [[]] * 4 for name in ("list", "matrix", "nested", "complex")},
    }
    assert get_levels(table, "factor") == ["low", "unused", "high", "NA"]
    assert get_levels(table, "ordered") == ["b", "a"]
    assert table["ordered"].type.ordered and not table["factor"].type.ordered
    assert table["datetime"].type.tz == "Europe/Paris"


def test_unsupported_r_column_raises_only_when_used():
    table = read_fixture("types_gzip.rds")
    np.testing.assert_allclose(fr.lm("scaled ~ sequence", table).coef, [-5, 2])
    with pytest.raises(fr.DataError, match="matrix"):
        fr.lm("scaled ~ .", table.select(["scaled", "sequence", "matrix"]))


def test_rds_reads_data_table():
    expected = {"x": [1, 2], "date": DATES[:2], "time": [timedelta(hours=1), None]}
    assert read_fixture("data_table.rds").to_pydict() == expected


def test_rds_without_data_frame_raises():
    with pytest.raises(fr.DataError, match="not a data frame"):
        read_fixture("list.rds")


def test_encoding_decodes_unmarked_r_text():
    with pytest.raises(fr.DataError, match="encoding="):
        read_fixture("cp1252.rds")
    assert read_fixture("cp1252.rds", "cp1252")["text"].to_pylist() == ["café"]


def test_encoding_accepts_python_codec_name(tmp_path):
    path = tmp_path / "data.dta"
    pd.DataFrame({"text": ["¤"]}).to_stata(path, version=114)
    assert read_statistical_file(path, None)["text"].to_pylist() == ["¤"]
    assert read_statistical_file(path, "latin9")["text"].to_pylist() == ["€"]


@pytest.mark.parametrize("suffix", STATISTICAL_SUFFIXES)
@pytest.mark.parametrize("content", [b"", b"y,x\n1,2\n" * 200], ids=["empty", "csv"])
def test_file_of_another_format_raises(tmp_path, suffix, content):
    path = tmp_path / f"data{suffix}"
    path.write_bytes(content)
    with pytest.raises(fr.DataError, match=f"not a supported {suffix} file"):
        read_statistical_file(path, None)


@pytest.mark.parametrize(
    "name",
    [
        *(f"survey{suffix}" for suffix in (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")),
        *(f"types_{variant}.rds" for variant in ("gzip", "xz", "zstd", "uncompressed")),
    ],
)
@pytest.mark.parametrize("removed_bytes", [30, 80, 333])
def test_truncated_file_raises(tmp_path, name, removed_bytes):
    (tmp_path / name).write_bytes((FIXTURE_DIRECTORY / name).read_bytes()[:-removed_bytes])
    with pytest.raises(fr.DataError, match="truncated"):
        read_statistical_file(tmp_path / name, None)


@pytest.mark.parametrize("version", [114, 117, 118])
def test_stata_file_truncated_in_value_labels_raises(tmp_path, version):
    path = tmp_path / "data.dta"
    pd.DataFrame({"group": pd.Categorical(["a", "b"])}).to_stata(path, version=version)
    content = path.read_bytes()
    for removed_bytes in range(1, 60):
        path.write_bytes(content[:-removed_bytes])
        with pytest.raises(fr.DataError, match="truncated"):
            read_statistical_file(path, None)


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(MissingExtraError, match="stats"):
        read_fixture("survey.dta")


@given(
    rows=st.lists(
        st.tuples(
            st.none() | st.floats(-1e300, 1e300),
            st.integers(-(10**9), 10**9),
            st.sampled_from([None, "a", "b", "é"]),
            st.none() | st.dates(date(1800, 1, 1), date(2200, 1, 1)),
        ),
        max_size=8,
    ),
    levels=st.permutations(["a", "b", "é"]),
    version=st.sampled_from([114, 117, 118, 119]),
    byte_order=st.sampled_from(["<", ">"]),
)
def test_pandas_stata_file_round_trips(tmp_path, rows, levels, version, byte_order):
    numbers, integers, groups, dates = map(list, zip((0.5, 1, "a", DATES[0]), *rows, strict=True))
    frame = pd.DataFrame(
        {
            "number": np.array(numbers, float),
            "integer": integers,
            "group": pd.Categorical(groups, levels),
            "text": [group or "" for group in groups],
            "day": pd.to_datetime(dates),
        }
    )
    path = tmp_path / "data.dta"
    options = {"version": version, "byteorder": byte_order, "write_index": False}
    frame.to_stata(path, convert_dates={"day": "td"}, **options)
    table = read_statistical_file(path, None)
    assert list(table.to_pydict().values()) == [numbers, integers, groups, groups, dates]
    assert get_levels(table, "group") == levels
    assert table["integer"].type == pa.int64()
