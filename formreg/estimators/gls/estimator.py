"""The options and the saved form of `gls`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from numpy.typing import ArrayLike

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError, check_choice, check_flag
from formreg.estimators.base import BaseFields, Estimator
from formreg.estimators.gls.layout import CorrelationName, ErrorStructure
from formreg.estimators.gls.result import GlsResult, fit_gls
from formreg.estimators.gls.structures import CorrelationEstimate
from formreg.estimators.r_factors import deserialize_solution
from formreg.formula.terms import Variable
from formreg.serialization import schema

# The pipeline replaces a column name, an expression or an array by a Variable.
type _RowOption = str | ArrayLike | Variable | None


class GlsOptionsRecord(schema.Options, kw_only=True):
    """The saved options of `gls`."""

    correlation: CorrelationName | None
    group: schema.Variable | None
    time: schema.Variable | None
    variance_by: schema.Variable | None
    reml: bool


class GlsFitRecord(schema.WaldFit):
    """The saved result of `gls`. `correlation` is a value, and the distance that it is for."""

    correlation: tuple[float, float] | None
    is_at_limit: bool
    sd_ratios: dict[str, float]
    log_likelihood: float
    rss: float


@dataclass(frozen=True, eq=False, kw_only=True)
class GlsEstimator(Estimator[GlsResult]):
    """A linear model whose errors are correlated or have unequal variances."""

    name = "gls"
    options_record = GlsOptionsRecord
    result_record = GlsFitRecord

    correlation: CorrelationName | None = field(
        default=None, metadata={"help": "The correlation of the errors, for gls."}
    )
    group: _RowOption = field(
        default=None,
        metadata={"help": "The groups within which errors correlate, for gls.", "rows": "groups"},
    )
    time: _RowOption = field(
        default=None, metadata={"help": "The time of each row, for ar1.", "rows": "numbers"}
    )
    variance_by: _RowOption = field(
        default=None,
        metadata={"help": "The strata with separate variances, for gls.", "rows": "labels"},
    )
    reml: bool = field(default=True, metadata={"help": "Use restricted maximum likelihood."})

    def replace_options(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`. Removing the correlation removes its group and time."""
        if "correlation" in changes and changes["correlation"] is None:
            changes = {"group": None, "time": None, **changes}
        return super().replace_options(changes)

    def _get_structure(self) -> ErrorStructure:
        """Return the options of the covariance, or raise OptionError if they conflict."""
        check_choice("correlation", self.correlation, (None, *get_args(CorrelationName.__value__)))
        group, time, variance_by = (
            option if isinstance(option, Variable) else None
            for option in (self.group, self.time, self.variance_by)
        )
        if self.correlation is None and (unused := group or time):
            raise OptionError(
                f"{'group' if group else 'time'}={unused.label!r} has no effect with "
                "correlation=None. Pass correlation='ar1' or correlation='exchangeable'."
            )
        if self.correlation == "exchangeable" and group is None:
            raise OptionError(
                "correlation='exchangeable' requires group=, because a correlation between all "
                "rows cannot be distinguished from their mean."
            )
        return ErrorStructure(self.correlation, group, time, variance_by)

    def fit(self, spec: DesignSpec, sample: Sample) -> GlsResult:
        """Maximize the likelihood of `spec` on `sample`, which must be in memory."""
        return fit_gls(spec, sample, self._get_structure(), check_flag("reml", self.reml))

    def deserialize_result(self, record: GlsFitRecord, base_fields: BaseFields) -> GlsResult:
        """Return the result that was saved as `record`."""
        return GlsResult(
            **base_fields,
            solution=deserialize_solution(record, base_fields["spec"]),
            structure=self._get_structure(),
            reml=self.reml,
            correlation=CorrelationEstimate(*record.correlation) if record.correlation else None,
            is_at_limit=record.is_at_limit,
            sd_ratios=record.sd_ratios,
            maximized_log_likelihood=record.log_likelihood,
            rss=record.rss,
        )
