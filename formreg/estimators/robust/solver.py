"""The M-estimate of regression with the MAD scale, which is the limit of MASS's `rlm`.

With r = sqrt(w) (y - X b) and s = median(|r|) / 0.6745, it solves X' sqrt(W) psi(r / s) = 0.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import add
from typing import NamedTuple

import numpy as np

from formreg.design.expressions.streaming_statistics import ColumnStatistics
from formreg.design.predictor import BoundPredictor, LinearPredictor
from formreg.design.sample import MergeFunction, Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError, format_list
from formreg.estimators.r_factors import compute_sample_r_factor
from formreg.estimators.robust.psi import PSI_FUNCTIONS, PsiFunction
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import VECTOR_BLOCK_ROW_COUNT, split_rows

# The upper quartile of the normal distribution, to MASS's four digits.
_MAD_CONSTANT = 0.6745
_MAX_ITERATIONS = 2000
# Convergence requires a step below this many standard errors.
_STEP_TOLERANCE = 1e-10
# A redescending psi takes IRLS steps until they are below this many standard errors, so that it
# reaches the same root as MASS.
_MAX_REDESCENDING_STEP = 0.1
# With fewer rows the equations can have several roots, and only IRLS is sure to reach MASS's.
_MIN_ROWS_PER_COLUMN = 10
# Steps with the least-squares factor are abandoned unless they shrink by this factor.
_MAX_CONTRACTION = 0.5
# IRLS is damped when a step reverses the previous one and exceeds this fraction of it.
_MAX_OSCILLATION = 0.9
# Residuals within this multiple of the rounding bound count as zero.
_ROUNDING_SAFETY_FACTOR = 100
# If most responses are 0, the rounding bound shrinks with the scale. A scale below this fraction of
# the least-squares fit's rounding bound also counts as zero.
_MIN_SCALE_FRACTION = 1e-15


class MEstimate(NamedTuple):
    """A converged M-estimate.

    `solution` has the unweighted R factor of X, with a response that reproduces the coefficients.
    Their covariance is `effect_sd`² (X'WX)⁻¹.
    """

    solution: LeastSquaresSolution
    scale: float
    effect_sd: float
    rss: float


class ResidualRows(BoundPredictor):
    """The weighted residuals of a predictor on one frame."""

    @cached_property
    def root_weights(self) -> Array | None:
        """The square roots of the prior weights of the used rows, if there are weights."""
        weights = self.frame.weights
        return None if weights is None else np.sqrt(weights[self.frame.get_row_indexer()])

    @cached_property
    def residuals(self) -> Array:
        """The residuals of the used rows, times `root_weights`."""
        residuals = self.matrix.concatenate_blocks(self.compute_response_residuals)
        return residuals if self.root_weights is None else residuals * self.root_weights


@dataclass(frozen=True, eq=False)
class _Iterate:
    """The passes over `sample` at one coefficient vector."""

    predictor: LinearPredictor
    sample: Sample
    psi: PsiFunction

    @cached_property
    def _rows_in_memory(self) -> ResidualRows:
        """The residuals, which every pass over a sample in memory shares."""
        return ResidualRows(self.predictor, self.sample.require_frame(""))

    def map_reduce[Value](
        self, function: Callable[[ResidualRows], Value], merge: MergeFunction[Value]
    ) -> Value:
        """Apply `function` to the residuals of each chunk, and `merge` the values."""
        if self.sample.is_in_memory:
            return function(self._rows_in_memory)
        predictor = self.predictor
        return self.sample.map_reduce(lambda frame: function(ResidualRows(predictor, frame)), merge)

    @cached_property
    def scale(self) -> float:
        """The median absolute residual, scaled to estimate a normal standard deviation."""

        def map_absolute_residuals[Value](
            function: Callable[[Array], Value], merge: MergeFunction[Value]
        ) -> Value:
            return self.map_reduce(lambda rows: function(np.abs(rows.residuals)), merge)

        statistics = ColumnStatistics(map_absolute_residuals, self.sample.is_in_memory)
        return statistics.compute_quantiles([0.5])[0] / _MAD_CONSTANT

    def solve_score_equations(self, inverse_r: Array) -> tuple[Array, float]:
        """Return (R'R)⁻¹ times the score, where `inverse_r` is R⁻¹, and the mean of psi'."""
        psi, scale = self.psi, self.scale

        def sum_scores(rows: ResidualRows) -> Array:
            def sum_block(block: DesignBlock) -> Array:
                standardized = rows.residuals[block.rows] / scale
                scores = psi.compute_values(standardized)
                if rows.root_weights is not None:
                    scores *= rows.root_weights[block.rows]
                derivative_sum = psi.compute_derivatives(standardized).sum()
                return np.append(block.multiply_transposed(scores[None]), derivative_sum)

            sums = rows.matrix.sum_blocks(sum_block)
            return np.append(rows.matrix.layout.collapse_sums(sums[:-1]), sums[-1])

        sums = self.map_reduce(sum_scores, add)
        mean_derivative = sums[-1] / self.sample.metadata.row_counts.used_count
        return np.asarray(inverse_r @ (scale * (sums[:-1] @ inverse_r))), float(mean_derivative)

    def solve_reweighted_problem(self) -> LeastSquaresSolution:
        """Regress the residuals on X with the robustness weights, which gives the IRLS step."""
        psi, scale = self.psi, self.scale

        def factorize_rows(rows: ResidualRows) -> RFactor:
            def write_targets(block: DesignBlock) -> Array:
                residuals = rows.residuals[block.rows]
                weights = psi.compute_weights(residuals / scale)
                if rows.root_weights is None:
                    block.target_columns[0] = residuals
                    return weights
                block.target_columns[0] = residuals / rows.root_weights[block.rows]
                return weights * np.square(rows.root_weights[block.rows])

            return rows.matrix.compute_r_factor(1, write_targets, center_targets=False)

        r_factor = self.map_reduce(factorize_rows, RFactor.merge_factor)
        return LeastSquaresSolution(r_factor, self.predictor.spec.resolution)

    def compute_effect_sd_and_rss(self, rank: int) -> tuple[float, float]:
        """Return Huber's corrected standard deviation, as in `summary.rlm`, and the RSS."""
        psi, scale = self.psi, self.scale

        def sum_block(residuals: Array) -> Array:
            u = residuals / scale
            scores, derivatives = psi.compute_values(u), psi.compute_derivatives(u)
            return np.array([scores @ scores, derivatives.sum(), derivatives @ derivatives, u @ u])

        def sum_moments(rows: ResidualRows) -> Array:
            blocks = map(
                rows.residuals.__getitem__, split_rows(len(rows.residuals), VECTOR_BLOCK_ROW_COUNT)
            )
            return sum(map(sum_block, blocks), np.zeros(4))

        score_squares, total, squares, residual_squares = self.map_reduce(sum_moments, add).tolist()
        row_count = self.sample.metadata.row_counts.used_count
        mean = total / row_count
        variance = (squares - total * mean) / (row_count - 1)
        correction = 1 + rank * variance / (row_count * mean**2)
        effect_sd = scale * math.sqrt(score_squares / (row_count - rank)) * correction / mean
        return effect_sd, scale * scale * residual_squares


def solve_m_estimate(spec: DesignSpec, sample: Sample, psi: PsiFunction) -> MEstimate:
    """Iterate from least squares to the M-estimate, or raise FitError if there is none.

    Steps reuse the least-squares factor while they contract quickly, and are IRLS steps otherwise.
    """
    start = LeastSquaresSolution(compute_sample_r_factor(spec, sample), spec.resolution)
    start.r_factor.check_response_scale(spec.column_count)
    design_r = start.rotated_r[: start.rank, : spec.column_count]
    row_count = sample.metadata.row_counts.used_count
    min_residual_norm = _MIN_SCALE_FRACTION * start.residual_tolerance
    predictor = LinearPredictor(spec, start.shift, start.shifted_coefficients, start.response_shift)
    previous_change = np.zeros(start.rank)
    previous_size, previous_reused_factor, damping = math.inf, False, 1.0
    may_reuse_factor = row_count >= _MIN_ROWS_PER_COLUMN * start.rank
    for _ in range(_MAX_ITERATIONS):
        current = _Iterate(predictor, sample, psi)
        # An outlier inflates the rounding bound of the response, but not that of the fitted values.
        rounding = _create_solution(start, predictor, keeps_residuals=False).residual_tolerance
        residual_norm = current.scale * math.sqrt(row_count)
        if not residual_norm > _ROUNDING_SAFETY_FACTOR * rounding + min_residual_norm:
            raise FitError(
                "rlm cannot estimate the scale: at least half of the rows are fitted exactly, so "
                "the median absolute residual is 0. Use lm, or glm for a discrete response."
            )
        is_near_root = psi.is_monotone or previous_size < _MAX_REDESCENDING_STEP * current.scale
        reuses_factor = may_reuse_factor and is_near_root
        lost_columns: list[str] = []
        if reuses_factor:
            # A Newton step with the approximate Hessian mean(psi') X'WX.
            step, mean_derivative = current.solve_score_equations(start.inverse_r)
            step /= mean_derivative
        else:
            step, lost_columns = _compute_irls_step(current, start)
            # Only an IRLS step detects whether the columns are still lost.
            may_reuse_factor &= not lost_columns
        change = design_r @ step
        size = float(compute_norms(change[:, None])[0])
        if size <= _STEP_TOLERANCE * current.scale + rounding:
            if lost_columns:
                raise FitError(
                    "rlm gives zero weight to every row that determines "
                    f"{format_list(lost_columns)}. Use psi='huber', or merge small levels."
                )
            effect_sd, rss = current.compute_effect_sd_and_rss(start.rank)
            solution = _create_solution(start, predictor, keeps_residuals=True)
            return MEstimate(solution, current.scale, effect_sd, rss)
        is_slow = not size < _MAX_CONTRACTION * previous_size
        if is_slow and reuses_factor and previous_reused_factor:
            may_reuse_factor = False
            continue
        # The median makes the iteration oscillate on some small samples. Damping keeps its roots.
        if (
            not reuses_factor
            and size > _MAX_OSCILLATION * previous_size
            and change @ previous_change < 0
        ):
            damping /= 2
        predictor = _apply_step(predictor, damping * step)
        previous_change, previous_size, previous_reused_factor = change, size, reuses_factor
    raise FitError(
        f"rlm did not converge after {_MAX_ITERATIONS:,} iterations. Use fewer terms, or "
        "psi='huber' if psi is 'bisquare'."
    )


def _compute_irls_step(current: _Iterate, start: LeastSquaresSolution) -> tuple[Array, list[str]]:
    """Return the IRLS step, and the names of the columns that zero weights make aliased.

    One outlier can displace the least-squares fit so far that a whole level has zero weight. Such
    a step uses Huber's weights, which are positive.
    """
    reweighted = current.solve_reweighted_problem()
    lost_columns: list[str] = []
    if reweighted.rank < start.rank:
        lost_indices = np.setdiff1d(reweighted.aliased_columns, start.aliased_columns)
        lost_columns = [current.predictor.spec.column_names[index] for index in lost_indices]
        current = replace(current, psi=PSI_FUNCTIONS["huber"])
        reweighted = current.solve_reweighted_problem()
    if reweighted.residual_tolerance > _STEP_TOLERANCE * current.scale:
        # An outlier's weighted residual is unbounded and cancels digits, but its score is bounded.
        return current.solve_score_equations(reweighted.inverse_r)[0], lost_columns
    return reweighted.shifted_coefficients, lost_columns


def _apply_step(predictor: LinearPredictor, step: Array) -> LinearPredictor:
    """Add `step` to the coefficients, and move the intercept into the predictor's constant.

    The initial constant is the mean response. An outlier can make it so large that subtracting it
    would cancel the digits of the other rows.
    """
    coefficients, constant = predictor.coefficients + step, predictor.constant
    if constant_count := predictor.spec.constant_column_count:
        constant += float(coefficients[:constant_count].mean())
        coefficients[:constant_count] -= constant - predictor.constant
    return replace(predictor, coefficients=coefficients, constant=constant)


def _create_solution(
    start: LeastSquaresSolution, predictor: LinearPredictor, *, keeps_residuals: bool
) -> LeastSquaresSolution:
    """Return the solution with the design of `start` whose fitted values are `predictor`."""
    effects = start.rotated_r[: start.rank, : start.column_count] @ predictor.coefficients
    return start.replace_effects(effects, predictor.constant, keeps_residuals=keeps_residuals)
