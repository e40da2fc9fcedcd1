"""No output replaces an input, no result reflects a later write, and nothing unused is stored."""

import copy
import os
import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from formreg.data import stores
from formreg.estimators.tuning import folds

OUTPUTS = {
    "save": lambda model, path: model.save(path),
    "predict": lambda model, path: model.predict({"x": [1]}, to=path),
    "summary": lambda model, path: model.summary().save(path),
    "coefficients": lambda model, path: model.summary().coefficients.save(path),
    "anova": lambda model, path: model.anova().save(path),
    "nested": lambda model, path: fr.anova(model.update("~ 1"), model).save(path),
    "test": lambda model, path: model.test("x = 0").save(path),
    "path": lambda model, path: model.step().path.save(path),
    "subsets": lambda model, path: model.best_subsets().table.save(path),
    "compare": lambda model, path: fr.compare(model).save(path),
    "cross_validate": lambda model, path: fr.cross_validate(model).save(path),
    "report": lambda model, path: fr.report(model, path=path),
    "loaded model": lambda model, path: save_and_load(model, path.parent).anova().save(path),
    "pickled model": lambda model, path: round_trip(model).anova().save(path),
    "pickled summary": lambda model, path: round_trip(model.summary()).save(path),
}
SHARING_TABLES = {
    "pandas": lambda arrays: pd.DataFrame(arrays, copy=False),
    "arrow": pa.table,
    "arrow-backed pandas": lambda arrays: pa.table(arrays).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "dict": dict,
}


def save_and_load(model, directory):
    model.save(directory / "m.json")
    return fr.load(directory / "m.json")


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("open_data", [str, dd.read_csv], ids=["file", "dask"])
def test_output_does_not_replace_input(d, tmp_path, output, open_data):
    d[["x", "y"]].to_csv(path := tmp_path / "study.csv", index=False)
    content = path.read_bytes()
    with pytest.raises(fr.OptionError, match=r"study\.csv is an input"):
        OUTPUTS[output](fr.lm("y ~ x", open_data(str(path))), path)
    assert path.read_bytes() == content


def test_input_is_protected_under_any_path(d, tmp_path, monkeypatch, read_mode):
    d.to_csv(path := tmp_path / "study.csv", index=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "symbolic.txt").symlink_to(path)
    (tmp_path / "hard.txt").hardlink_to(path)
    table = fr.lm("y ~ x", "stud*.csv").anova()
    for alias_path in ("./study.csv", f"../{tmp_path.name}/study.csv", "symbolic.txt", "hard.txt"):
        with pytest.raises(fr.OptionError, match="is an input"):
            table.save(alias_path)
    for _ in range(2):
        table.save("other.csv")
    assert "Residuals" in (tmp_path / "other.csv").read_text()


def test_predictions_do_not_replace_new_data(write_text):
    model = fr.lm("y ~ fit", {"fit": [1, 2], "y": [2, 4]})
    with pytest.raises(fr.OptionError, match="is an input"):
        model.predict(path := write_text("fit\n3\n"), to=path)
    with pytest.raises(fr.OptionError, match="is a data file"):
        model.save(path)


@pytest.mark.parametrize("library", SHARING_TABLES)
@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("write", ["one bit", "swap"])
@pytest.mark.parametrize("name", ["y", "z"])
def test_later_write_gives_fitted_values_or_raises(monkeypatch, library, is_copied, write, name):
    if not is_copied:
        monkeypatch.setattr(stores, "_COPIED_CELL_COUNT", 0)
        monkeypatch.setattr(stores, "_COPIED_ROW_COUNT", 0)
    arrays = dict(zip("xyz", np.random.default_rng(0).normal(size=(3, 70_000)), strict=True))
    expected = fr.lm("y ~ x", arrays)
    model = fr.lm("y ~ x", SHARING_TABLES[library](arrays))
    column = arrays[name]
    column[66_001:66_003] = (
        np.nextafter(column[66_001:66_003], 9) if write == "one bit" else column[[66_002, 66_001]]
    )
    for call in (
        lambda m: m.residuals,
        lambda m: m.update(". ~ . + z").augment()[name],
        lambda m: round_trip(m).augment()["y"],
    ):
        try:
            np.testing.assert_array_equal(call(model), call(expected))
        except fr.DataError as error:
            assert f"{name!r} has changed" in str(error)


