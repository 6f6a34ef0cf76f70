"""The dictionary while a review rewrites it."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from manifold_sae.geometry.cloud import Array, Indices, normalize_rows
from manifold_sae.grouping.cofiring import find_decoder_neighbors
from manifold_sae.saes.adaptive.search import FoundGroup
from manifold_sae.saes.adaptive.subspaces import mark_overlapping_atoms
from manifold_sae.saes.hooks import Edit

_FIELDS = ("encoder", "groups", "signed", "worth", "rates", "gates")
_INITIAL_WORTH = 3.0  # times the median, so that a new latent survives its first reviews
_MIN_LINE_COSINE = 0.9
_MIN_UNCHANGED_OVERLAP = 0.97  # of a group's new leading axis with its old span


class DictionaryUpdateBuilder:
    """A copy of the SAE's per-latent tensors, which becomes an `Edit`.

    Args:
        tensors: The SAE's state dict.
        is_silent: Boolean, [width]: the latents that have not fired since the last review.
    """

    def __init__(self, tensors: dict[str, Tensor], is_silent: np.ndarray) -> None:
        self._rows = {name: tensors[name].cpu().numpy().copy() for name in _FIELDS}
        self._is_pinned = np.isinf(self._rows["worth"])
        worth = self._rows["worth"][~is_silent & ~self._is_pinned]
        self._initial_worth = _INITIAL_WORTH * np.median(worth) if len(worth) else 0.0
        self._is_free, self.is_changed = is_silent.copy(), is_silent.copy()
        self._dissolved_count = 0

    def replace_groups(self, groups: Iterable[FoundGroup], row_count: int, dissolves: bool) -> None:
        """Install `groups`, found in `row_count` rows. `dissolves` removes unpinned others."""
        labels, new_groups = self._rows["groups"], []
        is_replaced = (np.bincount(labels)[labels] > 1) & ~self._is_pinned & dissolves
        is_dissolved = is_replaced & ~self._is_free
        for group in groups:
            latents = group.output.latents
            members = np.flatnonzero(np.isin(labels, labels[latents]))
            is_dissolved[members] = False
            # An unchanged group keeps its rows, which gradients have fitted to more data.
            is_unchanged = len(members) == len(latents) == group.output.span
            overlap = np.square(self._rows["encoder"][latents] @ group.output.axes[0]).sum()
            is_unchanged &= overlap > _MIN_UNCHANGED_OVERLAP
            if is_unchanged and np.ptp(labels[latents]) == 0 and not group.is_pinned:
                is_replaced[latents], self._rows["gates"][latents] = False, group.gate
            else:
                is_replaced[members] = True
                new_groups.append(group)
        self._remove(np.flatnonzero(is_replaced))
        self._dissolved_count = int(is_dissolved.sum())
        for output, gate, is_pinned in new_groups:
            latents = self._add_signed(output.axes, len(output.rows) / row_count, gate)
            if is_pinned:
                self._rows["worth"][latents] = np.inf
                self._remove_span(output.axes)

    def merge_opposites(self) -> None:
        """Replace each pair of opposite scalar latents by one signed latent."""
        labels = self._rows["groups"]
        is_scalar = np.bincount(labels)[labels] == 1
        pairs = find_decoder_neighbors(self._rows["encoder"], _MIN_LINE_COSINE)
        for pair in np.stack([pairs.first, pairs.second], 1)[pairs.value < 0]:
            if (is_scalar[pair] & ~self.is_changed[pair]).all():
                self._remove(pair)
                self._add_signed(
                    self._rows["encoder"][pair[:1]], self._rows["rates"][pair].sum(), 0
                )

    def count_required_latents(self) -> int:
        """Count the latents in use, and those of the groups that were dissolved."""
        return min(int((~self._is_free).sum()) + self._dissolved_count, len(self._is_free))

    def retire(self, count: int) -> None:
        """Remove the least useful scalar latents until `count` latents are free."""
        self._remove(self._select_cheapest(max(count, self._is_free.sum())))

    def finish(
        self, sample_directions: Callable[[int], Tensor], active_count: int, device: torch.device
    ) -> Edit:
        """Restart free latents along `sample_directions`, until `active_count` have a direction."""
        free = np.flatnonzero(self._is_free)
        rows = np.zeros_like(self._rows["encoder"][free])
        if (count := active_count - len(self._is_free) + len(free)) > 0:
            rows[:count] = sample_directions(count).cpu().numpy()
        self._write(free, rows, free, False, 0.0, np.where(rows.any(1), 0, np.inf))
        changed = torch.from_numpy(np.flatnonzero(self.is_changed))
        tensors = {name: torch.from_numpy(rows) for name, rows in self._rows.items()}
        edits = {name: tensor[changed].to(device) for name, tensor in tensors.items()}
        return Edit(changed.to(device), edits, {"gates": tensors["gates"].to(device)})

    def _remove(self, latents: Indices) -> None:
        self.is_changed[latents] = self._is_free[latents] = True

    def _remove_span(self, axes: Array) -> None:
        """Remove from the scalar atoms the part of a new group that they hold."""
        atoms = self._rows["encoder"]
        is_mixed = mark_overlapping_atoms(atoms, axes) & ~self._rows["signed"] & ~self._is_free
        atoms[is_mixed] = normalize_rows(atoms[is_mixed] - atoms[is_mixed] @ axes.T @ axes)
        self.is_changed |= is_mixed

    def _add_signed(self, rows: Array, rate: float, gate: float) -> Indices:
        """Write `rows` as one group and return its latents, or none if too few are available."""
        if len(latents := np.sort(self._select_cheapest(len(rows)))) < len(rows):
            return latents[:0]
        self._write(latents, rows, latents[0], True, rate, gate)
        return latents

    def _select_cheapest(self, count: int) -> Indices:
        """Select up to `count` latents: the free ones, then the least useful scalar ones."""
        costs = np.where(self.is_changed | self._rows["signed"], np.inf, self._rows["worth"])
        costs[self._is_free] = -np.inf
        latents = costs.argsort(kind="stable")[:count]
        return latents[costs[latents] < np.inf]

    def _write(
        self,
        latents: Indices,
        rows: Array,
        labels: Indices,
        is_signed: bool,
        rate: float,
        gates: Array | float,
    ) -> None:
        self.is_changed[latents], self._is_free[latents] = True, False
        values = (rows, labels, is_signed, self._initial_worth, rate, gates)
        for name, value in zip(_FIELDS, values, strict=True):
            self._rows[name][latents] = value
