"""Results with random effects, whose nested models are compared by likelihood ratio."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from formreg.design.random_effects import RandomDesign
from formreg.estimators.protocols.likelihood import SupportsLikelihoodRatio
from formreg.formula.right_hand_side import RandomTerm
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class SupportsRandomEffects(SupportsLikelihoodRatio):
    """A result whose likelihood is integrated over the random effects of `random_design`.

    The members of `SupportsWald` describe the fixed effects.
    """

    random_design: RandomDesign

    @property
    @abstractmethod
    def quadrature_point_count(self) -> int:
        """The points of the rule that approximates the integral; 1 for Laplace's or none."""

    @abstractmethod
    def evaluate_random_terms(self, terms: Sequence[RandomTerm]) -> tuple[int, float]:
        """Refit with `terms`, which may be none, by the same criterion and on the same rows.

        Return the count of parameters other than coefficients, and the log-likelihood.
        """

    @abstractmethod
    def get_conditional_moments(self, grouping_index: int) -> tuple[Array, Array]:
        """Return a grouping's conditional modes and SDs, each of shape (levels, columns)."""
