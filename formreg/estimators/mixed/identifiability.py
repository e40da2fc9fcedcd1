"""Errors for random terms that the data cannot identify, or that exceed the size limit."""

from collections.abc import Iterable, Sequence

import numpy as np

from formreg import limits
from formreg.design.random_effects import Grouping
from formreg.errors import DataError
from formreg.estimators.mixed.whitening import RANK_TOLERANCE, list_block_slices
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor


def list_column_term_labels(grouping: Grouping) -> list[str]:
    """Return the label of the term that each random-effect column of `grouping` belongs to."""
    pairs = zip(grouping.terms, grouping.term_specs, strict=True)
    return [term.label for term, spec in pairs for _ in range(spec.column_count)]


def format_terms(groupings: Iterable[Grouping]) -> str:
    """Return the random terms of `groupings` as formula text."""
    return " + ".join(term.label for grouping in groupings for term in grouping.terms)


def create_flat_likelihood_error(groupings: Iterable[Grouping]) -> DataError:
    """Return the error for `groupings` whose variances the likelihood does not determine."""
    return DataError(
        f"{format_terms(groupings)} is not identifiable: different variances give the same "
        "likelihood. This happens if a random slope is constant within each group, if two terms "
        "have the same effects on the same groups, or if the grouping is also a fixed term. Remove "
        "the redundant effect."
    )


def check_level_count(grouping: Grouping, row_count: int, has_residual_variance: bool) -> None:
    """Raise DataError if `grouping` has one level, or a term has too many effects for the rows.

    Without a residual variance, as in a Poisson model, a term may have one effect for each row.
    """
    level_count = grouping.level_count
    if level_count < 2:
        raise DataError(
            f"{format_terms([grouping])} requires at least 2 levels of {grouping.label}, but the "
            f"rows used have {level_count}. Remove the term."
        )
    if has_residual_variance and level_count >= row_count:
        raise DataError(
            f"{format_terms([grouping])} is not identifiable: {grouping.label} has a level for "
            f"each of the {row_count:,} rows, so its variance is confounded with the residual "
            "variance. Remove the term, or group by a column with repeated values."
        )
    for block in list_block_slices(grouping.block_sizes):
        effect_count = (block.stop - block.start) * level_count
        if effect_count + has_residual_variance > row_count:
            raise DataError(
                f"{list_column_term_labels(grouping)[block.start]} is not identifiable: it has "
                f"{effect_count:,} random effects, and the data has only {row_count:,} rows. "
                "Remove random slopes from the term."
            )


def check_column_rank(grouping: Grouping, r: Array) -> None:
    """Raise DataError if a column of `grouping` is zero, or is collinear with its block.

    `r`, of shape (q, q), is the R factor of the grouping's columns.
    """
    norms = compute_norms(r)
    for block in list_block_slices(grouping.block_sizes):
        residual_norms = np.abs(compute_r_factor(r[:, block].copy()).diagonal())
        is_dependent = residual_norms <= RANK_TOLERANCE * norms[block]
        if is_dependent.any():
            index = block.start + int(is_dependent.argmax())
            cause = "a linear combination of its earlier columns" if norms[index] else "zero"
            raise DataError(
                f"{list_column_term_labels(grouping)[index]} is not identifiable: its column "
                f"{grouping.column_names[index]} is {cause} in the rows used. Remove that effect "
                "from the term."
            )


def count_random_effects(grouping: Grouping) -> int:
    """Return the number of columns of Z that belong to `grouping`."""
    return grouping.level_count * sum(grouping.block_sizes)


def check_crossed_size(crossed_groupings: Sequence[Grouping]) -> None:
    """Raise DataError if the groupings in the dense Schur complement have too many effects."""
    effect_count = sum(map(count_random_effects, crossed_groupings))
    if effect_count > limits.MAX_CROSSED_EFFECTS:
        raise DataError(
            f"the crossed design is too large: besides the grouping with the most random effects, "
            f"{format_terms(crossed_groupings)} has {effect_count:,}, and the limit is "
            f"{limits.MAX_CROSSED_EFFECTS:,}. Remove random slopes, merge levels, or fit a subset "
            "of the levels."
        )
