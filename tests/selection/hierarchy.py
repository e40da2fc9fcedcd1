"""Checks of term labels, shared by the tests of searches."""


def normalize_terms(terms):
    """Return each term label as a set of variables, so that a:b equals b:a."""
    return {frozenset(term.split(":")) for term in terms}


def is_hierarchical(terms):
    """Return whether `terms` contains every margin of its terms, with x a margin of I(x^2)."""
    normalized = normalize_terms(terms)
    margins = {term - {variable} for term in normalized for variable in term} - {frozenset()}
    return margins <= normalized and ("I(x^2)" not in terms or "x" in terms)
