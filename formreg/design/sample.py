"""The estimation sample: the rows that a model is fitted to, readable any number of times."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from formreg.data.chunk import Chunk, DataSource
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.encoding.variables import NumericEncoding, VariableSummary
from formreg.design.expressions.evaluation import WORKER_SOURCE, EvaluationContext
from formreg.design.frame import ModelFrame, ModelFrameSpec, OmittedRows, build_model_frame
from formreg.design.sample_metadata import RowCounts, SampleMetadata
from formreg.errors import DataError, check_choice, emit_warning
from formreg.formula.formula import Formula
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
lazy from formreg.design.subset import apply_subset

type MergeFunction[Result] = Callable[[Result, Result], Result]
# A pass's result, with the metadata of the same rows if the pass collected it.
type _ResultWithMetadata[Result] = tuple[SampleMetadata | None, Result]

PICKLE_ADVICE = "A pickled model holds only the data that it uses: call update(data=...) first."


@dataclass(frozen=True)
class RetainedRows:
    """The provenance of an unpickled model's rows, which a refit needs to reproduce the sample.

    `subset` is the condition already applied. `transform_state` was learned from all rows,
    including those that `omitted_rows` counts. `exclusion_key` identifies the models that fit its
    excluded rows perfectly.
    """

    subset: Variable | None
    transform_state: dict[str, list[Any]]
    omitted_rows: OmittedRows | None
    exclusion_key: tuple[object, ...]


class Sample:
    """The model frames that `frame_spec` defines on the chunks of `source`.

    For a table in memory the frame is built once. For a stream, every pass rebuilds the frames.
    """

    def __init__(self, source: DataSource, frame_spec: ModelFrameSpec) -> None:
        self.source = source
        self.frame_spec = frame_spec
        self._metadata: SampleMetadata | None = None
        transform_state = frame_spec.context.transform_state
        initial_keys = set(transform_state)
        # For a stream this learns the state of every transform, in separate passes.
        self._frame = build_model_frame(frame_spec, source.get_schema_chunk())
        omitted_rows = frame_spec.omitted_rows
        if omitted_rows and (
            initial_keys != transform_state.keys()
            or _may_use_omitted_rows(frame_spec, omitted_rows)
        ):
            raise DataError(f"this needs rows that the model did not use. {PICKLE_ADVICE}")

    @cached_property
    def _frame(self) -> ModelFrame:
        """The schema chunk's frame. It is lazy after unpickling, when a file may be absent."""
        return build_model_frame(self.frame_spec, self.source.get_schema_chunk())

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_frame"}

    @property
    def is_in_memory(self) -> bool:
        """Whether the source is a single chunk in memory."""
        return isinstance(self.source, Chunk)

    @property
    def metadata(self) -> SampleMetadata:
        """The metadata of all chunks. Reading it runs a pass if none has run yet."""
        if self._metadata is None:
            self.map_reduce(lambda frame: None, lambda first, second: None)
        assert self._metadata is not None
        return self._metadata

    @property
    def column_names(self) -> set[str]:
        """The names that the variables refer to."""
        variables = self.frame_spec.list_variables()
        return {name for variable in variables for name in variable.iterate_names()}

    @property
    def worker_frame_spec(self) -> ModelFrameSpec:
        """The frame specification without its reference to the source, for sending to workers."""
        context = replace(self.frame_spec.context, source=WORKER_SOURCE)
        return replace(self.frame_spec, context=context)

    def check_unchanged(self) -> None:
        """Raise an error if the source is a table in memory that has been modified since."""
        if isinstance(self.source, Chunk):
            self.source.check_unchanged()

    def require_frame(self, purpose: str) -> ModelFrame:
        """Return the frame of all rows. For a stream, raise a DataError that names `purpose`."""
        if not self.is_in_memory:
            raise DataError(
                f"{purpose} needs all the rows in memory, and this model's data is read in chunks. "
                "Fit it to a table in memory, such as fr.File(path).read(), or to some of the rows."
            )
        return self._frame

    def summarize_variables(self) -> Mapping[str, VariableSummary]:
        """Return each variable's summary by key, without a pass if all variables are numeric."""
        if self._metadata is None and not self.is_in_memory and not self.frame_spec.context.env:
            summaries = SampleMetadata.summarize_frame(self._frame).variable_summaries
            if all(isinstance(summary, NumericEncoding) for summary in summaries.values()):
                return summaries
        return self.metadata.variable_summaries

    def map_reduce[Result](
        self,
        function: Callable[[ModelFrame], Result],
        merge: MergeFunction[Result],
        extra_columns: Collection[str] = (),
    ) -> Result:
        """Apply `function` to each chunk's frame, and `merge` the results in row order.

        Each chunk has `extra_columns` as well as the model's columns. The first pass also collects
        `metadata`, and raises DataError if no row is used.
        """
        needs_metadata = self._metadata is None
        if self.is_in_memory:
            if needs_metadata:
                self._set_metadata(SampleMetadata.summarize_frame(self._frame))
            return function(self._frame)
        outcome: _ResultWithMetadata[Result] = self.source.map_reduce(
            partial(_process_chunk, self.worker_frame_spec, function, needs_metadata),
            partial(_merge_with_metadata, merge),
            self.column_names | set(extra_columns),
        )
        metadata, result = outcome
        if metadata is not None:
            self._set_metadata(metadata)
        return result

    def include_variables(
        self, variables: Iterable[Variable], groupings: Iterable[Variable] = ()
    ) -> Sample:
        """Return the sample of the rows that are also complete in `variables` and `groupings`."""
        frame_spec = self.frame_spec
        predictors = tuple(dict.fromkeys([*frame_spec.predictors, *variables]))
        groupings = tuple(dict.fromkeys([*frame_spec.groupings, *groupings]))
        if (predictors, groupings) == (frame_spec.predictors, frame_spec.groupings):
            return self
        return Sample(self.source, replace(frame_spec, predictors=predictors, groupings=groupings))

    def select_rows(self, indices: Array | None) -> Sample:
        """Return the sample of the chunk rows at `indices` (None for all), for data in memory.

        The variables are not evaluated again, so transforms keep their state.
        """
        selected = Sample._create_unevaluated(self.source, self.frame_spec, None)
        selected._frame = replace(self._frame, row_selection=indices)
        return selected

    @classmethod
    def wrap_frame(cls, frame: ModelFrame) -> Sample:
        """Return the sample of the rows of `frame`, whose variables are already evaluated."""
        sample = cls._create_unevaluated(frame.chunk, frame.frame_spec, None)
        sample._frame = frame
        return sample

    def replace_response(
        self, response: Variable, convert_frame: Callable[[ModelFrame], ModelFrame]
    ) -> Sample:
        """Return the same rows with another `response`, which `convert_frame` selects in memory."""
        frame_spec = self.frame_spec
        assert frame_spec.response is not None
        # As a predictor, the previous response still excludes its incomplete rows.
        predictors = (*frame_spec.predictors, frame_spec.response)
        frame_spec = replace(frame_spec, response=response, predictors=predictors)
        replaced = Sample._create_unevaluated(self.source, frame_spec, self.metadata)
        if self.is_in_memory:
            replaced._frame = replace(convert_frame(self._frame), frame_spec=frame_spec)
        return replaced

    def bind_source(
        self, source: DataSource, env: Mapping[str, Any], omitted_rows: OmittedRows | None
    ) -> Sample:
        """Return this sample over a `source` and `env` that hold only what it uses, for a pickle.

        `omitted_rows` counts the rows that `source` lacks. Labels of unused rows are discarded.
        """
        summaries = {
            key: replace(summary, unused_labels=())
            if isinstance(summary, ObservedLevels)
            else summary
            for key, summary in self.metadata.variable_summaries.items()
        }
        metadata = replace(self.metadata, variable_summaries=summaries)
        if source is not self.source:
            metadata = replace(metadata, used_count_by_chunk={0: metadata.row_counts.used_count})
        context = replace(self.frame_spec.context, env=env, source=source)
        frame_spec = replace(self.frame_spec, context=context, omitted_rows=omitted_rows)
        if omitted_rows and omitted_rows.excluded_count:
            # The function holds the labels of the excluded rows.
            frame_spec = replace(frame_spec, find_excluded_rows=None)
        return Sample._create_unevaluated(source, frame_spec, metadata)

    @classmethod
    def _create_unevaluated(
        cls, source: DataSource, frame_spec: ModelFrameSpec, metadata: SampleMetadata | None
    ) -> Sample:
        """Return a sample without reading `source` or building its frame."""
        sample = cls.__new__(cls)
        sample.source, sample.frame_spec, sample._metadata = source, frame_spec, metadata
        return sample

    def _set_metadata(self, metadata: SampleMetadata) -> None:
        """Store `metadata`, or raise DataError if it counts no used row."""
        if metadata.row_counts.used_count == 0:
            raise _create_empty_sample_error(metadata.row_counts)
        self._metadata = metadata


