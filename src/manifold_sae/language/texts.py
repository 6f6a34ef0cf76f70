"""Documents, streamed from text files, JSON lines, tables or a Hugging Face dataset."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from manifold_sae.core.errors import UserError, match_name
from manifold_sae.core.extras import format_error_line, import_optional
from manifold_sae.core.files import PathLike, require_path
from manifold_sae.core.lines import (
    JSON_LINES,
    get_text_suffix,
    read_line_chunks,
    read_records,
)
from manifold_sae.core.tables import DELIMITED_SUFFIXES, DelimitedFile
from manifold_sae.language.documents import Document, parse_document, serialize_document

Text = PathLike | Iterable[Any]

DEFAULT_COLUMN = "text"

_TEXT_SUFFIXES = (".txt", ".text", ".md", "", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".parquet", ".json")
_METADATA_STEMS = ("readme", "license", "licence")
# In characters. A corpus on one line, or in one string, must not be tokenized in one call.
_LINE_CHUNK_SIZE, _DOCUMENT_CHUNK_SIZE = 2**18, 2**22
_HUB_PREFIX = "hf:/"
_FALLBACK_COLUMNS, _MASK_COLUMN = ("input_ids", "messages"), "attention_mask"


@dataclass(frozen=True)
class DocumentReader:
    """An iterable over the non-blank documents of `text`.

    `text` is a file, a directory, `hf://datasets/owner/name`, or a list of paths or of documents.
    In a list, a `Path` is read, and a `str` is itself a document. For a DataFrame or a loaded
    dataset, the documents are the values of `column`. Records without the default column are read
    from `input_ids` or `messages`.
    """

    text: Text
    column: str = DEFAULT_COLUMN
    split: str = "train"
    subset: str | None = None

    @property
    def _inputs(self) -> Iterable[Any]:
        text: Any = self.text
        if isinstance(text, str | os.PathLike):
            return [Path(text)]
        # Iterating over a mapping or a DataFrame would yield its keys as the documents.
        if isinstance(text, Mapping):
            return text[match_name("split", self.split, text)]
        if hasattr(text, "columns") and hasattr(text, "dropna"):
            names = self._select_columns([*map(str, text.columns)], "the table")
            rows = text[names].dropna(subset=names[:1]).itertuples(index=False)
            return (dict(zip(names, row, strict=True)) for row in rows)
        return text

    def validate_paths(self) -> list[str]:
        """Raise a `UserError` for a missing file; return the names of the files and datasets."""
        items = self._inputs if isinstance(self._inputs, list | tuple) else []
        paths = [Path(item) for item in items if isinstance(item, os.PathLike)]
        for path in paths:
            if not _is_dataset(path):
                _list_files(path)
        return [_format_uri(path) if _is_on_hub(path) else path.resolve().name for path in paths]

    def __iter__(self) -> Iterator[Document]:
        for number, item in enumerate(self._inputs, 1):
            if isinstance(item, Mapping):
                documents: Iterable[Document] = [self._get_document(item, f"row {number}")]
            elif not isinstance(item, os.PathLike):
                documents = [parse_document(item, f"text {number}")]
            elif _is_dataset(Path(item)):
                documents = self._read_dataset(Path(item))
            else:
                documents = chain.from_iterable(map(self._read_file, _list_files(Path(item))))
            yield from chain.from_iterable(map(_split_document, documents))

    def _read_file(self, path: Path) -> Iterator[Document]:
        suffix = get_text_suffix(path)
        if suffix in JSON_LINES:
            return (self._get_document(row, location) for location, row in read_records(path))
        if suffix in DELIMITED_SUFFIXES:
            table = DelimitedFile(path, [self.column])
            index = table.names.index(self._match_column(table.names, path))
            return (row[index] for row in table)
        if suffix == ".parquet":
            return self._read_parquet(path)
        return (line.removesuffix("\n") for line in read_line_chunks(path, _LINE_CHUNK_SIZE))

    def _match_column(self, names: Any, location: object) -> str:
        try:
            return match_name("column", self.column, names)
        except UserError as error:
            raise UserError(f"{location}: {error}") from None

    def _select_columns(self, names: Any, location: object) -> list[str]:
        """Return the column of the documents, followed by that of the padding mask if any."""
        mask_names = [_MASK_COLUMN] if _MASK_COLUMN in names else []
        try:
            return [self._match_column(names, location), *mask_names]
        except UserError:
            fallbacks = [name for name in _FALLBACK_COLUMNS if name in names]
            if self.column != DEFAULT_COLUMN or not fallbacks:
                raise
            return [fallbacks[0], *mask_names]

    def _get_document(self, record: Any, location: str) -> Document:
        name, *_ = self._select_columns(record, location)
        if (value := record[name]) is None:
            return ""
        if isinstance(value, str) and name.lower() != self.column.lower():
            raise UserError(f"{location}: '{name}' should hold a list, not a string")
        return parse_document(value, location, record.get(_MASK_COLUMN))

    def _parse_rows(self, rows: Iterable[Any], name: object) -> Iterator[Document]:
        return (self._get_document(row, f"{name}, row {i}") for i, row in enumerate(rows, 1))

    def _read_parquet(self, path: Path) -> Iterator[Document]:
        arrow, parquet = import_optional("pyarrow"), import_optional("pyarrow.parquet")
        try:
            with parquet.ParquetFile(path) as file:
                columns = self._select_columns(file.schema_arrow.names, path)
                batches = file.iter_batches(1024, columns=columns)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from self._parse_rows(rows, path)
        except arrow.ArrowInvalid as error:
            raise UserError(
                f"{path} is truncated or is not Parquet: {format_error_line(error)}"
            ) from None

    def _read_dataset(self, path: Path) -> Iterator[Document]:
        datasets, name = import_optional("datasets"), _format_uri(path)
        try:
            if _is_on_hub(path):
                repository = name.removeprefix("hf://").removeprefix("datasets/")
                rows = datasets.load_dataset(repository, self.subset, streaming=True)
            else:
                rows = datasets.load_from_disk(str(path.expanduser()))
        except (OSError, ValueError, RuntimeError) as error:
            hint = "" if _is_on_hub(path) else ", which may be truncated"
            raise UserError(
                f"cannot open the dataset {name}{hint}: {format_error_line(error)}"
            ) from None
        if isinstance(rows, dict):
            rows = rows[match_name("split", self.split, rows)]
        return self._parse_rows(rows, name)


class HashingReader:
    """An iterator that counts and hashes documents, so that a resumed run can verify its input."""

    def __init__(self, documents: DocumentReader) -> None:
        self._documents, self._hash, self.count = iter(documents), hashlib.sha256(), 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Document:
        document = next(self._documents)
        self._hash.update(serialize_document(document))
        self.count += 1
        return document

    @property
    def digest(self) -> str:
        """The hash of the documents read so far."""
        return self._hash.hexdigest()[:16]

    def skip_to(self, count: int) -> None:
        """Read until `count` documents have been read, or the text ends."""
        for _ in islice(self, max(0, count - self.count)):
            pass


def _split_document(document: Document) -> Iterable[Document]:
    """Split a long text into chunks, and drop a blank or empty document."""
    if not isinstance(document, str):
        return [document] if document.content else []
    starts = range(0, len(document), _DOCUMENT_CHUNK_SIZE)
    return filter(str.strip, (document[start : start + _DOCUMENT_CHUNK_SIZE] for start in starts))


def _is_on_hub(path: Path) -> bool:
    return path.as_posix().startswith(_HUB_PREFIX)


def _format_uri(path: Path) -> str:
    """Format `path` as a string, restoring the `hf://` that pathlib collapses to one slash."""
    return path.as_posix().replace(_HUB_PREFIX, "hf://", 1) if _is_on_hub(path) else str(path)


def _is_dataset(path: Path) -> bool:
    marker_paths = (path.expanduser() / name for name in ("dataset_info.json", "dataset_dict.json"))
    return _is_on_hub(path) or any(map(Path.exists, marker_paths))


def _list_files(name: Path) -> list[Path]:
    """List the corpus files at the path `name`: either its text files or its tables.

    Tables next to text files are assumed to be metadata, as is a README or license next to tables.
    """
    path = require_path(name)
    files = [path]
    if path.is_dir():
        files = sorted(
            file
            for file in path.rglob("*")
            if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
        )
    texts = [file for file in files if get_text_suffix(file) in _TEXT_SUFFIXES]
    tables = [file for file in files if get_text_suffix(file) in _TABLE_SUFFIXES]
    if not texts and not tables:
        raise UserError(
            f"{path} contains no text that can be read: expected .txt, .md, .jsonl, .csv or .tsv "
            "files (gzipped or not), .parquet files, or a Hugging Face dataset"
        )
    has_only_metadata = all(file.stem.lower() in _METADATA_STEMS for file in texts)
    return tables if tables and has_only_metadata else texts
