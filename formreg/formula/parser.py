"""Parsing of text into syntax trees, with the grammar in `grammar/formula.lark`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, Literal

import lark
from lark import Token

from formreg import limits
from formreg.errors import FormulaError, format_source_error
from formreg.formula.syntax import (
    CoefficientName,
    Dot,
    FormulaNodes,
    FunctionCall,
    Group,
    LiteralValue,
    Name,
    Node,
    OperatorChain,
    UnaryOperation,
)

type _StartRule = Literal["formula", "expression", "hypothesis"]
type _KeywordArgument = tuple[str, Node]
# What lark passes for a call: arguments, bracket tokens, and None for an empty argument list.
type _CallItem = Node | _KeywordArgument | Token | None

_UNQUOTED_NAME = re.compile(r"\.*[^\W0-9][\w.]*")
_ESCAPE_SEQUENCE = re.compile(r"\\([\\`'\"])")
_BACKTICK_HINT = "Enclose a name with spaces or symbols in backticks: `body mass`."
_HINT_BY_TOKEN = {
    "{": "Write arithmetic as I(...).",
    "$": "Write the column name without a table prefix.",
    "=": "Write == to compare, and ~ between the response and the terms.",
    "%": "The modulo operator is %%. " + _BACKTICK_HINT,
    "~": (
        "A ~ follows the response or the endogenous terms, outside parentheses: "
        "y ~ x | endogenous ~ instruments. Write ! for 'not'."
    ),
    "&": "Write a single &.",
    **dict.fromkeys(
        ("|", "||"), "Write a single | for 'or', and a random term in parentheses: (x || g)."
    ),
    "and": "Write & for 'and'.",
    "or": "Write | for 'or'.",
    **dict.fromkeys("'\"`", "The quote is never closed."),
    **dict.fromkeys("‘’“”−–—×∼", "Replace it with the ASCII character."),
}

# Any other prefix is rejected: `a::log(x)`, mistyped for `a:log(x)`, would silently drop `a`.
_R_PACKAGES = {
    *("base", "stats", "utils", "splines", "splines2", "MASS", "car", "Hmisc", "rms", "mgcv"),
    *("gam", "survival", "nlme", "lme4", "plm", "fixest", "dplyr", "forcats", "stringr"),
}


class _NestingDepthError(Exception):
    """The argument is the source offset of an expression that is nested too deeply."""


class _PackagePrefixError(Exception):
    """The arguments are the message and the start and end offsets of the prefix."""


def escape_name(name: str) -> str:
    """Return the column name `name` in formula syntax, in backticks unless it is an identifier."""
    if _UNQUOTED_NAME.fullmatch(name):
        return name
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def create_name_node(name: str, start: int, end: int) -> Name:
    """Return the node for the unescaped `name` at the source offsets `start:end`."""
    return Name(escape_name(name), start, end, 1, (), name)


def _get_span(first: Token, last: Token | None = None) -> tuple[int, int]:
    """Return the source offsets of the start of `first` and of the end of `last` or `first`."""
    last = last or first
    return first.start_pos or 0, (last.start_pos or 0) + len(last)


def _strip_quotes(token: Token) -> str:
    """Return the content of the quoted `token`, with escape sequences decoded."""
    return _ESCAPE_SEQUENCE.sub(r"\1", token[1:-1])


def _compute_depth(children: Sequence[Node]) -> int:
    """Return the depth of the parent of `children`. Raise _NestingDepthError above the limit."""
    depth = 1 + max((child.depth for child in children), default=0)
    if depth > limits.MAX_NESTING_DEPTH:
        raise _NestingDepthError(children[0].start)
    return depth


def _check_package(prefix: Token) -> None:
    """Raise _PackagePrefixError unless `prefix`, such as `splines::`, names a known R package."""
    package = prefix.rstrip(":").rstrip()
    if package not in _R_PACKAGES:
        raise _PackagePrefixError(
            f"{package!r} is not a recognised R package. Remove the prefix, or write a single : "
            "for an interaction.",
            *_get_span(prefix),
        )


def _create_call_node(function: str, items: Sequence[_CallItem], start: int) -> FunctionCall:
    """Return a call of `function` from its bracket tokens and arguments, `items`."""
    arguments = [
        (None, item) if isinstance(item, Node) else item
        for item in items
        if isinstance(item, Node | tuple)
    ]
    keywords = tuple(keyword for keyword, _ in arguments)
    children = tuple(node for _, node in arguments)
    argument_keys = ",".join(
        f"{keyword}={node.key}" if keyword else node.key for keyword, node in arguments
    )
    closing = items[-1]
    assert isinstance(closing, Token)
    key, end = f"{function}({argument_keys})", _get_span(closing)[1]
    return FunctionCall(key, start, end, _compute_depth(children), children, function, keywords)


@lark.v_args(inline=True)
class _NodeBuilder(lark.Transformer[Token, Any]):
    """Parser callbacks, which lark looks up by the names of the grammar's rules and aliases.

    The callbacks run inside the LALR loop, so there is no intermediate tree and no recursion.
    """

    def formula(self, *children: object) -> tuple[object, ...]:
        """Return the sides of a formula or an equation, or the equations of a hypothesis."""
        return children

    hypothesis = equation = formula

    def parts(self, *items: Node | Token) -> list[Node]:
        """Return the operands of `items`, in which they alternate with bars."""
        return [item for item in items if isinstance(item, Node)]

    def name(self, token: Token) -> Node:
        """Return the node for an unquoted name."""
        return create_name_node(str(token), *_get_span(token))

    def backticked(self, token: Token) -> Node:
        """Return the node for a name in backticks."""
        return create_name_node(_strip_quotes(token), *_get_span(token))

    def number(self, token: Token) -> Node:
        """Return the node for a number, ignoring R's integer suffix `L`."""
        value = float(token.removesuffix("L"))
        return LiteralValue(repr(value), *_get_span(token), 1, (), value)

    def string(self, token: Token) -> Node:
        """Return the node for a string literal."""
        value = _strip_quotes(token)
        return LiteralValue(repr(value), *_get_span(token), 1, (), value)

    def dot(self, token: Token) -> Node:
        """Return the node for `.`."""
        return Dot(".", *_get_span(token), 1, ())

    def group(self, opening: Token, child: Node, closing: Token) -> Node:
        """Return the node for `(child)`."""
        return Group(child.key, *_get_span(opening, closing), _compute_depth([child]), (child,))

    def uncorrelated_group(
        self, opening: Token, effects: Node, bar: Token, grouping: Node, closing: Token
    ) -> Node:
        """Return the node for `(effects || grouping)`."""
        return self.group(opening, self.chain(effects, bar, grouping), closing)

    def unary(self, operator: Token, operand: Node) -> Node:
        """Return the node for the prefix `operator` applied to `operand`."""
        key, start = f"({operator}{operand.key})", _get_span(operator)[0]
        depth = _compute_depth([operand])
        return UnaryOperation(key, start, operand.end, depth, (operand,), str(operator))

    def chain(self, *items: Node | Token) -> Node:
        """Return the node for `items`, in which operands alternate with operators."""
        operands = tuple([item for item in items if isinstance(item, Node)])
        operators = tuple("^" if token == "**" else str(token) for token in items[1::2])
        key_suffix = "".join(
            operator + operand.key
            for operator, operand in zip(operators, operands[1:], strict=True)
        )
        key, start, end = f"({operands[0].key}{key_suffix})", operands[0].start, operands[-1].end
        return OperatorChain(key, start, end, _compute_depth(operands), operands, operators)

    def keyword(self, keyword: Token, value: Node) -> _KeywordArgument:
        """Return the pair for `keyword=value`."""
        return str(keyword), value

    def call(self, function: Token, *items: _CallItem) -> Node:
        """Return the node for a call of `function`. patsy's Q("name") becomes a Name."""
        call = _create_call_node(str(function), items, _get_span(function)[0])
        match call:
            case FunctionCall(
                function="Q", keywords=(None,), children=(LiteralValue(value=str(name)),)
            ):
                return create_name_node(name, call.start, call.end)
        return call

    def qualified_call(self, prefix: Token, function: Token, *items: _CallItem) -> Node:
        """Return the node for `package::function(...)`, whose key omits the package."""
        _check_package(prefix)
        return replace(self.call(function, *items), start=_get_span(prefix)[0])

    def qualified_name(self, prefix: Token, name: Token) -> Node:
        """Return the node for `package::name`, where `name` must be a contrast or `pi`."""
        _check_package(prefix)
        if not (name.startswith("contr.") or name == "pi"):
            raise _PackagePrefixError(
                f"a package prefix applies to a function call or a contrast, not to {str(name)!r}. "
                "Remove the prefix, or write a single : for an interaction.",
                *_get_span(prefix),
            )
        return create_name_node(str(name), *_get_span(prefix, name))

    def vector(self, opening: Token, *items: _CallItem) -> Node:
        """Return the node for `[a, b]`, which is equivalent to `c(a, b)`."""
        return _create_call_node("c", items, _get_span(opening)[0])

    def coefficient(self, child: Node, level: Token) -> Node:
        """Return the node for `child[level]`."""
        end, depth = _get_span(level)[1], _compute_depth([child])
        return CoefficientName(child.key + level, child.start, end, depth, (child,))


