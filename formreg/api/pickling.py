"""The state of a pickled model: only the columns, rows and `env` entries that it uses."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from formreg.api.specification import ModelSpecification
from formreg.data.chunk import Chunk, DataSource
from formreg.data.dataset.file_source import STREAM_ABOVE_BYTES, FileStream
from formreg.design.expressions.evaluation import has_cross_row_dependency
from formreg.design.frame import OmittedRows
from formreg.design.retained_rows import collect_used_rows, copy_retained_rows, copy_retained_shifts
from formreg.design.row_options import resolve_row_option
from formreg.design.sample import RetainedRows, Sample
from formreg.design.subset import FilteredSource
from formreg.estimators.base import FitResult
from formreg.estimators.tuning.folds import FoldOptions
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.selection.search import SelectionRecord
from formreg.selection.stepwise import StepwiseSearch

_BYTES_PER_VALUE = 8


def minimize_state(
    specification: ModelSpecification[Any], result: FitResult, selection: SelectionRecord | None
) -> tuple[ModelSpecification[Any], FitResult, SelectionRecord | None]:
    """Return equivalent objects that reference no other data."""
    sample = result.sample
    variables = _list_used_variables(specification, sample, selection)
    # A streamed file is filtered again on every pass, so its `subset` entries are needed.
    is_streamed_file = isinstance(specification.source, FileStream)
    env = specification.select_env(variables, keeps_subset=is_streamed_file)
    source, retained_rows, new_sample = None, None, None
    if sample is not None and is_streamed_file:
        source, new_sample = specification.source, sample.bind_source(sample.source, env, None)
    elif sample is not None:
        source, retained_rows = _copy_used_rows(sample, variables, specification)
        if source is not None:
            chunk = source.get_schema_chunk()
            array_names = (env.keys() & chunk.extra_names) - specification.find_coding_names()
            env |= {name: chunk.get_raw_column(name) for name in array_names}
            new_sample = sample.bind_source(source, env, retained_rows.omitted_rows)

    estimator = specification.estimator
    if specification.fold_rule is not None:
        folds = _restrict_fold_labels(FoldOptions(specification.fold_rule), sample)
        estimator = estimator.replace_options({"folds": folds.rule})
    if selection:
        searches = [
            replace(search, folds=_restrict_fold_labels(search.folds, sample))
            if isinstance(search, StepwiseSearch)
            else search
            for search in selection.searches
        ]
        selection = replace(selection, searches=tuple(searches))
    specification = replace(
        specification, estimator=estimator, source=source, env=env, retained_rows=retained_rows
    )
    return specification, result.rebind(replace(result.spec, env=env), new_sample), selection


def _list_used_variables(
    specification: ModelSpecification[Any], sample: Sample | None, selection: SelectionRecord | None
) -> list[Variable]:
    """Return the variables of the fit, of its searches' scopes, and of any fold columns."""
    variables = specification.list_variables()
    if sample is None:
        return variables
    variables += sample.frame_spec.list_variables()
    searches = selection.searches if selection else ()
    search_rules = [search.folds.rule for search in searches if isinstance(search, StepwiseSearch)]
    for rule in (specification.fold_rule, *search_rules):
        if isinstance(rule, str) and rule not in ("loo", FoldOptions.OMITTED_LABELS):
            variables.append(resolve_row_option(sample.source, "folds", rule)[1])
    return variables


def _restrict_fold_labels(folds: FoldOptions, sample: Sample | None) -> FoldOptions:
    """Return `folds`, with any array of labels replaced by the fold index of each used row."""
    if sample is None or folds.rule is None or np.ndim(folds.rule) == 0:
        return folds
    return replace(folds, rule=folds.create_splitter(sample).assign_folds(sample.require_frame("")))


def _copy_used_rows(
    sample: Sample, variables: Collection[Variable], specification: ModelSpecification[Any]
) -> tuple[DataSource | None, RetainedRows]:
    """Return a source with only the used rows of `variables`, and how they were selected.

    The source is None for Dask data that is too large to collect.
    """
    column_names = {name for variable in variables for name in variable.iterate_names()}
    counts, frame_spec = sample.metadata.row_counts, sample.frame_spec
    omitted_rows = None
    if counts.used_count < counts.read_count:
        omitted_rows = OmittedRows(
            counts.read_count - counts.used_count,
            counts.zero_weight_count,
            counts.missing_by_variable,
            frame_spec.weights,
            counts.excluded_count,
        )
    retained = RetainedRows(
        specification.subset,
        dict(frame_spec.context.transform_state),
        omitted_rows,
        specification.exclusion_key,
    )
    if sample.is_in_memory:
        sample.check_unchanged()
        frame = sample.require_frame("")
        chunk, rows = frame.chunk, frame.used_indices
        if has_cross_row_dependency(frame_spec.list_variables(), frame_spec.context):
            rows = _list_all_rows(chunk)
            retained = replace(retained, omitted_rows=frame_spec.omitted_rows)
        keeps_index = chunk.has_index or len(rows) < chunk.table_row_count
        copied = copy_retained_rows(chunk, rows, column_names, keeps_index, chunk)
        if not copied.store.has_all_rows:
            copied = copied.attach_extra_columns(copy_retained_shifts(frame, rows, variables))
        return copied, retained
    byte_count = _BYTES_PER_VALUE * counts.used_count * len(column_names)
    if byte_count > STREAM_ABOVE_BYTES:
        return None, retained
    # The task graph of a Dask frame can hold any of its rows and columns.
    chunk = Chunk(collect_used_rows(sample, column_names))
    schema_chunk = sample.source.get_schema_chunk()
    chunk = copy_retained_rows(chunk, _list_all_rows(chunk), column_names, True, schema_chunk)
    return FilteredSource(chunk, _list_all_rows, (), None), retained


def _list_all_rows(chunk: Chunk) -> Array:
    """Return the index of every row of `chunk`."""
    return np.arange(chunk.row_count)
