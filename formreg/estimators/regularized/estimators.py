"""The options and the saved forms of `ridge`, `lasso`, `elastic_net` and `pcr`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from formreg.data.chunk import copy_value
from formreg.design.predictor import LinearPredictor
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.base import BaseFields
from formreg.estimators.regularized.elastic_net import (
    ElasticNetPath,
    ElasticNetResult,
    fit_elastic_net,
)
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.regularized.principal_components import (
    PrincipalComponentsResult,
    fit_principal_components,
)
from formreg.estimators.regularized.result import PenalizedResult
from formreg.estimators.response import FamilyName, ResponseModel, deserialize_response
from formreg.estimators.tuning.estimator import (
    StandardizingEstimator,
    TunedEstimator,
    deserialize_validation_curve,
)
from formreg.numerics.arrays import Array
from formreg.serialization import schema
lazy from formreg.serialization.values import decode_array

type PenaltyArgument = float | Literal["min", "1se"]


@dataclass(frozen=True, eq=False, kw_only=True)
class PenaltyPathEstimator[Result: PenalizedResult](TunedEstimator[Result]):
    """An estimator whose penalty is specified, or selected from a grid by cross-validation."""

    penalty: PenaltyArgument = field(default="min", metadata={"help": "A number, min or 1se."})
    penalties: Sequence[float] | Array | None = field(
        default=None, metadata={"help": "The penalties to try."}
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "penalties", copy_value(self.penalties))


@dataclass(frozen=True, eq=False, kw_only=True)
class PenalizedEstimator(
    PenaltyPathEstimator[ElasticNetResult], StandardizingEstimator[ElasticNetResult]
):
    """A fit with a mixture of L1 and L2 penalties."""

    options_record: ClassVar[type[schema.Options]] = schema.PenalizedOptions
    result_record = schema.PenalizedFit
    always_factorizes_design = False

    family: FamilyName = field(default="gaussian", metadata={"help": "The response's family."})

    def __post_init__(self) -> None:
        PenaltyPathEstimator.__post_init__(self)
        StandardizingEstimator.__post_init__(self)

    @abstractmethod
    def get_l1_ratio(self) -> float:
        """Return the weight of the L1 penalty, from 0 for ridge to 1 for the lasso."""

    @property
    def penalty_options(self) -> PenaltyOptions:
        """The validated options of the penalty."""
        return PenaltyOptions(
            self.penalty, self.penalties, self.get_l1_ratio(), self.standardize, self.fold_options
        )

    def fit(self, spec: DesignSpec, sample: Sample) -> ElasticNetResult:
        """Fit `spec` to `sample`, at the given or the cross-validated penalty."""
        response = ResponseModel.from_names(self.family, None).resolve_event_level(sample)
        return fit_elastic_net(spec, sample, self.penalty_options, response)

    def deserialize_result(
        self, record: schema.PenalizedFit, base_fields: BaseFields
    ) -> ElasticNetResult:
        """Return the result that was saved as `record`."""
        path = None
        if record.path is not None:
            path = ElasticNetPath(
                penalties=decode_array(record.path.penalties),
                shifted_coefficients=decode_array(record.path.shifted_coefficients),
                scales=decode_array(record.path.scales),
            )
        return ElasticNetResult(
            **base_fields,
            parameter_value=record.parameter_value,
            validation_curve=deserialize_validation_curve(record),
            predictor=deserialize_predictor(record, base_fields["spec"]),
            training_deviance=float(record.deviance),
            options=self.penalty_options,
            stored_path=path,
            response=deserialize_response(record.response, fixed_theta=None),
        )


class RidgeEstimator(PenalizedEstimator):
    """A fit with an L2 penalty."""

    name = "ridge"

    def get_l1_ratio(self) -> float:
        """Return 0."""
        return 0.0


class LassoEstimator(PenalizedEstimator):
    """A fit with an L1 penalty."""

    name = "lasso"

    def get_l1_ratio(self) -> float:
        """Return 1."""
        return 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class ElasticNetEstimator(PenalizedEstimator):
    """A fit with both penalties."""

    name = "elastic_net"
    options_record = schema.ElasticNetOptions

    l1_ratio: float = field(default=0.5, metadata={"help": "The L1 weight, for elastic_net."})

    def get_l1_ratio(self) -> float:
        """Return the `l1_ratio` option."""
        return self.l1_ratio


@dataclass(frozen=True, eq=False, kw_only=True)
class PrincipalComponentsEstimator(StandardizingEstimator[PrincipalComponentsResult]):
    """Least squares on the leading principal components of the design."""

    name = "pcr"
    options_record = schema.PcrOptions
    result_record = schema.PcrFit

    components: int | Literal["cv"] = field(
        default="cv", metadata={"help": "The component count, for pcr."}
    )

    def fit(self, spec: DesignSpec, sample: Sample) -> PrincipalComponentsResult:
        """Fit `spec` to `sample`, with the given or the cross-validated component count."""
        return fit_principal_components(
            spec, sample, self.components, self.fold_options, self.standardize
        )

    def deserialize_result(
        self, record: schema.PcrFit, base_fields: BaseFields
    ) -> PrincipalComponentsResult:
        """Return the result that was saved as `record`."""
        return PrincipalComponentsResult(
            **base_fields,
            parameter_value=record.parameter_value,
            validation_curve=deserialize_validation_curve(record),
            predictor=deserialize_predictor(record, base_fields["spec"]),
            training_deviance=float(record.deviance),
            explained_variance_ratios=decode_array(record.explained_variance_ratios),
        )


def deserialize_predictor(record: schema.RegularizedFit, spec: DesignSpec) -> LinearPredictor:
    """Return the predictor that `RegularizedResult.serialize` wrote to `record`."""
    return LinearPredictor(
        spec, decode_array(record.shift), decode_array(record.coefficients), float(record.constant)
    )
