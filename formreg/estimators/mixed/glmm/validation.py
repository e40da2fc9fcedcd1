"""Errors for options that a GLMM does not support, and for data without a maximum likelihood."""

import math
from collections.abc import Sequence

import numpy as np

from formreg.design.random_effects import RandomDesign
from formreg.design.spec import DesignSpec
from formreg.errors import (
    FitError,
    OptionError,
    check_choice,
    check_count,
    emit_warning,
    format_list,
)
from formreg.estimators.mixed.glmm.random_part import RandomPart
from formreg.estimators.mixed.glmm.row_likelihood import (
    BinomialLikelihood,
    RowLikelihood,
    RowValues,
)
from formreg.estimators.mixed.identifiability import format_terms
from formreg.estimators.response import ResponseModel

# A normal random effect can take any value, so the link must map the whole line to valid means.
_LINKS_BY_FAMILY = {
    "binomial": ("logit", "probit", "cloglog", "cauchit"),
    "poisson": ("log",),
    "negative_binomial": ("log",),
}
# As in lme4. The Gauss-Hermite weights underflow with a few hundred points.
_MAX_QUADRATURE_POINTS = 100


def check_glmm_options(
    response: ResponseModel, random_design: RandomDesign, quadrature_points: int
) -> None:
    """Raise OptionError unless the family, the link and `quadrature_points` are supported."""
    family = response.family.name
    check_choice("family, for glmer,", family, _LINKS_BY_FAMILY)
    links = _LINKS_BY_FAMILY[family]
    check_choice(f"link, for glmer with family={family!r},", response.link.name, links)
    check_count("quadrature_points", quadrature_points, 1)
    if quadrature_points > _MAX_QUADRATURE_POINTS:
        raise OptionError(
            f"quadrature_points must be at most {_MAX_QUADRATURE_POINTS}, not {quadrature_points}."
        )
    column_count = sum(sum(grouping.block_sizes) for grouping in random_design.groupings)
    if quadrature_points > 1 and column_count > 1:
        raise OptionError(
            f"quadrature_points={quadrature_points} requires a single random term with one column, "
            f"but {format_terms(random_design.groupings)} has {column_count} columns. Use "
            "quadrature_points=1, the Laplace approximation."
        )


def check_response_variation(
    spec: DesignSpec, likelihood: RowLikelihood, random_part: RandomPart
) -> None:
    """Raise FitError if the response is constant, or binary and constant within a grouping."""
    y, structure = likelihood.y, random_part.structure
    assert spec.formula.response is not None
    label = spec.formula.response.label
    if y.min() == y.max():
        raise FitError(
            f"the response {label} is constant ({y[0]:g} in every row), so glmer cannot estimate "
            "a variance. Check the response and any subset."
        )
    if not isinstance(likelihood, BinomialLikelihood):
        return
    unit_sums = structure.unit_rows.sum_values(y)
    for grouping, codes in zip(random_part.groupings, structure.unit_codes, strict=True):
        if not any(term_spec.constant_column_count for term_spec in grouping.term_specs):
            continue
        sums = np.bincount(codes, unit_sums)
        if ((sums == 0) | (sums == np.bincount(codes, structure.unit_rows.lengths))).all():
            raise FitError(
                f"the variance of {format_terms([grouping])} has no finite estimate: within each "
                f"level of {grouping.label}, {label} has only events or only non-events. Remove "
                "the term, or fit glm() to one row for each level."
            )


def check_separation(separated_terms: Sequence[str]) -> None:
    """Raise FitError if there are `separated_terms`, which separate at any random effects too."""
    if separated_terms:
        raise FitError(
            f"separation by {format_list(separated_terms)}: some outcomes are predicted perfectly, "
            "so the likelihood has no maximum. Remove the term, or merge its levels."
        )


def warn_perfect_prediction(likelihood: RowLikelihood, rows: RowValues) -> None:
    """Warn if the fitted `rows` give each outcome of a binary response a probability above 1/2.

    The exact likelihood then has a positive limit at infinity, which may be its supremum, whereas
    its approximations have a finite maximum.
    """
    y = likelihood.y
    if not isinstance(likelihood, BinomialLikelihood) or ((y > 0) & (y < 1)).any():
        return
    if (rows.compute_losses() < likelihood.apply_weights(np.full(len(y), math.log(2)))).all():
        emit_warning(
            "separation within groups: the fixed and random effects together classify every "
            "outcome correctly, so the estimates and standard errors may be artefacts of the "
            "approximate likelihood. Remove a fixed term or a random slope."
        )
