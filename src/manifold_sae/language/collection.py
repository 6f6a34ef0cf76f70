"""Collection of a model's activations into shards, with one row per token."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, read_document
from manifold_sae.interop import load_sae
from manifold_sae.interop.origin import get_sae_origin
from manifold_sae.language.matching import check_activations, open_model
from manifold_sae.language.model import Activations, LanguageModel, Precision, get_site_depth
from manifold_sae.language.placement import DeviceMap
from manifold_sae.language.texts import DEFAULT_COLUMN, DocumentReader, HashingReader, Text
from manifold_sae.language.tokenization import Window
from manifold_sae.language.tokens import KIND, build_columns
from manifold_sae.saes import SAE
from manifold_sae.sources import Shards, write_shards
from manifold_sae.sources.origin import Origin
from manifold_sae.sources.shards import RECORD_FILE, ShardWriter
from manifold_sae.sources.sites import Site, parse_site

_DEFAULT_CONTEXT = 128
_SORT_BUFFER_TOKENS = 16_384  # tokens sorted by length together, to minimize padding
_EXCLUSION_LABELS = {
    "first_tokens": "first tokens of windows",
    "special_tokens": "special tokens",
    "attention_sinks": "attention sinks",
}


class Collection(Origin):
    """The settings of a collection, stored as the provenance of its shards."""

    kind: str = KIND
    context: int | None = Field(default=None, ge=2)
    """The window length in tokens. A longer document is split."""
    precision: Precision = "float32"
    tokens: PositiveInt | None = None
    """The maximum number of rows."""
    text: tuple[str, ...] = ()
    column: str = DEFAULT_COLUMN
    split: str = "train"
    subset: str | None = None


def collect(
    text: Text,
    model: str | LanguageModel | None = None,
    layer: int | None = None,
    *,
    out: PathLike,
    sae: SAE | PathLike | None = None,
    device: str | torch.device | None = None,
    device_map: DeviceMap | None = None,
    progress: bool = True,
    **settings: Any,
) -> Shards:
    """Write a model's activations on `text`, in order. The same call resumes.

    A window's first token, special tokens and attention sinks get no row.

    Args:
        text: A file, a directory, `hf://datasets/owner/name`, or a list of paths or of documents.
            A document is a string, a list of token IDs or a list of chat messages.
        model: A Hugging Face causal model; by default, GPT-2.
        layer: Collect the input of this block; by default, at three fifths of the depth.
        out: The output directory.
        sae: Collect for this SAE. It supplies the default model, site, BOS and context length.
        device: By default, a GPU if there is one.
        device_map: Instead of `device`: `auto`, `sequential`, or a device for each module path.
        progress: Whether to show a progress bar.
        settings: `site` (a hook name or a module path, instead of `layer`), `tokens`, `context`,
            `bos`, `precision`, `column`, `split` and `subset`.

    Returns:
        The rows, [tokens, d]. `state["excluded"]` counts the tokens that have none.
    """
    spec, documents = open_documents(text, settings | {"layer": layer})
    sae = None if sae is None else load_sae(sae)
    defaults = Origin() if sae is None else get_sae_origin(sae)
    model = open_model(
        defaults, model, layer, spec.site, spec.precision, device, device_map, truncate=True
    )
    spec = fill_defaults(spec, defaults, model)
    if sae is not None:
        for message in check_activations(sae, spec):
            warnings.warn(message, stacklevel=2)
        sae.check_width(model.d)
    return _write_collections(documents, [(model, spec, Path(out))], progress)[0]


def collect_sites(
    text: Text,
    model: str | LanguageModel | None,
    sites: Iterable[int | str],
    *,
    out: PathLike,
    device: str | torch.device | None = None,
    device_map: DeviceMap | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[int | str, Shards]:
    """Write the activations at several sites from one pass of the model. The same call resumes.

    Each site's subdirectory holds what `collect` writes for it, so a later call may add sites.

    Args:
        text: As for `collect`.
        model: A Hugging Face causal model, or None for GPT-2.
        sites: Layer indices, hook names or module paths.
        out: The parent directory. A layer's subdirectory is `layer-N`; another site's is its name.
        device: By default, a GPU if there is one.
        device_map: As for `collect`.
        progress: Whether to show a progress bar.
        settings: Those of `collect`, except `site`.

    Returns:
        The rows, [tokens, d], of each element of `sites`.
    """
    spec, documents = open_documents(text, settings)
    keys = [] if isinstance(sites, str | int) else list(sites)
    if not keys or not all(isinstance(key, int | str) for key in keys):
        raise UserError(f"sites={sites!r} must be a non-empty list of layer indices or site names")
    if spec.layer is not None or spec.site is not None:
        raise UserError(
            "`layer` and `site` are not settings of collect_sites; list them in `sites`"
        )
    parsed = {k: Site("resid_pre", k) if isinstance(k, int) else parse_site(k) for k in keys}
    if not isinstance(model, LanguageModel):
        deepest = max(parsed, key=lambda key: get_site_depth(parsed[key]))
        layer, site = (deepest, None) if isinstance(deepest, int) else (None, deepest)
        model = open_model(
            Origin(), model, layer, site, spec.precision, device, device_map, truncate=True
        )
    models = {key: model.copy_with_site(site) for key, site in parsed.items()}
    jobs = {  # two names of one site share a directory
        m.site: (m, fill_defaults(spec, Origin(), m), Path(out, str(m.site).replace(" ", "-")))
        for m in models.values()
    }
    shards = dict(zip(jobs, _write_collections(documents, [*jobs.values()], progress), strict=True))
    return {key: shards[m.site] for key, m in models.items()}


def open_documents(text: Text, settings: dict[str, Any]) -> tuple[Collection, DocumentReader]:
    """Validate `settings` and the paths in `text`, before any model is loaded."""
    spec = Collection.parse(settings)
    documents = DocumentReader(text, spec.column, spec.split, spec.subset)
    return spec.replace(text=documents.validate_paths()), documents


def describe_exclusions(shards: Shards) -> str:
    """Format the counts of the tokens that `collect` excluded.

    Args:
        shards: The output of `collect`.

    Returns:
        One line of text.
    """
    counts = shards.state.get("excluded", {})
    parts = [
        f"{counts[key]:,} {label}" for key, label in _EXCLUSION_LABELS.items() if key in counts
    ]
    return f"Excluded: {', '.join(parts) or 'first tokens of windows'}"


def fill_defaults(spec: Collection, defaults: Origin, model: LanguageModel) -> Collection:
    """Return `spec` with the origin of `model`, and unset fields from `defaults`."""
    if spec.context and model.max_context and spec.context > model.max_context:
        raise UserError(f"context={spec.context} exceeds the model's limit of {model.max_context}")
    context = spec.context or defaults.context or _DEFAULT_CONTEXT
    return spec.replace(
        **model.origin.model_dump(exclude={"bos", "context"}),
        bos=model.window_tokenizer.resolve_bos(defaults.bos if spec.bos is None else spec.bos),
        context=min(context, model.max_context or context),
        precision=model.precision,
    )


def _build_provenance(spec: Collection, output_directory: Path) -> dict[str, Any]:
    """Build the record for `output_directory`, keeping the format of an existing one.

    A record without `tokenizer_bos` must stay unchanged, since training runs store a copy of it.
    """
    provenance, path = spec.to_dict(), output_directory / RECORD_FILE
    stored = read_document(path, "activations") if path.is_file() else provenance
    if "tokenizer_bos" not in stored and spec.bos == (stored.get("bos") or spec.tokenizer_bos):
        del provenance["tokenizer_bos"], provenance["weights_checksum"]
        provenance["bos"] = stored.get("bos", spec.bos)
    return provenance


def convert_rows(x: Tensor, model: LanguageModel) -> Tensor:
    """Cast the activations `x`, [n, d], to the model's precision, and require finite values."""
    x = x.to(getattr(torch, model.precision))
    if not x.isfinite().all():
        raise UserError(f"the activations of {model.name} at {model.site} are not finite")
    return x


