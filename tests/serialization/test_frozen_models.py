"""Frozen model files reproduce the values that were computed when they were written."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr
from tests.saved.generate import (
    BASE_CASES,
    EXTENDED_CASES,
    MIXED_CASES,
    PANEL_CASES,
    PREDICTION_ROW_COUNT,
    REMEDY_CASES,
    ROBUST_CASES,
    compute_values,
    list_coefficient_names,
    read_data,
)

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
CASES_BY_DIRECTORY = {
    "1/b1e7788": BASE_CASES,
    "2/features": EXTENDED_CASES,
    "2/robust": ROBUST_CASES,
    "2/mixed": MIXED_CASES,
    "2/panel": PANEL_CASES,
    "2/remedies": REMEDY_CASES,
}
# The phrases of frozen summaries whose wording has changed.
REWORDED_PHRASES = {
    "errors and Wald tests mean nothing": "standard errors and Wald tests are invalid",
    "They hold": "The components explain",
    "least penalty tried was the best, so a smaller one may be better still": (
        "smallest penalty in the grid was selected, so a smaller one may be better"
    ),
    "A row is among its own neighbours": "Each row is its own neighbour",
    "flatters the model": "is optimistic",
    "holds its rows": "stores its training rows",
}
FROZEN_FILES = [
    pytest.param(SAVED_DIRECTORY / directory / f"{name}.json", case, id=f"{directory}/{name}")
    for directory, cases in CASES_BY_DIRECTORY.items()
    for name, case in cases.items()
    # Loading changes this covariance, so it has a separate test.
    if name != "indefinite_meat"
]


def normalize_whitespace(text):
    """Return `text` on one line, since rewording a note moves its line breaks."""
    return " ".join(text.split())


def read_expected_values(path):
    return json.loads(path.with_suffix(".expected.json").read_text())


def assert_expected_values(model, source, expected):
    values = compute_values(model, source)
    for name, expected_value in expected["values"].items():
        assert_allclose(values[name], expected_value, rtol=1e-10, atol=1e-13, err_msg=name)
    assert list_coefficient_names(model) == expected["coefficient_names"]
    expected_summary = normalize_whitespace(expected["summary"])
    for frozen_phrase, current_phrase in REWORDED_PHRASES.items():
        expected_summary = expected_summary.replace(frozen_phrase, current_phrase)
    assert normalize_whitespace(str(model.summary())) == expected_summary


@pytest.mark.parametrize(("path", "case"), FROZEN_FILES)
def test_frozen_file_gives_expected_values(path, case, tmp_path):
    model = fr.load(path, env=case.load_options.get("env"))
    assert_expected_values(
        model, case.create_source(read_data(), tmp_path), read_expected_values(path)
    )


@pytest.mark.parametrize(("path", "case"), FROZEN_FILES)
def test_frozen_file_accepts_its_training_data(path, case, tmp_path):
    source, expected = case.create_source(read_data(), tmp_path), read_expected_values(path)
    model = fr.load(path, source, **case.load_options)
    assert_expected_values(model, source, expected)
    residuals = np.asarray(model.residuals)[:PREDICTION_ROW_COUNT]
    assert_allclose(residuals, expected["residuals"], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("path", "case"), FROZEN_FILES)
def test_frozen_file_can_be_saved_in_the_current_format(path, case, tmp_path):
    fr.load(path).save(tmp_path / "model.json")
    model = fr.load(tmp_path / "model.json", env=case.load_options.get("env"))
    assert_expected_values(
        model, case.create_source(read_data(), tmp_path), read_expected_values(path)
    )


@pytest.mark.parametrize("has_data", [False, True])
def test_frozen_indefinite_covariance_has_negative_eigenvalues_clipped(has_data):
    path = SAVED_DIRECTORY / "1/b1e7788/indefinite_meat.json"
    expected = read_expected_values(path)["values"]
    eigenvalues, eigenvectors = np.linalg.eigh(expected["vcov"])
    assert eigenvalues[0] < 0
    model = fr.load(path, read_data() if has_data else None)
    assert_allclose(model.coef, expected["coef"], rtol=1e-10)
    assert_allclose(model.vcov, eigenvectors * eigenvalues.clip(0) @ eigenvectors.T, rtol=1e-10)
    assert "negative eigenvalues" in str(model.summary())
