"""The saved form of a design, of a random-effects design, and of row counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from formreg.data.metadata import SourceMetadata
from formreg.data.text.formats import TextFormat
from formreg.data.values import Contrast
from formreg.design.encoding.variables import CategoricalEncoding, NumericEncoding, VariableEncoding
from formreg.design.groups import GroupLevels
from formreg.design.random_effects import Grouping, RandomDesign, split_by_grouping
from formreg.design.sample_metadata import RowCounts
from formreg.design.spec import DesignSpec
from formreg.design.variable_levels import VariableLevels, convert_level_values
from formreg.formula.formula import Formula
from formreg.formula.terms import Term, Variable
from formreg.serialization import schema
from formreg.serialization.values import encode_value


def _serialize_encoding(
    encoding: VariableEncoding,
) -> schema.NumericEncoding | schema.CategoricalEncoding:
    """Return the record of one variable's encoding."""
    if isinstance(encoding, NumericEncoding):
        return schema.NumericEncoding(suffixes=encoding.suffixes, resolution=encoding.resolution)
    contrast = encoding.contrast
    return schema.CategoricalEncoding(
        levels=encoding.levels,
        contrast=contrast.kind,
        base=contrast.base,
        matrix=contrast.matrix,
        column_names=contrast.column_names,
    )


def _deserialize_encoding(
    record: schema.NumericEncoding | schema.CategoricalEncoding,
) -> VariableEncoding:
    """Return the variable encoding in `record`."""
    if isinstance(record, schema.NumericEncoding):
        return NumericEncoding(suffixes=record.suffixes, resolution=record.resolution)
    contrast = Contrast(
        kind=record.contrast,
        base=record.base,
        matrix=record.matrix,
        column_names=record.column_names,
    )
    return CategoricalEncoding(levels=record.levels, contrast=contrast)


def _serialize_source_metadata(metadata: SourceMetadata) -> schema.SourceMetadata:
    """Return the record of `metadata`."""
    return schema.SourceMetadata(
        notes=metadata.notes,
        text_formats={
            name: schema.TextFormat(kind=text_format.kind, pattern=text_format.pattern)
            for name, text_format in metadata.text_formats.items()
        },
        variable_labels=dict(metadata.variable_labels),
        value_labels=dict(metadata.value_labels),
        input_keys=sorted(key.hex() for key in metadata.input_keys),
    )


def _deserialize_source_metadata(record: schema.SourceMetadata) -> SourceMetadata:
    """Return the source metadata in `record`."""
    return SourceMetadata(
        notes=record.notes,
        text_formats={
            name: TextFormat(kind=text_format.kind, pattern=text_format.pattern)
            for name, text_format in record.text_formats.items()
        },
        variable_labels=record.variable_labels,
        value_labels=record.value_labels,
        input_keys=frozenset(map(bytes.fromhex, record.input_keys)),
    )


def serialize_design(spec: DesignSpec, weights: Variable | None) -> schema.Design:
    """Return the encodings and the transform state of `spec` and of the `weights` variable."""
    formula, level_code_state = spec.formula, spec.level_code_state
    variables = (*formula.list_variables(), weights)
    # Node keys are internal to the parser, so the file holds each node's source text.
    expression_by_key = {
        node.key: variable.source[node.start : node.end]
        for variable in filter(None, variables)
        for node in variable.node.iterate_nodes()
    }
    transform_states = []
    for key, parameters in spec.transform_state.items():
        # The key has one trailing apostrophe for each earlier stage of the transform.
        node_key = key.rstrip("'")
        if key not in level_code_state and node_key in expression_by_key:
            state = schema.TransformState(
                expression=expression_by_key[node_key],
                stage_index=len(key) - len(node_key),
                parameters=encode_value(parameters),
            )
            transform_states.append(state)
    return schema.Design(
        encodings=[
            _serialize_encoding(spec.encodings[variable.key]) for variable in formula.variables
        ],
        transform_states=transform_states,
        source=_serialize_source_metadata(spec.source_metadata),
        level_codes={
            expression_by_key[key]: levels
            for key, levels in level_code_state.items()
            if key in expression_by_key
        },
    )


