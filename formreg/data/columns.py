"""Conversion of numpy, pandas and Arrow columns to the types of `formreg.data.values`."""

import datetime
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from formreg.data.values import (
    SECONDS_PER_DAY,
    Column,
    DateColumn,
    Factor,
    LogicalColumn,
    MatrixColumn,
    format_level,
)
from formreg.errors import DataError, format_list
from formreg.numerics.arrays import Array

# An unconverted column: a Series, a numpy array or a pandas extension array. Code dispatches on
# its dtype, which the type stubs of pandas cannot relate to the class.
type RawColumn = Any
type ArrowColumn = pa.Array | pa.ChunkedArray

_TO_PANDAS_OPTIONS = {
    "types_mapper": {
        pa.bool_(): pd.BooleanDtype(),
        pa.large_string(): pd.StringDtype("pyarrow"),
    }.get,
    "date_as_object": False,
}
# Below this size, starting Arrow's threads takes longer than the conversion to pandas.
_MIN_THREADED_BYTES = 2**22


def convert_to_column(name: str, raw_column: RawColumn) -> Column:
    """Convert `raw_column` to a `Column`, without a copy if it is a numpy array of numbers.

    Raise DataError, which names the column `name`, if the values have no supported type.
    """
    if isinstance(raw_column, Factor | LogicalColumn | DateColumn):
        return raw_column
    dtype = raw_column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        numbers = raw_column if isinstance(raw_column, np.ndarray) else raw_column.to_numpy()
        if dtype.kind == "f" and dtype.itemsize not in (4, 8):
            numbers = numbers.astype(np.float64)
        return MatrixColumn.create_numbered(numbers.T) if numbers.ndim == 2 else numbers
    if raw_column.ndim != 1:
        raise DataError(
            f"column {name!r} has {raw_column.ndim} dimensions and is not a matrix of numbers."
        )
    if isinstance(dtype, pd.CategoricalDtype | pd.StringDtype):
        array: Any = raw_column.array if isinstance(raw_column, pd.Series) else raw_column
        is_text = isinstance(dtype, pd.StringDtype)
        return _factorize_text(array) if is_text else _convert_categorical(array)
    if dtype.kind == "O" and isinstance(raw_column, np.ndarray):
        return _convert_objects(name, raw_column)
    is_series = isinstance(raw_column, pd.Series)
    return _convert_series(name, raw_column if is_series else pd.Series(raw_column))


def _convert_series(name: str, series: "pd.Series[Any]") -> Column:
    """Convert `series`, of any dtype that `convert_to_column` does not handle directly."""
    dtype = series.dtype
    if isinstance(dtype, pd.StringDtype) or dtype.kind == "U":
        return _factorize_text(series.array)
    if dtype.kind == "b":
        return LogicalColumn(_convert_to_floats(series))
    if dtype.kind in "fiu":
        if dtype.kind == "f" or series.hasnans or isinstance(dtype, pd.SparseDtype):
            return _convert_to_floats(series)
        return series.to_numpy()
    if isinstance(dtype, pd.PeriodDtype):
        return _convert_temporal(name, pd.Series(series.dt.to_timestamp()))
    if isinstance(dtype, pd.ArrowDtype):
        array: Any = series.array
        return convert_to_column(name, convert_arrow_to_pandas(array.__arrow_array__()))
    if dtype.kind in "Mm":
        return _convert_temporal(name, series)
    return _convert_objects(name, series.to_numpy(dtype=object))


def _convert_to_floats(series: "pd.Series[Any]") -> Array:
    """Return `series` as floats with NaN for missing values. float32 keeps its precision."""
    is_float32 = getattr(series.dtype, "numpy_dtype", None) == np.float32
    return series.to_numpy(dtype=np.float32 if is_float32 else np.float64, na_value=np.nan)


