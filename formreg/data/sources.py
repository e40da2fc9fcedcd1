"""Conversion of a `data` argument to a `DataSource` that is protected from later writes."""

import os
from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from formreg.data.chunk import Chunk, StreamingSource, convert_to_array
from formreg.data.files import File
from formreg.data.metadata import FittedColumns
from formreg.data.stores import ArrayStore, ArrowStore, NarwhalsStore, copy_array
from formreg.errors import DataError
lazy from formreg.data.dask_source import DaskSource
lazy from formreg.data.dataset.file_source import open_files


def open_source(
    data: Any,
    names: Collection[str] | None = None,
    fitted: FittedColumns | None = None,
    *,
    is_kept: bool = True,
) -> Chunk | StreamingSource:
    """Return the table, mapping, path, `File` or open source `data` as a data source.

    `names` are the columns that will be used, or None for all. For new data, `fitted` is how the
    fit interpreted the columns. Data that is not `is_kept`, as in a prediction, gets no protection
    from later writes.
    """
    if isinstance(data, pd.DataFrame):
        return Chunk(ArrayStore.snapshot_frame(data) if is_kept else data)
    if hasattr(type(data), "get_schema_chunk"):
        return cast("Chunk | StreamingSource", data)
    if isinstance(data, str | os.PathLike):
        data = File(data)
    if isinstance(data, File):
        return open_files(data, names, fitted or FittedColumns())
    if isinstance(data, Mapping):
        return _convert_mapping(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return Chunk(pd.DataFrame(data, copy=True))
    package = type(data).__module__.partition(".")[0]
    if package == "dask" and hasattr(data, "columns"):
        return DaskSource(data, detects_changes=is_kept)
    if package == "pyarrow" and hasattr(data, "column_names"):
        return Chunk(ArrowStore(data, detects_writes=is_kept))
    return Chunk(NarwhalsStore(data, detects_writes=is_kept))


def _convert_mapping(data: Mapping[Any, Any]) -> Chunk:
    """Copy the columns of `data` to a chunk. Scalars are broadcast; Series align by index."""
    arrays = {
        name: convert_to_array(f"column {name!r}", value)
        for name, value in data.items()
        if isinstance(value, list) or np.ndim(value) > 0
    }
    name_by_length = {len(array): name for name, array in arrays.items()}
    if len(name_by_length) > 1:
        lengths = ", ".join(f"{name!r} has {length:,}" for length, name in name_by_length.items())
        raise DataError(f"the columns differ in length: {lengths}.")
    row_count = next(iter(name_by_length), 1)
    index = next((value.index for value in data.values() if isinstance(value, pd.Series)), None)
    if index is None:
        return Chunk(
            {
                name: copy_array(arrays[name]) if name in arrays else pd.Series([value] * row_count)
                for name, value in data.items()
            }
        )
    index_chunk = Chunk(pd.DataFrame(index=index))
    columns = {}
    for name, value in data.items():
        values = value if name in arrays else [value] * row_count
        column = index_chunk.align_values(f"column {name!r}", values)
        columns[name] = column.array if isinstance(column, pd.Series) else column
    return Chunk(pd.DataFrame(columns, index=index_chunk.index, copy=False))
