"""Hooks on a user's own model, which edit a site at the positions that `collect` would store."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple, Self
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from manifold_sae.core.errors import UserError
from manifold_sae.language.checkpoints import load_tokenizer
from manifold_sae.language.hooks import Hook, SiteFinder
from manifold_sae.language.model_inputs import get_input_device
from manifold_sae.language.positions import TokenLayout
from manifold_sae.language.site_reader import PROBE_TOKENS, SiteReader, find_blocks, reshape_rows
from manifold_sae.language.tokenization import WindowTokenizer
from manifold_sae.sources.origin import Origin
from manifold_sae.sources.outliers import NormLimit
from manifold_sae.sources.sites import Site, parse_site

_IS_PROBING = ContextVar("is_probing", default=False)
"""Whether the forward pass in progress is an auxiliary one, which every tap must ignore."""
# A loop of short contexts would otherwise spend most of its time on these.
_TOKENIZERS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
_SINK_LIMITS: WeakKeyDictionary[nn.Module, dict[Any, dict[Hook, NormLimit]]] = WeakKeyDictionary()


class ForwardPass(NamedTuple):
    """What a tap knows about the forward pass in progress."""

    layout: TokenLayout
    prompt_width: int
    """The padded length of the input of `generate`, or else of the pass that began the sequence."""
    mask: Tensor
    """[sequences, tokens]: the positions that an SAE may be applied to."""


SiteEdit = Callable[[Tensor, ForwardPass], Tensor]
"""A map from a site's activations, [sequences, tokens, d], to their replacement."""


@dataclass(frozen=True, eq=False)
class SiteTap:
    """A site of a Hugging Face model, with the rules that exclude tokens there."""

    network: Any
    hook: Hook
    name: str
    """The site and the model, for error messages."""
    special_ids: list[int] | None = None
    """The special tokens. With None, only padding is excluded."""
    sink_limits: dict[Hook, NormLimit] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    """How the SAE's training data was run. An input that differs causes a warning."""

    @classmethod
    def from_model(
        cls, network: Any, origin: Origin, site: str | None, tokenizer: Any, all_positions: bool
    ) -> Self:
        """Find the site in `network`: `site` if given, which must agree with an SAE's `origin`."""
        if not hasattr(network, "get_decoder"):
            raise UserError(f"model must be a Hugging Face model, not a {type(network).__name__}")
        name = network.name_or_path or type(network).__name__
        requested = [each for each in (origin.parsed_site, site and parse_site(site)) if each]
        if not requested:
            raise UserError("the SAE does not record its site; pass `layer` or `site`")
        if origin.is_same_model(Origin(model=network.name_or_path)) is False:
            warnings.warn(f"the SAE was trained on {origin.model}, not {name}", stacklevel=3)
        blocks, device = find_blocks(network, name), get_input_device(network)
        run = partial(_run_probe, network)
        probe = partial(run, torch.tensor(PROBE_TOKENS, device=device))
        finder = SiteFinder(network, blocks, probe, name)
        (resolved, hook), *others = map(finder.find_hook, requested)
        if others and others[0][1] != hook:
            raise UserError(f"the SAE was trained on {resolved}, not {others[0][0]}")
        reader = SiteReader(run, blocks, device, f"{resolved} of {name}")
        if all_positions:
            return cls(network, hook, reader.name, origin=origin)
        windows = WindowTokenizer(resolve_tokenizer(network, tokenizer), name)
        limits = _get_sink_limits(network, reader, resolved, hook, windows)
        return cls(network, hook, reader.name, windows.special_ids, limits, origin)

    @contextmanager
    def apply_edit(self, edit: SiteEdit) -> Iterator[None]:
        """Pass the site's activations through `edit` in the forward passes within the context."""
        if self.network.training and getattr(self.network, "is_gradient_checkpointing", False):
            raise UserError(
                "gradient checkpointing repeats blocks outside the model's forward pass; call "
                "model.eval() or model.gradient_checkpointing_disable()"
            )
        tracker = _PassTracker(self, edit)
        with ExitStack() as stack:
            # A wrapper such as PEFT's does not call the outer module during `generate`.
            for module in dict.fromkeys([self.network, self.network.get_decoder()]):
                begin, end = tracker.begin_pass, tracker.end_pass
                stack.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(end, always_call=True))
            if hasattr(self.network, "generate"):
                generate = tracker.wrap_generate(self.network.generate)
                stack.enter_context(patch.object(self.network, "generate", generate))
            for hook, limit in self.sink_limits.items():
                if hook.is_input or hook == self.hook:
                    stack.enter_context(hook.apply_edit(partial(tracker.mark_sinks, limit)))
                else:
                    mark = partial(tracker.mark_later_sinks, limit)
                    stack.enter_context(
                        hook.module.register_forward_pre_hook(mark, with_kwargs=True)
                    )
            stack.enter_context(self.hook.apply_edit(tracker.edit_site))
            yield


