"""Per-row options, such as `weights`, and per-row arrays in `env`, as columns of a data source."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from formreg.data.chunk import Chunk, DataSource, copy_value
from formreg.errors import DataError, FormulaError, OptionError
from formreg.formula.terms import Variable

# An option string with one of these was meant as an expression, and not as a column name.
_OPERATOR_CHARACTERS = "<>=()+*/&|!"


def attach_row_options(
    source: DataSource, env: Mapping[str, Any] | None, **options: object
) -> tuple[DataSource, dict[str, Any], dict[str, Variable]]:
    """Attach the per-row arrays in `env` and `options` to `source`.

    Return the extended source, a copy of `env`, and a variable for each option that is not None.
    Values are copied, so later changes by the caller do not affect the model.
    """
    if env is not None and not isinstance(env, Mapping):
        raise OptionError(f"env must be a dict of names, not {type(env).__name__}.")
    env_copy = {name: copy_value(value) for name, value in (env or {}).items()}
    source, variables = attach_row_variables(_attach_env_arrays(source, env_copy), options)
    return source, env_copy, variables


def attach_row_variables(
    source: DataSource, options: Mapping[str, object]
) -> tuple[DataSource, dict[str, Variable]]:
    """Return `source` with the arrays in `options`, and a variable for each that is not None."""
    variables = {}
    for option, value in options.items():
        if isinstance(value, Variable):
            variables[option] = value
        elif value is not None:
            source, variables[option] = resolve_row_option(source, option, value)
    return source, variables


def resolve_row_option(
    source: DataSource, option: str, value: object
) -> tuple[DataSource, Variable]:
    """Return `source` and the variable for the per-row `option` with the given `value`.

    `value` is a column name, an expression, or an array. An array is attached to the returned
    source as the extra column "(option)".
    """
    if isinstance(value, str):
        return source, _parse_option_text(source, option, value)
    if not isinstance(source, Chunk):
        raise OptionError(f"for data read in chunks, {option} must name a column, not be an array.")
    name = f"({option})"
    variable = replace(Variable.from_column_name(name), label=option)
    return source.attach_extra_columns({name: source.align_values(option, value)}), variable


def is_attached_array(variable: Variable) -> bool:
    """Return whether `variable` refers to an array that `resolve_row_option` attached."""
    return variable.key == f"`({variable.label})`"


def select_env_entries(env: Mapping[str, Any], variables: Iterable[Variable]) -> dict[str, Any]:
    """Return the entries of `env` that `variables` name or call."""
    nodes = (node for variable in variables for node in variable.node.iterate_nodes())
    names = {getattr(node, "name", None) or getattr(node, "function", None) for node in nodes}
    return {name: value for name, value in env.items() if name in names}


def _parse_option_text(source: DataSource, option: str, text: str) -> Variable:
    """Return the column of `source` named `text`, or else `text` parsed as an expression."""
    if text in source.columns or source.get_schema_chunk().store.find_name(text):
        return Variable.from_column_name(text)
    try:
        return Variable.parse_text(text)
    except FormulaError:
        if any(character in text for character in _OPERATOR_CHARACTERS):
            raise
        explanation = source.get_schema_chunk().explain_unknown_column(text)
        raise DataError(f"{option}: {explanation}") from None


def _attach_env_arrays(source: DataSource, env: Mapping[str, Any]) -> DataSource:
    """Return `source` with the arrays in `env` that have one value per row as extra columns.

    They are then subset with the rows. Only a complete table in memory can take them.
    """
    if not (isinstance(source, Chunk) and source.has_all_rows and (env or source.extra_names)):
        return source
    arrays = {
        name: value
        for name, value in env.items()
        if name not in source.columns
        and hasattr(value, "__len__")
        and not isinstance(value, str | Mapping | set)
        and len(value) == source.row_count
    }
    extra_columns = {}
    for name, array in arrays.items():
        try:
            extra_columns[name] = source.align_values(f"env[{name!r}]", array)
        except DataError:
            # A Series with other index labels may be contrasts or scores. If the formula uses it
            # as a column, the evaluator raises the alignment error.
            if not isinstance(array, pd.Series):
                raise
    # Drop the arrays of an earlier env, and keep those of options, whose names are in parentheses.
    return source.attach_extra_columns(extra_columns, keep=lambda name: name.startswith("("))
