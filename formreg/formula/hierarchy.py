"""Marginality relations between terms.

Each term is converted to a monomial, so that `I(x**2):g` is x²g and `I(x * z)` is xz. A margin of
a term is a monomial that divides it. The parameter `columns` has the column names of the data;
any other name is a constant.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product

from formreg import limits
from formreg.errors import FormulaError, check_choice, format_list
from formreg.formula.formula import Formula
from formreg.formula.syntax import (
    FunctionCall,
    LiteralValue,
    Name,
    Node,
    OperatorChain,
    UnaryOperation,
    get_literal_number,
    is_operation,
    strip_parentheses,
)
from formreg.formula.terms import Term, Variable

# The exponent of each base variable.
type _Monomial = Counter[Variable]

# Functions that reduce a column to one number.
_SCALAR_AGGREGATES = {"mean", "median", "quantile", "sd", "min", "max"}
_MAX_LISTED_MARGINS = 6


def find_margin_indices(
    terms: Sequence[Term], include_powers: bool, columns: Container[str]
) -> list[list[int]]:
    """Return, for each of `terms`, the indices of the other terms that are its margins.

    If `include_powers` is False, variables are not factorised, so `x` is a margin of `x:g` but
    not of `I(x**2)`.
    """
    monomials = [
        _factorize_term(term, columns) if include_powers else Counter(term.variables)
        for term in terms
    ]
    term_indices_by_base: defaultdict[Variable, set[int]] = defaultdict(set)
    for index, monomial in enumerate(monomials):
        for base in monomial:
            term_indices_by_base[base].add(index)
    margin_indices: list[list[int]] = [[] for _ in terms]
    for index, monomial in enumerate(monomials):
        for other_index in set.intersection(*(term_indices_by_base[base] for base in monomial)):
            if other_index != index and monomial < monomials[other_index]:
                margin_indices[other_index].append(index)
    return margin_indices


def find_poly_margin_indices(
    terms: Sequence[Term], columns: Container[str]
) -> list[tuple[int, int]]:
    """Return the pairs (i, j) for which term j is a poly() that supplies a margin of term i.

    In `poly(x, 2) + g + x:g`, the polynomial supplies x. A margin that is a term is not supplied.
    """
    powers_by_term = [list(_iterate_poly_powers(term, columns)) for term in terms]
    if not any(powers_by_term):
        return []
    monomials = [_factorize_term(term, columns) for term in terms]
    written = {frozenset(monomial.items()) for monomial in monomials}
    supplied = [
        (poly_index, Counter(dict(power)))
        for poly_index, powers in enumerate(powers_by_term)
        for power in powers
        if power not in written
    ]
    return [
        (index, poly_index)
        for index, monomial in enumerate(monomials)
        for poly_index, power in supplied
        if power < monomial
    ]


def iterate_missing_margins(formula: Formula, columns: Container[str]) -> Iterator[Term]:
    """Yield, once each, the margins that `formula` lacks. Nested terms require no margins."""
    terms = formula.rhs.terms
    monomials = [_factorize_term(term, columns) for term in terms]
    covered = {frozenset(monomial.items()) for monomial in monomials}
    covered.update(frozenset(Counter(term.variables).items()) for term in formula.absorbed_terms)
    covered.update(power for term in terms for power in _iterate_poly_powers(term, columns))
    for term, monomial in zip(terms, monomials, strict=True):
        if term.is_nested or monomial.total() == 1:
            continue
        # Reversed, so that the exponent of the first base varies fastest.
        bases = list(monomial)[::-1]
        for exponents in product(*(range(monomial[base] + 1) for base in bases)):
            divisor = [(base, power) for base, power in zip(bases, exponents, strict=True) if power]
            if divisor and frozenset(divisor) not in covered:
                covered.add(frozenset(divisor))
                yield Term.from_variables(
                    *(_create_power_variable(base, power) for base, power in reversed(divisor))
                )


def apply_hierarchy(formula: Formula, hierarchy: str, columns: Container[str]) -> Formula:
    """Return `formula` with the user's `hierarchy` option validated and applied.

    "complete" adds the missing margins, "require" raises FormulaError if there are any, and
    "as_written" ignores them.
    """
    check_choice("hierarchy", hierarchy, ("as_written", "complete", "require"))
    if hierarchy == "as_written":
        return formula
    terms = formula.rhs.terms
    max_count = limits.MAX_TERMS - len(terms) if hierarchy == "complete" else _MAX_LISTED_MARGINS
    missing_margins = list(islice(iterate_missing_margins(formula, columns), max_count + 1))
    if not missing_margins:
        return formula
    if hierarchy == "require":
        labels = format_list((term.label for term in missing_margins), _MAX_LISTED_MARGINS)
        raise FormulaError(
            f"hierarchy='require', but the formula lacks the margins {labels}. "
            "Add them, or pass hierarchy='complete'."
        )
    if len(missing_margins) > max_count:
        raise FormulaError(
            f"hierarchy='complete' adds too many margins; the limit is {limits.MAX_TERMS:,} "
            "terms. Remove high-order terms."
        )
    _check_exogenous_margins(missing_margins, formula, columns)
    return formula.replace_terms([*missing_margins, *terms])


def _check_exogenous_margins(
    margins: Sequence[Term], formula: Formula, columns: Container[str]
) -> None:
    """Raise FormulaError if one of `margins`, which would be exogenous, may be endogenous."""
    for term, margin in product(formula.endogenous_terms, margins):
        if _factorize_term(margin, columns) < _factorize_term(term, columns):
            raise FormulaError(
                f"hierarchy='complete' cannot tell whether {margin.label}, a margin of the "
                f"endogenous term {term.label}, is endogenous. Add it to one part of the formula."
            )


def _create_power_variable(base: Variable, exponent: int) -> Variable:
    """Return the variable for `base` raised to `exponent`, wrapped in I() where necessary."""
    if exponent > 1:
        base_text = f"({base.label})" if is_operation(base.node) else base.label
        return Variable.parse_text(f"I({base_text}**{exponent})")
    if is_operation(base.node):
        return Variable.parse_text(f"I({base.label})")
    # Rebuilt from the node, since the base for scale(x) has the key of x.
    return Variable.from_node(base.node, base.source)


def _iterate_poly_powers(
    term: Term, columns: Container[str]
) -> Iterator[frozenset[tuple[Variable, int]]]:
    """Yield the monomials x, ..., x**d as (base, exponent) sets if `term` is poly(x, d)."""
    match term.variables:
        case [
            Variable(
                node=FunctionCall(builtin_name="poly", children=(x, degree, *_)), source=source
            )
        ]:
            monomial = _factorize_node(x, source, columns)
            max_power = int(min(get_literal_number(degree) or 0, limits.MAX_DEGREE))
            for power in range(1, max_power + 1):
                yield frozenset((base, exponent * power) for base, exponent in monomial.items())


def _factorize_term(term: Term, columns: Container[str]) -> _Monomial:
    """Return the product of the monomials of the variables of `term`."""
    if all(isinstance(variable.node, Name) for variable in term.variables):
        return Counter(term.variables)
    monomial: _Monomial = Counter()
    for variable in term.variables:
        monomial.update(_factorize_node(variable.node, variable.source, columns) or [variable])
    return monomial


def _is_constant(node: Node, columns: Container[str]) -> bool:
    """Return whether `node` consists only of literals, aggregates and names not in `columns`."""
    if isinstance(node, FunctionCall):
        return node.builtin_name in _SCALAR_AGGREGATES
    if isinstance(node, Name):
        return node.name not in columns
    return isinstance(node, LiteralValue) or (
        bool(node.children) and all(_is_constant(child, columns) for child in node.children)
    )


def _factorize_node(node: Node, source: str, columns: Container[str]) -> _Monomial:
    """Return the monomial of the expression `node`, ignoring constant shifts and scale factors.

    An expression that is not a product of powers, such as `log(x)`, is a base of its own.
    """
    node = strip_parentheses(node)
    if isinstance(node, Name):
        return Counter([Variable.from_node(node, source)])
    nonconstant = [child for child in node.children if not _is_constant(child, columns)]
    match node:
        case (
            FunctionCall(builtin_name="I", children=(operand,))
            | UnaryOperation(operator="-" | "+", children=(operand,))
        ):
            return _factorize_node(operand, source, columns)
        case OperatorChain(operators=("+" | "-", *_)) if len(nonconstant) == 1:
            return _factorize_node(nonconstant[0], source, columns)
        case OperatorChain(operators=("*" | "/", *_)) if all(
            operator == "*" or _is_constant(child, columns)
            for operator, child in zip(node.operators, node.children[1:], strict=True)
        ):
            factors = (_factorize_node(child, source, columns) for child in nonconstant)
            return sum(factors, Counter())
        case FunctionCall(builtin_name="scale" | "center") if len(nonconstant) == 1:
            monomial = _factorize_node(nonconstant[0], source, columns)
            if monomial.total() != 1:
                return monomial
            # The base compares equal to the argument, but an added margin is labelled scale(x).
            (base,) = monomial
            return Counter([replace(Variable.from_node(node, source), key=base.key)])
    if (power := _get_exponent(node)) in range(1, limits.MAX_DEGREE + 1):
        monomial = _factorize_node(node.children[0], source, columns)
        if monomial.total() * power <= limits.MAX_DEGREE:
            return Counter({base: exponent * int(power) for base, exponent in monomial.items()})
    return Counter([Variable.from_node(node, source)])


def _get_exponent(node: Node) -> float:
    """Return the literal power to which `node` raises its first child, or 0 if there is none."""
    match node:
        case FunctionCall(builtin_name="square", children=(_,)):
            return 2
        case (
            OperatorChain(operators=("^",)) | FunctionCall(builtin_name="power", keywords=(None, _))
        ):
            return get_literal_number(node.children[1]) or 0
    return 0
