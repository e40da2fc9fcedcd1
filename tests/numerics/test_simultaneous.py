"""The distributions of the largest t statistic: Tukey's and Dunnett's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from formreg.numerics.simultaneous.multivariate_t import create_dunnett_distribution
from formreg.numerics.simultaneous.studentized_range import create_tukey_distribution

STATISTICS = np.array([0.0, 0.15, 0.6, 1.3, 2.1, 2.9, 3.7, 4.6, 6.5])


def compute_p_values(distribution, df):
    """Return the p-values of `STATISTICS`, all on `df` degrees of freedom."""
    return distribution.compute_p_values(STATISTICS, np.full(len(STATISTICS), df))


def compute_correlation(functions):
    """Return the correlation matrix of the rows of `functions`, applied to independent normals."""
    directions = functions / np.linalg.norm(functions, axis=1, keepdims=True)
    return directions @ directions.T


@pytest.mark.parametrize(
    ("q", "mean_count", "df"), [(3.5, 3, 10), (1.0, 8, 2), (6.0, 20, 200), (6.5, 250, 37.5)]
)
def test_studentized_range_p_value_matches_scipy(q, mean_count, df):
    distribution = create_tukey_distribution(mean_count)
    actual = distribution.compute_p_values(np.array([q / np.sqrt(2)]), np.array([df]))
    assert_allclose(actual, stats.studentized_range.sf(q, mean_count, df), rtol=1e-7)


def test_range_of_two_means_matches_t_test_in_extreme_tail():
    statistics, df = np.meshgrid([0, 0.5, 3, 12, 30, np.inf], [0.7, 1, 4.5, 300, 1e8, np.inf])
    actual = create_tukey_distribution(2).compute_p_values(statistics.ravel(), df.ravel())
    assert_allclose(actual, 2 * stats.t.sf(statistics, df).ravel(), rtol=1e-9)


@pytest.mark.parametrize(
    "df", [[5.0, np.inf], [*np.geomspace(1.5, 5000, 80), np.inf], 20 + np.arange(50) * 1e-14]
)
def test_critical_value_has_p_value_of_significance_level(df):
    distribution, df = create_tukey_distribution(30), np.array(df)
    critical_values = distribution.compute_critical_values(0.9, df)
    assert_allclose(distribution.compute_p_values(critical_values, df), 0.1, rtol=1e-8)


@pytest.mark.parametrize("df", [2.0, 4750.0])
def test_interpolated_p_values_match_direct_integration(df):
    distribution, statistics = create_tukey_distribution(250), np.linspace(0, 20, 3000)
    actual = distribution.compute_p_values(statistics, np.full(3000, df))
    expected = distribution.compute_p_values(statistics[::10], np.full(300, df))
    assert_allclose(actual[::10], expected, rtol=1e-9)


def test_dunnett_of_independent_normals_matches_sidak():
    expected = stats.binom.sf(0, 7, 2 * stats.norm.sf(STATISTICS))
    assert_allclose(
        compute_p_values(create_dunnett_distribution(np.eye(7)), np.inf), expected, 1e-9
    )


@pytest.mark.parametrize("mean_count", [3, 4])
@pytest.mark.parametrize("df", [4, np.inf])
def test_dunnett_of_all_pairs_matches_tukey(mean_count, df):
    first, second = np.triu_indices(mean_count, 1)
    correlation = compute_correlation(np.eye(mean_count)[first] - np.eye(mean_count)[second])
    actual = compute_p_values(create_dunnett_distribution(correlation), df)
    expected = compute_p_values(create_tukey_distribution(mean_count), df)
    assert_allclose(actual, expected, rtol=0, atol=2e-5)
    assert_allclose(actual, expected, rtol=5e-3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("common_weight", [0, 10])
def test_dunnett_of_rank_two_matches_integral_over_angle(seed, common_weight):
    functions = np.random.default_rng(seed).normal(common_weight, size=(2 + seed, 2))
    directions = functions / np.linalg.norm(functions, axis=1, keepdims=True)
    angles = np.linspace(0, np.pi, 20_000, endpoint=False)
    projections = np.abs(directions @ [np.cos(angles), np.sin(angles)]).max(axis=0)
    expected = stats.f.sf(np.square(STATISTICS[:, None] / projections) / 2, 2, 12).mean(axis=1)
    distribution = create_dunnett_distribution(compute_correlation(functions))
    assert_allclose(compute_p_values(distribution, 12), expected, rtol=0, atol=2e-5)


def test_dunnett_of_identical_contrasts_matches_t_test():
    actual = compute_p_values(create_dunnett_distribution(np.ones((3, 3))), 9)
    assert_allclose(actual, 2 * stats.t.sf(STATISTICS, 9), rtol=0, atol=2e-5)


def test_dunnett_is_reproducible():
    correlation = compute_correlation(np.random.default_rng(0).normal(size=(4, 30)))
    first, second = (compute_p_values(create_dunnett_distribution(correlation), 9) for _ in "12")
    assert_array_equal(first, second)
