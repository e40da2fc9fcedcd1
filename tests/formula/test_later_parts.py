"""Absorbed effects and instruments in formulas."""

import pytest

import formreg as fr
from formreg.formula.hierarchy import apply_hierarchy
from formreg.formula.parts import list_formula_parts
from tests.datasets import simulate_dataset


def list_part_labels(formula):
    parts = (formula.absorbed_terms, formula.endogenous_terms, formula.instrument_terms)
    return [[term.label for term in part] for part in parts]


@pytest.mark.parametrize(
    ("text", "terms", "parts"),
    [
        ("y ~ x | a + b", ["x"], [["a", "b"], [], []]),
        ("y ~ 1 | a^b + c:d", [], [["a:b", "c:d"], [], []]),
        ("y ~ x | a^b^c", ["x"], [["a:b:c"], [], []]),
        ("y ~ x | (a + b)^2", ["x"], [["a", "b", "a:b"], [], []]),
        ("y ~ x:a | a", ["x:a"], [["a"], [], []]),
        ("y ~ x | p ~ z + w", ["x", "p"], [[], ["p"], ["z", "w"]]),
        ("y ~ x | 0 | p ~ x + z", ["x", "p"], [[], ["p"], ["z"]]),
        ("y ~ x | a | p + p:x ~ z * x", ["x", "p", "p:x"], [["a"], ["p", "p:x"], ["z", "z:x"]]),
        ("a | b ~ I(c | d) + (1 | g)", ["I(c | d)"], [[], [], []]),
    ],
)
def test_bars_separate_the_parts(text, terms, parts):
    formula = fr.Formula(text)
    assert formula.terms == terms
    assert list_part_labels(formula) == parts
    assert fr.Formula(str(formula.replace_terms(formula.rhs.terms))) == formula


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ | a", "write 1 before the bar"),
        ("y ~ x | a | (p ~ z)", "outside parentheses"),
        ("y ~ x + p | x + z", r"write y ~ x \| p ~ z\."),
        ("y ~ x + g | g", "both sides of the bar"),
        ("y ~ x | a | b", "too many parts"),
        ("y ~ p ~ z", "second ~"),
        ("y ~ x | p ~ z | a", "second ~"),
        ("y ~ x | p ~ x", "too few instruments"),
        ("y ~ x | 0 ~ z", "no endogenous term"),
        ("y ~ p | p ~ z", "p is endogenous, so p cannot be a covariate"),
        ("y ~ x:p | p ~ z", "cannot be a covariate"),
        ("y ~ x | p ~ p + z", "cannot be an instrument"),
        ("y ~ x | p ~ y", "the response y"),
        ("y ~ x + p | . - p + z", "cannot follow a bar"),
        ("y ~ x | a + offset(w)", "before the first bar"),
        ("y ~ x | a + (1 | g)", "before the first bar"),
        ("y ~ x | p ~ z - 1", "intercept"),
        ("y ~ x | a - b", "removes no term"),
        ("y ~ x | a[x]", "slopes cannot be absorbed"),
    ],
)
def test_invalid_parts_raise_formula_error(text, message):
    with pytest.raises(fr.FormulaError, match=message):
        fr.Formula(text)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . + w", "y ~ x + w | a | p ~ z"),
        ("log(.) ~ w", "log(y) ~ w | a | p ~ z"),
        (". ~ . | . + b", "y ~ x | a + b | p ~ z"),
        (". ~ . | 0", "y ~ x | p ~ z"),
        (". ~ . | . + q ~ . + w", "y ~ x | a | p + q ~ z + w"),
        (". ~ . + p | 0 ~ 0", "y ~ x + p | a"),
    ],
)
def test_update_changes_only_the_parts_that_it_names(change, expected):
    assert str(fr.Formula("y ~ x | a | p ~ z").update(change)) == expected


def test_dot_excludes_the_columns_of_later_parts():
    formula = fr.Formula("y ~ . | a^b | log(p) ~ z").update(". ~ . - w")
    expanded = formula.expand_dot(["y", "x", "w", "a", "b", "p", "z"])
    assert str(expanded) == "y ~ x | a:b | log(p) ~ z"


def test_absorbed_effects_imply_an_intercept():
    assert fr.Formula("y ~ 0 + g | a") == fr.Formula("y ~ g | a")
    assert not fr.Formula("y ~ 0 + g | p ~ z").rhs.intercept


def test_restored_term_is_still_endogenous():
    formula = fr.Formula("y ~ x | p ~ z")
    submodel = formula.replace_terms(formula.rhs.exogenous_terms)
    assert submodel == fr.Formula("y ~ x")
    assert submodel.replace_terms(formula.rhs.terms) == formula


def test_formulas_with_different_parts_are_unequal():
    texts = ["y ~ x + p", "y ~ x + p | a", "y ~ x | p ~ z", "y ~ x | p ~ w", "y ~ . | a", "y ~ ."]
    assert len(set(map(fr.Formula, texts))) == len(texts)


def test_absorbed_effect_counts_as_a_margin():
    formula = fr.Formula("y ~ x + x:g | g")
    assert apply_hierarchy(formula, "require", {"x", "g"}) == formula


def test_hierarchy_does_not_add_a_margin_of_an_endogenous_term():
    with pytest.raises(fr.FormulaError, match="whether p, a margin"):
        apply_hierarchy(fr.Formula("y ~ x | p:x ~ z:x"), "complete", {"x", "p", "z"})


def test_list_formula_parts():
    assert list_formula_parts(fr.Formula("cbind(y) ~ x")) == set()
    formula = fr.Formula("log(cbind(y, u)) ~ x | a | p ~ z")
    assert list_formula_parts(formula) == {"responses", "absorbed", "instruments"}


@pytest.mark.parametrize("function", [fr.rlm, fr.lasso, fr.lmer, fr.model_matrix])
@pytest.mark.parametrize(
    ("text", "message"), [("y ~ x | g", "absorbed effect g"), ("y ~ x | z ~ u", "instruments")]
)
def test_function_without_a_variant_refuses_later_parts(function, text, message):
    with pytest.raises(fr.FormulaError, match=f"{function.__name__} does not accept.*{message}"):
        function(text, simulate_dataset())


def test_lmer_explains_a_random_term_without_parentheses():
    with pytest.raises(fr.FormulaError, match=r"(?s)needs parentheses.*\^"):
        fr.lmer("y ~ x + 1 | g", simulate_dataset())
