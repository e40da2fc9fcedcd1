"""The solver against lme4, lmerTest and pbkrtest on public data."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.datasets import assert_matches_r, load_case_data
from tests.estimators.mixed.lmm.reference import solve_formula, whiten_coefficients

CASES = json.loads((Path(__file__).parents[3] / "r" / "lmm.json").read_text("utf-8"))
# lme4's derivative-free optimizer gives the variances to about six digits.
TOLERANCE = 1e-5


def solve_case(case, df_method):
    data, weights, _ = load_case_data(case)
    data["w"] = weights if case["is_weighted"] else 1.0
    data = data[(np.arange(len(data)) + 1) % 7 != 0]
    solution = solve_formula(case["formula"], data, "w", case["reml"], df_method)
    return solution, whiten_coefficients(solution)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["formula"])
def test_estimates_and_satterthwaite_df_match_lmertest(case):
    solution, whitened = solve_case(case, "satterthwaite")
    covariance, groupings = solution.covariance, solution.grouping_estimates
    assert_matches_r(solution.log_likelihood, case["log_likelihood"], rtol=1e-10)
    actual = {
        "coef": solution.fixed_effects.compute_coefficients(),
        "sigma": solution.sigma,
        "se": covariance.compute_standard_errors(whitened),
        "df": covariance.compute_contrast_df(whitened),
        "joint_df": covariance.compute_joint_df(whitened.cumsum(axis=0))[0],
        "sorted_modes": np.sort(np.concatenate([g.conditional_modes for g in groupings], None)),
        "sorted_sds": np.sort(np.concatenate([g.conditional_sds for g in groupings], None)),
    }
    for name, values in actual.items():
        assert_matches_r(values, case[name], rtol=TOLERANCE, atol=TOLERANCE * solution.sigma / 10)


@pytest.mark.parametrize(
    "case", [case for case in CASES if "kr_df" in case], ids=lambda case: case["formula"]
)
def test_kenward_roger_matches_pbkrtest(case):
    solution, whitened = solve_case(case, "kenward_roger")
    covariance = solution.covariance
    assert_matches_r(covariance.compute_standard_errors(whitened), case["kr_se"], TOLERANCE)
    assert_matches_r(covariance.compute_contrast_df(whitened), case["kr_df"], TOLERANCE)
    joint_df_and_scale = covariance.compute_joint_df(whitened.cumsum(axis=0))
    assert_matches_r(joint_df_and_scale, case["kr_joint"], TOLERANCE)
