"""One run of a study, as serializable data that any process can execute."""

import hashlib
import json
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import torch
from filelock import FileLock
from pydantic import Field

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_document, write_document
from manifold_sae.core.resources import resolve_device
from manifold_sae.core.serialization import hash_json
from manifold_sae.core.spec import Spec
from manifold_sae.interop import load_sae
from manifold_sae.manifolds.fingerprint import fingerprint_manifolds
from manifold_sae.pipelines.bench import NULL_MODEL, ORACLE, split_tail
from manifold_sae.pipelines.evaluate import evaluate
from manifold_sae.pipelines.null_model import build_random_sae
from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.pipelines.scorecard import Scoring
from manifold_sae.saes import SAE
from manifold_sae.saes.base import get_architecture
from manifold_sae.saes.fingerprint import fingerprint_architecture, fingerprint_sae
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.migration import has_digest
from manifold_sae.studies.dictionary_metrics import compute_dictionary_metrics
from manifold_sae.studies.extras import (
    Extra,
    create_curve_observer,
    read_curves,
    score_hidden_parents,
)
from manifold_sae.studies.label_free_metrics import compute_label_free_metrics
from manifold_sae.training.loggers import LoggerNames
from manifold_sae.worlds import World, WorldSpec, open_source, plant
from manifold_sae.worlds.planting_spec import PlantingSpec
from manifold_sae.worlds.world import SPEC_FILE as WORLD_FILE

RUNS_DIRECTORY = "runs"
RESULT_FILE = "result.json"

Labels = dict[str, str | int | float]


