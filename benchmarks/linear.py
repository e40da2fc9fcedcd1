"""Linear and generalised linear models, from the formula to the coefficient table."""

from functools import partial

import formulaic

import formreg as fr
from benchmarks.simulated import (
    add_factors,
    add_glm_responses,
    create_data_options,
    join_predictors,
    list_predictors,
    simulate_mixed_types,
    simulate_numeric,
)
from benchmarks.workload import Workload, extract_estimates_and_se, flatten_values

_TALL_FORMULA = f"y ~ {join_predictors(20)}"
_FACTOR_FORMULA = "y ~ x1*x2 + C(g)*x3 + C(h) + I(x1**2)"
_COUNT_FORMULA = "I(count * (1 + event)) ~ x1 + x2 + x6 + g"
_SPLINE_TERMS = "x1 + C(g) + bs(x2, df=5)"
# speedlm's summary rounds its values.
_SPEEDLM_TOLERANCE = 1e-5


def simulate_tall_data(row_count):
    """Simulate 20 predictors, and a site for each 1,000 rows or, in a small table, 20 sites."""
    return add_factors(simulate_numeric(row_count, 20), site=max(row_count // 1000, 20))


def simulate_factor_data(row_count):
    """Simulate three predictors and two factors, of 50 and 200 levels in a large table."""
    table = simulate_numeric(row_count, 3)
    return add_factors(table, g=min(row_count // 100, 50), h=min(row_count // 50, 200))


def simulate_logistic_data(row_count):
    """Simulate ten predictors, a factor of up to 50 levels, and a binary response."""
    table = add_factors(simulate_numeric(row_count, 10), g=min(row_count // 100, 50))
    return add_glm_responses(table)


def _create_lm_workload(name, formula, **fields):
    """Return a workload that computes the estimates and standard errors of a linear model."""
    return Workload(
        name,
        run_formreg=lambda data: fr.lm(formula, data).tidy(),
        extract_values=extract_estimates_and_se,
        r_peers={
            "lm": f"coef(summary(lm({formula}, d)))[, 1:2]",
            "speedlm": f"summary(speedglm::speedlm({formula}, d))$coefficients[, 1:2]",
        },
        rtol=_SPEEDLM_TOLERANCE,
        **fields,
    )


WORKLOADS = [
    _create_lm_workload(
        "lm, tall: n=1e6, p=20",
        _TALL_FORMULA,
        external_peers={"pyfixest": f"fit_pyfixest({_TALL_FORMULA!r}, d)"},
        target_speedup=25,
        **create_data_options(simulate_tall_data, 1_000_000),
    ),
    Workload(
        "lm, factors: n=1e6, 50 and 200 levels",
        run_formreg=lambda data: fr.lm(_FACTOR_FORMULA, data).tidy(),
        extract_values=lambda tidy: extract_estimates_and_se(
            tidy.loc[["x1", "x2", "I(x1**2)", "x1:x2"]]
        ),
        r_peers={
            "fixest": "fixest::feols(y ~ x1*x2 + I(x1^2) | g[x3] + h, d, 'iid')$coeftable[, 1:2]"
        },
        target_speedup=8,
        **create_data_options(simulate_factor_data, 1_000_000),
    ),
    _create_lm_workload(
        "lm, wide: n=2e4, p=1,000",
        f"y ~ {join_predictors(1000)}",
        create_data=partial(simulate_numeric, 20_000, 1000),
        target_speedup=3.5,
    ),
    Workload(
        "lm, HC3: n=1e6, p=20",
        run_formreg=lambda data: fr.lm(_TALL_FORMULA, data, vcov="HC3").tidy(),
        extract_values=extract_estimates_and_se,
        external_peers={
            "pyfixest": f"fit_pyfixest({_TALL_FORMULA!r}, d, vcov='HC3', "
            "ssc=pyfixest.ssc(k_adj=False, G_adj=False))"
        },
        **create_data_options(simulate_tall_data, 1_000_000),
    ),
    Workload(
        "lm, 1,000 clusters: n=1e6, p=20",
        run_formreg=lambda data: fr.lm(_TALL_FORMULA, data, cluster="site").tidy(),
        extract_values=extract_estimates_and_se,
        r_peers={"fixest": f"fixest::feols({_TALL_FORMULA}, d, ~site)$coeftable[, 1:2]"},
        **create_data_options(simulate_tall_data, 1_000_000),
    ),
    Workload(
        "glm, logistic: n=1e6, p=10 and 50 levels",
        run_formreg=lambda data: fr.glm(
            f"event ~ {join_predictors(10)} + g", data, "binomial"
        ).tidy(),
        extract_values=lambda tidy: tidy["estimate"][list_predictors(10)],
        r_peers={
            "fixest": f"coef(fixest::feglm(event ~ {join_predictors(10)} | g, d, binomial, 'iid'))"
        },
        external_peers={
            "glum": f"fit_glum_logistic(d, 'event', {[*list_predictors(10), 'g']})[:10]"
        },
        rtol=1e-5,
        target_speedup=10,
        **create_data_options(simulate_logistic_data, 1_000_000),
    ),
    Workload(
        "glm, negative binomial: n=5e5",
        run_formreg=lambda data: fr.glm(_COUNT_FORMULA, data, "negative_binomial").coef,
        r_peers={"fixest": f"coef(fixest::fenegbin({_COUNT_FORMULA}, d))"},
        rtol=1e-4,
        **create_data_options(simulate_mixed_types, 500_000),
    ),
    Workload(
        "model_matrix, a factor and a spline: n=1e6",
        run_formreg=lambda data: fr.model_matrix(_SPLINE_TERMS, data),
        extract_values=lambda matrix: matrix[-100:],
        python_peers={
            "formulaic": lambda data: flatten_values(
                formulaic.model_matrix(_SPLINE_TERMS, data)[-100:]
            )
        },
        **create_data_options(simulate_mixed_types, 1_000_000),
    ),
]
