"""Read Stata, SPSS, SAS and R (.rds) data files into Arrow tables."""

import codecs
import re
import struct
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formreg.data.values import SECONDS_PER_DAY
from formreg.errors import DataError, FormregError, import_extra

_READSTAT_FORMATS = {
    ".dta": ("read_dta", "Stata"),
    ".sav": ("read_sav", "SPSS"),
    ".zsav": ("read_sav", "SPSS"),
    ".por": ("read_por", "SPSS"),
    ".sas7bdat": ("read_sas7bdat", "SAS"),
    ".xpt": ("read_xport", "SAS"),
}
STATISTICAL_SUFFIXES = (*_READSTAT_FORMATS, ".rds")


_DATE, _DATETIME, _DURATION = pa.date32(), pa.timestamp("us"), pa.duration("us")
_EPOCH_1960, _EPOCH_1582 = -3_653 * SECONDS_PER_DAY, -141_428 * SECONDS_PER_DAY
# Display format pattern -> (Arrow type, seconds per unit, epoch in Unix seconds). pyreadstat's own
# conversion misses most Stata date formats and wraps durations at 24 hours.
_TEMPORAL_FORMATS: dict[str, dict[str, tuple[pa.DataType, float, int]]] = {
    "Stata": {
        r"%-?t?d.*": (_DATE, SECONDS_PER_DAY, _EPOCH_1960),
        r"%-?t[cC].*": (_DATETIME, 1e-3, _EPOCH_1960),
    },
    "SPSS": {
        r"[AEJS]?DATE|MOYR|QYR|WKYR": (_DATE, 1, _EPOCH_1582),
        r"DATETIME|YMDHMS": (_DATETIME, 1, _EPOCH_1582),
        r"[DM]?TIME": (_DURATION, 1, 0),
    },
    "SAS": {
        r"(NL)?DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQ)[BCDNPS]?|MONYY|YYMON|JULIAN"
        r"|(WEEK|WORD)DAT[EX]|(IS|E|B)8601DA": (_DATE, SECONDS_PER_DAY, _EPOCH_1960),
        r"DATETIME|DATEAMPM|MDYAMPM|DTDATE|NLDATM"
        r"|(IS|E|B)8601D[NTZ]": (_DATETIME, 1, _EPOCH_1960),
        r"TIME|TIMEAMPM|TOD|HHMM|MMSS|(IS|E|B)8601TM": (_DURATION, 1, 0),
    },
}
_DIFFTIME_SECONDS = {
    "secs": 1,
    "mins": 60,
    "hours": 3_600,
    "days": SECONDS_PER_DAY,
    "weeks": 7 * SECONDS_PER_DAY,
}
_XPORT_RECORD_BYTES = 80
_STATA_NUMERIC_BYTES = {251: 1, 252: 2, 253: 4, 254: 4, 255: 8}
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# `catch_warnings` swaps process-wide state, so concurrent reads would restore it out of order.
_WARNINGS_LOCK = threading.Lock()


@dataclass(frozen=True)
class _Variable:
    """A stored column and its declarations. `missing_ranges` holds inclusive (low, high) pairs."""

    name: str
    values: pa.Array
    label: str | None = None
    value_labels: Mapping[Any, str] = field(default_factory=dict)
    missing_ranges: Sequence[tuple[Any, Any]] = ()
    temporal_encoding: tuple[pa.DataType, float, int] | None = None


def read_statistical_file(path: Path, encoding: str | None) -> pa.Table:
    """Read a file whose suffix is in `STATISTICAL_SUFFIXES`; `encoding=None` uses the file's own.

    Field metadata holds the variable label (`label`) and, for a partly labelled numeric column,
    the labels of its observed codes (`value_labels`). An R column that is not an atomic vector
    becomes a column of empty lists, so that `y ~ .` cannot omit it silently.
    """
    suffix = path.suffix.lower()
    read_variables = _read_rds_variables if suffix == ".rds" else _read_readstat_variables
    try:
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
            columns = [_build_column(variable) for variable in read_variables(path, encoding)]
    except FormregError, FileNotFoundError, PermissionError:
        raise
    except Exception as error:  # On corrupt input the parsers raise arbitrary exception types.
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        if re.search("codec|encoding|character set|byte sequence", cause):
            raise DataError(
                f"its text cannot be decoded with {encoding=} ({cause}). Pass the file's "
                "encoding, as in File(path, encoding='cp1252')."
            ) from error
        raise DataError(
            f"it is truncated, corrupt or not a supported {suffix} file ({cause}). Export it again."
        ) from error
    schema = pa.schema(column_field for column_field, _ in columns)
    return pa.Table.from_arrays([values for _, values in columns], schema=schema)


