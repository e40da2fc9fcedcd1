"""Choice between contrast coding and indicator coding for the factors of each term.

A factor's indicators span the constant and its contrasts. A term's column space is therefore a
direct sum with one *subspace* for each subset of its factors: the term's numeric variables times
the contrasts of that subset. The design must span every subspace of every term exactly once.
A *coded term* is a product of variables in which some factors use indicators; it spans the
subspaces obtained by omitting any subset of those factors.

R's rule decides term by term, and can span a subspace twice (`a:b`) or not at all (`x:z + x:a`).
Its result is used whenever it spans each subspace exactly once. Otherwise each term takes the
subspaces that no earlier term has, merged into as few coded terms as possible.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from formreg.formula.terms import Term, Variable

# The keys of the variables in a product whose factors all use contrasts.
type TermSubspace = frozenset[str]

_CONSTANT_SUBSPACE: TermSubspace = frozenset()


@dataclass(frozen=True, slots=True)
class CodedTerm:
    """A product of `variables` in which the factors in `indicator_keys` use indicator coding.

    Other factors use contrasts. `term_index` is the index of the formula term that the columns
    belong to, or -1 for the intercept.
    """

    variables: tuple[Variable, ...]
    indicator_keys: frozenset[str]
    term_index: int

    @property
    def key(self) -> TermSubspace:
        """The set of the variables' keys."""
        return frozenset([variable.key for variable in self.variables])


INTERCEPT = CodedTerm((), frozenset(), -1)


def list_term_subspaces(term: Term, factor_keys: Collection[str]) -> list[TermSubspace]:
    """Return the subspaces that `term` spans, from the lowest order to the term itself."""
    term_factors = _list_term_factors(term, factor_keys)
    return list(_iterate_subspaces(term.key, term_factors)) if term_factors else [term.key]


def choose_coded_terms(
    terms: Sequence[Term],
    has_intercept: bool,
    factor_keys: Collection[str],
    absorbed_terms: Sequence[Term] = (),
) -> list[CodedTerm]:
    """Return coded terms that span each subspace of `terms` once, by R's rule if it does so.

    The margins that `absorbed_terms` span are omitted, unless they are among `terms`.
    """
    coded_terms = _encode_terms_by_r_rule(terms, has_intercept, factor_keys)
    if not factor_keys:
        return coded_terms
    spanned = [
        subspace
        for coded_term in coded_terms
        for subspace in _iterate_subspaces(coded_term.key, list(coded_term.indicator_keys))
    ]
    required = {subspace for term in terms for subspace in list_term_subspaces(term, factor_keys)}
    required -= _find_absorbed_margins(terms, factor_keys, absorbed_terms)
    if has_intercept:
        required.add(_CONSTANT_SUBSPACE)
    if len(spanned) == len(required) and set(spanned) == required:
        return coded_terms
    subspace_terms = encode_terms_by_subspace(terms, has_intercept, factor_keys)
    subspace_terms = [coded_term for coded_term in subspace_terms if coded_term.key in required]
    return _merge_coded_terms(subspace_terms, terms, factor_keys)


def _find_absorbed_margins(
    terms: Sequence[Term], factor_keys: Collection[str], absorbed_terms: Sequence[Term]
) -> set[TermSubspace]:
    """Return the subspaces of `terms` that an absorbed term spans, and that are not a term."""
    margins: set[TermSubspace] = set()
    for absorbed in absorbed_terms:
        names = {variable.short_name for variable in absorbed.variables}
        for term in terms:
            keys = [v.key for v in term.variables if v.key in factor_keys and v.short_name in names]
            margins.update(_iterate_subspaces(frozenset(keys), keys))
    return margins - {_CONSTANT_SUBSPACE, *(term.key for term in terms)}


def encode_terms_by_subspace(
    terms: Sequence[Term], has_intercept: bool, factor_keys: Collection[str]
) -> list[CodedTerm]:
    """Return one coded term per subspace of `terms`, assigned to the first term that spans it."""
    coded_term_by_subspace = {_CONSTANT_SUBSPACE: INTERCEPT} if has_intercept else {}
    for term_index, term in enumerate(terms):
        for subspace in list_term_subspaces(term, factor_keys):
            if subspace not in coded_term_by_subspace:
                variables = tuple(v for v in term.variables if v.key in subspace)
                coded_term_by_subspace[subspace] = CodedTerm(variables, frozenset(), term_index)
    return list(coded_term_by_subspace.values())


def _list_term_factors(term: Term, factor_keys: Collection[str]) -> list[str]:
    """Return the keys of the variables of `term` that are in `factor_keys`, in written order."""
    return [variable.key for variable in term.variables if variable.key in factor_keys]


def _iterate_subspaces(keys: TermSubspace, optional_keys: Sequence[str]) -> Iterator[TermSubspace]:
    """Yield `keys` without each subset of `optional_keys`, smallest result first."""
    for omitted_count in range(len(optional_keys), -1, -1):
        for omitted_keys in reversed(list(combinations(optional_keys, omitted_count))):
            yield keys.difference(omitted_keys)


def _encode_terms_by_r_rule(
    terms: Sequence[Term], has_intercept: bool, factor_keys: Collection[str]
) -> list[CodedTerm]:
    """Return one coded term for each of `terms`, as R's model.matrix codes them.

    A factor uses contrasts if the term without it is contained in an earlier term, and indicators
    otherwise. Without an intercept, the first factor in the model also uses indicators.
    """
    coded_terms = [INTERCEPT] if has_intercept else []
    earlier_terms = {_CONSTANT_SUBSPACE}
    has_constant = has_intercept
    for term_index, term in enumerate(terms):
        term_factors = _list_term_factors(term, factor_keys)
        indicator_keys = {
            key
            for key in term_factors
            if (margin := term.key - {key}) not in earlier_terms
            and not any(margin <= earlier for earlier in earlier_terms)
        }
        if term_factors and not has_constant:
            indicator_keys.add(term_factors[0])
            has_constant = True
        coded_terms.append(CodedTerm(term.variables, frozenset(indicator_keys), term_index))
        earlier_terms.add(term.key)
    return coded_terms


def _merge_coded_terms(
    subspace_terms: list[CodedTerm], terms: Sequence[Term], factor_keys: Collection[str]
) -> list[CodedTerm]:
    """Merge the `subspace_terms` of each of `terms` into as few coded terms as possible.

    Two coded terms that differ only by one factor's contrasts merge into one in which that factor
    uses indicators.
    """
    groups: dict[int, dict[tuple[TermSubspace, frozenset[str]], CodedTerm]] = {}
    for coded_term in subspace_terms:
        group = groups.setdefault(coded_term.term_index, {})
        group[coded_term.key, coded_term.indicator_keys] = coded_term
    for term_index, group in groups.items():
        if term_index == INTERCEPT.term_index:
            continue
        for factor_key in _list_term_factors(terms[term_index], factor_keys):
            for (keys, indicator_keys), coded_term in list(group.items()):
                margin = keys - {factor_key}
                if factor_key in keys and (margin, indicator_keys) in group:
                    del group[keys, indicator_keys], group[margin, indicator_keys]
                    merged = CodedTerm(
                        coded_term.variables, indicator_keys | {factor_key}, term_index
                    )
                    group[keys, merged.indicator_keys] = merged
    return [
        coded_term
        for group in groups.values()
        for coded_term in sorted(group.values(), key=lambda member: len(member.variables))
    ]