@pytest.mark.parametrize("is_copied", [False, True])
def test_write_to_matrix_wrapped_by_wide_frame_is_isolated_or_raises(monkeypatch, is_copied):
    if not is_copied:
        monkeypatch.setattr(stores, "_COPIED_CELL_COUNT", 0)
        monkeypatch.setattr(stores, "_COPIED_ROW_COUNT", 0)
    matrix = np.random.default_rng(0).normal(size=(100, 70))
    frame = pd.DataFrame(matrix, columns=[f"x{index}" for index in range(70)], copy=False)
    model, expected = fr.lm("x0 ~ x1", frame), fr.lm("x0 ~ .", frame).rss
    matrix[3, 50] += 1
    if is_copied:
        assert model.update("x0 ~ " + " + ".join(frame.columns[1:])).rss == pytest.approx(expected)
    else:
        with pytest.raises(fr.DataError, match="'x50' has changed"):
            model.update(". ~ . + x50")


@pytest.mark.parametrize("column_count", [3, 40])
def test_small_frame_is_unmodified_and_isolated_from_writes(column_count):
    names = [f"x{index}" for index in range(column_count)]
    arrays = dict(zip(names, np.random.default_rng(0).normal(size=(column_count, 60)), strict=True))
    frame = pd.DataFrame(arrays, copy=False)
    model, expected = fr.lm("x0 ~ x1", frame), fr.lm("x0 ~ x1 + x2", arrays)
    assert list(frame.columns) == names
    arrays["x0"][3] = arrays["x2"][5] = 9.0
    assert model.update(". ~ . + x2").rss == expected.rss


def test_write_through_pandas_never_raises(d, monkeypatch):
    monkeypatch.setattr(stores, "_COPIED_CELL_COUNT", 0)
    monkeypatch.setattr(stores, "_COPIED_ROW_COUNT", 0)
    d = d.astype({"g": "category", "count": "Int64"})
    model, expected = fr.lm("y ~ x", d), fr.lm("y ~ x + z + g + count", d.copy())
    d.loc[:5, ["y", "z", "g", "count"]] = [0.0, 0.0, "a", 9]
    assert model.update(". ~ . + z + g + count").rss == expected.rss


