"""Results whose errors have a fitted covariance structure."""

from abc import abstractmethod

from formreg.estimators.base import FitResult
from formreg.numerics.arrays import Array


class SupportsNormalizedResiduals(FitResult):
    """A result whose raw residuals are correlated, or differ in variance, even if it is right."""

    @abstractmethod
    def compute_normalized_residuals(self) -> Array:
        """Return residuals that are independent with variance 1 if the model holds."""
