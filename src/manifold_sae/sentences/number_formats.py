"""Conversion of a delimited file's numbers from its locale's format to Python's."""

import re
from collections.abc import Collection

import pandas as pd

from manifold_sae.core.errors import UserError

MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "#div/0!", "#num!")

_TO_ASCII = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{FIGURE DASH}－＋．０１２３４５６７８９", "----+.0123456789"
)
_GROUP_SEPARATORS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'’"
_OTHER_MARK = {",": ".", ".": ","}
_SAMPLE_ROW_COUNT = 64


def normalize_characters(cells: pd.Series) -> pd.Series:
    """Replace typographic signs, such as U+2212, and full-width digits by ASCII ones."""
    return cells.str.translate(_TO_ASCII)


def normalize_numbers(
    table: pd.DataFrame, separator: str, text_names: Collection[str], origin: object
) -> pd.DataFrame:
    """Return `table` with a decimal point and no group separators in its numeric columns.

    A column's own cells decide its decimal mark. If they fit both marks, as `1.250` does, the
    other columns of a semicolon- or tab-separated file decide. Columns in `text_names` (lower
    case) hold sentences, and are never converted.

    Raises:
        UserError: If nothing in a semicolon-separated file decides the decimal mark of a column.
    """
    column_marks = [
        set() if name.lower() in text_names else _find_decimal_marks(cells)
        for name, cells in table.items()
    ]
    file_marks = {mark for marks in column_marks if len(marks) == 1 for mark in marks}
    normalized = table.copy()
    for index, (marks, (_, cells)) in enumerate(zip(column_marks, table.items(), strict=True)):
        if len(marks) == 2:
            mark = _resolve_decimal_mark(cells, file_marks, separator, origin)
        else:
            mark = next(iter(marks), None)
        # In a comma-separated file, a cell such as "1,2" is more likely a list than a number.
        if mark == "." or (mark == "," and separator in ";\t"):
            normalized.isetitem(index, _convert_cells(cells, mark))
    return normalized


def _resolve_decimal_mark(
    cells: pd.Series, file_marks: set[str], separator: str, origin: object
) -> str | None:
    """Return the decimal mark of a column that fits both, or None to leave its cells unchanged."""
    marked_cells = cells[cells.str.contains("[.,]")]
    if marked_cells.empty:
        return "."
    has_points = marked_cells.str.contains(".", regex=False).any()
    if separator != ";":
        return "," if has_points and file_marks == {","} else None
    if len(file_marks) == 1:
        return next(iter(file_marks))
    if not (has_points or file_marks):
        return ","  # locales that separate cells with semicolons have a decimal comma
    raise UserError(
        f"{origin}: '{marked_cells.iloc[0]}' in column '{cells.name}' is ambiguous: its mark "
        "separates either decimals or thousands; save the table as comma-separated .csv, "
        "without thousands separators"
    )


def _find_decimal_marks(cells: pd.Series) -> set[str]:
    """Return the decimal marks under which each cell is a number or missing."""
    marks = set(_OTHER_MARK)
    for rows in (cells.head(_SAMPLE_ROW_COUNT), cells):  # the sample rules out text quickly
        if marks:
            text = normalize_characters(rows.str.strip())
            numbers = text[~text.str.lower().isin(MISSING_VALUES)]
            marks = {mark for mark in marks if numbers.str.fullmatch(_build_pattern(mark)).all()}
    return marks


def _build_pattern(decimal_mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[decimal_mark]}{_GROUP_SEPARATORS}]\d{{3}})+"
    mark = re.escape(decimal_mark)
    return rf"[+-]?(({grouped}|\d+)({mark}\d+)?|{mark}\d+)([eE][+-]?\d+)?"


def _convert_cells(cells: pd.Series, decimal_mark: str) -> pd.Series:
    group_separator = rf"(?<=\d)[{_OTHER_MARK[decimal_mark]}{_GROUP_SEPARATORS}](?=\d)"
    return cells.str.replace(group_separator, "", regex=True).str.replace(decimal_mark, ".")
