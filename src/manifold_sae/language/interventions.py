"""`splice`: an SAE inside a user's own model, with interventions on its codes."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike
from manifold_sae.discovery import Feature
from manifold_sae.interop import load_sae
from manifold_sae.interop.origin import get_sae_origin
from manifold_sae.language.code_edits import (
    ablate_latents,
    assign_latents,
    compute_edit_delta,
    move_output,
)
from manifold_sae.language.latent_sets import LatentSet, gather_latents
from manifold_sae.language.positions import (
    Positions,
    enumerate_mask,
    select_positions,
    validate_positions,
)
from manifold_sae.language.site_tap import ForwardPass, SiteTap, merge_site_arguments
from manifold_sae.ops import Codes
from manifold_sae.saes import SAE


def splice(
    model: Any,
    sae: SAE | PathLike,
    tokenizer: Any = None,
    *,
    error: bool = True,
    layer: int | None = None,
    site: str | None = None,
    all_positions: bool = False,
) -> "Splice":
    """Splice an SAE into a Hugging Face model, for the duration of a `with` block.

    Args:
        model: A Transformers model, in any dtype and on any devices. It is not modified.
        sae: An SAE, or anything that `load_sae` accepts. It runs in float32 on its own device.
        tokenizer: It identifies special tokens. By default, that of the model's checkpoint.
        error: Whether to add the SAE's error term back, so that only interventions change the
            model's output. Otherwise the reconstruction replaces the activations.
        layer: The index of the block whose input the SAE takes, if the SAE does not record it.
        site: A hook name or a module path, instead of `layer`.
        all_positions: Whether to include first tokens, special tokens and attention sinks. By
            default they pass through unchanged, since `collect` excludes them.

    Returns:
        A context manager, which can be entered repeatedly.
    """
    sae, site = load_sae(sae), merge_site_arguments(layer, site)
    tap = SiteTap.from_model(model, get_sae_origin(sae), site, tokenizer, all_positions)
    return Splice(tap, sae, error)


@dataclass(eq=False)
class _Intervention:
    description: str
    selection: slice | Tensor | None
    edit: Callable[[Codes, Tensor], Codes]
    """A function of the codes of the spliced tokens, and of the mask of the selected ones."""
    find_default_rows: Callable[[Codes], Tensor] | None = None
    was_applied: bool | None = None
    """None until a forward pass has run."""


class _PassRecord(NamedTuple):
    """The site's tensors in one forward pass. All but `codes` are [sequences, tokens, ...]."""

    start: int
    mask: Tensor
    activations: Tensor
    output: Tensor
    codes: Codes
    """One row for each true element of `mask`, after the interventions."""


