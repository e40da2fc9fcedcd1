"""The approximate marginal likelihood of a GLMM, and its exact gradient.

The linear predictor is eta = offset + X beta + A u, with A = ZΛ and standard normal u. At the mode
of u, the Laplace objective is loss + |u|² / 2 + log|I + A'WA| / 2. As in lme4, W holds the expected
weights, although the mode moves with the observed ones. Adaptive quadrature integrates each group
over a grid with the same centre and scale. One adjoint solve accounts for the mode's dependence on
the parameters, and also cancels the first-order error of an inexact mode.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from formreg.estimators.mixed.glmm.precision import PrecisionFactor
from formreg.estimators.mixed.glmm.row_likelihood import DispersionSlopes, RowLikelihood, RowValues
from formreg.estimators.mixed.glmm.structure import RandomStructure
from formreg.numerics.arrays import Array

_MAX_MODE_ITERATIONS = 200
_MAX_STEP_HALVINGS = 60
# A Newton step that changes no linear predictor by more than this always decreases the loss, since
# the weights change by a bounded factor. It is taken without evaluating the loss.
_MAX_UNCHECKED_CHANGE = 0.1
# The fraction of the predicted decrease that a longer step must achieve.
_SUFFICIENT_DECREASE = 0.1
# Below this change in the linear predictor, steps that stop shrinking are rounding error.
_MAX_STALLED_CHANGE = 1e-7


class Parameters(NamedTuple):
    """The `coefficients` beta, shape (p,), and the factors of the variances.

    `factor` is the block-diagonal Λ for one row, shape (column_count, column_count), and
    `root_dispersion` is a square root of the negative binomial 1 / theta.
    """

    coefficients: Array
    factor: Array
    root_dispersion: float


@dataclass(frozen=True, eq=False)
class GlmmProblem:
    """The sorted rows of a GLMM. `fixed_columns` is X', shape (p, n), and `offset` is (n,)."""

    likelihood: RowLikelihood
    fixed_columns: Array
    offset: Array | None
    structure: RandomStructure
    quadrature_points: int

    @cached_property
    def quadrature_rule(self) -> list[tuple[float, float]]:
        """Each Gauss-Hermite node z, and its weight times exp(z² / 2) / sqrt(2 pi)."""
        nodes, weights = hermegauss(self.quadrature_points)
        weights = weights * np.exp(nodes * nodes / 2) / math.sqrt(2 * math.pi)
        return list(zip(nodes.tolist(), weights.tolist(), strict=True))

    def pack_parameters(self, parameters: Parameters) -> Array:
        """Return `parameters` as one vector."""
        coefficients, factor, root_dispersion = parameters
        return np.concatenate([coefficients, factor.ravel(), [root_dispersion]])

    def unpack_parameters(self, vector: Array) -> Parameters:
        """Return the parameters in `vector`, as views of it."""
        p, q = len(self.fixed_columns), len(self.structure.columns)
        return Parameters(vector[:p], vector[p:-1].reshape(q, q), float(vector[-1]))


class _Predictor:
    """The linear predictor at the packed parameters `vector`, as a function of u."""

    def __init__(self, problem: GlmmProblem, vector: Array) -> None:
        self.problem, self.vector = problem, vector
        self.parameters = problem.unpack_parameters(vector)
        self.dispersion = self.parameters.root_dispersion**2
        self.design: Array = np.dot(self.parameters.factor.T, problem.structure.columns)
        self.fixed_part: Array = np.dot(self.parameters.coefficients, problem.fixed_columns)
        if problem.offset is not None:
            self.fixed_part += problem.offset

    def multiply_design(self, effects: Array) -> Array:
        """Return A times the flat vector `effects`, shape (unit_count,)."""
        local_effects = self.problem.structure.gather_effects(effects)
        return np.asarray(np.einsum("iu,iu->u", self.design, local_effects))

    def evaluate_rows(self, effects: Array) -> RowValues:
        """Return the likelihood of the rows when u is `effects`."""
        eta = self.problem.structure.unit_rows.repeat_values(self.multiply_design(effects))
        eta += self.fixed_part
        return self.problem.likelihood.evaluate_rows(eta, self.dispersion)


