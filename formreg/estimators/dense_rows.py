"""Random access to the rows of a design in memory, for solvers that select or reorder them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.spec import DesignSpec
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class DenseRows:
    """The used rows of `frame`, with the columns of `spec` minus `shift`, shape (column_count,)."""

    spec: DesignSpec
    frame: ModelFrame
    shift: Array

    @cached_property
    def response(self) -> Array:
        """The response minus the offset, shape (row_count,)."""
        frame, rows = self.frame, self.frame.get_row_indexer()
        response = frame.response[rows].astype(np.float64, copy=False)
        return response if frame.offset is None else response - frame.offset[rows]

    @cached_property
    def weights(self) -> Array | None:
        """The prior weights, shape (row_count,), if there are any."""
        weights = self.frame.weights
        return None if weights is None else weights[self.frame.get_row_indexer()]

    def read_design(self, indices: Array, out: Array | None = None) -> Array:
        """Return the used rows at `indices`, transposed: shape (column_count, len(indices))."""
        selection = self.frame.row_selection
        frame = replace(
            self.frame, row_selection=indices if selection is None else selection[indices]
        )
        design = DesignMatrix.build_transposed(self.spec, frame)
        return np.subtract(design, self.shift[:, None], out=design if out is None else out)
