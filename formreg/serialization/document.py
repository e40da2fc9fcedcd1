"""A saved model as JSON text, with a format name, a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, cast

import msgspec
import numpy as np

from formreg.errors import DataError
from formreg.serialization import schema
from formreg.serialization.migrations import CURRENT_VERSION, JsonObject, upgrade_model
from formreg.serialization.values import encode_value

FORMAT_NAME = "formreg model"

# An estimator's record classes for its options and for its result.
type RecordTypes = tuple[type[schema.Options], type[schema.Fit]]


def _format_json(value: Any, *, allow_nan: bool = False) -> str:
    """Return the canonical text, on which the checksum is defined."""
    # msgspec formats floats and non-ASCII text differently.
    return json.dumps(value, allow_nan=allow_nan, separators=(",", ":"))


def _compute_checksum(text: str) -> str:
    """Return the SHA-256 digest of `text`, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def _verify_checksum(content: bytes, model: Any, checksum: object) -> bool:
    """Hash the model's bytes in `content` or, if the file was reformatted, its canonical text."""
    body = content.partition(b',"model":')[2].rstrip().removesuffix(b"}")
    if hashlib.sha256(body).hexdigest() == checksum:
        return True
    return _compute_checksum(_format_json(model, allow_nan=True)) == checksum


def _encode_scalar(value: object) -> Any:
    """Convert the numpy scalars and the str subclasses that msgspec does not support."""
    if isinstance(value, np.generic):
        return encode_value(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON representation")


def _validate_model(model: JsonObject, record_types: RecordTypes) -> schema.Model[Any, Any]:
    """Convert `model` to records, or raise `msgspec.ValidationError`."""
    model_type = cast(Any, schema.Model)[record_types]
    return cast("schema.Model[Any, Any]", msgspec.convert(model, model_type))


def encode_document(model: schema.Model[Any, Any], record_types: RecordTypes) -> str:
    """Return the ASCII text of a file. Raise DataError if `load` would reject that file."""
    try:
        model_object = msgspec.to_builtins(model, enc_hook=_encode_scalar)
        _validate_model(model_object, record_types)
    except (msgspec.ValidationError, TypeError) as error:
        raise DataError(
            f"the model cannot be saved: {error}. Fit it with options of the documented types."
        ) from None
    body = _format_json(model_object)
    header = {"format": FORMAT_NAME, "version": CURRENT_VERSION, "sha256": _compute_checksum(body)}
    return f'{_format_json(header)[:-1]},"model":{body}}}\n'


def decode_document(
    content: bytes, file_name: str, record_types_by_function: Mapping[str, RecordTypes]
) -> schema.Model[Any, Any]:
    """Verify `content` and upgrade it to the current schema. Errors name `file_name`."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file_name} is damaged, or is not a saved model: {error}.") from None
    if not (isinstance(document, dict) and document.get("format") == FORMAT_NAME):
        raise DataError(f"{file_name} is not a model saved by formreg.")
    version, model = document.get("version"), document.get("model", {})
    if type(version) is not int or version < 1:
        raise DataError(f"{file_name} is damaged: its format version is {version!r}.")
    if version > CURRENT_VERSION:
        raise DataError(
            f"{file_name} has format version {version}, and this formreg reads versions up to "
            f"{CURRENT_VERSION}. Upgrade formreg to open a newer file."
        )
    if not _verify_checksum(content, model, document.get("sha256")):
        raise DataError(f"{file_name} is damaged or was edited: its checksum does not match.")
    try:
        upgrade_model(model, version)
        function_name = model["call"]["function"]
        if function_name not in record_types_by_function:
            raise DataError(
                f"{file_name} is damaged, or needs a newer formreg: it holds a model from the "
                f"unknown function {function_name!r}."
            )
        return _validate_model(model, record_types_by_function[function_name])
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{file_name} is damaged: {type(error).__name__}: {error}") from None