def convert_arrow_to_pandas(column: ArrowColumn) -> RawColumn:
    """Convert the Arrow `column` to a Series or an array. Text stays in Arrow's memory."""
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return np.asarray(column)
    column = _cast_for_pandas(column)
    if column.type == pa.large_string():
        return pd.arrays.ArrowStringArray(column)
    return column.to_pandas(**_TO_PANDAS_OPTIONS)


def convert_arrow_to_frame(columns: Mapping[str, ArrowColumn]) -> pd.DataFrame:
    """Convert the Arrow `columns` to a writable DataFrame.

    Converting them as one table saves a copy: Arrow writes numbers directly to pandas' blocks.
    """
    table = pa.table({name: _cast_for_pandas(column) for name, column in columns.items()})
    uses_threads = table.nbytes > _MIN_THREADED_BYTES
    frame: pd.DataFrame = table.to_pandas(use_threads=uses_threads, **_TO_PANDAS_OPTIONS)
    for field in table.schema:
        if pa.types.is_dictionary(field.type):
            # The codes may still be in Arrow's read-only memory.
            frame[field.name] = frame[field.name].copy()
    return frame


def _cast_for_pandas(column: ArrowColumn) -> ArrowColumn:
    """Decode `column` if it is a dictionary of booleans or nulls, and cast text to large_string."""
    if pa.types.is_dictionary(column.type) and (
        column.type.value_type == pa.bool_()
        or any(chunk.dictionary.null_count for chunk in getattr(column, "chunks", [column]))
    ):
        column = column.cast(column.type.value_type)
    return cast_to_large_string(column)


def cast_to_large_string(column: ArrowColumn) -> ArrowColumn:
    """Return `column` as large_string if it is text, and otherwise unchanged."""
    is_text = column.type in (pa.string(), pa.string_view())
    return column.cast(pa.large_string()) if is_text else column


def convert_index_to_list(index: "pd.Index[Any]") -> list[Hashable]:
    """Return the labels of `index` as Python objects."""
    array: Any = index.values
    # Arrow converts text three times as fast as pandas, but would give None for a missing label.
    is_text = isinstance(array, pd.arrays.ArrowStringArray)
    if is_text and not (texts := array.__arrow_array__()).null_count:
        return list(texts.to_pylist())
    labels: list[Hashable] = index.tolist()
    return labels


def _factorize_text(array: RawColumn) -> Factor:
    """Dictionary-encode the pandas string `array` as a text factor."""
    if not isinstance(array, pd.arrays.ArrowStringArray) or not len(array):
        codes, values = array.factorize()
        return Factor(codes, _escape_surrogates(values.tolist()), is_text=True)
    # This keeps Arrow's int32 codes, which pandas' factorize would copy to int64.
    encoded = array.__arrow_array__().dictionary_encode().combine_chunks()
    codes = encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices
    return Factor(codes.to_numpy(), encoded.dictionary.to_pylist(), is_text=True)


def _escape_surrogates(texts: list[str]) -> list[str]:
    """Backslash-escape the surrogates (undecoded bytes) in `texts`, which pandas cannot index."""
    if all(map(str.isascii, texts)):
        return texts
    return [text.encode(errors="backslashreplace").decode() for text in texts]


def _convert_categorical(array: "pd.Categorical") -> Factor:
    """Convert the Categorical `array` to a factor with the same level order."""
    categories = array.categories
    values: list[Any] = convert_index_to_list(categories)
    has_object_dtype = categories.dtype.type is np.object_
    if has_object_dtype:
        values = _escape_surrogates(list(map(format_level, values)))
    if not (array.ordered or has_object_dtype) and categories.is_monotonic_increasing:
        return Factor(array.codes, values)
    factor = Factor(array.codes, values, list(range(len(values))), is_ordered=bool(array.ordered))
    if len(set(factor.labels)) < len(factor.labels):
        duplicates = {label for label in factor.labels if factor.labels.count(label) > 1}
        raise DataError(
            f"two categories have the same label, {format_list(sorted(duplicates))}; merge them."
        )
    return factor


