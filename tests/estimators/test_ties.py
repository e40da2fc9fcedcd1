"""Exact ties are resolved independently of rounding error and of the row order."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr


def make_data_with_duplicate_column(seed):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"a": rng.integers(0, 5, 40) * 1.0, "b": rng.normal(size=40)})
    return d.assign(y=d.a + d.b + rng.normal(size=40), c=-2.54 * d.a, k=rng.poisson(1 + d.a))


SEARCHES = {
    "lasso": lambda d: fr.lasso("y ~ a + b + c", d, penalty=0.1),
    "tuned lasso": lambda d: fr.lasso("y ~ a + b + c", d),
    "poisson lasso": lambda d: fr.lasso("k ~ a + b + c", d, penalty=0.1, family="poisson"),
    "aic": lambda d: fr.lm("y ~ a + b + c", d).step("forward"),
    "p": lambda d: fr.lm("y ~ a + b + c", d).step("forward", "p"),
    "cv": lambda d: fr.lm("y ~ a + b + c", d).step("forward", "cv"),
    "poisson aic": lambda d: fr.glm("k ~ a + b + c", d, "poisson").step("forward"),
    "best subsets": lambda d: fr.lm("y ~ a + b + c", d).best_subsets().best("bic"),
}


@pytest.mark.parametrize("search", SEARCHES)
def test_selection_prefers_first_of_duplicate_columns(search):
    for seed in range(20):
        assert SEARCHES[search](make_data_with_duplicate_column(seed)).coef.get("c", 0) == 0


@pytest.mark.filterwarnings("ignore:.*perfect")
@pytest.mark.parametrize("criterion", ["aic", "cp", "cv", "p", "adj_r2"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_step_on_perfect_fit_drops_terms_with_zero_coefficients(criterion, direction):
    d = pd.DataFrame(list(itertools.product([-1.0, 1], repeat=5)), columns=list("abcde"))
    for seed in range(8):
        model = fr.lm("I(1 + 2 * a + b) ~ c + a + d + b + e", d.sample(frac=1, random_state=seed))
        assert sorted(model.step(direction, criterion).terms) == ["a", "b"]


def test_pcr_weights_equal_variance_components_equally():
    d = pd.DataFrame(list(itertools.product([-1.0, 1], repeat=3)) * 2, columns=list("abc"))
    d["y"] = 3 * d.a + d.b + np.arange(16) % 3 / 10
    ols_coefficients = fr.lm("y ~ a + b + c", d).coef[1:]
    for component_count in range(4):
        assert_allclose(
            fr.pcr("y ~ a + b + c", d, component_count).coef[1:],
            ols_coefficients * component_count / 3,
            atol=1e-12,
        )


@pytest.mark.parametrize(
    "x",
    [pd.date_range("2024-01-01", periods=8, freq="min"), 51.5 + 1e-5 * np.arange(8), np.arange(8)],
    ids=["minutes", "latitudes", "integers"],
)
def test_knn_averages_equidistant_neighbors(x):
    d = pd.DataFrame({"x": x, "y": [0, 10, 0, 30, 0, 50, 0, 70.0]})
    assert_allclose(fr.knn("y ~ x", d, 2).fitted, [5, 5, 10, 15, 20, 25, 30, 35])


def test_knn_ties_are_unaffected_by_outlier():
    d = {"x": [*range(8), 999_999_999], "y": [0, 10, 0, 30, 0, 50, 0, 70, 0]}
    assert_allclose(fr.knn("y ~ x", d, 2).fitted[:8], [5, 5, 10, 15, 20, 25, 30, 35])


def test_knn_distant_query_selects_extreme_row():
    model = fr.knn("y ~ x", {"x": range(10), "y": range(10)}, 1)
    assert model.predict({"x": [1e10, 1e200, -1e200]}).tolist() == [9, 9, 0]


def make_grid_data(row_count, column_count, level_count):
    rng = np.random.default_rng(1)
    grid = rng.integers(0, level_count, (row_count, column_count))
    table = pd.DataFrame(grid, dtype=float).add_prefix("x")
    return grid, table.assign(y=rng.normal(size=row_count), w=rng.uniform(1, 3, row_count))


@pytest.mark.parametrize("k", [1, 7, 300])
@pytest.mark.parametrize(
    ("row_count", "column_count", "level_count"),
    [(300, 1, 3), (400, 2, 9), (400, 3, 40), (30_000, 16, 2)],
)
def test_knn_gives_fractional_weights_to_rows_tied_at_kth_distance(
    row_count, column_count, level_count, k
):
    grid, d = make_grid_data(row_count, column_count, level_count)
    expected = []
    for point in grid[:40] + 0.5 * (np.arange(40) % 2)[:, None]:
        squared_distances = np.square(grid - point).sum(axis=1)
        is_nearer, is_tied = (
            squared_distances < np.sort(squared_distances)[k - 1],
            squared_distances == np.sort(squared_distances)[k - 1],
        )
        fractions = is_nearer + is_tied * (k - is_nearer.sum()) / is_tied.sum()
        expected.append(np.average(d.y, weights=fractions * d.w))
    model = fr.knn("y ~ . - w", d, k=k, weights="w", standardize=False)
    assert_allclose(model.predict(d[:40].add(0.5 * (np.arange(40) % 2), axis=0)), expected)


@pytest.mark.parametrize("column_count", [2, 6], ids=["tree", "brute force"])
def test_knn_ties_are_invariant_to_sorting_rescaling_and_saving(column_count, tmp_path):
    d = make_grid_data(300, column_count, 7)[1].assign(w=np.arange(300) % 5)
    transformed = d.assign(x0=0.1 * d.x0 + 3).sort_values("y")
    model, transformed_model = (fr.knn("y ~ . - w", table, folds="w") for table in (d, transformed))
    assert_allclose(transformed_model.cv["error"], model.cv["error"])
    assert_allclose(transformed_model.fitted.sort_index(), model.fitted)
    model.save(tmp_path / "model.json")
    assert_allclose(fr.load(tmp_path / "model.json", d).fitted, model.fitted)


def test_knn_tie_tolerance_ignores_large_column_with_equal_values():
    x = np.random.default_rng(0).uniform(size=2000)
    d = pd.DataFrame({"t": np.repeat([1.7e12, 1.8e12], 1000), "x": x, "y": 10 * x})
    assert fr.knn("y ~ t + x", d, 3, standardize=False).residuals.std() < 0.01


def test_step_keeps_term_with_tiny_adjusted_r2_increase(d):
    d = d.assign(y=1e7 * d.x + d.z + d.y / 100)
    assert fr.lm("y ~ x + z", d).step(criterion="adj_r2").terms == ["x", "z"]


def test_column_varying_only_by_rounding_error_is_constant():
    d = {"x": np.arange(6.0), "y": np.arange(6.0), "c": [0.3, 0.1 + 0.2] * 3}
    assert_allclose(fr.knn("y ~ x + c", d, 3).fitted, fr.knn("y ~ x", d, 3).fitted)
    for column in d["c"], [0.1] * 7:
        with pytest.raises(fr.DataError, match="a constant cannot be scaled"):
            fr.model_matrix("~ scale(c)", {"c": column})
