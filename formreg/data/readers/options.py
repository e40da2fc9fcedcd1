"""The validated options for reading a data file."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import pandas as pd

from formreg.errors import OptionError, check_choice, check_count, check_flag


@dataclass(frozen=True)
class FileOptions:
    """A path and the options for reading it. The public subclass `File` documents each field."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    sep: str | None = None
    decimal: Literal[".", ","] | None = None
    thousands: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    skip: int | None = None
    skip_footer: int | None = None
    na: str | float | Sequence[str | float] = ()
    keep_default_na: bool = True
    date_format: str | None = None

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (".", ",", None))
        check_flag("keep_default_na", self.keep_default_na)
        for option, count in (("skip", self.skip), ("skip_footer", self.skip_footer)):
            if count is not None:
                check_count(option, count, 0)
        if self.sep is not None and not (len(self.sep) == 1 and self.sep.isascii()):
            raise OptionError(f"sep must be one ASCII character, not {self.sep!r}.")
        if self.thousands is not None and (
            len(self.thousands) != 1 or self.thousands == self.decimal
        ):
            raise OptionError(
                f"thousands must be one character that differs from decimal, "
                f"not {self.thousands!r}."
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise OptionError(
                f"encoding={self.encoding!r} is not a known codec. Try 'cp1252'."
            ) from None
        try:
            if self.date_format:
                pd.to_datetime(["?"], format=self.date_format, errors="coerce")
        except ValueError as error:
            raise OptionError(f"date_format={self.date_format!r} is invalid: {error}.") from None
        # A tuple, so that a later write to the caller's list cannot affect a model.
        values = (self.na,) if isinstance(self.na, str | int | float) else tuple(self.na)
        object.__setattr__(self, "na", values)

    def get_na_values(self) -> list[str | float]:
        """Return the `na` option as a list."""
        assert isinstance(self.na, tuple)
        return list(self.na)
