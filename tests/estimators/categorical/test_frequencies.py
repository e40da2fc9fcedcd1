"""A table of counts gives the results of the table with a row for each observation."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.estimators.tuning import folds, frequency_folds

FORMULA = "grade ~ dose + site"


@pytest.fixture
def counts():
    rng = np.random.default_rng(0)
    dose, site = rng.integers(0, 3, 150), rng.choice(["a", "b"], 150, p=[0.65, 0.35])
    grade = np.digitize(1.5 * dose + rng.logistic(size=150), [1, 2.5])
    rows = pd.DataFrame({"grade": grade, "dose": dose, "site": site})
    table = rows.value_counts().reset_index(name="n")
    table.loc[2, "n"], table.loc[4, "dose"] = 0, np.nan
    return table


@pytest.fixture(params=[fr.polr, fr.multinom])
def models(request, counts):
    expanded = counts.loc[counts.index.repeat(counts.n)]
    return request.param(FORMULA, counts, weights="n"), request.param(FORMULA, expanded)


def assert_same_table(actual, expected):
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), rtol=1e-6)


def test_sample_size_is_the_total_frequency(models):
    model, expanded = models
    pd.testing.assert_frame_equal(model.glance(), expanded.glance())
    assert fr.compare(model).to_frame().loc["N"].item() == len(expanded.fitted)
    assert f"{expanded.nobs} observations in {len(model.fitted)} rows" in str(model.summary())


def test_report_describes_the_observations(models):
    def get_tables(model):
        text = fr.report(model).to_markdown()
        return text[text.index("Variables, over") : text.index("## Model 1")]

    assert get_tables(models[0]) == get_tables(models[1])


def test_averages_are_over_the_observations(models):
    model, expanded = models
    assert_same_table(model.marginal_effects(), expanded.marginal_effects())
    assert_same_table(model.average_predictions("site"), expanded.average_predictions("site"))
    unweighted = model.average_predictions(weighted=False)["estimate"]
    assert_allclose(unweighted, model.fitted.mean())


@pytest.mark.parametrize("block_row_count", [7, folds.BLOCK_ROW_COUNT])
def test_cross_validation_holds_out_observations(models, block_row_count, monkeypatch):
    for module in (folds, frequency_folds):
        monkeypatch.setattr(module, "BLOCK_ROW_COUNT", block_row_count)
    assert_same_table(*(fr.cross_validate(model, folds=4, seed=3) for model in models))


def test_search_by_cross_validation_holds_out_observations(models):
    model, expanded = (model.step(criterion="cv", folds=3) for model in models)
    assert model.terms == expanded.terms
    assert "dose" in model.terms
    assert_same_table(model.path, expanded.path)
    assert_same_table(fr.cross_validate(model, folds=3), fr.cross_validate(expanded, folds=3))


def test_leave_one_out_holds_out_one_observation(counts):
    counts["n"] = np.minimum(counts.n, 2)
    model = fr.polr("grade ~ dose", counts, weights=counts.n.to_numpy(), subset="site == 'a'")
    expanded = model.update(data=counts.loc[counts.index.repeat(counts.n)], weights=None)
    table = fr.cross_validate(model, folds="loo")
    assert_same_table(table, fr.cross_validate(expanded, folds="loo"))
    assert "Leave-one-out" in str(table)


def test_random_folds_of_streamed_frequencies_raise(counts):
    model = fr.polr(FORMULA, dd.from_pandas(counts, npartitions=1), weights="n")
    with pytest.raises(fr.DataError, match="dividing weights among folds needs all the rows"):
        fr.cross_validate(model)


def test_binomial_model_shares_the_folds_and_the_deviance(counts):
    formula = "I(grade > 0) ~ dose"
    logistic = fr.glm(formula, counts, "binomial", weights="n")
    table = fr.cross_validate(logistic, fr.multinom(formula, counts, weights="n"), folds=3)
    assert_allclose(*table["deviance"], rtol=1e-7)
    assert "Compare the MSE" not in str(table)
