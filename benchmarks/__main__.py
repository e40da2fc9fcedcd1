"""Benchmarks against peers. Run `python -m benchmarks --help` from the project's root."""

import re
import shutil
from pathlib import Path

import click

from benchmarks.catalog import WORKLOADS
from benchmarks.performance_page import format_row, write_table
from benchmarks.timing import measure_all


def find_executable(command: str) -> str:
    """Return the absolute path of `command`.

    Symlinks are not resolved, because that would bypass a virtual environment.
    """
    if not (path := shutil.which(command)):
        raise click.BadParameter(f"{command!r} is not an executable.")
    return str(Path(path).absolute())


@click.command()
@click.option("--only", default="", help="A regular expression that a workload's name must match.")
@click.option("--rscript", default="Rscript", type=find_executable, metavar="PATH", help="R.")
@click.option(
    "--peer-python",
    required=True,
    type=find_executable,
    metavar="PATH",
    help="An interpreter with the packages in benchmarks/peer-requirements.txt.",
)
@click.option("--write", is_flag=True, help="Replace the table in docs/performance.md.")
def main(only: str, rscript: str, peer_python: str, write: bool) -> None:
    """Time formreg and its peers, and check that their results agree."""
    if only and write:
        raise click.UsageError("--write needs a complete run. Remove --only.")
    workloads = [workload for workload in WORKLOADS if re.search(only, workload.name)]
    rows = []
    for workload, large, small in measure_all(workloads, rscript, peer_python):
        rows.append(format_row(workload, large, small))
        peer_times = [f"{peer} {seconds:.3g} s" for peer, seconds in large.seconds_by_peer.items()]
        click.echo(" | ".join([*rows[-1], ", ".join(peer_times)]))
    if write:
        write_table(rows)


main()
