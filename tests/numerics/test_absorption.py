"""The solver for absorbed effects, against dense least squares on indicator columns."""

from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import formreg as fr
from formreg.numerics.absorption import coupling, identification, leverage, solver
from formreg.numerics.absorption.identification import analyze_effects, normalize_effects
from formreg.numerics.absorption.indicators import LevelIndicators
from formreg.numerics.absorption.leverage import build_effect_variances
from formreg.numerics.absorption.singletons import find_singleton_levels
from formreg.numerics.absorption.solver import EffectSolver, demean_columns
from formreg.numerics.absorption.tables import LevelSums, LevelTables, split_levels


def build_indicators(*codes):
    return LevelIndicators(codes, tuple(int(factor.max()) + 1 for factor in codes))


def build_dense(indicators):
    return indicators.expand_effects(np.eye(sum(indicators.level_counts)))


def draw_panel(seed):
    """Return one to four factors, which may be disconnected, nested or have unused levels."""
    rng = np.random.default_rng(seed)
    row_count = rng.integers(3, 90)
    blocks = rng.integers(rng.integers(1, 4), size=row_count)
    codes = []
    for _ in range(1 + seed % 4):
        level_count = rng.integers(1, 14)
        factor = rng.integers(level_count, size=row_count)
        variants = [factor, factor + level_count * blocks]
        if codes:
            variants += [codes[0] // 2, codes[0] + codes[-1]]
        codes.append(variants[rng.integers(len(variants))])
    weights = rng.lognormal(size=row_count) * (rng.random(row_count) > 0.1) if seed % 3 else None
    return build_indicators(*codes), weights, rng


def draw_graph(shape, rng, firm_count=1500):
    """Return the codes of workers and firms for a poorly or well connected labour market."""
    workers = np.arange(3 * firm_count).repeat(4)
    if shape == "random":
        return workers, rng.integers(firm_count, size=len(workers))
    if shape == "movers":
        firms = rng.integers(firm_count, size=len(workers))
        return workers, np.where(rng.random(len(workers)) < 0.1, firms, workers % firm_count)
    if shape == "band":
        workers = np.arange(firm_count + 1).repeat(60)
        return workers, (workers + rng.integers(80, size=len(workers))) % firm_count
    firms = workers // 3 + np.tile([0, 0, 1, 1], 3 * firm_count)
    return workers, firms % firm_count if shape == "ring" else firms


@pytest.mark.parametrize("seed", range(120))
def test_residuals_rank_and_leverages_equal_dense_least_squares(seed):
    indicators, weights, rng = draw_panel(seed)
    tables, dense = indicators.tabulate(weights), build_dense(indicators)
    roots = np.ones(len(dense)) if weights is None else np.sqrt(weights)
    is_used = roots > 0
    columns = rng.normal(size=(len(dense), 3))
    pseudoinverse = np.linalg.pinv(dense * roots[:, None], rcond=1e-10)
    expected = columns - dense @ pseudoinverse @ (columns * roots[:, None])
    effects = demean_columns(indicators, EffectSolver(tables), columns, weights)
    assert_allclose(columns[is_used], expected[is_used], atol=1e-10)
    normalized = normalize_effects(tables, effects)
    assert_allclose((dense @ normalized)[is_used], (dense @ effects)[is_used], atol=1e-10)

    structure = analyze_effects(tables)
    assert structure.is_rank_exact
    assert structure.rank == np.linalg.matrix_rank(dense[is_used])
    new_codes = tuple(rng.integers(count, size=40) for count in indicators.level_counts)
    for rows in indicators, LevelIndicators(new_codes, indicators.level_counts):
        new_dense = build_dense(rows)
        projected = new_dense @ pseudoinverse @ (dense * roots[:, None])
        is_estimable = np.abs(projected - new_dense).max(axis=1) < 1e-8
        assert_array_equal(structure.is_estimable(rows), is_estimable)
        variances = build_effect_variances(tables, structure.rank).evaluate_rows(rows)
        expected_variances = ((new_dense @ pseudoinverse) ** 2).sum(axis=1)
        assert_allclose(variances[is_estimable], expected_variances[is_estimable], rtol=1e-8)


@pytest.mark.parametrize("seed", range(24))
def test_singletons_equal_repeated_removal_of_rows(seed):
    indicators, weights, _ = draw_panel(seed)
    is_used = np.ones(indicators.row_count, dtype=bool) if weights is None else weights > 0
    is_kept = is_used.copy()
    for _ in range(indicators.row_count):
        is_kept &= ~indicators.find_rows(indicators.sum_by_level(is_kept * 1.0) == 1)
    singletons = find_singleton_levels(indicators.tabulate(weights))
    assert singletons.row_count == is_used.sum() - is_kept.sum()
    assert_array_equal(is_used & ~indicators.find_rows(singletons.is_removed), is_kept)


@pytest.mark.parametrize("seed", range(12))
def test_merged_chunks_equal_one_pass(seed):
    indicators, weights, rng = draw_panel(seed)
    columns = rng.normal(size=(indicators.row_count, 2))
    tables, sums = [], []
    for rows in slice(0, 0), slice(0, 2), slice(2, None):
        chunk, chunk_weights = (
            indicators.select_rows(rows),
            None if weights is None else weights[rows],
        )
        tables.append(chunk.tabulate(chunk_weights))
        sums.append(chunk.sum_columns(columns[rows], chunk_weights))
    merged = reduce(LevelTables.merge_tables, tables)
    effects = EffectSolver(merged).solve_effects(reduce(LevelSums.merge_sums, sums))
    whole = indicators.tabulate(weights)
    expected = EffectSolver(whole).solve_effects(indicators.sum_columns(columns, weights))
    assert_allclose(whole.multiply_gram(effects), whole.multiply_gram(expected), atol=1e-10)
    assert analyze_effects(merged).rank == analyze_effects(whole).rank


@pytest.mark.parametrize("has_third_factor", [False, True])
@pytest.mark.parametrize("log_weight_sd", [0, 4])
@pytest.mark.parametrize("shape", ["random", "movers", "ring", "chain", "band"])
def test_large_graphs_recover_known_residuals(shape, log_weight_sd, has_third_factor):
    rng = np.random.default_rng(1)
    codes = draw_graph(shape, rng)
    if has_third_factor:
        codes += (rng.integers(5, size=len(codes[0])),)
    # Each row occurs twice with opposite residuals, which are thus orthogonal to every level.
    indicators = build_indicators(*(np.tile(factor, 2) for factor in codes))
    weights = np.tile(rng.lognormal(sigma=log_weight_sd, size=len(codes[0])), 2)
    noise = rng.normal(size=len(codes[0]))
    expected = np.outer(np.concatenate([noise, -noise]), [1.0, 1.0, 0.0])
    effects = rng.normal(size=(sum(indicators.level_counts), 3)) * [1.0, 1e4, 1.0]
    columns = expected + indicators.expand_effects(effects)
    demean_columns(indicators, EffectSolver(indicators.tabulate(weights)), columns, weights)
    errors = np.sqrt(weights @ (columns - expected) ** 2 / weights.sum())
    assert (errors < [1e-10, 1e-9, 1e-14]).all()


def test_threaded_products_equal_serial_ones(monkeypatch):
    rng = np.random.default_rng(2)
    workers, firms = draw_graph("random", rng)
    indicators = build_indicators(workers, firms, rng.integers(5, size=len(workers)))
    sums, tables = indicators.sum_columns(rng.normal(size=(len(workers), 2))), indicators.tabulate()
    expected = EffectSolver(tables).solve_effects(sums)
    monkeypatch.setattr(coupling, "_MIN_PARTITION_ENTRY_COUNT", 100)
    monkeypatch.setattr(coupling, "get_worker_count", lambda: 3)
    assert_allclose(EffectSolver(tables).solve_effects(sums), expected, atol=1e-10)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_solution_is_equivariant_to_extreme_units(scale):
    indicators, _, rng = draw_panel(9)
    columns = rng.normal(size=(indicators.row_count, 1)) * [1.0, scale]
    demean_columns(indicators, EffectSolver(indicators.tabulate()), columns)
    assert_allclose(columns[:, 1] / scale, columns[:, 0], atol=1e-12)


def test_rank_of_three_way_gravity_model_is_exact():
    countries, years = 40, 20
    exporter, importer, year = np.indices((countries, countries, years)).reshape(3, -1)
    indicators = build_indicators(
        exporter * years + year, importer * years + year, exporter * countries + importer
    )
    structure = analyze_effects(indicators.tabulate())
    assert structure.is_rank_exact
    assert structure.rank == len(year) - (countries - 1) ** 2 * (years - 1)


def test_rank_is_an_upper_bound_if_probing_is_too_costly(monkeypatch):
    age, period = np.indices((9, 7)).reshape(2, -1)
    tables = build_indicators(age, period, period - age + 8, age + period).tabulate()
    exact = analyze_effects(tables)
    monkeypatch.setattr(identification, "_MAX_PROBE_WORK", 0)
    bound = analyze_effects(tables)
    assert exact.is_rank_exact
    assert not bound.is_rank_exact
    assert bound.rank > exact.rank


def test_normalization_sets_first_level_of_each_component_to_zero():
    indicators = build_indicators(np.array([0, 0, 1, 1, 2, 2]), np.array([0, 1, 1, 0, 2, 3]))
    normalized = normalize_effects(indicators.tabulate(), np.arange(7.0))
    first, second = split_levels(normalized, indicators.level_counts)
    assert_array_equal(first, [3, 4, 7])
    assert_array_equal(second, [0, 1, 0, 1])


def test_leverages_are_refused_above_the_size_limit(monkeypatch):
    monkeypatch.setattr(leverage, "_MAX_ORDER", 100)
    tables = build_indicators(*draw_graph("ring", None)).tabulate()
    assert build_effect_variances(tables, analyze_effects(tables).rank) is None


def test_unconverged_iteration_raises(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 3)
    rng = np.random.default_rng(0)
    indicators = build_indicators(*draw_graph("ring", rng))
    columns = rng.normal(size=(indicators.row_count, 1))
    with pytest.raises(fr.FitError, match="did not converge"):
        demean_columns(indicators, EffectSolver(indicators.tabulate()), columns)
