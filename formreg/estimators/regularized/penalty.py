"""The options of a penalized fit, and its sequences of penalties."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from formreg.errors import OptionError
from formreg.estimators.tuning.folds import FoldOptions
from formreg.estimators.tuning.result import SelectionRule
from formreg.numerics.arrays import Array

_GRID_SIZE = 100
# The ratio of the smallest to the largest penalty of the grid, as glmnet's lambda.min.ratio: with
# more rows than columns, and otherwise.
_TALL_MIN_RATIO = 1e-4
_WIDE_MIN_RATIO = 1e-2
# Ridge coefficients never reach zero, so that grid starts at this multiple of the total variance.
_RIDGE_MAX_RATIO = 1e3
# The ratio of consecutive penalties in the warm-start sequence to a specified penalty.
_WARM_START_RATIO = 1.6
# Rejects infinity, and penalties that would overflow in the solvers.
_MAX_PENALTY = 1e300


class PenalizedProblem(Protocol):
    """The properties of a standardized least-squares problem that determine its penalties."""

    def compute_variances(self) -> Array:
        """Return the mean square of each column."""

    def compute_max_gradient(self) -> float:
        """Return the smallest L1 penalty at which every coefficient is zero."""


def _is_in_range(value: object, maximum: float) -> bool:
    """Return whether `value` is a real number, not a bool, from 0 to `maximum`."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= maximum


@dataclass(frozen=True, eq=False)
class PenaltyOptions:
    """The validated arguments of a penalized fit.

    `rule` is the `penalty=` argument: a penalty, or the rule that selects one on `folds`.
    `candidates` is the `penalties=` argument, which replaces the default grid.
    """

    rule: float | SelectionRule
    candidates: ArrayLike | None
    l1_ratio: float
    standardize: bool
    folds: FoldOptions

    def __post_init__(self) -> None:
        is_rule = isinstance(self.rule, str) and self.rule in ("min", "1se")
        if not (is_rule or _is_in_range(self.rule, _MAX_PENALTY)):
            raise OptionError(
                f"penalty must be 'min', '1se' or a number that is not negative, not {self.rule!r}."
            )
        if not _is_in_range(self.l1_ratio, 1):
            raise OptionError(
                f"l1_ratio must be from 0 (ridge) to 1 (lasso), not {self.l1_ratio!r}."
            )
        if self.candidates is not None:
            penalties = np.ravel(self.candidates).tolist()
            if not (penalties and all(_is_in_range(value, _MAX_PENALTY) for value in penalties)):
                raise OptionError("penalties must be one or more numbers, none of them negative.")

    @property
    def is_tuned(self) -> bool:
        """Whether cross-validation selects the penalty."""
        return isinstance(self.rule, str)

    @property
    def includes_zero(self) -> bool:
        """Whether the specified penalty, or one of the candidates, is zero."""
        return self.rule == 0 or (self.candidates is not None and not np.all(self.candidates))

    @property
    def drops_duplicates(self) -> bool:
        """Whether to use only the first of equal columns, among which the lasso is not unique."""
        return self.l1_ratio == 1

    def build_grid(self, problem: PenalizedProblem, row_count: int) -> Array:
        """Return decreasing penalties, from zero coefficients to almost no shrinkage."""
        if self.candidates is not None:
            return np.unique(np.asarray(self.candidates, dtype=float))[::-1]
        variances = problem.compute_variances()
        variances = variances[variances > 0]
        min_ratio = _TALL_MIN_RATIO if row_count > len(variances) else _WIDE_MIN_RATIO
        if self.l1_ratio == 0:
            max_penalty, min_penalty = _RIDGE_MAX_RATIO * variances.sum(), math.inf
        else:
            max_penalty = problem.compute_max_gradient() / self.l1_ratio
            min_penalty = min_ratio * max_penalty
        if max_penalty == 0:
            return np.ones(1)
        if self.l1_ratio < 1:
            # Unlike max_penalty, the effect of the L2 term does not scale with the response.
            min_penalty = min(min_penalty, min_ratio * variances.min() / (1 - self.l1_ratio))
        return np.geomspace(max_penalty, min_penalty, _GRID_SIZE)

    def list_penalties(self, problem: PenalizedProblem, row_count: int) -> Array:
        """Return the decreasing penalties at which a fit solves `problem`.

        That is the grid if the penalty is tuned, and otherwise a warm-start sequence that ends at
        the specified penalty.
        """
        if isinstance(self.rule, str):
            return self.build_grid(problem, row_count)
        penalty = float(self.rule)
        if self.l1_ratio == 0 or penalty == 0:
            return np.array([penalty])
        ratio = max(problem.compute_max_gradient() / self.l1_ratio / penalty, 1.0)
        step_count = int(math.log(ratio, _WARM_START_RATIO))
        return np.asarray(penalty * _WARM_START_RATIO ** np.arange(step_count, -1, -1.0))

    def compute_unit_penalty(self, coefficients: Array) -> float:
        """Compute l1_ratio * |b|₁ + (1 - l1_ratio) * |b|² / 2 for standardized `coefficients` b."""
        l2_term = (1 - self.l1_ratio) / 2 * (coefficients @ coefficients)
        return float(self.l1_ratio * np.abs(coefficients).sum() + l2_term)
