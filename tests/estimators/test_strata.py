"""`aov` with error strata, against R, dense projections and invariance properties."""

import json
import pickle
import re
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.estimators.strata.partitions import Partition
from tests.datasets import assert_matches_r

_R_VALUES = json.loads((Path(__file__).parents[1] / "r" / "strata.json").read_text("utf-8"))
_SPLIT_PLOT = "Y ~ N * V + Error(B/V)"
_REPEATED_MEASURES = "y ~ g * a * b + Error(s/(a * b))"


def load_dataset(name):
    return pd.DataFrame(_R_VALUES["datasets"][name])


def parametrize_cases(group):
    cases = _R_VALUES[group]
    return pytest.mark.parametrize("case", cases, ids=[case["formula"] for case in cases])


def get_term_rows(model, anova_type=1):
    return model.anova(type=anova_type).to_frame().dropna(subset="statistic")


def sort_variables(labels):
    return [":".join(sorted(label.split(":"))) for label in labels]


@pytest.fixture
def oats():
    return load_dataset("oats")


@pytest.fixture
def repeated():
    return load_dataset("repeated")


@parametrize_cases("tables")
def test_table_matches_r(case):
    table = fr.aov(case["formula"], load_dataset(case["data"])).anova()
    assert list(table.index) == case["label"]
    assert table["stratum"].tolist() == case["stratum"]
    for column in ("df", "sum_sq", "statistic", "p_value"):
        assert_matches_r(table[column], case[column], atol=0)


@parametrize_cases("sphericity")
def test_marginal_tests_and_epsilon_match_car(case, repeated):
    table = get_term_rows(fr.aov(case["formula"], repeated), case["type"])
    table.index = sort_variables(table.index)
    assert len(table) == len(case["label"])
    for column in ("sum_sq", "den_df", "p_value", "epsilon_gg", "p_value_gg"):
        assert_matches_r(table.loc[sort_variables(case["label"]), column], case[column], atol=0)


@parametrize_cases("means")
def test_means_and_differences_match_emmeans(case):
    model = fr.aov(case["formula"], load_dataset(case["data"]))
    means, pairs = (
        model.means(case["factors"], case["by"]),
        model.pairwise(case["factors"], case["by"]),
    )
    assert_matches_r(means.to_frame()[["estimate", "se", "df"]], case["means"])
    assert_matches_r(pairs.to_frame()[["estimate", "se", "df"]], case["pairs"])


@parametrize_cases("mixed_means")
def test_means_match_mixed_model_with_crossed_units_or_unequal_groups(case):
    means = fr.aov(case["formula"], load_dataset(case["data"])).means(case["factors"])
    # lmerTest's df come from numerical derivatives.
    assert_matches_r(means.to_frame()[["estimate", "se", "df"]], case["means"], rtol=1e-5)


def test_two_level_within_factor_gives_paired_t_test(repeated):
    data = repeated[(repeated.b == "b01") & (repeated.a != "a03")]
    differences = np.diff(data.y.to_numpy().reshape(-1, 2)).ravel()
    paired = fr.lm("d ~ 1", {"d": differences}).tidy().iloc[0]
    model = fr.aov("y ~ a + Error(s)", data)
    columns = ["estimate", "se", "p_value", "lower", "upper"]
    assert_allclose(model.tidy().iloc[1][columns], paired[columns])
    assert get_term_rows(model)["epsilon_gg"].tolist() == [1.0]


def test_epsilon_is_the_same_with_implicit_stratum_or_replicates(repeated):
    cell_means = repeated.groupby(["s", "g", "b"], as_index=False).y.mean()
    expected = get_term_rows(fr.aov("y ~ g * b + Error(s/b)", repeated))
    actual = get_term_rows(fr.aov("y ~ g * b + Error(s)", cell_means))
    columns = ["statistic", "epsilon_gg", "p_value_gg"]
    assert expected["epsilon_gg"].notna().tolist() == [False, True, True]
    assert_allclose(actual[columns], expected[columns])


@pytest.mark.parametrize("formula", ["y ~ time + Error(s/b)", "y ~ g * a * b + Error(s)"])
def test_epsilon_is_nan_unless_term_spans_contrasts_of_its_stratum(formula, repeated):
    table = fr.aov(formula, repeated).anova()
    assert table["epsilon_gg"].isna().all()
    assert "GG" not in str(table)


