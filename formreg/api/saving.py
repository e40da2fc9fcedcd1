"""Writing a model as a JSON file."""

from pathlib import Path
from typing import Any

from formreg.api.records.selection import serialize_selection
from formreg.api.records.specification import serialize_specification
from formreg.api.specification import ModelSpecification
from formreg.data.dataset.file_dataset import DATA_SUFFIXES
from formreg.design.records import serialize_design, serialize_row_counts
from formreg.errors import OptionError
from formreg.overwrite import PathLike, check_output_path
from formreg.reporting.context import ReportContext
from formreg.serialization import schema
from formreg.serialization.document import encode_document
from formreg.serialization.values import encode_value
from formreg.tables.document import write_atomically


def save_model(
    specification: ModelSpecification[Any], context: ReportContext, path: PathLike
) -> None:
    """Write the model atomically to `path`, unless that would replace a data file."""
    result, estimator = context.result, specification.estimator
    check_output_path(path, result.spec.source_metadata.input_keys)
    if Path(path).suffix.lower() in DATA_SUFFIXES and Path(path).expanduser().exists():
        raise OptionError(f"{path} is a data file, and a model is JSON. Name a .json file.")
    fields: dict[str, Any] = {
        "design": serialize_design(result.spec, specification.weights),
        "row_counts": serialize_row_counts(result.row_counts),
        "column_kinds": result.column_kinds,
        **result.serialize(),
    }
    record = schema.Model(
        call=serialize_specification(specification),
        fit=estimator.result_record(**fields),
        selection=serialize_selection(context.selection) if context.selection else None,
        residual_quartiles=encode_value(context.compute_residual_quartiles()),
    )
    text = encode_document(record, (estimator.options_record, estimator.result_record))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "ascii")