class _PassTracker:
    """The state that the hooks of one context share."""

    def __init__(self, tap: SiteTap, edit: SiteEdit) -> None:
        self._tap, self._edit = tap, edit
        self._outer_module: nn.Module | None = None
        self._layout: TokenLayout | None = None
        self._sink_masks: list[Tensor] = []
        self._prompt_width, self._is_generating = 0, False

    def wrap_generate(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Record the prompt's length, which a pass without a cache does not reveal."""

        @wraps(generate)
        def generate_with_tap(*args: Any, **kwargs: Any) -> Any:
            names = ("attention_mask", "inputs_embeds", "input_ids", "inputs")
            inputs = [each for each in (*map(kwargs.get, names), *args[:1]) if each is not None]
            self._prompt_width, self._is_generating = inputs[0].shape[1] if inputs else 1, True
            try:
                return generate(*args, **kwargs)
            finally:
                self._is_generating = False

        return generate_with_tap

    def begin_pass(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if _IS_PROBING.get() or self._outer_module not in (None, module):
            return
        names = inspect.signature(module.forward).parameters if args else ()
        self._layout = TokenLayout.from_arguments(dict(zip(names, args, strict=False)) | kwargs)
        self._outer_module, self._sink_masks = module, []
        if not (self._is_generating or (self._layout.start and self._prompt_width)):
            self._prompt_width = self._layout.stop

    def end_pass(self, module: nn.Module, *_: Any) -> None:
        if module is self._outer_module and not _IS_PROBING.get():
            self._outer_module = self._layout = None

    def _get_layout(self) -> TokenLayout:
        if self._layout is None:
            raise UserError(
                f"{self._tap.name} ran outside a forward pass of the model, so its tokens are "
                "unknown; call the model itself, and not its submodules"
            )
        return self._layout

    def mark_sinks(self, limit: NormLimit, value: Tensor) -> Tensor:
        if not _IS_PROBING.get():
            rows = reshape_rows(value.detach(), self._get_layout().positions.shape, self._tap.name)
            self._sink_masks.append(limit.find_outliers(rows.float()))
        return value

    def mark_later_sinks(self, limit: NormLimit, block: nn.Module, args: Any, kwargs: Any) -> None:
        """Find the sinks in the output of the site's own block, by running it on a copy first."""
        if not _IS_PROBING.get():
            with _CloningDeepcopy():
                args, kwargs = deepcopy((args, kwargs))  # the block updates the cache in place
            output = _run_unobserved(partial(block.forward, *args, **kwargs))
            self.mark_sinks(limit, output[0] if isinstance(output, tuple) else output)

    def edit_site(self, value: Tensor) -> Tensor:
        if _IS_PROBING.get():
            return value
        layout, special_ids = self._get_layout(), self._tap.special_ids
        layout = layout._replace(positions=layout.positions.to(value.device))
        mask = layout.positions >= (0 if special_ids is None else 1)
        if special_ids and layout.token_ids is not None:
            token_ids = layout.token_ids.to(value.device)
            mask &= ~torch.isin(token_ids, token_ids.new_tensor(special_ids))
        for is_sink in self._sink_masks:
            mask &= ~is_sink.to(value.device)
        self._warn_if_unlike_training(layout)
        x = reshape_rows(value, mask.shape, self._tap.name)
        return self._edit(x, ForwardPass(layout, self._prompt_width, mask)).reshape(value.shape)

    def _warn_if_unlike_training(self, layout: TokenLayout) -> None:
        origin, special_ids = self._tap.origin, self._tap.special_ids
        if origin.context and layout.stop > origin.context <= layout.positions.max():
            warnings.warn(
                f"the input exceeds the SAE's training context={origin.context}, beyond which its "
                "codes may be unreliable",
                stacklevel=1,
            )
        if origin.bos and special_ids and layout.token_ids is not None and not layout.start:
            first_columns = (layout.positions == 0).cumsum(1).argmax(1, keepdim=True)
            first_ids = layout.token_ids.to(first_columns.device).gather(1, first_columns)
            if not set(first_ids.flatten().tolist()) <= set(special_ids):
                warnings.warn(
                    "the SAE was trained with bos=True, but the input has no BOS token",
                    stacklevel=1,
                )


class _CloningDeepcopy(TorchFunctionMode):
    """A mode in which `deepcopy` accepts tensors that are part of a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _run_unobserved(function: Callable[[], Any]) -> Any:
    """Call `function` without gradients, hidden from taps and from Transformers's recorders."""
    context = Context()
    context.run(_IS_PROBING.set, True)
    with torch.no_grad():
        return context.run(function)


def _run_probe(network: Any, tokens: Tensor) -> Any:
    """Run `network` on `tokens` without dropout, and restore each module's mode."""
    modes = {module: module.training for module in network.modules()}
    arguments = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    try:
        return _run_unobserved(partial(network.eval(), use_cache=False, **arguments))
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def resolve_tokenizer(network: Any, tokenizer: Any) -> Any:
    """Return `tokenizer`, or by default the one of the checkpoint that `network` came from."""
    if tokenizer is not None:
        return tokenizer
    if not network.name_or_path:
        raise UserError("the model was not loaded from a checkpoint, so pass its `tokenizer`")
    if network not in _TOKENIZERS:
        _TOKENIZERS[network] = load_tokenizer(network.name_or_path)
    return _TOKENIZERS[network]


def _get_sink_limits(
    network: Any, reader: SiteReader, site: Site, hook: Hook, tokenizer: WindowTokenizer
) -> dict[Hook, NormLimit]:
    limits, key = _SINK_LIMITS.setdefault(network, {}), (hook, tokenizer.adds_bos)
    if key not in limits:
        max_context = getattr(network.config.get_text_config(), "max_position_embeddings", None)
        limits[key] = reader.compute_sink_limits(site, hook, tokenizer, max_context)
    return limits[key]


def merge_site_arguments(layer: int | None, site: str | None) -> str | None:
    """Return the name of the site that `layer` or `site` gives."""
    if layer is None:
        return site
    if layer < 0:
        raise UserError(f"layer={layer} must not be negative")
    if site is not None and parse_site(site).layer != layer:
        raise UserError(f"layer={layer} and site='{site}' differ; give only one of them")
    return f"blocks.{layer}.hook_resid_pre"
