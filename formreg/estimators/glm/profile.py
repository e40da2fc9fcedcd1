"""Profile-likelihood confidence intervals, by Venzon and Moolgavkar's method.

Each step maximises one coefficient subject to the current quadratic approximation of the deviance
being at the cutoff, so a limit costs about one fit. `find_anchored_profile_limit` is the fallback.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from formreg.design.spec import DesignSpec
from formreg.errors import FitError, emit_warning, format_list
from formreg.estimators.glm.anchored_profile import find_anchored_profile_limit
from formreg.estimators.glm.constrained_newton import ConstrainedNewton
from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.result import GlmResult
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.distributions import compute_t_critical_value
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.solvers.irls import QuadraticApproximation
from formreg.numerics.solvers.line_search import search_by_step_halving
from formreg.progress import ProgressBar

_MAX_ITERATIONS = 150
# With a bounded link, a search that takes more iterations than this has reached the boundary.
_MAX_BOUNDED_ITERATIONS = 25
# Later steps are halved, to damp oscillation.
_LAST_UNDAMPED_ITERATION = 12
_MAX_HALVINGS = 60
# The tolerance for a step's squared norm, relative to the deviance increase.
_STEP_TOLERANCE = 1e-11
# A separated fit with a deviance below this is completely separated.
_COMPLETE_SEPARATION_DEVIANCE = 1e-6
# A contrast increases along the direction of separation if their inner product exceeds this
# fraction of the sum of its absolute terms.
_MIN_SEPARATION_ALIGNMENT = 1e-3


def compute_profile_intervals(fit: GlmResult, level: float) -> Array:
    """Return each coefficient's confidence limits at `level`, shape (column_count, 2).

    A limit is infinite if the deviance never reaches the cutoff. It is NaN for an aliased column
    and, with a warning, if the search fails.
    """
    solution, column_count = fit.solution, fit.spec.column_count
    limits = np.full((column_count, 2), np.nan)
    deviance_increase = (compute_t_critical_value(level, math.inf) * fit.scale) ** 2
    if not deviance_increase > 0:
        return limits
    problem = fit.create_irls_problem("a profile-likelihood interval")
    contrasts = solution.shift_linear_functions(np.eye(column_count))[0]
    optimum = None
    if not fit.is_on_boundary:
        optimum = problem.approximate_deviance(solution.shifted_coefficients)
    with ProgressBar("profiling", fit.rank) as progress:
        for column in solution.kept_columns:
            for side, sign in enumerate((-1.0, 1.0)):
                search = _UpperLimitSearch(fit, sign * contrasts[column], deviance_increase)
                limits[column, side] = sign * search.find_limit(problem, optimum)
            progress.add_progress()
    warn_failed_limits(fit.spec, solution.kept_columns, limits)
    return limits


def warn_failed_limits(spec: DesignSpec, columns: Array, limits: Array) -> None:
    """Warn if `limits`, shape (column_count, 2), has NaN for any of the design's `columns`."""
    failed_names = [
        spec.column_names[column] for column in columns if np.isnan(limits[column]).any()
    ]
    if failed_names:
        emit_warning(
            f"the profile likelihood did not converge for {format_list(failed_names)}, so a "
            "confidence limit is NaN. Use method='wald', or another link."
        )


