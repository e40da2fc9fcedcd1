"""The coding of a categorical response, and the errors for one that cannot be fitted."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import simulate_categorical_dataset

LABELS = ["low", "medium", "high", "extreme"]
parametrize_functions = pytest.mark.parametrize("function", [fr.polr, fr.multinom])


@pytest.fixture
def data():
    data = simulate_categorical_dataset()
    text = np.array(LABELS)[data.grade - 1]
    return data.assign(text=text, declared=pd.Categorical(text, LABELS, ordered=True))


@pytest.mark.parametrize(
    "response",
    [
        "declared",
        "ordered(text, levels=c('low', 'medium', 'high', 'extreme'))",
        "cut(grade, c(0, 1, 2, 3, 4))",
        "factor(grade)",
        "I(grade**3 / 2 - 10)",
    ],
)
def test_polr_depends_only_on_the_order_of_the_levels(data, response):
    model, expected = fr.polr(f"{response} ~ x + g", data), fr.polr("grade ~ x + g", data)
    assert_allclose(model.fitted, expected.fitted, rtol=1e-10)
    assert_allclose(pickle.loads(pickle.dumps(model)).update().coef, expected.coef, rtol=1e-10)


@pytest.mark.parametrize(
    "response", ["text", "ordered(text)", "factor(text)", "unordered", "digits"]
)
def test_polr_refuses_a_response_without_a_declared_order(data, response):
    data = data.assign(unordered=data.text.astype("category"), digits=data.grade.astype(str))
    with pytest.raises(fr.DataError, match=r"no declared order.*ordered\(y, levels="):
        fr.polr(f"{response} ~ x", data)


@pytest.mark.parametrize("suffix", ["parquet", "dta"])
def test_polr_reads_the_order_of_a_file_column(data, suffix, tmp_path):
    path, table = tmp_path / f"data.{suffix}", data[["declared", "x"]]
    (table.to_parquet if suffix == "parquet" else table.to_stata)(path)
    model = fr.polr("declared ~ x", path)
    assert model.thresholds.index.tolist() == ["low|medium", "medium|high", "high|extreme"]
    assert_allclose(model.coef, fr.polr("grade ~ x", data).coef)


def test_multinom_sorts_numbers_by_value_and_keeps_their_type(data, tmp_path):
    data["code"] = data.grade.map({1: 10.0, 2: 9.0, 3: -1.0, 4: 100.0}).mask(data.index == 0)
    fr.multinom("code ~ x", data).save(tmp_path / "model.json")
    model = fr.load(tmp_path / "model.json")
    assert model.levels == model.predict(data).columns.tolist() == [-1, 9, 10, 100]
    assert model.coef.index.tolist()[:3] == [(9, "Intercept"), (9, "x"), (10, "Intercept")]
    assert (
        model.predict(data, scale="class").tolist() == model.predict(data).idxmax(axis=1).tolist()
    )


def test_multinom_probabilities_do_not_depend_on_the_baseline(data):
    model = fr.multinom("choice ~ x + g", data)
    releveled = fr.multinom("relevel(choice, ref='train') ~ x + g", data)
    assert releveled.levels == ["train", "bus", "car"]
    assert_allclose(releveled.fitted[model.levels], model.fitted, rtol=1e-10)
    assert_allclose(releveled.coef["bus"], -model.coef["train"], rtol=1e-10)


@parametrize_functions
def test_declared_level_without_rows_is_named(data, function):
    options = {"subset": "grade != 2"}
    with pytest.raises(fr.DataError, match="no rows with the level 'medium'"):
        function("declared ~ x", data, **options)
    with pytest.raises(fr.DataError, match="no rows with the level 'medium'"):
        function("declared ~ x", data, weights="grade != 2")
    assert function("ordered(declared) ~ x", data, **options).levels == ["low", "high", "extreme"]


@parametrize_functions
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("I(0 * grade) ~ x", "only the level '0'"),
        ("cbind(grade, count) ~ x", "cbind"),
        ("y ~ x", "600 distinct values"),
    ],
)
def test_invalid_response_is_refused(function, formula, message):
    with pytest.raises((fr.DataError, fr.FormulaError), match=message):
        function(formula, simulate_categorical_dataset(600))


def test_dates_are_levels_only_if_declared(data):
    data["date"] = pd.to_datetime(data.grade, unit="D")
    with pytest.raises(fr.DataError, match=r"is dates.*ordered\(date\)"):
        fr.polr("date ~ x", data)
    assert fr.polr("ordered(date) ~ x", data).levels[0] == "1970-01-02"


def test_invalid_options_are_refused(data):
    with pytest.raises(fr.OptionError, match=r"link must be one of .* not 'log'"):
        fr.polr("grade ~ x", data, link="log")
    with pytest.raises(fr.FormulaError, match="polr requires an intercept"):
        fr.polr("grade ~ 0 + g", data)
    with pytest.raises(fr.FormulaError, match="offset in multinom requires a response with 2"):
        fr.multinom("choice ~ x + offset(z)", data)
