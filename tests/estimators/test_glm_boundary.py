"""GLM maxima on the boundary of the mean's range, against direct constrained optimisation."""

import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import formreg as fr

pytestmark = pytest.mark.filterwarnings("ignore:the maximum of the likelihood is on the boundary")
parametrize_links = pytest.mark.parametrize(
    ("family", "link", "theta"),
    [
        ("binomial", "log", None),
        ("binomial", "identity", None),
        ("poisson", "identity", None),
        ("poisson", "sqrt", None),
        ("negative_binomial", "identity", 4.0),
        ("negative_binomial", "sqrt", 4.0),
    ],
)
INVERSE_LINKS = {"log": np.exp, "identity": np.asarray, "sqrt": np.square}
CHI_SQUARED_CUTOFF = stats.chi2.ppf(0.95, 1)


def simulate_ramp(family, seed=0, row_count=60):
    """Simulate data whose true mean is on a bound of its range for many values of x."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.uniform(size=row_count), "z": rng.normal(size=row_count)})
    data["g"] = rng.permutation(np.array(list("abc"))[np.arange(row_count) % 3])
    mean = np.clip(4 * data.x - 2, 0, 1)
    data["y"] = rng.binomial(1, mean) if family == "binomial" else rng.poisson(8 * mean)
    return data


def compute_loglik(y, mean, family, theta):
    """Return the log-likelihood, extended smoothly across attainable bounds as SLSQP requires."""
    y = np.asarray(y)
    terms = special.xlogy(y, np.maximum(mean, 1e-300))
    if family == "binomial":
        return (terms + special.xlogy(1 - y, np.maximum(1 - mean, 1e-300))).sum()
    terms -= special.gammaln(y + 1)
    if theta is None:
        return (terms - mean).sum()
    terms += special.gammaln(y + theta) - special.gammaln(theta) + theta * np.log(theta)
    return (terms - (y + theta) * np.log(np.maximum(theta + mean, 1e-300))).sum()


def maximize_with_slsqp(design, y, family, link, theta=None, offset=0.0):
    """Return the constrained maximum of the log-likelihood, and its coefficients, by SLSQP."""
    design = np.asarray(design)
    lower, upper = (-np.inf, 0) if link == "log" else (0, 1 if family == "binomial" else np.inf)
    start = np.zeros(design.shape[1])
    start[0] = -1 - np.max(offset) if link == "log" else 0.5 - np.mean(offset)
    result = optimize.minimize(
        lambda b: -compute_loglik(y, INVERSE_LINKS[link](design @ b + offset), family, theta),
        start,
        method="SLSQP",
        constraints=optimize.LinearConstraint(design, lower - offset, upper - offset),
        options={"ftol": 1e-12, "maxiter": 500},
    )
    return -result.fun, result.x


@parametrize_links
@pytest.mark.parametrize("seed", range(3))
def test_boundary_fit_is_the_constrained_maximum(family, link, theta, seed):
    data = simulate_ramp(family, seed)
    with pytest.warns(fr.FormregWarning, match="boundary"):
        model = fr.glm("y ~ x + z", data, family, link, theta=theta)
    loglik, coefficients = maximize_with_slsqp(
        fr.model_matrix("~ x + z", data), data.y, family, link, theta
    )
    assert model.loglik == pytest.approx(loglik, abs=1e-6)
    assert_allclose(model.coef, coefficients, atol=1e-4)
    assert model.fitted.between(0, 1 if family == "binomial" else np.inf).all()
    assert_allclose(model.predict(data), model.fitted)
    assert np.square(model.residuals).sum() == pytest.approx(model.deviance)
    assert "boundary" in str(model.summary())


@pytest.mark.parametrize("options", [{}, {"vcov": "HC3"}, {"vcov": "HAC"}, {"cluster": "g"}])
def test_boundary_fit_has_no_wald_inference(options, tmp_path):
    data = simulate_ramp("binomial")
    fitted = fr.glm("y ~ x + g", data, "binomial", "log", **options)
    fitted.save(tmp_path / "model.json")
    loaded = fr.load(tmp_path / "model.json", data=data)
    for model in (fitted, loaded, pickle.loads(pickle.dumps(fitted))):
        results = [
            model.se,
            model.vcov,
            model.confint(method="wald"),
            model.tidy()["p_value"],
            model.test("x = 0").p_value,
            model.f_test.p_value,
            model.means("g")["se"],
            model.pairwise("g")["p_value"],
            model.predict(data, "confidence")["lower"],
        ]
        assert all(np.isnan(np.asarray(result)).all() for result in results)
        assert np.isnan(model.drop1()["p_value"]["x"]) == bool(options)
        assert str(model.summary()) == str(fitted.summary())
    assert fr.load(tmp_path / "model.json").predict(data).max() <= 1


@parametrize_links
def test_boundary_diagnostics_emit_no_runtime_warning(family, link, theta, tmp_path):
    model = fr.glm("y ~ x + g", simulate_ramp(family), family, link, theta=theta)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert len(model.check().to_frame()) == 6
        assert model.influence()["leverage"].sum() == pytest.approx(model.rank, abs=1e-5)
        assert model.dfbetas().notna().any(axis=None)
        for kind in ("fit", "added_variable", "partial_residual", "residual_order", "effects"):
            plt.close(model.plot(kind, **({"x": "x"} if kind == "fit" else {})))
        fr.report(model, path=tmp_path / "report.html")
    assert "boundary" in (tmp_path / "report.html").read_text("utf-8")


@parametrize_links
def test_boundary_profile_interval_reaches_the_cutoff(family, link, theta):
    data = simulate_ramp(family)
    model = fr.glm("y ~ x + z", data, family, link, theta=theta)
    design = fr.model_matrix("~ x", data)
    for limit in model.confint().loc["z"]:
        loglik = maximize_with_slsqp(
            design, data.y, family, link, theta, limit * data.z.to_numpy()
        )[0]
        assert 2 * (model.loglik - loglik) == pytest.approx(CHI_SQUARED_CUTOFF, abs=1e-4)


def test_profile_interval_ends_at_the_boundary():
    model = fr.glm(
        "y ~ 0 + g", {"g": list("aaaabb"), "y": [0, 0, 0, 0, 3, 5]}, "poisson", "identity"
    )
    assert_allclose(model.coef, [0, 4], atol=1e-10)
    assert_allclose(model.confint().iloc[0], [0, CHI_SQUARED_CUTOFF / 8], atol=1e-7)


def test_interior_fit_has_finite_profile_limit_at_the_boundary():
    data = {"x": [0, 1, 1, 2, 2, 3], "y": [0, 6, 5, 4, 3, 1]}
    model = fr.glm("y ~ x", data, "poisson", "sqrt")
    assert np.isfinite(model.se).all() and np.isfinite(model.confint()).all(axis=None)


@parametrize_links
def test_boundary_submodels_equal_refits(family, link, theta):
    model = fr.glm("y ~ x + z + g", simulate_ramp(family), family, link, theta=theta)
    expected = [model.update(f". ~ . - {term}").deviance for term in model.terms]
    assert_allclose(model.drop1()["deviance"].iloc[1:], expected, rtol=1e-7)


@pytest.mark.parametrize(("family", "link"), [("binomial", "log"), ("poisson", "identity")])
def test_boundary_fit_is_independent_of_source_and_origin(family, link):
    data = simulate_ramp(family)
    expected = fr.glm("y ~ x + g", data, family, link)
    partitioned = fr.glm("y ~ x + g", dd.from_pandas(data, npartitions=2), family, link)
    assert_allclose(partitioned.coef, expected.coef, atol=1e-7)
    shifted = fr.glm("y ~ I(1e6 * x + 1.7e9) + g + I(2 * x)", data, family, link)
    assert_allclose(shifted.fitted, expected.fitted, atol=1e-7)


def test_boundary_fit_with_offset_and_weights():
    data = simulate_ramp("binomial").assign(w=np.arange(60) % 3 + 1)
    model = fr.glm("y ~ x + offset(z / 4)", data, "binomial", "log", weights="w")
    repeated = data.loc[data.index.repeat(data.w)]
    for formula, deviance in (("~ x", model.deviance), ("~ 1", model.null_deviance)):
        design, offset = fr.model_matrix(formula, repeated), repeated.z.to_numpy() / 4
        loglik = maximize_with_slsqp(design, repeated.y, "binomial", "log", offset=offset)[0]
        assert deviance == pytest.approx(-2 * loglik, abs=1e-6)


@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_boundary_fit_estimates_theta(link):
    data = simulate_ramp("poisson")
    data["y"] *= np.arange(60) % 4
    model, design = fr.glm("y ~ x", data, "negative_binomial", link), fr.model_matrix("~ x", data)
    below, at_estimate, above = (
        maximize_with_slsqp(design, data.y, "negative_binomial", link, ratio * model.theta)[0]
        for ratio in (0.98, 1, 1.02)
    )
    assert model.loglik == pytest.approx(at_estimate, abs=1e-6) and at_estimate > max(below, above)
    assert model.se.isna().all()


def test_update_from_boundary_fit_to_interior_fit_has_standard_errors():
    model = fr.glm("y ~ x + g", simulate_ramp("poisson"), "poisson", "identity")
    assert model.update("y ~ g").se.notna().all()
    assert model.step(criterion="bic").se.isna().all()


def test_log_binomial_separation_is_not_a_boundary():
    data = {"g": list("aaaabbbb"), "y": [1, 0, 1, 0, 0, 0, 0, 0]}
    with pytest.warns(fr.FormregWarning, match="separation by 'g'"):
        model = fr.glm("y ~ g", data, "binomial", "log")
    assert model.se.notna().all() and "boundary" not in str(model.summary())


def test_infeasible_constraints_raise():
    with pytest.raises(fr.FitError, match="Add an intercept"):
        fr.glm("y ~ 0 + x", {"x": [-1, 1, 2], "y": [1, 2, 3]}, "poisson", "identity")
