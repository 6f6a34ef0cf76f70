"""A source of synthetic activations with ground truth."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, lock_output_directory
from manifold_sae.core.limits import to_count
from manifold_sae.core.resources import require_memory
from manifold_sae.core.seeds import derive_seed
from manifold_sae.core.tensors import hash_tensors, write_tensors
from manifold_sae.manifolds.fingerprint import fingerprint_manifolds
from manifold_sae.ops import Codes, CsrIndices, top_per_row
from manifold_sae.ops.products import spmm_add_
from manifold_sae.ops.random import derive_keys, sample_normal, sample_uniform
from manifold_sae.saes import SAE
from manifold_sae.sources import Source
from manifold_sae.sources.device import get_device_block_size
from manifold_sae.worlds.anisotropy import Anisotropy
from manifold_sae.worlds.directions import compute_node_ids, compute_superposition
from manifold_sae.worlds.display import render_world_card
from manifold_sae.worlds.distribution import FeatureDistribution
from manifold_sae.worlds.oracle import build_oracle_sae
from manifold_sae.worlds.positions import Positions, PositionSampler
from manifold_sae.worlds.sampler import draw_firings
from manifold_sae.worlds.spec import Placement, WorldSpec
from manifold_sae.worlds.truth import Batch, Firings, TrueManifold

SPEC_FILE = "world.json"
WEIGHTS_FILE = "world.safetensors"
_COPULA, _FIRINGS, _POSITIONS, _NOISE, _LOG_NORMAL = range(5)
_PRIORITY_CHUNK_SIZE = 2**25
_ROW_OVERHEAD_BYTES = 48  # a lower bound for a row's index, keys and codes
_CARD_ROWS, _PLANTED_CARD_ROWS = 8192, 32_768  # planted features are rarer

type ManifoldSample = tuple[list[int], Codes, Positions]
"""The indices of the manifolds that share a placement, their firings, and each firing's point."""


def compute_checksum(spec: WorldSpec, tensors: dict[str, Tensor]) -> str:
    """Hash a spec with its tensors. Loading verifies it, since the kernels do no bounds checks."""
    return hash_tensors(tensors | {spec.digest(): torch.empty(0)})


