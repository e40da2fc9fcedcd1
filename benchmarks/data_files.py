"""Writing of simulated tables in each file format."""

import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv


def save_table(table: pd.DataFrame, path: Path) -> Path:
    """Write `table` in the format that the suffix of `path` selects, and return `path`."""
    if path.suffix == ".parquet":
        table.to_parquet(path, index=False)
    elif path.suffix == ".xlsx":
        table.to_excel(path, index=False, engine="xlsxwriter")
    else:
        pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    # Otherwise the kernel would flush the file to disk during the timing.
    os.sync()
    return path
