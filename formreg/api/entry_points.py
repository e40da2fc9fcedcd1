"""What every public function and method does on entry and exit."""

import inspect
from collections.abc import Callable
from functools import wraps

from formreg.api.r_keywords import check_r_keywords
from formreg.data.metadata import SourceMetadata
from formreg.data.write_detection import verify_once
from formreg.tables.document import Document
from formreg.tables.table import Table


def mark_public[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wrap a public entry point.

    The wrapper names the equivalent of an R keyword, checks shared columns for writes only once,
    and ties a returned table to the sources of the models among the positional arguments.
    """
    code = function.__code__
    parameters = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    # A function with **kwargs calls check_r_keywords itself.
    checks_keywords = not code.co_flags & inspect.CO_VARKEYWORDS

    @wraps(function)
    def call_public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if checks_keywords and not parameters.issuperset(kwargs):
            check_r_keywords(function.__name__, kwargs, parameters)
        with verify_once():
            result = function(*args, **kwargs)
        if isinstance(result, Document):
            sources = [
                metadata.fget(argument)
                for argument in args
                if (metadata := getattr(type(argument), "_source_metadata", None))
            ]
            attach_metadata(result, *sources)
        return result

    return call_public


def attach_metadata(document: Document, *sources: SourceMetadata) -> None:
    """Protect the files of `sources` from `document.save`, and add their labels to a table."""
    variable_labels: dict[str, str] = {}
    for metadata in sources:
        document.protect_inputs(metadata.input_keys)
        variable_labels |= metadata.variable_labels
    legend = SourceMetadata(variable_labels=variable_labels).format_legend()
    if isinstance(document, Table) and legend:
        document.notes = tuple(dict.fromkeys([*document.notes, legend]))


def mark_members_public[Class: type](cls: Class) -> Class:
    """Apply `mark_public` to each public method and property that `cls` defines."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if inspect.isfunction(member):
            setattr(cls, name, mark_public(member))
        elif isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(mark_public(member.fget)))
    return cls
