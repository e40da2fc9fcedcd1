"""Detection of writes to memory that a model shares with its caller."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import xxhash

from formreg.errors import DataError
from formreg.numerics.arrays import Array
from formreg.parallel import map_in_threads

# Small enough that a slice is still in cache for the second operation on it.
_SLICE_LENGTH = 2**16
# Below this many values, starting threads takes longer than hashing.
_MIN_THREADED_LENGTH = 2**20

_verified_columns: ContextVar[dict[WriteDetector, set[str]] | None] = ContextVar(
    "verified_columns", default=None
)


@contextmanager
def verify_once() -> Iterator[None]:
    """Verify each column at most once within this context, instead of on every access."""
    token = _verified_columns.set({} if (outer := _verified_columns.get()) is None else outer)
    try:
        yield
    finally:
        _verified_columns.reset(token)


class WriteDetector:
    """Digests of every cell of some columns, each given as a list of 1-D arrays.

    Attributes
    ----------
    finite_names : set of str
        The floating-point columns that have no NaN or infinity, found in the same pass.
    """

    def __init__(self, columns: Mapping[str, Sequence[Array]]) -> None:
        self._columns = columns
        self._used_names: set[str] = set()
        results = self._hash_columns(list(columns), checks_finite=True)
        self._digests = {name: digests for name, (digests, _) in results.items()}
        self.finite_names = {name for name, (_, is_finite) in results.items() if is_finite}
        self._get_verified_names().update(columns)

    def _get_verified_names(self) -> set[str]:
        """Return the mutable set of columns that the current `verify_once` context has verified."""
        verified = _verified_columns.get()
        return set() if verified is None else verified.setdefault(self, set())

    def _hash_columns(
        self, names: list[str], checks_finite: bool
    ) -> dict[str, tuple[list[int], bool]]:
        """Return, for each of `names`, the digests of its slices and whether it is known finite."""
        slices = [
            (name, array[start : start + _SLICE_LENGTH])
            for name in names
            for array in self._columns[name]
            for start in range(0, len(array), _SLICE_LENGTH)
        ]

        def hash_slice(item: tuple[str, Array]) -> tuple[int, bool]:
            values = np.ascontiguousarray(item[1])
            digest = xxhash.xxh3_64_intdigest(values.view(np.uint8).data)
            is_checked = checks_finite and values.dtype.kind == "f"
            # Unlike dot, vdot does not warn of overflow.
            return digest, is_checked and math.isfinite(np.vdot(values, values))

        is_large = sum(len(values) for _, values in slices) > _MIN_THREADED_LENGTH
        digests: dict[str, list[int]] = {name: [] for name in names}
        is_finite = {name: bool(self._columns[name]) for name in names}
        for (name, _), result in zip(
            slices, map_in_threads(hash_slice, slices, is_large), strict=True
        ):
            digests[name].append(result[0])
            is_finite[name] &= result[1]
        return {name: (digests[name], is_finite[name]) for name in names}

    def mark_used(self, names: Iterable[str]) -> None:
        """Verify those of `names` that are newly used, and include them in later checks."""
        if new_names := (self._columns.keys() & names) - self._used_names:
            self._verify_columns(new_names)
            self._used_names |= new_names

    def check_unchanged(self) -> None:
        """Raise DataError if a column that was used has changed."""
        self._verify_columns(self._used_names.copy())

    def _verify_columns(self, names: set[str]) -> None:
        """Raise DataError if one of the columns `names` no longer has its original digests."""
        verified_names = self._get_verified_names()
        results = self._hash_columns(sorted(names - verified_names), checks_finite=False)
        for name, (digests, _) in results.items():
            if digests != self._digests[name]:
                raise DataError(
                    f"column {name!r} has changed since the fit: its table shares memory with an "
                    "array that was written to. Fit the model again."
                )
        verified_names |= names
