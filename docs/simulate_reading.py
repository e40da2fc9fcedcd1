"""Write reading.csv, the simulated repeated measures that the manual uses."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(11)
pupil_count, week_count = 24, 5
pupil = np.repeat(np.arange(pupil_count), week_count)
week = np.tile(np.arange(week_count), pupil_count)
is_tutored = pupil % 2 == 1
intercepts, slopes = rng.normal(0, 6, pupil_count), rng.normal(0, 1.2, pupil_count)
score = 50 + intercepts[pupil] + (1.5 + 1.4 * is_tutored + slopes[pupil]) * week
reading = pd.DataFrame(
    {
        "pupil": [f"p{index + 1:02}" for index in pupil],
        "group": np.where(is_tutored, "tutored", "control"),
        "week": week,
        "score": (score + rng.normal(0, 2.5, len(pupil))).round(1),
    }
)
reading.to_csv(Path(__file__).with_name("reading.csv"), index=False)
