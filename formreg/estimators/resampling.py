"""What a result declares about its sampling distribution, from which the bootstrap follows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from formreg.design.frame import ModelFrame, VariableValue
from formreg.estimators.response import ResponseModel
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array

type BootstrapMethod = Literal["case", "residual", "wild", "parametric"]
# Draws a response for the used rows, of the type that the model frame holds.
type ResponseSimulator = Callable[[np.random.Generator], VariableValue]

BOOTSTRAP_METHODS: tuple[BootstrapMethod, ...] = ("case", "residual", "wild", "parametric")


@dataclass(frozen=True)
class ResamplingRules:
    """The resampling methods that are valid for a result, and the dependence between its rows.

    Attributes
    ----------
    methods
        The valid methods, with the default first. "residual" and "wild" require a response that
        is the fitted value plus an error, and "parametric" uses `create_response_simulator`.
    groupings
        Groupings of the model frame within whose levels the rows are correlated. "case" and
        "wild" treat each level of the outermost one as a unit.
    has_frequency_weights
        Whether a row's weight is the number of independent observations that it represents.
    has_zero_mean_errors
        Whether the errors have mean zero, so that residuals are centered before resampling. It is
        False for an estimator of another location, such as a quantile.
    requires_all_levels
        Whether a sample fails if it lacks a level of a factor. It is False if a penalty determines
        that level's coefficient.
    has_optional_parameters
        Whether a sample may lack some of `get_other_parameters`, which are then NaN.
    """

    methods: tuple[BootstrapMethod, ...] = ("case",)
    groupings: tuple[Term, ...] = ()
    has_frequency_weights: bool = False
    has_zero_mean_errors: bool = True
    requires_all_levels: bool = True
    has_optional_parameters: bool = False


def _list_family_methods(response: ResponseModel) -> tuple[BootstrapMethod, ...]:
    """Return the valid methods for independent rows with the family and link of `response`."""
    if response.family.quasi:
        return ("case",)
    has_additive_errors = (response.family.name, response.link.name) == ("gaussian", "identity")
    return BOOTSTRAP_METHODS if has_additive_errors else ("case", "parametric")


def get_family_rules(response: ResponseModel, frame: ModelFrame) -> ResamplingRules:
    """Return the rules for the independent rows of `frame`, under `response`.

    Whole-number weights of a binary response are numbers of trials, and so frequencies.
    """
    has_frequency_weights = False
    if response.family.name == "binomial" and frame.weights is not None:
        observations, rows = response.get_observations(frame), frame.get_row_indexer()
        values = np.concatenate([observations.y[rows], frame.weights[rows]])
        has_frequency_weights = observations.trials is None and bool((values % 1 == 0).all())
    return ResamplingRules(_list_family_methods(response), (), has_frequency_weights)


class BatchRefitter(Protocol):
    """Refits one design to many samples at once.

    Both methods return coefficients of shape (sample_count, coefficient_count). A row of NaN
    leaves that sample to `Estimator.fit`.
    """

    def fit_counts(self, counts: Array) -> Array:
        """Fit the samples that repeat each unit `counts` times: shape (sample_count, units)."""

    def fit_responses(self, responses: Array | Sequence[VariableValue]) -> Array:
        """Fit each of `responses`, which has a numeric value for every used row."""
