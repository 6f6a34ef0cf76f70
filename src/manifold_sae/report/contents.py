"""Readers for result directories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_document
from manifold_sae.core.tensors import read_tensors
from manifold_sae.pipelines.bench import CONTROLS, ORACLE, RESULTS_FILE, rank_runs
from manifold_sae.pipelines.exploration import SUMMARY_FILE
from manifold_sae.pipelines.language import DISCOVERY_DIRECTORY
from manifold_sae.pipelines.scorecard import SCORES_FILE, VIEWS_FILE, read_scorecard
from manifold_sae.report.glossary import GROUPINGS
from manifold_sae.training import read_metrics

_MARGIN = 1.36


@dataclass(frozen=True)
class ComparisonEntry:
    """The results of one SAE. An unscored run has only its spec and its training log."""

    name: str
    scorecard: dict[str, Any]
    metrics: list[dict[str, Any]]
    views: dict[str, Any]

    @property
    def is_oracle(self) -> bool:
        return self.name == ORACLE

    @property
    def is_control(self) -> bool:
        """Whether this is the oracle or the null model, which are never ranked."""
        return self.name in CONTROLS

    @property
    def scores(self) -> dict[str, Any]:
        return self.scorecard.get("scores", {})

    def get_manifold_view(self, index: int, grouping: str) -> dict[str, Any]:
        """Return the arrays and `scores` of manifold `index`; see `ComparisonResults.groupings`."""
        own = self.scores["manifolds"][index]
        scores = {"own": own, "discovered": own.get("discovered"), "best": own["best_grouping"]}[
            grouping
        ]
        return self.views["manifolds"][str(index)][grouping] | {"scores": scores}


@dataclass(frozen=True)
class ComparisonResults:
    """The results of several SAEs on one source."""

    source: dict[str, Any]
    entries: list[ComparisonEntry]
    """The ranked entries, the best first; then the other trained ones; then the controls."""
    ranking: Sequence[str] = ()
    """The names of the ranked entries."""

    @cached_property
    def groupings(self) -> dict[str, tuple[str, str]]:
        """The items of `GROUPINGS` for which every entry has scores and arrays."""
        is_discovered = all(
            scores.get("discovered") and "discovered" in entry.views["manifolds"][str(index)]
            for entry in self.entries
            for index, scores in enumerate(entry.scores.get("manifolds", ()))
        )
        return {
            key: text for key, text in GROUPINGS.items() if is_discovered or key != "discovered"
        }

    @cached_property
    def manifolds(self) -> list[dict[str, Any]]:
        """Each true manifold's description and arrays, which all entries share."""
        views = self.entries[0].views.get("manifolds", {})
        truths = [views[str(index)]["truth"] for index in range(len(views))]
        return [
            record | truth | {"limits": compute_axis_limits(truth["cloud"])}
            for record, truth in zip(self.source.get("manifolds", ()), truths, strict=True)
        ]

    @property
    def warnings(self) -> list[str]:
        warnings = [f"{e.name}: {w}" for e in self.entries for w in e.scores.get("warnings", ())]
        return warnings + [
            f"{entry.name}: not ranked, since it was scored without discovered groups. Repeat its "
            "bench command to score it again."
            for entry in self.entries
            if self.ranking and not entry.is_control and entry.name not in self.ranking
        ]


def find_results_directory(directory: Path) -> Path:
    """Return `directory`, or its discovery subdirectory if it is the output of `explore`."""
    if not (directory / "exploration.json").is_file():
        return directory
    if not (directory / DISCOVERY_DIRECTORY / SUMMARY_FILE).is_file():
        raise UserError(f"{directory} is unfinished; run `msae explore` again to resume it")
    return directory / DISCOVERY_DIRECTORY


def read_comparison(directory: Path) -> ComparisonResults:
    """Read the output directory of `bench`, `eval` or `train`.

    Args:
        directory: The directory to read.

    Returns:
        An entry for each SAE. Raises `UserError` if `directory` holds no results.
    """
    if (directory / RESULTS_FILE).is_file():
        results = read_document(directory / RESULTS_FILE, "results")
        source, scorecards = results["source"], results["saes"]
        ranking = rank_runs(scorecards)
        unranked = [name for name in scorecards if name not in (*ranking, *CONTROLS)]
        names = [name for name in (*ranking, *unranked, *CONTROLS) if name in scorecards]
        entries = [_read_entry(name, scorecards[name], directory / name) for name in names]
        return ComparisonResults(source, entries, ranking)
    if (directory / SCORES_FILE).is_file():
        scorecard = read_scorecard(directory)
    elif (directory / "run.json").is_file():
        run = read_document(directory / "run.json", "run")
        source = {"name": run["source"].get("world"), "d": run["sae"]["d_in"]}
        scorecard = {"source": source, "spec": run["sae"]}
    else:
        raise UserError(f"{directory} holds no results of bench, train, eval or discover")
    entry = _read_entry(scorecard["spec"]["arch"], scorecard, directory)
    return ComparisonResults(scorecard["source"], [entry])


def _read_entry(name: str, scorecard: dict[str, Any], directory: Path) -> ComparisonEntry:
    views = read_views(directory) if "scores" in scorecard else {}
    return ComparisonEntry(name, scorecard, read_metrics(directory), views)


def read_views(directory: Path) -> dict[str, Any]:
    """Read the views file as NumPy arrays, nested by the components of their keys."""
    tree: dict[str, Any] = {}
    for path, tensor in sorted(read_tensors(directory / VIEWS_FILE).items()):
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = tensor.numpy()
    return tree


def compute_axis_limits(cloud: np.ndarray) -> np.ndarray:
    """Return the [3, 2] bounds of a cube around `cloud` and the origin.

    The origin is included because a weak reconstruction shrinks toward it.
    """
    low, high = cloud.min(0, initial=0), cloud.max(0, initial=0)
    side = _MARGIN * (high - low).max() or 1
    return (low + high)[:, None] / 2 + side * np.array([-0.5, 0.5])
