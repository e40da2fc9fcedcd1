"""The covariance options of a model, and the estimated covariance of a fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from formreg.errors import OptionError, check_choice, check_count
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor, solve_upper

COVARIANCE_KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC")
_REPAIR_NOTE = (
    "The two-way clustered covariance of the coefficients had negative eigenvalues, which were "
    "set to zero (Cameron, Gelbach and Miller's repair)."
)


@dataclass(frozen=True)
class CovarianceOptions:
    """The validated `vcov`, `cluster` and `lags` arguments of a model.

    `kind` is one of `COVARIANCE_KINDS`. For HAC, `lags=None` selects Newey and West's rule.
    """

    kind: str = "classical"
    clusters: tuple[Variable, ...] = ()
    lags: int | None = None

    @classmethod
    def from_arguments(
        cls, vcov: str | None, clusters: tuple[Variable, ...], lags: int | None
    ) -> CovarianceOptions:
        """Validate the arguments. `vcov` defaults to "HC1" with `clusters`, else "classical"."""
        if isinstance(vcov, str) and vcov.lower().startswith(("cluster", "~")):
            raise OptionError(
                f"vcov={vcov!r} is not a covariance type. For clustered standard errors, omit it "
                "and pass a column's name as cluster=."
            )
        if vcov is not None:
            check_choice("vcov", vcov, COVARIANCE_KINDS)
        if lags is not None:
            check_count("lags", lags, 0)
            if vcov != "HAC":
                raise OptionError(
                    f"lags={lags} requires vcov='HAC', not vcov={vcov!r}. Change vcov or omit lags."
                )
        if not clusters:
            return cls(vcov or "classical", (), lags)
        if vcov not in (None, "HC0", "HC1"):
            raise OptionError(
                f"cluster= requires vcov='HC1' (the default) or vcov='HC0', not vcov={vcov!r}."
            )
        return cls(vcov or "HC1", clusters)


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of the effects, in whitened coordinates: `scale`² F'F.

    F is the square `meat_factor`, or the identity for classical standard errors. Its singular
    values up to `noise_floor` count as zero. `is_repaired` is True if negative eigenvalues were
    clipped. Tests and intervals use a t distribution on `df`, which is infinite for z. A subclass
    with `has_variable_df` gives each contrast its own df, by overriding the two methods for them.
    """

    has_variable_df: ClassVar[bool] = False

    scale: float
    df: float
    meat_factor: Array | None = None
    description: str = "classical"
    noise_floor: float = 0.0
    is_repaired: bool = False

    @cached_property
    def meat(self) -> Array | None:
        """The meat F'F, for comparison and storage only: it loses the digits of small variances."""
        return None if self.meat_factor is None else self.meat_factor.T @ self.meat_factor

    def compute_contrast_df(self, whitened_functions: Array) -> Array:
        """Return the df of the t statistic of each row of `whitened_functions`, shape (k,)."""
        return np.full(len(whitened_functions), float(self.df))

    def compute_joint_df(self, whitened_functions: Array) -> tuple[float, float]:
        """Return the denominator df of an F test, and the factor that multiplies its statistic.

        The hypothesis is on the independent rows of `whitened_functions`, of shape (k, rank).
        """
        return self.df, 1.0

    @property
    def repair_notes(self) -> list[str]:
        """A table note that negative eigenvalues were clipped, or an empty list."""
        return [_REPAIR_NOTE] if self.is_repaired else []

    @property
    def notes(self) -> list[str]:
        """The table notes that describe a robust covariance; empty for the classical one."""
        if self.meat_factor is None:
            return []
        return [f"Standard errors and tests: {self.description}.", *self.repair_notes]

    def _apply_factor(self, whitened: Array) -> Array:
        """Return `whitened @ F.T`."""
        return whitened if self.meat_factor is None else whitened @ self.meat_factor.T

    def compute_standard_errors(self, whitened: Array) -> Array:
        """Return the standard error of each contrast in `whitened`, shape (count, rank)."""
        return self.scale * compute_norms(self._apply_factor(whitened), axis=1)

    def compute_matrix(self, whitened: Array) -> Array:
        """Return the covariance matrix of the contrasts in `whitened`, shape (count, rank)."""
        scaled = self.scale * self._apply_factor(whitened)
        return np.asarray(scaled @ scaled.T)

    def compute_wald_statistic(self, directions: Array | slice, distances: Array) -> float:
        """Return the chi-squared statistic for `distances` along orthonormal `directions`.

        `directions` has shape (rank, count), or is a slice of the coordinate axes. Return NaN if
        the covariance of the distances is singular.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            standardized = distances / self.scale
        if self.meat_factor is not None and len(distances):
            factor = compute_r_factor(
                self.meat_factor[:, directions].copy()
                if isinstance(directions, slice)
                else self.meat_factor @ directions
            )
            if not (np.isfinite(factor).all() and np.linalg.svdvals(factor)[-1] > self.noise_floor):
                return np.nan
            standardized = solve_upper(factor, standardized, transposed=True)
        return float(standardized @ standardized)
