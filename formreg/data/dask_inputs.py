"""The input files of a Dask DataFrame, and a digest of its values."""

import gc
import glob
import os
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from formreg.numerics.arrays import Array
from formreg.parallel import VECTOR_BLOCK_ROW_COUNT, split_rows

# How many references are followed from a task's arguments in the search for paths.
_SEARCH_DEPTH = 10
_UNSEARCHED_TYPES = (pd.DataFrame, pd.Series, np.ndarray, type, FunctionType, ModuleType)
# 2**64 divided by the golden ratio, as in Fibonacci hashing. It is odd, so it is invertible.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FUNCTION_NODES = ("MapPartitions", "MapOverlap", "Map", "Apply")
_IMMUTABLE_LEAVES = ("FromPandas", "FromGraph")


def _list_leaves(frame: dd.DataFrame) -> list[Any]:
    """Return the nodes of the expression of `frame` that have no dependencies."""
    return [node for node in frame.expr.walk() if not node.dependencies()]


def _is_parquet_leaf(leaf: Any) -> bool:
    """Return whether the expression node `leaf` reads Parquet."""
    return type(leaf).__name__.startswith("ReadParquet")


def find_input_files(frame: dd.DataFrame) -> list[Path]:
    """Return the local files that the leaves of the expression of `frame` refer to."""
    leaves = [leaf for leaf in _list_leaves(frame) if type(leaf).__name__ not in _IMMUTABLE_LEAVES]
    paths: set[Path] = set()
    for leaf in filter(_is_parquet_leaf, leaves):
        # read_parquet takes directories and globs.
        for pattern in np.atleast_1d(leaf.operand("path")).tolist():
            for match in glob.glob(str(pattern).removeprefix("file://")):  # noqa: PTH207
                paths.update([Path(match), *Path(match).rglob("*")])
    # Other readers keep their paths among the arguments of their tasks.
    objects: list[Any] = [leaf.operands for leaf in leaves if not _is_parquet_leaf(leaf)]
    seen_ids: set[int] = set()
    for _ in range(_SEARCH_DEPTH):
        objects = [item for item in objects if not isinstance(item, _UNSEARCHED_TYPES)]
        objects = list({id(item): item for item in objects if id(item) not in seen_ids}.values())
        seen_ids.update(map(id, objects))
        paths.update(Path(item) for item in objects if isinstance(item, str | Path))
        objects = gc.get_referents(*objects)
    return sorted(path.absolute() for path in paths if os.path.isfile(path))  # noqa: PTH113


def has_opaque_inputs(frame: dd.DataFrame) -> bool:
    """Return whether the values of `frame` can change although no input file changes."""
    names = {type(node).__name__ for node in frame.expr.walk()}
    # from_pandas copies its table, but not the numpy arrays that Arrow columns wrap.
    wraps_arrays = "FromPandas" in names and any(isinstance(t, pd.ArrowDtype) for t in frame.dtypes)
    return (
        wraps_arrays
        or not names.isdisjoint(_FUNCTION_NODES)
        or any(
            type(leaf).__name__ not in _IMMUTABLE_LEAVES
            and not _is_parquet_leaf(leaf)
            and not any(isinstance(item, str) and item == "read-csv" for item in leaf.operands)
            for leaf in _list_leaves(frame)
        )
    )


def is_plain_read(frame: dd.DataFrame) -> bool:
    """Return whether `frame` only selects columns of files, with no function applied to them."""
    names = {type(node).__name__ for node in frame.expr.walk() if node.dependencies()}
    return names <= {"Projection", "ArrowStringConversion"} and not has_opaque_inputs(frame)


def compute_row_digest(partition: pd.DataFrame) -> int:
    """Return the sum of the row hashes of `partition`, modulo 2**64.

    The sum over all partitions is invariant to the partitioning and to the row order.
    """
    columns = [_convert_to_bits(column) for _, column in partition.items()]
    digest = 0
    for rows in split_rows(len(partition), VECTOR_BLOCK_ROW_COUNT):
        hashes = np.ones(rows.stop - rows.start, np.uint64)
        for bits in columns:
            hashes += bits[rows]
            hashes ^= hashes >> np.uint64(32)
            hashes *= _HASH_MULTIPLIER
        digest += int((hashes ^ hashes >> np.uint64(32)).sum())
    return digest % 2**64


def _convert_to_bits(column: "pd.Series[Any]") -> Array:
    """Return a uint64 for each value of `column`: its bit pattern, or else its hash."""
    if isinstance(column.dtype, np.dtype) and column.dtype in (np.float64, np.int64):
        return column.to_numpy().view(np.uint64)
    return pd.util.hash_pandas_object(
        column, index=False, categorize=column.dtype != object
    ).to_numpy()
