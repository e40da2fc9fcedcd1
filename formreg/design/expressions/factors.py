"""The formula functions that create factors and set their contrasts.

Parameter names are the keywords that a formula uses, so they follow R or patsy. An argument may
be any value that an expression evaluates to, and each function validates its own.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from formreg import limits
from formreg.data.text.numbers import parse_number
from formreg.data.values import Contrast, Factor, format_level
from formreg.design.expressions.labeled_constants import get_labels
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    ExpressionArgumentError,
    ExpressionDataError,
    Operand,
    convert_to_factor,
    flatten_constant,
    require_boolean,
    require_integer,
    require_numeric_column,
    require_numeric_constants,
)
from formreg.design.expressions.operators import coerce_for_comparison
from formreg.design.expressions.streaming_statistics import ColumnStatistics, StateGetter
from formreg.errors import format_list
from formreg.numerics.arrays import Array

# R's names, such as contr.sum, and then patsy's, such as Sum.
CONTRAST_BY_NAME = {
    **{
        f"contr.{kind}": Contrast(kind)
        for kind in ("treatment", "sum", "helmert", "poly", "SAS", "sdif")
    },
    **{kind.title(): Contrast(kind) for kind in ("treatment", "sum", "helmert", "poly")},
    "Diff": Contrast("sdif"),
}

# The level that addNA gives to missing values. "NA" could be a value in the data.
MISSING_LEVEL = "<NA>"
# Any two float64 values differ within this many significant digits.
_MAX_SIGNIFICANT_DIGITS = 17
# As in R's cut(), computed outer breaks are moved outward by the range divided by this.
_OUTER_BREAK_DIVISOR = 1000


def make_factor(
    x: Operand, levels: Operand = None, labels: Operand = None, ordered: Operand = False
) -> Factor:
    """Evaluate factor(): like `define_factor`, but discard the unused levels of `x`, as in R."""
    factor = replace(convert_to_factor(x), has_inferred_levels=True)
    return define_factor(factor, levels, labels, ordered)


def make_ordered_factor(x: Operand, levels: Operand = None, labels: Operand = None) -> Factor:
    """Evaluate ordered(): return the factor of `x` with polynomial contrasts."""
    return make_factor(x, levels, labels, ordered=True)


def define_factor(
    x: Operand, levels: Operand = None, labels: Operand = None, ordered: Operand = False
) -> Factor:
    """Evaluate as.factor(): return `x` as a factor, keeping any unused categories, as in R.

    `levels` sets the levels and their order, and other values become missing. `labels` renames
    those levels. `ordered` selects polynomial contrasts.
    """
    factor = convert_to_factor(x)
    # The alphabetical order of plain text is not a declared order.
    has_level_order = levels is not None or not factor.is_text
    if factor.is_text:
        factor = replace(factor, is_text=False, has_inferred_levels=True)
    if levels is not None:
        factor = _recode_to_levels(factor, levels, labels)
    elif labels is not None:
        raise ExpressionArgumentError(
            "labels requires levels, which gives the value that each label is for."
        )
    if require_boolean("ordered", ordered):
        return replace(factor, contrast=Contrast("poly"), is_ordered=has_level_order)
    return factor


def set_contrast(
    x: Operand,
    contr: Operand = None,
    how_many: Operand = None,
    levels: Operand = None,
    base: Operand = None,
    contrasts: Operand = None,
) -> Factor:
    """Evaluate C(): return `x` as a factor with the contrast `contr` (or patsy's `contrasts`).

    `base` is the reference level of treatment contrasts. R's `how_many` is rejected.
    """
    if how_many is not None:
        raise ExpressionArgumentError(
            "how.many is not supported: a factor always has all its contrasts. For a trend use "
            "poly(); for an order, levels=."
        )
    factor = define_factor(x, levels)
    argument = contrasts if contr is None else contr
    contrast = factor.contrast if argument is None else _convert_to_contrast(argument)
    if base is not None:
        if contrast.kind != "treatment":
            raise ExpressionArgumentError(
                f"base requires contr.treatment, but the coding is {contrast.kind!r}. Remove base."
            )
        contrast = make_treatment_contrast(base=base)
    return replace(factor, contrast=contrast)


def make_contrast_function(name: str) -> Callable[..., Contrast]:
    """Return the formula function for the contrast `name`, a key of `CONTRAST_BY_NAME`.

    R's functions accept the level count `n`. patsy's accept no argument.
    """

    def get_r_contrast(n: Operand = None) -> Contrast:
        _check_level_count(n)
        return CONTRAST_BY_NAME[name]

    return get_r_contrast if name.startswith("contr.") else lambda: CONTRAST_BY_NAME[name]


def make_polynomial_contrast(n: Operand = None, scores: Operand = None) -> Contrast:
    """Evaluate contr.poly(): return polynomial contrasts on `scores`, or on equal spacing."""
    _check_level_count(n)
    values = require_numeric_constants("scores", scores)
    if len(set(values)) < len(values) or not np.isfinite(values).all():
        raise ExpressionArgumentError(
            f"scores must be distinct and finite, one for each level, not {format_list(values)}."
        )
    matrix = tuple((value,) for value in values)
    return Contrast("poly", matrix=matrix, **asdict(get_labels(scores)))


def make_treatment_contrast(n: Operand = None, base: Operand = None) -> Contrast:
    """Evaluate R's contr.treatment(), in which a numeric `base` is a level's 1-based position."""
    _check_level_count(n)
    if base is None or isinstance(base, str):
        return Contrast(base=base)
    return Contrast(base=require_integer("base", base, 1, limits.MAX_COLUMNS) - 1)


def make_patsy_treatment_contrast(reference: Operand = None) -> Contrast:
    """Evaluate patsy's Treatment(), in which a numeric `reference` is a level's value."""
    if reference is None:
        return Contrast()
    return Contrast(base=_require_level_label("reference", reference))


def relevel_factor(x: Operand, ref: Operand) -> Factor:
    """Evaluate relevel(): return `x` as a factor with `ref` first; an integer is a position."""
    factor = define_factor(x)
    reference = factor.normalize_level(_require_level_label("ref", ref))
    if isinstance(ref, float) and ref.is_integer():
        # A position can be resolved only when the levels of all chunks are known.
        return replace(factor, reference_level=int(ref))
    ranks = [
        (label != reference, key)
        for label, key in zip(factor.labels, factor.sort_keys, strict=True)
    ]
    return replace(factor, ranks=ranks, reference_level=reference)


def add_missing_level(x: Operand, ifany: Operand = False) -> Factor:
    """Evaluate addNA(): return `x` as a factor whose last level stands for missing values.

    `ifany` has no effect, because a level with no rows gets no column.
    """
    require_boolean("ifany", ifany)
    factor = define_factor(x)
    if MISSING_LEVEL in factor.labels:
        raise ExpressionDataError(
            f"the argument already has the level {MISSING_LEVEL!r}. Rename it.", x
        )
    return replace(
        factor,
        codes=np.where(factor.codes < 0, np.intp(len(factor.values)), factor.codes),
        values=[*factor.values, MISSING_LEVEL],
        ranks=[*((False, key) for key in factor.sort_keys), (True,)],
    )


def cross_factors(*x: Operand, sep: Operand = ".", drop: Operand = True) -> Factor:
    """Evaluate interaction(): return the factor of the combinations of `x`, joined by `sep`.

    The first factor varies fastest. Empty combinations are dropped whatever `drop` is.
    """
    if not x:
        raise ExpressionArgumentError("interaction needs at least one factor.")
    first, *others = map(convert_to_factor, x)
    if any(isinstance(factor.reference_level, int) for factor in (first, *others)):
        raise ExpressionArgumentError("inside interaction, give the ref of relevel in quotes.")
    codes, labels, ranks = first.codes, first.labels, [(key,) for key in first.sort_keys]
    for other in others:
        level_count = len(labels)
        is_missing = (codes < 0) | (other.codes < 0)
        cells = np.where(is_missing, np.nan, codes + float(level_count) * other.codes)
        codes, used_cells = pd.factorize(cells)
        code_pairs = [divmod(int(cell), level_count) for cell in used_cells]
        labels = [f"{labels[left]}{sep}{other.labels[right]}" for right, left in code_pairs]
        ranks = [(other.sort_keys[right], *ranks[left]) for right, left in code_pairs]
    if len(set(labels)) < len(labels):
        raise ExpressionDataError(
            f"sep={sep!r} gives two combinations the same label. Pass another sep."
        )
    return Factor(codes, labels, ranks, has_inferred_levels=True)


def cut_into_intervals(
    learn: StateGetter,
    x: Operand,
    breaks: Operand,
    labels: Operand = None,
    include_lowest: Operand = False,
    right: Operand = True,
    dig_lab: Operand = 3,
    ordered_result: Operand = False,
) -> Factor | Array:
    """Evaluate cut(): return the factor of the interval between `breaks` that contains `x`.

    A single number in `breaks` is a count of equal intervals, whose edges `learn` stores. Values
    outside all intervals are missing. With `labels=False`, return 1-based interval numbers.
    """
    values = require_numeric_column(x)
    edges = sorted(require_numeric_constants("breaks", breaks))
    if len(edges) == 1:
        interval_count = require_integer("the number of intervals", edges[0], 2, limits.MAX_COLUMNS)
        edges = learn(lambda statistics: _compute_equal_breaks(statistics, interval_count))
    if len(set(edges)) < max(len(edges), 2):
        raise ExpressionArgumentError(
            f"the breaks {format_list(edges)} must be two or more different numbers."
        )
    is_right_closed = require_boolean("right", right)
    closes_outer_edge = require_boolean("include.lowest", include_lowest)
    # Round the edges to the precision of `x`, so that float32(0.2) is on the edge 0.2.
    rounded_edges = [coerce_for_comparison(edge, x) for edge in edges]
    codes = np.searchsorted(rounded_edges, values, side="left" if is_right_closed else "right") - 1
    if closes_outer_edge and is_right_closed:
        codes[values == rounded_edges[0]] = 0
    elif closes_outer_edge:
        codes[values == rounded_edges[-1]] = len(edges) - 2
    codes[codes == len(edges) - 1] = -1
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1.0)
    digit_count = require_integer("dig.lab", dig_lab, 1, _MAX_SIGNIFICANT_DIGITS)
    intervals = _format_intervals(edges, is_right_closed, closes_outer_edge, digit_count)
    return define_factor(_create_labeled_factor(codes, intervals, labels), ordered=ordered_result)


def _recode_to_levels(factor: Factor, levels: Operand, labels: Operand) -> Factor:
    """Return `factor` with exactly `levels`, renamed to `labels` if given; others are missing."""
    level_values = list(flatten_constant(levels))
    level_labels = [format_level(value) for value in level_values]
    if len(set(level_labels)) < len(level_labels):
        raise ExpressionArgumentError(
            f"levels contains duplicates: {format_list(level_labels)}. Give each level once."
        )
    index_by_label = {
        factor.normalize_level(label): index for index, label in enumerate(level_labels)
    }
    # A numeric level matches any text that parses to it, such as 0.50 for 0.5.
    index_by_number: dict[float | None, int] = {
        value: index for index, value in enumerate(level_values) if type(value) is float
    }
    indices = [
        index_by_label.get(label, index_by_number.get(parse_number(label), -1))
        for label in factor.labels
    ]
    codes = factor.map_levels(indices, -1).astype(np.intp)
    return _create_labeled_factor(codes, level_labels, labels)


def _create_labeled_factor(codes: Array, levels: list[str], labels: Operand) -> Factor:
    """Return the factor of `codes` into `levels`, in that order, renamed to `labels` if given."""
    level_count = len(levels)
    if labels is not None:
        levels = [format_level(label) for label in flatten_constant(labels)]
        if len(levels) != level_count or len(set(levels)) != level_count:
            raise ExpressionArgumentError(
                f"there must be {level_count} different labels, one for each level."
            )
    return Factor(codes, levels, list(range(level_count)), is_ordered=True)


def _convert_to_contrast(value: Operand) -> Contrast:
    """Return the contrast that `value` gives: a `Contrast`, its name, or a matrix."""
    if isinstance(value, Contrast):
        return value
    if isinstance(value, str) and (
        contrast := CONTRAST_BY_NAME.get(value) or CONTRAST_BY_NAME.get(f"contr.{value}")
    ):
        return contrast
    if isinstance(value, tuple) and value:
        rows = tuple(tuple(require_numeric_constants("a contrast matrix", row)) for row in value)
        if len({len(row) for row in rows}) == 1 and rows[0] and np.isfinite(rows).all():
            return Contrast("matrix", matrix=rows, **asdict(get_labels(value)))
    raise ExpressionArgumentError(
        f"the coding must be a matrix, or one of {', '.join(CONTRAST_BY_NAME)}."
    )


def _check_level_count(n: Operand) -> None:
    """Validate the argument `n` of R's contrast functions. The data determines the actual count."""
    if n is not None:
        require_integer("n, the count of levels,", n, 2, limits.MAX_COLUMNS)


def _require_level_label(parameter: str, value: Operand) -> str:
    """Return the scalar `value` as a level label, or raise an error that names `parameter`."""
    if isinstance(value, (*COLUMN_TYPES, tuple)):
        raise ExpressionArgumentError(f"{parameter} must be one level, in quotes if it is text.")
    return format_level(value)


def _compute_equal_breaks(statistics: ColumnStatistics, interval_count: int) -> list[float]:
    """Return the edges of `interval_count` equal intervals over the range in `statistics`."""
    minimum, maximum = statistics.moments.minimum, statistics.moments.maximum
    if minimum == maximum:
        raise ExpressionDataError("a constant cannot be cut into intervals.")
    edges = np.linspace(minimum, maximum, interval_count + 1)
    margin = (maximum - minimum) / _OUTER_BREAK_DIVISOR
    edges[0] -= margin
    edges[-1] += margin
    return list(edges.tolist())


def _format_intervals(
    edges: list[float], is_right_closed: bool, closes_outer_edge: bool, min_digit_count: int
) -> list[str]:
    """Return labels such as "(0,0.5]", with enough significant digits to distinguish `edges`."""
    for digit_count in range(min_digit_count, _MAX_SIGNIFICANT_DIGITS + 1):
        # Adding 0 turns -0.0 into 0.0.
        edge_texts = [f"{edge + 0:.{digit_count}g}".replace("inf", "Inf") for edge in edges]
        if len(set(edge_texts)) == len(edge_texts):
            break
    labels = [
        f"({lower},{upper}]" if is_right_closed else f"[{lower},{upper})"
        for lower, upper in pairwise(edge_texts)
    ]
    if closes_outer_edge:
        index = 0 if is_right_closed else -1
        labels[index] = f"[{labels[index][1:-1]}]"
    return labels
