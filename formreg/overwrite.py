"""Protection of input files from being overwritten by output."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from formreg.errors import OptionError

type PathLike = str | os.PathLike[str]
# Digests, so that a pickled table does not reveal a path.
type FileKeys = frozenset[bytes]


def create_file_keys(paths: Iterable[PathLike]) -> FileKeys:
    """Return keys that identify the existing files in `paths`, even via a link or when renamed."""
    keys = []
    for path in paths:
        resolved = Path(path).expanduser().resolve()
        if resolved.is_file():
            status = resolved.stat()
            keys.append(os.fsencode(os.path.normcase(resolved)))
            keys.append(f"{status.st_dev} {status.st_ino} {status.st_mtime_ns}".encode())
    return frozenset(hashlib.blake2b(key, digest_size=12).digest() for key in keys)


def check_output_path(path: PathLike, input_keys: FileKeys) -> None:
    """Raise OptionError if `path` is one of the files that `input_keys` identifies."""
    if input_keys and not input_keys.isdisjoint(create_file_keys([path])):
        raise OptionError(f"{path} is an input file and will not be overwritten. Use another path.")
