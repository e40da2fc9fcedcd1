"""The options of an estimator that have a value for each row, such as `cluster` and `time`.

An estimator declares one by the entry "rows" in the metadata of its field. "numbers", "labels"
and "groups" join the model frame, so that `missing` applies to them. "groups" are labels that a
formula's dot excludes. "clusters" is one or two groupings that only a covariance reads. Once bound,
each is a `Variable`, or for "clusters" a tuple of them.
"""

from dataclasses import fields
from typing import Any, Literal

from formreg.data.chunk import DataSource
from formreg.design.row_options import attach_row_variables
from formreg.errors import OptionError
from formreg.estimators.base import Estimator, FitResult
from formreg.formula.syntax import Name, OperatorChain
from formreg.formula.terms import Variable
lazy from formreg.api.clusters import name_cluster_options, split_cluster_argument

type RowOptionKind = Literal["numbers", "labels", "groups", "clusters"]


def list_row_options(estimator_class: type[Estimator[Any]]) -> dict[str, RowOptionKind]:
    """Return the kind of each per-row option of `estimator_class`, by name."""
    options = fields(estimator_class)
    return {option.name: option.metadata["rows"] for option in options if "rows" in option.metadata}


def collect_row_values(estimator: Estimator[Any], *kinds: RowOptionKind) -> dict[str, list[Any]]:
    """Return the columns, arrays or variables in each given per-row option, or those of `kinds`."""
    return {
        name: split_cluster_argument(value) if option_kind == "clusters" else [value]
        for name, option_kind in list_row_options(type(estimator)).items()
        if (option_kind in kinds or not kinds) and (value := getattr(estimator, name)) is not None
    }


def list_row_values(estimator: Estimator[Any], *kinds: RowOptionKind) -> list[Any]:
    """Return the values of `collect_row_values` in one list."""
    return [value for values in collect_row_values(estimator, *kinds).values() for value in values]


def bind_row_options[Result: FitResult](
    estimator: Estimator[Result], source: DataSource
) -> tuple[Estimator[Result], DataSource]:
    """Return `estimator` with variables as its per-row options, and `source` with their arrays."""
    kinds = list_row_options(type(estimator))
    changes: dict[str, Variable | tuple[Variable, ...]] = {}
    for name, values in collect_row_values(estimator).items():
        is_clusters = kinds[name] == "clusters"
        options = name_cluster_options(values, source) if is_clusters else {name: values[0]}
        source, variables = attach_row_variables(source, options)
        changes[name] = tuple(variables.values()) if is_clusters else variables[name]
        if kinds[name] in ("labels", "groups"):
            _check_single_grouping(name, variables[name])
    return (estimator.replace_options(changes) if changes else estimator), source


def _check_single_grouping(option: str, variable: Variable) -> None:
    """Raise OptionError for a value such as "school/class", which is not meant as arithmetic."""
    node = variable.node
    if isinstance(node, OperatorChain) and {*node.operators} <= {"+", "*", "/", ":"}:
        names = list(variable.iterate_names())
        if all(isinstance(operand, Name) for operand in node.children):
            raise OptionError(
                f"{option}={variable.label!r} is ambiguous. For each combination write "
                f"'interaction({', '.join(names)})'; for arithmetic, use I()."
            )