@pytest.mark.parametrize("name", ["y", "z"])
@pytest.mark.parametrize("source", ["csv", "parquet", "delayed", "streamed"])
def test_rewritten_source_raises(d, tmp_path, request, source, name):
    table, path = d[["x", "y", "z"]], tmp_path / f"d.{'parquet' if source == 'parquet' else 'csv'}"
    write = table.to_parquet if source == "parquet" else table.to_csv
    write(path)
    if source == "streamed":
        request.getfixturevalue("streamed")
    data = {
        "csv": lambda: dd.read_csv(path),
        "parquet": lambda: dd.read_parquet(tmp_path),
        "delayed": lambda: dd.from_delayed([dask.delayed(lambda: table.copy())()], meta=table[:0]),
        "streamed": lambda: path,
    }[source]()
    model, status = fr.lm("y ~ x", data), path.stat()
    table.loc[[0, 1], name] = table.loc[[1, 0], name].to_numpy()
    write(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(fr.DataError, match="changed since"):
        model.update(". ~ . + z")


def test_shuffled_dask_frame_is_not_reported_as_changed(d):
    frame = dd.from_pandas(d, npartitions=4).map_partitions(lambda part: part.sample(frac=1))
    assert_allclose(fr.lm("y ~ x + g", frame, vcov="HC3").se, fr.lm("y ~ x + g", d, vcov="HC3").se)


@pytest.fixture
def confidential(d):
    """Rows 0 and 1 are excluded by `subset`, and row 2 by a missing value."""
    table = d[["y", "x", "z", "g", "w"]].assign(name=[f"SECRET-{i}" for i in range(len(d))])
    table.loc[:2, "g"] = "SECRET-level"
    table.loc[2, "y"] = np.nan
    return table


def fit_confidential(function, data, formula="y ~ poly(x, 2) + g", **options):
    env = {"withdrawn": ["SECRET-0", "SECRET-1"], "token": "SECRET-env"}
    return function(formula, data, subset="!(name %in% withdrawn)", env=env, **options)


@pytest.mark.parametrize("source", ["pandas", "categorical", "arrow", "polars", "csv", "dask"])
def test_pickle_holds_only_used_data(confidential, tmp_path, source):
    confidential.to_csv(tmp_path / "d.csv", index=False)
    index = pd.MultiIndex.from_arrays([["SECRET"] * 3 + ["ok"] * 117, range(120)])
    data = {
        "pandas": lambda: confidential.set_axis(index),
        "categorical": lambda: confidential.astype({"g": "category"}),
        "arrow": lambda: pa.table(confidential.astype({"g": "category"})),
        "polars": lambda: pl.from_pandas(confidential),
        "csv": lambda: tmp_path / "d.csv",
        "dask": lambda: dd.read_csv(tmp_path / "d.csv", blocksize=3000),
    }[source]()
    model = fit_confidential(fr.lm, data, weights="w")
    results = [
        model.summary(),
        model.anova(),
        fr.compare(model),
        model.best_subsets(),
        model.step(),
    ]
    for result in (model, *results):
        assert b"SECRET" not in pickle.dumps(result)
        assert str(round_trip(result)) == str(result)
    restored = round_trip(round_trip(model))
    for call in (
        lambda m: m.summary(),
        lambda m: m.update(vcov="HC3").summary(),
        lambda m: m.update(". ~ . - g").summary(),
        lambda m: m.means("g"),
        lambda m: fr.cross_validate(m),
        lambda m: round_trip(m.best_subsets()).best("aic").summary(),
    ):
        assert str(call(restored)) == str(call(model))
    for call in (
        lambda: restored.update(". ~ . + z"),
        lambda: restored.add1("~ . + z"),
        lambda: restored.update(subset=None),
        lambda: restored.update(". ~ . + scale(w)"),
        lambda: restored.update("x ~ g"),
    ):
        with pytest.raises(fr.DataError, match="data="):
            call()


@pytest.mark.parametrize("function", [fr.glm, fr.lasso, fr.pcr, fr.knn])
def test_every_estimator_pickles_only_used_data(confidential, function):
    labels = np.array(["SECRET"] * 3 + ["a", "b", "c"] * 39)
    options = {"cluster": labels} if function is fr.glm else {"folds": labels}
    model = fit_confidential(function, confidential, **options)
    assert b"SECRET" not in pickle.dumps(model)
    restored = round_trip(model)
    pd.testing.assert_series_equal(restored.residuals, model.residuals)
    assert str(restored.update().summary()) == str(model.update().summary())


def test_pickled_summary_holds_no_rows(d):
    large = pd.concat([d] * 100)
    assert len(pickle.dumps(fr.lm("y ~ x", large).summary())) < 3000


def test_pickle_keeps_env_arrays_and_rows_that_ranks_need(d):
    d.loc[0, "y"] = np.nan
    model = fr.lm("y ~ rank(x) + v + I(k * z)", d, subset="u > -1", env={"v": d.w, "k": 2})
    assert_allclose(round_trip(model).update().coef, model.coef)
    assert copy.deepcopy(model).update(". ~ . + g").rank == 6


def test_pickle_of_streamed_file_holds_no_rows(confidential, tmp_path, streamed):
    confidential[3:].to_csv(path := tmp_path / "d.csv", index=False)
    model = fr.lm("y ~ x + g", path, subset="z > 0", env={"token": "SECRET"})
    content = pickle.dumps(model)
    assert b"SECRET" not in content
    assert_allclose(pickle.loads(content).update(vcov="HC1").coef, model.coef)
    path.unlink()
    assert_allclose(pickle.loads(content).coef, model.coef)


def test_saved_model_omits_subset_entries(confidential, tmp_path):
    model = fit_confidential(fr.lm, confidential)
    model.save(path := tmp_path / "m.json")
    assert "SECRET" not in path.read_text()
    with pytest.raises(fr.DataError, match=r"env=\{'withdrawn'"):
        fr.load(path, data=confidential)
    loaded = fr.load(path, data=confidential, env={"withdrawn": ["SECRET-0", "SECRET-1"]})
    pd.testing.assert_series_equal(loaded.residuals, model.residuals)


def test_refit_without_saved_fold_labels_raises(d, tmp_path):
    labels = np.arange(len(d)) % 3
    lasso = fr.lasso("y ~ x + z", d, folds=labels)
    lasso.save(tmp_path / "lasso.json")
    fr.lm("y ~ x + z", d).step(criterion="cv", folds=labels).save(tmp_path / "step.json")
    loaded, selected = (fr.load(tmp_path / f"{name}.json", data=d) for name in ("lasso", "step"))
    for call in (loaded.update, lambda: fr.cross_validate(selected)):
        with pytest.raises(fr.DataError, match="fold labels"):
            call()
    assert loaded.update(folds=labels).penalty == lasso.penalty


@pytest.mark.parametrize("block_row_count", [2**20, 16])
@pytest.mark.parametrize(
    "call",
    [
        lambda data: fr.lasso("y ~ x + z", data, subset="u < 1", seed=3).cv["error"],
        lambda data: fr.lasso("event ~ x", data, family="binomial", folds=3).cv["error"],
        lambda data: fr.cross_validate(fr.ridge("y ~ x + z", data, folds=3), folds=3)["mse"],
    ],
)
def test_random_folds_do_not_depend_on_partitions(
    d, tmp_path, monkeypatch, streamed, block_row_count, call
):
    monkeypatch.setattr(folds, "BLOCK_ROW_COUNT", block_row_count)
    d.loc[30:50, "x"] = np.nan
    d.to_parquet(tmp_path / "d.parquet", row_group_size=50)
    with dask.config.set(scheduler="synchronous"):
        for data in (dd.from_pandas(d, npartitions=2), tmp_path / "d.parquet"):
            assert_allclose(call(data), call(d), rtol=1e-6)


def test_default_fold_count_is_at_most_row_count(d):
    assert "9-fold" in str(fr.lasso("y ~ x + z", d[:9]).summary())
    with pytest.raises(fr.OptionError, match="10 folds but only 9 rows"):
        fr.lasso("y ~ x + z", d[:9], folds=10)


@pytest.mark.parametrize("is_array", [False, True])
def test_two_fold_labels_in_nested_cross_validation_raise(d, is_array):
    labels = d.event.to_numpy() if is_array else "event"
    with pytest.raises(fr.OptionError, match="three or more"):
        fr.cross_validate(fr.lasso("y ~ x + z", d, folds=labels), folds=labels)


def test_update_of_selected_model_with_other_rows_is_ordinary_fit(d):
    d.loc[:9, "u"] = np.nan
    selected = fr.lm("y ~ x + u", d).step(criterion="p", stay=1e-6)
    updated = selected.update(subset="z > 0")
    assert str(updated.summary()) == str(fr.lm("y ~ x", d, subset="z > 0").summary())
    assert not hasattr(updated, "path")
    assert selected.update().nobs == selected.nobs == 110


@pytest.mark.parametrize("function", [fr.lm, fr.glm])
def test_step_by_cross_validation_excludes_rows_of_unseen_levels(d, function):
    d.loc[0, "g"] = "rare"
    for factor in ("g", "relevel(g, ref='c')", "C(g, contr.sum)"):
        model = function(f"y ~ x + {factor}", d, weights="w")
        with pytest.warns(fr.FormregWarning, match="1 row left out"):
            path = model.step(criterion="cv").path
            expected = fr.cross_validate(model)["mse"].item()
        assert path["cv"].iloc[0] == pytest.approx(expected)


def test_forward_search_by_cross_validation_accepts_wide_scope():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 40))).add_prefix("x")
    table["y"] = 5 * table.x7 + np.sin(np.arange(30))
    assert "x7" in fr.lm("y ~ 1", table).step("forward", "cv", scope="~ .", folds=3).terms


