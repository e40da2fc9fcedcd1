"""Node types of the abstract syntax tree of an expression."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """A node of the syntax tree. Nodes compare by identity.

    Attributes
    ----------
    key
        Canonical text, which ignores whitespace, redundant parentheses and package prefixes.
        Saved models index transform state by it, so its format must not change.
    start, end
        Character offsets of the node in the source text.
    depth
        Height of the subtree, which is 1 for a leaf.
    children
        Operands or arguments, in source order.
    """

    key: str
    start: int
    end: int
    depth: int
    children: tuple[Node, ...]

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield this node and its descendants in preorder."""
        stack: list[Node] = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children))


@dataclass(frozen=True, slots=True, eq=False)
class Name(Node):
    """An identifier. `name` has no backticks or escapes."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class LiteralValue(Node):
    """A number or string literal."""

    value: float | str


@dataclass(frozen=True, slots=True, eq=False)
class Dot(Node):
    """The `.` placeholder for all other columns, or for one side of the formula being updated."""


@dataclass(frozen=True, slots=True, eq=False)
class Group(Node):
    """A parenthesised expression, which is the only child."""


@dataclass(frozen=True, slots=True, eq=False)
class UnaryOperation(Node):
    """A prefix `+`, `-` or `!` applied to the only child."""

    operator: str


@dataclass(frozen=True, slots=True, eq=False)
class OperatorChain(Node):
    """Children joined left to right by binary `operators` of equal precedence."""

    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False)
class FunctionCall(Node):
    """A call. `keywords` has each child's keyword, or None for a positional argument."""

    function: str
    keywords: tuple[str | None, ...]

    @property
    def builtin_name(self) -> str:
        """The function's name without a leading `np.` or `numpy.`, which a built-in may have."""
        return self.function.removeprefix("np.").removeprefix("numpy.")


@dataclass(frozen=True, slots=True, eq=False)
class CoefficientName(Node):
    """The only child followed by a level suffix, as in `g[T.b]`."""


class FormulaNodes(NamedTuple):
    """The roots of `response ~ covariates | absorbed | endogenous ~ instruments`, or None."""

    response: Node | None
    covariates: Node
    absorbed: Node | None
    endogenous: Node | None
    instruments: Node | None


def strip_parentheses(node: Node) -> Node:
    """Return `node` without its enclosing parentheses."""
    while isinstance(node, Group):
        node = node.children[0]
    return node


def get_literal_number(node: Node) -> float | None:
    """Return the value of `node` if it is a number literal, possibly parenthesised, else None."""
    node = strip_parentheses(node)
    return node.value if isinstance(node, LiteralValue) and isinstance(node.value, float) else None


def is_operation(node: Node) -> bool:
    """Return whether `node` applies an operator, so that its text needs parentheses or I()."""
    return isinstance(node, OperatorChain | UnaryOperation)
