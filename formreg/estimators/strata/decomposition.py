"""The orthogonal decomposition of the rows' space into the strata of an Error() term.

Stratum k is the span of the units of error term k, less that of all earlier terms. In a balanced
design the projections on the terms' units commute, so subtracting unit means term by term splits a
vector into its strata, in time linear in the rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.groups import read_grouping_codes
from formreg.errors import DataError, format_count
from formreg.estimators.strata.partitions import Partition
from formreg.formula.formula import Formula
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array, solve_upper

WITHIN_LABEL = "Within"

# A linear combination of the projections on partitions, as pairs of partition and coefficient.
type _Projection = list[tuple[Partition, int]]


class Stratum(NamedTuple):
    """A stratum of dimension `df`, whose units are those of `partition`."""

    label: str
    partition: Partition
    df: int


class StrataDecomposition:
    """The nonempty `strata` of `formula` on the used rows of `frame`, in order.

    As in R, the constant belongs to no stratum if the formula has an intercept, and to the first
    otherwise. Construction raises DataError if the units are not balanced.
    """

    def __init__(self, formula: Formula, frame: ModelFrame) -> None:
        self._formula = formula
        self._frame = frame
        self._partition_by_term = {term: self._read_partition(term) for term in formula.error_terms}
        self._check_unit_sizes()
        self.strata = list(self._iterate_strata())

    def iterate_components(self, values: Array) -> Iterator[Array]:
        """Yield the projection of `values`, shape (row_count,), on each stratum."""
        remainder = values - values.mean() if self._formula.rhs.intercept else values
        for stratum in self.strata:
            component = stratum.partition.project_values(remainder)
            yield component
            remainder = remainder - component

    def compute_constant_weights(self) -> Array:
        """Return the weights of the mean squares whose sum estimates the constant's variance.

        A stratum's expected mean square has a variance component for each term that is nested in
        its own, and the constant's has all of them. Unless the largest units are crossed, the
        weights therefore select the first stratum. The result has shape (stratum_count,).
        """
        count = len(self.strata)
        has_component = np.eye(count)
        for row, column in zip(*np.triu_indices(count, 1), strict=True):
            outer, inner = self.strata[row].partition, self.strata[column].partition
            has_component[row, column] = inner.is_nested_in(outer)
        return solve_upper(has_component, np.ones(count), transposed=True)

    def create_imbalance_error(self, reason: str) -> DataError:
        """Return the error for an unbalanced design, with the equivalent mixed model."""
        formula = self._formula
        # A term with a unit for each row is the mixed model's residual.
        random_terms = [
            f" + (1 | {term.label})"
            for term, partition in self._partition_by_term.items()
            if not partition.is_discrete
        ]
        function = "lmer" if random_terms else "lm"
        fixed_formula = Formula.from_parts(formula.response, replace(formula.rhs, error_terms=()))
        equivalent = f"{fixed_formula}{''.join(random_terms)}"
        if missing_counts := self._frame.missing_by_variable:
            causes = (
                f"{label} is missing in {format_count(count, 'row')}"
                for label, count in missing_counts.items()
            )
            reason += f" ({'; '.join(causes)})"
        return DataError(
            f"aov requires a balanced design, but {reason}. "
            f"Use fr.{function}({equivalent!r}, data)."
        )

    def _read_partition(self, term: Term) -> Partition:
        """Return the partition of the used rows by all variables of `term`."""
        codes, levels = read_grouping_codes(self._frame, term)
        return Partition(codes, len(levels))

    def _check_unit_sizes(self) -> None:
        """Raise DataError if the units of an error term differ in size."""
        for term, partition in self._partition_by_term.items():
            smallest, largest = partition.sizes.min(), partition.sizes.max()
            if smallest < largest:
                raise self.create_imbalance_error(
                    f"the units of {term.label} have from {smallest:,} to {largest:,} rows"
                )

    def _iterate_strata(self) -> Iterator[Stratum]:
        """Yield the strata with df > 0, or raise DataError if the terms are not orthogonal."""
        row_count = self._frame.row_count
        labeled = [(term.label, partition) for term, partition in self._partition_by_term.items()]
        labeled.append((WITHIN_LABEL, Partition(np.arange(row_count), row_count)))
        # The projection on the span of the terms so far. Its trace is the dimension of that span.
        spanned: _Projection = []
        if self._formula.rhs.intercept:
            spanned.append((Partition(np.zeros(row_count, np.intp), 1), 1))
        for label, partition in labeled:
            increment = [(partition, 1)]
            for earlier, coefficient in spanned:
                if (supremum := partition.find_orthogonal_supremum(earlier)) is None:
                    raise self.create_imbalance_error(
                        f"the units of {label} are neither nested in nor evenly crossed with those "
                        "of the earlier terms in Error()"
                    )
                increment.append((supremum, -coefficient))
            if df := sum(summand.unit_count * coefficient for summand, coefficient in increment):
                yield Stratum(label, partition, df)
                spanned = _collect_coefficients([*spanned, *increment])


def _collect_coefficients(projection: _Projection) -> _Projection:
    """Return `projection` with equivalent partitions merged, and without zero coefficients."""
    coefficients: dict[Partition, int] = {}
    for partition, coefficient in projection:
        key = next(filter(partition.is_equivalent_to, coefficients), partition)
        coefficients[key] = coefficients.get(key, 0) + coefficient
    return [(key, coefficient) for key, coefficient in coefficients.items() if coefficient]
