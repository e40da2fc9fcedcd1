"""Predictions for any source of new rows: in memory, lazily on Dask, or streamed to a file."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow import csv, parquet

from formreg.api.argument_types import DataArgument, RowArgument
from formreg.api.specification import list_column_names
from formreg.data.chunk import Chunk, StreamingSource
from formreg.data.files import File
from formreg.data.sources import open_source
from formreg.design.expressions.shifts import reject_streamed_shifts
from formreg.design.prediction_frame import build_prediction_frame, expand_to_chunk_rows
from formreg.design.row_options import resolve_row_option
from formreg.errors import DataError, OptionError, emit_warning
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsOutcomes
from formreg.formula.terms import Variable
from formreg.labels import create_outcome_columns, create_string_index, flatten_outcome_label
from formreg.numerics.arrays import Array
from formreg.overwrite import PathLike, check_output_path
from formreg.postestimation.prediction import PredictionOptions, predict_rows
from formreg.tables.document import write_atomically
lazy from formreg.data.dataset.file_dataset import FileDataset

type Predictions = pd.Series[Any] | pd.DataFrame


def predict_data(
    result: FitResult,
    options: PredictionOptions,
    data: "DataArgument | pd.Series[Any] | None",
    weights: RowArgument | None,
    output_path: PathLike | None,
) -> Any:
    """Return the predictions for `data`, or write them to `output_path` and return None.

    Without `data`, the rows are the training rows. A Dask source gives a Dask collection.
    """
    if weights is not None and options.interval != "prediction":
        raise OptionError("weights goes with interval='prediction'.")
    if output_path is not None:
        check_output_path(output_path, result.spec.source_metadata.input_keys)
    if data is None:
        if weights is not None:
            raise OptionError("weights are for new rows: pass data too.")
        frame = result.get_frame("predict() without data")
        values = predict_rows(result, options, frame)
        predictions = _label_predictions(result, options, values, frame.index)
    else:
        source, options = _open_new_rows(result, options, data, weights, output_path)
        if not isinstance(source, Chunk):
            return _predict_stream(result, options, source, output_path)
        predictions = _predict_chunk(result, options, source)
    if output_path is None:
        return predictions
    _write_predictions([predictions], output_path)
    return None


def _open_new_rows(
    result: FitResult,
    options: PredictionOptions,
    data: "DataArgument | pd.Series[Any]",
    weights: RowArgument | None,
    output_path: PathLike | None,
) -> tuple[Chunk | StreamingSource, PredictionOptions]:
    """Return `data` as a source, and `options` with the new rows' `weights`."""
    if isinstance(data, pd.Series):
        data = _convert_row_to_frame(data, _list_input_columns(result, options))
    variables = result.spec.build_prediction_frame_spec(
        result.prediction_random_design
    ).list_variables()
    training_weights = options.weights if options.interval == "prediction" else None
    column_names = list_column_names([], [*variables, training_weights, weights])
    source = open_source(data, column_names, result.fitted_columns, is_kept=False)
    if not isinstance(source, Chunk):
        reject_streamed_shifts(variables, result.spec.env)
    metadata = source.get_schema_chunk().store.get_metadata(())
    if output_path is not None:
        check_output_path(output_path, metadata.input_keys)
    for note in metadata.notes:
        emit_warning(f"{note} To predict every row, use fr.File with skip_footer=0.")
    if isinstance(weights, Real):
        options = replace(options, weights=float(weights))
    elif weights is not None:
        weighted_source, variable = resolve_row_option(source, "weights", weights)
        source = weighted_source if isinstance(weighted_source, Chunk) else source
        options = replace(options, weights=variable)
    return source, options


def _convert_row_to_frame(row: "pd.Series[Any]", column_names: list[str]) -> pd.DataFrame:
    """Return a one-row DataFrame indexed by `row.name`, with a dtype inferred for each value."""
    if isinstance(row.name, str) and row.name in column_names and row.name not in row.index:
        raise DataError(
            f"predict reads a Series as one row, indexed by column names, but this Series is the "
            f"column {row.name!r}. Pass its .to_frame()."
        )
    return row.to_frame().T.infer_objects()


