"""Measures of how well predicted probabilities fit a binary response."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

from formreg.design.frame import ModelFrame
from formreg.errors import OptionError
from formreg.estimators.base import FitResult
from formreg.numerics.arrays import Array
from formreg.numerics.ties import merge_near_ties

# A table that is merged from the chunks of a stream keeps at most this many probabilities, so that
# its memory is bounded. Pooling neighbours changes the AUC by about the reciprocal of this.
_MAX_MERGED_ROW_COUNT = 2**21
# A row is classified as an event if its probability is above this.
_CLASSIFICATION_THRESHOLD = 0.5


class UndefinedMeasureError(OptionError, AttributeError):
    """Raised by a property, so that `hasattr` is False for a model that lacks the measure."""


@dataclass(frozen=True)
class OutcomeTable:
    """The weights of the events and non-events at each distinct predicted probability.

    Each array has shape (k,), and `probabilities` increase. A row with a proportion or with
    counts contributes to both weights.
    """

    probabilities: Array
    event_weights: Array
    non_event_weights: Array

    @classmethod
    def tabulate_rows(
        cls, probabilities: Array, event_weights: Array, non_event_weights: Array
    ) -> OutcomeTable:
        """Pool the rows whose `probabilities` are equal up to rounding. NaN rows are omitted."""
        order = probabilities.argsort()[: np.count_nonzero(~np.isnan(probabilities))]
        ascending = merge_near_ties(probabilities[order])
        starts = np.flatnonzero(np.diff(ascending, prepend=-np.inf))
        return cls(
            ascending[starts],
            np.add.reduceat(event_weights[order], starts),
            np.add.reduceat(non_event_weights[order], starts),
        )

    @classmethod
    def tabulate_frame(
        cls, result: FitResult, frame: ModelFrame, link_values: Array
    ) -> OutcomeTable:
        """Tabulate the used rows of `frame` by `link_values`, of shape (row_count,)."""
        observations, rows = result.get_observations(frame), frame.get_row_indexer()
        y = observations.y[rows]
        weights = 1.0 if observations.weights is None else observations.weights[rows]
        return cls.tabulate_rows(result.invert_link(link_values), weights * y, weights * (1 - y))

    def merge_table(self, other: OutcomeTable) -> OutcomeTable:
        """Return the table of these rows together with the rows of `other`."""
        merged = OutcomeTable.tabulate_rows(
            np.concatenate([self.probabilities, other.probabilities]),
            np.concatenate([self.event_weights, other.event_weights]),
            np.concatenate([self.non_event_weights, other.non_event_weights]),
        )
        row_count = len(merged.probabilities)
        if row_count <= _MAX_MERGED_ROW_COUNT:
            return merged
        stride = math.ceil(2 * row_count / _MAX_MERGED_ROW_COUNT)
        return merged._pool_rows(np.arange(0, row_count, stride))

    def pool_into_bins(self, bin_count: int) -> OutcomeTable:
        """Pool adjacent rows into at most `bin_count` bins of about equal weight."""
        cumulative_weights = np.cumsum(self.weights)
        midpoints = (cumulative_weights - self.weights / 2) / cumulative_weights[-1]
        return self._pool_rows(np.flatnonzero(np.diff(midpoints * bin_count // 1, prepend=-1)))

    def _pool_rows(self, starts: Array) -> OutcomeTable:
        """Pool the runs of rows that begin at `starts`, at their weighted mean probability."""
        events = np.add.reduceat(self.event_weights, starts)
        non_events = np.add.reduceat(self.non_event_weights, starts)
        expected_events = np.add.reduceat(self.probabilities * self.weights, starts)
        return OutcomeTable(expected_events / (events + non_events), events, non_events)

    @property
    def weights(self) -> Array:
        """The total weight at each probability."""
        return np.asarray(self.event_weights + self.non_event_weights)

    @property
    def has_both_outcomes(self) -> bool:
        """Whether there are events and non-events."""
        return bool(self.event_weights.any() and self.non_event_weights.any())

    def compute_roc_curve(self) -> tuple[Array, Array]:
        """Return the false and true positive rates, shape (k + 1,), as the threshold decreases."""
        false_positives = np.append(0.0, np.cumsum(self.non_event_weights[::-1]))
        true_positives = np.append(0.0, np.cumsum(self.event_weights[::-1]))
        return false_positives / false_positives[-1], true_positives / true_positives[-1]

    def compute_auc(self) -> float:
        """Return the area under the ROC curve, in which a tie counts 1/2; NaN for one outcome."""
        if not self.has_both_outcomes:
            return math.nan
        false_positive_rates, true_positive_rates = self.compute_roc_curve()
        return float(np.trapezoid(true_positive_rates, false_positive_rates))

    def compute_brier_score(self) -> float:
        """Return the weighted mean squared difference between outcome and probability."""
        total = self.event_weights @ np.square(1 - self.probabilities)
        total += self.non_event_weights @ np.square(self.probabilities)
        return float(total / self.weights.sum())

    def compute_error_rate(self) -> float:
        """Return the weighted proportion of misclassified outcomes."""
        is_positive = self.probabilities > _CLASSIFICATION_THRESHOLD
        errors = np.where(is_positive, self.non_event_weights, self.event_weights)
        return float(errors.sum() / self.weights.sum())

    def compute_pseudo_r2(self) -> float:
        """Return McFadden's R², against one common probability; NaN for one outcome."""
        if not self.has_both_outcomes:
            return math.nan
        totals = np.array([self.event_weights.sum(), self.non_event_weights.sum()])
        log_likelihood = scipy.special.xlogy(self.event_weights, self.probabilities).sum()
        log_likelihood += scipy.special.xlog1py(self.non_event_weights, -self.probabilities).sum()
        return float(1 - log_likelihood / (totals @ np.log(totals / totals.sum())))


def has_binary_response(result: FitResult) -> bool:
    """Return whether `result` has the binomial or the quasibinomial family."""
    return result.response.family.base_name == "binomial"


def tabulate_outcomes(result: FitResult, operation: str) -> OutcomeTable:
    """Tabulate the training rows by fitted probability, or raise an error naming `operation`."""
    if not has_binary_response(result):
        raise UndefinedMeasureError(
            f"{operation} is not defined for this model from {result.estimator_name}, whose family "
            f"is {result.response.family.name}. It requires family='binomial'."
        )
    tabulate_frame = partial(_tabulate_fitted_values, result.without_sample)
    return result.require_sample(operation).map_reduce(tabulate_frame, OutcomeTable.merge_table)


def compute_pseudo_r2(result: FitResult) -> float:
    """Return McFadden's R² of `result`, which must not have random effects."""
    if result.prediction_random_design is not None:
        raise UndefinedMeasureError(
            f"pseudo_r2 is not defined for a model from {result.estimator_name}, whose likelihood "
            "is not that of its fitted values. Compare models by aic or anova()."
        )
    return tabulate_outcomes(result, "pseudo_r2").compute_pseudo_r2()


def _tabulate_fitted_values(result: FitResult, frame: ModelFrame) -> OutcomeTable:
    """Tabulate the used rows of the training `frame` by the predictions of `result`."""
    return OutcomeTable.tabulate_frame(result, frame, result.predict_link(frame))
