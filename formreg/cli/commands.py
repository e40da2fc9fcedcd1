"""The commands: fit, anova, check, compare, step, predict and report."""

import re
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, get_args

import click
import pandas as pd

import formreg
from formreg.api.model import Model
from formreg.api.regression import AnovaType, RegressionModel, RowPolicy
from formreg.cli.estimator_options import parse_number_or_text
from formreg.cli.options import (
    FOLD_OPTIONS,
    READING_OPTIONS,
    create_data_file,
    create_model_options,
    drop_unset_options,
    fit_models,
    open_shared_source,
)
from formreg.data.dataset.file_search import find_files
from formreg.data.files import File
from formreg.errors import FormregError
from formreg.labels import flatten_outcome_label
from formreg.overwrite import check_output_path, create_file_keys
from formreg.postestimation.hypothesis.manova import MultivariateTest
from formreg.reporting.table_options import Statistic
from formreg.selection.criteria import CRITERION_TITLES
from formreg.tables.document import Document
lazy from formreg.cli.json_output import (
    convert_to_records,
    describe_model,
    describe_table,
    format_json,
)

_JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_SAVE_OPTION = click.option(
    "--save", metavar="MODEL.json", help="Save the model, for 'formreg predict'."
)
_OUTPUT_OPTION = click.option(
    "-o",
    "--output",
    "path",
    metavar="FILE",
    help="Also write .html, .md, .tex, .docx, .xlsx or .csv.",
)


_ANY_MODEL_OPTIONS = create_model_options(Model)
_REGRESSION_OPTIONS = create_model_options(RegressionModel)


class CliUsageError(click.ClickException):
    """An error in the command's arguments or data, which exits with status 2."""

    exit_code = 2


def _append_flag_names(message: str) -> str:
    """Return `message`, with the command-line flag for each Python keyword that it names."""
    known_flags = {
        flag
        for command in main.commands.values()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }
    flags: dict[str, None] = {}
    for name, value in re.findall(r"(\w+)=(False)?", message):
        suffix = name.replace("_", "-")
        candidates = [f"--no-{suffix}", f"--{suffix}"] if value else [f"--{suffix}"]
        flags |= dict.fromkeys([flag for flag in candidates if flag in known_flags][:1])
    return f"{message}\nOn the command line: {', '.join(flags)}." if flags else message


class _CommandGroup(click.Group):
    """Prints a FormregError as one message with status 2, and each warning as one line."""

    def invoke(self, ctx: click.Context) -> Any:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *args, **kwargs: click.echo(
                f"Warning: {message}", err=True
            )
            try:
                return super().invoke(ctx)
            except FormregError as error:
                raise CliUsageError(_append_flag_names(str(error))) from None


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(formreg.__version__, prog_name="formreg")
def main() -> None:
    """R's lm, summary, anova and step, on a CSV, spreadsheet, Parquet or other data file.

    FILE may be a quoted glob, or - for CSV on standard input.

    \b
      formreg fit "price ~ area * district" homes.csv
      formreg report "price ~ area" "price ~ area + age" homes.csv -o report.html
    """


def _resolve_input_file(file: str, options: dict[str, Any], *output_paths: str | None) -> File:
    """Return the data file, after checking that no output would replace it or another output."""
    data = create_data_file(file, options)
    paths = [Path(path).resolve() for path in output_paths if path]
    if len(set(paths)) < len(paths):
        raise CliUsageError("--save and --output must name different files.")
    for path in paths:
        check_output_path(path, create_file_keys(find_files(data)))
    return data


def _print_document(document: Document, output_path: str | None, json_value: object) -> None:
    """Print `json_value`, or `document` if that is None, and save `document` to `output_path`."""
    if output_path:
        document.save(output_path)
    click.echo(str(document) if json_value is None else format_json(json_value))


@main.command()
@click.argument("formula")
@click.argument("file")
@_ANY_MODEL_OPTIONS
@READING_OPTIONS
@_JSON_OPTION
@_SAVE_OPTION
@_OUTPUT_OPTION
def fit(
    formula: str, file: str, as_json: bool, save: str | None, path: str | None, **options: Any
) -> None:
    """Fit a model and print its summary.

    \b
      formreg fit "log(price) ~ log(area) + district" homes.csv --vcov HC3
      formreg fit "sold ~ price + area" homes.csv --family binomial --json
      formreg fit "price ~ .^2" homes.csv --model lasso --save model.json
    """
    [model] = fit_models([formula], _resolve_input_file(file, options, save, path), options)
    if save:
        model.save(save)
    _print_document(model.summary(), path, describe_model(model) if as_json else None)


