"""The latents that a user names: by index, by mask, or as a discovered group."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.discovery import Family, Feature
from manifold_sae.ops import Codes
from manifold_sae.saes import SAE


@dataclass(frozen=True, eq=False)
class LatentSet:
    """Distinct latents of one SAE, and the condition under which they are active as a group."""

    sae: SAE
    latents: Tensor
    """[k]"""
    gate: Tensor | None = None
    """A family's gate. Its latents have other meanings where the gate is inactive."""
    threshold: float = 0.0
    """The set is active where the output of `gate`, or else of `latents`, exceeds this norm."""
    axes: Tensor | None = None
    """[r, d], orthonormal: if given, that norm is measured along these axes."""

    @classmethod
    def parse(cls, sae: SAE, target: Any) -> Self:
        """Parse an index, a list of indices, a mask, [width], or a `Feature` or `Family`."""
        if not isinstance(target, Feature):
            return cls(sae, _parse_latents(sae, target))
        latents = _parse_latents(sae, target.latents)
        other = target.sae or sae
        if not torch.equal(other.W_dec[target.latents].to(sae.device), sae.W_dec[latents]):
            raise UserError(f"{target.name} was discovered in another SAE")
        if isinstance(target, Family):
            return cls(sae, latents, _parse_latents(sae, target.gate), target.threshold)
        axes = torch.as_tensor(target.axes, dtype=torch.float32, device=sae.device)
        return cls(sae, latents, None, target.threshold, axes)

    def find_active_rows(self, codes: Codes) -> Tensor:
        """Return a mask, [rows], of the rows of `codes` on which the set is active."""
        gate = self.latents if self.gate is None else self.gate
        with torch.no_grad():
            rows = self.sae.W_dec[gate] if self.axes is None else self.sae.W_dec[gate] @ self.axes.T
            output = gather_latents(codes.to_input_units(), gate) @ rows
        return output.norm(dim=1) > self.threshold

    def find_entries(self, codes: Codes, *gating_codes: Codes) -> Tensor:
        """Return a mask, [entries], of the entries of `codes` that belong to the set.

        A family owns only the rows on which it is active in one of `gating_codes`.
        """
        is_member = torch.isin(codes.columns, self.latents)
        if self.gate is None:
            return is_member
        is_active = torch.stack([self.find_active_rows(each) for each in gating_codes]).any(0)
        return is_member & is_active[codes.rows]

    @cached_property
    def inverse_decoder(self) -> Tensor:
        """[d, k]: maps a vector in the span of the latents' decoder rows to its smallest code."""
        return torch.linalg.pinv(self.sae.W_dec.detach()[self.latents].double(), rtol=1e-6).float()


def gather_latents(codes: Codes, latents: Tensor) -> Tensor:
    """Return the values of the distinct `latents`, [k], as a dense [rows, k], with gradients."""
    indices = latents.new_full((codes.width,), -1)
    indices[latents] = torch.arange(len(latents), device=latents.device)
    members = codes.filter_entries(indices[codes.columns] >= 0)
    dense = codes.values.new_zeros(codes.row_count, len(latents))
    return dense.index_put((members.rows, indices[members.columns]), members.values)


def _parse_latents(sae: SAE, target: Any) -> Tensor:
    try:
        latents = torch.as_tensor(target, device=sae.device)
    except (TypeError, ValueError, RuntimeError):
        latents = torch.empty(1, 1)
    if latents.dtype == torch.bool and latents.shape == (sae.width,):
        return latents.nonzero()[:, 0]
    is_integer = latents.dtype != torch.bool and not latents.is_floating_point()
    if latents.ndim > 1 or (latents.numel() and not is_integer):
        raise UserError(
            f"latents must be an index, a list of indices, a boolean mask of length {sae.width}, "
            f"or a discovered feature or family; got {target!r}"
        )
    latents = latents.reshape(-1).long()
    if len(invalid := latents[(latents < 0) | (latents >= sae.width)]):
        raise UserError(f"latent {int(invalid[0])} is out of range: the SAE has width={sae.width}")
    if len(latents.unique()) < len(latents):
        raise UserError(f"latents must be distinct; got {latents.tolist()}")
    return latents
