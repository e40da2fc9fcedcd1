"""The model frame of new data, whose columns must have the kinds that they had in the fit."""

import re
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.chunk import Chunk
from formreg.data.text.validation import explain_text_column
from formreg.data.values import (
    Column,
    DateColumn,
    Factor,
    convert_to_time_zone,
    get_column_kind,
    get_missing_mask,
    parse_time_zone,
)
from formreg.design.frame import ModelFrame, ModelFrameSpec, build_model_frame
from formreg.design.spec import DesignSpec, HasRandomTerms
from formreg.errors import DataError
from formreg.formula.syntax import Name
from formreg.numerics.arrays import Array

# Matches an ISO 8601 time that is followed by a UTC offset.
_UTC_OFFSET = re.compile(r"[T ]\d.*[-+Z]")
# The pandas dtype of an all-missing column, by the first word of its kind.
_DTYPE_BY_KIND: dict[str, Any] = {
    "numbers": float,
    "booleans": "boolean",
    "text": "category",
    "categories": "category",
    "dates": "datetime64[ns]",
    "durations": "timedelta64[ns]",
}


def build_prediction_frame(
    spec: DesignSpec,
    column_kinds: dict[str, str],
    chunk: Chunk,
    random_design: HasRandomTerms | None = None,
) -> ModelFrame:
    """Return the frame of `spec` on the new data `chunk`, converted to the fit's `column_kinds`.

    With `random_design`, a used row is also complete in its random-effect and grouping variables.
    """
    frame_spec = spec.build_prediction_frame_spec(random_design)
    label_names = _find_label_only_names(frame_spec)
    for name in sorted(label_names):
        if random_design and name not in chunk and name not in spec.env:
            raise DataError(
                f"{chunk.explain_unknown_column(name)} Add this grouping column, or pass "
                "random_effects=False to predict from the fixed effects alone."
            )
    names = {name for variable in frame_spec.list_variables() for name in variable.iterate_names()}
    converted_columns = {}
    for name in names:
        if name in column_kinds and name in chunk:
            converted = _convert_to_fitted_kind(
                chunk, name, column_kinds[name], name in label_names
            )
            if converted is not None:
                converted_columns[name] = converted
    if converted_columns:
        chunk = chunk.attach_extra_columns(converted_columns)
    return build_model_frame(frame_spec, chunk)


def expand_to_chunk_rows(frame: ModelFrame, values: Array) -> Array:
    """Expand `values` from the used rows of `frame` to all chunk rows, with NaN in unused rows.

    `values` has shape (..., frame.row_count), and the result (..., frame.chunk.row_count).
    """
    if frame.row_selection is None:
        return values
    expanded = np.full((*values.shape[:-1], frame.chunk.row_count), np.nan)
    expanded[..., frame.row_selection] = values
    return expanded


def _find_label_only_names(frame_spec: ModelFrameSpec) -> set[str]:
    """Return the columns that are groupings of `frame_spec`, and occur in no other variable."""
    if not frame_spec.groupings:
        return set()
    names, other_variables = set(), frame_spec.list_value_variables()
    for variable in frame_spec.groupings:
        if isinstance(variable.node, Name):
            names.add(variable.node.name)
        else:
            other_variables.append(variable)
    return names.difference(*(variable.iterate_names() for variable in other_variables))


def _convert_to_fitted_kind(
    chunk: Chunk, name: str, fitted_kind: str, is_label_only: bool
) -> "pd.Series[Any] | None":
    """Return the column `name` of `chunk` as `fitted_kind`, or None if it is usable unconverted.

    Raise DataError if its kind is incompatible with `fitted_kind`. If `is_label_only`, text is
    compatible with numbers.
    """
    column = chunk.read_labels(name) if fitted_kind == "text" else chunk.get_column(name)
    kind = get_column_kind(column)
    if kind == fitted_kind:
        return None
    if get_missing_mask(column).all():
        all_missing = pd.Series(np.nan, index=pd.RangeIndex(chunk.row_count))
        converted: pd.Series[Any] = all_missing.astype(_DTYPE_BY_KIND[fitted_kind.split()[0]])
        return converted
    if fitted_kind.startswith("dates"):
        timestamps = _convert_to_timestamps(column, chunk.get_raw_column(name))
        if timestamps is not None:
            time_zone = parse_time_zone(fitted_kind)
            return pd.Series(convert_to_time_zone(pd.DatetimeIndex(timestamps), time_zone))
    # These are matched to the fitted levels by label when the design matrix is built.
    if "categories" in (fitted_kind, kind) or (fitted_kind, kind) == ("text", "numbers"):
        return None
    if is_label_only and (fitted_kind, kind) == ("numbers", "text"):
        return None
    message = f"column {name!r} held {fitted_kind} in the fit, but now holds {kind}."
    if isinstance(column, Factor):
        message += " " + explain_text_column("It", column.labels)
    raise DataError(message)


def _convert_to_timestamps(column: Column, raw_values: Any) -> "pd.Series[Any] | None":
    """Return a `column` of dates, or of ISO 8601 text in `raw_values`, as timestamps; else None."""
    if isinstance(column, DateColumn) and not column.is_duration:
        return column.convert_to_series()
    if not (isinstance(column, Factor) and column.is_text):
        return None
    has_utc_offsets = any(map(_UTC_OFFSET.search, column.labels))
    try:
        return pd.to_datetime(pd.Series(raw_values), format="ISO8601", utc=has_utc_offsets)
    except ValueError:
        return None
