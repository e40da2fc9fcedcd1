import sys

import pytest

from formreg import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_shown_only_in_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal, raising=False)
    with progress.ProgressBar("folds", 2) as bar:
        bar.add_progress()
    assert ("folds" in capsys.readouterr().err) == is_terminal