class _Integral(NamedTuple):
    """The integral over u, apart from the log-determinant, and its derivatives at a fixed grid.

    `scores`, shape (n,), is minus the derivative in eta, and `mode_gradient` is the derivative in
    the grid's centre. `determinant_weights` is the derivative in each unit's log|H| / 2, including
    that term itself. `factor_gradient` and `dispersion_slope` are those in Λ and in 1 / theta.
    """

    objective: float
    scores: Array
    mode_gradient: Array
    determinant_weights: Array | float
    factor_gradient: Array
    dispersion_slope: float


class Evaluation:
    """The objective, which is minus the log-likelihood, with u at or near its mode.

    Raise LinAlgError if the weights are not finite.
    """

    def __init__(self, predictor: _Predictor, modes: Array) -> None:
        self._predictor, self.modes = predictor, modes
        self.problem, self.vector = predictor.problem, predictor.vector
        self.parameters = predictor.parameters
        self.rows = predictor.evaluate_rows(modes)
        self._structure = self.problem.structure

    @cached_property
    def _unit_scores(self) -> Array:
        """The sum of the scores in each unit."""
        return self._structure.unit_rows.sum_values(self.rows.scores)

    @cached_property
    def unit_weights(self) -> Array:
        """The sum of the expected weights in each unit."""
        return self._structure.unit_rows.sum_values(self.rows.expected_weights)

    @cached_property
    def _unit_observed_weights(self) -> Array:
        """The sum of the observed weights in each unit."""
        if self.rows.observed_weights is self.rows.expected_weights:
            return self.unit_weights
        return self._structure.unit_rows.sum_values(self.rows.observed_weights)

    @cached_property
    def _dispersion_slopes(self) -> DispersionSlopes | None:
        """The derivatives of the rows in the dispersion, if that is estimated."""
        return self.rows.compute_dispersion_slopes()

    @cached_property
    def precision(self) -> PrecisionFactor:
        """The factorization of I + A'WA with the expected weights."""
        return PrecisionFactor(self._structure, self._predictor.design, self.unit_weights)

    @cached_property
    def _curvature(self) -> PrecisionFactor:
        """The factorization with the observed weights, or `precision` if that is indefinite."""
        if (weights := self._unit_observed_weights) is self.unit_weights:
            return self.precision
        try:
            return PrecisionFactor(self._structure, self._predictor.design, weights)
        except np.linalg.LinAlgError:
            return self.precision

    @cached_property
    def _penalized_loss(self) -> float:
        """The loss plus |u|² / 2."""
        return self.rows.compute_total_loss() + float(self.modes @ self.modes) / 2

    @cached_property
    def _mode_gradient(self) -> Array:
        """The gradient of `_penalized_loss` in u."""
        scores = self._structure.scatter_sums(self._predictor.design * self._unit_scores)
        return np.asarray(self.modes - scores)

    @cached_property
    def _mode_step(self) -> Array:
        """The Newton step in u."""
        return -self._curvature.solve(self._mode_gradient)

    def converge_modes(self, tolerance: float) -> Evaluation | None:
        """Take Newton steps in u until they change eta by under `tolerance`; None on failure."""
        current, previous_change = self, math.inf
        for _ in range(_MAX_MODE_ITERATIONS):
            step = current._mode_step
            change = float(np.abs(self._predictor.multiply_design(step)).max())
            if change < tolerance or previous_change <= change < _MAX_STALLED_CHANGE:
                return current
            previous_change = change
            for _ in range(_MAX_STEP_HALVINGS):
                trial = Evaluation(self._predictor, current.modes + step)
                if change < _MAX_UNCHECKED_CHANGE:
                    break
                decrease = current._penalized_loss - trial._penalized_loss
                if decrease > -_SUFFICIENT_DECREASE * (current._mode_gradient @ step):
                    break
                step, change = step / 2, change / 2
            else:
                return None
            current = trial
        return None

    def move_parameters(self, step: Array, *, corrects_modes: bool) -> Evaluation:
        """Return the evaluation at `vector + step`, with the modes extrapolated to first order.

        Unless `corrects_modes`, they keep their error, so that it cancels in a finite difference.
        """
        structure, design = self._structure, self._predictor.design
        predictor = _Predictor(self.problem, self.vector + step)
        design_change = predictor.design - design
        local_modes = structure.gather_effects(self.modes)
        score_decrease = np.einsum("iu,iu->u", design_change, local_modes)
        score_decrease *= self._unit_observed_weights
        row_decrease = predictor.fixed_part - self._predictor.fixed_part
        row_decrease *= self.rows.observed_weights
        if step[-1] and (slopes := self._dispersion_slopes):
            row_decrease -= slopes.scores * (predictor.dispersion - self._predictor.dispersion)
        score_decrease += structure.unit_rows.sum_values(row_decrease)
        design_change *= self._unit_scores
        design_change -= design * score_decrease
        mode_change = self._curvature.solve(structure.scatter_sums(design_change))
        if corrects_modes:
            mode_change += self._mode_step
        return Evaluation(predictor, self.modes + mode_change)

    def compute_fixed_information(self) -> Array:
        """Return X'V⁻¹X of the working linear mixed model, which approximates beta's Hessian."""
        structure, columns = self._structure, self.problem.fixed_columns
        weighted = columns * self.rows.expected_weights
        information: Array = weighted @ columns.T
        products = np.empty((len(columns), structure.effect_count))
        for index, unit_sums in enumerate(structure.unit_rows.sum_values(weighted)):
            products[index] = structure.scatter_sums(self._predictor.design * unit_sums)
        for index, product in enumerate(products):
            information[index] -= products @ self.precision.solve(product)
        return information

    @cached_property
    def _integral(self) -> _Integral:
        """The integral by quadrature, or else its Laplace approximation."""
        if self.problem.quadrature_points > 1:
            return self._integrate_by_quadrature()
        structure, slopes = self._structure, self._dispersion_slopes
        local_modes = structure.gather_effects(self.modes)
        return _Integral(
            math.nan,
            self.rows.scores,
            self._mode_gradient,
            1.0,
            -np.dot(structure.columns * self._unit_scores, local_modes.T),
            0.0 if slopes is None else float(slopes.losses.sum()),
        )

    def _integrate_by_quadrature(self) -> _Integral:
        """Integrate over the single scalar effect of each group."""
        structure, design = self._structure, self._predictor.design[0]
        units, groups = structure.unit_rows, structure.group_units

        def sum_groups(row_values: Array) -> Array:
            return groups.sum_values(units.sum_values(row_values))

        sds = 1 / np.sqrt(1 + groups.sum_values(design * design * self.unit_weights))
        mode_losses = sum_groups(self.rows.compute_losses()) + self.modes * self.modes / 2
        scores, sums = np.zeros(len(self.rows.scores)), np.zeros((5, len(sds)))
        for node, node_weight in self.problem.quadrature_rule:
            effects = self.modes + node * sds
            rows = self._predictor.evaluate_rows(effects)
            losses = sum_groups(rows.compute_losses()) + effects * effects / 2
            masses = node_weight * np.exp(mode_losses - losses)
            column_scores = groups.sum_values(structure.columns[0] * units.sum_values(rows.scores))
            gradients = effects - self.parameters.factor[0, 0] * column_scores
            slopes = rows.compute_dispersion_slopes()
            values = np.empty(sums.shape)
            values[:4] = np.ones(len(sds)), gradients, node * gradients, column_scores * effects
            values[4] = 0.0 if slopes is None else sum_groups(slopes.losses)
            row_scores = rows.scores * units.repeat_values(groups.repeat_values(masses))
            if not masses.all():
                # A mean can overflow at a distant node, whose mass is then 0 or NaN.
                values = np.where(masses > 0, values, 0.0)
                row_scores = np.nan_to_num(row_scores)
            sums += masses * values
            scores += row_scores
        totals = sums[0]
        mode_gradient, scale_gradient, factor_scores, dispersion_slopes = sums[1:] / totals
        return _Integral(
            float((mode_losses - np.log(totals)).sum()),
            scores / units.repeat_values(groups.repeat_values(totals)),
            mode_gradient,
            groups.repeat_values(1 - sds * scale_gradient),
            -factor_scores.sum().reshape(1, 1),
            float(dispersion_slopes.sum()),
        )

    @cached_property
    def _differentiation(self) -> tuple[Array, float]:
        """The gradient, and the change in the objective if `_mode_step` were taken."""
        structure, design, integral = self._structure, self._predictor.design, self._integral
        units, columns = structure.unit_rows, structure.columns
        solved = self.precision.multiply_local_inverse(design)
        solved *= integral.determinant_weights
        # The derivative of the log-determinant term in the weight of each row.
        half_variances = np.einsum("iu,iu->u", solved, design) / 2
        eta_gradient = self.rows.compute_weight_slopes()
        eta_gradient *= units.repeat_values(half_variances)
        mode_gradient = structure.scatter_sums(design * units.sum_values(eta_gradient))
        mode_gradient += integral.mode_gradient
        local_adjoint = structure.gather_effects(self._curvature.solve(mode_gradient))
        adjoint = np.einsum("iu,iu->u", design, local_adjoint)
        eta_gradient -= units.repeat_values(adjoint) * self.rows.observed_weights
        solved *= self.unit_weights
        solved += local_adjoint * self._unit_scores
        solved += structure.gather_effects(self.modes) * units.sum_values(eta_gradient)
        factor_gradient = np.dot(columns, solved.T) + integral.factor_gradient
        eta_gradient -= integral.scores
        dispersion_slope = 0.0
        if (slopes := self._dispersion_slopes) is not None:
            dispersion_slope = self._constant_loss[1] + integral.dispersion_slope
            dispersion_slope += half_variances @ units.sum_values(slopes.expected_weights)
            dispersion_slope += adjoint @ units.sum_values(slopes.scores)
        gradient = Parameters(
            np.dot(self.problem.fixed_columns, eta_gradient),
            factor_gradient,
            2 * self.parameters.root_dispersion * dispersion_slope,
        )
        correction = (mode_gradient - integral.mode_gradient / 2) @ self._mode_step
        return self.problem.pack_parameters(gradient), float(correction)

    @cached_property
    def _constant_loss(self) -> tuple[float, float]:
        """The loss that does not depend on eta, and its derivative in the dispersion."""
        return self.problem.likelihood.compute_constant_loss(self._predictor.dispersion)

    @property
    def gradient(self) -> Array:
        """The gradient of `objective` in the packed parameters, with every entry of Λ free."""
        return self._differentiation[0]

    @cached_property
    def objective(self) -> float:
        """Minus the log-likelihood, relative to the saturated binomial or Poisson model."""
        is_laplace = self.problem.quadrature_points == 1
        integral = self._penalized_loss if is_laplace else self._integral.objective
        mode_correction = self._differentiation[1]
        constant = self._constant_loss[0]
        return integral + self.precision.log_determinant / 2 + mode_correction + constant


def evaluate_at_zero_modes(problem: GlmmProblem, parameters: Parameters) -> Evaluation:
    """Return the evaluation at `parameters` and u = 0."""
    predictor = _Predictor(problem, problem.pack_parameters(parameters))
    return Evaluation(predictor, np.zeros(problem.structure.effect_count))
