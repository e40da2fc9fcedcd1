"""The summary's table of random-effect variances and correlations."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from formreg.design.random_effects import Grouping
from formreg.estimators.mixed.solution import GroupingEstimates
from formreg.estimators.mixed.whitening import list_block_slices
from formreg.tables.table import Table


def build_random_effects_table(
    groupings: Iterable[tuple[Grouping, GroupingEstimates]], residual_sd: float | None
) -> Table:
    """Return a row for each random-effect column, and one for the residual if it has an SD.

    A row's correlations are with the earlier columns of its block.
    """
    index, variances = [], []
    correlation_rows: list[Sequence[float]] = []
    for grouping, estimates in groupings:
        sds = np.sqrt(estimates.covariance.diagonal())
        with np.errstate(divide="ignore", invalid="ignore"):
            correlations = estimates.covariance / np.outer(sds, sds)
        index += [(grouping.label, name) for name in grouping.column_names]
        variances += estimates.covariance.diagonal().tolist()
        for block in list_block_slices(grouping.block_sizes):
            rows = correlations[block, block].tolist()
            correlation_rows += [row[:row_index] for row_index, row in enumerate(rows)]
    if residual_sd is not None:
        index.append(("Residual", ""))
        variances.append(residual_sd**2)
        correlation_rows.append([])
    columns = {"variance": np.array(variances), "sd": np.sqrt(variances)}
    if any(correlation_rows):
        texts = [" ".join(map(_format_correlation, row)) for row in correlation_rows]
        columns["correlations"] = np.array(texts, dtype=object)
    return Table(
        columns,
        pd.MultiIndex.from_tuples(index, names=["Grouping", "Effect"]),
        "Random effects:",
        titles={"variance": "Variance", "sd": "Std. Dev.", "correlations": "Corr."},
    )


def _format_correlation(value: float) -> str:
    """Return `value` with two decimals, or NA if one of its variances is 0."""
    return "NA" if math.isnan(value) else f"{value:z.2f}"
