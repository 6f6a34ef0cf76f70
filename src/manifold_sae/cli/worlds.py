"""The `msae world` and `msae sample` commands."""

from typing import TYPE_CHECKING, Annotated, cast

import typer

from manifold_sae.cli import options
from manifold_sae.cli.printing import print_json, print_rows, print_warnings
from manifold_sae.core.errors import UserError

if TYPE_CHECKING:
    from manifold_sae.worlds import World

_WorldName = Annotated[
    str | None,
    typer.Argument(
        metavar="WORLD",
        help="A preset such as quick or zoo, a TOML spec, or a saved or SAELens world directory; "
        f"with --plant, stored activations. By default, {options.DEFAULT_WORLD}.",
    ),
]
_Plant = Annotated[
    str | None,
    typer.Option(
        metavar="PRESET|TOML",
        help="Add known features to the rows of WORLD: strong, faint, rare, or a TOML spec.",
    ),
]
_Fit = Annotated[
    str | None,
    typer.Option(
        metavar="ACTIVATIONS",
        help="Fit a synthetic world to stored activations. It keeps the manifolds of WORLD.",
    ),
]
_FitSettings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="A setting of --fit: width, l0, samples, candidates, seed or device.",
    ),
]


def world(
    name: _WorldName = None,
    plant: _Plant = None,
    fit: _Fit = None,
    assignments: _FitSettings = None,
    out: options.Out = None,
    world_seed: options.WorldSeed = 0,
    as_json: options.Json = False,
    modules: options.Modules = None,
) -> None:
    """Build, save and describe a world."""
    from manifold_sae.worlds import load_world
    from manifold_sae.worlds.display import select_background_facts

    options.import_modules(modules)
    settings, statistics = options.parse_settings(assignments), {}
    if fit is None and settings:
        raise UserError("--set requires --fit")
    if fit is not None and plant is not None:
        raise UserError("--fit excludes --plant: it builds a synthetic world")
    out = out or options.build_output_path(
        "world",
        *([name or options.DEFAULT_WORLD] if fit is None else ["fit", fit]),
        plant=plant,
        world_seed=world_seed or None,
        base=fit and name,
        settings=settings or None,
    )
    if fit is None:
        loaded = _load_world(name, plant, world_seed)
    else:
        from manifold_sae.studies.world_fit import compute_world_fit

        if (path := out.expanduser()).is_file() or any(
            path.glob("[!.]*")
        ):  # before minutes of work
            raise UserError(f"{out} is not empty; give --fit another --out")
        result = compute_world_fit(fit, name or options.DEFAULT_WORLD, settings)
        loaded = load_world(result.spec, world_seed)
        statistics = {"activations": result.target, "world": result.achieved}
    loaded.save(out)
    description = loaded.describe()
    if as_json:
        print_json(description | ({"fit": statistics} if statistics else {}))
        return
    manifolds = description.pop("manifolds")
    description |= select_background_facts(description.pop("background", {}))
    print_rows([[key, _format_cell(value)] for key, value in description.items()])
    if manifolds:
        print_rows([list(manifolds[0]), *(list(map(_format_cell, m.values())) for m in manifolds)])
    if statistics:
        rows = (
            [key, *(_format_cell(values.get(key)) for values in statistics.values())]
            for key in statistics["activations"]
        )
        print_rows([["probe SAE on", *statistics], *rows])
    typer.echo(f"World: {out}")


def _load_world(name: str | None, plant: str | None, world_seed: int) -> "World":
    from manifold_sae.pipelines.training_source import NO_PLANTING
    from manifold_sae.worlds import load_world

    if plant is None or plant.lower() == NO_PLANTING:
        return load_world(options.DEFAULT_WORLD if name is None else name, world_seed)
    return cast("World", options.open_source(name, plant, world_seed))


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 0 < value < 0.01 else f"{value:.3f}"
    return "–" if value is None else str(value)


def sample(
    name: _WorldName = None,
    rows: Annotated[int, typer.Option("-n", "--rows", help="The number of rows.")] = 100_000,
    plant: _Plant = None,
    out: options.Out = None,
    seed: Annotated[int, typer.Option(help="The seed that selects the rows.")] = 0,
    world_seed: options.WorldSeed = 0,
    modules: options.Modules = None,
) -> None:
    """Write a world's activations to a .npy file. Of a planted world, they are training rows."""
    from manifold_sae.cli.sampling import write_sample

    options.import_modules(modules)
    source = _load_world(name, plant, world_seed)
    default = options.build_output_path(
        name or options.DEFAULT_WORLD,
        str(rows),
        plant=plant,
        seed=seed or None,
        world_seed=world_seed or None,
    )
    path = (out or default.with_name(f"{default.name}.npy")).expanduser()
    write_sample(source, rows, seed, path)
    if (distinct_count := source.distinct(rows)) < rows:
        print_warnings(
            [f"--rows {rows} exceeds the {distinct_count:,} training rows, so they repeat"]
        )
    typer.echo(f"{rows:,} rows of {source.d} dimensions: {path}")
