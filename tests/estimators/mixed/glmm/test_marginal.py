"""The gradient of the marginal likelihood is that of its value, for every family and structure."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from formreg.estimators.mixed.glmm.marginal import GlmmProblem, Parameters, evaluate_at_zero_modes
from formreg.estimators.mixed.glmm.row_likelihood import BinomialLikelihood, CountLikelihood
from formreg.estimators.mixed.glmm.structure import RandomStructure
from tests.estimators.mixed.glmm.fitting import simulate_groups


def build_problem(family, names, quadrature_points):
    data = simulate_groups()
    both = np.array([np.ones(len(data)), data.x])
    columns = [both[:1]] if len(names) == 1 else [both, both[:1], both]
    nested_count = min(len(names), 2)
    structure = RandomStructure([data[name].to_numpy() for name in names], columns, nested_count)
    data = data.iloc[structure.sort_rows(np.arange(len(data)))]
    if family in ("poisson", "negative_binomial"):
        dispersion = 0.0 if family == "poisson" else None
        likelihood = CountLikelihood(data["count"].to_numpy(float), data.w.to_numpy(), dispersion)
    else:
        y = (data.successes / data.trials).to_numpy()
        likelihood = BinomialLikelihood(y, data.trials.to_numpy(float), family)
    fixed_columns, offset = structure.sort_rows(both), data.z.to_numpy() / 5
    return GlmmProblem(likelihood, fixed_columns, offset, structure, quadrature_points)


@pytest.mark.parametrize(
    ("names", "quadrature_points"), [(["g"], 1), (["g"], 4), (["g", "school", "item"], 1)], ids=str
)
@pytest.mark.parametrize(
    "family", ["logit", "probit", "cloglog", "cauchit", "poisson", "negative_binomial"]
)
@np.errstate(all="ignore")
def test_gradient_matches_central_differences(family, names, quadrature_points):
    problem, rng = build_problem(family, names, quadrature_points), np.random.default_rng(1)
    size = len(problem.structure.columns)
    mask = np.equal.outer(*[np.array([0, 0, 1, 2, 2])[:size]] * 2)

    def draw_vector():
        factor = rng.normal(0, 0.5, (size, size)) * mask
        return problem.pack_parameters(Parameters(rng.normal(0, 0.3, 2), factor, rng.random()))

    def evaluate(vector):
        start = evaluate_at_zero_modes(problem, problem.unpack_parameters(vector))
        return start.converge_modes(1e-12)

    center = draw_vector()
    for direction in (draw_vector(), draw_vector()):
        upper, lower = (evaluate(center + step * direction).objective for step in (1e-5, -1e-5))
        assert_allclose(evaluate(center).gradient @ direction, (upper - lower) / 2e-5, rtol=1e-6)


@pytest.mark.parametrize("dispersion", [0.0, 1e-4, 0.03, 0.06, 1.0, 300.0])
@np.errstate(all="ignore")
def test_negative_binomial_loss_matches_scipy(dispersion):
    y, mean = np.array([0.0, 1, 2, 7, 40, 900]), np.array([0.3, 1, 9, 7.001, 25, 1000])
    likelihood = CountLikelihood(y, None, None)

    def compute_loss(dispersion):
        rows = likelihood.evaluate_rows(np.log(mean), dispersion)
        return rows.compute_total_loss() + likelihood.compute_constant_loss(dispersion)[0]

    expected = stats.poisson.logpmf(y, mean)
    if dispersion:
        expected = stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * mean))
    assert_allclose(compute_loss(dispersion), (stats.poisson.logpmf(y, y) - expected).sum())
    slopes = likelihood.evaluate_rows(np.log(mean), dispersion).compute_dispersion_slopes()
    step = 1e-5 * (dispersion + 1e-3)
    assert_allclose(
        slopes.losses.sum() + likelihood.compute_constant_loss(dispersion)[1],
        (compute_loss(dispersion + step) - compute_loss(dispersion - step)) / (2 * step),
        rtol=1e-6,
    )


@pytest.mark.parametrize("extreme", [5.0, 39.0, 2000.0])
def test_logit_loss_is_exact_in_the_tails(extreme):
    eta = np.linspace(-extreme, extreme, 50)
    y = np.arange(50.0) % 2
    rows = BinomialLikelihood(y, None, "logit").evaluate_rows(eta, 0.0)
    assert_allclose(rows.compute_total_loss(), (np.logaddexp(0, eta) - y * eta).sum())