@main.command()
@click.argument("formulas", metavar="FORMULA...", nargs=-1, required=True)
@click.argument("file")
@click.option(
    "--type", "anova_type", type=click.IntRange(1, 3), help="For one formula. [default: 1]"
)
@click.option(
    "--rows",
    type=click.Choice(["same", "common"]),
    default="same",
    help="'common' refits on the shared rows.",
)
@click.option(
    "--test",
    type=click.Choice(get_args(MultivariateTest.__value__)),
    help="For several responses. [default: pillai]",
)
@_REGRESSION_OPTIONS
@READING_OPTIONS
@_JSON_OPTION
@_OUTPUT_OPTION
def anova(
    formulas: tuple[str, ...],
    file: str,
    anova_type: AnovaType | None,
    rows: RowPolicy,
    test: MultivariateTest | None,
    as_json: bool,
    path: str | None,
    **options: Any,
) -> None:
    """Test one model's terms, or compare nested models.

    \b
      formreg anova "price ~ area * district" homes.csv --type 2
      formreg anova "price ~ area" "price ~ area * district" homes.csv
    """
    source = open_shared_source(formulas, _resolve_input_file(file, options, path), options)
    table = formreg.anova(
        *fit_models(formulas, source, options), type=anova_type, rows=rows, test=test
    )
    index_name = "model" if len(formulas) > 1 else "term"
    _print_document(table, path, describe_table(table, index_name) if as_json else None)


@main.command()
@click.argument("formula")
@click.argument("file")
@_REGRESSION_OPTIONS
@READING_OPTIONS
@_JSON_OPTION
@_OUTPUT_OPTION
def check(formula: str, file: str, as_json: bool, path: str | None, **options: Any) -> None:
    """Test a model's assumptions, or its instruments.

    \b
      formreg check "price ~ area + age" homes.csv
    """
    [model] = fit_models([formula], _resolve_input_file(file, options, path), options)
    table = model.check()
    _print_document(table, path, describe_table(table, "test") if as_json else None)


@main.command()
@click.argument("formulas", metavar="FORMULA...", nargs=-1, required=True)
@click.argument("file")
@click.option("--name", "names", multiple=True, help="A column's title. Once for each formula.")
@click.option(
    "--statistic",
    type=click.Choice(get_args(Statistic.__value__)),
    help="What to print below each estimate. [default: se]",
)
@click.option("--exponentiate", is_flag=True, help="Print odds or rate ratios.")
@click.option("--keep", multiple=True, metavar="TERM", help="A term to show. Repeatable.")
@click.option("--omit", multiple=True, metavar="TERM", help="A term to hide. Repeatable.")
@click.option("--digits", type=int, help="Decimal places. [default: 3]")
@click.option("--caption", help="The table's title.")
@_ANY_MODEL_OPTIONS
@READING_OPTIONS
@_JSON_OPTION
@_OUTPUT_OPTION
def compare(
    formulas: tuple[str, ...], file: str, as_json: bool, path: str | None, **options: Any
) -> None:
    """Print a publication table with a column for each model.

    \b
      formreg compare "price ~ area" "price ~ area + age | district" homes.csv -o table.tex
    """
    names = ("names", "statistic", "exponentiate", "keep", "omit", "digits", "caption")
    table_options = drop_unset_options({name: options.pop(name) for name in names})
    source = open_shared_source(formulas, _resolve_input_file(file, options, path), options)
    table = formreg.compare(*fit_models(formulas, source, options), **table_options)
    _print_document(table, path, describe_table(table, "term") if as_json else None)


