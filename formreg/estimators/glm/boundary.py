"""Fitting a GLM whose link lets a mean reach the boundary of its range."""

from contextlib import suppress

import numpy as np

from formreg.errors import FitError
from formreg.estimators.glm.constrained_newton import ConstrainedNewton, compute_boundary_distance
from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.arrays import Array, solve_upper
from formreg.numerics.solvers.irls import IrlsResult, QuadraticApproximation

_MAX_IRLS_ITERATIONS = 40
# Closer to the boundary than this, relative to the predictor's scale, the working weights make
# IRLS steps small whether or not they have converged.
_MIN_IRLS_DISTANCE = 1e-4


def fit_bounded_link(
    problem: IrlsProblem, columns: ColumnIndices | None, start: Array | None
) -> tuple[IrlsProblem, IrlsResult]:
    """Maximise the likelihood by IRLS or, near the boundary, by constrained Newton steps.

    The returned problem has a positive `response_model.boundary_margin` if the maximum is on the
    boundary.
    """
    starts_on_boundary = start is not None and problem.response_model.boundary_margin > 0
    problem, irls_iteration_count = problem.replace_boundary_margin(0.0), 0
    if not starts_on_boundary:
        with suppress(FitError):
            irls = problem.create_irls(columns, max_iterations=_MAX_IRLS_ITERATIONS)
            result = problem.run_irls(irls, start)
            start, irls_iteration_count = result.coefficients, result.iteration_count
            distance = compute_boundary_distance(problem, start) / problem.predictor_scale
            if result.status in ("converged", "diverged") and distance > _MIN_IRLS_DISTANCE:
                return problem, result
    newton = ConstrainedNewton(problem, columns)
    solution = newton.minimize_deviance(start)
    coefficients = solution.coefficients
    is_on_boundary = compute_boundary_distance(problem, coefficients) <= newton.margin
    if is_on_boundary:
        problem = problem.replace_boundary_margin(newton.margin)
    approximation = _approximate_at_maximum(problem, columns, coefficients, newton.kept_columns)
    count = irls_iteration_count + solution.iteration_count
    if solution.has_diverged:
        return problem, IrlsResult(coefficients, solution.step, approximation, count, "diverged")
    step = np.zeros(len(coefficients))
    return problem, IrlsResult(
        coefficients, step, approximation, count, "constrained" if is_on_boundary else "converged"
    )


def _approximate_at_maximum(
    problem: IrlsProblem, columns: ColumnIndices | None, coefficients: Array, fitted_columns: Array
) -> QuadraticApproximation:
    """Return the quadratic approximation at `coefficients`, adjusted so that they minimise it.

    Raise FitError unless its linearly independent `columns` are `fitted_columns`.
    """
    if (approximation := problem.approximate_deviance(coefficients)) is not None:
        kept_columns, factor, effects = problem.find_basis(approximation.r_factor, columns)
        if np.array_equal(kept_columns, fitted_columns):
            correction = coefficients[kept_columns] - solve_upper(factor, effects)
            r = approximation.r_factor.r
            r[:, len(coefficients)] += r[:, kept_columns] @ correction
            return approximation
    model = problem.response_model
    raise FitError(
        f"the maximum for the {model.name} family is on the boundary of the mean's range, where "
        "the columns are numerically collinear. Centre the predictors, or use "
        f"link={model.family.link_names[0]!r}."
    )
