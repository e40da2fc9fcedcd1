"""The choice of a resampling scheme that is valid for a model, and its use."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from formreg.errors import FitError, OptionError, check_choice, format_list
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsCategories, SupportsWald
from formreg.estimators.resampling import BOOTSTRAP_METHODS, BatchRefitter, BootstrapMethod
from formreg.numerics.arrays import Array
from formreg.resampling.cases import RowResampler, create_case_resampler
from formreg.resampling.intervals import compute_tie_tolerances
from formreg.resampling.procedure import FittingProcedure
from formreg.resampling.replicates import (
    Replicates,
    Resampler,
    estimate_acceleration,
    fit_replicates,
)
from formreg.resampling.responses import ParametricResampler, ResidualResampler, WildResampler
from formreg.resampling.units import SamplingUnits


@dataclass(frozen=True, eq=False)
class ResamplingScheme:
    """A validated `method`, and the independent `units`, which are None if there are none."""

    method: BootstrapMethod
    units: SamplingUnits | None

    @classmethod
    def choose_for_result(
        cls,
        result: FitResult,
        method: BootstrapMethod | None,
        units: SamplingUnits | None,
        is_clustered: bool,
    ) -> ResamplingScheme:
        """Return the scheme of `method`, or raise OptionError if it is not valid for `result`.

        `is_clustered` is True if the model or the bootstrap has a `cluster` argument.
        """
        rules = result.get_resampling_rules()
        methods, subject = rules.methods, f"a model from {result.estimator_name}"
        if get_capability(result, SupportsCategories):
            subject += " with weights=" if rules.has_frequency_weights else ""
        elif result.response.has_family:
            subject += f" with family={result.response.family.name!r}"
        if method is not None:
            check_choice("method", method, BOOTSTRAP_METHODS)
        if method is None or method in methods:
            if units is None:
                methods = tuple(name for name in methods if name == "parametric")
                subject += " whose clusters or groupings are crossed"
            elif is_clustered:
                methods = tuple(name for name in methods if name in ("case", "wild"))
                subject += " with cluster="
            elif units.block_length > 1:
                methods = ("case",)
                subject += " with vcov='HAC'"
        if is_clustered and units is None:
            methods = ()
        if not methods:
            remedy = "Pass one grouping as cluster=." if units is None else "Omit cluster."
            raise OptionError(f"bootstrap is not defined for {subject}. {remedy}")
        if method is not None and method not in methods:
            raise OptionError(
                f"bootstrap(method={method!r}) is not defined for {subject}. The valid methods "
                f"are {format_list(methods)}."
            )
        return cls(method or methods[0], units)

    def run_bootstrap(
        self, procedure: FittingProcedure, count: int, seed: int
    ) -> tuple[Replicates, str]:
        """Fit `count` samples, and return the fits and a phrase that describes the sampling."""
        resampler = self._create_resampler(procedure)
        refitter = self._create_refitter(procedure)
        return fit_replicates(procedure, resampler, refitter, count, seed), resampler.description

    def estimate_acceleration(self, procedure: FittingProcedure, fits: Replicates) -> Array:
        """Return the BCa acceleration of each estimate in `fits`; 0 if no units are independent."""
        if self.units is None or "case" not in procedure.result.get_resampling_rules().methods:
            return np.zeros(len(procedure.original_estimates.values))
        resampler = self._create_case_resampler(procedure, self.units)
        refitter, tolerances = self._create_refitter(procedure), compute_tie_tolerances(fits.values)
        return estimate_acceleration(procedure, resampler, refitter, tolerances)

    @staticmethod
    def _create_case_resampler(procedure: FittingProcedure, units: SamplingUnits) -> RowResampler:
        """Return the resampler of `units`."""
        rules = procedure.result.get_resampling_rules()
        return create_case_resampler(procedure.frame, units, rules.has_frequency_weights)

    def _create_resampler(self, procedure: FittingProcedure) -> Resampler[Any]:
        """Return the resampler of `method`."""
        frame, units = procedure.frame, self.units or SamplingUnits()
        model = procedure.result if self.method == "case" else procedure.fit_generating_model()
        self._require_residual_df(model)
        if self.method == "case":
            return self._create_case_resampler(procedure, units)
        if self.method == "parametric":
            return ParametricResampler(frame, model)
        if self.method == "wild":
            return WildResampler(frame, model, units)
        return ResidualResampler(frame, model, model.get_resampling_rules().has_zero_mean_errors)

    def _require_residual_df(self, result: FitResult) -> None:
        """Raise FitError if `result` is saturated, so that every replicate would equal it."""
        wald_result = get_capability(result, SupportsWald)
        if wald_result is None or wald_result.df_resid > 0:
            return
        is_simulable = wald_result.min_df_resid == 0
        has_frequency_weights = result.get_resampling_rules().has_frequency_weights
        if is_simulable and (self.method == "parametric" or has_frequency_weights):
            return
        remedy = "Use method='parametric'." if is_simulable else "Remove terms."
        raise FitError(
            f"bootstrap(method={self.method!r}) requires df_resid > 0, but the model has "
            f"nobs={result.nobs} and rank={wald_result.rank}. {remedy}"
        )

    def _create_refitter(self, procedure: FittingProcedure) -> BatchRefitter | None:
        """Return the batch equivalent of `procedure`, if there is one."""
        if procedure.selection is not None:
            return None
        clusters = self.units.clusters if self.units else None
        return procedure.result.create_batch_refitter(clusters.codes if clusters else None)
