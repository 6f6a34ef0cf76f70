"""`attribute`: the effect of each latent and group on a metric of a model's output."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.files import PathLike
from manifold_sae.discovery import Discovery
from manifold_sae.interop import load_sae
from manifold_sae.interop.origin import get_sae_origin
from manifold_sae.language.latent_sets import LatentSet
from manifold_sae.language.model_inputs import build_model_inputs
from manifold_sae.language.positions import enumerate_mask
from manifold_sae.language.site_reader import StopForward
from manifold_sae.language.site_tap import (
    ForwardPass,
    SiteTap,
    merge_site_arguments,
    resolve_tokenizer,
)
from manifold_sae.ops import Codes, project_sparse, sparse_matmul
from manifold_sae.saes import SAE

AttributionMethod = Literal["gradient", "integrated"]


def attribute(
    model: Any,
    sae: SAE | PathLike,
    inputs: Any,
    metric: Callable[[Any], Tensor],
    tokenizer: Any = None,
    *,
    method: AttributionMethod = "gradient",
    steps: int = 16,
    baseline: Any = None,
    latents: Any = None,
    layer: int | None = None,
    site: str | None = None,
    all_positions: bool = False,
) -> "Attribution":
    """Estimate how much each latent at each token adds to a metric.

    An effect estimates the metric minus its value with that latent at its baseline. The model runs
    with the SAE's error term, so it is the unmodified model that is explained.

    Args:
        model: A Transformers model. The gradients of its parameters are not changed.
        sae: An SAE, or anything that `load_sae` accepts.
        inputs: A text, a list of texts, token IDs, or a tokenizer's output.
        metric: A differentiable function of the model's output, as in
            `lambda output: output.logits[:, -1, 42]`. Its elements are summed.
        tokenizer: By default, that of the model's checkpoint.
        method: `gradient` multiplies each code by its gradient. `integrated` averages that
            gradient along the line from the baseline, so that the effects sum to the real change.
        steps: The number of gradients that `integrated` computes.
        baseline: Other inputs with the same numbers of tokens. By default, all codes are zero.
        latents: If given, only these move to their baseline: indices, a mask or a discovered group.
        layer: As in `splice`.
        site: As in `splice`.
        all_positions: As in `splice`.

    Returns:
        The effects, by token and latent.
    """
    if method not in get_args(AttributionMethod):
        raise build_unknown_name_error("method", method, get_args(AttributionMethod))
    if steps < 1:
        raise UserError(f"steps={steps} must be positive")
    sae, site = load_sae(sae), merge_site_arguments(layer, site)
    origin, target = get_sae_origin(sae), None if latents is None else LatentSet.parse(sae, latents)
    # A notebook often disables gradients globally.
    with torch.inference_mode(False), torch.enable_grad():
        tap = SiteTap.from_model(model, origin, site, tokenizer, all_positions)
        tokenizer = resolve_tokenizer(model, tokenizer)
        build_inputs = partial(build_model_inputs, model, tokenizer, origin.bos)
        arguments = build_inputs(inputs)
        reference = None if baseline is None else _read_site(tap, build_inputs(baseline))
        clean = _read_site(tap, arguments)
        path = _build_path(sae, clean, reference, target)
        value, gradient = _differentiate(tap, arguments, metric, None)
        if method == "integrated":
            nodes, weights = np.polynomial.legendre.leggauss(steps)
            gradient = torch.zeros_like(gradient)
            for fraction, weight in zip((nodes + 1) / 2, weights / 2, strict=True):
                shift = fraction * path.delta
                gradient += weight * _differentiate(tap, arguments, metric, shift)[1]
    gradient, changes = gradient.to(sae.device).flatten(0, 1), path.code_changes
    gains = project_sparse(gradient, sae.W_dec.detach(), changes.pattern)
    token_ids = arguments["input_ids"].tolist()
    return Attribution(
        metric=value,
        effects=changes.with_values(changes.values * gains),
        error=(gradient * path.error_change).sum(1).view(clean.positions.shape),
        codes=path.codes,
        baseline_codes=path.baseline_codes,
        tokens=[[tokenizer.decode([token_id]) for token_id in row] for row in token_ids],
        positions=clean.positions.to(sae.device),
        sae=sae,
    )


@dataclass(frozen=True, eq=False)
class Attribution:
    """The effects of latents on a metric. A positive effect raises the metric."""

    metric: Tensor = field(repr=False)
    """The metric of the unmodified model."""
    effects: Codes
    """[sequences, tokens, width]"""
    error: Tensor = field(repr=False)
    """[sequences, tokens]: the effect of what the SAE does not reconstruct."""
    codes: Codes = field(repr=False)
    """[sequences, tokens, width]"""
    baseline_codes: Codes | None = field(repr=False)
    tokens: list[list[str]] = field(repr=False)
    positions: Tensor = field(repr=False)
    """[sequences, tokens]: each token's index as `Splice` takes it, or −1 for padding."""
    sae: SAE = field(repr=False)

    def sum_effects(self, latents: Any) -> Tensor:
        """Add up the effects of some latents.

        Args:
            latents: An index, a list, a mask such as `sae.groups == 17`, or a discovered feature
                or family. A family counts only where it is active.

        Returns:
            [sequences, tokens].
        """
        effects, gating_codes = self.effects, filter(None, (self.codes, self.baseline_codes))
        is_member = LatentSet.parse(self.sae, latents).find_entries(effects, *gating_codes)
        sums = effects.values.new_zeros(effects.row_count)
        return sums.index_add_(0, effects.rows, effects.values * is_member).view_as(self.error)

    def rank_latents(self, count: int = 10) -> pd.DataFrame:
        """List the `count` largest absolute effects of one latent at one token.

        Returns:
            The columns `sequence`, `position`, `token`, `latent`, `activation` and `effect`.
        """
        top, table = self._tabulate(self.effects, count)
        rows, latents = (each[top].tolist() for each in (self.effects.rows, self.effects.columns))
        codes = self.codes.to_scipy()
        table.insert(3, "latent", latents)
        table.insert(4, "activation", [codes[entry] for entry in zip(rows, latents, strict=True)])
        return table

    def rank_groups(
        self, groups: Discovery | Iterable[Any] | None = None, count: int = 10
    ) -> pd.DataFrame:
        """List the `count` largest absolute effects of one group at one token.

        Args:
            groups: Discovered features and families, or a discovery for its significant ones. By
                default, the SAE's own groups.
            count: The maximum number of rows.

        Returns:
            The columns `sequence`, `position`, `token`, `group` and `effect`. A group is the
            feature or family itself, or a label in `sae.groups`.
        """
        effects = self.effects
        if groups is None:
            labels, indices = self.sae.groups.unique(return_inverse=True)
            members, shape = labels.tolist(), (effects.row_count, len(labels))
            sums = Codes.from_coo(effects.rows, indices[effects.columns], effects.values, shape)
        else:
            members = list(groups.ranked if isinstance(groups, Discovery) else groups)
            dense = effects.values.new_zeros(effects.row_count, len(members))
            for index, group in enumerate(members):
                dense[:, index] = self.sum_effects(group).flatten()
            sums = Codes.from_dense(dense)
        top, table = self._tabulate(sums, count)
        table.insert(3, "group", pd.Series([members[i] for i in sums.columns[top].tolist()]))
        return table

    def _tabulate(self, effects: Codes, count: int) -> tuple[Tensor, pd.DataFrame]:
        """Return the indices of the largest entries, and a table of their tokens and values."""
        top = effects.values.abs().topk(min(count, int(effects.values.count_nonzero()))).indices
        rows = effects.rows[top]
        pairs = [divmod(row, self.positions.shape[1]) for row in rows.tolist()]
        columns = {
            "sequence": [sequence for sequence, _ in pairs],
            "position": self.positions.flatten()[rows].tolist(),
            "token": [self.tokens[sequence][token] for sequence, token in pairs],
            "effect": effects.values[top].tolist(),
        }
        return top, pd.DataFrame(columns)


