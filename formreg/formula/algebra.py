"""Expansion of the right-hand side of a formula into terms (Wilkinson-Rogers notation).

During expansion a term is a bit mask with one bit per variable. Bits are assigned in order of
first occurrence, which gives R's order of variables within an interaction. A list of terms is a
dict used as an ordered set, and a final stable sort by degree gives R's order of terms.
"""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from formreg import limits
from formreg.errors import FormulaError, format_list, format_source_error
from formreg.formula.right_hand_side import RandomTerm, RightHandSide
from formreg.formula.syntax import (
    Dot,
    FunctionCall,
    Group,
    LiteralValue,
    Name,
    Node,
    OperatorChain,
    UnaryOperation,
    get_literal_number,
    strip_parentheses,
)
from formreg.formula.terms import Term, Variable

type _TermMasks = dict[int, None]

# Combining wide masks is slower, so each this many variables add 1 to the cost of a product.
_VARIABLES_PER_COST_UNIT = 500


def expand_terms(
    node: Node,
    source: str,
    dot: RightHandSide,
    response: Variable | None,
    *,
    is_absorbed: bool = False,
) -> RightHandSide:
    """Expand `node`, one part of a right-hand side that was parsed from `source`, into terms.

    A dot expands to `dot`. As in R, a main effect equal to `response` is dropped. If `is_absorbed`,
    `a^b` is the interaction `a:b`, as in fixest.
    """
    return _TermExpander(source, dot, is_absorbed).expand_rhs(node, response)


