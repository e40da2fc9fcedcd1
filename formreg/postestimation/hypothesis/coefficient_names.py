"""The coefficients that the nodes of a parsed hypothesis or expression name."""

from dataclasses import dataclass, replace

from formreg.errors import FormulaError, format_source_error, format_suggestion
from formreg.formula.syntax import Name, Node, OperatorChain, UnaryOperation


@dataclass(frozen=True)
class CoefficientResolver:
    """Matches the nodes that were parsed from `text` to the coefficients `names`."""

    names: list[str]
    text: str

    def find_index(self, node: Node) -> int | None:
        """Return the index of the coefficient that `node` names, exactly or after normalizing."""
        name = self._get_name(node)
        if name in self.names:
            return self.names.index(name)
        key = _normalize_name(name)
        matches = [index for index, other in enumerate(self.names) if _normalize_name(other) == key]
        return matches[0] if len(matches) == 1 else None

    def require_index(self, node: Node) -> int:
        """Return the result of `find_index`, or raise FormulaError that names `node`."""
        if (index := self.find_index(node)) is not None:
            return index
        name = self._get_name(node)
        if level_names := [other for other in self.names if other.startswith(f"{name}[")]:
            suggestion = format_suggestion("", level_names, "coefficients")
        else:
            suggestion = format_suggestion(name, self.names, "coefficients")
        raise self.create_error(f"there is no coefficient {name!r}. {suggestion}", node)

    def create_error(self, message: str, node: Node) -> FormulaError:
        """Return an error that shows `message` and marks `node` in the text."""
        return FormulaError(format_source_error(message, self.text, node.start, node.end))

    def _get_name(self, node: Node) -> str:
        """Return the text of `node`, without backticks if it is one identifier."""
        return node.name if isinstance(node, Name) else self.text[node.start : node.end]


def hoist_interaction_sign(node: Node) -> Node:
    """Return `node`, or for `-a:b` the negation of `a:b`.

    As in R, a sign binds tighter than the colon, but it applies to the whole coefficient name.
    """
    match node:
        case OperatorChain(
            operators=(":", *_), children=(UnaryOperation(operator="+" | "-") as sign, *rest)
        ):
            first = sign.children[0]
            unsigned = replace(node, start=first.start, children=(first, *rest))
            return replace(sign, end=node.end, children=(unsigned,))
    return node


def _normalize_name(name: str) -> tuple[str, ...]:
    """Return a key for `name` that ignores spaces, backticks, ** versus ^, and factor order."""
    return tuple(sorted("".join(name.split()).replace("**", "^").replace("`", "").split(":")))
