"""The public `File` class."""

from dataclasses import dataclass

import pandas as pd

from formreg.data.readers.options import FileOptions
lazy from formreg.data.dataset.file_source import read_files


@dataclass(frozen=True)
class File(FileOptions):
    """A data file, a glob or a partitioned directory, with reading options, to pass as `data`.

    A plain path is sufficient unless the file is ambiguous without one of these options.

    Parameters
    ----------
    path : str or path-like
        CSV or TSV (optionally compressed), spreadsheet, Parquet, Feather, Stata, SPSS, SAS or rds.
    sep : str, optional
        Field separator. The default is inferred among ",", ";", tab and "|".
    decimal : {".", ","}, optional
        Decimal mark. The default is inferred for each column.
    thousands : str, optional
        Separator between groups of digits. The default is inferred for each column.
    encoding : str, optional
        Text encoding. The default is UTF-8, or the one that the file declares.
    sheet : str or int, optional
        Worksheet name, or index from 0. The default is the first visible worksheet.
    skip : int, optional
        Number of rows above the header. The default skips titles and empty rows.
    skip_footer : int, optional
        Number of rows below the data. The default skips a row labelled Total, and notes.
    na : str, float or sequence of them, optional
        Additional values that denote a missing value.
    keep_default_na : bool, default True
        If False, `NA` in a text column is a level.
    date_format : str, optional
        strptime format of the dates, such as "%d/%m/%Y". The default is inferred for each column.

    Raises
    ------
    OptionError
        If an option is invalid. The file itself is not opened until it is used.

    Examples
    --------
    >>> import formreg as fr
    >>> file = fr.File("docs/homes.csv", sep=",", na="?")
    >>> fr.lm("price ~ area", file).terms
    ['area']
    """

    def read(self) -> pd.DataFrame:
        """Read the whole table into memory, with each column converted as for a fit.

        Returns
        -------
        pandas.DataFrame
            All rows and columns. A column whose number or date format is ambiguous remains text.

        Raises
        ------
        DataError
            If no file matches `path`, or a file cannot be read with these options.

        Examples
        --------
        >>> import formreg as fr
        >>> homes = fr.File("docs/homes.csv").read()
        >>> "price" in homes.columns
        True
        """
        return read_files(self).to_pandas()
