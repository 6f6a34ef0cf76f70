"""Loading of worlds from presets, specs and directories."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.files import PathLike, read_document, read_toml, require_path
from manifold_sae.core.limits import require_shallow
from manifold_sae.core.resources import require_memory
from manifold_sae.core.seeds import create_generator
from manifold_sae.core.spec import Spec
from manifold_sae.core.tensors import read_tensors
from manifold_sae.sources import Source, open_activations
from manifold_sae.worlds.anisotropy import Anisotropy
from manifold_sae.worlds.background import Background
from manifold_sae.worlds.directions import build_directions
from manifold_sae.worlds.distribution import FeatureDistribution
from manifold_sae.worlds.gates import build_distribution
from manifold_sae.worlds.planted import PlantedWorld, build_planted_world
from manifold_sae.worlds.planting_spec import PlantingSpec
from manifold_sae.worlds.presets import PLANTING_PRESETS, PRESETS, get_preset, is_preset
from manifold_sae.worlds.saelens import CONFIG_FILE as SAELENS_CONFIG_FILE
from manifold_sae.worlds.saelens import read_synthetic_model
from manifold_sae.worlds.spec import WorldSpec
from manifold_sae.worlds.world import SPEC_FILE, WEIGHTS_FILE, World, compute_checksum


def load_world(world: World | WorldSpec | Mapping[str, Any] | PathLike, seed: int = 0) -> World:
    """Build or load a world.

    Args:
        world: A preset name, a spec (a `WorldSpec`, a mapping or a TOML file), a saved world's
            directory, a SAELens SyntheticModel directory, or a `World`, which is returned
            unchanged.
        seed: The seed with which a preset or spec is built. A directory ignores it.

    Returns:
        The world. One that is built or read here is on the CPU.
    """
    if isinstance(world, World):
        return world
    if spec := load_world_spec(world):
        return _build_world(spec, seed)
    path = _resolve_path(cast(PathLike, world))
    if not _is_world_path(path):
        raise UserError(f"{path} is not a world: expected a preset, .toml spec or saved directory")
    return _read_saved_world(path) if (path / SPEC_FILE).exists() else read_synthetic_model(path)


def load_world_spec(world: WorldSpec | Mapping[str, Any] | PathLike) -> WorldSpec | None:
    """Load the spec of a world without building it.

    Args:
        world: A preset name, a `WorldSpec`, a mapping, or a path.

    Returns:
        The spec, or None for a path that is not a TOML file.
    """
    if isinstance(world, WorldSpec):
        return world
    if isinstance(world, Mapping):
        return _parse_spec(dict(world), None)
    if _is_preset_name(world):
        return get_preset(str(world))
    path = _resolve_path(world)
    return _read_toml_spec(path) if path.is_file() and _is_world_path(path) else None


def plant(
    source: Any, spec: PlantingSpec | Mapping[str, Any] | PathLike = "strong", seed: int = 0
) -> World:
    """Add known manifolds and scalar features to real activations, without copying them.

    The rows are split into training, selection and test rows. The world's own streams, which
    `train` and `discover` read, hold only training rows. `evaluate` reads the other two splits, and
    `sample` reads the selection rows.

    Args:
        source: The background: stored activations or embeddings, [..., d], in any form that
            `train` accepts. Of a world or another unbounded source, a fixed sample is used.
        spec: The preset `strong`, `faint` or `rare`; a mapping or TOML file with the keys of
            `PlantingSpec`; or a saved planted world, whose background has moved to `source`.
        seed: The seed of the planted directions, rates and firings. The split has no seed.

    Returns:
        A world whose ground truth is the planted features.
    """
    if _is_world(source):
        source = load_world(source)
    is_path = isinstance(spec, str | os.PathLike) and not _is_planting_preset_name(spec)
    if is_path and (directory := Path(cast(PathLike, spec)).expanduser()).is_dir():
        return _read_saved_world(directory, source)
    planting = load_planting_spec(spec)
    return build_planted_world(Background.from_data(source), planting, seed)


def load_planting_spec(spec: PlantingSpec | Mapping[str, Any] | PathLike) -> PlantingSpec:
    """Load a planting spec from a preset's name, a mapping or a TOML file."""
    if isinstance(spec, PlantingSpec):
        return spec
    if isinstance(spec, Mapping):
        return PlantingSpec.parse(_resolve_extends(dict(spec), _get_planting_preset))
    if _is_planting_preset_name(spec) or not Path(spec).suffix:
        return _get_planting_preset(str(spec))
    path = require_path(spec)
    data = _resolve_extends({"name": path.stem} | read_toml(path), _get_planting_preset)
    return PlantingSpec.parse(data, path)


def _is_planting_preset_name(name: PathLike) -> bool:
    return isinstance(name, str) and name.lower() in PLANTING_PRESETS


