"""Reading and validation of sentence tables."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manifold_sae.core.csv_output import to_text
from manifold_sae.core.errors import UserError, match_name
from manifold_sae.core.files import require_path
from manifold_sae.core.limits import MAX_COLUMNS, MAX_SENTENCE_LENGTH
from manifold_sae.core.lines import JSON_LINES, read_lines, read_records, require_text
from manifold_sae.core.resources import require_memory
from manifold_sae.core.tables import DELIMITED_SUFFIXES, DelimitedFile
from manifold_sae.sentences.number_formats import (
    MISSING_VALUES,
    normalize_characters,
    normalize_numbers,
)

TEXT_COLUMN = "text"

_TEXT_NAMES = (TEXT_COLUMN, "sentence")
_CHUNK_SIZE = 2**15
_SUFFIXES = (".txt", *DELIMITED_SUFFIXES, *JSON_LINES)
_BOOLEAN_VALUES = {"yes": "1", "y": "1", "true": "1", "no": "0", "n": "0", "false": "0"}


def read_table(source: Any, column: str | None = None) -> pd.DataFrame:
    """Read a table, dropping its empty rows.

    A file's cells stay strings, so that "007" and "NA" are preserved.

    Args:
        source: A file, a DataFrame or a list of sentences.
        column: The name of the text column, which distinguishes the header from title rows.

    Returns:
        The table, with a default index.
    """
    if isinstance(source, str | os.PathLike):
        table = _read_file(require_path(source), [column] if column else _TEXT_NAMES)
    elif isinstance(source, pd.DataFrame):
        table = source.rename(columns=str)
    else:
        table = pd.DataFrame({TEXT_COLUMN: list(source)}, dtype=object)
    _check_column_count(table.columns, describe_source(source))
    if table.columns.has_duplicates:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise UserError(f"{describe_source(source)} has two columns named '{duplicate}'")
    is_nonempty = np.any([to_text(table[name]).str.strip() != "" for name in table], axis=0)
    if not is_nonempty.any():
        raise UserError(f"{describe_source(source)} has no rows")
    return table[is_nonempty].reset_index(drop=True)


def describe_source(source: Any) -> str:
    """Return the name of a table's source for error messages."""
    return str(source) if isinstance(source, str | os.PathLike) else "the table"


def _check_column_count(names: Any, origin: object) -> None:
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{origin} has more than the limit of {MAX_COLUMNS:,} columns")


def _read_file(path: Path, expected: Sequence[str]) -> pd.DataFrame:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise UserError(f"{path}: sentences must be in a {', '.join(_SUFFIXES)} file")
    require_memory(2 * path.stat().st_size, f"reading {path}")  # the cells plus the DataFrame
    if suffix in JSON_LINES:
        return pd.DataFrame(_iterate_records(path), dtype=object)
    if suffix in DELIMITED_SUFFIXES or _has_header(path, expected):
        return _read_delimited(DelimitedFile(path, expected), expected)
    return pd.DataFrame({TEXT_COLUMN: [line.removesuffix("\n") for line in read_lines(path)]})


def _has_header(path: Path, expected: Sequence[str]) -> bool:
    """Return whether a .txt file is a tab-separated table, as Excel exports them."""
    cells = next(read_lines(path), "").strip("\n").lower().split("\t")
    return len(cells) > 1 and any(name.lower() in cells for name in expected)


def _iterate_records(path: Path) -> Iterator[dict[str, Any]]:
    names: set[str] = set()
    for location, record in read_records(path):
        require_text(json.dumps(record, ensure_ascii=False), location)  # rejects lone surrogates
        names.update(record)
        _check_column_count(names, path)
        yield record


