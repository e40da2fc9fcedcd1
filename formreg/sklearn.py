"""Estimators for scikit-learn's pipelines and searches. This requires the 'sklearn' extra."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
lazy from sklearn.utils import Tags
lazy from sklearn.utils.validation import check_is_fitted, column_or_1d

from formreg.api.argument_types import DataArgument, Environment, FormulaArgument
from formreg.api.estimators.categorical import CategoricalModel
from formreg.api.model import Model
from formreg.api.model_matrix import build_new_design, learn_design
from formreg.api.registry import ESTIMATORS, list_function_names
from formreg.data.chunk import Chunk
from formreg.data.files import File
from formreg.data.sources import open_source
from formreg.errors import DataError, FormulaError, OptionError, check_choice, import_extra
from formreg.formula.formula import Formula, convert_partial_formula
from formreg.numerics.arrays import Array

import_extra("sklearn", "sklearn")

__all__ = ["FormulaClassifier", "FormulaRegressor", "FormulaTransformer"]

type Features = DataArgument | ArrayLike


class _FormulaEstimator(BaseEstimator):
    """The handling of `formula` and of the features, which all the estimators share."""

    formula: FormulaArgument

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def _parse_formula(self) -> Formula:
        """Return `formula`, or raise FormulaError if it has a response."""
        source = self.formula
        if isinstance(source, str) and "|" in source.partition("~")[0]:
            # In "x | p ~ z" the tilde follows the endogenous terms, and not a response.
            source = f"~ {source}"
        formula = convert_partial_formula(source)
        if formula.response is not None:
            raise FormulaError(
                f"formula={str(formula)!r} has a response, but {type(self).__name__} takes only "
                "the right-hand side. Pass the response to fit() as y."
            )
        return formula

    def _record_features(self, features: Features) -> pd.DataFrame:
        """Return the training `features` as a DataFrame, and record its columns."""
        table = _convert_features(features)
        self.n_features_in_ = table.shape[1]
        self.feature_names_in_ = np.asarray(table.columns, dtype=object)
        return table

    def _convert_new_features(self, features: Features) -> pd.DataFrame:
        """Return `features` as a DataFrame. An array must have the training column count."""
        table = _convert_features(features)
        if _is_plain_array(features) and table.shape[1] != self.n_features_in_:
            raise DataError(
                f"X has {table.shape[1]:,} columns, but had {self.n_features_in_:,} in fit(). An "
                "array's columns are matched by position, so pass the same ones."
            )
        return table


class _FormulaPredictor(_FormulaEstimator):
    """An estimator that fits a formreg model, which it stores as `model_`."""

    estimator: str
    options: Mapping[str, Any] | None
    model_: Model[Any]

    def _fit_model(
        self,
        features: Features,
        y: Array | pd.Categorical,
        sample_weight: ArrayLike | None,
        **defaults: object,
    ) -> Model[Any]:
        """Fit the response `y`, with `options` taking precedence over `defaults`."""
        check_choice("estimator", self.estimator, list_function_names())
        if not isinstance(self.options, Mapping | None):
            raise OptionError(f"options must be a dict or None, not {self.options!r:.60}.")
        entry, formula = ESTIMATORS[self.estimator], self._parse_formula()
        options = {**defaults, **(self.options or {})}
        option_names = _list_option_names(self.estimator)
        for name in options:
            check_choice(f"a key of options, for {self.estimator},", name, option_names)
        if sample_weight is not None:
            if options.get("weights") is not None:
                raise OptionError("pass either sample_weight or options['weights'], not both.")
            options["weights"] = np.asarray(sample_weight)
        table = self._record_features(features)
        if len(y) != len(table):
            raise DataError(f"y has {len(y):,} values for {len(table):,} rows of X.")
        used_names = {*map(str, table.columns), *formula.list_written_names()}
        response_name = "y"
        while response_name in used_names:
            response_name += "_"
        model: Model[Any] = entry.function(
            f"{response_name} {formula}", table.assign(**{response_name: y}), **options
        )
        return model

    def _predict_means(self, features: Features) -> Array:
        """Return the predicted mean of each row, shape (row_count,)."""
        check_is_fitted(self, "model_")
        return np.array(self.model_.predict(self._convert_new_features(features)))


class FormulaRegressor(RegressorMixin, _FormulaPredictor):
    """A regression model that is defined by the right-hand side of a formula.

    Parameters
    ----------
    formula : str or Formula
        The terms, without a response. A dot means all columns of X.
    estimator : str, default "lm"
        The name of a fitting function, such as "glm" or "lasso".
    options : mapping, optional
        Keywords of that function, such as ``{"family": "poisson"}``.

    Attributes
    ----------
    model_ : Model
        The fitted formreg model.

    Examples
    --------
    >>> X = pd.DataFrame({"x": [1, 2, 3, 4]})
    >>> FormulaRegressor("poly(x, 2)").fit(X, [1, 4, 9, 16]).predict({"x": [5]}).round(6)
    array([25.])
    """

    def __init__(
        self,
        formula: FormulaArgument,
        estimator: str = "lm",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula = formula
        self.estimator = estimator
        self.options = options

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The data. The columns of an array are named x0, x1 and so on.
        y : array-like of shape (n_samples,)
            The response, which is matched to the rows of `X` by position.
        sample_weight : array-like of shape (n_samples,), optional
            The `weights` of the fitting function.

        Returns
        -------
        self
        """
        self.model_ = self._fit_model(X, column_or_1d(y), sample_weight)
        return self

    def predict(self, X: Features) -> Array:
        """Predict the mean response.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            New data.

        Returns
        -------
        ndarray of shape (n_samples,)
            NaN for a row that has a missing value or is not estimable.
        """
        return self._predict_means(X)


