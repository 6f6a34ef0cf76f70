"""Detection of whether the quotation marks of a TSV file delimit cells or are literal text.

Spreadsheets quote cells as in CSV. Plain TSV has no quoting, and one row on each line.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from manifold_sae.core.errors import UserError

_QUOTED_CELL = re.compile(r'(?<![^\t])"(?:[^"]++|"")*+"')

_Evidence = Literal["plain", "quoted", "ambiguous"]


def detect_tsv_quoting(lines: Iterable[str], first_line_number: int, origin: object) -> bool:
    """Return whether the cells in `lines`, which start at the header, are quoted as in CSV.

    Raises:
        UserError: If both parses are plausible and give different rows.
    """
    record_lines: list[str] = []
    is_exhausted = False

    def record_consumed_lines() -> Iterator[str]:
        nonlocal is_exhausted
        for line in lines:
            record_lines.append(line)
            yield line
        is_exhausted = True

    first_lines: dict[_Evidence, int] = {}  # of the multiline records with each kind of evidence
    line_number, column_count = first_line_number, 0
    has_bare_quote = has_escaped_quote = False
    try:
        for cells in csv.reader(record_consumed_lines(), delimiter="\t", strict=True):
            column_count = column_count or len(cells)
            if len(record_lines) > 1:
                evidence = _classify_multiline_record(record_lines, cells, column_count)
                first_lines.setdefault(evidence, line_number)
            if any('"' in cell for cell in cells):
                is_bare = '"' in _QUOTED_CELL.sub("", "".join(record_lines))
                has_bare_quote |= is_bare
                has_escaped_quote |= not is_bare
            line_number += len(record_lines)
            record_lines.clear()
    except csv.Error:
        # A quotation that never closes may be a truncated cell, which the caller reports.
        is_terminated = record_lines[-1].endswith("\n")
        is_complete = is_terminated and _has_column_count(record_lines, column_count)
        is_unclosed = is_exhausted or sum(map(len, record_lines)) > csv.field_size_limit()
        return is_unclosed and not is_complete

    if first_lines.keys() <= {"quoted"}:
        return bool(first_lines) or has_escaped_quote or not has_bare_quote
    if "quoted" not in first_lines and not has_escaped_quote:
        if has_bare_quote or "ambiguous" not in first_lines:
            return False
    elif "plain" not in first_lines and not has_bare_quote:
        return True
    line_number = min(number for kind, number in first_lines.items() if kind != "quoted")
    raise UserError(
        f"{origin} is ambiguous: the quotation mark in line {line_number} opens either a quotation "
        "in the text or a cell of several lines; save the table as comma-separated .csv"
    )


def _classify_multiline_record(lines: list[str], cells: list[str], column_count: int) -> _Evidence:
    if column_count == 1:
        return "ambiguous"
    if _has_column_count(lines, column_count):
        return "plain"
    return "ambiguous" if any("\t" in cell for cell in cells) else "quoted"


def _has_column_count(lines: list[str], column_count: int) -> bool:
    """Return whether each line that is not blank has `column_count` cells."""
    return all(line.count("\t") + 1 == column_count for line in lines if line.strip())
