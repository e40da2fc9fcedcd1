"""The group, time and variance stratum of each row, which determine the errors' covariance."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.groups import read_grouping_codes
from formreg.design.variable_levels import encode_integers, encode_labels
from formreg.errors import DataError
from formreg.formula.terms import Term, Variable
from formreg.numerics.arrays import Array

type CorrelationName = Literal["ar1", "exchangeable"]

# A difference of times is an integer if it is within this relative rounding error of one.
GAP_TOLERANCE = 1e-9


class ErrorStructure(NamedTuple):
    """The validated options of `gls` that define the form of the covariance."""

    correlation: CorrelationName | None
    group: Variable | None
    time: Variable | None
    variance_by: Variable | None

    def describe_correlation(self) -> str:
        """Return the correlation structure in words."""
        within = f" within {self.group.label}" if self.group else ""
        if self.correlation == "ar1":
            return f"AR(1) in {self.time.label if self.time else 'row order'}{within}"
        return f"exchangeable{within}" if self.correlation else "independent"

    def __str__(self) -> str:
        variances = f", variance by {self.variance_by.label}" if self.variance_by else ""
        return self.describe_correlation() + variances


@dataclass(frozen=True, eq=False)
class ErrorLayout:
    """The variables of `structure` in the used rows of `frame`. Arrays have shape (row_count,)."""

    structure: ErrorStructure
    frame: ModelFrame

    def _read_codes(self, variable: Variable | None) -> Array:
        """Return the level index of each row, or zeros if there is no `variable`."""
        if variable is None:
            return np.zeros(self.frame.row_count, np.intp)
        return read_grouping_codes(self.frame, Term.from_variables(variable)).codes

    @cached_property
    def group_codes(self) -> Array:
        """The group of each row."""
        return self._read_codes(self.structure.group)

    @cached_property
    def stratum_codes(self) -> Array:
        """The variance stratum of each row."""
        return self._read_codes(self.structure.variance_by)

    @cached_property
    def stratum_sizes(self) -> Array:
        """The number of rows in each variance stratum."""
        return np.bincount(self.stratum_codes)

    @cached_property
    def stratum_labels(self) -> list[str]:
        """The label of each variance stratum; empty without `variance_by`."""
        variable = self.structure.variance_by
        if variable is None:
            return []
        levels = read_grouping_codes(self.frame, Term.from_variables(variable)).levels
        return levels.variable_levels[0].format_labels()

    @property
    def reference_stratum(self) -> int:
        """The stratum whose SD is sigma. As in nlme, it has the first row of the first group."""
        return int(self.stratum_codes[self.group_codes.argmin()])

    @cached_property
    def _times(self) -> Array:
        """The time of each row, or its index in the data if there is no `time`."""
        if self.structure.time is None:
            return self.frame.used_indices
        return self.frame.require_numeric(self.structure.time, "time")[self.frame.get_row_indexer()]

    @cached_property
    def order(self) -> Array:
        """The row indices, sorted by group and then by time."""
        time_codes, time_levels = encode_labels(self._times)
        keys = self.group_codes * len(time_levels) + time_codes
        return np.arange(len(keys)) if (keys[1:] >= keys[:-1]).all() else keys.argsort()

    @cached_property
    def gaps(self) -> Array:
        """The time since the previous row of `order`, or 0 for the first row of a group.

        Raise DataError if a time occurs twice in a group.
        """
        is_continued = np.diff(self.group_codes[self.order], prepend=-1) == 0
        if self.structure.time is None:
            return is_continued.astype(np.float64)
        times = self._times[self.order]
        if times.dtype.kind == "f":
            gaps = np.diff(times.astype(np.float64, copy=False), prepend=times[0])
            rounded = np.rint(gaps)
            gaps = np.where(np.abs(gaps - rounded) < GAP_TOLERANCE * rounded, rounded, gaps)
        else:
            gaps = np.diff(times.astype(np.int64, copy=False), prepend=0).astype(np.float64)
        if (is_duplicate := is_continued & (gaps == 0)).any():
            raise self._create_duplicate_error(int(is_duplicate.argmax()))
        return np.where(is_continued, gaps, 0.0)

    def _create_duplicate_error(self, position: int) -> DataError:
        """Return the error for equal times at `position` of `order` and just before it."""
        _, group, time, _ = self.structure
        assert time is not None
        indices = np.sort(self.frame.used_indices[self.order[position - 1 : position + 1]])
        scope = f" within a level of group={group.label!r}" if group else ""
        remedy = "correlation='exchangeable'" if group else "group= to separate the series"
        return DataError(
            f"time={time.label!r} has duplicate values{scope}, as in "
            f"{self.frame.describe_rows(indices)}, and correlation='ar1' needs distinct times. "
            f"Average those rows, or use {remedy}."
        )


def explain_unnested_layout(reduced: ErrorLayout, full: ErrorLayout) -> str | None:
    """Return the part of the covariance of `reduced` that `full` cannot reproduce, or None.

    The two frames have the same rows in the same order.
    """
    structure = reduced.structure
    if structure.variance_by and not _is_refinement(full.stratum_codes, reduced.stratum_codes):
        return f"the variances by {structure.variance_by.label}"
    if structure.correlation is None or _has_same_correlation(reduced, full):
        return None
    return f"the correlation ({structure.describe_correlation()})"


def _is_refinement(fine_codes: Array, coarse_codes: Array) -> bool:
    """Return whether each level of `fine_codes` lies within one level of `coarse_codes`."""
    cells = encode_integers(fine_codes * (int(coarse_codes.max()) + 1) + coarse_codes)[1]
    return len(cells) == int(fine_codes.max()) + 1


def _has_same_correlation(first: ErrorLayout, second: ErrorLayout) -> bool:
    """Return whether both have one family of correlation matrices, whatever the unit of time."""
    groups = first.group_codes, second.group_codes
    if first.structure.correlation != second.structure.correlation or not (
        _is_refinement(*groups) and _is_refinement(*groups[::-1])
    ):
        return False
    if first.structure.correlation != "ar1":
        return True
    first_previous, first_gaps = _list_predecessors(first)
    second_previous, second_gaps = _list_predecessors(second)
    return np.array_equal(first_previous, second_previous) and np.allclose(first_gaps, second_gaps)


def _list_predecessors(layout: ErrorLayout) -> tuple[Array, Array]:
    """Return each row's predecessor in its group or -1, and their gap relative to the largest."""
    previous, gaps = np.empty_like(layout.order), np.empty_like(layout.gaps)
    previous[layout.order] = np.where(layout.gaps > 0, np.roll(layout.order, 1), -1)
    gaps[layout.order] = layout.gaps / layout.gaps.max()
    return previous, gaps
