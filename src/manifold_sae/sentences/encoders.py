"""Sentence encoders: sentence-transformers models and SONAR."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.extras import format_error_line, import_optional

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_LANGUAGE = "eng_Latn"

# Its tokens reflect the tokenizer's normalization: letter case, accents and whitespace.
_TOKENIZER_PROBE = " Ünïcode  ＴＥＸＴ, isn't\t東京 1234.\n"


class Encoder(ABC):
    """A model that maps each sentence to one vector."""

    tokenizer: Any
    max_tokens: int | None
    """The sequence length in tokens at which a sentence is truncated."""
    network: torch.nn.Module
    language: str | None = None
    prompt: str = ""
    """The text that is prepended to each sentence."""

    @abstractmethod
    def encode(self, texts: list[str], batch_size: int) -> Tensor:
        """Embed `texts` as float32 rows, [n, d], independent of batching up to rounding."""

    def count_tokens(self, texts: list[str]) -> Tensor:
        """Count each text's tokens before truncation, with the prompt and special tokens."""
        prompted = [self.prompt + text for text in texts]
        ids = self.tokenizer(prompted, truncation=False, verbose=False)["input_ids"]
        return torch.tensor([len(sentence) for sentence in ids])

    def compute_fingerprint(self) -> str:
        """Hash all weights, the tokenizer, and each module's config (pooling, normalization)."""
        settings = [
            self.tokenizer.get_vocab(),
            self.tokenizer(_TOKENIZER_PROBE, verbose=False)["input_ids"],
            self.tokenizer.truncation_side,
            getattr(self.network, "truncate_dim", None),
            [config for module in self.network.modules() if (config := _get_config(module))],
        ]
        hasher = xxhash.xxh3_64(json.dumps(settings, sort_keys=True, default=str).encode())
        for tensor in self.network.state_dict().values():
            hasher.update(tensor.cpu().contiguous().numpy().data)
        return hasher.hexdigest()


def _get_config(module: Any) -> Any:
    """Return the settings of a sentence-transformers module or a transformers model, if any."""
    if hasattr(module, "get_config_dict"):
        return [type(module).__name__, module.get_config_dict()]
    if hasattr(module, "base_model_prefix"):
        return module.config.to_diff_dict() | {"transformers_version": None}
    return None


class SentenceTransformerEncoder(Encoder):
    """The model's `encode_document`, with its own pooling and normalization."""

    def __init__(self, model: str, device: torch.device, prompt_name: str | None) -> None:
        library = import_optional("sentence_transformers", "sentences")
        self.network: Any = library.SentenceTransformer(model, device=str(device))
        self.network.float()
        self.tokenizer = self.network.tokenizer
        document_length = getattr(self.network[0], "document_length", None)
        self.max_tokens = document_length or self.network.max_seq_length
        # The library always defines "document", so `encode_document` uses no other prompt.
        prompts, prompt_name = self.network.prompts, prompt_name or "document"
        if prompt_name not in prompts:
            raise build_unknown_name_error("prompt", prompt_name, prompts)
        self.prompt = prompts[prompt_name]
        if not callable(self.tokenizer):
            raise UserError(f"model='{model}' is not a transformer: it has no callable tokenizer")
        self.tokenizer.padding_side = "right"  # left padding would shift the positions

    def encode(self, texts: list[str], batch_size: int) -> Tensor:
        settings = {"prompt": self.prompt, "batch_size": batch_size, "show_progress_bar": False}
        return torch.from_numpy(self.network.encode_document(texts, **settings))


class SonarEncoder(Encoder):
    """An M2M100 encoder with mean pooling over all tokens, including the language token."""

    def __init__(self, model: str, device: torch.device, language: str) -> None:
        from transformers import AutoTokenizer
        from transformers.models.m2m_100.modeling_m2m_100 import M2M100Encoder

        self.tokenizer, self.language = AutoTokenizer.from_pretrained(model), language
        codes = [token for token in self.tokenizer.get_added_vocab() if not token.startswith("<")]
        if language not in codes:  # the tokenizer would map it to the unknown token
            raise build_unknown_name_error("language", language, codes)
        self.tokenizer.src_lang = language
        network, loading_info = M2M100Encoder.from_pretrained(
            model, dtype=torch.float32, output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise UserError(f"model='{model}' is not an encoder-only M2M100 checkpoint like SONAR")
        self.network, self._device = network.to(device).eval(), device
        position_count = network.config.max_position_embeddings
        self.max_tokens = min(self.tokenizer.model_max_length, position_count)

    @torch.no_grad()
    def encode(self, texts: list[str], batch_size: int) -> Tensor:
        order, means = self.count_tokens(texts).argsort(stable=True), []
        for rows in order.split(batch_size):
            batch = self.tokenizer(
                [texts[row] for row in rows],
                padding=True,
                truncation=True,
                max_length=self.max_tokens,
                return_tensors="pt",
            ).to(self._device)
            states = self.network(**batch).last_hidden_state
            mask = batch["attention_mask"][..., None]
            means.append(((states * mask).sum(1) / mask.sum(1)).cpu())
        return torch.cat(means)[order.argsort()]


def load_encoder(
    model: str, language: str | None, device: torch.device, prompt_name: str | None = None
) -> Encoder:
    """Load an encoder from a Hugging Face repository or a directory, without remote code."""
    if (directory := Path(model).expanduser()).is_dir():
        model = str(directory)
    transformers = import_optional("transformers", "sentences")
    try:
        if transformers.PretrainedConfig.get_config_dict(model)[0].get("model_type") == "m2m_100":
            if prompt_name is not None:
                raise UserError(f"prompt_name='{prompt_name}' is not supported by SONAR encoders")
            return SonarEncoder(model, device, language or DEFAULT_LANGUAGE)
        if language is not None:
            raise UserError(f"language='{language}' requires SONAR; {model} takes no language code")
        return SentenceTransformerEncoder(model, device, prompt_name)
    except UserError:
        raise
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot load model='{model}': {format_error_line(error)}") from None
