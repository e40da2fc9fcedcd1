"""The variant of `lm` for a formula with instruments."""

from dataclasses import dataclass, replace

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.base import BaseFields
from formreg.estimators.covariance.estimator import SandwichEstimator, deserialize_robust_covariance
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.instrumental.records import (
    TwoStageRecord,
    deserialize_auxiliary_covariances,
    deserialize_system,
)
from formreg.estimators.instrumental.result import TwoStageResult, fit_two_stage_least_squares
from formreg.serialization import schema


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoStageEstimator(SandwichEstimator[TwoStageResult]):
    """Weighted two-stage least squares, with any absorbed effects."""

    name = "lm"
    registry_key = "lm_instrumental"
    accepted_formula_parts = frozenset({"absorbed", "instruments"})
    options_record = schema.SandwichOptions
    result_record = TwoStageRecord

    def fit(self, spec: DesignSpec, sample: Sample) -> TwoStageResult:
        """Fit `spec` to `sample`, and compute the requested covariance."""
        options = self.covariance_options
        return apply_robust_covariance(fit_two_stage_least_squares(spec, sample), options)

    def deserialize_result(self, record: TwoStageRecord, base_fields: BaseFields) -> TwoStageResult:
        """Return the result that was saved as `record`."""
        system = deserialize_system(record, base_fields)
        return replace(
            TwoStageResult.from_system(base_fields, system),
            covariance_options=self.covariance_options,
            robust_covariance=deserialize_robust_covariance(record, system.solution),
            stored_covariances=deserialize_auxiliary_covariances(record, system),
        )
