"""The accuracy of absorbed effects in the rows whose weights are far below those of the others.

The solver bounds a weighted norm of the error, to which those rows contribute little. Their error
is measured on a probe: a column with known random effects.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from formreg.design.absorbed import AbsorbedDesign
from formreg.design.frame import ModelFrame
from formreg.errors import FitError
from formreg.numerics.absorption.solver import EffectSolver
from formreg.numerics.absorption.tables import LevelSums
from formreg.numerics.arrays import Array

# Up to this ratio of the weights of two cells, the default tolerance suffices for every row.
_MAX_UNCHECKED_WEIGHT_RATIO = 1e5
# The largest error in a row of the probe, whose effects have unit variance.
_MAX_PROBE_ERROR = 1e-6


def choose_solver_tolerance(
    solver: EffectSolver,
    design: AbsorbedDesign,
    tolerance: float,
    compute_maximum: Callable[[Callable[[ModelFrame], float]], float],
) -> float:
    """Return `tolerance`, or 0 if the rows of least weight need the solver's full precision.

    `compute_maximum` returns the maximum of a function over the frames. Raise FitError if the
    full precision does not suffice.
    """
    tables = solver.tables
    if len(tables.essential_factors) == 1:
        return tolerance
    cell_weights = [table.data for table in tables.cross_weights.values()]
    smallest = min(weights.min(initial=np.inf, where=weights > 0) for weights in cell_weights)
    largest = max(weights.max(initial=0.0) for weights in cell_weights)
    if largest / _MAX_UNCHECKED_WEIGHT_RATIO <= smallest:
        return tolerance
    effects = np.random.default_rng(0).normal(size=(len(tables.level_weights), 1))
    sums = tables.multiply_gram(effects)
    probe = LevelSums(sums, np.sqrt(np.abs(effects.T @ sums))[0])
    errors = solver.solve_effects(probe, 0.0) - effects
    if compute_maximum(partial(_compute_max_error, design, errors)) <= _MAX_PROBE_ERROR:
        return 0.0
    labels = " and ".join(levels.label for levels in design.levels)
    raise FitError(
        f"the effects of {labels} cannot be computed accurately: the total weights of their cells "
        f"range from {smallest:.3g} to {largest:.3g}, and some levels are connected only by rows "
        "of negligible weight. Exclude those rows with subset=, or narrow the range of weights=."
    )


def _compute_max_error(design: AbsorbedDesign, errors: Array, frame: ModelFrame) -> float:
    """Return the largest absolute entry of D @ `errors` in the rows of `frame`."""
    return float(np.abs(design.encode_frame(frame).expand_effects(errors)).max(initial=0.0))
