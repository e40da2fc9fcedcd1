"""Robust covariances against the same formulas in 80-digit decimal arithmetic."""

import decimal
import hashlib
import json
import pickle
from decimal import Decimal
from itertools import combinations

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr

COVARIANCE_OPTIONS = [
    *({"vcov": kind} for kind in ("HC0", "HC1", "HC2", "HC3")),
    {"vcov": "HAC", "lags": 3},
    {"cluster": ["firm"]},
    {"cluster": ["firm", "year"]},
]
parametrize_options = pytest.mark.parametrize("options", COVARIANCE_OPTIONS, ids=str)
to_decimal = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])


@pytest.fixture(autouse=True)
def high_precision():
    with decimal.localcontext(prec=80):
        yield


def invert_matrix(matrix):
    size = len(matrix)
    augmented = np.hstack([matrix, to_decimal(np.eye(size))])
    for index in range(size):
        pivot_row = augmented[index] / augmented[index, index]
        augmented = augmented - np.outer(augmented[:, index], pivot_row)
        augmented[index] = pivot_row
    return augmented[:, size:]


def clip_eigenvalues(matrix):
    """Set the negative eigenvalues to zero, by Jacobi's method."""
    identity = to_decimal(np.eye(len(matrix)))
    vectors = identity
    for _ in range(12):
        for i, j in combinations(range(len(matrix)), 2):
            if abs(matrix[i, j]) < 1e-200:
                continue
            ratio = (matrix[j, j] - matrix[i, i]) / (2 * matrix[i, j])
            tangent = (1 / (abs(ratio) + (1 + ratio**2).sqrt())).copy_sign(ratio)
            cosine = 1 / (1 + tangent**2).sqrt()
            rotation = identity.copy()
            rotation[i, i] = rotation[j, j] = cosine
            rotation[i, j], rotation[j, i] = tangent * cosine, -tangent * cosine
            matrix, vectors = rotation.T @ matrix @ rotation, vectors @ rotation
            matrix[i, j] = matrix[j, i] = Decimal(0)
    return (vectors * [max(value, 0) for value in matrix.diagonal()]) @ vectors.T


def compute_reference(formula, data, vcov="HC1", lags=None, cluster=()):
    """Return the least-squares coefficients and their robust covariance."""
    x, y = to_decimal(np.asarray(fr.model_matrix(formula, data))), to_decimal(data["y"].to_numpy())
    (n, p), bread = x.shape, invert_matrix(x.T @ x)
    coefficients = bread @ (x.T @ y)
    scores = x * (y - x @ coefficients)[:, None]
    if cluster:
        meat = 0
        for keys in [*combinations(cluster, 1), *combinations(cluster, 2)]:
            groups = data.groupby(list(keys)).indices.values()
            sums = np.array([scores[rows].sum(axis=0) for rows in groups])
            weight = Decimal(len(sums)) / (len(sums) - 1) * (n - 1) / (n - p)
            meat = meat + (-1) ** (len(keys) + 1) * weight * (sums.T @ sums)
    elif vcov == "HAC":
        meat = scores.T @ scores
        for lag in range(1, lags + 1):
            products = scores[lag:].T @ scores[:-lag]
            meat = meat + (1 - Decimal(lag) / (lags + 1)) * (products + products.T)
    else:
        one_minus_leverage = 1 - ((x @ bread) * x).sum(axis=1)
        divisor = one_minus_leverage ** {"HC2": 1, "HC3": 2}.get(vcov, 0)
        meat = (scores.T / divisor) @ scores * (Decimal(n) / (n - p) if vcov == "HC1" else 1)
    covariance = bread @ meat @ bread
    return coefficients, clip_eigenvalues(covariance) if len(cluster) == 2 else covariance


def compute_standard_errors(covariance, functions=None):
    if functions is not None:
        covariance = to_decimal(functions) @ covariance @ to_decimal(functions).T
    return np.sqrt(covariance.diagonal().astype(float))


def compute_f_statistic(coefficients, covariance, columns):
    inverse = invert_matrix(covariance[np.ix_(columns, columns)])
    return float(coefficients[columns] @ inverse @ coefficients[columns]) / len(columns)


def simulate_panel(seed=0, noise_scale=1.0, noisy_level="c", row_count=90):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "g": rng.permutation(np.array(list("abc"))[np.arange(row_count) % 3]),
            "firm": rng.integers(0, 9, row_count),
            "year": rng.integers(0, 8, row_count),
            "x": rng.normal(size=row_count),
            "z": rng.normal(size=row_count),
        }
    )
    data["y"] = rng.normal(size=row_count) * np.where(data.g == noisy_level, noise_scale, 1.0)
    return data