def _list_input_columns(result: FitResult, options: PredictionOptions) -> list[str]:
    """Return the names that the predictors, the offsets and the weights read."""
    variables = [
        *result.spec.build_prediction_frame_spec(result.prediction_random_design).list_variables()
    ]
    if isinstance(options.weights, Variable):
        variables.append(options.weights)
    return [name for variable in variables for name in variable.iterate_names()]


def _predict_stream(
    result: FitResult,
    options: PredictionOptions,
    source: StreamingSource,
    output_path: PathLike | None,
) -> Any:
    """Predict each chunk of `source`, and write the results to `output_path` if it is given."""
    predict_chunk = partial(_predict_chunk, result.without_sample, options)
    column_names = _list_input_columns(result, options)
    if output_path is None:
        return source.map_rows(predict_chunk, column_names)
    _write_predictions(map(predict_chunk, source.iter_chunks(column_names)), output_path)
    return None


def _predict_chunk(result: FitResult, options: PredictionOptions, chunk: Chunk) -> Predictions:
    """Return a prediction for each row of `chunk`, with NaN for an incomplete row."""
    frame = build_prediction_frame(
        result.spec, result.column_kinds, chunk, result.prediction_random_design
    )
    result.check_prediction_frame(frame)
    values = expand_to_chunk_rows(frame, predict_rows(result, options, frame))
    return _label_predictions(result, options, values, chunk.index)


def _label_predictions(
    result: FitResult, options: PredictionOptions, values: Array, index: "pd.Index[Any]"
) -> Predictions:
    """Return `values`, of shape (output columns, rows), as a Series or a DataFrame."""
    if outcome_result := get_capability(result, SupportsOutcomes):
        if options.scale == "class":
            codes = np.nan_to_num(values[0], nan=-1).astype(np.intp)
            levels: pd.Index[Any] = pd.Index(outcome_result.outcomes)
            classes = pd.Categorical.from_codes(codes, levels, outcome_result.shares_slopes)
            return pd.Series(classes, index.view(), name="fit")
        is_link_scale = options.scale == "link"
        if not (is_link_scale and outcome_result.shares_slopes):
            outcomes = outcome_result.equation_labels if is_link_scale else outcome_result.outcomes
            columns = pd.Index(outcomes)
            if len(options.columns) > 1:
                columns = create_outcome_columns(options.columns, outcomes)
            return pd.DataFrame(values.T, index.view(), columns, copy=False)
    if len(values) == 1:
        return pd.Series(values[0], index.view(), name="fit", copy=False)
    return pd.DataFrame(values.T, index.view(), create_string_index(options.columns), copy=False)


def _convert_to_arrow(predictions: Predictions) -> pa.Table:
    """Return `predictions` as a table."""
    columns = {}
    for label, column in pd.DataFrame(predictions).items():
        name = flatten_outcome_label(label)
        if isinstance(column.dtype, pd.CategoricalDtype):
            columns[name] = pa.array(column).dictionary_decode()
        else:
            # Conversion through numpy keeps NaN. A null would be an empty line, which readers skip.
            columns[name] = column.to_numpy()
    return pa.table(columns)


def _write_predictions(parts: Iterable[Predictions], path: PathLike) -> None:
    """Write `parts` atomically as CSV or Parquet, unless `path` holds other data."""
    target = Path(path).expanduser()
    writer_class = {".csv": csv.CSVWriter, ".parquet": parquet.ParquetWriter}.get(
        target.suffix.lower()
    )
    if writer_class is None:
        raise OptionError(
            f"predictions are written to a .csv or .parquet file, not to {str(path)!r}."
        )
    tables = map(_convert_to_arrow, parts)
    first_table = next(tables)
    if target.is_file() and target.stat().st_size:
        prediction_columns = PredictionOptions("confidence", se=True).columns
        names = list(FileDataset(File(target)).names)
        statistics = {name.rpartition(":")[2] for name in names}
        if not (statistics <= set(prediction_columns) or names == first_table.column_names):
            raise OptionError(
                f"{path} holds data other than predictions, and will not be overwritten."
            )
    with (
        write_atomically(path) as temporary_path,
        writer_class(temporary_path, first_table.schema) as writer,
    ):
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)
