"""Sentence embeddings together with their table of texts and metadata."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from manifold_sae.core.csv_output import to_text
from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.files import require_path
from manifold_sae.core.resources import require_memory
from manifold_sae.core.tensors import hash_tensors
from manifold_sae.sentences import tables
from manifold_sae.sentences.embedding import KIND, Embeddings
from manifold_sae.sentences.encoders import load_encoder
from manifold_sae.sentences.tables import TEXT_COLUMN
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.loading import open_activations
from manifold_sae.sources.shards import Shards


@dataclass(frozen=True, eq=False)
class Corpus:
    """In-memory embeddings, with one table row per embedding."""

    source: ArraySource
    x: Tensor
    """All rows of `source`, [n, d]."""
    table: pd.DataFrame
    """One row per row of `x`, indexed by input row number. It may have no columns."""
    input_rows: int
    """The number of input rows, including those without text that `embed` skipped."""
    metadata: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_embeddings(cls, embeddings: Any) -> "Corpus":
        """Read embeddings into memory.

        Args:
            embeddings: The output of `embed`, a file or directory of arrays, a tensor or an array.

        Returns:
            A corpus whose `x` is float32, [n, d].
        """
        if isinstance(embeddings, Corpus):
            return embeddings
        if isinstance(embeddings, str | os.PathLike):
            embeddings = open_activations(require_path(embeddings))
        stored = (
            embeddings if isinstance(embeddings, ArraySource) else ArraySource.from_data(embeddings)
        )
        require_memory(4 * len(stored) * stored.d, "holding these embeddings")
        x = torch.empty(len(stored), stored.d)
        for start, count in stored.blocks(len(stored)):
            x[start : start + count] = stored.take(torch.arange(start, start + count))
        if (embedded := open_as_embeddings(stored)) is None:
            return cls(stored, x, pd.DataFrame(index=range(len(x))), len(x))
        record = embedded.provenance
        metadata = {"model": record["model"], "cut": embedded.cut, "skipped": embedded.skipped}
        return cls(stored, x, embedded.table, record["input_rows"], metadata, embedded.origin)

    def identity(self) -> dict[str, Any]:
        """Hash the embeddings and the table, for the record of an output directory."""
        return {"embeddings": hash_tensors({"x": self.x}), "table": tables.hash_table(self.table)}

    def join_table(self, source: Any, by: str | None, column: str | None) -> "Corpus":
        """Return a copy with the columns of the table `source`, joined `by` "row" or "text".

        By default, the join is by text if both sides have text. `column` names the text column.
        """
        origin = tables.describe_source(source)
        table = tables.add_text_column(tables.read_table(source, column), column, origin)
        both_have_text = TEXT_COLUMN in table and TEXT_COLUMN in self.table
        match by := (by or ("text" if both_have_text else "row")).lower():
            case "row":
                indices = self._match_by_row(len(table), origin)
            case "text" if both_have_text:
                indices = _match_by_text(self.table[TEXT_COLUMN], table[TEXT_COLUMN])
            case "text" if TEXT_COLUMN in self.table:
                raise tables.build_missing_text_error(table, origin)
            case "text":
                raise UserError("join='text' requires embeddings with text; join the table by row")
            case _:
                raise build_unknown_name_error("join", by, ("row", "text"))
        if (indices < 0).all():
            raise UserError(f"join='text' matches no embedded sentence in {origin}; try --join row")
        matched = table.reindex(indices).set_axis(self.table.index)
        counts = {
            "by": by,
            "missing": int((indices < 0).sum()),
            "unused": len(table) - len(np.unique(indices[indices >= 0])),
            "duplicate": count_duplicate_texts(table),
            "differing": 0,
        }
        if both_have_text:
            texts = matched.pop(TEXT_COLUMN)
            counts["differing"] = int((texts.notna() & (texts != self.table[TEXT_COLUMN])).sum())
        # The joined table is often the embedded one with more columns, so drop identical ones.
        repeated = [
            name
            for name in matched.columns.intersection(self.table.columns)
            if to_text(matched[name]).equals(to_text(self.table[name]))
        ]
        merged = tables.concat_columns(self.table, matched.drop(columns=repeated))
        return replace(self, table=merged, metadata=self.metadata | {"join": counts})

    def _match_by_row(self, row_count: int, origin: str) -> np.ndarray:
        if row_count == len(self.x):
            return np.arange(row_count)
        if row_count == self.input_rows:
            return self.table.index.to_numpy()
        raise UserError(
            f"{origin} has {row_count:,} rows, but there are {len(self.x):,} embeddings "
            "(empty rows and a CSV file's header are not counted)"
        )

    def add_token_counts(self, model: str) -> "Corpus":
        """Return a copy with a `tokens` column: each text's length under `model`'s tokenizer."""
        if TEXT_COLUMN not in self.table:
            raise UserError(f"model='{model}' has no text to tokenize; pass a table of sentences")
        texts = self.table[TEXT_COLUMN].tolist()
        counts = load_encoder(model, None, torch.device("cpu")).count_tokens(texts).numpy()
        tokens = pd.DataFrame({"tokens": counts}, index=self.table.index)
        return replace(self, table=tables.concat_columns(tokens, self.table))

    def check_compatibility(self, d: int, pair: "Corpus | None") -> None:
        """Raise a `UserError` unless this corpus and `pair` have dimension `d` and are aligned."""
        for corpus in filter(None, (self, pair)):
            if (actual_d := corpus.x.shape[1]) != d:
                raise UserError(f"the SAE takes {d} dimensions, but the embeddings have {actual_d}")
            if (self.find_paired_rows(corpus) < 0).all():
                raise UserError("no input row has text in both `embeddings` and `pair`")

    def find_paired_rows(self, other: "Corpus") -> np.ndarray:
        """Return each row's index in the aligned corpus `other`, or −1 if it has no text there."""
        if self.input_rows != other.input_rows:
            raise UserError(
                f"paired sets must be aligned row by row, but one has {self.input_rows:,} rows "
                f"and the other {other.input_rows:,}; empty rows do not count, so if some partners "
                "are empty, embed two columns of one table"
            )
        return other.table.index.get_indexer(self.table.index)


def open_as_embeddings(source: Source) -> Embeddings | None:
    """Reopen a source with its sentence table.

    Args:
        source: Any source.

    Returns:
        The source as `Embeddings`, or None if `embed` did not write it.
    """
    if isinstance(source, Embeddings):
        return source
    if isinstance(source, Shards) and source.provenance.get("kind") == KIND:
        return Embeddings(source.directory)
    return None


def count_duplicate_texts(table: pd.DataFrame) -> int:
    """Count the rows that repeat an earlier row's non-empty text."""
    return (
        int((table[TEXT_COLUMN].duplicated() & (table[TEXT_COLUMN] != "")).sum())
        if TEXT_COLUMN in table
        else 0
    )


def _match_by_text(query_texts: pd.Series, table_texts: pd.Series) -> np.ndarray:
    """Map a text's nth occurrence to its nth table row, or its last; −1 if it has none."""
    rows_by_text = table_texts.groupby(table_texts).indices
    occurrences = query_texts.groupby(query_texts).cumcount()
    matches = zip((rows_by_text.get(text, [-1]) for text in query_texts), occurrences, strict=True)
    return np.array([rows[min(n, len(rows) - 1)] for rows, n in matches])
