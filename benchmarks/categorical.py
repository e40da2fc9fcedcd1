"""Ordinal and multinomial regression, from the formula to the table of coefficients."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import formreg as fr
from benchmarks.simulated import (
    create_data_options,
    join_predictors,
    list_predictors,
    simulate_numeric,
)
from benchmarks.workload import Workload, extract_estimates_and_se

_ROW_COUNT, _COLUMN_COUNT, _LEVEL_COUNT = 500_000, 15, 5
_EFFECT_SCALE = 0.3
_TERMS = join_predictors(_COLUMN_COUNT)
# The accuracy of scikit-learn with tol=1e-8, relative to the largest coefficient. Its default
# tolerance takes half the time, and gives three digits.
_SKLEARN_TOLERANCE = 1e-5


def simulate_categories(row_count: int) -> pd.DataFrame:
    """Simulate the predictors, the ordered response grade and the multinomial response choice."""
    rng, table = np.random.default_rng(5), simulate_numeric(row_count, _COLUMN_COUNT)
    coefficients = _EFFECT_SCALE * rng.normal(size=(_COLUMN_COUNT, _LEVEL_COUNT))
    predictors = table[list_predictors(_COLUMN_COUNT)].to_numpy() @ coefficients
    latent = predictors[:, 0] + rng.logistic(size=row_count)
    return table.assign(
        grade=np.digitize(latent, np.linspace(-1.5, 1.5, _LEVEL_COUNT - 1)),
        choice=(predictors + rng.gumbel(size=predictors.shape)).argmax(axis=1),
    )


def fit_sklearn_multinomial(data: pd.DataFrame) -> np.ndarray:
    """Return scikit-learn's unpenalized coefficients, as log odds against the first class."""
    model = LogisticRegression(alpha=0, tol=1e-8)
    model.fit(data[list_predictors(_COLUMN_COUNT)], data["choice"])
    coefficients = np.column_stack([model.intercept_, model.coef_])
    return np.asarray(coefficients[1:] - coefficients[0]).ravel()


WORKLOADS = [
    Workload(
        "polr, 5 levels: n=5e5, p=15",
        run_formreg=lambda data: fr.polr(f"grade ~ {_TERMS}", data).tidy(),
        extract_values=extract_estimates_and_se,
        r_peers={
            "ordinal": f"coef(summary(ordinal::clm(ordered(grade) ~ {_TERMS}, data = d)))"
            f"[-(1:{_LEVEL_COUNT - 1}), 1:2]"
        },
        target_speedup=20,
        **create_data_options(simulate_categories, _ROW_COUNT),
    ),
    Workload(
        "multinom, 5 classes: n=5e5, p=15",
        run_formreg=lambda data: fr.multinom(f"choice ~ {_TERMS}", data).tidy(),
        extract_values=lambda table: table["estimate"].to_numpy(),
        python_peers={"scikit-learn": fit_sklearn_multinomial},
        rtol=_SKLEARN_TOLERANCE,
        target_speedup=4,
        **create_data_options(simulate_categories, _ROW_COUNT),
    ),
]
