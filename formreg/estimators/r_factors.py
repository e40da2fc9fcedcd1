"""The R factor of a design matrix and its response, and its saved form."""

from functools import partial

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix, TargetWriter
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.serialization import schema
lazy from formreg.serialization.values import decode_array, encode_value


def count_target_columns(spec: DesignSpec) -> int:
    """Return 1 for the response, plus 1 for a column of ones if the design has no constant."""
    return 1 if spec.constant_column_count else 2


def create_response_writer(frame: ModelFrame) -> TargetWriter:
    """Return the writer of y - offset, and of ones in any second target, with prior weights."""
    response, offset, weights = frame.response, frame.offset, frame.weights

    def write_targets(block: DesignBlock) -> Array | None:
        rows, targets = frame.get_row_indexer(block.rows), block.target_columns
        targets[0] = response[rows]
        if offset is not None:
            targets[0] -= offset[rows]
        if len(targets) > 1:
            targets[1] = 1.0
        return None if weights is None else weights[rows]

    return write_targets


def compute_frame_r_factor(spec: DesignSpec, frame: ModelFrame) -> RFactor:
    """Return the R factor of the weighted [X, y - offset], and of ones if X has no constant."""
    write_targets = create_response_writer(frame)
    matrix = DesignMatrix(spec, frame, single_pass=True)
    return matrix.compute_r_factor(count_target_columns(spec), write_targets)


def write_zeros(block: DesignBlock) -> None:
    """Write zeros as the targets of `block`, which has no weights."""
    block.target_columns[:] = 0.0


def compute_design_r_factor(spec: DesignSpec, frame: ModelFrame) -> RFactor:
    """Return the R factor of the unweighted design, with targets of zeros."""
    return DesignMatrix(spec, frame).compute_r_factor(count_target_columns(spec), write_zeros)


def compute_sample_r_factor(spec: DesignSpec, sample: Sample) -> RFactor:
    """Return the merged `compute_frame_r_factor` of every chunk of `sample`."""
    return sample.map_reduce(partial(compute_frame_r_factor, spec), RFactor.merge_factor)


def serialize_solution(solution: LeastSquaresSolution) -> dict[str, object]:
    """Return the fields that `schema.WaldFit` adds to `schema.Fit`."""
    return serialize_r_factor(solution.r_factor)


def serialize_r_factor(r_factor: RFactor) -> dict[str, object]:
    """Return the fields of `schema.WaldFit` that hold `r_factor`."""
    return {
        "r_factor": [encode_value(row[index:]) for index, row in enumerate(r_factor.r)],
        "shift": encode_value(r_factor.shift),
    }


def deserialize_solution(record: schema.WaldFit, spec: DesignSpec) -> LeastSquaresSolution:
    """Return the solution that `serialize_solution` wrote to `record`."""
    r_factor = deserialize_r_factor(record, spec, spec.column_count + count_target_columns(spec))
    return LeastSquaresSolution(r_factor, spec.resolution)


def deserialize_r_factor(record: schema.WaldFit, spec: DesignSpec, width: int) -> RFactor:
    """Return the factor, of `width` columns, that `serialize_r_factor` wrote to `record`."""
    matrix = np.zeros((len(record.r_factor), width))
    for index, row in enumerate(record.r_factor):
        matrix[index, index:] = decode_array(row)
    return RFactor(matrix, decode_array(record.shift), spec.constant_column_count)
