"""A GLM on a sample: the data passes, starting values and fallbacks of IRLS."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.sample import MergeFunction, Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.estimators.glm.row_values import GlmRows
from formreg.estimators.response import ResponseModel
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.arrays import Array, invert_upper, solve_upper
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.rank import RankTolerance, find_independent_columns
from formreg.numerics.solvers.irls import IrlsResult, IrlsSolver, QuadraticApproximation
from formreg.parallel import limit_blas_threads

# A sample with at least this many rows, in total and per column, starts from a fit to a subsample.
_WARM_START_MIN_ROWS = 60_000
_WARM_START_MIN_ROWS_PER_COLUMN = 300
_WARM_START_STRIDE = 17
_WARM_START_TOLERANCE = 1e-4
_WARM_START_MAX_ITERATIONS = 7
# With this tolerance or more, IRLS stops while its steps are too large to diagnose a failure.
_LOOSE_TOLERANCE = 1e-8
# The constant in R's convergence test, |change| / (deviance + 0.1). It assumes a dispersion of 1.
_DISCRETE_DEVIANCE_OFFSET = 0.1
# A direction of separation changes some linear predictor by more than _MIN_SEPARATION_CHANGE, and
# violates separation by less than _MAX_SEPARATION_VIOLATION times the largest change.
_MIN_SEPARATION_CHANGE = 0.01
_MAX_SEPARATION_VIOLATION = 1e-3
# These links reach the bounds of the mean at finite coefficients, so they have no separation.
_LINKS_WITHOUT_SEPARATION = ("identity", "sqrt")
# These links have an infinite mean at a linear predictor of 0.
_LINKS_WITH_POLE = ("inverse", "1/mu^2")
# A final step that changes a linear predictor by this fraction is approaching the link's pole.
_POLE_RELATIVE_CHANGE = 0.01

type _RowFilter = Callable[[ModelFrame], ModelFrame]
# The shift of the columns, and a non-integer count in the response.
type _FrameScan = tuple[Array | None, float | None]


@dataclass(frozen=True, eq=False)
class IrlsProblem:
    """The likelihood of a GLM on a sample, evaluated by passes over its rows.

    Coefficients refer to the design's columns minus `shift`. `row_filter` selects the rows of each
    frame, and `extra_columns` names the data columns that it reads. `non_integer_count` is an
    example of such a value in the response. With `use_observed_information`, IRLS is Newton's
    method rather than Fisher scoring.
    """

    response_model: ResponseModel
    spec: DesignSpec
    sample: Sample
    shift: Array
    row_filter: _RowFilter | None = None
    extra_columns: Collection[str] = ()
    non_integer_count: float | None = None
    use_observed_information: bool = False

    @classmethod
    def from_sample(
        cls, response_model: ResponseModel, spec: DesignSpec, sample: Sample
    ) -> IrlsProblem:
        """Create a problem, estimating the shift and validating the response in one pass."""

        def scan_frame(frame: ModelFrame) -> _FrameScan:
            # Raises DataError if the response is out of range.
            response_model.get_observations(frame)
            shift = None
            if frame.row_count:
                shift = DesignMatrix(spec, frame, single_pass=True).estimate_shift()
            return shift, response_model.find_non_integer_count(frame)

        shift, non_integer_count = sample.map_reduce(scan_frame, _merge_scans)
        assert shift is not None
        return cls(response_model, spec, sample, shift, non_integer_count=non_integer_count)

    def replace_boundary_margin(self, margin: float) -> IrlsProblem:
        """Return this problem with `response_model.boundary_margin` set to `margin`."""
        if margin == self.response_model.boundary_margin:
            return self
        return replace(self, response_model=replace(self.response_model, boundary_margin=margin))

    @property
    def deviance_offset(self) -> float:
        """The constant added to the deviance in relative convergence tests."""
        return _DISCRETE_DEVIANCE_OFFSET if self.response_model.family.is_discrete else 0.0

    @cached_property
    def predictor_scale(self) -> float:
        """The distance of the mean response from the nearest bound on the link scale, at most 1."""
        assert self.response_model.predictor_bounds is not None
        lower, upper = self.response_model.predictor_bounds
        center = self._compute_constant_predictor()
        return min(1.0, upper - center, center - lower) or 1.0

    def _compute_constant_predictor(self) -> float:
        """Return the link function of the weighted mean response."""
        model = self.response_model
        with np.errstate(all="ignore"):
            mean = np.array(model.compute_mean_response(self.sample))
            return float(model.link.transform_mean(mean))

    @cached_property
    def in_memory_rows(self) -> GlmRows:
        """The rows of an in-memory sample, which are built once for all passes."""
        frame = self.sample.require_frame("")
        return _build_rows(self.response_model, self.spec, self.shift, self.row_filter, frame)

    def map_reduce[Result](
        self, function: Callable[[GlmRows], Result], merge: MergeFunction[Result]
    ) -> Result:
        """Apply `function` to the rows of each frame, and combine the results with `merge`."""
        if self.sample.is_in_memory:
            return function(self.in_memory_rows)
        # The task must not capture `self`, whose sample would be sent to each worker.
        build = partial(_build_rows, self.response_model, self.spec, self.shift, self.row_filter)
        return self.sample.map_reduce(
            lambda frame: function(build(frame)), merge, self.extra_columns
        )

    def approximate_deviance(self, coefficients: Array | None) -> QuadraticApproximation | None:
        """Return the quadratic approximation of the deviance at `coefficients`.

        If `coefficients` is None, use the family's initial means. Return None if a mean is out of
        range.
        """
        approximate = partial(
            GlmRows.compute_quadratic_approximation,
            coefficients=coefficients,
            use_observed_information=self.use_observed_information,
        )
        return self.map_reduce(approximate, _merge_approximations)

    def compute_deviance(self, coefficients: Array) -> Array:
        """Return the deviance at `coefficients`, or at each column if they are a matrix."""
        return self.map_reduce(lambda rows: rows.compute_deviance(coefficients), add)

    def is_separation_direction(self, step: Array) -> bool:
        """Return whether every mean that `step` changes moves toward a response on its bound."""
        model = self.response_model
        if not model.family.is_discrete or model.link.name in _LINKS_WITHOUT_SEPARATION:
            return False
        maxima: Array = self.map_reduce(lambda rows: rows.measure_separation(step), np.maximum)
        change, violation = maxima
        return bool(
            change > _MIN_SEPARATION_CHANGE and violation < _MAX_SEPARATION_VIOLATION * change
        )

    def find_basis(
        self, r_factor: RFactor, columns: ColumnIndices | None
    ) -> tuple[Array, Array, Array]:
        """Return the linearly independent `columns`, their R factor, and the effects Q'z.

        `columns=None` means all columns. The shapes are (rank,), (rank, rank) and (rank,).
        """
        column_count = self.spec.column_count
        indices = np.array(range(column_count) if columns is None else columns, dtype=np.intp)
        with limit_blas_threads(len(indices)):
            tolerance = RankTolerance(r_factor, self.spec.resolution)
            kept, rotated = find_independent_columns(
                r_factor.r, indices, tolerance, np.array([column_count])
            )
        return indices[kept], rotated[: len(kept), kept], rotated[: len(kept), -1]

    def compute_whitening(
        self, r_factor: RFactor, columns: ColumnIndices | None
    ) -> tuple[Array, Array]:
        """Return the inverse R factor of `columns`, shape (column_count, rank), and the effects.

        Its rows for omitted and aliased columns are 0. The product of the two results is the
        least-squares solution.
        """
        kept_columns, factor, effects = self.find_basis(r_factor, columns)
        whitening = np.zeros((self.spec.column_count, len(kept_columns)))
        whitening[kept_columns] = invert_upper(factor)
        return whitening, effects

    def _solve_least_squares(self, columns: ColumnIndices | None, r_factor: RFactor) -> Array:
        """Return the least-squares coefficients of `columns`, or of all. The others are 0."""
        if columns is None:
            return LeastSquaresSolution(r_factor, self.spec.resolution).shifted_coefficients
        kept_columns, factor, effects = self.find_basis(r_factor, columns)
        coefficients = np.zeros(self.spec.column_count)
        coefficients[kept_columns] = solve_upper(factor, effects)
        return coefficients

    def create_irls(
        self,
        columns: ColumnIndices | None = None,
        *,
        tolerance: float = IrlsSolver.tolerance,
        max_iterations: int = IrlsSolver.max_iterations,
    ) -> IrlsSolver:
        """Return an unpenalised IRLS solver for the coefficients of `columns`, or of all."""
        return IrlsSolver(
            self.approximate_deviance,
            partial(self._solve_least_squares, columns),
            self.deviance_offset,
            is_divergent=self.is_separation_direction,
            tolerance=tolerance,
            max_iterations=max_iterations,
        )

    def run_irls(self, irls: IrlsSolver, start: Array | None = None) -> IrlsResult:
        """Run `irls` from `start` or, if that is None or infeasible, from a default start."""
        for coefficients in self._iter_starts(irls, start):
            if (approximation := self.approximate_deviance(coefficients)) is not None:
                result = irls.minimize_deviance(coefficients, approximation)
                # With a bounded link, the caller continues a stalled fit under constraints.
                if irls.tolerance >= _LOOSE_TOLERANCE or self.response_model.predictor_bounds:
                    return result
                return self._reject_convergence_at_pole(self._retry_with_newton(irls, result))
        raise create_start_error(self.response_model)

    def _retry_with_newton(self, irls: IrlsSolver, result: IrlsResult) -> IrlsResult:
        """Continue a stalled `result` by Newton's method, then finish with `irls`.

        Fisher scoring oscillates when an outlier makes the observed information much larger than
        the expected information.
        """
        if result.status != "stalled" or self.response_model.is_canonical:
            return result
        newton_problem = replace(self, use_observed_information=True)
        newton = replace(irls, approximate_deviance=newton_problem.approximate_deviance)
        for solver in (newton, irls):
            if (approximation := solver.approximate_deviance(result.coefficients)) is None:
                return replace(result, status="boundary")
            result = solver.minimize_deviance(result.coefficients, approximation)
        return result

    def _reject_convergence_at_pole(self, result: IrlsResult) -> IrlsResult:
        """Return `result`, with status "boundary" if a mean is tending to infinity.

        The deviance can converge in that case, although the relative steps do not shrink.
        """
        if result.status != "converged" or self.response_model.link.name not in _LINKS_WITH_POLE:
            return result
        change = self.map_reduce(
            lambda rows: rows.compute_max_relative_change(result.coefficients, result.step), max
        )
        return result if change < _POLE_RELATIVE_CHANGE else replace(result, status="boundary")

    def _iter_starts(self, irls: IrlsSolver, start: Array | None) -> Iterator[Array]:
        """Yield starting coefficients in order of preference, beginning with `start`."""
        if start is not None:
            yield start
        if (warm_start := self._fit_subsample(irls)) is not None:
            yield warm_start
        if (initial := self.approximate_deviance(None)) is not None:
            yield irls.solve_subproblem(initial.r_factor)
        yield self.compute_constant_coefficients()

    def _fit_subsample(self, irls: IrlsSolver) -> Array | None:
        """Return a warm start from a systematic subsample, which saves about two full passes.

        Return None if the sample is small, filtered or streamed, or if convergence is slow.
        """
        if self.row_filter or not self.sample.is_in_memory:
            return None
        min_row_count = _WARM_START_MIN_ROWS_PER_COLUMN * self.spec.column_count
        if self.sample.require_frame("").row_count < max(_WARM_START_MIN_ROWS, min_row_count):
            return None
        subproblem = replace(self, row_filter=_select_warm_start_rows)
        solver = IrlsSolver(
            subproblem.approximate_deviance,
            irls.solve_subproblem,
            self.deviance_offset,
            compute_penalty=irls.compute_penalty,
            tolerance=_WARM_START_TOLERANCE,
            max_iterations=_WARM_START_MAX_ITERATIONS,
        )
        try:
            result = subproblem.run_irls(solver)
        except FitError:
            return None
        if result.status != "converged" or subproblem.is_separation_direction(result.step):
            return None
        return result.coefficients

    def compute_constant_coefficients(self) -> Array:
        """Return coefficients that predict the mean response, ignoring any offset.

        They are all 0 if the design has no constant column.
        """
        coefficients = np.zeros(self.spec.column_count)
        coefficients[: self.spec.constant_column_count] = self._compute_constant_predictor()
        return coefficients

    def fit_null_coefficients(self) -> Array:
        """Return the coefficients of the model that has only the intercept and the offsets."""
        null_spec = self.spec.replace_terms([])
        coefficients = np.zeros(self.spec.column_count)
        if null_spec.column_count:
            problem = replace(self, spec=null_spec, shift=np.zeros(1))
            if null_spec.formula.rhs.offsets or self.row_filter:
                coefficients[:1] = problem.run_irls(problem.create_irls()).coefficients
            else:
                coefficients[:1] = problem.compute_constant_coefficients()
        return coefficients


def require_convergence(result: IrlsResult, response_model: ResponseModel) -> IrlsResult:
    """Return `result` if it converged or detected separation. Otherwise raise FitError."""
    if result.status in ("converged", "diverged"):
        return result
    family = response_model.family
    suggested_link = family.link_names[0] if family.is_discrete else "log"
    raise FitError(
        f"IRLS did not converge after {result.iteration_count} iterations "
        f"(family={family.name!r}, link={response_model.link.name!r}, status={result.status!r}). "
        f"A fitted mean may tend to zero or infinity. Use link={suggested_link!r}, or remove terms."
    )


def create_start_error(response_model: ResponseModel) -> FitError:
    """Return the error for a fit that has no feasible starting values."""
    return FitError(
        f"IRLS found no starting coefficients that keep every mean in the range of the "
        f"{response_model.name} family. Use another link, such as link='log'."
    )


def _build_rows(
    response_model: ResponseModel,
    spec: DesignSpec,
    shift: Array,
    row_filter: _RowFilter | None,
    frame: ModelFrame,
) -> GlmRows:
    """Return the rows of `frame` that `row_filter` selects, or all its rows."""
    return GlmRows(response_model, spec, shift, row_filter(frame) if row_filter else frame)


def _select_warm_start_rows(frame: ModelFrame) -> ModelFrame:
    """Return `frame` restricted to every `_WARM_START_STRIDE`-th used row."""
    return replace(frame, row_selection=frame.used_indices[::_WARM_START_STRIDE])


def _merge_scans(first: _FrameScan, second: _FrameScan) -> _FrameScan:
    """Return the earlier shift and the earlier non-integer count of two scans."""
    return second[0] if first[0] is None else first[0], first[1] or second[1]


def _merge_approximations(
    first: QuadraticApproximation | None, second: QuadraticApproximation | None
) -> QuadraticApproximation | None:
    """Return the approximation for the union of two sets of rows, or None if either is None."""
    if first is None or second is None:
        return None
    return QuadraticApproximation(
        first.r_factor.merge_factor(second.r_factor), first.deviance + second.deviance
    )
