"""Tests, predictions, diagnostics and plots. Each time includes the fit."""

import io

import statsmodels.formula.api as smf
from matplotlib import pyplot
from statsmodels.graphics.regressionplots import plot_partregress_grid

import formreg as fr
from benchmarks.simulated import (
    add_factors,
    create_data_options,
    join_predictors,
    simulate_mixed_types,
    simulate_numeric,
)
from benchmarks.workload import Workload, extract_estimates_and_se

_FORMULA = "y ~ x1 + x2 + x3 + x4*g"
_BINARY_FORMULA = f"event ~ {join_predictors(8)}"
_PLOT_FORMULA = f"y ~ {join_predictors(4)}"
_COMPARED_ROW_COUNT = 50


def _compute_statsmodels_effects(data):
    """Return the average marginal effects of a logistic model, and their standard errors."""
    effects = smf.logit(_BINARY_FORMULA, data).fit(disp=False).get_margeff()
    return [*effects.margeff, *effects.margeff_se]


def _render_png(figure):
    """Render `figure` to an in-memory PNG, and close it."""
    figure.savefig(io.BytesIO(), format="png", dpi=100)
    pyplot.close(figure)


def _plot_with_formreg(data):
    """Draw the added-variable plots, and return the coefficients."""
    model = fr.lm(_PLOT_FORMULA, data)
    _render_png(model.plot("added_variable"))
    return model.coef


def _plot_with_statsmodels(data):
    """Draw the added-variable plots of the same columns, and return the coefficients."""
    fit = smf.ols(_PLOT_FORMULA, data).fit()
    _render_png(plot_partregress_grid(fit, list(fit.params.index[1:])))
    return fit.params


WORKLOADS = [
    Workload(
        "anova, type 2: n=1e6",
        run_formreg=lambda data: fr.lm(_FORMULA, data).anova(type=2)["sum_sq"],
        r_peers={"car": f"car::Anova(lm({_FORMULA}, d))[['Sum Sq']]"},
        **create_data_options(simulate_mixed_types, 1_000_000),
    ),
    Workload(
        "predict, with intervals: n=1e6",
        run_formreg=lambda data: fr.lm(_FORMULA, data).predict(data, "prediction"),
        extract_values=lambda table: table[:_COMPARED_ROW_COUNT],
        r_peers={
            "R": f"p <- predict(lm({_FORMULA}, d), d, interval = 'prediction')\n"
            f"p[1:{_COMPARED_ROW_COUNT}, ]"
        },
        **create_data_options(simulate_mixed_types, 1_000_000),
    ),
    Workload(
        "influence: n=1e6",
        run_formreg=lambda data: fr.lm(_FORMULA, data).influence(),
        extract_values=lambda table: table[["leverage", "cooks_d"]][:_COMPARED_ROW_COUNT],
        r_peers={
            "R": f"m <- lm({_FORMULA}, d); i <- lm.influence(m, do.coef = FALSE); rstudent(m, i)\n"
            f"cbind(i$hat, cooks.distance(m, i))[1:{_COMPARED_ROW_COUNT}, ]"
        },
        **create_data_options(simulate_mixed_types, 1_000_000),
    ),
    Workload(
        "pairwise, Tukey's test: n=5e3, 250 means",
        run_formreg=lambda data: fr.lm("y ~ g", data).pairwise("g")["p_value"],
        r_peers={"TukeyHSD": "TukeyHSD(aov(y ~ g, d))$g[, 'p adj']"},
        # R's ptukey has about this accuracy for many means.
        rtol=1e-4,
        **create_data_options(
            lambda row_count: add_factors(simulate_numeric(row_count, 1), g=row_count // 20), 5000
        ),
    ),
    Workload(
        "marginal_effects, logistic: n=2e5, p=8",
        run_formreg=lambda data: fr.glm(_BINARY_FORMULA, data, "binomial").marginal_effects(),
        extract_values=lambda table: extract_estimates_and_se(table.to_frame()),
        python_peers={"statsmodels": _compute_statsmodels_effects},
        rtol=1e-6,
        **create_data_options(simulate_mixed_types, 200_000),
    ),
    Workload(
        "plot, added variables: n=1e5, p=4",
        run_formreg=_plot_with_formreg,
        python_peers={"statsmodels": _plot_with_statsmodels},
        **create_data_options(simulate_mixed_types, 100_000),
    ),
]