def test_unpickled_model_rejects_env_that_may_change_subset(d):
    restored = round_trip(fr.lm("y ~ x", d, subset="x > c", env={"c": -1}))
    with pytest.raises(fr.DataError, match="data="):
        restored.update(env={"c": 0})
    assert restored.update(data=d, env={"c": 0}).nobs == (d.x > 0).sum()
    model = fr.lm("y ~ scale(w^p)", d, env={"p": 1})
    assert_allclose(round_trip(model).update(env={"p": 3}).coef, model.update(env={"p": 3}).coef)


def test_unpickled_model_keeps_codes_of_unused_categories(d):
    model = fr.lm("y ~ g", d.assign(g=pd.Categorical(d.g, ["a", "SECRET", "c", "b"])))
    assert b"SECRET" not in pickle.dumps(model)
    for formula in ("~ as.numeric(g)", "~ g"):
        assert_allclose(round_trip(model).update(formula).coef, model.update(formula).coef)


def test_unpickled_model_does_not_resolve_omitted_column_to_constant(d):
    with pytest.raises(fr.DataError, match="data="):
        round_trip(fr.lm("y ~ x", d.assign(pi=d.z))).update("~ I(x * pi)")


def test_pickle_omits_value_labels_that_are_not_printed(d, tmp_path):
    table = d[["x", "y"]].assign(number=range(len(d)))
    table.to_stata(path := tmp_path / "d.dta", value_labels={"number": {0: "SECRET"}})
    assert b"SECRET" not in pickle.dumps(fr.lm("y ~ x", path, cluster="number"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda values: pd.Series(values, copy=False),
        lambda values: pd.Index(values, copy=False),
        lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
        pa.array,
        pl.Series,
    ],
)
def test_later_write_to_option_or_env_changes_nothing(d, wrap):
    values, coding = np.arange(len(d)) % 4 + 1.0, [[1, 0], [0, 1], [-1, -1]]
    env = {"v": wrap(values), "coding": coding}
    model = fr.ridge("y ~ v + C(g, coding)", d, weights=wrap(values), folds=wrap(values), env=env)
    values[:30], coding[0][0] = 3, 7
    pd.testing.assert_series_equal(model.update().coef, model.coef)


