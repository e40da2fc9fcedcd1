"""A tree-walking interpreter that evaluates a variable on a chunk of rows, without `eval`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from formreg.data.chunk import Chunk, DataSource
from formreg.data.values import Column, Factor, get_missing_mask, take_column_rows
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.expressions import level_codes, shifts
from formreg.design.expressions.names import NameResolver
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    ExpressionArgumentError,
    ExpressionDataError,
    Operand,
    convert_to_factor,
    convert_to_numeric,
)
from formreg.design.expressions.streaming_statistics import (
    ColumnStatistics,
    StateEstimator,
    drop_missing_values,
)
from formreg.errors import DataError, FormulaError, format_list, format_suggestion
from formreg.formula.syntax import (
    Dot,
    FunctionCall,
    Group,
    LiteralValue,
    Name,
    Node,
    OperatorChain,
    UnaryOperation,
    strip_parentheses,
)
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
lazy from formreg.design.expressions.arguments import bind_arguments
lazy from formreg.design.expressions.functions import (
    FUNCTION_DESCRIPTORS,
    FunctionDescriptor,
    FunctionKind,
)
lazy from formreg.design.expressions.operators import apply_binary_operator, apply_unary_operator
lazy from formreg.design.expressions.time_units import DATE_UNITS
lazy from formreg.design.expressions.unsupported_functions import ADVICE_BY_R_FUNCTION
lazy from formreg.design.expressions.user_functions import UserFunctionCall

# A sentinel for `EvaluationContext.source` on workers, which evaluate training rows after all
# transform state has been estimated.
WORKER_SOURCE = Chunk({})

# The transform state of a user function whose value in one row depends on other rows. One that
# returns a scalar has the state [scalar], and a row-wise one has none. Saved models contain it.
_CROSS_ROW_STATE = [np.inf, np.inf]


@dataclass(frozen=True)
class EvaluationContext:
    """The inputs of an evaluation other than the chunk.

    Attributes
    ----------
    env
        The user's functions and constants, by name.
    source
        The training data, from which missing transform state is estimated. None when the rows
        are new data.
    transform_state
        The parameters of each stateful call, by `Node.key`: floats, or the level labels for
        as.numeric(). Evaluation adds entries.
    rank_tables
        For a reference grid, the sorted argument values and the ranks of each rank() call.
    """

    env: Mapping[str, Any]
    source: DataSource | None = None
    transform_state: dict[str, list[Any]] = field(default_factory=dict)
    rank_tables: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)


class VariableEvaluator(NameResolver):
    """The evaluator of one variable on one chunk.

    In the private methods, `is_option` is True within an option argument, where a constant shadows
    a column of the same name, and `child_values` is an output list from which an error's source
    location is found.
    """

    def __init__(self, variable: Variable, chunk: Chunk, context: EvaluationContext) -> None:
        super().__init__(variable, chunk, context.env, is_whole_source=context.source is chunk)
        self._context = context

    def evaluate_column(self, node: Node | None = None) -> Column:
        """Evaluate the variable, or its subexpression `node`. Raise if it is not a column."""
        node = node or self.variable.node
        if isinstance(node, Name):
            value = self._resolve_name(node, is_option=False)
        else:
            with np.errstate(all="ignore"):
                value = self._evaluate_node(node)
        if isinstance(value, COLUMN_TYPES):
            return value
        if isinstance(node, Name):
            message = self._explain_non_column(node.name, value)
            raise DataError(self.variable.format_error(message, node))
        if isinstance(value, float | bool) and self.variable.key.startswith("offset("):
            return np.full(self._chunk.row_count, float(value))
        raise FormulaError(self.variable.format_error("this is a constant, not a column.", node))

    def read_labels(self) -> Column:
        """Evaluate the variable for use as group labels, keeping a file's text as written."""
        return self._read_column_labels(self.variable.node) or self.evaluate_column()

    def _evaluate_node(self, node: Node, is_option: bool = False) -> Operand:
        """Evaluate `node`, converting expression errors to errors with a source location."""
        child_values: list[Operand] = []
        try:
            match node:
                case Name():
                    return self._resolve_name(node, is_option)
                case LiteralValue():
                    return node.value
                case Group():
                    return self._evaluate_node(node.children[0], is_option)
                case UnaryOperation():
                    child_values.append(self._evaluate_node(node.children[0], is_option))
                    return apply_unary_operator(node.operator, child_values[0])
                case OperatorChain(operators=("||",)):
                    raise ExpressionArgumentError(
                        "|| is valid only in a random-effects term. Write a single | for 'or'."
                    )
                case OperatorChain():
                    return self._evaluate_chain(node, is_option, child_values)
                case FunctionCall():
                    return self._evaluate_call(node, is_option, child_values)
                case Dot():
                    raise ExpressionArgumentError(
                        "'.' expands to terms, so it cannot be used inside an expression."
                    )
            raise ExpressionArgumentError(
                "a formula cannot index a variable. Use subset= to select rows."
            )
        except ExpressionArgumentError as error:
            raise FormulaError(self.variable.format_error(str(error), node)) from None
        except ExpressionDataError as error:
            evaluated = zip(node.children, child_values, strict=False)
            error_node = next((child for child, value in evaluated if value is error.operand), node)
            message = f"in {self.variable.label[:80]}, {error}"
            raise DataError(self.variable.format_error(message, error_node)) from error.__cause__

    def _evaluate_chain(
        self, node: OperatorChain, is_option: bool, child_values: list[Operand]
    ) -> Operand:
        """Apply the operators of `node` left to right. A column compared with text is labels."""
        first, second = node.children[:2]
        is_equality_test = node.operators[0] in ("==", "!=", "%in%") and not is_option
        labels = None
        if is_equality_test and self._is_text_constant(second):
            labels = self._read_column_labels(first)
        result = labels or self._evaluate_node(first, is_option)
        child_values.append(result)
        for operator, child in zip(node.operators, node.children[1:], strict=True):
            operand = self._evaluate_node(child, is_option or operator == "%in%")
            # Only a factor can be an error's operand, so other arrays are not kept in memory.
            child_values.append(operand if isinstance(operand, Factor) else None)
            result = apply_binary_operator(operator, result, operand)
        return result

    def _evaluate_call(
        self, call: FunctionCall, is_option: bool, child_values: list[Operand]
    ) -> Operand:
        """Evaluate `call`. A function in `env` shadows a built-in function."""
        if callable(self._context.env.get(call.function)):
            return self._evaluate_user_call(call)
        if call.builtin_name in shifts.SHIFT_FUNCTIONS:
            return self._evaluate_shift(call)
        descriptor = self._get_descriptor(call)
        if descriptor.kind is FunctionKind.AGGREGATE:
            return self._evaluate_aggregate(call, descriptor.implementation)
        if descriptor.kind is FunctionKind.COLUMN_BINDING:
            child_values.extend(self._evaluate_node(child, is_option) for child in call.children)
            matrix: Operand = descriptor.implementation(child_values, call.keywords)
            return matrix
        return self._evaluate_builtin_call(call, descriptor, is_option, child_values)

    def _get_descriptor(self, call: FunctionCall) -> FunctionDescriptor:
        """Return the built-in function of `call`, or raise an error that suggests another."""
        name = call.builtin_name
        if name in FUNCTION_DESCRIPTORS:
            return FUNCTION_DESCRIPTORS[name]
        known_names = [*FUNCTION_DESCRIPTORS, *shifts.SHIFT_FUNCTIONS, *self._context.env]
        advice = ADVICE_BY_R_FUNCTION.get(name) or format_suggestion(name, known_names, "functions")
        raise ExpressionArgumentError(
            f"there is no function {call.function!r}. {advice} "
            f"Pass your own as env={{{call.function!r}: function}}."
        )

    def _evaluate_builtin_call(
        self,
        call: FunctionCall,
        descriptor: FunctionDescriptor,
        is_option: bool,
        child_values: list[Operand],
    ) -> Operand:
        """Bind and evaluate the arguments of `call`, and call the function in `descriptor`."""
        function: Callable[..., Operand] = descriptor.implementation
        kind = descriptor.kind
        bound, column_nodes = bind_arguments(call, function, descriptor.is_stateful)
        for child in call.children:
            is_child_option = is_option or child not in column_nodes
            reads_labels = descriptor.reads_labels and not is_child_option
            labels = self._read_column_labels(child) if reads_labels else None
            child_values.append(labels or self._evaluate_node(child, is_child_option))
        if kind is FunctionKind.NUMERIC_CONVERSION:
            return function(self._convert_factor_to_numbers(call, child_values[0]))
        value_by_node = dict(zip(call.children, child_values, strict=True))
        if kind is FunctionKind.RANK:
            if call.key in self._context.rank_tables:
                values = convert_to_numeric(value_by_node[column_nodes[0]])
                return np.asarray(np.interp(values, *self._context.rank_tables[call.key]))
            self._require_all_rows(call)
        positional: list[object] = [value_by_node.get(child) for child in bound.args]
        if descriptor.is_stateful:
            getters = [
                partial(self._get_state, call, index, child, value_by_node[child])
                for index, child in enumerate(column_nodes)
            ]
            positional[0] = getters if kind is FunctionKind.STATEFUL_PER_COLUMN else getters[0]
        keywords = {keyword: value_by_node[child] for keyword, child in bound.kwargs.items()}
        result = function(*positional, **keywords)
        if descriptor.excludes_values and len(call.children) > 1:
            self._record_excluded_rows(result, value_by_node[column_nodes[0]])
        return result

    def _evaluate_shift(self, call: FunctionCall) -> Column:
        """Evaluate a shift on all rows of the table, and return the rows that the chunk selects."""
        chunk, context, source = self._chunk, self._context, self._context.source
        if (stored_name := shifts.get_stored_shift_name(call.key)) in chunk.extra_names:
            self._missing_value_sources.append(chunk.get_column(stored_name))
            return self._missing_value_sources[-1]
        if source is not None and not (isinstance(source, Chunk) and source.store is chunk.store):
            raise ExpressionDataError(shifts.STREAMED_SHIFT_MESSAGE)
        if not chunk.store.has_all_rows:
            raise ExpressionDataError(
                "a shift reads rows that this pickled model omits. Call update(data=...) first."
            )
        arguments = shifts.ShiftArguments.from_call(call)
        if source is not None and not chunk.has_all_rows and not isinstance(arguments.x, Name):
            # A transform within the argument learns from the selected rows, as any other does.
            VariableEvaluator(self.variable, chunk, context)._evaluate_node(arguments.x)
        evaluator = VariableEvaluator(self.variable, chunk.select_all_rows(), context)
        column, may_be_missing = evaluator._shift_table(call, arguments)
        self.column_kinds |= evaluator.column_kinds
        self._allow_missing_values(may_be_missing[chunk.table_row_indices])
        return take_column_rows(column, chunk.table_row_indices)

    def _shift_table(
        self, call: FunctionCall, arguments: shifts.ShiftArguments
    ) -> tuple[Column, Array]:
        """Return the shift `call` on a whole table, and a mask of the rows that may be missing."""
        column = shifts.require_shift_column("x", self._evaluate_node(arguments.x))
        has_missing_input = self.get_allowed_missing_mask()
        k = self._evaluate_node(arguments.k, is_option=True) if arguments.k else 1
        offset = shifts.compute_period_offset(call.builtin_name, k)
        panel = self._build_panel(call, arguments)
        source_rows = panel.find_source_rows(offset)
        if self._context.source is not None:
            panel.check_spacing(offset)
        may_be_missing = np.append(has_missing_input, True).take(source_rows)
        if call.builtin_name != "diff":
            return shifts.take_source_rows(column, source_rows), may_be_missing
        numbers = convert_to_numeric(column)
        earlier_numbers = convert_to_numeric(shifts.take_source_rows(numbers, source_rows))
        return numbers - earlier_numbers, may_be_missing | has_missing_input

    def _build_panel(self, call: FunctionCall, arguments: shifts.ShiftArguments) -> shifts.Panel:
        """Return the groups and periods of a shift. The unit of dates is the state of `call`."""
        by = [
            shifts.require_shift_column(
                "by", self._read_column_labels(node) or self._evaluate_node(node)
            )
            for node in arguments.by
        ]
        time = None
        if arguments.time:
            time = shifts.require_shift_column("time", self._evaluate_node(arguments.time))
        state = self._context.transform_state
        unit = DATE_UNITS[int(state[call.key][0])] if call.key in state else None
        panel = shifts.Panel.from_columns(self._chunk.index, by, time, unit)
        if panel.date_unit and self._context.source is not None:
            state[call.key] = [float(DATE_UNITS.index(panel.date_unit))]
        return panel

    def _convert_factor_to_numbers(self, call: FunctionCall, value: Operand) -> Operand:
        """Return as.numeric() of `value` if it is, or was in the fit, a factor; else `value`."""
        context, argument = self._context, strip_parentheses(call.children[0])
        state = context.transform_state
        if call.key not in state:
            if not isinstance(value, Factor):
                return value
            if isinstance(argument, FunctionCall) and argument.builtin_name == "as.character":
                return level_codes.parse_labels(value)
            if context.source is None or context.source is WORKER_SOURCE:
                # The argument was numeric in the fit, so convert_to_numeric will reject it.
                return value
            argument_text = self.variable.source[argument.start : argument.end]
            levels = self._collect_levels(context.source, argument, value)
            state[call.key] = level_codes.order_levels(argument_text, levels, value.is_text)
        return level_codes.encode_levels(convert_to_factor(value), state[call.key])

    def _collect_levels(self, source: DataSource, argument: Node, value: Factor) -> ObservedLevels:
        """Return the levels of `argument` over `source`. `value` is its value on this chunk."""
        if isinstance(source, Chunk):
            return level_codes.collect_levels(value)
        variable, worker_context = self.variable, replace(self._context, source=WORKER_SOURCE)

        def collect_chunk_levels(chunk: Chunk) -> ObservedLevels:
            column = VariableEvaluator(variable, chunk, worker_context).evaluate_column(argument)
            return level_codes.collect_levels(convert_to_factor(column))

        def merge_levels(first: ObservedLevels, second: ObservedLevels) -> ObservedLevels:
            return first.merge_levels(second) if first.sort_key_by_label else second

        return source.map_reduce(collect_chunk_levels, merge_levels, list(variable.iterate_names()))

    def _require_all_rows(self, call: FunctionCall) -> None:
        """Raise unless the chunk has all rows of the fit, whose count is the state of `call`."""
        context, state = self._context, [float(self._chunk.row_count)]
        if context.source is not self._chunk or (
            context.transform_state.setdefault(call.key, state) != state
        ):
            raise ExpressionDataError(
                "the rank of a row depends on the other rows, so it cannot be computed for new "
                "data, streamed data or a cross-validation fold. Compute it as a column first."
            )

    def _record_excluded_rows(self, result: Operand, argument: Operand) -> None:
        """Allow `result` to be missing where `argument` is outside the levels or breaks, as in R.

        In new data, a label outside the levels raises ExpressionDataError instead.
        """
        assert isinstance(result, COLUMN_TYPES) and isinstance(argument, COLUMN_TYPES)
        is_excluded = get_missing_mask(result) & ~get_missing_mask(argument)
        if self._context.source is None and isinstance(argument, Factor) and is_excluded.any():
            labels = [argument.labels[code] for code in np.unique(argument.codes[is_excluded])]
            raise ExpressionDataError(f"the levels do not include {format_list(labels)}.")
        self._allow_missing_values(is_excluded)

    def _evaluate_aggregate(
        self, call: FunctionCall, function: Callable[..., list[float]]
    ) -> float | tuple[float, ...]:
        """Return the value of the aggregate `function`, such as mean(), on the training data."""
        bound, (argument,) = bind_arguments(call, function, is_stateful=False)

        def compute_aggregate(statistics: ColumnStatistics) -> list[float]:
            positional = [self._evaluate_node(child, is_option=True) for child in bound.args[1:]]
            keywords = {
                keyword: self._evaluate_node(child, is_option=True)
                for keyword, child in bound.kwargs.items()
            }
            return function(statistics, *positional, **keywords)

        values = self._get_state(call, 0, argument, None, compute_aggregate)
        return values[0] if len(values) == 1 else tuple(values)

    def _get_state(
        self,
        call: FunctionCall,
        argument_index: int,
        argument: Node,
        value: Operand,
        estimate_state: StateEstimator,
    ) -> list[float]:
        """Return the state of `call` for one column `argument`, estimating it on first use.

        `value` is the argument's value on this chunk, or None if it has not been evaluated.
        """
        # Saved models contain these keys: one apostrophe for each preceding column argument.
        key = call.key + "'" * argument_index
        state = self._context.transform_state
        if key not in state:
            statistics = self._create_statistics(argument, value)
            state[key] = [float(number) for number in estimate_state(statistics)]
        return state[key]

    def _create_statistics(self, argument: Node, value: Operand) -> ColumnStatistics:
        """Return the statistics of `argument` over the source, given its `value` here or None."""
        variable, context, source = self.variable, self._context, self._context.source
        if value is None:
            # This also estimates the state of nested calls, before a pass over the source needs it.
            value = VariableEvaluator(variable, self._chunk, context)._evaluate_node(argument)
        if source is None or isinstance(source, Chunk) or not isinstance(value, COLUMN_TYPES):
            values = drop_missing_values(np.atleast_1d(convert_to_numeric(value)))
            return ColumnStatistics(lambda function, merge: function(values), is_in_memory=True)
        column_names = [node.name for node in argument.iterate_nodes() if isinstance(node, Name)]
        worker_context = replace(context, source=WORKER_SOURCE)

        def map_reduce[Result](
            function: Callable[[Array], Result], merge: Callable[[Result, Result], Result]
        ) -> Result:
            def map_chunk(chunk: Chunk) -> Result:
                evaluator = VariableEvaluator(variable, chunk, worker_context)
                column = evaluator.evaluate_column(argument)
                return function(drop_missing_values(convert_to_numeric(column)))

            return source.map_reduce(map_chunk, merge, column_names)

        return ColumnStatistics(map_reduce, is_in_memory=False)

    def _evaluate_user_call(self, node: FunctionCall) -> Operand:
        """Call the function in `env` that `node` names.

        On in-memory training data, a scalar result or a dependency between rows is recorded as
        transform state. On any other rows, a dependency between rows raises ExpressionDataError.
        """
        context, row_count = self._context, self._chunk.row_count
        state = context.transform_state.get(node.key)
        if state is not None and len(state) == 1:
            return float(state[0])
        if state == _CROSS_ROW_STATE and context.source is None:
            raise _create_cross_row_error(node)
        arguments = list(zip(node.keywords, map(self._evaluate_node, node.children), strict=True))
        if row_count == 0:
            return np.empty(0)
        call = UserFunctionCall(node.function, context.env[node.function], arguments)
        result = call.compute_result(row_count)
        if isinstance(result, COLUMN_TYPES):
            if not call.has_invalid_operation:
                self._missing_value_sources.append(result)
            if not call.is_rowwise(result, row_count):
                if not self._is_whole_source:
                    raise _create_cross_row_error(node)
                context.transform_state[node.key] = _CROSS_ROW_STATE
        elif self._is_whole_source:
            if isinstance(result, float):
                context.transform_state[node.key] = [result]
        elif context.source is not None:
            raise _create_cross_row_error(node)
        return result


def _create_cross_row_error(call: FunctionCall) -> ExpressionDataError:
    """Return the error for a `call` of a user function that is not row-wise."""
    return ExpressionDataError(
        f"the value of {call.function} in one row depends on the other rows, so it cannot be "
        "computed for new data or chunk by chunk. Compute it as a column first."
    )


def has_cross_row_dependency(variables: Iterable[Variable], context: EvaluationContext) -> bool:
    """Return whether any of `variables` calls rank() or a user function that is not row-wise."""
    return any(
        node.builtin_name == "rank" or context.transform_state.get(node.key) == _CROSS_ROW_STATE
        for variable in variables
        for node in variable.node.iterate_nodes()
        if isinstance(node, FunctionCall)
    )
