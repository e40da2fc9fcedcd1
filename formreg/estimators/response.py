"""The response model: a family, a link, and the coding of the response variable."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from operator import add
from typing import Any, Literal

import numpy as np

from formreg.data.text.validation import diagnose_text_values
from formreg.data.values import Factor, MatrixColumn
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.errors import DataError, OptionError, check_choice, emit_warning, format_list
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import (
    FAMILIES,
    Binomial,
    Family,
    LikelihoodTotals,
    NegativeBinomial,
)
from formreg.numerics.families.likelihood import Likelihood
from formreg.numerics.families.links import LINKS
from formreg.serialization import schema
from formreg.tables.number_format import format_number
lazy from formreg.serialization.values import encode_value

type FamilyName = Literal[
    "gaussian",
    "binomial",
    "poisson",
    "gamma",
    "inverse_gaussian",
    "quasibinomial",
    "quasipoisson",
    "negative_binomial",
]
type LinkName = Literal[
    "identity", "log", "logit", "probit", "cloglog", "cauchit", "inverse", "sqrt", "1/mu^2"
]

RESIDUAL_KINDS = ("deviance", "pearson", "response", "working")
_FAMILY_BY_R_NAME = {"Gamma": "gamma", "inverse.gaussian": "inverse_gaussian"}
# With these links, an exponentiated coefficient is a rate, odds or hazard ratio.
_RATIO_LINKS = ("log", "logit", "cloglog")
# A count within this distance of an integer is accepted, since proportions are often rounded.
_INTEGER_TOLERANCE = 1e-3
# An error message takes its example values from at most this many rows.
_MAX_EXAMPLE_ROWS = 100


@dataclass(frozen=True)
class Observations:
    """The numeric response and prior weights of every row of a chunk, including unused rows.

    For a two-column binomial response, `y` is the proportion of successes, and `weights` are
    multiplied by `trials`.
    """

    y: Array
    weights: Array | None
    trials: Array | None = None


@dataclass(frozen=True)
class ResponseModel(Likelihood):
    """A family and link, with the methods that read and validate a response for them.

    `event` is the level of a two-level binomial response that is coded as 1. `has_family` is False
    for an estimator that takes no `family`, whose results are reported as sums of squares.
    """

    event: str | None = None
    has_family: bool = True

    @classmethod
    def from_names(cls, family: str, link: str | None, theta: float | None = None) -> ResponseModel:
        """Validate the user's `family`, `link` and `theta`, and return their response model.

        `link=None` selects the family's default link. With `theta=None`, theta is estimated.
        """
        if isinstance(family, str):
            family = _FAMILY_BY_R_NAME.get(family, family)
            if family in ("multinomial", "ordinal"):
                raise OptionError(
                    f"family={family!r} is not a GLM family. Use multinom for a response with "
                    "unordered levels, or polr for ordered levels."
                )
        check_choice("family", family, FAMILIES)
        distribution = FAMILIES[family]
        link = distribution.link_names[0] if link is None else link
        check_choice(f"link, for the {family} family,", link, distribution.link_names)
        if theta is None:
            return cls(distribution, LINKS[link])
        if not isinstance(distribution, NegativeBinomial):
            raise OptionError(
                f"theta={theta!r} requires family='negative_binomial', not {family!r}. Change "
                "family or omit theta."
            )
        if not _is_positive_number(theta):
            raise OptionError(
                f"theta must be a positive finite number, not {theta!r}. Omit it to estimate theta."
            )
        return cls(NegativeBinomial(theta=float(theta), is_theta_fixed=True), LINKS[link])

    @property
    def theta(self) -> float | None:
        """The negative binomial theta, or None for another family."""
        return self.family.theta if isinstance(self.family, NegativeBinomial) else None

    @property
    def fixed_theta(self) -> float | None:
        """The negative binomial theta that the user specified, or None."""
        if isinstance(self.family, NegativeBinomial) and self.family.is_theta_fixed:
            return self.family.theta
        return None

    @property
    def estimates_theta(self) -> bool:
        """Whether the family is negative binomial, with a theta that the user did not specify."""
        return self.theta is not None and self.fixed_theta is None

    def get_estimated_shape(self) -> dict[str, float]:
        """Return theta by name, if it is estimated."""
        return {"theta": self.theta} if self.theta is not None and self.estimates_theta else {}

    def format_theta_lines(self) -> list[str]:
        """Return the summary's line for a negative binomial theta, if there is one."""
        if self.theta is None:
            return []
        return [f"Theta: {format_number(self.theta)}{'' if self.estimates_theta else ' (fixed)'}"]

    def list_theta_problems(self) -> list[str]:
        """Return a message if theta is infinite."""
        if self.theta != math.inf:
            return []
        return ["theta is infinite: the counts are not overdispersed, so this is the Poisson fit."]

    @property
    def name(self) -> str:
        """The family and link for messages, such as "poisson (log link)"."""
        return f"{self.family.name} ({self.link.name} link)"

    def replace_theta(self, theta: float) -> ResponseModel:
        """Return this model with a negative binomial family at `theta`."""
        family = NegativeBinomial(theta=theta, is_theta_fixed=self.fixed_theta is not None)
        return replace(self, family=family)

    def require_ratio_link(self) -> None:
        """Raise OptionError unless exponentiated coefficients are ratios under the link."""
        if self.link.name not in _RATIO_LINKS:
            raise OptionError(
                f"exponentiate=True requires one of the links {format_list(_RATIO_LINKS)}: with "
                f"the {self.link.name} link, exponentiated estimates are not ratios. Omit "
                "exponentiate."
            )

    def resolve_event_level(self, sample: Sample) -> ResponseModel:
        """Return this model with `event` set, if `sample` has a categorical binomial response.

        The event is the second level. Raise DataError if there are not two levels.
        """
        response = sample.frame_spec.response
        assert response is not None
        summary = sample.summarize_variables()[response.key]
        if not (isinstance(self.family, Binomial) and isinstance(summary, ObservedLevels)):
            return self
        levels = summary.order_labels(response.label)
        if levels in (("False",), ("True",)):
            return ResponseModel(self.family, self.link, "True")
        if len(levels) == 2:
            return ResponseModel(self.family, self.link, levels[1])
        if summary.is_text and (cause := diagnose_text_values(levels)):
            remedy = f"It {cause}."
        else:
            remedy = f"Specify the event, as in I({response.label} == {levels[-1]!r})."
            if len(levels) > 2:
                remedy += " To model every level, use multinom or polr."
        message = (
            f"a binomial response must have two levels, but {response.label} has "
            f"{len(levels):,}: {format_list(levels)}. {remedy}"
        )
        raise DataError(response.format_error(message))

    def get_observations(self, frame: ModelFrame) -> Observations:
        """Return the validated response and weights of `frame`, which caches them."""
        key = (self.family.base_name, self.event)
        if key not in frame.cache:
            frame.cache[key] = self._read_observations(frame)
        observations: Observations = frame.cache[key]
        return observations

    def _read_observations(self, frame: ModelFrame) -> Observations:
        """Convert the response of `frame` to numbers. Raise DataError if one is out of range."""
        if isinstance(self.family, Binomial):
            return self._read_binomial_observations(frame)
        y = frame.response.astype(np.float64, copy=False)
        if self.family.mean_bounds[0] == 0:
            if self.family.is_discrete:
                self._check_range(frame, y, y < 0, "values of 0 or more")
            else:
                self._check_range(frame, y, y <= 0, "values above 0")
        return Observations(y, frame.weights)

    def _read_binomial_observations(self, frame: ModelFrame) -> Observations:
        """Convert a factor, two columns of counts, or proportions to a response in [0, 1]."""
        assert frame.frame_spec.response is not None
        response = frame.values[frame.frame_spec.response.key]
        if isinstance(response, Factor) and self.event:
            indicators = [float(label == self.event) for label in response.labels]
            return Observations(response.map_levels(indicators, np.nan), frame.weights)
        if isinstance(response, MatrixColumn) and len(response.columns) == 2:
            min_counts = response.columns.min(axis=0)
            self._check_range(frame, min_counts, min_counts < 0, "counts of 0 or more")
            trials = response.columns.sum(axis=0)
            with np.errstate(invalid="ignore"):
                y = response.columns[0] / trials
            weights = trials if frame.weights is None else trials * frame.weights
            return Observations(y, weights, trials)
        y = frame.response.astype(np.float64, copy=False)
        expected = (
            "values from 0 to 1 (for counts write cbind(successes, failures); for two codes, C(y))"
        )
        self._check_range(frame, y, (y < 0) | (y > 1), expected)
        return Observations(y, frame.weights)

    def _check_range(
        self, frame: ModelFrame, values: Array, is_invalid: Array, expected: str
    ) -> None:
        """Raise DataError if `is_invalid` is True in a used row, showing its `values`."""
        response, is_invalid = frame.frame_spec.response, is_invalid[frame.get_row_indexer()]
        if response and np.count_nonzero(is_invalid):
            rows = frame.used_indices[is_invalid]
            examples = dict.fromkeys(f"{value:g}" for value in values[rows[:_MAX_EXAMPLE_ROWS]])
            example_text = format_list(examples).replace("'", "")
            message = (
                f"the {self.family.name} family requires a response with {expected}, but "
                f"{response.label} is {example_text} in {frame.describe_rows(rows)}."
            )
            raise DataError(response.format_error(message))

    def _select_used_rows(self, frame: ModelFrame) -> tuple[Array, Array, Array]:
        """Return the response, prior weights and trial counts of the used rows of `frame`.

        The trial counts are the weights, unless the response has two columns.
        """
        observations, rows = self.get_observations(frame), frame.get_row_indexer()
        if observations.weights is None:
            weights = np.ones(frame.row_count)
        else:
            weights = observations.weights[rows]
        trials = weights if observations.trials is None else observations.trials[rows]
        return observations.y[rows], weights, trials

    def compute_totals(self, sample: Sample) -> LikelihoodTotals:
        """Return the sums over `sample` that convert a deviance to a log-likelihood."""

        def sum_frame(frame: ModelFrame) -> Array:
            y, weights, trials = self._select_used_rows(frame)
            constant = self.family.compute_log_likelihood_constant(y, weights, trials)
            return np.array([weights.sum(), np.log(weights).sum(), constant])

        sums = sample.map_reduce(sum_frame, add).tolist()
        return LikelihoodTotals(sample.metadata.row_counts.used_count, *sums)

    def compute_mean_response(self, sample: Sample) -> float:
        """Return the mean of the response in `sample`, under the prior weights."""

        def sum_frame(frame: ModelFrame) -> Array:
            y, weights, _ = self._select_used_rows(frame)
            return np.array([weights @ y, weights.sum()])

        weighted_sum, total_weight = sample.map_reduce(sum_frame, add)
        return float(weighted_sum / total_weight)

    def find_non_integer_count(self, frame: ModelFrame) -> float | None:
        """Return the first non-integer count in `frame`, if the family requires integer counts."""
        if self.family.estimates_dispersion or self.event:
            return None
        counts = self.get_observations(frame).y[frame.get_row_indexer()]
        if not np.count_nonzero(counts != np.rint(counts)):
            return None
        if isinstance(self.family, Binomial):
            counts = counts * self._select_used_rows(frame)[2]
        non_integers = counts[np.abs(counts - np.rint(counts)) > _INTEGER_TOLERANCE]
        return float(non_integers[0]) if non_integers.size else None

    def warn_non_integer_count(self, count: float) -> None:
        """Warn that the response contains `count`, although the family requires integers."""
        if isinstance(self.family, Binomial):
            remedy = "For proportions, pass the numbers of trials as weights=, or use "
            remedy += "family='quasibinomial'."
        else:
            remedy = "Use family='quasipoisson', or model integer counts with an offset."
        emit_warning(
            f"family={self.family.name!r} requires integer counts, but the response has a count "
            f"of {count:g}. {remedy}"
        )


