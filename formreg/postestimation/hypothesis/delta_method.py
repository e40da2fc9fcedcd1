"""Estimates of nonlinear functions of the coefficients, by the delta method.

Expressions are parsed by the formula grammar, and differentiated exactly in forward mode.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from formreg.errors import OptionError, check_fraction, format_list
from formreg.estimators.protocols import SupportsWald
from formreg.formula.parser import parse_expression
from formreg.formula.syntax import (
    FunctionCall,
    Group,
    LiteralValue,
    Node,
    OperatorChain,
    UnaryOperation,
)
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis.coefficient_names import (
    CoefficientResolver,
    hoist_interaction_sign,
)
from formreg.postestimation.hypothesis.wald import (
    compute_t_columns,
    format_inference_notes,
    get_statistic_letter,
)
from formreg.tables.table import Table

type Expressions = str | Sequence[str] | Mapping[str, str]
type _ScalarFunction = Callable[[np.float64], np.float64]

# Each function and its derivative, by R's name.
_FUNCTIONS: dict[str, tuple[_ScalarFunction, _ScalarFunction]] = {
    "exp": (np.exp, np.exp),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, np.reciprocal),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "log2": (np.log2, lambda x: 1 / (x * math.log(2))),
    "log10": (np.log10, lambda x: 1 / (x * math.log(10))),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "abs": (np.abs, lambda x: x / np.abs(x)),
    "plogis": (lambda x: scipy.special.expit(x), lambda x: 0.25 / np.cosh(x / 2) ** 2),
    "qlogis": (lambda x: scipy.special.logit(x), lambda x: 1 / (x * (1 - x))),
    "pnorm": (lambda x: scipy.special.ndtr(x), lambda x: np.exp(-x * x / 2) / math.sqrt(math.tau)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: 1 / np.cos(x) ** 2),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "tanh": (np.tanh, lambda x: 1 / np.cosh(x) ** 2),
}


class _DualNumber(NamedTuple):
    """A value, and its gradient in the coefficients, of shape (column_count,)."""

    value: np.float64
    gradient: Array


def build_estimate_table(fit: SupportsWald, expressions: Expressions, level: float) -> Table:
    """Build the table of `expressions` in the coefficients of `fit`, with a row for each."""
    check_fraction("level", level)
    labels, texts = _list_expressions(expressions)
    evaluators = [_ExpressionEvaluator(fit, text) for text in texts]
    results = [evaluator.evaluate_expression() for evaluator in evaluators]
    values = np.array([result.value for result in results])
    gradients = np.array([result.gradient for result in results])
    is_defined = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
    gradients[~is_defined] = 0.0
    _, whitened_gradients, is_estimable = fit.estimate_parameter_functions(gradients)
    # An expression without aliased coefficients is estimated as in the summary. An aliased one
    # counts as 0, which must not merely hide it, as it does in a square.
    is_estimable &= gradients[:, np.isnan(fit.parameters)].any(axis=1)
    is_estimable |= [not evaluator.reads_aliased_coefficient for evaluator in evaluators]
    problems = {
        "Not estimable, because of an aliased coefficient": ~is_estimable,
        "Undefined or not differentiable at the estimates": is_estimable & ~is_defined,
    }
    notes = [
        f"{problem}: {format_list(labels[index] for index in np.flatnonzero(mask))}."
        for problem, mask in problems.items()
        if mask.any()
    ]
    return build_delta_method_table(
        fit,
        np.where(is_defined & is_estimable, values, np.nan),
        whitened_gradients,
        pd.Index(labels),
        "Functions of the coefficients, by the delta method",
        notes,
        level,
    )


def build_delta_method_table(
    fit: SupportsWald,
    estimates: Array,
    whitened_gradients: Array,
    index: "pd.Index[Any]",
    heading: str,
    notes: Sequence[str],
    level: float,
    with_tests: bool = True,
) -> Table:
    """Build the table of k `estimates`, given their gradients in the effects, shape (k, rank).

    A NaN estimate gives a NaN row. There is a df column if the df differ between contrasts.
    """
    covariance, is_valid = fit.covariance, ~np.isnan(estimates)
    standard_errors, df = np.full((2, len(estimates)), np.nan)
    standard_errors[is_valid] = covariance.compute_standard_errors(whitened_gradients[is_valid])
    df[is_valid] = covariance.compute_contrast_df(whitened_gradients[is_valid])
    columns = compute_t_columns(estimates, standard_errors, df, level)
    if covariance.has_variable_df:
        columns = {"estimate": estimates, "se": standard_errors, "df": df} | columns
    if not with_tests:
        del columns["statistic"], columns["p_value"]
    return Table(
        columns,
        index,
        heading,
        [*notes, *format_inference_notes(fit, level)],
        titles={"statistic": f"{get_statistic_letter(df)} value", "p_value": "p-value"},
        na_rep="NA",
    )


def _list_expressions(expressions: Expressions) -> tuple[list[str], list[str]]:
    """Return the labels and the texts of the user's `expressions`."""
    if isinstance(expressions, Mapping):
        labels, texts = list(map(str, expressions)), list(expressions.values())
    else:
        labels = texts = list(expressions) if isinstance(expressions, list | tuple) else []
    if isinstance(expressions, str):
        labels = texts = [expressions]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise OptionError(
            "expressions must be a string such as 'x1 / x2', or a list or dict of strings, not "
            f"{expressions!r:.60}."
        )
    return labels, texts


