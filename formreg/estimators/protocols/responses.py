"""Results that regress several numeric responses on one design."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from formreg.data.values import MatrixColumn
from formreg.design.frame import ModelFrame, VariableValue
from formreg.estimators.protocols.outcomes import SupportsOutcomes
from formreg.estimators.protocols.scores import ScoreRows, SupportsSumsOfSquares
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
lazy from formreg.estimators.resampling import BOOTSTRAP_METHODS, ResamplingRules, ResponseSimulator


class SupportsResponses(SupportsOutcomes):
    """A result with an equation for each response, whose cross-products give MANOVA tests.

    `rank` and `df_resid` are those of one equation.
    """

    @property
    @abstractmethod
    def joint_r_factor(self) -> RFactor:
        """The R factor of the weighted [X Y], and of ones if X has no constant."""

    @property
    @abstractmethod
    def response_results(self) -> Sequence[SupportsSumsOfSquares]:
        """The result for each response alone, on the same rows and with its own covariance."""

    @property
    @abstractmethod
    def response_scales(self) -> Array:
        """The unit of each response's effects under a robust covariance, shape (k,)."""

    @abstractmethod
    def bind_responses(self, frame: ModelFrame) -> list[ScoreRows]:
        """Return a view of each of `response_results` on the rows of `frame`."""

    @abstractmethod
    def require_residual_factor(self, operation: str) -> Array:
        """Return the R factor of the weighted residuals, shape (k, k), if it is nonsingular.

        Otherwise raise FitError that names `operation`.
        """

    def get_resampling_rules(self) -> ResamplingRules:
        """Return every method. Each keeps the responses of a row together."""
        return ResamplingRules(BOOTSTRAP_METHODS)

    def create_response_simulator(self) -> ResponseSimulator:
        """Return a function that adds normal errors with the covariance of the residuals."""
        frame, fitted_values = self.get_frame(), self.compute_fitted_values()
        weights = 1.0 if frame.weights is None else frame.weights[frame.get_row_indexer()]
        factor = self.require_residual_factor("bootstrap(method='parametric')")
        # The signs of an R factor's rows depend on how it was computed.
        root = factor * np.sign(factor.diagonal())[:, None] / np.sqrt(self.df_resid)
        suffixes = tuple(map(str, self.outcomes))

        def simulate_response(generator: np.random.Generator) -> VariableValue:
            errors = root.T @ generator.standard_normal(fitted_values.shape) / np.sqrt(weights)
            return MatrixColumn(fitted_values + errors, suffixes)

        return simulate_response
