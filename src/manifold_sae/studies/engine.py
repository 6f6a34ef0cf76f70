"""The study engine: run planning, execution of missing runs, and summary of finished runs."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from manifold_sae.core.console import show_progress
from manifold_sae.core.csv_output import write_csv
from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.files import (
    PathLike,
    lock_output_directory,
    read_document,
    read_toml,
    write_document,
    write_text,
)
from manifold_sae.core.resources import resolve_device
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.core.spec import Spec
from manifold_sae.saes import SAE
from manifold_sae.studies import cost, migration, user_entries
from manifold_sae.studies.catalogue.registry import PLANTED_STUDIES, STUDIES
from manifold_sae.studies.design import Design, PlantedInputs, build_sweep_design, resolve_paths
from manifold_sae.studies.summary import StudyResults, tabulate_differences, tabulate_estimates
from manifold_sae.studies.sweep import Sweep
from manifold_sae.studies.trial import Entry, is_finished, read_result
from manifold_sae.studies.workers import Job, choose_worker_count, run_locally, run_on_dask
from manifold_sae.training.loggers import LoggerNames, parse_logger_names
from manifold_sae.worlds.presets import SCALES

KIND = "study"
RECORD_FILE = f"{KIND}.json"
FINDINGS_FILE = "findings.json"
FINDINGS_KIND = "study-findings"
FAILURES_DIRECTORY = "failures"


class _WorkerConfig(Spec):
    workers: PositiveInt | None = None
    threads: PositiveInt = 1


def study(
    name: PathLike | Mapping[str, Any],
    scale: str | None = None,
    *,
    out: PathLike,
    shard: str = "0/1",
    scheduler: str | None = None,
    workers: int | None = None,
    threads: int = 1,
    archs: Iterable[str | type[SAE]] = (),
    saes: Mapping[str, PathLike] | None = None,
    world: str | None = None,
    activations: Mapping[str, PathLike] | PathLike | None = None,
    plant: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    setup: Callable[[], None] | None = None,
    dry_run: bool = False,
    progress: bool = True,
    log: LoggerNames = None,
) -> dict[str, Any]:
    """Run a built-in study or a sweep, and summarize its finished runs.

    Finished runs are not repeated. A run that fails is listed under `failures`, and the next call
    retries it. A finished run that lacks the scores of discovered groups is scored again.

    Args:
        name: A built-in study's name, a TOML sweep file, or that file's content as a mapping.
        scale: "quick" (the default), "small" or "full". Only for built-in studies.
        out: The output directory.
        shard: "i/n" executes every n-th run, starting at index i.
        scheduler: The address of a Dask scheduler, to use instead of local processes.
        workers: The number of local processes. Defaults to one per core, or one per GPU.
        threads: The number of threads for each run.
        archs: Architectures to train in addition to the study's. For `sensitivity`, they
            replace its default.
        saes: Trained SAEs to score, by name.
        world: The world to score `saes` on. Defaults to the one that each was trained on.
        activations: The path of a real model's stored activations, or several paths by name.
            `sensitivity` and `leaderboard` plant features in them; other studies compare them with
            the worlds.
        plant: A planting preset or TOML file: for `leaderboard`, the planting ("strong" by
            default), and for `sensitivity`, the shapes to test.
        settings: Settings of `train`, such as `width`, `l0` and `samples`, for those two studies.
        device: The training device. With several CUDA GPUs, None or "cuda" assigns them to the
            local workers in round-robin order.
        setup: A function that a worker calls before each run.
        dry_run: Whether to write nothing, and return only the run counts and estimated cost.
        progress: Whether to show the estimated cost and a progress bar.
        log: The loggers of each run that this call trains, as for `train`.

    Returns:
        The content of `findings.json`.
    """
    if isinstance(activations, str | os.PathLike):
        activations = {Path(activations).resolve().name: activations}
    arch_list = [archs] if isinstance(archs, str) else archs
    arch_names = [arch.lower() if isinstance(arch, str) else arch.arch for arch in arch_list]
    planting = None if plant is None else str(plant)
    inputs = PlantedInputs(
        resolve_paths(activations or {}), planting, arch_names, dict(settings or {})
    )
    identity, design = _load_design(name, scale, inputs)
    config = _WorkerConfig.parse({"workers": workers, "threads": threads})
    index, count = _parse_shard(shard)
    log = parse_logger_names(log)
    if scheduler is None:
        resolve_device(device)  # reject an unusable device before any run starts
        workers = config.workers or choose_worker_count(config.threads, device)
    elif not scheduler.strip():
        raise UserError(f"scheduler='{scheduler}' is empty; expected tcp://HOST:PORT")
    elif workers is not None:
        raise UserError(f"--workers {workers} cannot be combined with --scheduler {scheduler}")
    base_entries = design.list_entries()
    extra_entries = _build_user_entries(design, base_entries, arch_names, saes or {}, world)

    directory = Path(out).expanduser().absolute()
    entries = migration.restore_partial_checksums(directory, base_entries + extra_entries)
    entries = migration.restore_unseeded_worlds(directory, entries)
    base_entries, extra_entries = entries[: len(base_entries)], entries[len(base_entries) :]
    if not dry_run:
        migration.rename_unfingerprinted_runs(directory, entries)
    trials = {entry.trial.key: entry.trial for entry in entries}
    shard_trials = list(trials.values())[index::count]
    missing = [t for t in shard_trials if not t.is_complete(t.get_directory(directory))]
    are_trained = [is_finished(trial.get_directory(directory)) for trial in missing]
    seconds = sum(map(cost.estimate_core_seconds, missing, are_trained))
    if progress:
        estimate = f": roughly {cost.format_duration(seconds)} on a CPU" if seconds else ""
        note = f", of which {sum(are_trained)} only need scoring" if any(are_trained) else ""
        message = f"{len(missing)} of {len(shard_trials)} runs to do{note}{estimate}."
        print(message, file=sys.stderr, flush=True)
    if dry_run:
        counts = {"runs": len(shard_trials), "to_do": len(missing)}
        return identity | counts | {"core_seconds": seconds}

    with lock_output_directory(directory, KIND, identity, wait=True):
        user_entries.merge_user_entries(directory, extra_entries, base_entries)
        failure_directory = directory / FAILURES_DIRECTORY
        failure_directory.mkdir(exist_ok=True)  # also stops another job from replacing the record
    jobs = [
        Job.from_trial(trial, directory, device, config.threads, setup, log) for trial in missing
    ]
    if jobs:
        outcomes = run_locally(jobs, workers) if workers else run_on_dask(jobs, str(scheduler))
        with (
            closing(outcomes),
            show_progress(identity["name"], len(jobs), visible=progress) as show,
        ):
            failure_count = 0
            for done_count, (job, failure) in enumerate(outcomes, 1):
                if failure:
                    failure_count += 1
                    write_text(failure_directory / f"{job.directory.name}.txt", failure + "\n")
                suffix = f", {failure_count} failed" if failure_count else ""
                show(done_count, f"{done_count} of {len(jobs)} runs{suffix}")
    with lock_output_directory(directory, KIND, identity, wait=True):
        extra_entries = user_entries.merge_user_entries(directory, extra_entries, base_entries)
        return _write_findings(directory, identity, design, base_entries + extra_entries)


def lock_study_directory(directory: Path) -> AbstractContextManager[Path]:
    """Lock a study's directory, waiting until no other shard writes its tables or report.

    Args:
        directory: The output directory of a study that has started.

    Returns:
        A context manager that holds the lock and yields the directory.
    """
    identity = read_document(directory / RECORD_FILE, KIND)
    return lock_output_directory(directory, KIND, identity, wait=True)


def _load_design(
    name: PathLike | Mapping[str, Any], scale: str | None, inputs: PlantedInputs
) -> tuple[dict[str, Any], Design]:
    """Return the identity and the design of the study `name`."""
    names = STUDIES | PLANTED_STUDIES
    title = str(name).lower()
    if is_built_in := isinstance(name, str) and title in names:
        scale = (scale or "quick").lower()
        if scale not in SCALES:
            raise build_unknown_name_error("scale", scale, SCALES)
        if title in PLANTED_STUDIES and inputs.backgrounds:
            return {"name": title, "scale": scale}, PLANTED_STUDIES[title](scale, inputs)
        if title not in STUDIES:
            raise UserError(f"the study '{title}' requires --activations PATH")
        design = STUDIES[title](scale)
    elif isinstance(name, Mapping):
        title, design = "sweep", build_sweep_design(Sweep.parse(name))
    elif (path := Path(name).expanduser()).suffix.lower() == ".toml":
        sweep = Sweep.parse(read_toml(path), path)
        title, design = path.stem, build_sweep_design(sweep, path.parent)
    else:
        error = build_unknown_name_error("study", str(name), names)
        raise UserError(f"{error} (or pass a .toml sweep)")
    if scale is not None and not is_built_in:
        raise UserError(f"--scale {scale} applies only to built-in studies, not to a sweep")
    if inputs.planting is not None or inputs.settings:
        given = "--plant" if inputs.planting is not None else f"setting {min(inputs.settings)}"
        raise UserError(
            f"{given} applies only to {' and '.join(PLANTED_STUDIES)} with --activations; "
            "a sweep has the keys `plant` and `settings`"
        )
    return {"name": title, "scale": scale}, design.add_activations(inputs.backgrounds)


def _parse_shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*([0-9]{1,9})/([0-9]{1,9})\s*", str(text))
    if not parts or int(parts[1]) >= int(parts[2]):
        raise UserError(f"shard='{text}': expected i/n with i from 0 to n − 1, such as 0/4")
    return int(parts[1]), int(parts[2])


def _build_user_entries(
    design: Design,
    base_entries: list[Entry],
    archs: list[str],
    saes: Mapping[str, PathLike],
    world: str | None,
) -> list[Entry]:
    """Build the entries for the user's `archs` and trained `saes`."""
    if world is not None and not saes:
        raise UserError(f"--world {world} requires an SAE given with --sae")
    existing = {entry.labels["arch"] for entry in base_entries}
    new = [name for name in archs if name not in existing]
    entries = design.list_entries(new) if new else []
    return entries + [
        user_entries.build_supplied_entry(n, path, base_entries + entries, world)
        for n, path in saes.items()
    ]


