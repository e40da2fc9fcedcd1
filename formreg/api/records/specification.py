"""The saved form of a model's formula and options."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, cast

import numpy as np
from msgspec.structs import asdict

from formreg.api.estimator_rows import list_row_options
from formreg.api.records.formulas import (
    deserialize_formula,
    deserialize_variable,
    serialize_formula,
    serialize_variable,
)
from formreg.api.specification import ModelSpecification
from formreg.design.expressions.labeled_constants import AxisLabels, attach_labels, get_labels
from formreg.design.expressions.user_functions import OmittedValue, convert_env_value
from formreg.estimators.base import Estimator
from formreg.estimators.tuning.folds import FoldOptions, FoldsArgument
from formreg.formula.formula import Formula
from formreg.serialization import schema
from formreg.serialization.values import decode_constant, encode_constant, encode_value

# The options of every estimator whose value is a Variable or None.
_VARIABLE_OPTIONS = ("weights", "subset")


def _serialize_env(specification: ModelSpecification[Any]) -> schema.Environment:
    """Return the constants that the terms use, and the names of the entries to pass to `load`.

    Those entries are functions, and values that only `subset` reads. Per-row arrays are omitted.
    """
    env = specification.select_env(specification.list_variables(), keeps_subset=False)
    nodes = [
        node
        for variable in specification.list_variables()
        for node in variable.node.iterate_nodes()
    ]
    chunk = specification.source.get_schema_chunk() if specification.source else None
    coding_names = specification.find_coding_names()
    used_names = {getattr(node, "name", None) for node in nodes}
    constants = {
        name: convert_env_value(name, value)
        for name, value in env.items()
        if name in used_names
        and not callable(value)
        and (
            not (chunk and chunk.has_exact_name(name))
            or name in coding_names
            or np.ndim(value) == 0
        )
    }
    return schema.Environment(
        omitted_names=sorted(name for name, value in env.items() if callable(value)),
        constants={name: encode_constant(value) for name, value in constants.items()},
        # The index of any other Series is unused, and may hold identifiers.
        labels={
            name: schema.AxisLabels(
                column_names=labels.column_names,
                row_labels=labels.row_labels,
                has_default_index=labels.has_default_index,
            )
            for name, value in constants.items()
            if name in coding_names and (labels := get_labels(value)) != AxisLabels()
        },
    )


def _deserialize_env(record: schema.Environment, user_env: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved constants, with `user_env` or a placeholder for each omitted entry."""
    constants = {name: decode_constant(value) for name, value in record.constants.items()}
    for name, labels in record.labels.items():
        axis_labels = AxisLabels(
            column_names=labels.column_names,
            row_labels=labels.row_labels,
            has_default_index=labels.has_default_index,
        )
        constants[name] = attach_labels(constants[name], axis_labels)
    return {name: OmittedValue(name) for name in record.omitted_names} | dict(user_env) | constants


def serialize_fold_rule(rule: FoldsArgument) -> schema.FoldRule:
    """Return `rule`, or a marker if it has a label for each row."""
    saved_rule = cast("schema.FoldRule", FoldOptions(rule).drop_labels().rule)
    return schema.OMITTED_FOLD_LABELS if saved_rule == FoldOptions.OMITTED_LABELS else saved_rule


def deserialize_fold_rule(record: schema.FoldRule) -> schema.FoldRule:
    """Return the rule that `serialize_fold_rule` wrote as `record`."""
    return FoldOptions.OMITTED_LABELS if record == schema.OMITTED_FOLD_LABELS else record


def _convert_variables(
    options: dict[str, Any], estimator_class: type[Estimator[Any]], convert: Callable[[Any], object]
) -> None:
    """Apply `convert` in place to each variable of the per-row `options`."""
    kinds = list_row_options(estimator_class)
    for name in (*_VARIABLE_OPTIONS, *kinds):
        if value := options[name]:
            is_clusters = kinds.get(name) == "clusters"
            options[name] = tuple(map(convert, value)) if is_clusters else convert(value)


def serialize_specification(specification: ModelSpecification[Any]) -> schema.Call[Any]:
    """Return the record of the formula and the options, without any per-row array."""
    estimator = specification.estimator
    options: dict[str, Any] = specification.options | {"env": _serialize_env(specification)}
    _convert_variables(options, type(estimator), serialize_variable)
    if "folds" in options:
        options["folds"] = serialize_fold_rule(options["folds"])
    if options.get("penalties") is not None:
        options["penalties"] = np.asarray(options["penalties"], dtype=float)
    encoded_options = {name: encode_value(value) for name, value in options.items()}
    return schema.Call(
        function=estimator.get_registry_key(),
        text=str(specification),
        written_formula=str(specification.written_formula),
        formula=serialize_formula(specification.formula),
        # The constructor rejects a keyword that the schema lacks.
        options=estimator.options_record(**encoded_options),
        extra_variables=list(map(serialize_variable, specification.extra_variables)),
    )


def deserialize_specification(
    record: schema.Call[Any], estimator_class: type[Estimator[Any]], user_env: Mapping[str, Any]
) -> ModelSpecification[Any]:
    """Return the specification in `record`, which has no data source."""
    options = asdict(record.options)
    options["env"] = _deserialize_env(options["env"], user_env)
    _convert_variables(options, estimator_class, deserialize_variable)
    if "folds" in options:
        options["folds"] = deserialize_fold_rule(options["folds"])
    estimator_options = {
        option.name: options.pop(option.name) for option in fields(estimator_class)
    }
    return ModelSpecification(
        estimator=estimator_class(**estimator_options),
        written_formula=Formula(record.written_formula),
        formula=deserialize_formula(record.formula),
        source=None,
        extra_variables=tuple(map(deserialize_variable, record.extra_variables)),
        saved_text=record.text,
        **options,
    )