class _ExpressionEvaluator:
    """Evaluates the expression `text` at the estimates of `fit`, with 0 for an aliased one."""

    def __init__(self, fit: SupportsWald, text: str) -> None:
        self._coefficients = fit.parameters
        self._resolver = CoefficientResolver(fit.parameter_names, text)
        self._reads_coefficient = self.reads_aliased_coefficient = False

    def evaluate_expression(self) -> _DualNumber:
        """Return the value and the gradient. Raise FormulaError if no coefficient occurs."""
        root = parse_expression(self._resolver.text)
        with np.errstate(all="ignore"):
            result = self._evaluate_node(root)
        if not self._reads_coefficient:
            raise self._resolver.create_error("the expression must involve a coefficient.", root)
        return result

    def _evaluate_node(self, node: Node) -> _DualNumber:
        """Return the value of `node`. A coefficient's name takes precedence over a function."""
        match node := hoist_interaction_sign(node):
            case LiteralValue(value=float(value)):
                return _DualNumber(np.float64(value), np.zeros(len(self._coefficients)))
            case Group() | UnaryOperation(operator="+"):
                return self._evaluate_node(node.children[0])
            case UnaryOperation(operator="-"):
                operand = self._evaluate_node(node.children[0])
                return _DualNumber(-operand.value, -operand.gradient)
            case OperatorChain(operators=("+" | "-" | "*" | "/" | "^" | "**", *_)):
                result = self._evaluate_node(node.children[0])
                for operator, child in zip(node.operators, node.children[1:], strict=True):
                    result = _apply_operator(result, operator, self._evaluate_node(child))
                return result
            case OperatorChain() if node.operators[0] != ":":
                message = f"an expression has the operators + - * / and ^, not {node.operators[0]}."
                raise self._resolver.create_error(message, node)
            case FunctionCall() if self._resolver.find_index(node) is None:
                return self._evaluate_call(node)
        index = self._resolver.require_index(node)
        self._reads_coefficient = True
        self.reads_aliased_coefficient |= bool(np.isnan(self._coefficients[index]))
        unit_gradient = np.eye(1, len(self._coefficients), index)[0]
        return _DualNumber(np.nan_to_num(self._coefficients[index]), unit_gradient)

    def _evaluate_call(self, call: FunctionCall) -> _DualNumber:
        """Return the value of the function `call`, which is not the name of a coefficient."""
        if call.builtin_name not in _FUNCTIONS or call.keywords != (None,):
            raise self._resolver.create_error(
                f"there is no coefficient {self._resolver.text[call.start : call.end]!r}. The "
                f"coefficients are {format_list(self._resolver.names, 12)}, and the functions, of "
                f"one argument, are {', '.join(_FUNCTIONS)}.",
                call,
            )
        function, derivative = _FUNCTIONS[call.builtin_name]
        argument = self._evaluate_node(call.children[0])
        return _DualNumber(
            function(argument.value), _scale_gradient(argument, derivative(argument.value))
        )


def _scale_gradient(operand: _DualNumber, factor: np.float64) -> Array:
    """Return the gradient of `operand` times `factor`. A constant ignores a non-finite factor."""
    return np.asarray(operand.gradient * factor) if operand.gradient.any() else operand.gradient


def _apply_operator(left: _DualNumber, operator: str, right: _DualNumber) -> _DualNumber:
    """Return `left operator right`, for an arithmetic `operator`."""
    a, b, one = left.value, right.value, np.float64(1)
    match operator:
        case "+":
            value, left_partial, right_partial = a + b, one, one
        case "-":
            value, left_partial, right_partial = a - b, one, -one
        case "*":
            value, left_partial, right_partial = a * b, b, a
        case "/":
            value, left_partial, right_partial = a / b, 1 / b, -a / b / b
        case _:
            value, left_partial, right_partial = a**b, b * a ** (b - 1), a**b * np.log(a)
    gradient = _scale_gradient(left, left_partial) + _scale_gradient(right, right_partial)
    return _DualNumber(value, gradient)
