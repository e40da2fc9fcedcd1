"""Vector and matrix constants that keep the labels of a pandas object or a named cbind."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from formreg.data.values import format_level
from formreg.formula.syntax import FunctionCall, Name, Node


@dataclass(frozen=True)
class AxisLabels:
    """The row and column labels of a constant. The fields match those of `Contrast`."""

    column_names: tuple[str, ...] = ()
    row_labels: tuple[str, ...] = ()
    has_default_index: bool = False


class LabeledConstant(tuple[Any, ...]):
    """A tuple of values or of rows. Only contrasts and scores read its `labels`."""

    labels: AxisLabels


def attach_labels(rows: Iterable[object], labels: AxisLabels) -> LabeledConstant:
    """Return `rows` as a constant that carries `labels`."""
    constant = LabeledConstant(rows)
    constant.labels = labels
    return constant


def get_labels(value: object) -> AxisLabels:
    """Return the labels of `value`, which are empty unless it is a LabeledConstant."""
    return value.labels if isinstance(value, LabeledConstant) else AxisLabels()


def _is_default_index(index: "pd.Index[Any]") -> bool:
    """Return whether `index` is the RangeIndex 0, 1, ... that pandas assigns by default."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def read_pandas_labels(value: "pd.DataFrame | pd.Series[Any]") -> AxisLabels:
    """Return the column names and index labels of `value`, omitting default ones."""
    column_names: tuple[str, ...]
    if isinstance(value, pd.Series):
        column_names = (value.name,) if isinstance(value.name, str) else ()
    else:
        column_names = (
            () if _is_default_index(value.columns) else tuple(map(format_level, value.columns))
        )
    if _is_default_index(value.index):
        return AxisLabels(column_names, has_default_index=True)
    return AxisLabels(column_names, tuple(map(format_level, value.index)))


def find_coding_names(nodes: Iterable[Node]) -> set[str]:
    """Return the names in the contrast argument, including scores, of each C() in `nodes`."""
    arguments: list[Node] = []
    for node in nodes:
        if isinstance(node, FunctionCall) and node.builtin_name == "C":
            pairs = list(zip(node.keywords, node.children, strict=True))
            positional = [child for keyword, child in pairs if keyword is None]
            named = [child for keyword, child in pairs if keyword in ("contr", "contrasts")]
            contrast_index = 0 if "x" in node.keywords else 1
            arguments += named or positional[contrast_index : contrast_index + 1]
    return {
        node.name for root in arguments for node in root.iterate_nodes() if isinstance(node, Name)
    }