def deserialize_design(record: schema.Design, formula: Formula, env: dict[str, Any]) -> DesignSpec:
    """Return the design of `formula` that was saved as `record`."""
    transform_state: dict[str, list[Any]] = {}
    for state in record.transform_states:
        key = Variable.parse_text(state.expression).key + "'" * state.stage_index
        transform_state[key] = list(map(float, state.parameters))
    for expression, levels in record.level_codes.items():
        transform_state[Variable.parse_text(expression).key] = levels
    pairs = zip(formula.variables, record.encodings, strict=True)
    return DesignSpec(
        formula=formula,
        encodings={variable.key: _deserialize_encoding(encoding) for variable, encoding in pairs},
        env=env,
        transform_state=transform_state,
        source_metadata=_deserialize_source_metadata(record.source),
    )


def serialize_group_levels(
    levels: GroupLevels, term_specs: Sequence[DesignSpec] = ()
) -> schema.Grouping:
    """Return the `levels` of a grouping, and the design of each of its random terms."""
    return schema.Grouping(
        variable_levels=[
            schema.VariableLevels(kind=entry.kind, values=entry.values.tolist())
            for entry in levels.variable_levels
        ],
        level_codes=levels.level_codes.tolist() if len(levels.variable_levels) > 1 else [],
        term_designs=[serialize_design(spec, None) for spec in term_specs],
    )


def serialize_random_design(design: RandomDesign) -> schema.RandomDesign:
    """Return the record of `design`. Its terms are saved with the formula."""
    groupings = [
        serialize_group_levels(grouping.group_levels, grouping.term_specs)
        for grouping in design.groupings
    ]
    return schema.RandomDesign(groupings=groupings)


def deserialize_group_levels(record: schema.Grouping, term: Term) -> GroupLevels:
    """Return the levels of the grouping `term` that were saved in `record`."""
    variable_levels = tuple(
        VariableLevels(entry.kind, convert_level_values(entry.values))
        for entry in record.variable_levels
    )
    if not record.level_codes:
        return GroupLevels(term, variable_levels, np.arange(len(variable_levels[0]))[None])
    level_codes = np.array(record.level_codes, np.intp)
    return GroupLevels(term, variable_levels, level_codes)


def deserialize_random_design(
    record: schema.RandomDesign, formula: Formula, env: dict[str, Any]
) -> RandomDesign:
    """Return the random-effects design of `formula` that was saved as `record`."""
    groupings = []
    for terms, entry in zip(split_by_grouping(formula), record.groupings, strict=True):
        specs = tuple(
            deserialize_design(design, Formula.from_parts(None, term.effects), env)
            for term, design in zip(terms, entry.term_designs, strict=True)
        )
        levels = deserialize_group_levels(entry, terms[0].grouping)
        groupings.append(Grouping(terms, specs, levels))
    return RandomDesign(tuple(groupings))


def serialize_row_counts(counts: RowCounts) -> schema.RowCounts:
    """Return the record of `counts`."""
    return schema.RowCounts(
        read_count=counts.read_count,
        used_count=counts.used_count,
        zero_weight_count=counts.zero_weight_count,
        missing_counts=counts.missing_by_variable,
        total_weight=counts.total_weight,
        sum_log_weights=counts.sum_log_weights,
    )


def deserialize_row_counts(record: schema.RowCounts) -> RowCounts:
    """Return the row counts in `record`."""
    return RowCounts(
        read_count=record.read_count,
        used_count=record.used_count,
        zero_weight_count=record.zero_weight_count,
        missing_by_variable=record.missing_counts,
        total_weight=record.total_weight,
        sum_log_weights=record.sum_log_weights,
    )
