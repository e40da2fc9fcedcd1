"""Columns that are used as labels keep their text, and numbers stored as text raise errors."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dateutil import tz
from numpy.testing import assert_allclose

import formreg as fr

IDENTIFIERS = ["001", "01", "1", "1.1", "1.10", "2", "10", str(2**60), str(2**60 + 1), str(2**70)]


@pytest.fixture
def labelled(d):
    return d.assign(id=np.resize(IDENTIFIERS[::-1], len(d)))[["id", "x", "y"]]


def save_table(table, path):
    writer = {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}
    writer[path.suffix](path, index=False)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_identifiers_keep_their_text_and_sort_by_value(labelled, tmp_path, read_mode, suffix):
    path = save_table(labelled, tmp_path / f"d{suffix}")
    model = fr.lm("y ~ 0 + C(id)", path)
    assert list(model.coef.index) == [f"C(id)[{text}]" for text in IDENTIFIERS]
    assert_allclose(model.coef, labelled.groupby("id").y.mean()[IDENTIFIERS])
    assert_allclose(model.predict(path), model.predict(labelled))
    for call in (
        lambda data: fr.lm("y ~ x", data, cluster="id").se,
        lambda data: fr.lm("y ~ x", data, subset="id != '01'").coef,
        lambda data: fr.lm("y ~ x", data, subset="id %in% ids", env={"ids": ["1", "1.10"]}).coef,
        lambda data: fr.ridge("y ~ x", data, folds="id").cv["error"],
        lambda data: fr.lm("y ~ interaction(id, x > 0)", data).rank,
    ):
        assert_allclose(call(path), call(labelled))


def test_decimal_labels_keep_their_text_in_update(write_text, read_mode):
    model = fr.lm("y ~ v", write_text("v,y\n" + "1.1,1\n1.10,2\n1.2,4\n" * 30))
    assert_allclose(model.update("~ 0 + C(v)").coef, [1, 2, 4])


def test_zero_suffix_is_dropped_in_every_file(write_text, tmp_path, read_mode):
    write_text("k,y\n1.0,1\n2.00,2\n", "1.csv")
    write_text("k,y\n1,3\n2,4\n3+,5\n", "2.csv")
    assert fr.lm("y ~ 0 + k", tmp_path / "*.csv").coef.to_dict() == pytest.approx(
        {"k[1]": 2, "k[2]": 3, "k[3+]": 5}
    )


def test_predict_matches_numbers_to_labels_unless_several_match(write_text):
    model = fr.lm("y ~ C(id)", write_text("id,y\n007,1\n01,2\n1,3\n0.50,4\n"))
    assert_allclose(model.predict({"id": [7, 0.5]}), [1, 4])
    assert_allclose(model.predict(write_text("id\n1\n", "new.csv")), [3])
    with pytest.raises(fr.DataError, match="matches the levels '01', '1'"):
        model.predict({"id": [1]})
    with pytest.raises(fr.DataError, match="has '7', which the model was not fitted to"):
        model.predict(write_text("id\n7\n", "new.csv"))


def test_levels_fitted_from_numbers_match_a_file_by_value(write_text):
    model = fr.lm("y ~ C(dose)", {"dose": [0.5, 1], "y": [1, 2]})
    assert_allclose(model.predict(write_text("dose\n1.00\n0.50\n")), [2, 1])


def test_numeric_levels_argument_matches_file_text(write_text):
    path = write_text("dose,y\n0.50,1\n1.50,3\n")
    assert_allclose(fr.lm("y ~ factor(dose, levels=c(1.5, 0.5))", path).coef, [3, -2])


def test_text_level_that_resembles_a_missing_marker_is_predicted(write_text):
    model = fr.lm("y ~ g", write_text("g,y\nn/a,1\nyes,3\n"))
    assert_allclose(model.predict(write_text("g\nn/a\n", "new.csv")), [1])


def test_long_integers_with_nulls_stay_exact_in_parquet(tmp_path):
    table = pa.table({"id": [2**60, 2**60 + 1, None], "y": [1.0, 2.0, 3.0]})
    pq.write_table(table, tmp_path / "d.parquet")
    assert_allclose(fr.lm("y ~ 0 + C(id)", tmp_path / "d.parquet").coef, [1, 2])


def test_labels_round_trip_through_pickle_and_json(labelled, tmp_path):
    model = fr.lm("y ~ x + C(id)", path := save_table(labelled, tmp_path / "d.csv"), cluster="id")
    model.save(tmp_path / "m.json")
    for restored in (pickle.loads(pickle.dumps(model)), fr.load(tmp_path / "m.json", data=path)):
        pd.testing.assert_frame_equal(restored.update().tidy(), model.tidy())
        assert_allclose(restored.means("id")["estimate"], model.means("id")["estimate"])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_unicode_forms_and_spaces_are_one_level_in_a_file(tmp_path, read_mode, suffix):
    table = pd.DataFrame({"g": ["café", "cafe\u0301", " café ", "tea"], "y": [1, 2, 3, 7]})
    model = fr.lm("y ~ 0 + g", save_table(table, tmp_path / f"d{suffix}"))
    assert model.coef.to_dict() == pytest.approx({"g[café]": 2, "g[tea]": 7})


@pytest.mark.parametrize(
    ("levels", "cause"),
    [
        (["1", "2", "3", "4", "5", "refused"], "'refused'.*na="),
        (["1,5", "2,5", "3,5", "?"], "na="),
        (["1", "2", "3", "a", "b", "c", "d", "e"], "'a'.*na="),
        (["08.01.2024", "15.01.2024", "22.01.2024", "pending"], "date_format="),
    ],
)
@pytest.mark.parametrize("is_file", [False, True])
def test_numbers_or_dates_mixed_with_words_raise(d, tmp_path, levels, cause, is_file):
    table = d.assign(k=np.resize(levels, len(d)))
    data = save_table(table, tmp_path / "d.csv") if is_file else table
    with pytest.raises(fr.DataError, match=rf"{cause}.*C\(k\)"):
        fr.lm("y ~ k", data)
    with pytest.raises(fr.DataError, match=r"C\(k\)"):
        fr.lm("y ~ x", data).add1("~ . + k")
    assert fr.lm("y ~ C(k)", data).rank == len(levels)
    assert fr.lm("y ~ x", data, cluster="k").rank == 2


@pytest.mark.parametrize(
    "levels",
    [
        ["0", "1", "2", "3+"],
        ["<5", "5", "6", "7", "10-19"],
        [*map(str, range(14)), "14 or more"],
        ["0", "1", "unknown"],
        ["10 mg", "20 mg", "40 mg"],
    ],
)
def test_numeric_ranges_and_short_scales_are_factors(d, levels):
    assert fr.lm("y ~ k", d.assign(k=np.resize(levels, len(d)))).rank == len(levels)


@pytest.mark.parametrize("zone", [tz.tzstr("EST5EDT"), tz.tzoffset(None, 3601)])
def test_unnamed_time_zone_raises_data_error(zone):
    times = [datetime.datetime(2024, 7, 1, hour, tzinfo=zone) for hour in range(4)]
    with pytest.raises(fr.DataError, match=r"'t' has the time zone.*tz_convert"):
        fr.lm("y ~ t", pd.DataFrame({"t": times, "y": range(4)}))


@pytest.mark.parametrize(
    "levels", [["1.0", "2.0", "beta"], ["1,5", "2,50", "3"], ["cafe\u0301", "a", "b"], [*"123"]]
)
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_quoted_text_matches_cells_as_they_were_written(d, tmp_path, read_mode, levels, suffix):
    table = d.assign(k=np.resize(levels, len(d)))
    path, env = save_table(table, tmp_path / f"d{suffix}"), {"levels": levels[::-1]}
    assert fr.lm("y ~ x", path, subset=f"k != '{levels[0]}'").nobs == 80
    formula = "y ~ factor(k, levels=levels)"
    assert_allclose(fr.lm(formula, path, env=env).coef, fr.lm(formula, table, env=env).coef)


def test_file_label_that_matches_two_fitted_levels_raises(tmp_path):
    table = pd.DataFrame({"k": ["1", "1.0", "x"], "y": [1, 2, 4]})
    with pytest.raises(fr.DataError, match=r"matches the levels '1', '1\.0'"):
        fr.lm("y ~ C(k)", table).predict(save_table(table, tmp_path / "d.parquet"))
