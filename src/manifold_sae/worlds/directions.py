"""Construction of a world's feature directions, and measurement of their superposition."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.optim.adam import adam

from manifold_sae.core.errors import UserError
from manifold_sae.core.resources import require_memory
from manifold_sae.core.seeds import create_generator
from manifold_sae.ops import matmul_no_grad
from manifold_sae.worlds.spec import Clusters, WorldSpec

_RELATIVE_TOLERANCE = 0.03
_PROBE_COUNT = 2048
_MAX_STEPS = 2000
_ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
_ADAM_OPTIONS |= {"amsgrad": False, "maximize": False, "fused": True}


def build_directions(spec: WorldSpec, seed: int) -> Tensor:
    """Build the dictionary of a world.

    Args:
        spec: The world's spec.
        seed: The world's seed.

    Returns:
        [direction_count, d]: a unit row per scalar, then each manifold's orthonormal frame.
    """
    if spec.superposition is not None:
        return _build_with_superposition(spec, spec.superposition, seed)
    directions = _sample_directions(spec, spec.d, seed)
    if spec.orthogonalisation and spec.scalars.count:
        scalars = directions[: spec.scalars.count]
        steps = _iterate_orthogonalization(scalars, spec.orthogonalisation.rate)
        scalars.copy_(normalize(next(islice(steps, spec.orthogonalisation.steps, None))))
    if spec.scalars.clusters:
        _apply_clusters_(spec.scalars.clusters, directions[: spec.scalars.count], seed)
    _apply_overlaps_(spec, directions[spec.scalars.count :].split(spec.manifold_spans))
    return directions


def build_colored_directions(spec: WorldSpec, seed: int, covariance_root: Tensor) -> Tensor:
    """Build a dictionary as `build_directions` does, from Gaussian rows times Σ^½, [d, d]."""
    directions = _sample_directions(spec, spec.d, seed).double() @ covariance_root
    directions = _normalize_directions(spec, directions).float()
    _apply_overlaps_(spec, directions[spec.scalars.count :].split(spec.manifold_spans))
    return directions


def _apply_clusters_(clusters: Clusters, scalars: Tensor, seed: int) -> None:
    """Rotate in place each of the unit rows `scalars` toward the random center of its cluster."""
    generator = create_generator(seed, "clusters")
    cluster_count = max(1, len(scalars) // clusters.size)
    cluster_ids = torch.randperm(len(scalars), generator=generator) % cluster_count
    centers = normalize(torch.randn(cluster_count, scalars.shape[1], generator=generator))
    centers = centers[cluster_ids]
    if subspaces := clusters.subspaces:
        for cluster_id in range(round(subspaces.fraction * cluster_count)):
            is_member = cluster_ids == cluster_id
            axes = torch.randn(subspaces.rank, scalars.shape[1], generator=generator)
            weights = torch.randn(int(is_member.sum()), subspaces.rank, generator=generator)
            scalars[is_member] *= (1 - subspaces.energy) ** 0.5
            scalars[is_member] += subspaces.energy**0.5 * normalize(weights @ axes)
    residuals = normalize(scalars - (scalars * centers).sum(1, keepdim=True) * centers)
    mixed = clusters.cosine**0.5 * centers + (1 - clusters.cosine) ** 0.5 * residuals
    scalars.copy_(normalize(mixed))


def _apply_overlaps_(spec: WorldSpec, frames: Sequence[Tensor]) -> None:
    """Rotate in place each frame that has `overlaps` toward the frame that it references."""
    for manifold, frame in zip(spec.manifolds, frames, strict=True):
        if overlaps := manifold.overlaps:
            other = frames[spec.manifold_names.index(overlaps.manifold)]
            orthogonal = torch.linalg.qr((frame - frame @ other.T @ other).T).Q.T
            frame.copy_(overlaps.cosine * other + (1 - overlaps.cosine**2) ** 0.5 * orthogonal)


def compute_node_ids(spec: WorldSpec) -> Tensor:
    """Return the node index, [direction_count], of each direction."""
    return torch.repeat_interleave(torch.tensor([1] * spec.scalars.count + spec.manifold_spans))


def compute_superposition(
    directions: Tensor, node_ids: Tensor, probe_count: int | None = None
) -> float:
    """Compute the mean of each direction's maximum |cosine| with a direction of another node.

    Args:
        directions: [n, d].
        node_ids: The node index of each direction, [n].
        probe_count: If given, estimate the mean from about this many directions.

    Returns:
        The mean, in [0, 1].
    """
    stride = -(-len(directions) // (probe_count or len(directions)))
    probe_indices = torch.arange(0, len(directions), stride)
    normalized = normalize(directions)
    max_cosines = [
        matmul_no_grad(normalized[rows], normalized, "float32")
        .abs_()
        .masked_fill_(node_ids[rows, None] == node_ids, 0)
        .amax(1)
        for rows in probe_indices.split(max(1, 2**23 // len(directions)))
    ]
    return float(torch.cat(max_cosines).mean())


def _sample_directions(spec: WorldSpec, d: int, seed: int) -> Tensor:
    require_memory(12 * spec.direction_count * d, f"building the world '{spec.name}' at d={d:,}")
    scalars = torch.randn(spec.scalars.count, d, generator=create_generator(seed, "directions"))
    frames = torch.randn(sum(spec.manifold_spans), d, generator=create_generator(seed, "frames"))
    return _normalize_directions(spec, torch.cat([scalars, frames]))


def _normalize_directions(spec: WorldSpec, rows: Tensor) -> Tensor:
    """Normalize the scalar directions, and project each frame to the nearest orthonormal frame."""
    scalars, *frames = rows.split([spec.scalars.count, *spec.manifold_spans])
    parts = [torch.linalg.svd(frame, full_matrices=False) for frame in frames]
    return torch.cat([normalize(scalars), *(part.U @ part.Vh for part in parts)])


def _iterate_orthogonalization(directions: Tensor, learning_rate: float) -> Iterator[Tensor]:
    """Yield the initial rows, then each Adam iterate on Σ_{i≠j}(d_i·d_j)² + N·Σ(‖d_i‖² − 1)².

    The gradient uses the d×d Gram matrix, and never the N×N one.
    """
    rows = directions.clone()
    # `torch.optim.Adam` imports torch's compiler, which is slower than building a small world.
    state: tuple[list[Tensor], list[Tensor], list[Tensor], list[Tensor]]
    state = [torch.zeros_like(rows)], [torch.zeros_like(rows)], [], [torch.zeros(())]
    while True:
        yield rows
        squared = rows.norm(dim=1, keepdim=True).square()
        gradient = matmul_no_grad(rows, 4 * matmul_no_grad(rows.T, rows.T, "float32"), "float32")
        gradient.addcmul_(rows, len(rows) * (squared - 1) - squared, value=4)
        adam([rows], [gradient], *state, lr=learning_rate, **_ADAM_OPTIONS)


def _build_with_superposition(spec: WorldSpec, target: float, seed: int) -> Tensor:
    """Find the largest d whose superposition is at least `target`, then orthogonalize."""
    node_ids = compute_node_ids(spec)
    min_d, max_d = max([2, *spec.manifold_spans]), max(spec.d, len(node_ids))
    d = spec.d
    for _ in range(4):  # superposition scales approximately as d^−½
        measured = compute_superposition(_sample_directions(spec, d, seed), node_ids, _PROBE_COUNT)
        d = min(max(int(d * (measured / target) ** 2), min_d), max_d)
    iterates = _iterate_orthogonalization(_sample_directions(spec, d, seed), 0.002 * target)
    for rows in islice(iterates, _MAX_STEPS):
        directions = _normalize_directions(spec, rows)
        measured = compute_superposition(directions, node_ids, _PROBE_COUNT)
        if measured <= target:
            break
    if abs(measured - target) > _RELATIVE_TOLERANCE * target:
        raise UserError(
            f"superposition={target} cannot be reached with {len(node_ids)} directions; "
            f"the nearest is {measured:.3f}, at d={d}"
        )
    return directions
