"""The sparse factorization of I + A'WA equals dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from formreg.estimators.mixed.glmm import structure as structure_module
from formreg.estimators.mixed.glmm.precision import PrecisionFactor
from formreg.estimators.mixed.glmm.structure import RandomStructure
from tests.estimators.mixed.glmm.fitting import simulate_groups

# The column count of each nested grouping, and of each crossed one.
DESIGNS = [
    ({"g": 3}, {}),
    ({"row": 1, "g": 2, "school": 1, "district": 2}, {}),
    ({"g": 1}, {"item": 1}),
    ({"g": 2, "school": 2, "district": 1}, {"item": 2, "rater": 1}),
]


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(("nested", "crossed"), DESIGNS, ids=str)
def test_factorization_matches_dense_matrix(nested, crossed, is_sparse, monkeypatch):
    if is_sparse:
        monkeypatch.setattr(structure_module, "_SMALL_MATRIX_SIZE", 0)
        monkeypatch.setattr(structure_module, "_MIN_DENSE_FRACTION", 2)
        monkeypatch.setattr(structure_module, "_GATHER_SIZE", 100)
    data, rng, counts = simulate_groups(), np.random.default_rng(0), nested | crossed
    columns = [rng.normal(size=(count, len(data))) for count in counts.values()]
    structure = RandomStructure([data[name].to_numpy() for name in counts], columns, len(nested))
    weights, identity = rng.random(len(data)), np.eye(structure.effect_count)
    design = structure.columns
    transposed = np.array([(design * structure.gather_effects(row)).sum(0) for row in identity])
    matrix = identity + (transposed * weights) @ transposed.T

    factor = PrecisionFactor(structure, design, weights)

    assert_allclose(factor.log_determinant, np.linalg.slogdet(matrix)[1])
    rhs = structure.scatter_sums(design * weights)
    assert_allclose(rhs, transposed @ weights, atol=1e-12)
    assert_allclose(factor.solve(rhs), np.linalg.solve(matrix, rhs), atol=1e-12)
    indices = structure.gather_effects(np.arange(structure.effect_count))
    expected = np.take_along_axis(np.linalg.solve(matrix, transposed), indices, axis=0)
    assert_allclose(factor.multiply_local_inverse(design), expected, atol=1e-12)


@pytest.mark.parametrize("nested_count", [1, 2])
def test_indefinite_matrix_raises(nested_count):
    data = simulate_groups()
    codes, ones = [data.g.to_numpy(), data.school.to_numpy()], np.ones((1, len(data)))
    structure = RandomStructure(codes, [ones, ones], nested_count)
    weights = np.full(structure.columns.shape[1], -0.5)
    with pytest.raises(np.linalg.LinAlgError), np.errstate(invalid="ignore"):
        PrecisionFactor(structure, structure.columns, weights)