def _get_planting_preset(name: str) -> PlantingSpec:
    if not _is_planting_preset_name(name):
        raise build_unknown_name_error("planting preset", name, PLANTING_PRESETS)
    return PlantingSpec.parse(PLANTING_PRESETS[name.lower()] | {"name": name.lower()})


def open_source(source: Any, world_seed: int = 0) -> Source:
    """Open a world or stored activations.

    Args:
        source: A `Source`, or any input of `load_world` or `open_activations`.
        world_seed: The seed with which a preset or spec is built.

    Returns:
        The source.
    """
    if isinstance(source, Source):
        return source
    return load_world(source, world_seed) if _is_world(source) else open_activations(source)


def _is_world(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return _is_preset_name(source) or _is_world_path(_resolve_path(source))
    if isinstance(source, Mapping):
        return not any(getattr(value, "ndim", 0) >= 2 for value in source.values())
    return isinstance(source, WorldSpec)


def _is_preset_name(name: PathLike) -> bool:
    """Check for a preset, which takes precedence over a directory unless that starts with `./`."""
    return isinstance(name, str) and is_preset(name)


def _resolve_path(name: PathLike) -> Path:
    if name == "":  # from an unset shell variable; pathlib would interpret it as "."
        raise UserError("the name of the world or the activations is empty")
    path = Path(name).expanduser()
    if not path.exists() and not path.suffix and str(name) == path.name:
        if _is_planting_preset_name(name):
            raise UserError(f"'{name}' needs a background: give activations, and --plant {name}")
        error = build_unknown_name_error("world", path.name, PRESETS)
        raise UserError(f"no such file or directory, and {error}")
    return require_path(path)


def _is_world_path(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".toml"
    return (path / SPEC_FILE).exists() or (path / SAELENS_CONFIG_FILE).exists()


def _build_world(spec: WorldSpec, seed: int) -> World:
    require_shallow(spec.to_dict(), f"the world '{spec.name}'")  # in its serialized form
    # Peak memory: three copies of the directions and any Gram matrix, or the node parameters.
    node_bytes = 64 + 8 * (spec.correlation.rank if spec.correlation else 0)
    gram_bytes = 8 * spec.d**2 if spec.orthogonalisation and spec.scalars.count else 0
    size = max(12 * spec.direction_count * spec.d + gram_bytes, spec.scalars.count * node_bytes)
    require_memory(size, f"building the world '{spec.name}'")
    dictionary = build_directions(spec, seed)
    bias = torch.randn(dictionary.shape[1], generator=create_generator(seed, "bias"))
    bias *= spec.bias_norm / bias.norm()
    if spec.spectrum:
        anisotropy = Anisotropy.from_spectrum(spec.spectrum, spec.d)
        dictionary = anisotropy.transform_rows(dictionary)
        bias = anisotropy.transform_rows(bias[None])[0]
    return World(spec, seed, build_distribution(spec, seed), dictionary, bias)


def _read_toml_spec(path: Path) -> WorldSpec:
    return _parse_spec({"name": path.stem} | read_toml(path), path)


def _parse_spec(data: dict[str, Any], origin: Path | None) -> WorldSpec:
    return WorldSpec.parse(_resolve_extends(data, get_preset), origin)


def _resolve_extends(data: dict[str, Any], get_base: Callable[[str], Spec]) -> dict[str, Any]:
    for key in data.keys() - {"extends"}:
        if str(key).lower() == "extends":
            data["extends"] = data.pop(key)
    if "extends" in data:
        base = get_base(str(data.pop("extends"))).to_dict() | {"name": "custom"}
        data = merge_tables(base, data)
    return data


def merge_tables(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested tables recursively.

    Args:
        base: The default values.
        changes: The overrides. TOML has no null, so `false` removes a table.

    Returns:
        The merged table. The arguments are not modified.
    """
    result = dict(base)
    for key, value in changes.items():
        if isinstance(base.get(key), dict) and isinstance(value, Mapping):
            result[key] = merge_tables(base[key], value)
        elif isinstance(base.get(key), dict) and value is False:
            del result[key]
        else:
            result[key] = value
    return result


def _read_saved_world(directory: Path, background: Any = None) -> World:
    record = read_document(directory / SPEC_FILE, "world")
    spec = WorldSpec.parse(record.get("spec", {}), directory / SPEC_FILE)
    tensors = read_tensors(directory / WEIGHTS_FILE)
    actual_checksum = compute_checksum(spec, tensors)
    if "identity" not in record or record.get("checksum", actual_checksum) != actual_checksum:
        raise UserError(f"{directory} was edited after it was saved; build a new world from a spec")
    dictionary, bias = tensors.pop("dictionary"), tensors.pop("bias")
    parts = spec, record["identity"]["seed"], FeatureDistribution(**tensors), dictionary, bias
    if "background" in record:
        return PlantedWorld(
            *parts, Background.from_record(record["background"], directory, background)
        )
    if background is not None:
        raise UserError(
            f"{directory} is a synthetic world, so it cannot be planted in a background"
        )
    return World(*parts)
