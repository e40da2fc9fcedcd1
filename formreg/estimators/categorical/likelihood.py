"""The interface between a categorical likelihood and the passes over the rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from formreg.numerics.arrays import Array


class RowDerivatives(NamedTuple):
    """The weighted derivatives on n rows, for k linear predictors and t thresholds.

    Attributes
    ----------
    scores : ndarray of shape (k, n)
        The derivatives in the linear predictors.
    threshold_scores : ndarray of shape (t,)
    pair_weights : ndarray of shape (len(predictor_pairs), n), optional
        The absolute second derivatives. They are negative for one predictor, and positive for two.
    cross_weights : ndarray of shape (t, n), optional
        Minus the second derivatives in a threshold and the only linear predictor.
    threshold_information : ndarray of shape (t, t), optional
    """

    log_likelihood: float
    scores: Array
    threshold_scores: Array
    pair_weights: Array | None = None
    cross_weights: Array | None = None
    threshold_information: Array | None = None


@dataclass(frozen=True)
class CategoricalLikelihood(ABC):
    """A concave log-likelihood of a response with `level_count` levels."""

    level_count: int

    @property
    def predictor_count(self) -> int:
        """The number of linear predictors, each with a coefficient for every design column."""
        return self.level_count - 1

    @property
    def threshold_count(self) -> int:
        """The number of thresholds. If there are any, they replace the intercept."""
        return 0

    @property
    def logit_equivalent(self) -> CategoricalLikelihood:
        """A likelihood that has a maximum exactly when this one does: the logit link's."""
        return self

    @property
    @abstractmethod
    def predictor_pairs(self) -> list[tuple[int, int]]:
        """The pairs of linear predictors, in either order, with a nonzero second derivative."""

    @abstractmethod
    def compute_null_constants(self, level_weights: Array) -> Array:
        """Return the thresholds, or else the intercepts, that reproduce `level_weights`."""

    @abstractmethod
    def differentiate_rows(
        self,
        predictors: Array,
        thresholds: Array,
        codes: Array,
        weights: Array | None,
        needs_information: bool,
    ) -> RowDerivatives:
        """Return the derivatives for the observed level `codes`, of shape (n,).

        `predictors`, of shape (k, n), may be overwritten. At an infeasible point the
        log-likelihood is not finite.
        """
