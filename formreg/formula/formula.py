"""The public `Formula` class."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from formreg.errors import FormulaError, format_source_error
from formreg.formula.algebra import expand_terms, sort_by_degree
from formreg.formula.later_parts import combine_parts, expand_later_parts, has_dot_in_later_parts
from formreg.formula.parser import parse_formula
from formreg.formula.right_hand_side import RandomTerm, RightHandSide, list_effect_variables
from formreg.formula.syntax import Dot, Name, Node, is_operation
from formreg.formula.terms import Term, Variable, list_term_variables
lazy from formreg.formula.formulaic_text import format_formulaic_formula

# Until the columns are known, a dot expands to one term labelled ".".
_DOT_PLACEHOLDER = RightHandSide(
    (Term.from_variables(Variable(".", ".", Dot(".", 0, 1, 1, ()), ".")),)
)


class Formula:
    """A parsed model formula in R's syntax: a response and a list of terms.

    A formula is immutable and hashable. Two formulas are equal if they expand to the same
    response, terms, intercept, offsets, random terms, error strata, absorbed effects and
    instruments.

    Parameters
    ----------
    text : str, Formula or formulaic.Formula
        The formula, such as ``"y ~ a * b"``. The response may be omitted, but not the ``~``.

    Raises
    ------
    FormulaError
        If `text` has a syntax error or exceeds a size limit.

    Examples
    --------
    >>> formula = Formula("y ~ a * b + I(x**2)")
    >>> formula.terms
    ['a', 'b', 'I(x**2)', 'a:b']
    >>> Formula("y ~ a * b") == Formula("y ~ a + b + a:b")
    True
    """

    _text: str
    _response: Variable | None
    _rhs: RightHandSide
    # The syntax tree of a right-hand side that contains a dot; None once the dot is expanded.
    _unexpanded_rhs: Node | None

    def __init__(self, text: str | Formula | object) -> None:
        # Attributes are set through vars(), because __setattr__ always raises.
        if isinstance(text, Formula):
            vars(self).update(vars(text))
            return
        if not isinstance(text, str):
            text = format_formulaic_formula(text)
        nodes = parse_formula(text)
        rhs_node = nodes.covariates
        response = None if nodes.response is None else Variable.from_node(nodes.response, text)
        if has_dot_in_later_parts(nodes):
            raise FormulaError(
                f"in {text.strip()!r:.200}, '.' cannot follow a bar. Name the variables, as in "
                "y ~ x | firm | endogenous ~ instruments."
            )
        first_part = expand_terms(rhs_node, text, _DOT_PLACEHOLDER, response)
        later_parts = expand_later_parts(nodes, text, RightHandSide(()))
        vars(self).update(
            _text=text,
            _response=response,
            _rhs=combine_parts(first_part, later_parts, response),
            _unexpanded_rhs=rhs_node if "." in text and _find_dots(rhs_node) else None,
        )

    @classmethod
    def from_parts(cls, response: Variable | None, rhs: RightHandSide, text: str = "") -> Formula:
        """Create a formula from a response and an expanded right-hand side.

        Parameters
        ----------
        response : Variable or None
            The response, or None for a one-sided formula.
        rhs : RightHandSide
            The terms, intercept and offsets.
        text : str, optional
            The text that ``str`` returns. The default is generated from the other arguments.

        Returns
        -------
        Formula

        Examples
        --------
        >>> Formula.from_parts(None, Formula("y ~ a * b").rhs)
        Formula('~ a + b + a:b')
        """
        formula = cls.__new__(cls)
        text = text or _format_formula(response, rhs)
        vars(formula).update(_text=text, _response=response, _rhs=rhs, _unexpanded_rhs=None)
        return formula

    @property
    def response(self) -> Variable | None:
        """The variable on the left-hand side, or None for a one-sided formula."""
        return self._response

    @property
    def rhs(self) -> RightHandSide:
        """The expanded right-hand side: the terms of every part, the intercept and offsets."""
        return self._rhs

    @property
    def terms(self) -> list[str]:
        """The labels of the fixed terms in R's order, without the intercept and offsets."""
        return [term.label for term in self._rhs.terms]

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """The distinct variables of the fixed terms, in order of first occurrence."""
        return list_term_variables(self._rhs.terms)

    @property
    def random_terms(self) -> tuple[RandomTerm, ...]:
        """The random-effects terms in formula order, with one for each grouping of `a/b`."""
        return self._rhs.random_terms

    @property
    def error_terms(self) -> tuple[Term, ...]:
        """The terms inside `Error()`, in stratum order."""
        return self._rhs.error_terms

    @property
    def absorbed_terms(self) -> tuple[Term, ...]:
        """The absorbed effects: the part after the first bar, as in `y ~ x | firm + year`."""
        return self._rhs.absorbed_terms

    @property
    def endogenous_terms(self) -> tuple[Term, ...]:
        """The terms before the second `~`. They are also among the fixed terms."""
        return self._rhs.endogenous_terms

    @property
    def instrument_terms(self) -> tuple[Term, ...]:
        """The excluded instruments: the terms after the second `~` that are not covariates."""
        return self._rhs.instrument_terms

    @cached_property
    def effect_variables(self) -> tuple[Variable, ...]:
        """The distinct variables left of the bars of the random terms."""
        return list_effect_variables(self.random_terms)

    @cached_property
    def instrument_variables(self) -> tuple[Variable, ...]:
        """The distinct variables of the excluded instruments."""
        return list_term_variables(self.instrument_terms)

    @cached_property
    def grouping_variables(self) -> tuple[Variable, ...]:
        """The distinct variables of the random terms' groupings, `Error()` and absorbed effects."""
        groupings = [term.grouping for term in self.random_terms]
        return list_term_variables([*groupings, *self.error_terms, *self.absorbed_terms])

    @property
    def has_dot(self) -> bool:
        """Whether the right-hand side contains a dot that has not been expanded."""
        return self._unexpanded_rhs is not None

    def list_variables(self) -> list[Variable]:
        """Return the response, the fixed variables, the offsets, and all other variables.

        Returns
        -------
        list of Variable

        Examples
        --------
        >>> [variable.label for variable in Formula("y ~ offset(z) + a:b").list_variables()]
        ['y', 'a', 'b', 'offset(z)']
        """
        responses = [self._response] if self._response else []
        others = (*self.effect_variables, *self.instrument_variables, *self.grouping_variables)
        return [*responses, *self.variables, *self._rhs.offsets, *others]

    def list_written_names(self) -> set[str]:
        """Return every name in a formula with an unexpanded dot, including removed terms.

        Returns
        -------
        set of str
            Only the names in the response if `has_dot` is False.

        Examples
        --------
        >>> sorted(Formula("log(y) ~ . - a").list_written_names())
        ['a', 'y']
        """
        names = set(self._response.iterate_names() if self._response else ())
        if self._unexpanded_rhs is not None:
            nodes = self._unexpanded_rhs.iterate_nodes()
            names.update(node.name for node in nodes if isinstance(node, Name))
            names.update(self._list_later_part_names())
        return names

    def replace_terms(self, terms: Iterable[Term]) -> Formula:
        """Return a formula with other fixed terms, and all other parts unchanged.

        Parameters
        ----------
        terms : iterable of Term
            The new terms, which are stably sorted by degree.

        Returns
        -------
        Formula

        Examples
        --------
        >>> formula = Formula("y ~ 0 + a * b")
        >>> formula.replace_terms(formula.rhs.terms[:2])
        Formula('y ~ 0 + a + b')
        """
        rhs = replace(self._rhs, terms=sort_by_degree(terms), unmatched_removals=())
        return Formula.from_parts(self._response, rhs)

    def replace_random_terms(self, terms: Iterable[RandomTerm]) -> Formula:
        """Return a formula with other random terms, and all other parts unchanged.

        Parameters
        ----------
        terms : iterable of RandomTerm
            The new random terms.

        Returns
        -------
        Formula

        Examples
        --------
        >>> formula = Formula("y ~ x + (1 | a/b)")
        >>> formula.replace_random_terms(formula.random_terms[1:])
        Formula('y ~ x + (1 | a:b)')
        """
        rhs = replace(self._rhs, random_terms=tuple(terms), unmatched_removals=())
        return Formula.from_parts(self._response, rhs)

    def expand_dot(self, columns: Sequence[str]) -> Formula:
        """Replace the dot with the sum of the columns that have no other role in the formula.

        The dot excludes the response, the groupings, and all columns after the first bar.

        Parameters
        ----------
        columns : sequence of str
            The column names of the data.

        Returns
        -------
        Formula
            This formula if `has_dot` is False.

        Examples
        --------
        >>> Formula("y ~ . - b").expand_dot(["y", "a", "b", "c"])
        Formula('y ~ a + c')
        """
        if self._unexpanded_rhs is None:
            return self
        excluded = filter(None, (self._response, *self.grouping_variables))
        excluded_names = {name for variable in excluded for name in variable.iterate_names()}
        excluded_names.update(self._list_later_part_names())
        rhs = RightHandSide(
            tuple(
                Term.from_variables(Variable.from_column_name(name))
                for name in dict.fromkeys(columns)
                if name not in excluded_names
            )
        )
        if not isinstance(self._unexpanded_rhs, Dot):
            rhs = expand_terms(self._unexpanded_rhs, self._text, rhs, self._response)
        return Formula.from_parts(self._response, combine_parts(rhs, self._rhs, self._response))

    def _list_later_part_names(self) -> list[str]:
        """Return the names in the absorbed effects, the endogenous terms and the instruments."""
        terms = (*self.absorbed_terms, *self.endogenous_terms, *self.instrument_terms)
        return [
            name for variable in list_term_variables(terms) for name in variable.iterate_names()
        ]

    def update(self, change: str | Formula) -> Formula:
        """Return a modified formula, as R's ``update.formula`` does.

        Parameters
        ----------
        change : str or Formula
            The new formula, in which a dot on either side is replaced by that side of this
            formula. If it has no left-hand side, the response is unchanged. Likewise a part after
            a bar is unchanged if omitted, and a dot in it means its current terms. ``| 0`` removes
            the absorbed effects, and ``| 0 ~ 0`` the endogenous terms and instruments.

        Returns
        -------
        Formula

        Examples
        --------
        >>> Formula("y ~ a * b").update("log(.) ~ . - a:b + c")
        Formula('log(y) ~ a + b + c')
        """
        text = str(change)
        nodes = parse_formula(text)
        response = self._response
        if nodes.response is not None and not isinstance(nodes.response, Dot):
            response = Variable.parse_text(self._substitute_response(nodes.response, text))
        later_parts = expand_later_parts(nodes, text, self._rhs)
        if self._unexpanded_rhs is None:
            dot = replace(self._rhs, terms=self._rhs.exogenous_terms)
            first_part = expand_terms(nodes.covariates, text, dot, response)
            return Formula.from_parts(response, combine_parts(first_part, later_parts, response))
        old_rhs_text = self._text[self._unexpanded_rhs.start : self._unexpanded_rhs.end]
        rhs_text = _replace_dots(nodes.covariates, text, f"({old_rhs_text})")
        response_text = response.label if response else ""
        return Formula(f"{response_text} ~ {rhs_text}{later_parts.format_later_parts()}")

    def _substitute_response(self, lhs_node: Node, source: str) -> str:
        """Return the text of `lhs_node` with each dot replaced by this formula's response."""
        if self._response is None:
            if _find_dots(lhs_node):
                message = "the formula has no response to substitute for '.'. Name the response."
                raise FormulaError(
                    format_source_error(message, source, lhs_node.start, lhs_node.end)
                )
            return source[lhs_node.start : lhs_node.end]
        label = self._response.label
        replacement = f"({label})" if is_operation(self._response.node) else label
        return _replace_dots(lhs_node, source, replacement)

    def _get_comparison_key(self) -> tuple[object, ...]:
        """Return the tuple that determines equality and the hash."""
        rhs = self._rhs
        later_parts = (rhs.absorbed_terms, rhs.endogenous_terms, rhs.instrument_terms)
        if self._unexpanded_rhs is not None:
            return self._response, self._unexpanded_rhs.key, later_parts
        fixed_part = (rhs.terms, rhs.intercept, rhs.offsets)
        return self._response, fixed_part, rhs.random_terms, rhs.error_terms, later_parts

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Formula) and self._get_comparison_key() == other._get_comparison_key()
        )

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name!r}: a Formula is immutable. Use update().")

    def __str__(self) -> str:
        return self._text.strip()

    def __repr__(self) -> str:
        return f"Formula({str(self)!r})"


