"""The table in docs/performance.md."""

import re
from pathlib import Path

from tabulate import tabulate

from benchmarks.timing import Measurement
from benchmarks.workload import Workload

PAGE_PATH = Path(__file__).parent.parent / "docs" / "performance.md"
_HEADERS = ["Workload", "formreg", "Fastest peer", "Speed-up", "Goal", "Small data"]


def _format_duration(seconds: float) -> str:
    """Format `seconds` to three significant digits, in s or ms."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _format_speedup(speedup: float) -> str:
    """Format the ratio `speedup`."""
    decimals = 0 if speedup >= 99.5 else 1 if speedup >= 0.995 else 2
    return f"{speedup:,.{decimals}f}×"


def _format_goal(workload: Workload, measurement: Measurement) -> str:
    """Format the goal of `workload`, with the speed-up over its target peer if that is slower."""
    peer = workload.target_peer
    goal, speedup = f"{workload.target_speedup:,g}×", measurement.compute_speedup(peer)
    if peer and peer != measurement.fastest_peer:
        goal += f" {peer} ({_format_speedup(speedup)})"
    return goal if speedup >= workload.target_speedup else f"{goal} missed"


def format_row(workload: Workload, large: Measurement, small: Measurement | None) -> list[str]:
    """Return the cells for the measurements of `workload` on its large and its small table."""
    peer = large.fastest_peer
    return [
        workload.name,
        _format_duration(large.seconds),
        f"{peer}, {_format_duration(large.seconds_by_peer[peer])}",
        _format_speedup(large.compute_speedup()),
        _format_goal(workload, large),
        f"{_format_duration(small.seconds)}, {_format_speedup(small.compute_speedup())}"
        if small
        else "",
    ]


def write_table(rows: list[list[str]]) -> None:
    """Replace the first table of the page with `rows`."""
    before, after = re.split(r"(?m)(?:^\|.*\n)+", PAGE_PATH.read_text("utf-8"), maxsplit=1)
    alignments = ["left", "right", "left", "right", "left", "right"]
    table = tabulate(rows, _HEADERS, "pipe", colalign=alignments)
    PAGE_PATH.write_text(f"{before}{table}\n{after}", "utf-8")
