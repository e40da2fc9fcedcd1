"""Resolution of the names in an expression to columns, `env` entries and built-in constants."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.chunk import Chunk
from formreg.data.values import Column, Factor, get_column_kind, get_missing_mask
from formreg.design.expressions.operands import Operand
from formreg.errors import DataError
from formreg.formula.syntax import FunctionCall, LiteralValue, Name, Node, strip_parentheses
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
lazy from formreg.design.expressions.functions import BUILTIN_CONSTANTS, OPTION_ONLY_CONSTANTS
lazy from formreg.design.expressions.user_functions import convert_env_value


class NameResolver:
    """The names of one variable on one chunk, which is all the training data if `is_whole_source`.

    `column_kinds` records the kind of each column that has been read.
    """

    def __init__(
        self, variable: Variable, chunk: Chunk, env: Mapping[str, Any], is_whole_source: bool
    ) -> None:
        self.variable = variable
        self.column_kinds: dict[str, str] = {}
        self._chunk = chunk
        self._env = env
        self._is_whole_source = is_whole_source
        # The result may be missing where one of these columns is, or anywhere after a literal NA.
        self._missing_value_sources: list[Column] = []
        self._has_na_literal = False

    def get_allowed_missing_mask(self) -> Array:
        """Return a mask, of shape (row_count,), of the rows where the result may be missing.

        These are the rows with a missing input, or that the formula excludes with NA, `levels=`
        or `breaks=`. A NaN in any other row comes from invalid arithmetic.
        """
        mask = np.full(self._chunk.row_count, self._has_na_literal)
        for column in self._missing_value_sources:
            mask |= get_missing_mask(column)
        return mask

    def _allow_missing_values(self, mask: Array) -> None:
        """Allow the result to be missing in the rows of `mask`, which has shape (row_count,)."""
        self._missing_value_sources.append(np.where(mask, np.nan, 0.0))

    def _is_column(self, name: str) -> bool:
        """Return whether `name` is a column. A constant shadows a case-insensitive match."""
        if self._chunk.has_exact_name(name):
            return True
        is_constant = name in BUILTIN_CONSTANTS and name not in OPTION_ONLY_CONSTANTS
        return name in self._chunk and not (is_constant or name in self._env)

    def _read_column_labels(self, node: Node) -> Factor | None:
        """Return the labels of the column that `node` names, or None to use the node's value."""
        node = strip_parentheses(node)
        if not (isinstance(node, Name) and self._is_column(node.name)):
            return None
        column = self._chunk.read_labels(node.name)
        if not isinstance(column, Factor):
            return None
        self._missing_value_sources.append(column)
        self.column_kinds.setdefault(node.name, get_column_kind(column))
        return column

    def _explain_non_column(self, name: str, value: Operand) -> str:
        """Return the error message for a variable `name` that resolves to the constant `value`."""
        if name not in self._env:
            return self._chunk.explain_unknown_column(name)
        size = len(value) if isinstance(value, tuple) else 1
        return f"env[{name!r}] has {size:,} values, not one for each row. Make it a column."

    def _resolve_name(self, node: Name, is_option: bool) -> Operand:
        """Return the column, `env` entry or built-in constant for `node`, in that precedence."""
        name, env = node.name, self._env
        is_shadowed = is_option and (name in env or name in BUILTIN_CONSTANTS)
        if not is_shadowed and self._is_column(name):
            column = self._chunk.get_column(name)
            self._missing_value_sources.append(column)
            self.column_kinds[name] = get_column_kind(column)
            return column
        if name in env:
            if not is_option:
                self._check_alignment(name)
            return convert_env_value(name, env[name])
        if name in BUILTIN_CONSTANTS and (is_option or name not in OPTION_ONLY_CONSTANTS):
            self._has_na_literal |= BUILTIN_CONSTANTS[name] is np.nan
            return BUILTIN_CONSTANTS[name]
        raise DataError(self.variable.format_error(self._chunk.explain_unknown_column(name), node))

    def _check_alignment(self, name: str) -> None:
        """Raise the alignment error of a per-row Series `env[name]` that could not be attached."""
        value, chunk = self._env[name], self._chunk
        is_per_row = isinstance(value, pd.Series) and len(value) == chunk.table_row_count
        if is_per_row and self._is_whole_source:
            chunk.align_values(f"env[{name!r}]", value)

    def _is_text_constant(self, node: Node) -> bool:
        """Return whether `node` is a string or a vector of strings, literal or from `env`."""
        if isinstance(node, LiteralValue):
            return isinstance(node.value, str)
        if isinstance(node, FunctionCall) and node.builtin_name == "c":
            return all(map(self._is_text_constant, node.children))
        if not isinstance(node, Name) or self._chunk.has_exact_name(node.name):
            return False
        value: Any = self._env.get(node.name)
        first_item = next(iter(value), None) if pd.api.types.is_list_like(value) else value
        return isinstance(first_item, str)