def build_sample(
    formula: Formula,
    source: DataSource,
    env: Mapping[str, Any],
    *,
    weights: Variable | None = None,
    subset: Variable | None = None,
    missing: str = "drop",
    extra_variables: Iterable[Variable] = (),
    extra_groupings: Iterable[Variable] = (),
    transform_state: dict[str, list[Any]] | None = None,
    family: str | None = None,
    omitted_rows: OmittedRows | None = None,
) -> Sample:
    """Return the sample of `source` for a `formula` whose dot is already expanded.

    Used rows satisfy `subset`, have nonzero `weights`, and are complete in the formula's variables,
    `extra_variables` and `extra_groupings`. A binomial or quasibinomial `family` also drops the
    rows where a cbind response is (0, 0). Transforms with an entry in `transform_state` are not
    learned again.
    """
    check_choice("missing", missing, ("drop", "raise"))
    _check_unmatched_removals(formula, source.get_schema_chunk(), env)
    if subset is not None:
        source = apply_subset(source, subset, env, missing)
    predictors = (*formula.variables, *formula.effect_variables, *formula.instrument_variables)
    frame_spec = ModelFrameSpec(
        context=EvaluationContext(env, source, transform_state or {}),
        response=formula.response,
        predictors=tuple(dict.fromkeys([*predictors, *extra_variables])),
        offsets=formula.rhs.offsets,
        weights=weights,
        missing=missing,
        is_binomial=family in ("binomial", "quasibinomial"),
        omitted_rows=omitted_rows,
        groupings=tuple(dict.fromkeys([*formula.grouping_variables, *extra_groupings])),
    )
    return Sample(source, frame_spec)


