"""Principal-components regression."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError, check_count
from formreg.estimators.regularized.result import RegularizedResult
from formreg.estimators.tuning.folds import FoldOptions
from formreg.numerics.arrays import Array
from formreg.numerics.solvers.spectral import SpectralSolver
from formreg.parallel import limit_blas_threads
lazy from formreg.estimators.regularized.least_squares import RegularizedLeastSquares
lazy from formreg.numerics.linalg.standardization import StandardizedProblem
lazy from formreg.serialization.values import encode_value


@dataclass(frozen=True, eq=False)
class PrincipalComponentsResult(RegularizedResult):
    """A regression on the first `parameter_value` principal components.

    `explained_variance_ratios` is each component's fraction of the columns' total variance.
    """

    estimator_name = "pcr"

    explained_variance_ratios: Array

    @property
    def parameter_title(self) -> str:
        """The tuning parameter's name in tables and plots."""
        return "Components"

    def iter_summary_notes(self) -> Iterator[str]:
        """Yield the fraction of variance that the retained components explain."""
        fraction = self.explained_variance_ratios[: int(self.parameter_value)].sum()
        yield f"The components explain {fraction:.1%} of the columns' variance."

    def serialize(self) -> dict[str, object]:
        """Return the fields of `schema.PcrFit`."""
        ratios = encode_value(self.explained_variance_ratios)
        return super().serialize() | {"explained_variance_ratios": ratios}


def fit_principal_components(
    spec: DesignSpec,
    sample: Sample,
    components: int | Literal["cv"],
    folds: FoldOptions,
    standardize: bool,
) -> PrincipalComponentsResult:
    """Fit a regression on `components` principal components, or tune that count on `folds`."""
    is_tuned = isinstance(components, str) and components == "cv"
    if not is_tuned:
        check_count("components, unless 'cv',", components, 0)
    least_squares = RegularizedLeastSquares(spec, sample, folds if is_tuned else None, standardize)
    full_problem = least_squares.full_problem
    with limit_blas_threads(min(full_problem.z.shape)):
        full_solver = SpectralSolver(full_problem)
        counts = np.arange(len(full_solver.variances) + 1)

        def solve_path(problem: StandardizedProblem) -> Array:
            solver = full_solver if problem is full_problem else SpectralSolver(problem)
            return solver.solve_pcr(counts)

        curve = None
        if isinstance(components, str):
            curve, _ = least_squares.cross_validate_path(counts, solve_path, "min")
            components = curve.selected_index
        elif components > counts[-1]:
            raise OptionError(
                f"components={components:,}, but the design has only {counts[-1]:,} principal "
                "components."
            )
        coefficients = full_solver.solve_pcr(np.array([components]))[0]
        predictor, rss = least_squares.build_predictor(coefficients)
    return PrincipalComponentsResult(
        **RegularizedResult.get_base_fields(spec, sample),
        parameter_value=int(components),
        validation_curve=curve,
        predictor=predictor,
        training_deviance=rss,
        explained_variance_ratios=full_solver.variances / full_solver.variances.sum(),
    )
