"""Simulated grouped data, and a GLMM fit from a formula."""

import numpy as np
import pandas as pd

from formreg.data.sources import open_source
from formreg.design.random_effects import RandomDesign
from formreg.design.sample import build_sample
from formreg.design.spec import DesignSpec
from formreg.estimators.mixed.glmm.solver import solve_glmm
from formreg.estimators.response import ResponseModel
from formreg.formula.formula import Formula


def simulate_groups(seed=0, row_count=240):
    """Simulate rows where g is nested in school and district, and crossed with item and rater."""
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.arange(row_count) % 24)
    data = pd.DataFrame({"g": g, "school": g // 2, "district": g // 6, "row": range(row_count)})
    data["item"], data["rater"] = rng.integers(0, 7, row_count), rng.integers(0, 4, row_count)
    data["x"], data["z"] = rng.normal(size=(2, row_count))
    data["w"], data["trials"] = rng.uniform(0.5, 2, row_count), rng.integers(1, 9, row_count)
    eta = 0.2 + 0.5 * data.x
    for name in ("g", "school", "district", "item", "rater"):
        effects = rng.normal(size=(2, 24))[:, data[name]]
        eta += 0.5 * effects[0] + 0.25 * effects[1] * data.x
    probability = 1 / (1 + np.exp(-eta))
    data["event"], data["successes"] = rng.binomial([np.ones_like(g), data.trials], probability)
    data["count"] = rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, row_count))
    return data


def fit_glmm(text, data, family, link=None, *, theta=None, weights=None, **options):
    """Return the solution for the formula `text`. `weights` is the name of a column."""
    formula = Formula(text)
    variable = None if weights is None else Formula(f"~ {weights}").variables[0]
    sample = build_sample(formula, open_source(data, None), {}, weights=variable, family=family)
    return solve_glmm(
        DesignSpec.learn_from_sample(formula, sample),
        RandomDesign.learn_from_sample(formula, sample),
        sample,
        ResponseModel.from_names(family, link, theta).resolve_event_level(sample),
        **{"quadrature_points": 1, "needs_covariance": True} | options,
    )


def get_coefficients(solution):
    """Return the fixed effects of `solution`."""
    return solution.fixed_effects.compute_coefficients()


def compute_standard_errors(solution):
    """Return the standard errors of the fixed effects of `solution`; 0 for an aliased column."""
    fixed_effects = solution.fixed_effects
    whitened = fixed_effects.convert_to_unshifted(fixed_effects.inverse_r)
    return solution.covariance.compute_standard_errors(whitened)


def assert_equal_fits(actual, expected):
    """Assert that two solutions have the same likelihood, fixed effects and standard errors."""
    assert abs(actual.log_likelihood - expected.log_likelihood) < 1e-8
    np.testing.assert_allclose(get_coefficients(actual), get_coefficients(expected), atol=1e-6)
    np.testing.assert_allclose(*map(compute_standard_errors, (actual, expected)), rtol=1e-4)
