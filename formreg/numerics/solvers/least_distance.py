"""Least-distance programming, by its dual: non-negative least squares (Lawson and Hanson)."""

import numpy as np
import scipy

from formreg.numerics.arrays import Array, compute_norms

# A dual residual below this norm shows that the constraints are infeasible.
_INFEASIBILITY_TOLERANCE = 1e-10


def solve_least_distance(constraints: Array, lower_bounds: Array) -> Array | None:
    """Return the minimum-norm x with `constraints @ x >= lower_bounds`, or None if infeasible.

    `constraints` has shape (m, p), `lower_bounds` shape (m,) and x shape (p,).
    """
    dimension = constraints.shape[1]
    norms = compute_norms(constraints, axis=1)
    if not (lower_bounds > 0).any():
        return np.zeros(dimension)
    if not norms.all():
        return None
    normals, distances = constraints / norms[:, None], lower_bounds / norms
    dual = np.vstack([normals.T, distances / distances.max()])
    multipliers, residual_norm = scipy.optimize.nnls(dual, np.eye(1, dimension + 1, dimension)[0])
    if residual_norm < _INFEASIBILITY_TOLERANCE:
        return None
    # Solving the active constraints as equations is more accurate than the dual's residual.
    is_active = multipliers > 0
    return np.asarray(np.linalg.lstsq(normals[is_active], distances[is_active])[0])
