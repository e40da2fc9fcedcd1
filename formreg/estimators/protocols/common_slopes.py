"""Results that assume the same slopes at every threshold of an ordered response."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from formreg.estimators.protocols.outcomes import SupportsCategories
from formreg.estimators.submodels import ColumnIndices


class SlopeTest(NamedTuple):
    """A likelihood-ratio test against a model with separate slopes, which may have no maximum."""

    df: int
    statistic: float
    has_maximum: bool


class SupportsCommonSlopes(SupportsCategories):
    """A result whose equations share their slopes, and which can test that assumption."""

    shares_slopes = True

    @abstractmethod
    def test_common_slopes(self, column_sets: Sequence[ColumnIndices]) -> list[SlopeTest]:
        """Test each of `column_sets`, while the other columns keep their common slopes."""
