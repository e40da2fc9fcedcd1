import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import formreg as fr
from tests.contract.examples import EXAMPLES
from tests.datasets import simulate_dataset

PLOT_KINDS_BY_MODEL = {
    "clustered": (
        "diagnostics fit effects coefficients added_variable partial_residual residual_order "
        "correlations"
    ),
    "negative_binomial": "diagnostics fit added_variable partial_residual",
    "stepwise": "path",
    "subsets": "path",
    "lasso": "diagnostics coefficients path cv",
    "poisson_ridge": "path fit",
    "knn": "fit cv",
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize(
    ("model", "kind"),
    [(model, kind) for model, kinds in PLOT_KINDS_BY_MODEL.items() for kind in kinds.split()],
)
def test_every_plot_kind_has_data_in_every_panel(model, kind):
    figure = EXAMPLES[model].fit_model().plot(kind)
    figure.savefig(io.BytesIO(), dpi=30)
    assert all(ax.has_data() for ax in figure.axes)


def test_fit_curve_equals_prediction(d):
    model, (_, ax) = fr.glm("event ~ poly(x, 2)", d, "binomial"), pyplot.subplots()
    assert model.plot("fit", ax=ax) is ax.figure
    x, y = ax.lines[0].get_data()
    assert_allclose(y, model.predict({"x": x}))


def test_added_variable_slope_equals_coefficient(d):
    model = fr.lm("y ~ x + z + g", d.assign(z=d.z + d.x))
    x, y = model.plot("added_variable", x="z").axes[0].lines[0].get_data()
    assert np.polyfit(x, y, 1)[0] == pytest.approx(model.coef["z"])


def test_diagnostics_plot_of_large_data_labels_outlier():
    d = simulate_dataset(50_000)
    d.loc[31_415, "y"] += 20
    ax = fr.lm("y ~ x + z + g", d).plot().axes[0]
    assert "31415" in [text.get_text() for text in ax.texts]
    assert sum(len(line.get_xdata()) for line in ax.lines) < 1000


def test_plot_labels_escape_mathtext(d):
    d = d.rename(columns={"x": r"$\bad{$"}).replace({"a": "_first", "b": "$^$"})
    figure = fr.lm(r"y ~ `$\bad{$` * g", d).plot("effects")
    figure.savefig(io.BytesIO(), dpi=30)
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == [
        r"\$^\$",
        "_first",
        "c",
    ]


def test_unsupported_plot_kind_error_lists_supported_kinds(d):
    with pytest.raises(fr.OptionError, match=r"'diagnostics'.*not 'cv'"):
        fr.lm("y ~ x", d).plot("cv")


def test_fit_plot_adjusts_points_exactly_under_high_curvature(d):
    d["mass"] = np.exp(4 * d.x)
    model = fr.lm("y ~ log(mass) + z", d)
    plotted_values = model.plot("fit", x="mass").axes[0].lines[-1].get_ydata()
    assert_allclose(plotted_values, d.y - model.coef["z"] * (d.z - d.z.mean()))


@pytest.mark.parametrize("kind", ["fit", "effects"])
def test_duration_axis_is_in_days(d, kind):
    d["wait"] = pd.to_timedelta(d.w, "D")
    ax = fr.lm("y ~ wait", d).plot(kind).axes[0]
    assert ax.get_xlabel() == "wait (days)"
    assert ax.lines[0].get_xdata()[-1] == pytest.approx(d.w.max())


def test_effects_plot_equals_marginal_means_with_cut_factor(d):
    model = fr.lm("y ~ cut(x, c(-9, -1, -0.5, 9)) + g", d)
    plotted_values = model.plot("effects", x="g").axes[0].lines[0].get_ydata()
    assert_allclose(plotted_values, model.means("g")["estimate"])


def test_fit_plot_has_curves_when_x_is_missing_in_used_rows(d):
    d.loc[:20, "x"] = np.nan
    model = fr.lm("y ~ ifelse(is.na(x), 0, x) + is.na(x) + g", d)
    lines = model.plot("fit").axes[0].lines[:3]
    assert [np.isfinite(line.get_ydata()).any() for line in lines] == [True] * 3


def test_residual_order_plot_of_subset_uses_original_row_numbers(d):
    ax = fr.lm("y ~ x", d, subset="u > 0").plot("residual_order").axes[0]
    assert_allclose(ax.lines[0].get_xdata(), np.flatnonzero(d.u > 0) + 1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("diagnostics", {"x": "x"}, "does not accept x='x'"),
        ("added_variable", {"x": "x", "by": "g"}, "does not accept by='g'"),
        ("diagnostics", {"ax": []}, "one matplotlib Axes per panel.*4 panels"),
    ],
)
def test_plot_rejects_invalid_options(d, kind, options, message):
    with pytest.raises(fr.OptionError, match=message):
        fr.lm("y ~ x + g", d).plot(kind, **options)
