"""A Dask DataFrame as a data source. Jobs run on the partitions, and only results are returned."""

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial, reduce
from itertools import batched
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
from dask.callbacks import Callback
from dask.dataframe.utils import make_meta
from dask.delayed import Delayed
lazy from distributed import as_completed

from formreg.data.chunk import Chunk
from formreg.data.dask_inputs import (
    compute_row_digest,
    find_input_files,
    has_opaque_inputs,
    is_plain_read,
)
from formreg.data.metadata import SourceMetadata
from formreg.data.readers.base import get_file_stamp
from formreg.data.stores import ArrayStore
from formreg.errors import DataError, format_list
from formreg.overwrite import FileKeys, create_file_keys
from formreg.parallel import mark_worker_thread
from formreg.progress import ProgressBar

# The number of results that each task of the reduction tree merges.
_MERGE_FAN_IN = 8

# One digest for each set of columns, and the result of the job.
type DigestedResult[Result] = tuple[list[int], Result]


def _run_job[Result](
    job: Callable[[Chunk], Result], partition: pd.DataFrame, sequence_number: int = 0
) -> Result:
    """Apply `job` to `partition` as a chunk, without starting nested threads."""
    with mark_worker_thread():
        return job(Chunk(partition, sequence_number))


def _run_job_with_digests[Result](
    job: Callable[[Chunk], Result],
    key_sets: list[list[Hashable]],
    partition: pd.DataFrame,
    sequence_number: int,
) -> DigestedResult[Result]:
    """Return the row digest of `partition` for each of `key_sets`, and the result of `job`."""
    digests = [compute_row_digest(partition[keys]) for keys in key_sets]
    return digests, _run_job(job, partition, sequence_number)


def _merge_with_digests[Result](
    merge: Callable[[Result, Result], Result], *parts: DigestedResult[Result]
) -> DigestedResult[Result]:
    """Add the digests of `parts` modulo 2**64, and reduce their results with `merge`."""
    digest_lists, results = zip(*parts, strict=True)
    totals = [sum(digests) % 2**64 for digests in zip(*digest_lists, strict=True)]
    with mark_worker_thread():
        return totals, reduce(merge, results)


def _compute_with_progress(root: Delayed, leaves: list[Delayed]) -> Any:
    """Compute `root` on the user's scheduler, with a progress bar.

    On a cluster the bar counts the futures of `leaves`; a local scheduler counts tasks by callback.
    """
    client: Any = getattr(dask.base.get_scheduler(collections=[root]), "__self__", None)
    if not hasattr(client, "gather"):
        with (
            ProgressBar("tasks") as progress,
            Callback(posttask=lambda *_: progress.add_progress()),
        ):
            return root.compute()
    root_future, *leaf_futures = client.compute([root, *leaves])
    with ProgressBar("partitions", len(leaf_futures)) as progress:
        for future in as_completed(set(leaf_futures), loop=root_future.client.loop):
            if future.status == "error":
                break
            progress.add_progress()
    return root_future.result()


class _SchemaStore(ArrayStore):
    """The columns of a Dask DataFrame, with no rows."""

    input_keys: FileKeys = frozenset()

    def get_metadata(self, names: Collection[str]) -> SourceMetadata:
        return SourceMetadata(input_keys=self.input_keys)


