"""Ridge, lasso and elastic-net fits, for a Gaussian response or another GLM family."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add

import numpy as np

from formreg.design.predictor import LinearPredictor
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import DataError, OptionError, emit_warning, format_count
from formreg.estimators.regularized.gaussian_solver import create_gaussian_solver
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.regularized.result import CoefficientPath, PathCurves, PenalizedResult
from formreg.estimators.response import GAUSSIAN_RESPONSE, ResponseModel, serialize_response
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.estimators.tuning.result import ValidationCurve, require_terms
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import NegativeBinomial
from formreg.parallel import serial_blas
from formreg.serialization import schema
lazy from formreg.estimators.glm.irls_problem import IrlsProblem
lazy from formreg.estimators.glm.row_values import GlmRows
lazy from formreg.estimators.regularized.batched_glm_path import compute_glm_paths
lazy from formreg.estimators.regularized.crossed_information import SlowDescentError
lazy from formreg.estimators.regularized.glm_solver import PenalizedGlmSolver
lazy from formreg.estimators.regularized.large_factor_glm import (
    LargeFactorGlmSolver,
    find_large_factors,
)
lazy from formreg.estimators.regularized.level_statistics import LargeFactor
lazy from formreg.estimators.resampling import ResamplingRules
lazy from formreg.serialization.values import encode_value


@dataclass(frozen=True, eq=False)
class ElasticNetPath(CoefficientPath):
    """A path whose coefficients times `scales`, shape (column_count,), are standardized."""

    scales: Array


@dataclass(frozen=True, eq=False)
class ElasticNetResult(PenalizedResult):
    """An elastic-net fit. `stored_path` is None if the penalty was specified."""

    stored_path: ElasticNetPath | None

    @property
    def estimator_name(self) -> str:
        """The name of the fitting function for this `l1_ratio`."""
        return {0.0: "ridge", 1.0: "lasso"}.get(self.options.l1_ratio, "elastic_net")

    def list_selected_terms(self) -> list[Term] | None:
        """Return the terms with a nonzero coefficient, if there is an L1 penalty."""
        if not self.options.l1_ratio:
            return None
        indices = np.unique(self.spec.term_index_by_column[self.coefficients != 0])
        return [self.spec.terms[index] for index in indices[indices >= 0]]

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the family's rules. The penalty sets the coefficient of an absent level to 0."""
        return replace(super().get_resampling_rules(), requires_all_levels=False)

    def serialize(self) -> dict[str, object]:
        """Return the fields of `schema.PenalizedFit`."""
        path = self.stored_path
        path_record = path and schema.PenaltyPath(
            penalties=encode_value(path.penalties),
            shifted_coefficients=encode_value(path.shifted_coefficients),
            scales=encode_value(path.scales),
        )
        response_record = serialize_response(self.response)
        return super().serialize() | {"response": response_record, "path": path_record}

    @cached_property
    def path(self) -> ElasticNetPath:
        """The coefficient path, which is computed on first use if the fit did not store it."""
        if self.stored_path:
            return self.stored_path
        sample, options = self.require_sample("the path of a fit at one penalty"), self.options
        spec, response_model = self.spec, self.response

        def compute_glm_path(factors: Sequence[LargeFactor]) -> ElasticNetPath:
            problem = _create_irls_problem(spec, sample, response_model)
            solver = _create_glm_solver(factors, problem, options)
            penalties = options.build_grid(solver.null_problem, self.nobs)
            coefficients = _compute_paths(solver, None, penalties)[-1]
            return ElasticNetPath(penalties, coefficients, solver.scales)

        def compute_gaussian_path() -> ElasticNetPath:
            solver = create_gaussian_solver(spec, sample, options, None)
            penalties = options.build_grid(solver.problem, self.nobs)
            return ElasticNetPath(penalties, solver.solve_path(penalties)[0], solver.scales)

        return _run_solver(
            spec, sample, options, response_model, compute_glm_path, compute_gaussian_path
        )

    def compute_path_curves(self) -> PathCurves:
        """Return the path of each standardized coefficient."""
        path = self.path
        values = path.shifted_coefficients * np.where(np.isfinite(path.scales), path.scales, 0.0)
        title = "Standardised coefficient" if self.options.standardize else "Coefficient"
        return PathCurves(self.spec.column_names, values, title)

    def iter_summary_notes(self) -> Iterator[str]:
        """Yield the count of nonzero coefficients, and a note if the grid may be too short."""
        nonzero_count = self._count_nonzero(self.predictor.coefficients)
        penalized_count = self.spec.column_count - self.spec.formula.rhs.intercept
        scaling = "at unit variance" if self.options.standardize else "in their own units"
        yield (
            f"Columns: {nonzero_count:,} of {penalized_count:,} are not zero; "
            f"they are penalised {scaling}."
        )
        yield from super().iter_summary_notes()


