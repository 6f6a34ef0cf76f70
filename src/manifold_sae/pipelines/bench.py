"""The `bench` pipeline, which trains several architectures on one source and scores them."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, lock_output_directory, read_document, write_document
from manifold_sae.core.resources import resolve_device
from manifold_sae.pipelines.null_model import build_random_sae
from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.pipelines.scorecard import (
    Scoring,
    lacks_discovered_scores,
    needs_scoring,
    read_scorecard,
    write_scorecard,
)
from manifold_sae.saes import SAE
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.migration import migrate_source_identity, predates_splits
from manifold_sae.sources.splits import MIN_SPLIT_ROWS
from manifold_sae.training.loggers import LoggerNames, parse_logger_names
from manifold_sae.worlds import World, open_source

DEFAULT_ARCHITECTURES = ("batchtopk", "grouped", "adaptive")
RESULTS_FILE = "results.json"
ORACLE = "oracle"
NULL_MODEL = "frozen-random"
CONTROLS = (NULL_MODEL, ORACLE)
FIGURES_DIRECTORY = "figures"

_TAIL_DIVISOR = 10  # the test split is at most 1/10 of the stored rows
_RESERVED_NAMES = (*CONTROLS, FIGURES_DIRECTORY)
_RUN_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_+-]{0,63}")

Architectures = Iterable[str | type[SAE]] | Mapping[str, Mapping[str, Any]]


def bench(
    source: Any = "quick",
    archs: Architectures = DEFAULT_ARCHITECTURES,
    *,
    out: PathLike,
    test_samples: int = 100_000,
    geometry: bool = True,
    discover: bool = True,
    device: str | torch.device | None = None,
    progress: bool = True,
    log: LoggerNames = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train and score each architecture, and save the results under `out`.

    Finished runs are not repeated, and a later call may add runs to the same directory. For a
    world, its oracle is scored too, and a frozen random dictionary with the first run's width and
    L0. For stored activations, the validation rows of `train` are scored.

    Args:
        source: A world, or stored activations of shape [n, d].
        archs: A list of architectures, or a mapping from each run's name to its settings, as in
            `{"topk": {}, "pairs": {"arch": "grouped", "sizes": [2]}}`.
        out: The output directory.
        test_samples: The number of rows to score on.
        geometry: Whether to compute the slow geometry scores.
        discover: Whether to score each SAE's discovered groups. Without them, no run is ranked.
        device: The training device. Defaults to a CUDA GPU if there is one.
        progress: Whether to show progress bars.
        log: The loggers of each run, as for `train`.
        **settings: Settings of `train`, applied to every run.

    Returns:
        The content of `results.json`: `source`, the scorecards under `saes`, and `ranking`, the
        names of the trained runs by descending `recovery_label_free`.
    """
    data, device, log = open_source(source), resolve_device(device), parse_logger_names(log)
    fields = {"samples": test_samples, "geometry": geometry, "discover": discover}
    scoring = Scoring.parse(fields, "the test split")
    run_configs = _build_run_configs(data, archs, settings)
    identity: dict[str, Any] = {"source": data.identity(), "scoring": scoring.to_dict()}
    training, test = data, data  # `train` holds out rows, and `evaluate` recognizes them
    if isinstance(data, ArraySource):
        if len(data) < MIN_SPLIT_ROWS:
            raise UserError(
                f"source has {len(data)} rows, too few for a validation split (minimum "
                f"{MIN_SPLIT_ROWS})"
            )
        if predates_splits(out, "bench"):
            training, test = split_tail(data, scoring.samples)
        else:
            identity["split"] = "validation"
    migrate_record = partial(migrate_source_identity, source=data)
    with lock_output_directory(out, "bench", identity, migrate_record=migrate_record) as directory:
        path = directory / RESULTS_FILE
        results = read_document(path, "results") if path.exists() else {"saes": {}}

        def record_scores(name: str, sae: SAE) -> None:
            if needs_scoring(directory / name, scoring):
                with show_progress(f"scoring {name}", 1, visible=progress) as show:
                    write_scorecard(directory / name, sae, test, scoring)
                    show(1, "")
            scorecard = read_scorecard(directory / name)
            results["source"] = scorecard.pop("source")
            results["saes"][name] = scorecard
            results["ranking"] = rank_runs(results["saes"])
            write_document(path, "results", results)

        for name, run_config in run_configs.items():
            trained = run_config.train(training, directory / name, device, progress, log=log)
            record_scores(name, trained)
        if not isinstance(data, World):
            return results
        for name, scorecard in list(results["saes"].items()):
            is_stale = name not in CONTROLS and lacks_discovered_scores(
                scorecard["scores"], scoring
            )
            if is_stale and (sae := _load_finished_run(directory / name, data, device)) is not None:
                record_scores(name, sae)
        first = next(iter(run_configs.values()))
        null_model = build_random_sae(data, first.sae.width, first.sae.l0, seed=first.training.seed)
        record_scores(NULL_MODEL, null_model.to(device))
        record_scores(ORACLE, data.oracle_sae().to(device))
        return results


def rank_runs(scorecards: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Rank the trained runs by label-free recovery, and then by label-free isolation.

    Args:
        scorecards: The scorecards, by run name.

    Returns:
        Run names, the best first, without the controls and the runs that have no such scores.
    """
    summaries = {name: each["scores"]["summary"] for name, each in scorecards.items()}
    sort_keys = {
        name: (-summary["recovery_label_free"], -summary["isolation_label_free"])
        for name, summary in summaries.items()
        if name not in CONTROLS and summary.get("recovery_label_free") is not None
    }
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _load_finished_run(directory: Path, source: Source, device: torch.device) -> SAE | None:
    """Return the run's SAE, or None if it fails to load, as when its class changed or is absent."""
    try:
        record = read_document(directory / "run.json", "run")
        run_config = RunConfig.parse({key: record[key] for key in ("sae", "training")})
        return run_config.train(source, directory, device, progress=False)
    except UserError:
        return None


def split_tail(source: ArraySource, test_samples: int) -> tuple[Source, Source]:
    """Split stored rows as earlier releases did, to resume a job that one of them started.

    Args:
        source: Stored activations of shape [n, d].
        test_samples: The requested number of test rows, capped at n // 10.

    Returns:
        The training source and the test source, which holds the last rows.
    """
    return source.split(min(test_samples, len(source) // _TAIL_DIVISOR))


def _build_run_configs(
    source: Source, archs: Architectures, shared_settings: dict[str, Any]
) -> dict[str, RunConfig]:
    """Validate the settings of every run, and return its `RunConfig` by run name."""
    if not isinstance(archs, Mapping):
        arch_list = [archs] if isinstance(archs, str) else archs
        archs = {arch if isinstance(arch, str) else arch.arch: {} for arch in arch_list}
    if not archs:
        raise UserError("archs is empty; specify at least one architecture")
    run_configs = {}
    for requested_name, run_settings in archs.items():
        name, settings = requested_name.lower(), shared_settings | dict(run_settings)
        if not _RUN_NAME_PATTERN.fullmatch(name) or name in _RESERVED_NAMES:
            raise UserError(
                f"invalid run name '{requested_name}': use up to 64 letters, digits, '_', '+' "
                f"and '-', and none of the reserved names {', '.join(_RESERVED_NAMES)}"
            )
        run_configs[name] = RunConfig.from_settings(source, settings.pop("arch", name), settings)
    return run_configs
