"""Conversion of texts or token IDs to the arguments of a Hugging Face model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from manifold_sae.core.errors import UserError
from manifold_sae.language.tokenization import WindowTokenizer


def build_model_inputs(
    network: Any, tokenizer: Any, bos: bool | None, inputs: Any
) -> dict[str, Any]:
    """Build the keyword arguments of one forward pass, on the model's device.

    Args:
        network: The model.
        tokenizer: Its tokenizer.
        bos: Whether a text gets a BOS token. None selects the tokenizer's default.
        inputs: A text, a list of texts, token IDs, or a mapping of arguments. Texts are padded on
            the left, so that index −1 is the last token of each.

    Returns:
        The arguments, with `input_ids` as [sequences, tokens].
    """
    inputs = [inputs] if isinstance(inputs, str) else inputs
    if isinstance(inputs, list | tuple) and all(isinstance(text, str) for text in inputs):
        inputs = _tokenize_texts(WindowTokenizer(tokenizer, network.name_or_path), bos, inputs)
    arguments = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
    token_ids = arguments.get("input_ids")
    if not isinstance(token_ids, Tensor) or token_ids.is_floating_point():
        raise UserError(
            "inputs must be a text, a list of texts, a tensor of token IDs, or a tokenizer's "
            'output with return_tensors="pt"'
        )
    arguments["input_ids"] = torch.atleast_2d(token_ids)
    # A copy is usable by autograd even if the original was created in inference mode.
    return {"use_cache": False} | {
        name: value.to(get_input_device(network), copy=True) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }


def get_input_device(network: Any) -> torch.device:
    """Return the device for the token IDs of `network`: the CPU if its embedding is offloaded."""
    device: torch.device = network.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def _tokenize_texts(tokenizer: WindowTokenizer, bos: bool | None, texts: Any) -> dict[str, Tensor]:
    if not texts or not all(texts):
        raise UserError("inputs must have at least one text, and no empty one")
    windows = (next(tokenizer.split_windows(text, tokenizer.resolve_bos(bos))) for text in texts)
    sequences = [torch.tensor(window.tokens) for window in windows]
    token_ids = pad_sequence(sequences, batch_first=True, padding_value=-1, padding_side="left")
    mask = (token_ids >= 0).long()
    arguments = {"input_ids": token_ids.clamp(min=0), "attention_mask": mask}
    # Absolute position embeddings would otherwise count the padding.
    return arguments if mask.all() else arguments | {"position_ids": (mask.cumsum(1) - 1) * mask}
