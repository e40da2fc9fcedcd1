"""Block matrices, their R factors, rank detection and least squares."""