@pytest.mark.parametrize("seed", range(3))
def test_table_is_invariant_to_row_order_labels_and_origin(seed, repeated):
    rng = np.random.default_rng(seed)
    changed = repeated.iloc[rng.permutation(len(repeated))]
    subject_numbers = dict(zip(repeated.s.unique(), rng.normal(size=13), strict=True))
    changed = changed.assign(
        s=changed.s.map(subject_numbers), y=changed.y + 1e6, age=changed.age + 1e6
    )
    formula = "y ~ (g + age) * a * b + Error(s/(a * b))"
    expected, actual = (get_term_rows(fr.aov(formula, data)) for data in (repeated, changed))
    assert_allclose(actual.iloc[:, 1:], expected.iloc[:, 1:], rtol=1e-7)


@pytest.mark.parametrize("seed", range(40))
def test_supremum_exists_exactly_if_projections_commute(seed):
    rng = np.random.default_rng(seed)
    cells = np.array(list(product(range(2), range(3), range(2))))
    # The two partitions are crossed within each value of the first column.
    rows = np.repeat(cells, 1 + cells[:, 1], axis=0)
    rows = np.delete(rows, rng.choice(len(rows), seed % 3, replace=False), axis=0)
    first, second = (Partition.from_codes(3 * rows[:, 0] + rows[:, index]) for index in (1, 2))

    def build_projection(partition):
        return np.array([partition.project_values(column) for column in np.eye(len(rows))])

    product_matrix = build_projection(first) @ build_projection(second)
    supremum = first.find_orthogonal_supremum(second)
    assert (supremum is not None) == np.allclose(product_matrix, product_matrix.T)
    if supremum is not None:
        assert_allclose(build_projection(supremum), product_matrix, atol=1e-14)


def test_many_subjects_give_the_tests_of_subject_means_and_differences():
    rng = np.random.default_rng(0)
    subject_count = 30_000
    responses = rng.normal(size=(subject_count, 2)) + rng.normal(size=(subject_count, 1))
    groups = rng.choice(list("abcdefgh"), subject_count)
    data = {
        "y": responses.ravel(),
        "g": groups.repeat(2),
        "s": np.arange(subject_count).repeat(2),
        "w": np.tile(["first", "second"], subject_count),
    }
    table = get_term_rows(fr.aov("y ~ g * w + Error(s/w)", data))
    for term, values in (("g", responses.sum(axis=1)), ("g:w", np.diff(responses).ravel())):
        expected = fr.lm("y ~ g", {"y": values, "g": groups}).f_test
        assert_allclose(table.loc[term, "statistic"], expected.statistic, rtol=1e-9)
        assert table.loc[term, "den_df"] == expected.df2


def test_offset_is_subtracted_from_response(repeated):
    data = repeated.assign(z=np.random.default_rng(0).normal(size=len(repeated)))
    actual = get_term_rows(fr.aov("y ~ g * a + offset(z) + Error(s/a)", data))
    expected = get_term_rows(fr.aov("I(y - z) ~ g * a + Error(s/a)", data))
    assert_allclose(actual.iloc[:, 1:], expected.iloc[:, 1:])


def test_covariate_split_into_between_and_within_parts_is_balanced(repeated):
    x = pd.Series(np.random.default_rng(0).normal(size=len(repeated)))
    between = x.groupby(repeated.s).transform("mean")
    data = repeated.assign(x=x, between=between, within=x - between)
    table = get_term_rows(fr.aov("y ~ within + between + Error(s)", data))
    assert table["stratum"].to_dict() == {"between": "s", "within": "Within"}
    with pytest.raises(
        fr.DataError, match=r"x is estimated in more than one stratum \('s', 'Within'\)"
    ):
        fr.aov("y ~ x + Error(s)", data)


def test_term_tests_and_selection_use_error_of_stratum(oats):
    model = fr.aov("Y ~ N + V + Error(B/V)", oats)
    expected = get_term_rows(model)["p_value"]
    assert_allclose(model.drop1()["p_value"][expected.index], expected)
    reduced = model.step(criterion="p")
    assert reduced.formula == fr.Formula("Y ~ N + Error(B/V)")
    assert_allclose(fr.anova(reduced, model)["p_value"].iloc[1], expected["V"])
    assert_allclose(reduced.add1("~ . + V")["p_value"]["V"], expected["V"])
    test = model.test([f"`{name}` = 0" for name in model.coef.index if name.startswith("V")])
    assert_allclose([test.df2, test.p_value], [10, expected["V"]])


