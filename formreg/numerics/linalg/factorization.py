"""The R factor of a block matrix [X Y], by the fastest method that is accurate enough.

Cholesky factorisation of the Gram matrix is fastest, but it silently loses about log10(VIF) digits
of each column, the response included, so the VIFs are checked. Ill-conditioned columns are
regressed on the well-conditioned ones, and their residuals, recomputed from the rows, go through
Householder QR. That is block Gram-Schmidt with reorthogonalisation. Its cost grows with the number
of ill-conditioned columns, not with the number of dummies. Small problems use Householder QR only.

Rank is not decided here, so the factors of any partition of the rows can be merged.
"""

from collections.abc import Iterable

import numpy as np
from scipy.linalg import lapack

from formreg.numerics.arrays import (
    Array,
    compute_norms,
    compute_r_factor,
    invert_upper,
    solve_upper,
)
from formreg.numerics.linalg.block import BlockLayout, BlockMatrix
from formreg.parallel import (
    UNTHREADED_CELL_COUNT,
    limit_blas_threads,
    map_partitions,
    serial_blas,
    split_rows,
)
lazy from formreg.numerics.linalg.gram import compute_gram_matrix

_MAX_VIF = 1e4
# Householder QR of all rows is faster up to this value of row_count * column_count**2.
_SMALL_FLOPS = 1e6
# Sums of squares outside this range have lost digits to underflow, or will overflow.
_MIN_SAFE_SQUARE, _MAX_SAFE_SQUARE = 1e-250, 1e250
# A column in extreme units starts from zero coefficients, and needs the third pass.
_MAX_ORTHOGONALIZATION_PASSES = 3
# A correction is negligible below these fractions of the residual, where it changes R only in
# second order, and of the projection, where it is within the rounding error of the data.
_RESIDUAL_TOLERANCE, _PROJECTION_TOLERANCE = 1e-8, 4e-16


def is_small_problem(row_count: int, column_count: int) -> bool:
    """Return whether a matrix of this shape is factorised by one Householder QR."""
    return row_count * column_count**2 <= _SMALL_FLOPS or row_count <= column_count


def find_safe_squares(squares: Array) -> Array:
    """Return a mask of the sums of `squares` that are far from underflow and from overflow."""
    return np.asarray((squares > _MIN_SAFE_SQUARE) & (squares < _MAX_SAFE_SQUARE))


def factorize_block_matrix(matrix: BlockMatrix) -> Array:
    """Return an upper triangular R with R'R = [X Y]'[X Y] and at most `matrix.row_count` rows."""
    column_count = matrix.layout.column_count + matrix.target_count
    if is_small_problem(matrix.row_count, column_count):
        return _factorize_by_householder(matrix)
    gram = compute_gram_matrix(matrix)
    with limit_blas_threads(column_count):
        squares = gram.diagonal()
        is_safe = find_safe_squares(squares)
        nonempty = np.flatnonzero(~_find_empty_dummies(matrix.layout, squares))
        if (
            is_safe.any()
            and is_safe[nonempty].all()
            and (factor := _factorize_by_cholesky(gram, nonempty)) is not None
        ):
            return factor
        well_conditioned, factor = _select_well_conditioned_columns(gram, np.flatnonzero(is_safe))
        ill_conditioned = np.setdiff1d(nonempty, well_conditioned)
        stacked = np.zeros((len(well_conditioned) + len(ill_conditioned), column_count), order="F")
        stacked[: len(well_conditioned), well_conditioned] = factor
        if ill_conditioned.size:
            cross_products = np.where(
                is_safe[ill_conditioned], gram[np.ix_(well_conditioned, ill_conditioned)], 0.0
            )
            stacked[:, ill_conditioned] = _orthogonalize_columns(
                matrix, well_conditioned, ill_conditioned, factor, cross_products
            )
        return compute_r_factor(stacked)


def _factorize_by_householder(matrix: BlockMatrix) -> Array:
    """Return the R factor of `matrix`, read as one dense block."""
    block = matrix.read_block(slice(0, matrix.row_count))
    columns = block.buffer
    if block.indicators:
        columns = np.concatenate([block.get_dense_columns(), block.target_columns])
    if columns.size <= UNTHREADED_CELL_COUNT:
        return compute_r_factor(columns.T)
    with serial_blas:
        return compute_r_factor(columns.T)


def _factorize_by_cholesky(gram: Array, nonempty: Array) -> Array | None:
    """Return the Cholesky factor of the `nonempty` columns of `gram`, with zeros in the others.

    Return None if the factorisation fails or a VIF exceeds `_MAX_VIF`.
    """
    is_complete = len(nonempty) == len(gram)
    factor: Array
    factor, status = lapack.dpotrf(gram if is_complete else gram[np.ix_(nonempty, nonempty)])
    if status:
        return None
    vifs = compute_norms(invert_upper(factor), axis=1) ** 2 * gram.diagonal()[nonempty]
    if vifs.max() > _MAX_VIF:
        return None
    if is_complete:
        return factor
    padded = np.zeros((len(nonempty), len(gram)), order="F")
    padded[:, nonempty] = factor
    return padded


