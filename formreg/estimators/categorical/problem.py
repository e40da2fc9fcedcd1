"""The maximization of a categorical likelihood over a subspace of its parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add

import numpy as np
from scipy.linalg import block_diag, lapack

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.errors import DataError
from formreg.estimators.categorical.likelihood import CategoricalLikelihood
from formreg.estimators.categorical.passes import CategoricalRows, DerivativeSums, WhitenedDesign
from formreg.estimators.submodels import ColumnBasisFinder, ColumnIndices
from formreg.numerics.arrays import Array, solve_cholesky
from formreg.numerics.solvers.concave_newton import (
    STEP_TOLERANCE,
    ConcaveNewton,
    Derivatives,
    NewtonResult,
)
from formreg.parallel import limit_blas_threads

# The starting values come from this fraction of the rows, but from at least these numbers of rows
# in all and for each parameter.
_SUBSAMPLE_FRACTION, _MIN_SUBSAMPLE_ROWS, _SUBSAMPLE_ROWS_PER_PARAMETER = 1 / 16, 4000, 100
# A larger fraction saves less time than it costs.
_MAX_SUBSAMPLE_FRACTION = 1 / 4
# The subsample has converged when no linear predictor changes by more than this. A separated one
# never does, and is abandoned after the number of iterations.
_SUBSAMPLE_PREDICTOR_CHANGE, _MAX_SUBSAMPLE_ITERATIONS = 0.5, 10
# The bound on the last step's change in deviance. The error after that step is far smaller.
_DEVIANCE_TOLERANCE = 1e-8
# The information matrix is dense, and a fit holds several copies of it.
_MAX_PARAMETER_COUNT = 10_000


@dataclass(frozen=True, eq=False)
class Subspace:
    """The parameter vectors `origin + basis @ z`, where `basis` has orthonormal columns."""

    basis: Array
    origin: Array | float = 0.0

    def restrict_derivatives(self, derivatives: Derivatives) -> Derivatives:
        """Return `derivatives` with respect to z."""
        log_likelihood, score, information = derivatives
        if information is not None:
            information = self.restrict_information(information)
        return Derivatives(log_likelihood, score @ self.basis, information)

    def restrict_information(self, information: Array) -> Array:
        """Return the information matrix of z."""
        return np.asarray(self.basis.T @ information @ self.basis)

    def solve_quadratic(self, information: Array, gradient: Array) -> Array | None:
        """Return the x that maximizes `gradient @ x - x @ information @ x / 2`, if it is unique."""
        origin = np.broadcast_to(self.origin, gradient.shape)
        with limit_blas_threads(len(information)):
            factor, error_code = lapack.dpotrf(self.restrict_information(information))
        if error_code:
            return None
        coordinates = solve_cholesky(factor, (gradient - information @ origin) @ self.basis)
        return np.asarray(origin + self.basis @ coordinates)


@dataclass(frozen=True, eq=False)
class CategoricalProblem:
    """The `likelihood` of the whitened `design` on `sample`."""

    likelihood: CategoricalLikelihood
    design: WhitenedDesign
    sample: Sample

    def __post_init__(self) -> None:
        likelihood, rank = self.likelihood, self.design.solution.rank
        if (count := likelihood.predictor_count * rank) > _MAX_PARAMETER_COUNT:
            raise DataError(
                f"a response with {likelihood.level_count} levels and {rank:,} design columns "
                f"need {count:,} coefficients, and the limit is {_MAX_PARAMETER_COUNT:,}. Merge "
                "levels or remove terms."
            )

    @cached_property
    def _rows(self) -> CategoricalRows:
        """The rows of a sample in memory."""
        return CategoricalRows(self.design, self.sample.require_frame(""))

    @cached_property
    def _basis_finder(self) -> ColumnBasisFinder:
        """The finder of aliased columns in submodels."""
        return ColumnBasisFinder(self.design.spec, self.design.solution.r_factor)

    def compute_derivatives(self, parameters: Array, needs_information: bool) -> Derivatives:
        """Return the log-likelihood and its derivatives at `parameters`, in one pass."""
        arguments = self.likelihood, parameters, needs_information
        if self.sample.is_in_memory:
            sums = self._rows.sum_derivatives(*arguments)
        else:
            task = partial(_sum_frame_derivatives, self.design, *arguments)
            sums = self.sample.map_reduce(task, DerivativeSums.merge_sums)
        return sums.assemble_derivatives(self.likelihood)

    def convert_to_shifted(self, parameters: Array) -> Array:
        """Return `parameters`, of shape (m,) or (m, count), for the shifted columns."""
        return self._transform_coefficients(self.design.whitening, parameters)

    def convert_to_whitened(self, shifted: Array) -> Array:
        """Invert `convert_to_shifted`."""
        solution = self.design.solution
        design_r = solution.rotated_r[: solution.rank, : solution.column_count]
        return self._transform_coefficients(design_r / self.design.root_weight, shifted)

    def _transform_coefficients(self, matrix: Array, parameters: Array) -> Array:
        """Return `parameters` with each predictor's coefficients premultiplied by `matrix`."""
        stops = matrix.shape[1] * np.arange(1, self.likelihood.predictor_count + 1)
        *predictors, thresholds = np.split(parameters, stops)
        return np.concatenate([*(matrix @ predictor for predictor in predictors), thresholds])

    def find_column_basis(self, columns: ColumnIndices) -> Array:
        """Return an orthonormal basis of the span of `columns`, in the whitened columns."""
        solution, sorted_columns = self.design.solution, np.array(sorted(columns), np.intp)
        kept = sorted_columns[self._basis_finder.find_basis(sorted_columns.tolist())[0]]
        top_rows = solution.rotated_r[: solution.rank]
        coordinates = top_rows[:, kept]
        if not self.design.spec.formula.rhs.intercept:
            ones = top_rows[:, : self.design.spec.constant_column_count].sum(axis=1)
            coordinates += np.outer(ones, solution.shift[kept])
        with limit_blas_threads(solution.rank):
            return np.asarray(np.linalg.qr(coordinates).Q)

    def create_subspace(self, columns: ColumnIndices | None = None) -> Subspace:
        """Return the parameters of the model with `columns`, by default all of them."""
        likelihood, rank = self.likelihood, self.design.solution.rank
        basis = np.eye(rank) if columns is None else self.find_column_basis(columns)
        if likelihood.threshold_count:
            return Subspace(block_diag(basis[:, 1:], np.eye(likelihood.threshold_count)))
        return Subspace(np.kron(np.eye(likelihood.predictor_count), basis))

    @cached_property
    def null_parameters(self) -> Array:
        """The parameters that reproduce the observed proportions at the mean offset."""
        design, solution = self.design, self.design.solution
        constants = self.likelihood.compute_null_constants(np.array(design.levels.weights))
        mean_offset = 0.0
        if design.spec.formula.rhs.offsets:
            mean_offset = self.sample.map_reduce(_sum_offsets, add) / design.root_weight**2
        if self.likelihood.threshold_count:
            return np.concatenate([np.zeros(solution.rank), constants + mean_offset])
        top_rows = solution.rotated_r[: solution.rank]
        ones = top_rows[:, : design.spec.constant_column_count].sum(axis=1) / design.root_weight
        return np.outer(constants - mean_offset, ones).ravel()

    def maximize_likelihood(
        self,
        subspace: Subspace,
        start: Array | None = None,
        information: Array | None = None,
        *,
        needs_estimates: bool = True,
    ) -> NewtonResult:
        """Maximize over `subspace`, from the projection of `start`.

        `information` approximates that of all parameters. The result's parameters and step are
        full vectors, but its information is that of the subspace's coordinates. Unless
        `needs_estimates`, only its log-likelihood is fully accurate.
        """
        row_counts, tolerance = self.sample.metadata.row_counts, STEP_TOLERANCE
        if not needs_estimates:
            size = max(row_counts.used_count, row_counts.total_weight)
            tolerance = max(math.sqrt(_DEVIANCE_TOLERANCE / size), STEP_TOLERANCE)
        newton = ConcaveNewton(
            partial(_differentiate_in_subspace, self.compute_derivatives, subspace),
            row_counts.used_count,
            row_counts.total_weight,
            tolerance,
            needs_information=needs_estimates,
        )
        with limit_blas_threads(len(subspace.basis)):
            result = None
            if start is not None:
                if information is not None:
                    information = subspace.restrict_information(information)
                result = newton.maximize_likelihood(
                    (start - subspace.origin) @ subspace.basis, information
                )
            if result is None or result.status == "stalled":
                result = newton.maximize_likelihood(*self._find_start(subspace, newton))
        return result._replace(
            parameters=subspace.origin + subspace.basis @ result.parameters,
            step=subspace.basis @ result.step,
        )

    def _find_start(self, subspace: Subspace, newton: ConcaveNewton) -> tuple[Array, Array | None]:
        """Return starting coordinates and, if they are the fit of a subsample, its information.

        The subsample is stratified by the response, so that it keeps every row of a rare level.
        """
        null_start = (self.null_parameters - subspace.origin) @ subspace.basis
        row_count = max(
            _SUBSAMPLE_FRACTION * newton.row_count,
            _SUBSAMPLE_ROWS_PER_PARAMETER * len(null_start),
            _MIN_SUBSAMPLE_ROWS,
        )
        if not self.sample.is_in_memory or row_count > _MAX_SUBSAMPLE_FRACTION * newton.row_count:
            return null_start, None
        frame, codes = self.sample.require_frame(""), self._rows.codes
        level_counts = np.bincount(codes)
        fractions = np.minimum(row_count / len(level_counts) / level_counts, 1.0)
        is_selected = np.random.default_rng(0).random(len(codes)) < fractions.take(codes)
        indices = np.flatnonzero(is_selected)
        selected_frame = replace(frame, row_selection=frame.used_indices.take(indices))
        rows = CategoricalRows(self.design, selected_frame, 1 / fractions)

        def compute_derivatives(parameters: Array, needs_information: bool) -> Derivatives:
            sums = rows.sum_derivatives(self.likelihood, parameters, needs_information)
            return sums.assemble_derivatives(self.likelihood)

        result = ConcaveNewton(
            partial(_differentiate_in_subspace, compute_derivatives, subspace),
            len(indices),
            newton.total_weight,
            _SUBSAMPLE_PREDICTOR_CHANGE / math.sqrt(len(indices)),
            _MAX_SUBSAMPLE_ITERATIONS,
        ).maximize_likelihood(null_start)
        if result.status != "converged":
            return null_start, None
        return result.parameters, result.information


def _differentiate_in_subspace(
    compute_derivatives: Callable[[Array, bool], Derivatives],
    subspace: Subspace,
    coordinates: Array,
    needs_information: bool,
) -> Derivatives:
    """Return the derivatives with respect to `coordinates` in `subspace`."""
    parameters = subspace.origin + subspace.basis @ coordinates
    with np.errstate(all="ignore"):
        return subspace.restrict_derivatives(compute_derivatives(parameters, needs_information))


def _sum_frame_derivatives(
    design: WhitenedDesign,
    likelihood: CategoricalLikelihood,
    parameters: Array,
    needs_information: bool,
    frame: ModelFrame,
) -> DerivativeSums:
    """Return the sums over the used rows of `frame`."""
    return CategoricalRows(design, frame).sum_derivatives(likelihood, parameters, needs_information)


def _sum_offsets(frame: ModelFrame) -> float:
    """Return the weighted sum of the offset over the used rows of `frame`."""
    assert frame.offset is not None
    rows = frame.get_row_indexer()
    offset = frame.offset[rows]
    return float(offset.sum() if frame.weights is None else frame.weights[rows] @ offset)