class World(Source):
    """Synthetic activations: scalar features, manifolds, a bias and noise."""

    has_complete_truth: ClassVar[bool] = True
    """Whether the known features account for all structure in the rows."""

    def __init__(
        self,
        spec: WorldSpec,
        seed: int | None,
        distribution: FeatureDistribution,
        dictionary: Tensor,
        bias: Tensor,
    ) -> None:
        """Create a world from its tensors.

        Args:
            spec: The world's spec.
            seed: The build seed, or None for an imported world, which `spec` does not determine.
            distribution: The firing distribution of the nodes.
            dictionary: The scalar directions, then the manifolds' frames, [direction_count, d].
                Like `bias`, it already includes the matrix of `spec.spectrum`.
            bias: [d].
        """
        self.spec, self.seed, self.distribution = spec, seed, distribution
        self.dictionary, self.bias = dictionary, bias
        self.d = dictionary.shape[1]
        self.directions, *frames = dictionary.split([spec.scalars.count, *spec.manifold_spans])
        self.manifolds = list(map(TrueManifold, spec.manifold_names, spec.manifolds, frames))
        self.node_ids = compute_node_ids(spec).to(self.device)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def device(self) -> torch.device:
        return self.dictionary.device

    @property
    def block(self) -> int:
        return super().block if self.dictionary.is_cpu else get_device_block_size(self.d)

    def __repr__(self) -> str:
        counts = f"scalars={len(self.directions)}, manifolds={len(self.manifolds)}"
        return f"World({self.name!r}, seed={self.seed}, d={self.d}, {counts})"

    def _repr_html_(self) -> str:
        if self.has_complete_truth:
            return render_world_card(self.spec, self.seed, self.sample(_CARD_ROWS))
        training = self.get_split("training")  # the largest split shows the most points
        batch = training.generate_batch(0, 0, training.distinct(_PLANTED_CARD_ROWS))
        return render_world_card(self.spec, self.seed, batch, self.describe(1)["background"])

    def sample(self, n: int, seed: int = 0) -> Batch:
        """Sample rows with their ground truth, independently of the training and evaluation rows.

        Args:
            n: The number of rows.
            seed: The sampling seed.

        Returns:
            The rows, [n, d], with their scalar and manifold firings.
        """
        if (n := to_count(n, "the row count n")) < 0:
            raise UserError(f"cannot sample {n} rows: n must be non-negative")
        require_memory(n * (4 * self.d + _ROW_OVERHEAD_BYTES), f"a sample of {n:,} rows")
        return self.get_split("selection").generate_batch(derive_seed(seed, "sample"), 0, n)

    def get_split(self, name: str) -> Self:
        """Return the world whose streams hold the split `name`: training, selection or test.

        The streams of a synthetic world never share a row, so it is its own split.
        """
        return self

    def rows(self, key: int, start: int, count: int) -> Tensor:
        return self._generate_rows(key, start, count)[0]

    def generate_batch(self, key: int, start: int, count: int) -> Batch:
        """Return the rows of `rows(key, start, count)` with their ground truth."""
        x, scalars, samples = self._generate_rows(key, start, count)
        firings = {}
        for members, fired, positions in samples:
            for index in members:
                is_member = fired.columns == len(self.directions) + index
                parts = (fired.rows, fired.values, positions.points, positions.embedded)
                tensors = (part[is_member] for part in parts)
                firings[index] = Firings(self.manifolds[index], count, *tensors)
        return Batch(x, scalars, [firings[index] for index in sorted(firings)])

    def _generate_rows(
        self, key: int, start: int, count: int
    ) -> tuple[Tensor, Codes, list[ManifoldSample]]:
        row_indices = torch.arange(start, start + count, device=self.device)
        keys = derive_keys(derive_seed(key, "world", str(self.seed)), row_indices)
        scalars, samples = self._sample_features(keys)
        if self.spec.noise:
            x = sample_normal(derive_keys(keys, _NOISE), self.d, std=self.spec.noise)
            if self._anisotropy:  # `dictionary` and `bias` already include it
                x = self._anisotropy.transform_rows(x)
            x.add_(self.bias)
        else:
            x = self.bias.repeat(count, 1)
        for codes in self._iterate_codes(scalars, samples):
            spmm_add_(codes, self.dictionary, x)
        return x, scalars, samples

    def _sample_features(self, keys: Tensor) -> tuple[Codes, list[ManifoldSample]]:
        """Sample the scalars' codes and the manifolds' firings of the rows with `keys`, [n]."""
        shared = sample_normal(derive_keys(keys, _COPULA), self.distribution.factors.shape[1])
        nodes = self._sample_firings(derive_keys(keys, _FIRINGS), shared)
        if self._log_stds is not None:
            nodes = self._apply_log_normal(nodes, derive_keys(keys, _LOG_NORMAL), self._log_stds)
        scalars, samples = nodes, []
        if self.manifolds:
            is_scalar = nodes.columns < len(self.directions)
            scalars = nodes.filter_entries(is_scalar)
            position_keys = derive_keys(keys, _POSITIONS)
            samples = list(
                self._sample_positions(nodes.filter_entries(~is_scalar), position_keys, shared)
            )
        pattern = CsrIndices(scalars.pattern.offsets, scalars.columns, len(self.directions))
        return Codes(pattern, scalars.values), samples

    def _iterate_codes(self, scalars: Codes, samples: list[ManifoldSample]) -> Iterator[Codes]:
        """Yield codes over the rows of `dictionary`, whose decoded sum is the rows' features."""
        yield scalars
        for _, fired, positions in samples:
            span = positions.observed.shape[1]
            first = torch.searchsorted(self.node_ids, fired.columns)
            columns = (first[:, None] + torch.arange(span, device=self.device)).flatten()
            entries = CsrIndices(fired.pattern.offsets * span, columns, len(self.dictionary))
            yield Codes(entries, (fired.values[:, None] * positions.observed).flatten())

    def _sample_firings(self, keys: Tensor, shared: Tensor) -> Codes:
        distribution, active = self.distribution, self.spec.active
        if active is None:
            return draw_firings(distribution, keys, shared)
        chunk_size = max(1, _PRIORITY_CHUNK_SIZE // len(distribution.rates))
        if len(keys) > chunk_size:
            chunks = keys.split(chunk_size)
            return Codes.concatenate([self._sample_firings(chunk, shared) for chunk in chunks])
        # Efraimidis–Spirakis: the top k of log(u) / rate are a weighted sample without replacement.
        priorities = sample_uniform(keys, len(distribution.rates)).log_().div_(distribution.rates)
        selected = top_per_row(priorities, torch.zeros_like(distribution.rates), active)
        noise = sample_normal(keys, active, len(distribution.rates)).flatten()
        values = distribution.means[selected.columns] + distribution.stds[selected.columns] * noise
        return selected.with_values(values).filter_entries(values > 0)

    def _apply_log_normal(self, nodes: Codes, keys: Tensor, log_stds: Tensor) -> Codes:
        """Multiply each magnitude by its log-normal factor, and by those that scale its parents."""
        distribution, keys, node = self.distribution, keys[nodes.rows], nodes.columns
        log_factors = torch.zeros_like(nodes.values)
        for _ in distribution.levels:
            log_std = log_stds[node].where(node >= 0, 0)
            noise = sample_normal(derive_keys(keys, node), 1)[:, 0]
            log_factors += log_std * (noise - log_std / 2)
            node = distribution.parents[node].where((node >= 0) & distribution.scaled[node], -1)
        return nodes.with_values(nodes.values * log_factors.exp())

    @cached_property
    def _log_stds(self) -> Tensor | None:
        """The `log_std` of each node, or None if all are 0."""
        scalars = self.spec.scalars
        values = [scalars.log_std] * scalars.count + [m.log_std for m in self.spec.manifolds]
        return torch.tensor(values, device=self.device) if any(values) else None

    @cached_property
    def _anisotropy(self) -> Anisotropy | None:
        spectrum = self.spec.spectrum
        return Anisotropy.from_spectrum(spectrum, self.d, self.device) if spectrum else None

    def _sample_positions(
        self, nodes: Codes, keys: Tensor, shared: Tensor
    ) -> Iterator[ManifoldSample]:
        """Sample the points of manifold firings, in one call for each distinct placement."""
        samplers, sampler_ids = self._samplers
        firing_sampler_ids = sampler_ids[nodes.columns - len(self.directions)]
        for sampler_id, (sampler, members) in enumerate(samplers):
            fired, latent = nodes.filter_entries(firing_sampler_ids == sampler_id), None
            if follows := sampler.placement.follows:
                factor = self.distribution.factors[follows.scalar]
                latent = (shared[fired.rows] * factor).sum(1) / factor.norm()
            firing_keys = derive_keys(keys[fired.rows], fired.columns)
            yield members, fired, sampler.sample_positions(firing_keys, latent)

    @cached_property
    def _samplers(self) -> tuple[list[tuple[PositionSampler, list[int]]], Tensor]:
        groups: dict[Placement, list[int]] = defaultdict(list)
        for index, manifold in enumerate(self.spec.manifolds):
            groups[manifold.placement].append(index)
        sampler_ids = self.node_ids.new_empty(len(self.manifolds))
        for sampler_id, members in enumerate(groups.values()):
            sampler_ids[members] = sampler_id
        return [(PositionSampler(p, self.device), m) for p, m in groups.items()], sampler_ids

    def to(self, device: torch.device) -> Self:
        if device == self.device:
            return self
        tensors = {
            name: tensor.to(device) for name, tensor in self.distribution.get_tensors().items()
        }
        dictionary, bias = self.dictionary.to(device), self.bias.to(device)
        return type(self)(self.spec, self.seed, FeatureDistribution(**tensors), dictionary, bias)

    def hide_scalars(self, indices: Tensor) -> Self:
        """Return a copy whose rows omit the scalars at `indices`, with the same firings."""
        hidden = copy.copy(self)
        hidden.dictionary = self.dictionary.index_fill(0, indices, 0)
        hidden.directions = hidden.dictionary[: len(self.directions)]
        vars(hidden).pop("superposition", None)
        return hidden

    @cached_property
    def superposition(self) -> float:
        """The mean of each direction's maximum |cosine| with a direction of another feature."""
        return compute_superposition(self.dictionary, self.node_ids)

    def oracle_sae(self) -> SAE:
        """Build an SAE with the true dictionary and groups, and a greedy, label-free encoder.

        Returns:
            A frozen SAE, whose scores are a reference upper bound for trained SAEs.
        """
        truth = self.generate_batch(derive_seed(0, "oracle"), 0, 1024)
        whitening = self._anisotropy.compute_inverse() if self._anisotropy else None
        return build_oracle_sae(
            self.spec, self.dictionary, self.bias, self.distribution.means, truth.l0, whitening
        )

    def describe(self, samples: int = 20_000) -> dict[str, Any]:
        """Measure summary statistics of the world.

        Args:
            samples: The number of rows from which the rates and L0 are estimated.

        Returns:
            JSON data: `name`, `seed`, `d`, `scalars`, `true_l0`, `superposition` and `manifolds`.
        """
        samples = self.get_split("selection").distinct(samples)
        batch = self.sample(samples)
        manifolds = [
            {
                "name": firings.manifold.name,
                "kind": firings.manifold.shape.kind,
                "intrinsic_dim": firings.manifold.shape.intrinsic_dim,
                "span": firings.manifold.shape.span,
                "points": firings.manifold.spec.points,
                "parent": firings.manifold.spec.parent,
                "rate": len(firings.rows) / samples,
            }
            for firings in batch.manifolds
        ]
        return {
            "name": self.name,
            "seed": self.seed,
            "d": self.d,
            "scalars": len(self.directions),
            "true_l0": batch.l0,
            "superposition": self.superposition,
            "manifolds": manifolds,
        }

    def identity(self) -> dict[str, Any]:
        content = self.spec.digest() if self.seed is not None else hash_tensors(self._get_tensors())
        identity = {"world": self.name, "seed": self.seed, "digest": content}
        code = fingerprint_manifolds(self.spec.to_dict())
        return identity | ({"manifold_code": code} if code else {})

    def save(self, path: PathLike) -> None:
        """Save the world's spec and tensors.

        Args:
            path: A directory that is new, empty, or already contains this world.
        """
        with lock_output_directory(path, "world", self._build_record()) as directory:
            write_tensors(directory / WEIGHTS_FILE, self._get_tensors())

    def _build_record(self) -> dict[str, Any]:
        checksum = compute_checksum(self.spec, self._get_tensors())
        return {"identity": self.identity(), "spec": self.spec.to_dict(), "checksum": checksum}

    def _get_tensors(self) -> dict[str, Tensor]:
        return self.distribution.get_tensors() | {"dictionary": self.dictionary, "bias": self.bias}
