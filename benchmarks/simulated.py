"""The simulated data of the benchmarks."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

SMALL_ROW_COUNT = 500


def list_predictors(count: int) -> list[str]:
    """Return the names x1, x2, ... of `count` numeric predictors."""
    return [f"x{index + 1}" for index in range(count)]


def join_predictors(count: int) -> str:
    """Return the formula terms "x1 + x2 + ..." of `count` numeric predictors."""
    return " + ".join(list_predictors(count))


def simulate_numeric(
    row_count: int,
    column_count: int,
    effect_count: int | None = None,
    correlation: float = 0.0,
    effect_scale: float = 1.0,
) -> pd.DataFrame:
    """Simulate a response y and `column_count` equicorrelated standard normal predictors.

    The first `effect_count` predictors (default: all) have normal coefficients with standard
    deviation `effect_scale`. The other coefficients are zero.
    """
    rng = np.random.default_rng([row_count, column_count])
    independent = rng.normal(size=(column_count, row_count))
    shared = rng.normal(size=row_count)
    columns = np.sqrt(1 - correlation) * independent + np.sqrt(correlation) * shared
    effect_count = column_count if effect_count is None else effect_count
    coefficients = effect_scale * rng.normal(size=effect_count)
    y = coefficients @ columns[:effect_count] + rng.normal(size=row_count)
    return pd.DataFrame({"y": y, **dict(zip(list_predictors(column_count), columns, strict=True))})


def add_factors(table: pd.DataFrame, **level_counts: int) -> pd.DataFrame:
    """Add a balanced factor to `table` for each of `level_counts`, and its effects to y."""
    rng = np.random.default_rng(1)
    for name, level_count in level_counts.items():
        codes = rng.permutation(np.arange(len(table)) % level_count)
        table[name] = pd.Categorical.from_codes(
            codes, [f"{name}{index:04}" for index in range(level_count)]
        )
        table["y"] += 0.3 * rng.normal(size=level_count)[codes]
    return table


def add_glm_responses(table: pd.DataFrame) -> pd.DataFrame:
    """Add the responses "event" (binary) and "count" to `table`, with means that increase in y."""
    rng, standardized_y = np.random.default_rng(2), (table["y"] / table["y"].std()).to_numpy()
    table["event"] = (standardized_y + rng.logistic(size=len(table)) > 0).astype(float)
    table["count"] = rng.poisson(np.exp(0.5 + 0.5 * standardized_y)).astype(float)
    return table


def simulate_mixed_types(row_count: int, column_count: int = 8) -> pd.DataFrame:
    """Simulate correlated predictors, a factor g of four levels, and GLM responses."""
    table = simulate_numeric(row_count, column_count, column_count // 2, correlation=0.4)
    return add_glm_responses(add_factors(table, g=4))


def create_data_options(simulate: Callable[[int], pd.DataFrame], row_count: int) -> dict:
    """Return the `Workload` fields for `simulate` with `row_count` and `SMALL_ROW_COUNT` rows."""
    return {
        "create_data": partial(simulate, row_count),
        "create_small_data": partial(simulate, SMALL_ROW_COUNT),
    }
