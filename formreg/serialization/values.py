"""Conversion of numbers, arrays and formula constants to and from JSON values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def encode_value(value: Any) -> Any:
    """Return `value` with arrays as lists, and NaN and infinity as strings that float() parses."""
    if isinstance(value, np.ndarray | np.generic):
        is_finite = value.dtype.kind != "f" or np.isfinite(np.asarray(value)).all()
        return value.tolist() if is_finite else encode_value(value.tolist())
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def decode_array(encoded: Any) -> NDArray[np.float64]:
    """Return a schema Vector or Matrix as an array."""
    return np.array(encoded, dtype=np.float64)


def encode_constant(value: Any) -> Any:
    """Encode an `env` constant: None, a bool, a string, a float, or a tuple of constants.

    A float becomes {"number": value}, so that infinity is distinct from the string "inf".
    """
    if isinstance(value, tuple):
        return list(map(encode_constant, value))
    return {"number": encode_value(value)} if isinstance(value, float) else value


def decode_constant(encoded: Any) -> Any:
    """Invert `encode_constant`."""
    if isinstance(encoded, list):
        return tuple(map(decode_constant, encoded))
    return float(encoded["number"]) if isinstance(encoded, dict) else encoded
