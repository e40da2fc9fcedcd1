"""A bootstrap of a model: the validation of its arguments, and the record of its fits."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import pandas as pd

from formreg.api.clusters import name_cluster_options, split_cluster_argument
from formreg.api.specification import ModelSpecification
from formreg.design.row_options import is_attached_array, resolve_row_option
from formreg.errors import (
    FitError,
    OptionError,
    check_count,
    emit_warning,
)
from formreg.estimators.base import FitResult
from formreg.estimators.resampling import BootstrapMethod
from formreg.numerics.arrays import Array
from formreg.resampling.procedure import FittingProcedure
from formreg.resampling.replicates import Replicates
from formreg.resampling.scheme import ResamplingScheme
from formreg.resampling.units import SamplingUnits, find_sampling_units, read_clusters
from formreg.selection.search import SelectionRecord

_MAX_LISTED_REASONS = 3


class ResampledModel(Protocol):
    """The members of `Model` that the bootstrap uses."""

    @property
    def _specification(self) -> ModelSpecification[Any]: ...

    @property
    def _result(self) -> FitResult: ...

    @property
    def _selection(self) -> SelectionRecord | None: ...


def _create_procedure(model: ResampledModel) -> FittingProcedure:
    """Return the procedure that led to `model`."""
    return FittingProcedure(model._specification.estimator, model._result, model._selection)


@dataclass(frozen=True, eq=False)
class BootstrapRun:
    """The `fits` to the samples of `scheme`, and the `estimates` of `model` in the same order.

    `index` labels the estimates that precede the other parameters. `terms` are the labels of the
    terms in scope, or None if nothing selects terms.
    """

    model: ResampledModel
    scheme: ResamplingScheme
    fits: Replicates
    estimates: Array
    index: "pd.Index[Any]"
    terms: list[str] | None
    heading: str

    @cached_property
    def acceleration(self) -> Array:
        """The BCa acceleration of each estimate, which costs a jackknife."""
        return self.scheme.estimate_acceleration(_create_procedure(self.model), self.fits)

    def describe_failures(self) -> list[str]:
        """Return a note on the replicates that failed, if any did."""
        reasons = self.fits.failure_counts
        if not reasons:
            return []
        total = reasons.total() + len(self.fits.indices)
        return [
            f"{reasons.total():,} of {total:,} bootstrap replicates failed and are excluded, which "
            f"can bias the results: {_format_reasons(reasons)}."
        ]

    def list_notes(self) -> list[str]:
        """Return the notes on what each replicate repeated, and on failures and warnings."""
        notes = []
        if selection := self.model._selection:
            notes.append(f"Each replicate repeats the {selection.description}.")
        if self.terms is not None:
            notes.append("An unselected coefficient counts as zero.")
        notes += self.describe_failures()
        if self.fits.warning_counts:
            notes.append(f"Warnings in replicates: {_format_reasons(self.fits.warning_counts)}.")
        return notes


def run_bootstrap(
    model: ResampledModel, count: int, seed: int, method: BootstrapMethod | None, cluster: object
) -> BootstrapRun:
    """Validate the arguments of `Model.bootstrap`, and fit `count` replicates of `model`."""
    check_count("replicates", count, 2)
    check_count("seed", seed, 0)
    procedure, result = _create_procedure(model), model._result
    if not result.has_finite_estimates:
        raise FitError(
            f"bootstrap needs finite estimates, but there is {result.list_problems()[0]}"
        )
    model_clusters = model._specification.clusters
    requested = None if cluster is None else _read_cluster_argument(model, cluster)
    units = find_sampling_units(result, requested, model_clusters)
    is_clustered = requested is not None or bool(model_clusters)
    scheme = ResamplingScheme.choose_for_result(result, method, units, is_clustered)
    fits, description = scheme.run_bootstrap(procedure, int(count), int(seed))
    if len(fits.indices) < 2:
        raise FitError(
            f"{fits.failure_counts.total():,} of {count:,} bootstrap replicates failed: "
            f"{_format_reasons(fits.failure_counts)}. Merge rare levels, absorb a factor that "
            "identifies the clusters, or use a method that keeps the rows, such as 'parametric'."
        )
    original = procedure.original_estimates
    has_selection = model._selection is not None or result.list_selected_terms() is not None
    heading = (
        f"{scheme.method.capitalize()} bootstrap: {count:,} replicates, {description}\n"
        f"{model._specification}"
    )
    terms = procedure.scope.formula.terms if has_selection else None
    run = BootstrapRun(model, scheme, fits, original.values, procedure.index, terms, heading)
    for note in run.describe_failures():
        emit_warning(note)
    return run


def _read_cluster_argument(model: ResampledModel, cluster: object) -> SamplingUnits:
    """Return the clusters that the argument `cluster` defines on the used rows of `model`."""
    source, frame = model._specification.source, model._result.get_frame()
    assert source is not None
    groupings = list(name_cluster_options(split_cluster_argument(cluster), source).values())
    if len(groupings) != 1:
        raise OptionError(
            f"bootstrap resamples one grouping, but cluster has {len(groupings)}. Pass one of them."
        )
    source, variable = resolve_row_option(source, "cluster", groupings[0])
    if is_attached_array(variable):
        chunk = source.get_schema_chunk()
        arrays = {name: chunk.get_raw_column(name) for name in variable.iterate_names()}
        frame = replace(frame, chunk=frame.chunk.attach_extra_columns(arrays))
    return SamplingUnits(read_clusters(frame, variable), variable.label)


def _format_reasons(counts: Counter[str]) -> str:
    """Return the most common of the messages in `counts`, each with its count."""
    parts = [f"{text} ({count:,})" for text, count in counts.most_common(_MAX_LISTED_REASONS)]
    return "; ".join([*parts, "..."] if len(counts) > _MAX_LISTED_REASONS else parts)
