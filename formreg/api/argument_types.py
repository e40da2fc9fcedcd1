"""The types of the arguments that the public functions share."""

from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd
from numpy.typing import ArrayLike
lazy import formulaic
lazy from narwhals.typing import IntoFrame

from formreg.data.files import File
from formreg.formula.formula import Formula
from formreg.numerics.arrays import Array
from formreg.overwrite import PathLike

type FormulaArgument = str | Formula | formulaic.Formula
# IntoFrame covers polars, pyarrow and Dask; Array is a structured array.
type DataArgument = pd.DataFrame | Mapping[str, Any] | PathLike | File | IntoFrame | Array
# A column name, an expression, or a value for each row.
type RowArgument = str | ArrayLike
type MissingPolicy = Literal["drop", "raise"]
type HierarchyPolicy = Literal["as_written", "complete", "require"]
# Functions, constants and arrays, by the names that the formula uses.
type Environment = Mapping[str, Any]
