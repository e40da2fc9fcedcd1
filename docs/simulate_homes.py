"""Write homes.csv, the simulated data that the manual uses."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(7)
row_count = 120
district = rng.choice(["centre", "harbour", "suburb"], row_count)
area = rng.uniform(40, 180, row_count).round(1)
age = rng.integers(0, 80, row_count)
garden = rng.choice(["no", "yes"], row_count)
slope = np.select([district == "centre", district == "harbour"], [3.0, 2.4], 1.9)
price = 120 + slope * area - 2.2 * age + 0.02 * age**2 + 18 * (garden == "yes")
price = (price + rng.normal(0, 25, row_count)).round(1)
sold = rng.random(row_count) < 1 / (1 + np.exp(-(2.5 - 0.008 * price + 0.9 * (garden == "yes"))))
homes = pd.DataFrame(
    {
        "price": price,
        "area": area,
        "age": age,
        "floor": rng.integers(0, 6, row_count),
        "district": district,
        "garden": garden,
        "sold": np.where(sold, "yes", "no"),
    }
)
homes.to_csv(Path(__file__).with_name("homes.csv"), index=False)
