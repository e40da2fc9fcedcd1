"""The public members of every model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from formreg.api.argument_types import DataArgument, RowArgument
from formreg.api.entry_points import mark_members_public
from formreg.api.model_matrix import build_fitted_design
from formreg.api.registry import fit_model
from formreg.api.specification import ModelSpecification
from formreg.data.chunk import DataSource
from formreg.data.columns import convert_index_to_list
from formreg.data.metadata import SourceMetadata
from formreg.data.values import format_level
from formreg.design.spec import DesignSpec
from formreg.errors import OptionError
from formreg.estimators.base import FitResult, ResidualKind, get_capability, require_capability
from formreg.estimators.protocols import (
    SupportsCategories,
    SupportsCoefficients,
    SupportsOutcomes,
    SupportsScores,
    SupportsWald,
)
from formreg.formula.formula import Formula
from formreg.formula.hierarchy import iterate_missing_margins
from formreg.formula.terms import Variable
from formreg.labels import create_string_index
from formreg.numerics.arrays import Array
from formreg.overwrite import PathLike
from formreg.reporting.context import ReportContext
from formreg.reporting.summary import Summary
from formreg.reporting.table_options import Statistic, TableOptions, TermSelection
from formreg.selection.search import ModelSearch, SelectionRecord
from formreg.tables.table import Table
lazy from formreg.api.best_subsets import BestSubsets
lazy from formreg.api.bootstrap import Bootstrap
lazy from formreg.api.bootstrap_run import run_bootstrap
lazy from formreg.api.pickling import minimize_state
lazy from formreg.api.prediction import predict_data
lazy from formreg.api.r_keywords import check_r_keywords
lazy from formreg.api.saving import save_model
lazy from formreg.estimators.resampling import BootstrapMethod
lazy from formreg.postestimation.classification import compute_pseudo_r2, tabulate_outcomes
lazy from formreg.postestimation.diagnostics.influence import (
    INFLUENCE_MEASURES,
    compute_influence_measures,
)
lazy from formreg.postestimation.prediction import IntervalKind, PredictionOptions, PredictionScale
lazy from formreg.reporting.model_table import ModelTable
lazy from formreg.reporting.plots.canvas import AxesLike
lazy from formreg.reporting.plots.dispatch import plot_model
lazy from formreg.selection.best_subsets import BestSubsetsSearch
lazy from formreg.selection.scope import TermsArgument, format_terms_argument

type PlotKind = Literal[
    "diagnostics",
    "fit",
    "effects",
    "coefficients",
    "added_variable",
    "partial_residual",
    "residual_order",
    "correlations",
    "random_effects",
    "roc",
    "calibration",
    "binned_residuals",
    "path",
    "cv",
]

# A Series or, from a model with several outcomes, a DataFrame with a column for each.
type RowValues = pd.Series[float] | Any

_COVARIANCE_OPTIONS = frozenset({"vcov", "cluster", "lags"})


class UndefinedMemberError(OptionError, AttributeError):
    """A member that the model's estimator lacks. As an AttributeError, it suits `hasattr`."""


def _is_model_member(name: str, model_class: type | None = None) -> bool:
    """Return whether `model_class`, by default `Model`, or any subclass has the member `name`."""
    model_class = model_class or Model
    subclasses: list[type] = model_class.__subclasses__()
    return hasattr(model_class, name) or any(_is_model_member(name, cls) for cls in subclasses)