def simulate_indefinite_panel():
    data = simulate_panel(3)
    return data.assign(firm=data.firm % 5, year=data.year % 5)


@parametrize_options
@pytest.mark.parametrize("noise_scale", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("noisy_level", ["a", "c"])
def test_inference_is_accurate_with_high_variance_group(options, noise_scale, noisy_level):
    data = simulate_panel(1, noise_scale, noisy_level)
    coefficients, covariance = compute_reference("y ~ g", data, **options)
    model = fr.lm("y ~ g", data, **options)
    cells = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]])
    mean_errors = compute_standard_errors(covariance, cells)
    assert_allclose(model.se, compute_standard_errors(covariance), rtol=1e-5)
    assert_allclose(np.diag(model.vcov), covariance.diagonal().astype(float), rtol=1e-5)
    assert_allclose(model.means("g")["se"], mean_errors, rtol=1e-5)
    assert_allclose(model.predict({"g": list("abc")}, se=True)["se"], mean_errors, rtol=1e-5)
    differences = cells[[0, 0, 1]] - cells[[1, 2, 2]]
    assert_allclose(
        model.pairwise("g")["se"], compute_standard_errors(covariance, differences), rtol=1e-5
    )
    statistics = [
        model.f_test.statistic,
        model.test(["g[T.b] = 0", "g[T.c] = 0"]).statistic,
        model.drop1()["statistic"]["g"],
        *(model.anova(type=kind)["statistic"]["g"] for kind in (1, 2, 3)),
        fr.anova(model.update("y ~ 1"), model)["statistic"].iloc[1],
    ]
    assert_allclose(statistics, compute_f_statistic(coefficients, covariance, [1, 2]), rtol=1e-4)


@parametrize_options
def test_high_variance_group_is_accurate_for_every_source(options, tmp_path, streamed):
    data = simulate_panel(2, 1e9)
    expected = compute_standard_errors(compute_reference("y ~ g", data, **options)[1])
    data.to_csv(tmp_path / "panel.csv", index=False)
    in_memory = fr.lm("y ~ g", data, **options)
    in_memory.save(tmp_path / "model.json")
    for model in (
        fr.lm("y ~ g", tmp_path / "panel.csv", **options),
        fr.lm("y ~ g", dd.from_pandas(data, npartitions=40), **options),
        fr.load(tmp_path / "model.json"),
        fr.load(tmp_path / "model.json", data=data),
        pickle.loads(pickle.dumps(in_memory)),
    ):
        assert_allclose(model.se, expected, rtol=1e-5)
        assert model.f_test.statistic == pytest.approx(in_memory.f_test.statistic, rel=1e-4)


@pytest.mark.parametrize("options", COVARIANCE_OPTIONS[:-1], ids=str)
@pytest.mark.parametrize(("row_count", "level_count"), [(90, 3), (60_000, 3), (20_000, 80)])
@pytest.mark.parametrize("family", [None, "gaussian"])
def test_high_variance_group_does_not_change_other_standard_errors(
    options, row_count, level_count, family
):
    data = simulate_panel(4, row_count=row_count)
    data["g"] = np.arange(row_count) % level_count
    noisy_data = data.assign(y=data.y * np.where(data.g == level_count - 1, 1e9, 1.0))
    expected = fr.lm("y ~ C(g)", data, **options).se
    model = (
        fr.glm("y ~ C(g)", noisy_data, family, **options)
        if family
        else fr.lm("y ~ C(g)", noisy_data, **options)
    )
    assert_allclose(model.se.iloc[:-1], expected.iloc[:-1], rtol=1e-4)
    assert np.isfinite(model.test(["C(g)[T.1] = 0", "C(g)[T.2] = 0"]).statistic)


@pytest.mark.parametrize("options", COVARIANCE_OPTIONS[:-1], ids=str)
def test_poisson_standard_errors_are_accurate_with_overdispersed_group(options):
    data = simulate_panel(5)
    counts = np.random.default_rng(5).poisson(4, len(data))
    expected = fr.glm("y ~ g", data.assign(y=counts), "poisson", **options).se
    data["y"] = counts * np.where(data.g == "c", 10**9, 1)
    assert_allclose(fr.glm("y ~ g", data, "poisson", **options).se, expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_singular_covariance_gives_nan_f_statistic(seed):
    data = simulate_panel(seed)
    data["event"], data["single"] = data.y > 0, np.minimum(data.index, 2).astype(str)
    for model in (
        fr.lm("y ~ x + z + g", data, cluster="I(firm %% 4)"),
        fr.lm("I(y + 1e6 * x) ~ x + C(firm)", data, cluster="firm"),
        fr.glm("event ~ x + z + g", data, "binomial", "probit", cluster="I(firm %% 4)"),
        fr.lm("y ~ single", data, vcov="HC1"),
        fr.lm("y ~ single", data, vcov="HAC"),
    ):
        assert np.isnan(model.f_test.statistic)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-9, 0), (1e9, 0), (1e3, 1.7e9)])
