"""Measures and plots for binary responses."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import brier_score_loss, roc_auc_score

import formreg as fr
from formreg.postestimation import classification
from tests.datasets import simulate_dataset


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), terms=st.sampled_from(["1", "g", "x + g", "round(x)"]))
def test_weighted_measures_match_scikit_learn(seed, terms):
    data = simulate_dataset(seed=seed)
    model = fr.glm(f"event ~ {terms}", data, "quasibinomial", weights="w")
    probabilities = model.fitted.round(12)
    assert model.auc == pytest.approx(
        roc_auc_score(data.event, probabilities, sample_weight=data.w)
    )
    expected = brier_score_loss(data.event, probabilities, sample_weight=data.w)
    assert model.brier == pytest.approx(expected)


def test_counts_give_the_measures_of_their_rows(d):
    counts = d.groupby(["g", "h"]).event.agg(events="sum", total="size").reset_index()
    grouped = fr.glm("cbind(events, total - events) ~ g + h", counts, "binomial")
    expanded = fr.glm("event ~ g + h", d, "binomial")
    for name in ("auc", "brier", "pseudo_r2"):
        assert getattr(grouped, name) == pytest.approx(getattr(expanded, name))


def test_measures_require_binomial_family(d):
    model = fr.lm("event ~ x", d)
    assert not hasattr(model, "brier")
    with pytest.raises(fr.OptionError, match=r"auc .* lm.*binomial"):
        _ = model.auc
    assert fr.lasso("event ~ x + z", d, family="binomial").auc > 0.6


@pytest.mark.filterwarnings("ignore::formreg.FormregWarning")
def test_mixed_model_has_auc_but_no_pseudo_r2(d):
    model = fr.glmer("event ~ x + (1 | h)", d, "binomial")
    assert model.auc == pytest.approx(roc_auc_score(d.event, model.fitted))
    with pytest.raises(fr.OptionError, match=r"pseudo_r2 .* glmer"):
        _ = model.pseudo_r2


def test_merged_table_has_bounded_size_and_close_auc(monkeypatch):
    monkeypatch.setattr(classification, "_MAX_MERGED_ROW_COUNT", 1000)
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(size=20_000)
    events = 1.0 * (rng.uniform(size=20_000) < probabilities)
    merged, *tables = (
        classification.OutcomeTable.tabulate_rows(
            probabilities[rows], events[rows], 1 - events[rows]
        )
        for rows in np.arange(20_000).reshape(40, -1)
    )
    for table in tables:
        merged = merged.merge_table(table)
    assert len(merged.probabilities) <= 1000
    assert merged.compute_auc() == pytest.approx(roc_auc_score(events, probabilities), abs=1e-3)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_cross_validation_scores_pooled_predictions(d, is_streamed, streamed, tmp_path):
    d = d.head(60).assign(h=np.arange(60) % 2)
    predictions = pd.concat(
        fr.glm("event ~ x + g", d[d.h != fold], "binomial").predict(d[d.h == fold])
        for fold in d.h.unique()
    ).sort_index()
    expected = [roc_auc_score(d.event, predictions), ((predictions > 0.5) != d.event).mean()]
    d.to_csv(tmp_path / "d.csv", index=False)
    data = tmp_path / "d.csv" if is_streamed else d
    models = fr.lm("event ~ x", data), fr.glm("event ~ x + g", data, "binomial")
    table = fr.cross_validate(*models, folds="h").to_frame()
    assert_allclose(table[["auc", "error_rate"]], [[np.nan, np.nan], expected])


def test_plots_show_the_measures(d):
    model = fr.glm("event ~ x", d, "binomial")
    roc, calibration, residuals = (
        model.plot(kind, ax=Figure().subplots()).axes[0]
        for kind in ("roc", "calibration", "binned_residuals")
    )
    assert np.trapezoid(*roc.lines[-1].get_data()[::-1]) == pytest.approx(model.auc)
    deciles = pd.qcut(model.fitted, 10)
    means = d.assign(fitted=model.fitted).groupby(deciles)[["fitted", "event"]].mean()
    assert_allclose(calibration.lines[-1].get_xydata(), means)
    interval = stats.binomtest(round(12 * means.event.iloc[4]), 12).proportion_ci(method="wilson")
    assert_allclose(calibration.collections[0].get_segments()[4][:, 1], interval)
    assert_allclose(residuals.collections[-1].get_offsets()[:, 1], means.event - means.fitted)