@mark_members_public
@dataclass(frozen=True, eq=False, repr=False)
class Model[Result: FitResult]:
    """The base class of fitted models.

    Fitting functions such as `lm` create models. A model is immutable: `update` returns a new one.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
    >>> isinstance(fr.lm("y ~ x", data), fr.Model)
    True
    """

    _specification: ModelSpecification[Result]
    _result: Result
    _selection: SelectionRecord | None = None
    # The residual quartiles of a loaded model, which has no rows to compute them from.
    _saved_quartiles: Sequence[float] | None = field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        mark_members_public(cls)

    def __getstate__(self) -> dict[str, object]:
        specification, result, selection = minimize_state(
            self._specification, self._result, self._selection
        )
        return {
            "_specification": specification,
            "_result": result,
            "_selection": selection,
            "_saved_quartiles": self._saved_quartiles,
        }

    # Hidden from type checkers, which would otherwise accept any attribute name.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Name the estimator in the error for a member that only other models have."""
            if name.startswith("_") or hasattr(type(self), name) or not _is_model_member(name):
                return object.__getattribute__(self, name)
            estimator_name = self._result.estimator_name
            raise UndefinedMemberError(f"{name} is not defined for a model from {estimator_name}.")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return self.summary().format_brief()

    @property
    def _source_metadata(self) -> SourceMetadata:
        """What the fit recorded about its data files."""
        return self._result.spec.source_metadata

    @property
    def _report_context(self) -> ReportContext:
        """The input of summaries, plots and reports."""
        specification = self._specification
        return ReportContext(
            self._result,
            str(specification),
            self._selection,
            self._saved_quartiles,
            specification.subset,
        )

    def _fit_training_fold(self, rows: DataSource, weights: Variable | None) -> FitResult:
        """Repeat the fit, with its tuning and searches, on training `rows` with `weights`."""
        specification, selection = replace(self._specification, weights=weights), self._selection
        full_sample, full_spec = self._result.require_sample(), self._result.spec
        if selection is not None:
            specification = replace(specification, formula=selection.start_formula)
        needs_covariance = selection is not None and selection.uses_tests
        estimator = specification.estimator.adapt_to_training_fold(full_sample, needs_covariance)
        sample = specification.build_fold_sample(rows, full_spec)
        spec = DesignSpec.learn_from_sample(specification.formula, sample, full_spec)
        result = estimator.fit(spec, sample)
        if selection is None:
            return result
        start = require_capability(result, SupportsWald, "model selection")
        return selection.repeat_searches(start, full_sample)

    def _create_selected_model(self, search: ModelSearch, result: FitResult, path: Table) -> Self:
        """Return the model with the `result` that `search` selected, starting from this one."""
        specification, previous = self._specification, self._selection
        if previous is None:
            selection = SelectionRecord(self.formula, (search,), path)
        else:
            selection = SelectionRecord(previous.start_formula, (*previous.searches, search), path)
        if result.sample is None:
            extra_variables = (*specification.extra_variables, *self.formula.variables)
        else:
            extra_variables = result.sample.frame_spec.predictors
        formula, hierarchy = result.spec.formula, specification.hierarchy
        if hierarchy != "as_written" and any(iterate_missing_margins(formula, result.column_kinds)):
            # Otherwise a refit would restore the margins that the search was allowed to drop.
            hierarchy = "as_written"
        specification = replace(
            specification,
            written_formula=formula,
            formula=formula,
            hierarchy=hierarchy,
            extra_variables=extra_variables,
            saved_text="",
        )
        return type(self)(specification, cast("Result", result), selection)

    @cached_property
    def _coefficient_index(self) -> "pd.Index[Any]":
        """The labels of the coefficients."""
        result = require_capability(self._result, SupportsCoefficients, "coef")
        return result.coefficient_labels.create_index()

    def _create_coefficient_series(self, values: Array, name: str) -> "pd.Series[float]":
        """Return a copy of `values`, indexed by coefficient."""
        return pd.Series(values, self._coefficient_index.view(), name=name, copy=True)

    def _get_row_index(self, purpose: str) -> "pd.Index[Any]":
        """Return the index of the used rows, or raise DataError naming `purpose`."""
        return self._result.get_frame(purpose).index.view()

    def _create_row_series(self, values: Array, name: str) -> RowValues:
        """Return `values`, without a copy, indexed by used row, with a column for each outcome."""
        if values.ndim > 1:
            outcomes = require_capability(self._result, SupportsOutcomes, name).outcomes
            return pd.DataFrame(values.T, self._get_row_index(name), pd.Index(outcomes), copy=False)
        return pd.Series(values, self._get_row_index(name), name=name, copy=False)

    @cached_property
    def _fitted_values(self) -> Array:
        """The fitted means."""
        return self._result.compute_fitted_values()

    @cached_property
    def _default_residuals(self) -> Array:
        """Deviance residuals for a GLM family with one outcome, and else response residuals."""
        has_family = self._result.response.has_family
        has_levels = get_capability(self._result, SupportsCategories) is not None
        kind: ResidualKind = "deviance" if has_family and not has_levels else "response"
        return self._result.compute_residuals(kind)

    @property
    def formula(self) -> Formula:
        """The fitted formula, with any dot expanded."""
        return self._result.spec.formula

    @property
    def terms(self) -> list[str]:
        """The labels of the terms, without the intercept."""
        return self.formula.terms

    @property
    def nobs(self) -> int:
        """The number of rows used; for `polr` and `multinom`, the rounded sum of their weights."""
        return self._result.observation_count

    @property
    def fitted(self) -> RowValues:
        """The fitted mean of each row used; a DataFrame if there are several outcomes."""
        return self._create_row_series(self._fitted_values.copy(), "fitted")

    @property
    def residuals(self) -> RowValues:
        """The response minus the fitted values; for a GLM family, the deviance residuals."""
        return self._create_row_series(self._default_residuals.copy(), "residuals")

    @property
    def auc(self) -> float:
        """The area under the ROC curve of the fitted probabilities, for a binomial family."""
        return tabulate_outcomes(self._result, "auc").compute_auc()

    @property
    def brier(self) -> float:
        """The mean squared error of the fitted probabilities, for a binomial family."""
        return tabulate_outcomes(self._result, "brier").compute_brier_score()

    @property
    def pseudo_r2(self) -> float:
        """McFadden's R², against a model with one common probability, for a binomial family."""
        return compute_pseudo_r2(self._result)

    def model_matrix(self, data: DataArgument | None = None) -> Any:
        """Build the design matrix, with the levels and transforms that the fit learned.

        Parameters
        ----------
        data : table, optional
            Any data that `lm` accepts. The default is the rows used in the fit.

        Returns
        -------
        DataFrame
            One column for each design column, with the data's index. A row of `data` is NaN if an
            input is missing. Dask data gives a lazy Dask collection.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ center(x)", data).model_matrix({"x": [10]})
           Intercept  center(x)
        0        1.0        7.0
        """
        return build_fitted_design(self._result, data)

    def resid(self, kind: ResidualKind = "deviance") -> RowValues:
        """Return the residuals of the given kind.

        Parameters
        ----------
        kind : {"deviance", "pearson", "response", "working"}, default "deviance"
            The definition, as in R's `residuals.glm`. Deviance and Pearson residuals are
            multiplied by the square root of the row's weight.

        Returns
        -------
        Series or DataFrame
            One value for each row used, with the data's index. A model with several outcomes
            gives a column for each.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).resid("response").round(2).tolist()
        [0.1, -0.17, 0.16, -0.21, 0.12]
        """
        return self._create_row_series(self._result.compute_residuals(kind), "residuals")

    def augment(self) -> pd.DataFrame:
        """Return the rows used, with their fitted values, residuals and influence measures.

        Returns
        -------
        DataFrame
            The data's columns, then fitted, residuals and, if the model supports `influence`,
            its columns. An added column whose name is in the data gets a leading dot.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).augment()["leverage"].round(2).tolist()
        [0.6, 0.3, 0.2, 0.3, 0.6]
        """
        frame = self._result.get_frame("augment")
        table = frame.chunk.to_pandas().take(frame.used_indices)
        columns = {"fitted": self._fitted_values, "residuals": self._default_residuals}
        if outcome_result := get_capability(self._result, SupportsOutcomes):
            columns = {
                f"{format_level(outcome)}:{name}": row_values
                for name, values in columns.items()
                for outcome, row_values in zip(outcome_result.outcomes, values, strict=True)
            }
        if result := get_capability(self._result, SupportsScores):
            columns |= zip(INFLUENCE_MEASURES, compute_influence_measures(result), strict=True)
        names, existing_names = [], set(convert_index_to_list(table.columns))
        for name in columns:
            while name in existing_names:
                name = f".{name}"
            names.append(name)
        added = pd.DataFrame(
            np.array(list(columns.values())).T, table.index, create_string_index(names), copy=False
        )
        return pd.concat([table, added], axis=1)

    def summary(self) -> Summary:
        """Return the summary, in R's layout.

        Returns
        -------
        Summary
            The call, residual quartiles, coefficients, fit statistics and notes. Print it, or
            write it to a file with its `save` method.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).summary().coefficients.columns
        ['estimate', 'se', 'statistic', 'p_value']
        """
        return Summary(self._report_context)

    def table(
        self,
        *,
        statistic: Statistic = "ci",
        level: float = 0.95,
        exponentiate: bool = False,
        keep: TermSelection = None,
        omit: TermSelection = None,
        labels: Mapping[str, str] | None = None,
        rename: Mapping[str, str] | None = None,
        stars: bool | Mapping[float, str] = True,
        digits: int = 3,
        caption: str | None = None,
        label: str | None = None,
    ) -> Table:
        """Tabulate the coefficients for publication, with their intervals and p-values.

        Parameters
        ----------
        statistic : {"ci", "se", "p"}, default "ci"
            The column between the estimate and the p-value: the Wald interval, the standard
            error, or none.
        level, exponentiate, keep, omit, labels, rename, stars, digits, caption, label
            As in `compare`.

        Returns
        -------
        Table
            The columns estimate, se, p_value, lower and upper, with one row for each coefficient.
            A model without standard errors has only estimates. Fit statistics are printed below.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> table = fr.lm("y ~ x", data).table(labels={"x": "Dose"}, keep="x", stars=False)
        >>> str(table).splitlines()[1].split()
        ['Dose', '0.970', '[0.766,', '1.174]', '0.000625']
        """
        require_capability(self._result, SupportsCoefficients, "table", "Use summary().")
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
        return ModelTable(self._report_context, options, [statistic])

    def predict(
        self,
        data: "DataArgument | pd.Series[Any] | None" = None,
        interval: IntervalKind | None = None,
        level: float = 0.95,
        *,
        scale: PredictionScale = "response",
        se: bool = False,
        weights: RowArgument | None = None,
        to: PathLike | None = None,
    ) -> Any:
        """Predict the response for each row of `data`.

        Parameters
        ----------
        data : table or Series, optional
            Any data that `lm` accepts, or one row as a Series. The default is the training rows.
        interval : {"confidence", "prediction"}, optional
            Add an interval for the mean, or for a new observation. "confidence" requires a model
            with standard errors, and "prediction" a model from `lm`.
        level : float, default 0.95
            Confidence level of `interval`.
        scale : {"response", "link", "class"}, default "response"
            Predict the mean, the linear predictor, or the most probable level of a categorical
            response. A transform of the response, as in ``log(y) ~ x``, is not inverted.
        se : bool, default False
            Add the standard error of the predicted mean.
        weights : float, str or array-like, optional
            Inverse variances of the new rows, for ``interval="prediction"``. The default
            evaluates the fit's weights expression on `data`.
        to : str or path-like, optional
            A .csv or .parquet file to write the predictions to, chunk by chunk.

        Returns
        -------
        Series, DataFrame or None
            A Series named fit or, with `interval` or `se`, a DataFrame with the columns fit,
            lower, upper and se as requested. A row is NaN if an input is missing or its
            prediction is not estimable. Dask data gives a lazy Dask collection; `to` gives None.
            Several responses or levels give a DataFrame with a column for each outcome or, with
            `interval` or `se`, for each (statistic, outcome).

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).predict({"x": [6]}, interval="prediction").round(2)
            fit  lower  upper
        0  5.95   5.02   6.88
        """
        options = PredictionOptions(interval, level, scale, se, self._specification.weights)
        return predict_data(self._result, options, data, weights, to)

    def update(self, formula: str | Formula | None = None, **options: object) -> Self:
        """Refit the model with another formula, other options or other data.

        Parameters
        ----------
        formula : str or Formula, optional
            The new formula, in which a dot means that side of the current formula, as in
            ``". ~ . + z"``. The default is the current formula.
        **options
            New values of any keyword of the fitting function, including `data`. `subset` may be a
            boolean Series with the index of `residuals`, which then selects among the used rows.

        Returns
        -------
        Model
            A new model from the same function. A selected model keeps its `path` only if the
            change cannot affect the selection.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).update(". ~ . + I(x**2)", subset="x > 1").terms
        ['x', 'I(x**2)']
        """
        specification, selection = self._specification, self._selection
        parameters = {"formula", "data", *specification.options}
        check_r_keywords(specification.estimator.name, options, parameters)
        new_formula = None if formula is None else self.formula.update(formula)
        if "subset" in options and "data" not in options:
            options["subset"] = _expand_used_row_mask(self._result, options["subset"])
        request = specification.create_request(new_formula, options)
        # A selection depends on the rows, weights and family and, if it used tests, the covariance.
        changed_options = set(options)
        if selection is not None and not selection.uses_tests:
            changed_options -= _COVARIANCE_OPTIONS
        if new_formula is not None or changed_options:
            return cast("Self", fit_model(request))
        request = replace(request, extra_variables=specification.extra_variables)
        return cast("Self", fit_model(request, selection))

    def best_subsets(
        self,
        max_size: int | None = None,
        keep: TermsArgument = None,
        *,
        protect_powers: bool = True,
        time_limit: float | None = None,
    ) -> BestSubsets[Self]:
        """Find the best subset of the terms for each model size, by branch and bound.

        Subsets consist of whole terms and respect the hierarchy. The size of a model is its rank,
        without the intercept. This requires a model with a likelihood, from `lm` or `glm`.

        Parameters
        ----------
        max_size : int, optional
            The largest size to search. The default is all sizes.
        keep : str, Formula or iterable of str, optional
            Terms that every subset contains.
        protect_powers : bool, default True
            Treat lower powers as margins, so that ``I(x**2)`` requires ``x``.
        time_limit : float, optional
            Seconds after which to warn and return the best subsets found. The default is no limit.

        Returns
        -------
        BestSubsets

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x + g", data).best_subsets().table["terms"].tolist()
        ['x', 'x + g']
        """
        search = BestSubsetsSearch(
            max_size, format_terms_argument(keep, "keep"), protect_powers, time_limit
        )
        return BestSubsets(search, self)

    def bootstrap(
        self,
        replicates: int = 2000,
        *,
        seed: int = 0,
        method: BootstrapMethod | None = None,
        cluster: RowArgument | None = None,
    ) -> Bootstrap:
        """Repeat the fit, with any search or tuning, on samples drawn from the data.

        The rows must be in memory. Levels and transforms, such as a spline's knots, are those of
        the original fit, so that a coefficient has the same meaning in every replicate.

        Parameters
        ----------
        replicates : int, default 2000
            The number of samples.
        seed : int, default 0
            Determines the samples.
        method : {"case", "residual", "wild", "parametric"}, optional
            Resample rows, resample residuals, multiply each residual by a random sign, or simulate
            from the model. The default is "case", and "parametric" for a mixed model. Not every
            estimator supports every method.
        cluster : str or array-like, optional
            A column name, an expression, or a label for each row. "case" and "wild" then treat
            each cluster as one unit. The default is the model's own clusters or groups.

        Returns
        -------
        Bootstrap
            The `replicates`, `se`, `confint`, `failure_count`, `selection_frequency` and `plot`.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": range(20), "y": [x + x % 3 for x in range(20)]}
        >>> fr.lm("y ~ x", data).bootstrap().se.round(2)["x"].item()
        0.03
        """
        return Bootstrap(run_bootstrap(self, replicates, seed, method, cluster))

    def save(self, path: PathLike) -> None:
        """Write the model to a JSON file, which `load` reads.

        The file contains no code. Only a model from `knn` stores rows.

        Parameters
        ----------
        path : str or path-like
            Output file. An existing file is replaced atomically, unless the data came from it.

        Examples
        --------
        >>> import tempfile
        >>> import formreg as fr
        >>> model = fr.lm("y ~ x", {"x": [1, 2, 3], "y": [1, 2, 4]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.save(f"{directory}/model.json")
        """
        save_model(self._specification, self._report_context, path)

    def plot(
        self,
        kind: PlotKind = "diagnostics",
        *,
        x: str | None = None,
        by: str | None = None,
        ax: AxesLike | None = None,
    ) -> Figure:
        """Draw a plot of the model. This requires the 'plot' extra.

        Parameters
        ----------
        kind : str, default "diagnostics"
            Every model has "diagnostics", "fit", "effects" and "residual_order". Depending on
            the estimator, there are also "coefficients", "added_variable", "partial_residual",
            "correlations", "path" (of a search or a penalty) and "cv". A binomial model has
            "roc", "calibration" and "binned_residuals".
        x : str, optional
            The variable on the horizontal axis, for "fit", "effects", "added_variable" and
            "partial_residual". The default is the first covariate for "fit", and otherwise one
            panel for each.
        by : str, optional
            The variable whose values get separate curves, for "fit" and "effects".
        ax : Axes or sequence of Axes, optional
            The matplotlib Axes to draw on, one for each panel. The default is a new pyplot figure.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> import formreg as fr
        >>> model = fr.lm("y ~ x", {"x": [1, 2, 3, 4], "y": [1, 2, 4, 3]})
        >>> model.plot("fit", ax=Figure().subplots()).axes[0].get_xlabel()
        'x'
        """
        return plot_model(self._report_context, kind, x, by, ax)


def _expand_used_row_mask(result: FitResult, subset: object) -> object:
    """Return a mask of the whole table if `subset` is a mask of the used rows, else `subset`."""
    is_mask = isinstance(subset, pd.Series) and subset.dtype == bool
    if not (is_mask and result.sample is not None and result.sample.is_in_memory):
        return subset
    frame, used_row_mask = result.get_frame(), cast("pd.Series[bool]", subset)
    if not used_row_mask.index.equals(frame.index):
        return subset
    mask = np.zeros(frame.chunk.table_row_count, dtype=bool)
    mask[frame.table_indices] = used_row_mask.to_numpy()
    return mask
