"""`group_lasso` and its model class."""

from collections.abc import Sequence

from formreg.api.argument_types import (
    DataArgument,
    Environment,
    FormulaArgument,
    HierarchyPolicy,
    MissingPolicy,
    RowArgument,
)
from formreg.api.entry_points import mark_public
from formreg.api.estimators.regularized import PenalisedModel
from formreg.api.pipeline import run_pipeline
from formreg.api.registry import register_estimator
from formreg.api.specification import FitRequest
from formreg.estimators.group_lasso.estimator import GroupLassoEstimator
from formreg.estimators.group_lasso.result import GroupLassoResult
from formreg.estimators.regularized.estimators import PenaltyArgument
from formreg.estimators.tuning.folds import FoldsArgument
from formreg.numerics.arrays import Array


class GroupLassoModel(PenalisedModel[GroupLassoResult]):
    """A penalised fit that selects whole terms, from `group_lasso`.

    Examples
    --------
    >>> data = {"g": ["a", "a", "b", "b"], "x": [-1, 1, -1, 1], "y": [0, 1, 6, 7]}
    >>> group_lasso("y ~ g * x", data, penalty=1).selected_terms
    ['g']
    """

    @property
    def selected_terms(self) -> list[str]:
        """The labels of the terms with an effect, and of their margins, in formula order."""
        return [term.label for term in self._result.selected_terms]


@mark_public
def group_lasso(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    penalty: PenaltyArgument = "min",
    penalties: Sequence[float] | Array | None = None,
    folds: FoldsArgument = None,
    seed: int = 0,
    weights: RowArgument | None = None,
    subset: RowArgument | None = None,
    missing: MissingPolicy = "drop",
    hierarchy: HierarchyPolicy = "as_written",
    env: Environment | None = None,
) -> GroupLassoModel:
    """Fit least squares with a penalty that selects whole terms, each with its margins.

    Each term's columns are residualised against the intercept and the term's margins, and
    orthonormalised to Q'Q / n = I. The coefficients theta of those columns minimise::

        RSS / (2 * n) + penalty * sum(sqrt(rank[t]) * norm(theta[t]) for t in terms)

    The fit depends on no contrast coding, unit or origin. `coef` is in the formula's columns.

    Parameters
    ----------
    formula, data
        As in `lm`.
    penalty, penalties, folds, seed
        As in `elastic_net`. Each training fold is orthonormalised separately.
    weights, subset, missing, hierarchy, env
        As in `lm`. The weights are scaled to mean 1.

    Returns
    -------
    GroupLassoModel

    Raises
    ------
    FormulaError
        If the formula lacks the intercept or a margin. ``hierarchy="complete"`` adds the margins.

    Examples
    --------
    >>> data = {"g": ["a", "a", "b", "b"], "x": [-1, 1, -1, 1], "y": [0, 1, 6, 7]}
    >>> group_lasso("y ~ g + x", data, penalty=1).coef.round(6).to_dict()
    {'Intercept': 1.5, 'g[T.b]': 4.0, 'x': 0.0}
    """
    estimator = GroupLassoEstimator(penalty=penalty, penalties=penalties, folds=folds, seed=seed)
    request = FitRequest(estimator, formula, data, weights, subset, missing, hierarchy, env)
    return GroupLassoModel(*run_pipeline(request))


register_estimator(group_lasso, GroupLassoEstimator, GroupLassoModel)
