"""Every operation works on every model, or raises OptionError naming it and the estimator."""

import io
import json
from collections.abc import Callable
from itertools import starmap
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib import pyplot
from numpy.testing import assert_allclose

import formreg as fr
from formreg.api.model import Model, PlotKind
from formreg.api.regression import RegressionModel
from formreg.cli import main
from tests.contract.examples import Example, list_flat_names, parametrize_examples


class Operation(NamedTuple):
    """A call that each `model_class` has, and the word that names it in an error message."""

    model_class: type
    keyword: str
    run: Callable[[Any, Example], Any]


def define_operation(method_name, *arguments, model_class=RegressionModel, keyword="", **options):
    """Return the operation that calls `method_name` with fixed `arguments` and `options`."""
    return Operation(
        model_class,
        keyword or method_name,
        lambda model, example: getattr(model, method_name)(*arguments, **options),
    )


OPERATIONS = {
    **{
        f"{kind}_interval": define_operation("predict", None, kind, model_class=Model, keyword=kind)
        for kind in ("confidence", "prediction")
    },
    "best_subsets": define_operation("best_subsets", model_class=Model),
    **{f"anova_{kind}": define_operation("anova", type=kind) for kind in (1, 2, 3)},
    **{
        name: define_operation(name)
        for name in ("drop1", "influence", "dfbetas", "check", "vif", "correlations", "aliases")
    },
    **{
        f"step_{name}": define_operation("step", criterion=name, keyword=name)
        for name in ("aic", "cp")
    },
    "step_p": Operation(
        RegressionModel, "step", lambda model, example: model.step(criterion="p").path
    ),
    "step_cv": Operation(
        RegressionModel,
        "cv",
        lambda model, example: model.step(criterion="cv", folds=example.folds),
    ),
    "add1": Operation(
        RegressionModel, "add1", lambda model, example: model.add1(f"~ . + {example.extra_term}")
    ),
    "means": Operation(
        RegressionModel, "means", lambda model, example: model.means(example.factor)
    ),
    "contrasts": Operation(
        RegressionModel,
        "contrasts",
        lambda model, example: model.contrasts(example.factor, "poly", adjust="dunnett"),
    ),
    "pairwise": Operation(
        RegressionModel, "pairwise", lambda model, example: model.pairwise(example.factor)
    ),
    **{name: define_operation(name) for name in ("marginal_effects", "average_predictions")},
    "estimate": Operation(
        RegressionModel,
        "estimate",
        lambda model, example: model.estimate(f"exp({list_flat_names(model.coef.index)[0]})"),
    ),
    "slopes": Operation(
        RegressionModel,
        "slopes",
        lambda model, example: (
            example.covariate and model.slopes(example.covariate, example.factor)
        ),
    ),
}


@parametrize_examples(with_searches=False)
def test_operation_works_or_raises_option_error_naming_both(example, subtests):
    assert set(example.unsupported) <= OPERATIONS.keys()
    model = example.fit_model()
    for name, operation in OPERATIONS.items():
        if not isinstance(model, operation.model_class):
            continue
        with subtests.test(name):
            if name in example.unsupported:
                with pytest.raises(fr.OptionError, match=operation.keyword) as error:
                    operation.run(model, example)
                assert example.function_name in str(error.value)
            else:
                assert str(operation.run(model, example))


@parametrize_examples()
def test_summary_and_compare_show_the_estimates(example):
    model = example.fit_model()
    summary = str(model.summary())
    assert f"{example.function_name}(" in summary
    assert repr(model)
    table = fr.compare(model, model.update(subset=example.subset), names=["all", "subset"])
    assert str(model.nobs) in str(table)
    if hasattr(model, "coef"):
        estimates = model.coef.dropna()
        names = list_flat_names(estimates.index)
        assert all(name in summary for name in estimates.index.get_level_values(-1))
        assert_allclose(table["all"][names], estimates)
        assert_allclose(model.table()["estimate"][names], estimates)
        assert model.table().to_latex()


@parametrize_examples(with_searches=False)
def test_cross_validation_equals_refitting_each_fold(example):
    data, model = example.simulate_data(), example.fit_model()
    if isinstance(example.folds, str):
        folds = data[example.folds].to_numpy()
    else:
        folds = np.arange(len(data)) % example.folds
    predictions = pd.concat(
        example.fit_model(data[folds != fold]).predict(data[folds == fold])
        for fold in np.unique(folds)
    )
    errors = model.fitted + model.resid("response") - predictions
    weights = data[example.options["weights"]] if "weights" in example.options else None
    expected = np.average(pd.DataFrame(errors**2).sum(axis=1)[data.index], weights=weights)
    assert fr.cross_validate(model, folds=folds)["mse"].item() == pytest.approx(expected, 1e-6)


@parametrize_examples(with_searches=False)
def test_plot_has_data_or_raises_option_error_naming_both(example):
    model, drawn_kinds, message_by_kind = example.fit_model(), set(), {}
    for kind in get_args(PlotKind.__value__):
        try:
            figure = model.plot(kind)
        except fr.OptionError as error:
            message_by_kind[kind] = str(error)
            continue
        pyplot.close(figure)
        assert all(ax.has_data() for ax in figure.axes), kind
        drawn_kinds.add(kind)
    assert {"diagnostics", "fit", "effects"} <= drawn_kinds
    for kind, message in message_by_kind.items():
        assert kind in message
        assert example.function_name in message


@parametrize_examples(with_searches=False)
def test_report_omits_no_section(example, tmp_path):
    fr.report(example.fit_model(), path=tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert text.count("data:image/png") >= 2
    assert f"{example.function_name}(" in text
    assert "Not shown" not in text


def format_flag(name, value):
    """Return the command-line argument that sets the option `name` to `value`."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={','.join(map(str, value)) if isinstance(value, list) else value}"


@parametrize_examples(with_searches=False)
def test_command_line_fits_saves_and_predicts(example, tmp_path, monkeypatch):
    def run_command(*arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    example.simulate_data().to_parquet("data.parquet")
    model = example.fit_model()
    options = {"model": example.function_name, **example.options}
    arguments = [example.formula, "data.parquet", *starmap(format_flag, options.items())]
    description = json.loads(run_command("fit", *arguments, "--json", "--save", "model.json"))
    assert description["nobs"] == model.nobs
    assert str(fr.load("model.json").summary()) == str(model.summary())
    predictions = pd.read_csv(io.StringIO(run_command("predict", "model.json", "data.parquet")))
    assert_allclose(predictions, pd.DataFrame(model.fitted), example.rtol)
    if isinstance(model, RegressionModel):
        assert run_command("anova", *arguments) == f"{model.anova()}\n"


@parametrize_examples(with_searches=False)
def test_member_of_another_estimator_raises_option_error_naming_both(example):
    model = example.fit_model()
    for name in {"anova", "se", "aic", "boxcox", "penalty", "random_effects"} - set(dir(model)):
        assert not hasattr(model, name)
        with pytest.raises(fr.OptionError, match=f"{name} .* {example.function_name}"):
            getattr(model, name)
    with pytest.raises(AttributeError, match="no attribute 'misspelled'"):
        _ = model.misspelled