def fit_elastic_net(
    spec: DesignSpec, sample: Sample, options: PenaltyOptions, response_model: ResponseModel
) -> ElasticNetResult:
    """Fit the elastic net at the penalty that `options` specifies or selects by cross-validation.

    The objective is deviance / (2 * total weight) + penalty * `options.compute_unit_penalty`.
    """
    if isinstance(response_model.family, NegativeBinomial):
        raise OptionError(
            "family='negative_binomial' is not supported, because a penalised fit cannot estimate "
            "theta. Use family='poisson'."
        )
    if response_model.family.name == "gaussian":
        response_model = GAUSSIAN_RESPONSE
    fit_glm = partial(_fit_glm, spec, sample, options, response_model)
    fit_gaussian = partial(_fit_least_squares, spec, sample, options)
    return _run_solver(spec, sample, options, response_model, fit_glm, fit_gaussian)


def _run_solver[Result](
    spec: DesignSpec,
    sample: Sample,
    options: PenaltyOptions,
    response_model: ResponseModel,
    solve_glm: Callable[[Sequence[LargeFactor]], Result],
    solve_gaussian: Callable[[], Result],
) -> Result:
    """Return the result of `solve_glm` for the large factors of `spec`, or of `solve_gaussian`.

    Several large factors use `solve_glm` for any family, unless its iteration converges slowly.
    """
    with serial_blas:
        if len(factors := find_large_factors(spec, sample, options, allows_crossed=True)) > 1:
            with suppress(SlowDescentError):
                return solve_glm(factors)
        if not response_model.has_family:
            return solve_gaussian()
        return solve_glm(find_large_factors(spec, sample, options, allows_crossed=False))


def _fit_least_squares(
    spec: DesignSpec, sample: Sample, options: PenaltyOptions
) -> ElasticNetResult:
    """Fit the Gaussian elastic net from sufficient statistics of `sample`."""
    solver = create_gaussian_solver(
        spec, sample, options, options.folds if options.is_tuned else None
    )
    penalties = options.list_penalties(solver.problem, sample.metadata.row_counts.used_count)
    coefficients, curve = solver.solve_path(penalties)
    index = curve.selected_index if curve else -1
    predictor, rss = solver.build_predictor(index, float(penalties[index]))
    return ElasticNetResult(
        **ElasticNetResult.get_base_fields(spec, sample),
        parameter_value=float(penalties[index]),
        validation_curve=curve,
        predictor=predictor,
        training_deviance=rss,
        options=options,
        stored_path=ElasticNetPath(penalties, coefficients, solver.scales) if curve else None,
    )


def _create_irls_problem(
    spec: DesignSpec, sample: Sample, response_model: ResponseModel
) -> IrlsProblem:
    """Create the IRLS problem for `sample`, with shifted columns only if there is an intercept."""
    problem = IrlsProblem.from_sample(response_model, spec, sample)
    if spec.formula.rhs.intercept:
        return problem
    return replace(problem, shift=np.zeros(spec.column_count))


def _create_glm_solver(
    factors: Sequence[LargeFactor], problem: IrlsProblem, options: PenaltyOptions
) -> PenalizedGlmSolver | LargeFactorGlmSolver:
    """Return the solver for the large `factors` of `problem`, or the dense one if it has none."""
    if factors:
        return LargeFactorGlmSolver(factors, problem, options)
    problem.spec.check_column_limit(problem.sample)
    return PenalizedGlmSolver(problem, options)


