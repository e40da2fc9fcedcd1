"""The tables of built-in functions and constants. A formula can call only these and `env`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from formreg.design.expressions import (
    bases,
    factors,
    matrix_functions,
    numeric_functions,
    text_functions,
)
from formreg.design.expressions.operands import Constant, ElementwiseFunction, apply_elementwise


class FunctionKind(Enum):
    """The calling convention of a built-in function."""

    # Receives its evaluated arguments.
    STATELESS = auto()
    # Receives a StateGetter for its column argument, then its evaluated arguments.
    STATEFUL = auto()
    # As STATEFUL, but receives a list with one StateGetter for each column argument.
    STATEFUL_PER_COLUMN = auto()
    # Receives the ColumnStatistics of its first argument and returns a list of floats. The result
    # is stored as transform state, so new data need not have that column.
    AGGREGATE = auto()
    # Receives a list of evaluated arguments and their keywords, which are column names.
    COLUMN_BINDING = auto()
    # As STATELESS, but a factor argument is first converted to level codes or parsed as numbers.
    NUMERIC_CONVERSION = auto()
    # As STATELESS, but requires all rows of the fit in one chunk, or a rank table.
    RANK = auto()


@dataclass(frozen=True, slots=True)
class FunctionDescriptor:
    """The properties of one built-in function.

    Attributes
    ----------
    implementation
        A function with the R function's signature, in lower case and with underscores for dots.
        The parameter names are therefore public.
    kind
        The calling convention of `implementation`.
    reads_labels
        Whether a column argument is read as labels, so that 007 in a file differs from 7.
    excludes_values
        Whether a value outside the given levels or breaks becomes missing without an error.
    """

    implementation: Callable[..., Any]
    kind: FunctionKind = FunctionKind.STATELESS
    reads_labels: bool = False
    excludes_values: bool = False

    @property
    def is_stateful(self) -> bool:
        """Whether the first parameter of `implementation` receives transform state getters."""
        return self.kind in (FunctionKind.STATEFUL, FunctionKind.STATEFUL_PER_COLUMN)


def _describe_elementwise(
    function: ElementwiseFunction, kind: FunctionKind = FunctionKind.STATELESS
) -> FunctionDescriptor:
    """Return the descriptor that applies the unary `function` to the argument `x`."""
    return FunctionDescriptor(lambda x: apply_elementwise(function, x), kind)


_describe_label_function = partial(FunctionDescriptor, reads_labels=True)
_describe_factor_function = partial(FunctionDescriptor, reads_labels=True, excludes_values=True)
_describe_stateful = partial(FunctionDescriptor, kind=FunctionKind.STATEFUL)
_describe_aggregate = partial(FunctionDescriptor, kind=FunctionKind.AGGREGATE)

_UFUNC_NAMES = (
    *("log2", "log10", "log1p", "exp", "expm1", "sqrt", "cbrt", "square", "abs", "sign"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc"),
    *("asin", "acos", "atan", "asinh", "arcsin", "arccos", "arctan", "arcsinh", "absolute"),
)

FUNCTION_DESCRIPTORS: dict[str, FunctionDescriptor] = {
    # Numeric functions.
    **{name: _describe_elementwise(getattr(np, name)) for name in _UFUNC_NAMES},
    "ceiling": _describe_elementwise(np.ceil),
    "I": FunctionDescriptor(lambda x: x),
    "offset": _describe_elementwise(np.positive),
    "log": FunctionDescriptor(numeric_functions.compute_log),
    "power": FunctionDescriptor(lambda x, y: apply_elementwise(np.power, x, y)),
    "round": FunctionDescriptor(numeric_functions.round_values),
    **dict.fromkeys(
        ("pmin", "minimum"),
        FunctionDescriptor(numeric_functions.make_extremum_function(np.minimum, np.fmin)),
    ),
    **dict.fromkeys(
        ("pmax", "maximum"),
        FunctionDescriptor(numeric_functions.make_extremum_function(np.maximum, np.fmax)),
    ),
    **dict.fromkeys(("ifelse", "where"), FunctionDescriptor(numeric_functions.select_by_condition)),
    **dict.fromkeys(("is.na", "isnan"), FunctionDescriptor(numeric_functions.detect_missing)),
    "rank": FunctionDescriptor(numeric_functions.compute_ranks, FunctionKind.RANK),
    "as.numeric": _describe_elementwise(np.asarray, FunctionKind.NUMERIC_CONVERSION),
    # Adding zero converts -0.0 to 0.0.
    "as.integer": _describe_elementwise(
        lambda x: np.trunc(x) + 0.0, FunctionKind.NUMERIC_CONVERSION
    ),
    # Vectors and matrices.
    "c": FunctionDescriptor(matrix_functions.concatenate_constants),
    "matrix": FunctionDescriptor(matrix_functions.build_matrix),
    "cbind": FunctionDescriptor(matrix_functions.bind_columns, FunctionKind.COLUMN_BINDING),
    # Stateful transforms.
    "poly": FunctionDescriptor(bases.build_polynomial_basis, FunctionKind.STATEFUL_PER_COLUMN),
    "bs": _describe_stateful(bases.build_b_spline_basis),
    "ns": _describe_stateful(bases.build_natural_spline_basis),
    "scale": _describe_stateful(bases.scale_column),
    "center": _describe_stateful(bases.center_column),
    "cut": _describe_stateful(factors.cut_into_intervals, excludes_values=True),
    # Factors and text.
    "C": _describe_factor_function(factors.set_contrast),
    "factor": _describe_factor_function(factors.make_factor),
    "as.factor": _describe_factor_function(factors.define_factor),
    "ordered": _describe_factor_function(factors.make_ordered_factor),
    "as.ordered": _describe_factor_function(partial(factors.define_factor, ordered=True)),
    "relevel": _describe_label_function(factors.relevel_factor),
    "interaction": _describe_label_function(factors.cross_factors),
    "addNA": _describe_label_function(factors.add_missing_level),
    "as.character": _describe_label_function(text_functions.convert_to_text),
    "tolower": _describe_label_function(text_functions.convert_to_lower),
    "toupper": _describe_label_function(text_functions.convert_to_upper),
    "trimws": _describe_label_function(text_functions.trim_whitespace),
    # Contrasts. The last four have options, and override their generic entries.
    **{
        name: FunctionDescriptor(factors.make_contrast_function(name))
        for name in factors.CONTRAST_BY_NAME
    },
    "contr.treatment": FunctionDescriptor(factors.make_treatment_contrast),
    "contr.poly": FunctionDescriptor(factors.make_polynomial_contrast),
    "Treatment": FunctionDescriptor(factors.make_patsy_treatment_contrast),
    "Poly": FunctionDescriptor(lambda scores=None: factors.make_polynomial_contrast(scores=scores)),
    # Aggregates. They accept na.rm for compatibility, and always remove missing values.
    "mean": _describe_aggregate(lambda x, *, na_rm=True: [x.moments.mean]),
    "sd": _describe_aggregate(lambda x, na_rm=True: [x.moments.sd]),
    "min": _describe_aggregate(lambda x, *, na_rm=True: [x.moments.minimum]),
    "max": _describe_aggregate(lambda x, *, na_rm=True: [x.moments.maximum]),
    "median": _describe_aggregate(lambda x, na_rm=True: x.compute_quantiles([0.5])),
    "quantile": _describe_aggregate(numeric_functions.compute_column_quantiles),
}

# Views of the table.
LABEL_FUNCTIONS = {name for name, entry in FUNCTION_DESCRIPTORS.items() if entry.reads_labels}

_CONTRAST_BY_SHORT_NAME = {
    name.removeprefix("contr."): contrast
    for name, contrast in factors.CONTRAST_BY_NAME.items()
    if name.startswith("contr.")
}

BUILTIN_CONSTANTS: dict[str, Constant] = {
    **_CONTRAST_BY_SHORT_NAME,
    **factors.CONTRAST_BY_NAME,
    **dict.fromkeys(("TRUE", "True", "T"), True),
    **dict.fromkeys(("FALSE", "False", "F"), False),
    **dict.fromkeys(("NULL", "None"), None),
    **dict.fromkeys(("NA", "np.nan"), np.nan),
    **dict.fromkeys(("Inf", "np.inf"), np.inf),
    **dict.fromkeys(("pi", "np.pi"), np.pi),
}

# These are also likely column names, so they are constants only in an option argument.
OPTION_ONLY_CONSTANTS = {"T", "F", *_CONTRAST_BY_SHORT_NAME}