class Splice:
    """An SAE spliced into a model. Interventions apply in the order in which they were added.

    The properties describe the latest forward pass, or all passes of the latest `generate`, and
    remain available after the `with` block.
    """

    def __init__(self, tap: SiteTap, sae: SAE, error: bool) -> None:
        self.sae, self._tap, self._keeps_error = sae, tap, error
        self._interventions: list[_Intervention] = []
        self._records: list[_PassRecord] = []
        self._stack: ExitStack | None = None
        self._pass: ForwardPass

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise UserError("this splice is already active; call `splice` again for a second one")
        stack = ExitStack()
        stack.enter_context(self._tap.apply_edit(self._edit_site))
        self._stack = stack
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if self._stack is not None:
            self._stack.close()
        self._stack = None
        if error_type is None:
            self._warn_if_unapplied()

    # Interventions

    def ablate(self, latents: Any, positions: Positions = None) -> Self:
        """Set latents to zero.

        Args:
            latents: An index, a list, a mask such as `sae.groups == 17`, or a discovered feature
                or family. A family is ablated only where it is active.
            positions: The tokens to edit. By default, all.

        Returns:
            This splice.
        """
        target = LatentSet.parse(self.sae, latents)
        return self._add("ablate", positions, lambda c, rows: ablate_latents(c, target, rows))

    def set_latents(self, latents: Any, value: Any, positions: Positions = None) -> Self:
        """Set latents to a value, whether they are active or not.

        Args:
            latents: As in `ablate`, k in all.
            value: In the units of `sae.encode`. It is a number, a tensor that broadcasts to
                [sequences, tokens, k], or a function of the current values, [selected tokens, k].
                Gradients reach it.
            positions: The tokens to edit. By default, all, or for a family, its active ones.

        Returns:
            This splice.
        """
        target = LatentSet.parse(self.sae, latents)
        is_gated = target.gate is not None
        edit = self._build_assignment(target, value)
        return self._add("set_latents", positions, edit, target if is_gated else None)

    def set_coordinate(self, group: Any, point: Any, positions: Positions = None) -> Self:
        """Move a group to a point, and keep everything else in the activation.

        Args:
            group: A discovered feature or family, or a label in `sae.groups`.
            point: For a feature or family, coordinates as `group.coordinates` returns them. For a
                label, the code of each of the group's latents. It broadcasts to
                [sequences, tokens, coordinates].
            positions: The tokens to edit. By default, those on which the group is active.

        Returns:
            This splice.
        """
        if not isinstance(group, Feature):
            is_member = self.sae.groups == group
            if not isinstance(is_member, Tensor) or not is_member.any():
                raise UserError(f"group={group!r} is no feature, family or label in sae.groups")
            target = LatentSet.parse(self.sae, is_member)
            edit = self._build_assignment(target, point)
            return self._add("set_coordinate", positions, edit, target)
        target, axes = LatentSet.parse(self.sae, group), self._to_tensor(group.axes)

        def move_group(codes: Codes, rows: Tensor) -> Codes:
            points = self._to_tensor(group.embed(point)) @ axes.T + self._to_tensor(group.center)
            return move_output(codes, target, rows, axes, self._broadcast(points, rows, len(axes)))

        group.embed(point)  # an invalid point fails now, and not in the forward pass
        return self._add("set_coordinate", positions, move_group, target)

    def clear(self) -> Self:
        """Remove all interventions, and return this splice."""
        self._warn_if_unapplied()
        self._interventions = []
        return self

    def _add(
        self,
        method: str,
        positions: Positions,
        edit: Callable[[Codes, Tensor], Codes],
        condition: LatentSet | None = None,
    ) -> Self:
        selection = validate_positions(positions)
        shown = "a mask" if getattr(selection, "dtype", None) == torch.bool else positions
        find_rows = condition.find_active_rows if condition and selection is None else None
        description = f"{method}(positions={shown})"
        self._interventions.append(_Intervention(description, selection, edit, find_rows))
        return self

    def _build_assignment(self, target: LatentSet, value: Any) -> Callable[[Codes, Tensor], Codes]:
        def assign_value(codes: Codes, rows: Tensor) -> Codes:
            if callable(value):
                current = gather_latents(codes, target.latents)[rows]
                values = _expand_value(self._to_tensor(value(current)), current.shape)
            else:
                values = self._broadcast(self._to_tensor(value), rows, len(target.latents))
            return assign_latents(codes, target.latents, rows, values)

        return assign_value

    def _to_tensor(self, value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float32, device=self.sae.device)

    def _broadcast(self, value: Tensor, rows: Tensor, size: int) -> Tensor:
        """Expand `value` to [sequences, tokens, size], and return the selected tokens' rows."""
        mask = self._pass.mask.to(value.device)
        sequences, tokens = mask.nonzero()[rows].T
        return _expand_value(value, (*mask.shape, size))[sequences, tokens]

    def _warn_if_unapplied(self) -> None:
        for intervention in self._interventions:
            if intervention.was_applied is False:
                warnings.warn(
                    f"{intervention.description} selected no token: the positions are excluded or "
                    "out of range, or the group was never active",
                    stacklevel=3,
                )
            intervention.was_applied = None

    # The forward pass

    def _edit_site(self, x: Tensor, forward_pass: ForwardPass) -> Tensor:
        self.sae.check_width(x.shape[-1])
        self._pass, mask = forward_pass, forward_pass.mask
        with torch.autocast(self.sae.device.type, enabled=False):
            rows = x[mask].to(torch.promote_types(x.dtype, torch.float32))
            edited = codes = self.sae.encode(rows)
            for intervention in self._interventions:
                edited = intervention.edit(edited, self._select_rows(intervention, edited))
            if self._keeps_error:
                rows = rows + compute_edit_delta(self.sae, codes, edited).to(rows)
            else:
                rows = self.sae.decode(edited)
        output = x.index_put((mask,), rows.to(x))
        if torch.is_grad_enabled():
            output.requires_grad_().retain_grad()  # even if the model and the SAE are frozen
        self._append_record(_PassRecord(forward_pass.layout.start, mask, x, output, edited))
        return output.clone()  # later modules may modify it in place

    def _select_rows(self, intervention: _Intervention, codes: Codes) -> Tensor:
        layout, prompt_width, mask = self._pass
        selection = intervention.selection
        is_selected = select_positions(selection, layout, prompt_width)
        has_indices = isinstance(selection, Tensor) and selection.dtype != torch.bool
        if has_indices and (is_selected & ~mask).any():
            warnings.warn(
                f"{intervention.description} skips a first token, a special token or an attention "
                "sink; pass all_positions=True to edit those too",
                stacklevel=1,
            )
        rows = is_selected[mask].to(codes.device)
        if intervention.find_default_rows:
            rows &= intervention.find_default_rows(codes)
        intervention.was_applied = intervention.was_applied or bool(rows.any())
        return rows

    def _append_record(self, record: _PassRecord) -> None:
        """Keep the earlier passes that `record` continues through a key-value cache."""
        while self._records and self._records[-1].start >= record.start:
            self._records.pop()
        if self._records:
            sequence_count, token_count = self._records[-1].mask.shape
            has_gap = self._records[-1].start + token_count < record.start
            if has_gap or sequence_count != len(record.mask):
                self._records = []
        self._records.append(record)

    # Results

    def _concatenate(self, read: Callable[[_PassRecord], Tensor]) -> Tensor:
        """Join a tensor of each pass along the tokens, without those that a later one replaced."""
        if not self._records:
            raise UserError("the model has not run inside this splice's `with` block")
        *earlier, last = self._records
        pairs = zip(earlier, self._records[1:], strict=True)
        return torch.cat([*(read(a)[:, : b.start - a.start] for a, b in pairs), read(last)], 1)

    @property
    def mask(self) -> Tensor:
        """[sequences, tokens]: the tokens that the SAE was applied to."""
        return self._concatenate(lambda record: record.mask)

    @property
    def activations(self) -> Tensor:
        """[sequences, tokens, d]: the site's activations before the splice."""
        return self._concatenate(lambda record: record.activations)

    @property
    def output(self) -> Tensor:
        """[sequences, tokens, d]: the activations that the model continued with."""
        return self._concatenate(lambda record: record.output)

    @property
    def codes(self) -> Codes:
        """[sequences, tokens, width]: the codes after the interventions, empty outside `mask`.

        They are differentiable in everything before the site.
        """
        first_rows, row_count = {}, 0
        for record in self._records:
            first_rows[record.start], row_count = row_count, row_count + record.codes.row_count

        def index_rows(record: _PassRecord) -> Tensor:
            return enumerate_mask(record.mask, first_rows[record.start])

        indices = self._concatenate(index_rows).to(self.sae.device)
        return Codes.concatenate([record.codes for record in self._records]).select_rows(indices)

    @property
    def gradients(self) -> Tensor:
        """[sequences, tokens, width]: after `backward`, the gradient in each latent's code.

        It is dense, since inactive latents have gradients too, and zero outside `mask`.
        """

        def read_gradient(record: _PassRecord) -> Tensor:
            if record.output.grad is None:
                raise UserError(
                    "there are no gradients: run the model with gradients enabled, and call "
                    "backward() on a function of its output"
                )
            return record.output.grad.where(record.mask[..., None], 0)

        decoder, scale = self.sae.W_dec.detach(), self.codes.scale
        gradients = self._concatenate(read_gradient).to(decoder) @ decoder.T
        return gradients if scale is None else gradients * scale.detach().view(*self.mask.shape, 1)


def _expand_value(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return value.expand(shape)
    except RuntimeError:
        raise UserError(
            f"a value of shape {tuple(value.shape)} does not broadcast to {tuple(shape)}"
        ) from None
