"""Command-line options generated from the fields of the registered estimators."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, get_args, get_origin

import click

from formreg.estimators.base import Estimator

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def parse_number_or_text(text: str) -> int | float | str:
    """Return `text` as an int or a float if it is one, and unchanged otherwise."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def _parse_number_list(text: str) -> list[float]:
    """Return the comma-separated numbers in `text`."""
    return [float(part) for part in text.split(",")]


def create_estimator_options(estimator_classes: Iterable[type[Estimator[Any]]]) -> list[Decorator]:
    """Return a click option for each distinct field name of `estimator_classes`."""
    fields_by_name: dict[str, list[Field[Any]]] = {}
    for estimator_class in estimator_classes:
        for option in fields(estimator_class):
            fields_by_name.setdefault(option.name, []).append(option)
    return [create_option(*options) for options in fields_by_name.values()]


def create_option(*options: Field[Any]) -> Decorator:
    """Return the click option for fields of one name, which accepts the values of any of them.

    If it is omitted, the estimator's default applies.
    """
    flag, help_text = options[0].name.replace("_", "-"), _merge_help(options)
    if kind := options[0].metadata.get("rows"):
        is_repeatable = kind == "clusters"
        return click.option(f"--{flag}", multiple=is_repeatable, metavar="COLUMN", help=help_text)
    alternatives = list(
        dict.fromkeys(item for option in options for item in _list_alternatives(option.type))
    )
    if alternatives == [bool]:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=help_text)
    if all(isinstance(alternative, str) for alternative in alternatives):
        help_text += f" One of: {', '.join(alternatives)}."
        choice = click.Choice(alternatives)
        return click.option(f"--{flag}", type=choice, metavar="NAME", help=help_text)
    if alternatives in ([int], [float], [str]):
        return click.option(f"--{flag}", type=alternatives[0], help=help_text)
    if alternatives[0] == Sequence[float]:
        return click.option(f"--{flag}", type=_parse_number_list, metavar="A,B,...", help=help_text)
    return click.option(f"--{flag}", type=parse_number_or_text, metavar="VALUE", help=help_text)


def _merge_help(options: Sequence[Field[Any]]) -> str:
    """Return each distinct help text of `options`, with the first default that goes with it."""
    default_by_text: dict[str, object] = {}
    for option in options:
        default_by_text.setdefault(option.metadata["help"], option.default)
    return " ".join(
        text if default in (None, MISSING) else f"{text} [default: {default}]"
        for text, default in default_by_text.items()
    )


def _list_alternatives(annotation: Any) -> list[Any]:
    """Return the types and the literal values that `annotation` allows, apart from None."""
    if isinstance(annotation, TypeAliasType):
        return _list_alternatives(annotation.__value__)
    if isinstance(annotation, UnionType):
        return [item for member in get_args(annotation) for item in _list_alternatives(member)]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [] if annotation is NoneType else [annotation]
