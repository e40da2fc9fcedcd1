"""The arguments of a fit: as the caller gave them, and bound to the opened data."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from formreg.api.argument_types import (
    DataArgument,
    Environment,
    FormulaArgument,
    HierarchyPolicy,
    MissingPolicy,
    RowArgument,
)
from formreg.api.estimator_rows import collect_row_values, list_row_values
from formreg.data.chunk import DataSource
from formreg.design.row_options import is_attached_array, select_env_entries
from formreg.design.sample import PICKLE_ADVICE, RetainedRows, Sample, build_sample
from formreg.design.spec import DesignSpec
from formreg.errors import DataError, FormulaError, OptionError
from formreg.estimators.base import Estimator, FitResult
from formreg.formula.formula import Formula
from formreg.formula.terms import Variable
lazy from formreg.design.expressions.labeled_constants import find_coding_names
lazy from formreg.design.expressions.user_functions import OmittedValue

_ROW_OPTION_DEFAULTS = {
    "weights": None,
    "subset": None,
    "missing": "drop",
    "hierarchy": "as_written",
    "env": None,
}


@dataclass(frozen=True, eq=False)
class FitRequest[Result: FitResult]:
    """The unvalidated input of the pipeline.

    The last three fields are set only for a refit, and pass unchanged to `ModelSpecification`.
    """

    estimator: Estimator[Result]
    formula: FormulaArgument
    data: DataArgument | DataSource
    weights: RowArgument | Variable | None
    subset: RowArgument | Variable | None
    missing: MissingPolicy
    hierarchy: HierarchyPolicy
    env: Environment | None
    written_formula: Formula | None = None
    extra_variables: tuple[Variable, ...] = ()
    retained_rows: RetainedRows | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSpecification[Result: FitResult]:
    """All that is needed to repeat a fit. Each per-row option is a variable of `source`.

    `formula` is `written_formula` with its dot expanded and the hierarchy policy applied. Rows
    must also be complete in `extra_variables`, as after a search. `source` is None, and
    `saved_text` is the original call, for a loaded model. `retained_rows` is set if `source` has
    only the rows that a pickle kept.
    """

    estimator: Estimator[Result]
    written_formula: Formula
    formula: Formula
    source: DataSource | None
    weights: Variable | None
    subset: Variable | None
    missing: MissingPolicy
    hierarchy: HierarchyPolicy
    env: dict[str, Any]
    extra_variables: tuple[Variable, ...] = ()
    saved_text: str = ""
    retained_rows: RetainedRows | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The value of each option of the fitting function, by keyword."""
        return self.estimator.options | {name: getattr(self, name) for name in _ROW_OPTION_DEFAULTS}

    @property
    def clusters(self) -> tuple[Variable, ...]:
        """The variables that cluster the estimator's covariance, if there are any."""
        return tuple(list_row_values(self.estimator, "clusters"))

    @property
    def fold_rule(self) -> Any:
        """The estimator's `folds` option, if it has one."""
        return self.estimator.options.get("folds")

    def build_sample(self, training_spec: DesignSpec | None = None) -> Sample:
        """Return the rows to fit. With `training_spec`, keep its transforms of the response."""
        assert self.source is not None
        retained = self.retained_rows
        if retained is None or not (retained.subset or retained.omitted_rows):
            return self._sample_source(self.source, self.subset, training_spec)
        if self.subset != retained.subset:
            raise DataError(f"another subset needs all the rows. {PICKLE_ADVICE}")
        excluded_count = retained.omitted_rows.excluded_count if retained.omitted_rows else 0
        if excluded_count and self.exclusion_key != retained.exclusion_key:
            raise DataError(
                "another response, family, link or set of absorbed effects may need the rows of "
                f"the perfectly fitted groups. {PICKLE_ADVICE}"
            )
        return self._sample_source(self.source, None, training_spec, retained)

    @property
    def exclusion_key(self) -> tuple[object, ...]:
        """The parts of the model that determine which groups it fits perfectly."""
        formula, options = self.formula, self.estimator.options
        absorbed_terms = frozenset(formula.absorbed_terms)
        return formula.response, absorbed_terms, options.get("family"), options.get("link")

    def build_fold_sample(self, rows: DataSource, training_spec: DesignSpec) -> Sample:
        """Return a sample of `rows`, which are some of those that `training_spec` was fitted to."""
        return self._sample_source(rows, None, training_spec)

    def _sample_source(
        self,
        source: DataSource,
        subset: Variable | None,
        training_spec: DesignSpec | None,
        retained: RetainedRows | None = None,
    ) -> Sample:
        """Return the complete rows of `source` that `subset` selects."""
        formula, transform_state = self.formula, None
        if training_spec is not None:
            # Rebuilding the formula forgets its removed terms, whose warning was already issued.
            formula = formula.replace_terms(formula.rhs.terms)
            transform_state = training_spec.get_refit_transform_state()
        sample = build_sample(
            formula,
            source,
            self.env,
            weights=self.weights,
            subset=subset,
            missing=self.missing,
            extra_variables=[*self.extra_variables, *list_row_values(self.estimator, "numbers")],
            extra_groupings=list_row_values(self.estimator, "labels", "groups"),
            transform_state=dict(retained.transform_state) if retained else transform_state,
            omitted_rows=retained.omitted_rows if retained else None,
            family=self.estimator.options.get("family"),
        )
        return self.estimator.restrict_sample(formula, sample)

    def create_request(
        self, formula: Formula | None, changes: Mapping[str, Any]
    ) -> FitRequest[Result]:
        """Return the request for a refit with `formula`, if given, and `changes`.

        `changes` has options of the fitting function, and optionally "data".
        """
        options = self.options
        for name in changes:
            if name != "data" and name not in options:
                raise TypeError(
                    f"{self.estimator.name}() got an unexpected keyword argument {name!r}"
                )
        estimator = self.estimator.replace_options(
            {name: value for name, value in changes.items() if name in self.estimator.options}
        )
        data = changes.get("data", self.source)
        if data is None:
            raise DataError("a saved model has no rows to refit. Pass data=.")
        if self.source is not None and data is self.source:
            self.source.get_schema_chunk().check_unchanged()
        if "data" in changes:
            for name in self.list_array_options():
                is_reset = name in estimator.options and estimator.options[name] is None
                if name not in changes and not is_reset:
                    raise OptionError(f"{name} had an array for the old rows. Pass {name}= again.")
        keeps_expansion = formula is None and not changes.keys() & {"data", "hierarchy"}
        return FitRequest(
            estimator,
            self.formula if keeps_expansion else formula or self.written_formula,
            data,
            **{name: changes.get(name, options[name]) for name in _ROW_OPTION_DEFAULTS},
            written_formula=self.written_formula if keeps_expansion else None,
            retained_rows=self._get_retained_rows(changes),
        )

    def _get_retained_rows(self, changes: Mapping[str, Any]) -> RetainedRows | None:
        """Return `retained_rows` if it still holds after `changes`."""
        retained = self.retained_rows
        if retained is None or "data" in changes:
            return None
        if "env" not in changes or not self.env:
            return retained
        if retained.subset or retained.omitted_rows:
            raise DataError(f"another env may need other rows. {PICKLE_ADVICE}")
        return None

    def list_variables(self) -> list[Variable]:
        """Return every variable that the fit evaluates, apart from `subset`."""
        per_row = filter(None, [self.weights, *list_row_values(self.estimator)])
        return [*self.formula.list_variables(), *self.extra_variables, *per_row]

    def find_coding_names(self) -> set[str]:
        """Return the `env` names that are used as contrast matrices or scores."""
        return find_coding_names(
            node for variable in self.list_variables() for node in variable.node.iterate_nodes()
        )

    def select_env(self, variables: Iterable[Variable], keeps_subset: bool) -> dict[str, Any]:
        """Return the `env` entries that `variables` use, and those that `subset` uses.

        Unless `keeps_subset`, an entry that only `subset` uses is replaced by a placeholder.
        """
        subset_env = select_env_entries(self.env, filter(None, [self.subset]))
        if not keeps_subset:
            subset_env = {name: OmittedValue(name) for name in subset_env}
        return subset_env | select_env_entries(self.env, variables)

    def list_array_options(self) -> list[str]:
        """Return the names of the options that hold a value for each row, and name no column."""
        variables_by_option: dict[str, Sequence[Variable | None]] = {
            "weights": [self.weights],
            "subset": [self.subset],
            **collect_row_values(self.estimator),
        }
        options = [
            name
            for name, variables in variables_by_option.items()
            if any(map(is_attached_array, filter(None, variables)))
        ]
        used_names = {
            name
            for variable in filter(None, [*self.list_variables(), self.subset])
            if not is_attached_array(variable)
            for name in variable.iterate_names()
        } - self.find_coding_names()
        if self.source is not None and used_names & {*self.source.get_schema_chunk().extra_names}:
            options.append("env")
        if np.ndim(self.fold_rule) > 0:
            options.append("folds")
        return options

    def __str__(self) -> str:
        """Return the call in R's notation, without `env` and options at their defaults."""
        if self.saved_text:
            return self.saved_text
        defaults = {option.name: option.default for option in fields(self.estimator)}
        defaults |= _ROW_OPTION_DEFAULTS
        arguments = [f"formula = {self.written_formula}"]
        for name, value in self.options.items():
            is_default = value is None or (np.isscalar(value) and value == defaults[name])
            if name != "env" and not is_default:
                arguments.append(f"{name} = {_format_option(value)}")
        return f"{self.estimator.name}({', '.join(arguments)})"


def list_column_names(formulas: Sequence[Formula], options: Iterable[object]) -> list[str] | None:
    """Return the names that `formulas` and the per-row `options` may read; None if that is all."""
    if any(formula.has_dot for formula in formulas):
        return None
    names = []
    variables = [variable for formula in formulas for variable in formula.list_variables()]
    for option in options:
        if isinstance(option, Variable):
            variables.append(option)
        elif isinstance(option, str):
            names.append(option)
            with suppress(FormulaError):
                variables.append(Variable.parse_text(option))
    return [*names, *(name for variable in variables for name in variable.iterate_names())]


def _format_option(value: object) -> str:
    """Return `value` as the call shows it. The contents of an array are never shown."""
    if isinstance(value, Variable):
        return "<array>" if is_attached_array(value) else value.label
    if isinstance(value, tuple) and value and isinstance(value[0], Variable):
        return " + ".join(map(_format_option, value))
    if isinstance(value, str):
        return f'"{value}"'
    return str(value) if np.isscalar(value) else "<array>"
