"""The columns of a cbind() response, and their joint R factor with the design."""

from dataclasses import replace

import numpy as np

from formreg.data.values import MatrixColumn
from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError, format_list
from formreg.estimators.r_factors import count_target_columns
from formreg.formula.formula import Formula
from formreg.formula.syntax import FunctionCall, Name, strip_parentheses
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.r_factor import RFactor


def list_responses(formula: Formula) -> dict[str, Variable]:
    """Return each argument of the cbind() response, by its keyword or else its text."""
    response = formula.response
    assert response is not None
    call = strip_parentheses(response.node)
    if not (isinstance(call, FunctionCall) and call.builtin_name == "cbind"):
        message = (
            f"cbind() must be the outermost call of the response {response.label}. Transform each "
            "column, as in cbind(log(y1), log(y2))."
        )
        raise FormulaError(response.format_error(message))
    variables = [Variable.from_node(child, response.source) for child in call.children]
    names = [
        keyword or (variable.node.name if isinstance(variable.node, Name) else variable.label)
        for keyword, variable in zip(call.keywords, variables, strict=True)
    ]
    if len(set(names)) < len(names):
        message = f"the responses {format_list(names)} repeat a name. Remove or rename one."
        raise FormulaError(response.format_error(message))
    return dict(zip(names, variables, strict=True))


def get_response_columns(spec: DesignSpec, frame: ModelFrame) -> Array:
    """Return the responses of `spec` over the whole chunk of `frame`: shape (responses, rows)."""
    assert spec.formula.response is not None
    response = frame.values[spec.formula.response.key]
    assert isinstance(response, MatrixColumn)
    return response.columns


def select_response(spec: DesignSpec, index: int, frame: ModelFrame) -> ModelFrame:
    """Return `frame` with the response number `index` of `spec` as its response."""
    variable = list(list_responses(spec.formula).values())[index]
    values = frame.values | {variable.key: get_response_columns(spec, frame)[index]}
    frame_spec = replace(frame.frame_spec, response=variable)
    return replace(frame, frame_spec=frame_spec, values=values, cache={})


def compute_joint_r_factor(spec: DesignSpec, frame: ModelFrame) -> RFactor:
    """Return the R factor of the weighted [X, Y - offset], and of ones if X has no constant."""
    responses, offset, weights = get_response_columns(spec, frame), frame.offset, frame.weights
    response_count = len(responses)

    def write_targets(block: DesignBlock) -> Array | None:
        rows, targets = frame.get_row_indexer(block.rows), block.target_columns
        if offset is None:
            targets[:response_count] = responses[:, rows]
        else:
            np.subtract(responses[:, rows], offset[rows], targets[:response_count])
        targets[response_count:] = 1.0
        return None if weights is None else weights[rows]

    target_count = response_count - 1 + count_target_columns(spec)
    return DesignMatrix(spec, frame, single_pass=True).compute_r_factor(target_count, write_targets)
