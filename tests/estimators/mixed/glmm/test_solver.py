"""GLMM estimates against lme4, a dense Laplace approximation, and numerical integration."""

import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import formreg as fr
from formreg.estimators.mixed.glmm import starts
from tests.datasets import assert_matches_r, load_case_data
from tests.estimators.mixed.glmm.fitting import (
    assert_equal_fits,
    compute_standard_errors,
    fit_glmm,
    get_coefficients,
    simulate_groups,
)

R_CASES = json.loads((Path(__file__).parents[3] / "r" / "glmm_values.json").read_text("utf-8"))


@pytest.fixture
def data():
    return simulate_groups()


@pytest.mark.parametrize("case", R_CASES, ids=lambda case: f"{case['data']}-{case['link']}")
def test_estimates_match_lme4(case):
    solution = fit_glmm(
        case["formula"],
        load_case_data(case)[0],
        case["family"],
        case["link"],
        theta=case["theta"],
        quadrature_points=case["quadrature_points"],
    )
    assert_matches_r(solution.log_likelihood, case["log_likelihood"], rtol=0, atol=1e-6)
    assert_matches_r(get_coefficients(solution), case["coef"], rtol=0, atol=1e-4)
    assert_matches_r(compute_standard_errors(solution), case["se"], rtol=1e-3)
    assert_matches_r(solution.response.theta, case["fitted_theta"], rtol=1e-4)
    terms = fr.Formula(case["formula"]).random_terms
    for term, estimates in zip(terms, solution.grouping_estimates, strict=True):
        expected = case["groupings"][term.grouping.label]
        assert_matches_r(estimates.covariance, expected["covariance"], rtol=0, atol=1e-4)
        assert_matches_r(estimates.conditional_modes[:5], expected["modes"], rtol=0, atol=1e-4)
        assert_matches_r(estimates.conditional_sds[:5], expected["sds"], rtol=1e-4)


def compute_dense_laplace(data, terms, coefficients, factors):
    """Return the Poisson log-likelihood, and the modes and variances of the random effects."""
    x = np.array([np.ones(len(data)), data.x])
    z_blocks, factor_blocks = [], []
    for (name, rows), factor in zip(terms, factors, strict=True):
        indicators = np.eye(data[name].max() + 1)[data[name]]
        z_blocks += [indicators * column[:, None] for column in x[rows]]
        factor_blocks.append(np.kron(factor, np.eye(indicators.shape[1])))
    full_factor = scipy.linalg.block_diag(*factor_blocks)
    design, y, w = np.hstack(z_blocks) @ full_factor, data["count"].to_numpy(), data.w.to_numpy()
    u = np.zeros(len(full_factor))
    for _ in range(100):
        mean = np.exp(coefficients @ x + data.z.to_numpy() / 5 + design @ u)
        precision = np.eye(len(u)) + (design.T * w * mean) @ design
        step = np.linalg.solve(precision, design.T @ (w * (y - mean)) - u)
        if np.abs(step).max() < 1e-12:
            break
        u += step / max(1, np.abs(design @ step).max())
    penalty = u @ u + np.linalg.slogdet(precision)[1]
    variances = (full_factor @ np.linalg.solve(precision, full_factor.T)).diagonal()
    return w @ scipy.stats.poisson.logpmf(y, mean) - penalty / 2, full_factor @ u, variances


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("(x || g)", [("g", [0, 1])]),
        ("(1 | district) + (x | g)", [("district", [0]), ("g", [0, 1])]),
        (
            "(x | item) + (1 | school) + (0 + x | g) + (1 | rater)",
            [("item", [0, 1]), ("school", [0]), ("g", [1]), ("rater", [0])],
        ),
    ],
)
def test_fit_maximizes_dense_laplace_approximation(data, text, terms):
    solution = fit_glmm(f"count ~ x + offset(z / 5) + {text}", data, "poisson", weights="w")
    groupings, coefficients = solution.grouping_estimates, get_coefficients(solution)
    decompositions = [np.linalg.svd(group.covariance) for group in groupings]
    factors = [(left * np.sqrt(values)) @ left.T for left, values, _ in decompositions]
    log_likelihood, modes, variances = compute_dense_laplace(data, terms, coefficients, factors)
    assert_allclose(solution.log_likelihood, log_likelihood, rtol=1e-11)
    actual = np.hstack(
        [[g.conditional_modes.T.ravel(), g.conditional_sds.T.ravel()] for g in groupings]
    )
    assert_allclose(actual, [modes, np.sqrt(variances)], atol=1e-7)
    rng = np.random.default_rng(0)
    for _ in range(6):
        changes = [rng.normal(0, 1e-4, factor.shape) * (factor != 0) for factor in factors]
        moved = (
            coefficients + rng.normal(0, 1e-4, 2),
            list(map(np.add, factors, changes, strict=True)),
        )
        assert compute_dense_laplace(data, terms, *moved)[0] < log_likelihood