def expand_dot(formula: Formula, source: DataSource, groupings: Iterable[Variable] = ()) -> Formula:
    """Return `formula` with its dot replaced by the other columns of `source`.

    The columns of `groupings` are left out, unless the formula names them.
    """
    if not formula.has_dot:
        return formula
    written_names = formula.list_written_names()
    grouping_names = {name for variable in groupings for name in variable.iterate_names()}
    names = source.get_schema_chunk().list_dot_names(written_names | grouping_names)
    excluded_names = grouping_names - written_names
    return formula.expand_dot([name for name in names if name not in excluded_names])


def _process_chunk[Result](
    frame_spec: ModelFrameSpec,
    function: Callable[[ModelFrame], Result],
    needs_metadata: bool,
    chunk: Chunk,
) -> _ResultWithMetadata[Result]:
    """Build the frame of `chunk`, and return its metadata (or None) and `function` of it."""
    frame = build_model_frame(frame_spec, chunk)
    metadata = SampleMetadata.summarize_frame(frame) if needs_metadata else None
    return metadata, function(frame)


def _merge_with_metadata[Result](
    merge: MergeFunction[Result],
    first: _ResultWithMetadata[Result],
    second: _ResultWithMetadata[Result],
) -> _ResultWithMetadata[Result]:
    """Merge two outputs of `_process_chunk`, using `merge` for the results."""
    (first_metadata, first_result), (second_metadata, second_result) = first, second
    metadata = None
    if first_metadata is not None and second_metadata is not None:
        metadata = first_metadata.merge_metadata(second_metadata)
    return metadata, merge(first_result, second_result)


def _may_use_omitted_rows(frame_spec: ModelFrameSpec, omitted_rows: OmittedRows) -> bool:
    """Return whether `frame_spec` lacks a condition that excluded one of the `omitted_rows`."""
    labels = {variable.label for variable in frame_spec.list_variables()}
    return (
        not labels.issuperset(omitted_rows.missing_by_variable)
        or (omitted_rows.zero_weight_count > 0 and frame_spec.weights != omitted_rows.weights)
        or (bool(omitted_rows.missing_by_variable) and frame_spec.missing == "raise")
    )


def _create_empty_sample_error(counts: RowCounts) -> DataError:
    """Return the error for a sample with no used rows, listing the causes in `counts`."""
    causes = [
        f"{name} is missing in {count:,}" for name, count in counts.missing_by_variable.items()
    ]
    if counts.zero_weight_count:
        causes.append(f"{counts.zero_weight_count:,} have zero weight")
    if not causes:
        return DataError("no rows are left to fit: the data is empty, or subset= selects no row.")
    return DataError(f"no rows are left to fit: of {counts.read_count:,}, {'; '.join(causes)}.")


def _check_unmatched_removals(formula: Formula, chunk: Chunk, env: Mapping[str, Any]) -> None:
    """Warn of each `- term` in `formula` that removes nothing; raise if its name is unknown."""
    for term in formula.rhs.unmatched_removals:
        for variable in term.variables:
            name = getattr(variable.node, "name", None)
            if name is not None and name not in chunk and name not in env:
                raise DataError(variable.format_error(chunk.explain_unknown_column(name)))
        if term in (*formula.absorbed_terms, *formula.endogenous_terms, *formula.instrument_terms):
            emit_warning(
                f"- {term.label} removes nothing: it applies before the first bar, and "
                f"{term.label} is in a later part. Remove it from that part."
            )
        elif term.variables != (formula.response,):
            emit_warning(
                f"- {term.label} removes nothing: no such term comes before it. A term is removed "
                "as it was written; for a difference write I(a - b)."
            )
