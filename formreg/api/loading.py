"""Reading a model from a JSON file, which runs no code, and reattaching its data."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from formreg.api.argument_types import DataArgument, Environment
from formreg.api.entry_points import mark_public
from formreg.api.model import Model
from formreg.api.pipeline import open_data
from formreg.api.registry import ESTIMATORS
from formreg.api.specification import list_column_names
from formreg.data.sources import open_source
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.errors import DataError, FormregError, OptionError
from formreg.estimators.absorbed.records import restore_level_tables
from formreg.estimators.base import BaseFields, FitResult, get_capability
from formreg.estimators.covariance.estimator import ClusterArgument
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.protocols import (
    SupportsLikelihoodRatio,
    SupportsResponses,
    SupportsScores,
    SupportsWald,
)
from formreg.formula.terms import Variable
from formreg.overwrite import PathLike
from formreg.serialization import schema
lazy from formreg.api.records.selection import deserialize_selection
lazy from formreg.api.records.specification import deserialize_specification
lazy from formreg.design.records import deserialize_design, deserialize_row_counts
lazy from formreg.serialization.document import decode_document

# The relative tolerance between a saved statistic and its value on the reattached data.
_RELATIVE_TOLERANCE = 1e-6


@mark_public
def load(
    path: PathLike,
    data: DataArgument | None = None,
    *,
    env: Environment | None = None,
    weights: ArrayLike | None = None,
    subset: ArrayLike | None = None,
    cluster: ClusterArgument | None = None,
    group: ArrayLike | None = None,
    time: ArrayLike | None = None,
    variance_by: ArrayLike | None = None,
) -> Any:
    """Read a model that `Model.save` wrote. This runs no code from the file.

    Parameters
    ----------
    path : str or path-like
        The JSON file.
    data : table, mapping, str, path-like or File, optional
        The training data, which residuals, plots and refits require. Summaries, tests of
        coefficients and predictions for new rows do not.
    env : mapping, optional
        The entries of the fit's `env` that the file does not store, such as functions.
    weights, subset, group, time, variance_by : array-like, optional
        With `data`, the fit's argument of that name, if it was an array.
    cluster : array-like or list of array-like, optional
        With `data`, the fit's cluster labels, if they were arrays.

    Returns
    -------
    Model
        A model of the class that was saved.

    Raises
    ------
    DataError
        If the file cannot be read or is damaged, or `data` is not the training data.

    Examples
    --------
    >>> import tempfile
    >>> import formreg as fr
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fr.lm("y ~ x", {"x": [1, 2, 3], "y": [1, 2, 4]}).save(f"{directory}/model.json")
    ...     model = fr.load(f"{directory}/model.json")
    >>> model.coef.round(2).to_dict()
    {'Intercept': -0.67, 'x': 1.5}
    """
    record = _read_document(path)
    try:
        model = _deserialize_model(record, env or {})
    except (FormregError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    arrays = {"weights": weights, "subset": subset, "cluster": cluster}
    arrays |= {"group": group, "time": time, "variance_by": variance_by}
    arrays = {name: value for name, value in arrays.items() if value is not None}
    for name in arrays:
        if data is None or name not in model._specification.list_array_options():
            raise OptionError(
                f"load takes {name} only with data=, and if the fit had it as an array. Use "
                "update()."
            )
    return model if data is None else _attach_data(model, data, arrays)


def _read_document(path: PathLike) -> schema.Model[Any, Any]:
    """Return the validated contents of the file at `path`, in the current format version."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise DataError(f"{path!r} is not a valid path: {error}.") from None
    record_types = {
        name: (entry.estimator_class.options_record, entry.estimator_class.result_record)
        for name, entry in ESTIMATORS.items()
    }
    return decode_document(content, str(path), record_types)


