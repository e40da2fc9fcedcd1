"""The options of estimators that offer sandwich covariances, and the saved form of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, cast

from numpy.typing import ArrayLike

from formreg.design.sample import Sample
from formreg.estimators.base import Estimator
from formreg.estimators.covariance.sandwich import factor_stored_meat
from formreg.estimators.covariance_matrix import Covariance, CovarianceOptions
from formreg.estimators.protocols import SupportsWald
from formreg.formula.terms import Variable
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.serialization import schema
lazy from formreg.serialization.values import decode_array, encode_value

type CovarianceKind = Literal["classical", "HC0", "HC1", "HC2", "HC3", "HAC"]
# A column name, an expression or a label for each row; or a list of two of those.
type ClusterArgument = str | ArrayLike | Sequence[str | ArrayLike | Variable]


@dataclass(frozen=True, eq=False, kw_only=True)
class SandwichEstimator[Result: SupportsWald](Estimator[Result]):
    """An estimator with `vcov`, `cluster` and `lags`.

    The pipeline replaces `cluster` with a tuple of variables before it calls `fit`.
    """

    vcov: CovarianceKind | None = field(default=None, metadata={"help": "Robust standard errors."})
    cluster: ClusterArgument | None = field(
        default=None,
        metadata={"help": "Cluster the standard errors. Twice for two-way.", "rows": "clusters"},
    )
    lags: int | None = field(default=None, metadata={"help": "For --vcov HAC."})

    @property
    def covariance_options(self) -> CovarianceOptions:
        """The validated covariance options."""
        clusters = cast(tuple[Variable, ...], self.cluster or ())
        return CovarianceOptions.from_arguments(self.vcov, clusters, self.lags)

    def replace_options(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`. A different `vcov` resets `lags`."""
        if changes.get("vcov", self.vcov) != self.vcov:
            changes = {"lags": None, **changes}
        return super().replace_options(changes)

    def adapt_to_training_fold(self, sample: Sample, needs_covariance: bool) -> Self:
        """Omit the robust covariance unless it is needed: it costs a pass over the rows."""
        return self if needs_covariance else replace(self, vcov=None, cluster=None, lags=None)


def serialize_robust_covariance(result: SupportsWald) -> dict[str, object]:
    """Return the field that `schema.SandwichFit` adds to `schema.WaldFit`."""
    covariance = result.robust_covariance
    if covariance is None:
        return {"robust_covariance": None}
    record = schema.RobustCovariance(
        scale=encode_value(covariance.scale),
        df=encode_value(covariance.df),
        description=covariance.description,
        meat=encode_value(covariance.meat),
        meat_factor=encode_value(covariance.meat_factor),
        noise_floor=encode_value(covariance.noise_floor),
        is_repaired=covariance.is_repaired,
    )
    return {"robust_covariance": record}


def deserialize_robust_covariance(
    fit_record: schema.SandwichFit, solution: LeastSquaresSolution, response_count: int = 1
) -> Covariance | None:
    """Return the covariance that `serialize_robust_covariance` wrote to `fit_record`."""
    record = fit_record.robust_covariance
    if record is None:
        return None
    df = float(record.df) if isinstance(record.df, str) else record.df
    covariance = Covariance(scale=float(record.scale), df=df, description=record.description)
    shape = (response_count * solution.rank,) * 2
    if record.meat_factor is None:
        return factor_stored_meat(covariance, decode_array(record.meat).reshape(shape), solution)
    return replace(
        covariance,
        meat_factor=decode_array(record.meat_factor).reshape(shape),
        noise_floor=float(record.noise_floor),
        is_repaired=record.is_repaired,
    )
