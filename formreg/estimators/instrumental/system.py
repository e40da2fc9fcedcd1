"""Every regression of two-stage least squares, solved from one R factor of [Z X y].

The columns of that factor are coordinates in an orthonormal basis whose leading vectors span the
instruments Z. Projecting on Z therefore sets the later coordinates to zero.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError, format_count, format_list
from formreg.estimators.absorbed_effects import AbsorbedEffects, WithinRFactor
from formreg.estimators.instrumental.design import JointDesign
from formreg.estimators.linear.result import LeastSquaresResult
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.parallel import limit_blas_threads
lazy from formreg.estimators.instrumental.auxiliary import AuxiliaryRegression


@dataclass(frozen=True, eq=False)
class TwoStageSystem:
    """The `design`, and the regression `joint` of y on all its J columns, without the rows."""

    design: JointDesign
    joint: LeastSquaresResult

    @classmethod
    def from_joint_fit(cls, design: JointDesign, joint: LeastSquaresResult) -> TwoStageSystem:
        """Return the system of `joint`, unshifted if X has no constant that absorbs its shift."""
        if not design.shares_constant:
            r_factor = joint.solution.r_factor
            r_factor = r_factor.apply_shift(np.zeros(len(r_factor.shift)))
            joint = replace(joint, solution=LeastSquaresSolution(r_factor, joint.spec.resolution))
        return cls(design, joint.without_sample)

    @property
    def _response_column(self) -> int:
        """The index of y in the joint factor."""
        return self.design.spec.column_count

    @cached_property
    def _instrument_solution(self) -> LeastSquaresSolution:
        """The elimination of the aliased columns of Z from the joint factor."""
        resolution = self.design.instrument_spec.resolution
        return LeastSquaresSolution(self.joint.solution.r_factor, resolution)

    @property
    def instrument_rank(self) -> int:
        """The rank of Z, including the exogenous columns."""
        return self._instrument_solution.rank

    @property
    def _coordinates(self) -> Array:
        """The coordinates of [E y], of which the first `instrument_rank` are in the span of Z."""
        return self._instrument_solution.rotated_r

    @cached_property
    def _observed_weights(self) -> Array:
        """The matrix of shape (J, p) that selects X from E."""
        return np.eye(self._response_column)[:, self.design.regressor_columns]

    @cached_property
    def projection_weights(self) -> Array:
        """The matrix of shape (J, p) that maps E to X̂, the projection of X on Z."""
        solution, columns = self._instrument_solution, self.design.regressor_columns
        is_projected = columns >= solution.column_count
        weights = np.where(is_projected, 0.0, self._observed_weights)
        coordinates = self._coordinates[: solution.rank, columns[is_projected]]
        weights[: solution.column_count, is_projected] = solution.inverse_r @ coordinates
        return weights

    def _solve_projection(
        self, spec: DesignSpec, regressors: Array, columns: Array
    ) -> LeastSquaresSolution:
        """Regress the joint column `columns[-1]` on the coordinates `regressors` of `spec`.

        `columns[:-1]` are the joint columns that the regressors derive from. Their norms scale the
        rank tolerance, so that a projection that is only rounding error counts as zero.
        """
        joint_factor, coordinates = self.joint.solution.r_factor, self._coordinates
        parts = [regressors, coordinates[:, columns[-1]]]
        shift, norms = joint_factor.shift[columns], joint_factor.column_norms[columns]
        if not spec.constant_column_count:
            constant_count = joint_factor.constant_count
            ones = coordinates[:, :constant_count] if constant_count else coordinates[:, -1:]
            parts.append(ones.sum(axis=1))
            shift, norms = np.append(shift, 0.0), np.append(norms, 0.0)
        matrix = np.zeros((max(len(coordinates), len(shift)), len(shift)))
        matrix[: len(coordinates)] = np.column_stack(parts)
        with limit_blas_threads(len(shift)):
            r = compute_r_factor(matrix)
        kept_norms = compute_norms(r)
        removed_norms = np.sqrt(np.maximum(norms - kept_norms, 0.0)) * np.sqrt(norms + kept_norms)
        r_factor = WithinRFactor(r, shift, spec.constant_column_count, removed_norms)
        return LeastSquaresSolution(r_factor, spec.resolution)

    def _solve_for_response(self, regressors: Array) -> LeastSquaresSolution:
        """Regress y on `regressors`, which are the coordinates of X or of its projection."""
        columns = np.append(self.design.regressor_columns, self._response_column)
        return self._solve_projection(self.design.regressor_spec, regressors, columns)

    @cached_property
    def ordinary_solution(self) -> LeastSquaresSolution:
        """The regression of y on X."""
        return self._solve_for_response(self._coordinates[:, self.design.regressor_columns])

    @cached_property
    def _projected_solution(self) -> LeastSquaresSolution:
        """The regression of y on X̂. It has the estimates, but not their residuals."""
        projected = self._coordinates[:, self.design.regressor_columns]
        projected[self.instrument_rank :] = 0.0
        return self._solve_for_response(projected)

    @cached_property
    def _residual_coordinates(self) -> Array:
        """The coordinates of the structural residuals y - Xb."""
        regressors = self._coordinates[:, self.design.regressor_columns]
        fitted = regressors @ self._projected_solution.shifted_coefficients
        return np.asarray(self._coordinates[:, self._response_column] - fitted)

    @cached_property
    def solution(self) -> LeastSquaresSolution:
        """The regression of y on X̂, with the norm of the structural residuals as its own."""
        projected = self._projected_solution
        r = projected.rotated_r.copy()
        residual_column = r[projected.rank :, projected.column_count]
        residual_column[:] = 0.0
        residual_column[0] = math.hypot(*self._residual_coordinates.tolist())
        return LeastSquaresSolution(replace(projected.r_factor, r=r), projected.resolution)

    @property
    def explained_residual_share(self) -> float:
        """The uncentred R² of the structural residuals on Z; NaN if they are zero."""
        if self.solution.is_perfect:
            return math.nan
        explained_norm = math.hypot(*self._residual_coordinates[: self.instrument_rank].tolist())
        return (explained_norm / self.solution.residual_norm) ** 2

    @cached_property
    def instrumented_columns(self) -> Array:
        """The indices in X of the endogenous columns that are not aliased."""
        return np.intersect1d(self.design.endogenous_columns, self.ordinary_solution.kept_columns)

    def check_identified(self) -> None:
        """Raise FormulaError unless the projection X̂ has the rank of X."""
        rank = self.ordinary_solution.rank
        if self._projected_solution.rank >= rank:
            return
        spec, endogenous_count = self.design.regressor_spec, len(self.instrumented_columns)
        excluded_count = self.instrument_rank - rank + endogenous_count
        names = format_list(spec.column_names[column] for column in self.instrumented_columns)
        if excluded_count < endogenous_count:
            others = "covariates and absorbed effects" if self.joint.absorbed else "covariates"
            cause = (
                f"the instruments add {format_count(excluded_count, 'independent column')} to the "
                f"{others}"
            )
        else:
            cause = "a combination of them is uncorrelated with the instruments"
        message = (
            f"too few instruments: the model has "
            f"{format_count(endogenous_count, 'endogenous column')} ({names}), but {cause}. Add "
            "instruments, or remove endogenous terms."
        )
        raise FormulaError(spec.formula.instrument_terms[0].variables[0].format_error(message))

    def select_effects(self, columns: Array, response_column: int) -> AbsorbedEffects | None:
        """Return any absorbed effects for the regression of one joint column on `columns`."""
        absorbed = self.joint.absorbed
        if absorbed is None:
            return None
        selected = absorbed.select_columns(columns)
        if response_column == self._response_column:
            return selected
        return replace(selected, response_effects=absorbed.column_effects[:, response_column])

    def _create_regression(
        self,
        spec: DesignSpec,
        solution: LeastSquaresSolution,
        column_weights: Array,
        response_column: int,
        observed_weights: Array | None = None,
    ) -> AuxiliaryRegression:
        """Return the regression with `solution`, of a joint column on E @ `column_weights`."""
        joint, explains_response = self.joint, response_column == self._response_column
        if explains_response:
            response_weights = joint.solution.shifted_coefficients
        else:
            response_weights = np.eye(1, self._response_column, response_column)[0]
        fitted_weights = column_weights if observed_weights is None else observed_weights
        return AuxiliaryRegression(
            spec,
            joint.row_counts,
            joint.column_kinds,
            None,
            solution,
            joint,
            column_weights,
            response_weights - fitted_weights @ solution.shifted_coefficients,
            explains_response,
            observed_weights,
        )

    def create_second_stage(self) -> AuxiliaryRegression:
        """Return the regression of y on X̂, with the structural residuals."""
        return self._create_regression(
            self.design.regressor_spec,
            self.solution,
            self.projection_weights,
            self._response_column,
            self._observed_weights,
        )

    def _create_first_stage(self, column: int) -> AuxiliaryRegression:
        """Return the regression on Z of the `column` of X."""
        spec, response_column = self.design.instrument_spec, self.design.regressor_columns[column]
        columns = np.append(np.arange(spec.column_count), response_column)
        solution = self._solve_projection(spec, self._coordinates[:, : spec.column_count], columns)
        weights = np.eye(self._response_column, spec.column_count)
        return self._create_regression(spec, solution, weights, response_column)

    def _create_control_function_regression(self) -> AuxiliaryRegression:
        """Return the regression of y on X and then on the residuals of the first stages."""
        design, endogenous = self.design, self.design.endogenous_columns
        columns = np.append(design.regressor_columns, design.regressor_columns[endogenous])
        regressors = self._coordinates[:, columns]
        regressors[: self.instrument_rank, len(design.regressor_columns) :] = 0.0
        spec = design.build_control_function_spec()
        solution = self._solve_projection(
            spec, regressors, np.append(columns, self._response_column)
        )
        residual_weights = (self._observed_weights - self.projection_weights)[:, endogenous]
        weights = np.column_stack([self._observed_weights, residual_weights])
        return self._create_regression(spec, solution, weights, self._response_column)

    def create_auxiliary_regressions(self) -> list[AuxiliaryRegression]:
        """Return the first stage of each of `instrumented_columns`, then the control function's."""
        first_stages = map(self._create_first_stage, self.instrumented_columns.tolist())
        return [*first_stages, self._create_control_function_regression()]
