"""Fits of a categorical likelihood to subsets of a design's columns."""

from collections.abc import Callable, Sequence
from functools import cached_property

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.categorical.failures import require_supremum
from formreg.estimators.categorical.problem import CategoricalProblem, Subspace
from formreg.estimators.protocols import SupportsLikelihood
from formreg.estimators.refit_submodels import RefitSubmodelEvaluator
from formreg.estimators.submodels import ColumnIndices, SubmodelStatistics
from formreg.numerics.arrays import Array
from formreg.numerics.solvers.concave_newton import NewtonResult


class NeighborFitter:
    """Fits subspaces of `problem`, starting from its quadratic approximation at `parameters`."""

    def __init__(self, problem: CategoricalProblem, parameters: Array) -> None:
        self._problem = problem
        self.log_likelihood, score, information = problem.compute_derivatives(parameters, True)
        assert information is not None
        self._information = information
        self._natural_parameters = score + information @ parameters

    def maximize_likelihood(self, subspace: Subspace) -> NewtonResult:
        """Return the result for `subspace`, of which only the log-likelihood is fully accurate."""
        return self._problem.maximize_likelihood(
            subspace,
            subspace.solve_quadratic(self._information, self._natural_parameters),
            self._information,
            needs_estimates=False,
        )


class CategoricalSubmodelEvaluator[Result: SupportsLikelihood](RefitSubmodelEvaluator[Result]):
    """Fits submodels in subspaces of one problem. A separated one has its limiting deviance.

    `create_problem` is called only when a fit is needed, since a loaded model may have no rows.
    """

    def __init__(
        self,
        estimator_name: str,
        spec: DesignSpec,
        create_problem: Callable[[], CategoricalProblem],
        refit: Callable[[DesignSpec, Sample], Result],
    ) -> None:
        super().__init__(
            estimator_name,
            spec,
            lambda: self._problem.sample,
            refit,
            lambda result: (result.rank, result.deviance, result.log_likelihood),
        )
        self._create_problem = create_problem

    @cached_property
    def _problem(self) -> CategoricalProblem:
        """The problem with all columns."""
        return self._create_problem()

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the statistics of each of `models`. The others start from the first."""
        problem, fitter, rows = self._problem, None, []
        for index, subspace in enumerate(map(problem.create_subspace, models)):
            if fitter is None:
                result = problem.maximize_likelihood(subspace, needs_estimates=False)
                if result.status == "converged" and index + 1 < len(models):
                    fitter = NeighborFitter(problem, result.parameters)
            else:
                result = fitter.maximize_likelihood(subspace)
            log_likelihood = require_supremum(result, f"a submodel of {self._estimator_name}")
            rows.append((subspace.basis.shape[1], -2 * log_likelihood, log_likelihood))
        return SubmodelStatistics.stack_rows(rows)
