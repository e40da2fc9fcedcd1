"""Write panel.dta, the simulated panel of firms that the manual uses."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(3)
firm_count, year_count = 60, 8
firm, year = np.indices((firm_count, year_count)).reshape(2, -1)
row_count = len(firm)
size, cycle = rng.normal(size=firm_count)[firm], rng.normal(0, 0.1, year_count)[year]
# A shock to demand raises both wages and employment, which makes the wage endogenous.
demand = rng.normal(0, 0.1, row_count)
log_min_wage = 2.3 + 0.02 * year + rng.normal(0, 0.12, row_count)
log_wage = 1.5 + 0.6 * log_min_wage + 0.1 * size + 0.6 * demand + rng.normal(0, 0.04, row_count)
log_capital = 3 + size + cycle + rng.normal(0, 0.3, row_count)
log_employment = 5.5 - 0.7 * log_wage + 0.3 * log_capital + 0.5 * size + cycle + demand
log_sales = 0.6 * log_employment + 0.3 * log_capital + rng.normal(0, 0.1, row_count)
panel = pd.DataFrame(
    {
        "firm": firm + 1,
        "year": year + 2015,
        "industry": pd.Categorical.from_codes(firm % 3, ["food", "machinery", "textiles"]),
        "sales": np.exp(log_sales).round(2),
        "employment": np.exp(log_employment).round(1),
        "capital": np.exp(log_capital).round(2),
        "wage": np.exp(log_wage).round(2),
        "min_wage": np.exp(log_min_wage).round(2),
        "patents": rng.poisson(np.exp(0.5 * log_capital + 0.7 * size - 1.5)),
    }
)
panel.to_stata(
    Path(__file__).with_name("panel.dta"),
    write_index=False,
    time_stamp=datetime(2026, 1, 1, tzinfo=UTC),
    data_label="Simulated panel of firms",
)
