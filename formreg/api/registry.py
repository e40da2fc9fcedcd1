"""The table of estimators, from which fitting, loading and the command line work.

Each module of `formreg.api.estimators` registers its own estimators.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from formreg.api.pipeline import run_pipeline
from formreg.api.specification import FitRequest
from formreg.estimators.base import Estimator
from formreg.formula.formula import convert_to_formula
from formreg.formula.parts import list_formula_parts
from formreg.selection.search import SelectionRecord


class RegistryEntry(NamedTuple):
    """An estimator's public function, its options, and the class of the models it returns."""

    function: Callable[..., Any]
    estimator_class: type[Estimator[Any]]
    # A subclass of `Model`, whose module imports this one.
    model_class: type[Any]


# By `Estimator.get_registry_key`.
ESTIMATORS: dict[str, RegistryEntry] = {}


def register_estimator(
    function: Callable[..., Any], estimator_class: type[Estimator[Any]], model_class: type[Any]
) -> None:
    """Record that `function` fits with `estimator_class`, and returns a `model_class`."""
    entry = RegistryEntry(function, estimator_class, model_class)
    ESTIMATORS[estimator_class.get_registry_key()] = entry


def list_function_names() -> list[str]:
    """Return the names of the fitting functions, each of which is also a key of `ESTIMATORS`."""
    return [key for key, entry in ESTIMATORS.items() if key == entry.estimator_class.name]


def fit_model(request: FitRequest[Any], selection: SelectionRecord | None = None) -> Any:
    """Return the model for `request`, from the variant of its function that suits its formula.

    That is the variant that accepts the most parts of the formula, and the fewest other parts.
    """
    parts, estimator = list_formula_parts(convert_to_formula(request.formula)), request.estimator

    def rank_variant(entry: RegistryEntry) -> tuple[int, int]:
        accepted_parts = entry.estimator_class.accepted_formula_parts
        return -len(accepted_parts & parts), len(accepted_parts)

    variants = [
        entry for entry in ESTIMATORS.values() if entry.estimator_class.name == estimator.name
    ]
    _, estimator_class, model_class = min(variants, key=rank_variant)
    if type(estimator) is not estimator_class:
        request = replace(request, estimator=estimator_class(**estimator.options))
    return model_class(*run_pipeline(request), selection)
