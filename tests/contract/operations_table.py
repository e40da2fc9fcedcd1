"""The manual's table of estimators against operations, found by trying each on each estimator.

`python -m tests.contract.operations_table` writes it to docs/api.md.
"""

import re
from pathlib import Path

import dask.dataframe as dd

import formreg as fr
from formreg.api.registry import ESTIMATORS
from tests.contract.examples import EXAMPLES

PAGE_PATH = Path(__file__).parents[2] / "docs" / "api.md"
TABLE_PATTERN = re.compile(r"(?m)^\| Estimator \|.*\n(?:\|.*\n)+")
_PART_LABELS = {
    "absorbed": "absorbed effects",
    "instruments": "instruments",
    "responses": "several responses",
    "error": "`Error()`",
}
_OPERATIONS = {
    "`coef`": lambda model: model.coef,
    "`se`, `anova`, `step`": lambda model: (model.se, model.anova(), model.step(criterion="p")),
    "`aic`, `best_subsets`": lambda model: (model.aic, model.best_subsets(1)),
    "`check`": lambda model: model.check(),
    "`influence`": lambda model: model.influence(),
    "Confidence intervals": lambda model: model.predict(interval="confidence"),
    "Prediction intervals": lambda model: model.predict(interval="prediction"),
}


def format_estimator(estimator_class):
    """Return the function's name, with the formula part that selects a variant."""
    parts = estimator_class.accepted_formula_parts
    labels = [label for part, label in _PART_LABELS.items() if part in parts]
    return f"`{estimator_class.name}`" + (f" with {labels[-1]}" if labels else "")


def format_support(function, argument, error_class):
    """Return "no" if `function(argument)` raises `error_class`, and otherwise "yes"."""
    try:
        function(argument)
    except error_class:
        return "no"
    return "yes"


def build_operations_table():
    """Return the Markdown table, with a row for each entry of the registry."""
    rows = []
    for key, entry in sorted(ESTIMATORS.items()):
        example = next(item for item in EXAMPLES.values() if item.estimator_name == key)
        model, partitions = example.fit_model(), dd.from_pandas(example.simulate_data(), 2)
        cells = [format_support(run, model, fr.OptionError) for run in _OPERATIONS.values()]
        cells.append(format_support(example.fit_model, partitions, fr.DataError))
        rows.append([format_estimator(entry.estimator_class), *cells])
    header = ["Estimator", *_OPERATIONS, "Streamed data"]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    page = TABLE_PATTERN.sub(build_operations_table(), PAGE_PATH.read_text("utf-8"))
    PAGE_PATH.write_text(page, "utf-8")
