"""The independent units of a sample: its rows, clusters, blocks or counted observations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from formreg.design.frame import ModelFrame
from formreg.design.groups import read_grouping_codes
from formreg.design.variable_levels import encode_labels
from formreg.errors import DataError, emit_warning, format_list
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.covariance.clusters import read_group_codes
from formreg.estimators.covariance.sandwich import resolve_lags
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.strata.partitions import Partition
from formreg.formula.terms import Variable, list_term_variables
from formreg.numerics.arrays import Array

# Resampling rows overstates standard errors, by 25% at three rows per level, if an absorbed factor
# has fewer rows per level than this. Its levels are then resampled, if there are enough of them.
_MIN_ROWS_PER_LEVEL = 10
_MIN_PANEL_LEVEL_COUNT = 10


@dataclass(frozen=True, eq=False)
class SamplingUnits:
    """The units that "case" and "wild" resample. By default, they are the used rows.

    Attributes
    ----------
    clusters, cluster_label
        The cluster of each used row, and the name of the clustering.
    nested_codes
        The level codes of each grouping variable whose levels lie within clusters, by key. The
        copies of a cluster get distinct levels.
    block_length
        The number of consecutive rows that are drawn together, for serially correlated rows.
    """

    clusters: Partition | None = None
    cluster_label: str = ""
    nested_codes: Mapping[str, Array] = field(default_factory=dict)
    block_length: int = 1


def read_clusters(frame: ModelFrame, variable: Variable) -> Partition:
    """Return the partition of the used rows of `frame` by the labels of `variable`."""
    codes, factor = read_group_codes(frame, variable, "cluster")
    # Unlike the factor's codes, the sorted levels do not depend on how the data was read.
    codes, levels = encode_labels(replace(factor, codes=codes))
    return Partition(codes, len(levels))


def find_sampling_units(
    result: FitResult, requested: SamplingUnits | None, model_clusters: Sequence[Variable]
) -> SamplingUnits | None:
    """Return the units of `result`, or None if its groupings are crossed.

    `requested` has the clusters of a `cluster` argument, and `model_clusters` are the fit's own.
    """
    frame = result.get_frame()
    groupings = result.get_resampling_rules().groupings
    partition_by_term = {
        term: Partition.from_codes(read_grouping_codes(frame, term).codes) for term in groupings
    }
    variables = *result.spec.formula.grouping_variables, *list_term_variables(groupings)
    partition_by_variable = {
        variable: read_clusters(frame, variable) for variable in {*variables, *model_clusters}
    }
    dependent = {term.label: partition for term, partition in partition_by_term.items()}
    dependent |= {variable.label: partition_by_variable[variable] for variable in model_clusters}
    if requested is not None and requested.clusters is not None:
        clusters, label = requested.clusters, requested.cluster_label
    elif dependent:
        label, clusters = min(dependent.items(), key=lambda item: item[1].unit_count)
    elif (block_length := _get_block_length(result)) > 1:
        return SamplingUnits(block_length=block_length)
    elif short_panel := _find_short_panel(result, frame):
        label, clusters = short_panel
    else:
        return SamplingUnits()
    if crossed := [name for name, other in dependent.items() if not other.is_nested_in(clusters)]:
        if requested is None:
            return None
        emit_warning(
            f"the groups of {format_list(crossed)} do not lie within the clusters of {label}, so "
            "the bootstrap ignores the correlation that they cause between clusters."
        )
    if clusters.unit_count < 2:
        raise DataError(f"bootstrap needs at least 2 clusters, but {label} has 1.")
    nested_codes = {
        variable.key: partition.codes
        for variable, partition in partition_by_variable.items()
        if partition.is_nested_in(clusters)
    }
    for term, partition in partition_by_term.items():
        if partition.is_nested_in(clusters) and term.key.isdisjoint(nested_codes):
            # An interaction can be nested although none of its variables is.
            variable = term.variables[0]
            nested_codes[variable.key] = partition_by_variable[variable].codes
    return SamplingUnits(clusters, label, nested_codes)


def _find_short_panel(result: FitResult, frame: ModelFrame) -> tuple[str, Partition] | None:
    """Return the absorbed factor with the most levels, and its label, if they have few rows."""
    partitions = {
        term.label: Partition.from_codes(read_grouping_codes(frame, term).codes)
        for term in result.spec.formula.absorbed_terms
    }
    if not partitions:
        return None
    label, partition = max(partitions.items(), key=lambda item: item[1].unit_count)
    level_count = partition.unit_count
    is_short = frame.row_count < _MIN_ROWS_PER_LEVEL * level_count
    return (label, partition) if is_short and level_count >= _MIN_PANEL_LEVEL_COUNT else None


def _get_block_length(result: FitResult) -> int:
    """Return 1, or for a HAC covariance the block length that has the same Bartlett kernel."""
    wald_result = get_capability(result, SupportsWald)
    if wald_result is None or wald_result.covariance_options.kind != "HAC":
        return 1
    return resolve_lags(wald_result.covariance_options.lags, result.nobs) + 1
