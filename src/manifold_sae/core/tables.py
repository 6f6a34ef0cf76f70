"""A streaming reader of CSV and TSV files as spreadsheets export them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from manifold_sae.core.errors import UserError
from manifold_sae.core.limits import MAX_LINE_LENGTH
from manifold_sae.core.lines import get_text_suffix, read_lines
from manifold_sae.core.tsv_quoting import detect_tsv_quoting

DELIMITED_SUFFIXES = (".csv", ".tsv")

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_BLANK = re.compile(r"sep=[,;\t|]\n|[,;\t ]*\n?")  # Excel's hint, or an empty row
_NUMERIC = re.compile(r"[\d\s.,+-]+")
_MAX_TITLE_LINES = 5

# The default limit rejects cells of more than 131,072 characters.
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))


class _Line(NamedTuple):
    number: int
    text: str

    def split_cells(self, separator: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([self.text], delimiter=separator))]

    def is_title_candidate(self, separator: str) -> bool:
        """Check that only the first cell is filled, and that no quote is left open."""
        return not any(self.split_cells(separator)[1:]) and self.text.count('"') % 2 == 0


def _detect_separator(lines: Sequence[_Line]) -> str:
    """Return the separator that splits the first record, of one or more lines, into most cells."""
    texts = [line.text for line in lines]
    return max(_SEPARATORS, key=lambda separator: len(next(csv.reader(texts, delimiter=separator))))


class DelimitedFile:
    """A CSV or TSV file: optional title lines, a header row and data rows."""

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        """Detect the header row, the separator and the quoting.

        Args:
            path: A UTF-8 file, optionally gzipped.
            expected: Column names that identify the header row, case-insensitive.
        """
        self.path = path
        all_lines = (_Line(*line) for line in enumerate(read_lines(path)))
        nonblank_lines = (line for line in all_lines if not _BLANK.fullmatch(line.text))
        head = list(islice(nonblank_lines, _MAX_TITLE_LINES + 2))
        if not head:
            raise UserError(f"{path} is not a table: it is empty")
        head = head[_find_header_index(head, {name.lower() for name in expected}) :]
        self._header_line_index, self.separator = head[0].number, _detect_separator(head)
        is_tsv = self.separator == "\t"
        if len(next(csv.reader((line.text for line in head), delimiter=self.separator))) == 1:
            self.separator, is_tsv = _NO_SEPARATOR, get_text_suffix(path) == ".tsv"
        lines = islice(read_lines(path), self._header_line_index, None)
        self._is_quoted = not is_tsv or detect_tsv_quoting(lines, self._header_line_index + 1, path)
        self.names = [name.strip() for name in next(self._iterate_records())[1]]

    def __iter__(self) -> Iterator[list[str]]:
        """Yield each data row, padded or trimmed to the number of columns."""
        column_count = len(self.names)
        for last_line, cells in islice(self._iterate_records(), 1, None):
            if len(cells) != column_count and any(map(str.strip, cells)):
                line_number = last_line.number + 1
                mismatch = f"Expected {column_count} fields in line {line_number}, saw {len(cells)}"
                if any(map(str.strip, cells[column_count:])):
                    hint = f"put quotes around a cell that holds {self.separator!r}"
                    raise UserError(f"{self.path} is not a table: {mismatch}; {hint}")
                if len(cells) < column_count and not last_line.text.endswith("\n"):
                    raise UserError(f"{self.path} is truncated: {mismatch}")
            yield [*islice(chain(cells, [""] * column_count), column_count)]

    def _iterate_records(self) -> Iterator[tuple[_Line, list[str]]]:
        """Yield the last line and the cells of each record, starting with the header."""
        last_line, start = _Line(self._header_line_index, ""), self._header_line_index

        def track_lines() -> Iterator[str]:
            nonlocal last_line
            for line in islice(enumerate(read_lines(self.path)), self._header_line_index, None):
                yield (last_line := _Line(*line)).text

        quote = '"' if self._is_quoted else None
        try:
            # Without `strict`, stray quotes and the rows between two of them are dropped.
            for cells in csv.reader(
                track_lines(), delimiter=self.separator, quotechar=quote, strict=True
            ):
                yield last_line, cells
                start = last_line.number + 1
        except csv.Error:
            raise UserError(
                f"{self.path} is truncated, or has a stray quote in the row at line {start + 1}; "
                'a cell that holds a quote must be in quotes, with its own doubled as ""'
            ) from None


def _find_header_index(head: list[_Line], expected: set[str]) -> int:
    """Return the index of the first line with an `expected` name, or else of a plausible header."""
    candidates = []
    for index, line in enumerate(head[: _MAX_TITLE_LINES + 1]):
        separator = _detect_separator([line])
        if not all(previous.is_title_candidate(separator) for previous in head[:index]):
            continue
        cells = line.split_cells(separator)
        if expected.intersection(map(str.lower, cells)):
            return index
        next_rows = head[index + 1 : index + 2]
        has_next_row_width = all(len(row.split_cells(separator)) == len(cells) for row in next_rows)
        if any(cells[1:]) and has_next_row_width and not any(map(_NUMERIC.fullmatch, cells)):
            candidates.append(index)
    return min(candidates, default=0)
