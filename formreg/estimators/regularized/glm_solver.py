"""Penalized IRLS at one penalty, on columns standardized under the prior weights."""

from functools import cached_property

import numpy as np

from formreg.errors import DataError
from formreg.estimators.glm.irls_problem import IrlsProblem, require_convergence
from formreg.estimators.glm.row_values import GlmRows
from formreg.estimators.regularized.least_squares import prepare_r_factor
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.response import ResponseModel
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.standardization import StandardizedProblem
from formreg.numerics.solvers.elastic_net import solve_elastic_net_path
from formreg.numerics.solvers.irls import IrlsSolver

# Added to the deviance in the relative convergence test, as in R's glm.fit.
DEVIANCE_OFFSET = 0.1


def create_null_model_error(response_model: ResponseModel) -> DataError:
    """Return the error for a null model whose mean is outside the range of `response_model`."""
    return DataError(
        "the null model has no valid mean: the response is constant, or the "
        f"{response_model.name} family needs an intercept."
    )


class PenalizedGlmSolver:
    """The elastic-net GLM on the rows of `irls_problem`.

    `scales` has the scale of each column, shape (column_count,). It is infinite for the intercept
    and for a column that is fixed at zero.
    """

    def __init__(self, irls_problem: IrlsProblem, options: PenaltyOptions) -> None:
        self.irls_problem, self.options = irls_problem, options
        r_factor = irls_problem.map_reduce(GlmRows.compute_prior_r_factor, RFactor.merge_factor)
        self.total_weight = r_factor.total_weight
        prior_problem = self._build_problem(r_factor, options.standardize, None)
        if options.drops_duplicates:
            prior_problem.drop_duplicate_columns()
        self.scales = prior_problem.scales

    @cached_property
    def null_coefficients(self) -> Array:
        """The shifted coefficients of the null model, with shape (column_count,)."""
        return self.irls_problem.fit_null_coefficients()

    @cached_property
    def null_problem(self) -> StandardizedProblem:
        """The IRLS least-squares problem at the null model, which determines the penalty grid."""
        approximation = self.irls_problem.approximate_deviance(self.null_coefficients)
        if approximation is None:
            raise create_null_model_error(self.irls_problem.response_model)
        return self._build_problem(approximation.r_factor, self.scales, self.total_weight)

    def _build_problem(
        self, r_factor: RFactor, scales: bool | Array, total_weight: float | None
    ) -> StandardizedProblem:
        """Build the standardized least-squares problem for `r_factor`."""
        spec = self.irls_problem.spec
        r_factors = [prepare_r_factor(spec, r_factor)]
        return StandardizedProblem(
            r_factors, spec.column_count, spec.formula.rhs.intercept, scales, total_weight
        )

    def _scale_coefficients(self, shifted_coefficients: Array) -> Array:
        """Convert `shifted_coefficients` to standardized ones, which are 0 at an infinite scale."""
        finite_scales = np.where(np.isfinite(self.scales), self.scales, 0.0)
        return np.asarray(shifted_coefficients * finite_scales)

    def solve_at_penalty(
        self, penalty: float, start: Array, tolerance: float = IrlsSolver.tolerance
    ) -> Array:
        """Return the shifted coefficients at `penalty`, by IRLS from the coefficients `start`."""
        warm_start = self._scale_coefficients(start)

        def solve_subproblem(r_factor: RFactor) -> Array:
            nonlocal warm_start
            problem = self._build_problem(r_factor, self.scales, self.total_weight)
            warm_start = solve_elastic_net_path(
                problem, np.array([penalty]), self.options.l1_ratio, warm_start
            )[0]
            return problem.unscale_coefficients(warm_start)

        def compute_penalty(coefficients: Array) -> float:
            """Compute the penalty term on the scale of the total deviance."""
            unit_penalty = self.options.compute_unit_penalty(self._scale_coefficients(coefficients))
            return 2 * self.total_weight * penalty * unit_penalty

        solver = IrlsSolver(
            self.irls_problem.approximate_deviance,
            solve_subproblem,
            DEVIANCE_OFFSET,
            compute_penalty=compute_penalty,
            tolerance=tolerance,
        )
        result = self.irls_problem.run_irls(solver, start)
        return require_convergence(result, self.irls_problem.response_model).coefficients
