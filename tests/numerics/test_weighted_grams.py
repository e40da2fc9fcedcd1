"""The Gram matrices of a design block under several sets of weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from formreg.numerics.linalg import weighted_grams
from formreg.numerics.linalg.block import BlockLayout, DesignBlock, IndicatorColumns


@pytest.mark.parametrize("dense_count", [0, 1, 3, 7])
def test_weighted_grams_equal_dense_products(dense_count, monkeypatch):
    monkeypatch.setattr(weighted_grams, "_PRODUCT_CELL_COUNT", 40)
    rng, row_count = np.random.default_rng(0), 50
    dense, codes = rng.normal(size=(dense_count, row_count)), rng.integers(0, 4, row_count)
    weights = rng.random((6, row_count))
    layout = BlockLayout(dense_count + 4, dense_count, (4,))
    block = DesignBlock(layout, slice(0, row_count), dense, [IndicatorColumns(codes, None)])
    columns = np.vstack([dense, codes == np.arange(4)[:, None]])
    expected = np.einsum("in,mn,jn->mij", columns, weights, columns)
    assert_allclose(weighted_grams.compute_weighted_grams(block, weights), expected, 1e-12)