class DaskSource:
    """A `StreamingSource` with one chunk for each partition of `frame`.

    With `detects_changes`, a pass raises DataError if the values differ from an earlier pass.
    """

    def __init__(self, frame: dd.DataFrame, *, detects_changes: bool) -> None:
        # Assigning a column mutates a Dask frame; a copy retains the current expression.
        self._frame = frame.copy()
        self._key_by_name = {str(key): key for key in frame.columns}
        self.columns = [str(key) for key in frame.columns]
        self.identity = dask.base.tokenize(frame)
        paths = find_input_files(frame)
        self._schema = _SchemaStore.wrap_frame(make_meta(frame))
        self._schema.input_keys = create_file_keys(paths)
        self._stamps = {path: get_file_stamp(path) for path in paths}
        # File stamps are sufficient if the values depend only on local files.
        self._uses_digests = detects_changes and not (paths and is_plain_read(frame))
        self._digests: dict[frozenset[str], int] = {}

    def get_schema_chunk(self) -> Chunk:
        """Return a chunk with every column and no rows."""
        return Chunk(self._schema)

    def _list_keys(self, columns: Collection[str]) -> list[Hashable]:
        """Return the frame's labels for the names `columns`, in the frame's order."""
        return [key for name, key in self._key_by_name.items() if name in columns]

    def _select_columns(self, columns: Collection[str]) -> dd.DataFrame:
        """Return the frame restricted to `columns`, so that Dask reads only those."""
        return self._frame[self._list_keys(columns) or [self._frame.columns[0]]]

    def _list_partitions(self, columns: Collection[str]) -> list[Delayed]:
        """Return the partitions of `columns`, with the same boundaries for any `columns`."""
        # Tuning merges partitions depending on the columns, which would change sequence numbers.
        with dask.config.set({"optimization.tune.active": False}):
            return list(self._select_columns(columns).to_delayed())

    def _choose_digested_sets(self, columns: frozenset[str]) -> list[frozenset[str]]:
        """Return the column sets to hash: `columns`, and one that an earlier pass has hashed."""
        if not self._uses_digests:
            return []
        if self._digests:
            supersets = [names for names in self._digests if names >= columns]
            reference = min(supersets, key=len) if supersets else max(self._digests, key=len)
        else:
            # Only a digest of all columns detects a change to one that a later call adds.
            reference = frozenset(self.columns) if has_opaque_inputs(self._frame) else columns
        return list({columns, reference})

    def _check_files_unchanged(self) -> None:
        """Raise DataError if an input file has been modified or removed."""
        for path, stamp in self._stamps.items():
            if not path.is_file() or get_file_stamp(path) != stamp:
                raise DataError(f"{path} has changed since the model first read it. Fit it again.")

    def _record_digests(self, digests: dict[frozenset[str], int]) -> None:
        """Store `digests`. Raise DataError if one differs from that of an earlier pass."""
        for names, digest in digests.items():
            if self._digests.get(names, digest) != digest:
                raise DataError(
                    f"the Dask DataFrame's values in {format_list(sorted(names))} have changed "
                    "since the model first read them. Fit it again; if the frame is random, "
                    "persist() it."
                )
        self._digests |= digests

    def map_reduce[Result](
        self,
        job: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result],
        columns: Collection[str],
    ) -> Result:
        """Apply `job` to the `columns` of each partition, and `merge` the results in a tree."""
        self._check_files_unchanged()
        name_sets = self._choose_digested_sets(frozenset(self._key_by_name.keys() & columns))
        key_sets = list(map(self._list_keys, name_sets))
        map_task = dask.delayed(partial(_run_job_with_digests, job, key_sets), pure=False)
        merge_task = dask.delayed(partial(_merge_with_digests, merge), pure=False)
        partitions = self._list_partitions(set(columns).union(*name_sets))
        nodes = leaves = [map_task(partition, index) for index, partition in enumerate(partitions)]
        while len(nodes) > 1:
            nodes = [merge_task(*group) for group in batched(nodes, _MERGE_FAN_IN, strict=False)]
        result: Result
        digests, result = _compute_with_progress(nodes[0], leaves)
        self._check_files_unchanged()
        self._record_digests(dict(zip(name_sets, digests, strict=True)))
        return result

    def iter_chunks(self, columns: Collection[str]) -> Iterator[Chunk]:
        """Compute and yield the `columns` of one partition at a time."""
        for index, partition in enumerate(self._list_partitions(columns)):
            yield Chunk(partition.compute(), index)

    def map_rows(
        self, job: Callable[[Chunk], Any], columns: Collection[str]
    ) -> dd.Series | dd.DataFrame:
        """Return the results of `job` as a lazy Series or DataFrame with the data's index."""
        frame = self._select_columns(columns)
        return frame.map_partitions(partial(_run_job, job), meta=job(Chunk(make_meta(frame))))
