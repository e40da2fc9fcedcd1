"""The timing loop of every Python process. peers.R implements the same loop."""

import gc
import statistics
import time

BUDGET_SECONDS = 0.5
# BLAS and OpenMP threads busy-wait after a call, which would slow the next measurement.
COOLDOWN_SECONDS = 0.15


def time_function(function, budget=BUDGET_SECONDS):
    """Call `function` for `budget` seconds, and return its median time and last result.

    There are at least three calls, unless the calls so far have taken five times `budget`.
    """
    gc.collect()
    time.sleep(COOLDOWN_SECONDS)
    times = []
    while sum(times) < budget or (len(times) < 3 and sum(times) < 5 * budget):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result
