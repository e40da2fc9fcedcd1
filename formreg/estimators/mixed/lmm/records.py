"""The saved form of the covariance of a mixed model's fixed effects."""

import math

import numpy as np

from formreg.estimators.covariance_matrix import Covariance
from formreg.numerics.arrays import Array
from formreg.serialization import schema
lazy from formreg.estimators.mixed.lmm.degrees_of_freedom import (
    KenwardRogerCovariance,
    SatterthwaiteCovariance,
)
lazy from formreg.serialization.values import decode_array, encode_value


class CovarianceRecord(schema.Record):
    """The covariance of the effects. Each matrix has shape (rank, rank).

    Tests are asymptotic without `sensitivities`. With them, they use Kenward and Roger's method if
    there is a `meat_factor`, and otherwise Satterthwaite's.
    """

    scale: float
    description: str
    meat_factor: schema.Matrix | None
    sensitivities: list[schema.Matrix] | None


def serialize_covariance(covariance: Covariance) -> CovarianceRecord:
    """Return the record of `covariance`, whose nominal df are infinite."""
    sensitivities = None
    if isinstance(covariance, SatterthwaiteCovariance):
        sensitivities = covariance.sensitivities
    return CovarianceRecord(
        covariance.scale,
        covariance.description,
        encode_value(covariance.meat_factor),
        encode_value(sensitivities),
    )


def deserialize_covariance(record: CovarianceRecord) -> Covariance:
    """Return the covariance that was saved as `record`."""
    meat_factor = None if record.meat_factor is None else _decode_square(record.meat_factor)
    arguments = record.scale, math.inf, meat_factor, record.description
    if record.sensitivities is None:
        return Covariance(*arguments)
    covariance_class = SatterthwaiteCovariance if meat_factor is None else KenwardRogerCovariance
    sensitivities = np.array(list(map(_decode_square, record.sensitivities)))
    return covariance_class(*arguments, sensitivities=sensitivities)


def _decode_square(matrix: schema.Matrix) -> Array:
    """Return the square `matrix` as an array, which has two axes even if it is empty."""
    return decode_array(matrix).reshape(len(matrix), len(matrix))
