"""Embedding of a sentence table into shards that keep the table's columns."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, read_document
from manifold_sae.core.resources import resolve_device
from manifold_sae.core.tensors import as_float32, hash_tensors, read_tensors
from manifold_sae.sentences import tables
from manifold_sae.sentences.encoders import DEFAULT_MODEL, Encoder, load_encoder
from manifold_sae.sentences.tables import TEXT_COLUMN
from manifold_sae.sources.shards import RECORD_FILE, Shards, write_shards

KIND = "sentences"

_CHUNK_SIZE = 2048  # rows sorted by length together, to minimize padding
_SHARD_BYTES = 2**24
_FINGERPRINT_SIZE = 256
_VERIFIED_ROW_COUNT = 32
_RELATIVE_TOLERANCE = 1e-3


class Embeddings(Shards):
    """The output of `embed`. It is a source, so an SAE can be trained on it."""

    @property
    def x(self) -> Tensor:
        """All embeddings, [n, d], read into memory."""
        return self.take(torch.arange(len(self)))

    @cached_property
    def table(self) -> pd.DataFrame:
        """The `text`, `tokens` and input columns, indexed by input row number."""
        columns = pd.DataFrame(
            {
                TEXT_COLUMN: self.read_texts(TEXT_COLUMN),
                "tokens": self.read_numbers("tokens").numpy(),
            }
        )
        input_columns = pd.DataFrame(map(json.loads, self.read_texts("cells")), dtype=object)
        input_rows = self.read_numbers("input_row").numpy()
        return tables.concat_columns(columns, input_columns).set_axis(input_rows)

    @property
    def cut(self) -> int:
        """The number of sentences that the encoder truncated."""
        limit = self.provenance["max_tokens"]
        return int((self.read_numbers("tokens") > limit).sum()) if limit else 0

    @property
    def skipped(self) -> int:
        """The number of non-empty input rows that had no text."""
        return self.provenance["input_rows"] - len(self)


def embed(
    text: Any,
    model: str = DEFAULT_MODEL,
    *,
    out: PathLike,
    column: str | None = None,
    language: str | None = None,
    prompt_name: str | None = None,
    batch_size: int = 64,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> Embeddings:
    """Embed sentences and write them to shards. The same call resumes an unfinished `out`.

    Args:
        text: A text, CSV or JSON lines file, a DataFrame or a list of sentences.
        model: A sentence-transformers model, or SONAR's text encoder.
        out: The output directory.
        column: The column that contains the sentences, if it is not `text`.
        language: For SONAR, the language code; by default, `eng_Latn`.
        prompt_name: One of the model's prompts; by default, the one that `encode_document` uses.
        batch_size: The number of sentences per forward pass.
        device: By default, a GPU if there is one.
        progress: Whether to show a progress bar.

    Returns:
        The embeddings, [n, d], with one row per input row that has text.
    """
    if batch_size < 1:
        raise UserError(f"batch_size={batch_size} must be at least 1")
    origin = tables.describe_source(text)
    input_table = tables.add_text_column(tables.read_table(text, column), column, origin)
    if TEXT_COLUMN not in input_table:
        raise tables.build_missing_text_error(input_table, origin)
    table = input_table[input_table[TEXT_COLUMN].str.strip() != ""]
    if table.empty:
        raise UserError(f"{origin} has no sentences: its text column is empty")
    encoder = load_encoder(str(model), language, resolve_device(device), prompt_name)
    provenance = {
        "kind": KIND,
        "model": str(model),
        "weights": _fingerprint_weights(encoder),
        "language": encoder.language,
        "max_tokens": encoder.max_tokens,
        "input_rows": len(input_table),
        "table": tables.hash_table(input_table),
    }
    if not _verify_legacy_output(Path(out).expanduser(), provenance, encoder, table):
        provenance |= {"prompt": encoder.prompt, "encoder": encoder.compute_fingerprint()}
    with (
        write_shards(out, provenance, _SHARD_BYTES) as writer,
        show_progress("embedding", len(table), writer.rows, progress) as update_progress,
    ):
        for start in range(writer.rows, len(table), _CHUNK_SIZE):
            chunk = table.iloc[start : start + _CHUNK_SIZE]
            texts = chunk[TEXT_COLUMN].tolist()
            writer.add(
                as_float32(encoder.encode(texts, batch_size), f"the output of {model}"),
                {},
                text=texts,
                tokens=encoder.count_tokens(texts),
                input_row=torch.tensor(chunk.index.to_numpy()),
                cells=_serialize_cells(chunk),
            )
            update_progress(writer.rows, "")
        writer.finish()
    return Embeddings(out)


def _verify_legacy_output(
    directory: Path, provenance: dict[str, Any], encoder: Encoder, table: pd.DataFrame
) -> bool:
    """Return whether `directory` holds this job's rows, with a record of `provenance` alone.

    Earlier releases recorded no encoder settings, so the first rows are encoded again.

    Raises:
        UserError: If those rows differ from the stored ones.
    """
    record, shard = directory / RECORD_FILE, min(directory.glob("shard-*"), default=None)
    if not (shard and record.exists()) or read_document(record, "activations") != provenance:
        return False
    stored = read_tensors(shard)["x"][:_VERIFIED_ROW_COUNT]
    encoded = encoder.encode(table[TEXT_COLUMN].iloc[: len(stored)].tolist(), len(stored))
    tolerance = _RELATIVE_TOLERANCE * stored.norm()
    if encoded.shape != stored.shape or (encoded - stored).norm() > tolerance:
        raise UserError(
            f"{directory} holds embeddings from other encoder settings (prompt, pooling or "
            "normalization); choose another output directory"
        )
    return True


def _serialize_cells(table: pd.DataFrame) -> list[str]:
    """Serialize each row, without its text column, as a JSON object."""
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    return [
        json.dumps({k: v for k, v in row.items() if k != TEXT_COLUMN}, default=str) for row in rows
    ]


def _fingerprint_weights(encoder: Encoder) -> str:
    """Hash the first values of every parameter, to distinguish two models with the same name."""
    weights = encoder.network.named_parameters()
    return hash_tensors({name: tensor.flatten()[:_FINGERPRINT_SIZE] for name, tensor in weights})
