"""Options that several commands share, and their parsing."""

import importlib
import re
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from manifold_sae.core.errors import UserError
from manifold_sae.core.limits import parse_toml

if TYPE_CHECKING:
    from manifold_sae.sources import Source

_WORLDS = "A preset such as quick or zoo, a TOML spec, or a saved or SAELens world directory"
_PLANT_HELP = "Add known features to SOURCE's activations: strong, faint, rare, or a TOML spec."
DEFAULT_WORLD = "quick"
SET_HELP = "An architecture's option or a training setting, such as sizes=[1,3]."

SourceName = Annotated[
    str | None,
    Argument(
        metavar="SOURCE",
        help=f"{_WORLDS}; or a file or directory of activations. By default, {DEFAULT_WORLD}.",
    ),
]
ScoredSourceName = Annotated[
    str | None,
    Argument(
        metavar="SOURCE",
        help=f"{_WORLDS}; or a file or directory of activations. By default the run's own preset.",
    ),
]
SAEName = Annotated[
    str,
    Argument(
        metavar="SAE",
        help="A run directory, a SAELens or sparsify directory, hf://owner/name/directory, or "
        "saelens://RELEASE/ID.",
    ),
]
Out = Annotated[
    Path | None, Option(metavar="PATH", help="The output path. By default, a name under runs/.")
]
Plant = Annotated[str | None, Option(metavar="PRESET|TOML", help=_PLANT_HELP)]
TrainedPlant = Annotated[
    str | None,
    Option(
        metavar="PRESET|TOML",
        help=f"{_PLANT_HELP} By default the run's own preset; none adds no features.",
    ),
]
WorldSeed = Annotated[int, Option(help="The seed that builds a preset, a spec or a planting.")]
TrainedWorldSeed = Annotated[
    int | None,
    Option(help="The seed of a preset, spec or planting. By default the run's own, or else 0."),
]
Arch = Annotated[
    str | None, Option(help="The architecture, such as topk or grouped. By default, adaptive.")
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=SET_HELP)]
Width = Annotated[
    int | None, Option(help="Decoder rows. By default the world's own, or else 8 per dimension.")
]
L0 = Annotated[
    float | None,
    Option(help="Mean non-zero entries per sample. By default the world's own, or else up to 32."),
]
Samples = Annotated[int | None, Option(help="Rows to train on.")]
Seed = Annotated[int | None, Option(help="The seed of the initial weights and the row order.")]
BatchSize = Annotated[int | None, Option(help="Rows in a training step.")]
LearningRate = Annotated[float | None, Option(help="The peak learning rate.")]
Device = Annotated[
    str | None, Option(help="The device, such as cpu or cuda:1. By default a CUDA GPU if any.")
]
Geometry = Annotated[bool, Option(help="Include the slow scores: topology, curvature and others.")]
Discover = Annotated[bool, Option(help="On a world, also score the groups that discovery finds.")]
Concepts = Annotated[
    list[str] | None,
    Option(
        "--concept",
        metavar="WORDS",
        help="Words to look for: weekdays, months, years, a .toml file, or a,b,c,d in order "
        "(end with a again for a cycle). Repeat it for each. By default, for text, those three.",
    ),
]
Log = Annotated[
    list[str] | None,
    Option(metavar="LOGGER", help="Also log training to tensorboard or wandb; repeat it for both."),
]
Json = Annotated[bool, Option("--json", help="Print everything as JSON.")]
Modules = Annotated[
    list[str] | None,
    Option(
        "--import",
        metavar="MODULE",
        help="A module or .py file of yours to run first, defining an architecture or manifold.",
    ),
]


def drop_unset(**values: Any) -> dict[str, Any]:
    """Return the `values` that are not None, so that the library's defaults apply to the rest."""
    return {name: value for name, value in values.items() if value is not None}


def parse_settings(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parse `key=value` assignments. A value is parsed as TOML, or else kept as a string."""
    settings = {}
    for assignment in assignments or ():
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise UserError(f"--set expects key=value, got '{assignment}'")
        try:
            settings[key] = parse_toml(f"value = {text}", f"--set {key}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    return settings


def open_source(name: str | None, plant: str | None, world_seed: int) -> "Source":
    """Open SOURCE with `--plant` and `--world-seed`. With `--plant`, the result is a `World`."""
    from manifold_sae.pipelines.training_source import open_planted_source

    if name is None and plant is not None:
        raise UserError(f"--plant {plant} needs a background: give stored activations as SOURCE")
    return open_planted_source(DEFAULT_WORLD if name is None else name, plant, world_seed)


def build_output_path(*names: str, plant: str | None = None, **choices: Any) -> Path:
    """Build a path under runs/ from `names` and `plant`, with a hash of the `choices` that are set.

    The hash covers the content of a planting's TOML file.
    """
    import hashlib

    from manifold_sae.worlds.loading import load_planting_spec

    if plant is not None:
        names = (*names, plant.lower())
        if Path(plant).suffix and Path(plant).expanduser().is_file():
            choices["plant"] = load_planting_spec(plant).digest()
    parts = [re.sub(r"[^\w.+-]+", "-", _get_short_name(name)) for name in names]
    if choices := drop_unset(**choices):
        parts.append(hashlib.sha256(repr(sorted(choices.items())).encode()).hexdigest()[:6])
    return Path("runs", "-".join(parts))


def _get_short_name(name: str) -> str:
    """Return a path's stem, or the release and ID of a URL, since many IDs end alike."""
    from manifold_sae.interop.pretrained import URL_PREFIX

    if str(name).startswith(URL_PREFIX):
        return name.removeprefix(URL_PREFIX).strip("/")
    return Path(name).resolve().stem


def import_modules(names: Iterable[str] | None) -> None:
    """Import the modules or .py files given with `--import`."""
    for name in names or ():
        file = Path(name).expanduser()
        is_file = file.suffix == ".py"
        if is_file and not file.is_file():
            raise UserError(f"{file}: no such file")
        sys.path.insert(0, str((file.parent if is_file else Path()).resolve()))
        try:
            module = importlib.import_module(file.stem if is_file else name)
        except Exception as error:
            raise UserError(f"cannot import {name}: {type(error).__name__}: {error}") from None
        if is_file and getattr(module, "__file__", None) != str(file.parent.resolve() / file.name):
            raise UserError(
                f"--import {name}: a module with that name is already loaded; rename the file"
            )
