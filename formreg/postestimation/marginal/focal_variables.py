"""The variables that average effects vary, and the values that they are set to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from formreg.data.values import (
    Column,
    Factor,
    MatrixColumn,
    take_column_rows,
)
from formreg.design.expressions.operands import convert_to_factor
from formreg.design.frame import ModelFrame
from formreg.errors import DataError, OptionError, format_suggestion
from formreg.estimators.base import FitResult
from formreg.formula.syntax import Name
from formreg.formula.terms import Variable
from formreg.postestimation.marginal.absorbed_variables import (
    check_not_absorbed,
    find_absorbed_names,
)
from formreg.postestimation.marginal.grid_axes import DISCRETE_KINDS
from formreg.postestimation.marginal.grid_columns import (
    ColumnSummaries,
    find_declared_factors,
    read_discrete_column,
    summarize_columns,
)
from formreg.postestimation.marginal.grid_comparisons import find_compared_columns
from formreg.postestimation.marginal.grid_relabeling import find_relabelings

# A column that is not 0/1 almost always shows that within this many rows.
_PROBE_ROW_COUNT = 64
# Each group is a separate pass over its rows, and has a row in the table for each effect.
_MAX_GROUP_LEVELS = 1000


@dataclass(frozen=True)
class Covariate:
    """A numeric column to differentiate by. `scale` determines the finite-difference step."""

    name: str
    scale: float


@dataclass(frozen=True)
class ColumnSetting:
    """One level of the column `name`, as one row of its `values` and of its `labels`."""

    name: str
    values: Column
    labels: Column


@dataclass(frozen=True)
class FactorSetting:
    """One level, as a one-row factor, of the derived factor with the variable key `key`."""

    key: str
    level: Factor


type Setting = ColumnSetting | FactorSetting


@dataclass(frozen=True)
class DiscreteVariable:
    """A factor or 0/1 column, with the setting of each level by label.

    The baseline is first. `levels` has the value of each level, in the same order.
    """

    name: str
    settings: dict[str, Setting]
    levels: Sequence[object]


@dataclass(frozen=True)
class _SampleSummary:
    """Mergeable summaries of the focal and grouping columns.

    `settings` is keyed by column name and then by label. `binary_names` are the 0/1 columns.
    """

    columns: ColumnSummaries
    settings: dict[str, dict[str, ColumnSetting]]
    binary_names: set[str]

    def merge_summary(self, other: _SampleSummary) -> _SampleSummary:
        """Return the summary of these rows together with the rows of `other`."""
        return _SampleSummary(
            self.columns.merge_summaries(other.columns),
            {name: other.settings[name] | levels for name, levels in self.settings.items()},
            self.binary_names & other.binary_names,
        )


class FocalVariables:
    """The variables `names` of `fit` (None for all), and the levels of the columns `group_names`.

    Attributes
    ----------
    variables : list of Covariate or DiscreteVariable
        A column that the model reads only through derived factors, as in cut(x, 3), is
        represented by those factors.
    group_levels : dict
        For each of `group_names`, the value of each level by label, in order.
    """

    def __init__(
        self, fit: FitResult, names: Sequence[object] | None, group_names: Sequence[str]
    ) -> None:
        self._fit = fit
        formula = fit.spec.formula
        self._readers: dict[str, list[Variable]] = {}
        for variable in (*formula.variables, *formula.rhs.offsets):
            for name in dict.fromkeys(variable.iterate_names()):
                if name in fit.column_kinds:
                    self._readers.setdefault(name, []).append(variable)
        check_not_absorbed(formula, names or ())
        targets = self._list_targets() if names is None else list(map(self._resolve_name, names))
        for target in targets if names else ():
            target_names = [target] if isinstance(target, str) else target.iterate_names()
            check_not_absorbed(formula, target_names)
        summary = self._summarize_sample(
            [target for target in targets if isinstance(target, str)], group_names
        )
        variables = (item for target in targets for item in self._expand_target(target, summary))
        self.variables = list({variable.name: variable for variable in variables}.values())
        self.group_levels = {name: self._sort_levels(name, summary) for name in group_names}
        for name, levels in self.group_levels.items():
            _check_group_level_count(name, len(levels))

    def has_jumps(self, name: str) -> bool:
        """Return whether the model derives a factor from the covariate `name`."""
        return any(variable.key in self._fit.spec.factors for variable in self._readers[name])

    def _list_targets(self) -> list[str | Variable]:
        """Return each column or, if its values may be identifiers, the comparisons that read it."""
        compared_names, targets = find_compared_columns(self._fit), list[str | Variable]()
        absorbed_names = find_absorbed_names(self._fit.spec.formula)
        for name, readers in self._readers.items():
            if name in absorbed_names:
                continue
            is_replaced = name in compared_names and self._has_only_factors(name)
            targets += readers if is_replaced else [name]
        return targets

    def _resolve_name(self, name: object) -> str | Variable:
        """Return the column or the derived factor that the user's `name` denotes."""
        if isinstance(name, str) and name in self._readers:
            return name
        for variable in self._fit.spec.formula.variables:
            if "".join(variable.label.split()) != "".join(str(name).split()):
                continue
            columns = self._readers.keys() & variable.iterate_names()
            is_wrapper = len(columns) == 1 and columns <= find_declared_factors(variable.node)
            if isinstance(variable.node, Name) or is_wrapper:
                return columns.pop()
            if variable.key in self._fit.spec.factors:
                return variable
        suggestion = format_suggestion(str(name), self._readers, "variables")
        raise OptionError(f"the model has no variable {name!r}. {suggestion}")

    def _has_only_factors(self, name: str) -> bool:
        """Return whether every variable that reads the column `name` is a factor."""
        return all(variable.key in self._fit.spec.factors for variable in self._readers[name])

    def _is_discrete(self, name: str) -> bool:
        """Return whether the column `name` holds labels, or the formula declares it a factor."""
        return self._fit.column_kinds[name] in DISCRETE_KINDS or any(
            name in find_declared_factors(variable.node) for variable in self._readers[name]
        )

    def _summarize_sample(self, names: Sequence[str], group_names: Sequence[str]) -> _SampleSummary:
        """Summarize the focal columns `names` and the columns `group_names`, in one pass."""
        sample = self._fit.require_sample("an average over the data")
        chunk = sample.source.get_schema_chunk()
        for name in group_names:
            if not (isinstance(name, str) and name in chunk):
                raise DataError(f"by={name!r}: {chunk.explain_unknown_column(str(name))}")
            if group_names.count(name) > 1:
                raise OptionError(f"{name} occurs more than once in by=. Name it only once.")
        discrete_names = list(filter(self._is_discrete, names))
        numeric_names = [name for name in names if name not in discrete_names]
        transformed_names = [
            name
            for name in numeric_names
            if not all(isinstance(variable.node, Name) for variable in self._readers[name])
        ]
        summarize_frame = partial(
            _summarize_frame, discrete_names, numeric_names, transformed_names, group_names
        )
        return sample.map_reduce(summarize_frame, _SampleSummary.merge_summary, group_names)

    def _expand_target(
        self, target: str | Variable, summary: _SampleSummary
    ) -> list[Covariate | DiscreteVariable]:
        """Return the focal variables that represent the column or derived factor `target`."""
        if isinstance(target, Variable):
            return [self._create_derived_factor(target)]
        readers = self._readers[target]
        if target in summary.binary_names:
            levels = {"0": np.zeros(1), "1": np.ones(1)}
            settings: dict[str, Setting] = {
                label: ColumnSetting(target, value, value) for label, value in levels.items()
            }
            return [DiscreteVariable(target, settings, (0, 1))]
        is_discrete = target in summary.settings
        if self._has_only_factors(target) and (
            not is_discrete or find_relabelings(readers, [target], self._fit.spec.env)
        ):
            return list(map(self._create_derived_factor, readers))
        if is_discrete:
            value_by_label = self._sort_levels(target, summary)
            settings = {label: summary.settings[target][label] for label in value_by_label}
            return [DiscreteVariable(target, settings, list(value_by_label.values()))]
        moments = summary.columns.moments.get(target)
        return [Covariate(target, float(np.nan_to_num(moments.sd) or 1.0) if moments else 1.0)]

    def _create_derived_factor(self, variable: Variable) -> DiscreteVariable:
        """Return the factor `variable`, whose levels are set without changing its columns."""
        levels = list(self._fit.spec.factors[variable.key].levels)
        settings: dict[str, Setting] = {
            level: FactorSetting(variable.key, Factor(np.array([code]), levels))
            for code, level in enumerate(levels)
        }
        return DiscreteVariable(variable.label, settings, levels)

    def _sort_levels(self, name: str, summary: _SampleSummary) -> dict[str, object]:
        """Return the levels of column `name` by label, in the order of any factor of them."""
        levels = summary.columns.levels[name]
        labels = levels.levels.sort_labels()
        for variable in self._readers.get(name, ()):
            factor = self._fit.spec.factors.get(variable.key)
            if factor and set(factor.levels) == set(labels):
                labels = factor.levels
        return {label: levels.value_by_label[label] for label in labels}