def test_two_way_repair_is_accurate_in_any_units(seed, unit, origin):
    data = simulate_panel(seed)
    data = data.assign(x=data.x * unit + origin, firm=data.firm % 3, year=data.year % 3)
    covariance = compute_reference("y ~ x + z + g", data, cluster=["firm", "year"])[1]
    model = fr.lm("y ~ x + z + g", data, cluster=["firm", "year"])
    assert "negative eigenvalues" in str(model.summary())
    # Clipping can leave a standard error below the rounding error of the one-way covariances.
    expected = np.maximum(
        compute_standard_errors(covariance), 1e-6 * model.update(cluster="firm").se
    )
    scales = np.outer(expected, expected)
    assert_allclose(model.vcov / scales, covariance.astype(float) / scales, atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_term_tests_use_the_repaired_covariance(family):
    data = simulate_indefinite_panel().eval("y = floor(exp(y))")
    model = fr.glm("y ~ g * x", data, family, cluster=["firm", "year"])
    table = model.anova(type=3)
    assert "negative eigenvalues" in str(table)
    interaction = ["g[T.b]:x", "g[T.c]:x"]
    coefficients = model.coef[interaction].to_numpy()
    expected = coefficients @ np.linalg.solve(
        model.vcov.loc[interaction, interaction], coefficients
    )
    statistics = [
        table["statistic"]["g:x"],
        model.anova(type=2)["statistic"]["g:x"],
        model.drop1()["statistic"]["g:x"],
        model.update("y ~ g + x").add1("~ . + g:x")["statistic"]["g:x"],
    ]
    assert_allclose(statistics, expected / 2, rtol=1e-6)
    average_slope = model.test("3 * x + g[T.b]:x + g[T.c]:x = 0").statistic
    assert table["statistic"]["x"] == pytest.approx(average_slope, rel=1e-6)


def test_drop1_without_intercept_uses_the_repaired_covariance():
    data = simulate_indefinite_panel()
    model = fr.lm("y ~ 0 + g + g:x + z", data, cluster=["firm", "year"])
    assert "negative eigenvalues" in str(model.summary())
    assert model.drop1()["statistic"]["z"] == pytest.approx(model.test("z = 0").statistic)


def test_nested_clusters_need_no_repair():
    data = simulate_panel().eval("region = firm // 3")
    model = fr.lm("y ~ x + z + g", data, cluster=["region", "firm"])
    assert_allclose(model.se, model.update(cluster="region").se)
    assert "negative eigenvalues" not in str(model.summary())


def test_save_and_load_preserve_repaired_covariance(tmp_path):
    data, path = simulate_indefinite_panel(), tmp_path / "model.json"
    model = fr.lm("y ~ g * x", data, cluster=["firm", "year"])
    model.save(path)
    assert str(fr.load(path, data=data).summary()) == str(model.summary())


def test_saved_indefinite_meat_without_factor_is_repaired_on_load(tmp_path):
    data, path = simulate_indefinite_panel().eval("both = 10 * firm + year"), tmp_path / "m.json"
    meats = []
    for cluster in ("firm", "year", "both", ["firm", "year"]):
        model = fr.lm("y ~ g * x", data, cluster=cluster)
        model.save(path)
        stored = json.loads(path.read_text())
        meats.append(np.array(stored["model"]["fit"]["robust"]["middle"]))
    robust = stored["model"]["fit"]["robust"]
    stored["model"]["fit"]["robust"] = {key: robust[key] for key in ("scale", "df", "description")}
    stored["model"]["fit"]["robust"]["middle"] = (meats[0] + meats[1] - meats[2]).tolist()
    body = json.dumps(stored["model"], separators=(",", ":"))
    path.write_text(json.dumps(stored | {"sha256": hashlib.sha256(body.encode()).hexdigest()}))
    loaded = fr.load(path, data=data)
    assert_allclose(loaded.vcov, model.vcov, rtol=1e-8)
    assert "negative eigenvalues" in str(loaded.summary())
