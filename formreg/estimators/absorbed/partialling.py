"""Removal of absorbed effects from a design and its targets, by passes of mergeable sums.

One pass gives the Gram matrix and each column's sums by level. The effects follow without the rows,
and so does the Gram matrix of the within columns. If that difference has lost digits, a second pass
factorizes the within columns themselves. If the effects nearly determine a combination of columns,
one more round of both passes refines the effects.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from formreg.design.absorbed import AbsorbedDesign
from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.sample import MergeFunction, Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed.weight_range import choose_solver_tolerance
from formreg.estimators.absorbed.within_columns import (
    ColumnSums,
    WithinColumns,
    WriterFactory,
    prepend_intercept,
)
from formreg.estimators.absorbed_effects import AbsorbedEffects, WithinRFactor
from formreg.estimators.r_factors import create_response_writer
from formreg.estimators.submodels import RowFilter
from formreg.numerics.absorption.identification import analyze_effects
from formreg.numerics.absorption.solver import DEFAULT_TOLERANCE, EffectSolver
from formreg.numerics.absorption.tables import LevelSums, LevelTables, invert_positive
from formreg.numerics.arrays import Array, compute_norms, invert_upper
from formreg.numerics.linalg.factorization import find_safe_squares
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import serial_blas

# The within Gram matrix is used up to this VIF, given the effects and the other columns. The error
# of the effects, about 1e-12, grows by that factor.
_MAX_GRAM_VIF = 1e3
# The effects are refined if a column keeps less than this fraction of its norm, given the effects
# and the columns before it.
_MIN_PIVOT_FRACTION = 1e-3


def project_columns(
    spec: DesignSpec,
    sample: Sample,
    design: AbsorbedDesign,
    create_writer: WriterFactory,
    target_count: int,
    extra_columns: Collection[str] = (),
    row_filter: RowFilter | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> tuple[WithinRFactor, Array, LevelTables]:
    """Return the R factor of the within columns of [X Y], their effects, and D'WD.

    The effects have shape (L, k), for the k columns after the intercept. `extra_columns` are the
    other data columns that `create_writer` and `row_filter` read. `tolerance` applies to the
    first solve, and not to the refinement that decides which columns are aliased.
    """

    def run_pass[Value](
        function: Callable[[ModelFrame], Value], merge: MergeFunction[Value]
    ) -> Value:
        return sample.map_reduce(
            lambda frame: function(row_filter(frame) if row_filter else frame), merge, extra_columns
        )

    shift = np.zeros(spec.column_count + target_count)
    if sample.is_in_memory:
        frame = sample.require_frame("")
        matrix = DesignMatrix(spec, frame, single_pass=True)
        shift = matrix.compute_leading_means(target_count, create_writer(frame))
    columns = WithinColumns(spec, design, create_writer, shift)
    sums, gram, tables = run_pass(columns.sum_frame, ColumnSums.merge_sums)
    assert tables is not None
    solver = EffectSolver(tables)
    if sample.frame_spec.weights is not None:
        tolerance = choose_solver_tolerance(
            solver, design, tolerance, lambda function: run_pass(function, max)
        )
    effects = solver.solve_effects(sums, tolerance)
    # Centring the effects leaves each column its mean, which a shift removes where it may.
    first_factor, total_weight = slice(design.level_counts[0]), gram[0, 0]
    means = gram[0, 1:] / total_weight
    effects[first_factor] -= means
    is_shiftable = np.append(spec.column_layout.shiftable_mask[1:], np.ones(target_count, bool))
    shift = shift + np.append(0.0, means * is_shiftable)
    if (factors := _factorize_within_gram(gram, sums, effects)) is not None:
        r, absorbed_norms = factors
        r[0, 1:] *= ~is_shiftable
        return WithinRFactor(r, shift, 1, absorbed_norms), effects, tables
    columns = replace(columns, shift=shift, effects=effects)
    r = run_pass(columns.factorize_frame, RFactor.merge_factor).r
    pivots = np.abs(r.diagonal()[1:])
    if len(pivots) < len(sums.norms) or (pivots < _MIN_PIVOT_FRACTION * sums.norms).any():
        corrections = solver.solve_effects(
            run_pass(columns.sum_frame, ColumnSums.merge_sums).level_sums
        )
        corrections[first_factor] -= tables.level_weights @ corrections / total_weight
        effects = effects + corrections
        r = run_pass(replace(columns, effects=effects).factorize_frame, RFactor.merge_factor).r
    absorbed_norms = _compute_absorbed_norms(sums, effects, means, tables)
    return WithinRFactor(r, shift, 1, absorbed_norms), effects, tables


def partial_out(
    spec: DesignSpec,
    sample: Sample,
    design: AbsorbedDesign,
    create_writer: WriterFactory = create_response_writer,
    extra_columns: Collection[str] = (),
    row_filter: RowFilter | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> tuple[WithinRFactor, AbsorbedEffects]:
    """Return the R factor of the within columns of [X y], and the effects that were removed.

    By default, y is the response less the offset, and the weights are the prior weights. See
    `project_columns` for `extra_columns` and `tolerance`.
    """
    r_factor, effects, tables = project_columns(
        spec, sample, design, create_writer, 1, extra_columns, row_filter, tolerance
    )
    column_effects, response_effects = prepend_intercept(effects[:, :-1]), effects[:, -1].copy()
    structure = analyze_effects(tables)
    return r_factor, AbsorbedEffects(design, column_effects, response_effects, structure, tables)


def factorize_within_rows(
    spec: DesignSpec,
    shift: Array,
    absorbed: AbsorbedEffects,
    row_filter: RowFilter,
    frame: ModelFrame,
) -> RFactor:
    """Return the R factor of the filtered [X y], less `shift` and other rows' effects."""
    effects = np.column_stack([absorbed.column_effects[:, 1:], absorbed.response_effects])
    columns = WithinColumns(spec, absorbed.design, create_response_writer, shift, effects)
    return columns.factorize_frame(row_filter(frame))


def _factorize_within_gram(
    gram: Array, sums: LevelSums, effects: Array
) -> tuple[Array, Array] | None:
    """Return the R factor of the columns less the centred `effects`, and the norms of those.

    Return None if they do not follow accurately from the `gram` and the `sums` of the columns.
    """
    if not find_safe_squares(gram.diagonal()).all():
        return None
    with serial_blas:
        # The centred effects are orthogonal to the constant, so they leave its row unchanged.
        absorbed_gram = np.zeros_like(gram)
        absorbed_gram[1:, 1:] = sums.sums.T @ effects
        r, status = lapack.dpotrf(gram - (absorbed_gram + absorbed_gram.T) / 2)
        if status:
            return None
        vifs = np.square(compute_norms(invert_upper(r[1:, 1:]), axis=1) * sums.norms)
    return (r, np.sqrt(np.abs(absorbed_gram.diagonal()))) if vifs.max() < _MAX_GRAM_VIF else None


def _compute_absorbed_norms(
    sums: LevelSums, effects: Array, means: Array, tables: LevelTables
) -> Array:
    """Return a zero, then the weighted norms of D @ `effects`, which are centred."""
    scales = invert_positive(sums.norms)
    centered_sums = sums.sums - np.outer(tables.level_weights, means)
    shares = np.einsum("ij,ij->j", effects * scales, centered_sums) * scales
    return np.append(0.0, sums.norms * np.sqrt(np.abs(shares)))
