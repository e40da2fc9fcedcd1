"""The formreg command on mixed models."""

import json

import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import formreg as fr
from formreg.cli import main
from tests.datasets import simulate_grouped_dataset


@pytest.fixture
def grouped(tmp_path, monkeypatch):
    """Grouped data, which the temporary working directory contains as d.csv."""
    monkeypatch.chdir(tmp_path)
    data = simulate_grouped_dataset()
    data.to_csv("d.csv", index=False)
    return data


def run_command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("options", ["--no-reml", "--family gaussian --df kenward_roger"])
def test_anova_passes_lmer_options_only_to_mixed_models(grouped, options):
    result = run_command("anova", "y ~ x", "y ~ x + (1 | h)", "d.csv", "--json", *options.split())
    expected = fr.lmer("y ~ x + (1 | h)", grouped, reml=False).loglik
    assert_allclose(json.loads(result.stdout)["rows"][1]["loglik"], expected)


def test_anova_passes_quadrature_points_only_to_mixed_models(grouped):
    formulas = "y > 2 ~ x", "y > 2 ~ x + (1 | h)"
    options = "--json", "--family", "binomial", "--quadrature-points", "7"
    result = run_command("anova", *formulas, "d.csv", *options)
    expected = fr.glmer(formulas[1], grouped, "binomial", quadrature_points=7).loglik
    assert_allclose(json.loads(result.stdout)["rows"][1]["loglik"], expected)


def test_mixed_model_option_is_refused_without_a_mixed_model(grouped):
    result = run_command("anova", "y ~ x", "y ~ x + z", "d.csv", "--no-reml")
    assert "--reml is not an option of lm" in result.stderr


def test_predict_gives_intervals_without_random_effects(grouped):
    run_command("fit", "y ~ x + (1 | h)", "d.csv", "--save", "model.json")
    arguments = "predict", "model.json", "d.csv", "--interval", "confidence", "--json"
    assert "--no-random-effects" in run_command(*arguments).stderr
    actual = pd.DataFrame(json.loads(run_command(*arguments, "--no-random-effects").stdout))
    model = fr.lmer("y ~ x + (1 | h)", grouped)
    assert_allclose(actual, model.predict(grouped, "confidence", random_effects=False))


def test_predict_refuses_random_effects_option_for_other_models(grouped):
    fr.lm("y ~ x", grouped).save("model.json")
    result = run_command("predict", "model.json", "d.csv", "--no-random-effects")
    assert result.exit_code == 2
    assert "model.json has no random terms" in result.stderr
