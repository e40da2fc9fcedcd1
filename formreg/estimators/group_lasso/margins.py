"""The margins of each term, all of which a group-lasso formula must contain."""

from collections.abc import Container, Iterator
from itertools import chain

from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError, format_list
from formreg.formula.hierarchy import (
    find_margin_indices,
    find_poly_margin_indices,
    iterate_missing_margins,
)
from formreg.formula.terms import Term


def require_margin_indices(spec: DesignSpec, columns: Container[str]) -> list[list[int]]:
    """Return the indices of each term's margins. `columns` has the column names of the data.

    Raise FormulaError if the intercept or a margin is missing.
    """
    formula = spec.formula
    if not formula.rhs.intercept:
        raise FormulaError(
            f"group_lasso needs an intercept, but '{formula}' has none, so the fit would depend on "
            "the origin of each variable. Remove '- 1' or '0 +', or use lasso."
        )
    missing_margins = chain(iterate_missing_margins(formula, columns), _iterate_origin_terms(spec))
    if labels := format_list(term.label for term in missing_margins):
        raise FormulaError(
            f"group_lasso needs every margin of each term, but the formula lacks {labels}. Add "
            "the missing terms, or pass hierarchy='complete'."
        )
    margin_indices = find_margin_indices(spec.terms, True, columns)
    for term_index, poly_index in find_poly_margin_indices(spec.terms, columns):
        if poly_index not in margin_indices[term_index]:
            margin_indices[term_index].append(poly_index)
    return margin_indices


def _iterate_origin_terms(spec: DesignSpec) -> Iterator[Term]:
    """Yield the missing margins without which a nested term depends on a variable's origin.

    `g/x` needs no margin x, but `x/g` needs the margin g.
    """
    for term in spec.terms:
        if not term.is_nested:
            continue
        for variable in term.variables:
            margin = Term.from_variables(*(other for other in term.variables if other != variable))
            if variable.key not in spec.factors and margin.key and margin not in spec.terms:
                yield margin
