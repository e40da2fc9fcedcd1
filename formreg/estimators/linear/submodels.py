"""Least-squares submodels from the R factor, at a cost independent of the row count."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np

from formreg.design.sample_metadata import RowCounts
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed_effects import AbsorbedEffects
from formreg.estimators.submodels import (
    ColumnBasisFinder,
    ColumnIndices,
    SubmodelEvaluator,
    SubmodelStatistics,
    remove_indices,
)
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor, invert_upper
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import limit_blas_threads

# The rounding error of a residual norm, relative to the shifted and to the stored response.
_SOLVER_ROUNDING = 1e-14
_STORAGE_ROUNDING = 2e-16
# Keeps the log-likelihood finite when the response is exactly zero.
_MIN_RESIDUAL_NORM = 1e-300
# Above this cosine between a column and the residual, 1 - cosine² loses too many digits.
_MAX_UPDATE_COSINE = 0.9999

# The rank and the residual norm of a submodel.
type _RankAndNorm = tuple[int, float]


def compute_gaussian_log_likelihood(residual_norm: Array, row_counts: RowCounts) -> Array:
    """Return the maximized log-likelihood. Taking the norm, not the RSS, avoids overflow."""
    row_count = row_counts.used_count
    with np.errstate(divide="ignore"):
        log_rss = 2 * np.log(residual_norm)
    per_row = math.log(2 * math.pi / row_count) + 1 + log_rss
    return np.asarray((row_counts.sum_log_weights - row_count * per_row) / 2)


class LinearSubmodelEvaluator(ColumnBasisFinder, SubmodelEvaluator):
    """Evaluates submodels by rotating and updating the R factor of [X y]."""

    def __init__(
        self,
        spec: DesignSpec,
        r_factor: RFactor,
        row_counts: RowCounts,
        absorbed: AbsorbedEffects | None = None,
    ) -> None:
        super().__init__(spec, r_factor)
        self.absorbed = absorbed
        self._row_counts = row_counts
        # Submodels with a smaller residual norm tie, so that rounding error cannot rank them.
        self.residual_norm_floor = (
            _SOLVER_ROUNDING * self.r_factor.column_norms[self.response_index]
            + _STORAGE_ROUNDING * self.r_factor.unshifted_norms[self.response_index]
        )

    def _build_statistics(
        self, ranks: Sequence[int] | Array, residual_norms: Sequence[float] | Array
    ) -> SubmodelStatistics:
        """Return the statistics of submodels with these `ranks` and `residual_norms`."""
        norms = np.maximum(residual_norms, self.residual_norm_floor or _MIN_RESIDUAL_NORM)
        log_likelihoods = compute_gaussian_log_likelihood(norms, self._row_counts)
        total_ranks = np.add(ranks, self.absorbed.rank if self.absorbed else 0)
        return SubmodelStatistics(total_ranks, np.square(norms), log_likelihoods)

    def _solve_submodel(self, columns: ColumnIndices) -> _RankAndNorm:
        """Return the rank and the residual norm of the regression on `columns`."""
        kept_positions, rotated = self.find_basis(sorted(columns))
        return len(kept_positions), _compute_norm(rotated[len(kept_positions) :, -1])

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Return the statistics of each of `models`."""
        with limit_blas_threads(self.response_index):
            ranks, residual_norms = zip(*map(self._solve_submodel, models), strict=True)
        return self._build_statistics(ranks, residual_norms)

    def evaluate_sequence(self, columns: ColumnIndices, sizes: Sequence[int]) -> SubmodelStatistics:
        """Evaluate `columns[:size]` for each of `sizes`, from a single factorization."""
        kept_positions, rotated = self.find_basis(columns)
        ranks = np.searchsorted(kept_positions, sizes)
        norm_by_rank = np.hypot.accumulate(np.append(0.0, rotated[::-1, -1]))[::-1]
        return self._build_statistics(ranks, norm_by_rank[ranks])

    def evaluate_neighbors(
        self, current: ColumnIndices, drops: Sequence[ColumnIndices], adds: Sequence[ColumnIndices]
    ) -> SubmodelStatistics:
        """Evaluate `current`, then it without each of `drops`, then it with each of `adds`."""
        current = sorted(current)
        kept_positions, rotated = self.find_basis(current, list(chain.from_iterable(adds)))
        rank = len(kept_positions)
        residual_norm = _compute_norm(rotated[rank:, -1])
        with limit_blas_threads(rank):
            if rank < len(current):
                # Dropping one term can make an aliased column of another term estimable.
                reduced = [self._solve_submodel(remove_indices(current, drop)) for drop in drops]
            else:
                reduced = self._evaluate_drops(current, drops, rotated[:rank], residual_norm)
            residualized = rotated[rank:, len(current) :]
            extended = self._evaluate_additions(current, adds, residualized, rank, residual_norm)
        ranks, residual_norms = zip((rank, residual_norm), *reduced, *extended, strict=True)
        return self._build_statistics(ranks, residual_norms)

    def _evaluate_additions(
        self,
        current: ColumnIndices,
        adds: Sequence[ColumnIndices],
        residualized: Array,
        rank: int,
        residual_norm: float,
    ) -> list[_RankAndNorm]:
        """Evaluate `current` with each of `adds`.

        `residualized` holds the columns of `adds`, then the response, with `current` projected out.
        """
        if not adds:
            return []
        column_norms = compute_norms(residualized[:, :-1])
        with np.errstate(divide="ignore", invalid="ignore"):
            unit_residual = residualized[:, -1] / residual_norm
            cosines = (unit_residual @ residualized[:, :-1] / column_norms).tolist()
        thresholds = self.rank_tolerance.screening_thresholds[list(chain.from_iterable(adds))]
        is_independent = (column_norms > thresholds).tolist()
        results, start = [], 0
        for added in adds:
            stop, cosine = start + len(added), cosines[start] if len(added) == 1 else math.nan
            if abs(cosine) < _MAX_UPDATE_COSINE and is_independent[start]:
                results.append((rank + 1, residual_norm * math.sqrt(1 - cosine**2)))
            else:
                r = compute_r_factor(residualized[:, [*range(start, stop), -1]])
                pivots = np.abs(r.diagonal()[:-1])
                if len(r) > len(added) and (pivots > thresholds[start:stop]).all():
                    results.append((rank + len(added), abs(float(r[-1, -1]))))
                else:
                    results.append(self._solve_submodel([*current, *added]))
            start = stop
        return results

    def _evaluate_drops(
        self,
        current: ColumnIndices,
        drops: Sequence[ColumnIndices],
        top_rows: Array,
        residual_norm: float,
    ) -> list[_RankAndNorm]:
        """Evaluate the full-rank `current` without each of `drops`.

        `top_rows` is [R, ..., effects]. The rows of R⁻¹ for the dropped columns span the
        directions that the fitted space loses.
        """
        if not drops:
            return []
        rank, effects = len(current), top_rows[:, -1]
        inverse_r = invert_upper(top_rows[:, :rank])
        lost_effects = (np.dot(inverse_r, effects) / compute_norms(inverse_r, axis=1)).tolist()
        position_by_column = dict(zip(current, range(rank), strict=True))
        results = []
        for drop in drops:
            if len(drop) == 1:
                lost_effect = lost_effects[position_by_column[drop[0]]]
                results.append((rank - 1, math.hypot(residual_norm, lost_effect)))
            elif 2 * len(drop) > rank:
                results.append(self._solve_submodel(remove_indices(current, drop)))
            else:
                directions = inverse_r[[position_by_column[column] for column in drop]].T
                lost = compute_r_factor(np.column_stack([directions, effects]))[: len(drop), -1]
                results.append((rank - len(drop), math.hypot(residual_norm, _compute_norm(lost))))
        return results


def _compute_norm(vector: Array) -> float:
    """Return the Euclidean norm of `vector`, without overflow."""
    return math.hypot(*vector.tolist())
