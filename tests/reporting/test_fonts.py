import io

import pytest
from matplotlib.figure import Figure

import formreg as fr
from formreg.reporting.plots.fonts import apply_fallback_fonts


@pytest.mark.filterwarnings("error")
def test_character_outside_default_font_is_drawn_in_another():
    figure = Figure()
    # DejaVu Sans lacks this character, and the STIX fonts that matplotlib bundles have it.
    text = figure.text(0.5, 0.5, "\N{MATHEMATICAL SCRIPT CAPITAL A}")
    apply_fallback_fonts(figure)
    assert len(text.get_fontfamily()) == 2
    figure.savefig(io.BytesIO())


def test_character_in_no_font_is_named_in_warning(d, monkeypatch):
    monkeypatch.setattr("formreg.reporting.plots.fonts._iter_installed_fonts", list)
    model = fr.lm("y ~ 年齢", d.rename(columns={"x": "年齢"}))
    with pytest.warns(fr.FormregWarning, match="no installed font has the characters '年', '齢'"):
        model.plot("effects")
