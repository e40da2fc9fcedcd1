"""The fit statistics in the footer of a publication table."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsLikelihood
from formreg.tables.number_format import format_number

# The common statistics in their printed order, with format specifications. Others precede AIC.
_LEADING_FORMATS = {
    "N": ",.0f",
    "R²": ".3f",
    "Adj. R²": ".3f",
    "Within R²": ".3f",
    "Residual SE": "",
    "Deviance": "",
}
_CRITERION_FORMATS = {"AIC": ".1f", "BIC": ".1f"}
# Below this value, four significant digits include a decimal, so trailing zeros are kept.
_MAX_ZERO_PADDED_VALUE = 999.9
_GROUP_COUNT_PREFIX = "Groups: "
# The names of variables in the label of a random effect's SD, a group count or a first stage.
_VARIABLE_NAME = re.compile(
    rf"(?<=^SD \().+(?= \| )|(?<= \| ).+(?=\)$)|(?<=^{_GROUP_COUNT_PREFIX}).+"
    r"|(?<=^First-stage F \().+(?=\)$)"
)


def collect_statistics(
    results: Sequence[FitResult], withheld_indices: Collection[int] = ()
) -> dict[str, list[float]]:
    """Return each statistic's value in every model, without AIC and BIC at `withheld_indices`."""
    rows = {name: [math.nan] * len(results) for name in _LEADING_FORMATS}
    for index, result in enumerate(results):
        statistics = {"N": float(result.observation_count), **result.get_fit_statistics()}
        likelihood_result = get_capability(result, SupportsLikelihood)
        if likelihood_result and index not in withheld_indices:
            statistics |= {"AIC": likelihood_result.aic, "BIC": likelihood_result.bic}
        for name, value in statistics.items():
            rows.setdefault(name, [math.nan] * len(results))[index] = value
    names = sorted(rows, key=_get_statistic_rank)
    return {name: rows[name] for name in names if not np.isnan(rows[name]).all()}


def format_statistic(name: str, value: float) -> str:
    """Return the `value` of the statistic `name` as text, which is empty for NaN."""
    if math.isnan(value):
        return ""
    format_key = "N" if name.startswith(_GROUP_COUNT_PREFIX) else name
    format_spec = (_LEADING_FORMATS | _CRITERION_FORMATS).get(format_key)
    if not format_spec and not float(value).is_integer() and abs(value) < _MAX_ZERO_PADDED_VALUE:
        format_spec = "#.4g"
    return format(value, format_spec) if format_spec else format_number(value)


def format_statistic_name(name: str, labels: Mapping[str, str]) -> str:
    """Return the statistic's `name`, with `labels` applied to the variables in it."""
    return _VARIABLE_NAME.sub(lambda match: labels.get(match[0], match[0]), name)


def _get_statistic_rank(name: str) -> int:
    """Return the sort key that groups counts, measures of fit, and information criteria."""
    if name == "N" or name.startswith(_GROUP_COUNT_PREFIX):
        return 0
    return 2 if name in _CRITERION_FORMATS else 1
