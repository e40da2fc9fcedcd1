"""Profile-likelihood intervals for the coefficients and SDs of a linear mixed model.

A limit is the extreme value of one quantity over the region where the deviance is within the
chi-squared quantile of its minimum. Sequential quadratic programming finds it directly, with exact
gradients, so no root search is needed.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import scipy

from formreg.design.random_effects import RandomDesign
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.estimators.mixed.lmm.newton import Iterate, evaluate_axes
from formreg.estimators.mixed.lmm.optimizer import minimize_deviance
from formreg.estimators.mixed.lmm.problem import build_problem
from formreg.estimators.mixed.parameterization import PrincipalAxes, compute_principal_axes
from formreg.numerics.arrays import Array, solve_upper
from formreg.numerics.distributions import compute_t_critical_value

_MAX_ITERATIONS, _MAX_RUNS = 100, 12
# The least half-width of a trust region, in standard errors, and the part of it that is interior.
_MIN_RADIUS, _INTERIOR_FRACTION = 5.0, 0.999
_OBJECTIVE_TOLERANCE = 1e-11
# A limit is accepted if its deviance is this close to the threshold.
_DEVIANCE_TOLERANCE = 1e-5
# A variance below this fraction of its unit is zero.
_ZERO_VARIANCE = 1e-8
# The search starts this many standard errors inside the boundary, which is a stationary point.
_START_OFFSET = 0.3

# Maps the variables to a quantity and its gradient.
type _Quantity = Callable[[Array], tuple[float, Array]]


class ProfileIntervals(NamedTuple):
    """Lower and upper limits: (p, 2) for the coefficients, (q, 2) for each grouping, and (2,)."""

    coefficients: Array
    standard_deviations: list[Array]
    sigma: Array


class _LikelihoodRegion:
    """The deviance near `optimum`, as a function of variables in approximate standard errors.

    The variables are the changes in the lower triangles of Lambda, in log sigma, and in one
    coefficient. All other coefficients are profiled out.
    """

    def __init__(self, optimum: Iterate, threshold: float) -> None:
        self._optimum, self._threshold = optimum, threshold
        self._problem = problem = optimum.problem
        self._layout = layout = problem.layout
        self._row_count = problem.row_counts.used_count
        self._indices = layout.parameter_rows, layout.parameter_columns
        self._factor_units = (optimum.units / np.sqrt(layout.level_counts))[layout.parameter_rows]
        self._log_sigma_unit = 1 / math.sqrt(2 * self._row_count)
        self.sigma = optimum.factorization.compute_sigma(reml=False)
        # Sigma in units of the least-squares residual norm, in which the targets are expressed.
        self._relative_sigma = self.sigma / problem.least_squares.residual_norm
        self.variable_count = layout.parameter_count + 2

    def _build_factor(self, variables: Array) -> Array:
        """Return Lambda on the principal axes of the optimum."""
        factor = np.diag(self._optimum.axes.scales)
        factor[self._indices] += variables[:-2] * self._factor_units
        return factor

    def estimate_function(self, function: Array, target_r: Array) -> tuple[float, Array]:
        """Return the GLS estimate of `function` of the targets' coefficients, and R⁻ᵀ times it."""
        whitened = solve_upper(target_r[:-1, :-1], function, transposed=True)
        return float(whitened @ target_r[:-1, -1]), whitened

    def _compute_slack(self, function: Array | None, variables: Array) -> tuple[float, Array]:
        """Return the threshold minus the increase in deviance, and its gradient.

        The last variable sets the linear `function` of the coefficients, if one is given.
        """
        optimum, factor = self._optimum, self._build_factor(variables)
        rotation, scales = compute_principal_axes(factor, self._layout.block_sizes)
        axes = PrincipalAxes(optimum.axes.rotation @ rotation, scales)
        gradient = np.zeros(self.variable_count)
        if (point := evaluate_axes(self._problem, axes, reml=False)) is None:
            return -math.inf, gradient
        target_r = point.factorization.target_r
        log_sigma_change = variables[-2] * self._log_sigma_unit
        sigma = self._relative_sigma * np.exp(log_sigma_change)
        # The residual over sigma, in the basis of the targets that is orthonormal under V⁻¹.
        residual = np.zeros(len(target_r))
        residual[-1] = target_r[-1, -1] / sigma
        if function is not None:
            center, center_whitened = self.estimate_function(
                function, optimum.factorization.target_r
            )
            unit = self._relative_sigma * np.linalg.norm(center_whitened)
            estimate, whitened = self.estimate_function(function, target_r)
            multiplier = (center + unit * variables[-1] - estimate) / (whitened @ whitened) / sigma
            residual[:-1] = -multiplier * whitened
            gradient[-1] = 2 * multiplier * unit / sigma
        sum_of_squares = float(residual @ residual)
        increase = point.factorization.log_determinant - optimum.factorization.log_determinant
        increase += self._row_count * (2 * log_sigma_change - 1) + sum_of_squares
        forms = point.derivatives.target_forms @ residual @ residual
        # Twice the gradient with respect to Psi, as a symmetric matrix.
        psi_gradient = np.zeros(factor.shape)
        psi_gradient[self._indices] = point.derivatives.traces - forms
        psi_gradient += psi_gradient.T
        factor_gradient = np.linalg.multi_dot([rotation, psi_gradient, rotation.T, factor])
        gradient[:-2] = factor_gradient[self._indices] * self._factor_units
        gradient[-2] = 2 * (self._row_count - sum_of_squares) * self._log_sigma_unit
        return self._threshold - increase, -gradient

    def create_variance(self, position: int, column: int) -> tuple[_Quantity, float]:
        """Return the variance of one random-effect column as a quantity, and its unit."""
        columns = self._layout.groupings[position].columns
        loadings = np.zeros(len(self._optimum.units))
        transform = self._problem.whitenings[position].block_transform
        loadings[columns] = transform[column] @ self._optimum.axes.rotation[columns, columns]
        unit = float(np.square(loadings * self._optimum.units).sum())
        unit /= math.sqrt(self._layout.groupings[position].level_count)

        def compute_variance(variables: Array) -> tuple[float, Array]:
            row = loadings @ self._build_factor(variables)
            multiplier = np.exp(2 * variables[-2] * self._log_sigma_unit) / unit
            variance = float(multiplier * (row @ row))
            factor_gradient = 2 * multiplier * np.outer(loadings, row)[self._indices]
            sigma_gradient = 2 * variance * self._log_sigma_unit
            return variance, np.append(factor_gradient * self._factor_units, [sigma_gradient, 0.0])

        return compute_variance, unit * self.sigma**2

    def find_sigma_limits(self) -> Array:
        """Return the limits of the residual standard deviation."""
        changes = self.find_limits(partial(_select_variable, -2), None, "sigma")
        return np.asarray(self.sigma * np.exp(changes * self._log_sigma_unit))

    def find_limits(self, quantity: _Quantity, function: Array | None, name: str) -> Array:
        """Return the minimum and the maximum of `quantity`, or raise FitError naming `name`."""

        @lru_cache(maxsize=1)
        def compute_slack(variables: bytes) -> tuple[float, Array]:
            return self._compute_slack(function, np.frombuffer(variables))

        constraint = {
            "type": "ineq",
            "fun": lambda variables: compute_slack(variables.tobytes())[0],
            "jac": lambda variables: compute_slack(variables.tobytes())[1],
        }

        def find_limit(sign: float) -> float:
            variables = np.append(_START_OFFSET * self._optimum.is_diagonal, [0.0, 0.0])
            for _ in range(_MAX_RUNS):
                # Each run has a trust region, which grows with the distance from the optimum.
                radii = _MIN_RADIUS + np.abs(variables)
                unit = max(abs(quantity(variables)[0]), 1.0)
                with np.errstate(all="ignore"):
                    solution = scipy.optimize.minimize(
                        partial(_multiply_quantity, sign / unit, quantity),
                        variables,
                        jac=True,
                        method="SLSQP",
                        bounds=scipy.optimize.Bounds(variables - radii, variables + radii),
                        constraints=constraint,
                        options={"maxiter": _MAX_ITERATIONS, "ftol": _OBJECTIVE_TOLERANCE},
                    )
                value, slack = quantity(solution.x)[0], compute_slack(solution.x.tobytes())[0]
                if abs(value) < _ZERO_VARIANCE and slack > -_DEVIANCE_TOLERANCE:
                    return 0.0
                is_interior = (np.abs(solution.x - variables) < _INTERIOR_FRACTION * radii).all()
                if (
                    is_interior
                    and solution.nit < _MAX_ITERATIONS
                    and abs(slack) < _DEVIANCE_TOLERANCE
                ):
                    return value
                variables = solution.x
            raise FitError(
                f"the profile of {name} did not converge. Use confint(method='wald'), or "
                "simplify the random terms."
            )

        return np.array([find_limit(1.0), find_limit(-1.0)])


