"""The schema, the migrations and the validation of saved files."""

import copy
import hashlib
import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import formreg as fr
from formreg.serialization import migrations
from formreg.serialization.values import (
    decode_array,
    decode_constant,
    encode_constant,
    encode_value,
)
from tests.saved.generate import EXTENDED_CASES, FOLD_LABELS, read_data

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def read_document(name):
    return json.loads((SAVED_DIRECTORY / f"{name}.json").read_text())


def write_with_checksum(document, path):
    body = json.dumps(document["model"], separators=(",", ":"))
    path.write_text(json.dumps(document | {"sha256": hashlib.sha256(body.encode()).hexdigest()}))


def mask_floats(value):
    """Return the keys and the values that do not depend on the platform's rounding."""
    if isinstance(value, dict):
        return {key: mask_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(mask_floats, value))
    return "float" if isinstance(value, float) else value


@pytest.mark.parametrize("name", EXTENDED_CASES)
def test_save_reproduces_frozen_file_of_current_version(name, path):
    frozen_path = SAVED_DIRECTORY / f"{migrations.CURRENT_VERSION}/features/{name}.json"
    fr.load(frozen_path).save(path)
    saved, expected = json.loads(path.read_text()), json.loads(frozen_path.read_text())
    assert saved["version"] == expected["version"] == migrations.CURRENT_VERSION
    assert mask_floats(saved["model"]) == mask_floats(expected["model"])


def test_migration_adds_keys_that_version_1_lacks():
    model = read_document("1/b1e7788/quasipoisson")["model"]
    expected = copy.deepcopy(model)
    expected["call"]["options"]["theta"] = None
    expected["call"]["options"]["env"]["labels"] = {}
    expected["fit"]["outcome"]["boundary_margin"] = 0.0
    design = expected["fit"]["design"]
    design["level_codes"] = {}
    design["source"] = {"notes": [], "text_formats": {}, "variable_labels": {}, "value_labels": {}}
    design["source"]["input_keys"] = []
    design["shapes"][0] |= {"type": "numeric"}
    design["shapes"][1] |= {"type": "categorical", "column_names": []}
    migrations.migrate_1_to_2(model)
    assert model == expected


def test_version_1_fold_count_does_not_replace_fold_labels():
    assert read_document("1/b1e7788/array_folds")["model"]["call"]["options"]["folds"] == 3
    model = fr.load(SAVED_DIRECTORY / "1/b1e7788/array_folds.json", read_data())
    with pytest.raises(fr.DataError, match="fold labels"):
        model.update(seed=1)
    assert_allclose(model.update(folds=FOLD_LABELS).cv.to_frame(), model.cv.to_frame())


@pytest.mark.parametrize(("version", "expected"), [(1, [2, 3]), (2, [3]), (3, [])])
def test_upgrade_applies_later_migrations_in_order(monkeypatch, version, expected):
    migration_functions = (
        lambda model: model["log"].append(2),
        lambda model: model["log"].append(3),
    )
    monkeypatch.setattr(migrations, "MIGRATIONS", migration_functions)
    model = {"log": []}
    migrations.upgrade_model(model, version)
    assert model["log"] == expected


@pytest.mark.parametrize("name", ["1/b1e7788/separation", "2/features/separation"])
@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (lambda model: model["fit"].update(extra=1), "unknown field `extra`"),
        (lambda model: model["fit"].pop("loglik"), "missing required field `loglik`"),
        (lambda model: model["fit"]["rows"].update(n_used="60"), r"fit\.rows\.n_used"),
        (lambda model: model["fit"].update(shift=["1e"]), r"fit\.shift"),
        (lambda model: model["fit"].update(design=None), ""),
        (lambda model: model["fit"]["design"]["shapes"].pop(), "ValueError"),
        (lambda model: model["call"].update(function="unknown"), "unknown"),
        (lambda model: model["call"]["formula"].update(terms=[[False, True]]), ""),
        (lambda model: model.clear(), "call"),
    ],
)
def test_load_rejects_invalid_model_with_valid_checksum(name, modify_model, message, path):
    document = read_document(name)
    modify_model(document["model"])
    write_with_checksum(document, path)
    with pytest.raises(fr.DataError, match=f"damaged.*{message}"):
        fr.load(path)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (migrations.CURRENT_VERSION + 1, "Upgrade formreg"),
        *((version, "damaged: its format version") for version in (0, -1, True, 1.5, "1", None)),
    ],
)
def test_load_rejects_unsupported_version(version, message, path):
    write_with_checksum(read_document("2/features/env") | {"version": version}, path)
    with pytest.raises(fr.DataError, match=message):
        fr.load(path)


def test_checksum_ignores_whitespace(path):
    path.write_text(json.dumps(read_document("2/features/fixed_theta"), indent=2))
    assert fr.load(path).theta == 2


class CustomString(str):
    pass


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: fr.lm("y ~ x", data, vcov=np.str_("HAC"), lags=np.int64(2)),
        lambda data: fr.lm("y ~ x", data, vcov=CustomString("HC1")),
        lambda data: fr.lm("y ~ x + g", data.assign(g=[*map(np.str_, data.g)]).astype({"g": "O"})),
        lambda data: fr.lm("y ~ x", data.rename(columns=np.str_)),
        lambda data: fr.lm("y ~ 0", data, vcov="HC0"),
        lambda data: fr.lm("y ~ x", data[:2], vcov="HC1"),
        lambda data: fr.glm("count ~ x", data, "negative_binomial", theta=np.float32(2)),
        lambda data: fr.ridge("y ~ x", data, penalty=np.int64(1), standardize=np.False_),
        lambda data: fr.elastic_net("y ~ x", data, l1_ratio=1, penalties=0.1, folds=np.int8(3)),
        lambda data: fr.knn("y ~ x", data, np.int64(3), seed=2**70),
        lambda data: fr.lm("y ~ x + u", data).step(protect_powers=np.False_, seed=np.int8(1)),
        lambda data: fr.lm("y ~ x + u", data).best_subsets(time_limit=math.inf).best(),
        lambda data: fr.lm("y ~ x + u", data).best_subsets().best(None, size=np.int64(1)),
    ],
)
@pytest.mark.filterwarnings("ignore::formreg.FormregWarning")
def test_unusual_option_types_round_trip(fit_model, path):
    model = fit_model(read_data())
    model.save(path)
    assert str(fr.load(path).summary()) == str(model.summary())


def test_save_rejects_value_that_load_would_reject(path):
    model = fr.glm("count ~ x", read_data(), "negative_binomial", theta=Fraction(3, 2))
    with pytest.raises(fr.DataError, match=r"cannot be saved.*Fraction"):
        model.save(path)
    assert not path.exists()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats()))
def test_array_round_trip_is_exact(values):
    text = json.dumps(encode_value(np.array(values)), allow_nan=False)
    assert_array_equal(decode_array(json.loads(text)), values)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.floats() | st.sampled_from(["inf", "nan", "é"]),
        lambda children: st.lists(children, max_size=3).map(tuple),
    )
)
def test_constant_round_trip_is_exact(constant):
    text = json.dumps(encode_constant(constant), allow_nan=False)
    assert repr(decode_constant(json.loads(text))) == repr(constant)
