"""A model's activations on a corpus, computed as training reads them."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.language.collection import (
    Collection,
    convert_rows,
    fill_defaults,
    open_documents,
)
from manifold_sae.language.documents import Document
from manifold_sae.language.matching import open_model
from manifold_sae.language.model import LanguageModel
from manifold_sae.language.placement import DeviceMap
from manifold_sae.language.texts import DocumentReader, HashingReader, Text
from manifold_sae.sources.origin import Origin
from manifold_sae.sources.streamed import ActivationStream, Position, StreamReader

_CHUNK_TOKENS = 16_384  # sorted by length together, to minimize padding
_PASSAGE_TOKENS = 1024
_MIN_SCANNED_TOKENS = 2**17
_MAX_SCAN_RATIO = 10  # to the number of tokens in which the validation rows are expected

Tokens = list[int]


def stream_activations(
    text: Text,
    model: str | LanguageModel | None = None,
    layer: int | None = None,
    *,
    buffer_size: int = 262_144,
    device: str | torch.device | None = None,
    device_map: DeviceMap | None = None,
    **settings: Any,
) -> ActivationStream:
    """Load a model, and return its activations on `text` as a source for `train`.

    The rows are those of `collect`, but are computed during training and never written.

    Args:
        text: As for `collect`, but not an iterator, since it is read several times.
        model: A Hugging Face causal model; by default, GPT-2.
        layer: Read the input of this block; by default, at three fifths of the depth.
        buffer_size: The maximum number of rows that are held in memory and shuffled together.
        device: The model's device. By default, a GPU if there is one.
        device_map: Instead of `device`: `auto`, `sequential`, or a device for each module path.
        settings: `site`, `context`, `bos`, `precision`, `column`, `split` and `subset`.

    Returns:
        A stream, which only `train` accepts.
    """
    if isinstance(text, Iterator):
        raise UserError(
            "text is an iterator, which can be read only once; pass a path, a list, a dataset, or "
            "an object whose __iter__ starts from the first document"
        )
    if type(buffer_size) is not int or buffer_size < 1:
        raise UserError(f"{buffer_size=} must be a positive integer")
    spec, documents = open_documents(text, settings | {"layer": layer})
    if spec.tokens is not None:
        raise UserError("`tokens` is not a setting of a stream; pass `samples` to train")
    model = open_model(
        Origin(), model, layer, spec.site, spec.precision, device, device_map, truncate=True
    )
    return ModelStream(documents, model, fill_defaults(spec, Origin(), model), buffer_size)


class ModelStream(ActivationStream):
    """The result of `stream_activations`.

    A position has the `epoch`, the count and `digest` of the `documents` read in it, and the
    `windows` read of the last one. After the first epoch, `text_digest` covers the whole text.
    """

    def __init__(
        self, documents: DocumentReader, model: LanguageModel, spec: Collection, buffer_size: int
    ) -> None:
        self.documents, self.model, self.spec = documents, model, spec
        self.d, self.dtype, self.buffer_size = model.d, getattr(torch, model.precision), buffer_size
        self.origin = {k: v for k, v in spec.to_dict().items() if k in Origin.model_fields}

    def identity(self) -> dict[str, Any]:
        return self.spec.to_dict() | {"d": self.d, "buffer_size": self.buffer_size}

    def create_reader(self, validation_fraction: float, validation_count: int) -> StreamReader:
        return _WindowReader(self, validation_fraction, validation_count)

    def require_same_input(self, position: Position) -> None:
        self.seek_document(position)

    def seek_document(self, position: Position) -> tuple[HashingReader, list[Document]]:
        """Read and verify the text up to `position`; return the reader and its last document."""
        reader = HashingReader(self.documents)
        if not position:
            return reader, []
        reader.skip_to(position["documents"] - 1)
        last_documents = list(islice(reader, 1))
        is_same = reader.digest == position["digest"]
        if is_same and position["epoch"]:
            (complete_reader := HashingReader(self.documents)).skip_to(sys.maxsize)
            is_same = complete_reader.digest == position["text_digest"]
        if not is_same:
            raise UserError("the run in `out` was trained on other text; choose a new `out`")
        return reader, last_documents


class _WindowReader(StreamReader):
    """A reader that holds out passages: documents, or parts of about 1,024 tokens of longer ones.

    A hash of its tokens selects a passage, so all copies of it are on one side of the split.
    """

    def __init__(self, stream: ModelStream, fraction: float, validation_count: int) -> None:
        self._stream, self._model, self.position = stream, stream.model, {}
        self._special_ids = frozenset(self._model.window_tokenizer.special_ids)
        self._held_passages = self._select_validation_passages(fraction, validation_count)
        self._validation_count = validation_count
        self._windows = self._iterate_windows({})

    def iterate_validation_rows(self) -> Iterator[Tensor]:
        windows = chain.from_iterable(self._held_passages.values())
        return self._compute_rows(windows, self._validation_count)

    def iterate_rows(self, start: Position, row_count: int) -> Iterator[Tensor]:
        if start != self.position:
            self._windows = self._iterate_windows(start)
        return self._compute_rows(self._windows, row_count)

    def _select_validation_passages(
        self, fraction: float, row_count: int
    ) -> dict[int, tuple[Tokens, ...]]:
        scan_budget = max(_MIN_SCANNED_TOKENS, _MAX_SCAN_RATIO * row_count / fraction)
        selected = {}
        for digest, windows in chain.from_iterable(
            map(self._split_passages, self._stream.documents)
        ):
            if row_count <= 0 or scan_budget <= 0:
                break
            scan_budget -= sum(map(len, windows))
            if digest < fraction * 2**64 and digest not in selected:
                selected[digest] = windows
                row_count -= sum(map(self._count_rows, windows))
        return selected

    def _split_passages(self, document: Document) -> Iterator[tuple[int, tuple[Tokens, ...]]]:
        """Yield the hash and the windows of each passage of `document`."""
        spec = self._stream.spec
        windows = self._model.window_tokenizer.split_windows(document, bool(spec.bos), spec.context)
        window_count = max(1, _PASSAGE_TOKENS // (spec.context or _PASSAGE_TOKENS))
        for passage in batched((window.tokens for window in windows), window_count):
            tokens = np.fromiter(chain.from_iterable(passage), "<i8")
            yield xxhash.xxh3_64_intdigest(tokens.tobytes()), passage

    def _count_rows(self, window: Tokens) -> int:
        """Count the rows of `window` as if it had no sinks, so that no position depends on them."""
        return sum(token not in self._special_ids for token in window[1:])

    def _iterate_training_windows(self, document: Document) -> Iterator[Tokens]:
        for digest, windows in self._split_passages(document):
            if digest not in self._held_passages:
                yield from filter(self._count_rows, windows)

    def _iterate_windows(self, start: Position) -> Iterator[Tokens]:
        """Yield the training windows after `start` for ever, and keep `position` after the last."""
        reader, last_documents = self._stream.seek_document(start)
        epoch, text_digest = start.get("epoch", 0), start.get("text_digest")
        skipped_count, self.position = start.get("windows", 0), start
        while True:
            for document in chain(last_documents, reader):
                position = {"epoch": epoch, "text_digest": text_digest}
                position |= {"documents": reader.count, "digest": reader.digest}
                windows = enumerate(self._iterate_training_windows(document), 1)
                for window_count, window in islice(windows, skipped_count, None):
                    self.position = position | {"windows": window_count}
                    yield window
                skipped_count = 0
            if self.position.get("epoch") != epoch:
                raise UserError(
                    "text contains no document of two or more ordinary tokens to train on"
                    + (", except those held out for validation" if self._held_passages else "")
                    + (", when read a second time" if epoch else "")
                )
            if not epoch:
                warnings.warn(
                    "the text has fewer tokens than `samples`, so the model is run on it again; "
                    "`collect` would compute each row only once",
                    stacklevel=1,
                )
            epoch, text_digest = epoch + 1, reader.digest
            reader, last_documents = self._stream.seek_document({})

    def _compute_rows(self, windows: Iterable[Tokens], row_count: int) -> Iterator[Tensor]:
        """Run the model on the fewest `windows` that could produce `row_count` rows."""
        chunk, chunk_tokens = [], 0
        for window in windows:
            chunk.append(window)
            chunk_tokens += len(window)
            if (row_count := row_count - self._count_rows(window)) <= 0:
                break
            if chunk_tokens >= _CHUNK_TOKENS:
                yield self._compute_chunk(chunk)
                chunk, chunk_tokens = [], 0
        if chunk:
            yield self._compute_chunk(chunk)

    def _compute_chunk(self, windows: list[Tokens]) -> Tensor:
        results = self._model.compute_activations(windows)
        return convert_rows(torch.cat([r.x[r.is_ordinary] for r in results]), self._model)
