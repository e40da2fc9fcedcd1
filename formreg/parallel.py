"""Thread pools over blocks of rows, with BLAS limited to one thread while they run."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before threadpoolctl lists libraries)
from threadpoolctl import LibController, ThreadpoolController

# Rows per block for elementwise operations, so that temporaries stay in cache.
VECTOR_BLOCK_ROW_COUNT = 32_768
# BLAS starts no threads for a matrix with at most this many cells, or of at most this order.
UNTHREADED_CELL_COUNT = 4000
_UNTHREADED_ORDER = 16
# Only square matrices above this order gain from BLAS threads.
_MAX_SERIAL_ORDER = 1500
# Vectors up to this length need neither a thread pool nor a BLAS thread limit.
_UNTHREADED_ROW_COUNT = 4096
_MAX_WORKER_COUNT = 16


class _ThreadState(threading.local):
    """Whether the current thread is a worker of a thread pool."""

    is_worker = False


_thread_state = _ThreadState()


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Return the controller of the loaded BLAS libraries."""
    return ThreadpoolController().select(user_api="blas")


@cache
def _get_blas_libraries(is_thread_local: bool) -> list[LibController]:
    """Return the BLAS libraries whose thread limit is thread-local, or else process-wide.

    The limit is thread-local in MKL, and in OpenBLAS built on OpenMP.
    """

    def has_thread_local_limit(library: LibController) -> bool:
        info = library.info()
        backend = info["internal_api"], info.get("threading_layer")
        return bool(backend[0] == "mkl" or backend == ("openblas", "openmp"))

    libraries = _get_blas_controller().lib_controllers
    return [library for library in libraries if has_thread_local_limit(library) == is_thread_local]


@cache
def _get_empty_controller() -> ThreadpoolController:
    """Return a controller of no library, whose `limit` context changes no thread count."""
    return _get_blas_controller().select(user_api=[])


def _set_thread_counts(libraries: list[LibController], thread_counts: list[int]) -> None:
    """Set the thread count of each of `libraries`, and let any thread change it afterwards."""
    # threadpoolctl ignores other threads' changes to OpenBLAS until the thread that last changed
    # it leaves a `limit` context. The thread that restores the counts may be another one.
    with _get_empty_controller().limit():
        for library, thread_count in zip(libraries, thread_counts, strict=True):
            library.set_num_threads(thread_count)


class _BlasLimit:
    """A reference-counted limit of one thread on the libraries of one scope."""

    def __init__(self, is_thread_local: bool) -> None:
        self._is_thread_local = is_thread_local
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_thread_counts: list[int] = []

    def add_reference(self) -> None:
        """Increment the reference count. The first reference applies the limit."""
        with self._lock:
            self._reference_count += 1
            libraries = _get_blas_libraries(self._is_thread_local)
            if self._reference_count == 1 and libraries:
                self._original_thread_counts = [library.get_num_threads() for library in libraries]
                _set_thread_counts(libraries, [1] * len(libraries))

    def remove_reference(self) -> None:
        """Decrement the reference count. The last reference restores the thread counts."""
        with self._lock:
            self._reference_count -= 1
            libraries = _get_blas_libraries(self._is_thread_local)
            if self._reference_count == 0 and libraries:
                _set_thread_counts(libraries, self._original_thread_counts)


class _ThreadLocalBlasLimit(_BlasLimit, threading.local):
    """A `_BlasLimit` with a separate reference count in each thread."""


class _SerialBlas:
    """A reentrant, thread-safe context manager that limits BLAS to one thread."""

    _process_limit = _BlasLimit(is_thread_local=False)
    _thread_limit = _ThreadLocalBlasLimit(is_thread_local=True)

    def __enter__(self) -> None:
        self._process_limit.add_reference()
        self._thread_limit.add_reference()

    def __exit__(self, *exception_info: object) -> None:
        self._thread_limit.remove_reference()
        self._process_limit.remove_reference()


serial_blas = _SerialBlas()
_NO_LIMIT = nullcontext()


def limit_blas_threads(order: int) -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread if that is faster for a matrix of `order`."""
    return serial_blas if _UNTHREADED_ORDER < order <= _MAX_SERIAL_ORDER else _NO_LIMIT


def get_worker_count() -> int:
    """Return the number of threads that the caller may use, which is 1 inside a worker."""
    if _thread_state.is_worker:
        return 1
    return min(os.process_cpu_count() or 1, _MAX_WORKER_COUNT)


@contextmanager
def mark_worker_thread() -> Iterator[None]:
    """Mark the current thread as a worker, so that neither it nor BLAS starts more threads."""
    was_worker = _thread_state.is_worker
    _thread_state.is_worker = True
    try:
        with serial_blas:
            yield
    finally:
        _thread_state.is_worker = was_worker


def split_rows(row_count: int, block_size: int) -> list[slice]:
    """Return consecutive slices of at most `block_size` rows that cover `row_count` rows."""
    starts = range(0, row_count, block_size)
    return [slice(start, min(start + block_size, row_count)) for start in starts]


def map_partitions[Item, Result](
    function: Callable[[Iterable[Item]], Result], items: Sequence[Item], is_large: bool = True
) -> list[Result]:
    """Call `function` on one contiguous partition of `items` per thread; return results in order.

    The partitions are fixed, so floating-point sums do not depend on timing. An exception or
    Ctrl-C stops every thread at its next item. Unless `is_large`, there is one partition, and no
    limit on BLAS threads.
    """
    if not is_large:
        return [function(items)]
    thread_count = min(get_worker_count(), len(items)) if len(items) > 1 else 1
    if thread_count == 1:
        with serial_blas:
            return [function(items)]
    cancelled = threading.Event()

    def run_partition(index: int) -> Result:
        start, stop = (bound * len(items) // thread_count for bound in (index, index + 1))
        with mark_worker_thread():
            return function(item for item in items[start:stop] if not cancelled.is_set())

    def run_partition_or_cancel(index: int) -> Result:
        try:
            return run_partition(index)
        except BaseException:
            cancelled.set()
            raise

    with serial_blas, ThreadPoolExecutor(thread_count - 1) as pool:
        futures = [pool.submit(run_partition_or_cancel, index) for index in range(1, thread_count)]
        try:
            return [run_partition(0), *(future.result() for future in futures)]
        except BaseException as error:
            cancelled.set()
            # A cancelled thread can fail only because its input ended early. Raise the cause.
            cause = next(filter(None, (f.exception() for f in futures if f.done())), None)
            raise (cause if cause and isinstance(error, Exception) else error) from None


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], is_large: bool = True
) -> list[Result]:
    """Return `function(item)` for each of `items`, in threads if `is_large` and else serially."""
    partitions = map_partitions(lambda partition: list(map(function, partition)), items, is_large)
    return [result for partition in partitions for result in partition]


def map_row_blocks[Result](
    function: Callable[[slice], Result], row_count: int, block_size: int = VECTOR_BLOCK_ROW_COUNT
) -> list[Result]:
    """Return `function(rows)` for each slice of `block_size` rows, in threads if there are many."""
    if row_count <= _UNTHREADED_ROW_COUNT:
        return [function(slice(0, row_count))]
    return map_in_threads(function, split_rows(row_count, block_size))
