"""Parsing, term expansion, updates, limits and hierarchy."""

import contextlib
import pickle

import formulaic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formreg as fr
from tests.strategies import generate_right_hand_sides


@pytest.mark.parametrize(
    ("rhs", "expected"),
    [
        ("a * b * c", "a b c a:b a:c b:c a:b:c"),
        ("(a + b + c)^2 - a:c", "a b c a:b b:c"),
        ("(a + b)**2", "a b a:b"),
        ("a / b / c", "a a:b a:b:c"),
        ("(a + b) / c", "a b a:b:c"),
        ("a + b %in% a", "a a:b"),
        ("b:a + a", "a b:a"),
        ("a:a + a + y", "a"),
        ("a:(b + c) - 1", "a:b a:c"),
        ("I(x^2) + I(x ** 2)", "I(x^2)"),
        ("a + offset(b)", "a"),
        ("a.b + größe", "a.b größe"),
    ],
)
def test_expansion_matches_r_terms_and_order(rhs, expected):
    assert fr.Formula(f"y ~ {rhs}").terms == expected.split()


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("y ~ x + x^2", r"I\(x\*\*2\)"),
        ("y ~ x + * z", "missing before it"),
        ("y ~ (x + z", "never closed"),
        ("y ~ body mass", "backticks"),
        ("y ~ 2 * x", r"I\(2 \* x\)"),
        ("y ~ x > 0", r"I\(x > 0\)"),
        ("y = x", "~"),
        ("y ~ x − z", "ASCII"),
        ("y ~ g:offset(x)", "offset"),
    ],
)
def test_invalid_formula_error_has_hint_and_caret(text, hint):
    with pytest.raises(fr.FormulaError, match=f"(?s){hint}.*\\^"):
        fr.Formula(text)


def test_error_caret_marks_unknown_column(d):
    with pytest.raises(fr.DataError) as error_info:
        fr.lm("y ~ x + evnt", d)
    message, text, carets = str(error_info.value).splitlines()
    assert "Did you mean 'event'" in message
    assert text[carets.index("^") :] == "evnt"


@given(generate_right_hand_sides())
def test_formula_round_trips_through_text_and_pickle(rhs):
    formula = fr.Formula(f"y ~ {rhs}")
    expanded = formula.update(". ~ .")
    assert fr.Formula(str(expanded)) == formula == pickle.loads(pickle.dumps(formula))
    assert hash(expanded) == hash(formula)


@given(st.text() | st.text("xy12 ~+-*/:^().,`'%I[]=!|", max_size=14))
def test_arbitrary_text_parses_or_raises_formula_error(text):
    with contextlib.suppress(fr.FormulaError):
        assert isinstance(fr.Formula(text).terms, list)
    with contextlib.suppress(fr.FormulaError):
        assert isinstance(fr.Formula(f"y ~ {text}").terms, list)


def test_update_substitutes_both_sides():
    assert (
        str(fr.Formula("y ~ 0 + a * b").update("log(.) ~ . - a:b + c")) == "log(y) ~ 0 + a + b + c"
    )


def test_formula_is_immutable():
    with pytest.raises(AttributeError):
        fr.Formula("y ~ x").terms = []


def test_lm_accepts_formulaic_formula(d):
    assert fr.lm(formulaic.Formula("y ~ x * g - 1"), d).rss == pytest.approx(
        fr.lm("y ~ x * g", d).rss
    )


def test_formula_expands_5000_explicit_terms():
    assert len(fr.Formula("y ~ " + " + ".join(f"x{index}" for index in range(5000))).terms) == 5000


@pytest.mark.parametrize(
    "text",
    [
        "y ~ " + "(" * 500 + "x" + ")" * 500,
        "y ~ I(" + "-" * 500 + "x)",
        "y ~ " + "x + " * 60_000 + "x",
        "y ~ (" + " + ".join(f"x{index}" for index in range(60)) + ")^10",
        "y ~ " + " * ".join(f"x{index}" for index in range(40)),
    ],
    ids=["nesting", "signs", "length", "power", "product"],
)
def test_formula_exceeding_limit_is_rejected(text):
    with pytest.raises(fr.FormulaError, match="limit"):
        fr.Formula(text)


def test_formula_cannot_execute_code_or_read_caller_variables(d, tmp_path):
    for text in (
        f"open('{tmp_path}/output', 'w')",
        "__import__('os')",
        "x.__class__",
        "I(x * tmp_path)",
    ):
        with pytest.raises(fr.FormregError):
            fr.lm(f"y ~ {text}", d)
    assert not list(tmp_path.iterdir())


def test_hierarchy_option_reports_adds_or_requires_margins(d):
    formula = "y ~ I(x**2):g"
    assert "lacks the margins" in fr.lm(formula, d).summary().notes[0]
    assert set(fr.lm(formula, d, hierarchy="complete").terms) == {
        "x",
        "g",
        "I(x**2)",
        "x:g",
        "I(x**2):g",
    }
    with pytest.raises(fr.FormulaError, match="margins"):
        fr.lm(formula, d, hierarchy="require")
    assert fr.lm("y ~ g / x", d, hierarchy="require").summary().notes == []
