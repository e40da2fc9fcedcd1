"""Generalised linear models with absorbed effects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import DataError, format_list
from formreg.estimators.absorbed.records import (
    AbsorbedRecord,
    deserialize_absorbed,
    serialize_absorbed,
)
from formreg.estimators.absorbed_effects import AbsorbedEffects, WithinRFactor
from formreg.estimators.base import BaseFields, FitResult
from formreg.estimators.glm.estimator import GlmEstimator
from formreg.estimators.glm.result import GlmResult
from formreg.estimators.refit_submodels import RefitSubmodelEvaluator
from formreg.estimators.response import ResponseModel
from formreg.estimators.submodels import ColumnIndices, SubmodelEvaluator, SubmodelStatistics
from formreg.formula.formula import Formula
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_t_critical_value
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.serialization import schema
lazy from formreg.estimators.absorbed.glm_groups import exclude_perfect_groups, extend_singletons
lazy from formreg.estimators.absorbed.glm_newton import (
    NewtonFit,
    compute_sums,
    solve_newton_step,
)
lazy from formreg.estimators.absorbed.glm_problem import AbsorbedGlmProblem
lazy from formreg.estimators.absorbed.glm_search import maximize_likelihood
lazy from formreg.estimators.absorbed.glm_submodels import (
    find_divergent_slopes,
    find_profile_limit,
    fit_submodels,
)
lazy from formreg.estimators.glm.profile import warn_failed_limits
lazy from formreg.numerics.absorption.multilevel import dot_columns
lazy from formreg.numerics.absorption.singletons import Singletons
lazy from formreg.progress import ProgressBar


class AbsorbedGlmRecord(schema.GlmFit):
    """The result of `glm` with absorbed effects, and the number of rows that it excluded."""

    absorbed: AbsorbedRecord
    excluded_count: int
    has_divergent_effects: bool


@dataclass(frozen=True, eq=False)
class AbsorbedGlmResult(GlmResult):
    """A GLM with absorbed effects, on the rows of the groups that are not fitted perfectly.

    `has_divergent_effects` means that a combination of levels still fits some rows perfectly.
    """

    has_divergent_effects: bool = field(default=False, kw_only=True)

    def refit(self, spec: DesignSpec, sample: Sample) -> AbsorbedGlmResult:
        """Fit the same family and link to `spec` and `sample`, with the classical covariance."""
        return fit_absorbed_glm(self.response, spec, sample)

    def restrict_sample(self, sample: Sample) -> Sample:
        """Return `sample` without the groups that the effects fit perfectly."""
        return exclude_perfect_groups(self.response, self.spec.formula, sample)

    def check_prediction_frame(self, frame: ModelFrame) -> None:
        """Raise DataError for a level without an effect, if the fit dropped any groups."""
        super().check_prediction_frame(frame)
        assert self.absorbed is not None
        if self.row_counts.excluded_count and (
            levels := self.absorbed.design.find_unseen_level_rows(frame)[1]
        ):
            raise DataError(
                f"the model has no absorbed effect for {format_list(levels)}. Such a level is new, "
                "or the fit dropped it as a perfectly fitted group, whose effect is infinite. "
                "Exclude those rows."
            )

    def find_singletons(self) -> Singletons:
        """Return the singletons, with the levels that are fitted perfectly without them."""
        assert self.absorbed is not None
        design, sample = self.absorbed.design, self.require_sample()
        return extend_singletons(
            self.response, design, sample, self.nobs, super().find_singletons()
        )

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator whose submodels share one removal of the effects from `spec`."""
        return _AbsorbedGlmEvaluator(self.response, spec, self._resolve_sample(sample))

    def compute_profile_intervals(self, level: float) -> Array:
        """Return the profile-likelihood limits of each design column, shape (column_count, 2)."""
        limits = np.full((self.spec.column_count, 2), np.nan)
        root_increase = compute_t_critical_value(level, math.inf) * self.scale
        if not root_increase > 0:
            return limits
        sample = self.require_sample("a profile-likelihood interval")
        response = self.keep_shape_fixed().response
        problem = AbsorbedGlmProblem.from_sample(response, self.spec, sample)
        fit, columns = maximize_likelihood(problem, response), self.solution.kept_columns[1:]
        with ProgressBar("profiling", len(columns)) as progress:
            for column in columns:
                for side, sign in enumerate((-1.0, 1.0)):
                    limits[column, side] = find_profile_limit(
                        problem, fit, column, sign, root_increase
                    )
                progress.add_progress()
        warn_failed_limits(self.spec, columns, limits)
        return limits

    def compute_frame_deviance(self, frame: ModelFrame) -> float:
        """Return the deviance of the rows of `frame` whose effects the fit identifies.

        A training fold drops the groups that it fits perfectly, whatever the covariates.
        """
        assert self.absorbed is not None
        design = self.absorbed.design
        rows = frame.used_indices[~design.find_unseen_level_rows(frame)[0]]
        indicators = design.encode_frame(replace(frame, row_selection=rows))
        rows = rows[self.absorbed.structure.is_estimable(indicators)]
        return super().compute_frame_deviance(replace(frame, row_selection=rows))

    def format_summary_lines(self) -> list[str]:
        """Return the lines of a GLM, and one on divergent effects."""
        lines = super().format_summary_lines()
        if self.has_divergent_effects:
            lines.append(
                "Some rows are fitted perfectly by a combination of levels, whose effects are "
                "infinite. The coefficients are not affected."
            )
        return lines

    def serialize(self) -> dict[str, object]:
        """Return the fields of a GLM, and the effects."""
        return super().serialize() | {
            "absorbed": serialize_absorbed(self),
            "excluded_count": self.row_counts.excluded_count,
            "has_divergent_effects": self.has_divergent_effects,
        }


