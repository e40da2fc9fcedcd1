"""Thread pools, and the BLAS thread limit that they apply."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import formreg as fr
from formreg.parallel import map_partitions, serial_blas
from tests.datasets import simulate_dataset


def get_blas_thread_counts():
    return {
        library["filepath"]: library["num_threads"]
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }


def test_concurrent_fits_agree_and_restore_blas_thread_counts():
    data = simulate_dataset(70_000, level_count=12)
    original_counts, expected = get_blas_thread_counts(), fr.lm("y ~ x * h", data).coef
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: fr.lm("y ~ x * h", data).coef, range(16)):
            assert actual.equals(expected)
    assert get_blas_thread_counts() == original_counts


def test_serial_blas_restores_thread_counts_when_another_thread_exits_last():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        original_counts = get_blas_thread_counts()
        first.submit(serial_blas.__enter__).result()
        second.submit(serial_blas.__enter__).result()
        first.submit(serial_blas.__exit__).result()
        limited_counts = second.submit(get_blas_thread_counts).result()
        second.submit(serial_blas.__exit__).result()
        assert set(limited_counts.values()) <= {1}
        assert get_blas_thread_counts() == original_counts


def test_keyboard_interrupt_cancels_every_partition():
    results = []

    def process_partition(items):
        for item in items:
            if item == 0:
                raise KeyboardInterrupt
            results.append(np.sort(np.ones(200_000)).size)

    with pytest.raises(KeyboardInterrupt):
        map_partitions(process_partition, range(20_000))
    assert len(results) < 1000
