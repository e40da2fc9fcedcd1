"""Hypothesis strategies for formulas over the columns of the simulated data."""

from hypothesis import strategies as st

VARIABLES = ("x", "z", "g", "h", "C(event)")
GROUPINGS = ("a", "b/c", "d:e", "`f g`", "factor(k)")


def generate_term_lists(variables=VARIABLES):
    """Return a strategy for 1 to 4 terms, each a list of 1 to 3 distinct `variables`."""
    term = st.lists(st.sampled_from(variables), min_size=1, max_size=3, unique=True)
    return st.lists(term, min_size=1, max_size=4)


@st.composite
def generate_right_hand_sides(draw, variables=VARIABLES):
    """Draw the text of a right-hand side over `variables`, with or without an intercept."""
    terms = [
        draw(st.sampled_from(":*")).join(term) for term in draw(generate_term_lists(variables))
    ]
    return " + ".join([draw(st.sampled_from("110")), *terms])


@st.composite
def generate_random_parts(draw):
    """Draw the text of 1 to 3 random-effects terms, and possibly an Error() term."""
    groupings = st.sampled_from(GROUPINGS)
    parts = [
        f"({draw(generate_right_hand_sides())} {draw(st.sampled_from(['|', '||']))} {grouping})"
        for grouping in draw(st.lists(groupings, min_size=1, max_size=3, unique=True))
    ]
    parts += [f"Error({grouping})" for grouping in draw(st.lists(groupings, max_size=1))]
    return " + ".join(draw(st.permutations(parts)))
