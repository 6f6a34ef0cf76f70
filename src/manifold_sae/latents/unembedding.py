"""A model's final norm and unembedding, which map a residual direction to logits."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.serialization import hash_json
from manifold_sae.core.tensors import read_tensors, write_tensors
from manifold_sae.geometry.cloud import Array
from manifold_sae.language.checkpoints import fingerprint_weights, load_network, load_tokenizer
from manifold_sae.latents.page import LogitEffects
from manifold_sae.sources.origin import Origin

_TOKEN_COUNT = 10
_CHUNK_ROWS = 2048
_PROBE_SCALE = 1000  # makes the norm's epsilon negligible


@dataclass(frozen=True, eq=False)
class Unembedding:
    """The map from a final residual vector to logits, without biases and centered over tokens."""

    weights: Tensor
    """[vocabulary, d], float16: the unembedding times the final norm's gain."""
    is_centered: bool
    """Whether the norm subtracts a vector's mean, as LayerNorm does and RMSNorm does not."""
    vocabulary: list[str]

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        vocabulary = json.loads(tensors["vocabulary"].numpy().tobytes())
        return cls(tensors["weights"], bool(tensors["is_centered"]), vocabulary)

    def compute_logits(self, directions: Array) -> Tensor:
        """Map `directions`, [n, d], to logits, [n, vocabulary]. Their norms have no effect."""
        x = _standardize(torch.from_numpy(directions).float(), self.is_centered)
        return torch.cat([chunk.float() @ x.T for chunk in self.weights.split(_CHUNK_ROWS)]).T

    def compute_effects(self, directions: Array) -> list[LogitEffects]:
        """List the tokens of highest and of lowest logit for each of `directions`, [n, d]."""

        def list_tokens(logits: Tensor, largest: bool) -> list[tuple[str, float]]:
            values, indices = logits.topk(min(_TOKEN_COUNT, len(logits)), largest=largest)
            pairs = zip(indices.tolist(), values.tolist(), strict=True)
            return [(self.vocabulary[index], value) for index, value in pairs if value]

        return [
            LogitEffects(list_tokens(logits, True), list_tokens(logits, False))
            for logits in self.compute_logits(directions)
        ]


def load_unembedding(origin: Origin, model: str | None, cache_directory: Path) -> Unembedding:
    """Load the unembedding of the model that `origin` records, from the cache if it is there.

    Args:
        origin: The origin of the activations. It must name a model, unless `model` does.
        model: A copy of that model, which may be downloaded. By default, only local files are read.
        cache_directory: The cache. Reading from it avoids the import of Transformers.

    Returns:
        The unembedding.

    Raises:
        UserError: If the model cannot be loaded, or its weights are not the recorded ones.
    """

    def get_cache_path(fingerprint: str) -> Path:
        key = hash_json([fingerprint, origin.weights_checksum])
        return cache_directory / "unembeddings" / f"{key}.safetensors"

    if origin.weights:
        with suppress(UserError):  # a missing or truncated file is written again
            return Unembedding.from_tensors(read_tensors(get_cache_path(origin.weights)))
    name = str(model or origin.model)
    # The checkpoint is memory-mapped, so the blocks' weights are not read.
    network = load_network(name, local_files_only=model is None)
    fingerprint = fingerprint_weights(network)
    if origin.weights not in (None, fingerprint):
        raise UserError(f"{name} does not have the weights that produced these activations")
    tensors = _extract_tensors(network, load_tokenizer(name), name)
    if origin.weights:
        write_tensors(get_cache_path(fingerprint), tensors)
    return Unembedding.from_tensors(tensors)


def _standardize(x: Tensor, is_centered: bool) -> Tensor:
    centered = x - x.mean(-1, keepdim=True) if is_centered else x
    return torch.nn.functional.normalize(centered, dim=-1) * x.shape[-1] ** 0.5


def _extract_tensors(network: Any, tokenizer: Any, name: str) -> dict[str, Tensor]:
    """Fold the final norm into the unembedding. The norm is probed, since its classes vary."""
    norms = [child for child in network.get_decoder().children() if "Norm" in type(child).__name__]
    head = network.get_output_embeddings().weight[: len(tokenizer)]
    d = head.shape[1]
    if not norms or d != network.config.get_text_config().hidden_size:
        raise UserError(f"{name} does not end with a norm and an unembedding")
    norm = norms[-1].float()
    bias = norm(torch.zeros(1, d))
    is_centered = torch.allclose(norm(torch.ones(1, d)), bias, atol=1e-3)
    probe = _standardize(torch.arange(d)[None] % 2 - 0.5, is_centered)
    gain = (norm(_PROBE_SCALE * probe) - bias) / probe
    chunks = head.split(_CHUNK_ROWS)
    mean = sum(chunk.float().sum(0) for chunk in chunks) / len(head)
    vocabulary = json.dumps(_decode_vocabulary(tokenizer, len(head))).encode()
    return {
        "weights": torch.cat([((chunk - mean) * gain).half() for chunk in chunks]),
        "is_centered": torch.tensor(is_centered),
        "vocabulary": torch.from_numpy(np.frombuffer(vocabulary, np.uint8).copy()),
    }


def _decode_vocabulary(tokenizer: Any, token_count: int) -> list[str]:
    """Decode each token after a prefix, since some decoders strip the first token's space."""
    backend = tokenizer.backend_tokenizer
    prefix = backend.encode("a", add_special_tokens=False).ids
    prefix_text, *texts = backend.decode_batch(
        [prefix, *([*prefix, index] for index in range(token_count))], skip_special_tokens=False
    )
    # A token that is only part of a UTF-8 character keeps its name in the vocabulary.
    return [
        backend.id_to_token(index) if "\ufffd" in text else text.removeprefix(prefix_text)
        for index, text in enumerate(texts)
    ]
