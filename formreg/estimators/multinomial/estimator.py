"""The options, the result and the saved form of `multinom`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError
from formreg.estimators.base import BaseFields, Estimator
from formreg.estimators.categorical.levels import learn_response_levels
from formreg.estimators.categorical.result import (
    CategoricalFitRecord,
    CategoricalResult,
    deserialize_fields,
    solve_problem,
)
from formreg.estimators.protocols.outcomes import LevelValue
from formreg.estimators.response import ResponseModel
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import Family
from formreg.numerics.families.links import LINKS
from formreg.serialization import schema
lazy from formreg.estimators.categorical.passes import WhitenedDesign
lazy from formreg.estimators.categorical.problem import CategoricalProblem
lazy from formreg.estimators.multinomial.likelihood import MultinomialLikelihood


class MultinomialFamily(Family):
    """The name and the fixed dispersion of the multinomial distribution."""

    base_name = "multinomial"
    link_names = ("logit",)
    is_discrete = True


_RESPONSE_MODEL = ResponseModel(MultinomialFamily(), LINKS["logit"])


class MultinomialResult(CategoricalResult):
    """A multinomial logit model. Each equation is the log odds of a level against the first."""

    estimator_name = "multinom"

    @property
    def likelihood(self) -> MultinomialLikelihood:
        """The likelihood that the fit maximizes."""
        return MultinomialLikelihood(len(self.outcomes))

    @property
    def equation_labels(self) -> Sequence[LevelValue]:
        """The levels other than the baseline."""
        return self.outcomes[1:]

    def describe_model(self) -> str:
        """Return the summary's line that names the baseline."""
        return f"Multinomial logit: log odds against the level {self.levels.labels[0]!r}"

    def build_problem(self, spec: DesignSpec, sample: Sample) -> CategoricalProblem:
        """Return the multinomial problem for `spec` on `sample`."""
        return _build_problem(spec, sample)

    def arrange_by_equation(self, shifted: Array) -> Array:
        """Convert `shifted`, of shape (k * p, ...), to shape (k, p, ...)."""
        return shifted.reshape(self.equation_count, self.spec.column_count, *shifted.shape[1:])

    def invert_link(self, link_values: Array) -> Array:
        """Return the probabilities, shape (K, n), for the log odds `link_values`."""
        odds = np.concatenate([np.zeros_like(link_values[:1]), link_values])
        odds -= odds.max(axis=0)
        np.exp(odds, out=odds)
        odds /= odds.sum(axis=0)
        return odds

    def compute_mean_jacobian(self, link_values: Array) -> Array:
        """Return the derivatives of the probabilities in the log odds, shape (K, k, n)."""
        probabilities = self.invert_link(link_values)
        identity = np.eye(len(probabilities))[:, 1:, None]
        return np.asarray(probabilities[:, None] * (identity - probabilities[1:]))


@dataclass(frozen=True, eq=False, kw_only=True)
class MultinomialEstimator(Estimator[MultinomialResult]):
    """Multinomial logistic regression, by maximum likelihood."""

    name = "multinom"
    options_record = schema.Options
    result_record = CategoricalFitRecord

    def fit(self, spec: DesignSpec, sample: Sample) -> MultinomialResult:
        """Maximize the likelihood of `spec` on `sample`."""
        fields = solve_problem(_build_problem(spec, sample), self.name)
        return MultinomialResult(**fields, response=_RESPONSE_MODEL)

    def deserialize_result(
        self, record: CategoricalFitRecord, base_fields: BaseFields
    ) -> MultinomialResult:
        """Return the result that was saved as `record`."""
        fields = deserialize_fields(record, base_fields)
        return MultinomialResult(**fields, response=_RESPONSE_MODEL)


def _build_problem(spec: DesignSpec, sample: Sample) -> CategoricalProblem:
    """Validate the response and the offsets, and return the problem for `spec` on `sample`."""
    levels = learn_response_levels(sample, "multinom", requires_order=False)
    level_count, offsets = len(levels.values), spec.formula.rhs.offsets
    if offsets and level_count > 2:
        message = (
            f"an offset in multinom requires a response with 2 levels, not {level_count}, because "
            "it would depend on the choice of baseline. Remove it, or make it a term."
        )
        raise FormulaError(offsets[0].format_error(message))
    design = WhitenedDesign.factorize_sample(spec, sample, levels)
    return CategoricalProblem(MultinomialLikelihood(level_count), design, sample)
