"""The definition of a study: sweeps that list its runs, and a function that summarizes them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, require_path
from manifold_sae.studies.summary import (
    HEADLINE_SCORES,
    LABEL_FREE,
    Section,
    StudyResults,
    has_complete_score,
    rank_rows,
    summarize_scores,
)
from manifold_sae.studies.sweep import Sweep
from manifold_sae.studies.trial import Entry

REAL = "activations"


@dataclass(frozen=True)
class PlantedInputs:
    """A user's choices for a study that plants features in their activations."""

    backgrounds: dict[str, str]
    """The absolute path of each set of stored activations, by name."""
    planting: str | None
    archs: list[str]
    settings: dict[str, Any]
    """Settings of `train`, which override those of the scale."""


@dataclass(frozen=True)
class Design:
    """A study's sweeps, summary function and optional predictions."""

    question: str
    sweeps: dict[str, Sweep]
    """The sweeps, keyed by the `part` label that their runs get if there are several."""
    summarize: Callable[[StudyResults], Iterable[Section]]
    """Accepts any non-empty subset of the runs, since runs may fail and shards may be missing."""
    base_directory: Path = Path()
    """The directory that the sweeps' paths are relative to."""
    real: Sweep | None = None
    """The sweep for a real model's stored activations, which replace its worlds."""
    judge: Callable[[StudyResults], dict[str, Any]] | None = None
    """Computes the verdicts on the study's predictions."""
    conclude: Callable[[StudyResults], dict[str, Any]] | None = None
    """Computes further entries of the findings."""

    def add_activations(self, activations: Mapping[str, PathLike]) -> Self:
        """Return a copy that also has runs on stored `activations`, as the part `REAL`."""
        if not activations:
            return self
        if self.real is None:
            raise UserError(
                f"this study does not support --activations, got {', '.join(activations)}"
            )
        for name in (name for sweep in self.sweeps.values() for name in sweep.worlds):
            if name in activations:
                raise UserError(
                    f"--activations name '{name}' is already a world; use --activations NAME=PATH"
                )
        real = self.real.replace(worlds=resolve_paths(activations))
        return replace(self, sweeps=self.sweeps | {REAL: real})

    def list_entries(self, archs: list[str] | None = None) -> list[Entry]:
        """List the entries of all sweeps. If `archs` is given, it replaces their architectures."""
        return [
            entry
            for part, sweep in self.sweeps.items()
            for entry in (sweep.replace(archs=archs) if archs else sweep).list_entries(
                self.base_directory, **({"part": part} if len(self.sweeps) > 1 or self.real else {})
            )
        ]


def resolve_paths(paths: Mapping[str, PathLike]) -> dict[str, str]:
    """Make each of `paths` absolute, and require that it exists."""
    return {name: str(require_path(path).absolute()) for name, path in paths.items()}


def build_sweep_design(sweep: Sweep, base_directory: Path = Path()) -> Design:
    """Build the design of a user's sweep.

    The first grid key is the x axis. Each combination of world and other grid values is a section.
    At each value of x, the architectures are ranked by label-free recovery if every run has it.
    """
    x, *other_keys = [*sweep.grid, "world"] if sweep.grid else ["world"]

    def summarize_results(results: StudyResults) -> Iterator[Section]:
        scores = (*HEADLINE_SCORES, "measured_l0", "dead_fraction")
        # A supplied SAE has no grid values, and may be the only finished run.
        runs = results.runs.assign(**{key: None for key in sweep.grid if key not in results.runs})
        groups = runs.groupby(other_keys, sort=False, dropna=False) if other_keys else [((), runs)]
        for values, table in groups:
            title = ", ".join(
                f"{key} {value}" for key, value in zip(other_keys, values, strict=True)
            )
            section = summarize_scores(table, title or "Scores", x, scores)
            if has_complete_score(section, LABEL_FREE):
                levels = [str(row["x"]) for row in section.rows]
                ranked = rank_rows(section.rows, LABEL_FREE)
                ranked.sort(key=lambda row: levels.index(str(row["x"])))
                section = replace(section, rows=ranked)
            yield section

    return Design("A sweep of your own.", {"sweep": sweep}, summarize_results, base_directory)
