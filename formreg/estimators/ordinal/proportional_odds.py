"""Likelihood-ratio tests that the slopes of a cumulative link model are equal at all thresholds."""

import math

import numpy as np

from formreg.estimators.categorical.problem import CategoricalProblem, Subspace
from formreg.estimators.categorical.submodels import NeighborFitter
from formreg.estimators.ordinal.likelihood import NonproportionalLikelihood
from formreg.estimators.protocols.common_slopes import SlopeTest
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.arrays import Array


class ProportionalOddsTester:
    """Compares the maximum `estimates` of the cumulative `problem` with less restricted models."""

    def __init__(self, problem: CategoricalProblem, estimates: Array, link_name: str) -> None:
        likelihood = NonproportionalLikelihood(problem.likelihood.level_count, link_name)
        self._problem = CategoricalProblem(likelihood, problem.design, problem.sample)
        rank, count = problem.design.solution.rank, likelihood.predictor_count
        equations = np.tile(estimates[:rank], (count, 1))
        # The first whitened column is 1 or -1 in every row.
        equations[:, 0] -= estimates[rank:] * np.sign(problem.design.whitening[0, 0])
        self._fitter = NeighborFitter(self._problem, equations.ravel())
        self._common_basis = np.kron(np.full((count, 1), count**-0.5), np.eye(rank))
        # Orthonormal contrasts between the thresholds.
        self._contrasts = np.linalg.qr(np.ones((count, 1)), mode="complete").Q[:, 1:]

    def test_columns(self, columns: ColumnIndices) -> SlopeTest:
        """Return the test of separate slopes of `columns` at each threshold."""
        column_basis = self._problem.find_column_basis([0, *columns])
        basis = np.hstack([self._common_basis, np.kron(self._contrasts, column_basis)])
        result = self._fitter.maximize_likelihood(Subspace(basis))
        statistic = 2 * max(result.log_likelihood - self._fitter.log_likelihood, 0.0)
        return SlopeTest(
            self._contrasts.shape[1] * (column_basis.shape[1] - 1),
            math.nan if result.status == "stalled" else statistic,
            result.status == "converged",
        )
