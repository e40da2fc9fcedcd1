"""Label functions, level codes, ranks, package prefixes and cbind."""

import pickle
import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import rankdata

import formreg as fr

# Each term with a column of `table` that holds the same values, computed by pandas.
EQUIVALENT_TERMS = [
    ("tolower(mixed_case)", "g"),
    ("toupper(mixed_case)", "upper"),
    ("trimws(padded)", "g"),
    ("tolower(trimws(padded))", "g"),
    ("addNA(incomplete)", "filled"),
    ("addNA(factor(incomplete))", "filled"),
    ("addNA(tolower(incomplete))", "filled"),
    ("addNA(incomplete_number)", "filled"),
    ("as.character(size)", "C(size_text)"),
    ("as.integer(x)", "truncated"),
    ("as.numeric(g)", "code"),
    ("as.integer(relevel(g, 'c'))", "releveled_code"),
    ("as.numeric(tolower(mixed_case))", "code"),
    ("scale(as.numeric(g))", "scale(code)"),
]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    row_count = 120
    # Sorted, so that each chunk lacks some levels.
    g = pd.Series(np.repeat(["c", "a", "b"], 40))
    data = pd.DataFrame({"g": g, "h": rng.choice(["u", "v"], row_count)})
    data["x"] = rng.normal(0, 3, row_count).round(1)
    data["code"] = g.map({"a": 1, "b": 2, "c": 3})
    data["releveled_code"] = g.map({"c": 1, "a": 2, "b": 3})
    data["y"] = data.code**2 + data.x + rng.normal(size=row_count)
    is_altered = (g == "c") | ((g == "b") & (rng.random(row_count) < 0.5))
    data["upper"] = g.str.upper()
    data["mixed_case"] = g.mask(is_altered, data.upper)
    data["padded"] = g.mask(is_altered, " " + g + "\t")
    is_missing = rng.random(row_count) < 0.2
    data["incomplete"] = g.mask(is_missing)
    data["incomplete_number"] = data.code.mask(is_missing)
    data["filled"] = g.mask(is_missing, "missing")
    data["size"] = data.code * 4
    data["size_text"] = data["size"].astype(str)
    data["truncated"] = np.trunc(data.x)
    return data


@pytest.mark.parametrize(("term", "equivalent"), EQUIVALENT_TERMS)
def test_function_matches_precomputed_column(table, tmp_path, term, equivalent):
    model, expected = fr.lm(f"y ~ h + {term}", table), fr.lm(f"y ~ h + {equivalent}", table)
    assert_allclose(model.coef, expected.coef)
    model.save(tmp_path / "model.json")
    restored_models = [
        fr.load(tmp_path / "model.json"),
        fr.load(tmp_path / "model.json", table),
        pickle.loads(pickle.dumps(model)),
    ]
    for restored in (model, *restored_models):
        assert_allclose(restored.predict(table.tail(9)), expected.fitted.tail(9))
    assert_allclose(fr.cross_validate(model)["mse"], fr.cross_validate(expected)["mse"])


@pytest.mark.parametrize(("term", "equivalent"), EQUIVALENT_TERMS)
def test_function_agrees_across_chunks(table, tmp_path, streamed, term, equivalent):
    expected = fr.lm(f"y ~ h + {equivalent}", table)
    table.to_csv(tmp_path / "data.csv", index=False)
    table.to_parquet(tmp_path / "data.parquet", row_group_size=25)
    sources = [dd.from_pandas(table, 5), tmp_path / "data.parquet"]
    for source in [*sources, tmp_path / "data.csv"]:
        model = fr.lm(f"y ~ h + {term}", source)
        assert_allclose(model.coef, expected.coef)
    assert_allclose(model.predict(sources[0]).compute(), expected.fitted)


@pytest.mark.parametrize(("term", "equivalent"), EQUIVALENT_TERMS[:9])
def test_means_weight_resulting_levels_equally(table, term, equivalent):
    expected = fr.lm(f"y ~ h + {equivalent}", table)
    for source in (table, dd.from_pandas(table, 3)):
        model = fr.lm(f"y ~ h + {term}", source)
        assert_allclose(model.means("h")["estimate"], expected.means("h")["estimate"])
        assert_allclose(model.pairwise(term)["p_value"], expected.pairwise(equivalent)["p_value"])


