"""Best-subsets selection."""

from itertools import combinations
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import formreg as fr
from formreg.numerics.solvers import subset_search
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases, simulate_dataset
from tests.selection.hierarchy import is_hierarchical


@parametrize_r_cases("tuned")
def test_best_subsets_match_r_leaps(case):
    table = fr.lm(case["formula"], load_case_data(case)[0]).best_subsets().table
    assert_matches_r(table.to_frame()[["rss", "cp", "adj_r2"]], case["subsets"])


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.sampled_from(
        [
            "x + z + u + w + count + event",
            "x * g + h + z + I(x^2)",
            "x + z + I(x + z) + u + g",
            "g * h + x * z",
        ]
    ),
    st.sampled_from([fr.lm, fr.glm]),
    st.sampled_from([[], ["x"]]),
)
def test_best_subsets_match_brute_force(seed, rhs, fit_model, keep):
    d = simulate_dataset(70, seed).assign(
        y=lambda d: 0.2 * d.y + np.random.default_rng(seed + 1).normal(size=70)
    )
    full_model, min_rss_by_size = fit_model(f"y ~ {rhs}", d), {}
    for count in range(1, len(full_model.terms) + 1):
        for terms in filter(is_hierarchical, combinations(full_model.terms, count)):
            if set(keep) <= set(terms):
                model = fr.lm(f"y ~ {' + '.join(terms)}", d)
                min_rss_by_size[model.rank - 1] = min(
                    model.rss, min_rss_by_size.get(model.rank - 1, np.inf)
                )
    for enumeration_limit in (0, 2**5, 2**14):
        with patch.object(subset_search, "_FEW_SUBSETS", enumeration_limit):
            table = full_model.best_subsets(keep=keep).table
        assert table["rss" if fit_model is fr.lm else "deviance"].to_dict() == pytest.approx(
            min_rss_by_size
        )


def test_best_subsets_can_select_null_model(d):
    assert fr.lm("u ~ w + z", d).best_subsets().best("bic").terms == []


def test_best_subsets_warns_at_time_limit():
    d = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 61))).add_prefix("x")
    with pytest.warns(fr.FormregWarning, match="not proven"):
        subsets = fr.lm("x0 ~ .", d).best_subsets(time_limit=1e-9)
    assert not subsets.proven
    assert "not proven" in str(subsets)
    assert "not proven" in str(subsets.best().summary())


@pytest.mark.parametrize("noise", [1.0, 1e-7])
@pytest.mark.parametrize("max_size", [1, 2, 3, 4])
def test_best_subsets_with_max_size_match_brute_force(max_size, noise):
    rng = np.random.default_rng(max_size)
    columns = rng.normal(size=(80, 27)) + rng.normal(size=(80, 1))
    # Columns 0 and 1 are predictive only jointly, so a greedy search would miss them.
    columns[:, 1] = columns[:, 0] + 0.1 * rng.normal(size=80)
    y = 9 * (columns[:, 1] - columns[:, 0]) + columns[:, 5] + noise * rng.normal(size=80)
    model = fr.lm("y ~ .", {"y": y, **{f"x{k}": x for k, x in enumerate(columns.T)}})
    centered = np.column_stack([columns, y]) - np.append(columns.mean(axis=0), y.mean())
    subsets = ([(*s, 27) for s in combinations(range(27), k + 1)] for k in range(max_size))
    r_factors = (
        np.linalg.qr(centered.T[indices].transpose(0, 2, 1), mode="r") for indices in subsets
    )
    expected = [np.square(r[:, -1, -1]).min() for r in r_factors]
    assert list(model.best_subsets(max_size).table["rss"]) == pytest.approx(expected, 1e-6, 0)
