"""Conversion of a model frame's values to the encodings of a design specification."""

import numpy as np

from formreg.data.values import Factor, MatrixColumn
from formreg.design.encoding.contrasts import MAX_LISTED_LEVELS
from formreg.design.encoding.variables import CategoricalEncoding
from formreg.design.expressions.operands import convert_to_factor
from formreg.design.frame import ModelFrame
from formreg.design.sample_metadata import find_used_codes
from formreg.design.spec import DesignSpec
from formreg.errors import DataError, format_list
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
lazy from formreg.design.encoding.level_matching import match_levels


def conform_frame(spec: DesignSpec, frame: ModelFrame) -> dict[str, Array | None]:
    """Convert `frame.values` in place to the types in `spec`, and return each factor's code map.

    A code map gives the index among the fitted levels for each of the frame's codes. It is None
    if the frame's codes are already those indices.
    """
    code_maps, values = {}, frame.values
    for variable in spec.formula.variables:
        encoding, value = spec.encodings[variable.key], values[variable.key]
        if isinstance(encoding, CategoricalEncoding):
            factor = values[variable.key] = convert_to_factor(value)
            code_maps[variable.key] = _build_code_map(variable, factor, encoding.levels, frame)
        elif len(encoding.suffixes) == 1:
            if not isinstance(value, np.ndarray):
                values[variable.key] = frame.require_numeric(variable, "as in the other rows, this")
        elif not (isinstance(value, MatrixColumn) and value.suffixes == encoding.suffixes):
            message = f"{variable.label} had {len(encoding.suffixes)} columns in the fit."
            raise DataError(variable.format_error(message))
    return code_maps


def find_unseen_level_rows(spec: DesignSpec, frame: ModelFrame) -> tuple[Array, list[str]]:
    """Return a mask of the used rows of `frame` with a level that `spec` lacks, and those levels.

    The mask has shape (row_count,). Each level is formatted as "variable = label".
    """
    mask, descriptions = np.zeros(frame.row_count, dtype=bool), []
    for variable in spec.formula.variables:
        if encoding := spec.factors.get(variable.key):
            factor = convert_to_factor(frame.values[variable.key])
            labels, fitted_levels = factor.labels, set(encoding.levels)
            unseen_codes = [
                code for code in find_used_codes(factor, frame) if labels[code] not in fitted_levels
            ]
            mask |= np.isin(factor.codes[frame.get_row_indexer()], unseen_codes)
            descriptions += [f"{variable.label} = {labels[code]}" for code in unseen_codes]
    return mask, descriptions


def _build_code_map(
    variable: Variable, factor: Factor, levels: tuple[str, ...], frame: ModelFrame
) -> Array | None:
    """Return the index in `levels` of each label of `factor`, or None if the labels are `levels`.

    Raise DataError if a used row of `frame` has a label that is not in `levels`.
    """
    if tuple(factor.labels) == levels:
        return None
    is_new_data = frame.frame_spec.context.source is None
    if is_new_data:
        indices = match_levels(variable.label, factor, levels)
    else:
        index_by_level = {level: index for index, level in enumerate(levels)}
        indices = [index_by_level.get(label, -1) for label in factor.labels]
    code_map = np.array(indices, dtype=np.intp)
    if -1 in code_map:
        used_codes = find_used_codes(factor, frame)
        if unseen_labels := [factor.labels[code] for code in used_codes if code_map[code] < 0]:
            message = (
                f"{variable.label} has {format_list(unseen_labels)}, which the model was not "
                f"fitted to. Its levels are {format_list(levels, MAX_LISTED_LEVELS)}."
            )
            raise DataError(variable.format_error(message))
    return code_map
