"""CSV output that is protected against formula injection in spreadsheets."""

import re
from pathlib import Path

import pandas as pd

from manifold_sae.core.files import write_atomically

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")


def to_text(column: pd.Series) -> pd.Series:
    """Convert a column to strings.

    Args:
        column: [n], of any dtype.

    Returns:
        [n] strings. Missing values become empty strings.
    """
    return column.astype(object).where(column.notna(), "").map(str).astype(str)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file atomically, with formulas escaped and the UTF-8 BOM that Excel requires.

    Args:
        path: The output file.
        table: The data. Its index is not written.
    """
    escaped = table.rename(columns=_escape_formula)
    for index, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped.isetitem(index, to_text(table.iloc[:, index]).map(_escape_formula))
    with write_atomically(path) as temporary_path:
        escaped.to_csv(temporary_path, index=False, encoding="utf-8-sig", lineterminator="\r\n")


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell.strip(" ")) else cell
