"""Resolution of a site to a module, and hooks that read or replace its activations."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.sources.sites import Site, parse_site

Edit = Callable[[Tensor], Tensor]
"""A map from a site's activations, [sequences, tokens, d], to their replacement."""

# TransformerLens's names for the inputs of these modules of a block.
_PROJECTIONS_BY_HOOK = {
    "attn.hook_z": re.compile(r"(self_)?att\w+\.(o_proj|out_proj|c_proj|dense)"),
    "mlp.hook_post": re.compile(r"mlp\.(down_proj|c_proj|dense_4h_to_h|fc2|fc_out)"),
}
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-5


class Hook(NamedTuple):
    """The input or the output of a module."""

    module: nn.Module
    is_input: bool = False
    residual_block: nn.Module | None = None
    """If given, the site is that block's input plus the module's output."""

    @contextmanager
    def apply_edit(self, edit: Edit) -> Iterator[None]:
        """Pass the site's activations through `edit` in the forward passes within the context."""
        with ExitStack() as stack:
            if self.residual_block is not None:
                inputs = stack.enter_context(_record_latest_input(self.residual_block))
                edit = partial(_edit_sum, edit, inputs)
            if self.is_input:
                register, hook = self.module.register_forward_pre_hook, _edit_input
                stack.enter_context(register(partial(hook, edit), with_kwargs=True))
            else:
                stack.enter_context(self.module.register_forward_hook(partial(_edit_output, edit)))
            yield

    @contextmanager
    def record_values(self) -> Iterator[list[Tensor]]:
        """Yield a list that receives a copy of the site's activations at each call."""
        values: list[Tensor] = []

        def append_value(value: Tensor) -> Tensor:
            values.append(value.clone())  # later modules may modify it in place
            return value

        with self.apply_edit(append_value):
            yield values


@contextmanager
def _record_latest_input(block: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list with the input of the latest call of `block.forward`.

    A pre-hook would miss the edits of pre-hooks that are registered after it.
    """
    inputs: list[Tensor] = []
    forward = block.forward

    def forward_and_record(*args: Any, **kwargs: Any) -> Any:
        inputs[:] = [(args[0] if args else kwargs["hidden_states"]).clone()]
        return forward(*args, **kwargs)

    with patch.object(block, "forward", forward_and_record):
        yield inputs


def _edit_sum(edit: Edit, inputs: list[Tensor], output: Tensor) -> Tensor:
    total = inputs[-1].to(output.device) + output
    return output + (edit(total) - total)


def _edit_input(edit: Edit, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (edit(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": edit(kwargs["hidden_states"])}


def _edit_output(edit: Edit, _: nn.Module, __: Any, output: Any) -> Any:
    if isinstance(output, tuple) and isinstance(output[0], Tensor):
        return (edit(output[0]), *output[1:])
    return edit(output) if isinstance(output, Tensor) else output


class SiteFinder(NamedTuple):
    """A map from sites to the modules of one model."""

    network: nn.Module
    blocks: nn.ModuleList
    run_probe: Callable[[], Any]
    """A function that runs the model on a few tokens, without autocast."""
    model_name: str

    def find_hook(self, site: Site) -> tuple[Site, Hook]:
        """Return the canonical form of `site`, and its hook."""
        block_count = len(self.blocks)
        if site.layer is not None:
            if not 0 <= site.layer <= block_count:
                raise UserError(
                    f"layer={site.layer} is out of range: "
                    f"{self.model_name} has layers 0 to {block_count}"
                )
            is_input = site.layer < block_count
            return site, Hook(self.blocks[min(site.layer, block_count - 1)], is_input)
        if site.block is None:
            return site, Hook(self._find_module(site))
        if site.block >= block_count:
            raise UserError(
                f"site='{site}' is out of range: "
                f"{self.model_name} has blocks 0 to {block_count - 1}"
            )
        block = self.blocks[site.block]
        if pattern := _PROJECTIONS_BY_HOOK.get(site.path):
            for path, module in block.named_modules():
                if pattern.fullmatch(path):
                    return site, Hook(module, is_input=True)
        hooks = self._trace_block(block, site.block)
        if site.kind == "module":
            hook = Hook(self._find_module(site))
            return next((alias for alias in hooks if hooks[alias] == hook), site), hook
        if site not in hooks:
            raise UserError(
                f"{self.model_name} has no {site}: the block does not add the outputs of an "
                "attention module and then of an MLP to its input; give a module path as the site"
            )
        return site, hooks[site]

    def _find_module(self, site: Site) -> nn.Module:
        modules = {
            parse_site(path): module for path, module in self.network.named_modules() if path
        }
        if site not in modules:
            raise build_unknown_name_error(
                f"site of {self.model_name}:", str(site), map(str, modules)
            )
        return modules[site]

    def _trace_block(self, block: nn.Module, index: int) -> dict[Site, Hook]:
        """Find the two children whose outputs `block` adds to its input, whatever their names."""
        inputs: list[Tensor] = []
        outputs: list[tuple[nn.Module, Tensor]] = []

        def record_call(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            value = output[0] if isinstance(output, tuple) else output
            inputs.extend(arg.flatten().clone() for arg in args[:1] if isinstance(arg, Tensor))
            if isinstance(value, Tensor):
                outputs.append((module, value.flatten().clone()))

        with ExitStack() as stack:
            block_inputs = stack.enter_context(Hook(block, is_input=True).record_values())
            for module in (*block.children(), block):
                stack.enter_context(module.register_forward_hook(record_call))
            self.run_probe()
        block_output = outputs.pop()[1]
        block_input = block_inputs[0].flatten().to(block_output.device)
        terms = [(module, value) for module, value in outputs if value.shape == block_input.shape]
        for (attention, attention_output), (mlp, mlp_output) in combinations(terms, 2):
            if _is_close(block_input + attention_output + mlp_output, block_output):
                hooks = {
                    Site("attn_out", index): Hook(attention),
                    Site("mlp_out", index): Hook(mlp),
                }
                # No module of a parallel block reads the partial sum.
                if any(_is_close(block_input + attention_output, value) for value in inputs):
                    hooks[Site("resid_mid", index)] = Hook(attention, residual_block=block)
                return hooks
        return {}


def _is_close(a: Tensor, b: Tensor) -> bool:
    """Compare two sums of the same terms, whose rounding depends on the order of addition."""
    if a.shape != b.shape:
        return False
    a = a.to(b.device)
    epsilon = max(torch.finfo(a.dtype).eps, torch.finfo(b.dtype).eps)
    if epsilon > _RELATIVE_TOLERANCE:  # medians ignore cancellation and massive activations
        return bool((a - b).abs().median() <= epsilon * b.abs().median())
    return torch.allclose(a, b.to(a.dtype), _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)