@lru_cache(maxsize=128)
def _get_cached_formula(text: str) -> Formula:
    """Return one Formula for each `text`, so that repeated fits expand it once."""
    return Formula(text)


def convert_to_formula(formula: str | Formula | object) -> Formula:
    """Convert a string or a formulaic formula to a Formula. A Formula is returned unchanged."""
    if isinstance(formula, str):
        return _get_cached_formula(formula)
    return formula if isinstance(formula, Formula) else Formula(formula)


def convert_partial_formula(formula: str | Formula | object) -> Formula:
    """Convert `formula` to a Formula, reading a string without `~` as a right-hand side."""
    if isinstance(formula, str) and "~" not in formula:
        formula = f"~ {formula}"
    return convert_to_formula(formula)


def _find_dots(root: Node) -> list[Node]:
    """Return the Dot nodes under `root`, in source order."""
    return [node for node in root.iterate_nodes() if isinstance(node, Dot)]


def _replace_dots(node: Node, source: str, replacement: str) -> str:
    """Return the text of `node` in `source` with each dot replaced by `replacement`."""
    segments, start = [], node.start
    for dot in _find_dots(node):
        segments.append(source[start : dot.start])
        start = dot.end
    return replacement.join([*segments, source[start : node.end]])


def _format_formula(response: Variable | None, rhs: RightHandSide) -> str:
    """Return formula text that lists every term and offset of `rhs`."""
    rhs_text = rhs.format_text()
    return f"{response.label} ~ {rhs_text}" if response else f"~ {rhs_text}"