def _find_empty_dummies(layout: BlockLayout, squares: Array) -> Array:
    """Return a mask of the indicator-coded columns whose sum of squares in `squares` is zero.

    Dense columns are excluded, because their zero may be underflow.
    """
    is_coded = np.zeros(len(squares), dtype=bool)
    if layout.coding is not None:
        is_coded[layout.coding.indices[layout.dense_count :]] = True
    return np.asarray(is_coded & (squares == 0))


def _select_well_conditioned_columns(gram: Array, candidates: Array) -> tuple[Array, Array]:
    """Return the `candidates` whose VIFs among themselves are small, and their Cholesky factor.

    The columns are in the order of a pivoted Cholesky factorisation of `gram`.
    """
    if candidates.size == 0:
        return candidates, np.zeros((0, 0))
    norms = np.sqrt(gram.diagonal()[candidates])
    normalized = gram[np.ix_(candidates, candidates)] / np.outer(norms, norms)
    pivoted, pivots, rank, _ = lapack.dpstrf(normalized, tol=2 / _MAX_VIF)
    # Row i of the inverse, up to column j, gives column i's VIF among the first j pivots.
    max_vifs = np.cumsum(invert_upper(np.triu(pivoted[:rank, :rank])) ** 2, axis=1).max(axis=0)
    count = int(np.searchsorted(max_vifs, _MAX_VIF))
    selected = pivots[:count] - 1
    return candidates[selected], np.triu(pivoted[:count, :count]) * norms[selected]


def _orthogonalize_columns(
    matrix: BlockMatrix,
    well_conditioned: Array,
    ill_conditioned: Array,
    factor: Array,
    cross_products: Array,
) -> Array:
    """Return the `ill_conditioned` columns of the R in which `well_conditioned` come first.

    `factor`, shape (w, w), is the Cholesky factor of the well-conditioned columns, and
    `cross_products`, shape (w, k), their products with the others. The result has shape (w + k, k).
    """
    column_count = matrix.layout.column_count + matrix.target_count
    combinations = np.zeros((column_count, len(ill_conditioned)))
    combinations[ill_conditioned, np.arange(len(ill_conditioned))] = 1.0
    projections = solve_upper(factor, cross_products, transposed=True)
    for _ in range(_MAX_ORTHOGONALIZATION_PASSES):
        combinations[well_conditioned] = -solve_upper(factor, projections)
        products, residual_r = _factorize_residuals(matrix, combinations)
        correction = solve_upper(factor, products[well_conditioned], transposed=True)
        projections = projections + correction
        tolerance = np.maximum(
            _RESIDUAL_TOLERANCE * np.abs(residual_r.diagonal()),
            _PROJECTION_TOLERANCE * compute_norms(projections),
        )
        if (compute_norms(correction) <= tolerance).all():
            break
    return np.concatenate([projections, residual_r])


def _factorize_residuals(matrix: BlockMatrix, combinations: Array) -> tuple[Array, Array]:
    """Return [X Y]'U and the R factor of U, for U = [X Y] @ `combinations`, in one data pass."""
    layout, count = matrix.layout, combinations.shape[1]
    design_coefficients = layout.expand_coefficients(combinations[: layout.column_count])
    target_coefficients = combinations[layout.column_count :]
    expanded_count = len(design_coefficients)

    def accumulate_residuals(row_slices: Iterable[slice]) -> tuple[Array, Array]:
        products = np.zeros((expanded_count + len(target_coefficients), count))
        r = np.zeros((count, count))
        for block in map(matrix.read_block, row_slices):
            targets = block.target_columns
            residuals = block.multiply_coefficients(design_coefficients)
            residuals += np.dot(target_coefficients.T, targets)
            with np.errstate(over="ignore", invalid="ignore"):
                products += np.concatenate(
                    [block.multiply_transposed(residuals), np.dot(targets, residuals.T)]
                )
            r = compute_r_factor(np.concatenate([r, compute_r_factor(residuals.T)]))
        return products, r

    block_size = layout.get_block_row_count(matrix.target_count + count)
    partitions = map_partitions(accumulate_residuals, split_rows(matrix.row_count, block_size))
    subtotals, factors = zip(*partitions, strict=True)
    with np.errstate(over="ignore", invalid="ignore"):
        total = np.sum(subtotals, axis=0)
    products = np.concatenate(
        [layout.collapse_sums(total[:expanded_count]), total[expanded_count:]]
    )
    return products, compute_r_factor(np.concatenate(factors))
