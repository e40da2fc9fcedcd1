"""The result of two-stage least squares."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from formreg.design.expressions.shifts import find_shift_calls
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed.linear import fit_absorbed_least_squares
from formreg.estimators.base import BaseFields, FitResult
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.instrumental.design import JointDesign, build_instrument_formula
from formreg.estimators.instrumental.records import serialize_system
from formreg.estimators.instrumental.system import TwoStageSystem
from formreg.estimators.linear.result import LeastSquaresResult, fit_least_squares
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.protocols.instruments import InstrumentDiagnostics, SupportsInstruments
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.formula.syntax import Name
from formreg.formula.terms import format_term_sum
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.tables.number_format import format_number
lazy from formreg.estimators.instrumental.auxiliary import AuxiliaryRegression
lazy from formreg.estimators.instrumental.diagnostics import compute_diagnostics
lazy from formreg.estimators.instrumental.submodels import AbsorbedRankEvaluator
lazy from formreg.estimators.resampling import ResamplingRules


@dataclass(frozen=True, eq=False)
class TwoStageResult(SupportsInstruments):
    """A linear model fitted by two-stage least squares.

    `solution` has the R factor of the projected regressors, and the norm of the structural
    residuals. `stored_covariances` are the robust ones of `auxiliary_regressions`, for a model that
    may have no rows to compute them from.
    """

    estimator_name = "lm with instruments"
    estimation_method = "two-stage least squares"

    system: TwoStageSystem
    stored_covariances: tuple[Covariance | None, ...] = field(default=(), kw_only=True)

    @classmethod
    def from_system(cls, base_fields: BaseFields, system: TwoStageSystem) -> Self:
        """Return the result that `system` determines, with the classical covariance."""
        design = system.design
        absorbed = system.select_effects(design.regressor_columns, design.spec.column_count)
        return cls(**base_fields, solution=system.solution, system=system, absorbed=absorbed)

    def refit(self, spec: DesignSpec, sample: Sample) -> TwoStageResult:
        """Fit `spec` to `sample`, with the classical covariance."""
        return fit_two_stage_least_squares(spec, sample)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator of the ranks of subsets of the columns of `spec`."""
        if self.absorbed is None:
            return super().create_submodel_evaluator(spec, sample)
        get_sample = partial(self._resolve_sample, sample)
        is_same_fit = spec is self.spec and sample is self.sample
        full_fit = self if is_same_fit else fit_absorbed_least_squares(spec, get_sample())
        return AbsorbedRankEvaluator(self, full_fit, get_sample)

    def rebind(self, spec: DesignSpec, sample: Sample | None) -> Self:
        """Return this result on `spec` and `sample`. Without a sample it keeps its diagnostics."""
        result = super().rebind(spec, sample)
        if sample is not None:
            return result
        covariances = tuple(entry.robust_covariance for entry in self.auxiliary_regressions)
        return replace(result, stored_covariances=covariances)

    def _bind_regression(self, regression: AuxiliaryRegression) -> AuxiliaryRegression:
        """Return `regression` on this model's rows, with its count of absorbed effects."""
        return replace(regression, sample=self.sample, absorbed=self.absorbed)

    def get_score_model(self) -> SupportsWald:
        """Return the second stage, whose scores are the projected regressors times y - Xb."""
        return replace(
            self._bind_regression(self.system.create_second_stage()),
            covariance_options=self.covariance_options,
            robust_covariance=self.robust_covariance,
        )

    @property
    def design_solution(self) -> LeastSquaresSolution:
        """The regression on the regressors themselves, and not on their projections."""
        return self.system.ordinary_solution

    @cached_property
    def auxiliary_regressions(self) -> list[AuxiliaryRegression]:
        """Each first stage and then the control-function regression, with the model's `vcov`."""
        options = self.covariance_options
        regressions = map(self._bind_regression, self.system.create_auxiliary_regressions())
        if not self.stored_covariances:
            return [apply_robust_covariance(regression, options) for regression in regressions]
        return [
            replace(regression, covariance_options=options, robust_covariance=covariance)
            for regression, covariance in zip(regressions, self.stored_covariances, strict=True)
        ]

    @cached_property
    def diagnostics(self) -> InstrumentDiagnostics:
        """The tests of the instruments. A robust covariance costs a pass for each regression."""
        *first_stages, control_function = self.auxiliary_regressions
        names = [self.spec.column_names[column] for column in self.system.instrumented_columns]
        stage_by_name = dict(zip(names, first_stages, strict=True))
        return compute_diagnostics(self.system, stage_by_name, control_function)

    @property
    def deviance(self) -> float:
        """The weighted sum of squares of the structural residuals."""
        return self.solution.rss

    @property
    def scale(self) -> float:
        """The residual standard error."""
        return self.root_mean_square_residual

    @property
    def classical_covariance(self) -> Covariance:
        """The residual variance times the inverse Gram matrix of the projected regressors."""
        return Covariance(self.scale, self.df_resid)

    def _compute_r2(self, total_norm: float) -> float:
        """Return 1 - RSS / `total_norm`², or NaN if that norm is only rounding error."""
        if not total_norm > self.solution.residual_tolerance:
            return math.nan
        return 1 - (self.solution.residual_norm / total_norm) ** 2

    @cached_property
    def within_r2(self) -> float:
        """R² of the response less its absorbed effects. Without those, it is `r2`."""
        solution = self.design_solution
        ordinary = LeastSquaresResult(self.spec, self.row_counts, self.column_kinds, None, solution)
        return self._compute_r2(math.hypot(ordinary.explained_norm, solution.residual_norm))

    @property
    def r2(self) -> float:
        """R², which is negative if the structural residuals vary more than the response."""
        if self.absorbed is None:
            return self.within_r2
        return self._compute_r2(float(self.system.joint.solution.r_factor.column_norms[-1]))

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the degrees of freedom of the regressors and any absorbed effects."""
        total_df = self.df_null + self.absorbed_rank
        return 1 - (1 - self.r2) * total_df / self.df_resid if self.df_resid else math.nan

    def get_resampling_rules(self) -> ResamplingRules:
        """Allow every method but "parametric", since the model has no likelihood."""
        return ResamplingRules(("case", "residual", "wild"))

    def list_problems(self) -> list[str]:
        """Return a caveat for each exogenous variable that transforms an endogenous column."""
        rhs = self.spec.formula.rhs
        endogenous_names = {
            node.name
            for term in rhs.endogenous_terms
            if len(term.variables) == 1 and isinstance(node := term.variables[0].node, Name)
        }
        return [
            f"the model treats {variable.label} as exogenous, but it depends on the endogenous "
            f"{min(names)}. If that is unintended, list it among the endogenous terms."
            for variable in self.system.design.instrument_spec.formula.variables
            if (names := endogenous_names.intersection(variable.iterate_names()))
            and not find_shift_calls([variable], self.spec.env)
        ]

    def _describe_instruments(self) -> str:
        """Return the method, with the endogenous terms and the excluded instruments."""
        formula = self.spec.formula
        return (
            f"Two-stage least squares: {format_term_sum(formula.endogenous_terms)}, instrumented "
            f"by {format_term_sum(formula.instrument_terms)}"
        )

    def list_comparison_notes(self) -> list[str]:
        """Return a note that names the endogenous terms and their instruments."""
        return [f"{self._describe_instruments()}."]

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the method, the residuals, R² and the tests of the instruments."""
        r2_line = (
            f"Multiple R-squared: {format_number(self.r2)},  "
            f"Adjusted R-squared: {format_number(self.adj_r2)}"
        )
        if self.absorbed:
            r2_line += f",  Within R-squared: {format_number(self.within_r2)}"
        return [
            self._describe_instruments(),
            f"Residual standard error: {format_number(self.scale)} on {self.df_resid} degrees of "
            "freedom",
            r2_line,
            *self.diagnostics.format_lines(),
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return R², the residual standard error and the F statistic of each first stage."""
        statistics = {"R²": self.r2, "Adj. R²": self.adj_r2, "Residual SE": self.scale}
        if self.absorbed:
            statistics["Within R²"] = self.within_r2
        for name, test in self.diagnostics.weak_instruments.items():
            statistics[f"First-stage F ({name})"] = test.statistic
        return statistics

    def serialize(self) -> dict[str, object]:
        """Return the fields of `TwoStageRecord`."""
        return serialize_system(self.system, self, self.auxiliary_regressions)


def fit_two_stage_least_squares(spec: DesignSpec, sample: Sample) -> TwoStageResult:
    """Fit `spec` to `sample`, or raise FormulaError if its instruments do not identify it."""
    formula = build_instrument_formula(spec.formula)
    encodings = DesignSpec.learn_from_sample(formula, sample, spec).encodings
    design = JointDesign.from_encodings(spec, encodings)
    fit_joint = fit_absorbed_least_squares if formula.absorbed_terms else fit_least_squares
    system = TwoStageSystem.from_joint_fit(design, fit_joint(design.spec, sample))
    system.check_identified()
    return TwoStageResult.from_system(FitResult.get_base_fields(spec, sample), system)
