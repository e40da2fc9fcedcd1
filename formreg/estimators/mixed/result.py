"""The results of linear and generalised linear mixed models."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Self

import numpy as np

from formreg.design.frame import ModelFrame, VariableValue
from formreg.design.random_effects import Grouping, RandomDesign
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError, emit_warning, format_count, format_list
from formreg.estimators.base import FitResult
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.mixed.lmm.records import serialize_covariance
from formreg.estimators.mixed.records import VARIANCE_COMPONENT_NAMES, serialize_grouping_estimates
from formreg.estimators.mixed.solution import GroupingEstimates, MixedSolution
from formreg.estimators.protocols import SupportsRandomEffects
from formreg.estimators.r_factors import serialize_solution
from formreg.estimators.refit_submodels import RefitSubmodelEvaluator
from formreg.estimators.response import serialize_response
from formreg.estimators.submodels import SubmodelEvaluator
from formreg.formula.right_hand_side import RandomTerm
from formreg.numerics.arrays import Array
from formreg.tables.table import Table
lazy from formreg.design.expressions.streaming_statistics import Moments
lazy from formreg.design.records import serialize_random_design
lazy from formreg.estimators.mixed.summary import build_random_effects_table
lazy from formreg.estimators.resampling import ResamplingRules, ResponseSimulator
lazy from formreg.estimators.simulation import FamilySampler, compute_covariance_root
lazy from formreg.serialization.values import encode_value


@dataclass(frozen=True, eq=False)
class MixedResult(SupportsRandomEffects):
    """What linear and generalised linear mixed models share.

    Unless `predicts_random_effects`, predictions are for a group whose effects are zero.
    """

    estimates: MixedSolution
    predicts_random_effects: bool = field(default=True, kw_only=True)
    # Statistics that cost a pass over the rows. Unlike cached properties, they survive `replace`.
    statistics_cache: dict[str, float] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def refit_submodel(self, spec: DesignSpec, sample: Sample) -> MixedResult:
        """Fit `spec` by maximum likelihood, omitting whatever only standard errors need."""

    @abstractmethod
    def evaluate_fixed_model(self) -> tuple[int, float]:
        """Return what `evaluate_random_terms` does, for the model without random terms."""

    @abstractmethod
    def compute_residual_variance(self) -> float:
        """Return the variance of an observation given its random effects, on the link scale."""

    @property
    def log_likelihood(self) -> float:
        """The maximized log-likelihood, or restricted log-likelihood."""
        return self.estimates.log_likelihood

    @property
    def scale(self) -> float:
        """The residual standard deviation; 1 for a GLMM."""
        return self.estimates.sigma

    @property
    def classical_covariance(self) -> Covariance:
        """The covariance of the fixed effects."""
        return self.estimates.covariance

    @property
    def extra_parameter_count(self) -> int:
        """The number of variances and correlations, plus any dispersion or shape parameter."""
        block_sizes = (size for group in self.random_design.groupings for size in group.block_sizes)
        return super().extra_parameter_count + sum(size * (size + 1) // 2 for size in block_sizes)

    def iter_groupings(self) -> Iterator[tuple[Grouping, GroupingEstimates]]:
        """Yield each grouping with its estimates."""
        return zip(self.random_design.groupings, self.estimates.grouping_estimates, strict=True)

    def get_conditional_moments(self, grouping_index: int) -> tuple[Array, Array]:
        """Return a grouping's conditional modes and SDs, each of shape (levels, columns)."""
        estimates = self.estimates.grouping_estimates[grouping_index]
        return estimates.conditional_modes, estimates.conditional_sds

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that refits by maximum likelihood, with -2 log L as the deviance."""
        return RefitSubmodelEvaluator(
            self.estimator_name,
            spec,
            partial(self._resolve_sample, sample),
            self.refit_submodel,
            lambda result: (result.rank, -2 * result.log_likelihood, result.log_likelihood),
        )

    def evaluate_random_terms(self, terms: Sequence[RandomTerm]) -> tuple[int, float]:
        """Refit with `terms`, and return the count of other parameters and the log-likelihood."""
        if not terms:
            return self.evaluate_fixed_model()
        spec = replace(self.spec, formula=self.spec.formula.replace_random_terms(terms))
        result = self.refit(spec, self.require_sample("testing the random terms"))
        return result.extra_parameter_count, result.log_likelihood

    @property
    def prediction_random_design(self) -> RandomDesign | None:
        """The random design, if predictions include the random effects."""
        return self.random_design if self.predicts_random_effects else None

    def predict_link(self, frame: ModelFrame) -> Array:
        """Return the linear predictor. A group that the fit did not see has zero effects."""
        link_values = super().predict_link(frame)
        if not self.predicts_random_effects:
            return link_values
        grouping_rows = self.random_design.evaluate_frame(frame)
        for rows, estimates in zip(grouping_rows, self.estimates.grouping_estimates, strict=True):
            for column, modes in zip(rows.columns, estimates.conditional_modes.T, strict=True):
                # The code -1 selects the appended zero.
                link_values += column * np.append(modes, 0.0)[rows.codes]
        return link_values

    def check_prediction_frame(self, frame: ModelFrame) -> None:
        """Warn of the groups in `frame` that the fit did not see."""
        super().check_prediction_frame(frame)
        if not self.predicts_random_effects:
            return
        for grouping in self.random_design.groupings:
            if labels := grouping.group_levels.list_unseen_labels(frame):
                emit_warning(
                    f"{format_count(len(labels), 'group')} of {grouping.label} did not occur in "
                    f"the fit ({format_list(labels)}), and got random effects of 0. Pass "
                    "random_effects=False to predict every row that way."
                )

    def compute_fitted_values(self) -> Array:
        """Return the fitted means of the training rows, given the conditional modes."""
        return self.invert_link(self.compute_link_values())

    def get_resampling_rules(self) -> ResamplingRules:
        """Return the methods that simulate the random effects or resample whole groups."""
        terms = tuple(grouping.group_levels.term for grouping in self.random_design.groupings)
        return ResamplingRules(("parametric", "case"), terms)

    def create_response_simulator(self) -> ResponseSimulator:
        """Return a function that draws new random effects, and then a response."""
        frame = self.get_frame()
        sampler = FamilySampler(self.response, frame, self.estimate_dispersion())
        fixed_values = super().predict_link(frame)
        parts = []
        for (grouping, estimates), rows in zip(
            self.iter_groupings(), self.random_design.evaluate_frame(frame), strict=True
        ):
            loadings = compute_covariance_root(estimates.covariance) @ rows.columns
            parts.append((grouping.level_count, rows.codes, loadings))

        def simulate_response(generator: np.random.Generator) -> VariableValue:
            link_values = fixed_values.copy()
            for level_count, codes, loadings in parts:
                effects = generator.standard_normal((len(loadings), level_count))
                link_values += np.einsum("ij,ij->j", effects[:, codes], loadings)
            return sampler.draw_response(self.invert_link(link_values), generator)

        return simulate_response

    def get_other_parameters(self) -> dict[str, float]:
        """Return the SDs and correlations of the random effects, and any residual SD or theta."""
        parameters = {}
        for grouping, estimates in self.iter_groupings():
            names, sds = grouping.column_names, np.sqrt(estimates.covariance.diagonal()).tolist()
            for name, sd in zip(names, sds, strict=True):
                parameters[f"SD ({name} | {grouping.label})"] = sd
            blocks = np.repeat(range(len(grouping.block_sizes)), grouping.block_sizes)
            for first, second in combinations(range(len(names)), 2):
                if blocks[first] == blocks[second]:
                    name = f"Corr ({names[first]}, {names[second]} | {grouping.label})"
                    sd_product = sds[first] * sds[second] or np.nan
                    parameters[name] = float(estimates.covariance[first, second]) / sd_product
        if self.estimates_dispersion:
            parameters["sigma"] = self.scale
        return parameters | self.response.get_estimated_shape()

    def compute_residual_tolerance(self, sample: Sample) -> float:
        """Return the rounding bound of the residuals, which `solution` does not determine."""
        return FitResult.compute_residual_tolerance(self, sample)

    @property
    def deviance(self) -> float:
        """The deviance of the training rows, given the conditional modes."""
        if "deviance" not in self.statistics_cache:
            self.statistics_cache["deviance"] = self.compute_deviance(self.require_sample())
        return self.statistics_cache["deviance"]

    def compute_variance_components(self) -> tuple[float, float, float]:
        """Return Nakagawa's fixed, random and residual variances on the link scale.

        The random variance is the mean over the rows of z' Psi z, as Johnson (2014) defines it.
        """
        names = VARIANCE_COMPONENT_NAMES
        if names[0] not in self.statistics_cache:
            moments, random_sum = self.require_sample("icc or R²").map_reduce(
                self.without_sample._sum_variance_components,
                lambda first, second: (first[0].merge_moments(second[0]), first[1] + second[1]),
            )
            values = moments.sd**2, random_sum / self.nobs, self.compute_residual_variance()
            self.statistics_cache.update(zip(names, values, strict=True))
        fixed, random, residual = map(self.statistics_cache.__getitem__, names)
        return fixed, random, residual

    def _sum_variance_components(self, frame: ModelFrame) -> tuple[Moments, float]:
        """Return the moments of X b, and the sum of z' Psi z, over the used rows of `frame`."""
        rows = self.bind_frame(frame)
        coefficients = rows.matrix.layout.expand_coefficients(self.solution.shifted_coefficients)
        fixed_values = rows.matrix.concatenate_blocks(
            lambda block: block.multiply_coefficients(coefficients)
        )
        random_sum = 0.0
        grouping_rows = self.random_design.evaluate_frame(frame)
        for (_, columns), estimates in zip(
            grouping_rows, self.estimates.grouping_estimates, strict=True
        ):
            random_sum += float(np.einsum("in,in->", estimates.covariance @ columns, columns))
        return Moments.from_values(fixed_values), random_sum

    def rebind(self, spec: DesignSpec, sample: Sample | None) -> Self:
        """Return this result, and its random design, on an equivalent `spec` and `sample`."""
        random_design = self.random_design.rebind(spec.env)
        return replace(super().rebind(spec, sample), random_design=random_design)

    def list_problems(self) -> list[str]:
        """Return a message for each grouping with a variance or correlation on the boundary."""
        return [
            f"singular fit for {grouping.label}: {'; '.join(estimates.boundary_descriptions)}. "
            "This is a valid optimum, and a simpler random term may fit as well."
            for grouping, estimates in self.iter_groupings()
            if estimates.boundary_descriptions
        ]

    def build_summary_tables(self) -> list[Table]:
        """Return the table of random-effect variances and correlations."""
        residual_sd = self.scale if self.estimates_dispersion else None
        return [build_random_effects_table(self.iter_groupings(), residual_sd)]

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the likelihood, and for the counts of rows and groups."""
        if self.is_restricted:
            criteria = f"REML criterion: {-2 * self.log_likelihood:.1f}"
        else:
            criteria = (
                f"AIC: {self.aic:.1f},  BIC: {self.bic:.1f},  "
                f"log-likelihood: {self.log_likelihood:.1f}"
            )
        groups = "; ".join(
            f"{grouping.label}, {grouping.level_count:,}"
            for grouping in self.random_design.groupings
        )
        return [criteria, f"Number of observations: {self.nobs:,}; groups: {groups}"]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return each random effect's SD, any residual SD, and each grouping's level count."""
        statistics = {}
        for grouping, estimates in self.iter_groupings():
            sds = np.sqrt(estimates.covariance.diagonal()).tolist()
            for name, sd in zip(grouping.column_names, sds, strict=True):
                statistics[f"SD ({name} | {grouping.label})"] = sd
        if self.estimates_dispersion:
            statistics["Residual SE"] = self.scale
        for grouping in self.random_design.groupings:
            statistics[f"Groups: {grouping.label}"] = float(grouping.level_count)
        return statistics

    def serialize(self) -> dict[str, object]:
        """Return the fields of `MixedFitRecord`."""
        variances = self.compute_variance_components()
        return serialize_solution(self.solution) | {
            "random_design": serialize_random_design(self.random_design),
            "groupings": list(map(serialize_grouping_estimates, self.estimates.grouping_estimates)),
            "covariance": serialize_covariance(self.estimates.covariance),
            "response": serialize_response(self.response),
            "sigma": self.scale,
            "log_likelihood": self.log_likelihood,
            "deviance": self.deviance,
            "variance_components": encode_value(variances),
        }


def learn_random_design(
    spec: DesignSpec, sample: Sample, estimator_name: str, alternative: str
) -> RandomDesign:
    """Return the random design of `spec`. Without a random term, raise and name `alternative`."""
    if not spec.formula.random_terms:
        raise FormulaError(
            f"{estimator_name} needs a random term, such as (1 | group), but '{spec.formula}' has "
            f"none. Add one, or use {alternative}."
        )
    return RandomDesign.learn_from_sample(spec.formula, sample)
