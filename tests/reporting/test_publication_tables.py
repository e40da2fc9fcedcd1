import csv
import re

import docx
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import formreg as fr
from tests.reporting.test_documents import ParsedHtml

MARKUP = r"<b>50%</b> \input{x} & $y_1$ -1"


@pytest.fixture
def model(d):
    return fr.lm("y ~ x * g + log(w)", d, vcov="HC3")


def get_row_labels(table):
    return re.findall(r'<th scope="row"[^>]*>([^<]+)<', table.to_html())


def test_compare_statistics_equal_those_of_tidy(model):
    expected = model.tidy(0.9).loc["x"]
    intervals = fr.compare(model, statistic="ci", level=0.9)["(1)"]
    assert_allclose(intervals[["x (lower)", "x (upper)"]], expected[["lower", "upper"]])
    assert fr.compare(model, statistic="p")["(1)"]["x (p)"] == expected["p_value"]


def test_model_table_has_odds_ratios_of_tidy(d, tmp_path):
    model = fr.glm("event ~ x + g", d, "binomial")
    table, columns = model.table(exponentiate=True), ["estimate", "lower", "upper", "p_value"]
    expected = model.tidy(exponentiate=True)[columns]
    assert_allclose(table.to_frame()[columns], expected)
    assert "Odds ratio" in str(table)
    assert "Reference level: g = a." in table.notes
    table.save(tmp_path / "t.csv")
    rows = list(csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    assert_allclose(np.array(rows)[1:, 1:].astype(float), expected)


def test_ratio_is_not_rounded_to_zero(d):
    text = str(fr.glm("event ~ I(x / 10000)", d, "binomial").table(exponentiate=True))
    assert not re.search(r"\b0\.000\b", text)


def test_model_without_standard_errors_has_only_estimates(d):
    assert fr.ridge("y ~ x + z", d, penalty=0.1).table().columns == ["estimate"]
    with pytest.raises(fr.OptionError, match="table is not defined"):
        fr.knn("y ~ x", d, k=3).table()


def test_keep_orders_terms_and_omit_removes_them(model):
    assert model.table(keep=["g:x", "w"]).index.tolist() == ["x:g[T.b]", "x:g[T.c]", "log(w)"]
    assert model.table(omit=["Intercept", "g", "x:g"]).index.tolist() == ["x", "log(w)"]
    assert len(model.table(keep=[])) == 0


def test_labels_apply_to_levels_interactions_and_expressions(d):
    d = d.assign(g=d["g"].map({"a": "a", "b": "b]:c", "c": "T.c"}))
    model = fr.lm("y ~ C(g, contr.treatment(base='a')) * x + log(w)", d)
    labels = get_row_labels(model.table(labels={"g": "Group", "x": "Dose", "w": "Weight"}))
    assert {"Group: b]:c", "Group: T.c × Dose", "log(Weight)"} <= set(labels)


def test_mixed_model_footer_has_labelled_groups(d):
    model = fr.lmer("y ~ x + (1 | g)", d)
    for table in model.table(labels={"g": "Site"}), fr.compare(model, labels={"g": "Site"}):
        assert {"Groups: Site", "SD (Intercept | Site)"} <= set(get_row_labels(table))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["unknown"]}, "keep: no model has the term 'unknown'"),
        ({"omit": "unknown"}, "omit: no model has the term 'unknown'"),
        ({"labels": {"unknown": "A"}}, "labels: no model has the column 'unknown'"),
        ({"labels": ["A"]}, "labels must map"),
        ({"keep": [1]}, "keep must be"),
        ({"stars": {"*": 0.05}}, "stars must be"),
        ({"statistic": "t"}, "statistic must be"),
        ({"caption": 1}, "caption must be"),
    ],
)
def test_invalid_option_is_named(model, options, message):
    with pytest.raises(fr.OptionError, match=message):
        fr.compare(model, **options)


def test_custom_stars_use_smallest_threshold_that_applies(d):
    model = fr.lm("y ~ x", d)
    p_value = model.tidy()["p_value"]["x"]
    stars = {1.0: "a", p_value * 1.01: "b", p_value * 0.99: "c"}
    assert re.findall("<sup>(.)", fr.compare(model, keep="x", stars=stars).to_html()) == ["b"]