def _is_positive_number(value: object) -> bool:
    """Return whether `value` is a finite real number above 0, and not a boolean."""
    return not isinstance(value, bool) and isinstance(value, Real) and 0 < float(value) < math.inf


GAUSSIAN_RESPONSE = ResponseModel(Family(), LINKS["identity"], has_family=False)


def reset_family_options(changes: Mapping[str, Any], link: str | None) -> dict[str, Any]:
    """Return `changes`, with a reset of any `link` or theta that a new family rejects."""
    resets: dict[str, None] = {}
    if "family" in changes:
        if link not in ResponseModel.from_names(changes["family"], None).family.link_names:
            resets["link"] = None
        if changes["family"] != "negative_binomial":
            resets["theta"] = None
    return {**resets, **changes}


def serialize_response(response: ResponseModel) -> schema.GlmResponse | None:
    """Return the record of `response`, or None if it has no family."""
    if not response.has_family:
        return None
    return schema.GlmResponse(
        family=response.family.name,
        link=response.link.name,
        event=response.event,
        theta=encode_value(response.theta),
        boundary_margin=response.boundary_margin,
    )


def deserialize_response(
    record: schema.GlmResponse | None, fixed_theta: float | None
) -> ResponseModel:
    """Return the response model in `record`. `fixed_theta` is the fit's `theta` option."""
    if record is None:
        return GAUSSIAN_RESPONSE
    response = ResponseModel.from_names(record.family, record.link, fixed_theta)
    response = replace(response, event=record.event, boundary_margin=record.boundary_margin)
    return response if record.theta is None else response.replace_theta(float(record.theta))
