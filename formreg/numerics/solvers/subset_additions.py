"""Exhaustive search for the best one or two columns to add to a batch of least-squares fits."""

from collections.abc import Iterator

import numpy as np

from formreg.numerics.arrays import Array


def find_best_additions(
    gram: Array, included: Array, candidates: Array
) -> Iterator[tuple[float, int, list[int]]]:
    """Yield the best of m fits after adding zero, one and two of its `candidates`.

    `gram` is [X y]'[X y]. `included`, shape (m, k), and `candidates`, shape (m, c), hold column
    indices. Each item is the RSS, the fit's index, and the added positions in `candidates`.
    """
    remaining = np.column_stack([candidates, np.full(len(candidates), -1)])
    cross_products = gram[included[:, :, None], remaining[:, None]]
    coefficients = np.linalg.solve(gram[included[:, :, None], included[:, None]], cross_products)
    # The cross-products of the candidates and the response after regression on `included`.
    schur = gram[remaining[:, :, None], remaining[:, None]]
    schur -= cross_products.transpose(0, 2, 1) @ coefficients
    xtx, xty, rss = schur[:, :-1, :-1], schur[:, -1, :-1], schur[:, -1, -1]
    squares = np.einsum("nii->ni", xtx)
    rss_with_one = rss[:, None] - xty**2 / squares
    # Entry [i, j] of these belongs to candidate j after regression on candidate i.
    slopes = xtx / squares[:, :, None]
    partial_squares = squares[:, None] - slopes * xtx
    np.einsum("nii->ni", partial_squares)[:] = np.inf
    partial_xty = xty[:, None] - slopes * xty[:, :, None]
    rss_with_two = rss_with_one[:, :, None] - np.square(partial_xty) / partial_squares
    for values in (rss, rss_with_one, rss_with_two):
        fit_index, *added = map(int, np.unravel_index(values.argmin(), values.shape))
        yield float(values.min()), fit_index, added
