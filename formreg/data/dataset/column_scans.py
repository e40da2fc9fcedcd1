"""The passes over a dataset that infer the format of each column."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from formreg.data.columns import ArrowColumn
from formreg.data.dataset.file_dataset import FileDataset
from formreg.data.dataset.format_inference import FormatInference
from formreg.data.metadata import FittedColumns
from formreg.data.readers import layout
from formreg.data.readers.base import Reader
from formreg.data.text.formats import PLAIN_NUMBER, TEXT, TextFormat, normalize_cells
from formreg.data.text.labels import are_canonical_numbers
from formreg.errors import FormulaError
from formreg.parallel import map_in_threads

# Below this many rows in a block, threads take longer than converting the columns in sequence.
_THREADED_ROW_COUNT = 100_000

type Block = dict[str, ArrowColumn]


class _AssumptionError(Exception):
    """A later block of a stream does not have the format that its first block suggested."""


@dataclass
class ColumnScan:
    """The result of one pass over a column.

    Attributes
    ----------
    inference : FormatInference or None
        None if the files store the column's type.
    cells, values : list
        Each block as read, and as converted by each candidate format. Empty for a stream.
    readers : list
        The reader of each kept block.
    sums : list
        For a stream, the sum of each block's numbers, with its reader and candidate format.
    """

    inference: FormatInference | None
    cells: list[ArrowColumn] = field(default_factory=list)
    values: list[dict[TextFormat, ArrowColumn]] = field(default_factory=list)
    readers: list[Reader] = field(default_factory=list)
    sums: list[tuple[Reader, TextFormat, float]] = field(default_factory=list)
    row_counts: Counter[Reader] = field(default_factory=Counter)

    def add_block(self, reader: Reader, cells: ArrowColumn, keeps_block: bool) -> list[TextFormat]:
        """Add `cells`, one block from `reader`, and return the candidate formats that fit it."""
        values = self.inference.update_candidates(cells) if self.inference else {}
        self.row_counts[reader] += len(cells)
        if keeps_block:
            self.cells.append(cells)
            self.values.append(values)
            self.readers.append(reader)
        else:
            number_formats = (candidate for candidate in values if candidate.kind == "number")
            self.sums += [
                (reader, candidate, _compute_sum(values[candidate])) for candidate in number_formats
            ]
        return list(values)

    def compute_total(self, reader: Reader, text_format: TextFormat) -> float:
        """Return the sum of the column in the file of `reader`, parsed as `text_format`."""
        blocks = zip(self.readers, self.values, strict=True)
        sums = [
            _compute_sum(values[text_format])
            for block_reader, values in blocks
            if block_reader is reader
        ]
        return sum(sums) + sum(value for *key, value in self.sums if key == [reader, text_format])


def _compute_sum(column: ArrowColumn) -> float:
    """Return the sum of the non-missing numbers in `column`."""
    return float(np.nansum(column.to_numpy(), dtype=np.float64))


class ColumnScanner:
    """Scans each column of `dataset` when it is first needed.

    Parameters
    ----------
    keeps_blocks : bool
        Whether the scanned blocks stay in memory.
    fitted : FittedColumns
        For new data, how the fit interpreted the columns.
    """

    def __init__(self, dataset: FileDataset, keeps_blocks: bool, fitted: FittedColumns) -> None:
        self.dataset = dataset
        self.keeps_blocks = keeps_blocks
        label_names = [name for name, kind in fitted.kinds.items() if kind == "text"]
        self.label_names = set(map(dataset.find_name, label_names))
        formats = dict.fromkeys(label_names, TEXT) | dict(fitted.text_formats)
        self._fitted_formats = {
            dataset.find_name(name): candidate for name, candidate in formats.items()
        }
        # Levels that were learned from stored numbers are matched by value.
        self._has_inexact_labels = {
            dataset.find_name(name): False
            for name, kind in fitted.kinds.items()
            if kind == "numbers" and name not in fitted.text_formats
        }
        self.scans: dict[str, ColumnScan] = {}
        self._is_assuming = False
        self._assumed_numbers: set[str] = set()
        self._assumed_exact_labels: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the scans, which hold values; they are repeated when needed."""
        return vars(self) | {"scans": {}}

    @contextmanager
    def expect_plain_numbers(self) -> Iterator[None]:
        """Infer a stream's formats from its first block, which saves a pass over plain numbers.

        `verify_blocks` checks the assumption during the caller's own pass. If it fails, the body
        of the `with` statement is aborted, and the caller repeats it without this context.
        """
        self._is_assuming = not self.keeps_blocks
        try:
            yield
        except _AssumptionError:
            pass
        except FormulaError:
            # A comparison with text fails on a column that was assumed to be numbers.
            if not self._assumed_exact_labels:
                raise
        finally:
            for name in self._assumed_numbers | self._assumed_exact_labels:
                self.scans.pop(name, None)
                self._has_inexact_labels.pop(name, None)
            self._is_assuming, self._assumed_numbers = False, set()
            self._assumed_exact_labels = set()

    def verify_blocks(
        self, reader: Reader, blocks: Iterable[Block], scans: list[tuple[str, ColumnScan]]
    ) -> Iterator[Block]:
        """Yield the `blocks` of one part, checking the assumptions of `expect_plain_numbers`.

        The scans of the columns assumed to be numbers are appended to `scans`.
        """
        part_scans: dict[str, ColumnScan] = {}
        for block in blocks:
            for name in self._assumed_numbers & block.keys():
                if name not in part_scans:
                    part_scans[name] = ColumnScan(self._create_inference(name))
                if part_scans[name].add_block(reader, block[name], keeps_block=False) != [
                    PLAIN_NUMBER
                ]:
                    raise _AssumptionError
            for name in self._assumed_exact_labels & block.keys():
                if not self._are_labels_exact(name, block[name]):
                    raise _AssumptionError
            yield block
        scans.extend(part_scans.items())

    def record_verified_scans(
        self, names: Collection[str], scans: Iterable[tuple[str, ColumnScan]]
    ) -> None:
        """Record that `verify_blocks` has checked all blocks of `names`, and merge its `scans`."""
        for name in self._assumed_numbers.intersection(names):
            self.scans[name] = ColumnScan(self.scans[name].inference)
        for name, scan in scans:
            self.scans[name].sums += scan.sums
            self.scans[name].row_counts += scan.row_counts
        self._assumed_numbers.difference_update(names)
        self._assumed_exact_labels.difference_update(names)

    @cached_property
    def _comma_evidence(self) -> layout.CommaEvidence:
        """The strongest evidence of decimal commas in the first rows of any file."""
        readers = self.dataset.readers
        return max(
            layout.find_comma_evidence(reader.top_rows, reader.is_comma_separated)
            for reader in readers
        )

    def _create_inference(self, name: str) -> FormatInference:
        """Return a new format inference for column `name`."""
        fitted_format = self._fitted_formats.get(name)
        return FormatInference(self.dataset.options, fitted_format, self._comma_evidence)

    def _iter_blocks(
        self, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[tuple[Reader, Block]]:
        """Yield each block of the columns `names` with its reader. `text_names` stay unparsed."""
        parts = self.dataset.parts
        blocks_by_part: Sequence[Iterable[Block]] = [
            self.dataset.iter_blocks(part, names, text_names) for part in parts
        ]
        if self.keeps_blocks:
            blocks_by_part = map_in_threads(list, blocks_by_part, len(parts) > 1)
        for (reader, _), blocks in zip(parts, blocks_by_part, strict=True):
            yield from ((reader, block) for block in blocks)

    def scan_columns(self, names: Collection[str]) -> None:
        """Infer the formats of the columns `names`, in as few passes as possible."""
        pending: dict[str, FormatInference | None] = {}
        for name in (name for name in names if name not in self.scans):
            if self.dataset.get_type(name) == pa.string():
                pending[name] = self._create_inference(name)
            elif self.keeps_blocks:
                pending[name] = None
        if pending and self._is_assuming:
            for name, scan in self._run_pass(pending, max_block_count=1).items():
                assert scan.inference is not None
                if not scan.inference.needs_text:
                    self._assumed_numbers.add(name)
                elif not scan.inference.is_text:
                    continue
                self.scans[name] = scan
                del pending[name]
        while pending:
            for inference in filter(None, pending.values()):
                inference.start_pass()
            scans = self._run_pass(pending)
            pending = {
                name: inference
                for name, inference in pending.items()
                if inference is not None and inference.needs_restart
            }
            self.scans |= {name: scan for name, scan in scans.items() if name not in pending}

    def _run_pass(
        self, inferences: Mapping[str, FormatInference | None], max_block_count: int | None = None
    ) -> dict[str, ColumnScan]:
        """Scan the columns of `inferences` in one pass of at most `max_block_count` blocks."""
        scans = {name: ColumnScan(inference) for name, inference in inferences.items()}
        text_names = {
            name for name, inference in inferences.items() if inference and inference.needs_text
        }

        def scan_block(reader: Reader, block: Block, name: str) -> None:
            scan, cells = scans[name], block[name]
            is_parsed = cells.type != pa.string() and name not in text_names
            if is_parsed and scan.inference and scan.inference.needs_text:
                scan.inference.needs_restart = True
            scan.add_block(reader, cells, self.keeps_blocks)

        for reader, block in islice(self._iter_blocks(list(scans), text_names), max_block_count):
            is_large = len(next(iter(block.values()))) > _THREADED_ROW_COUNT
            map_in_threads(partial(scan_block, reader, block), list(scans), is_large)
            if not self.keeps_blocks and all(
                inference and inference.is_text for inference in inferences.values()
            ):
                break
        return scans

    def get_inference(self, name: str) -> FormatInference | None:
        """Return the format inference of column `name`, or None if it is unscanned or typed."""
        return self.scans[name].inference if name in self.scans else None

    def get_format(self, name: str) -> TextFormat | None:
        """Return the format of the scanned column `name`, or None if it is ambiguous or typed."""
        inference = self.get_inference(name)
        return inference.get_format() if inference else None

    def list_text_names(self, names: Collection[str]) -> set[str]:
        """Return those of the scanned columns `names` that Arrow must not parse as numbers."""
        return {
            name
            for name in names
            if self.get_format(name) != PLAIN_NUMBER
            or self._has_inexact_labels.get(name)
            or name in self._assumed_exact_labels
        }

    def iter_text_blocks(self, name: str) -> Iterator[ArrowColumn]:
        """Return the blocks of column `name`, read again if Arrow had parsed them as numbers."""
        blocks = (block[name] for _, block in self._iter_blocks([name], {name}))
        if not self.keeps_blocks:
            return blocks
        scan = self.scans[name]
        if any(cells.type == pa.float64() for cells in scan.cells):
            scan.cells = list(blocks)
        return iter(scan.cells)

    def has_inexact_labels(self, name: str) -> bool:
        """Return whether converting column `name` to numbers changes a label, such as "007"."""
        if name not in self._has_inexact_labels:
            blocks = islice(self.iter_text_blocks(name), 1 if self._is_assuming else None)
            is_exact = all(self._are_labels_exact(name, cells) for cells in blocks)
            self._has_inexact_labels[name] = not is_exact
            if is_exact and self._is_assuming:
                self._assumed_exact_labels.add(name)
        return self._has_inexact_labels[name]

    def _are_labels_exact(self, name: str, cells: ArrowColumn) -> bool:
        """Return whether the `cells` of column `name` are written as their numbers print."""
        if cells.type != pa.string():
            return True
        distinct = normalize_cells(cells.unique(), self.dataset.options.get_na_values())
        text_format = self.get_format(name) or PLAIN_NUMBER
        return name not in self.label_names and are_canonical_numbers(distinct, text_format)
