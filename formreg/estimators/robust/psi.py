"""The psi functions of M-estimation, with MASS's tuning constants."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from formreg.numerics.arrays import Array

type PsiName = Literal["huber", "bisquare"]

# Both constants give 95% efficiency for normal errors.
_HUBER_CONSTANT = 1.345
_BISQUARE_CONSTANT = 4.685


class PsiFunction(NamedTuple):
    """A psi function of the standardized residual u, with its weight psi(u) / u and derivative.

    If it `is_monotone`, the estimating equations have one solution at each scale.
    """

    compute_values: Callable[[Array], Array]
    compute_weights: Callable[[Array], Array]
    compute_derivatives: Callable[[Array], Array]
    is_monotone: bool


def _compute_huber_values(u: Array) -> Array:
    """Return u clipped to [-k, k]."""
    return np.asarray(u.clip(-_HUBER_CONSTANT, _HUBER_CONSTANT))


def _compute_huber_weights(u: Array) -> Array:
    """Return min(1, k / |u|)."""
    return np.asarray(_HUBER_CONSTANT / np.maximum(np.abs(u), _HUBER_CONSTANT))


def _compute_huber_derivatives(u: Array) -> Array:
    """Return 1 where |u| <= k, and 0 elsewhere."""
    return np.asarray(np.abs(u) <= _HUBER_CONSTANT, dtype=float)


def _compute_clipped_squares(u: Array) -> Array:
    """Return min(1, (u / c)²) for the bisquare constant c."""
    return np.asarray(np.square(np.clip(u / _BISQUARE_CONSTANT, -1.0, 1.0)))


def _compute_bisquare_weights(u: Array) -> Array:
    """Return (1 - (u / c)²)² where |u| < c, and 0 elsewhere."""
    return np.asarray(np.square(1 - _compute_clipped_squares(u)))


def _compute_bisquare_values(u: Array) -> Array:
    """Return u times its weight."""
    return np.asarray(u * _compute_bisquare_weights(u))


def _compute_bisquare_derivatives(u: Array) -> Array:
    """Return (1 - (u / c)²)(1 - 5 (u / c)²) where |u| < c, and 0 elsewhere."""
    squares = _compute_clipped_squares(u)
    return np.asarray((1 - squares) * (1 - 5 * squares))


PSI_FUNCTIONS: dict[PsiName, PsiFunction] = {
    "huber": PsiFunction(
        _compute_huber_values, _compute_huber_weights, _compute_huber_derivatives, is_monotone=True
    ),
    "bisquare": PsiFunction(
        _compute_bisquare_values,
        _compute_bisquare_weights,
        _compute_bisquare_derivatives,
        is_monotone=False,
    ),
}
