"""The options that estimators with a cross-validated tuning parameter share."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from formreg.design.sample import Sample
from formreg.errors import check_flag
from formreg.estimators.base import Estimator
from formreg.estimators.tuning.folds import FoldOptions, FoldsArgument
from formreg.estimators.tuning.result import TunedResult, ValidationCurve
from formreg.serialization import schema
lazy from formreg.serialization.values import decode_array


@dataclass(frozen=True, eq=False, kw_only=True)
class TunedEstimator[Result: TunedResult](Estimator[Result]):
    """An estimator with `folds` and `seed`."""

    folds: FoldsArgument = field(
        default=None, metadata={"help": "A count, 'loo', or a column of labels. [default: 10]"}
    )
    seed: int = field(default=0, metadata={"help": "Seeds the assignment of rows to folds."})

    @property
    def fold_options(self) -> FoldOptions:
        """The rule and the seed of the folds."""
        return FoldOptions(self.folds, self.seed)

    def adapt_to_training_fold(self, sample: Sample, needs_covariance: bool) -> Self:
        """Return an estimator whose fold labels, if any, can be looked up for a subset of rows."""
        return replace(self, folds=self.fold_options.expand_labels_to_table(sample).rule)


@dataclass(frozen=True, eq=False, kw_only=True)
class StandardizingEstimator[Result: TunedResult](TunedEstimator[Result]):
    """A tuned estimator whose fit depends on the units of the columns, unless it scales them."""

    standardize: bool = field(
        default=True, metadata={"help": "Scale the columns to unit variance."}
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "standardize", check_flag("standardize", self.standardize))


def deserialize_validation_curve(fit_record: schema.TunedFit) -> ValidationCurve | None:
    """Return the curve that `TunedResult.serialize` wrote to `fit_record`."""
    record = fit_record.validation_curve
    if record is None:
        return None
    return ValidationCurve(
        # Component counts and values of k stay integers.
        parameter_values=np.array(record.parameter_values),
        errors=decode_array(record.errors),
        standard_errors=decode_array(record.standard_errors),
        fold_count=record.fold_count,
        rule=record.rule,
    )
