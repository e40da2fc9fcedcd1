"""The negative binomial with a known theta."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, stats

import formreg as fr
from formreg.cli import main
from tests.datasets import simulate_dataset


@pytest.fixture
def model(d):
    return fr.glm("count ~ x + u", d, "negative_binomial", theta=2)


def compute_loglik(counts, mean, theta=2):
    return stats.nbinom.logpmf(counts, theta, theta / (theta + mean)).sum()


def test_fixed_theta_fit_has_unit_dispersion_and_no_extra_parameter(d, model):
    design, mean = np.asarray(fr.model_matrix("~ x + u", d)), model.fitted.to_numpy()
    assert_allclose(design.T @ ((d["count"] - mean) / (1 + mean / 2)), 0, atol=1e-6)
    information = (design.T * (mean / (1 + mean / 2))) @ design
    assert_allclose(model.vcov, np.linalg.inv(information), rtol=1e-5)
    assert model.aic == pytest.approx(-2 * compute_loglik(d["count"], mean) + 2 * 3)
    assert (model.theta, model.dispersion) == (2, 1)
    assert "Theta: 2 (fixed)" in str(model.summary())


def test_submodels_keep_fixed_theta(model):
    reduced = model.update(". ~ . - u")
    change = reduced.deviance - model.deviance
    assert model.drop1()["aic"]["u"] == pytest.approx(reduced.aic)
    assert model.anova(type=2)["statistic"]["u"] == pytest.approx(change)
    assert fr.anova(reduced, model)["statistic"].iloc[1] == pytest.approx(change)
    selected = model.step(criterion="bic")
    assert selected.theta == 2 and selected.aic == pytest.approx(reduced.aic)


def test_profile_interval_keeps_fixed_theta(d, model):
    for limit in model.confint().loc["x"]:
        profiled = optimize.minimize(
            lambda b, limit=limit: (
                -compute_loglik(d["count"], np.exp(b[0] + limit * d.x + b[1] * d.u))
            ),
            [0, 0],
        )
        assert 2 * (model.loglik + profiled.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-5)


def test_cross_validation_keeps_fixed_theta(d, model):
    folds = d.index.to_numpy() % 3
    errors = [
        d["count"][folds == fold] - model.update(data=d[folds != fold]).predict(d[folds == fold])
        for fold in range(3)
    ]
    expected = np.square(np.concatenate(errors)).mean()
    assert fr.cross_validate(model, folds=folds)["mse"].iloc[0] == pytest.approx(expected)


def test_update_changes_or_drops_theta(d, model):
    assert model.update(theta=5).theta == 5
    assert model.update(theta=None).theta == fr.glm("count ~ x + u", d, "negative_binomial").theta
    assert np.isnan(model.update(family="poisson").theta)
    with pytest.raises(fr.OptionError, match="negative_binomial"):
        model.update(family="poisson", theta=2)


@pytest.mark.parametrize("theta", [0, -1, np.inf, np.nan, "2", True, [2]])
def test_invalid_theta_raises(d, theta):
    with pytest.raises(fr.OptionError, match="theta must be"):
        fr.glm("count ~ x", d, "negative_binomial", theta=theta)


@pytest.mark.parametrize("theta", [3, None])
def test_nested_models_require_the_same_theta(model, theta):
    with pytest.raises(fr.ComparisonError, match="same theta"):
        fr.anova(model.update(". ~ x", theta=theta), model)


def test_save_and_load_preserve_fixed_theta(d, model, tmp_path):
    model.save(tmp_path / "model.json")
    assert str(fr.load(tmp_path / "model.json").summary()) == str(model.summary())
    assert fr.load(tmp_path / "model.json", data=d).update(". ~ x").theta == 2


def test_version_1_model_accepts_theta():
    directory = Path(__file__).parents[1] / "saved"
    model = fr.load(directory / "1" / "negative_binomial.json")
    assert model.update(data=simulate_dataset(), theta=2).theta == 2


def test_command_line_accepts_theta(d, tmp_path):
    d.to_csv(tmp_path / "counts.csv", index=False)
    arguments = ["fit", "count ~ x", str(tmp_path / "counts.csv"), "--theta", "2"]
    result = CliRunner().invoke(main, [*arguments, "--family", "negative_binomial"])
    assert "Theta: 2 (fixed)" in result.output
    assert "family='negative_binomial'" in CliRunner().invoke(main, arguments).output