@cache
def _get_parser(rule: _StartRule) -> lark.Lark:
    """Return the LALR parser for the start `rule`, building it on first use."""
    grammar = files("formreg_grammar").joinpath("formula.lark").read_text("utf-8")
    return lark.Lark(grammar, parser="lalr", start=rule, transformer=_NodeBuilder())


@lru_cache(maxsize=512)
def _parse_text(text: str, rule: _StartRule) -> Any:
    """Return the callback result for `rule`. Raise FormulaError if `text` is invalid or too big."""
    if len(text) > limits.MAX_FORMULA_LENGTH:
        raise FormulaError(
            f"the {rule} has {len(text):,} characters; the limit is "
            f"{limits.MAX_FORMULA_LENGTH:,}. Write . for all other columns."
        )
    try:
        # lark's InteractiveParser is untyped.
        parser: Any = _get_parser(rule).parse_interactive(text, start=rule)
        for token_count, token in enumerate(parser.iter_parse()):
            if token_count == limits.MAX_FORMULA_TOKENS:
                message = f"the {rule} exceeds the limit of {token_count:,} names and operators."
                raise FormulaError(format_source_error(message, text, *_get_span(token)))
        return parser.feed_eof()
    except _NestingDepthError as error:
        (offset,) = error.args
        message = f"the {rule} exceeds the limit of {limits.MAX_NESTING_DEPTH} nesting levels."
        raise FormulaError(format_source_error(message, text, offset, offset + 1)) from None
    except _PackagePrefixError as error:
        message, start, end = error.args
        raise FormulaError(format_source_error(message, text, start, end)) from None
    except lark.UnexpectedInput as error:
        raise FormulaError(_format_syntax_error(error, text, rule)) from None