def sort_by_degree(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Sort `terms` stably by their number of variables."""
    return tuple(sorted(terms, key=lambda term: len(term.variables)))


def _is_offset(variable: Variable) -> bool:
    """Return whether `variable` is a call of offset()."""
    return isinstance(variable.node, FunctionCall) and variable.node.builtin_name == "offset"


class _TermExpander:
    """The state of the expansion of one right-hand side.

    The parameter `is_added` is False under an odd number of minus signs, where `1` removes the
    intercept and `0` restores it. Random terms and Error() are added and removed in the same way.
    `dot` is None inside a random term or Error(), which cannot contain a dot or each other.
    """

    def __init__(self, source: str, dot: RightHandSide | None, is_absorbed: bool = False) -> None:
        self._source = source
        self._is_absorbed = is_absorbed
        self._dot = dot
        self._variables: list[Variable] = []
        self._bit_by_key: dict[str, int] = {}
        self._nested_masks: set[int] = set()
        self._unmatched_masks: list[int] = []
        self._has_intercept = True
        self._product_cost = 0
        self._product_depth = 0
        self._random_terms: dict[RandomTerm, None] = {}
        # Each random effect by grouping, with None for the intercept, and the term that has it.
        self._term_by_effect: dict[tuple[Term, Term | None], RandomTerm] = {}
        self._error_terms: tuple[Term, ...] = ()

    def expand_rhs(self, node: Node, response: Variable | None) -> RightHandSide:
        """Expand the root `node`, drop `response`, and separate the offsets from the terms."""
        masks = self._expand_node(node, is_added=True)
        if response is not None:
            masks.pop(self._bit_by_key.get(response.key, 0), None)
        terms, offsets = [], []
        for term in map(self._decode_term, masks):
            offset = next(filter(_is_offset, term.variables), None)
            if offset is None:
                terms.append(term)
            elif len(term.variables) == 1:
                offsets.append(offset)
        for variable in filter(_is_offset, self._variables):
            bit = self._bit_by_key[variable.key]
            if variable not in offsets and any(mask & bit for mask in masks):
                message = "an offset cannot be part of an interaction. Add it with +."
                raise FormulaError(variable.format_error(message))
        unmatched_removals = tuple(map(self._decode_term, self._unmatched_masks))
        return RightHandSide(
            sort_by_degree(terms),
            self._has_intercept,
            tuple(offsets),
            unmatched_removals,
            tuple(self._random_terms),
            self._error_terms,
        )

    @property
    def _has_unexpanded_dot(self) -> bool:
        """Whether a dot is still a placeholder, so that the terms it contains are unknown."""
        return "." in self._bit_by_key

    def _decode_term(self, mask: int) -> Term:
        """Return the product of the variables whose bits are set in `mask`."""
        variables, remaining_bits = [], mask
        while remaining_bits:
            index = remaining_bits.bit_length() - 1
            variables.append(self._variables[index])
            remaining_bits ^= 1 << index
        return Term.from_variables(*reversed(variables), is_nested=mask in self._nested_masks)

    def _assign_bit(self, variable: Variable) -> int:
        """Return the mask of `variable`, assigning the next bit on its first occurrence."""
        if variable.key not in self._bit_by_key:
            self._bit_by_key[variable.key] = 1 << len(self._variables)
            self._variables.append(variable)
        return self._bit_by_key[variable.key]

    def _create_error(self, message: str, node: Node) -> FormulaError:
        """Return a FormulaError with `message` and carets under `node`."""
        return FormulaError(format_source_error(message, self._source, node.start, node.end))

    def _get_text(self, node: Node) -> str:
        """Return the source text of `node`."""
        return self._source[node.start : node.end]

    def _expand_node(self, node: Node, is_added: bool) -> _TermMasks:
        """Return the terms of `node`. Raise FormulaError if it is not a term expression."""
        match node:
            case Group(children=(OperatorChain(operators=("|" | "||", *_)) as bar,)):
                self._check_position(node, "a random-effects term")
                self._apply_random_terms(self._expand_bar(bar), node, is_added)
                return {}
            case FunctionCall(function="Error"):
                self._check_position(node, "Error()")
                self._apply_error_terms(self._expand_error_call(node), node, is_added)
                return {}
            case Name() | FunctionCall():
                return {self._assign_bit(Variable.from_node(node, self._source)): None}
            case Group() | UnaryOperation(operator="+"):
                return self._expand_node(node.children[0], is_added)
            case UnaryOperation(operator="-"):
                self._remove_terms({}, self._expand_node(node.children[0], not is_added))
                return {}
            case LiteralValue(value=0.0 | 1.0):
                self._has_intercept = bool(node.value) == is_added
                return {}
            case Dot():
                return self._expand_dot(node, is_added)
            case OperatorChain(operators=("+" | "-", *_)):
                return self._expand_sum(node, is_added)
            case OperatorChain(operators=("^",)):
                return self._expand_power(node, is_added)
            case OperatorChain() if set(node.operators) <= {"*", "/", ":", "%in%"}:
                return self._expand_product(node, is_added)
        raise self._create_error(self._explain_invalid_term(node), node)

    def _explain_invalid_term(self, node: Node) -> str:
        """Return the error message for a `node` that is not a term expression."""
        match node:
            case LiteralValue(value=str()):
                return f"a string is not a term. For a column write `{node.value}`."
            case LiteralValue():
                return "a number other than 0 or 1 is not a term. Put arithmetic inside I(...)."
            case OperatorChain() | UnaryOperation():
                return f"this expression is not a term. Write I({self._get_text(node)})."
        if self._is_absorbed:
            return "slopes cannot be absorbed. Write g:x among the covariates, before the bar."
        return "a formula cannot index a variable. Use subset= to select rows."

    def _check_position(self, node: Node, description: str) -> None:
        """Raise FormulaError unless `node`, a random term or Error(), is a term of the main sum."""
        if self._dot is None:
            message = f"{description} cannot be inside a random-effects term or Error()."
        elif self._product_depth:
            message = f"{description} cannot be part of an interaction."
        else:
            return
        raise self._create_error(f"{message} Add it with +.", node)

    def _expand_part(self, node: Node) -> RightHandSide:
        """Expand `node`, which is one side of a bar or the argument of Error()."""
        expander = _TermExpander(self._source, None)
        expander._product_cost = self._product_cost
        part = expander.expand_rhs(node, None)
        self._product_cost = expander._product_cost
        if part.offsets:
            message = "an offset cannot be inside a random-effects term or Error(). Add it with +."
            raise FormulaError(part.offsets[0].format_error(message))
        if part.unmatched_removals:
            message = f"- {part.unmatched_removals[0].label} removes no term. Delete it."
            raise self._create_error(message, node)
        return part

    def _expand_groupings(self, node: Node) -> tuple[Term, ...]:
        """Return the groupings in `node`: `a/b` gives `a` and `a:b`."""
        part = self._expand_part(node)
        if not (part.terms and part.intercept):
            message = "expected grouping variables, such as g, a:b or a/b."
            raise self._create_error(message, node)
        return part.terms

    def _expand_bar(self, bar: OperatorChain) -> list[RandomTerm]:
        """Return one random term for each grouping of `bar`, which is `effects | groupings`."""
        if len(bar.children) > 2:
            message = "a random-effects term has one bar. Write (1 | a) + (1 | b), or (1 | a/b)."
            raise self._create_error(message, bar)
        effects = self._expand_part(bar.children[0])
        if not (effects.terms or effects.intercept):
            message = "this random-effects term has no columns. Write 1 for a random intercept."
            raise self._create_error(message, bar.children[0])
        groupings = self._expand_groupings(bar.children[1])
        return [RandomTerm(effects, grouping, bar.operators == ("|",)) for grouping in groupings]

    def _expand_error_call(self, call: FunctionCall) -> tuple[Term, ...]:
        """Return the strata of the `call` of Error()."""
        if call.keywords != (None,):
            raise self._create_error("Error() takes one argument, as in Error(block/a).", call)
        return self._expand_groupings(call.children[0])

    def _apply_random_terms(self, terms: Iterable[RandomTerm], node: Node, is_added: bool) -> None:
        """Add or remove the random `terms` that `node` expands to."""
        for term in terms:
            effects = [*([None] if term.effects.intercept else []), *term.effects.terms]
            if is_added:
                self._random_terms[term] = None
                for effect in effects:
                    self._register_random_effect(effect, term, node)
                self._check_term_count(len(self._term_by_effect), node)
            elif term in self._random_terms:
                del self._random_terms[term]
                for effect in effects:
                    del self._term_by_effect[term.grouping, effect]
            elif not self._has_unexpanded_dot:
                labels = format_list(present.label for present in self._random_terms) or "none"
                message = f"cannot remove {term.label}: the random terms before it are {labels}."
                raise self._create_error(message, node)

    def _register_random_effect(self, effect: Term | None, term: RandomTerm, node: Node) -> None:
        """Record that `term` has `effect`; raise FormulaError if its grouping already has it."""
        earlier = self._term_by_effect.get((term.grouping, effect))
        if earlier is None:
            self._term_by_effect[term.grouping, effect] = term
            return
        if earlier == term:
            message = f"the random-effects term {term.label} occurs twice. Remove one."
        else:
            name, remedy = (effect.label, "") if effect else ("intercept", ", with 0 +")
            message = (
                f"{earlier.label} and {term.label} both have the random {name}, so its variance is "
                f"not identifiable. Remove it from one of them{remedy}."
            )
        raise self._create_error(message, node)

    def _apply_error_terms(self, terms: tuple[Term, ...], node: Node, is_added: bool) -> None:
        """Add or remove the Error() term `node`, whose strata are `terms`."""
        if is_added and self._error_terms:
            message = "a formula has at most one Error() term. Combine them, as in Error(a + b)."
            raise self._create_error(message, node)
        if not (is_added or self._has_unexpanded_dot) and set(terms) != set(self._error_terms):
            raise self._create_error("no such Error() term comes before this removal.", node)
        self._error_terms = terms if is_added else ()

    def _expand_dot(self, node: Node, is_added: bool) -> _TermMasks:
        """Return the terms and offsets that replace the dot `node`, and apply its other parts."""
        if self._dot is None:
            message = "'.' cannot be inside a random-effects term or Error(). Name the variables."
            raise self._create_error(message, node)
        if is_added:
            # A dot may occur more than once, as in . + .:z.
            absent_terms = [
                term for term in self._dot.random_terms if term not in self._random_terms
            ]
            self._apply_random_terms(absent_terms, node, is_added)
            if self._dot.error_terms not in ((), self._error_terms):
                self._apply_error_terms(self._dot.error_terms, node, is_added)
        self._check_term_count(len(self._dot.terms), node)
        masks: _TermMasks = {}
        for term in (*self._dot.terms, *map(Term.from_variables, self._dot.offsets)):
            mask = reduce(or_, map(self._assign_bit, term.variables))
            masks[mask] = None
            if term.is_nested:
                self._nested_masks.add(mask)
        if is_added and not self._dot.intercept:
            self._has_intercept = False
        return masks

    def _expand_sum(self, node: OperatorChain, is_added: bool) -> _TermMasks:
        """Return the terms of `node`, a chain of `+` and `-`."""
        masks = self._expand_node(node.children[0], is_added)
        for operator, operand in zip(node.operators, node.children[1:], strict=True):
            if operator == "+":
                masks.update(self._expand_node(operand, is_added))
                self._check_term_count(len(masks), node)
            else:
                self._remove_terms(masks, self._expand_node(operand, not is_added))
        return masks

    def _remove_terms(self, masks: _TermMasks, removed_masks: _TermMasks) -> None:
        """Delete `removed_masks` from `masks` in place, and record the unmatched removals."""
        absent_masks = [mask for mask in removed_masks if mask not in masks]
        # An absent interaction is expected in a + b - a * b, but an absent main effect, or a
        # removal that matches nothing, is probably an error.
        are_all_absent = len(absent_masks) == len(removed_masks)
        self._unmatched_masks.extend(
            mask for mask in absent_masks if are_all_absent or mask.bit_count() == 1
        )
        for mask in removed_masks:
            masks.pop(mask, None)

    def _expand_operand(self, node: Node, parent: OperatorChain, is_added: bool) -> _TermMasks:
        """Return the terms of `node`, an operand of the product or power `parent`."""
        operand = strip_parentheses(node)
        if isinstance(operand, UnaryOperation) or get_literal_number(operand) is not None:
            message = f"terms cannot be scaled. For arithmetic write I({self._get_text(parent)})."
            raise self._create_error(message, node)
        self._product_depth += 1
        masks = self._expand_node(node, is_added)
        self._product_depth -= 1
        return masks

    def _expand_product(self, node: OperatorChain, is_added: bool) -> _TermMasks:
        """Return the terms of `node`, a chain of `:`, `*`, `/` or `%in%`."""
        left = self._expand_operand(node.children[0], node, is_added)
        for operator, operand in zip(node.operators, node.children[1:], strict=True):
            right = self._expand_operand(operand, node, is_added)
            if operator == ":":
                left = self._cross_terms(left, right, node)
            elif operator == "*":
                left = left | right | self._cross_terms(left, right, node)
            elif operator == "/":
                left = left | self._nest_terms(right, left, node)
            else:
                left = self._nest_terms(left, right, node)
            self._check_term_count(len(left), node)
        return left

    def _nest_terms(self, inner: _TermMasks, outer: _TermMasks, node: Node) -> _TermMasks:
        """Return `inner %in% outer`: each term of `inner` times all the variables of `outer`."""
        masks = self._cross_terms(inner, {reduce(or_, outer, 0): None}, node)
        self._nested_masks.update(masks)
        return masks

    def _expand_power(self, node: OperatorChain, is_added: bool) -> _TermMasks:
        """Return the terms of `(terms)^k`: all products of up to k of the terms."""
        base, exponent = node.children
        if self._is_absorbed and get_literal_number(exponent) is None:
            left, right = (self._expand_operand(child, node, is_added) for child in node.children)
            return self._cross_terms(left, right, node)
        if isinstance(strip_parentheses(base), Name | FunctionCall):
            arithmetic = f"I({self._get_text(base)}**{self._get_text(exponent)})"
            message = f"outside a call, a power crosses terms. For arithmetic write {arithmetic}."
            raise self._create_error(message, node)
        order = get_literal_number(exponent)
        if order is None or order < 1 or not order.is_integer():
            message = (
                "the exponent of a sum of terms must be a positive integer. Put arithmetic "
                "inside I(...)."
            )
            raise self._create_error(message, exponent)
        base_masks = masks = self._expand_operand(base, node, is_added)
        for _ in range(min(int(order), len(base_masks)) - 1):
            masks = self._cross_terms(base_masks, masks, node)
        return masks

    def _cross_terms(self, left: _TermMasks, right: _TermMasks, node: Node) -> _TermMasks:
        """Return `left:right`: the product of each term of `left` with each term of `right`."""
        unit_cost = 1 + len(self._variables) // _VARIABLES_PER_COST_UNIT
        self._product_cost += len(left) * len(right) * unit_cost
        if self._product_cost > limits.MAX_TERM_PRODUCTS:
            self._check_term_count(self._product_cost, node)
        masks: _TermMasks = {}
        for left_mask in left:
            masks.update(dict.fromkeys([left_mask | right_mask for right_mask in right]))
            self._check_term_count(len(masks), node)
        return masks

    def _check_term_count(self, term_count: int, node: Node) -> None:
        """Raise FormulaError at `node` if `term_count` exceeds the limit."""
        if term_count > limits.MAX_TERMS:
            message = f"this expands to too many terms; the limit is {limits.MAX_TERMS:,}."
            raise self._create_error(message, node)
