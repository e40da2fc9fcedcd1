"""Saving and loading: what a file contains, and how `load` validates it."""

import json
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import formreg as fr

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


@pytest.mark.parametrize(
    "saved_path",
    sorted(SAVED_DIRECTORY.glob("*/*.json")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_files_of_released_versions_reproduce_their_predictions(saved_path):
    data, model = pd.read_csv(saved_path.with_name("predictions.csv")), fr.load(saved_path)
    assert_allclose(model.predict(data), data[saved_path.stem], rtol=1e-10)
    assert "Call:" in str(model.summary())


def test_saved_file_contains_no_rows_or_unused_env_entries(d, path):
    fr.lm(
        "y ~ x + extra", d, weights=d.w.to_numpy(), env={"extra": d.z.tolist(), "secret": "hunter2"}
    ).save(path)
    text = path.read_text()
    assert "hunter2" not in text
    assert not any(f"{value:.9f}"[:9] in text for column in "yxzw" for value in d[column])


def test_loaded_model_requires_data_for_rows_and_env_for_functions(d, path):
    env = {"log": abs, "k": 3}
    model = fr.lm("y ~ log(w * k)", d, env=env)
    model.save(path)
    with pytest.raises(fr.FormregError, match="env="):
        fr.load(path).predict(d)
    with pytest.raises(fr.DataError, match="data="):
        fr.load(path).influence()
    assert_allclose(fr.load(path, env={"log": abs}).predict(d), model.fitted)
    for other_data in (d[1:], d.assign(y=d.y + d.u)):
        with pytest.raises(fr.DataError, match="not the data"):
            fr.load(path, other_data, env=env)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:-30], "damaged"),
        (lambda text: text.replace('"n_used":120', '"n_used":121'), "checksum"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "version 99.*Upgrade"),
        (lambda text: "[1, 2]", "not a model"),
    ],
)
def test_load_rejects_newer_or_corrupt_file(d, path, corrupt_text, message):
    fr.lm("y ~ x", d).save(path)
    path.write_text(corrupt_text(path.read_text()))
    with pytest.raises(fr.DataError, match=message):
        fr.load(path)


def test_failed_save_preserves_existing_file(d, path, monkeypatch):
    def raise_no_space_error(self, *arguments):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(Path, "write_text", raise_no_space_error)
    with pytest.raises(fr.FormregError, match="No space"):
        fr.lm("y ~ x", d).save(path)
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [
        ("model.json", "old")
    ]


def test_transform_state_of_weights_is_saved(d, path):
    model = fr.lm("y ~ x", d, weights="w / mean(w)")
    model.save(path)
    assert_allclose(fr.load(path).predict(d[:3], "prediction"), model.predict(d[:3], "prediction"))
    with pytest.raises(fr.OptionError, match="update"):
        fr.load(path, d, cluster="h")


@pytest.mark.parametrize("origin", [0, 1.7e12])
@pytest.mark.parametrize("fit_model", [fr.pcr, partial(fr.ridge, penalty=0)])
def test_tuned_model_accepts_its_data_despite_rounding_error(d, path, fit_model, origin):
    d = d.assign(y=origin + 2 * d.x + d.z + bool(origin) * d.y)
    fit_model("y ~ x + z", d).save(path)
    assert len(fr.load(path, d).residuals) == len(d)
    with pytest.raises(fr.DataError, match="not the data"):
        fr.load(path, d.assign(y=d.y[::-1].to_numpy()))


@pytest.mark.parametrize("fit_model", [fr.lm, partial(fr.glm, family="gamma", link="log")])
def test_load_checks_row_order_for_hac_and_labels_for_clusters(d, path, fit_model):
    shuffled = d.sample(frac=1, random_state=0)
    fit_model("w ~ x * g", d, vcov="HAC").save(path)
    assert fr.load(path, d).nobs == len(d)
    with pytest.raises(fr.DataError, match="another order"):
        fr.load(path, shuffled)
    fit_model("w ~ x * g", d, cluster="h").save(path)
    assert fr.load(path, shuffled).nobs == len(d)
    with pytest.raises(fr.DataError, match="other clusters"):
        fr.load(path, d.assign(h=shuffled.h.to_numpy()))
