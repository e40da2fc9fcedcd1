"""The part of a result that describes its absorbed effects.

A model with absorbed effects keeps an intercept column, and is an ordinary model of the *within*
columns X - DΘ and y - Dθ. D has the indicators of the absorbed factors, and DΘ is the weighted
projection of X on them, less its mean. By the Frisch-Waugh-Lovell theorem, the slopes and the
residuals are those of the model with dummy variables.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from formreg.design.absorbed import AbsorbedDesign
from formreg.errors import DataError, OptionError, format_count
from formreg.numerics.absorption.identification import EffectStructure, normalize_effects
from formreg.numerics.absorption.tables import LevelTables, split_levels
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
lazy from formreg.numerics.absorption.leverage import EffectVariances, build_effect_variances


@dataclass(frozen=True, eq=False)
class WithinRFactor(RFactor):
    """The R factor of within columns. `absorbed_norms` are the norms of the parts removed.

    A column's rounding error is relative to its size before that removal, so the norms that
    decide rank include both parts.
    """

    absorbed_norms: Array

    @cached_property
    def column_norms(self) -> Array:
        """The norms of the shifted columns before the effects were removed, shape (p,)."""
        return np.asarray(np.hypot(super().column_norms, self.absorbed_norms))

    def select_columns(self, columns: Array) -> WithinRFactor:
        """Return the factor of the columns with the indices `columns`, in that order."""
        selected = super().select_columns(columns)
        return WithinRFactor(
            selected.r, selected.shift, selected.constant_count, self.absorbed_norms[columns]
        )


@dataclass(frozen=True, eq=False)
class AbsorbedEffects:
    """The absorbed factors of a fit, and the projections of its columns on them.

    The levels of all factors are stacked in formula order, L in total.

    Attributes
    ----------
    column_effects
        Θ, of shape (L, column_count). Its intercept column is zero.
    response_effects
        θ for the working response, of shape (L,).
    structure
        The rank of D, and the combinations of levels that the data identify.
    tables
        D'WD, for the working weights. It is None for a model that was loaded without its data.
    """

    design: AbsorbedDesign
    column_effects: Array
    response_effects: Array
    structure: EffectStructure
    tables: LevelTables | None

    @property
    def labels(self) -> list[str]:
        """The name of each factor."""
        return [levels.label for levels in self.design.levels]

    @property
    def rank(self) -> int:
        """The number of identified effects, apart from the constant."""
        return self.structure.rank - 1

    def format_level_counts(self) -> str:
        """Return each factor's name, with the number of its levels that have rows."""
        has_rows = ~np.isnan(self.structure.null_vectors[:, 0])
        counts = [int(mask.sum()) for mask in split_levels(has_rows, self.design.level_counts)]
        pairs = zip(self.labels, counts, strict=True)
        return ", ".join(f"{label} ({format_count(count, 'level')})" for label, count in pairs)

    def select_columns(self, columns: Array) -> AbsorbedEffects:
        """Return the effects for the design columns with the indices `columns`."""
        return replace(self, column_effects=self.column_effects.take(columns, axis=1))

    def normalize_effects(self, effects: Array) -> Array:
        """Return equivalent `effects` that are 0 at the reference levels, as saved ones are."""
        return effects if self.tables is None else normalize_effects(self.tables, effects)

    def compute_level_effects(self, solution: LeastSquaresSolution) -> list[Array]:
        """Return the effect of each level, by factor. The first factor's include the constant."""
        slopes = solution.shifted_coefficients
        effects = self.normalize_effects(self.response_effects - self.column_effects @ slopes)
        effects_by_factor = split_levels(effects, self.design.level_counts)
        effects_by_factor[0] += solution.compute_coefficients()[0]
        return effects_by_factor

    def list_absorbing_factors(self, combination: Array, tolerance: float) -> list[str]:
        """Return the factors that determine X @ `combination`, which has no within variation.

        A factor is left out if the range of its effects is within `tolerance`.
        """
        effects = self.normalize_effects(self.column_effects @ combination)
        ranges = np.array(list(map(np.ptp, split_levels(effects, self.design.level_counts))))
        return [label for label, size in zip(self.labels, ranges, strict=True) if size > tolerance]

    @cached_property
    def variances(self) -> EffectVariances | None:
        """The evaluator of d'(D'WD)⁻d for rows d of D, or None if it is too costly to build."""
        if self.tables is None:
            raise DataError(
                "standard errors of predictions with absorbed effects need the rows, and a saved "
                "model has none. Load it with fr.load(path, data=...)."
            )
        return build_effect_variances(self.tables, self.structure.rank)

    def require_variances(self, operation: str, remedy: str = "") -> EffectVariances:
        """Return `variances`, or raise OptionError naming `operation` if they are too costly."""
        if self.variances is None:
            raise OptionError(
                f"{operation} needs exact leverages, which are too costly for the absorbed "
                f"effects of {self.format_level_counts()}. {remedy}".strip()
            )
        return self.variances
