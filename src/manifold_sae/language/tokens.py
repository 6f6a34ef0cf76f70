"""The text of collected rows: contexts, word mentions and whole windows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from manifold_sae.language.tokenization import Window
from manifold_sae.sources import Shards
from manifold_sae.sources.subset import RowSubset

KIND = "tokens"

_TOKENS_BEFORE, _TOKENS_AFTER = 12, 4
_CHUNK_SIZE = 2**18


class Context(NamedTuple):
    """A token's text, and the text on each side of it."""

    before: str
    token: str
    after: str


def has_tokens(source: object) -> TypeGuard[Shards]:
    """Test whether a source has token columns.

    Args:
        source: Any object.

    Returns:
        True if `collect` wrote `source`.
    """
    return isinstance(source, Shards) and source.provenance.get("kind") == KIND


def build_columns(entries: Sequence[tuple[int, Window, list[int]]]) -> dict[str, Any]:
    """Return the shard columns for (document index, window, positions that have rows) entries.

    A row also holds the tokens without rows just before it, so that windows can be rebuilt.
    """
    columns: dict[str, list[Any]] = defaultdict(list)
    for document, (tokens, pieces), positions in entries:
        start = 0
        for position in positions:
            skipped = tokens[start:position] if position > 1 else []
            columns["token"].append(tokens[position])
            columns["previous"].append(tokens[position - 1])
            columns["position"].append(position)
            columns["document"].append(document)
            columns["text"].append(pieces[position])
            columns["opening"].append("".join(pieces[start:position]))
            columns["skipped"].append(" ".join(map(str, skipped)))
            start = position + 1
    number_names = ("token", "previous", "position", "document")
    numbers = {name: torch.tensor(columns[name], dtype=torch.long) for name in number_names}
    return numbers | {name: columns[name] for name in ("text", "opening", "skipped")}


def find_window_starts(shards: Shards, rows: Tensor) -> Tensor:
    """Return a mask, [n], of those of `rows` ([n]) that are the first row of their window."""
    positions = shards.read_numbers("position", rows)
    counts = [len(text.split()) for text in shards.read_texts("skipped", rows, default="")]
    return (positions == 1) | (positions == torch.tensor(counts, dtype=torch.long))


def read_contexts(shards: Shards, rows: Tensor) -> list[Context]:
    """Read the token of each of `rows`, [n], and the adjacent text within its window."""
    unclamped = rows[:, None] + torch.arange(-_TOKENS_BEFORE, _TOKENS_AFTER + 1)
    adjacent = unclamped.clamp(0, len(shards) - 1)
    window_ids = find_window_starts(shards, adjacent.flatten()).view_as(adjacent).cumsum(1)
    is_in_window = (window_ids == window_ids[:, _TOKENS_BEFORE, None]) & (adjacent == unclamped)
    texts, openings = (
        np.array(shards.read_texts(name, adjacent.flatten()), object).reshape(adjacent.shape)
        for name in ("text", "opening")
    )
    pieces = np.where(is_in_window.numpy(), openings + texts, "")
    center = _TOKENS_BEFORE
    return [
        Context("".join(row[:center]) + opening, token, "".join(row[center + 1 :]))
        for row, opening, token in zip(pieces, openings[:, center], texts[:, center], strict=True)
    ]


def find_mentions(shards: Shards, words: Sequence[str], limit: int) -> tuple[Tensor, Tensor]:
    """Find whole-word occurrences of `words` in the first `limit` rows.

    Returns:
        The row indices, [n], and the word indices, [n]. A multi-token word is located at its last
        token, the first position that attends to all of it.
    """
    word_indices = {word: index for index, word in enumerate(words)}
    alternatives = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\w)(?<!\d[.,])(?:{alternatives})(?!\w)")
    matches = []
    for rows in torch.arange(min(limit, len(shards))).split(_CHUNK_SIZE):
        openings, texts = shards.read_texts("opening", rows), shards.read_texts("text", rows)
        columns = zip(find_window_starts(shards, rows).tolist(), openings, texts, strict=True)
        pieces = ["\n" * starts_window + opening + text for starts_window, opening, text in columns]
        ends = np.cumsum([len(piece) for piece in pieces])
        for match in pattern.finditer("".join(pieces)):
            # The bytes of one character may be several tokens, all but the first without text.
            row = ends.searchsorted(match.end(), side="right") - 1
            if row >= 0 and ends[row] == match.end():
                matches.append((int(rows[row]), word_indices[match[0]]))
    pairs = torch.tensor(matches, dtype=torch.long).view(-1, 2)
    return pairs[:, 0], pairs[:, 1]


class StoredWindow(NamedTuple):
    """A window, up to its last row."""

    tokens: list[int]
    positions: Tensor
    """[n]: the positions that have rows."""
    is_selected: Tensor
    """[n]: whether each of those rows is selected."""


def read_windows(
    shards: Shards, context: int, key: int, selection: RowSubset | None = None
) -> Iterator[StoredWindow]:
    """Yield each window that has a row of `selection` once, in a random order seeded by `key`.

    `context` is the maximum window length. By default, all rows of `shards` are selected.
    """
    selection = selection or RowSubset(shards, np.zeros(0, np.int64), invert=True)
    is_selected = torch.zeros(len(shards), dtype=torch.bool)
    for indices in torch.arange(len(selection)).split(_CHUNK_SIZE):
        is_selected[selection.get_parent_indices(indices)] = True
    yielded_rows = set()
    for start, count in selection.blocks(len(selection)):
        rows = selection.get_parent_indices(selection.get_stream_indices(key, start, count))
        # One row for each run of selected rows in a window, so that sampling ignores their length.
        for row in rows[find_window_starts(shards, rows) | ~is_selected[rows - 1]].tolist():
            adjacent = torch.arange(max(0, row - context), min(row + context, len(shards)))
            window_indices = find_window_starts(shards, adjacent).cumsum(0)
            window_index = window_indices[row - adjacent[0]]
            window_rows = adjacent[window_indices == window_index]
            # Index 0 is a window whose start lies before the first row of a split.
            if window_index and int(window_rows[0]) not in yielded_rows:
                yielded_rows.add(int(window_rows[0]))
                positions = shards.read_numbers("position", window_rows)
                tokens = _read_tokens(shards, window_rows)
                yield StoredWindow(tokens, positions, is_selected[window_rows])


def _read_tokens(shards: Shards, rows: Tensor) -> list[int]:
    """Return the tokens of the window whose rows are `rows`, those without rows included."""
    gaps = shards.read_texts("skipped", rows, default="")
    tokens = [] if gaps[0] else shards.read_numbers("previous", rows[:1]).tolist()
    for skipped, token in zip(gaps, shards.read_numbers("token", rows).tolist(), strict=True):
        tokens += [*map(int, skipped.split()), token]
    return tokens
