"""Everything that led to a model, as a function from a sample to a vector of estimates."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from formreg.design.expressions.operands import convert_to_factor
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.sample_metadata import find_used_codes
from formreg.design.spec import DesignSpec
from formreg.errors import FitError, FormregError
from formreg.estimators.base import Estimator, FitResult, get_capability, require_capability
from formreg.estimators.protocols import SupportsCoefficients, SupportsWald
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.resampling.coefficient_map import build_column_map
from formreg.resampling.frames import copy_frame_rows
from formreg.selection.search import SelectionRecord

_RANK_LOSS = "the design lost rank"
_LEVEL_LOSS = "a level of the response or of a random effect's factor had no rows"


class ReplicateEstimates(NamedTuple):
    """The outcome of one fit.

    `values` has the coefficients, or predictions, and then any other parameters. `is_selected` has
    an entry for each term in scope, and is empty if nothing selects terms.
    """

    values: Array
    is_selected: Array


class FittingProcedure:
    """The fit of `estimator`, with its tuning, and then the searches of `selection`.

    Every sample is fitted with the levels and the transform state of `result`, and its coefficients
    are those of the columns of `scope`, so that they have one meaning.

    Attributes
    ----------
    frame
        The used rows of `result`, and no others.
    scope
        The design of every term that the searches can select, or else that of `result`.
    """

    def __init__(
        self, estimator: Estimator[Any], result: FitResult, selection: SelectionRecord | None
    ) -> None:
        self.result = result
        self.selection = selection
        self._sample = sample = result.require_sample("bootstrap")
        frame = sample.require_frame("bootstrap")
        self._rules = result.get_resampling_rules()
        self._start = self.scope = result.spec
        if selection is not None:
            scope_formula = selection.build_scope_formula(
                require_capability(result, SupportsWald, "model selection")
            )
            self._sample = sample = sample.include_variables(scope_formula.variables)
            frame = sample.require_frame("bootstrap")
            self.scope = DesignSpec.learn_from_sample(scope_formula, sample, result.spec)
            self._start = self.scope.replace_terms(selection.start_formula.rhs.terms)
        needs_covariance = selection is not None and selection.uses_tests
        self._estimator = estimator.adapt_to_training_fold(sample, needs_covariance)
        self.frame = copy_frame_rows(frame, frame.used_indices)
        self._parameter_names = list(result.get_other_parameters())
        self._column_maps: dict[tuple[Term, ...], Array] = {}
        self._aliased_columns: dict[tuple[Term, ...], Array] = {}

    @cached_property
    def index(self) -> "pd.Index[Any]":
        """The labels of the coefficients of `scope`, or of the rows if there are none."""
        if result := get_capability(self.result, SupportsCoefficients):
            return replace(result, spec=self.scope).coefficient_labels.create_index()
        return self.frame.index

    @cached_property
    def original_estimates(self) -> ReplicateEstimates:
        """The estimates of `result` itself."""
        return self._extract_estimates(self.result)

    def fit_generating_model(self) -> FitResult:
        """Return the model that new responses are drawn from: that of `scope`, if it can be fitted.

        Under the selected model, every term that the search dropped would be exactly zero.
        """
        if self.selection is None:
            return self.result
        try:
            result = self._estimator.fit(self.scope, self._sample)
        except FormregError:
            return self.result
        has_residual_df = require_capability(result, SupportsWald, "bootstrap").df_resid > 0
        return result if has_residual_df and result.has_finite_estimates else self.result

    def fit_frame(self, frame: ModelFrame) -> ReplicateEstimates:
        """Repeat the procedure on `frame`, or raise FormregError with the reason that it fails."""
        sample = self._estimator.restrict_sample(self._start.formula, Sample.wrap_frame(frame))
        if self._rules.requires_all_levels:
            self._check_levels(sample.require_frame("bootstrap"))
        result = self._estimator.fit(self._start, sample)
        if self.selection is not None:
            start = require_capability(result, SupportsWald, "model selection")
            # A search would drop an aliased term. Aliasing is expected only of a saturated start.
            if not self._has_original_rank(start) and start.solution.rank < _count_distinct(frame):
                raise FitError(_RANK_LOSS)
            result = self.selection.repeat_searches(start, self._sample)
        if not result.has_finite_estimates:
            raise FitError("the estimates were infinite, because of separation")
        if not self._has_original_rank(result):
            raise FitError(_RANK_LOSS)
        estimates = self._extract_estimates(result)
        if len(estimates.values) != len(self.original_estimates.values):
            raise FitError(_LEVEL_LOSS)
        return estimates

    def _check_levels(self, frame: ModelFrame) -> None:
        """Raise FitError if a level of a factor in `scope` has no row in `frame`."""
        for variable in self.scope.formula.variables:
            if encoding := self.scope.factors.get(variable.key):
                factor = convert_to_factor(frame.values[variable.key])
                if len(find_used_codes(factor, frame)) < len(encoding.levels):
                    raise FitError(f"a level of {variable.label} had no rows")

    def _has_original_rank(self, result: FitResult) -> bool:
        """Return whether `result` has only the aliased columns that it has on the original rows."""
        wald_result = get_capability(result, SupportsWald)
        if wald_result is None or not len(aliased := wald_result.solution.aliased_columns):
            return True
        terms = result.spec.terms
        if terms not in self._aliased_columns:
            original = require_capability(self.result, SupportsWald, "bootstrap")
            if terms != original.spec.terms:
                original = original.refit(result.spec, self._sample)
            self._aliased_columns[terms] = original.solution.aliased_columns
        return np.array_equal(aliased, self._aliased_columns[terms])

    def _extract_estimates(self, result: FitResult) -> ReplicateEstimates:
        """Return the estimates of `result`, a fit to any sample."""
        coefficient_result = get_capability(result, SupportsCoefficients)
        selected_terms = result.list_selected_terms()
        if coefficient_result is None:
            values = result.invert_link(result.predict_link(self.frame))
        elif self.selection is None:
            values = coefficient_result.coefficients
        else:
            values, selected_terms = self._map_to_scope(coefficient_result), result.spec.terms
        parameters = result.get_other_parameters()
        names = self._parameter_names if self._rules.has_optional_parameters else list(parameters)
        other_values = [parameters.get(name, np.nan) for name in names]
        terms = () if selected_terms is None else self.scope.terms
        is_selected = np.array([term in (selected_terms or ()) for term in terms], dtype=bool)
        return ReplicateEstimates(np.concatenate([values, other_values]), is_selected)

    def _map_to_scope(self, result: SupportsCoefficients) -> Array:
        """Return the coefficients of `result` in the columns of `scope`; 0 for an absent term."""
        spec, labels = result.spec, result.coefficient_labels
        if spec.terms not in self._column_maps:
            if not set(spec.terms) <= set(self.scope.terms):
                raise FitError("a dot in the scope of a later search expanded to other terms")
            column_map = build_column_map(spec, self.scope, self.frame)
            scope_labels = replace(result, spec=self.scope).coefficient_labels
            # Each outcome has the same columns, and an intercept may have no coefficient.
            indices = np.ix_(np.unique(scope_labels.columns), np.unique(labels.columns))
            self._column_maps[spec.terms] = column_map[indices]
        column_map = self._column_maps[spec.terms]
        if not column_map.size:
            return np.zeros(len(self.index))
        coefficients = result.coefficients.reshape(-1, column_map.shape[1])
        mapped = np.nan_to_num(coefficients) @ column_map.T
        return np.where(np.isnan(coefficients) @ (column_map.T != 0), np.nan, mapped).ravel()


def _count_distinct(frame: ModelFrame) -> int:
    """Return the number of training rows that have a copy in `frame`."""
    assert frame.original_rows is not None
    return int(np.count_nonzero(np.bincount(frame.original_rows)))
