"""The public class of tabular results."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike, NDArray

from formreg.errors import format_suggestion
from formreg.tables.blocks import (
    LABEL_COLUMN,
    NUMBER_COLUMN,
    PROSE_COLUMN,
    STARS_COLUMN,
    DocumentBlock,
    TableBlock,
    Text,
)
from formreg.tables.document import Document
from formreg.tables.journal_notation import (
    JOURNAL_STARS,
    format_journal_p_value,
    format_star_legend,
    get_journal_title,
    typeset_numbers,
)
from formreg.tables.number_format import (
    CONSOLE_STARS,
    STAR_LEGEND,
    format_column,
    format_fixed,
    format_p_values,
    format_stars,
)

_DEFAULT_TITLES = {
    "df": "Df",
    "df_resid": "Res.Df",
    "rss": "RSS",
    "sum_sq": "Sum Sq",
    "mean_sq": "Mean Sq",
    "deviance": "Deviance",
    "aic": "AIC",
    "bic": "BIC",
    "estimate": "Estimate",
    "se": "Std. Error",
    "lower": "Lower",
    "upper": "Upper",
}
_DECIMALS_BY_COLUMN = {
    "statistic": 3,
    "aic": 2,
    "bic": 2,
    "cp": 2,
    "r2": 4,
    "adj_r2": 4,
    "partial_eta_sq": 4,
    "partial_omega_sq": 4,
    "cohens_d": 3,
}
# These columns wrap, and are printed last.
_PROSE_COLUMNS = {"finding", "terms"}
# These columns hold numbers that are already formatted, several to a cell.
_NUMERIC_TEXT_COLUMNS = {"correlations"}


class Table(Document):
    """A tabular result, with a heading and notes.

    A table prints with R's column titles, and ``table[name]`` returns a column as a Series.

    Parameters
    ----------
    columns : mapping of str to array-like
        The values of each column, by name. Names such as "sum_sq", "estimate" and "p_value"
        select R's title and number format.
    index : sequence or pandas.Index
        Row labels. Each level of a MultiIndex is printed as a column.
    heading : str, default ""
        Text above the table. Its first line is the title of a saved HTML page.
    notes : sequence of str, default ()
        Notes below the table.
    titles : mapping of str to str or None, optional
        Printed titles, by column name. A column whose title is None is not printed.
    na_rep : str, default ""
        Text printed for NaN.
    show_stars : bool, default True
        Whether to print significance stars after the "p_value" column.
    decimals : int, optional
        Decimal places of all numeric columns. If given, column names select no default title
        or format.

    Attributes
    ----------
    heading : str
        Text above the table.
    notes : tuple of str
        Notes below the table.

    Examples
    --------
    >>> table = Table({"df": [1, 8], "sum_sq": [2.5, 10.25]}, ["x", "Residuals"])
    >>> print(table)
               Df  Sum Sq
    x           1   2.500
    Residuals   8  10.250
    >>> float(table["sum_sq"]["x"])
    2.5
    """

    def __init__(
        self,
        columns: Mapping[str, ArrayLike | Sequence[object]],
        index: "Sequence[Hashable] | NDArray[Any] | pd.Index[Any]",
        heading: str = "",
        notes: Sequence[str] = (),
        *,
        titles: Mapping[str, str | None] | None = None,
        na_rep: str = "",
        show_stars: bool = True,
        decimals: int | None = None,
    ) -> None:
        self._columns = {name: _convert_column(values) for name, values in columns.items()}
        self._labels = index
        self.heading = heading
        self.notes = tuple(notes)
        self.title = heading.partition("\n")[0] or self.title
        self.titles = {**(_DEFAULT_TITLES if decimals is None else {}), **(titles or {})}
        self._na_rep = na_rep
        self._show_stars = show_stars
        self._decimals = decimals

    @property
    def columns(self) -> list[str]:
        """The column names, including those that are not printed."""
        return list(self._columns)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, column: str) -> "pd.Series[Any]":
        if column not in self.columns:
            suggestion = format_suggestion(str(column), self.columns, "columns")
            raise KeyError(f"no column {column!r}. {suggestion}")
        return pd.Series(self._columns[column], self.index, name=column, copy=True)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.to_frame().to_numpy(dtype=dtype)

    @property
    def index(self) -> "pd.Index[Any]":
        """The row labels."""
        labels = self._labels
        return labels.view() if isinstance(labels, pd.Index) else pd.Index(labels)

    @property
    def loc(self) -> Any:
        """The label-based indexer of `to_frame()`. Assignment through it does not persist."""
        return self.to_frame().loc

    def to_frame(self) -> pd.DataFrame:
        """Copy the table into a DataFrame.

        Returns
        -------
        pandas.DataFrame
            All columns at full precision, labelled by name rather than by printed title.

        Examples
        --------
        >>> Table({"df": [1, 8], "sum_sq": [2.5, 10.25]}, ["x", "Residuals"]).to_frame()
                   df  sum_sq
        x           1    2.50
        Residuals   8   10.25
        """
        return pd.DataFrame(self._columns, self.index, copy=True)

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the formatted table, followed by the legend of the stars and the notes."""
        table = self._build_table_block(is_journal=False)
        notes = [Text(note, "note") for note in self.notes]
        if STARS_COLUMN in table.column_types:
            journal_legend = Text(format_star_legend(JOURNAL_STARS), "note")
            notes.insert(0, Text(STAR_LEGEND, "note", [journal_legend]))
        return [replace(table, journal_form=[self._build_table_block(is_journal=True)]), *notes]

    def _build_table_block(self, is_journal: bool) -> TableBlock:
        """Return the formatted table, in journal or console notation."""
        header, value_columns = self._get_label_columns()
        text_columns = [list(map(str, labels)) for labels in value_columns]
        column_types = LABEL_COLUMN * len(header)
        has_named_formats = self._decimals is None
        for name in sorted(
            self._columns, key=lambda name: name in _PROSE_COLUMNS and has_named_formats
        ):
            if (title := self.titles.get(name, name)) is None:
                continue
            values = self._columns[name].tolist()
            header.append(get_journal_title(title) if is_journal and has_named_formats else title)
            value_columns.append(values)
            if self._columns[name].dtype.kind in "fiu":
                text_columns.append(self._format_numbers(name, values, is_journal))
                column_type = NUMBER_COLUMN
            else:
                is_numeric_text = is_journal and name in _NUMERIC_TEXT_COLUMNS
                text_columns.append(list(map(typeset_numbers if is_numeric_text else str, values)))
                column_type = LABEL_COLUMN
            column_types += PROSE_COLUMN if name in _PROSE_COLUMNS else column_type
            if name == "p_value" and self._show_stars:
                symbols = JOURNAL_STARS if is_journal else CONSOLE_STARS
                stars = [format_stars(value, symbols) for value in values]
                if any(stars):
                    header.append("")
                    value_columns.append(stars)
                    text_columns.append(stars)
                    column_types += STARS_COLUMN
        return TableBlock(
            self.heading,
            header,
            rows=list(zip(*text_columns, strict=True)),
            values=list(zip(*value_columns, strict=True)),
            column_types=column_types,
        )

    def _get_label_columns(self) -> tuple[list[str], list[Sequence[object]]]:
        """Return the name and the labels of each level of the index."""
        index = self._labels
        if not isinstance(index, pd.Index):
            return [""], [list(index)]
        names = [str(name or "") for name in index.names]
        return names, [index.get_level_values(level).tolist() for level in range(index.nlevels)]

    def _format_numbers(self, name: str, values: list[float], is_journal: bool) -> list[str]:
        """Format `values` in the number format of the column `name`."""
        numbers = list(map(float, values))
        if self._decimals is not None:
            return format_fixed(numbers, self._decimals, self._na_rep)
        if name.startswith("p_value"):
            if is_journal:
                return [format_journal_p_value(number, self._na_rep) for number in numbers]
            return format_p_values(numbers, self._na_rep)
        if name in _DECIMALS_BY_COLUMN:
            return format_fixed(numbers, _DECIMALS_BY_COLUMN[name], self._na_rep)
        digits = 5 if name in ("rss", "deviance") else 4
        if name in ("estimate", "lower", "upper"):
            return format_column(numbers, digits, self._na_rep, self._columns.get("se", ()))
        return format_column(numbers, digits, self._na_rep)


def _convert_column(values: ArrayLike | Sequence[object]) -> NDArray[Any]:
    """Convert `values` to an array, storing strings with dtype object."""
    column = np.asarray(values)
    return column.astype(object) if column.dtype.kind == "U" else column
