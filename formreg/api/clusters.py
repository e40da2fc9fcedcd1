"""Normalization of the forms that the `cluster` argument accepts."""

import numpy as np
import pandas as pd

from formreg.data.chunk import DataSource
from formreg.design.row_options import resolve_row_option
from formreg.errors import OptionError
from formreg.formula.syntax import Name, OperatorChain

_OPTION_NAMES = ("cluster", "second cluster")
# A longer list is read as one label for each row. Three groupings are refused with a message.
_MAX_GROUPING_LIST_LENGTH = 3


def split_cluster_argument(cluster: object) -> list[object]:
    """Return the groupings in `cluster`: the columns of a table, or the items of a short list."""
    if isinstance(cluster, pd.DataFrame):
        return [cluster.iloc[:, index] for index in range(cluster.shape[1])]
    if isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        return list(cluster.T)
    if isinstance(cluster, list | tuple) and 0 < len(cluster) <= _MAX_GROUPING_LIST_LENGTH:
        return list(cluster)
    return [] if cluster is None else [cluster]


def name_cluster_options(groupings: list[object], source: DataSource) -> dict[str, object]:
    """Return at most two groupings, by the option names that error messages use."""
    parts = [part for grouping in groupings for part in _split_sum(grouping, source)]
    if len(parts) > len(_OPTION_NAMES):
        raise OptionError(f"cluster takes one grouping or a list of two, not {len(parts)}.")
    return dict(zip(_OPTION_NAMES, parts, strict=False))


def _split_sum(grouping: object, source: DataSource) -> list[object]:
    """Return "firm + year" as two groupings, as in R. Refuse "firm * year" as ambiguous."""
    if not isinstance(grouping, str):
        return [grouping]
    node = resolve_row_option(source, "cluster", grouping)[1].node
    if not isinstance(node, OperatorChain):
        return [grouping]
    if not all(isinstance(operand, Name) for operand in node.children):
        return [grouping]
    names = [grouping[operand.start : operand.end] for operand in node.children]
    if {*node.operators} <= {"*", "/", ":"}:
        raise OptionError(
            f"cluster={grouping!r} is ambiguous. For two-way clustering write "
            f"{' + '.join(names)!r}; for each combination, 'interaction({', '.join(names)})'; "
            "for arithmetic, use I()."
        )
    return [*names] if {*node.operators} == {"+"} else [grouping]
