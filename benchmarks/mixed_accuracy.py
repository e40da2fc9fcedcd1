"""Compare the maximized log-likelihood of lmer with tightly converged lme4 on small designs.

Run `python -m benchmarks.mixed_accuracy DIRECTORY --rscript PATH`. The directory keeps the designs
and lme4's results, which a later run reuses. The exit status is 1 if a fit fails or is worse.
"""

import argparse
import json
import math
import subprocess
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import formreg as fr

TOLERANCE = 1e-6
# The random terms of each design. a is nested in b, and b in c; d and e are crossed with all.
RANDOM_PARTS = (
    "(1 | a)",
    "(x | a)",
    "(x || a)",
    "(x + z | a)",
    "(1 | a) + (1 | b)",
    "(x | a) + (x | b)",
    "(1 | a) + (1 | b) + (1 | c)",
    "(1 | a) + (1 | d)",
    "(x | a) + (1 | d)",
    "(x | a) + (z | d)",
    "(1 | a) + (1 | d) + (1 | e)",
    "(x || a) + (1 | b) + (z | d)",
)
# The origin of x: centred, a calendar year, and a distant one.
ORIGINS = (0.0, 0.0, 2000.0, 1e6)
LOG10_VARIANCE_RATIOS = (-4, 6)


@dataclass(frozen=True)
class Design:
    """One model and its data, whose column w has the prior weights."""

    formula: str
    reml: bool
    columns: dict[str, list[float]]


def simulate_design(seed: int) -> Design:
    """Return a small, unbalanced design. About a fifth of its true variances are zero."""
    rng = np.random.default_rng(seed)
    random_part = RANDOM_PARTS[seed % len(RANDOM_PARTS)]
    level_count = int(rng.integers(12 if "| c" in random_part else 6, 25))
    sizes = 2 + rng.geometric(1 / rng.uniform(2.5, 8), level_count)
    sizes[0] += level_count
    a = np.repeat(np.arange(level_count), sizes)
    b = a % max(3, level_count // 2)
    crossed = [rng.permutation(len(a)) % rng.integers(3, 10) for _ in "de"]
    codes = dict(zip("abcde", (a, b, b % 3, *crossed), strict=True))
    covariates = {"x": rng.uniform(-5, 5, len(a)), "z": rng.normal(size=len(a))}
    weights = rng.lognormal(size=len(a)) if rng.random() < 0.3 else np.ones(len(a))
    y = 10 + covariates["x"] + rng.normal(size=len(a)) / np.sqrt(weights)
    # Half of the designs have only small variances, which are often estimated on the boundary.
    exponents = LOG10_VARIANCE_RATIOS if rng.random() < 0.5 else (-2, 0)
    for term in random_part[1:-1].split(") + ("):
        columns = np.array([np.ones(len(a)), *(v for k, v in covariates.items() if k in term)])
        sds = 10 ** (rng.uniform(*exponents, len(columns)) / 2) * (rng.random(len(columns)) > 0.2)
        shared = rng.uniform(-1, 1, len(columns))[:, None] * rng.normal(size=level_count + 10)
        effects = sds[:, None] * (shared + rng.choice([0, 1, 1]) * rng.normal(size=shared.shape))
        y += (effects[:, codes[term[-1]]] * columns).sum(axis=0)
    covariates["x"] += rng.choice(ORIGINS)
    columns_by_name = codes | covariates | {"w": weights, "y": y}
    return Design(
        f"y ~ x + z + {random_part}",
        bool(rng.random() < 0.6),
        {name: values.tolist() for name, values in columns_by_name.items()},
    )


def compare_design(design: Design, references: list[float | None]) -> tuple[str, float]:
    """Return the outcome for `design`, and its log-likelihood minus the best of `references`."""
    try:
        with warnings.catch_warnings(action="ignore", category=fr.FormregWarning):
            model = fr.lmer(design.formula, design.columns, weights="w", reml=design.reml)
    except fr.FormregError:
        return "failed", math.nan
    difference = model.loglik - max(filter(None, references), default=math.nan)
    if math.isnan(difference):
        return "only lme4 failed", difference
    if abs(difference) > TOLERANCE:
        return "higher" if difference > 0 else "lower", difference
    return "equal, on the boundary" if model.is_singular else "equal, in the interior", difference


def main() -> None:
    """Write the designs, fit them in R and in formreg, and print the count of each outcome."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--count", type=int, default=600)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    designs = list(map(simulate_design, range(options.count)))
    for seed, design in enumerate(designs):
        (options.directory / f"{seed:04}.json").write_text(json.dumps(vars(design)))
    script = Path(__file__).with_suffix(".R")
    subprocess.run([options.rscript, script, options.directory], check=True)
    outcomes, differences = Counter(), []
    for seed, design in enumerate(designs):
        references = json.loads((options.directory / f"{seed:04}.lme4.json").read_text())
        outcome, difference = compare_design(design, references)
        outcomes[outcome] += 1
        differences.append(difference)
        if outcome in ("failed", "lower"):
            print(f"seed {seed}, {design.formula}: {outcome} {difference:.2e}")
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    print(f"Differences from lme4: {np.nanmin(differences):.1e} to {np.nanmax(differences):.1e}")
    sys.exit(bool(outcomes["lower"] or outcomes["failed"]))


if __name__ == "__main__":
    main()