class FormulaClassifier(ClassifierMixin, _FormulaPredictor):
    """A classifier that is defined by the right-hand side of a formula.

    Parameters
    ----------
    formula : str or Formula
        The terms, without a response. A dot means all columns of X.
    estimator : str, default "glm"
        The name of a fitting function that has a `family`, such as "lasso", for two classes. For
        any number of classes, "multinom" or "polr".
    options : mapping, optional
        Keywords of that function, such as ``{"link": "probit"}``. Any `family` is "binomial".

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels. A binomial model predicts the probability of the second.
    model_ : Model
        The fitted formreg model.

    Examples
    --------
    >>> X = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6]})
    >>> FormulaClassifier("x").fit(X, list("aababb")).predict({"x": [0, 7]}).tolist()
    ['a', 'b']
    """

    def __init__(
        self,
        formula: FormulaArgument,
        estimator: str = "glm",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula = formula
        self.estimator = estimator
        self.options = options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.estimator in _list_multiclass_names()
        return tags

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The data. The columns of an array are named x0, x1 and so on.
        y : array-like of shape (n_samples,)
            Labels of the classes, which are matched to the rows of `X` by position. For "polr",
            they are numbers or an ordered categorical.
        sample_weight : array-like of shape (n_samples,), optional
            The `weights` of the fitting function.

        Returns
        -------
        self
        """
        codes, classes = pd.factorize(column_or_1d(y), sort=True)
        if self.estimator in _list_multiclass_names():
            # pandas-stubs loses the class of a Categorical in astype.
            response: Any = pd.Categorical.from_codes(codes, classes)
            if isinstance(dtype := getattr(y, "dtype", None), pd.CategoricalDtype):
                response = response.astype(dtype).remove_unused_categories()
            self.model_ = self._fit_model(X, response, sample_weight)
            self._level_indices = response.categories.get_indexer(pd.Index(classes))
        else:
            if len(classes) != 2:
                raise DataError(
                    f"y must have two classes, not {len(classes):,}. For more, use "
                    "estimator='multinom' or scikit-learn's OneVsRestClassifier."
                )
            self._check_family()
            is_event = np.where(codes < 0, np.nan, codes)
            self.model_ = self._fit_model(X, is_event, sample_weight, family="binomial")
        self.classes_ = np.asarray(classes)
        return self

    def _check_family(self) -> None:
        """Raise OptionError unless `estimator` and `options` allow a binomial family."""
        names = [name for name in list_function_names() if "family" in _list_option_names(name)]
        check_choice(
            "estimator, for a classifier,", self.estimator, names + _list_multiclass_names()
        )
        if isinstance(self.options, Mapping):
            family = self.options.get("family", "binomial")
            check_choice("options['family']", family, ("binomial", "quasibinomial"))

    def predict_proba(self, X: Features) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            New data.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns in the order of `classes_`. NaN for a row that has a missing value or is not
            estimable.
        """
        probabilities = self._predict_means(X)
        if probabilities.ndim > 1:
            return probabilities[:, self._level_indices]
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: Features) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            New data, in which every row must have a probability.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        probabilities = self.predict_proba(X)
        if missing_count := np.count_nonzero(np.isnan(probabilities[:, 0])):
            raise DataError(
                f"X has no prediction in {missing_count:,} of its rows, which have missing values "
                "or are not estimable. Impute or drop them, or use predict_proba()."
            )
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])