def _compute_paths(
    solver: PenalizedGlmSolver | LargeFactorGlmSolver,
    splitter: FoldSplitter | None,
    penalties: Array,
) -> Array:
    """Compute the result of `compute_glm_paths` with either kind of `solver`."""
    if isinstance(solver, LargeFactorGlmSolver):
        return solver.compute_paths(splitter, penalties)
    return compute_glm_paths(solver, splitter, penalties)


def _fit_glm(
    spec: DesignSpec,
    sample: Sample,
    options: PenaltyOptions,
    response_model: ResponseModel,
    factors: Sequence[LargeFactor],
) -> ElasticNetResult:
    """Fit the elastic net for a GLM family, by passes over the rows of `sample`."""
    require_terms(spec)
    spec.check_column_limit(sample, needs_r_factor=False)
    problem = _create_irls_problem(spec, sample, response_model)
    if problem.non_integer_count is not None:
        response_model.warn_non_integer_count(problem.non_integer_count)
    splitter = options.folds.create_splitter(sample) if options.is_tuned else None
    if splitter:
        problem = replace(problem, extra_columns=splitter.column_names)
    solver = _create_glm_solver(factors, problem, options)
    penalties = options.list_penalties(solver.null_problem, sample.metadata.row_counts.used_count)
    if splitter and response_model.family.is_discrete:
        _check_training_responses(problem, splitter)
    paths = _compute_paths(solver, splitter, penalties)
    solutions, curve = paths[-1].copy(), None
    if splitter and isinstance(options.rule, str):
        deviances, weights = _compute_held_out_deviances(problem, splitter, paths[:-1])
        curve = ValidationCurve.build_from_losses(penalties, deviances, weights, options.rule)
    index = curve.selected_index if curve else -1
    solutions[index] = solver.solve_at_penalty(float(penalties[index]), solutions[index])
    return ElasticNetResult(
        **ElasticNetResult.get_base_fields(spec, sample),
        parameter_value=float(penalties[index]),
        validation_curve=curve,
        predictor=LinearPredictor(spec, problem.shift, solutions[index], 0.0),
        training_deviance=float(problem.compute_deviance(solutions[index])),
        options=options,
        stored_path=ElasticNetPath(penalties, solutions, solver.scales) if curve else None,
        response=response_model,
    )


def _check_training_responses(problem: IrlsProblem, splitter: FoldSplitter) -> None:
    """Raise DataError if a training fold's responses all equal one bound of the family's range.

    The objective then has no minimum.
    """
    bounds = problem.response_model.family.mean_bounds

    def count_rows_off_bounds(rows: GlmRows) -> Array:
        """Count the responses that differ from each bound, with shape (2, fold_count)."""
        folds = splitter.assign_folds(rows.matrix.frame)
        return np.array(
            [np.bincount(folds[rows.y != bound], minlength=splitter.fold_count) for bound in bounds]
        )

    for bound, counts in zip(bounds, problem.map_reduce(count_rows_off_bounds, add), strict=True):
        if np.count_nonzero(counts) == 1:
            raise DataError(
                f"the response is {bound:g} in all but {format_count(int(counts.sum()), 'row')}, "
                "in a single fold, so no model can be trained without that fold. Pass folds= that "
                "separate such rows, or a number as penalty=."
            )


def _compute_held_out_deviances(
    problem: IrlsProblem, splitter: FoldSplitter, training_paths: Array
) -> tuple[Array, Array]:
    """Return the held-out deviances (fold_count, penalty_count) and weights (fold_count,).

    `training_paths` has shape (fold_count, penalty_count, column_count). A row that any penalty
    cannot score is excluded for all, with a warning.
    """
    sums = np.array(
        [
            replace(problem, row_filter=partial(splitter.select_held_out_rows, fold)).map_reduce(
                partial(GlmRows.sum_held_out_deviances, coefficients=path.T), add
            )
            for fold, path in enumerate(training_paths)
        ]
    )
    deviances, weights, unscored_count = sums[:, :-2], sums[:, -2], int(sums[:, -1].sum())
    if unscored_count:
        emit_warning(
            f"{format_count(unscored_count, 'row')} left out of the tuning, because some penalties "
            "predict a mean outside the family's range there. The log link avoids that."
        )
    return deviances, weights
