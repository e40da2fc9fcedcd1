"""Streamed files and Dask give the model that the same rows give in memory."""

import gzip
import os
import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import formreg as fr
from formreg.data.dataset import file_source
from formreg.data.readers import csv_reader
from tests.datasets import simulate_dataset

FORMULA = "y ~ poly(x, 2) * g + ns(z, df=3) + I(u - median(u)) + h"
# Sorted, so that levels first appear late, and with a run of missing values.
DATA = (
    simulate_dataset(600, level_count=8)
    .sort_values("g", ignore_index=True)
    .assign(fold=np.arange(600) % 4)
)
DATA.loc[100:160, "x"] = np.nan

COMPUTATIONS = {
    "weights": lambda d: fr.lm(FORMULA, d, weights="w", subset="u < 1").tidy(),
    "HC3": lambda d: fr.lm(FORMULA, d, vcov="HC3").anova(type=2),
    "HAC": lambda d: fr.lm("y ~ x", d, vcov="HAC", lags=70).se,
    "clusters": lambda d: fr.lm("y ~ x + g", d, cluster=["h", "count"]).vcov,
    "nested": lambda d: fr.anova(fr.lm("y ~ z", d), fr.lm("y ~ x + poly(z, 2)", d), rows="common"),
    "step": lambda d: fr.lm("y ~ x", d).step(scope="~ (x + z + u + g)^2").coef,
    "best subsets": lambda d: fr.lm("y ~ x + z + u + g", d).best_subsets().table["bic"],
    "means": lambda d: fr.lm("y ~ x * g", d).pairwise("g"),
    "lasso": lambda d: fr.lasso("y ~ x + z + h", d, folds="fold").cv,
    "ridge": lambda d: fr.ridge("y ~ x + z + h", d, folds="fold").coef,
    "glm": lambda d: fr.glm("event ~ x + g", d, "binomial").glance(),
    "cross-validation": lambda d: fr.cross_validate(fr.lm("y ~ scale(x) + g", d), folds="fold"),
}


def split_data(split_indices):
    return [
        DATA[start:stop]
        for start, stop in zip([0, *split_indices], [*split_indices, len(DATA)], strict=True)
    ]


def create_dask_frame(split_indices):
    return dd.from_delayed(
        [dask.delayed(partition) for partition in split_data(split_indices)], meta=DATA[:0]
    )


def assert_values_close(actual, expected):
    assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=1e-9, atol=1e-11)


@pytest.fixture
def files(tmp_path, streamed):
    for index, partition in enumerate(split_data([110, 150, 150, 400])):
        partition.to_parquet(tmp_path / f"{index}.parquet", row_group_size=90, index=False)
    return str(tmp_path / "*.parquet")


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as connected:
        yield connected


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_streamed_parquet_matches_in_memory_result(files, name):
    assert_values_close(COMPUTATIONS[name](files), COMPUTATIONS[name](DATA))


def test_streamed_csv_matches_in_memory_fit(tmp_path, streamed):
    DATA.to_csv(tmp_path / "d.csv", index=False)
    assert_values_close(fr.lm(FORMULA, tmp_path / "d.csv").tidy(), fr.lm(FORMULA, DATA).tidy())


@settings(max_examples=8)
@given(st.lists(st.integers(0, 600), max_size=10).map(sorted))
def test_dask_fit_is_invariant_to_partitioning(split_indices):
    with dask.config.set(scheduler="synchronous"):
        assert_values_close(
            fr.lm(FORMULA, create_dask_frame(split_indices)).tidy(), fr.lm(FORMULA, DATA).tidy()
        )


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_dask_cluster_matches_in_memory_result(client, name):
    with dask.config.set(scheduler=client):
        assert_values_close(
            COMPUTATIONS[name](create_dask_frame([0, 110, 150, 599])), COMPUTATIONS[name](DATA)
        )


def test_dask_fit_recovers_from_worker_failure(client, tmp_path):
    def stop_worker_once(partition):
        if len(partition) and partition.index[0] == 300 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return partition

    frame = create_dask_frame([100, 200, 300, 400]).map_partitions(stop_worker_once, meta=DATA[:0])
    with dask.config.set(scheduler=client):
        assert_values_close(fr.lm("y ~ x + z", frame).tidy(), fr.lm("y ~ x + z", DATA).tidy())
    assert (tmp_path / "crashed").exists()


def test_dask_result_size_is_independent_of_row_count():
    def measure_result_bytes(row_count):
        sizes = []

        def record_result_size(graph, keys, **options):
            results = dask.get(graph, keys)
            sizes.append(len(pickle.dumps(results)))
            return results

        with dask.config.set(scheduler=record_result_size):
            fr.lm(
                "y ~ x + z + u + g + h + w",
                dd.from_pandas(simulate_dataset(row_count), npartitions=2),
            )
        return max(sizes)

    assert measure_result_bytes(50_000) < measure_result_bytes(500) + 50 < 3000