def _select_variable(index: int, variables: Array) -> tuple[float, Array]:
    """Return the variable at `index`, and its gradient."""
    return float(variables[index]), np.eye(len(variables))[index]


def _multiply_quantity(factor: float, quantity: _Quantity, variables: Array) -> tuple[float, Array]:
    """Return `quantity` and its gradient, times `factor`."""
    value, gradient = quantity(variables)
    return factor * value, factor * gradient


def compute_lmm_profile_intervals(
    spec: DesignSpec, random_design: RandomDesign, sample: Sample, level: float
) -> ProfileIntervals:
    """Return the intervals at `level`, from the unrestricted likelihood as in lme4."""
    problem = build_problem(spec, random_design, sample)
    optimum = minimize_deviance(problem, reml=False)
    region = _LikelihoodRegion(optimum, float(compute_t_critical_value(level, math.inf)) ** 2)
    ordinary = problem.least_squares
    coefficient_limits = np.repeat(ordinary.compute_coefficients()[:, None], 2, axis=1)
    functions = ordinary.convert_to_unshifted(ordinary.inverse_r)
    for column in ordinary.kept_columns.tolist():
        function, name = functions[column], spec.column_names[column]
        center, whitened = region.estimate_function(function, optimum.factorization.target_r)
        standard_error = region.sigma * np.linalg.norm(whitened)
        distances = region.find_limits(partial(_select_variable, -1), function, name)
        coefficient_limits[column] += ordinary.residual_norm * center + standard_error * distances
    sd_limits = []
    for index, grouping in enumerate(random_design.groupings):
        position, rows = problem.order.indices.index(index), []
        for column, name in enumerate(grouping.column_names):
            variance, unit = region.create_variance(position, column)
            limits = region.find_limits(variance, None, f"the SD of {name} by {grouping.label}")
            rows.append(np.sqrt(unit * limits))
        sd_limits.append(np.array(rows))
    return ProfileIntervals(coefficient_limits, sd_limits, region.find_sigma_limits())