class _SiteOutput:
    """The shards of one site, and the rows that await their next commit."""

    def __init__(self, model: LanguageModel, writer: ShardWriter, row_limit: int | None) -> None:
        self.model, self.writer, self._row_limit = model, writer, row_limit or sys.maxsize
        self.row_count = writer.rows
        self.resume_index: int = writer.state.get("documents", 0)
        """The number of documents that earlier runs consumed."""
        self._excluded = Counter(dict.fromkeys(_EXCLUSION_LABELS, 0))
        self._excluded.update(writer.state.get("excluded", {}))
        self._rows: list[Tensor] = []
        self._entries: list[tuple[int, Window, list[int]]] = []

    @property
    def remaining_rows(self) -> int:
        return 0 if self.writer.finished else self._row_limit - self.row_count

    def require_same_text(self, reader: HashingReader) -> None:
        """Compare the documents of earlier runs with `reader`, which is at `resume_index`."""
        expected = (self.resume_index, self.writer.state.get("digest", reader.digest))
        has_read_all = self.writer.finished and self.row_count != self._row_limit
        if (reader.count, reader.digest) != expected or (has_read_all and any(reader)):
            raise UserError(
                f"out='{self.writer.directory}' was collected from other text; choose a new `out`"
            )

    def add_window(self, document_index: int, window: Window, activations: Activations) -> None:
        if not self.remaining_rows:
            return
        positions = activations.is_ordinary.nonzero()[: self.remaining_rows, 0]
        self.row_count += len(positions)
        end = None if self.remaining_rows else int(positions[-1])
        self._excluded["first_tokens"] += 1
        self._excluded["special_tokens"] += int(activations.is_special[:end].sum())
        self._excluded["attention_sinks"] += int(activations.is_sink[:end].sum())
        self._rows.append(activations.x[positions])
        self._entries.append((document_index, window, positions.tolist()))

    def commit_rows(self, reader: HashingReader) -> None:
        """Pass the added rows to the writer. They must cover every document read so far."""
        x = convert_rows(torch.cat(self._rows), self.model)
        self.writer.add(x, self._get_state(reader), **build_columns(self._entries))
        self._rows, self._entries = [], []
        if not self.remaining_rows:
            self.writer.finish()

    def finish(self, reader: HashingReader) -> None:
        if not self.row_count:
            raise UserError("text contains no document of two or more ordinary tokens")
        # At the end of the text, the state also counts trailing documents that produced no row.
        self.writer.finish(self._get_state(reader) if self.remaining_rows else None)

    def _get_state(self, reader: HashingReader) -> dict[str, Any]:
        return {"documents": reader.count, "digest": reader.digest, "excluded": {**self._excluded}}