def _build_column(variable: _Variable) -> tuple[pa.Field, pa.Array]:
    """Apply the declared missing values, then the temporal encoding or the value labels."""
    values, labels = variable.values, variable.value_labels
    metadata = {"label": variable.label} if variable.label else {}
    for low, high in variable.missing_ranges:
        is_missing = pc.and_(pc.greater_equal(values, low), pc.less_equal(values, high))
        values = pc.if_else(is_missing, None, values)
        labels = {code: label for code, label in labels.items() if not low <= code <= high}
    labels = {code: label for code, label in labels.items() if label}
    if variable.temporal_encoding:
        values = _convert_temporal(values, *variable.temporal_encoding)
    elif labels and (observed := set(values.drop_null().unique().to_pylist())):
        if observed <= labels.keys():
            values = _encode_dictionary(values, labels, ordered=not pa.types.is_string(values.type))
        elif observed & labels.keys() and not pa.types.is_string(values.type):
            metadata["value_labels"] = ", ".join(
                f"{_format_code(code)} = {labels[code]}" for code in labels if code in observed
            )
    return pa.field(variable.name, values.type, metadata=metadata or None), values


def _format_code(code: float | str) -> str:
    """Return the stored `code` as text, with no ".0" suffix."""
    return code if isinstance(code, str) else str(code).removesuffix(".0")


def _encode_dictionary(
    values: pa.Array, labels: Mapping[Any, str], ordered: bool
) -> pa.DictionaryArray:
    """Replace codes by their labels, in code order. Repeated labels get their code as a suffix."""
    codes = sorted(labels)
    levels = [labels[code] for code in codes]
    while len(counts := Counter(levels)) < len(levels):
        levels = [
            f"{level} ({_format_code(code)})" if counts[level] > 1 else level
            for code, level in zip(codes, levels, strict=True)
        ]
    indices = pc.index_in(values, pa.array(codes) if codes else values[:0])
    return pa.DictionaryArray.from_arrays(indices, pa.array(levels, pa.string()), ordered=ordered)


def _convert_temporal(
    values: pa.Array, arrow_type: pa.DataType, unit_seconds: float, epoch_seconds: int
) -> pa.Array:
    """Convert offsets from an epoch. Dates with a time of day become timestamps."""
    offsets = values.to_numpy(zero_copy_only=False).astype(float)
    fraction, whole = np.modf(offsets + epoch_seconds / unit_seconds)
    microseconds = whole * (unit_seconds * 1e6) + np.round(fraction * (unit_seconds * 1e6))
    is_missing = ~np.isfinite(offsets)
    counts = pa.array(microseconds, mask=is_missing).cast(pa.int64())
    if arrow_type != _DATE:
        return counts.cast(arrow_type)
    has_time = np.any(microseconds[~is_missing] % (SECONDS_PER_DAY * 1e6))
    return counts.cast(_DATETIME).cast(_DATETIME if has_time else _DATE)


def _read_readstat_variables(path: Path, encoding: str | None) -> Iterator[_Variable]:
    """Yield the variables of the Stata, SPSS or SAS file at `path`."""
    pyreadstat = import_extra("pyreadstat", "stats")
    function_name, software = _READSTAT_FORMATS[path.suffix.lower()]
    iconv_encoding = encoding and codecs.lookup(encoding).name.replace("_", "-")
    options: dict[str, Any] = {} if function_name == "read_por" else {"encoding": iconv_encoding}
    if function_name == "read_sav":
        options["user_missing"] = True  # Reports the missing ranges, whose labels are not levels.
    columns, metadata = getattr(pyreadstat, function_name)(
        path, output_format="dict", disable_datetime_conversion=True, **options
    )
    if function_name == "read_dta" and _is_stata_truncated(path.read_bytes()):
        raise EOFError("the value labels are incomplete")
    if function_name == "read_xport" and _is_xport_truncated(path.read_bytes(), metadata):
        raise EOFError("the last record is incomplete")
    catalog = {}
    if function_name == "read_sas7bdat" and (catalog_path := _find_sas_catalog(path)):
        label_sets = pyreadstat.read_sas7bcat(catalog_path, **options)[1].value_labels
        catalog = {name.rstrip(".").upper(): labels for name, labels in label_sets.items()}
    for name, cells in columns.items():
        storage_type = metadata.readstat_variable_types[name]
        is_text = storage_type == "string"
        arrow_type = pa.string() if is_text else pa.int64() if "int" in storage_type else "float64"
        format_name = (metadata.original_variable_types[name] or "").rstrip("0123456789.")
        format_name = format_name if software == "Stata" else format_name.upper()
        labels = metadata.variable_value_labels.get(name) or catalog.get(format_name, {})
        ranges = [(bounds["lo"], bounds["hi"]) for bounds in metadata.missing_ranges.get(name, ())]
        temporal_encodings = (
            temporal_encoding
            for pattern, temporal_encoding in _TEMPORAL_FORMATS[software].items()
            if re.fullmatch(pattern, format_name) and not is_text
        )
        yield _Variable(
            name,
            pa.array(cells, arrow_type, from_pandas=True),
            metadata.column_names_to_labels[name],
            # In a numeric column, a text or NaN code is a missing value such as `.a`.
            {
                code: label
                for code, label in labels.items()
                if isinstance(code, str) == is_text and code == code
            },
            [*ranges, ("", "")] if is_text else ranges,
            next(temporal_encodings, None),
        )


