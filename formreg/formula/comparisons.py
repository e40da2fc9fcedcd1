"""Detection of names that a formula only tests for equality or for missing values."""

from collections.abc import Iterator, Mapping

from formreg.formula.formula import Formula
from formreg.formula.syntax import FunctionCall, Name, Node, OperatorChain


def is_comparison(node: Node, env: Mapping[str, object]) -> bool:
    """Return whether `node` is `==`, `!=`, `%in%`, or an is.na() that `env` does not override."""
    if isinstance(node, OperatorChain):
        return node.operators[-1] in ("==", "!=", "%in%")
    return (
        isinstance(node, FunctionCall)
        and node.builtin_name in ("is.na", "isnan")
        and not callable(env.get(node.function))
    )


def _iterate_uncompared_names(node: Node, env: Mapping[str, object]) -> Iterator[str]:
    """Yield the names in `node` that occur outside every comparison."""
    if isinstance(node, Name):
        yield node.name
    elif not is_comparison(node, env):
        for child in node.children:
            yield from _iterate_uncompared_names(child, env)


def find_compared_names(formula: Formula, env: Mapping[str, object]) -> set[str]:
    """Return the names that `formula`, including its response, reads only within comparisons."""
    variables = formula.list_variables()
    names = {name for variable in variables for name in variable.iterate_names()}
    return names.difference(
        *(_iterate_uncompared_names(variable.node, env) for variable in variables)
    )
