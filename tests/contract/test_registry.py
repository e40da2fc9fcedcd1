"""Each estimator's function, options class, saved record and type aliases agree."""

import inspect
from dataclasses import fields
from typing import get_args

import pytest

import formreg as fr
from formreg.api.registry import ESTIMATORS
from formreg.estimators.base import ResidualKind
from formreg.estimators.covariance.estimator import CovarianceKind
from formreg.estimators.covariance_matrix import COVARIANCE_KINDS
from formreg.estimators.response import RESIDUAL_KINDS, FamilyName, LinkName
from formreg.estimators.robust.psi import PSI_FUNCTIONS, PsiName
from formreg.numerics.families.exponential import FAMILIES
from formreg.numerics.families.links import LINKS
from formreg.serialization import schema
from tests.contract.examples import EXAMPLES, parametrize_examples

SHARED_DEFAULTS = {"subset": None, "missing": "drop", "hierarchy": "as_written", "env": None}
parametrize_estimators = pytest.mark.parametrize("name", ESTIMATORS)


def test_every_registered_estimator_has_an_example():
    assert {example.estimator_name for example in EXAMPLES.values()} == set(ESTIMATORS)


@parametrize_estimators
def test_function_is_exported_under_its_registered_name(name):
    function, estimator_class, model_class = ESTIMATORS[name]
    assert getattr(fr, estimator_class.name) is function
    assert {estimator_class.name, model_class.__name__} <= set(fr.__all__)


@parametrize_estimators
def test_signature_has_the_fields_and_defaults_of_the_estimator(name):
    function, estimator_class, _ = ESTIMATORS[name]
    parameters = inspect.signature(function).parameters
    assert list(parameters)[:2] == ["formula", "data"]
    defaults = {key: parameter.default for key, parameter in list(parameters.items())[2:]}
    assert defaults.pop("weights", None) is None
    expected = SHARED_DEFAULTS | {option.name: option.default for option in fields(estimator_class)}
    assert defaults.keys() == expected.keys()
    for key, default in defaults.items():
        assert default is inspect.Parameter.empty or default == expected[key], key


@parametrize_estimators
def test_options_record_has_the_fields_of_the_estimator(name):
    estimator_class = ESTIMATORS[name].estimator_class
    expected = {*schema.Options.__struct_fields__, *(item.name for item in fields(estimator_class))}
    assert set(estimator_class.options_record.__struct_fields__) == expected


@parametrize_estimators
def test_every_option_has_help_text(name):
    assert all(option.metadata["help"] for option in fields(ESTIMATORS[name].estimator_class))


@parametrize_examples()
def test_function_returns_the_registered_model_class(example):
    assert type(example.fit_model()) is ESTIMATORS[example.estimator_name].model_class


@pytest.mark.parametrize(
    ("alias", "table"),
    [
        (FamilyName, FAMILIES),
        (LinkName, LINKS),
        (CovarianceKind, COVARIANCE_KINDS),
        (ResidualKind, RESIDUAL_KINDS),
        (PsiName, PSI_FUNCTIONS),
    ],
    ids=lambda value: getattr(value, "__name__", "table"),
)
def test_literal_alias_equals_its_run_time_table(alias, table):
    assert sorted(get_args(alias.__value__)) == sorted(table)