def test_user_text_is_not_interpreted(model, tmp_path):
    table = fr.compare(model, labels={"x": MARKUP}, stars={1: MARKUP}, caption=MARKUP, label=MARKUP)
    page = ParsedHtml(table.to_html())
    assert page.tags.count("b") == 1
    assert page.texts.count(MARKUP) >= 3
    latex = table.to_latex()
    assert r"\input" not in latex
    assert not re.search(r"(?<!\\)%", latex.partition("\n")[2])
    table.save(tmp_path / "t.docx")
    saved = docx.Document(tmp_path / "t.docx")
    assert saved.paragraphs[0].text == MARKUP
    assert MARKUP in [cell.text for cell in saved.tables[0].columns[0].cells]


def test_documents_use_journal_notation_and_console_does_not(d, tmp_path):
    model = fr.lm("I(y / 10 - 5 * x) ~ x + g", d)
    for document in model.anova(type=2), model.summary(), model.f_test, model.table():
        assert "e-16" in str(document)
        html = document.to_html()
        assert "&lt; 0.001" in html
        assert not re.search(r"e-\d|Pr\(|Signif|R-squared|>-\d", html)
    assert "Partial η²" in model.anova(type=2).to_html()
    assert r"$\eta$\textsuperscript{2}" in model.anova(type=2).to_latex()
    model.table().save(tmp_path / "t.docx")
    number, stars = docx.Document(tmp_path / "t.docx").tables[0].cell(2, 1).paragraphs[0].runs
    assert number.text.startswith("−")
    assert (stars.text, stars.font.superscript) == ("***", True)


def test_padding_aligns_decimal_points(model):
    cells = re.findall(
        r'<td[^>]*?(?: data-left="([^"]*)")?(?: data-right="([^"]*)")?>([(−]?\d+)([^<]*)',
        fr.compare(model).to_html(),
    )
    shapes = {
        tuple("".join(sorted(re.sub(r"\d", "0", side))) for side in (left + head, tail + right))
        for left, right, head, tail in cells
    }
    assert len(cells) > 10
    assert len(shapes) == 1


def test_wide_latex_table_is_split_with_one_caption(model):
    latex = fr.compare(*[model] * 9, caption="Results", label="tab:a_b").to_latex()
    assert latex.count(r"\begin{tabular}") > 1
    assert latex.count(r"\caption{Results}") == latex.count(r"\label{tab:a_b}") == 1
    assert all(latex.count(f"& ({number})") == 1 for number in range(1, 10))


def test_report_has_odds_ratios_level_counts_and_included_items(d, tmp_path):
    figure = Figure()
    figure.add_subplot().set_title("ROC curve")
    model = fr.glm("event ~ x + g", d, "binomial", subset="g != 'c'")
    html = fr.report(model, include=[fr.describe(d, "z", caption="Sample"), figure]).to_html()
    assert {"Odds ratio", "40 (50.0%)"} <= set(ParsedHtml(html).texts)
    assert html.index("Diagnostics") < html.index("<b>Sample") < html.index('alt="ROC curve"')
    with pytest.raises(fr.OptionError, match=r"include\[0\].*DataFrame"):
        fr.report(model, include=[d])


def test_page_can_break_between_parts_of_latex_table(model):
    latex = fr.compare(*[model] * 9).to_latex()
    assert latex.count(r"\end{tabular}") > latex.count(r"\end{tabular}}\par\nopagebreak") == 1


@pytest.mark.parametrize("statistic", ["se", "ci", "p"])
def test_comparison_without_standard_errors_has_no_legend(statistic):
    data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
    ridge, lasso = (fit("y ~ x", data, penalty=0.1) for fit in (fr.ridge, fr.lasso))
    table = fr.compare(ridge, lasso, statistic=statistic)
    assert not table.notes and "Std. errors" not in str(table)
    table = fr.compare(ridge, fr.lm("y ~ x", data), statistic=statistic)
    assert "p < 0.001" in table.notes[0] and "Std. errors" in str(table)
