"""The input of summaries, plots and reports."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from formreg.data.write_detection import verify_once
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsOutcomes
from formreg.formula.terms import Variable
from formreg.selection.search import SelectionRecord

_MAX_SHORT_NAME_LENGTH = 60


@dataclass(frozen=True)
class ReportContext:
    """A result, with the text of its `call`, its selection history and its `subset` option.

    `saved_quartiles` are the residual quartiles of a loaded model.
    """

    result: FitResult
    call: str
    selection: SelectionRecord | None
    saved_quartiles: Sequence[float] | None
    subset: Variable | None

    @property
    def function_name(self) -> str:
        """The name of the fitting function."""
        return self.call.partition("(")[0]

    @property
    def short_name(self) -> str:
        """The fitting function and the formula, shortened for a table's first column."""
        parts, response = [self.function_name], self.result.response
        if response.has_family and not get_capability(self.result, SupportsOutcomes):
            parts.append(response.family.name)
        if self.selection:
            parts.append("selected")
        name = f"{', '.join(parts)}: {self.result.spec.formula}"
        return textwrap.shorten(name, _MAX_SHORT_NAME_LENGTH, placeholder=" ...")

    @verify_once()
    def compute_residual_quartiles(self) -> Sequence[float] | None:
        """Return the five-number summary of the deviance residuals, if the rows are in memory."""
        sample = self.result.sample
        if get_capability(self.result, SupportsOutcomes):
            return None
        if sample is None or not sample.is_in_memory:
            return self.saved_quartiles
        ordered = np.sort(self.result.compute_residuals("deviance"))
        positions = np.linspace(0, len(ordered) - 1, 5)
        lower = ordered[np.floor(positions).astype(int)]
        upper = ordered[np.ceil(positions).astype(int)]
        return list((lower + (upper - lower) * (positions % 1)).tolist())
