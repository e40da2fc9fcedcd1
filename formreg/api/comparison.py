"""Functions of several models: cross-validation, comparison and reports."""

from collections.abc import Mapping, Sequence
from typing import Any

lazy from matplotlib.figure import Figure

from formreg.api.entry_points import mark_public
from formreg.api.model import Model
from formreg.errors import ComparisonError, OptionError
from formreg.estimators.tuning.folds import FoldOptions, FoldsArgument
from formreg.overwrite import PathLike
from formreg.reporting.table_options import Statistic, TableOptions, TermSelection
from formreg.tables.document import Document
from formreg.tables.table import Table
lazy from formreg.reporting.comparison import ComparisonTable
lazy from formreg.reporting.report import Report
lazy from formreg.selection.cross_validation import build_cross_validation_table
lazy from formreg.selection.out_of_fold import CandidateModel


def _require_models(function_name: str, models: Sequence[object]) -> None:
    """Raise ComparisonError unless `models` is a non-empty sequence of fitted models."""
    for model in models or [None]:
        if not isinstance(model, Model):
            is_path = function_name == "report" and isinstance(model, str)
            raise ComparisonError(
                f"{function_name} takes fitted models, each as its own argument, not "
                f"{type(model).__name__}." + (" Give a file's name as path=." if is_path else "")
            )


def _resolve_labels(names: Sequence[str] | None, default_labels: list[str]) -> list[str]:
    """Return the validated `names` argument, or `default_labels` if it is None."""
    if names is None:
        return default_labels
    model_count = len(default_labels)
    if not (isinstance(names, list | tuple) and len(set(names)) == len(names) == model_count):
        raise OptionError(
            f"names must be a list of {model_count} different names, one for each model."
        )
    return list(map(str, names))


@mark_public
def cross_validate(
    *models: Model[Any],
    folds: FoldsArgument = None,
    seed: int = 0,
    names: Sequence[str] | None = None,
) -> Table:
    """Estimate each model's prediction error by cross-validation, on the same folds.

    Each training fold relearns the transforms, and repeats any selection or tuning that led to
    the model.

    Parameters
    ----------
    *models : Model
        One or more models with the same rows and response.
    folds : int, str or array-like, optional
        The number of folds, "loo" for leave-one-out, a column name, or one fold label for each
        row. The default is 10, or the row count if that is smaller.
    seed : int, default 0
        The seed of the random assignment of rows to a number of folds.
    names : list or tuple of str, optional
        A distinct label for each model. The default is its number and a short description.

    Returns
    -------
    Table
        One row for each model, with the columns mse, rmse and se, the standard error of mse. With
        a GLM, there are also deviance and deviance_se. With a binomial family, there are also auc,
        of the pooled out-of-fold probabilities, and error_rate, at the threshold 0.5. `polr` and
        `multinom` add error_rate for the most probable level.

    Examples
    --------
    >>> import formreg as fr
    >>> model = fr.lm("y ~ 1", {"y": [1, 2, 3]})
    >>> fr.cross_validate(model, folds="loo")["mse"].round(6).tolist()
    [1.5]
    """
    _require_models("cross_validate", models)
    labels = _resolve_labels(
        names,
        [f"{index + 1}. {model._report_context.short_name}" for index, model in enumerate(models)],
    )
    candidates = [
        CandidateModel(label, model._result, model._fit_training_fold, model._selection is None)
        for label, model in zip(labels, models, strict=True)
    ]
    return build_cross_validation_table(candidates, FoldOptions(folds, seed))


@mark_public
def compare(
    *models: Model[Any],
    names: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    digits: int = 3,
    stars: bool | Mapping[float, str] = True,
    exponentiate: bool = False,
    statistic: Statistic = "se",
    level: float = 0.95,
    keep: TermSelection = None,
    omit: TermSelection = None,
    labels: Mapping[str, str] | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> Table:
    """Tabulate the estimates, standard errors and fit statistics of models side by side.

    Parameters
    ----------
    *models : Model
        One or more models, which need not be nested.
    names : list or tuple of str, optional
        A distinct column label for each model. The default is "(1)", "(2)" and so on.
    rename : mapping of str to str, optional
        The labels to print, by the name of a coefficient or of its variable.
    digits : int, default 3
        Decimal places of the printed estimates and standard errors. Small values get more.
    stars : bool or mapping of float to str, default True
        Print significance stars, or these symbols by p-value threshold, as in ``{0.05: "*"}``.
    exponentiate : bool, default False
        Convert the estimates to odds or rate ratios, with standard errors by the delta method.
    statistic : {"se", "ci", "p"}, default "se"
        What to print below each estimate: its standard error, Wald interval or p-value.
    level : float, default 0.95
        Confidence level of the intervals.
    keep, omit : str or sequence of str, optional
        The terms to show, in this order, or to hide. "Intercept" and the name of a single
        coefficient are also accepted.
    labels : mapping of str to str, optional
        Display names, by column: with ``{"race": "Race"}``, race[T.black] prints as "Race: black".
    caption : str, optional
        The title of the table. In LaTeX, it makes the table a numbered float.
    label : str, optional
        The key of LaTeX's cross-references. A hyphen replaces each special character but "_".

    Returns
    -------
    Table
        One column for each model. Each coefficient has a row for its estimate and a row such as
        "x (se)" for its standard error, or "x (lower)" and "x (upper)", or "x (p)". The fit
        statistics follow.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
    >>> fr.compare(fr.lm("y ~ 1", data), fr.lm("y ~ x", data))["(2)"]["x"].round(2).item()
    0.97
    """
    _require_models("compare", models)
    options = TableOptions(
        statistic=statistic,
        keep=keep,
        omit=omit,
        labels=labels,
        rename=rename,
        stars=stars,
        caption=caption,
        label=label,
        digits=digits,
        exponentiate=exponentiate,
        level=level,
    )
    titles = _resolve_labels(names, [f"({index + 1})" for index in range(len(models))])
    return ComparisonTable([model._report_context for model in models], titles, options)


@mark_public
def report(
    *models: Model[Any],
    path: PathLike | None = None,
    title: str | None = None,
    names: Sequence[str] | None = None,
    include: "Sequence[Document | Figure]" = (),
) -> Document:
    """Build a report with the data, equations, tables, checks and plots of the models.

    This requires the 'plot' extra.

    Parameters
    ----------
    *models : Model
        One or more models. Several models are also compared.
    path : str or path-like, optional
        A file to write the report to, such as "report.html" or "report.docx".
    title : str, optional
        The title. The default names the response.
    names : list or tuple of str, optional
        A distinct label for each model. The default is "Model 1", "Model 2" and so on.
    include : list of Document or matplotlib.figure.Figure, optional
        Tables, other formreg documents and figures, which form the last section in this order.

    Returns
    -------
    Document
        The report, which renders in notebooks and has the output methods of a `Table`.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
    >>> fr.report(fr.knn("y ~ x", data, k=2)).title
    'Regression of y'
    """
    _require_models("report", models)
    labels = _resolve_labels(names, [f"Model {index + 1}" for index in range(len(models))])
    document = Report([model._report_context for model in models], labels, title, include)
    if path is not None:
        for model in models:
            document.protect_inputs(model._source_metadata.input_keys)
        document.save(path)
    return document