def _write_collections(
    documents: DocumentReader,
    jobs: Sequence[tuple[LanguageModel, Collection, Path]],
    progress: bool,
) -> list[Shards]:
    """Write each (model, spec, directory) of `jobs`, which differ only in their site."""
    reader, spec, outputs = HashingReader(documents), jobs[0][1], []
    with ExitStack() as stack:
        for model, site_spec, directory in jobs:
            provenance = _build_provenance(site_spec, directory.expanduser())
            writer = stack.enter_context(write_shards(directory, provenance))
            outputs.append(_SiteOutput(model, writer, spec.tokens))
        row_count = min(output.row_count for output in outputs)
        update_bar = stack.enter_context(
            show_progress("collecting", spec.tokens, row_count, progress)
        )
        # Sites may have stopped at different documents. Each joins when the reader reaches its own.
        joined: list[_SiteOutput] = []
        for output in [*sorted(outputs, key=lambda output: output.resume_index), None]:
            stop_index = output.resume_index if output else sys.maxsize
            while _collect_chunk(reader, joined, spec, stop_index):
                row_count = min(output.row_count for output in joined)
                update_bar(row_count, f"{row_count:,} tokens")
            if output:
                reader.skip_to(stop_index)
                output.require_same_text(reader)
                joined.append(output)
        for output in outputs:
            output.finish(reader)
    return [Shards(output.writer.directory) for output in outputs]


def _collect_chunk(
    reader: HashingReader, outputs: list[_SiteOutput], spec: Collection, stop_index: int
) -> bool:
    """Collect the next few documents before `stop_index`. Return False if there is no work."""
    if not (outputs := [output for output in outputs if output.remaining_rows]):
        return False
    models, windows = [output.model for output in outputs], []
    row_count = min(_SORT_BUFFER_TOKENS, max(output.remaining_rows for output in outputs))
    for document in islice(reader, stop_index - reader.count):
        tokenizer = models[0].window_tokenizer
        for window in tokenizer.split_windows(document, bool(spec.bos), spec.context):
            windows.append((reader.count - 1, window))
            row_count -= len(window.tokens) - 1
        if row_count <= 0:
            break
    pending = iter(windows)
    # Exclusions are known only after the forward pass, so a row limit may need several batches.
    while (row_count := max(output.remaining_rows for output in outputs)) and (
        batch := _take_windows(pending, row_count)
    ):
        results = models[0].compute_site_activations([w.tokens for _, w in batch], models)
        for output, site_results in zip(outputs, results, strict=True):
            for (document_index, window), activations in zip(batch, site_results, strict=True):
                output.add_window(document_index, window, activations)
    for output in outputs if windows else ():
        output.commit_rows(reader)
    return bool(windows)


def _take_windows(
    windows: Iterator[tuple[int, Window]], row_count: int
) -> list[tuple[int, Window]]:
    """Take the fewest windows that could produce `row_count` rows, or all remaining ones."""
    taken = []
    for document, window in windows:
        taken.append((document, window))
        if (row_count := row_count - (len(window.tokens) - 1)) <= 0:
            break
    return taken
