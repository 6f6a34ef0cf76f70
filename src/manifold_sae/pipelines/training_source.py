"""Resolution of a command's SOURCE and planting, with defaults from an SAE's run directory."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_document
from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.sources import ArraySource, Source
from manifold_sae.worlds import World, open_source, plant
from manifold_sae.worlds.presets import PLANTING_PRESETS, get_preset, is_preset

NO_PLANTING = "none"

_PLACEHOLDER_DIMENSION = 1024


class ScoredSource(NamedTuple):
    """An opened source, its name and planting, and how it differs from the training world."""

    source: Source
    name: str
    planting: str | None
    warnings: list[str]


def validate_training_settings(arch: str, settings: dict[str, Any]) -> RunConfig:
    """Validate `arch` and `settings` against placeholder rows, before a slow source is opened."""
    placeholder = ArraySource.from_data(torch.zeros(1, _PLACEHOLDER_DIMENSION))
    return RunConfig.from_settings(placeholder, arch, settings)


def open_planted_source(name: str, planting: str | None, world_seed: int) -> Source:
    """Open a world or stored activations, and add the features of `planting` if it is given.

    Args:
        name: A world or a path.
        planting: A planting preset, a TOML file or a saved planted world. None or "none" adds no
            features.
        world_seed: The seed of the planting, or without one, of a world's preset or spec.

    Returns:
        The source.
    """
    if planting is None or planting.lower() == NO_PLANTING:
        return open_source(name, world_seed)
    return plant(name, planting, world_seed)


def resolve_source(
    sae_path: str, name: str | None, world_seed: int | None, planting: str | None = None
) -> ScoredSource:
    """Open the source for the SAE at `sae_path`.

    Args:
        sae_path: Anything that `load_sae` accepts.
        name: A world or a path. Defaults to the preset that the run was trained on.
        world_seed: Defaults to the run's world seed, since another seed builds another world.
        planting: As for `open_planted_source`. Defaults to the run's own planting preset, if
            `name` is the run's background.

    Returns:
        The source, with a warning if the run was trained on another planted world.
    """
    record = Path(sae_path, "run.json").expanduser()
    identity = read_document(record, "run")["source"] if record.is_file() else {}
    if name is None:
        name = _get_training_preset(sae_path, identity)
    seed = (identity.get("seed") if world_seed is None else world_seed) or 0
    source = open_planted_source(name, planting, seed)
    if "background" not in identity:
        return ScoredSource(source, name, planting, [])
    if planting is None and not isinstance(source, World):
        planting, source = identity["world"], _plant_as_trained(sae_path, identity, source, seed)
    return ScoredSource(source, name, planting, _list_mismatch_warnings(identity, source))


def _get_training_preset(sae_path: str, identity: dict[str, Any]) -> str:
    name = identity.get("world", "")
    if is_preset(name) and get_preset(name).digest() == identity["digest"]:
        return name
    if "background" in identity:
        reason = f"was trained on {_describe_planted_world(identity)}; give those activations"
    elif "rows" in identity:
        reason = f"was trained on {identity['rows']:,} stored rows, not on a preset"
    elif "buffer_size" in identity:
        reason = f"was trained on a stream from {identity['model']}; run `msae collect --sae`"
    elif identity:
        reason = f"was trained on the custom world '{name}', not on a preset"
    else:
        reason = "is not a run directory, so its training data is unknown"
    raise UserError(f"SOURCE is required: {sae_path} {reason}")


def _plant_as_trained(sae_path: str, identity: dict[str, Any], rows: Source, seed: int) -> World:
    """Plant the run's preset in `rows`, or raise an error that names the required option."""
    name = identity["world"]
    if rows.identity()["digest"] != identity["background"]["digest"]:
        reason = "SOURCE has other rows; give that background, or --plant PRESET|TOML"
    else:
        world = plant(rows, name, seed) if name in PLANTING_PRESETS else None
        if world and world.identity()["digest"] == identity["digest"]:
            return world
        reason = "that planting is not a preset; give its spec with --plant TOML"
    raise UserError(
        f"{sae_path} was trained on {_describe_planted_world(identity)}, but {reason}. "
        f"--plant {NO_PLANTING} uses the rows without planted features"
    )


def _list_mismatch_warnings(trained: dict[str, Any], source: Source) -> list[str]:
    scored = source.identity()
    if all(scored.get(key) == trained[key] for key in ("digest", "seed")):
        return []
    if "background" not in scored:
        difference = "has no planted features"
    elif scored["background"]["digest"] != trained["background"]["digest"]:
        difference = "has another background, and so other planted directions"
    elif scored["digest"] != trained["digest"]:
        difference = f"has another planting, '{scored['world']}'"
    else:
        difference = f"has world seed {scored['seed']}, and so other planted directions"
    return [
        f"The SAE was trained on {_describe_planted_world(trained)}, but this source {difference}."
    ]


def _describe_planted_world(identity: dict[str, Any]) -> str:
    return (
        f"'{identity['world']}' planted with world seed {identity['seed']} in "
        f"{identity['background']['rows']:,} rows"
    )
