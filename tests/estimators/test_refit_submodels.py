"""The default submodel evaluator agrees with the fast evaluators of `lm` and `glm`."""

from dataclasses import dataclass

import pandas as pd
import pytest

import formreg as fr
from formreg.api.pipeline import run_pipeline
from formreg.api.regression import LikelihoodModel
from formreg.api.specification import FitRequest
from formreg.estimators.base import Estimator, FitResult
from formreg.estimators.glm.estimator import GlmEstimator
from formreg.estimators.linear.estimator import LeastSquaresEstimator
from formreg.estimators.protocols import SupportsLikelihood
from formreg.estimators.refit_submodels import RefitSubmodelEvaluator


@dataclass(frozen=True, eq=False)
class MinimalResult(SupportsLikelihood):
    """Implements only the abstract members, with the statistics of another estimator's fit."""

    estimator_name = "minimal"
    estimation_method = "maximum likelihood"

    estimator: Estimator
    deviance: float = 0.0
    log_likelihood: float = 0.0
    scale: float = 1.0
    estimates_dispersion: bool = False

    def refit(self, spec, sample):
        return self.estimator.fit(spec, sample)

    def format_summary_lines(self):
        return []

    def get_fit_statistics(self):
        return {}

    def serialize(self):
        return {}


@dataclass(frozen=True, eq=False, kw_only=True)
class MinimalEstimator(Estimator):
    """Takes the estimates from `solver`, but none of its capabilities."""

    name = "minimal"

    solver: Estimator

    def fit(self, spec, sample):
        result = self.solver.fit(spec, sample)
        names = ("solution", "response", "deviance", "log_likelihood", "scale")
        return MinimalResult(
            **FitResult.get_base_fields(spec, sample),
            **{name: getattr(result, name) for name in (*names, "estimates_dispersion")},
            estimator=self,
        )

    def deserialize_result(self, record, base_fields):
        raise NotImplementedError


class MinimalModel(LikelihoodModel):
    def glance(self):
        return pd.DataFrame([self._collect_statistics()])


CASES = {
    "lm": ("y", fr.lm, LeastSquaresEstimator()),
    "poisson": ("count", fr.glm, GlmEstimator(family="poisson")),
}
OPERATIONS = {
    "anova_1": lambda model: model.anova(),
    "anova_2": lambda model: model.anova(type=2),
    "anova_3": lambda model: model.anova(type=3),
    "drop1": lambda model: model.drop1(),
    "add1": lambda model: model.add1("~ . + h + I(x^2)"),
    "step_aic": lambda model: model.step("both", scope="~ . + h").path,
    "step_p": lambda model: model.step(criterion="p").path,
    "step_cv": lambda model: model.step(criterion="cv", folds=3).path,
}


def fit_both_models(case, predictors, data):
    """Return the model of the minimal estimator, and that of the built-in estimator."""
    response, function, solver = CASES[case]
    formula = f"{response} ~ {predictors}"
    estimator = MinimalEstimator(solver=solver)
    request = FitRequest(estimator, formula, data, "w", None, "drop", "as_written", None)
    specification, result = run_pipeline(request)
    assert type(result.create_submodel_evaluator(result.spec, None)) is RefitSubmodelEvaluator
    return MinimalModel(specification, result), function(
        formula, data, weights="w", **solver.options
    )


def assert_same_table(actual, expected):
    """Assert equality, apart from the effect sizes and the name "rss" of least squares."""
    expected = expected.to_frame().drop(
        columns=["partial_eta_sq", "partial_omega_sq"], errors="ignore"
    )
    expected = expected.rename(columns={"rss": "deviance"})
    pd.testing.assert_frame_equal(actual.to_frame(), expected, rtol=1e-6, atol=1e-8)


# The submodels of these tests lack a margin, so a refit would code their terms differently.
REFUSED_OPERATIONS = {
    "x * g + z + u + offset(u / 10)": {"anova_3"},
    "0 + x + g * h": {"anova_2", "anova_3"},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "predictors",
    [*REFUSED_OPERATIONS, "x + I(2 * x) + g", "0 + x + z", "0 + g + x + u", "x:g + u", "g:h + x"],
)
def test_tables_equal_those_of_the_fast_evaluator(d, case, predictors, subtests):
    minimal, built_in = fit_both_models(case, predictors, d)
    for name, run_operation in OPERATIONS.items():
        if name == "anova_3" and built_in.aliases():
            continue
        with subtests.test(name):
            if name in REFUSED_OPERATIONS.get(predictors, ()):
                with pytest.raises(fr.OptionError, match=r"from minimal.*lacks a margin"):
                    run_operation(minimal)
                continue
            assert_same_table(run_operation(minimal), run_operation(built_in))


def test_held_out_deviance_of_a_stream_equals_that_in_memory(d, streamed, tmp_path):
    d.to_parquet(tmp_path / "data.parquet", row_group_size=70)
    minimal = fit_both_models("lm", "x + u", tmp_path / "data.parquet")[0]
    built_in = fit_both_models("lm", "x + u", d)[1]
    for folds in (3, "h"):
        paths = (model.step(criterion="cv", folds=folds).path for model in (minimal, built_in))
        assert_same_table(*paths)
