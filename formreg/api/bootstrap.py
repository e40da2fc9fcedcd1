"""The public result of `Model.bootstrap`."""

from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from formreg.api.bootstrap_run import BootstrapRun
from formreg.api.entry_points import mark_members_public
from formreg.errors import (
    OptionError,
    check_choice,
    check_fraction,
    emit_warning,
    format_list,
    format_suggestion,
)
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsCoefficients
from formreg.estimators.resampling import BootstrapMethod
from formreg.labels import create_string_index
from formreg.numerics.arrays import Array
from formreg.resampling.intervals import (
    ConfidenceLimits,
    compute_bca_limits,
    compute_means,
    compute_percentile_limits,
    compute_standard_deviations,
)
from formreg.tables.blocks import DocumentBlock
from formreg.tables.document import Document
from formreg.tables.table import Table
lazy from formreg.reporting.plots.bootstrap import build_bootstrap_plot
lazy from formreg.reporting.plots.canvas import AxesLike
lazy from formreg.reporting.plots.dispatch import draw_figure

type IntervalMethod = Literal["percentile", "bca"]

_PRINTED_LEVEL = 0.95
_MAX_PRINTED_PREDICTIONS = 10


@mark_members_public
class Bootstrap(Document):
    """The bootstrap distribution of a model's coefficients, from `Model.bootstrap`.

    After a search, the coefficients are those of every term in scope. For a model without
    coefficients, from `knn`, they are replaced by the predictions for the training rows.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": range(20), "y": [x + x % 3 for x in range(20)]}
    >>> fr.lm("y ~ x", data).bootstrap(200).replicates.shape
    (200, 2)
    """

    title = "Bootstrap"

    def __init__(self, run: BootstrapRun, is_primary: bool = True) -> None:
        self._run = run
        self._is_primary = is_primary
        self._index, self._columns = run.index, slice(len(run.index))
        if not is_primary:
            self._index = create_string_index(list(run.model._result.get_other_parameters()))
            self._columns = slice(len(run.index), None)
        self.protect_inputs(run.model._result.spec.source_metadata.input_keys)

    @property
    def method(self) -> BootstrapMethod:
        """The resampling method that was used."""
        return self._run.scheme.method

    @property
    def replicates(self) -> pd.DataFrame:
        """The coefficients of each replicate that did not fail, indexed by replicate number."""
        numbers = pd.Index(self._run.fits.indices, name="replicate", copy=True)
        return pd.DataFrame(self._values, numbers, self._index.view(), copy=True)

    @property
    def estimates(self) -> "pd.Series[float]":
        """The coefficients of the original model, with 0 for an unselected one."""
        values = self._run.estimates[self._columns]
        return pd.Series(values, self._index.view(), name="estimate", copy=True)

    @property
    def se(self) -> "pd.Series[float]":
        """The standard deviation of the replicates of each coefficient."""
        values = compute_standard_deviations(self._values)
        return pd.Series(values, self._index.view(), name="se")

    @property
    def bias(self) -> "pd.Series[float]":
        """The mean of the replicates of each coefficient, minus its estimate."""
        return self.estimates.rsub(compute_means(self._values)).rename("bias")

    @property
    def failure_count(self) -> int:
        """The number of replicates that lost a level or rank, separated, or did not converge."""
        return self._run.fits.failure_counts.total()

    @property
    def selection_frequency(self) -> "pd.Series[float] | None":
        """The fraction of the replicates that selected each term; None without selection."""
        if self._run.terms is None:
            return None
        frequencies = self._run.fits.is_selected.mean(axis=0)
        index = create_string_index(self._run.terms)
        return pd.Series(frequencies, index, name="selection_frequency")

    @property
    def other_parameters(self) -> Bootstrap | None:
        """The bootstrap of any variance components, thresholds or tuning parameter, or None."""
        if self._is_primary and len(self._run.estimates) > len(self._index):
            return Bootstrap(self._run, is_primary=False)
        return None

    def confint(self, level: float = 0.95, method: IntervalMethod = "percentile") -> pd.DataFrame:
        """Compute bootstrap confidence intervals, as R's `boot.ci` does.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.
        method : {"percentile", "bca"}, default "percentile"
            Quantiles of the replicates, or quantiles adjusted for bias and skewness. The first use
            of "bca" runs a jackknife.

        Returns
        -------
        DataFrame
            The columns lower and upper, with one row for each coefficient.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": range(20), "y": [x + x % 3 for x in range(20)]}
        >>> fr.lm("y ~ x", data).bootstrap().confint(0.9, "bca").loc["x"].round(1).tolist()
        [0.9, 1.1]
        """
        check_fraction("level", level)
        check_choice("method", method, ("percentile", "bca"))
        limits, is_extreme = self._compute_limits(level, method)
        names = np.array(self._format_names(), dtype=object)
        if is_extreme.any():
            emit_warning(
                f"{len(self._values):,} replicates are too few for level={level}: a limit of "
                f"{format_list(names[is_extreme])} is an extreme replicate. Increase replicates."
            )
        if (is_undefined := np.isnan(limits[0]) & self.se.notna().to_numpy()).any():
            emit_warning(
                f"the BCa interval of {format_list(names[is_undefined])} is undefined, because all "
                "replicates are on one side of the estimate. Use method='percentile'."
            )
        return pd.DataFrame({"lower": limits[0], "upper": limits[1]}, self._index.view())

    def plot(
        self, names: str | Sequence[Hashable] | None = None, *, ax: AxesLike | None = None
    ) -> Figure:
        """Plot histograms of the replicates, and any selection frequencies.

        This requires the 'plot' extra.

        Parameters
        ----------
        names : str or sequence, optional
            The columns of `replicates` to plot. The default is the first twelve.
        ax : Axes or sequence of Axes, optional
            The matplotlib Axes to draw on, one for each panel. The default is a new pyplot figure.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> import formreg as fr
        >>> data = {"x": range(20), "y": [x + x % 3 for x in range(20)]}
        >>> bootstrap = fr.lm("y ~ x", data).bootstrap(200)
        >>> bootstrap.plot("x", ax=Figure().subplots()).axes[0].get_xlabel()
        'x'
        """
        all_names = self._format_names()
        columns = list(range(len(all_names)))
        if names is not None:
            column_by_name = dict(zip([*all_names, *self._index], columns * 2, strict=True))
            requested = [names] if isinstance(names, str) else list(names)
            for name in requested:
                if name not in column_by_name:
                    suggestion = format_suggestion(str(name), all_names, "names")
                    raise OptionError(f"names has {name!r}, which has no replicates. {suggestion}")
            columns = [column_by_name[name] for name in requested]
        figure_spec = build_bootstrap_plot(
            [all_names[column] for column in columns],
            self._values[:, columns],
            self._run.estimates[self._columns][columns],
            self._compute_limits(_PRINTED_LEVEL, "percentile").limits[:, columns],
            self.selection_frequency if names is None and self._is_primary else None,
        )
        if not figure_spec.panels:
            raise OptionError("the bootstrap has no coefficients that plot() can show.")
        return draw_figure(figure_spec, ax)

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the table of estimates, and those of other parameters and of selected terms."""
        notes = [f"Intervals: {_PRINTED_LEVEL:.0%}, by percentiles.", *self._run.list_notes()]
        row_count = len(self._index)
        if self._has_predictions:
            row_count = _MAX_PRINTED_PREDICTIONS
            notes.insert(0, f"The first of the predictions for {len(self._index):,} training rows.")
        blocks = self._build_table(self._run.heading, row_count, notes).build_blocks()
        if other := self.other_parameters:
            blocks += other._build_table("Other parameters", len(other._index), []).build_blocks()
        frequency = self.selection_frequency
        if frequency is not None and self._is_primary:
            columns = {"Frequency": frequency.to_numpy()}
            blocks += Table(columns, frequency.index, "Selected terms", decimals=3).build_blocks()
        return blocks

    def _build_table(self, heading: str, row_count: int, notes: list[str]) -> Table:
        """Return the estimate, bias, standard error and interval of the first `row_count` rows."""
        lower, upper = self._compute_limits(_PRINTED_LEVEL, "percentile").limits
        columns = {"estimate": self.estimates, "bias": self.bias, "se": self.se}
        return Table(
            {
                name: np.asarray(values)[:row_count]
                for name, values in (columns | {"lower": lower, "upper": upper}).items()
            },
            self._index[:row_count],
            heading,
            notes,
            titles={"bias": "Bias"},
            na_rep="NA",
        )

    @property
    def _values(self) -> Array:
        """The replicates, of shape (successful fits, len(_index))."""
        return self._run.fits.values[:, self._columns]

    @property
    def _has_predictions(self) -> bool:
        """Whether the replicates are predictions, because the model has no coefficients."""
        result = self._run.model._result
        return self._is_primary and get_capability(result, SupportsCoefficients) is None

    def _format_names(self) -> list[str]:
        """Return a name for each column of the replicates, such as "outcome:column"."""
        if self._has_predictions:
            return [f"row {label}" for label in self._index]
        return [
            ":".join(map(str, label)) if isinstance(label, tuple) else label
            for label in self._index
        ]

    def _compute_limits(self, level: float, method: IntervalMethod) -> ConfidenceLimits:
        """Return the limits of `confint`, without warnings."""
        if method == "percentile":
            return compute_percentile_limits(self._values, level)
        run, columns = self._run, self._columns
        estimates, acceleration = run.estimates[columns], run.acceleration[columns]
        return compute_bca_limits(self._values, estimates, acceleration, level)
