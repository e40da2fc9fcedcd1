"""The options that commands share, and their conversion to the arguments of the Python API."""

import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from formreg.api.model import Model
from formreg.api.registry import ESTIMATORS, list_function_names
from formreg.api.specification import list_column_names
from formreg.cli.estimator_options import Decorator, create_estimator_options, create_option
from formreg.data.chunk import Chunk, StreamingSource
from formreg.data.files import File
from formreg.data.sources import open_source
from formreg.errors import OptionError
from formreg.estimators.tuning.estimator import TunedEstimator
from formreg.formula.formula import convert_to_formula

_MIXED_ESTIMATORS = {"lmer", "glmer"}
_MIXED_MODEL_KEYWORDS = {"reml", "df", "quadrature_points"}


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options` to a command, in order."""

    def decorate_command(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate_command


def _parse_separator(text: str) -> str:
    """Return a tab character for its two spellings, and any other `text` unchanged."""
    return "\t" if text in ("tab", r"\t") else text


READING_OPTIONS = combine_options(
    click.option(
        "--sep",
        type=_parse_separator,
        metavar="CHAR",
        help="Field separator, or 'tab'. Detected if omitted.",
    ),
    click.option("--decimal", metavar="CHAR", help="Decimal mark: . or ,"),
    click.option("--thousands", metavar="CHAR", help="Mark between groups of digits."),
    click.option("--encoding", help="Text encoding, such as cp1252. [default: utf-8]"),
    click.option(
        "--sheet",
        metavar="NAME",
        help="Sheet of a workbook, or its position from 0.",
    ),
    click.option("--skip", type=int, help="Rows above the header."),
    click.option("--skip-footer", type=int, help="Rows below the data."),
    click.option(
        "--keep-default-na/--no-keep-default-na",
        default=None,
        help="Whether NA in a text column is missing. [default: it is]",
    ),
    click.option("--na", multiple=True, help="Text that means missing. Repeatable."),
    click.option("--date-format", help="How dates are written, such as %d/%m/%Y."),
)
FOLD_OPTIONS = combine_options(
    *(create_option(field) for field in fields(TunedEstimator) if field.name in ("folds", "seed"))
)
_ROW_OPTIONS = combine_options(
    click.option("--weights", metavar="COLUMN", help="A column, or an expression such as 1/sd^2."),
    click.option("--subset", metavar="CONDITION", help="The rows to use, such as 'age > 18'."),
    click.option("--missing", type=click.Choice(["drop", "raise"]), help="[default: drop]"),
    click.option(
        "--hierarchy",
        type=click.Choice(["as_written", "complete", "require"]),
        help="[default: as_written]",
    ),
)


def create_model_options(base_class: type[Model[Any]]) -> Decorator:
    """Return `--model` and the options of every estimator whose models are a `base_class`."""
    estimator_by_name = {
        name: ESTIMATORS[name].estimator_class
        for name in list_function_names()
        if issubclass(ESTIMATORS[name].model_class, base_class)
    }
    return combine_options(
        click.option(
            "--model",
            type=click.Choice(list(estimator_by_name)),
            help="[default: lm, glm, lmer, glmer or aov, by the formula and --family]",
        ),
        _ROW_OPTIONS,
        *create_estimator_options(estimator_by_name.values()),
    )


def drop_unset_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the command line set."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


def create_data_file(path: str, options: dict[str, Any]) -> File:
    """Return the `File` at `path`, and remove its reading options from `options`."""
    reading_options = {field.name: options.pop(field.name, None) for field in fields(File)}
    if path == "-":
        # A fit may read its data more than once, which a pipe does not allow.
        directory = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
        path = str(Path(directory, "standard input"))
        with Path(path).open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
    return File(path, **drop_unset_options(reading_options))


def open_shared_source(
    formulas: Sequence[str], file: File, options: Mapping[str, Any]
) -> Chunk | StreamingSource:
    """Open `file` once, with the columns that any of `formulas` or `options` may read."""
    option_values = [*options.values(), *options["cluster"]]
    parsed_formulas = list(map(convert_to_formula, formulas))
    return open_source(file, list_column_names(parsed_formulas, option_values))


def _choose_estimator(formula: str, keywords: Mapping[str, Any]) -> str:
    """Return the name of the fitting function: `--model`, or what the formula and family imply."""
    if "model" in keywords:
        return str(keywords["model"])
    parsed = convert_to_formula(formula)
    has_family = bool(keywords.keys() & {"family", "link", "theta"})
    if parsed.random_terms:
        return "lmer" if keywords.get("family", "gaussian") == "gaussian" else "glmer"
    if parsed.error_terms:
        return "aov"
    return "glm" if has_family else "lm"


def fit_models(
    formulas: Sequence[str], data: File | Chunk | StreamingSource, options: Mapping[str, Any]
) -> list[Any]:
    """Fit each of `formulas` with `options`.

    An option of mixed models alone, such as `reml`, applies to the formulas with random terms.
    """
    keywords = drop_unset_options(options)
    names = [_choose_estimator(formula, keywords) for formula in formulas]
    keywords.pop("model", None)
    mixed_keywords = _MIXED_MODEL_KEYWORDS if _MIXED_ESTIMATORS.intersection(names) else set()
    models = []
    for formula, name in zip(formulas, names, strict=True):
        omitted = set() if name in _MIXED_ESTIMATORS else mixed_keywords
        if name == "lmer" and keywords.get("family") == "gaussian":
            omitted = {"family"}
        model_keywords = {key: value for key, value in keywords.items() if key not in omitted}
        _check_keywords(name, model_keywords)
        models.append(ESTIMATORS[name].function(formula, data, **model_keywords))
    return models


def _check_keywords(estimator_name: str, keywords: Mapping[str, Any]) -> None:
    """Raise OptionError if `keywords` has an unsupported option, or lacks a required one."""
    parameters = inspect.signature(ESTIMATORS[estimator_name].function).parameters
    if unsupported := sorted(keywords.keys() - parameters.keys()):
        raise OptionError(
            f"--{unsupported[0].replace('_', '-')} is not an option of {estimator_name}. "
            "Choose another --model."
        )
    for parameter in list(parameters.values())[2:]:
        if parameter.default is parameter.empty and parameter.name not in keywords:
            flag = f"--{parameter.name.replace('_', '-')}"
            raise OptionError(f"--model {estimator_name} requires {flag}.")
