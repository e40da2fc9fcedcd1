"""The result and the saved form of `aov` with an Error() term."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from msgspec.structs import astuple

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError
from formreg.estimators.base import BaseFields, Estimator, FitResult
from formreg.estimators.linear.estimator import LeastSquaresEstimator
from formreg.estimators.linear.result import fit_least_squares
from formreg.estimators.protocols import SupportsTermTable
from formreg.estimators.r_factors import deserialize_solution, serialize_solution
from formreg.estimators.refit_submodels import RankOnlySubmodelEvaluator
from formreg.estimators.strata.solver import ErrorStratum, StrataAnalysis, analyze_strata
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.serialization import schema
from formreg.tables.number_format import format_number
from formreg.tables.table import Table
lazy from formreg.estimators.resampling import ResamplingRules
lazy from formreg.estimators.strata.covariance import StrataCovariance
lazy from formreg.estimators.strata.term_table import build_strata_table
lazy from formreg.serialization.values import encode_value


class StratumRecord(schema.Record):
    """A saved `ErrorStratum`."""

    label: str
    df_resid: int
    rss: float
    constant_weight: float


class StrataFitRecord(schema.WaldFit):
    """The saved result of `aov`."""

    strata: list[StratumRecord]
    stratum_by_term: tuple[int, ...]
    epsilons: schema.Vector


@dataclass(frozen=True, eq=False)
class StrataResult(SupportsTermTable):
    """Least-squares estimates, each with the variance of its error stratum."""

    estimator_name = "aov"

    analysis: StrataAnalysis

    @property
    def estimation_method(self) -> str:
        """The method and the terms in Error(), with the variables of each term sorted."""
        labels = [":".join(sorted(term.key)) for term in self.spec.formula.error_terms]
        return f"least squares with Error({' + '.join(labels)})"

    @cached_property
    def classical_covariance(self) -> StrataCovariance:
        """The covariance in which each effect has the residual mean square of its stratum."""
        strata = self.analysis.strata
        selections = np.eye(len(strata))
        constant_weights = np.array([stratum.constant_weight for stratum in strata])
        if constant_weights @ np.nan_to_num([stratum.mean_square for stratum in strata]) <= 0:
            # Negative estimates of variance components cancel the others.
            constant_weights = selections[0]
        # The last row is for the intercept, whose term index is -1.
        weights_by_term = np.vstack(
            [selections[list(self.analysis.stratum_by_term)], constant_weights]
        )
        return StrataCovariance.from_sums_of_squares(
            weights_by_term[self.spec.term_index_by_column[self.solution.kept_columns]],
            np.array([stratum.rss for stratum in strata]),
            np.array([stratum.df_resid for stratum in strata]),
        )

    @property
    def deviance(self) -> float:
        """The residual sum of squares of all strata."""
        return self.solution.rss

    def refit(self, spec: DesignSpec, sample: Sample) -> StrataResult:
        """Fit `spec`, whose formula has the same Error() term, to `sample`."""
        return StrataEstimator().fit(spec, sample)

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that fits training folds, which are unbalanced, without strata."""
        return RankOnlySubmodelEvaluator(
            self.estimator_name,
            spec,
            partial(self._resolve_sample, sample),
            fit_least_squares,
            lambda result: (result.rank, np.nan, np.nan),
            self.get_r_factor(spec, sample),
        )

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the methods that keep the units of the outermost stratum whole."""
        return ResamplingRules(("case", "wild"), self.spec.formula.error_terms)

    def build_term_table(self, anova_type: int, heading: str, notes: Sequence[str]) -> Table:
        """Return the test of each term against the residuals of its stratum."""
        return build_strata_table(
            self.spec,
            self.solution,
            self.analysis,
            self.classical_covariance,
            anova_type,
            heading,
            [*notes, *self.list_problems()],
        )

    def build_summary_tables(self) -> list[Table]:
        """Return the sequential ANOVA table, which is R's summary of such a model."""
        return [self.build_term_table(1, "Analysis of variance (type 1):", [])]

    def list_problems(self) -> list[str]:
        """Return a caveat for each stratum that has no residual degrees of freedom."""
        return [
            f"The stratum {stratum.label} has no residual degrees of freedom, so estimates that "
            "involve it have no standard errors or tests."
            for stratum in self.analysis.strata
            if not stratum.df_resid
        ]

    def format_summary_lines(self) -> list[str]:
        """Return a line for the residual standard error of each stratum."""
        return [
            f"Residual standard error ({stratum.label}): {format_number(stratum.mean_square**0.5)} "
            f"on {stratum.df_resid} degrees of freedom"
            for stratum in self.analysis.strata
            if stratum.df_resid
        ]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the residual standard error of each stratum."""
        return {
            f"Residual SE ({stratum.label})": stratum.mean_square**0.5
            for stratum in self.analysis.strata
        }

    def serialize(self) -> dict[str, object]:
        """Return the fields of `StrataFitRecord`."""
        return serialize_solution(self.solution) | {
            "strata": [StratumRecord(*stratum) for stratum in self.analysis.strata],
            "stratum_by_term": self.analysis.stratum_by_term,
            "epsilons": encode_value(self.analysis.epsilons),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class StrataEstimator(Estimator[StrataResult]):
    """Least squares with the error strata of a balanced design."""

    name = "aov"
    options_record = schema.Options
    result_record = StrataFitRecord
    accepted_formula_parts = frozenset({"error"})

    def fit(self, spec: DesignSpec, sample: Sample) -> StrataResult:
        """Fit `spec` to `sample`, or raise DataError if the design is not balanced."""
        if sample.frame_spec.weights is not None:
            raise OptionError(
                "aov does not take weights= with an Error() term, because weighted strata are not "
                "orthogonal. Omit weights, or use fr.lmer."
            )
        frame = sample.require_frame("aov with an Error() term")
        fit = fit_least_squares(spec, sample)
        fit.check_response_scale()
        return StrataResult(
            **FitResult.get_base_fields(spec, sample),
            solution=fit.solution,
            analysis=analyze_strata(fit, frame),
        )

    def adapt_to_training_fold(
        self, sample: Sample, needs_covariance: bool
    ) -> Estimator[FitResult]:
        """Return plain least squares, which predicts the same and needs no balance, if possible."""
        return self if needs_covariance else LeastSquaresEstimator()

    def deserialize_result(self, record: StrataFitRecord, base_fields: BaseFields) -> StrataResult:
        """Return the result that was saved as `record`."""
        analysis = StrataAnalysis(
            tuple(ErrorStratum(*astuple(stratum)) for stratum in record.strata),
            record.stratum_by_term,
            tuple(map(float, record.epsilons)),
        )
        solution = deserialize_solution(record, base_fields["spec"])
        return StrataResult(**base_fields, solution=solution, analysis=analysis)