@dataclass(frozen=True, eq=False)
class _UpperLimitSearch:
    """The search for the largest `contrast @ coefficients` within `deviance_increase` of `fit`."""

    fit: GlmResult
    contrast: Array
    deviance_increase: float

    def find_limit(self, problem: IrlsProblem, optimum: QuadraticApproximation | None) -> float:
        """Return the limit, or NaN if every method fails.

        `optimum` is the approximation at the estimate, or None for a fit on the boundary.
        """
        if self._is_unbounded_by_separation():
            return math.inf
        if optimum is not None:
            if problem.response_model.predictor_bounds:
                limit = self._run_venzon_moolgavkar(problem, optimum, _MAX_BOUNDED_ITERATIONS)
                if math.isfinite(limit):
                    return limit
            elif not math.isnan(limit := self._find_unconstrained_limit(problem, optimum)):
                return limit
        try:
            return find_anchored_profile_limit(
                ConstrainedNewton(problem),
                self.fit.solution.shifted_coefficients,
                self.contrast,
                self.fit.deviance,
                self.deviance_increase,
            )
        except FitError:
            return math.nan

    def _find_unconstrained_limit(
        self, problem: IrlsProblem, optimum: QuadraticApproximation
    ) -> float:
        """Search with the expected information and, if that gives NaN, with the observed."""
        limit = self._run_venzon_moolgavkar(problem, optimum, _MAX_ITERATIONS)
        if math.isnan(limit) and not problem.response_model.is_canonical:
            # An outlier makes the expected information too small, so the steps oscillate.
            problem = replace(problem, use_observed_information=True)
            observed = problem.approximate_deviance(self.fit.solution.shifted_coefficients)
            if observed is not None:
                return self._run_venzon_moolgavkar(problem, observed, _MAX_ITERATIONS)
        return limit

    @np.errstate(all="ignore")
    def _run_venzon_moolgavkar(
        self, problem: IrlsProblem, current: QuadraticApproximation, max_iterations: int
    ) -> float:
        """Iterate from the estimate, whose approximation is `current`. Return the limit or NaN."""
        fit, contrast = self.fit, self.contrast
        coefficients, kept = fit.solution.shifted_coefficients, fit.solution.kept_columns
        cutoff = fit.deviance + self.deviance_increase
        for iteration in range(max_iterations):
            solution = LeastSquaresSolution(
                current.r_factor.select_columns(np.append(kept, len(coefficients))),
                fit.spec.resolution[kept],
            )
            minimizer, direction = np.zeros((2, len(coefficients)))
            minimizer[kept] = solution.shifted_coefficients
            if solution.rank < len(kept):
                # Some means have reached a bound of their range, where the deviance is flat.
                if not solution.is_estimable(contrast[None, kept])[0]:
                    is_unbounded = current.deviance < cutoff and self._is_above_fit(coefficients)
                    return math.inf if is_unbounded else math.nan
                aliased_coefficients = coefficients[kept[solution.aliased_columns]]
                minimizer[kept] += solution.null_space @ aliased_coefficients
            whitened = contrast[kept] @ solution.inverse_r
            direction[kept] = solution.inverse_r @ whitened / compute_norms(whitened[:, None])[0]
            # The cutoff minus the minimum of the quadratic approximation.
            slack = (
                cutoff - current.deviance + current.compute_squared_norm(minimizer - coefficients)
            )
            step = minimizer + math.sqrt(max(slack, 0.0)) * direction - coefficients
            tolerance = _STEP_TOLERANCE * self.deviance_increase
            if current.compute_squared_norm(step) <= tolerance and slack > 0:
                final = coefficients + step
                return float(contrast @ final) if self._is_above_fit(final) else math.nan
            if iteration > _LAST_UNDAMPED_ITERATION:
                step = step / 2
            max_deviance = max(current.deviance, cutoff + self.deviance_increase)
            accepted = _search_line(problem, coefficients, step, max_deviance)
            if accepted is None:
                break
            coefficients, current = accepted
        # Under complete separation, the search fails to converge only if the limit is infinite.
        is_separated = fit.separated_terms and fit.deviance < _COMPLETE_SEPARATION_DEVIANCE
        return math.inf if is_separated else math.nan

    def _is_above_fit(self, coefficients: Array) -> bool:
        """Return whether the contrast is larger at `coefficients` than at the estimate."""
        return bool(self.contrast @ (coefficients - self.fit.solution.shifted_coefficients) > 0)

    def _is_unbounded_by_separation(self) -> bool:
        """Return whether the fit has a direction of separation that increases the contrast."""
        if (direction := self.fit.separation_direction) is None:
            return False
        magnitude = np.abs(self.contrast) @ np.abs(direction)
        return bool(self.contrast @ direction > _MIN_SEPARATION_ALIGNMENT * magnitude > 0)


def _search_line(
    problem: IrlsProblem, coefficients: Array, step: Array, max_deviance: float
) -> tuple[Array, QuadraticApproximation] | None:
    """Halve `step` until every mean is in range and the deviance is at most `max_deviance`."""
    return search_by_step_halving(
        coefficients,
        step,
        problem.approximate_deviance,
        lambda _, trial: trial.deviance <= max_deviance,
        _MAX_HALVINGS,
    )
