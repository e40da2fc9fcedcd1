"""The base class of the file readers, with decompression and error handling."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from formreg.data.readers.layout import Footer, Row
from formreg.data.readers.options import FileOptions
from formreg.errors import DataError, format_list

_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
COMPRESSION_SUFFIXES = {*_ARROW_CODECS, ".xz", ".zip"}
_READ_ERRORS = (
    *(OSError, EOFError, pa.ArrowException, csv.Error),
    *(lzma.LZMAError, zipfile.BadZipFile, zlib.error),
    # zipfile raises these for a damaged offset, flag or compression method.
    *(ValueError, RuntimeError),
)

type FileStamp = tuple[int, ...]


def get_file_stamp(path: Path) -> FileStamp:
    """Return a value that changes with any write to `path`, even one that restores its mtime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def wrap_read_errors(path: Path, options: FileOptions) -> Iterator[None]:
    """Re-raise every read error as a DataError whose message starts with `path`."""
    try:
        yield
    except UnicodeError:
        raise DataError(
            f"{path} is not {options.encoding or 'utf-8'} text. Use fr.File with encoding='cp1252' "
            "(Windows), 'utf-16' or the file's own encoding."
        ) from None
    except DataError as error:
        is_named = str(error).startswith(str(path))
        raise (error if is_named else DataError(f"{path}: {error}")) from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise DataError(f"{path} cannot be read: {cause}.") from None


def _find_zip_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """Return the only data file in `archive`. Raise DataError if there is not exactly one."""
    members = [
        member
        for member in archive.infolist()
        if not (member.is_dir() or Path(member.filename).name.startswith("."))
    ]
    if len(members) != 1:
        names = format_list(member.filename for member in members)
        raise DataError(f"the archive must hold one file, but has {names or 'none'}. Extract it.")
    if members[0].flag_bits & 1:
        raise DataError("the archive is encrypted. Extract it first.")
    return members[0]


def get_content_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, or of the file that it compresses."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return Path(_find_zip_member(archive).filename).suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSION_SUFFIXES else suffix


class Reader:
    """The reader of one file, which must not change after the reader is created.

    Attributes
    ----------
    has_text_cells : bool
        Whether `pa.string()` columns are unconverted cells, which may denote numbers or dates.
    top_rows : sequence of rows
        The first rows as saved, including any titles.
    is_comma_separated : bool
        Whether the field separator is a comma.
    sheet_names : sequence of str
        The worksheets of a workbook, starting with the one that is read.
    """

    has_text_cells = False
    top_rows: Sequence[Row] = ()
    is_comma_separated = False
    sheet_names: Sequence[str] = ()

    def __init__(self, path: Path, options: FileOptions) -> None:
        self.path = path
        self.options = options
        self.is_compressed = path.suffix.lower() in COMPRESSION_SUFFIXES
        self.stamp = get_file_stamp(path)
        self._content: pa.Buffer | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit all cached file content."""
        names = ("path", "options", "is_compressed", "stamp")
        return {name: vars(self)[name] for name in names} | {"_content": None}

    def check_unchanged(self) -> None:
        """Raise DataError if the file has changed, unless its content is held in memory."""
        if self._content is None and get_file_stamp(self.path) != self.stamp:
            raise DataError("the file has changed since the model first read it. Fit it again.")

    @contextmanager
    def open_stream(self, compressed: IO[bytes] | None = None) -> Iterator[pa.NativeFile]:
        """Yield an Arrow stream of the decompressed bytes, from `compressed` if that is given."""
        suffix = self.path.suffix.lower()
        with ExitStack() as stack:
            source: Any = compressed or self.path
            if suffix == ".xz":
                source = stack.enter_context(lzma.open(source))
            elif suffix == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(source))
                source = stack.enter_context(archive.open(_find_zip_member(archive)))
            yield stack.enter_context(pa.input_stream(source, _ARROW_CODECS.get(suffix)))

    def load_content(self) -> pa.Buffer:
        """Return the whole file as a buffer, and keep it, so that later changes have no effect."""
        if self._content is None:
            with self.open_stream() as stream:
                content = stream.read_buffer()
            self.check_unchanged()
            self._content = content
        return self._content

    def estimate_memory_bytes(self) -> int:
        """Return the approximate size of the table, or 0 if it can only be read whole."""
        return 0

    def get_schema(self) -> pa.Schema:
        """Return the Arrow schema of the file's columns."""
        raise NotImplementedError

    def get_footer(self) -> Footer:
        """Return the rows that were found below the data."""
        return Footer(0, "", ())

    def count_label(self, name: str, label: str) -> int:
        """Return how many cells of the text column `name` equal `label`."""
        raise NotImplementedError

    def list_parts(self) -> Sequence[int]:
        """Return the indices of the row ranges that can be read concurrently."""
        return [0]

    def iter_blocks(
        self, part: int, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[pa.Table]:
        """Yield one or more tables with the columns `names` of `part`; `text_names` stay text."""
        raise NotImplementedError
