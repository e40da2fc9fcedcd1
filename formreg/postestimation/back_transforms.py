"""Back-transforms from the scale of the linear predictor to the scale of the response."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from formreg.errors import OptionError, check_choice
from formreg.estimators.protocols import SupportsWald
from formreg.formula.syntax import (
    FunctionCall,
    Name,
    Node,
    OperatorChain,
    get_literal_number,
    strip_parentheses,
)
from formreg.formula.terms import Variable
from formreg.numerics.families.links import LINKS, Link

type EstimateScale = Literal["link", "response"]


class BackTransform(NamedTuple):
    """One step towards the response: the inverse of `link`, and the label of its result."""

    link: Link
    result_label: str


def get_back_transforms(fit: SupportsWald, scale: EstimateScale) -> list[BackTransform]:
    """Return the transforms that take the linear predictor of `fit` to `scale`, in order.

    They invert the GLM link, then a logarithm or square root of the response, then a constant
    that is added inside that call.
    """
    check_choice("scale", scale, ("link", "response"))
    link, response = fit.response.link, fit.spec.formula.response
    if scale == "link" or response is None:
        return []
    transforms = []
    if link.name != "identity":
        transforms.append(BackTransform(link, response.label))
    if isinstance(response.node, FunctionCall):
        transforms += _invert_call(fit, response.node, response)
    if transforms or isinstance(response.node, Name):
        return transforms
    raise OptionError(
        "scale='response' can invert sqrt(), log(), log2(), log10(), log1p() and log(y, base=) "
        f"with a number as base, but not {response.label}. Use scale='link'."
    )


def make_log_link(base: float) -> Link:
    """Return the logarithm to `base`. Unlike that of the GLM link, its inverse can reach zero."""
    log_base = math.log(base)
    return Link(
        "log",
        lambda mean: np.log(mean) / log_base,
        lambda eta: np.exp(eta * log_base),
        lambda eta, mean: mean * log_base,
    )


def _make_shift_link(constant: float) -> Link:
    """Return a link whose inverse subtracts `constant`."""
    return replace(LINKS["identity"], compute_mean=lambda eta: eta - constant)


def _invert_call(fit: SupportsWald, call: FunctionCall, response: Variable) -> list[BackTransform]:
    """Return the transforms that invert `call`; none unless it is a logarithm or a square root."""
    keyword_arguments = dict(zip(call.keywords, call.children, strict=True))
    arguments = [node for key, node in zip(call.keywords, call.children, strict=True) if not key]
    if "x" in keyword_arguments:
        arguments.insert(0, keyword_arguments["x"])
    if "base" in keyword_arguments:
        arguments.append(keyword_arguments["base"])
    if not arguments or call.function in fit.spec.env:
        return []
    function_name = call.builtin_name
    operand = Variable.from_node(arguments[0], response.source)
    match function_name, arguments[1:]:
        case "log" | "sqrt", []:
            link = LINKS[function_name]
        case "log2" | "log10", []:
            link = make_log_link(float(function_name.removeprefix("log")))
        case "log", [node] if (base := _evaluate_constant(fit, node)) is not None:
            link = make_log_link(base)
        case "log1p", []:
            return [
                BackTransform(LINKS["log"], f"{operand.label} + 1"),
                BackTransform(_make_shift_link(1.0), operand.label),
                *_invert_added_constant(operand),
            ]
        case _:
            return []
    return [BackTransform(link, operand.label), *_invert_added_constant(operand)]


def _invert_added_constant(variable: Variable) -> list[BackTransform]:
    """Return the transform that recovers y if `variable` is y + c, c + y or y - c; else none."""
    match variable.node:
        case OperatorChain(operators=("+" | "-" as sign,), children=(left, right)):
            if sign == "+" and get_literal_number(left) is not None:
                left, right = right, left
            if (constant := get_literal_number(right)) is not None:
                link = _make_shift_link(constant if sign == "+" else -constant)
                return [BackTransform(link, Variable.from_node(left, variable.source).label)]
    return []


def _evaluate_constant(fit: SupportsWald, node: Node) -> float | None:
    """Return the value of `node` if it is a number, a number in `env`, or exp() of either."""
    env = fit.spec.env
    match strip_parentheses(node):
        case Name(name=name) if name not in fit.column_kinds and np.isscalar(env.get(name)):
            return float(env[name])
        case FunctionCall(builtin_name="exp", children=(argument,)):
            exponent = _evaluate_constant(fit, argument)
            return None if exponent is None else math.exp(exponent)
    return get_literal_number(node)
