"""The names of variables and models in titles, axes and notes."""

import re

import docx
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.formula.terms import Variable
from tests.datasets import simulate_categorical_dataset


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ordered(y, levels=c('b', 'a'))", "y"),
        ("relevel(factor(`my y`), ref=2)", "my y"),
        ("factor(levels=codes, x=y)", "factor(levels=codes, x=y)"),
        ("factor(y > 1)", "factor(y > 1)"),
        ("log(y)", "log(y)"),
    ],
)
def test_short_name_omits_only_the_declaration_of_a_factor(text, expected):
    assert Variable.parse_text(text).short_name == expected


def test_declared_response_has_the_name_of_its_column():
    model = fr.polr("ordered(grade, levels=c(1, 2, 3, 4)) ~ x", simulate_categorical_dataset())
    assert model.plot("effects").axes[0].get_ylabel() == "P(grade = 1)"
    assert model.marginal_effects().heading == "Average marginal effects on P(grade = outcome)"
    assert "Response: grade." in model.table().notes
    report = fr.report(model)
    assert report.title == "Regression of grade"
    assert "logit(P(grade ≤ 1))" in str(report)


def test_compare_has_one_legend_of_variable_labels(d, tmp_path):
    path = tmp_path / "labelled.dta"
    d[["y", "x", "z"]].to_stata(path, variable_labels={"x": "Dose", "z": "Age"})
    notes = fr.compare(fr.lm("y ~ x", path), fr.lm("y ~ x + z", path)).notes
    assert [n for n in notes if n.startswith("Variable")] == ["Variable labels: x = Dose; z = Age."]


def test_compare_names_estimators_only_if_they_differ(d):
    linear, robust = fr.lm("y ~ x", d), fr.rlm("y ~ x", d)
    assert re.search(r"Estimator +lm +rlm\n", str(fr.compare(linear, robust)))
    assert "Estimator" not in str(fr.compare(linear, linear.update(". ~ . + z")))


def test_compare_prints_a_shared_note_once(d):
    models = [fr.lm(f"y ~ {term} + offset(u)", d) for term in ("x", "z")]
    assert "(1), (2): With offset(u)." in fr.compare(*models).notes


def test_journal_notation_has_within_r2(d):
    assert "within R²:" in fr.lm("y ~ x | g", d).summary().to_html()


@pytest.mark.parametrize("kind", ["diagnostics", "residual_order"])
def test_gls_plots_show_normalized_residuals(d, kind):
    model = fr.gls("y ~ x", d, correlation="ar1", variance_by="g")
    ax = model.plot(kind).axes[0]
    assert ax.get_ylabel() == "Normalised residuals"
    points = next(line for line in ax.lines if line.get_linestyle() == "None")
    assert_allclose(points.get_ydata(), model.normalized_residuals)


def test_word_table_is_kept_with_its_notes_but_not_with_the_next_table(d, tmp_path):
    fr.report(fr.lm("y ~ x + g", d), path=tmp_path / "report.docx")
    variables, _, coefficients, *_ = docx.Document(tmp_path / "report.docx").tables
    for table, expected in ((variables, False), (coefficients, True)):
        last_paragraph = table.rows[-1].cells[0].paragraphs[0]
        assert bool(last_paragraph.paragraph_format.keep_with_next) == expected


def test_report_lists_the_models_that_share_their_rows(d):
    report = fr.report(*(fr.lm("y ~ 1", d) for _ in range(3)), names=["A", "B", "C"])
    assert "A, B and C use all 120 rows." in str(report)
