"""Expansion of a path, glob or directory to files and their Hive partition keys."""

import glob
import os
import re
from pathlib import Path
from urllib.parse import unquote

from formreg.data.readers.options import FileOptions
from formreg.errors import DataError

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

type PartitionKeys = dict[str, str | None]


def find_files(options: FileOptions) -> dict[Path, PartitionKeys]:
    """Return the absolute paths that `options.path` matches, sorted, with their partition keys."""
    path = Path(options.path).expanduser()
    if os.path.exists(path):  # noqa: PTH110  (it does not raise for an invalid path)
        matches, root_depth = [path], len(path.parts)
    else:
        matches = list(map(Path, glob.glob(os.fspath(path), recursive=True)))  # noqa: PTH207
        wildcards = (index for index, part in enumerate(path.parts) if re.search(r"[*?[]", part))
        root_depth = next(wildcards, 0)
    paths = {match for match in matches if not match.is_dir()}
    if path.name != "**":
        for directory in set(matches) - paths:
            paths.update(_list_directory(directory, root_depth, is_requested=directory == path))
    # Writers leave such files as _SUCCESS and _metadata beside the data.
    paths = {match for match in paths if match == path or not re.fullmatch(r"_\w+", match.name)}
    if not paths:
        raise DataError(f"there is no file {str(options.path)!r:.200}.")
    return {match.absolute(): _parse_keys(match, root_depth) for match in sorted(paths)}


def _list_directory(directory: Path, root_depth: int, is_requested: bool) -> list[Path]:
    """Return the data files under `directory`, if it is a Parquet or partitioned dataset.

    Otherwise raise DataError if it `is_requested` by name, or return [] if it only matches a glob.
    """
    paths = [
        path
        for path in directory.rglob("*")
        if path.is_file()
        and not any(
            part.startswith(".") or (part.startswith("_") and "=" not in part)
            for part in path.relative_to(directory).parts
        )
    ]
    if all(
        path.suffix.lower() in PARQUET_SUFFIXES or _parse_keys(path, root_depth) for path in paths
    ):
        return paths
    if is_requested:
        raise DataError(
            f"{directory} is a directory, and not a Parquet or partitioned dataset. Name its "
            f"files, as in {str(directory / '*.csv')!r}."
        )
    return []


def _parse_keys(path: Path, root_depth: int) -> PartitionKeys:
    """Return the `key=value` pairs in the directories of `path` below the first `root_depth`."""
    pairs = (part.split("=", 1) for part in path.parts[root_depth:-1] if "=" in part[1:])
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}
