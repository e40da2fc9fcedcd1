"""A GLMM that is unsupported, unidentifiable or without a maximum raises an error that says why."""

import pytest

import formreg as fr
from formreg import limits
from formreg.estimators.mixed.glmm import optimizer
from tests.estimators.mixed.glmm.fitting import fit_glmm, simulate_groups


@pytest.fixture
def data():
    return simulate_groups()


@pytest.mark.parametrize(
    ("text", "family", "link", "quadrature_points", "message"),
    [
        ("(1 | g)", "binomial", "log", 1, "'cauchit', not 'log'"),
        ("(1 | g)", "poisson", "sqrt", 1, "'log', not 'sqrt'"),
        ("(1 | g)", "quasipoisson", None, 1, "not 'quasipoisson'"),
        ("(1 | g)", "poisson", None, 0, "quadrature_points must be an integer >= 1"),
        ("(1 | g)", "poisson", None, 101, "at most 100, not 101"),
        ("(x | g)", "poisson", None, 3, "quadrature_points=3 requires a single random term"),
        ("(1 | g) + (1 | item)", "poisson", None, 3, "has 2 columns"),
    ],
)
def test_unsupported_option_raises(data, text, family, link, quadrature_points, message):
    with pytest.raises(fr.OptionError, match=message):
        fit_glmm(f"event ~ x + {text}", data, family, link, quadrature_points=quadrature_points)


@pytest.mark.parametrize(
    ("text", "family", "message"),
    [
        ("I(0 * event) ~ x + (1 | g)", "binomial", "is constant"),
        ("I(x > 0) ~ x + z + (1 | g)", "binomial", "separation by 'x'"),
        ("I(count * (item > 0)) ~ x + C(item) + (1 | g)", "negative_binomial", "by 'C.item.'"),
        ("I(g > 9) ~ x + (1 | item) + (1 | g)", "binomial", r"\(1 \| g\) has no finite estimate"),
        ("event ~ x + (1 | row)", "binomial", r"\(1 \| row\) has no finite estimate"),
    ],
)
def test_likelihood_without_maximum_raises(data, text, family, message):
    with pytest.raises(fr.FitError, match=message):
        fit_glmm(text, data, family)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(1 | constant)", "at least 2 levels of constant"),
        ("(x | row)", "480 random effects"),
        ("(1 | item) + (1 | g) + (1 | copy)", r"^\(1 \| g\) \+ \(1 \| copy\) is not identifiable"),
        ("(treated | g)", r"^\(.*treated \| g\) is not identifiable"),
    ],
)
def test_unidentifiable_term_raises(data, text, message):
    data = data.assign(constant=1, copy=-data.g, treated=data.g % 2)
    with pytest.raises(fr.DataError, match=message):
        fit_glmm(f"count ~ x + {text}", data, "poisson")


def test_observation_level_effect_is_valid_for_binomial_counts(data):
    solution = fit_glmm("cbind(successes, trials - successes) ~ x + (1 | row)", data, "binomial")
    assert solution.grouping_estimates[0].covariance > 0


def test_crossed_limit_excludes_nested_groupings(data, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CROSSED_EFFECTS", 6)
    fit_glmm("count ~ (1 | rater) + (1 | school) + (1 | g)", data, "poisson")
    with pytest.raises(fr.DataError, match=r"\(1 \| item\) has 7, and the limit is 6"):
        fit_glmm("count ~ (1 | item) + (1 | g)", data, "poisson")


def test_non_integer_count_warns(data):
    with pytest.warns(fr.FormregWarning, match="family='negative_binomial' requires integer"):
        fit_glmm("I(count + 0.5) ~ x + (1 | g)", data, "negative_binomial")


def test_separation_within_groups_warns(data):
    with pytest.warns(fr.FormregWarning, match="separation within groups"):
        fit_glmm("I(x > g / 12 - 1) ~ x + (1 | g)", data, "binomial")


def test_iteration_limit_raises(data, monkeypatch):
    monkeypatch.setattr(optimizer, "_MAX_HESSIAN_COUNT", 1)
    with pytest.raises(fr.FitError, match="did not converge"):
        fit_glmm("count ~ x + (1 | g)", data, "poisson")
