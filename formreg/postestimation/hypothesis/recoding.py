"""Transfer of a robust covariance to a fit with another contrast coding of the same terms."""

from dataclasses import replace

import numpy as np

from formreg.estimators.base import get_capability
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.protocols import SupportsResponses, SupportsWald
from formreg.postestimation.hypothesis.absorbed_nesting import compute_within_coordinates
from formreg.postestimation.hypothesis.comparability import compute_nested_basis


def transfer_covariance(source: SupportsWald, recoded: SupportsWald) -> SupportsWald:
    """Return `recoded`, whose columns span the same space, with the covariance of `source`.

    Clipping negative eigenvalues depends on the coding, so a repaired covariance is rotated to
    the whitened coordinates of `recoded`. Any other covariance is recomputed.
    """
    if not source.covariance.is_repaired:
        return apply_robust_covariance(recoded, source.covariance_options)
    compute_basis = compute_within_coordinates if source.absorbed else compute_nested_basis
    basis = compute_basis(recoded, source)
    assert not isinstance(basis, str) and source.covariance.meat_factor is not None
    rotation, r_factor = np.linalg.qr(basis)
    rotation *= np.sign(r_factor.diagonal()) * np.sign(recoded.solution.kept_r.diagonal())
    if multivariate := get_capability(source, SupportsResponses):
        rotation = np.kron(np.eye(multivariate.equation_count), rotation)
    covariance = replace(source.covariance, meat_factor=source.covariance.meat_factor @ rotation)
    return replace(
        recoded, covariance_options=source.covariance_options, robust_covariance=covariance
    )