def _format_syntax_error(error: lark.UnexpectedInput, text: str, rule: _StartRule) -> str:
    """Return the message for lark's `error`, with a hint and carets under `text`."""
    if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
        if rule == "formula" and "~" not in text:
            message = "a formula needs a ~ between the response and the terms, as in y ~ x."
        elif text.count("(") > text.count(")"):
            message = "a ( is never closed."
        else:
            message = f"unexpected end of the {rule}."
        return format_source_error(message, text, len(text), len(text))
    offset = error.pos_in_stream or 0
    token = str(error.token) if isinstance(error, lark.UnexpectedToken) else text[offset]
    if token == "|" and text[:offset].rstrip().endswith("~"):
        hint = "Without covariates, write 1 before the bar, as in y ~ 1 | firm."
    elif token in _HINT_BY_TOKEN:
        hint = _HINT_BY_TOKEN[token]
    elif token[0] in "*/:^),+-<>":
        hint = "A term or value is missing before it, or a bracket is unmatched."
    else:
        hint = "Join terms with +. " + _BACKTICK_HINT
    message = f"unexpected {token[:30]!r}. {hint}"
    return format_source_error(message, text, offset, offset + len(token))


def parse_formula(text: str) -> FormulaNodes:
    """Parse `text` into its response and the parts of its right-hand side."""
    response, parts, instrument_parts = _parse_text(text, "formula")
    covariates, *later_parts = parts
    endogenous = instruments = None
    if instrument_parts is not None:
        instruments, *surplus_parts = instrument_parts
        if surplus_parts or not later_parts:
            message = (
                "a second ~ separates endogenous terms from instruments, in the last part: "
                "y ~ x | endogenous ~ instruments. Without covariates write y ~ 1 | endogenous "
                "~ instruments."
            )
            node = instrument_parts[-1]
            raise FormulaError(format_source_error(message, text, node.start, node.end))
        endogenous = later_parts.pop()
    if len(later_parts) > 1:
        message = (
            "the formula has too many parts. Join absorbed effects with +, as in y ~ x | firm + "
            "year. Instruments follow a second ~, as in y ~ x | firm | endogenous ~ instruments."
        )
        node = later_parts[1]
        raise FormulaError(format_source_error(message, text, node.start, node.end))
    absorbed = later_parts[0] if later_parts else None
    return FormulaNodes(response, covariates, absorbed, endogenous, instruments)


def parse_expression(text: str) -> Node:
    """Parse `text` as one expression."""
    node: Node = _parse_text(text, "expression")
    return node


def parse_hypothesis(text: str) -> list[tuple[Node, Node | None]]:
    """Parse comma-separated equations into (lhs, rhs) pairs, with rhs None if there is no `=`."""
    return list(_parse_text(text, "hypothesis"))
