"""The design specification: everything learned from the data that defines the design's columns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from formreg import limits
from formreg.data.metadata import NO_METADATA, SourceMetadata
from formreg.data.values import Contrast
from formreg.design.encoding.coded_terms import CodedTerm, list_term_subspaces
from formreg.design.encoding.column_layout import ColumnLayout, get_column_layout
from formreg.design.encoding.contrasts import (
    CodingMatrix,
    build_contrast_coding,
    get_indicator_coding,
)
from formreg.design.encoding.variables import (
    CategoricalEncoding,
    NumericEncoding,
    VariableEncoding,
    resolve_encoding,
)
from formreg.design.expressions.evaluation import EvaluationContext
from formreg.design.frame import ModelFrameSpec
from formreg.design.sample import Sample
from formreg.design.sample_metadata import LevelLimitError
from formreg.errors import DataError
from formreg.formula.formula import Formula
from formreg.formula.right_hand_side import RandomTerm
from formreg.formula.terms import Term, list_term_variables
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import BlockLayout
lazy from formreg.design.encoding.block_layout import build_block_layout
lazy from formreg.formula.absorption_advice import format_absorption_advice
lazy from formreg.formula.comparisons import find_compared_names

# Absorbing a factor is suggested from this many levels.
_MIN_ABSORBED_LEVEL_COUNT = 500


class HasRandomTerms(Protocol):
    """A random-effects design, or a formula."""

    @property
    def random_terms(self) -> tuple[RandomTerm, ...]:
        """The random-effects terms."""


@dataclass(frozen=True, eq=False)
class DesignSpec:
    """The definition of a design's columns, applicable to any rows. It holds no rows itself.

    Attributes
    ----------
    formula
        The formula, with its dot expanded.
    encodings
        Encoding of each predictor variable, by key.
    env
        User-supplied names that the formula may refer to.
    transform_state
        Learned state of each stateful transform, such as a spline's knots, by the call's key.
    by_subspace
        Code every factor by contrasts, with one coded term per subspace. Any submodel is then a
        subset of the columns, so terms can be dropped without recoding.
    source_metadata
        Labels and text formats of the source's columns.
    given_coded_terms
        If not empty, the coded terms to use, as for the union of two designs.
    """

    formula: Formula
    encodings: Mapping[str, VariableEncoding]
    env: Mapping[str, Any]
    transform_state: dict[str, list[Any]]
    by_subspace: bool = False
    source_metadata: SourceMetadata = NO_METADATA
    given_coded_terms: tuple[CodedTerm, ...] = ()

    @classmethod
    def learn_from_sample(
        cls,
        formula: Formula,
        sample: Sample,
        validated_spec: DesignSpec | None = None,
        needs_r_factor: bool = True,
    ) -> DesignSpec:
        """Return the specification of `formula`, with levels and transform state from `sample`.

        The text levels of the variables in `validated_spec` are not validated again, nor is the
        size of an R factor with no more columns than it has. See `check_column_limit`.
        """
        try:
            summaries = sample.summarize_variables()
        except LevelLimitError as error:
            terms = [term for term in formula.rhs.terms if term.key == {error.variable_key}]
            raise DataError(f"{error} {format_absorption_advice(formula, terms)}".strip()) from None
        validated = validated_spec.encodings if validated_spec else {}
        encodings = {
            variable.key: resolve_encoding(
                variable, summaries[variable.key], validate_text=variable.key not in validated
            )
            for variable in formula.variables
        }
        context = sample.frame_spec.context
        metadata = _read_source_metadata(formula, sample)
        spec = cls(
            formula, encodings, context.env, context.transform_state, source_metadata=metadata
        )
        spec.check_column_limit(sample, needs_r_factor=False)
        if needs_r_factor and spec.column_count > (
            validated_spec.column_count if validated_spec else 0
        ):
            spec.check_column_limit(sample)
        return spec

    @property
    def terms(self) -> tuple[Term, ...]:
        """The formula's terms, without the intercept."""
        return self.formula.rhs.terms

    @cached_property
    def factors(self) -> dict[str, CategoricalEncoding]:
        """The encodings of the categorical variables, by key."""
        return {
            key: encoding
            for key, encoding in self.encodings.items()
            if isinstance(encoding, CategoricalEncoding)
        }

    @cached_property
    def column_layout(self) -> ColumnLayout:
        """The coded terms and their columns."""
        sizes = [
            (key, len(encoding.suffixes), False)
            if isinstance(encoding, NumericEncoding)
            else (key, len(encoding.levels), True)
            for key, encoding in self.encodings.items()
        ]
        if self.given_coded_terms:
            return ColumnLayout(self.formula.rhs, tuple(sizes), False, self.given_coded_terms)
        return get_column_layout(self.formula.rhs, tuple(sizes), self.by_subspace)

    @cached_property
    def block_layout(self) -> BlockLayout:
        """The layout of a block that stores large factors as integer codes."""
        return build_block_layout(self.column_layout, self.factors, self.get_coding_matrix)

    @property
    def coded_terms(self) -> list[CodedTerm]:
        """The coded terms, in column order."""
        return self.column_layout.coded_terms

    @property
    def uses_only_contrasts(self) -> bool:
        """Whether no factor in any term uses indicator coding."""
        return not any(term.indicator_keys for term in self.coded_terms)

    @property
    def column_ranges(self) -> list[range]:
        """The columns of each coded term."""
        return self.column_layout.column_ranges

    @cached_property
    def column_count(self) -> int:
        """The number of design columns, including aliased ones."""
        return self.column_ranges[-1].stop if self.coded_terms else 0

    @property
    def constant_column_count(self) -> int:
        """The number of leading columns that sum to 1 in every row, or 0 if there are none."""
        return self.column_layout.constant_column_count

    @property
    def constant_columns(self) -> list[int]:
        """The index of the column of ones, if any, for a design with `by_subspace`."""
        pairs = zip(self.coded_terms, self.column_ranges, strict=True)
        return [columns.start for term, columns in pairs if not term.variables]

    @property
    def term_index_by_column(self) -> Array:
        """The index in `terms` of each column's term, with -1 for the intercept."""
        return self.column_layout.term_index_by_column

    @cached_property
    def column_names(self) -> list[str]:
        """The column names. A variable called Intercept is quoted if the model has an intercept."""
        names = [name for term in self.coded_terms for name in self._format_column_names(term)]
        if self.formula.rhs.intercept and "Intercept" in self.encodings:
            names[1:] = ["`Intercept`" if name == "Intercept" else name for name in names[1:]]
        return names

    @cached_property
    def resolution(self) -> Array:
        """Each column's recording error as a fraction of its spread; 0 for a computed column."""
        resolution = np.zeros(self.column_count)
        for term, columns in zip(self.coded_terms, self.column_ranges, strict=True):
            if len(term.variables) == 1:
                encoding = self.encodings[term.variables[0].key]
                if isinstance(encoding, NumericEncoding):
                    resolution[columns.start] = encoding.resolution
        return resolution

    @property
    def level_code_state(self) -> dict[str, list[str]]:
        """The entries of `transform_state` that list an as.numeric() call's levels by code."""
        return {
            key: state
            for key, state in self.transform_state.items()
            if state and isinstance(state[0], str)
        }

    def get_coding_matrix(self, term: CodedTerm, key: str) -> CodingMatrix:
        """Return the coding of the factor `key` in `term`: its indicators or its contrasts."""
        if key in term.indicator_keys:
            return get_indicator_coding(len(self.factors[key].levels))
        return self._contrast_codings[key][0]

    def find_spanning_columns(self, terms: Iterable[Term]) -> list[int]:
        """Return the columns that span the submodel with `terms` and this model's intercept.

        This requires a design with `by_subspace`.
        """
        subspaces = {
            subspace for term in terms for subspace in list_term_subspaces(term, self.factors)
        }
        return [
            column
            for coded_term, columns in zip(self.coded_terms, self.column_ranges, strict=True)
            if coded_term.term_index < 0 or coded_term.key in subspaces
            for column in columns
        ]

    def replace_terms(self, terms: Iterable[Term]) -> DesignSpec:
        """Return the specification of `terms`, with the same encodings and no `by_subspace`."""
        formula = self.formula.replace_terms(terms)
        encodings = {variable.key: self.encodings[variable.key] for variable in formula.variables}
        return replace(self, formula=formula, encodings=encodings, by_subspace=False)

    def replace_contrasts(self, contrast: Contrast) -> DesignSpec:
        """Return this specification with `contrast` for every factor."""
        recoded = {key: replace(factor, contrast=contrast) for key, factor in self.factors.items()}
        return replace(self, encodings={**self.encodings, **recoded})

    def get_refit_transform_state(self) -> dict[str, list[Any]]:
        """Return the transform state that a refit on a subset of the rows must not learn again.

        That is the response's state, so that predictions keep their scale, and all level codes,
        which would change if the subset lacked a level.
        """
        nodes = self.formula.response.node.iterate_nodes() if self.formula.response else ()
        response_state = {
            node.key: self.transform_state[node.key]
            for node in nodes
            if node.key in self.transform_state
        }
        return response_state | self.level_code_state

    def build_prediction_frame_spec(
        self, random_design: HasRandomTerms | None = None
    ) -> ModelFrameSpec:
        """Return the frame specification for new data: predictors and offsets, with fixed state.

        The frame also has the absorbed variables or, with `random_design`, its random-effect and
        grouping variables.
        """
        context = EvaluationContext(self.env, None, self.transform_state)
        predictors, offsets = self.formula.variables, self.formula.rhs.offsets
        if random_design is None:
            absorbed_variables = list_term_variables(self.formula.absorbed_terms)
            return ModelFrameSpec(context, None, predictors, offsets, groupings=absorbed_variables)
        predictors = tuple(dict.fromkeys([*predictors, *self.formula.effect_variables]))
        groupings = list_term_variables(term.grouping for term in random_design.random_terms)
        return ModelFrameSpec(context, None, predictors, offsets, groupings=groupings)

    @cached_property
    def _contrast_codings(self) -> dict[str, tuple[CodingMatrix, tuple[str, ...]]]:
        """The contrast coding and the column name suffixes of each factor, by key."""
        return {
            variable.key: build_contrast_coding(variable.label, factor.levels, factor.contrast)
            for variable in self.formula.variables
            if (factor := self.factors.get(variable.key))
        }

    def _format_column_names(self, term: CodedTerm) -> list[str]:
        """Return the column names of `term`, with its first variable varying fastest."""
        names = ["Intercept"]
        for index, variable in enumerate(term.variables):
            name = variable.display_name
            parts = [name + suffix for suffix in self._get_suffixes(term, variable.key)]
            names = [f"{prefix}:{part}" for part in parts for prefix in names] if index else parts
        return names

    def _get_suffixes(self, term: CodedTerm, key: str) -> Sequence[str]:
        """Return the name suffix of each column of the variable `key` in `term`."""
        encoding = self.encodings[key]
        if isinstance(encoding, NumericEncoding):
            return encoding.suffixes
        if key in term.indicator_keys:
            return [f"[{level}]" for level in encoding.levels]
        return self._contrast_codings[key][1]

    def suggest_absorption(self) -> str:
        """Return a sentence with the formula that absorbs the large factors, or else ""."""
        pairs = zip(self.terms, self.column_layout.term_cell_counts, strict=True)
        large_terms = [
            term
            for term, cell_count in pairs
            if term.key <= self.factors.keys() and cell_count >= _MIN_ABSORBED_LEVEL_COUNT
        ]
        return format_absorption_advice(self.formula, large_terms)

    def check_column_limit(self, sample: Sample, needs_r_factor: bool = True) -> None:
        """Raise DataError if the design, or a needed R factor on `sample`, exceeds a size limit.

        No coding matrix is built, and the row count is read only if it can affect the result.
        """
        limit = limits.MAX_COLUMNS
        column_count = self.column_layout.min_column_count
        if column_count <= limit:
            column_count = self.column_count
        if needs_r_factor and column_count <= limit and column_count**2 > limits.MAX_R_FACTOR_CELLS:
            # The R factor has min(row_count, column_count) rows.
            row_count = sample.metadata.row_counts.used_count
            limit = max(
                math.isqrt(limits.MAX_R_FACTOR_CELLS), limits.MAX_R_FACTOR_CELLS // row_count
            )
        if column_count > limit:
            cell_counts = self.column_layout.term_cell_counts
            widest_term = self.terms[cell_counts.index(max(cell_counts))]
            raise DataError(
                f"the model has {column_count:,} columns or more, and the limit is {limit:,}. The "
                f"widest term is {widest_term.label}, with {max(cell_counts):,}. Remove terms or "
                f"merge levels. {self.suggest_absorption()}".strip()
            )


def _read_source_metadata(formula: Formula, sample: Sample) -> SourceMetadata:
    """Return the metadata of the columns of `sample` that a model of `formula` may store.

    The value labels of a column that `formula` only compares are omitted: they may be identifiers.
    """
    metadata = sample.source.get_schema_chunk().store.get_metadata(sample.column_names)
    if not metadata.value_labels:
        return metadata
    compared_names = find_compared_names(formula, sample.frame_spec.context.env)
    value_labels = {
        name: labels for name, labels in metadata.value_labels.items() if name not in compared_names
    }
    return replace(metadata, value_labels=value_labels)
