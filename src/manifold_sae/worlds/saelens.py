"""Import of a SAELens SyntheticModel directory as a world."""

from collections import deque
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_json
from manifold_sae.core.tensors import as_float32, read_tensors
from manifold_sae.worlds.distribution import FeatureDistribution
from manifold_sae.worlds.spec import Scalars, WorldSpec
from manifold_sae.worlds.world import World

CONFIG_FILE = "synthetic_model_config.json"


def read_synthetic_model(directory: Path) -> World:
    """Load a SAELens SyntheticModel `directory` as a world whose `seed` is None."""
    config, weights = read_json(directory / CONFIG_FILE), directory / "synthetic_model.safetensors"
    stored = {
        name: as_float32(t, f"{weights}: {name}") for name, t in read_tensors(weights).items()
    }
    for name in ("feature_vectors", "bias", "firing_probabilities"):
        if name not in stored:
            raise UserError(f"{weights} has no tensor '{name}'")
    count, d = stored["feature_vectors"].shape
    means, stds = (
        stored[key]
        if key in stored
        else _generate_legacy_magnitudes(config, key, default, count, directory)
        for key, default in (("mean_firing_magnitudes", 1.0), ("std_firing_magnitudes", 0.0))
    )
    hierarchy = directory / "hierarchy.json"
    roots = read_json(hierarchy)["roots"] if hierarchy.exists() else []
    trees = _flatten_hierarchy(roots, count, hierarchy)
    rates = stored["firing_probabilities"]
    factors = stored.get("correlation_factor", torch.zeros(count, 0))
    if any(len(tensor) != count for tensor in (rates, factors, means, stds)):
        raise UserError(f"{weights}: every per-feature tensor must have {count} rows")
    if "correlation_diag" in stored:  # a user-supplied covariance may have non-unit variances
        marginal_std = (factors.square().sum(1) + stored["correlation_diag"]).sqrt()
        factors = factors / marginal_std[:, None]
        rates = torch.special.ndtr(torch.special.ndtri(rates.double()) / marginal_std).float()
    distribution = FeatureDistribution(rates, factors, means, stds, *trees)
    spec = WorldSpec(name="saelens", d=d, scalars=Scalars(count=count))
    return World(spec, None, distribution, stored["feature_vectors"], stored["bias"])


def _generate_legacy_magnitudes(
    config: dict[str, Any], key: str, default: float, count: int, directory: Path
) -> Tensor:
    """Regenerate magnitudes from the config, as SAELens does for older files that omit them."""
    setting, seed = config.get(key, default), config.get("seed")
    if not isinstance(setting, dict):
        return torch.full((count,), float(setting))
    match setting.get("generator_name"):
        case "constant":
            return torch.full((count,), float(setting["value"]))
        case "linear":
            return torch.linspace(setting["start"], setting["end"], count)
        case "exponential":
            ratio = setting["end"] / setting["start"]
            return setting["start"] * ratio ** torch.linspace(0, 1, count)
        case "folded_normal" if seed is not None:
            generator = torch.Generator().manual_seed(seed + (1 if key.startswith("std") else 2))
            noise = torch.randn(count, generator=generator)
            values = (setting["mean"] + setting["std"] * noise).abs()
            return values.clamp(setting.get("min_value") or 0.0, setting.get("max_value"))
    raise UserError(f"{directory} stores no {key}, and they cannot be generated from {setting}")


def _flatten_hierarchy(roots: list[dict[str, Any]], count: int, path: Path) -> tuple[Tensor, ...]:
    """Return the parents, exclusion groups and scaling flags. A featureless node is skipped."""
    parents, exclusion_group_ids, scaled = [-1] * count, [-1] * count, [False] * count
    queue = deque((root, -1, -1, False) for root in roots)
    seen: set[int] = set()
    group_ids: dict[int, int] = {}
    while queue:
        node, parent, group, is_scaled = queue.popleft()
        feature = node.get("feature_index")
        if feature is not None:
            if feature in seen or feature not in range(count):
                raise UserError(f"{path}: feature {feature} is repeated or out of range")
            seen.add(feature)
            parents[feature], scaled[feature], parent = parent, is_scaled, feature
            if group >= 0:
                exclusion_group_ids[feature] = group_ids.setdefault(group, feature)
        group = id(node) if node.get("mutually_exclusive_children") else -1
        is_scaled = bool(node.get("scale_children_by_parent"))
        queue.extend((child, parent, group, is_scaled) for child in node.get("children", []))
    return torch.tensor(parents), torch.tensor(exclusion_group_ids), torch.tensor(scaled)