def _is_stata_truncated(content: bytes) -> bool:
    """Return whether `content` ends within the value labels, which ReadStat would then omit."""
    if content.startswith(b"<stata_dta>"):
        return b"</stata_dta>" not in content[-1024:]
    if content[0] not in {114, 115}:
        return False
    # These versions have no end marker, so add up the lengths of the sections.
    byte_order = ">" if content[1] == 1 else "<"
    column_count, row_count = struct.unpack_from(f"{byte_order}HI", content, 4)
    offset, field_type = 111 + 199 * column_count, 1
    while field_type:
        field_type, length = struct.unpack_from(f"{byte_order}BI", content, offset)
        offset += 5 + length
    type_codes = content[109 : 109 + column_count]
    offset += row_count * sum(_STATA_NUMERIC_BYTES.get(code, code) for code in type_codes)
    while offset + 4 <= len(content):
        offset += 40 + struct.unpack_from(f"{byte_order}I", content, offset)[0]
    return bool(offset != len(content))


def _is_xport_truncated(content: bytes, metadata: Any) -> bool:
    """Return whether anything but padding follows the last complete row of `content`.

    XPORT stores no row count.
    """
    offset = content.index(b"HEADER RECORD*******OBS") + _XPORT_RECORD_BYTES
    offset += metadata.number_rows * sum(metadata.variable_storage_width.values())
    return bool(len(content) % _XPORT_RECORD_BYTES or content[offset:].strip(b" \0"))


def _find_sas_catalog(path: Path) -> Path | None:
    """Return the sibling catalog with the same stem, or else with SAS's default name."""
    siblings = path.parent.glob("*.sas7bcat", case_sensitive=False)
    catalog_by_stem = {sibling.stem.lower(): sibling for sibling in siblings}
    return catalog_by_stem.get(path.stem.lower()) or catalog_by_stem.get("formats")


def _read_rds_variables(path: Path, encoding: str | None) -> Iterator[_Variable]:
    """Convert rdata's parse tree. Its own converter drops the attributes that hold labels."""
    parser = import_extra("rdata.parser", "stats")
    constructors = {
        **parser.DEFAULT_ALTREP_MAP,
        b"wrap_list": parser.DEFAULT_ALTREP_MAP[b"wrap_real"],
        b"deferred_string": _expand_deferred_string,
    }
    content = path.read_bytes()
    if content.startswith(_ZSTD_MAGIC):  # The one compression of saveRDS that rdata lacks.
        content = pa.input_stream(pa.py_buffer(content), compression="zstd").read()
    parsed = parser.parse_data(content, altrep_constructor_dict=constructors)
    encoding = encoding or parsed.extra.encoding or "utf-8"
    if codecs.lookup(encoding).name == "ascii":  # R in the C locale stores text bytes unchanged.
        encoding = "utf-8"
    attributes = _get_r_attributes(parsed.object)
    classes = _decode_r_vector(attributes.get("class"), encoding)
    if "data.frame" not in classes:
        description = f"an R object of class {classes[0]!r}" if classes else "an unclassed R object"
        raise DataError(
            f"it holds {description}, not a data frame. In R, use saveRDS(as.data.frame(x), path)."
        )
    row_names = attributes["row.names"].value
    # R stores automatic row names as c(NA, -row_count).
    is_compact = len(row_names) == 2 and row_names[0] is np.ma.masked
    row_count = abs(int(row_names[1])) if is_compact else len(row_names)
    names = _decode_r_vector(attributes.get("names"), encoding)
    for name, column in zip(names, parsed.object.value, strict=True):
        yield _convert_r_column("NA" if name is None else name, column, row_count, encoding)


