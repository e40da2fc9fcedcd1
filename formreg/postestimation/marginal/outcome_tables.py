"""Tables for several responses, which stack the table of each response alone."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Concatenate

import pandas as pd

from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsResponses, SupportsWald
from formreg.tables.table import Table


def build_by_response[**Parameters](
    fit: SupportsWald,
    build_table: Callable[Concatenate[SupportsWald, Parameters], Table],
    *args: Parameters.args,
    **kwargs: Parameters.kwargs,
) -> Table:
    """Return `build_table(fit, ...)` or, for several responses, the stacked table of each.

    Each response is then a separate family for any multiplicity adjustment.
    """
    multivariate = get_capability(fit, SupportsResponses)
    if multivariate is None:
        return build_table(fit, *args, **kwargs)
    tables = [build_table(result, *args, **kwargs) for result in multivariate.response_results]
    names = list(map(str, multivariate.outcomes))
    frame = pd.concat([table.to_frame() for table in tables], keys=names, names=["outcome"])
    if tables[0].index.names == [None] and len(tables[0]) == 1:
        frame = frame.droplevel(1)
    notes = [
        note if all(note in other.notes for other in tables) else f"{name}: {note}"
        for name, table in zip(names, tables, strict=True)
        for note in table.notes
    ]
    return Table(
        {name: frame[name].to_numpy() for name in tables[0].columns},
        frame.index,
        _merge_headings([table.heading for table in tables]),
        [*dict.fromkeys(notes), "Each response is analysed separately."],
        titles=tables[0].titles,
        na_rep=tables[0]._na_rep,
        show_stars=tables[0]._show_stars,
    )


def _find_common_start(sequences: Sequence[list[str]]) -> list[str]:
    """Return the words with which all of `sequences` begin."""
    positions = takewhile(lambda words: len(set(words)) == 1, zip(*sequences, strict=False))
    return [words[0] for words in positions]


def _merge_headings(headings: Sequence[str]) -> str:
    """Return the words that `headings` share at both ends, around a list of the other parts."""
    words = [heading.split() for heading in headings]
    start = _find_common_start(words)
    remainders = [heading[len(start) :] for heading in words]
    end = _find_common_start([remainder[::-1] for remainder in remainders])[::-1]
    parts = (" ".join(remainder[: len(remainder) - len(end)]) for remainder in remainders)
    return " ".join(filter(None, [*start, ", ".join(filter(None, parts)), *end]))
