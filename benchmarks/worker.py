"""The worker process of `PythonSession`. It must run on Python 3.14, and without formreg."""

import importlib
import json
import sys
import warnings
from pathlib import Path

import pandas as pd

from benchmarks.timer import time_function
from benchmarks.workload import flatten_values


def handle_request(request: dict, namespace: dict) -> dict:
    """Load the request's file as `d`, or time its `code`."""
    if "file" in request:
        path = Path(request["file"])
        namespace["d"] = pd.read_parquet(path) if request.get("is_table") else path
        return {}
    function = eval(f"lambda: {request['code']}", namespace)
    seconds, result = time_function(function, request["budget"])
    return {"seconds": seconds, "values": flatten_values(result).tolist()}


def process_requests() -> None:
    """Answer the JSON requests on stdin, evaluating code in the namespace of external_peers.py."""
    # Output from libraries must not enter the reply stream.
    replies, sys.stdout = sys.stdout, sys.stderr
    with warnings.catch_warnings(action="ignore"):
        namespace = dict(vars(importlib.import_module("benchmarks.external_peers")))
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(json.dumps(handle_request(json.loads(line), namespace)), file=replies, flush=True)


if __name__ == "__main__":
    process_requests()
