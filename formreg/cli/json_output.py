"""Results as JSON, for scripts. A number that is not finite becomes null."""

import json
import math
from typing import Any

import pandas as pd

from formreg.api.estimators.instrumental import InstrumentalModel
from formreg.api.model import Model
from formreg.api.regression import RegressionModel
from formreg.tables.table import Table


def convert_to_records(
    frame: pd.DataFrame, index_name: str | None = "term"
) -> list[dict[Any, object]]:
    """Return a dict for each row of `frame`, with the last index level under any `index_name`."""
    if index_name:
        frame = frame.reset_index(names=[*frame.index.names[:-1], index_name])
    rows = frame.to_dict("records")
    return [{name: _replace_non_finite(value) for name, value in row.items()} for row in rows]


def _replace_non_finite(value: object) -> object:
    """Return None for NaN and infinity, and any other `value` unchanged."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def describe_table(table: Table, index_name: str) -> dict[str, object]:
    """Return the heading, the rows and the notes of `table`."""
    rows = convert_to_records(table.to_frame(), index_name)
    return {"heading": table.heading, "rows": rows, "notes": table.notes}


def describe_model(model: Model[Any]) -> dict[str, object]:
    """Return the formula and whichever estimates, statistics and tuning results `model` has."""
    description: dict[str, object] = {"formula": str(model.formula), "nobs": model.nobs}
    for name in ("penalty", "components", "k"):
        if hasattr(model, name):
            description[name] = getattr(model, name)
    if isinstance(model, RegressionModel):
        description["coefficients"] = convert_to_records(model.tidy())
        description["statistics"] = convert_to_records(model.glance(), None)[0]
    elif hasattr(model, "coef"):
        description["coefficients"] = convert_to_records(model.coef.to_frame())
    if isinstance(model, InstrumentalModel):
        description["diagnostics"] = convert_to_records(model.check().to_frame(), "test")
    if curve := getattr(model, "cv", None):
        description["cv"] = convert_to_records(curve.to_frame(), None)
    return description | {"notes": model.summary().notes}


def format_json(value: object) -> str:
    """Return `value` as indented JSON."""
    return json.dumps(value, indent=2, allow_nan=False)
