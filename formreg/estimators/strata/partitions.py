"""Partitions of the rows into units, such as blocks or subjects, and the projections on them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formreg.design.variable_levels import encode_integers
from formreg.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class Partition:
    """`codes`, of shape (row_count,), has the unit of each row. No unit is empty."""

    codes: Array
    unit_count: int

    @classmethod
    def from_codes(cls, codes: Array) -> Partition:
        """Return the partition by the integers `codes`, which may skip values."""
        unit_codes, used_codes = encode_integers(codes)
        return cls(unit_codes, len(used_codes))

    @cached_property
    def sizes(self) -> Array:
        """The number of rows in each unit, shape (unit_count,)."""
        return np.bincount(self.codes, minlength=self.unit_count)

    @property
    def is_discrete(self) -> bool:
        """Whether each row is a unit of its own."""
        return self.unit_count == len(self.codes)

    def compute_means(self, values: Array) -> Array:
        """Return the mean of `values`, shape (row_count,), in each unit: shape (unit_count,)."""
        return np.asarray(np.bincount(self.codes, values, self.unit_count) / self.sizes)

    def project_values(self, values: Array) -> Array:
        """Return `values`, shape (row_count,), with each replaced by the mean of its unit."""
        return values if self.is_discrete else self.compute_means(values).take(self.codes)

    def is_constant_within_units(self, values: Array) -> bool:
        """Return whether the rows of each unit have equal `values`, of shape (row_count,)."""
        if self.is_discrete:
            return True
        value_by_unit = np.empty(self.unit_count, values.dtype)
        value_by_unit[self.codes] = values
        return np.array_equal(value_by_unit.take(self.codes), values)

    def is_nested_in(self, other: Partition) -> bool:
        """Return whether each unit lies within one unit of `other`."""
        if self.unit_count < other.unit_count:
            return False
        return other.unit_count == 1 or self.is_constant_within_units(other.codes)

    def is_equivalent_to(self, other: Partition) -> bool:
        """Return whether `other` has the same units."""
        return self.unit_count == other.unit_count and self.is_nested_in(other)

    def intersect_units(self, other: Partition) -> Partition:
        """Return the partition into the nonempty intersections with the units of `other`."""
        return Partition.from_codes(self.codes * other.unit_count + other.codes)

    def find_orthogonal_supremum(self, other: Partition) -> Partition | None:
        """Return the finest partition in which both are nested; None if they are not orthogonal.

        Two partitions are orthogonal if their projections commute, and the product is then the
        projection on the supremum. That holds if, within each unit of the supremum, the sizes of
        the intersections are proportional to the sizes of the two units.
        """
        if self.is_nested_in(other):
            return other
        if other.is_nested_in(self):
            return self
        # Under orthogonality, each unit meets all of the other units in its supremum unit.
        first_other_codes = np.full(self.unit_count, other.unit_count)
        np.minimum.at(first_other_codes, self.codes, other.codes)
        supremum = Partition.from_codes(first_other_codes[self.codes])
        cells = self.intersect_units(other)
        observed = cells.sizes[cells.codes] * supremum.sizes[supremum.codes]
        expected = self.sizes[self.codes] * other.sizes[other.codes]
        is_orthogonal = other.is_nested_in(supremum) and np.array_equal(observed, expected)
        return supremum if is_orthogonal else None
