"""Iteratively reweighted least squares, independent of the data source and the inner solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.solvers.line_search import search_by_step_halving

_MAX_HALVINGS = 40
# The deviance scale is at least this fraction of the working response's sum of squares.
_MIN_RELATIVE_SCALE = 1e-14
# Relative rounding error of each term of the linear predictor.
_PREDICTOR_ROUNDING = 1e-15
# The error that remains after the last step must be below this fraction of the tolerance.
_REMAINING_ERROR_FRACTION = 1e-5
# Relative to the deviance scale: the squared step below which divergence is tested, and the
# increase in the objective that a step may cause.
_DIVERGENCE_TOLERANCE, _INCREASE_TOLERANCE = 1e-10, 1e-9
# Ratios of consecutive squared steps above which the iteration may be diverging, may be
# oscillating, and makes no progress.
_DIVERGENCE_RATE, _OSCILLATION_RATE, _STAGNATION_RATE = 0.05, 0.25, 0.99

type IrlsStatus = Literal["converged", "diverged", "boundary", "stalled", "constrained"]


@dataclass(frozen=True)
class QuadraticApproximation:
    """The `deviance` at some coefficients, and the R factor of the IRLS subproblem there."""

    r_factor: RFactor
    deviance: float

    def compute_squared_norm(self, step: Array) -> float:
        """Return step' X'WX step for `step`, shape (p,), which is in units of deviance."""
        whitened = np.dot(self.r_factor.r[:, : len(step)], step)
        return float(np.dot(whitened, whitened))


@dataclass(frozen=True)
class IrlsResult:
    """The final state of IRLS. `approximation` was computed one `step` before `coefficients`.

    `status` is "converged"; "diverged" if the deviance converges while the coefficients grow along
    `step`; "boundary" if step halving failed; "stalled" at the iteration limit; or "constrained"
    for a maximum on the boundary of the mean's range.
    """

    coefficients: Array
    step: Array
    approximation: QuadraticApproximation
    iteration_count: int
    status: IrlsStatus

    @property
    def deviance(self) -> float:
        """The deviance at `coefficients`, as predicted by `approximation`."""
        decrease = self.approximation.compute_squared_norm(self.step)
        return max(self.approximation.deviance - decrease, 0.0)


@dataclass(frozen=True)
class IrlsSolver:
    """IRLS with step halving.

    Attributes
    ----------
    approximate_deviance : callable
        Returns the approximation at given coefficients, or None if a mean is out of range.
    solve_subproblem : callable
        Returns the next coefficients from the approximation's R factor.
    deviance_offset : float
        Added to the deviance to scale `tolerance`: small if the dispersion is known, else zero.
    is_divergent : callable
        Returns whether the likelihood increases without a maximum along a given step.
    compute_penalty : callable
        Returns the penalty on given coefficients, in units of deviance.
    """

    approximate_deviance: Callable[[Array], QuadraticApproximation | None]
    solve_subproblem: Callable[[RFactor], Array]
    deviance_offset: float
    is_divergent: Callable[[Array], bool] = lambda step: False
    compute_penalty: Callable[[Array], float] = lambda coefficients: 0.0
    tolerance: float = 1e-13
    max_iterations: int = 200

    def minimize_deviance(self, coefficients: Array, current: QuadraticApproximation) -> IrlsResult:
        """Iterate from `coefficients`, shape (p,), whose approximation is `current`."""
        previous_squared_norm, previous_step = np.inf, np.zeros_like(coefficients)
        for iteration in range(1, self.max_iterations + 1):
            step = self.solve_subproblem(current.r_factor) - coefficients
            squared_norm = current.compute_squared_norm(step)
            norms, p = current.r_factor.column_norms, len(step)
            scale = current.deviance + self.deviance_offset + _MIN_RELATIVE_SCALE * norms[p] ** 2
            # The norm of the predictor's rounding error, which matters where large terms cancel.
            noise = _PREDICTOR_ROUNDING * float(np.dot(norms[:p], np.abs(coefficients)))
            rate = squared_norm / previous_squared_norm if iteration > 1 else 1.0
            threshold = self.tolerance * scale
            # The error after this step is about the step times the rate of convergence.
            remaining_error = squared_norm * rate
            if (
                squared_norm <= threshold
                and remaining_error <= _REMAINING_ERROR_FRACTION * threshold
            ):
                return IrlsResult(coefficients + step, step, current, iteration, "converged")
            if (
                squared_norm <= _DIVERGENCE_TOLERANCE * scale
                and rate > _DIVERGENCE_RATE
                and self.is_divergent(step)
            ):
                return IrlsResult(coefficients + step, step, current, iteration, "diverged")
            if squared_norm <= threshold + noise**2 and iteration > 1 and rate > _STAGNATION_RATE:
                # The steps consist of rounding error.
                return IrlsResult(coefficients + step, step, current, iteration, "converged")
            # Fisher scoring with a non-canonical link can oscillate around the optimum.
            if (
                rate > _OSCILLATION_RATE
                and current.compute_squared_norm(step + previous_step) < squared_norm
            ):
                step = step / 2
            max_increase = _INCREASE_TOLERANCE * scale + noise * scale**0.5
            accepted = self._search_line(coefficients, step, current, max_increase)
            if accepted is None:
                return IrlsResult(coefficients, step, current, iteration, "boundary")
            previous_squared_norm, previous_step = squared_norm, accepted[0] - coefficients
            coefficients, current = accepted
        status: IrlsStatus = "diverged" if self.is_divergent(previous_step) else "stalled"
        return IrlsResult(coefficients, previous_step, current, self.max_iterations, status)

    def _search_line(
        self, coefficients: Array, step: Array, current: QuadraticApproximation, max_increase: float
    ) -> tuple[Array, QuadraticApproximation] | None:
        """Halve `step` until the means are in range and the objective rises by <= `max_increase`.

        Return the new coefficients and their approximation, or None on failure.
        """
        max_objective = current.deviance + self.compute_penalty(coefficients) + max_increase
        return search_by_step_halving(
            coefficients,
            step,
            self.approximate_deviance,
            lambda point, trial: trial.deviance + self.compute_penalty(point) <= max_objective,
            _MAX_HALVINGS,
        )
