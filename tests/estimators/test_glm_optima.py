"""Non-convex likelihoods, their profile intervals, and Wald tests under separation."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import formreg as fr


def simulate_skewed(seed, row_count=30):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, row_count)
    return pd.DataFrame({"x": x, "y": rng.exponential(size=row_count) / (0.2 + abs(x - 1))})


def compute_deviance(y, mean, family):
    if family == "gamma":
        return 2 * (y / mean - 1 - np.log(y / mean)).sum(axis=-1)
    return (np.square(y - mean) / (1 if family == "gaussian" else y * mean**2)).sum(axis=-1)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("gaussian", "log"),
        ("gaussian", "inverse"),
        ("gamma", "identity"),
        ("inverse_gaussian", "identity"),
        ("inverse_gaussian", "log"),
    ],
)
def test_nonconvex_deviance_is_at_most_grid_search_minimum(family, link):
    forward, inverse = {"log": (np.log, np.exp), "inverse": (np.reciprocal,) * 2}.get(
        link, (np.asarray,) * 2
    )
    # The grid is over the means at the two extremes of the range of x.
    left, right = forward(np.reshape(np.meshgrid(*[np.geomspace(1e-3, 1e3, 80)] * 2), (2, -1, 1)))
    for seed in range(20, 30):
        data = simulate_skewed(seed)
        fraction = (data.x.to_numpy() - data.x.min()) / np.ptp(data.x)
        deviances = compute_deviance(
            data.y.to_numpy(), inverse(left + (right - left) * fraction), family
        )
        assert fr.glm("y ~ x", data, family, link).deviance <= deviances.min()


def test_nonconvex_fit_is_independent_of_partitions():
    data = simulate_skewed(1, 1500)
    in_memory, partitioned = (
        fr.glm("y ~ x", source, "inverse_gaussian", "identity")
        for source in (data, dd.from_pandas(data, npartitions=2))
    )
    assert partitioned.deviance == pytest.approx(in_memory.deviance)


@pytest.mark.parametrize("seed", range(12))
def test_nonconvex_profile_limit_reaches_cutoff(seed):
    data = simulate_skewed(seed, 10)
    model = fr.glm("y ~ x", data, "gamma", "identity")
    for limit in model.confint().loc["x"]:
        min_intercept = -(limit * data.x).min()
        profiled = optimize.brute(
            lambda log_gap, limit=limit, min_intercept=min_intercept: compute_deviance(
                data.y.to_numpy(),
                min_intercept + np.exp(log_gap) + limit * data.x.to_numpy(),
                "gamma",
            ),
            [(-8, 5)],
            full_output=True,
        )[1]
        scaled_increase = (profiled - model.deviance) / model.dispersion
        assert scaled_increase == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)


@pytest.mark.filterwarnings("ignore:separation")
@pytest.mark.parametrize("level", list("abc"))
def test_redundant_restriction_is_not_counted_under_separation(d, level):
    model = fr.glm("event ~ g + x", d.assign(event=d.event * (d.g != level)), "binomial")
    independent = ["g[T.b] = 0", "g[T.c] = 0"]
    redundant = model.test([*independent, "g[T.b] = g[T.c]"])
    assert redundant.df1 == 2
    assert redundant.statistic == pytest.approx(model.test(independent).statistic)
