"""Reports and plots describe the comparisons of a column that is only compared, not its values."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose

import formreg as fr
from formreg.reporting.plots.canvas import FigureSpec

ROW_COUNT = 24


def create_data():
    generator = np.random.default_rng(3)
    index = np.arange(ROW_COUNT)
    return pd.DataFrame(
        {
            "y": generator.normal(size=ROW_COUNT),
            "x": generator.normal(size=ROW_COUNT),
            "g": np.array(["a", "b", "c"])[index % 3],
            "name": [f"SECRET-{i}" for i in index],
            "alias": [None if i % 4 == 0 else f"SECRET-{i}" for i in index],
            "other": [f"SECRET-{i - i % 2}" for i in index],
            "id": 77_100 + index,
            "code": np.where(index % 4 == 0, np.nan, 77_100 + index),
        }
    )


DATA = create_data()
ENV = {
    "target_name": "SECRET-5",
    "selected_names": ["SECRET-1", "SECRET-2", "SECRET-8", "SECRET-9"],
    "number": 77_105,
    "numbers": [77_101, 77_102, 77_109],
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def list_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def list_tick_labels(ax):
    return [text.get_text() for text in ax.get_xticklabels()]


def assert_no_identifiers(text):
    assert "secret" not in text.lower()
    assert "771" not in text.replace(",", "")


@pytest.fixture
def image_texts(monkeypatch):
    """The texts of every figure that is created during the test."""
    texts, create_figure = [], FigureSpec.create_figure

    def record_figure(self, *arguments):
        figure = create_figure(self, *arguments)
        texts.extend(list_texts(figure))
        return figure

    monkeypatch.setattr(FigureSpec, "create_figure", record_figure)
    return texts


@pytest.mark.parametrize(
    ("formula", "comparison"),
    [
        ("y ~ x + I(name == target_name)", "name == target_name"),
        ("y ~ x * I(name %in% selected_names)", "name %in% selected_names"),
        ("y ~ g + ifelse(name != target_name, x, 0)", "name != target_name"),
        ("y ~ x + is.na(alias)", "is.na(alias)"),
        ("y ~ x + is.na(code)", "is.na(code)"),
        ("y ~ x + I(name == other)", "name == other"),
        ("y ~ x + I(toupper(name) == target_name)", "toupper(name) == target_name"),
        (
            "y ~ x + I(name == target_name) + I(name %in% selected_names)",
            "name %in% selected_names",
        ),
        (
            "y ~ x + I(name == target_name | id %in% numbers)",
            "name == target_name | id %in% numbers",
        ),
        ("y ~ x + ifelse(id %in% numbers, 'in', 'out')", "id %in% numbers"),
        ("y ~ x + offset(2 * (id == number))", "id == number"),
        ("I(name %in% selected_names) ~ x", "name %in% selected_names"),
    ],
)
def test_report_and_plots_omit_compared_values(formula, comparison, image_texts):
    model = fr.lm(formula, DATA, env=ENV)
    text = str(fr.report(model))
    assert "Not shown" not in text
    assert any(
        line.startswith(comparison) and "2 levels: False, True" in line
        for line in text.splitlines()
    )
    model.plot("fit")
    assert_no_identifiers(" ".join([text, *image_texts]))


def test_html_and_word_omit_compared_and_subset_values(tmp_path):
    model = fr.lm("y ~ x + I(name %in% selected_names)", DATA, env=ENV, subset="id != number")
    document = fr.report(model, path=tmp_path / "report.docx")
    with zipfile.ZipFile(io.BytesIO((tmp_path / "report.docx").read_bytes())) as archive:
        word_text = archive.read("word/document.xml").decode()
    for text in (word_text, document.to_html()):
        assert "False, True" in text
        assert "SECRET-" not in text
        assert "77,1" not in text


def test_report_describes_column_that_has_another_use():
    text = str(fr.report(fr.lm("y ~ id + I(id == number) + g + I(g == 'a'):x", DATA, env=ENV)))
    assert "3 levels: a, b, c" in text
    assert "77100 to 77123" in text.replace(",", "")
    assert "False, True" not in text


def test_error_in_report_omits_compared_values():
    values = dict.fromkeys(DATA["id"], 1.0) | {77_105: 2.0}
    env = {"lookup": lambda ids: np.array([values[value] for value in ids])}
    text = str(fr.report(fr.lm("y ~ x + I(lookup(id) == 2)", DATA, env=env)))
    assert "Not shown: I(lookup(id) == 2) cannot be evaluated" in text
    assert_no_identifiers(text)


def test_report_omits_value_labels_of_compared_column(tmp_path):
    path = tmp_path / "study.dta"
    DATA[["y", "x", "id"]].to_stata(
        path, write_index=False, value_labels={"id": {77_101: "SECRET"}}
    )
    assert "SECRET" in str(fr.report(fr.lm("y ~ x + id", path)))
    assert_no_identifiers(str(fr.report(fr.lm("y ~ x + I(id == number)", path, env=ENV))))


def test_streamed_report_omits_compared_values(tmp_path, streamed, image_texts):
    DATA.to_csv(tmp_path / "study.csv", index=False)
    text = str(
        fr.report(fr.lm("y ~ x + I(name %in% selected_names)", tmp_path / "study.csv", env=ENV))
    )
    assert "2 levels: False, True" in text
    assert "name %in% selected_names" in image_texts
    assert_no_identifiers(" ".join([text, *image_texts]))


@settings(max_examples=8)
@given(
    st.sets(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=9), st.sampled_from(["name", "id"])
)
def test_comparison_panel_shows_group_means(rows, name):
    model = fr.lm(
        f"y ~ I({name} %in% selected)", DATA, env={"selected": DATA[name][list(rows)].tolist()}
    )
    (ax,) = model.plot("effects").axes
    assert list_tick_labels(ax) == ["False", "True"]
    assert_allclose(ax.lines[0].get_ydata(), DATA["y"].groupby(DATA.index.isin(rows)).mean())


def test_comparisons_of_one_column_form_one_axis():
    model = fr.lm("y ~ ifelse(g == 'a', 1, ifelse(g == 'b', 5, 2))", DATA)
    (ax,) = model.plot("effects").axes
    assert list_tick_labels(ax) == ["all False", "g == 'a'", "g == 'b'"]
    assert_allclose(ax.lines[0].get_ydata(), model.predict({"g": ["c", "a", "b"]}))


def test_fit_plot_groups_rows_by_comparison():
    model = fr.lm("y ~ x + I(name %in% selected_names)", DATA, env=ENV)
    (ax,) = model.plot("fit").axes
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["False", "True"]
    assert_allclose(ax.lines[3].get_ydata(), DATA["y"][DATA["name"].isin(ENV["selected_names"])])


def test_plot_accepts_comparison_or_column_as_axis():
    model = fr.lm("y ~ x + I(g == 'a')", DATA)
    for x in ("g=='a'", "I(g == 'a')"):
        assert list_tick_labels(model.plot("fit", x=x).axes[0]) == ["False", "True"]
    assert list_tick_labels(model.plot("effects", x="g").axes[0]) == ["a", "b", "c"]
    with pytest.raises(fr.OptionError, match="different variables"):
        model.plot("effects", x="g", by="g == 'a'")


def test_means_weight_raw_levels_and_note_the_comparison():
    model = fr.lm("y ~ g + I(name %in% selected_names) + I(id == number)", DATA, env=ENV)
    table, coefficients = model.means("g"), model.coef.to_numpy()
    expected = coefficients[0] + coefficients[3] * len(ENV["selected_names"]) / ROW_COUNT
    assert_allclose(table["estimate"].iloc[0], expected)
    assert "Held at: id == number is False." in str(table)
    assert_allclose(model.plot("effects", x="g").axes[0].lines[0].get_ydata(), table["estimate"])
