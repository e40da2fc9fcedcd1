"""Validation curves, and the base result of estimators with one tuning parameter."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError, format_count
from formreg.estimators.base import FitResult
from formreg.numerics.arrays import Array
from formreg.serialization import schema
from formreg.tables.number_format import format_number
from formreg.tables.table import Table
lazy from formreg.numerics.ties import merge_near_ties
lazy from formreg.serialization.values import encode_value

# The minimum error, or the simplest model within one standard error of the minimum.
type SelectionRule = Literal["min", "1se"]


def require_terms(spec: DesignSpec) -> None:
    """Raise FormulaError if `spec` has no terms, which leaves nothing to tune."""
    if not spec.terms:
        raise FormulaError(f"'{spec.formula}' has no terms. This estimator needs at least one.")


def pool_fold_losses(losses: Array, weights: Array) -> tuple[Array, Array]:
    """Return each model's mean loss and its standard error over folds, as in cv.glmnet.

    `losses` holds weighted sums, with shape (fold_count, model_count). `weights` holds each fold's
    total weight, with shape (fold_count,). Folds of zero weight are ignored.
    """
    losses, weights = losses[weights > 0], weights[weights > 0]
    mean_losses = losses.sum(axis=0) / weights.sum()
    with np.errstate(invalid="ignore", divide="ignore"):
        squared_deviations = np.square(losses / weights[:, None] - mean_losses)
        variances = weights @ squared_deviations / weights.sum() / (len(weights) - 1)
        return mean_losses, np.sqrt(variances)


@dataclass(frozen=True, eq=False)
class ValidationCurve:
    """The cross-validated error at `parameter_values`, ordered from the simplest model."""

    parameter_values: Array
    errors: Array
    standard_errors: Array
    fold_count: int
    rule: SelectionRule

    @classmethod
    def build_from_losses(
        cls, parameter_values: Array, losses: Array, weights: Array, rule: SelectionRule
    ) -> Self:
        """Build the curve from per-fold `losses` and `weights`, shaped as in `pool_fold_losses`."""
        return cls(parameter_values, *pool_fold_losses(losses, weights), len(weights), rule)

    @property
    def best_index(self) -> int:
        """The index of the minimum error. Ties go to the simplest model."""
        return int(np.nanargmin(merge_near_ties(self.errors)))

    @property
    def selected_index(self) -> int:
        """The index of the parameter value that `rule` selects."""
        best_index = self.best_index
        margin = self.standard_errors[best_index] if self.rule == "1se" else 0.0
        return int(np.argmax(self.errors <= self.errors[best_index] + margin))


@dataclass(frozen=True, eq=False)
class TunedResult(FitResult):
    """A fit at one value of a tuning parameter.

    `validation_curve` is None if the user specified `parameter_value`.
    """

    parameter_value: float
    validation_curve: ValidationCurve | None

    @property
    @abstractmethod
    def parameter_title(self) -> str:
        """The tuning parameter's name in tables and plots."""

    @abstractmethod
    def iter_summary_notes(self) -> Iterator[str]:
        """Yield the estimator-specific lines of the summary."""

    @property
    def loss_name(self) -> str:
        """The name of the loss that cross-validation averages."""
        return "mean deviance" if self.response.has_family else "mean squared error"

    def format_summary_lines(self) -> list[str]:
        """Return the lines for the tuning parameter, and the validation and training errors."""
        response_variable = self.spec.formula.response
        has_trials = response_variable is not None and response_variable.key.startswith("cbind(")
        lines = [f"Family: {self.response.name}"] if self.response.has_family else []
        lines.append(f"{self.parameter_title}: {format_number(self.parameter_value)}")
        if curve := self.validation_curve:
            rule = "least error" if curve.rule == "min" else "simplest within one standard error"
            lines[-1] += f" (by {curve.fold_count:,}-fold cross-validation: {rule})"
            lines.append(
                f"Cross-validated {self.loss_name}{' per trial' if has_trials else ''}: "
                f"{format_number(curve.errors[curve.selected_index])} (standard error "
                f"{format_number(curve.standard_errors[curve.selected_index])})"
            )
        if has_trials:
            training_error = f"deviance, over all trials: {format_number(self.deviance)}"
        else:
            mean_loss = self.deviance / self.row_counts.total_weight
            training_error = f"{self.loss_name}: {format_number(mean_loss)}"
        lines.append(f"Training {training_error} on {format_count(self.nobs, 'row')}")
        return [*lines, *self.iter_summary_notes()]

    def get_fit_statistics(self) -> dict[str, float]:
        """Return the value of the tuning parameter."""
        return {self.parameter_title: self.parameter_value}

    def get_other_parameters(self) -> dict[str, float]:
        """Return the tuning parameter, if it was cross-validated."""
        is_tuned = self.validation_curve is not None
        return {self.parameter_title.lower(): self.parameter_value} if is_tuned else {}

    def estimate_dispersion(self) -> float:
        """Return the dispersion, times the ratio of any cross-validated to the training loss."""
        dispersion, curve = super().estimate_dispersion(), self.validation_curve
        if curve is None or not self.deviance:
            return dispersion
        held_out_deviance = float(curve.errors[curve.selected_index]) * self.row_counts.total_weight
        return dispersion * max(held_out_deviance / self.deviance, 1.0)

    def serialize(self) -> dict[str, object]:
        """Return the fields of `schema.TunedFit`."""
        curve = self.validation_curve
        curve_record = curve and schema.ValidationCurve(
            parameter_values=encode_value(curve.parameter_values),
            errors=encode_value(curve.errors),
            standard_errors=encode_value(curve.standard_errors),
            fold_count=curve.fold_count,
            rule=curve.rule,
        )
        return {
            "parameter_value": self.parameter_value,
            "deviance": encode_value(self.deviance),
            "validation_curve": curve_record,
        }

    def _compute_extra_curve_columns(self) -> dict[str, Array]:
        """Compute the estimator-specific columns of the validation table."""
        return {}

    def build_validation_table(self) -> Table | None:
        """Build the table of the validation curve, or return None if the fit was not tuned."""
        curve = self.validation_curve
        if curve is None:
            return None
        parameter_name = self.parameter_title.lower()
        return Table(
            {
                parameter_name: curve.parameter_values,
                "error": curve.errors,
                "se": curve.standard_errors,
                **self._compute_extra_curve_columns(),
            },
            range(len(curve.parameter_values)),
            f"{curve.fold_count:,}-fold cross-validation",
            [f"Selected: row {curve.selected_index}."],
            titles={
                parameter_name: self.parameter_title,
                "error": self.loss_name.capitalize(),
                "nonzero": "Nonzero",
                "terms": "Terms",
            },
        )