def _convert_r_column(name: str, column: Any, row_count: int, encoding: str) -> _Variable:
    """Convert the parse node `column` of an R data frame to a variable, by its R class."""
    attributes = _get_r_attributes(column)

    def get_attribute(key: str) -> list[Any]:
        return _decode_r_vector(attributes.get(key), encoding)

    kind, classes = column.info.type.name, get_attribute("class")
    if kind not in {"LGL", "INT", "REAL", "STR"} or len(column.value) != row_count:
        return _Variable(name, pa.repeat(pa.scalar([], pa.list_(pa.null())), row_count))
    if kind == "STR":
        values = pa.array(_decode_r_vector(column, encoding), pa.string())
    elif "integer64" in classes:
        integers = column.value.view(np.int64)
        values = pa.array(integers, mask=integers == np.iinfo(np.int64).min)
    else:
        values = pa.array(column.value, from_pandas=True)
    temporal_encoding = None
    if "factor" in classes:
        # An NA level, from addNA(), is an ordinary level in R's models.
        levels = ["NA" if level is None else level for level in get_attribute("levels")]
        values = _encode_dictionary(values, dict(enumerate(levels, 1)), "ordered" in classes)
    elif "Date" in classes:
        temporal_encoding = _DATE, SECONDS_PER_DAY, 0
    elif "POSIXct" in classes:
        time_zone = next(iter(get_attribute("tzone")), None) or "UTC"
        temporal_encoding = pa.timestamp("us", time_zone), 1, 0
    elif "difftime" in classes:
        temporal_encoding = _DURATION, _DIFFTIME_SECONDS[get_attribute("units")[0]], 0
    elif "ITime" in classes:
        temporal_encoding = _DURATION, 1, 0
    labels, ranges = {}, []
    if {"haven_labelled", "labelled"} & set(classes):
        label_names = _get_r_attributes(attributes.get("labels")).get("names")
        pairs = zip(get_attribute("labels"), _decode_r_vector(label_names, encoding), strict=False)
        labels = {code: label for code, label in pairs if code is not None}
        ranges = [(code, code) for code in get_attribute("na_values")]
        ranges += [(bounds[0], bounds[1])] if (bounds := get_attribute("na_range")) else []
    label = next((text for text in get_attribute("label") if isinstance(text, str)), None)
    return _Variable(name, values, label, labels, ranges, temporal_encoding)


def _get_r_attributes(node: Any) -> dict[str, Any]:
    """Return the parse nodes of an R object's attributes, by name."""
    attributes, pair = {}, node and node.attributes
    while pair and pair.tag:
        symbol = pair.tag.referenced_object or pair.tag
        attributes[symbol.value.value.decode(errors="replace")], pair = pair.value
    return attributes


def _decode_r_vector(node: Any, encoding: str) -> list[Any]:
    """Return an atomic vector's elements, with None for NA. Return [] for any other node."""
    if node is None or node.info.type.name not in {"LGL", "INT", "REAL", "STR"}:
        return []
    if isinstance(node.value, np.ndarray):
        return list(pa.array(node.value, from_pandas=True).to_pylist())
    flags = import_extra("rdata.parser", "stats").CharFlags
    marked_encodings = {flags.UTF8.value: "utf-8", flags.LATIN1.value: "cp1252"}
    flag_mask = sum(marked_encodings)
    return [
        None
        if element.value is None
        else element.value.decode(marked_encodings.get(element.info.gp & flag_mask, encoding))
        for element in node.value
    ]


def _expand_deferred_string(state: Any) -> tuple[Any, list[Any]]:
    """Evaluate R's lazy as.character(numbers). rdata's version writes NA as the text "nan"."""
    numbers, scipen = state.value[0].value, state.value[1].value[0]

    def format_number(number: Any) -> bytes | None:
        """Format `number` as R's as.character does, or return None for NA."""
        if number is np.ma.masked:
            return None
        if isinstance(number, np.integer):
            return str(number).encode()
        if np.isnan(number):  # NA_real_ is the NaN whose low word is 1954.
            return None if number.view(np.uint64) & 0xFFFF_FFFF == 1954 else b"NaN"
        rounded = float(f"{number:.15g}") + 0.0
        fixed = np.format_float_positional(rounded, trim="-")
        if abs(number) >= 1e15:
            fixed = f"{number:.0f}".replace("inf", "Inf")
        scientific = np.format_float_scientific(rounded, trim="-")
        return (scientific if len(fixed) > len(scientific) + scipen else fixed).encode()

    object_types = type(state.info.type)
    element_info = replace(state.info, type=object_types.CHAR)
    elements = [
        replace(state, info=element_info, value=format_number(number)) for number in numbers
    ]
    return replace(state.info, type=object_types.STR), elements
