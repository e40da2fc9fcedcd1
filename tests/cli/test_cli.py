"""The formreg command."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import formreg as fr
from formreg.api.registry import ESTIMATORS
from formreg.cli import main


@pytest.fixture
def run_command(d, tmp_path, monkeypatch):
    """A function that runs formreg in a temporary directory that contains d.csv."""
    monkeypatch.chdir(tmp_path)
    d.to_csv("d.csv", index=False)
    return lambda *arguments, **options: CliRunner().invoke(
        main, arguments, catch_exceptions=False, **options
    )


def test_fit_prints_summary_for_file_and_standard_input(run_command, d):
    expected = f"{fr.lm('y ~ x * g', d, weights='w', cluster=['h', 'count']).summary()}\n"
    options = ("--weights", "w", "--cluster", "h", "--cluster", "count")
    assert run_command("fit", "y ~ x * g", "d.csv", *options).stdout == expected
    assert (
        run_command("fit", "y ~ x * g", "-", *options, input=d.to_csv(sep=";")).stdout == expected
    )


@pytest.mark.parametrize(
    ("arguments", "fit_model"),
    [
        ("--family poisson", lambda d: fr.glm("count ~ x + I(-x)", d, "poisson")),
        (
            "--model elastic_net --l1-ratio 0.2 --penalty 0.1",
            lambda d: fr.elastic_net("count ~ x + I(-x)", d, l1_ratio=0.2, penalty=0.1),
        ),
        ("--model pcr --folds h", lambda d: fr.pcr("count ~ x + I(-x)", d, folds="h")),
    ],
)
def test_fit_json_has_full_precision_estimates(run_command, d, arguments, fit_model):
    output = json.loads(
        run_command("fit", "count ~ x + I(-x)", "d.csv", "--json", *arguments.split()).stdout,
        parse_constant=pytest.fail,
    )
    assert_allclose(pd.DataFrame(output["coefficients"])["estimate"], fit_model(d).coef)


def test_fit_json_has_the_instrument_diagnostics(run_command, d):
    formula = "y ~ 1 | x ~ z + u"
    rows = json.loads(run_command("fit", formula, "d.csv", "--json").stdout)["diagnostics"]
    statistics = {row["test"]: row["statistic"] for row in rows}
    assert statistics == pytest.approx(fr.lm(formula, d).check()["statistic"].to_dict())


def test_anova_and_step_print_json(run_command, d):
    rows = json.loads(run_command("anova", "y ~ x", "y ~ x + g", "d.csv", "--json").stdout)["rows"]
    assert rows[1]["p_value"] == pytest.approx(fr.lm("y ~ x + g", d).anova()["p_value"]["g"])
    output = json.loads(
        run_command(
            "step", "y ~ x + z + u", "d.csv", "--criterion", "bic", "--trace", "--json"
        ).stdout
    )
    assert [row["move"] for row in output["path"]] == ["<start>", "- u"]


def test_predict_reads_saved_model(run_command, d):
    run_command("fit", "y ~ poly(x, 2)", "d.csv", "--save", "m.json")
    predictions = pd.read_csv(
        io.StringIO(run_command("predict", "m.json", "d.csv", "--interval", "prediction").stdout)
    )
    assert_allclose(predictions, fr.lm("y ~ poly(x, 2)", d).predict(d, "prediction"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit y~xx d.csv", "no column 'xx'"),
        ("fit y~x absent.csv", "no file"),
        ("fit y~x d.csv --k 3", "--k is not an option of lm"),
        ("fit y~x d.csv --save d.csv", "is an input"),
        ("fit y~x *.csv -o ./d.csv", "is an input"),
        ("report y~x d.csv -o d.csv", "is an input"),
        ("fit y~x d.csv --save a.html -o a.html", "different files"),
        ("anova y~x y~x+cut(z,c(0,1,9)) d.csv", "On the command line: --rows"),
        ("anova y~x y~z+u d.csv", "not nested"),
        ("predict d.csv d.csv", "not a saved model"),
    ],
)
def test_usage_error_prints_message_and_exits_with_status_2(run_command, arguments, message):
    original_bytes = Path("d.csv").read_bytes()
    result = run_command(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert Path("d.csv").read_bytes() == original_bytes


def test_omitted_required_option_is_a_usage_error(run_command, monkeypatch):
    entry = ESTIMATORS["glm"]._replace(function=lambda formula, data, family: None)
    monkeypatch.setitem(ESTIMATORS, "glm", entry)
    result = run_command("fit", "y ~ x", "d.csv", "--model", "glm")
    assert result.exit_code == 2
    assert "--model glm requires --family" in result.stderr


def test_help_has_examples_and_version_is_printed(run_command):
    assert all(f"formreg {name} " in run_command(name, "--help").stdout for name in main.commands)
    assert fr.__version__ in run_command("--version").stdout


def test_report_passes_folds_to_stepwise_search(run_command):
    result = run_command(
        "report", "y ~ x + u", "d.csv", "-o", "r.html", "--step", "cv", "--folds", "999"
    )
    assert "999 folds but only 120 rows" in result.output


def test_compare_prints_and_saves_the_publication_table(run_command, d):
    formulas = ["y ~ x", "y ~ x + z | g"]
    models = [fr.lm(formula, d, cluster="h") for formula in formulas]
    expected = fr.compare(*models, names=["Pooled", "Within"], omit="Intercept", statistic="ci")
    options = "--cluster h --name Pooled --name Within --omit Intercept --statistic ci -o t.tex"
    assert run_command("compare", *formulas, "d.csv", *options.split()).stdout == f"{expected}\n"
    assert Path("t.tex").read_text("utf-8") == expected.to_latex()
    rows = json.loads(run_command("compare", *formulas, "d.csv", "--json").stdout)["rows"]
    assert {row["term"]: row["(2)"] for row in rows}["z"] == pytest.approx(models[1].coef["z"])


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ g | x ~ z + u"])
def test_check_prints_the_tests_of_the_model(run_command, d, formula):
    expected = fr.lm(formula, d).check()
    assert run_command("check", formula, "d.csv").stdout == f"{expected}\n"
    rows = json.loads(run_command("check", formula, "d.csv", "--json").stdout)["rows"]
    assert_allclose([row["statistic"] for row in rows], expected["statistic"])
