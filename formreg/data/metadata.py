"""The metadata that a model retains about its data source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from formreg.data.text.formats import TextFormat
from formreg.overwrite import FileKeys


@dataclass(frozen=True)
class SourceMetadata:
    """Metadata of the files and columns that a model read.

    Attributes
    ----------
    notes : tuple of str
        Sentences for the summary, such as on a skipped footer.
    text_formats : mapping
        The format of each column that was converted from text.
    variable_labels : mapping
        The description that a Stata, SPSS, SAS or rds file gives each column.
    input_keys : FileKeys
        The files that an output must not replace.
    value_labels : mapping
        The labelled codes of each column that stays numeric, as text.
    """

    notes: tuple[str, ...] = ()
    text_formats: Mapping[str, TextFormat] = field(default_factory=dict)
    variable_labels: Mapping[str, str] = field(default_factory=dict)
    input_keys: FileKeys = frozenset()
    value_labels: Mapping[str, str] = field(default_factory=dict)

    def format_legend(self) -> str:
        """Return a table note with the variable labels, or an empty string."""
        entries = [f"{name} = {label}" for name, label in self.variable_labels.items()]
        return f"Variable labels: {'; '.join(entries)}." if entries else ""


NO_METADATA = SourceMetadata()


@dataclass(frozen=True)
class FittedColumns:
    """How a fit interpreted its columns, which resolves ambiguous text in new data."""

    text_formats: Mapping[str, TextFormat] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