class _AbsorbedGlmEvaluator(RefitSubmodelEvaluator[AbsorbedGlmResult]):
    """Fits subsets of the columns of `spec`. Only cross-validation absorbs the effects again."""

    def __init__(self, response: ResponseModel, spec: DesignSpec, sample: Sample) -> None:
        super().__init__(
            AbsorbedGlmResult.estimator_name,
            spec,
            lambda: sample,
            partial(fit_absorbed_glm, response),
            lambda result: (result.total_rank, result.deviance, result.log_likelihood),
        )
        self._problem = AbsorbedGlmProblem.from_sample(response, spec, sample)
        self.absorbed = self._problem.absorbed

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the statistics of each of `models`."""
        return fit_submodels(self._problem, self._problem.response, models)


def fit_absorbed_glm(
    response: ResponseModel, spec: DesignSpec, sample: Sample
) -> AbsorbedGlmResult:
    """Maximise the likelihood of `spec` and its absorbed effects on `sample`."""
    sample = exclude_perfect_groups(response, spec.formula, sample)
    problem = AbsorbedGlmProblem.from_sample(response, spec, sample)
    fit = maximize_likelihood(problem, response)
    r_factor, absorbed = _build_final_system(problem, fit)
    direction = find_divergent_slopes(problem, fit)
    term_indices = np.unique(spec.term_index_by_column[direction != 0])
    return AbsorbedGlmResult(
        **FitResult.get_base_fields(spec, sample),
        solution=LeastSquaresSolution(r_factor, spec.resolution),
        absorbed=absorbed,
        response=fit.response,
        residual_deviance=fit.deviance,
        iteration_count=fit.iteration_count + 1,
        separated_terms=tuple(spec.terms[index].label for index in term_indices),
        separation_direction=direction if direction.any() else None,
        non_integer_count=sample.map_reduce(response.find_non_integer_count, _get_first_count),
        has_divergent_effects=fit.is_separated and not direction.any(),
    )


def _get_first_count(first: float | None, second: float | None) -> float | None:
    """Return `first` unless it is None."""
    return first or second


def _build_final_system(
    problem: AbsorbedGlmProblem, fit: NewtonFit
) -> tuple[WithinRFactor, AbsorbedEffects]:
    """Return the within least-squares problem, with Fisher's weights, whose solution is `fit`."""
    step, rank = fit.step, problem.rank
    if not fit.response.is_canonical:
        sums = compute_sums(problem, fit.response, fit.parameters, use_observed_information=False)
        assert sums is not None
        step = solve_newton_step(sums, step)
    tables, absorbed = step.sums.tables, problem.absorbed
    # The last column is the linear predictor, and the others are the design's.
    coordinates = np.column_stack([problem.coordinates[:, :-1], fit.parameters[:rank]])
    effects = np.column_stack([absorbed.column_effects, fit.parameters[rank:]])
    effects += step.effects[:, :-1] @ coordinates
    first_factor = slice(absorbed.design.level_counts[0])
    total_weight = tables.level_weights[first_factor].sum()
    effect_means = tables.level_weights @ effects / total_weight
    effects[first_factor] -= effect_means
    means = np.append(problem.column_means[:-1], 0.0) + effect_means
    shifts = means * np.append(problem.spec.column_layout.shiftable_mask, True)
    r = np.zeros((rank + 2, len(means)))
    r[0] = math.sqrt(total_weight) * (means - shifts)
    r[1:-1] = step.r @ coordinates
    r[-1, -1] = math.sqrt(max(step.sums.gram[-1, -1] - step.decrement, 0.0))
    norms = np.sqrt(np.abs(dot_columns(effects, tables.multiply_gram(effects))))
    r_factor = WithinRFactor(np.triu(r), np.append(problem.basis.shift, 0.0) + shifts, 1, norms)
    return r_factor, replace(
        absorbed,
        column_effects=effects[:, :-1].copy(),
        response_effects=effects[:, -1].copy(),
        tables=tables,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbedGlmEstimator(GlmEstimator):
    """A generalised linear model with absorbed effects."""

    registry_key = "glm_absorbed"
    accepted_formula_parts = frozenset({"absorbed"})
    result_record = AbsorbedGlmRecord

    def restrict_sample(self, formula: Formula, sample: Sample) -> Sample:
        """Return `sample` without the groups that the effects fit perfectly."""
        response = ResponseModel.from_names(self.family, self.link, self.theta)
        return exclude_perfect_groups(response.resolve_event_level(sample), formula, sample)

    def _maximize_likelihood(
        self, response: ResponseModel, spec: DesignSpec, sample: Sample
    ) -> AbsorbedGlmResult:
        """Return the fit with the classical covariance."""
        return fit_absorbed_glm(response, spec, sample)

    def deserialize_result(
        self, record: schema.GlmFit, base_fields: BaseFields
    ) -> AbsorbedGlmResult:
        """Return the result that was saved as `record`."""
        assert isinstance(record, AbsorbedGlmRecord)
        plain = super().deserialize_result(record, base_fields)
        solution, absorbed = deserialize_absorbed(record.absorbed, plain.spec, plain.solution)
        values: dict[str, Any] = {entry.name: getattr(plain, entry.name) for entry in fields(plain)}
        return replace(
            AbsorbedGlmResult(**values),
            solution=solution,
            absorbed=absorbed,
            row_counts=replace(plain.row_counts, excluded_count=record.excluded_count),
            has_divergent_effects=record.has_divergent_effects,
        )
