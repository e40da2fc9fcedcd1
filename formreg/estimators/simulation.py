"""Simulation of a response from its family, for the parametric bootstrap."""

import math

import numpy as np

from formreg.data.values import Factor, MatrixColumn, take_column_rows
from formreg.design.frame import ModelFrame, VariableValue
from formreg.errors import OptionError
from formreg.estimators.response import ResponseModel
from formreg.numerics.arrays import Array

# A number of trials within this relative distance of an integer is rounded.
_TRIAL_TOLERANCE = 1e-8


class FamilySampler:
    """Draws independent responses from the family of `response`, for the used rows of `frame`.

    The variance of a continuous family is `dispersion` times V(mean), over the prior weight.
    """

    def __init__(self, response: ResponseModel, frame: ModelFrame, dispersion: float) -> None:
        assert frame.frame_spec.response is not None
        observations, rows = response.get_observations(frame), frame.get_row_indexer()
        self._response = response
        self._observed = frame.values[frame.frame_spec.response.key]
        self._dispersion = dispersion
        weights = np.ones(frame.row_count) if frame.weights is None else frame.weights[rows]
        # The precision of a continuous response, or the trials of a binomial one.
        self._weights: Array = weights if observations.trials is None else observations.trials[rows]
        is_binomial = response.family.base_name == "binomial"
        if is_binomial:
            self._weights = _round_trials(self._weights)
        weights_are_trials = is_binomial and observations.trials is None
        if response.family.is_discrete and not weights_are_trials and (weights != 1).any():
            raise OptionError(
                f"method='parametric' cannot simulate family={response.family.name!r} with "
                "weights=, which define no distribution of the counts. Use method='case'."
            )

    def draw_response(self, mean: Array, generator: np.random.Generator) -> VariableValue:
        """Draw a response with `mean`, shape (row_count,). A factor is drawn as numbers."""
        name, theta = self._response.family.base_name, self._response.theta
        if name == "binomial":
            return self._encode_successes(generator.binomial(self._weights, mean.clip(0, 1)))
        if self._response.family.is_discrete:
            if theta is not None and math.isfinite(theta):
                mean = generator.gamma(theta, mean / theta)
            return generator.poisson(mean).astype(np.float64)
        if name == "gaussian":
            sds = np.sqrt(self._dispersion / self._weights)
            return np.asarray(mean + sds * generator.standard_normal(len(mean)))
        shapes = self._weights / self._dispersion
        if name == "gamma":
            # A draw with a very small shape can underflow to 0, which is outside the support.
            return np.maximum(generator.gamma(shapes, mean / shapes), np.finfo(float).tiny)
        return np.asarray(generator.wald(mean, shapes))

    def _encode_successes(self, successes: Array) -> VariableValue:
        """Return `successes` as two columns of counts, or as proportions of the trials."""
        if isinstance(self._observed, MatrixColumn):
            counts = np.array([successes, self._weights - successes], np.float64)
            return MatrixColumn(counts, self._observed.suffixes)
        return np.asarray(successes / self._weights)


def take_value_rows(value: VariableValue, rows: Array) -> VariableValue:
    """Return the `rows` of `value`."""
    taken = take_column_rows(value, rows)
    assert isinstance(taken, np.ndarray | MatrixColumn | Factor)
    return taken


def compute_covariance_root(covariance: Array) -> Array:
    """Return a square F with F'F = `covariance`, which may be singular or badly scaled."""
    sds = np.sqrt(covariance.diagonal())
    scales = np.where(sds > 0, sds, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales / scales[:, None])
    # Unlike the eigenvectors, the symmetric root does not depend on the LAPACK build.
    root = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T
    return np.asarray(root * sds)


def _round_trials(trials: Array) -> Array:
    """Return `trials` as integers, or raise OptionError if one is not a whole number."""
    rounded = np.rint(trials)
    is_fractional = np.abs(trials - rounded) > _TRIAL_TOLERANCE * trials
    if is_fractional.any():
        raise OptionError(
            "method='parametric' requires whole numbers of binomial trials, but a row has "
            f"{trials[is_fractional][0]:g}. Use method='case'."
        )
    return rounded.astype(np.int64)
