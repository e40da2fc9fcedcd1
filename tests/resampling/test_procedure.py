"""A replicate repeats the search and the tuning, or is counted as a failure."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.design.sample import Sample
from formreg.estimators.tuning.folds import FoldOptions
from formreg.resampling.frames import copy_frame_rows
from formreg.resampling.procedure import FittingProcedure
from tests.resampling.test_schemes import draw_indices

SEARCHES = {
    "backward": lambda data: fr.lm("y ~ x * g + u + w", data).step(),
    "forward": lambda data: fr.lm("y ~ 1", data).step("forward", scope="~ x + u + w + h"),
    "subsets": lambda data: fr.lm("y ~ x + u + w + h", data).best_subsets().best("aic"),
    "chained": lambda data: fr.lm("y ~ x + u", data).step().step("both", scope="~ . + w + z"),
    "absorbed": lambda data: fr.lm("y ~ x + u + w | h", data).step(),
    "multinomial": lambda data: fr.multinom("g ~ y + x + z + u", data).step(),
    "logistic": lambda data: fr.glm("event ~ x + u + g", data, "binomial").step(),
}


@pytest.mark.parametrize("select_model", SEARCHES.values(), ids=SEARCHES)
def test_replicate_repeats_the_search(d, select_model):
    bootstrap = select_model(d).bootstrap(8)
    fits = [select_model(d.iloc[rows]) for rows in draw_indices(len(d), 8)]
    columns, frequency = bootstrap.replicates.columns, bootstrap.selection_frequency
    expected = [fit.coef.reindex(columns, fill_value=0) for fit in fits]
    assert_allclose(bootstrap.replicates, expected, rtol=1e-7)
    assert "u" in frequency and len({tuple(fit.terms) for fit in fits}) > 1
    for term in frequency.index:
        assert frequency[term] == np.mean([term in fit.terms for fit in fits])


def test_recoded_submodel_is_expressed_in_the_columns_of_the_scope(d):
    # Without an intercept, dropping h changes the coding of g from contrasts to indicators.
    full = fr.lm("y ~ 0 + h + g + x + z", d)
    replicates = full.step().bootstrap(6).replicates
    fits = [full.update(data=d.iloc[rows]).step() for rows in draw_indices(len(d), 6)]
    assert any("h" not in fit.terms for fit in fits)
    assert_allclose(replicates @ full.model_matrix().T, [fit.predict(d) for fit in fits])


def test_new_responses_after_a_search_come_from_the_whole_scope(d):
    full = fr.lm("y ~ x + z + g + u", d)
    d["y"] += d.u * (1.3 * full.se["u"] - full.coef["u"])
    selected = full.update(data=d).step()
    assert "u" not in selected.terms
    # If its coefficient were 0, AIC would select u with probability 0.16.
    assert selected.bootstrap(100, method="residual").selection_frequency["u"] > 0.3


def test_lasso_is_tuned_again_and_reports_its_terms(d):
    bootstrap = fr.lasso("y ~ x + g + u", d, penalty="1se").bootstrap(10)
    assert bootstrap.other_parameters.replicates["penalty"].nunique() > 1
    is_nonzero = bootstrap.replicates != 0
    assert bootstrap.selection_frequency["u"] == is_nonzero["u"].mean() < 1
    assert bootstrap.selection_frequency["g"] == is_nonzero.filter(like="g[").any(axis=1).mean()
    assert fr.ridge("y ~ x + u", d, penalty=1).bootstrap(2).selection_frequency is None


@pytest.mark.parametrize("rule", [None, 3, "loo", "h", np.arange(120) % 5])
def test_copies_of_a_row_share_a_fold(d, rule):
    rows = draw_indices(len(d))[0]
    frame = copy_frame_rows(fr.lm("y ~ x", d)._result.get_frame(), rows)
    splitter = FoldOptions(rule).create_splitter(Sample.wrap_frame(frame))
    folds = splitter.assign_folds(frame)
    assert len(set(zip(rows, folds, strict=True))) == len(set(rows))
    assert set(folds) == set(range(splitter.fold_count))


def test_knn_replicates_are_predictions_and_copies_do_not_favor_one_neighbor(d):
    bootstrap = fr.knn("u ~ x + z", d).bootstrap(5)
    assert bootstrap.replicates.columns.equals(d.index)
    assert bootstrap.other_parameters.replicates["k"].min() > 3


@pytest.mark.parametrize(
    ("fit", "term", "reason"),
    [
        (fr.lm, "C(rare)", r"a level of C\(rare\) had no rows"),
        (fr.lm, "rare", "the design lost rank"),
        (lambda *arguments: fr.lm(*arguments).step(), "rare", "the design lost rank"),
        (lambda *arguments: fr.group_lasso(*arguments, penalty=1), "C(rare)", "a level of"),
    ],
)
def test_sample_without_the_rare_rows_fails(d, fit, term, reason):
    d["rare"] = (d.index >= 2).astype(int)
    expected = np.flatnonzero((draw_indices(len(d), 40) < 2).any(axis=1))
    with pytest.warns(fr.FormregWarning, match=f"{40 - len(expected)} of 40 .*{reason}"):
        bootstrap = fit(f"y ~ x + {term}", d).bootstrap(40)
    assert bootstrap.replicates.index.tolist() == expected.tolist()
    assert bootstrap.failure_count == 40 - len(expected)
    assert "failed" in str(bootstrap)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_separated_sample_fails(link):
    data = {"x": np.arange(20), "y": np.array([0] * 8 + [1, 0, 1, 0] + [1] * 8)}
    with pytest.warns(fr.FormregWarning, match="separation"):
        bootstrap = fr.glm("y ~ x", data, "binomial", link).bootstrap(20)
    has_overlap = [
        rows[data["y"][rows] == 0].max() > rows[data["y"][rows] == 1].min()
        for rows in draw_indices(20, 20)
    ]
    assert bootstrap.replicates.index.tolist() == np.flatnonzero(has_overlap).tolist()


def test_separated_model_is_refused():
    with pytest.warns(fr.FormregWarning, match="separation"):
        model = fr.glm("y ~ x", {"x": range(6), "y": [0, 0, 0, 1, 1, 1]}, "binomial")
    with pytest.raises(fr.FitError, match="bootstrap needs finite estimates"):
        model.bootstrap()


def test_error_names_the_cause_if_every_replicate_fails(d):
    d["firm"] = d.index % 30
    with pytest.raises(fr.FitError, match=r"10 of 10 .* a level of C\(firm\)"):
        fr.lm("y ~ x + C(firm)", d).bootstrap(10, cluster="firm")


def test_keyboard_interrupt_stops_the_run(d, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(FittingProcedure, "fit_frame", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fr.rlm("y ~ x", d).bootstrap()


@pytest.mark.parametrize("fit", [fr.polr, fr.multinom])
def test_sample_without_a_level_of_the_response_fails(d, fit):
    d["grade"] = np.where(d.index == 0, 0, 1 + d.index % 2)
    d.loc[0, "x"] = 0.0
    with pytest.warns(fr.FormregWarning, match="a level of the response"):
        bootstrap = fit("grade ~ x", d).bootstrap(8)
    expected = np.flatnonzero((draw_indices(len(d), 8) == 0).any(axis=1))
    assert bootstrap.replicates.index.tolist() == expected.tolist()


@pytest.mark.parametrize("fit_function", [fr.lasso, fr.ridge])
def test_penalized_coefficient_of_an_absent_level_is_zero(d, fit_function):
    data = d.assign(pair=np.arange(len(d)) // 2)
    model = fit_function("y ~ x + C(pair)", data, penalty=0.05)
    bootstrap = model.bootstrap(3)
    assert bootstrap.failure_count == 0
    design = np.asarray(model.model_matrix())[:, 1:]
    columns = pd.DataFrame(design).add_prefix("column").assign(y=data.y.to_numpy())
    fits = [
        fit_function("y ~ .", columns.iloc[rows], penalty=0.05) for rows in draw_indices(len(d), 3)
    ]
    assert_allclose(bootstrap.replicates, [fit.coef for fit in fits], atol=1e-8)