class HashedPath(Spec):
    """A file or directory, with the checksum that it had when the study was planned."""

    path: str
    checksum: str

    def require_checksum_match(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            raise UserError(
                f"{self.path} has changed since the study began, when its checksum was "
                f"{self.checksum}; run the study again"
            )


class ControlConfig(Spec):
    """An SAE that needs no training: the world's oracle, or a frozen random dictionary."""

    arch: Literal["oracle", "frozen-random"]
    width: int | None = None
    l0: float | None = None
    seed: int = 0

    def build_sae(self, source: Source) -> SAE:
        if self.arch == NULL_MODEL:
            return build_random_sae(source, self.width, self.l0, seed=self.seed)
        if not isinstance(source, World):
            raise UserError("arch='oracle' requires a world, but the source is stored activations")
        return source.oracle_sae()


class TrialSource(Spec):
    """A source's description. Only the worker opens it, since a large world is slow to build."""

    origin: WorldSpec | HashedPath
    seed: int = 0
    """The world seed: of a spec, of `planting`, or the one that a saved world was built with."""
    d: int
    defaults: dict[str, int | float]
    """The world's default width and L0."""
    planting: PlantingSpec | None = Field(default=None, exclude_if=lambda spec: spec is None)
    """The features to plant in the stored activations of `origin`."""

    @classmethod
    def from_spec(cls, spec: WorldSpec) -> Self:
        return cls(origin=spec, d=spec.d, defaults=spec.defaults.to_dict())

    @classmethod
    def from_path(cls, path: Path, planting: PlantingSpec | None = None) -> Self:
        """Describe a saved world, or stored activations with an optional `planting`."""
        source = open_source(path)
        origin = HashedPath(path=str(path.resolve()), checksum=source.identity()["digest"])
        if isinstance(source, World):
            defaults = source.spec.defaults.to_dict()
            return cls(origin=origin, seed=source.seed or 0, d=source.d, defaults=defaults)
        data = cls(origin=origin, d=source.d, defaults={})
        if planting is None:
            return data
        plant(source, planting)  # reject an unusable background before any run starts
        return data.replace_planting(planting)

    @property
    def is_seeded(self) -> bool:
        """Whether a seed builds the source, which is false for saved worlds and stored rows."""
        return isinstance(self.origin, WorldSpec) or self.planting is not None

    def replace_seed(self, seed: int) -> Self:
        return self.model_copy(update={"seed": seed}) if self.is_seeded else self

    def replace_planting(self, planting: PlantingSpec) -> Self:
        defaults = planting.to_world_spec(self.d).defaults.to_dict()
        return self.model_copy(update={"planting": planting, "defaults": defaults})

    def open(self) -> Source:
        """Build or open the source. Stored activations are read from their own files."""
        if isinstance(self.origin, WorldSpec):
            return _build_cached_world(self.origin, self.seed)
        source = open_source(Path(self.origin.path))
        self.origin.require_checksum_match(has_digest(source, self.origin.checksum))
        return plant(source, self.planting, self.seed) if self.planting else source

    def has_partial_checksum(self, source: Source) -> bool:
        """Return whether the opened `source` was planned with an earlier release's checksum."""
        origin = self.origin
        return isinstance(origin, HashedPath) and origin.checksum != source.identity()["digest"]

    def fingerprint_code(self) -> str | None:
        """Hash the user-defined manifolds of a world, or return None if it has none."""
        if isinstance(self.origin, WorldSpec):
            return fingerprint_manifolds(self.origin.to_dict())
        if self.planting:
            return fingerprint_manifolds(self.planting.to_dict())
        record = Path(self.origin.path, WORLD_FILE)
        return fingerprint_manifolds(read_document(record, "world")) if record.is_file() else None

    def build_sae_config(self, arch: str, settings: Mapping[str, Any]) -> RunConfig | ControlConfig:
        """Validate `settings` for an architecture, or for `oracle` or `frozen-random`."""
        if arch.lower() == ORACLE:
            return ControlConfig(arch="oracle")
        settings = self.defaults | dict(settings)
        if arch.lower() != NULL_MODEL:
            return build_run_config(self.d, arch, settings)
        relevant = {key: value for key, value in settings.items() if key in ("width", "l0", "seed")}
        config = build_run_config(self.d, "batchtopk", relevant)
        sizes = config.sae
        return ControlConfig(
            arch="frozen-random", width=sizes.width, l0=sizes.l0, seed=config.training.seed
        )


class Trial(Spec):
    """The training or loading of one SAE, and its scoring."""

    data: TrialSource
    sae: RunConfig | HashedPath | ControlConfig
    scoring: Scoring
    extras: tuple[Extra, ...] = Field(default=(), exclude_if=lambda extras: not extras)
    code: str | None = Field(default=None, exclude_if=lambda code: code is None)
    """The fingerprint of the user-defined architecture and manifolds, if there are any."""

    def add_code_fingerprint(self) -> Self:
        """Return a copy whose `code` is the fingerprint of the currently loaded classes."""
        parts = [self.data.fingerprint_code()]
        if isinstance(self.sae, RunConfig):
            spec = self.sae.sae
            parts.append(fingerprint_architecture(get_architecture(spec.arch), spec.options))
        return self.model_copy(update={"code": hash_json(parts) if any(parts) else None})

    @property
    def key(self) -> str:
        """The run directory's name: a hash of the trial, without its paths and `discover`."""
        # Unlike `digest`, this counts defaults: if a release changes one, it is another run.
        excluded: Any = {"data": {"origin": {"path"}}, "sae": {"path", "checkpoint_seconds"}}
        excluded["scoring"] = {"discover"}  # a run gains those scores without training again
        content = json.dumps(self.model_dump(mode="json", exclude=excluded), sort_keys=True)
        config = self.sae.sae if isinstance(self.sae, RunConfig) else self.sae
        arch = "supplied" if isinstance(config, HashedPath) else config.arch
        prefix = re.sub(r"[^a-z0-9_]", "", arch.lower())
        return f"{prefix}-{hashlib.sha256(content.encode()).hexdigest()[:16]}"

    def get_directory(self, study_directory: Path) -> Path:
        return study_directory / RUNS_DIRECTORY / self.key

    def is_complete(self, directory: Path) -> bool:
        """Check whether the run in `directory` is finished and has every requested score."""
        if not is_finished(directory):
            return False
        result = read_result(directory)
        needs_discovery = self.scoring.discover and result["scores"]["manifolds"]
        return bool(result.get("discover") or not needs_discovery)

    def execute(self, directory: Path, device: str | None, log: LoggerNames = None) -> None:
        """Execute the trial in `directory`. The result file, written last, marks completion.

        A finished run that lacks the scores of discovered groups is only scored again.
        """
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".trial"):  # a process that waited for the lock finds the result
            if self.is_complete(directory):
                return
            earlier_seconds = read_result(directory)["cpu_seconds"] if is_finished(directory) else 0
            start_time = time.process_time() - earlier_seconds
            test = source = self.data.open()
            if isinstance(self.sae, HashedPath):
                sae = load_sae(self.sae.path).to(resolve_device(device))
                self.sae.require_checksum_match(fingerprint_sae(sae) == self.sae.checksum)
            elif isinstance(self.sae, ControlConfig):
                sae = self.sae.build_sae(source).to(resolve_device(device))
            elif is_finished(directory):
                sae = load_sae(directory).to(resolve_device(device))
            else:
                training = source
                if isinstance(source, ArraySource) and self.data.has_partial_checksum(source):
                    training, test = split_tail(source, self.scoring.samples)
                observer = (
                    create_curve_observer(directory, test) if "curves" in self.extras else None
                )
                sae = self.sae.train(
                    training, directory, device, progress=False, observer=observer, log=log
                )
            scores = evaluate(sae, test, **self.scoring.to_dict())
            result = {
                "spec": sae.spec.to_dict(),
                "trained_on": sae.metadata.get("samples"),
                "scores": scores.to_dict(),
                "discover": self.scoring.discover,
                "census": self._compute_metrics(sae, test, scores.manifolds),
                "curves": read_curves(directory),
                "cpu_seconds": time.process_time() - start_time,
            }
            write_document(directory / RESULT_FILE, "result", result)

    def _compute_metrics(
        self, sae: SAE, test: Source, manifolds: list[dict[str, Any]]
    ) -> dict[str, Any]:
        metrics = compute_label_free_metrics(sae, test) if "fingerprint" in self.extras else {}
        if not isinstance(test, World):
            return metrics
        if "hidden_parents" in self.extras:
            metrics |= score_hidden_parents(
                sae, test, manifolds, self.scoring.samples, self.scoring.seed
            )
        return compute_dictionary_metrics(sae, test) | metrics


class Entry(Spec):
    """A trial with its labels in the study's tables."""

    labels: Labels
    trial: Trial

    @property
    def title(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.labels.items())


def build_run_config(d: int, arch: str, settings: Mapping[str, Any]) -> RunConfig:
    """Validate the training `settings` for `arch` on `d` dimensions, without opening a source."""
    if not get_architecture(arch).trainable:
        raise UserError(f"arch='{arch}' can be loaded and scored, but not trained")
    return RunConfig.from_settings(ArraySource.from_data(torch.eye(2, d)), arch, settings)


def is_finished(directory: Path) -> bool:
    return (directory / RESULT_FILE).exists()


def read_result(directory: Path) -> dict[str, Any]:
    return read_document(directory / RESULT_FILE, "result")


@lru_cache(maxsize=4)
def _build_cached_world(spec: WorldSpec, seed: int) -> Source:
    return open_source(spec, seed)
