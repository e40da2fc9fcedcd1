"""Worker processes that time expressions in `d`, which is one table or one file's path."""

import json
import os
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from benchmarks.timer import BUDGET_SECONDS, COOLDOWN_SECONDS

PACKAGE_DIRECTORY = Path(__file__).resolve().parent


class Session(ABC):
    """A worker process with a JSON Lines protocol, which starts on the first request."""

    def __init__(self, command: Sequence[str | Path]) -> None:
        self._command, self._process = command, None
        self._temporary_directory = tempfile.TemporaryDirectory()
        self._directory = Path(self._temporary_directory.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._temporary_directory.cleanup()

    def time_peers(self, code_by_peer: Mapping[str, str], data: pd.DataFrame | Path) -> dict:
        """Return the median time and the values of each peer's code, with `d` set to `data`."""
        if code_by_peer:
            self._load_data(data)
        return {name: self._time_code(code) for name, code in code_by_peer.items()}

    @abstractmethod
    def _write_table(self, table: pd.DataFrame, path: Path) -> dict:
        """Write `table` to `path`, and return the request fields that describe its layout."""

    def _time_code(self, code: str) -> tuple[float, list[float]]:
        """Return the median time and the values of `code`."""
        time.sleep(COOLDOWN_SECONDS)
        reply = self._execute_request(code=code, budget=BUDGET_SECONDS)
        values = [np.nan if isinstance(value, str) else value for value in reply["values"]]
        return reply["seconds"], values

    def _load_data(self, data: pd.DataFrame | Path) -> None:
        """Set the worker's variable `d` to `data`."""
        if isinstance(data, Path):
            self._execute_request(file=str(data))
            return
        path = self._directory / "table"
        self._execute_request(file=str(path), **self._write_table(data, path))
        # Otherwise the kernel would flush it to disk during the timing.
        path.unlink()

    def _execute_request(self, **request) -> dict:
        """Send `request` to the worker, and return its reply."""
        self._process = self._process or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self._directory,
            env=os.environ | {"TMPDIR": str(self._directory)},
        )
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._command[0]} exited on {request}. Its error is above.")
        return json.loads(line)


class RSession(Session):
    """A session that times R expressions with peers.R."""

    def __init__(self, rscript: str) -> None:
        super().__init__([rscript, PACKAGE_DIRECTORY / "peers.R"])

    def _write_table(self, table: pd.DataFrame, path: Path) -> dict:
        columns = {}
        with path.open("wb") as stream:
            for name, column in table.items():
                columns[name] = {}
                if column.dtype.kind != "f":
                    factor = column.astype("category").cat
                    columns[name] = {
                        "levels": list(factor.categories),
                        "text": column.dtype != "category",
                    }
                    column = factor.codes
                stream.write(column.to_numpy(float).tobytes())
        return {"rows": len(table), "columns": columns}


class PythonSession(Session):
    """A session that times Python expressions with worker.py, in another interpreter.

    The worker ignores PYTHONPATH and sees only this package of the checkout, so every other import
    resolves in the interpreter's own environment.
    """

    def __init__(self, python: str) -> None:
        super().__init__([python, "-E", "-m", "benchmarks.worker"])
        (self._directory / PACKAGE_DIRECTORY.name).symlink_to(PACKAGE_DIRECTORY)

    def _write_table(self, table: pd.DataFrame, path: Path) -> dict:
        table.to_parquet(path, compression=None)
        return {"is_table": True}
