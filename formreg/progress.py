"""A progress bar for long operations, shown in a terminal or notebook but not in a pipe."""

import sys
import time
from typing import Self

lazy from tqdm.auto import tqdm

_DELAY_SECONDS = 1.0


class ProgressBar:
    """A context manager that shows a tqdm bar once `_DELAY_SECONDS` have elapsed.

    Shorter operations do not import tqdm. With `total=None`, the bar shows only a count.
    """

    def __init__(self, description: str, total: float | None = None) -> None:
        self._description = description
        self._total = total
        self._completed = 0.0
        self._display_time = time.monotonic() + _DELAY_SECONDS
        self._bar: tqdm | None = None

    def add_progress(self, amount: float = 1) -> None:
        """Record `amount` more units of completed work."""
        self._completed += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() > self._display_time:
            self._bar = self._create_bar()

    def _create_bar(self) -> tqdm:
        """Create the tqdm bar, starting from the work already completed."""
        return tqdm(
            desc=self._description,
            total=self._total,
            initial=self._completed,
            leave=False,
            bar_format="{l_bar}{bar}| {elapsed}" if self._total else "{desc}: {n:,.0f} {elapsed}",
            # disable=None hides the bar unless stderr is a TTY, which it is not in a notebook.
            disable=False if "ipykernel" in sys.modules else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._bar is not None:
            self._bar.close()
