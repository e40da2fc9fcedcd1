"""Shared fixtures, and the settings of matplotlib and Hypothesis."""

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

from formreg.data.dataset import file_source
from formreg.data.readers import csv_reader, csv_rows
from tests.datasets import simulate_dataset

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def d():
    """The default simulated data set."""
    return simulate_dataset()


@pytest.fixture
def streamed(monkeypatch):
    """Stream files of any size, with small CSV blocks and segments."""
    monkeypatch.setattr(file_source, "STREAM_ABOVE_BYTES", -1)
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1500)
    monkeypatch.setattr(csv_rows, "_SEGMENT_BYTES", 200)


@pytest.fixture(params=["in memory", "in blocks", "streamed"])
def read_mode(request, monkeypatch):
    """Run a test with files read in one block, read in several blocks, and streamed."""
    if request.param == "streamed":
        request.getfixturevalue("streamed")
    if request.param != "in memory":
        monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 300)
        monkeypatch.setattr(csv_rows, "_SEGMENT_BYTES", 150)
    return request.param


@pytest.fixture
def write_text(tmp_path):
    """A function that writes text to a temporary file, and returns its path."""

    def write_file(text, name="d.csv"):
        (tmp_path / name).write_text(text, "utf-8", newline="")
        return tmp_path / name

    return write_file
