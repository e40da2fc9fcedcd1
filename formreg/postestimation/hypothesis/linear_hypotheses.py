"""Wald tests of linear hypotheses such as "x1 = 2 * x2", parsed by the formula grammar."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from formreg.data.values import format_level
from formreg.errors import FormulaError, OptionError, emit_warning, format_list, format_suggestion
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsResponses, SupportsWald
from formreg.formula.parser import parse_hypothesis
from formreg.formula.syntax import Group, LiteralValue, Node, OperatorChain, UnaryOperation
from formreg.numerics.arrays import Array, compute_norms
from formreg.postestimation.hypothesis.coefficient_names import (
    CoefficientResolver,
    hoist_interaction_sign,
)
from formreg.postestimation.hypothesis.wald import FTest, compute_wald_statistic

type Hypotheses = str | Sequence[str] | ArrayLike | pd.DataFrame

# Near machine precision, so that nearly parallel restrictions still count as distinct.
_SINGULAR_VALUE_CUTOFF = 1e-15
# A restriction is redundant if the earlier ones reproduce it up to this relative rounding error.
_REDUNDANCY_TOLERANCE = 1e-13
# The constant of a redundant restriction may be typed with fewer digits than a float holds.
_CONSISTENCY_TOLERANCE = 1e-8


def run_linear_hypothesis_test(
    fit: SupportsWald, hypotheses: Hypotheses, rhs: ArrayLike | None = None
) -> FTest:
    """Test jointly the equations in `hypotheses` or, for a matrix L, that L b equals `rhs`."""
    names, is_aliased = fit.parameter_names, np.isnan(fit.parameters)
    texts: list[Any] = list(hypotheses) if isinstance(hypotheses, list | tuple) else [hypotheses]
    if texts and all(isinstance(text, str) for text in texts):
        if rhs is not None:
            raise OptionError(f"rhs={rhs!r:.60} requires a matrix. Write it in the equation.")
        restrictions = np.array(
            [row for text in texts for row in _HypothesisParser(names, text).parse_restrictions()]
        )
    else:
        restrictions = _convert_matrix_to_restrictions(
            names, len(fit.coefficients), hypotheses, rhs
        )
        texts = [_format_restriction(names, row) for row in restrictions]
    contrasts, constants = restrictions[:, :-1], restrictions[:, -1]
    estimates, whitened_contrasts, is_estimable = fit.estimate_parameter_functions(contrasts)
    deviations = estimates + constants
    heading = "Hypothesis:\n" + "\n".join(f"  {text}" for text in texts)
    # A restriction with no weight on an aliased coefficient is tested as in the summary.
    if (~is_estimable & contrasts[:, is_aliased].any(axis=1)).any():
        emit_warning("the hypothesis involves an aliased coefficient and is not estimable.")
        return FTest.create_from_chi_squared(np.nan, len(restrictions), fit.covariance.df, heading)
    independent = _find_independent_restrictions(contrasts[:, ~is_aliased], constants)
    chi_squared, denominator_df = compute_wald_statistic(
        fit, whitened_contrasts[independent], deviations[independent]
    )
    if np.isnan(chi_squared) and (multivariate := get_capability(fit, SupportsResponses)):
        multivariate.require_residual_factor("this joint test")
    return FTest.create_from_chi_squared(
        chi_squared, len(independent), denominator_df, heading, fit.covariance.notes
    )


def _convert_matrix_to_restrictions(
    names: list[str], coefficient_count: int, matrix: Hypotheses, rhs: ArrayLike | None
) -> Array:
    """Return the rows of [`matrix`, -`rhs`]. A pandas `matrix` is matched to `names` by label.

    A plain `matrix` may omit the extra parameters, and have `coefficient_count` columns.
    """
    if isinstance(matrix, pd.Series):
        matrix = matrix.to_frame().T
    if isinstance(matrix, pd.DataFrame) and matrix.columns.nlevels > 1:
        keys: list[Any] = matrix.columns.tolist()
        matrix = matrix.set_axis([":".join(map(format_level, key)) for key in keys], axis=1)
    if isinstance(matrix, pd.DataFrame) and not isinstance(matrix.columns, pd.RangeIndex):
        for label in matrix.columns:
            if label not in names:
                suggestion = format_suggestion(str(label), names, "coefficients")
                raise OptionError(f"there is no coefficient {label!r}. {suggestion}")
        if matrix.columns.has_duplicates:
            raise OptionError("hypothesis names a coefficient in several columns. Name it once.")
        matrix = matrix.reindex(columns=names, fill_value=0.0)
    weights = np.atleast_2d(_convert_to_finite_array("hypothesis", matrix))
    if weights.shape[1:] == (coefficient_count,):
        weights = np.pad(weights, ((0, 0), (0, len(names) - coefficient_count)))
    if weights.shape[1:] != (len(names),) or not len(weights):
        raise OptionError(
            f"hypothesis has shape {weights.shape}, but must have at least one row, and a column "
            f"for each of the {len(names)} coefficients: {format_list(names)}."
        )
    values = _convert_to_finite_array("rhs", 0.0 if rhs is None else rhs)
    if values.shape not in ((), (len(weights),)):
        raise OptionError(
            f"rhs has shape {values.shape}, but must be a number or have shape ({len(weights)},), "
            "with a value for each row of the matrix."
        )
    return np.column_stack([weights, -np.broadcast_to(values, len(weights))])


def _convert_to_finite_array(parameter: str, values: object) -> Array:
    """Return `values` as floats, or raise OptionError that names `parameter`."""
    expected = "finite numbers"
    if parameter == "hypothesis":
        expected = f"a string such as 'x1 = x2', a list of strings, or a matrix of {expected}"
    try:
        return np.asarray_chkfinite(values, dtype=float)
    except TypeError, ValueError:
        raise OptionError(f"{parameter} must be {expected}, not {values!r:.60}.") from None


def _format_restriction(names: list[str], restriction: Array) -> str:
    """Return the linear form `restriction`, shape (len(names) + 1,), as an equation."""
    text = ""
    for name, weight in zip(names, restriction[:-1].tolist(), strict=True):
        if weight:
            multiplier = "" if abs(weight) == 1 else f"{abs(weight):.6g} * "
            text += f" {'-' if weight < 0 else '+'} {multiplier}{name}"
    return f"{text.removeprefix(' +').strip()} = {0.0 - restriction[-1]:.6g}"


def _find_independent_restrictions(contrasts: Array, constants: Array) -> list[int]:
    """Return the indices of the restrictions that do not follow from earlier ones.

    The restrictions are `contrasts @ coefficients + constants = 0`, with one row each. Only the
    hypothesis is read, so the conditioning of the fit cannot change the count.
    """
    if not contrasts.any(axis=1).all():
        raise FormulaError("each restriction must involve a coefficient that does not cancel.")
    contrasts = contrasts[:, contrasts.any(axis=0)]
    row_maxima = np.abs(contrasts).max(axis=1)
    equilibrated = contrasts / row_maxima[:, None]
    equilibrated /= compute_norms(equilibrated)
    row_norms = compute_norms(equilibrated, axis=1)
    unit_rows, constants = equilibrated / row_norms[:, None], constants / row_maxima / row_norms
    constant_tolerance = _CONSISTENCY_TOLERANCE * compute_norms(constants[:, None])[0]
    independent = [0]
    for index in range(1, len(unit_rows)):
        basis, row = unit_rows[independent], unit_rows[index]
        weights = np.linalg.lstsq(basis.T, row, rcond=_SINGULAR_VALUE_CUTOFF)[0]
        if np.linalg.norm(row - weights @ basis) > _REDUNDANCY_TOLERANCE * np.abs(weights).sum():
            independent.append(index)
        elif abs(constants[index] - weights @ constants[independent]) > constant_tolerance:
            raise FormulaError(f"restriction {index + 1} contradicts the preceding restrictions.")
    return independent


class _HypothesisParser:
    """Converts the equations in `text` to linear forms.

    A linear form has shape (len(coefficient_names) + 1,): a weight for each coefficient, then a
    constant.
    """

    def __init__(self, coefficient_names: list[str], text: str) -> None:
        self._resolver = CoefficientResolver(coefficient_names, text)

    def parse_restrictions(self) -> list[Array]:
        """Return the linear form of left side minus right side, for each equation."""
        restrictions = []
        for left, right in parse_hypothesis(self._resolver.text):
            if right is None and isinstance(left, OperatorChain) and left.operators == ("==",):
                left, right = left.children
            with np.errstate(all="ignore"):
                form = self._evaluate_node(left)
                if right is not None:
                    form = form - self._evaluate_node(right)
            if not np.isfinite(form).all():
                raise self._resolver.create_error(
                    "this equation divides by zero or overflows.", left
                )
            restrictions.append(form)
        return restrictions

    def _evaluate_node(self, node: Node) -> Array:
        """Return the linear form of the expression `node`."""
        match node := hoist_interaction_sign(node):
            case LiteralValue(value=float(value)):
                return value * self._create_unit_form(len(self._resolver.names))
            case Group() | UnaryOperation(operator="+"):
                return self._evaluate_node(node.children[0])
            case UnaryOperation(operator="-"):
                return -self._evaluate_node(node.children[0])
            case OperatorChain(operators=("+" | "-" | "*" | "/", *_)):
                form = self._evaluate_node(node.children[0])
                for operator, child in zip(node.operators, node.children[1:], strict=True):
                    form = self._apply_operator(form, operator, self._evaluate_node(child), node)
                return form
            case OperatorChain() if node.operators[0] != ":":
                raise self._resolver.create_error(
                    "a hypothesis must be an equation that is linear in the coefficients.", node
                )
        return self._create_unit_form(self._resolver.require_index(node))

    def _apply_operator(self, left: Array, operator: str, right: Array, node: Node) -> Array:
        """Return the linear form of `left operator right`, or raise if that is not linear."""
        if operator in "+-":
            return left + right if operator == "+" else left - right
        if not right[:-1].any():
            return np.asarray(left * right[-1] if operator == "*" else left / right[-1])
        if operator == "*" and not left[:-1].any():
            return np.asarray(right * left[-1])
        raise self._resolver.create_error(
            "a hypothesis must be linear in the coefficients. Write an interaction as a:b.", node
        )

    def _create_unit_form(self, index: int) -> Array:
        """Return the linear form that is 1 at `index` and 0 elsewhere."""
        return np.asarray(np.eye(1, len(self._resolver.names) + 1, index)[0])
