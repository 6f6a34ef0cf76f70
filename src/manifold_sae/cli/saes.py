"""The commands that write SAEs: `msae bench`, `msae train` and `msae export`."""

from typing import Annotated, Any

import typer

from manifold_sae.cli import options
from manifold_sae.cli.printing import print_comparison, print_split
from manifold_sae.core.errors import UserError, build_unknown_name_error


def bench(
    source: options.SourceName = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]ARCH",
            help="An architecture to compare; repeat it for each. By default, a standard few.",
        ),
    ] = None,
    out: options.Out = None,
    width: options.Width = None,
    l0: options.L0 = None,
    samples: options.Samples = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="[NAME.]KEY=VALUE",
            help=f"{options.SET_HELP} NAME limits it to one run.",
        ),
    ] = None,
    test_samples: Annotated[int | None, typer.Option(help="Rows to score on.")] = None,
    geometry: options.Geometry = True,
    discover: options.Discover = True,
    plant: options.Plant = None,
    world_seed: options.WorldSeed = 0,
    log: options.Log = None,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Train several SAEs, score them and write a report.

    Rerunning resumes. A later call with another --arch adds it to the comparison.
    """
    from manifold_sae.pipelines import bench as study
    from manifold_sae.report import write_report
    from manifold_sae.report.contents import read_comparison

    options.import_modules(modules)
    shared = options.drop_unset(
        width=width, l0=l0, samples=samples, seed=seed, batch_size=batch_size, lr=lr
    )
    runs = _build_run_settings(arch or list(study.DEFAULT_ARCHITECTURES), shared, assignments)
    scoring = options.drop_unset(test_samples=test_samples, geometry=None if geometry else False)
    scoring |= {} if discover else {"discover": False}
    choices = shared | scoring | {"set": assignments or None, "world_seed": world_seed or None}
    data, name = options.open_source(source, plant, world_seed), source or options.DEFAULT_WORLD
    out = (out or options.build_output_path("bench", name, plant=plant, **choices)).expanduser()
    study.bench(data, runs, out=out, device=device, log=log, **scoring)
    report = write_report(out)
    print_comparison(read_comparison(out))
    typer.echo(f"Results: {out / study.RESULTS_FILE}\nReport: {report}")


def _build_run_settings(
    archs: list[str], shared: dict[str, Any], assignments: list[str] | None
) -> dict[str, dict[str, Any]]:
    """Return each run's settings by name. `NAME.KEY=VALUE` overrides `KEY=VALUE`."""
    settings = options.parse_settings(assignments)
    common = {key: settings.pop(key) for key in list(settings) if "." not in key}
    runs: dict[str, dict[str, Any]] = {}
    for text in archs:
        name, _, arch = text.lower().partition("=")
        if name in runs:
            raise UserError(f"two runs are named '{name}'; rename one, as in --arch other={name}")
        runs[name] = shared | common | {"arch": arch or name}
    for key, value in settings.items():
        name, _, setting = key.partition(".")
        if name.lower() not in runs:
            raise build_unknown_name_error("run", name, runs)
        runs[name.lower()][setting] = value
    return runs


def train(
    source: options.SourceName = None,
    arch: options.Arch = None,
    out: options.Out = None,
    width: options.Width = None,
    l0: options.L0 = None,
    samples: options.Samples = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    assignments: options.Assignments = None,
    plant: options.Plant = None,
    world_seed: options.WorldSeed = 0,
    log: options.Log = None,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Train one SAE. Rerunning resumes from its checkpoint."""
    from manifold_sae.pipelines.run_config import RunConfig
    from manifold_sae.training.distributed import is_secondary_process
    from manifold_sae.training.run import DEFAULT_ARCH, read_metrics

    options.import_modules(modules)
    settings = options.drop_unset(
        width=width, l0=l0, samples=samples, seed=seed, batch_size=batch_size, lr=lr
    ) | options.parse_settings(assignments)
    data, name = options.open_source(source, plant, world_seed), source or options.DEFAULT_WORLD
    run_config = RunConfig.from_settings(data, arch or DEFAULT_ARCH, settings)
    choices = settings | {"world_seed": world_seed or None}
    out = out or options.build_output_path(name, run_config.sae.arch, plant=plant, **choices)
    out = out.expanduser()
    sae = run_config.train(data, out, device, progress=True, log=log)
    if is_secondary_process():
        return
    for last in read_metrics(out)[-1:]:
        heading = f"{sae.arch}, width {sae.width}, after {last['samples']:,} samples"
        batch = f": FVU {last['fvu']:.4f} and L0 {last['l0']:.1f} on the last batch"
        typer.echo(heading if "training_fvu" in sae.metadata else heading + batch)
    print_split(sae.metadata)
    typer.echo(f"Run: {out}")


def export(
    sae: options.SAEName,
    to: Annotated[str, typer.Option(help="The tool whose format to write.")] = "saelens",
    out: options.Out = None,
    modules: options.Modules = None,
) -> None:
    """Write an SAE in another tool's format."""
    from manifold_sae.interop import export_sae, load_sae
    from manifold_sae.saes.progress import describe_progress

    options.import_modules(modules)
    model = load_sae(sae)
    directory = export_sae(model, out or options.build_output_path(sae, to), to)
    for message in describe_progress(model):
        typer.echo(message)
    typer.echo(f"Exported: {directory}")
