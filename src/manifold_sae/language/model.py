"""A Hugging Face causal model with a hook at one site."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import gelu
from torch.nn.utils.rnn import pad_sequence

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.extras import import_optional
from manifold_sae.core.resources import resolve_device
from manifold_sae.language.checkpoints import (
    compute_weights_checksum,
    fingerprint_weights,
    load_network,
    load_tokenizer,
)
from manifold_sae.language.emulation import Float32Products, lacks_bfloat16_products
from manifold_sae.language.hooks import Edit, Hook, SiteFinder
from manifold_sae.language.placement import (
    DeviceMap,
    place_network,
    select_dtypes,
    truncate_network,
)
from manifold_sae.language.placement import Precision as Precision
from manifold_sae.language.site_reader import PROBE_TOKENS, SiteReader, StopForward, find_blocks
from manifold_sae.language.site_tap import SiteTap
from manifold_sae.language.tokenization import WindowTokenizer
from manifold_sae.sources.origin import Origin
from manifold_sae.sources.outliers import NormLimit
from manifold_sae.sources.sites import Site, parse_site

DEFAULT_MODEL = "openai-community/gpt2"

_DEFAULT_DEPTH_FRACTION = 0.6
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 16_384
_MAX_CAUSAL_ERROR = 1e-3


class Activations(NamedTuple):
    """A model's activations on one sequence, on the CPU."""

    x: Tensor
    """[tokens, d]"""
    is_special: Tensor
    """[tokens]: the mask of special tokens, False at position 0."""
    is_sink: Tensor
    """[tokens]: the mask of attention sinks, False at position 0 and at special tokens."""

    @property
    def is_ordinary(self) -> Tensor:
        """[tokens]: the mask of collected positions. Position 0, usually a sink, is excluded."""
        return ~(self.is_special | self.is_sink) & (torch.arange(len(self.x)) > 0)


