"""The least-squares term |y - z'b|² / 2 of the elastic net, in two representations.

As in the other elastic-net solvers, "gradient" means z (y - z'b), the direction of descent.
"""

from typing import Protocol

import numpy as np

from formreg.numerics.arrays import Array


class LeastSquaresProblem(Protocol):
    """A regression of `y` on the rows of `z`."""

    @property
    def z(self) -> Array:
        """The columns, shape (p, m)."""

    @property
    def y(self) -> Array:
        """The response, shape (m,)."""


class GramObjective:
    """The objective of `problem`, stored as zz' and zy. All p columns are `candidates`."""

    def __init__(self, problem: LeastSquaresProblem) -> None:
        self._gram = np.dot(problem.z, problem.z.T)
        self._zy = problem.z @ problem.y
        self.candidates = np.arange(len(self._zy))

    def get_normal_equations(self) -> tuple[Array, Array]:
        """Return zz', shape (p, p), and zy, shape (p,)."""
        return self._gram, self._zy

    def compute_gradient(self, coefficients: Array) -> Array:
        """Return the gradient at `coefficients`, shape (p,)."""
        return np.asarray(self._zy - np.dot(self._gram, coefficients))

    def get_gram_block(self, rows: Array, columns: Array) -> Array:
        """Return the submatrix of zz' with the indices `rows` and `columns`."""
        return np.asarray(self._gram.take(rows, 0).take(columns, 1))


class ResidualObjective:
    """The objective of `problem`, stored as the data of the c columns `candidates`.

    It serves problems with more columns than rows. Other columns are given a zero gradient.
    """

    def __init__(self, problem: LeastSquaresProblem, candidates: Array) -> None:
        self._y, self.row_count = problem.y, len(problem.y)
        self.candidates, self._z = candidates, problem.z[candidates]
        self._index_by_column = np.zeros(len(problem.z), np.intp)
        self._index_by_column[candidates] = np.arange(len(candidates))

    def get_normal_equations(self) -> tuple[Array, Array]:
        """Return zz', shape (c, c), and zy, shape (c,), for the candidates."""
        return np.dot(self._z, self._z.T), np.dot(self._z, self._y)

    def compute_residuals(self, coefficients: Array) -> Array:
        """Return y - z'b, shape (..., row_count), for `coefficients` of shape (..., p)."""
        return np.asarray(self._y - np.dot(coefficients.take(self.candidates, -1), self._z))

    def compute_gradient(self, coefficients: Array) -> Array:
        """Return the gradient at `coefficients`, shape (p,), with zero for non-candidates."""
        gradient = np.zeros(len(coefficients))
        gradient[self.candidates] = np.dot(self._z, self.compute_residuals(coefficients))
        return gradient

    def get_columns(self, columns: Array) -> Array:
        """Return the data of the candidate `columns`, shape (len(columns), row_count)."""
        return np.asarray(self._z.take(self._index_by_column[columns], 0))

    def get_gram_block(self, rows: Array, columns: Array) -> Array:
        """Return the submatrix of zz' with the indices `rows` and `columns`."""
        return np.asarray(np.dot(self.get_columns(rows), self.get_columns(columns).T))


type QuadraticObjective = GramObjective | ResidualObjective