class _SiteSample(NamedTuple):
    """The site on one batch. Each tensor is [sequences, tokens, ...]."""

    x: Tensor
    mask: Tensor
    positions: Tensor


class _AttributionPath(NamedTuple):
    """The line from the baseline to the activations."""

    codes: Codes
    baseline_codes: Codes | None
    code_changes: Codes
    """The codes minus their baseline, in the input's units."""
    error_change: Tensor
    """[rows, d]: the rest of `delta`."""
    delta: Tensor
    """[sequences, tokens, d]: the activations minus their baseline."""


@torch.no_grad()
def _read_site(tap: SiteTap, arguments: Mapping[str, Any]) -> _SiteSample:
    samples = []

    def record_sample(x: Tensor, forward_pass: ForwardPass) -> Tensor:
        samples.append(_SiteSample(x.float(), forward_pass.mask, forward_pass.layout.positions))
        raise StopForward

    with suppress(StopForward), tap.apply_edit(record_sample):
        tap.network(**arguments)
    return samples[0]


@torch.no_grad()
def _build_path(
    sae: SAE, clean: _SiteSample, reference: _SiteSample | None, target: LatentSet | None
) -> _AttributionPath:
    if reference is not None and not torch.equal(reference.positions, clean.positions):
        lengths = [(each.positions >= 0).sum(1).tolist() for each in (reference, clean)]
        raise UserError(
            "baseline must have the same tokens per sequence and the same padding as inputs; "
            f"got lengths {lengths[0]} and {lengths[1]}"
        )
    mask = (clean.mask if reference is None else clean.mask & reference.mask).to(sae.device)
    x, indices = clean.x.to(sae.device), enumerate_mask(mask)
    codes, baseline_codes = sae.encode(x[mask]).select_rows(indices), None
    changes = codes.to_input_units()
    if reference is None:
        baseline_x = sae.decode(codes.with_values(torch.zeros_like(codes.values)))
    else:
        baseline_x = reference.x.to(sae.device)
        baseline_codes = sae.encode(baseline_x[mask]).select_rows(indices)
        changes = _subtract_codes(changes, baseline_codes.to_input_units())
    if target is not None:
        gating_codes = filter(None, (codes, baseline_codes))
        changes = changes.filter_entries(target.find_entries(changes, *gating_codes))
    decoded = sparse_matmul(changes, sae.W_dec).view_as(x)
    delta = (x - baseline_x).where(mask[..., None], 0) if target is None else decoded
    return _AttributionPath(codes, baseline_codes, changes, (delta - decoded).flatten(0, 1), delta)


def _subtract_codes(first: Codes, second: Codes) -> Codes:
    difference = Codes.from_coo(
        torch.cat([first.rows, second.rows]),
        torch.cat([first.columns, second.columns]),
        torch.cat([first.values, -second.values]),
        (first.row_count, first.width),
    )
    return replace(difference, leading=first.leading)


def _differentiate(
    tap: SiteTap,
    arguments: Mapping[str, Any],
    metric: Callable[[Any], Tensor],
    shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the metric with `shift` subtracted at the site, and its float32 gradient there."""
    leaves = []

    def shift_site(x: Tensor, _: ForwardPass) -> Tensor:
        leaf = x.detach().float()
        leaves.append((leaf if shift is None else leaf - shift.to(x.device)).requires_grad_())
        return leaves[0].to(x.dtype, copy=True)

    with tap.apply_edit(shift_site):
        output = tap.network(**arguments)
    value = metric(output)
    if isinstance(value, Tensor) and value.requires_grad:
        (gradient,) = torch.autograd.grad(value.sum(), leaves[0], allow_unused=True)
        if gradient is not None:
            return value.detach(), gradient
    raise UserError(
        f"metric must return a tensor that is differentiable in {tap.name}; "
        f"got a {type(value).__name__} that is not"
    )
