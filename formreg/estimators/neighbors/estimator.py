"""The options and the saved form of `knn`."""

from dataclasses import dataclass, field
from typing import Literal

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.base import BaseFields
from formreg.estimators.neighbors.result import NeighborsResult, TrainingSet, fit_neighbors
from formreg.estimators.tuning.estimator import StandardizingEstimator, deserialize_validation_curve
from formreg.serialization import schema
lazy from formreg.serialization.values import decode_array


@dataclass(frozen=True, eq=False, kw_only=True)
class NeighborsEstimator(StandardizingEstimator[NeighborsResult]):
    """The mean response of the `k` nearest training rows."""

    name = "knn"
    options_record = schema.KnnOptions
    result_record = schema.KnnFit

    k: int | Literal["cv"] = field(default="cv", metadata={"help": "The neighbour count, for knn."})

    def fit(self, spec: DesignSpec, sample: Sample) -> NeighborsResult:
        """Store the training rows, and cross-validate `k` unless it is given."""
        return fit_neighbors(spec, sample, self.k, self.fold_options, self.standardize)

    def deserialize_result(self, record: schema.KnnFit, base_fields: BaseFields) -> NeighborsResult:
        """Return the result that was saved as `record`."""
        training_set = TrainingSet(
            points=decode_array(record.training_rows.points),
            targets=decode_array(record.training_rows.targets),
            weights=decode_array(record.training_rows.weights),
            standardize=self.standardize,
        )
        return NeighborsResult(
            **base_fields,
            parameter_value=record.parameter_value,
            validation_curve=deserialize_validation_curve(record),
            training_set=training_set,
            saved_deviance=float(record.deviance),
        )