def test_covariance_is_block_of_inverse_joint_hessian(data):
    solution = fit_glmm("count ~ x + offset(z / 5) + (1 | g)", data, "poisson", weights="w")
    sd = math.sqrt(solution.grouping_estimates[0].covariance[0, 0])
    center, steps = np.append(get_coefficients(solution), sd), 5e-4 * np.eye(3)

    def evaluate(point):
        return compute_dense_laplace(data, [("g", [0])], point[:2], [point[2:, None]])[0]

    def differentiate(point, step):
        return (evaluate(point + step) - evaluate(point - step)) / 1e-3

    hessian = [
        [(differentiate(center - a, b) - differentiate(center + a, b)) / 1e-3 for a in steps]
        for b in steps
    ]
    expected = np.sqrt(np.linalg.inv(hessian).diagonal()[:2])
    assert_allclose(compute_standard_errors(solution), expected, rtol=2e-5)


@pytest.mark.parametrize("family", ["binomial", "negative_binomial"])
def test_quadrature_matches_numerical_integration(data, family):
    response = "count" if family != "binomial" else "cbind(successes, trials - successes)"
    solution = fit_glmm(f"{response} ~ x + (1 | g)", data, family, quadrature_points=40)
    sd, theta = math.sqrt(solution.grouping_estimates[0].covariance[0, 0]), solution.response.theta
    intercept, slope = get_coefficients(solution)
    grid = np.linspace(-8, 8, 801)[:, None]
    eta = intercept + slope * data.x.to_numpy() + sd * grid
    if family == "binomial":
        terms = scipy.stats.binom.logpmf(data.successes, data.trials, scipy.special.expit(eta))
    else:
        terms = scipy.stats.nbinom.logpmf(data["count"], theta, theta / (theta + np.exp(eta)))
    integrands = np.exp(terms @ np.eye(24)[data.g]) * scipy.stats.norm.pdf(grid)
    expected = np.log(np.trapezoid(integrands, grid, axis=0)).sum()
    assert_allclose(solution.log_likelihood, expected, rtol=1e-10)


def test_binomial_response_forms_agree(data):
    data["failures"], data["proportion"] = (
        data.trials - data.successes,
        data.successes / data.trials,
    )
    counts = fit_glmm("cbind(successes, failures) ~ x + (1 | g)", data, "binomial")
    proportions = fit_glmm("proportion ~ x + (1 | g)", data, "binomial", weights="trials")
    assert_equal_fits(proportions, counts)
    trials = data.loc[data.index.repeat(data.trials)]
    is_success = trials.groupby(level=0).cumcount() < trials.successes
    trials = trials.assign(outcome=np.where(is_success, "yes", "no"))
    factor = fit_glmm("outcome ~ x + (1 | g)", trials, "binomial")
    log_choose = np.log(scipy.special.binom(data.trials, data.successes)).sum()
    assert_allclose(factor.log_likelihood + log_choose, counts.log_likelihood)
    assert_allclose(compute_standard_errors(factor), compute_standard_errors(counts), rtol=1e-4)


def test_weights_equal_repeated_rows_and_unused_rows_are_dropped(data):
    data["repeats"] = data.trials % 3
    data.loc[:9, "x"] = np.nan
    formula = "count ~ x + offset(z / 5) + (1 | g) + (1 | item)"
    weighted = fit_glmm(formula, data, "negative_binomial", weights="repeats")
    repeated_rows = data.loc[data.index.repeat(data.repeats)].dropna().sort_values("g")
    assert_equal_fits(weighted, fit_glmm(formula, repeated_rows, "negative_binomial"))


@pytest.mark.parametrize(("origin", "unit"), [(2000, 1), (1.7e9, 1e4), (0, 1e-8)])
def test_fit_is_invariant_to_origin_and_unit_of_slope(data, origin, unit):
    data["year"] = origin + unit * data.x
    expected = fit_glmm("count ~ x + (x | g)", data, "poisson")
    actual = fit_glmm("count ~ year + (year | g)", data, "poisson")
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=1e-10)
    assert_allclose(
        compute_standard_errors(actual)[1] * unit, compute_standard_errors(expected)[1], rtol=1e-4
    )


def test_aliased_column_is_omitted(data):
    expected = fit_glmm("event ~ x + z + (1 | g)", data, "binomial")
    actual = fit_glmm("event ~ x + I(2 * x + 1) + z + (1 | g)", data, "binomial")
    assert_allclose(get_coefficients(actual), np.insert(get_coefficients(expected), 2, np.nan))
    assert_allclose(
        compute_standard_errors(actual)[[0, 1, 3]], compute_standard_errors(expected), rtol=1e-5
    )


def test_model_without_intercept_or_fixed_effects(data):
    full = fit_glmm("event ~ 0 + x + (1 | g)", data, "binomial")
    data["known"] = get_coefficients(full)[0] * data.x
    empty = fit_glmm("event ~ 0 + offset(known) + (1 | g)", data, "binomial")
    assert_allclose(empty.log_likelihood, full.log_likelihood, rtol=1e-11)