def _convert_temporal(name: str, series: "pd.Series[Any]") -> DateColumn:
    """Convert the datetime64 or timedelta64 `series` to day counts."""
    if (time_zone := getattr(series.dtype, "tz", None)) is not None:
        series = series.dt.tz_convert(None)
    times = series.to_numpy()
    is_duration = times.dtype.kind == "m"
    elapsed = times if is_duration else times - np.datetime64(0, "s")
    days = elapsed / np.timedelta64(SECONDS_PER_DAY, "s")
    return DateColumn(days, is_duration, _get_time_zone_name(name, time_zone))


def _get_time_zone_name(column_name: str, time_zone: datetime.tzinfo | None) -> str | None:
    """Return a name that pandas resolves to `time_zone`, or raise DataError if there is none.

    Arrow gives the same name to a zone from any library, but cannot name the machine's local zone.
    """
    if time_zone is None:
        return None
    if str(time_zone) == "tzlocal()":
        return str(time_zone)
    # A fixed offset may be named CET, which is also a zone with daylight saving time.
    fixed_offset = time_zone.utcoffset(None)
    with suppress(ValueError, TypeError, LookupError):
        zone = time_zone if fixed_offset is None else datetime.timezone(fixed_offset)
        name = str(pa.timestamp("s", zone).tz)
        name = f"dateutil/{name}" if name.startswith("/") else name
        # A rule such as EST5EDT gets the name of its standard time, which is a different zone.
        probe_times = [datetime.datetime(2024, month, 15) for month in (1, 7)]
        if all(
            pd.Timestamp(time, tz=name).utcoffset()
            == time.replace(tzinfo=datetime.UTC).astimezone(time_zone).utcoffset()
            for time in probe_times
        ):
            return name
    raise DataError(
        f"column {column_name!r} has the time zone {time_zone!r}, which has neither an IANA name "
        "nor an offset in whole minutes. Convert it, as with .dt.tz_convert('Europe/Paris')."
    )


def _convert_objects(name: str, objects: Array) -> Column:
    """Convert the object array `objects` according to the types of its non-missing values."""
    # An empty array, as in a Dask schema, counts as text, so that the fit inspects the partitions.
    if not len(objects) or pd.api.types.infer_dtype(objects, skipna=True) == "string":
        codes, values = pd.factorize(objects)
        return Factor(codes, _escape_surrogates(list(map(str, values))), is_text=True)
    is_observed = ~pd.isna(objects)
    observed = objects[is_observed]
    observed_types = set(map(type, observed))

    def has_only_types(*allowed_types: type) -> bool:
        return all(issubclass(observed_type, allowed_types) for observed_type in observed_types)

    numbers = np.full(len(objects), np.nan)
    if observed_types and has_only_types(bool, np.bool_):
        numbers[is_observed] = observed
        return LogicalColumn(numbers)
    if has_only_types(Real, Decimal):
        numbers[is_observed] = observed
        return numbers
    if has_only_types(datetime.date, np.datetime64):
        dates = _convert_temporal(name, pd.to_datetime(pd.Series(objects), utc=True))
        time_zone = getattr(observed[0], "tzinfo", None)
        return replace(dates, time_zone=_get_time_zone_name(name, time_zone))
    if has_only_types(datetime.timedelta):
        return _convert_temporal(name, pd.to_timedelta(pd.Series(objects)))
    if has_only_types(datetime.time):
        seconds = [
            3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6
            for time in observed
        ]
        numbers[is_observed] = np.divide(seconds, SECONDS_PER_DAY)
        return DateColumn(numbers, is_duration=True)
    if has_only_types(str, Real, Decimal, datetime.date, np.bool_):
        labels = np.full(len(objects), None)
        labels[is_observed] = [format_level(value) for value in observed]
        return _convert_objects(name, labels)
    unsupported = (value for value in observed if not isinstance(value, str | Real))
    raise DataError(
        f"column {name!r} holds {format_list(unsupported, 2)}: not numbers, text or dates."
    )
