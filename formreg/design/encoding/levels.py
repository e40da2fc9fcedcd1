"""The levels of a factor and their order, merged over chunks."""

from dataclasses import dataclass, replace
from typing import Any

from formreg.data.values import Contrast
from formreg.design.encoding.contrasts import require_level


@dataclass(frozen=True)
class ObservedLevels:
    """The levels of a factor that occur in the rows read, each with its sort key.

    `reference` is the label or 1-based position that relevel() puts first. `is_text` marks text
    that was not declared a factor. `unused_labels` samples such a column's labels in unused rows,
    which help to detect numbers stored as text.
    """

    sort_key_by_label: dict[str, Any]
    contrast: Contrast
    reference: str | int | None
    is_text: bool
    unused_labels: tuple[str, ...] = ()

    def merge_levels(self, other: ObservedLevels) -> ObservedLevels:
        """Return the union of these levels and `other`, which is from a later chunk."""
        sort_keys = self.sort_key_by_label | other.sort_key_by_label
        has_changed_key = any(
            sort_keys[label] != key for label, key in self.sort_key_by_label.items()
        )
        if has_changed_key or len(set(sort_keys.values())) < len(sort_keys):
            # The chunks declare different categories. As in Arrow, order by first appearance.
            labels = dict.fromkeys([*self.sort_labels(), *other.sort_labels()])
            sort_keys = {label: index for index, label in enumerate(labels)}
        unused_labels = self.unused_labels or other.unused_labels
        return replace(self, sort_key_by_label=sort_keys, unused_labels=unused_labels)

    def sort_labels(self) -> tuple[str, ...]:
        """Return the labels in sort key order, or as sorted text if the keys have mixed types."""
        key_types = set(map(type, self.sort_key_by_label.values()))
        labels = sorted(self.sort_key_by_label)
        if key_types - {int, float} and key_types & {int, bool}:
            return tuple(labels)
        return tuple(sorted(labels, key=self.sort_key_by_label.__getitem__))

    def order_labels(self, name: str) -> tuple[str, ...]:
        """Return the sorted labels of the factor `name`, with `reference` moved to the front."""
        labels, reference = self.sort_labels(), self.reference
        if reference is None:
            return labels
        # As in R, a number is a 1-based position. A number out of range is taken as a label.
        if isinstance(reference, int):
            reference = labels[reference - 1] if 1 <= reference <= len(labels) else str(reference)
        require_level(name, labels, reference)
        return reference, *(label for label in labels if label != reference)
