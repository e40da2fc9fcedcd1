"""The public result of a best-subsets search."""

from dataclasses import replace
from typing import Any, Protocol, Self

lazy from matplotlib.figure import Figure

from formreg.api.entry_points import attach_metadata, mark_members_public
from formreg.data.metadata import SourceMetadata
from formreg.estimators.base import FitResult, require_capability
from formreg.estimators.protocols import SupportsLikelihood
from formreg.selection.best_subsets import BestSubsetsResult, BestSubsetsSearch
from formreg.selection.criteria import SubsetCriterion
from formreg.selection.search import ModelSearch
from formreg.tables.blocks import DocumentBlock
from formreg.tables.document import Document
from formreg.tables.table import Table
lazy from formreg.reporting.plots.canvas import AxesLike
lazy from formreg.reporting.plots.dispatch import draw_figure
lazy from formreg.reporting.plots.selection_paths import build_best_subsets_plot


class SearchableModel(Protocol):
    """The members of `Model` that a search result uses."""

    @property
    def _result(self) -> FitResult: ...

    def _create_selected_model(
        self, search: ModelSearch, result: FitResult, path: Table
    ) -> Self: ...


@mark_members_public
class BestSubsets[ModelType: SearchableModel](Document):
    """The best model of each size, from `Model.best_subsets`.

    Attributes
    ----------
    table : Table
        One row for each size, with the terms and the criteria of its best model.
    proven : bool
        False if the time limit stopped the search.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
    >>> fr.lm("y ~ x + g", data).best_subsets().proven
    True
    """

    def __init__(self, search: BestSubsetsSearch, model: ModelType) -> None:
        self._search = search
        self._model = model
        self._subsets = BestSubsetsResult(search, self._start)
        self.table = self._subsets.build_table()
        self.proven = self._subsets.proven
        attach_metadata(self.table, self._source_metadata)

    def __getstate__(self) -> dict[str, Any]:
        """Keep the selected terms, but not the scope, which references all the data."""
        return vars(self) | {"_subsets": self._subsets.models_by_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._subsets = BestSubsetsResult(self._search, self._start, state["_subsets"])

    @property
    def _start(self) -> SupportsLikelihood:
        """The result whose terms are searched."""
        return require_capability(self._model._result, SupportsLikelihood, "best_subsets")

    @property
    def _source_metadata(self) -> SourceMetadata:
        """What the fit recorded about its data files."""
        return self._model._result.spec.source_metadata

    def best(self, criterion: SubsetCriterion = "bic", *, size: int | None = None) -> ModelType:
        """Fit the best model by a criterion, or the best model of one size.

        Parameters
        ----------
        criterion : {"aic", "bic", "cp", "adj_r2"}, default "bic"
            The criterion that chooses among the sizes. "cp" and "adj_r2" require least squares.
        size : int, optional
            The rank of the model, without the intercept. It overrides `criterion`.

        Returns
        -------
        Model
            A model of the class that was searched. Its `path` is `table`.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x + g", data).best_subsets().best(size=1).terms
        ['x']
        """
        search = replace(self._search, criterion=criterion, size=size)
        result = self._subsets.fit_selected_model(search)
        return self._model._create_selected_model(search, result, self.table)

    def plot(self, *, ax: AxesLike | None = None) -> Figure:
        """Plot each criterion against the model size. This requires the 'plot' extra.

        Parameters
        ----------
        ax : Axes or sequence of Axes, optional
            The matplotlib Axes to draw on, one for each panel. The default is a new pyplot figure.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> from matplotlib import pyplot
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> figure = fr.lm("y ~ x + g", data).best_subsets().plot()
        >>> pyplot.close(figure)
        """
        return draw_figure(build_best_subsets_plot(self.table), ax)

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the blocks of `table`."""
        return self.table.build_blocks()
