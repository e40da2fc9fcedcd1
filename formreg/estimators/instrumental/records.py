"""The saved form of two-stage least squares."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from formreg.estimators.absorbed.records import (
    AbsorbedRecord,
    deserialize_absorbed,
    serialize_absorbed,
)
from formreg.estimators.base import BaseFields
from formreg.estimators.covariance.estimator import (
    deserialize_robust_covariance,
    serialize_robust_covariance,
)
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.instrumental.design import JointDesign, build_instrument_formula
from formreg.estimators.instrumental.system import TwoStageSystem
from formreg.estimators.linear.result import LeastSquaresResult
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.r_factors import deserialize_solution, serialize_solution
from formreg.serialization import schema
lazy from formreg.design.records import deserialize_design, serialize_design


class TwoStageRecord(schema.SandwichFit):
    """The result of `lm` with instruments. The R factor and the effects are the joint design's.

    `auxiliary_covariances` has one for each first stage, and then the control function's.
    """

    instrument_design: schema.Design
    absorbed: AbsorbedRecord | None
    auxiliary_covariances: list[schema.RobustCovariance | None]


def serialize_system(
    system: TwoStageSystem, result: SupportsWald, auxiliary_regressions: Sequence[SupportsWald]
) -> dict[str, object]:
    """Return the fields of `TwoStageRecord` beyond `schema.Fit`, for `system` and its `result`."""
    joint = system.joint
    return {
        **serialize_solution(joint.solution),
        **serialize_robust_covariance(result),
        "instrument_design": serialize_design(system.design.instrument_spec, None),
        "absorbed": serialize_absorbed(joint) if joint.absorbed else None,
        "auxiliary_covariances": [
            serialize_robust_covariance(regression)["robust_covariance"]
            for regression in auxiliary_regressions
        ],
    }


def deserialize_system(record: TwoStageRecord, base_fields: BaseFields) -> TwoStageSystem:
    """Return the system that was saved as `record`."""
    spec = base_fields["spec"]
    formula = build_instrument_formula(spec.formula)
    encodings = deserialize_design(record.instrument_design, formula, {}).encodings
    design = JointDesign.from_encodings(spec, encodings)
    solution, absorbed = deserialize_solution(record, design.spec), None
    if record.absorbed is not None:
        solution, absorbed = deserialize_absorbed(record.absorbed, design.spec, solution)
    joint = LeastSquaresResult(**base_fields, solution=solution, absorbed=absorbed)
    return TwoStageSystem(design, replace(joint, spec=design.spec))


def deserialize_auxiliary_covariances(
    record: TwoStageRecord, system: TwoStageSystem
) -> tuple[Covariance | None, ...]:
    """Return the robust covariance of each auxiliary regression of `system`."""
    pairs = zip(record.auxiliary_covariances, system.create_auxiliary_regressions(), strict=True)
    return tuple(
        deserialize_robust_covariance(
            structs.replace(record, robust_covariance=entry), regression.solution
        )
        for entry, regression in pairs
    )