def _deserialize_model(record: schema.Model[Any, Any], env: Environment) -> Model[Any]:
    """Return the model in `record`, without rows. `env` supplies what the file omits."""
    entry = ESTIMATORS[record.call.function]
    specification = deserialize_specification(record.call, entry.estimator_class, env)
    base_fields = BaseFields(
        spec=deserialize_design(record.fit.design, specification.formula, specification.env),
        row_counts=deserialize_row_counts(record.fit.row_counts),
        column_kinds=record.fit.column_kinds,
        sample=None,
    )
    model_class: type[Model[Any]] = entry.model_class
    return model_class(
        specification,
        specification.estimator.deserialize_result(record.fit, base_fields),
        deserialize_selection(record.selection) if record.selection else None,
        _saved_quartiles=list(map(float, record.residual_quartiles or ())) or None,
    )


def _attach_data(model: Model[Any], data: DataArgument, arrays: Mapping[str, object]) -> Model[Any]:
    """Return `model` with its rows, or raise DataError if `data` is not its training data."""
    saved, saved_result = model._specification, model._result
    # The expanded formula decides the columns, whatever others the data now has.
    column_names = list_column_names([], [*saved.list_variables(), saved.subset])
    source = open_source(data, column_names, saved_result.fitted_columns)
    request = saved.create_request(saved.formula, {"data": source, **arrays})
    specification = replace(
        open_data(request, saved.formula),
        written_formula=saved.written_formula,
        extra_variables=saved.extra_variables,
        saved_text=saved.saved_text,
    )
    sample = specification.build_sample(saved_result.spec)
    learned_spec = DesignSpec.learn_from_sample(specification.formula, sample, saved_result.spec)
    _verify_deviance(saved_result, sample)
    spec = replace(
        saved_result.spec, env=specification.env, source_metadata=learned_spec.source_metadata
    )
    result = replace(saved_result, spec=spec, sample=sample)
    wald_result = get_capability(result, SupportsWald)
    if wald_result and (scores := get_capability(wald_result.get_score_model(), SupportsScores)):
        scores = restore_level_tables(scores)
        result = replace(wald_result, absorbed=scores.absorbed)
        _verify_meat(scores, specification.clusters)
    elif multivariate := get_capability(result, SupportsResponses):
        _verify_meat(multivariate, specification.clusters)
    elif ratio_result := get_capability(result, SupportsLikelihoodRatio):
        ratio_result.verify_sample()
    return replace(model, _specification=specification, _result=result)


def _verify_deviance(result: FitResult, sample: Sample) -> None:
    """Raise DataError unless `sample` has the row count and the deviance of `result`."""
    counts = sample.metadata.row_counts
    if counts.used_count != result.nobs:
        raise DataError(
            f"this is not the data that the model was fitted to: it used {result.nobs:,} of "
            f"{result.row_counts.read_count:,} rows, and would use {counts.used_count:,} of "
            f"{counts.read_count:,}."
        )
    deviance = result.compute_deviance(sample)
    tolerance = result.compute_deviance_tolerance(sample)
    if not math.isclose(deviance, result.deviance, rel_tol=_RELATIVE_TOLERANCE, abs_tol=tolerance):
        raise DataError(
            "this is not the data that the model was fitted to: its deviance was "
            f"{result.deviance:.8g}, and would be {deviance:.8g}."
        )


def _verify_meat(result: SupportsWald, clusters: tuple[Variable, ...]) -> None:
    """Raise DataError if the row order or the `clusters` change the sandwich's meat.

    The deviance depends on neither.
    """
    options = replace(result.covariance_options, clusters=clusters)
    if not (clusters or options.kind == "HAC"):
        return
    saved_meat = result.covariance.meat
    meat = apply_robust_covariance(result, options).covariance.meat
    assert saved_meat is not None and meat is not None
    factor_norm, rounding = math.sqrt(abs(saved_meat).max(initial=0.0)), result.residual_tolerance
    tolerance = _RELATIVE_TOLERANCE * factor_norm**2 + rounding * (rounding + 2 * factor_norm)
    if (abs(meat - saved_meat) > tolerance).any():
        raise DataError(
            "this is not the data that the model was fitted to: its rows are in "
            f"{'other clusters' if clusters else 'another order'}, so its standard errors "
            "would differ. If cluster labels such as 01 and 1 were read as one, fit it again."
        )
