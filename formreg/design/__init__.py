"""Construction of the design matrix from a formula and a data source.

A `Sample` yields one `ModelFrame` per chunk. A `DesignSpec` holds the encodings learned from the
sample, and a `DesignMatrix` applies them to a frame one row block at a time. These modules import
from `expressions`, which evaluates variables, and both import from `encoding`.
"""