def read_group_factor(frame: ModelFrame, name: str) -> Factor:
    """Return the grouping column `name` over the whole chunk. It need not be in the model."""
    is_read = name in frame.column_kinds
    return convert_to_factor(
        read_discrete_column(frame, name) if is_read else frame.chunk.read_labels(name)
    )


def _check_group_level_count(name: str, level_count: int) -> None:
    """Raise OptionError if the grouping column `name` has no levels, or too many."""
    if not 0 < level_count <= _MAX_GROUP_LEVELS:
        raise OptionError(
            f"by={name!r} has {level_count:,} distinct values, and must have 1 to "
            f"{_MAX_GROUP_LEVELS:,}. Group by a factor, or by a column of intervals."
        )


def _summarize_frame(
    discrete_names: Collection[str],
    numeric_names: Collection[str],
    transformed_names: Collection[str],
    group_names: Collection[str],
    frame: ModelFrame,
) -> _SampleSummary:
    """Summarize the named columns on the used rows of `frame`."""
    for name in (*numeric_names, *group_names):
        if isinstance(frame.read_column(name), MatrixColumn):
            raise DataError(f"{name} is a matrix. Name only variables that are single columns.")
    for name in group_names:
        codes = read_group_factor(frame, name).codes[frame.get_row_indexer()]
        if level_count := int(np.count_nonzero(np.bincount(codes + 1)[1:])):
            _check_group_level_count(name, level_count)
    is_discrete_by_column: Mapping[str, bool] = dict.fromkeys([*discrete_names, *group_names], True)
    levels = summarize_columns(is_discrete_by_column, frame).levels
    moments = summarize_columns(dict.fromkeys(transformed_names, False), frame).moments
    return _SampleSummary(
        ColumnSummaries(levels, moments, {}),
        {name: _collect_settings(name, frame) for name in discrete_names},
        {name for name in numeric_names if _is_binary(name, frame)},
    )


def _collect_settings(name: str, frame: ModelFrame) -> dict[str, ColumnSetting]:
    """Return a used row of the column `name` for each of its levels, by label."""
    values, labels = frame.read_column(name), read_discrete_column(frame, name)
    factor = convert_to_factor(labels)
    # The last entry receives the rows with a missing value, whose code is -1.
    row_by_code = np.full(len(factor.values) + 1, -1)
    row_by_code[factor.codes[frame.get_row_indexer()]] = frame.used_indices
    settings = {}
    for code in np.flatnonzero(row_by_code[:-1] >= 0).tolist():
        row = row_by_code[[code]]
        settings[factor.labels[code]] = ColumnSetting(
            name, take_column_rows(values, row), take_column_rows(labels, row)
        )
    return settings


def _is_binary(name: str, frame: ModelFrame) -> bool:
    """Return whether the column `name` is 0, 1 or missing in every used row of `frame`."""
    column = frame.read_column(name)
    if not isinstance(column, np.ndarray):
        return frame.row_count == 0
    blocks = (column[frame.get_row_indexer(slice(stop))] for stop in (_PROBE_ROW_COUNT, None))
    return all(((block == 0) | (block == 1) | np.isnan(block)).all() for block in blocks)
