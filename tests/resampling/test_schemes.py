"""Each scheme draws the samples that its model's assumptions call for."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import formreg as fr
from formreg.estimators import batch_refitting
from formreg.resampling import replicates
from formreg.resampling.scheme import ResamplingScheme
from tests.datasets import simulate_dataset, simulate_grouped_dataset


def draw_indices(unit_count, count=3):
    """Return the units of the first `count` case samples for seed 0."""
    return np.random.default_rng(0).integers(unit_count, size=(count, unit_count))


def test_case_replicates_are_fits_to_resampled_rows(d):
    d.loc[3, "x"] = np.nan
    model = fr.lm("y ~ x * g + offset(z)", d, weights="w", subset="u < 1")
    used = d.loc[model.fitted.index]
    expected = [model.update(data=used.iloc[rows]).coef for rows in draw_indices(len(used))]
    assert_allclose(model.bootstrap(3).replicates, expected, rtol=1e-10)


@pytest.mark.parametrize("fit", [fr.lm, fr.rlm])
def test_transforms_keep_their_state(d, fit):
    model = fit("y ~ poly(x, 2) + scale(z) + ns(u, df=2) + lag(w)", d)
    columns = model.model_matrix().drop(columns="Intercept").set_axis(list("abcdef"), axis=1)
    expected = fit("y ~ .", columns.assign(y=d.y)).bootstrap(3).replicates
    assert_allclose(model.bootstrap(3).replicates, expected, rtol=1e-6)


BATCH_CASES = {
    "least_squares": ("y ~ x * g + offset(z)", {"weights": "w"}),
    "no_intercept": ("y ~ 0 + x + I(2 * x) + z", {}),
    "logit": ("event == 1 ~ x + g", {"family": "binomial"}),
    "probit": ("cbind(count, 3 + event) ~ x", {"family": "binomial", "link": "probit"}),
    "frequencies": ("event ~ x", {"family": "binomial", "weights": "count + 1"}),
    "poisson": ("count ~ x + offset(log(w))", {"family": "poisson"}),
    "gamma": ("I(count + 1) ~ x", {"family": "gamma", "link": "log", "weights": "w"}),
    "inverse_gaussian": ("w ~ x", {"family": "inverse_gaussian"}),
    "fixed_theta": ("count ~ x", {"family": "negative_binomial", "theta": 2}),
}


@pytest.mark.parametrize(("formula", "options"), BATCH_CASES.values(), ids=BATCH_CASES)
def test_batches_equal_separate_fits(formula, options, monkeypatch):
    data = simulate_dataset(level_count=20)
    model = (fr.glm if "family" in options else fr.lm)(formula, data, **options)
    calls = [{"method": method} for method in model._result.get_resampling_rules().methods]
    calls.append({"cluster": "h"})
    in_one_batch = [model.bootstrap(5, **call).replicates for call in calls]
    monkeypatch.setattr(replicates, "_BATCH_ROW_COUNT", 2 * len(data))
    monkeypatch.setattr(batch_refitting, "_MAX_PRODUCT_CELL_COUNT", 0)
    in_small_batches = [model.bootstrap(5, **call).replicates for call in calls]
    monkeypatch.setattr(ResamplingScheme, "_create_refitter", lambda *arguments: None)
    for call, first, second in zip(calls, in_one_batch, in_small_batches, strict=True):
        assert_frame_equal(first, second, rtol=1e-11)
        assert_frame_equal(first, model.bootstrap(5, **call).replicates, rtol=1e-6)


def test_batches_are_accurate_on_an_ill_conditioned_design(d):
    d["year"] = 2000 + np.arange(len(d)) % 20
    raw = fr.lm("y ~ year + I(year**2) + I(year**3)", d).bootstrap(20).replicates
    centered = fr.lm("y ~ poly(year - 2010, 3, raw=True)", d).bootstrap(20).replicates
    assert_allclose(raw.iloc[:, -1], centered.iloc[:, -1], rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("method", "vcov"), [("residual", None), ("parametric", None), ("wild", "HC2"), ("case", "HC1")]
)
def test_se_approaches_the_analytic_value(method, vcov):
    data = simulate_dataset(400).assign(y=lambda data: data.y + data.x * data.u)
    model = fr.lm("y ~ x + z", data, weights="w", vcov=vcov)
    assert_allclose(model.bootstrap(3000, method=method).se, model.se, rtol=0.06)


@pytest.mark.parametrize(
    ("formula", "options"), list(BATCH_CASES.values())[2:], ids=list(BATCH_CASES)[2:]
)
def test_parametric_se_approaches_the_wald_se(formula, options):
    model = fr.glm(formula, simulate_dataset(400), **options)
    assert_allclose(model.bootstrap(500, method="parametric").se, model.se, rtol=0.15)


@pytest.mark.parametrize("method", ["case", "wild"])
def test_clustered_model_resamples_its_clusters(method):
    data = simulate_dataset(100).reset_index().loc[lambda data: data.index.repeat(4)]
    model = fr.lm("y ~ x", data, cluster="index")
    bootstrap = model.bootstrap(method=method)
    assert_allclose(bootstrap.se, model.se, rtol=0.07)
    for cluster in ("index", data["index"].to_numpy()):
        actual = fr.lm("y ~ x", data).bootstrap(method=method, cluster=cluster)
        assert_frame_equal(actual.replicates, bootstrap.replicates)


def test_cluster_array_aligns_with_the_used_rows():
    data = simulate_dataset(level_count=20)
    model = fr.lm("y ~ x", data, subset="u < 1")
    actual = model.bootstrap(3, cluster=data.h.iloc[::-1]).replicates
    assert_frame_equal(actual, model.bootstrap(3, cluster="h").replicates)


def stack_clusters(data, draw):
    """Return the clusters `draw` of the column h, with a new label for each copy."""
    groups = [group for _, group in data.groupby("h")]
    return pd.concat([groups[index].assign(h=copy) for copy, index in enumerate(draw)])


@pytest.mark.parametrize("random_part", ["(x | h)", "(1 | h/g)"])
def test_group_that_is_drawn_twice_becomes_two_groups(random_part):
    data = simulate_grouped_dataset()
    model = fr.lmer(f"y ~ x + {random_part}", data)
    fits = [model.update(data=stack_clusters(data, draw)) for draw in draw_indices(15)]
    bootstrap = model.bootstrap(3, method="case")
    assert_allclose(bootstrap.replicates, [fit.coef for fit in fits], rtol=1e-6)
    sigmas = bootstrap.other_parameters.replicates["sigma"]
    assert_allclose(sigmas, [fit.sigma for fit in fits], rtol=1e-6)


def test_search_by_clustered_tests_counts_each_copy_as_a_cluster():
    data = simulate_grouped_dataset()

    def select_model(rows):
        return fr.lm("y ~ x + u + w + count", rows, cluster="h").step(criterion="p", stay=0.3)

    actual = select_model(data).bootstrap(12).replicates
    fits = [select_model(stack_clusters(data, draw)) for draw in draw_indices(15, 12)]
    assert_allclose(actual, [fit.coef.reindex(actual.columns, fill_value=0) for fit in fits])


def test_mixed_model_simulates_new_random_effects():
    model = fr.lmer("y ~ x + (x | h)", simulate_grouped_dataset())
    bootstrap = model.bootstrap(60)
    assert bootstrap.method == "parametric"
    assert_allclose(bootstrap.se, model.se, rtol=0.2)
    assert (bootstrap.other_parameters.bias.filter(regex="SD|sigma").abs() < 0.1).all()


def test_hac_model_resamples_blocks():
    noise = np.random.default_rng(0).normal(size=(2, 1004))
    x, errors = (np.convolve(row, np.ones(5), "valid") for row in noise)
    model = fr.lm("y ~ x", {"x": x, "y": x + errors}, vcov="HAC", lags=9)
    assert_allclose(model.bootstrap(1000).se, model.se, rtol=0.08)
    with pytest.raises(fr.OptionError, match=r"'wild'.*vcov='HAC'"):
        model.bootstrap(method="wild")


def test_weights_of_a_binary_response_are_frequencies():
    table = {"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [60, 40, 30, 70]}
    model = fr.glm("y ~ x", table, "binomial", weights="n")
    assert_allclose(model.bootstrap().se, model.se, rtol=0.06)


def test_crossed_groupings_have_no_case_bootstrap(d):
    mixed = fr.lmer("y ~ x + (1 | g) + (1 | h)", d)
    with pytest.raises(fr.OptionError, match=r"'case'.*crossed"):
        mixed.bootstrap(method="case")
    with pytest.warns(fr.FormregWarning, match="groups of 'g' do not lie within the clusters"):
        mixed.bootstrap(2, cluster="h")
    with pytest.raises(fr.OptionError, match="Pass one grouping as cluster="):
        fr.lm("y ~ x", d, cluster=["g", "h"]).bootstrap()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicates": 1}, "replicates must be an integer >= 2"),
        ({"seed": None}, "seed must be an integer"),
        ({"method": "pairs"}, "method must be one of"),
        ({"method": "residual", "cluster": "h"}, "'residual'.*lm with cluster="),
        ({"cluster": "g + h"}, "one grouping, but cluster has 2"),
    ],
)
def test_invalid_option_is_named(d, options, message):
    with pytest.raises(fr.OptionError, match=message):
        fr.lm("y ~ x", d).bootstrap(**options)


def test_parametric_method_needs_a_distribution(d):
    with pytest.raises(fr.OptionError, match="quasipoisson"):
        fr.glm("count ~ x", d, "quasipoisson").bootstrap(method="parametric")
    with pytest.raises(fr.OptionError, match="weights="):
        fr.glm("count ~ x", d, "poisson", weights="w").bootstrap(method="parametric")


def test_streamed_file_is_refused_by_name(d, tmp_path, streamed):
    d.to_csv(tmp_path / "d.csv")
    with pytest.raises(fr.DataError, match="bootstrap needs all the rows in memory"):
        fr.lm("y ~ x", tmp_path / "d.csv").bootstrap()


@pytest.mark.parametrize(("level_count", "unit_name"), [(40, "40 clusters of h"), (6, "120 rows")])
def test_short_panel_is_resampled_by_level(level_count, unit_name):
    model = fr.lm("y ~ x | g + h", simulate_dataset(level_count=level_count))
    assert unit_name in str(model.bootstrap(2))


def test_saturated_model_can_only_be_simulated():
    model = fr.glm("cbind(a, b) ~ x", {"a": [60, 30], "b": [40, 70], "x": [0, 1]}, "binomial")
    with pytest.raises(fr.FitError, match=r"df_resid > 0.*method='parametric'"):
        model.bootstrap()
    assert_allclose(model.bootstrap(method="parametric").se, model.se, rtol=0.06)


@pytest.mark.parametrize("fit", [fr.polr, fr.multinom])
def test_categorical_response_is_resampled_by_observation_or_simulated(fit):
    table = pd.DataFrame({"x": [0, 0, 0, 1, 1, 1], "y": [1, 2, 3] * 2})
    table["n"] = [50, 30, 20, 25, 35, 40]
    weighted = fit("y ~ x", table, weights="n")
    assert_allclose(weighted.bootstrap(60).se, weighted.se, rtol=0.3)
    expanded = fit("y ~ x", table.loc[table.index.repeat(table.n)])
    assert_allclose(expanded.bootstrap(60, method="parametric").se, weighted.se, rtol=0.3)


def test_gls_resamples_whole_series():
    data = simulate_grouped_dataset().assign(time=lambda data: data.groupby("h").cumcount())
    model = fr.gls("y ~ x", data, correlation="ar1", group="h", time="time")
    fits = [model.update(data=stack_clusters(data, draw)) for draw in draw_indices(15)]
    bootstrap = model.bootstrap(3)
    assert_allclose(bootstrap.replicates, [fit.coef for fit in fits], rtol=1e-6)
    rhos = bootstrap.other_parameters.replicates["rho"]
    assert_allclose(rhos, [fit.rho for fit in fits], rtol=1e-6)


def test_gls_replicates_have_the_sd_of_each_stratum():
    data = simulate_dataset(90, level_count=8)
    data["y"] *= np.where(data.g == "a", 10, 1)
    replicates = fr.gls("y ~ x", data, variance_by="g").bootstrap(6).other_parameters.replicates
    fits = [fr.gls("y ~ x", data.iloc[rows], variance_by="g") for rows in draw_indices(90, 6)]
    assert list(replicates) == ["sigma[a]", "sigma[b]", "sigma[c]"]
    assert_allclose(replicates, [fit.sigma * fit.sd_ratios for fit in fits], rtol=1e-5)


def test_gls_stratum_outside_a_cluster_sample_has_no_sd():
    data = simulate_dataset(240, level_count=6)
    data["y"] *= 3.0 ** data.groupby("h").ngroup()
    model = fr.gls("y ~ 1", data, variance_by="h")
    bootstrap = model.bootstrap(6, cluster="h")
    assert bootstrap.failure_count == 0
    ratios = bootstrap.other_parameters.replicates / bootstrap.other_parameters.estimates
    is_drawn = [np.isin(range(6), clusters) for clusters in draw_indices(6, 6)]
    assert np.array_equal(ratios.notna(), is_drawn)
    assert ratios.min(axis=None) > 0.5 and ratios.max(axis=None) < 2