def test_frame_may_have_string_view_column(d):
    table = pa.table(d).append_column("view", pa.array(d.g.tolist(), pa.string_view()))
    assert fr.lm("y ~ view", table.to_pandas(types_mapper=pd.ArrowDtype)).rank == 3


def test_write_to_table_that_dask_function_reads_raises(d):
    lookup = pd.DataFrame({"g": list("abc"), "t": [1.0, 2, 4]})
    frame = dd.from_pandas(d, npartitions=2).map_partitions(lambda p: p.merge(lookup, on="g"))
    model = fr.lm("y ~ x", frame)
    lookup.loc[0, "t"] = 9
    with pytest.raises(fr.DataError, match="changed since"):
        model.update(". ~ . + t")


def test_output_does_not_replace_file_that_polars_scans(d, tmp_path):
    d.to_csv(path := tmp_path / "study.csv")
    with pytest.raises(fr.OptionError, match="is an input"):
        fr.lm("y ~ x", pl.scan_csv(path)).anova().save(path)


def test_cross_validation_rejects_response_that_depends_on_other_rows(d):
    with pytest.raises(fr.DataError, match="depends on the other rows"):
        fr.cross_validate(fr.lm("f(y) ~ x", d, env={"f": pd.Series.rank}))


def test_dask_object_columns_give_in_memory_fit(d):
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(d.astype({"g": object, "x": object}), npartitions=2)
        formula = "y ~ g + scale(x) + I(x > 0)"
        assert_allclose(fr.lm(formula, frame).coef, fr.lm(formula, d).coef)


def test_means_with_infinite_covariate_raises_data_error(d):
    model = fr.lm("y ~ I(u > 1) + g", d.assign(u=d.u.mask(d.u > 1, np.inf)))
    with pytest.raises(fr.DataError, match="u has infinite values"):
        model.means("g")
