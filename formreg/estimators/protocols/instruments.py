"""Results that are identified by instruments, and can test them."""

import math
from abc import abstractmethod
from typing import NamedTuple

from formreg.estimators.protocols.wald import SupportsWald
from formreg.tables.number_format import format_number, format_p_value

# Staiger and Stock's rule of thumb for the first-stage F statistic.
MIN_STRONG_F = 10


class InstrumentTest(NamedTuple):
    """An F test on `df` and `den_df`, or a chi-squared test on `df` if `den_df` is NaN."""

    statistic: float
    df: int
    den_df: float
    p_value: float

    def format_line(self, title: str) -> str:
        """Return the line of a summary that reports this test under `title`."""
        name, df_text = "chi-squared", f"{self.df}"
        if not math.isnan(self.den_df):
            name, df_text = "F", f"{self.df} and {self.den_df:.0f}"
        return (
            f"{title} {name}: {format_number(self.statistic)} on {df_text} DF,  "
            f"p-value: {format_p_value(self.p_value, 4, 'NaN')}"
        )


class InstrumentDiagnostics(NamedTuple):
    """The tests of a fit. `weak_instruments` has one for each endogenous column, by name.

    `corrected_sargan` has n less the absorbed effects in place of n. It is None if they are few.
    """

    weak_instruments: dict[str, InstrumentTest]
    wu_hausman: InstrumentTest
    sargan: InstrumentTest
    corrected_sargan: InstrumentTest | None

    def format_lines(self) -> list[str]:
        """Return a line of the summary for each test."""
        weak_tests = self.weak_instruments.items()
        lines = [
            *(test.format_line(f"Weak instruments ({name})") for name, test in weak_tests),
            self.wu_hausman.format_line("Wu-Hausman"),
            self.sargan.format_line("Sargan")
            if self.sargan.df
            else "Sargan: no test, as the model is exactly identified",
        ]
        if self.corrected_sargan:
            lines.append(self.corrected_sargan.format_line("Sargan (corrected for the effects)"))
        if any(test.statistic < MIN_STRONG_F for test in self.weak_instruments.values()):
            lines.append(
                f"A first-stage F is below {MIN_STRONG_F}, so the estimates are biased and their "
                "tests are unreliable."
            )
        return lines


class SupportsInstruments(SupportsWald):
    """A result with endogenous terms and instruments for them."""

    @property
    @abstractmethod
    def diagnostics(self) -> InstrumentDiagnostics:
        """The tests of the instruments."""
