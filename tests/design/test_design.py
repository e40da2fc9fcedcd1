"""Design matrices: coding, transforms, row selection and term hierarchy."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import matrix_rank
from numpy.testing import assert_allclose

import formreg as fr
from tests.datasets import assert_matches_r, load_case_data, parametrize_r_cases, simulate_dataset
from tests.strategies import generate_right_hand_sides, generate_term_lists

DATA = simulate_dataset(400)
STATEFUL_TERMS = (
    "poly(x, 2)",
    "ns(z, df=3)",
    "bs(u, df=4)",
    "scale(log(w) - mean(x))",
    "cut(x, 2)",
    "g",
)


@parametrize_r_cases("design")
def test_model_matrix_matches_r(case):
    matrix = fr.model_matrix(case["formula"], load_case_data(case)[0].dropna())
    nonzero_columns = (
        np.array(case["sums"]) != 0 if "interaction" in case["formula"] else slice(None)
    )
    assert_matches_r(matrix.sum(), np.array(case["sums"])[nonzero_columns])
    assert_matches_r(
        matrix.iloc[[0, 29, 59, 97]], np.reshape(case["rows"], (-1, 4))[nonzero_columns].ravel()
    )


def build_indicator_columns(term):
    """Return the product of the variables in `term`, with every factor as indicators."""
    variable_columns = [
        DATA[[v]] if v in "xz" else pd.get_dummies(DATA["event" if "event" in v else v])
        for v in term
    ]
    return reduce(
        lambda a, b: np.einsum("ni,nj->nij", a, b).reshape(len(a), -1),
        (columns.to_numpy(float) for columns in variable_columns),
    )


@given(generate_term_lists(), st.booleans())
def test_model_matrix_has_full_rank_and_spans_indicator_coding(terms, intercept):
    matrix = fr.model_matrix(
        " + ".join([str(int(intercept)), *map(":".join, terms)]), DATA
    ).to_numpy()
    indicators = np.hstack(
        [np.ones((len(DATA), int(intercept))), *map(build_indicator_columns, terms)]
    )
    assert (
        matrix.shape[1]
        == matrix_rank(matrix)
        == matrix_rank(indicators)
        == matrix_rank(np.hstack([matrix, indicators]))
    )


@given(
    generate_right_hand_sides(STATEFUL_TERMS), st.lists(st.integers(0, 399), min_size=1, max_size=5)
)
def test_predict_on_training_rows_equals_fitted_values(rhs, rows):
    model = fr.lm(f"y ~ {rhs}", DATA)
    assert_allclose(model.predict(DATA.iloc[rows]), model.fitted.iloc[rows], rtol=1e-6, atol=1e-6)


@given(
    generate_right_hand_sides(),
    st.sampled_from(["sum", "helmert", "poly", "SAS", "sdif"]),
    st.integers(-100, 100),
)
def test_fit_is_invariant_to_row_order_scale_and_contrasts(rhs, contrast, exponent):
    transformed_data = DATA.sample(frac=1, random_state=1).assign(x=lambda d: d.x * 10.0**exponent)
    transformed_model = fr.lm(
        f"y ~ {rhs.replace('g', f'C(g, contr.{contrast})')}", transformed_data
    )
    model = fr.lm(f"y ~ {rhs}", DATA)
    assert transformed_model.rank == model.rank
    assert_allclose(transformed_model.fitted.sort_index(), model.fitted, atol=1e-8)


def test_column_names_match_formulaic(d):
    names = list(fr.model_matrix("C(g, Treatment('b')) + x:`z` + poly(u, 2)", d))
    assert names == [
        "Intercept",
        "C(g, Treatment('b'))[T.a]",
        "C(g, Treatment('b'))[T.c]",
        "poly(u, 2)[1]",
        "poly(u, 2)[2]",
        "x:z",
    ]


def test_integer_products_do_not_overflow():
    matrix = fr.model_matrix(
        "0 + I(k^4) + I(k * k) + k:j",
        {"k": np.array([100_000], np.int32), "j": np.array([100_000], np.int32)},
    )
    assert matrix.to_numpy().tolist() == [[1e20, 1e10, 1e10]]


def test_transform_state_is_learned_before_missing_rows_are_dropped(d):
    d.loc[:9, "z"] = np.nan
    assert_allclose(fr.model_matrix("0 + center(x) + z", d).iloc[:, 0], (d.x - d.x.mean())[10:])


def test_subset_equals_fit_on_filtered_data(d):
    formula = "y ~ poly(x, 2) + g"
    assert_allclose(
        fr.lm(formula, d, subset="g != 'a' & z > -1").coef,
        fr.lm(formula, d[(d.g != "a") & (d.z > -1)]).coef,
    )


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ log(count)", r"log\(count\) is infinite.*count is 0"),
        ("y ~ sqrt(x)", r"sqrt\(x\) is infinite or undefined"),
        ("y ~ poly(event, 2)", "needs 3 distinct values"),
        ("y ~ I(w > 0)", "only the level"),
        ("g ~ x", "the response must be numbers"),
        ("y ~ log(g)", "needs numbers"),
        ("y ~ relevel(g, ref='q')", "no rows with the level 'q'"),
        ("y ~ lgo(w)", "no function 'lgo'"),
        ("y ~ ns(x, dof=3)", "dof"),
    ],
)
def test_invalid_term_error_states_cause(d, formula, cause):
    with pytest.raises(fr.FormregError, match=cause):
        fr.lm(formula, d)


def test_level_limit_error_names_factor():
    with pytest.raises(fr.DataError, match=r"C\(id\) has 60,000 levels"):
        fr.lm("y ~ C(id)", {"id": np.arange(60_000), "y": np.zeros(60_000)})


def test_env_supplies_functions_constants_and_arrays(d):
    env = {"cube": lambda x: x**3, "k": 2, "extra": d.u.to_numpy()}
    assert_allclose(
        fr.lm("y ~ cube(x) + I(z * k) + extra", d, env=env).coef,
        fr.lm("y ~ I(x^3) + I(z * 2) + u", d).coef,
    )


def test_predict_rejects_user_function_that_depends_on_other_rows(d):
    model = fr.lm("y ~ rank(x)", d, env={"rank": lambda x: x.rank()})
    with pytest.raises(fr.DataError, match="depends on the other rows"):
        model.predict(d[:5])


def test_relevel_treats_numeric_ref_as_position():
    def get_reference_level(ref):
        names = fr.model_matrix(f"0 + relevel(k, ref={ref})", {"k": [2, 3, 8]}).columns
        return names[0][-2]

    assert [get_reference_level(ref) for ref in ("3", "'3'", "8", "1")] == ["8", "3", "8", "2"]


@pytest.mark.parametrize("probability", [0, 0.3, 0.5, 1])
def test_quantile_of_long_column_is_exact(probability):
    x = np.random.default_rng(0).normal(size=20_000).round(3)
    difference = fr.model_matrix(f"0 + I(x - quantile(x, {probability}))", {"x": x}).iloc[0, 0]
    assert x[0] - difference == pytest.approx(np.quantile(x, probability), abs=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t / t.max(),
        lambda t: t.fillna(t.mean()),
        lambda t: t.clip(upper=t.mean() + 3 * t.std()),
        lambda t: t > t.median(),
    ],
)
def test_predict_rejects_user_function_that_uses_column_statistics(d, function):
    d["t"] = np.arange(1.0, len(d) + 1) ** 8
    d.loc[3, "t"] = np.nan
    model = fr.lm("y ~ f(t)", d, env={"f": function})
    with pytest.raises(fr.DataError, match="depends on the other rows"):
        model.predict(d[:5])


def test_predict_rejects_user_imputation_only_when_new_data_has_missing_values(d):
    model = fr.lm("y ~ f(x)", d, env={"f": lambda x: x.fillna(x.mean())})
    assert_allclose(model.predict(d[:5]), model.fitted[:5])
    with pytest.raises(fr.DataError, match="depends on the other rows"):
        model.predict({"x": [1.0, 2.0, np.nan]})


def test_timestamps_use_column_time_zone(d):
    d["t"] = pd.date_range("2024-01-29", periods=len(d), tz="Europe/Berlin")
    env = {"weekday": lambda t: t.dt.day_of_week}
    matrix = fr.model_matrix("I(t >= '2024-02-01') + weekday(t)", d, env=env)
    assert_allclose(matrix.iloc[:, 1:].T, [d.t >= "2024-02-01", d.t.dt.day_of_week])
    assert list(fr.model_matrix("0 + C(t)", d[:2])) == ["C(t)[2024-01-29]", "C(t)[2024-01-30]"]
    model = fr.lm("y ~ g + I(t >= '2024-02-01') + weekday(t)", d, env=env)
    in_utc = d.t.dt.tz_convert("UTC")
    for timestamps in (in_utc, in_utc.astype(str), d.t.dt.tz_localize(None), d.t.dt.strftime("%F")):
        assert_allclose(model.predict(d.assign(t=timestamps)), model.fitted)
    means = model.means("g", at={"t": "2024-02-01"})["estimate"]
    assert_allclose(means, model.predict({"g": means.index, "t": d.t[3]}))


def test_cut_rounds_breaks_to_float32_column_precision():
    matrix = fr.model_matrix("0 + cut(x, c(0, 0.2, 0.5))", {"x": np.float32([0.1, 0.2, 0.5])})
    assert matrix["cut(x, c(0, 0.2, 0.5))[(0,0.2]]"].tolist() == [1, 1, 0]


def test_mean_rejects_trim_argument(d):
    with pytest.raises(fr.FormulaError):
        fr.model_matrix("I(x - mean(x, 0.25))", d)


@pytest.mark.parametrize("power", ["I(pi * x^2)", "I((x - origin)^2)"])
def test_hierarchy_ignores_named_constants(d, power):
    model = fr.lm(f"y ~ {power}", d, env={"origin": 1.5}, hierarchy="complete")
    assert model.terms == ["x", power]
    assert list(model.drop1().index) == ["<none>", power]
    assert "margins" not in str(model.summary())


@pytest.mark.parametrize(
    "power", ["np.power(u, 2)", "np.square(u)", "I(center(u)^2)", "scale(u):g"]
)
def test_drop1_keeps_margin_of_power_or_shifted_variable(d, power):
    model = fr.lm(f"y ~ u + g + {power}", d, hierarchy="require")
    assert "u" not in model.drop1().index


def test_completed_hierarchy_keeps_transform_of_margin(d):
    model = fr.lm("y ~ scale(u):g", d, hierarchy="complete")
    assert_allclose(model.coef, fr.lm("y ~ scale(u) * g", d).coef[model.coef.index])


@pytest.mark.parametrize("coding", ["Poly([1, 2, 8])", "contr.poly(3, scores=c(1, 2, 8))"])
def test_polynomial_contrasts_use_scores(d, coding):
    matrix = fr.model_matrix(f"C(g, {coding})", d)
    scores = d.g.map({"a": 1, "b": 2, "c": 8})
    assert np.corrcoef(matrix.iloc[:, 1], scores)[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("coding", ["Sum('a')", "contr.treatment('b')", "Poly([1, 2])"])
def test_contrast_function_rejects_invalid_argument(d, coding):
    with pytest.raises(fr.FormregError):
        fr.lm(f"y ~ C(g, {coding})", d)


@pytest.mark.parametrize("subset", ["flag != TRUE", "factor(event == 1) != 'TRUE'"])
def test_true_literal_matches_r_label(d, subset):
    d["flag"] = np.where(d.event, "TRUE", "FALSE")
    assert fr.lm("y ~ x", d, subset=subset).nobs == (d.event == 0).sum()


def test_missing_subset_value_follows_missing_option(d):
    d.loc[3, "w"] = np.nan
    assert fr.lm("y ~ x", d, subset="w > 0").nobs == len(d) - 1
    with pytest.raises(fr.DataError, match="w > 0 is missing in 1 row"):
        fr.lm("y ~ x", d, subset="w > 0", missing="raise")


@pytest.mark.parametrize("basis", ["bs(w, df=4)", "bs(df=4, x=log(w)):g"])
def test_predict_warns_beyond_b_spline_boundary_knots(basis):
    model = fr.lm(f"y ~ z + {basis}", DATA)
    extrapolated = DATA[:1].assign(w=DATA.w.max() + 1)
    assert_allclose(model.predict(DATA), model.fitted)
    assert model.predict(extrapolated.assign(z=np.nan)).isna().all()
    with pytest.warns(fr.FormregWarning, match="beyond the knots of bs"):
        assert model.predict(extrapolated).notna().all()
    model.slopes("w", at={"w": [DATA.w.min(), DATA.w.max()]})
    with pytest.warns(fr.FormregWarning, match="beyond the knots of bs"):
        model.means("w", at={"w": [DATA.w.mean(), DATA.w.max() + 1]})


@pytest.mark.parametrize("base", ["scale(x)", "I(x - 1)", "log(w)"])
def test_polynomial_satisfies_hierarchy_for_its_argument(base):
    model = fr.lm(f"y ~ poly({base}, 2) + z + {base}:z", DATA, hierarchy="complete")
    assert len(model.terms) == 3


def test_predict_on_zero_rows_returns_empty_result():
    assert fr.lm("y ~ x + g", DATA).predict(DATA[:0]).empty
