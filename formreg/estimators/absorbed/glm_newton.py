"""Newton's method for the slopes and the absorbed effects of a GLM together.

Each iteration is one pass over the rows. The effects are eliminated from its normal equations by
conjugate gradients, whose tolerance tightens as the iteration converges.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from formreg.errors import FitError
from formreg.estimators.absorbed.glm_problem import AbsorbedGlmProblem
from formreg.estimators.absorbed.glm_rows import AbsorbedGlmRows, NewtonSums, merge_newton_sums
from formreg.estimators.glm.irls_problem import create_start_error
from formreg.estimators.response import ResponseModel
from formreg.numerics.absorption.solver import DEFAULT_TOLERANCE, EffectSolver
from formreg.numerics.absorption.tables import invert_positive, split_levels
from formreg.numerics.arrays import Array, compute_r_factor, solve_cholesky
from formreg.numerics.solvers.line_search import search_by_step_halving

_MAX_ITERATIONS, _MAX_INEXACT_ITERATIONS, _MAX_HALVINGS = 200, 5, 40
# Relative to the deviance scale: the Newton decrement at convergence, the one that suffices under
# separation, and the increase in the deviance that a step may cause.
_DECREMENT_TOLERANCE, _SEPARATION_TOLERANCE, _INCREASE_TOLERANCE = 1e-15, 1e-11, 1e-12
# The deviance scale is at least this share of the initial working response's sum of squares.
_MIN_RELATIVE_SCALE = 1e-13
# Ratios of consecutive decrements above which convergence is linear, and has stopped.
_LINEAR_RATE, _STAGNATION_RATE = 0.05, 0.9
# Changes in a row's linear predictor: the largest that the last step may make, the smallest that
# shows that it has not converged, and the largest in any step, which prevents overshooting.
_CHANGE_TOLERANCE, _MIN_DIVERGENT_CHANGE, _MAX_CHANGE = 1e-5, 1e-2, 5.0
# Under separation, each Newton step reduces the decrement only by a factor of e. Steps are longer
# once the changes in the other rows are below this share of the divergent ones.
_DIVERGENT_STEP_LENGTH, _MAX_FINITE_SHARE = 5.0, 1e-3
# Under these links, the information of a row vanishes exponentially as its predictor grows.
_EXPONENTIAL_LINKS = ("log", "logit", "probit", "cloglog")
# A step that is larger than this, relative to the residuals, is solved as if it had this size.
_MAX_STEP_SIZE = 3e-3
# The tolerance of the final projections of Q, which the standard errors inherit.
_BASIS_TOLERANCE = 1e-10
# The rounding error of the information matrix, relative to the cross-products before elimination.
_INFORMATION_ROUNDING = 1e-15


@dataclass(frozen=True, eq=False)
class NewtonStep:
    """The solution of the normal equations in `sums`.

    `effects`, shape (L, r + 1), has the projections of [Q z] on D, and `r`, shape (r, r), is the R
    factor of what remains of Q. `change` is the step in the parameters, and `decrement` the
    decrease in the deviance that it predicts.
    """

    sums: NewtonSums
    effects: Array
    r: Array
    change: Array
    decrement: float

    def lift_coordinates(self, coordinates: Array) -> Array:
        """Return the change in all parameters that is optimal for a change in `coordinates`."""
        return np.concatenate([coordinates, -self.effects[:, :-1] @ coordinates])


@dataclass(frozen=True, eq=False)
class NewtonFit:
    """The maximum of the likelihood of `response`, and the `step` that led to it.

    With `is_separated`, some fitted means tend to their responses along that step.
    """

    response: ResponseModel
    parameters: Array
    step: NewtonStep
    iteration_count: int
    is_separated: bool

    @property
    def deviance(self) -> float:
        """The deviance at `parameters`."""
        return max(self.step.sums.deviance - self.step.decrement, 0.0)


def compute_sums(
    problem: AbsorbedGlmProblem,
    response: ResponseModel,
    parameters: Array,
    use_observed_information: bool = True,
) -> NewtonSums | None:
    """Return the sums over all rows at `parameters`, or None if a mean is out of range."""
    compute = partial(
        AbsorbedGlmRows.compute_newton_sums,
        response=response,
        parameters=parameters,
        use_observed_information=use_observed_information,
    )
    return problem.map_reduce(compute, merge_newton_sums)


def solve_newton_step(
    sums: NewtonSums,
    previous: NewtonStep | None,
    accuracy: float = 0.0,
    constraint: Array | None = None,
) -> NewtonStep:
    """Return the Newton step. Its coordinates are orthogonal to `constraint`, shape (r,).

    `accuracy` is the size of the step relative to the residuals, or 0 for an exact solution. The
    errors of the projections, which start from those of `previous`, decrease faster than it.
    """
    tolerances = np.full(len(sums.gram), max(math.sqrt(accuracy), _BASIS_TOLERANCE))
    tolerances[-1] = max(accuracy**1.5, DEFAULT_TOLERANCE)
    start = None if previous is None else np.pad(previous.effects[:, :-1], [(0, 0), (0, 1)])
    effects = EffectSolver(sums.tables).solve_effects(sums.level_sums, tolerances, start)
    explained = sums.level_sums.sums.T @ effects
    within = sums.gram - (explained + explained.T) / 2
    r = _factorize_information(within[:-1, :-1], float(sums.gram[:-1, :-1].trace()))
    gradient = within[:-1, -1]
    coordinates = solve_cholesky(r, gradient)
    if constraint is not None:
        direction = solve_cholesky(r, constraint)
        coordinates -= direction * (constraint @ coordinates) / (constraint @ direction)
    change = np.concatenate([coordinates, effects @ np.append(-coordinates, 1.0)])
    return NewtonStep(sums, effects, r, change, abs(explained[-1, -1] + gradient @ coordinates))


def _factorize_information(information: Array, scale: float) -> Array:
    """Return the R factor of `information`, with eigenvalues raised to its rounding error."""
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    roots = np.sqrt(np.maximum(np.abs(eigenvalues), _INFORMATION_ROUNDING * scale))
    return compute_r_factor(roots[:, None] * eigenvectors.T)


def minimize_deviance(
    problem: AbsorbedGlmProblem,
    response: ResponseModel,
    start: Array | None = None,
    constraint: Array | None = None,
) -> NewtonFit:
    """Maximise the likelihood at a fixed theta, or raise FitError.

    With a `constraint`, shape (r,), its product with the coordinates keeps its value at `start`.
    """
    evaluate = partial(compute_sums, problem, response)
    parameters, sums = _find_start(problem, response, start, allows_default=constraint is None)
    min_scale = _MIN_RELATIVE_SCALE * problem.r_factor.unshifted_norms[-1] ** 2
    step: NewtonStep | None = None
    previous_decrement, rate = math.inf, 0.0
    for iteration in range(1, _MAX_ITERATIONS + 1):
        scale = sums.deviance + min_scale + response.family.is_discrete
        # A slow iteration suggests nearly singular information, which needs exact projections.
        is_slow = iteration > _MAX_INEXACT_ITERATIONS and rate > _LINEAR_RATE
        accuracy = 0.0 if is_slow else _estimate_step_size(sums)
        step = solve_newton_step(sums, step, accuracy, constraint)
        rate = step.decrement / previous_decrement if previous_decrement else 1.0
        change = _correct_curvature(response, step)
        assessment = _StepAssessment(problem, response, parameters, change, rate)
        if assessment.is_last(step.decrement / scale):
            if accuracy:
                step = solve_newton_step(sums, step, 0.0, constraint)
            final = parameters + step.change
            return NewtonFit(response, final, step, iteration, assessment.is_divergent)
        accepted = search_by_step_halving(
            parameters,
            assessment.choose_step_length() * change,
            evaluate,
            partial(_is_acceptable, sums.deviance + _INCREASE_TOLERANCE * scale),
            _MAX_HALVINGS,
        )
        if accepted is None:
            break
        (parameters, sums), previous_decrement = accepted, step.decrement
    raise create_convergence_error(response, iteration)


@dataclass(frozen=True, eq=False)
class _StepAssessment:
    """The `change` in `parameters`, whose decrement is `rate` times the previous one."""

    problem: AbsorbedGlmProblem
    response: ResponseModel
    parameters: Array
    change: Array
    rate: float

    @cached_property
    def _row_changes(self) -> Array:
        """The largest changes in the rows that are not fitted perfectly, and in the others."""
        response, parameters, change = self.response, self.parameters, self.change
        return self.problem.map_reduce(
            lambda rows: rows.measure_step(response, parameters, change), np.maximum
        )

    @property
    def is_divergent(self) -> bool:
        """Whether the step still moves a row that is fitted perfectly."""
        return bool(self._row_changes[1] > _MIN_DIVERGENT_CHANGE)

    def is_last(self, relative_decrement: float) -> bool:
        """Return whether the deviance has converged, and so has every row that can."""
        is_negligible = relative_decrement <= _DECREMENT_TOLERANCE
        is_slow = relative_decrement <= _SEPARATION_TOLERANCE and self.rate > _LINEAR_RATE
        if not (is_negligible or is_slow):
            return False
        if self.rate > _STAGNATION_RATE:
            return bool(self._row_changes[0] <= _MIN_DIVERGENT_CHANGE)
        has_converged = self._row_changes[0] <= _CHANGE_TOLERANCE
        return bool(has_converged and (is_negligible or self.is_divergent))

    def choose_step_length(self) -> float:
        """Return the multiple of the step to try first.

        A step is shortened if it moves a row far, since the total deviance does not reveal that
        one small level has overshot. It is lengthened if it moves only rows that diverge.
        """
        if self.response.link.name not in _EXPONENTIAL_LINKS:
            return 1.0
        level_counts = self.problem.absorbed.design.level_counts
        parts = split_levels(np.abs(self.change[self.problem.rank :]), level_counts)
        if self.rate <= _LINEAR_RATE and sum(map(np.max, parts)) <= _MAX_CHANGE:
            return 1.0
        finite_change, divergent_change = self._row_changes
        is_moderate = _MIN_DIVERGENT_CHANGE < divergent_change < _MAX_CHANGE
        if is_moderate and finite_change < _MAX_FINITE_SHARE * divergent_change:
            return _DIVERGENT_STEP_LENGTH
        return float(_MAX_CHANGE / max(finite_change, _MAX_CHANGE))


def create_convergence_error(response: ResponseModel, iteration_count: int) -> FitError:
    """Return the error for an iteration that stopped after `iteration_count` steps."""
    family, remedy = response.family, "Absorb"
    if response.link.name != (link_name := family.link_names[0] if family.is_discrete else "log"):
        remedy = f"Use link={link_name!r}, absorb"
    return FitError(
        f"the fit with absorbed effects did not converge after {iteration_count} iterations "
        f"(family={family.name!r}, link={response.link.name!r}). A fitted mean may tend to an end "
        f"of its range. {remedy} fewer factors, or remove terms."
    )


def _correct_curvature(response: ResponseModel, step: NewtonStep) -> Array:
    """Return the change of `step`, made exact for the largest factor of a Poisson model.

    With the other parameters fixed, the optimal change in a level is log(1 + m), where m is its
    Newton step. The result is still a descent direction.
    """
    if not (response.is_canonical and response.link.name == "log"):
        return step.change
    change, tables = step.change.copy(), step.sums.tables
    scores, weights, effects = (
        split_levels(values, tables.level_counts)[tables.essential_factors[0]]
        for values in (
            step.sums.level_sums.sums[:, -1],
            tables.level_weights,
            change[len(step.r) :],
        )
    )
    level_steps = np.maximum(scores * invert_positive(weights), math.expm1(-_MAX_CHANGE))
    effects += np.log1p(level_steps) - level_steps
    return change


def _estimate_step_size(sums: NewtonSums) -> float:
    """Return the norm of the effects' step relative to the residuals; 0 if it may be the last."""
    level_scores = sums.level_sums.sums[:, -1]
    decrement = level_scores @ (level_scores * invert_positive(sums.tables.level_weights))
    if decrement <= _DECREMENT_TOLERANCE * sums.gram[-1, -1]:
        return 0.0
    return min(math.sqrt(decrement / sums.gram[-1, -1]), _MAX_STEP_SIZE)


def _find_start(
    problem: AbsorbedGlmProblem, response: ResponseModel, start: Array | None, allows_default: bool
) -> tuple[Array, NewtonSums]:
    """Return `start` or else the first default start that is feasible, with its sums."""
    if start is not None and (sums := compute_sums(problem, response, start)):
        return start, sums
    for parameters in problem.iter_starts() if allows_default else ():
        if sums := compute_sums(problem, response, parameters):
            return parameters, sums
    raise create_start_error(response)


def _is_acceptable(max_deviance: float, parameters: Array, sums: NewtonSums) -> bool:
    """Return whether the deviance in `sums` is at most `max_deviance`."""
    return sums.deviance <= max_deviance
