"""Exception and warning classes, message formatting, and option validation."""

import difflib
import importlib
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from types import ModuleType

import numpy as np
lazy from wcwidth import wcswidth

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"
# Characters of source text shown on each side of an error's span.
_CONTEXT_LENGTH = 36
_MAX_ITEM_LENGTH = 60
# difflib's time is quadratic in the length of the name.
_MAX_MATCHED_LENGTH = 100
_MIN_SIMILARITY = 0.7

_collected_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class FormregError(Exception):
    """Base class of all exceptions that formreg raises for invalid input or a failed fit.

    Examples
    --------
    >>> import formreg as fr
    >>> try:
    ...     fr.lm("y ~ x +", {"y": [1, 2, 4], "x": [1, 2, 3]})
    ... except fr.FormregError as error:
    ...     print(type(error).__name__)
    FormulaError
    """


class FormulaError(FormregError):
    """A formula, expression or hypothesis is invalid.

    Examples
    --------
    >>> import formreg as fr
    >>> fr.Formula("y ~ (x")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    formreg.errors.FormulaError: ...
    """


class DataError(FormregError):
    """The data cannot be read, or has values that the model does not accept.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"y": [1, 2, float("inf")], "x": [1, 2, 3]}
    >>> fr.lm("y ~ x", data)  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    formreg.errors.DataError: ...
    """


class ComparisonError(FormregError):
    """Models are not comparable, for example because their rows or responses differ.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"y": [1, 2, 4, 3], "x": [1, 2, 3, 4]}
    >>> models = fr.lm("y ~ 1", data), fr.lm("log(y) ~ x", data)
    >>> fr.anova(*models)  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    formreg.errors.ComparisonError: ...
    """


class FitError(FormregError):
    """A fit, or a statistic of a fitted model, cannot be computed.

    Examples
    --------
    >>> import formreg as fr
    >>> model = fr.lm("y ~ x", {"y": [1, 2], "x": [1, 3]})
    >>> model.check()  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    formreg.errors.FitError: ...
    """


class OptionError(FormregError, ValueError):
    """An option has an invalid value, or conflicts with another option.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"y": [1, 2, 4], "x": [1, 2, 3]}
    >>> fr.lm("y ~ x", data, vcov="HC9")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    formreg.errors.OptionError: ...
    """


class MissingExtraError(FormregError, ImportError):
    """An optional dependency is required but not installed.

    The message names the extra that installs it.

    Examples
    --------
    >>> import formreg as fr
    >>> issubclass(fr.MissingExtraError, ImportError)
    True
    """


class FormregWarning(UserWarning):
    """The input is valid but probably unintended, or the result may be unreliable.

    Examples
    --------
    Raise formreg's warnings as exceptions:

    >>> import warnings
    >>> import formreg as fr
    >>> with warnings.catch_warnings(action="error", category=fr.FormregWarning):
    ...     model = fr.lm("y ~ x", {"y": [1, 2, 4], "x": [1, 2, 3]})
    """


def emit_warning(message: str) -> None:
    """Issue `message` as a FormregWarning, attributed to the first caller outside formreg."""
    if (messages := _collected_warnings.get()) is not None:
        messages.append(message)
    else:
        warnings.warn(message, FormregWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives this thread's `emit_warning` messages, in place of the user.

    Unlike `warnings.catch_warnings`, this changes no process-wide state.
    """
    messages: list[str] = []
    with _collected_warnings.set(messages):
        yield messages


def format_source_error(message: str, source: str, start: int, end: int) -> str:
    """Return `message`, followed by an excerpt of `source` with carets under `start:end`."""
    end = min(end, start + 2 * _CONTEXT_LENGTH)
    excerpt_start, excerpt_end = max(0, start - _CONTEXT_LENGTH), end + _CONTEXT_LENGTH
    excerpt = "".join(
        character if character.isprintable() else " "
        for character in source[excerpt_start:excerpt_end]
    )
    prefix = ("..." if excerpt_start else "") + excerpt[: start - excerpt_start]
    span = excerpt[start - excerpt_start : end - excerpt_start]
    suffix = excerpt[end - excerpt_start :] + ("..." if excerpt_end < len(source) else "")
    carets = " " * wcswidth(prefix) + "^" * max(1, wcswidth(span))
    return f"{message}\n  {prefix}{span}{suffix}\n  {carets}"


def format_list(items: Iterable[object], max_items: int = 6) -> str:
    """Join the first `max_items` of `items` with commas, quoting and truncating strings."""
    head = list(islice(items, max_items + 1))
    formatted_items = [
        repr(item[:_MAX_ITEM_LENGTH]) if isinstance(item, str) else str(item)
        for item in head[:max_items]
    ]
    return ", ".join(formatted_items) + (", ..." if len(head) > max_items else "")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_suggestion(name: str, known_names: Collection[str], plural_noun: str) -> str:
    """Return a sentence with the `known_names` similar to `name`, or else a list of them."""
    name_by_casefold = {known_name.casefold(): known_name for known_name in known_names}
    matches = difflib.get_close_matches(
        name.casefold()[:_MAX_MATCHED_LENGTH], name_by_casefold, n=3, cutoff=_MIN_SIMILARITY
    )
    if matches:
        return f"Did you mean {' or '.join(repr(name_by_casefold[match]) for match in matches)}?"
    if known_names:
        return f"The {plural_noun} are {format_list(known_names, max_items=12)}."
    return f"There are no {plural_noun}."


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    """Raise OptionError unless the `value` of `option` is one of `choices`."""
    if not (isinstance(value, str | int | None) and value in choices):
        raise OptionError(
            f"{option} must be one of {format_list(choices, max_items=20)}, not {value!r}."
        )


def check_fraction(option: str, value: object) -> None:
    """Raise OptionError unless the `value` of `option` is a float in the open interval (0, 1)."""
    if not (isinstance(value, float | np.floating) and 0 < value < 1):
        raise OptionError(f"{option} must be a number between 0 and 1, not {value!r}.")


def check_flag(option: str, value: object) -> bool:
    """Return the `value` of `option` as a bool, or raise OptionError if it is not boolean."""
    if not isinstance(value, bool | np.bool_):
        raise OptionError(f"{option} must be True or False, not {value!r}.")
    return bool(value)


def check_count(option: str, value: object, minimum: int) -> None:
    """Raise OptionError unless the `value` of `option` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise OptionError(f"{option} must be an integer >= {minimum}, not {value!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise MissingExtraError that names `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError(
            f"{module.partition('.')[0]} is required but cannot be imported. Install formreg with "
            f"its '{extra}' extra (in a checkout, pip install '.[{extra}]')."
        ) from None
