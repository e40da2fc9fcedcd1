"""The rows of a reference grid as linear functions of the coefficients, for any outcomes.

A probability is replaced by its tangent at the estimates, as in the delta method, so that all
tables can treat it as a linear function with an offset.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.values import format_level
from formreg.errors import check_choice
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsCategories, SupportsWald
from formreg.numerics.arrays import Array
from formreg.postestimation.back_transforms import BackTransform, EstimateScale, get_back_transforms
from formreg.postestimation.marginal.grid import ReferenceGrid
from formreg.postestimation.marginal.grid_tables import Cell, build_index, format_scale_notes
from formreg.postestimation.outcome_predictions import get_link_weights


class OutcomeRows:
    """The rows that `fit` has for each cell of a grid on `scale`, with the outcome slowest.

    Attributes
    ----------
    outcomes : sequence or None
        The outcomes, or None if there is one row for each cell.
    transforms : list of BackTransform
        The transforms that take the linear functions to `scale`.
    """

    def __init__(self, fit: SupportsWald, scale: EstimateScale) -> None:
        check_choice("scale", scale, ("link", "response"))
        self._fit = fit
        self._categorical = categorical = get_capability(fit, SupportsCategories)
        self.has_probabilities = categorical is not None and scale == "response"
        self.transforms: list[BackTransform] = []
        self.outcomes: Sequence[object] | None = None
        if categorical is None:
            self.transforms = get_back_transforms(fit, scale)
        elif self.has_probabilities:
            self.outcomes = categorical.outcomes
        elif not categorical.shares_slopes:
            self.outcomes = categorical.equation_labels

    def compute_rows(self, grid: ReferenceGrid, axes: Sequence[str]) -> tuple[Array, Array]:
        """Return the linear functions and their offsets, for each outcome and cell of `axes`."""
        categorical = self._categorical
        if categorical is None or not self.has_probabilities:
            return self.expand_link_rows(*grid.compute_design_rows(axes))
        outcome_count = len(categorical.outcomes)
        width = 1 + categorical.equation_count * categorical.spec.column_count
        averages = grid.average_function(
            partial(_linearize_probabilities, categorical), axes, outcome_count * width
        )
        rows = np.concatenate(averages.reshape(-1, outcome_count, width).transpose(1, 0, 2))
        gradients = rows[:, 1:]
        return gradients, rows[:, 0] - categorical.estimate_contrasts(gradients).values

    def expand_link_rows(self, design: Array, offset: Array) -> tuple[Array, Array]:
        """Return the linear functions on the link scale for `design`, and their offsets."""
        if self._categorical is None:
            return design, offset
        weights = get_link_weights(self._categorical)
        return np.kron(weights, design), np.tile(offset, len(weights))

    def build_index(self, cells: list[Cell], names: list[str]) -> "pd.Index[Any]":
        """Build the index of the rows for `cells`, whose parts have the `names`."""
        if self.outcomes is None:
            return build_index(cells, names)
        rows = [(outcome, *cell) for outcome, cell in product(self.outcomes, cells)]
        return build_index(rows, ["outcome", *names])

    def format_scale_notes(self) -> list[str]:
        """Return a note that names the scale of the estimates, unless the link is the identity."""
        categorical = self._categorical
        if categorical is None:
            return format_scale_notes(
                self._fit, self.transforms[0].link if self.transforms else None
            )
        if self.has_probabilities:
            return [
                "Estimates are probabilities, averaged on that scale, with standard errors by the "
                "delta method."
            ]
        if categorical.shares_slopes:
            link_name = categorical.response.link.name
            scale = f"on the latent ({link_name}) scale, measured from the mean threshold"
        else:
            scale = f"log odds against the outcome {format_level(categorical.outcomes[0])}"
        return [f"Estimates are {scale}, not probabilities."]


def _linearize_probabilities(fit: SupportsCategories, design: Array, offset: Array) -> Array:
    """Return each outcome's probability and its stacked gradient: shape (rows, K * (1 + k * p))."""
    shifted_design = fit.solution.shift_linear_functions(design)[0]
    link_values = fit.equation_coefficients @ shifted_design.T + offset
    gradients = np.einsum("men,np->nmep", fit.compute_mean_jacobian(link_values), design)
    probabilities = fit.invert_link(link_values).T[..., None]
    rows = np.concatenate([probabilities, gradients.reshape(*gradients.shape[:2], -1)], axis=2)
    return rows.reshape(len(design), -1)
