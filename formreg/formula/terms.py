"""Variables of a formula, and terms, which are products of variables."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

from formreg.errors import format_source_error
from formreg.formula.parser import create_name_node, escape_name, parse_expression
from formreg.formula.syntax import FunctionCall, Name, Node, strip_parentheses

_LINE_BREAK = re.compile(r"\s*\n\s*")
_FACTOR_DECLARATIONS = frozenset({"C", "factor", "as.factor", "ordered", "relevel"})


@dataclass(frozen=True, slots=True)
class Variable:
    """An expression with a value in each row, such as `x`, `log(x)`, `C(g)` or `poly(x, 2)`.

    Attributes
    ----------
    key
        Canonical text, which alone determines equality.
    label
        The expression as the user wrote it.
    node
        Root of the syntax tree.
    source
        The text that the offsets in `node` refer to.
    """

    key: str
    label: str = field(compare=False)
    node: Node = field(compare=False, repr=False)
    source: str = field(compare=False, repr=False)

    @classmethod
    def from_node(cls, node: Node, source: str) -> Self:
        """Return the variable for `node`, which was parsed from `source`."""
        node = strip_parentheses(node)
        label = source[node.start : node.end]
        if "\n" in label and not any(quote in label for quote in "`'\""):
            label = _LINE_BREAK.sub(" ", label)
        return cls(node.key, label, node, source)

    @classmethod
    def parse_text(cls, text: str) -> Self:
        """Parse the expression `text` into a variable."""
        return cls.from_node(parse_expression(text), text)

    @classmethod
    def from_column_name(cls, name: str) -> Self:
        """Return the variable that reads the column `name`, which may contain any character."""
        text = escape_name(name)
        return cls(text, text, create_name_node(name, 0, len(text)), text)

    @property
    def display_name(self) -> str:
        """The label for coefficient names: without backticks, unless that would be ambiguous."""
        if isinstance(self.node, Name) and self.label.startswith("`"):
            return self.label if re.search(r"[:\[(]", self.node.name) else self.node.name
        return self.label

    @property
    def declared_column(self) -> str | None:
        """The column that the variable only declares as a factor, as `g` in `relevel(g, "b")`."""
        node = self.node
        while isinstance(node, FunctionCall) and node.builtin_name in _FACTOR_DECLARATIONS:
            if node.keywords[:1] not in ((None,), ("x",)):
                return None
            node = node.children[0]
        return node.name if isinstance(node, Name) and node is not self.node else None

    @property
    def short_name(self) -> str:
        """The name for titles and axes, which omits the declaration of a factor."""
        return self.declared_column or self.display_name

    def iterate_names(self) -> Iterator[str]:
        """Yield the identifiers of columns and constants in the expression, with repeats."""
        return (node.name for node in self.node.iterate_nodes() if isinstance(node, Name))

    def format_error(self, message: str, node: Node | None = None) -> str:
        """Return `message` and the source text, with carets under `node` or the whole variable."""
        node = node or self.node
        return format_source_error(message, self.source, node.start, node.end)


@dataclass(frozen=True, slots=True)
class Term:
    """A product of variables.

    Attributes
    ----------
    key
        The keys of the variables, which alone determine equality.
    variables
        The variables, in label order.
    is_nested
        Whether the term was written with `/` or `%in%`.
    """

    key: frozenset[str]
    variables: tuple[Variable, ...] = field(compare=False)
    is_nested: bool = field(compare=False)

    @classmethod
    def from_variables(cls, *variables: Variable, is_nested: bool = False) -> Self:
        """Return the product of `variables`."""
        return cls(frozenset([variable.key for variable in variables]), variables, is_nested)

    @property
    def label(self) -> str:
        """The labels of the variables, joined by colons."""
        return ":".join(variable.label for variable in self.variables)


def list_term_variables(terms: Iterable[Term]) -> tuple[Variable, ...]:
    """Return the distinct variables of `terms`, in order of first occurrence."""
    return tuple({variable.key: variable for term in terms for variable in term.variables}.values())


def format_term_sum(terms: Iterable[Term]) -> str:
    """Return the labels of `terms`, joined by plus signs."""
    return " + ".join(term.label for term in terms)