def test_joint_test_across_strata_has_intermediate_df(oats):
    assert 10 < fr.aov(_SPLIT_PLOT, oats).f_test.df2 < 45


def test_models_with_different_strata_are_not_compared(oats):
    model = fr.aov(_SPLIT_PLOT, oats)
    for other in (fr.aov("Y ~ N + Error(B)", oats), fr.lm("Y ~ N", oats)):
        with pytest.raises(fr.ComparisonError, match="Error"):
            fr.anova(other, model)


def test_stratum_without_residual_df_blanks_only_its_own_tests(oats):
    model = fr.aov("Y ~ B + N + V + Error(B/V)", oats)
    assert model.se.isna().tolist() == [name[0] in "IB" for name in model.coef.index]
    assert model.pairwise("B")["p_value"].isna().all()
    assert model.pairwise("V")["df"].tolist() == [10] * 3
    assert "The stratum B has no residual degrees of freedom" in str(model.anova())


def test_summary_shows_table_by_stratum(oats):
    summary = str(fr.aov(_SPLIT_PLOT, oats).summary())
    assert re.search(r"\nV +B:V +2 +10 +1786.4 +893.18 +1.485 +0.272 ", summary)


def test_aliased_term_is_named_and_not_tested(oats):
    table = fr.aov("Y ~ V + W + N + Error(B/V)", oats.assign(W=oats.V)).anova()
    assert "W" not in table.index
    assert "not tested: 'W'" in str(table)


@pytest.mark.parametrize(
    ("modify_data", "reason"),
    [
        (lambda data: data.iloc[1:], "the units of B have from 11 to 12 rows"),
        (lambda data: data.assign(Y=data.Y.mask(data.index == 3)), "Y is missing in 1 row"),
        (lambda data: data.assign(N=data.N.mask(data.index == 0, "0.2cwt")), "the term N is"),
    ],
)
def test_unbalanced_design_error_gives_lmer_formula(modify_data, reason, oats):
    with pytest.raises(fr.DataError, match=reason) as error:
        fr.aov(_SPLIT_PLOT, modify_data(oats))
    assert re.search(r"lmer\('Y ~ N.*V \+ \(1 \| B\) \+ \(1 \| B:V\)', data\)", str(error.value))


def test_lmer_formula_omits_term_with_a_unit_for_each_row(repeated):
    with pytest.raises(fr.DataError, match=re.escape("lmer('y ~ b + (1 | s)', data)")):
        fr.aov("y ~ b + Error(s/b)", repeated[repeated.a == "a01"].iloc[1:])


def test_incompletely_crossed_units_of_equal_size_are_unbalanced():
    data = load_dataset("latin").query("treatment != 't01'")
    with pytest.raises(fr.DataError, match="neither nested in nor evenly crossed"):
        fr.aov("y ~ 1 + Error(row + column)", data)


def test_subject_with_only_missing_values_leaves_design_balanced(repeated):
    is_removed = repeated.s == "s05"
    actual = fr.aov(_REPEATED_MEASURES, repeated.assign(y=repeated.y.mask(is_removed)))
    expected = fr.aov(_REPEATED_MEASURES, repeated[~is_removed])
    pd.testing.assert_frame_equal(actual.anova().to_frame(), expected.anova().to_frame())


def test_aov_without_error_term_is_lm_and_alone_takes_weights(repeated):
    model = fr.aov("y ~ g * a", repeated, weights="age")
    assert str(model.summary()) == str(fr.lm("y ~ g * a", repeated, weights="age").summary())
    with pytest.raises(fr.OptionError, match=r"weights.*lmer"):
        fr.aov(_REPEATED_MEASURES, repeated, weights="age")


def test_cross_validation_equals_that_of_least_squares(oats):
    table = fr.cross_validate(fr.aov(_SPLIT_PLOT, oats), fr.lm("Y ~ N * V", oats)).to_frame()
    assert_allclose(table["rmse"].iloc[0], table["rmse"].iloc[1])


def test_saved_and_pickled_models_keep_their_strata(repeated, tmp_path):
    model = fr.aov(_REPEATED_MEASURES, repeated)
    model.save(tmp_path / "model.json")
    loaded, unpickled = fr.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))
    for restored in (loaded, unpickled):
        assert str(restored.summary()) == str(model.summary())
        assert str(restored.anova(type=2)) == str(model.anova(type=2))
        pd.testing.assert_frame_equal(restored.strata, model.strata)
    assert str(unpickled.anova(type=3)) == str(model.anova(type=3))
