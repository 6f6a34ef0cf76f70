"""Selection of example rows, and their text."""

from dataclasses import dataclass

import numpy as np
import torch

from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.language.tokens import find_window_starts, has_tokens
from manifold_sae.latents.page import RowExample, TokenCounts
from manifold_sae.sources import ArraySource, Shards

_TOKENS_BEFORE, _TOKENS_AFTER = 16, 6
_TOP_COUNT, _TOP_CANDIDATE_COUNT = 15, 200
_QUARTILE_COUNT, _EXAMPLES_PER_QUARTILE = 4, 4
_MAX_SENTENCE_LENGTH = 400
_SUMMARY_ROWS, _SUMMARY_TOKENS = 50, 4


@dataclass(frozen=True, eq=False)
class ExampleReader:
    """The examples of one latent or group. A position is an index into `rows`."""

    source: ArraySource
    rows: Indices
    """[n]: the index in `source` of each indexed row, ascending."""
    activations: Array
    """[n]"""

    def read_examples(self, positions: Indices) -> list[RowExample]:
        """Read the context of the row at each of `positions`."""
        rows, activations = self.rows[positions], self.activations[positions].tolist()
        if has_tokens(self.source):
            contexts = self._read_contexts(self.source, rows)
        else:
            pairs = zip(_read_sentences(self.source, rows), activations, strict=True)
            contexts = [([(text, value)] if text else [], 0) for text, value in pairs]
        return [
            RowExample(row, activation, *context)
            for row, activation, context in zip(rows.tolist(), activations, contexts, strict=True)
        ]

    def select_top(self, active: Indices) -> list[RowExample]:
        """Select the strongest of the positions `active`, without repeating a context."""
        candidates = active[find_strongest(self.activations[active], _TOP_CANDIDATE_COUNT)]
        selected: list[RowExample] = []
        for example in self.read_examples(candidates):
            if len(selected) < _TOP_COUNT and not any(_repeats(example, e) for e in selected):
                selected.append(example)
        return selected

    def select_typical(self, active: Indices) -> list[list[RowExample]]:
        """Sample each quartile of the positions `active`, or none if the top examples suffice."""
        if len(active) <= _TOP_COUNT:
            return []
        rng, ranked = np.random.default_rng(0), active[np.argsort(-abs(self.activations[active]))]
        return [
            self.read_examples(part[np.sort(rng.choice(len(part), _EXAMPLES_PER_QUARTILE, False))])
            for part in np.array_split(ranked, _QUARTILE_COUNT)
        ]

    def _read_contexts(
        self, shards: Shards, rows: Indices
    ) -> list[tuple[list[tuple[str, float | None]], int]]:
        """Return the spans around each of `rows` within its window, and the index of its own."""
        unclamped = rows[:, None] + np.arange(-_TOKENS_BEFORE, _TOKENS_AFTER + 1)
        adjacent = unclamped.clip(0, len(shards) - 1)
        flat = torch.from_numpy(adjacent.ravel())
        window_ids = find_window_starts(shards, flat).numpy().reshape(adjacent.shape).cumsum(1)
        is_shown = (window_ids == window_ids[:, _TOKENS_BEFORE, None]) & (adjacent == unclamped)
        positions = self.rows.searchsorted(adjacent).clip(max=len(self.rows) - 1)
        values = self.activations[positions].astype(object)
        values[self.rows[positions] != adjacent] = None
        openings, texts = (
            np.array(shards.read_texts(name, flat), object).reshape(adjacent.shape)
            for name in ("opening", "text")
        )
        contexts = []
        for index in range(len(rows)):
            spans: list[tuple[str, float | None]] = []
            for column in np.flatnonzero(is_shown[index]):
                if opening := openings[index, column]:  # the tokens without rows
                    spans.append((opening, None))
                if column == _TOKENS_BEFORE:
                    span_index = len(spans)
                spans.append((texts[index, column], values[index, column]))
            contexts.append((spans, span_index))
        return contexts


def _repeats(example: RowExample, earlier: RowExample) -> bool:
    """Check whether `earlier` has the same text, or a context that includes `example`'s row."""
    if not example.spans:
        return False
    offset = example.row - earlier.row
    is_included = 0 <= earlier.span_index + offset < len(earlier.spans)
    return is_included or [text for text, _ in example.spans] == [text for text, _ in earlier.spans]


def _read_sentences(source: ArraySource, rows: Indices) -> list[str]:
    """Read the truncated text of each of `rows`. It is empty if `source` has no text."""
    if not isinstance(source, Shards):
        return [""] * len(rows)
    texts = source.read_texts("text", torch.from_numpy(rows), default="")
    return [t[:_MAX_SENTENCE_LENGTH] + "…" * (len(t) > _MAX_SENTENCE_LENGTH) for t in texts]


def find_strongest(values: Array, count: int) -> Indices:
    """Return the indices of the `count` values of largest magnitude, in descending order."""
    return torch.from_numpy(abs(values)).topk(min(count, len(values))).indices.numpy()


def count_tokens(source: ArraySource, rows: Indices, limit: int) -> TokenCounts:
    """Count the `limit` most frequent tokens of `rows`. A source without tokens gives none."""
    if not has_tokens(source):
        return []
    tokens = source.read_numbers("token", torch.from_numpy(rows)).numpy()
    _, first_indices, counts = np.unique(tokens, return_index=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:limit]
    texts = source.read_texts("text", torch.from_numpy(rows[first_indices[order]]))
    return list(zip(texts, counts[order].tolist(), strict=True))


def summarize_firings(source: ArraySource, rows: Indices, values: Array) -> list[str]:
    """List the most frequent tokens among the strongest of `rows`, or the strongest sentence."""
    strongest = rows[find_strongest(values, _SUMMARY_ROWS)]
    if has_tokens(source):
        return [token for token, _ in count_tokens(source, strongest, _SUMMARY_TOKENS)]
    return list(filter(None, _read_sentences(source, strongest[:1])))
