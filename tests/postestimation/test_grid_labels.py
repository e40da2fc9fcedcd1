"""Reference grids and plots over relabeled columns, and over a file's numbers used as labels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import formreg as fr

ROW_COUNT = 120


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def data():
    generator = np.random.default_rng(5)
    # Sorted, so that the last blocks of a stream have only canonical numbers.
    dose = np.repeat(["0.50", "1.00", "2.5", "10"], ROW_COUNT // 4)
    return pd.DataFrame(
        {
            "y": generator.normal(size=ROW_COUNT),
            "x": generator.normal(size=ROW_COUNT),
            "dose": dose,
            "id": generator.choice(["007", "7", "12"], ROW_COUNT),
            "g": generator.choice(["a", "b", "B", "A"], ROW_COUNT),
            "h": generator.choice(["u", "v", None], ROW_COUNT),
        }
    )


@pytest.fixture
def path(data, tmp_path):
    data.rename(columns={"dose": "Dose"}).to_csv(tmp_path / "study.csv", index=False)
    return tmp_path / "study.csv"


@pytest.fixture(params=["memory", "streamed", "unpickled", "loaded"])
def fit_model(request, path):
    if request.param == "streamed":
        request.getfixturevalue("streamed")

    def fit_formula(formula):
        model = fr.lm(formula, path)
        if request.param == "unpickled":
            return pickle.loads(pickle.dumps(model))
        if request.param == "loaded":
            model.save(path.with_suffix(".json"))
            return fr.load(path.with_suffix(".json"), data=path)
        return model

    return fit_formula


def assert_same_lines(figure, expected_figure):
    for ax, expected_ax in zip(figure.axes, expected_figure.axes, strict=True):
        for line, expected in zip(ax.lines, expected_ax.lines, strict=True):
            assert_allclose(line.get_xydata(), expected.get_xydata(), atol=1e-9)


@pytest.mark.parametrize("kind", ["fit", "effects"])
@pytest.mark.parametrize(
    ("formula", "levels"),
    [
        ("y ~ x * tolower(g)", ["a", "b"]),
        ("y ~ x * addNA(h)", ["u", "v", "<NA>"]),
    ],
)
def test_plot_draws_relabeled_groups(data, kind, formula, levels):
    figure = fr.lm(formula, data).plot(kind)
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == levels
    cleaned = data.assign(g=data["g"].str.lower(), h=data["h"].fillna("w"))
    plain_formula = "y ~ x * g" if "tolower" in formula else "y ~ x * h"
    assert_same_lines(figure, fr.lm(plain_formula, cleaned).plot(kind))


def test_fit_plot_averages_over_relabeled_levels(data):
    data["g"] = data["g"].replace("A", "a")
    cleaned = data.assign(g=data["g"].str.lower(), h=data["h"].fillna("w"))
    model, expected = fr.lm("y ~ x + tolower(g) + addNA(h)", data), fr.lm("y ~ x + g + h", cleaned)
    for x in ("x", "g", "h"):
        assert_same_lines(model.plot("fit", x=x), expected.plot("fit", x=x))


@pytest.mark.parametrize(
    ("formula", "name", "levels"),
    [
        ("y ~ C(dose)", "dose", ["0.50", "1", "2.5", "10"]),
        ("y ~ dose + C(dose)", "dose", ["0.50", "1", "2.5", "10"]),
        ("y ~ C(dose) + I(dose > 2)", "dose", ["0.50", "1", "2.5", "10"]),
        ("y ~ C(dose, levels=c(10, 1, 0.5, 2.5))", "dose", ["10", "1", "0.50", "2.5"]),
        ("y ~ C(id)", "id", ["007", "7", "12"]),
        ("y ~ id + C(id)", "id", ["007", "7", "12"]),
        ("y ~ addNA(id) + log(id)", "id", ["007", "7", "12"]),
    ],
)
def test_means_of_file_labels_are_group_means(data, fit_model, formula, name, levels):
    model = fit_model(formula)
    expected = data["y"].groupby(data[name].replace("1.00", "1")).mean()[levels].to_numpy()
    table = model.means(name)
    assert table.index.tolist() == levels
    assert_allclose(table["estimate"], expected)
    assert_allclose(model.pairwise(name)["estimate"].iloc[0], expected[0] - expected[1])
    (ax,) = model.plot("effects").axes
    assert [text.get_text() for text in ax.get_xticklabels()] == levels
    assert_allclose(ax.lines[0].get_ydata(), expected)


@pytest.mark.parametrize("formula", ["y ~ x * C(dose)", "y ~ x * C(dose) + dose"])
def test_at_matches_number_to_its_spelling(data, fit_model, formula):
    model, rows = fit_model(formula), data[data["dose"] == "0.50"]
    for value in (0.5, np.float32(0.5), "0.50"):
        table = model.slopes("x", by="dose", at={"dose": value})
        assert table.index.tolist() == ["0.50"]
        assert_allclose(table["estimate"], np.polyfit(rows["x"], rows["y"], 1)[0])
    assert model.means("dose", at={"dose": [10, 1.0]}).index.tolist() == ["10", "1"]
    assert "4 levels: 0.50, 1, 2.5, 10" in str(fr.report(model))


def test_at_rejects_ambiguous_or_unknown_number(path):
    model = fr.lm("y ~ C(id)", path)
    with pytest.raises(fr.OptionError, match=r"matches the levels '007'.*'7'"):
        model.means("id", at={"id": 7})
    with pytest.raises(fr.OptionError, match="no level '8'"):
        model.means("id", at={"id": 8})
    assert model.means("id", at={"id": ["7", 12]}).index.tolist() == ["7", "12"]


def test_covariate_compared_with_text_uses_file_spelling(data, fit_model):
    model = fit_model("y ~ dose + I(dose == '0.50')")
    expected = fr.lm("y ~ dose + I(dose == 0.5)", data.astype({"dose": float}))
    at = {"dose": [0.5, 0.7, 1]}
    assert_allclose(
        model.means("dose", at=at)["estimate"], expected.means("dose", at=at)["estimate"]
    )


@pytest.mark.parametrize("formula", ["y ~ x * C(dose)", "y ~ x * C(dose) + log(dose)"])
@pytest.mark.parametrize("kind", ["fit", "effects", "added_variable", "diagnostics"])
def test_plots_of_file_labels_match_numeric_frame(data, path, formula, kind):
    model = pickle.loads(pickle.dumps(fr.lm(formula, path)))
    assert_same_lines(model.plot(kind), fr.lm(formula, data.astype({"dose": float})).plot(kind))


def test_nested_file_labels_have_equal_weights(data, fit_model, path):
    data["site"] = np.where(data["id"] == "7", "north", "south")
    data.to_csv(path, index=False)
    means = data["y"].groupby(data["id"]).mean()
    table = fit_model("y ~ site + C(id) + id").means("site")
    assert_allclose(table["estimate"], [means["7"], means[["007", "12"]].mean()])


def test_fit_rejects_two_spellings_of_one_column(path):
    with pytest.raises(fr.DataError, match="both dose and Dose"):
        fr.lm("y ~ dose + I(Dose^2)", path)
