"""The token positions of a forward pass, and a user's selection among them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from manifold_sae.core.errors import UserError

Positions = int | Sequence[int] | slice | Tensor | None
"""Indices into each sequence without its padding, or a mask of the input, [sequences, tokens]."""


class TokenLayout(NamedTuple):
    """The tokens of one forward pass. With a key-value cache, they are only the newest."""

    start: int
    """The number of earlier tokens in the cache, padding included."""
    token_ids: Tensor | None
    """[sequences, tokens], or None if the model was given embeddings."""
    positions: Tensor
    """[sequences, tokens]: each token's index in its unpadded sequence, or −1 for padding."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "TokenLayout":
        """Read the layout from the arguments of a Hugging Face model's `forward`, by name."""
        token_ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
        inputs = arguments.get("inputs_embeds") if token_ids is None else token_ids
        if inputs is None or inputs.ndim < 2:
            raise UserError("the model needs input_ids, [sequences, tokens], or inputs_embeds")
        sequence_count, token_count = inputs.shape[:2]
        if isinstance(mask, Tensor) and mask.ndim == 2:
            is_token, start = mask.bool(), mask.shape[1] - token_count
            return cls(start, token_ids, (is_token.cumsum(1) * is_token - 1)[:, start:])
        # `generate` omits a mask of ones, and passes one per layer type with a static cache.
        cache, positions = arguments.get("past_key_values"), arguments.get("position_ids")
        start = 0 if cache is None else int(cache.get_seq_length())
        if positions is None or positions.ndim != 2:
            positions = torch.arange(start, start + token_count, device=inputs.device)
        return cls(start, token_ids, positions.expand(sequence_count, -1))

    @property
    def stop(self) -> int:
        """The number of tokens up to the end of this pass, padding included."""
        return self.start + self.positions.shape[1]


def validate_positions(positions: Any) -> slice | Tensor | None:
    """Convert `Positions` to None, a slice, indices, [n], or a mask, [sequences or 1, tokens]."""
    if positions is None:
        return None
    if isinstance(positions, slice):
        if positions.step is not None and positions.step < 1:
            raise UserError(f"positions={positions} must have a positive step")
        return positions
    try:
        tensor = torch.as_tensor(positions)
    except (TypeError, ValueError, RuntimeError):
        tensor = torch.empty(0)
    if tensor.dtype == torch.bool and tensor.ndim in (1, 2):
        return torch.atleast_2d(tensor)
    if tensor.dtype == torch.bool or tensor.is_floating_point() or tensor.ndim > 1:
        raise UserError(
            "positions must be an integer, a non-empty list of integers, a slice, or a boolean "
            f"mask of shape [sequences, tokens]; got {positions!r}"
        )
    return tensor.reshape(-1).long()


def select_positions(
    selection: slice | Tensor | None, layout: TokenLayout, prompt_width: int
) -> Tensor:
    """Compute which tokens of a forward pass are selected.

    Args:
        selection: The result of `validate_positions`. None selects every token.
        layout: The tokens of the pass.
        prompt_width: The padded length of the prompt, from whose end negative indices count.

    Returns:
        A mask, [sequences, tokens], which is false at padding.
    """
    positions, is_token = layout.positions, layout.positions >= 0
    if selection is None:
        return is_token
    if isinstance(selection, Tensor) and selection.dtype == torch.bool:
        repeats, remainder = divmod(len(positions), len(selection))  # beams, or several samples
        if remainder or selection.shape[1] < prompt_width:
            raise UserError(
                f"positions has shape {tuple(selection.shape)}, but the input has "
                f"{len(positions)} sequences of {prompt_width} tokens"
            )
        mask = pad(selection.to(positions.device), (0, layout.stop))[:, layout.start : layout.stop]
        return mask.repeat_interleave(repeats, 0) & is_token
    prompt_lengths = positions.amax(1, keepdim=True) + 1 - (layout.stop - prompt_width)
    if isinstance(selection, Tensor):
        indices = selection.to(positions.device)
        indices = indices + (indices < 0) * prompt_lengths
        return (positions[..., None] == indices[:, None]).any(-1) & is_token

    def resolve_index(index: int) -> Tensor:
        return (index + (index < 0) * prompt_lengths).clamp(min=0)

    offsets = positions - resolve_index(selection.start or 0)
    mask = (offsets >= 0) & (offsets % (selection.step or 1) == 0)
    return mask if selection.stop is None else mask & (positions < resolve_index(selection.stop))


def enumerate_mask(mask: Tensor, start: int = 0) -> Tensor:
    """Number the true elements of `mask` in order, from `start`. The others get −1."""
    return (mask.flatten().cumsum(0).view_as(mask) + start - 1).where(mask, -1)
