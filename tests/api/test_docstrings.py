"""Every public parameter has a numpydoc entry."""

import inspect
import re

import pytest

import formreg as fr
from formreg.api.best_subsets import BestSubsets
from formreg.postestimation.diagnostics.boxcox import BoxCoxResult
from formreg.postestimation.hypothesis.wald import FTest
from formreg.reporting.summary import Summary
from formreg.tables.document import Document

EXPORTS = [getattr(fr, name) for name in fr.__all__]
RETURNED_CLASSES = [BestSubsets, BoxCoxResult, Document, FTest, Summary]


def list_public_members(cls):
    """Return the methods and property getters that `cls` defines or inherits within formreg."""
    members = (getattr(cls, name) for name in dir(cls) if not name.startswith("_"))
    functions = (getattr(member, "fget", getattr(member, "func", member)) for member in members)
    return [
        function
        for function in functions
        if inspect.isroutine(function)
        and getattr(function, "__module__", "").startswith("formreg.")
    ]


def list_public_callables():
    """Return the exports, and the members of exported and returned classes, once each."""
    classes = [*filter(inspect.isclass, EXPORTS), *RETURNED_CLASSES]
    members = (member for cls in classes for member in list_public_members(cls))
    return list(dict.fromkeys([*EXPORTS, *members]))


def list_public_parameters(target):
    """Return the names of the parameters of `target` that a user can pass."""
    if inspect.isclass(target) and issubclass(target, Exception):
        return []
    return [
        name
        for name in inspect.signature(target).parameters
        if name != "self" and not name.startswith("_")
    ]


def parse_documented_parameters(docstring):
    """Return the names in the Parameters section whose entries have a description."""
    section = re.search(r"(?ms)^Parameters\n-+\n(.*?)(?=^\w[\w ]*\n-+$|\Z)", docstring)
    headers = re.findall(r"(?m)^(\S.*)\n {4}\S", section[1]) if section else []
    return [name.strip("* ") for header in headers for name in header.split(" : ")[0].split(",")]


@pytest.mark.parametrize("target", list_public_callables(), ids=lambda target: target.__qualname__)
def test_docstring_has_one_entry_for_each_parameter(target):
    assert target.__doc__
    documented_names = parse_documented_parameters(inspect.cleandoc(target.__doc__))
    assert sorted(documented_names) == sorted(list_public_parameters(target))


@pytest.mark.parametrize(
    "function", list(filter(inspect.isfunction, EXPORTS)), ids=lambda function: function.__name__
)
def test_exported_function_documents_return_value_and_example(function):
    docstring = inspect.getdoc(function)
    assert "\nReturns\n-------\n" in docstring
    assert "\nExamples\n--------\n" in docstring
