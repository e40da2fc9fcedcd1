"""The capabilities that a result can declare, by inheriting from these classes.

A member with a body follows from the abstract members for any estimator. None assumes least
squares, so an operation that needs a capability which a result lacks raises OptionError.
"""

from formreg.estimators.protocols.likelihood import (
    SupportsLikelihood,
    SupportsLikelihoodRatio,
    SupportsLoss,
)
from formreg.estimators.protocols.outcomes import SupportsCategories, SupportsOutcomes
from formreg.estimators.protocols.random_effects import SupportsRandomEffects
from formreg.estimators.protocols.responses import SupportsResponses
from formreg.estimators.protocols.scores import ScoreRows, SupportsScores, SupportsSumsOfSquares
from formreg.estimators.protocols.wald import (
    SolutionRows,
    SupportsCoefficients,
    SupportsTermTable,
    SupportsWald,
)

__all__ = [
    "ScoreRows",
    "SolutionRows",
    "SupportsCategories",
    "SupportsCoefficients",
    "SupportsLikelihood",
    "SupportsLikelihoodRatio",
    "SupportsLoss",
    "SupportsOutcomes",
    "SupportsRandomEffects",
    "SupportsResponses",
    "SupportsScores",
    "SupportsSumsOfSquares",
    "SupportsTermTable",
    "SupportsWald",
]