@main.command()
@click.argument("formula")
@click.argument("file")
@click.option(
    "--direction",
    type=click.Choice(["backward", "forward", "both"]),
    help="[default: both with a scope, else backward]",
)
@click.option("--criterion", type=click.Choice(list(CRITERION_TITLES)), help="[default: aic]")
@click.option("--scope", metavar="FORMULA", help="The terms that may enter, such as '~ .^2'.")
@click.option("--keep", multiple=True, metavar="TERM", help="A term that stays. Repeatable.")
@click.option("--enter", type=float, help="For --criterion p. [default: 0.05]")
@click.option("--stay", type=float, help="For --criterion p. [default: 0.05]")
@click.option(
    "--protect-powers/--no-protect-powers",
    default=None,
    help="Keep x while I(x^2) stays. [default: protect]",
)
@click.option("--trace", is_flag=True, help="Show every step's candidates on standard error.")
@FOLD_OPTIONS
@_REGRESSION_OPTIONS
@READING_OPTIONS
@_JSON_OPTION
@_SAVE_OPTION
@_OUTPUT_OPTION
def step(
    formula: str, file: str, as_json: bool, save: str | None, path: str | None, **options: Any
) -> None:
    """Select terms stepwise, and print the path and the chosen model.

    \b
      formreg step "price ~ area + age + floor + garden" homes.csv --criterion bic
      formreg step "price ~ area + district" homes.csv --scope "~ .^2" --save model.json
    """
    names = (
        "direction",
        "criterion",
        "scope",
        "keep",
        "enter",
        "stay",
        "protect_powers",
        "trace",
        "folds",
        "seed",
    )
    search = drop_unset_options({name: options.pop(name) for name in names})
    [start] = fit_models([formula], _resolve_input_file(file, options, save, path), options)
    with redirect_stdout(sys.stderr):
        model = start.step(**search)
    if save:
        model.save(save)
    json_value = None
    if as_json:
        json_value = describe_model(model) | {"path": describe_table(model.path, "move")["rows"]}
    else:
        click.echo(f"{model.path}\n")
    _print_document(model.summary(), path, json_value)


@main.command()
@click.argument("model")
@click.argument("file")
@click.option("--interval", type=click.Choice(["confidence", "prediction"]))
@click.option("--level", type=float, help="[default: 0.95]")
@click.option("--scale", type=click.Choice(["response", "link"]), help="[default: response]")
@click.option("--se", is_flag=True, help="Add the standard error of each fitted mean.")
@click.option(
    "--random-effects/--no-random-effects",
    default=None,
    help="Whether a mixed model adds each group's effects. [default: it does]",
)
@click.option(
    "--weights",
    type=parse_number_or_text,
    metavar="COLUMN",
    help="The new rows' weights, for a prediction interval.",
)
@READING_OPTIONS
@_JSON_OPTION
@click.option(
    "-o", "--output", "path", metavar="FILE", help="Write .csv or .parquet, chunk by chunk."
)
def predict(model: str, file: str, as_json: bool, path: str | None, **options: Any) -> None:
    """Predict each row of FILE from a saved model, as CSV.

    \b
      formreg fit "price ~ area + district" homes.csv --save model.json
      formreg predict model.json homes.csv --interval prediction
    """
    data = _resolve_input_file(file, options, path)
    if path:
        if as_json:
            raise CliUsageError("--json prints the predictions, so it does not go with --output.")
        check_output_path(path, create_file_keys([model]))
    loaded_model, keywords = formreg.load(model), drop_unset_options(options)
    if "random_effects" in keywords and not loaded_model.formula.random_terms:
        raise CliUsageError(
            "--random-effects and --no-random-effects require a model from lmer or glmer, but "
            f"{model} has no random terms. Omit the option."
        )
    predictions = loaded_model.predict(data, to=path, **keywords)
    if not path:
        frame = pd.DataFrame(predictions)
        frame.columns = list(map(flatten_outcome_label, frame.columns))
        click.echo(
            format_json(convert_to_records(frame, None))
            if as_json
            else frame.to_csv(index=False, na_rep="NA", lineterminator="\n").rstrip()
        )


@main.command()
@click.argument("formulas", metavar="FORMULA...", nargs=-1, required=True)
@click.argument("file")
@click.option(
    "-o", "--output", "path", metavar="FILE", required=True, help="The report: .html or .docx."
)
@click.option("--title")
@click.option(
    "--step",
    "criterion",
    type=click.Choice(list(CRITERION_TITLES)),
    help="Add the model that stepwise search selects from the last.",
)
@_ANY_MODEL_OPTIONS
@READING_OPTIONS
def report(
    formulas: tuple[str, ...],
    file: str,
    path: str,
    title: str | None,
    criterion: str | None,
    **options: Any,
) -> None:
    """Write a report with tables, checks and plots.

    \b
      formreg report "price ~ area" "price ~ area * district" homes.csv -o report.html
    """
    source = open_shared_source(formulas, _resolve_input_file(file, options, path), options)
    search = drop_unset_options(
        {name: options.pop(name) for name in ("folds", "seed") if criterion}
    )
    models = fit_models(formulas, source, options)
    if criterion:
        if not hasattr(models[-1], "step"):
            raise CliUsageError("--step needs a model with standard errors, such as lm or glm.")
        models.append(models[-1].step(criterion=criterion, **search))
    formreg.report(*models, path=path, title=title)
    click.echo(f"Wrote {path}", err=True)
