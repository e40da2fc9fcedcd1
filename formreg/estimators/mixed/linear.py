"""The options and the result of `lmer`."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import check_choice, check_flag
from formreg.estimators.base import BaseFields, Estimator, FitResult
from formreg.estimators.linear.result import fit_least_squares
from formreg.estimators.mixed.lmm.solver import DfMethod, solve_lmm
from formreg.estimators.mixed.records import (
    MixedFitRecord,
    collect_mixed_fields,
    deserialize_mixed_fields,
)
from formreg.estimators.mixed.result import MixedResult, learn_random_design
from formreg.serialization import schema

_TEST_DESCRIPTION_BY_METHOD = {
    "satterthwaite": "t tests use Satterthwaite's degrees of freedom",
    "kenward_roger": "t tests use Kenward and Roger's method",
    "asymptotic": "tests are asymptotic",
}


class LinearMixedOptionsRecord(schema.Options, kw_only=True):
    """The saved options of `lmer`."""

    reml: bool
    df: DfMethod


@dataclass(frozen=True, eq=False)
class LinearMixedResult(MixedResult):
    """A linear mixed model, fitted with the options in `estimator`."""

    estimator_name = "lmer"
    estimation_method = "maximum likelihood"
    estimates_dispersion = True
    quadrature_point_count = 1

    estimator: LinearMixedEstimator

    @property
    def is_restricted(self) -> bool:
        """Whether the fit is by REML."""
        return bool(self.estimator.reml)

    def refit(self, spec: DesignSpec, sample: Sample) -> LinearMixedResult:
        """Fit `spec` to `sample` with the same options."""
        return self.estimator.fit(spec, sample)

    def refit_submodel(self, spec: DesignSpec, sample: Sample) -> LinearMixedResult:
        """Fit `spec` by maximum likelihood, without degrees of freedom."""
        return LinearMixedEstimator(reml=False, df="asymptotic").fit(spec, sample)

    def refit_by_maximum_likelihood(self) -> LinearMixedResult:
        """Return this model, refitted by maximum likelihood if it was fitted by REML."""
        if not self.is_restricted:
            return self
        return self.refit_submodel(self.spec, self.require_sample("a likelihood-ratio test"))

    def evaluate_fixed_model(self) -> tuple[int, float]:
        """Return 1, and the log-likelihood of least squares, restricted if this fit's is."""
        result = fit_least_squares(self.spec, self.require_sample("testing the random terms"))
        if not self.is_restricted:
            return 1, result.log_likelihood
        log_determinant = 2 * float(np.log(np.abs(result.solution.kept_r.diagonal())).sum())
        per_df = math.log(2 * math.pi) + 2 * math.log(result.scale) + 1
        criterion = result.df_resid * per_df + log_determinant - self.row_counts.sum_log_weights
        return 1, -criterion / 2

    def compute_residual_variance(self) -> float:
        """Return the residual variance of a row with weight 1."""
        return self.scale**2

    def format_summary_lines(self) -> list[str]:
        """Return a line for the methods, and then those of every mixed model."""
        criterion = "REML" if self.is_restricted else "maximum likelihood"
        tests = _TEST_DESCRIPTION_BY_METHOD[self.estimator.df]
        return [f"Fitted by {criterion}; {tests}", *super().format_summary_lines()]


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMixedEstimator(Estimator[LinearMixedResult]):
    """A linear mixed model, by REML or maximum likelihood."""

    name = "lmer"
    accepted_formula_parts = frozenset({"random"})
    options_record = LinearMixedOptionsRecord
    result_record = MixedFitRecord

    reml: bool = field(default=True, metadata={"help": "Use restricted maximum likelihood."})
    df: DfMethod = field(
        default="satterthwaite", metadata={"help": "The degrees of freedom, for lmer."}
    )

    def fit(self, spec: DesignSpec, sample: Sample) -> LinearMixedResult:
        """Fit the fixed effects of `spec` and the random terms of its formula to `sample`."""
        reml = check_flag("reml", self.reml)
        check_choice("df", self.df, _TEST_DESCRIPTION_BY_METHOD)
        random_design = learn_random_design(spec, sample, self.name, alternative="lm")
        estimates = solve_lmm(spec, random_design, sample, reml=reml, df_method=self.df)
        base_fields = FitResult.get_base_fields(spec, sample)
        return LinearMixedResult(
            **collect_mixed_fields(base_fields, random_design, estimates), estimator=self
        )

    def deserialize_result(
        self, record: MixedFitRecord, base_fields: BaseFields
    ) -> LinearMixedResult:
        """Return the result that was saved as `record`."""
        return LinearMixedResult(**deserialize_mixed_fields(record, base_fields), estimator=self)

    def adapt_to_training_fold(self, sample: Sample, needs_covariance: bool) -> Self:
        """Omit the degrees of freedom, which neither predictions nor searches use."""
        return replace(self, df="asymptotic")
