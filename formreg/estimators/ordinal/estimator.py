"""The options, the result and the saved form of `polr`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError, check_choice
from formreg.estimators.base import BaseFields, Estimator
from formreg.estimators.categorical.levels import learn_response_levels
from formreg.estimators.categorical.result import (
    CategoricalFitRecord,
    CategoricalResult,
    deserialize_fields,
    solve_problem,
)
from formreg.estimators.ordinal.intervals import (
    INTERVAL_FUNCTIONS,
    OrdinalLinkName,
    bound_thresholds,
)
from formreg.estimators.protocols.common_slopes import SlopeTest, SupportsCommonSlopes
from formreg.estimators.response import ResponseModel
from formreg.estimators.submodels import ColumnIndices
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import Family
from formreg.numerics.families.links import LINKS
from formreg.serialization import schema
lazy from formreg.estimators.categorical.passes import WhitenedDesign
lazy from formreg.estimators.categorical.problem import CategoricalProblem
lazy from formreg.estimators.ordinal.likelihood import CumulativeLikelihood
lazy from formreg.estimators.ordinal.proportional_odds import ProportionalOddsTester
lazy from formreg.numerics.families.binomial_log_space import compute_log_probabilities


class OrdinalOptionsRecord(schema.Options, kw_only=True):
    """The saved options of `polr`."""

    link: OrdinalLinkName


class OrdinalFamily(Family):
    """The name and the fixed dispersion of a cumulative link model."""

    base_name = "ordinal"
    link_names = tuple(INTERVAL_FUNCTIONS)
    is_discrete = True


class OrdinalResult(CategoricalResult, SupportsCommonSlopes):
    """A cumulative link model. Equation j is the linear predictor minus threshold j."""

    estimator_name = "polr"

    @property
    def likelihood(self) -> CumulativeLikelihood:
        """The likelihood that the fit maximizes."""
        return CumulativeLikelihood(len(self.outcomes), self.response.link.name)

    @cached_property
    def equation_labels(self) -> list[str]:
        """The two levels on the sides of each threshold, such as "low|high"."""
        return ["|".join(pair) for pair in pairwise(self.levels.labels)]

    def describe_model(self) -> str:
        """Return the summary's line that names the link."""
        name = self.response.link.name
        return f"Cumulative link model: {name} P(y <= level) = threshold - linear predictor"

    def build_problem(self, spec: DesignSpec, sample: Sample) -> CategoricalProblem:
        """Return the problem with the same link for `spec` on `sample`."""
        return _build_problem(spec, sample, self.response.link.name)

    def test_common_slopes(self, column_sets: Sequence[ColumnIndices]) -> list[SlopeTest]:
        """Return the likelihood-ratio test of separate slopes for each of `column_sets`."""
        tester = ProportionalOddsTester(*self.create_problem("check()"), self.response.link.name)
        return list(map(tester.test_columns, column_sets))

    def arrange_by_equation(self, shifted: Array) -> Array:
        """Convert `shifted`, with rows for p coefficients and k thresholds, to (k, p, ...)."""
        column_count = self.spec.column_count
        equations = np.repeat(shifted[None, :column_count], self.equation_count, axis=0)
        equations[:, 0] -= shifted[column_count:]
        return equations

    @np.errstate(all="ignore")
    def invert_link(self, link_values: Array) -> Array:
        """Return the probabilities, shape (K, n), for `link_values` of shape (k, n)."""
        bounds = bound_thresholds(-link_values)
        compute_terms = INTERVAL_FUNCTIONS[self.response.link.name]
        terms = compute_terms(bounds[1:], bounds[:-1], np.diff(bounds, axis=0))
        return np.asarray(np.exp(terms.log_probability))

    @np.errstate(all="ignore")
    def compute_mean_jacobian(self, link_values: Array) -> Array:
        """Return the derivatives of the probabilities in `link_values`, shape (K, k, n)."""
        densities = np.exp(compute_log_probabilities(self.response.link.name, -link_values)[2])
        signs = np.diff(np.eye(len(self.outcomes)), axis=0).T
        return np.asarray(signs[:, :, None] * densities)


@dataclass(frozen=True, eq=False, kw_only=True)
class OrdinalEstimator(Estimator[OrdinalResult]):
    """A cumulative link model, by maximum likelihood."""

    name = "polr"
    options_record = OrdinalOptionsRecord
    result_record = CategoricalFitRecord

    link: OrdinalLinkName = field(
        default="logit", metadata={"help": "For polr, logit, probit or cloglog."}
    )

    @property
    def _response_model(self) -> ResponseModel:
        """The family and the link."""
        return ResponseModel(OrdinalFamily(), LINKS[self.link])

    def fit(self, spec: DesignSpec, sample: Sample) -> OrdinalResult:
        """Maximize the likelihood of `spec` on `sample`."""
        check_choice("link", self.link, INTERVAL_FUNCTIONS)
        fields = solve_problem(_build_problem(spec, sample, self.link), self.name)
        return OrdinalResult(**fields, response=self._response_model)

    def deserialize_result(
        self, record: CategoricalFitRecord, base_fields: BaseFields
    ) -> OrdinalResult:
        """Return the result that was saved as `record`."""
        fields = deserialize_fields(record, base_fields)
        return OrdinalResult(**fields, response=self._response_model)


def _build_problem(spec: DesignSpec, sample: Sample, link_name: str) -> CategoricalProblem:
    """Validate the formula and the response, and return the problem for `spec` on `sample`."""
    if not spec.formula.rhs.intercept:
        raise FormulaError(
            f"polr requires an intercept, which its thresholds replace, but '{spec.formula}' has "
            "none. Remove - 1 or + 0 from the formula."
        )
    levels = learn_response_levels(sample, "polr", requires_order=True)
    design = WhitenedDesign.factorize_sample(spec, sample, levels)
    return CategoricalProblem(CumulativeLikelihood(len(levels.values), link_name), design, sample)
