"""The architecture to which every imported SAE is converted."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.spec import Spec
from manifold_sae.ops import Codes, CsrIndices, above, top_per_row
from manifold_sae.ops.select import build_rectangular_codes, compute_group_norms
from manifold_sae.saes import LinearSAE, SAESpec

_LAYER_NORM_EPSILON = 1e-5


class Imported(LinearSAE):
    """An affine encoder, followed by one of three rules that select latents or blocks."""

    arch = "imported"
    trainable = False
    threshold: Tensor

    class Options(Spec):
        rule: Literal["threshold", "topk", "groupmax"] = "threshold"
        """Keep those above `threshold`, the `k` largest, or the largest of each of `k` ranges."""
        k: PositiveInt | None = None
        block_size: PositiveInt | None = None
        """If given, signed blocks of this many latents are selected by their norms."""
        normalise: Literal["none", "constant_norm_rescale", "layer_norm"] = "none"
        """The normalization of each row before encoding, which is inverted after decoding."""
        centre: Literal[True] | None = None
        """Whether to subtract each row's mean first, and add it back after decoding."""

        @model_validator(mode="after")
        def _validate_k(self) -> Self:
            if self.rule != "threshold" and self.k is None:
                raise ValueError(f"rule={self.rule} needs k, but k=None")
            return self

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        size, k = self.options.block_size or 1, self.options.k or 1
        range_count = k if self.options.rule == "groupmax" else 1
        if spec.width % (size * range_count) or k * size > spec.width:
            raise UserError(f"k={k} and blocks of {size} latents do not fit width={spec.width}")
        self.groups //= size
        self.register_buffer("threshold", torch.zeros(spec.width // size))

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], origin: Path | str, **options: Any
    ) -> Self:
        """Build a frozen SAE from its weights.

        Args:
            tensors: State dict entries, including `W_dec` ([width, d]).
            origin: The path or URL that error messages name.
            **options: Fields of `Options`.

        Returns:
            The SAE, in evaluation mode.
        """
        width, d_in = tensors["W_dec"].shape
        parsed = cls.Options.parse(options, origin)
        l0 = parsed.k and parsed.k * (parsed.block_size or 1)
        shape = {"arch": cls.arch, "d_in": d_in, "width": width, "l0": l0}
        sae = cls(SAESpec.parse(shape | {"options": parsed.to_dict()}, origin))
        sae.load_state_dict(sae.state_dict() | dict(tensors))
        return sae.requires_grad_(False).eval()

    def code_rows(self, x: Tensor) -> Codes:
        if not self.options.centre or self.options.normalise == "layer_norm":
            return self._encode_normalized(x)
        shift = x.mean(1)
        return replace(self._encode_normalized(x - shift[:, None]), shift=shift)

    def _encode_normalized(self, x: Tensor) -> Codes:
        match self.options.normalise:
            case "constant_norm_rescale":
                scale = x.norm(dim=1) / self.d_in**0.5
                scale = scale.masked_fill(scale == 0, 1)
                return replace(super().code_rows(x / scale[:, None]), scale=scale)
            case "layer_norm":
                shift = x.mean(1)
                centered = x - shift[:, None]
                scale = centered.norm(dim=1) / (self.d_in - 1) ** 0.5
                codes = super().code_rows(centered / (scale[:, None] + _LAYER_NORM_EPSILON))
                return replace(codes, scale=scale, shift=shift)
        return super().code_rows(x)

    def code(self, u: Tensor) -> Codes:
        scores, size = self.scores(u), self.options.block_size
        if size is None:
            codes = self.preactivations(u, self._select_entries(scores, self.b_enc))
            return codes.with_values(codes.values.relu())
        offsets = torch.arange(0, self.width + 1, size, device=self.device)
        norms = compute_group_norms(scores, self.b_enc, offsets, torch.ones_like(self.threshold))
        active = self._select_entries(norms, torch.zeros_like(self.threshold))
        columns = active.columns[:, None] * size + torch.arange(size, device=self.device)
        pattern = CsrIndices(active.pattern.offsets * size, columns.flatten(), self.width)
        return self.preactivations(u, Codes(pattern, scores[pattern.rows, pattern.columns]))

    def _select_entries(self, scores: Tensor, bias: Tensor) -> Codes:
        rule, k = self.options.rule, self.options.k
        if rule == "threshold":
            return above(scores, self.threshold - bias)
        if rule == "topk":
            return top_per_row(scores, bias, k)
        width = len(bias)
        starts = torch.arange(0, width, width // k, device=self.device)
        columns = (scores + bias).unflatten(1, (k, width // k)).argmax(2) + starts
        return build_rectangular_codes(columns, scores.gather(1, columns), width)
