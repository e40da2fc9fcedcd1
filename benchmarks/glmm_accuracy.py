"""Compare the maximized log-likelihood of GLMMs with tightly converged lme4 on small designs.

Run `python -m benchmarks.glmm_accuracy DIRECTORY --rscript PATH`. The directory keeps the designs
and lme4's results, which a later run reuses. The exit status is 1 if a fit fails or is worse.
"""

import argparse
import json
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import formreg as fr
from formreg.numerics.families.links import LINKS

TOLERANCE = 1e-6
# The right-hand side, and the choices of quadrature points.
STRUCTURES = [
    ("x + (1 | g)", [1]),
    ("x + f + (1 | g)", [3, 7, 15]),
    ("x + (x | g)", [1]),
    ("year + (year | g)", [1]),
    ("x + (x || g)", [1]),
    ("year + (1 | g) + (1 | item)", [1]),
    ("x + f + (1 | school) + (1 | g)", [1]),
    ("x + (x | g) + (x | item)", [1]),
    ("x + (0 + x | g)", [1, 9]),
    ("x + f + (x + f | g)", [1]),
    ("x + offset(exposure) + (1 | school) + (1 | g) + (1 | item)", [1]),
]
# The family, link, fixed theta and largest number of trials.
RESPONSES = [
    ("binomial", "logit", None, 1),
    ("poisson", "log", None, 0),
    ("binomial", "logit", None, 12),
    ("binomial", "probit", None, 1),
    ("negative_binomial", "log", None, 0),
    ("binomial", "cloglog", None, 4),
    ("negative_binomial", "log", 2.0, 0),
    ("binomial", "cauchit", None, 6),
    ("poisson", "log", None, 0),
    ("binomial", "logit", None, 1),
]


def simulate_design(seed):
    """Return the options and the data of one design, with variances from 0 to large."""
    rng = np.random.default_rng(seed)
    rhs, point_choices = STRUCTURES[seed % len(STRUCTURES)]
    family, link, theta, max_trials = RESPONSES[seed % len(RESPONSES)]
    group_count = rng.integers(6, 25)
    g = np.repeat(np.arange(group_count), rng.integers(3, 16, group_count))
    n = len(g)
    x, item = rng.normal(size=n).round(3), rng.integers(0, 7, n)
    data = {"g": g, "school": g // 3, "item": item, "x": x, "year": 2000 + 3 * x}
    data |= {"f": rng.integers(0, 2, n), "exposure": rng.normal(0, 0.3, n).round(3)}
    # An intercept of -2.5 gives rare events.
    eta = rng.choice([-2.5, -1.0, 0.0, 1.0 if max_trials else 3.0]) + 0.5 * x
    for codes, column in [(g, 1), (g, x / 2), (item, 0.5), (g // 3, 0.5)]:
        eta += column * rng.choice([0, 0.2, 0.7, 1.5]) * rng.normal(size=codes.max() + 1)[codes]
    mean, response, weights = LINKS[link].compute_mean(eta), "y", np.ones(n)
    if max_trials:
        trials = rng.integers(1, max_trials + 1, n)
        data["y"] = rng.binomial(trials, mean)
        if max_trials > 1:
            data["failures"], response = trials - data["y"], "cbind(y, failures)"
    else:
        if family == "negative_binomial":
            shape = rng.choice([0.7, 3, 1e3])
            mean = mean * rng.gamma(shape, 1 / shape, n)
        data["y"] = rng.poisson(mean)
    if rng.random() < 0.2:
        weights = rng.integers(1, 4, n)
    return {
        "formula": f"{response} ~ {rhs}",
        "family": family,
        "link": link,
        "theta": theta,
        "quadrature_points": int(rng.choice(point_choices)),
        "data": {name: values.tolist() for name, values in (data | {"w": weights}).items()},
    }


def fit_design(design):
    """Return formreg's model for `design`."""
    options = {key: value for key, value in design.items() if key not in ("formula", "data")}
    with warnings.catch_warnings(action="ignore", category=fr.FormregWarning):
        return fr.glmer(design["formula"], pd.DataFrame(design["data"]), weights="w", **options)


def compare_design(design, reference):
    """Return the outcome for `design` against lme4's `reference`, and a description."""
    try:
        model = fit_design(design)
    except fr.FormregError as error:
        has_no_maximum = "converge" not in str(error)
        return ("no maximum exists" if has_no_maximum else "failed"), str(error)
    if "error" in reference:
        return "only lme4 failed", reference["error"]
    difference = model.loglik - reference["log_likelihood"]
    refined_difference = model.loglik - reference["refined"]
    description = f"{difference:.2e}, or {refined_difference:.2e} with converged modes"
    if abs(refined_difference) > TOLERANCE:
        return ("higher" if refined_difference > 0 else "lower"), description
    if abs(difference) > TOLERANCE:
        return "equal once lme4's modes are converged", description
    return ("equal, on the boundary" if model.is_singular else "equal, in the interior"), ""


def main():
    """Write the designs, fit them in R and in formreg, and print the count of each outcome."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--count", type=int, default=330)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    designs = list(map(simulate_design, range(options.count)))
    for seed, design in enumerate(designs):
        (options.directory / f"{seed:04}.json").write_text(json.dumps(design))
    script = Path(__file__).with_suffix(".R")
    subprocess.run([options.rscript, script, options.directory], check=True)
    outcomes = Counter()
    for seed, design in enumerate(designs):
        reference = json.loads((options.directory / f"{seed:04}.lme4.json").read_text())
        outcome, description = compare_design(design, reference)
        outcomes[outcome] += 1
        if description:
            print(seed, design["formula"], design["family"], design["link"], outcome, description)
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    sys.exit(bool(outcomes["lower"] or outcomes["failed"]))


if __name__ == "__main__":
    main()
