"""`knn` and its model class."""

from typing import Literal

from formreg.api.argument_types import (
    DataArgument,
    Environment,
    FormulaArgument,
    HierarchyPolicy,
    MissingPolicy,
    RowArgument,
)
from formreg.api.entry_points import mark_public
from formreg.api.pipeline import run_pipeline
from formreg.api.registry import register_estimator
from formreg.api.specification import FitRequest
from formreg.api.tuned import TunedModel
from formreg.estimators.neighbors.estimator import NeighborsEstimator
from formreg.estimators.neighbors.result import NeighborsResult
from formreg.estimators.tuning.folds import FoldsArgument


class NeighboursModel(TunedModel[NeighborsResult]):
    """A nearest-neighbours regression, from `knn`.

    Examples
    --------
    >>> knn("y ~ x", {"x": [1, 2, 4, 8], "y": [1, 2, 4, 8]}, folds="loo").k
    1
    """

    @property
    def k(self) -> int:
        """The given or the cross-validated number of neighbours."""
        return int(self._result.parameter_value)


@mark_public
def knn(
    formula: FormulaArgument,
    data: DataArgument,
    k: int | Literal["cv"] = "cv",
    *,
    folds: FoldsArgument = None,
    seed: int = 0,
    standardize: bool = True,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> NeighboursModel:
    """Fit a regression that predicts the mean response of the `k` nearest training rows.

    The distance is Euclidean, between rows of the design matrix.

    Parameters
    ----------
    formula, data
        As in `lm`. The data must be in memory.
    k : int or "cv", default "cv"
        The number of neighbours. "cv" minimises the cross-validated error over 1 to at most 100.
    folds : int, str or array-like, optional
        The number of folds, "loo" for leave-one-out, a column name, or one fold label for each
        row. The default is 10, or the row count if that is smaller.
    seed : int, default 0
        The seed of the random assignment of rows to a number of folds.
    standardize : bool, default True
        Scale the columns to unit variance before computing distances.
    weights : str or array-like, optional
        Weights in the mean of the neighbours, in the forms that `lm` accepts.
    subset, missing, hierarchy, env
        As in `lm`.

    Returns
    -------
    NeighboursModel

    Examples
    --------
    >>> knn("y ~ x", {"x": [1, 2, 9], "y": [3, 5, 40]}, k=2).predict({"x": [0]}).tolist()
    [4.0]
    """
    estimator = NeighborsEstimator(k=k, folds=folds, seed=seed, standardize=standardize)
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return NeighboursModel(*run_pipeline(request))


register_estimator(knn, NeighborsEstimator, NeighboursModel)
