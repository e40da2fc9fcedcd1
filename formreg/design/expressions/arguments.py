"""Matching of the arguments of a call in a formula to the parameters of a built-in function."""

import inspect
from collections.abc import Callable
from functools import cache, lru_cache

from formreg.design.expressions.operands import ExpressionArgumentError
from formreg.formula.syntax import FunctionCall, Node

# Parameters that accept columns. All others are options, where a constant shadows a column.
_COLUMN_PARAMETERS = {"x", "y", "more", "test", "yes", "no"}
# patsy's name for a parameter of bs().
_KEYWORD_ALIASES = {"include_intercept": "intercept"}

_get_signature = cache(inspect.signature)


@lru_cache(maxsize=256)
def bind_arguments(
    node: FunctionCall, function: Callable[..., object], is_stateful: bool
) -> tuple[inspect.BoundArguments, list[Node]]:
    """Bind the children of `node` to the parameters of `function`: keywords first, as in R.

    Return the binding and the children that are bound to column parameters. If `is_stateful`,
    the first parameter is reserved for the state getter and is bound to None.
    """
    signature = _get_signature(function)
    parameters = list(signature.parameters.values())
    child_by_keyword: dict[str, Node | None] = {parameters[0].name: None} if is_stateful else {}
    unbound_children = []
    for keyword, child in zip(node.keywords, node.children, strict=True):
        if keyword is None:
            unbound_children.append(child)
            continue
        name = keyword.lower().replace(".", "_")
        name = _KEYWORD_ALIASES.get(name, name)
        if name in child_by_keyword:
            raise ExpressionArgumentError(
                f"{node.function}() got multiple values for the argument {keyword!r}."
            )
        child_by_keyword[name] = child
    # Python binds positional arguments first, so keyword arguments that precede the last
    # positional one are passed by position.
    positional = []
    for parameter in parameters:
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or not unbound_children:
            break
        if parameter.name in child_by_keyword:
            positional.append(child_by_keyword.pop(parameter.name))
        else:
            positional.append(unbound_children.pop(0))
    try:
        bound = signature.bind(*positional, *unbound_children, **child_by_keyword)
    except TypeError as error:
        r_parameters = parameters[1:] if is_stateful else parameters
        message = _format_binding_error(node.function, r_parameters, error)
        raise ExpressionArgumentError(message) from None
    column_arguments: list[Node] = []
    for name, argument in bound.arguments.items():
        if name in _COLUMN_PARAMETERS:
            column_arguments.extend(argument if isinstance(argument, tuple) else [argument])
    return bound, column_arguments


def _format_binding_error(
    function_name: str, parameters: list[inspect.Parameter], error: TypeError
) -> str:
    """Return the message of `error`, preceded by the function's `parameters` in R's syntax."""
    usage = ", ".join(
        "..." if parameter.kind is parameter.VAR_POSITIONAL else parameter.name.replace("_", ".")
        for parameter in parameters
    )
    message = f"{function_name}({usage}): {error}."
    if function_name in ("min", "max"):
        message += f" For an elementwise result use p{function_name}."
    return message
