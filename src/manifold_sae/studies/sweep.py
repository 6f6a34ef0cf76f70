"""The sweep specification, used by TOML files and by the built-in studies."""

import json
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from manifold_sae.core.errors import UserError
from manifold_sae.core.spec import Spec
from manifold_sae.pipelines.scorecard import Scoring
from manifold_sae.studies.extras import Extra
from manifold_sae.studies.trial import Entry, Labels, Trial, TrialSource
from manifold_sae.training.run import DEFAULT_ARCH
from manifold_sae.worlds import WorldSpec
from manifold_sae.worlds.loading import load_planting_spec, load_world_spec, merge_tables
from manifold_sae.worlds.planting_spec import PlantingSpec
from manifold_sae.worlds.presets import is_preset

WORLD, PLANT = "world", "plant"

_MAX_RUNS = 100_000
_TOP_LEVEL_KEYS = {"seed": "seeds", "arch": "archs", "world": "worlds"}

Table = dict[str, Any]


class Sweep(Spec):
    """A run for every combination of world, grid point, architecture and seed."""

    worlds: dict[str, str | Table] = Field(default={"quick": "quick"}, min_length=1)
    """A preset, a path or a world spec, by label. In a list, each name is its own label."""
    plant: str | Table | None = None
    """A planting preset, path or spec, which is planted in the stored activations in `worlds`."""
    archs: dict[str, Table] = Field(default={DEFAULT_ARCH: {}}, min_length=1)
    """Settings by label, with `arch` if it differs from the label; or a list of names."""
    seeds: list[int] = Field(default=[0, 1, 2], min_length=1)
    world_seed: int | None = None
    """The seed of every world or planting. By default, each run's seed builds its world."""
    settings: Table = Field(default_factory=dict)
    """The settings of `train` for every run."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """The values to try for a setting, `world.KEY`, `plant` or `plant.KEY`."""
    scoring: Scoring = Scoring(geometry=False)
    extras: list[Extra] = Field(default_factory=list)
    """Further measurements of each run."""

    @field_validator("worlds", "archs", mode="before")
    @classmethod
    def _convert_name_lists(cls, value: Any, info: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list | tuple):
            return value
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"expected a list of names or a table, got {value!r}")
        return {name: name if info.field_name == "worlds" else {} for name in names}

    @field_validator("grid", mode="before")
    @classmethod
    def _join_dotted_keys(cls, value: Any) -> Any:
        return dict(_flatten_keys(value)) if isinstance(value, Mapping) else value

    @field_validator("scoring", mode="before")
    @classmethod
    def _skip_slow_scores(cls, value: Any) -> Any:
        return {"geometry": False, **value} if isinstance(value, Mapping) else value

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        for key in _TOP_LEVEL_KEYS.keys() & {*self.grid, *self.settings}:
            raise ValueError(
                f"`{key}` is not a setting; list `{_TOP_LEVEL_KEYS[key]}` at the top level"
            )
        if PLANT in self.grid and self.plant is not None:
            raise ValueError("`plant` and `grid.plant` are both set; remove one")
        for label, arch_settings in self.archs.items():
            for key in arch_settings.keys() & {*self.grid, "seed"}:
                raise ValueError(f"archs.{label} sets `{key}`, which the sweep varies")
        count = len(self.worlds) * len(self.archs)
        for key, values in {"seeds": self.seeds, **self.grid}.items():
            count *= len(values)
            if len(set(map(_to_label, values))) < len(values):
                raise ValueError(f"`{key}` lists a value twice: {values}")
        if count > _MAX_RUNS:
            raise ValueError(f"{count:,} runs exceed the limit of {_MAX_RUNS:,}")
        return self

    def list_entries(self, base_directory: Path = Path(), **labels: str) -> list[Entry]:
        """List the runs, with `labels` added to each. Paths are relative to `base_directory`."""
        entries: list[Entry] = []
        choices = self.grid.get(PLANT, [] if self.plant is None else [self.plant])
        plantings = {_to_label(each): _load_planting(each, base_directory) for each in choices}
        first_planting = next(iter(plantings.values()), None)
        for name, world in self.worlds.items():
            base = _load_source_spec(world, base_directory, first_planting)
            for values in product(*self.grid.values()):
                point = dict(zip(self.grid, values, strict=True))
                point_labels: Labels = {"world": name} | {k: _to_label(v) for k, v in point.items()}
                data = _apply_source_overrides(name, base, point, plantings)
                entries += self._iterate_point_entries(data, point, labels | point_labels)
        if plantings and not any(entry.trial.data.planting for entry in entries):
            raise UserError(
                f"`plant` requires stored activations, got only worlds: {', '.join(self.worlds)}"
            )
        return entries

    def _iterate_point_entries(
        self, data: TrialSource, point: Table, point_labels: Labels
    ) -> Iterator[Entry]:
        varied = {k: v for k, v in point.items() if k.partition(".")[0] not in (WORLD, PLANT)}
        for seed, (label, arch_settings) in product(self.seeds, self.archs.items()):
            settings = self.settings | arch_settings | varied | {"seed": seed}
            trial = Trial(
                data=data.replace_seed(seed if self.world_seed is None else self.world_seed),
                sae=data.build_sae_config(str(settings.pop("arch", label)), settings),
                scoring=self.scoring,
                extras=tuple(sorted(set(self.extras))),
            )
            labels = point_labels | {"arch": label, "seed": seed}
            yield Entry(labels=labels, trial=trial.add_code_fingerprint())


def _load_planting(planting: Any, base_directory: Path) -> PlantingSpec:
    if not isinstance(planting, str | Mapping):
        raise UserError(f"grid.plant: expected a preset, a path or a table, got {planting!r}")
    if isinstance(planting, str) and Path(planting).suffix:
        planting = base_directory / Path(planting).expanduser()
    return load_planting_spec(planting)


def _load_source_spec(
    world: str | Table, base_directory: Path, planting: PlantingSpec | None
) -> TrialSource:
    reference: Any = world
    if isinstance(world, str) and not is_preset(world):
        path = base_directory / Path(world).expanduser()
        reference = path if path.exists() or path.suffix else world  # a bare word may be a typo
    spec = load_world_spec(reference)
    return TrialSource.from_spec(spec) if spec else TrialSource.from_path(Path(reference), planting)


def _apply_source_overrides(
    name: str, data: TrialSource, point: Table, plantings: Mapping[Any, PlantingSpec]
) -> TrialSource:
    """Apply the keys `world.KEY`, `plant` and `plant.KEY` of `point` to the source `name`."""
    for key in sorted(point, key=lambda key: key != PLANT):  # `plant.KEY` modifies `plant`
        (root, *path), value, origin = key.split("."), point[key], f"grid.{key}"
        if root == WORLD:
            if not isinstance(data.origin, WorldSpec):
                raise UserError(
                    f"grid key `{key}` requires a preset or a spec, got {data.origin.path}"
                )
            table = _override_value(data.origin.to_dict(), path, value)
            data = TrialSource.from_spec(WorldSpec.parse(table, origin))
        elif root == PLANT:
            if data.planting is None:
                reason = f"but '{name}' is a world" if plantings else "but `plant` is not set"
                raise UserError(f"grid key `{key}` requires planted activations, {reason}")
            data = data.replace_planting(
                PlantingSpec.parse(_override_value(data.planting.to_dict(), path, value), origin)
                if path
                else plantings[_to_label(value)]
            )
    return data


def _override_value(table: Any, path: list[str], value: Any) -> Any:
    """Return `table` with `value` at `path`. A path through a list applies to each of its items."""
    if isinstance(table, list):
        return [_override_value(item, path, value) for item in table]
    key, *remaining = path
    if not remaining:
        return merge_tables(table, {key: value})
    child = table.get(key)
    is_table = isinstance(child, dict) or (
        isinstance(child, list) and all(isinstance(item, dict) for item in child)
    )
    return table | {key: _override_value(child if is_table else {}, remaining, value)}


def _flatten_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _to_label(value: Any) -> str | int | float:
    value = value.get("name", value) if isinstance(value, Mapping) else value
    return value if type(value) in (str, int, float) else json.dumps(value, default=str)
