"""Upgrades of a parsed "model" object from each format version to the next.

A migration spells out its keys and values, so that a later schema cannot change its result.
"""

from collections.abc import Callable
from typing import Any

type JsonObject = dict[str, Any]


def migrate_1_to_2(model: JsonObject) -> None:
    """Add the keys that version 1 lacks, and the "type" tags of the unions.

    A covariance without "meat_factor" is unchanged: factoring requires the design's rank.
    """
    call, fit = model["call"], model["fit"]
    options, design = call["options"], fit["design"]

    options["env"]["labels"] = {}
    if call["function"] == "glm":
        options["theta"] = None
    if "folds" in options and "folds = <array>" in call["text"]:
        # Version 1 holds the number of distinct labels, which would mean random folds.
        options["folds"] = "(omitted labels)"

    design["level_codes"] = {}
    design["source"] = {
        "notes": [],
        "text_formats": {},
        "variable_labels": {},
        "value_labels": {},
        "input_keys": [],
    }
    for encoding in design["shapes"]:
        if "levels" in encoding:
            encoding["type"] = "categorical"
            encoding["column_names"] = []
        else:
            encoding["type"] = "numeric"

    if "outcome" in fit:
        fit["outcome"]["boundary_margin"] = 0.0
    elif call["function"] in ("ridge", "lasso", "elastic_net"):
        fit["outcome"] = None

    if model["selection"] is not None:
        for search in model["selection"]["searches"]:
            search["type"] = "stepwise" if "folds" in search else "best_subsets"


# MIGRATIONS[index] upgrades version index + 1 to version index + 2, in place.
MIGRATIONS: tuple[Callable[[JsonObject], None], ...] = (migrate_1_to_2,)
CURRENT_VERSION = len(MIGRATIONS) + 1


def upgrade_model(model: JsonObject, version: int) -> None:
    """Upgrade `model` in place from `version` to CURRENT_VERSION."""
    for migrate in MIGRATIONS[version - 1 :]:
        migrate(model)