class FormulaTransformer(TransformerMixin, _FormulaEstimator):
    """The design matrix of a formula, with levels and transforms learned by `fit`.

    Parameters
    ----------
    formula : str or Formula
        The terms, without a response. As in `model_matrix`, the output has an Intercept column
        unless the formula removes it.
    env : mapping, optional
        Functions and constants that the formula uses, by name.

    Examples
    --------
    >>> transformer = FormulaTransformer("g + center(x)").fit({"g": ["a", "b"], "x": [5, 7]})
    >>> transformer.transform({"g": ["b"], "x": [10]})
    array([[1., 1., 4.]])
    >>> transformer.get_feature_names_out().tolist()
    ['Intercept', 'g[T.b]', 'center(x)']
    """

    def __init__(self, formula: FormulaArgument, env: Environment | None = None) -> None:
        self.formula = formula
        self.env = env

    def fit(self, X: Features, y: object = None) -> Self:
        """Learn the levels of the factors and the state of the transforms.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The data. The columns of an array are named x0, x1 and so on.
        y : object, optional
            Ignored.

        Returns
        -------
        self
        """
        spec, frame = learn_design(self._parse_formula(), self._record_features(X), env=self.env)
        self._spec = spec
        self._column_kinds = frame.column_kinds
        return self

    def transform(self, X: Features) -> Array:
        """Build the design matrix.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            New data.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            NaN in a row that has a missing value.
        """
        check_is_fitted(self, "_spec")
        chunk = Chunk(self._convert_new_features(X))
        return np.array(build_new_design(self._spec, self._column_kinds, chunk))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the design columns.

        Parameters
        ----------
        input_features : array-like of str, optional
            Ignored, since the formula names its columns.

        Returns
        -------
        ndarray of shape (n_features_out,)
        """
        check_is_fitted(self, "_spec")
        return np.array(self._spec.column_names, dtype=object)


def _list_multiclass_names() -> list[str]:
    """Return the names of the fitting functions that model any number of classes."""
    return [
        name
        for name in list_function_names()
        if issubclass(ESTIMATORS[name].model_class, CategoricalModel)
    ]


def _list_option_names(estimator: str) -> list[str]:
    """Return the parameters of the fitting function `estimator`, except the formula and data."""
    return list(inspect.signature(ESTIMATORS[estimator].function).parameters)[2:]


def _is_plain_array(features: Features) -> bool:
    """Return whether `features` is an array or a sequence of rows, without column names."""
    if isinstance(features, np.ndarray):
        return not features.dtype.names
    return isinstance(features, list | tuple)


def _convert_features(features: Features) -> pd.DataFrame:
    """Return `features` as a DataFrame. The columns of a plain array are x0, x1 and so on."""
    if isinstance(features, pd.DataFrame):
        return features
    # Converting a file without the formula would merge labels such as 007 and 7.
    if isinstance(features, str | os.PathLike | File):
        raise DataError("X must be in memory, but it is a file. Read it into a DataFrame.")
    if _is_plain_array(features):
        rows = features if isinstance(features, np.ndarray) else np.array(features, dtype=object)
        if rows.ndim != 2:
            raise DataError(
                f"X must have 2 dimensions, not {rows.ndim}. Pass a DataFrame, or rows of equal "
                "length."
            )
        return pd.DataFrame(rows).infer_objects().add_prefix("x")
    source = open_source(features, is_kept=False)
    if not isinstance(source, Chunk):
        raise DataError("X must be in memory, but it is read in chunks. Pass a DataFrame.")
    return source.to_pandas()
