"""Parsing, updating and refusal of random-effects terms and Error()."""

import contextlib
import pickle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formreg as fr
from formreg.api.records.formulas import deserialize_formula, serialize_formula
from formreg.serialization import schema
from tests.strategies import generate_random_parts, generate_right_hand_sides


def list_random_labels(formula):
    return [term.label for term in formula.random_terms]


@pytest.mark.parametrize(
    ("rhs", "expected"),
    [
        ("(1|g)", ["(1 | g)"]),
        ("((1 + x | g))", ["(x | g)"]),
        ("(x - 1 | g) + (1 | g)", ["(0 + x | g)", "(1 | g)"]),
        ("(x * f || g)", ["(x + f + x:f || g)"]),
        ("(1 | a/b/c)", ["(1 | a)", "(1 | a:b)", "(1 | a:b:c)"]),
        ("(1 | a/b) - (1 | b:a)", ["(1 | a)"]),
        ("(I(u | v) | factor(g))", ["(I(u | v) | factor(g))"]),
    ],
)
def test_random_terms_expand_without_changing_fixed_part(rhs, expected):
    formula = fr.Formula(f"y ~ z + {rhs}")
    assert list_random_labels(formula) == expected
    assert formula.terms == ["z"]
    assert formula.rhs.intercept


def test_error_terms_are_in_stratum_order():
    formula = fr.Formula("y ~ b * a + Error(s/(a * b))")
    assert [term.label for term in formula.error_terms] == ["s", "s:a", "s:b", "s:a:b"]
    assert formula.terms == ["b", "a", "b:a"]


@pytest.mark.parametrize(
    ("rhs", "hint", "marked_text"),
    [
        ("x:(1 | g)", "interaction", "(1 | g)"),
        ("(x + (1 | g))^2", "interaction", "(1 | g)"),
        ("x * Error(g)", "interaction", "Error(g)"),
        ("(1 | a/b) + (1|a)", "twice", "(1|a)"),
        ("(x | g) + (z | g)", "random intercept", "(z | g)"),
        ("(x | g) + (0 + x || g)", "random x", "(0 + x || g)"),
        ("(0 | g)", "no columns", "0"),
        ("(x | 1)", "grouping variables", "1"),
        ("(1 | a | b)", "one bar", "1 | a | b"),
        ("(offset(z) | g)", "offset", "offset(z)"),
        ("((1 | h) | g)", "inside", "(1 | h)"),
        ("(. | g)", "Name the variables", "."),
        ("(x - z | g)", "removes no term", "x - z"),
        ("(x | g) - (1 | g)", "cannot remove", "(1 | g)"),
        ("Error(a) + Error(b)", "at most one", "Error(b)"),
        ("Error(a) - Error(b)", "no such", "Error(b)"),
        ("Error(a, b)", "one argument", "Error(a, b)"),
        ("x || g", "parentheses", "||"),
        ("I(a || b)", "single", "|"),
    ],
)
def test_misused_term_is_marked_by_carets(rhs, hint, marked_text):
    with pytest.raises(fr.FormulaError, match=hint) as error_info:
        fr.Formula(f"y ~ {rhs}")
    *_, text, carets = str(error_info.value).splitlines()
    assert text[carets.index("^") : len(carets)] == marked_text


def test_bar_in_call_or_response_is_logical_or():
    data = {"a": [True, False, False, True], "b": [False, False, True, True], "x": [1, 2, 3, 5]}
    assert fr.model_matrix("I((a | b))", data).iloc[:, 1].tolist() == [1, 0, 1, 1]
    assert fr.lm("(a | b) ~ 1", data).coef.iloc[0] == pytest.approx(0.75)
    with pytest.raises(fr.FormulaError, match="single"):
        fr.lm("x ~ I((a || b))", data)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . + z", "y ~ x + z + (1 | g) + Error(s)"),
        (". ~ . * z + .", "y ~ x * z + (1 | g) + Error(s)"),
        (". ~ . + (1 | h)", "y ~ x + (1 | g) + (1 | h) + Error(s)"),
        (". ~ . - (1 | g) + (x | g)", "y ~ x + (x | g) + Error(s)"),
        (". ~ . - Error(s)", "y ~ x + (1 | g)"),
        (". ~ z", "y ~ z"),
    ],
)
@pytest.mark.parametrize("convert", [str, fr.Formula])
def test_update_keeps_adds_and_removes_terms(change, expected, convert):
    formula = fr.Formula("y ~ x + (1 | g) + Error(s)")
    assert formula.update(convert(change)) == fr.Formula(expected) != formula


def test_dot_excludes_grouping_and_error_columns():
    formula = fr.Formula("y ~ . + (x | factor(g)) + Error(s)").update(". ~ . + (1 | h)")
    expanded = formula.expand_dot(["y", "x", "g", "h", "s", "z"])
    assert expanded == fr.Formula("y ~ x + z + (x | factor(g)) + (1 | h) + Error(s)")
    with pytest.raises(fr.FormulaError, match="cannot remove"):
        fr.Formula("y ~ . - (1 | g)").expand_dot(["x", "g"])


@given(generate_right_hand_sides(), generate_random_parts())
def test_formula_round_trips_through_text_record_and_pickle(fixed_text, random_text):
    formula = fr.Formula(f"y ~ {fixed_text} + {random_text}")
    expanded = formula.update(". ~ .")
    assert fr.Formula(str(expanded)) == formula == pickle.loads(pickle.dumps(formula))
    assert hash(expanded) == hash(formula)
    document = msgspec.json.encode(serialize_formula(formula))
    loaded = deserialize_formula(msgspec.json.decode(document, type=schema.Formula))
    assert loaded == formula
    assert list_random_labels(loaded) == list_random_labels(formula)


@given(generate_right_hand_sides(), generate_random_parts())
def test_fixed_and_random_parts_are_independent(fixed_text, random_text):
    formula = fr.Formula(f"y ~ {random_text} + {fixed_text}")
    fixed_formula = fr.Formula(f"y ~ {fixed_text}")
    assert formula.terms == fixed_formula.terms
    assert formula.rhs.intercept == fixed_formula.rhs.intercept
    assert formula.replace_terms([]).random_terms == formula.random_terms
    assert formula.replace_random_terms([]).error_terms == formula.error_terms


@given(st.lists(st.sampled_from([*"()|+-:/*.10xg", "||", "Error(", "(1|g)"]), max_size=9))
def test_arbitrary_tokens_parse_or_raise_formula_error(tokens):
    with contextlib.suppress(fr.FormulaError):
        formula = fr.Formula(f"y ~ {' '.join(tokens)}").expand_dot(["x", "z"])
        assert fr.Formula(str(formula.update(". ~ ."))).random_terms == formula.random_terms


@pytest.mark.parametrize(
    ("function", "term", "remedy"),
    [
        (fr.lm, "(1 | g)", "with lmer"),
        (fr.ridge, "(1 | g)", "with lmer"),
        (fr.model_matrix, "(1 | g)", "with lmer"),
        (lambda formula, data: fr.glm(formula, data, "poisson"), "(1 | g)", "with glmer"),
        (fr.lm, "Error(g)", "with aov"),
        (fr.rlm, "Error(g)", "with aov"),
    ],
)
def test_function_refuses_part_and_names_alternative(d, function, term, remedy):
    with pytest.raises(fr.FormulaError, match=remedy):
        function(f"y ~ x + {term}", d)


def test_step_refuses_scope_with_random_term(d):
    with pytest.raises(fr.OptionError, match=r"scope=.*only fixed terms"):
        fr.lm("y ~ x", d).step(scope="~ . + z + (1 | g)")
