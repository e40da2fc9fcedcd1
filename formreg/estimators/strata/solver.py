"""The stratum of each term of a least-squares fit, and the residual variation of each stratum.

If each term lies in one stratum, least squares equals generalized least squares for any variance
components, so the strata change only the covariance of the estimates.
"""

import math
from collections.abc import Iterator
from itertools import batched
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.errors import DataError, format_list
from formreg.estimators.linear.result import LeastSquaresResult
from formreg.numerics.arrays import Array
lazy from formreg.estimators.strata.decomposition import StrataDecomposition
lazy from formreg.estimators.strata.sphericity import estimate_term_epsilon

# A unit vector lies in one stratum if its norm in any other is below this. A covariate that was
# centered in single precision passes, and the sums of squares change only in second order.
_STRATUM_TOLERANCE = 1e-6
# The number of terms that one pass over the design evaluates, which bounds the memory.
_TERM_BATCH_SIZE = 8


class ErrorStratum(NamedTuple):
    """The residuals of one stratum. See `compute_constant_weights` for `constant_weight`."""

    label: str
    df_resid: int
    rss: float
    constant_weight: float

    @property
    def mean_square(self) -> float:
        """The residual mean square; NaN without residual degrees of freedom."""
        return self.rss / self.df_resid if self.df_resid else math.nan


class StrataAnalysis(NamedTuple):
    """`stratum_by_term` is -1 for an aliased term. `epsilons` is NaN unless within-subject."""

    strata: tuple[ErrorStratum, ...]
    stratum_by_term: tuple[int, ...]
    epsilons: tuple[float, ...]


def analyze_strata(fit: LeastSquaresResult, frame: ModelFrame) -> StrataAnalysis:
    """Split the effects and residuals of `fit` by stratum, or raise DataError if unbalanced."""
    spec = fit.spec
    decomposition = StrataDecomposition(spec.formula, frame)
    if not decomposition.strata:
        raise DataError("aov requires at least 2 rows, but the data has 1.")
    term_by_effect = spec.term_index_by_column[fit.solution.kept_columns]
    stratum_by_term = [-1] * len(spec.terms)
    for term_index, probe, tolerance in _iterate_term_probes(fit, frame, term_by_effect):
        norms = np.array(list(map(np.linalg.norm, decomposition.iterate_components(probe))))
        stratum_by_term[term_index] = int(norms.argmax())
        if len(involved := np.flatnonzero(norms > tolerance)) > 1:
            labels = format_list(decomposition.strata[index].label for index in involved)
            label = spec.terms[term_index].label
            reason = f"the term {label} is estimated in more than one stratum ({labels})"
            if not spec.formula.rhs.intercept:
                reason += ", which adding an intercept may prevent"
            raise decomposition.create_imbalance_error(reason)

    term_df = np.bincount(term_by_effect[term_by_effect >= 0], minlength=len(spec.terms))
    constant_weights = decomposition.compute_constant_weights().tolist()
    strata, epsilons = [], [math.nan] * len(spec.terms)
    components = decomposition.iterate_components(fit.compute_residuals("response"))
    for index, (stratum, residuals) in enumerate(
        zip(decomposition.strata, components, strict=True)
    ):
        term_indices = np.flatnonzero(np.equal(stratum_by_term, index))
        df_resid = stratum.df - int(term_df[term_indices].sum())
        rss = float(residuals @ residuals) if df_resid else 0.0
        strata.append(ErrorStratum(stratum.label, df_resid, rss, constant_weights[index]))
        for term_index in term_indices.tolist() if df_resid else ():
            epsilons[term_index] = estimate_term_epsilon(
                spec.terms[term_index], frame, decomposition.strata[: index + 1], residuals
            )
    return StrataAnalysis(tuple(strata), tuple(stratum_by_term), tuple(epsilons))


def _iterate_term_probes(
    fit: LeastSquaresResult, frame: ModelFrame, term_by_effect: Array
) -> Iterator[tuple[int, Array, float]]:
    """Yield each term's index, a unit vector of shape (row_count,), and that vector's tolerance.

    The vector is a pseudo-random direction in what the term adds to the span of earlier terms. With
    probability 1, it lies in one stratum only if all such directions do.
    """
    solution, matrix = fit.solution, fit.bind_frame(frame).matrix
    weights = np.random.default_rng(0).uniform(1, 2, fit.rank)
    term_indices = np.unique(term_by_effect[term_by_effect >= 0]).tolist()
    for batch in batched(term_indices, _TERM_BATCH_SIZE, strict=False):
        directions = weights[:, None] * np.equal.outer(term_by_effect, batch)
        coefficients = solution.inverse_r @ (directions / np.linalg.norm(directions, axis=0))
        expanded = matrix.layout.expand_coefficients(coefficients)
        probes = matrix.concatenate_blocks(methodcaller("multiply_coefficients", expanded))
        rounding_errors = solution.rank_tolerance.rounding_errors @ np.abs(coefficients)
        yield from zip(batch, probes, _STRATUM_TOLERANCE + rounding_errors, strict=True)
