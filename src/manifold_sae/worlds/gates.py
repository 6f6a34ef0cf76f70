"""Construction of a `FeatureDistribution` from a spec: rates, magnitudes, trees and the copula."""

import torch
from torch import Tensor

from manifold_sae.core.seeds import create_generator
from manifold_sae.worlds.distribution import FeatureDistribution
from manifold_sae.worlds.spec import Trees, WorldSpec, Zipf

_MAX_SHARED_VARIANCE = 0.99


def build_distribution(spec: WorldSpec, seed: int) -> FeatureDistribution:
    """Build the firing distribution of a world.

    Args:
        spec: The world's spec.
        seed: The world's seed.

    Returns:
        The distribution over its nodes: first the scalars, then the manifolds.
    """
    count, node_count = spec.scalars.count, spec.scalars.count + len(spec.manifolds)
    parents = torch.full((node_count,), -1)
    exclusion_group_ids = parents.clone()
    scalar_rates = _compute_zipf_rates(spec.scalars.rates, count, seed)
    marginal_rates = torch.cat([scalar_rates, _compute_manifold_rates(spec, seed)])
    rates = marginal_rates.clone()
    if spec.trees:
        parents[:count] = _build_parent_indices(spec.trees, count)
        if spec.trees.exclusive:
            exclusion_group_ids[:count] = parents[:count]
        if spec.trees.compensated:
            rates = _compensate_rates(marginal_rates, parents, spec.trees.exclusive)
        else:  # a child's marginal rate is then lower, which affects manifolds under it
            for _ in range(spec.trees.depth):
                marginal_rates = torch.where(parents < 0, rates, rates * marginal_rates[parents])
    names = spec.manifold_names
    for node, manifold in enumerate(spec.manifolds, count):
        if manifold.parent is not None:
            parent_id = manifold.parent
            parent = parent_id if isinstance(parent_id, int) else count + names.index(parent_id)
            parents[node] = parent
            marginal_rates[node] = min(marginal_rates[node], marginal_rates[parent])
            rates[node] = marginal_rates[node] / marginal_rates[parent]
    means, stds = _sample_magnitude_parameters(spec, seed)
    scaled = (parents >= 0) & bool(spec.trees and spec.trees.scaled)
    factors = _sample_copula_factors(spec, node_count, seed)
    return FeatureDistribution(rates, factors, means, stds, parents, exclusion_group_ids, scaled)


def _compute_zipf_rates(spec: Zipf, count: int, seed: int) -> Tensor:
    curve = torch.arange(1, count + 1, dtype=torch.float64) ** -spec.exponent
    if count > 1:
        curve = (curve - curve[-1]) / (1 - curve[-1])
    rates = (spec.min + (spec.max - spec.min) * curve).float()
    if spec.shuffled:
        return rates[torch.randperm(count, generator=create_generator(seed, "rates"))]
    return rates


def _build_parent_indices(spec: Trees, count: int) -> Tensor:
    """Return each scalar's parent index, or −1, with the nodes numbered breadth-first."""
    end = min(count, spec.roots * sum(spec.branching**level for level in range(spec.depth + 1)))
    parents = torch.full((count,), -1)
    parents[spec.roots : end] = torch.arange(end - spec.roots) // spec.branching
    return parents


def _compensate_rates(rates: Tensor, parents: Tensor, exclusive: bool) -> Tensor:
    compensated = rates / rates[parents]
    if exclusive:
        siblings = torch.bincount(parents + 1, rates)[parents + 1] - rates
        compensated *= 1 + siblings / rates[parents]
    return torch.where(parents < 0, rates, compensated.clamp(max=1))


def _compute_manifold_rates(spec: WorldSpec, seed: int) -> Tensor:
    rates = torch.tensor([manifold.rate or 0.0 for manifold in spec.manifolds])
    rates[rates == 0] = _compute_zipf_rates(spec.manifold_rates, int((rates == 0).sum()), seed)
    return rates


def _sample_magnitude_parameters(spec: WorldSpec, seed: int) -> tuple[Tensor, Tensor]:
    scalars = spec.scalars
    means = torch.linspace(*scalars.means, scalars.count).tolist()
    std_noise = torch.randn(scalars.count, generator=create_generator(seed, "stds"))
    stds = (scalars.std + scalars.std_spread * std_noise).abs().tolist()
    draws = torch.rand(len(spec.manifolds), generator=create_generator(seed, "magnitudes")).tolist()
    for manifold, draw in zip(spec.manifolds, draws, strict=True):
        magnitude = manifold.magnitude
        low, high = magnitude if isinstance(magnitude, tuple) else (magnitude, magnitude)
        means.append(low + (high - low) * draw)
        stds.append(means[-1] / 10 if manifold.std is None else manifold.std)
    return torch.tensor(means), torch.tensor(stds)


def _sample_copula_factors(spec: WorldSpec, node_count: int, seed: int) -> Tensor:
    if spec.correlation is None:
        return torch.zeros(node_count, 0)
    generator = create_generator(seed, "copula")
    factors = torch.randn(node_count, spec.correlation.rank, generator=generator)
    return (factors * spec.correlation.scale).renorm(2, 0, _MAX_SHARED_VARIANCE**0.5)