def test_means_accept_resulting_level_in_at(table):
    expected = fr.lm("y ~ h * filled", table).means("h", at={"filled": "missing"})
    result = fr.lm("y ~ h * addNA(incomplete)", table).means("h", at={"incomplete": "<NA>"})
    assert_allclose(result["estimate"], expected["estimate"])


def test_means_detect_nesting_in_resulting_levels(table):
    table["block"] = np.where(table.g == "a", "first", "second")
    expected = fr.lm("y ~ block / g", table).means("block")
    result = fr.lm("y ~ block / tolower(mixed_case)", table).means("block")
    assert_allclose(result["estimate"], expected["estimate"])


@pytest.mark.parametrize(
    "term", ["tolower(mixed_case)", "addNA(incomplete)", "as.numeric(g)", "rank(truncated)"]
)
def test_plots_and_report_accept_function(table, term):
    model = fr.lm(f"y ~ x * {term}", table)
    for kind in ("effects", "fit"):
        lines = model.plot(kind).axes[0].lines
        assert any(np.isfinite(line.get_ydata()).any() for line in lines)
    assert "Variables, over the rows used" in fr.report(model).to_html()


@given(st.lists(st.sampled_from(["a", "B", "b", "c", None]), min_size=1).filter(any))
def test_level_codes_match_pandas(labels):
    series = pd.Series(labels, dtype="str")
    expected = series.dropna().astype("category").cat.codes + 1
    assert_array_equal(fr.model_matrix("0 + as.numeric(g)", {"g": series}).iloc[:, 0], expected)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("as.numeric(g)", [3, 1]),
        ("as.numeric(as.factor(g))", [3, 1]),
        ("as.numeric(factor(g))", [2, 1]),
        ("as.numeric(cut(x, c(0, 2, 4, 6)))", [1, 3]),
        ("as.numeric(factor(x))", [1, 2]),
    ],
)
def test_level_codes_count_unused_levels_as_in_r(term, expected):
    data = {"g": pd.Categorical(["high", "low"], ["low", "medium", "high"]), "x": [1, 5]}
    assert fr.model_matrix(f"0 + {term}", data).iloc[:, 0].tolist() == expected


def test_level_codes_reject_unseen_level(table):
    with pytest.raises(fr.DataError, match="'d' has no level code"):
        fr.lm("y ~ as.numeric(g)", table).predict({"g": ["d"]})


def test_level_codes_apply_to_numbers_when_fit_had_categories(table):
    model = fr.lm("y ~ as.numeric(size)", table.astype({"size": "category"}))
    assert_allclose(model.predict(table.tail(3)), model.fitted.tail(3))


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_as_numeric_rejects_numbers_stored_as_text(table, dtype):
    table = table.astype({"size_text": dtype})
    with pytest.raises(fr.DataError, match=r"as.numeric\(as.character\(size_text\)\)"):
        fr.lm("y ~ as.numeric(size_text)", table)
    assert_allclose(
        fr.lm("y ~ as.numeric(as.character(size_text))", table).coef, fr.lm("y ~ size", table).coef
    )


def test_label_functions_keep_text_validation():
    data = {"y": np.arange(30.0), "amount": [f" {index},5" for index in range(30)]}
    with pytest.raises(fr.DataError):
        fr.lm("y ~ trimws(amount)", data)


@given(st.lists(st.sampled_from([-1.0, 0.0, 2.5, 7.0, np.nan]), max_size=20))
def test_rank_matches_scipy(values):
    x = np.array([1.0, *values])
    ranks = fr.model_matrix("0 + rank(x)", {"x": x}).iloc[:, 0]
    assert_array_equal(ranks, rankdata(x[~np.isnan(x)]))


def test_rank_rejects_new_streamed_and_held_out_rows(table):
    for operation in (
        lambda: fr.lm("y ~ rank(x)", table).predict(table),
        lambda: fr.lm("y ~ rank(x)", dd.from_pandas(table, 2)),
        lambda: fr.cross_validate(fr.lm("y ~ rank(x)", table), folds="loo"),
        lambda: fr.cross_validate(fr.lm("rank(y) ~ x", table)),
    ):
        with pytest.raises(fr.DataError, match="depends on the other rows"):
            operation()


