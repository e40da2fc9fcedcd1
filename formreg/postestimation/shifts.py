"""A view of a fit in which each lag(), lead() or diff() call is a variable of its own."""

from dataclasses import replace

from formreg.design.shift_columns import convert_shifts_to_columns
from formreg.estimators.base import FitResult


def expose_shift_columns[Result: FitResult](result: Result) -> Result:
    """Return `result` on data that has its shifts as columns, which can be varied or held fixed."""
    converted = convert_shifts_to_columns(result.spec, result.sample) if result.sample else None
    if converted is None:
        return result
    spec, sample = converted
    column_kinds = sample.require_frame("a shift").column_kinds
    return replace(result, spec=spec, sample=sample, column_kinds=column_kinds)