def test_predict_is_lazy_for_dask_and_streams_to_file(files, tmp_path):
    model = fr.lm(FORMULA, DATA)
    expected = model.predict(DATA, "confidence")
    lazy = model.predict(create_dask_frame([0, 110, 150]), "confidence")
    assert isinstance(lazy, dd.DataFrame)
    pd.testing.assert_frame_equal(lazy.compute(scheduler="synchronous"), expected)
    assert_values_close(model.predict(files, "confidence"), expected)
    model.predict(files, "confidence", to=tmp_path / "out.csv")
    assert_values_close(pd.read_csv(tmp_path / "out.csv"), expected)
    with pytest.raises(fr.OptionError, match="will not be overwritten"):
        model.predict(files, to=tmp_path / "0.parquet")


def test_influence_raises_for_streamed_source(files):
    with pytest.raises(fr.DataError, match="read in chunks"):
        fr.lm("y ~ x", files).influence()


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(bytes(300) + path.read_bytes()[300:]),
        lambda path: DATA.drop(columns="z").to_parquet(path),
        lambda path: DATA.assign(x="text").to_parquet(path),
    ],
    ids=["truncated", "overwritten", "other columns", "other types"],
)
def test_error_names_corrupt_file(files, tmp_path, corrupt_file):
    corrupt_file(tmp_path / "3.parquet")
    with pytest.raises(fr.DataError, match=r"3\.parquet"):
        fr.lm("y ~ x", files)


def test_error_names_file_modified_between_passes(files, tmp_path):
    model = fr.lm("y ~ x", files)
    DATA[:7].to_parquet(tmp_path / "3.parquet", index=False)
    with pytest.raises(fr.DataError, match=r"3\.parquet.*changed"):
        model.update(vcov="HC1")


def test_per_file_categories_keep_file_order(tmp_path, streamed):
    for index, level in enumerate(["low", "mid", "high"]):
        dose = pd.Categorical([level] * 2, ordered=True)
        pd.DataFrame({"dose": dose, "y": [0.0, index]}).to_parquet(tmp_path / f"{index}.parquet")
    files = fr.File(tmp_path / "*.parquet")
    pd.testing.assert_series_equal(
        fr.lm("y ~ dose", files).coef, fr.lm("y ~ dose", files.read()).coef
    )


@pytest.mark.parametrize(
    ("level", "line_end"), [("a", "\n"), ("a", "\r\n"), ("a", "\r"), ("a\nb", "\n")]
)
def test_streamed_csv_glm_matches_in_memory_for_any_line_end(
    d, tmp_path, level, line_end, streamed
):
    d, path = d.replace({"a": level}), tmp_path / "d.csv"
    path.write_bytes(
        f"Trial 7{line_end}{d.to_csv(index=False, lineterminator=line_end)}  ".encode()
    )
    streamed_model = fr.glm("count ~ poly(x, 2) + g", path, "poisson")
    with pytest.raises(fr.DataError, match="read in chunks"):
        streamed_model.influence()
    extended = pickle.loads(pickle.dumps(streamed_model)).update(". ~ . + z")
    for model in (streamed_model, extended, streamed_model.update(". ~ . + z")):
        pd.testing.assert_frame_equal(model.tidy(), model.update(data=d).tidy(), rtol=1e-7)


def test_large_csv_is_held_in_memory_if_used_columns_fit(d, tmp_path, monkeypatch):
    d.to_csv(path := tmp_path / "d.csv", index=False)
    monkeypatch.setattr(file_source, "STREAM_ABOVE_BYTES", 2 * d.size)
    model = fr.lm("y ~ x", path)
    assert_values_close(model.influence(), fr.lm("y ~ x", d).influence())
    assert_values_close(model.update(". ~ . + z").coef, fr.lm("y ~ x + z", d).coef)
    d.assign(u=0.5).to_csv(path, index=False)
    with pytest.raises(fr.DataError, match=r"d\.csv.*changed"):
        model.update(". ~ . + u")


def test_error_shows_ragged_row_in_last_block(d, tmp_path, streamed):
    (path := tmp_path / "d.csv").write_text(d.to_csv(index=False) + "1,2\n")
    with pytest.raises(fr.DataError, match="this row has 2: '1,2'"):
        fr.lm("y ~ x", path)


@pytest.mark.parametrize("level", [0, 9])
def test_memory_estimate_is_independent_of_compression(tmp_path, monkeypatch, level):
    monkeypatch.setattr(csv_reader, "_SAMPLED_BYTES", 2**19)
    text = simulate_dataset(20_000).to_csv().encode()
    (plain := tmp_path / "d.csv").write_bytes(text)
    (compressed := tmp_path / "d.csv.gz").write_bytes(gzip.compress(text, level))
    sizes = [
        csv_reader.CsvReader(p, fr.File(p)).estimate_memory_bytes() for p in (plain, compressed)
    ]
    assert_allclose(*sizes, rtol=0.3)
