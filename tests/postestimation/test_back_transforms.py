"""Means and contrasts on the response scale, and the labels of contrasts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr


@pytest.mark.parametrize(
    ("response", "natural_log_response"),
    [
        ("log2(w)", "log(w)"),
        ("log10(w)", "log(w)"),
        ("np.log10(w)", "log(w)"),
        ("log(w, 3)", "log(w)"),
        ("log(w, base=0.5)", "log(w)"),
        ("log(base=7, x=w)", "log(w)"),
        ("log(w, base=exp(1))", "log(w)"),
        ("log(w, base=radix)", "log(w)"),
        ("log10(w + 2)", "log(w + 2)"),
        ("log1p(w)", "log(w + 1)"),
    ],
)
def test_response_scale_is_invariant_to_the_base_of_the_logarithm(
    d, response, natural_log_response
):
    model, expected = (
        fr.lm(f"{y} ~ g + x", d, env={"radix": 5}) for y in (response, natural_log_response)
    )
    means = model.means("g", scale="response")
    assert_allclose(means, expected.means("g", scale="response"))
    assert str(means).startswith("Estimated marginal means of w\n")
    columns = ["estimate", "se", "p_value", "lower", "upper"]
    assert_allclose(
        *(fit.pairwise("g", scale="response").to_frame()[columns] for fit in (model, expected))
    )


def test_log10_means_are_geometric_means(d):
    expected = np.exp(np.log(d.w).groupby(d.g).mean())
    assert_allclose(fr.lm("log10(w) ~ g", d).means("g", scale="response")["estimate"], expected)


def test_response_scale_rejects_column_as_log_base(d):
    with pytest.raises(fr.OptionError, match="a number as base"):
        fr.lm("log(w, base=b) ~ g", d.assign(b=d.w + 2)).means("g", scale="response")


def test_contrast_labels_parenthesize_levels_with_operators(d):
    model = fr.lm("log(w) ~ k", d.assign(k=d.g.map({"a": "1 - 2", "b": "3 / 4", "c": "5-6"})))
    for scale, operator in (("link", "-"), ("response", "/")):
        assert model.pairwise("k", scale=scale).to_frame().index.tolist() == [
            f"(1 - 2) {operator} (3 / 4)",
            f"(1 - 2) {operator} 5-6",
            f"(3 / 4) {operator} 5-6",
        ]
