"""lag(), lead() and diff() equal a merge on group and time, in every operation on a model."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import formreg as fr

LAG = "lag(x, by=firm, time=year)"


def shift_by_merge(data, column, offset):
    """Return `column` of the same firm, `offset` years later."""
    values = data.set_index(["firm", "year"])[column]
    return values.reindex(pd.MultiIndex.from_arrays([data.firm, data.year + offset])).to_numpy()


def evaluate_term(term, data, **options):
    """Return the column of `term`, with NaN in the dropped rows."""
    design = fr.model_matrix(f"0 + {term}", data, **options)
    return design.iloc[:, 0].reindex(pd.DataFrame(data).index).to_numpy()


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"firm": np.repeat(list("abcdefgh"), 12), "year": [*range(2000, 2012)] * 8})
    data = data.assign(x=rng.normal(size=96), y=rng.normal(size=96), g=rng.choice(list("uvw"), 96))
    data = data.sample(85, random_state=0)
    data.loc[data.index[:3], "y"] = np.nan
    return data.assign(x1=shift_by_merge(data, "x", -1), g1=shift_by_merge(data, "g", -1))


@pytest.mark.parametrize("k", [-2, 0, 1, 3])
@pytest.mark.parametrize("firm_spacing", [0, 100])
def test_shift_by_time_equals_merge(panel, k, firm_spacing):
    panel["year"] += firm_spacing * panel.firm.map(ord)
    # Many groups with disjoint times make the table of cells sparse.
    panel["firm"] += panel.year.floordiv(4 if firm_spacing else 10_000).astype(str)
    lagged = shift_by_merge(panel, "x", -k)
    assert_array_equal(evaluate_term(f"lag(x, {k}, firm, year)", panel), lagged)
    assert_array_equal(evaluate_term(f"lead(x, {-k}, firm, year)", panel), lagged)
    assert_array_equal(evaluate_term(f"diff(x, {k}, firm, year)", panel), panel.x - lagged)


@pytest.mark.parametrize("k", [-2, 0, 1])
@pytest.mark.parametrize("by", ["firm:g", "c(firm, g)", "firm + g", "interaction(firm, g)"])
def test_shift_by_row_order_equals_pandas(panel, k, by):
    panel.loc[panel.index[5:9], "firm"] = None
    expected = panel.groupby(["firm", "g"]).x.shift(k).where(panel.firm.notna())
    assert_array_equal(evaluate_term(f"lag(x, {k}, by={by})", panel), expected)


def test_nested_shifts_compose(panel):
    assert_array_equal(evaluate_term("diff(diff(x))", panel), panel.x.diff().diff())


@pytest.mark.parametrize(
    "times",
    [
        pd.period_range("2000", periods=6, freq="Y"),
        pd.period_range("2000Q3", periods=6, freq="Q"),
        pd.date_range("2023-11-30", periods=6, freq="ME"),
        pd.date_range("2023-11-15", periods=6, freq=pd.DateOffset(months=1)),
        pd.date_range("2024-01-03", periods=6, freq="7D"),
        pd.date_range("2024-03-28", periods=6, freq="D", tz="Europe/Paris"),
        pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Paris"),
        pd.timedelta_range(0, periods=6, freq="min"),
        pd.Categorical(range(6)),
        np.arange(6.0),
    ],
)
def test_time_unit_is_inferred_and_gap_is_missing(times):
    data = pd.DataFrame({"t": times, "x": np.arange(6.0)}).drop(index=3)
    assert_array_equal(evaluate_term("lag(x, time=t)", data), [np.nan, 0, 1, np.nan, 4])


def test_predict_keeps_time_unit_of_fit(tmp_path):
    data = pd.DataFrame({"t": pd.date_range("2020", periods=9, freq="MS"), "x": np.arange(9.0)})
    fr.lm("I(x^2) ~ lag(x, time=t)", data).save(tmp_path / "model.json")
    model = fr.load(tmp_path / "model.json")
    assert not any("days" in note for note in model.summary().notes)
    assert model.predict(data.iloc[::3]).isna().all()
    assert model.predict(data.iloc[:2]).isna().tolist() == [True, False]
    with pytest.raises(fr.DataError, match="whole number of months"):
        model.predict(data.assign(t=pd.date_range("2020", periods=9)))


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        ("lag(x, time=year)", fr.DataError, "duplicated"),
        ("lag(x, by=firm, time=year / 4)", fr.DataError, "whole numbers of periods"),
        ("lag(x, by=firm, time=5 * year)", fr.DataError, "closest are 5 units"),
        ("lag(x, time=g)", fr.DataError, "not labels"),
        ("diff(g)", fr.DataError, "needs numbers"),
        ("lag(log(x))", fr.DataError, "undefined"),
        ("lag(x, 1.5)", fr.FormulaError, "k must be an integer"),
        ("lag(x, firm)", fr.FormulaError, "by=g"),
        ("lag(x, 1:2)", fr.FormulaError, "one integer"),
        ("lag(x, by='firm')", fr.FormulaError, "without quotes"),
        ("lag(poly(x, 2))", fr.FormulaError, "one column"),
        ("lag(x, n=2)", fr.FormulaError, r"lag\(x, k, by, time\)"),
    ],
)
def test_invalid_shift_is_rejected(panel, term, error, message):
    with pytest.raises(error, match=message):
        fr.lm(f"y ~ {term}", panel)


def test_shift_precedes_subset_and_survives_pickle(panel):
    formula = f"y ~ scale({LAG}) + lag(g, by=firm, time=year)"
    model = fr.lm(formula, panel, subset="year > 2003")
    expected = fr.lm("y ~ scale(x1) + g1", panel, subset="year > 2003")
    restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    for candidate in (model, restored, restored.update(vcov="HC1")):
        assert_allclose(candidate.coef, expected.coef)
        assert_allclose(candidate.residuals, expected.residuals)
        assert_allclose(candidate.predict(panel), expected.predict(panel))
        assert_allclose(fr.cross_validate(candidate)["mse"], fr.cross_validate(expected)["mse"])
    with pytest.raises(fr.DataError, match="data="):
        restored.update(". ~ . + lag(x, 2)")


def test_cross_validation_keeps_shifted_response(panel):
    panel["change"] = panel.y - shift_by_merge(panel, "y", -1)
    actual = fr.cross_validate(fr.rlm(f"diff(y, by=firm, time=year) ~ {LAG}", panel), folds=3)
    assert_allclose(actual["mse"], fr.cross_validate(fr.rlm("change ~ x1", panel), folds=3)["mse"])


def test_post_estimation_treats_shift_as_variable(panel, tmp_path):
    lagged_factor = "lag(g, by=firm, time=year)"
    model = fr.lm(f"y ~ x * {LAG} + I({LAG}^2) + {lagged_factor}", panel)
    expected = fr.lm("y ~ x * x1 + I(x1^2) + g1", panel)
    for actual_table, expected_table in [
        (model.means(lagged_factor, at={LAG: 1}), expected.means("g1", at={"x1": 1})),
        (model.pairwise(lagged_factor), expected.pairwise("g1")),
        (model.slopes(LAG), expected.slopes("x1")),
        (model.marginal_effects(), expected.marginal_effects()),
    ]:
        for column in ("estimate", "se"):
            assert_allclose(actual_table[column], expected_table[column])
    fr.report(model, path=tmp_path / "report.html")


def test_streamed_data_is_refused(panel):
    stream, model = dd.from_pandas(panel, npartitions=2), fr.lm(f"y ~ {LAG}", panel)
    for operation in (
        lambda: model.update(data=stream),
        lambda: model.predict(stream),
        lambda: model.model_matrix(stream),
        lambda: fr.lm("y ~ x", stream, subset="lag(x) > 0"),
    ):
        with pytest.raises(fr.DataError, match="chunk by chunk"):
            operation()


def test_env_function_overrides_shift(panel):
    model = fr.lm("y ~ lag(x)", panel, env={"lag": lambda x: 2 * x})
    assert_allclose(model.slopes("x")["estimate"], fr.lm("y ~ x", panel).coef["x"])


@pytest.mark.filterwarnings("ignore::formreg.FormregWarning")
def test_marginal_effects_hold_a_random_slope_of_a_shift_fixed(panel):
    model = fr.lmer(f"y ~ x + (0 + {LAG} | firm)", panel)
    expected = fr.lmer("y ~ x + (0 + x1 | firm)", panel)
    for column in ("estimate", "se"):
        assert_allclose(model.marginal_effects()[column], expected.marginal_effects()[column])


def test_panel_identifier_in_the_index_names_reset_index(panel):
    with pytest.raises(fr.DataError, match=r"no column 'firm'.*index.*reset_index"):
        fr.lm(f"y ~ {LAG}", panel.set_index(["firm", "year"]))
