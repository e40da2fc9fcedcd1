"""The labels of a result's coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.values import format_level
from formreg.design.spec import DesignSpec
from formreg.labels import create_string_index
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class CoefficientLabels:
    """For each coefficient, the name and index of its design column, and any outcome.

    `outcomes` is None unless each outcome has its own coefficients.
    """

    names: list[str]
    columns: Array
    outcomes: list[object] | None = None

    @classmethod
    def from_outcomes(cls, spec: DesignSpec, outcomes: Sequence[object]) -> CoefficientLabels:
        """Return the labels of each column of `spec` for each of `outcomes`, which vary slowest."""
        return cls(
            spec.column_names * len(outcomes),
            np.tile(np.arange(spec.column_count), len(outcomes)),
            [outcome for outcome in outcomes for _ in spec.column_names],
        )

    @property
    def flat_names(self) -> list[str]:
        """A distinct name for each coefficient: "outcome:column" if there are outcomes, as in R."""
        if self.outcomes is None:
            return self.names
        pairs = zip(self.outcomes, self.names, strict=True)
        return [f"{format_level(outcome)}:{name}" for outcome, name in pairs]

    def create_index(self) -> "pd.Index[Any]":
        """Return the names as an index, with the levels (outcome, column) if there are outcomes."""
        if self.outcomes is None:
            return create_string_index(self.names)
        # Levels in order of appearance keep the codes sorted, which lookups by outcome need.
        codes, levels = zip(
            *(pd.Index(values).factorize() for values in (self.outcomes, self.names)), strict=True
        )
        return pd.MultiIndex(levels, codes, names=["outcome", "column"], verify_integrity=False)
