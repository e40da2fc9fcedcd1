"""Fitting a generalised linear mixed model: validation, starting values, and the estimates."""

import math
from dataclasses import replace

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.random_effects import RandomDesign
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FitError
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.glm.result import fit_glm
from formreg.estimators.mixed.glmm.marginal import GlmmProblem
from formreg.estimators.mixed.glmm.optimizer import Optimum
from formreg.estimators.mixed.glmm.random_part import RandomPart
from formreg.estimators.mixed.glmm.row_likelihood import (
    BinomialLikelihood,
    CountLikelihood,
    RowLikelihood,
)
from formreg.estimators.mixed.glmm.starts import find_best_optimum
from formreg.estimators.mixed.glmm.validation import (
    check_glmm_options,
    check_response_variation,
    check_separation,
    warn_perfect_prediction,
)
from formreg.estimators.mixed.solution import MixedSolution
from formreg.estimators.response import ResponseModel
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import FAMILIES, Binomial
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import limit_blas_threads


def solve_glmm(
    spec: DesignSpec,
    random_design: RandomDesign,
    sample: Sample,
    response: ResponseModel,
    *,
    quadrature_points: int,
    needs_covariance: bool,
) -> MixedSolution:
    """Maximize the marginal likelihood, by the Laplace approximation or adaptive quadrature.

    `response` must have its event level resolved. Unless `needs_covariance`, the covariance of the
    fixed effects is approximate, and no warning is issued.
    """
    check_glmm_options(response, random_design, quadrature_points)
    frame = sample.require_frame("glmer")
    random_part = RandomPart(random_design, frame)
    likelihood = _build_likelihood(response, frame, random_part)
    check_response_variation(spec, likelihood, random_part)
    # The same model without random effects gives the aliased columns, a basis and a start.
    base_response = response
    if response.theta is not None:
        base_response = replace(response, family=FAMILIES["poisson"])
    glm = fit_glm(base_response, spec, sample)
    check_separation(glm.separated_terms)
    if needs_covariance and glm.non_integer_count is not None:
        response.warn_non_integer_count(glm.non_integer_count)
    with np.errstate(all="ignore"), limit_blas_threads(random_part.structure.crossed_count):
        columns, scale = _build_whitened_columns(spec, frame, glm.solution, random_part)
        offset = None if frame.offset is None else _sort_used_rows(frame.offset, frame, random_part)
        problem = GlmmProblem(likelihood, columns, offset, random_part.structure, quadrature_points)
        start = glm.solution.effects / scale
        optimum = find_best_optimum(problem, start, random_part.blocks, needs_covariance)
        estimates = random_part.compute_estimates(optimum.evaluation)
        objective = optimum.evaluation.objective
        if needs_covariance:
            warn_perfect_prediction(likelihood, optimum.evaluation.rows)
    constant = base_response.compute_totals(sample).constant
    if likelihood.estimates_dispersion:
        dispersion = optimum.evaluation.parameters.root_dispersion**2
        response = response.replace_theta(1 / dispersion if dispersion else math.inf)
    return MixedSolution(
        fixed_effects=_build_fixed_effects(glm.solution, scale, optimum),
        covariance=Covariance(scale=1.0, df=math.inf),
        grouping_estimates=estimates,
        sigma=1.0,
        log_likelihood=constant - objective,
        response=response,
    )


def _sort_used_rows(values: Array, frame: ModelFrame, random_part: RandomPart) -> Array:
    """Return the `values` of the used rows of `frame`, in the order of the random structure."""
    used_values = values[frame.get_row_indexer()].astype(np.float64, copy=False)
    return random_part.structure.sort_rows(used_values)


def _build_likelihood(
    response: ResponseModel, frame: ModelFrame, random_part: RandomPart
) -> RowLikelihood:
    """Return the likelihood of the sorted rows of `frame`."""
    observations = response.get_observations(frame)
    y, weights = _sort_used_rows(observations.y, frame, random_part), observations.weights
    if weights is not None:
        weights = _sort_used_rows(weights, frame, random_part)
    if isinstance(response.family, Binomial):
        return BinomialLikelihood(y, weights, response.link.name)
    if response.family.has_free_shape:
        return CountLikelihood(y, weights, None)
    return CountLikelihood(y, weights, 1 / (response.theta or math.inf))


def _build_whitened_columns(
    spec: DesignSpec, frame: ModelFrame, glm: LeastSquaresSolution, random_part: RandomPart
) -> tuple[Array, float]:
    """Return the sorted rows of X in the whitened basis of `glm`, times a scale, and that scale.

    The columns have shape (rank, n) and a mean square of 1, so a change in their coefficients is
    a typical change in the linear predictor.
    """
    matrix = DesignMatrix(spec, frame, glm.shift, single_pass=True)
    whitening = matrix.layout.expand_coefficients(glm.inverse_r)
    columns = matrix.concatenate_blocks(lambda block: block.multiply_coefficients(whitening))
    scale = math.sqrt(columns.size / np.vdot(columns, columns)) if columns.size else 1.0
    columns *= scale
    return random_part.structure.sort_rows(columns), scale


def _build_fixed_effects(
    glm: LeastSquaresSolution, scale: float, optimum: Optimum
) -> LeastSquaresSolution:
    """Return the solution whose R factor is the Cholesky factor of the information matrix."""
    rank, p = glm.rank, glm.column_count
    try:
        root = np.linalg.cholesky(optimum.information, upper=True)
    except np.linalg.LinAlgError:
        raise FitError(
            "glmer did not converge: the information matrix of the fixed effects is singular. "
            "Remove a fixed term that the random effects make redundant."
        ) from None
    r = glm.rotated_r.copy()
    r[rank:, : p + 1] = 0.0
    r[:rank] = root @ r[:rank] / scale
    r[:rank, p] = root @ optimum.evaluation.parameters.coefficients
    r_factor = RFactor(np.triu(r), glm.r_factor.shift, glm.r_factor.constant_count)
    return LeastSquaresSolution(r_factor, glm.resolution)