def _read_delimited(file: DelimitedFile, text_names: Sequence[str]) -> pd.DataFrame:
    names = {index: name for index, name in enumerate(file.names) if name}
    _check_column_count(names, file.path)
    rows, indices = iter(file), range(len(file.names))
    # As lists of strings, all rows would need several times the memory of the DataFrame.
    chunks = iter(lambda: list(islice(rows, _CHUNK_SIZE)), [])
    frames = [pd.DataFrame(chunk, columns=indices, dtype=str) for chunk in chain([[]], chunks)]
    body = pd.concat(frames, ignore_index=True)
    body = body[[index for index in body if index in names or (body[index] != "").any()]]
    body = body.set_axis([names.get(index, f"column_{index + 1}") for index in body], axis=1)
    return normalize_numbers(body, file.separator, [n.lower() for n in text_names], file.path)


def add_text_column(table: pd.DataFrame, column: str | None, origin: str) -> pd.DataFrame:
    """Return `table` with its text column, if it has one, first and renamed to `text`."""
    if column is None:
        matches = (c for expected in _TEXT_NAMES for c in table if c.lower() == expected)
        if (column := TEXT_COLUMN if TEXT_COLUMN in table else next(matches, None)) is None:
            return table
    try:
        column = match_name("column", column, list(table))
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    if any(isinstance(cell, list | dict) for cell in table[column]):
        raise UserError(f"{origin}: column '{column}' should hold text, not lists or objects")
    texts = to_text(table[column])
    if (lengths := texts.str.len()).max() > MAX_SENTENCE_LENGTH:
        raise UserError(
            f"{origin}: sentence {lengths.argmax() + 1} is longer than the limit of "
            f"{MAX_SENTENCE_LENGTH:,} characters"
        )
    return concat_columns(pd.DataFrame({TEXT_COLUMN: texts}), table.drop(columns=column))


def add_word_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Count the whitespace-separated words of each sentence.

    Args:
        table: Any table.

    Returns:
        `table` with a leading `words` column, or unchanged if it has no `text` column.
    """
    if TEXT_COLUMN not in table:
        return table
    words = table[TEXT_COLUMN].str.split().str.len()
    return concat_columns(pd.DataFrame({"words": words.where(words > 0)}), table)


def build_missing_text_error(table: pd.DataFrame, origin: str) -> UserError:
    """Build the error for a table without a text column, listing the columns that it has."""
    names = ", ".join(f"'{name:.40}'" for name in table.columns[:12])
    return UserError(
        f"{origin} has no column '{TEXT_COLUMN}'; name one with --column: it has {names}"
    )


def concat_columns(
    left: pd.DataFrame, right: pd.DataFrame, reserved: Iterable[str] = ()
) -> pd.DataFrame:
    """Concatenate columns, prefixing `table_` to each name in `right` that is used or reserved."""
    used_names, names = {*left.columns, *reserved}, []
    for name in right.columns:
        new_name = name
        while new_name in used_names or (new_name != name and new_name in right):
            new_name = f"table_{new_name}"
        used_names.add(new_name)
        names.append(new_name)
    return pd.concat([left, right.set_axis(names, axis=1)], axis=1)


def to_numbers(column: pd.Series) -> pd.Series:
    """Convert `column` to floats, with yes as 1, no as 0 and NaN for missing values.

    Raises:
        ValueError: If a cell is none of these.
    """
    if not pd.api.types.is_numeric_dtype(column):
        text = to_text(column).str.strip().str.lower().replace(_BOOLEAN_VALUES)
        column = pd.to_numeric(normalize_characters(text), errors="coerce")
        if (is_invalid := column.isna() & ~text.isin(MISSING_VALUES)).any():
            raise ValueError(f"'{text[is_invalid].iloc[0]:.40}' is not a number, yes or no")
    return column.astype(float).replace([np.inf, -np.inf], np.nan)


def hash_table(table: pd.DataFrame) -> str:
    """Hash the column names and the text of all cells."""
    content = json.dumps({name: to_text(table[name]).tolist() for name in table})
    return hashlib.sha256(content.encode()).hexdigest()[:16]
