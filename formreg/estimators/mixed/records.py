"""The saved form of a mixed model's estimates."""

from formreg.design.random_effects import RandomDesign
from formreg.estimators.base import BaseFields
from formreg.estimators.mixed.lmm.records import CovarianceRecord, deserialize_covariance
from formreg.estimators.mixed.solution import GroupingEstimates, MixedSolution
from formreg.estimators.r_factors import deserialize_solution
from formreg.estimators.response import ResponseModel, deserialize_response
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.serialization import schema
lazy from formreg.design.records import deserialize_random_design
lazy from formreg.serialization.values import decode_array, encode_value


class GroupingRecord(schema.Record):
    """One grouping's covariance, and a row of conditional modes and SDs for each level."""

    covariance: schema.Matrix
    conditional_modes: schema.Matrix
    conditional_sds: schema.Matrix
    boundary_descriptions: tuple[str, ...]


class MixedFitRecord(schema.WaldFit):
    """The result of `lmer` or `glmer`. `variance_components` are fixed, random and residual."""

    random_design: schema.RandomDesign
    groupings: list[GroupingRecord]
    covariance: CovarianceRecord
    response: schema.GlmResponse | None
    sigma: float
    log_likelihood: float
    deviance: float
    variance_components: schema.Vector


class MixedFields(BaseFields):
    """The constructor arguments that the results of both mixed models share."""

    solution: LeastSquaresSolution
    response: ResponseModel
    random_design: RandomDesign
    estimates: MixedSolution
    statistics_cache: dict[str, float]


VARIANCE_COMPONENT_NAMES = ("fixed_variance", "random_variance", "residual_variance")


def collect_mixed_fields(
    base_fields: BaseFields, random_design: RandomDesign, estimates: MixedSolution
) -> MixedFields:
    """Return the constructor arguments of a result with these `estimates`."""
    return MixedFields(
        **base_fields,
        solution=estimates.fixed_effects,
        response=estimates.response,
        random_design=random_design,
        estimates=estimates,
        statistics_cache={},
    )


def serialize_grouping_estimates(estimates: GroupingEstimates) -> GroupingRecord:
    """Return the record of `estimates`."""
    return GroupingRecord(
        covariance=encode_value(estimates.covariance),
        conditional_modes=encode_value(estimates.conditional_modes),
        conditional_sds=encode_value(estimates.conditional_sds),
        boundary_descriptions=estimates.boundary_descriptions,
    )


def deserialize_mixed_fields(
    record: MixedFitRecord, base_fields: BaseFields, fixed_theta: float | None = None
) -> MixedFields:
    """Return the constructor arguments of the result that was saved as `record`."""
    spec = base_fields["spec"]
    grouping_estimates = tuple(
        GroupingEstimates(
            covariance=decode_array(grouping.covariance),
            conditional_modes=decode_array(grouping.conditional_modes),
            conditional_sds=decode_array(grouping.conditional_sds),
            boundary_descriptions=grouping.boundary_descriptions,
        )
        for grouping in record.groupings
    )
    estimates = MixedSolution(
        fixed_effects=deserialize_solution(record, spec),
        covariance=deserialize_covariance(record.covariance),
        grouping_estimates=grouping_estimates,
        sigma=record.sigma,
        log_likelihood=record.log_likelihood,
        response=deserialize_response(record.response, fixed_theta),
    )
    random_design = deserialize_random_design(record.random_design, spec.formula, dict(spec.env))
    mixed_fields = collect_mixed_fields(base_fields, random_design, estimates)
    variances = zip(VARIANCE_COMPONENT_NAMES, map(float, record.variance_components), strict=True)
    mixed_fields["statistics_cache"].update(variances, deviance=record.deviance)
    return mixed_fields
