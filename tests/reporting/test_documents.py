import csv
import re
import sys
from html.parser import HTMLParser

import docx
import numpy as np
import openpyxl
import pytest

import formreg as fr
from tests.contract.examples import EXAMPLES

NAMES_WITH_MARKUP = ["<script>", "50%_a & $b$", "a|b", "=1+1"]


class ParsedHtml(HTMLParser):
    """The tags, text nodes and link targets of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def model_with_markup(d):
    d = d.rename(columns=dict(zip("xzuw", NAMES_WITH_MARKUP, strict=True)))
    return fr.lm("y ~ " + " + ".join(f"`{name}`" for name in NAMES_WITH_MARKUP), d)


@pytest.fixture(params=["summary", "compare"])
def document(request, model_with_markup):
    return (
        model_with_markup.summary()
        if request.param == "summary"
        else fr.compare(model_with_markup, model_with_markup.update(vcov="HC3"))
    )


def test_html_escapes_variable_names(document):
    page = ParsedHtml(document.to_html())
    assert "script" not in page.tags
    assert set(NAMES_WITH_MARKUP) <= set(page.texts)


def test_markdown_and_latex_escape_variable_names(document):
    rows = [part for part in document.to_markdown().split("\n\n") if part.startswith("|")][
        -1
    ].splitlines()
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1
    assert r"\<script\>" in document.to_markdown()
    assert r"50\%\_a \& \$b\$" in document.to_latex()


def test_docx_xlsx_and_csv_preserve_names_and_numbers(document, model_with_markup, tmp_path):
    for suffix in ("docx", "xlsx", "csv"):
        document.save(tmp_path / f"t.{suffix}")
    assert set(NAMES_WITH_MARKUP) <= {
        cell.text for cell in docx.Document(tmp_path / "t.docx").tables[-1].columns[0].cells
    }
    rows = {
        row[0].value: row for row in openpyxl.load_workbook(tmp_path / "t.xlsx").active.iter_rows()
    }
    assert rows["=1+1"][0].data_type == "s"
    assert rows["=1+1"][1].value == pytest.approx(model_with_markup.coef["=1+1"], rel=1e-14)
    saved = {
        row[0]: row for row in csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())
    }
    assert float(saved["'=1+1"][1]) == model_with_markup.coef["=1+1"]


def test_compare_aligns_equivalent_terms_and_applies_rename(d):
    first, second = (
        fr.lm("y ~ x * g + I(z^2)", d),
        fr.lm("y ~ g * x + I(z ** 2) + u", d, vcov="HC3"),
    )
    table = fr.compare(first, second, names=["A", "B"], rename={"x": "Dose"}).to_frame()
    assert table.loc["Dose:g[T.b]"].tolist() == [first.coef["x:g[T.b]"], second.coef["g[T.b]:x"]]
    assert table.loc["I(z^2) (se)", "B"] == second.se["I(z ** 2)"]
    assert table.loc["AIC"].tolist() == [first.aic, second.aic]


def test_compare_omits_aic_for_different_responses(d):
    table = fr.compare(fr.lm("w ~ x", d), fr.lm("log(w) ~ x", d))
    assert "AIC" not in table.index
    assert "the response is w in one" in table.notes[1]


@pytest.mark.parametrize("kind", ["clustered", "stepwise", "subsets"])
def test_html_report_is_self_contained(tmp_path, kind):
    fr.report(EXAMPLES[kind].fit_model(), path=tmp_path / "r.html")
    page = ParsedHtml((tmp_path / "r.html").read_text("utf-8"))
    assert {"Data", "Effects", "Diagnostics"} <= set(page.texts)
    assert len(page.links) >= 2
    assert all(link.startswith("data:image/png") for link in page.links)
    assert not any("Not shown" in text for text in page.texts)


def test_word_report_compares_nested_models(model_with_markup, tmp_path):
    fr.report(
        model_with_markup,
        model_with_markup.update(". ~ . + g"),
        path=tmp_path / "r.docx",
        title="<b>Trial</b>",
    )
    saved = docx.Document(tmp_path / "r.docx")
    texts = [paragraph.text for paragraph in saved.paragraphs]
    assert texts[0] == "<b>Trial</b>"
    assert "Model 2 fits significantly better than Model 1, at the 5% level." in texts
    assert len(saved.inline_shapes) == 4
    assert len(saved.element.xpath("//wp:docPr[@descr != '']")) == 4


def test_missing_dependency_error_names_extra(model_with_markup, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "docx", None)
    with pytest.raises(fr.MissingExtraError, match="'word' extra"):
        model_with_markup.anova().save(tmp_path / "t.docx")
    assert not list(tmp_path.iterdir())


def test_report_equation_reproduces_prediction_and_has_no_unicode_minus_in_latex(d):
    d = d.assign(year=1950 + np.arange(120) % 16, y=lambda d: d.y - (d.year - 1957) ** 2)
    model = fr.lm("y ~ year + I(year^2)", d)
    report = fr.report(model)
    equation = next(text for text in ParsedHtml(report.to_html()).texts if text.startswith("y = "))
    numbers = [
        float(match.replace("−", "-").replace(" ", ""))
        for match in re.findall(r"(?:[−+] ?|= )[0-9.]+", equation)
    ]
    assert np.polyval(numbers[::-1], 1955) == pytest.approx(
        model.predict({"year": [1955]})[0], abs=0.05
    )
    assert "−" not in report.to_latex()


def test_compare_exponentiates_coefficients(d):
    model = fr.glm("event ~ x", d, "binomial")
    assert fr.compare(model, exponentiate=True)["(1)"]["x"] == pytest.approx(
        np.exp(model.coef["x"])
    )


@pytest.mark.parametrize("suffix", ["html", "md", "tex", "docx", "xlsx", "csv", "txt"])
def test_save_escapes_invalid_unicode_characters(tmp_path, suffix):
    table = fr.Table({"a\ufffe": [1.5]}, ["b\ud800"], "c\uffff\ud800")
    table.save(tmp_path / f"t.{suffix}")
    assert (tmp_path / f"t.{suffix}").stat().st_size
    assert "a\\ufffe" in str(table)


@pytest.mark.parametrize("prefix", ["1.", "10. base", "2024) x"])
def test_markdown_escapes_ordered_list_marker(prefix):
    escaped = prefix.replace(".", "\\.").replace(")", "\\)")
    assert fr.Table({"a": [1]}, ["b"], notes=[prefix]).to_markdown().endswith(f"\n{escaped}\n")


def test_wide_word_table_is_split_by_columns(tmp_path):
    names = [f"column {index}" for index in range(30)]
    fr.Table({name: [0.123, 4.5] for name in names}, ["a", "b"]).save(tmp_path / "t.docx")
    tables = docx.Document(tmp_path / "t.docx").tables
    assert [cell.text for table in tables for cell in table.rows[0].cells[1:]] == names
    for table in tables:
        assert sum(column.width.inches for column in table.columns) <= 6.51
        assert table.cell(1, 0).text == "a"


def test_large_estimate_is_printed_to_precision_of_standard_error(d):
    table = fr.lm("I(2008 + y / 10) ~ g", d).means("g")
    printed = [float(cell) for cell in str(table).split("\na ")[1].split("\n")[0].split()]
    assert printed[0] == pytest.approx(table["estimate"]["a"], abs=table["se"]["a"] / 10)
    assert printed[3] < printed[0] < printed[4]


def test_compare_and_report_note_different_rows_and_reference_levels(d):
    models = fr.lm("y ~ g", d), fr.lm("y ~ g", d, subset="g != 'a'")
    assert "baselines" in str(fr.compare(*models))
    assert "baselines" not in str(fr.compare(models[0], models[0].update(subset="g != 'c'")))
    assert "Model 2 uses all 80 rows where g != 'a'." in str(fr.report(*models))


def test_nested_anova_notes_each_covariance_type(d):
    table = fr.anova(
        fr.lm("y ~ 1", d), fr.lm("y ~ x", d, cluster="h"), fr.lm("y ~ x + z", d, vcov="HC3")
    )
    assert "clustered by h" in table.notes[0] and "HC3" in table.notes[1]


@pytest.mark.filterwarnings("ignore:separation")
def test_compare_includes_notes_of_each_model(d):
    linear_models = [fr.lm(f"y ~ {rhs}", d) for rhs in ("x", "0 + x", "x + offset(z)")]
    notes = fr.compare(
        *linear_models, fr.glm("I(x > 0) ~ x", d, "binomial"), names=list("ABCD")
    ).notes
    assert not any(note.startswith("A: ") for note in notes)
    for prefix in "B: There is no constant", "C: With offset(z)", "D: Separation by":
        assert any(note.startswith(prefix) for note in notes)


def test_binomial_lasso_summary_distinguishes_mean_and_total_deviance(d):
    text = str(fr.lasso("cbind(count, 3 + event) ~ x + z", d, family="binomial").summary())
    assert "mean deviance per trial:" in text
    assert "Training deviance, over all trials:" in text
