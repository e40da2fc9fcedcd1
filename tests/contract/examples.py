"""Example calls of every registered estimator, on which the contract tests run.

To cover a new estimator, add an `Example` to `EXAMPLES`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pytest

from formreg.api.registry import ESTIMATORS
from tests.datasets import simulate_categorical_dataset, simulate_dataset, simulate_grouped_dataset


@dataclass(frozen=True, eq=False)
class Example:
    """One call of the estimator with the registry key `estimator_name`, and its operations.

    Attributes
    ----------
    options
        Keywords of the fitting function. Give `folds` as a column name, so that the fit does not
        depend on row order.
    simulate_data
        Returns the training data.
    select_model
        A search to apply to the fitted model.
    factor, covariate
        A text column and a numeric column of `formula`. `covariate` is None if there is none.
    extra_term
        A column that is not in `formula`, and that the estimator can add to it.
    subset
        A condition, valid in a formula and in `DataFrame.eval`, whose rows the estimator can fit.
    folds
        The `folds` argument of `cross_validate`.
    unsupported
        The keys of `OPERATIONS`, in test_operations.py, that must raise OptionError.
    has_frequency_weights
        Whether the weights in `options` count observations.
    rtol
        The relative tolerance between two fits of the same model.
    """

    estimator_name: str
    formula: str
    options: Mapping[str, Any] = field(default_factory=dict)
    simulate_data: Callable[[], pd.DataFrame] = simulate_dataset
    select_model: Callable[[Any], Any] | None = None
    factor: str = "g"
    covariate: str | None = "x"
    extra_term: str = "w"
    subset: str = "u < 1"
    folds: int | str = 2
    unsupported: Collection[str] = ()
    has_frequency_weights: bool = False
    rtol: float = 1e-8

    @property
    def function_name(self) -> str:
        """The name of the fitting function, which the variants of an estimator share."""
        return ESTIMATORS[self.estimator_name].estimator_class.name

    def fit_model(self, data: Any = None, **options: Any) -> Any:
        """Fit the example to `data`, or to its own data, with additional `options`."""
        function = ESTIMATORS[self.estimator_name].function
        data = self.simulate_data() if data is None else data
        model = function(self.formula, data, **{**self.options, **options})
        return self.select_model(model) if self.select_model else model


def simulate_repeated_measures() -> pd.DataFrame:
    """Simulate 40 subjects, each measured at the three levels of g.

    x, u, w and the factor h are constant within a subject, so any set of subjects is balanced.
    """
    subjects = simulate_dataset(40).drop(columns="g").rename_axis("subject").reset_index()
    data = subjects.merge(pd.DataFrame({"g": list("abc")}), how="cross")
    noise = np.random.default_rng(1).normal(size=len(data))
    return data.assign(y=data.y + 1.5 * (data.g == "b") + noise)


def simulate_panel() -> pd.DataFrame:
    """Simulate groups h that are crossed with five periods."""
    return simulate_grouped_dataset().assign(period=lambda data: data.index % 5)


# The operations that need each capability.
SUMS_OF_SQUARES_OPERATIONS = frozenset({"prediction_interval", "step_cp"})
SCORE_OPERATIONS = frozenset({"influence", "dfbetas", "check"})
LIKELIHOOD_OPERATIONS = frozenset({"best_subsets", "step_aic"})
_INSTRUMENTAL_UNSUPPORTED = (
    SUMS_OF_SQUARES_OPERATIONS | LIKELIHOOD_OPERATIONS | {"influence", "dfbetas"}
)
_TUNED_UNSUPPORTED = {"prediction_interval", "confidence_interval", "best_subsets"}

EXAMPLES = {
    "lm": Example("lm", "y ~ x * g + z"),
    "clustered": Example(
        "lm",
        "y ~ ns(x, df=3) * g + I(z - mean(z))",
        {"weights": "w", "cluster": "cluster"},
        lambda: simulate_dataset().assign(cluster=lambda data: data.index % 30),
    ),
    "stepwise": Example(
        "lm", "y ~ x * C(g, contr.sum) + z + u", select_model=lambda model: model.step("both")
    ),
    "subsets": Example(
        "lm", "y ~ x + g + z + u", select_model=lambda model: model.best_subsets().best("bic")
    ),
    "multivariate": Example(
        "lm_multivariate",
        "cbind(y, root=sqrt(count)) ~ x * g + z",
        {"weights": "w"},
        unsupported={"step_cp"},
    ),
    "clustered_multivariate": Example(
        "lm_multivariate",
        "cbind(y, count) ~ x + g",
        {"cluster": "cluster"},
        lambda: simulate_dataset().assign(cluster=lambda data: data.index % 30),
        unsupported={"step_cp"},
    ),
    "absorbed": Example(
        "lm_absorbed", "y ~ x * g + z | h + period", {"weights": "w"}, simulate_panel
    ),
    "absorbed_poisson": Example(
        "glm_absorbed",
        "count ~ x * g + z | h + period",
        {"family": "poisson"},
        simulate_panel,
        unsupported=SUMS_OF_SQUARES_OPERATIONS,
    ),
    "logistic": Example(
        "glm",
        "event == 1 ~ poly(x, 2) + g",
        {"family": "binomial", "vcov": "HC1"},
        unsupported=SUMS_OF_SQUARES_OPERATIONS,
    ),
    "negative_binomial": Example(
        "glm",
        "count ~ x + g + offset(log(w))",
        {"family": "negative_binomial"},
        unsupported=SUMS_OF_SQUARES_OPERATIONS,
    ),
    "instrumental": Example(
        "lm_instrumental",
        "y ~ x * g | I(z + u) ~ z + I(u^2)",
        {"weights": "w", "vcov": "HC1"},
        unsupported=_INSTRUMENTAL_UNSUPPORTED,
    ),
    "absorbed_instrumental": Example(
        "lm_instrumental",
        "y ~ x * g | h + period | I(z + u) ~ z + I(u^2)",
        simulate_data=simulate_panel,
        unsupported=_INSTRUMENTAL_UNSUPPORTED,
    ),
    "rlm": Example(
        "rlm",
        "y ~ x * g + z",
        {"psi": "bisquare", "weights": "w"},
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS | LIKELIHOOD_OPERATIONS,
    ),
    "polr": Example(
        "polr",
        "grade ~ x * g + z + offset(u / 10)",
        {"link": "probit", "weights": "w"},
        simulate_categorical_dataset,
        has_frequency_weights=True,
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS - {"check"},
    ),
    "multinom": Example(
        "multinom",
        "choice ~ x * g + z",
        {"weights": "w"},
        simulate_categorical_dataset,
        has_frequency_weights=True,
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS,
    ),
    "gls": Example(
        "gls",
        "y ~ x * g + z",
        {"correlation": "ar1", "group": "h", "time": "visit", "variance_by": "g", "weights": "w"},
        lambda: simulate_grouped_dataset().assign(visit=lambda data: data.groupby("h").cumcount()),
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS,
        rtol=1e-7,
    ),
    "rq": Example(
        "rq",
        "y ~ x * g + z",
        {"quantile": 0.7, "weights": "w"},
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS,
    ),
    "aov": Example(
        "aov",
        "y ~ x * g + Error(subject)",
        simulate_data=simulate_repeated_measures,
        folds="h",
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS | LIKELIHOOD_OPERATIONS,
    ),
    "lmer": Example(
        "lmer",
        "y ~ x * g + z + (x | h)",
        # Unlike Kenward and Roger's, Satterthwaite's df for a joint test depend on the coding.
        {"weights": "w", "df": "kenward_roger"},
        simulate_grouped_dataset,
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS | {"confidence_interval"},
        rtol=1e-6,
    ),
    "glmer": Example(
        "glmer",
        "count ~ x + g + (1 | h)",
        {"family": "poisson"},
        simulate_grouped_dataset,
        unsupported=SUMS_OF_SQUARES_OPERATIONS | SCORE_OPERATIONS | {"confidence_interval"},
        rtol=1e-6,
    ),
    "lasso": Example(
        "lasso",
        "y ~ x * g + z",
        {"penalties": [1, 0.1, 0.01], "folds": "h"},
        unsupported=_TUNED_UNSUPPORTED,
    ),
    "group_lasso": Example(
        "group_lasso",
        "y ~ x * g + z",
        {"penalties": [1, 0.1, 0.01], "folds": "h"},
        unsupported=_TUNED_UNSUPPORTED,
    ),
    "poisson_ridge": Example(
        "ridge",
        "count ~ x + g",
        {"penalty": 0.1, "family": "poisson"},
        unsupported=_TUNED_UNSUPPORTED,
    ),
    "elastic_net": Example(
        "elastic_net",
        "y ~ x + g + z",
        {"l1_ratio": 0.3, "penalty": 0.1, "standardize": False},
        unsupported=_TUNED_UNSUPPORTED,
    ),
    "pcr": Example("pcr", "y ~ x + z + g", {"folds": "h"}, unsupported=_TUNED_UNSUPPORTED),
    "knn": Example("knn", "y ~ x + z + g", {"folds": "h"}, unsupported=_TUNED_UNSUPPORTED),
}


def parametrize_examples(base_class: type = object, *, with_searches: bool = True) -> Any:
    """Return a mark that runs a test on each `example` whose model is a `base_class`."""
    examples = {
        name: example
        for name, example in EXAMPLES.items()
        if issubclass(ESTIMATORS[example.estimator_name].model_class, base_class)
        and (with_searches or example.select_model is None)
    }
    return pytest.mark.parametrize("example", examples.values(), ids=examples.keys())


def list_flat_names(index):
    """Return the names by which hypotheses and tables refer to the coefficients in `index`."""
    return [":".join(map(str, key)) if isinstance(key, tuple) else key for key in index]
