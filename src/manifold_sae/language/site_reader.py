"""Partial forward passes that read the sites of a Hugging Face model, without modifying it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from manifold_sae.core.errors import UserError
from manifold_sae.language.hooks import Hook
from manifold_sae.language.sinks import REFERENCE_TEXT, compute_sink_limit
from manifold_sae.language.tokenization import WindowTokenizer
from manifold_sae.sources.outliers import NormLimit
from manifold_sae.sources.sites import Site

PROBE_TOKENS = ((5, 6, 7, 8, 9, 10, 11), (5, 6, 7, 8, 9, 10, 12))
"""Two sequences that differ in their last token. Few models have 7 attention heads, so a head axis
is not mistaken for the token axis."""


class StopForward(Exception):
    """The signal that ends a forward pass once every hook has recorded its activations."""


def find_blocks(network: Any, name: str) -> nn.ModuleList:
    """Return the transformer blocks of `network`. An error calls the model `name`."""
    count = network.config.get_text_config().num_hidden_layers
    for module in network.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise UserError(f"model='{name}' has no module list of num_hidden_layers={count} blocks")


def reshape_rows(value: Tensor, token_shape: Sequence[int], name: str) -> Tensor:
    """Reshape the activations of the site `name` to [sequences, tokens, d]."""
    sequence_count, token_count = token_shape
    is_flat = value.ndim == 2 and len(value) == sequence_count * token_count
    if not is_flat and (value.ndim < 3 or value.shape[:2] != (sequence_count, token_count)):
        raise UserError(
            f"{name} has {value.ndim} axes, {tuple(value.shape)} for "
            f"{sequence_count} sequences of {token_count} tokens, and not one vector for each "
            "token (Gemma 3n, for one, has several residual streams); give the path of a "
            "module with a [sequences, tokens, d] output as the site"
        )
    return value.reshape(sequence_count, token_count, -1)


class SiteReader(NamedTuple):
    """A reader of one model's activations."""

    run: Callable[[Tensor], Any]
    """A function that runs the model on token IDs, [sequences, tokens], without gradients."""
    blocks: nn.ModuleList
    device: torch.device
    """The device of the token IDs."""
    name: str
    """The site and the model, for error messages."""

    def read_hooks(self, tokens: Tensor, hooks: list[Hook]) -> list[Tensor]:
        """Run the model up to the last of `hooks`; return their values, [sequences, tokens, d]."""
        values: dict[Hook, Tensor] = {}

        def record_value(hook: Hook, value: Tensor) -> Tensor:
            is_last = values.keys() | {hook} == set(hooks)
            rows = reshape_rows(value, tokens.shape, self.name)
            values[hook] = rows.to(torch.float32, copy=not is_last)
            if is_last:
                raise StopForward
            return value

        with suppress(StopForward), ExitStack() as stack:
            for hook in dict.fromkeys(hooks):
                stack.enter_context(hook.apply_edit(partial(record_value, hook)))
            self.run(tokens)
            raise UserError(f"{self.name} outputs no tensor in a forward pass")
        return [values[hook] for hook in hooks]

    def compute_sink_limits(
        self, site: Site, hook: Hook, tokenizer: WindowTokenizer, max_context: int | None
    ) -> dict[Hook, NormLimit]:
        """Return the hooks at which the attention sinks of `site` are detected, with thresholds.

        A sink is detectable in the residual stream, before or after the site's block; elsewhere its
        norm may be small, and an ordinary token's large. The last blocks and the final norm reduce
        its norm, so later sites also read the stream at half depth.
        """
        hooks, index, middle = [hook], site.block, len(self.blocks) // 2
        if self._is_after_single_stream(hook):
            if index is not None and site.layer is None:
                hooks = [Hook(self.blocks[index], is_input=True), Hook(self.blocks[index])]
            if index is None or index > middle:
                hooks.append(Hook(self.blocks[middle], is_input=True))
        windows = tokenizer.split_windows(REFERENCE_TEXT, tokenizer.adds_bos, max_context)
        tokens = torch.tensor([next(windows).tokens], device=self.device)
        limits = [compute_sink_limit(x[0, 1:]) for x in self.read_hooks(tokens, hooks)]
        return dict(zip(hooks, limits, strict=True))

    def _is_after_single_stream(self, hook: Hook) -> bool:
        """Return whether block 0 receives one residual stream before `hook` is reached."""
        with Hook(self.blocks[0], is_input=True).record_values() as inputs:
            self.read_hooks(torch.tensor(PROBE_TOKENS, device=self.device), [hook])
        return bool(inputs) and inputs[0].ndim == 3
