"""Split and merge tests for fixed-size groups, for two local minima of gradient descent.

A group with unused rows captures a second feature, or one feature is divided among groups.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from manifold_sae.grouping.cofiring import find_correlated_pairs
from manifold_sae.ops import Codes

_MIN_MOMENT_ROWS = 40
_PRODUCT_CHUNK_SIZE = 2**19
_MIN_MERGE_CORRELATION = 0.2  # of the two groups' firing indicators
_MAX_MERGE_LOSS = 0.05  # a fraction of the two groups' energy
_MAX_SPLIT_OVERLAP = 0.2  # the halves of a circle overlap by 0.42, those of a sphere by more
_MIN_SPLIT_FRACTION = 0.15  # of a group's energy
_MIN_RELATIVE_VARIANCE = 0.05  # of the largest variance; an axis with less is unused


class FrameProposal(NamedTuple):
    """New decoder rows for one group."""

    latents: Tensor
    directions: Tensor
    """[size, d]: the principal axes of the output that the group should represent."""
    is_used: Tensor
    """[size], boolean: the axes with non-negligible variance."""


def propose_regrouping(codes: Codes, decoder: Tensor, groups: Tensor) -> list[FrameProposal]:
    """Propose splits and merges of groups from a sample's codes.

    Args:
        codes: The codes, [n, width].
        decoder: The decoder rows, [width, d].
        groups: Each latent's group, [width], numbered consecutively from 0.

    Returns:
        At most one proposal per group.
    """
    regrouping = _Regrouping(codes, decoder, groups)
    return [*regrouping.propose_splits(), *regrouping.propose_merges()]


class _Regrouping:
    def __init__(self, codes: Codes, decoder: Tensor, groups: Tensor) -> None:
        self.decoder, self.codes = decoder, codes.to_scipy().tocsc()
        self.sizes = torch.bincount(groups)
        self.latents = groups.argsort(stable=True).split(self.sizes.tolist())
        entry_groups = groups[codes.columns]
        self.energies = codes.values.new_zeros(len(self.sizes))
        self.energies.index_add_(0, entry_groups, codes.values**2)
        self.is_edited = torch.zeros_like(self.sizes, dtype=torch.bool)
        indices = codes.rows.cpu().numpy(), entry_groups.cpu().numpy()
        firings = np.ones(len(entry_groups), bool), indices
        shape = codes.row_count, len(self.sizes)
        self.is_active = scipy.sparse.csc_array(firings, shape).astype(np.float32)

    def propose_splits(self) -> Iterator[FrameProposal]:
        """Keep one subspace in its group, and move the other to a group of much lower energy."""
        splittable = self._find_splittable_groups()
        for group in self.energies.argsort(descending=True, stable=True).tolist():
            if (split_moments := splittable.get(group)) is None or self.is_edited[group]:
                continue
            smaller_energy = torch.einsum("hii->h", split_moments).min()
            usable = (self.sizes == self.sizes[group]) & ~self.is_edited
            min_energy, target = self.energies.where(usable, torch.inf).min(0)
            is_balanced = smaller_energy > _MIN_SPLIT_FRACTION * self.energies[group]
            if is_balanced and min_energy < smaller_energy / 2:
                frame = self.decoder[self.latents[group]]
                yield self._propose_frame(group, split_moments[0], frame)
                yield self._propose_frame(int(target), split_moments[1], frame)

    def propose_merges(self) -> Iterator[FrameProposal]:
        """Move the output of both groups to the larger one, and mark the other as unused."""
        pairs = find_correlated_pairs(self.is_active, _MIN_MERGE_CORRELATION)
        for pair in np.argsort(-pairs.value, kind="stable"):
            endpoints = int(pairs.first[pair]), int(pairs.second[pair])
            source, target = sorted(endpoints, key=lambda group: int(self.sizes[group]))
            latents = torch.cat([self.latents[target], self.latents[source]])
            basis, mixing = torch.linalg.qr(self.decoder[latents].T)
            values = self._gather_values(latents) @ mixing.T
            moments, size = values.T @ values, int(self.sizes[target])
            if self.is_edited[[target, source]].any() or len(values) < _MIN_MOMENT_ROWS:
                continue
            lost_fraction = torch.linalg.eigvalsh(moments)[:-size].sum() / moments.trace()
            does_fit = size < len(moments) and lost_fraction < _MAX_MERGE_LOSS
            if does_fit and find_exclusive_subspaces(values) is None:
                yield self._propose_frame(target, moments, basis.T)
                frame = self.decoder[self.latents[source]]
                yield self._propose_frame(source, frame.new_zeros(len(frame), len(frame)), frame)

    def _find_splittable_groups(self) -> dict[int, Tensor]:
        """Compute `find_exclusive_subspaces` by group, in batches of similar array shape."""
        buckets: dict[tuple[int, int], dict[int, Tensor]] = defaultdict(dict)
        # The smaller part has at most half the energy, and needs twice its target group's.
        for group in (self.energies > 4 * self.energies.min()).nonzero()[:, 0].tolist():
            count, size = (values := self._gather_values(self.latents[group])).shape
            if count >= _MIN_MOMENT_ROWS:
                buckets[count.bit_length(), size][group] = values
        splittable: dict[int, Tensor] = {}
        for (bits, size), members in buckets.items():
            groups, chunk_size = list(members), max(1, _PRODUCT_CHUNK_SIZE // (size**2 << bits))
            for start in range(0, len(groups), chunk_size):
                batch = groups[start : start + chunk_size]
                padded = pad_sequence([members[group] for group in batch], batch_first=True)
                split_moments, is_exclusive = _split_subspaces(padded)
                for index in is_exclusive.nonzero()[:, 0].tolist():
                    splittable[batch[index]] = split_moments[index]
        return splittable

    def _gather_values(self, latents: Tensor) -> Tensor:
        """Gather the dense codes of `latents` on the rows where any fires: [firings, latents]."""
        starts = self.codes.indptr
        slices = [slice(starts[latent], starts[latent + 1]) for latent in latents.tolist()]
        rows = [self.codes.indices[entries] for entries in slices]
        if len({latent_rows.tobytes() for latent_rows in rows}) == 1:  # identical firing rows
            dense = np.array([self.codes.data[entries] for entries in slices]).T
            return torch.from_numpy(dense).to(latents.device)
        firings = np.unique(np.concatenate(rows))
        values = np.zeros((len(firings), len(slices)), np.float32)
        for column, (entries, latent_rows) in enumerate(zip(slices, rows, strict=True)):
            values[firings.searchsorted(latent_rows), column] = self.codes.data[entries]
        return torch.from_numpy(values).to(latents.device)

    def _propose_frame(self, group: int, moments: Tensor, frame: Tensor) -> FrameProposal:
        """Propose the leading eigenvectors of `moments`, in the basis `frame`, for `group`."""
        self.is_edited[group] = True
        size = int(self.sizes[group])
        variances, axes = (part[..., -size:] for part in torch.linalg.eigh(moments))
        is_used = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
        return FrameProposal(self.latents[group], axes.T @ frame, is_used)


def find_exclusive_subspaces(values: Tensor) -> Tensor | None:
    """Test whether each row of a group's codes lies in one of two distinct subspaces.

    Args:
        values: The codes on the rows where the group fires, [n, size].

    Returns:
        The second moments of the two subspaces, [2, size, size], or None if the test fails.
    """
    split_moments, is_exclusive = _split_subspaces(values[None])
    return split_moments[0] if is_exclusive else None


def _split_subspaces(values: Tensor) -> tuple[Tensor, Tensor]:
    """Split each group's rows along the first principal axis of ŷŷᵀ, which is invariant to sign.

    Args:
        values: [groups, n, size], padded with zero rows.

    Returns:
        The second moments of the parts, [groups, 2, size, size], and whether they are exclusive.
    """
    energies = values.square().sum(-1, keepdim=True)
    products = (values[..., None] * values[..., None, :]).flatten(2)
    mean = products.sum(1, keepdim=True) / energies.sum(1, keepdim=True)
    centered = (products - mean * energies) / energies.sqrt().where(energies > 0, 1)
    side = centered @ torch.linalg.eigh(centered.mT @ centered).eigenvectors[..., -1:] > 0
    split_moments = torch.cat([side, ~side], -1).mT.to(values.dtype) @ products
    overlap = torch.cosine_similarity(split_moments[:, 0], split_moments[:, 1], dim=1)
    is_exclusive = split_moments.any(-1).all(-1) & (overlap <= _MAX_SPLIT_OVERLAP)
    return split_moments.unflatten(2, (values.shape[2], -1)), is_exclusive
