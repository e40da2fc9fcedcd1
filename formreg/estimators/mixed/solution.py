"""What the solvers of linear and generalised linear mixed models return."""

from dataclasses import dataclass

from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.response import ResponseModel
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.least_squares import LeastSquaresSolution


@dataclass(frozen=True, eq=False)
class GroupingEstimates:
    """The estimates for one grouping with q random-effect columns, in those columns' units.

    `covariance` has shape (q, q). `conditional_modes` and `conditional_sds` have shape
    (level_count, q); the latter treat the fixed effects as known. `boundary_descriptions` has a
    phrase for each variance or correlation on the boundary, such as "the variance of Days is 0".
    """

    covariance: Array
    conditional_modes: Array
    conditional_sds: Array
    boundary_descriptions: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class MixedSolution:
    """A converged mixed model.

    `fixed_effects` follows the convention of `SupportsWald.solution`, with the column layout of
    `compute_frame_r_factor`, and `covariance` is that of its effects. `log_likelihood` is the
    restricted one under REML. `sigma` is 1 for a GLMM. `response` has any estimated theta.
    """

    fixed_effects: LeastSquaresSolution
    covariance: Covariance
    grouping_estimates: tuple[GroupingEstimates, ...]
    sigma: float
    log_likelihood: float
    response: ResponseModel