def test_rank_supports_inference_on_fitted_rows(table, tmp_path):
    table["ranks"] = rankdata(table.x)
    model, expected = fr.lm("y ~ g + rank(x)", table), fr.lm("y ~ g + ranks", table)
    model.save(tmp_path / "model.json")
    for restored in (fr.load(tmp_path / "model.json", table), pickle.loads(pickle.dumps(model))):
        assert_allclose(
            restored.means("g", at={"x": table.x[0]})["estimate"],
            expected.means("g", at={"ranks": table.ranks[0]})["estimate"],
        )
    assert_allclose(model.step().aic, expected.step().aic)
    assert_allclose(
        fr.anova(fr.lm("y ~ g", table), model), fr.anova(fr.lm("y ~ g", table), expected)
    )
    with pytest.raises(fr.OptionError, match="no slope"):
        model.slopes("x")


@pytest.mark.parametrize(
    ("qualified", "bare"),
    [
        ("splines::ns(x, 2)", "ns(x, 2)"),
        ("h:stats::poly(x, 2)", "h:poly(x, 2)"),
        ("C(g, MASS::contr.sdif)", "C(g, contr.sdif)"),
        ("C(g, MASS::contr.sdif(3))", "C(g, contr.sdif)"),
    ],
)
def test_package_prefix_is_equivalent_to_bare_name(table, tmp_path, qualified, bare):
    model, expected = fr.lm(f"y ~ {qualified}", table), fr.lm(f"y ~ {bare}", table)
    assert_allclose(model.coef, expected.coef)
    model.save(tmp_path / "model.json")
    assert_allclose(fr.load(tmp_path / "model.json").predict(table[:3]), expected.fitted[:3])
    assert_allclose(model.test(model.coef.index[1]).p_value, model.tidy().p_value.iloc[1])


def test_package_prefix_is_ignored_when_terms_are_compared():
    assert fr.Formula("y ~ z + splines::ns(x, 2) - ns(x, 2)").terms == ["z"]


@pytest.mark.parametrize("formula", ["y ~ g::x", "y ~ g::log(x)", "y ~ base::x"])
def test_doubled_interaction_colon_is_rejected(formula):
    with pytest.raises(fr.FormulaError, match="single :"):
        fr.Formula(formula)


@pytest.mark.parametrize(
    ("expression", "compute_expected"),
    [
        ("mean(x)", np.mean),
        ("mean(x=x, na.rm=TRUE)", np.mean),
        ("sd(x)", lambda x: np.std(x, ddof=1)),
        ("min(x)", np.min),
        ("max(x)", np.max),
        ("median(x)", np.median),
        ("quantile(x, 0.3)", lambda x: np.quantile(x, 0.3)),
    ],
)
def test_aggregate_matches_numpy_in_memory_and_across_chunks(table, expression, compute_expected):
    intercept, slope = fr.lm("y ~ x", table).coef
    expected = [intercept + slope * compute_expected(table.x.to_numpy()), slope]
    for source in (table, dd.from_pandas(table, 3)):
        assert_allclose(fr.lm(f"y ~ I(x - {expression})", source).coef, expected)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("poly(x, order=2)", "poly(x, ..., degree, raw, simple): "),
        ("ns()", "ns(x, df, knots, intercept, boundary.knots): "),
        ("I(max(x, y))", "use pmax"),
        ("bs(x, df=4, df=5)", "multiple values for the argument 'df'"),
    ],
)
def test_argument_binding_error_uses_r_parameter_names(table, term, message):
    with pytest.raises(fr.FormulaError, match=re.escape(message)):
        fr.lm(f"y ~ {term}", table)


@pytest.fixture
def counts():
    return pd.DataFrame({"a": [0, 1, 4, 6], "b": [0, 5, 3, 1], "x": [1.0, 2, 3, 4]})


@pytest.mark.parametrize("response", ["cbind(ok = a, bad = b)", "cbind(a, x = b)"])
@pytest.mark.parametrize("family", ["binomial", "quasibinomial"])
def test_binomial_fit_accepts_named_cbind_and_drops_zero_trials(counts, response, family):
    model = fr.glm(f"{response} ~ x", counts, family)
    assert model.nobs == 3
    assert_allclose(model.coef, fr.glm("cbind(a, b) ~ x", counts[1:], family).coef)


def test_model_matrix_keeps_zero_rows_and_names_cbind_columns(counts):
    matrix = fr.model_matrix("cbind(a, b) ~ 0 + cbind(Low = x, x^2)", counts)
    assert [name.rpartition(")")[2] for name in matrix] == ["[Low]", "[2]"]
    assert len(matrix) == 4