def _write_findings(
    directory: Path, identity: dict[str, Any], design: Design, entries: list[Entry]
) -> dict[str, Any]:
    """Write the CSV tables and `findings.json` for the finished runs, and return the findings."""
    finished = [entry for entry in entries if is_finished(entry.trial.get_directory(directory))]
    distinct = {entry.trial.key: entry for entry in entries}  # several may share a baseline
    done = {entry.trial.key for entry in finished}
    failures, warnings = [], []
    for key, entry in distinct.items():
        run = entry.trial.get_directory(directory)
        failure_file = directory / FAILURES_DIRECTORY / f"{key}.txt"
        if key in done:
            warnings += [f"{entry.title}: {w}" for w in read_result(run)["scores"]["warnings"]]
        if entry.trial.is_complete(run):
            failure_file.unlink(missing_ok=True)
            continue
        if key in done:
            warnings.append(
                f"{entry.title}: the scores of discovered groups are missing; run the study again, "
                "with any --arch or --sae that added this run"
            )
        if failure_file.exists():
            reason = failure_file.read_text(encoding="utf-8").partition("\n")[0]
            failures.append({"run": run.name, "title": entry.title, "reason": reason})
    results = StudyResults.from_entries(directory, finished)
    sections = [each for each in design.summarize(results) if each.scores] if finished else []
    tables = {"runs": results.runs, "manifolds": results.manifolds}
    tables["summary"] = tabulate_estimates(sections)
    tables["differences"] = tabulate_differences(sections)
    if len(results.curves):
        tables["curves"] = results.curves
    for stem, table in tables.items():
        # Nullable types keep an integer column with missing values from becoming float.
        write_csv(directory / f"{stem}.csv", table.convert_dtypes())
    findings = identity | {
        "question": design.question,
        "runs": len(distinct),
        "finished": len(done),
        "failures": failures,
        "warnings": warnings,
        "sections": to_jsonable([asdict(section) for section in sections]),
    }
    if design.judge and finished:
        findings["plan"] = to_jsonable(design.judge(results))
    if design.conclude and finished:
        findings |= to_jsonable(design.conclude(results))
    write_document(directory / FINDINGS_FILE, FINDINGS_KIND, findings)
    return findings
