"""Model frames of bootstrap samples, built from evaluated variables.

No variable is evaluated again, so transforms keep their state and lags their values.
"""

from dataclasses import replace

from formreg.data.values import take_column_rows
from formreg.design.frame import ModelFrame, VariableValue
from formreg.estimators.simulation import take_value_rows
from formreg.numerics.arrays import Array


def copy_frame_rows(frame: ModelFrame, rows: Array) -> ModelFrame:
    """Return a frame that uses all its rows, which are the chunk `rows` of `frame`."""
    return ModelFrame(
        replace(frame.frame_spec, omitted_rows=None, find_excluded_rows=None),
        frame.chunk.take_rows(rows),
        {key: take_value_rows(value, rows) for key, value in frame.values.items()},
        {key: take_column_rows(labels, rows) for key, labels in frame.group_labels.items()},
        frame.column_kinds,
        frame.basis_suffixes,
        original_rows=rows,
    )


def replace_response(frame: ModelFrame, response: VariableValue) -> ModelFrame:
    """Return `frame`, which uses all its rows, with another `response`."""
    assert frame.frame_spec.response is not None
    return replace(frame, values=frame.values | {frame.frame_spec.response.key: response}, cache={})
