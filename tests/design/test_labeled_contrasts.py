"""Contrasts and scores given as pandas objects."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import formreg as fr

CODING = pd.DataFrame({"trend": [-1, 0, 1], "bend": [1, -2, 1]}, index=["a", "b", "c"])
SCORES = pd.Series({"a": 1.0, "b": 2.0, "c": 7.0})
DATA = pd.DataFrame({"g": list("cabcab"), "y": [9.0, 1, 3, 8, 2, 5]})


@given(st.permutations(["a", "b", "c"]), st.permutations(["a", "b", "c"]))
def test_contrast_table_is_matched_by_label(row_order, level_order):
    data = DATA.assign(g=pd.Categorical(DATA.g, level_order))
    matrix = fr.model_matrix("C(g, coding)", data, env={"coding": CODING.loc[row_order]})
    assert list(matrix)[1:] == ["C(g, coding)[trend]", "C(g, coding)[bend]"]
    assert_allclose(matrix.iloc[:, 1:], CODING.loc[DATA.g])


@pytest.mark.parametrize("row_count", [3, 6])
@pytest.mark.parametrize(
    ("coding", "positional"),
    [
        ("table", "cbind(c(-1, 0, 1), c(1, -2, 1))"),
        ("trend", "c(-1, 0, 1)"),
        ("-trend / 2", "c(0.5, 0, -0.5)"),
        ("cbind(trend, bend)", "cbind(c(-1, 0, 1), c(1, -2, 1))"),
        ("contr.poly(scores=scores)", "contr.poly(scores=c(1, 2, 7))"),
        ("Poly(log(scores))", "Poly(log(c(1, 2, 7)))"),
    ],
)
def test_contrast_labels_are_preserved_by_refit_and_serialization(
    tmp_path, row_count, coding, positional
):
    env = {
        "table": CODING.iloc[[2, 0, 1]],
        "trend": CODING.trend.iloc[[1, 2, 0]],
        "bend": CODING.bend.iloc[[1, 0, 2]],
        "scores": SCORES.iloc[[2, 0, 1]],
    }
    data = DATA.head(row_count)
    model = fr.lm(f"y ~ C(g, {coding})", data, env=env)
    expected = fr.lm(f"y ~ C(g, {positional})", data)
    path = tmp_path / "model.json"
    model.save(path)
    fr.load(path).save(path)
    for restored in (
        model,
        fr.load(path),
        fr.load(path).update(data=data),
        fr.load(path, data).update(),
        pickle.loads(pickle.dumps(model)).update(),
        pickle.loads(pickle.dumps(fr.load(path))).update(data=data),
        fr.lm(model.formula, dd.from_pandas(data, 2), env=env),
    ):
        assert list(restored.coef.index) == list(model.coef.index)
        assert_allclose(restored.coef, expected.coef)
        assert_allclose(restored.predict(DATA.tail(3)), expected.predict(DATA.tail(3)))


@pytest.mark.parametrize("index", [list("abd"), list("aab"), [1, 2, 3]])
def test_mismatched_labels_are_rejected(index):
    with pytest.raises(fr.DataError, match="levels in the rows used are 'a', 'b', 'c'"):
        fr.lm("y ~ C(g, coding)", DATA, env={"coding": CODING.set_axis(index)})


@pytest.mark.parametrize("levels", [["c", "a", "b"], [1, 2, 3], [0, 1, 2]])
def test_default_index_is_positional(levels):
    data = {"g": pd.Categorical(levels, levels)}
    matrix = fr.model_matrix("C(g, coding)", data, env={"coding": CODING.reset_index(drop=True)})
    assert_allclose(matrix.iloc[:, 1:], CODING)


def test_default_index_is_rejected_when_ambiguous():
    data, coding = {"g": pd.Categorical([0, 1, 2], [2, 0, 1])}, CODING.reset_index(drop=True)
    with pytest.raises(fr.DataError, match="ambiguous"):
        fr.model_matrix("C(g, coding)", data, env={"coding": coding})
    matrix = fr.model_matrix("C(g, coding)", data, env={"coding": coding.rename(index=str)})
    assert_allclose(matrix.iloc[:, 1:], CODING)


def test_cbind_keywords_name_coefficients():
    names = fr.lm("y ~ C(g, cbind(trend = c(-1, 0, 1)))", DATA).coef.index
    assert [name.rpartition(")")[2] for name in names[1:]] == ["[trend]", "[2]"]


def test_duplicate_column_names_are_rejected():
    with pytest.raises(fr.DataError, match="duplicate column names"):
        fr.lm("y ~ C(g, coding)", DATA, env={"coding": CODING.set_axis(["k", "k"], axis=1)})


def test_misaligned_series_is_rejected_as_column():
    extra = pd.Series(np.arange(6.0), index=list("uvwxyz"))
    with pytest.raises(fr.DataError, match="aligned by index"):
        fr.lm("y ~ log(extra)", DATA, env={"extra": extra})


def test_save_omits_index_of_other_series(tmp_path):
    env = {"chosen": pd.Series({"private label": "a"})}
    fr.lm("y ~ I(g %in% chosen)", DATA, env=env).save(tmp_path / "model.json")
    assert "private label" not in (tmp_path / "model.json").read_text()
