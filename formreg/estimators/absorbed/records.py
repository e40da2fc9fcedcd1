"""The saved form of absorbed effects."""

from dataclasses import replace

import numpy as np

from formreg.design.absorbed import AbsorbedDesign
from formreg.design.spec import DesignSpec
from formreg.estimators.absorbed_effects import AbsorbedEffects, WithinRFactor
from formreg.estimators.protocols import ScoreRows, SupportsScores, SupportsWald
from formreg.numerics.absorption.identification import EffectStructure
from formreg.numerics.absorption.tables import LevelTables
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.serialization import schema
lazy from formreg.design.records import deserialize_group_levels, serialize_group_levels
lazy from formreg.serialization.values import decode_array, encode_value


class AbsorbedRecord(schema.Record):
    """The levels of each factor, and the fields of `AbsorbedEffects`, with a row for each column.

    `absorbed_norms` belongs to the saved R factor.
    """

    factors: list[schema.Grouping]
    column_effects: schema.Matrix
    response_effects: schema.Vector
    absorbed_norms: schema.Vector
    rank: int
    is_rank_exact: bool
    null_vectors: schema.Matrix


def serialize_absorbed(result: SupportsWald) -> AbsorbedRecord:
    """Return the record of the absorbed effects of `result`."""
    absorbed, r_factor = result.absorbed, result.solution.r_factor
    assert absorbed is not None and isinstance(r_factor, WithinRFactor)
    return AbsorbedRecord(
        factors=list(map(serialize_group_levels, absorbed.design.levels)),
        column_effects=encode_value(absorbed.normalize_effects(absorbed.column_effects).T),
        response_effects=encode_value(absorbed.normalize_effects(absorbed.response_effects)),
        absorbed_norms=encode_value(r_factor.absorbed_norms),
        rank=absorbed.structure.rank,
        is_rank_exact=absorbed.structure.is_rank_exact,
        null_vectors=encode_value(absorbed.structure.null_vectors.T),
    )


def deserialize_absorbed(
    record: AbsorbedRecord, spec: DesignSpec, solution: LeastSquaresSolution
) -> tuple[LeastSquaresSolution, AbsorbedEffects]:
    """Return the saved `solution` with its absorbed norms, and the effects in `record`."""
    pairs = zip(record.factors, spec.formula.absorbed_terms, strict=True)
    design = AbsorbedDesign(tuple(deserialize_group_levels(*pair) for pair in pairs))
    level_count = sum(design.level_counts)
    null_vectors = decode_array(record.null_vectors).reshape(len(record.null_vectors), level_count)
    absorbed = AbsorbedEffects(
        design,
        decode_array(record.column_effects).reshape(spec.column_count, level_count).T.copy(),
        decode_array(record.response_effects).reshape(level_count),
        EffectStructure(design.level_counts, record.rank, record.is_rank_exact, null_vectors.T),
        None,
    )
    saved = solution.r_factor
    norms = decode_array(record.absorbed_norms)
    r_factor = WithinRFactor(saved.r, saved.shift, saved.constant_count, norms)
    return LeastSquaresSolution(r_factor, solution.resolution), absorbed


def restore_level_tables[Result: SupportsScores](result: Result) -> Result:
    """Return `result` with the tables of any absorbed effects, which a saved model lacks."""
    if result.absorbed is None:
        return result
    tables = result.map_reduce(_tabulate_rows, LevelTables.merge_tables)
    return replace(result, absorbed=replace(result.absorbed, tables=tables))


def _tabulate_rows(rows: ScoreRows) -> LevelTables:
    """Return D'WD for `rows`, with their working weights."""
    assert rows.indicators is not None
    parts = rows.matrix.map_blocks(lambda block: rows.compute_working_values(block)[1])
    weights = [part for part in parts if part is not None]
    return rows.indicators.tabulate(np.concatenate(weights) if weights else None)