class LanguageModel:
    """A causal model with a hook at `layer` or at `site`.

    Args:
        name: A Hugging Face repository or a directory.
        layer: The index of the block whose input is hooked, from 0. The block count means the last
            block's output. By default, three fifths of the depth.
        precision: In bfloat16, only the blocks' matrix products are rounded; the residual stream
            and the logits stay in float32.
        device: By default, a GPU if there is one.
        site: A TransformerLens hook name or a module path, instead of `layer`.
        device_map: Instead of `device`: `auto`, `sequential`, or a device for each module path.
        truncate: Whether to load only the weights before the site. There are then no logits.
    """

    def __init__(
        self,
        name: str = DEFAULT_MODEL,
        layer: int | None = None,
        precision: Precision = "float32",
        device: str | torch.device | None = None,
        site: str | None = None,
        *,
        device_map: DeviceMap | None = None,
        truncate: bool = False,
    ) -> None:
        if precision not in get_args(Precision):
            raise build_unknown_name_error("precision", precision, get_args(Precision))
        if site is not None and layer not in (None, parse_site(site).layer):
            raise UserError(f"layer={layer} and site='{site}' differ; give only one of them")
        directory = Path(name).expanduser()
        self.name = str(directory.resolve()) if directory.is_dir() else str(name)
        device, self.precision = resolve_device(device), precision
        self.tokenizer, self.network = load_tokenizer(self.name), load_network(self.name)
        self._config = self.network.config.get_text_config()
        embedding_count = getattr(self._config, "vocab_size", None)
        self.window_tokenizer = WindowTokenizer(self.tokenizer, self.name, embedding_count)
        self.max_context: int | None = getattr(self._config, "max_position_embeddings", None)
        self.weights = fingerprint_weights(self.network)
        self._weights_checksum = compute_weights_checksum(self.network)
        self._blocks = find_blocks(self.network, self.name)
        layer = round(_DEFAULT_DEPTH_FRACTION * len(self._blocks)) if layer is None else layer
        requested = Site("resid_pre", layer) if site is None else parse_site(site)
        self._depth = get_site_depth(requested) if truncate else math.inf
        self._block_count = int(min(self._depth, len(self._blocks)))
        self.is_truncated = math.isfinite(self._depth)
        if self.is_truncated:
            truncate_network(self.network, self._blocks, self._block_count)
        dtypes = select_dtypes(self.network, self._blocks, precision, self.is_truncated)
        self.device = place_network(self.network, dtypes, device, device_map)
        self._batch_tokens = _CPU_BATCH_TOKENS if self.device.type == "cpu" else _GPU_BATCH_TOKENS
        self._probe_tokens = torch.tensor(PROBE_TOKENS, device=self.device)
        _prepare_modules(self.network, self.device)
        self._require_causal()
        self._set_site(requested)

    def _set_site(self, site: Site) -> None:
        finder = SiteFinder(self.network, self._blocks, self._run_probe, self.name)
        self.site, self._hook = finder.find_hook(site)
        self.layer = self.site.layer
        self.d = self._reader.read_hooks(self._probe_tokens, [self._hook])[0].shape[-1]

    def copy_with_site(self, site: Site) -> Self:
        """Return a model that shares these weights, with its hook at `site`."""
        if get_site_depth(site) > self._depth:
            raise UserError(f"{self.name} was loaded with truncate=True, and ends before {site}")
        model = copy.copy(self)
        for name in ("origin", "_sink_limits", "_block_stubs"):
            vars(model).pop(name, None)
        model._set_site(site)
        return model

    @property
    def _reader(self) -> SiteReader:
        name = f"{self.site} of {self.name}"
        return SiteReader(self.run_network, self._blocks, self.device, name)

    @property
    def tap(self) -> SiteTap:
        """The site, with the rules by which `Activations.is_ordinary` excludes tokens."""
        special_ids = self.window_tokenizer.special_ids
        return SiteTap(self.network, self._hook, self._reader.name, special_ids, self._sink_limits)

    @cached_property
    def origin(self) -> Origin:
        """The model and the site. BOS and context length depend on how the model is run."""
        site, module = None, None
        if self.layer == len(self._blocks):
            site = f"blocks.{self.layer - 1}.hook_resid_post"
        elif self.layer is None:
            site = str(self.site)
            if self._hook == Hook(self._hook.module):
                paths = {module: path for path, module in self.network.named_modules()}
                module = paths[self._hook.module]
                site = module if self.site.kind == "module" else site
        return Origin(
            model=self.name,
            weights=self.weights,
            weights_checksum=self._weights_checksum,
            layer=self.layer,
            site=site,
            module=module,
            tokenizer_bos=self.window_tokenizer.adds_bos,
        )

    def _iterate_batches(
        self, sequences: Sequence[Sequence[int]]
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield batches of similar length, as indices into `sequences` and padded tokens.

        Padding is on the right, which causal attention never reads, so no padding mask is needed.
        """
        order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        start = 0
        while start < len(order):
            count = max(1, self._batch_tokens // len(sequences[order[start]]))
            indices = order[start : start + count]
            start += len(indices)
            tokens = pad_sequence([torch.tensor(sequences[i]) for i in indices], batch_first=True)
            yield indices, tokens.to(self.device)

    def compute_activations(self, sequences: Sequence[Sequence[int]]) -> list[Activations]:
        """Compute the site's activations on each sequence, without running later blocks."""
        return self.compute_site_activations(sequences, [self])[0]

    def compute_site_activations(
        self, sequences: Sequence[Sequence[int]], models: Sequence["LanguageModel"]
    ) -> list[list[Activations]]:
        """Compute the activations at several sites in one forward pass.

        Args:
            sequences: The token IDs of each sequence.
            models: Models that share these weights, from `copy_with_site`.

        Returns:
            For each model, its activations on each sequence.
        """
        results: list[dict[int, Activations]] = [{} for _ in models]
        hooks = list(dict.fromkeys(h for m in models for h in (m._hook, *m._sink_limits)))
        special_ids = torch.tensor(self.window_tokenizer.special_ids, dtype=torch.long)
        for indices, tokens in self._iterate_batches(sequences):
            values = dict(zip(hooks, self._reader.read_hooks(tokens, hooks), strict=True))
            is_special = torch.isin(tokens.cpu(), special_ids)
            is_special[:, 0] = False
            for model, result in zip(models, results, strict=True):
                limits = model._sink_limits.items()
                masks = [limit.find_outliers(values[hook]).cpu() for hook, limit in limits]
                is_sink = torch.stack(masks).any(0) & ~is_special
                is_sink[:, 0] = False
                batch = zip(values[model._hook].cpu(), is_special, is_sink, strict=True)
                for index, tensors in zip(indices, batch, strict=True):
                    result[index] = Activations(*(t[: len(sequences[index])] for t in tensors))
        return [[result[index] for index in range(len(sequences))] for result in results]

    @cached_property
    def _sink_limits(self) -> dict[Hook, NormLimit]:
        return self._reader.compute_sink_limits(
            self.site, self._hook, self.window_tokenizer, self.max_context
        )

    def compute_logits(
        self, tokens: Sequence[int], states: Tensor, last_only: bool = False
    ) -> Tensor:
        """Compute the logits of one sequence, with each of `states` substituted at the site.

        Args:
            tokens: The token IDs of the sequence.
            states: The replacement activations, [n, tokens, d].
            last_only: Whether to compute only the last token's logits.

        Returns:
            The logits, [n, tokens, vocabulary], or [n, vocabulary] with `last_only`.
        """
        if self.is_truncated:
            raise UserError(f"{self.name} was loaded with truncate=True, so it has no logits")
        results = []
        for chunk in states.to(self.device).split(max(1, self._batch_tokens // len(tokens))):
            batch = torch.tensor(tokens, device=self.device).expand(len(chunk), -1)
            edits: dict[Hook, Edit] = {self._hook: partial(_substitute_value, chunk)}
            with self._skip_blocks(self._block_stubs):
                output = self.run_network(batch, edits, logits_to_keep=int(last_only))
            results.append(output.logits[:, -1] if last_only else output.logits)
        return torch.cat(results)

    @cached_property
    def _block_stubs(self) -> list[partial[Any]]:
        """Identity functions for the blocks before the layer, whose output is overwritten.

        The list is empty if later blocks depend on those blocks other than through the residual
        stream, as with a shared key-value cache.
        """
        if not self.layer or getattr(self._config, "num_kv_shared_layers", None):
            return []
        outputs = []
        with self._blocks[0].register_forward_hook(lambda *call: outputs.append(call[-1])):
            expected = self.run_network(self._probe_tokens).logits
        extras = None if isinstance(outputs[0], Tensor) else outputs[0][1:]
        stubs = [partial(_forward_input, extras)] * self.layer
        states = self._reader.read_hooks(self._probe_tokens, [self._hook])[0]
        with self._skip_blocks(stubs):
            actual = self.run_network(
                self._probe_tokens, {self._hook: partial(_substitute_value, states)}
            )
        if torch.equal(actual.logits, expected):
            return stubs
        warnings.warn(
            f"skipping the blocks before layer={self.layer} changes the logits of {self.name}, "
            "so all blocks will run, which is slower",
            stacklevel=1,
        )
        return []

    @contextmanager
    def _skip_blocks(self, stubs: list[partial[Any]]) -> Iterator[None]:
        with ExitStack() as stack:
            for block, stub in zip(self._blocks, stubs, strict=False):
                stack.enter_context(patch.object(block, "forward", stub))
            yield

    @torch.no_grad()
    def run_network(
        self, tokens: Tensor, edits: dict[Hook, Edit] | None = None, **arguments: Any
    ) -> Any:
        """Run the network in its precision, without gradients.

        Args:
            tokens: The token IDs, [sequences, tokens], on `device`.
            edits: A function to apply to the activations at each hook.
            arguments: Other arguments of the network's `forward`.

        Returns:
            The network's output.
        """
        with ExitStack() as stack:
            for hook, edit in (edits or {}).items():
                stack.enter_context(hook.apply_edit(edit))
            is_bfloat16 = self.precision == "bfloat16"
            stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, is_bfloat16))
            if is_bfloat16 and lacks_bfloat16_products(self.device):
                stack.enter_context(Float32Products())
            mask = torch.ones_like(tokens)  # without a mask, some models warn about padding
            return self.network(input_ids=tokens, attention_mask=mask, use_cache=False, **arguments)

    def _run_probe(self) -> None:
        """Run the loaded blocks with every residual sum in float32, which tracing them needs."""
        children = [child for block in self._blocks for child in block.children()]
        edits: dict[Hook, Edit] = {Hook(child): _promote_to_float32 for child in children}
        self._run_blocks(self._probe_tokens, self._block_count, edits)

    def _run_blocks(self, tokens: Tensor, block_count: int, edits: dict[Hook, Edit]) -> Tensor:
        """Run the first `block_count` blocks, and return the last one's output."""
        outputs = []

        def stop_forward(_: Any, __: Any, output: Any) -> None:
            outputs.append(output if isinstance(output, Tensor) else output[0])
            raise StopForward

        block = self._blocks[block_count - 1]
        with suppress(StopForward), block.register_forward_hook(stop_forward):
            self.run_network(tokens, edits)
        return outputs[0]

    def _require_causal(self) -> None:
        """Reject a bidirectional model, such as BERT, which Transformers also loads as causal.

        Only the first block runs, on one sequence at a time, so that rounding errors do not differ.
        """
        first, second = (
            self._run_blocks(tokens, 1, {})[..., -2, :] for tokens in self._probe_tokens.split(1)
        )
        if (first - second).norm() > _MAX_CAUSAL_ERROR * first.norm():
            raise UserError(f"model='{self.name}' is not a causal model: it is bidirectional")


def get_site_depth(site: Site) -> float:
    """Return the number of blocks to load for `site`, or infinity if it needs the whole model."""
    if site.block is None:
        return math.inf
    return max(1, site.block + (site.layer is None))


def _promote_to_float32(value: Tensor) -> Tensor:
    return value.float() if value.is_floating_point() else value


def _substitute_value(substitute: Tensor, value: Tensor) -> Tensor:
    return substitute.to(value.device).reshape(value.shape)


def _forward_input(extras: Sequence[Any] | None, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    """Return the residual stream unchanged, followed by a None for each of `extras`."""
    return hidden_states if extras is None else (hidden_states, *[None] * len(extras))


def _prepare_modules(network: Any, device: torch.device) -> None:
    """Fuse GELU, and keep the residual stream and the logits in float32."""
    transformers = import_optional("transformers")
    for module in network.modules():
        if isinstance(module, transformers.activations.NewGELUActivation):
            module.forward = partial(gelu, approximate="tanh")
    network.get_input_embeddings().register_forward_hook(lambda *call: call[-1].float())
    # GPT-2's logits are near −100, where bfloat16 has a spacing of 0.5.
    head = network.get_output_embeddings()
    head.forward = torch.autocast(device.type, enabled=False)(head.forward)
    # The last-token slice is strided, which would cost one pass over the weights per sequence.
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