@pytest.mark.parametrize("quadrature_points", [1, 5])
def test_zero_variance_is_exact_and_equals_glm(quadrature_points):
    data = pd.concat([simulate_groups(row_count=30).assign(g=g) for g in range(5)])
    solution = fit_glmm("count ~ x + (1 | g)", data, "poisson", quadrature_points=quadrature_points)
    (estimates,), glm = solution.grouping_estimates, fr.glm("count ~ x", data, "poisson")
    assert estimates.boundary_descriptions == ("the variance of Intercept is 0",)
    assert not np.any([estimates.conditional_modes, estimates.conditional_sds])
    assert estimates.covariance == 0
    assert_allclose(solution.log_likelihood, glm.loglik)
    assert_allclose(compute_standard_errors(solution), glm.se, rtol=1e-5)


def test_perfect_correlation_is_reported():
    g, x = np.divmod(np.arange(60), 6)
    data = pd.DataFrame({"g": g, "x": x, "y": np.exp(3 + (g - 5) * (0.1 + 0.03 * x)).round()})
    (estimates,) = fit_glmm("y ~ x + (x | g)", data, "poisson").grouping_estimates
    assert estimates.boundary_descriptions == ("the correlation of Intercept and x is ±1",)
    assert np.linalg.matrix_rank(estimates.covariance) == 1


def test_theta_is_infinite_without_overdispersion(data):
    solution = fit_glmm("successes ~ x + (1 | g)", data.query("trials > 5"), "negative_binomial")
    assert solution.response.theta == math.inf
    poisson = fit_glmm("successes ~ x + (1 | g)", data.query("trials > 5"), "poisson")
    assert_equal_fits(solution, poisson)


def test_large_counts_give_the_variance_of_log_means():
    rng = np.random.default_rng(0)
    effects, g = rng.normal(0, 2, 30), np.arange(150) % 30
    data = pd.DataFrame({"g": g, "y": rng.poisson(np.exp(18 + effects[g]))})
    solution = fit_glmm("y ~ 1 + (1 | g)", data, "poisson")
    assert_allclose(solution.grouping_estimates[0].covariance, effects.var(), rtol=1e-3)
    assert_allclose(compute_standard_errors(solution), effects.std() / math.sqrt(30), rtol=1e-3)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_correctly_predicted_extreme_rows_have_no_influence(data, link):
    extreme_rows = data[:2].assign(x=[-1e4, 1e4], event=[0, 1])
    actual = fit_glmm("event ~ x + (1 | g)", pd.concat([data, extreme_rows]), "binomial", link)
    assert_equal_fits(actual, fit_glmm("event ~ x + (1 | g)", data, "binomial", link))


def test_restart_finds_the_higher_of_two_maxima(monkeypatch):
    x = [0.88, 0.64, 1.41, -0.6, -1.31, 0.35, 0.31, -0.86, 0.54, 1.47, -0.53, 0.19, 0.34, 0.49]
    x += [1.02, 0.59, 1.4, -0.81, -0.47, 0.82, -0.44, -0.56, -0.05, 0.35, -0.5, 0.59, 1.39, -1.78]
    y = [3, 2, 14, 5, 0, 0, 2, 2, 6, 11, 2, 3, 2, 4, 9, 5, 7, 1, 3, 7, 1, 1, 2, 2, 2, 3, 9, 0]
    data = pd.DataFrame({"x": [*x, -2.29, 0.75, -0.8, 1.46], "y": [*y, 1, 5, 2, 4]})
    arguments = "y ~ x + (x | g)", data.assign(g=[0, 1, 2, 2, 3] + [4] * 27), "negative_binomial"
    restarted = fit_glmm(*arguments)
    monkeypatch.setattr(starts, "_MAX_RESTART_ROW_COUNT", 0)
    assert restarted.log_likelihood > fit_glmm(*arguments).log_likelihood + 0.5


def test_fit_without_covariance_has_the_same_maximum(data):
    arguments = "event ~ x + z + (x | g) + (1 | item)", data, "binomial"
    approximate, exact = fit_glmm(*arguments, needs_covariance=False), fit_glmm(*arguments)
    assert_allclose(approximate.log_likelihood, exact.log_likelihood, rtol=1e-10)


def test_memory_does_not_grow_with_rows_times_groups():
    rng, row_count = np.random.default_rng(0), 6000
    data = pd.DataFrame({"g": rng.integers(0, 3000, row_count), "row": range(row_count)})
    data["school"], data["item"] = data.g // 2, rng.integers(0, 40, row_count)
    data["y"] = rng.poisson(np.exp(rng.normal(1, 0.5, 3000)[data.g]))
    tracemalloc.start()
    fit_glmm("y ~ (1 | row) + (1 | g) + (1 | school) + (1 | item)", data, "poisson")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2000 * row_count
