"""Migration of runs that an earlier release started, whose keys covered fewer inputs."""

from contextlib import suppress
from pathlib import Path

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_document
from manifold_sae.sources import ArraySource
from manifold_sae.sources.migration import compute_partial_digest
from manifold_sae.studies.trial import RUNS_DIRECTORY, Entry, HashedPath, Trial, TrialSource
from manifold_sae.worlds import open_source


def restore_partial_checksums(directory: Path, entries: list[Entry]) -> list[Entry]:
    """Return `entries`, with the earlier checksum for the stored sources that have runs under it.

    All runs on such a source keep the earlier split, so that they stay comparable.
    """
    origins = (entry.trial.data.origin for entry in entries if not entry.trial.data.planting)
    saved_origins = {origin for origin in origins if isinstance(origin, HashedPath)}
    for origin in saved_origins if (directory / RUNS_DIRECTORY).is_dir() else ():
        if isinstance(source := open_source(origin.path), ArraySource):
            earlier = origin.replace(checksum=compute_partial_digest(source))
            restored = [_replace_origin(entry, origin, earlier) for entry in entries]
            trials = (entry.trial for entry in restored if entry.trial.data.origin == earlier)
            if any(_has_run(directory, trial) for trial in trials):
                entries = restored
    return entries


def restore_unseeded_worlds(directory: Path, entries: list[Entry]) -> list[Entry]:
    """Return `entries`, with seed 0 for each saved world that has runs under that earlier key."""
    sources = (entry.trial.data for entry in entries)
    saved = {(data.origin, data.seed): data for data in sources if data.seed and not data.is_seeded}
    for data in saved.values():
        earlier = data.model_copy(update={"seed": 0})
        restored = [_replace_data(e, earlier) if e.trial.data == data else e for e in entries]
        trials = (entry.trial for entry in restored if entry.trial.data == earlier)
        if any(_read_world_seed(directory, trial) == data.seed for trial in trials):
            entries = restored
    return entries


def _read_world_seed(directory: Path, trial: Trial) -> int | None:
    for variant in (trial, _drop_code_fingerprint(trial)):
        if (record := variant.get_directory(directory) / "run.json").is_file():
            return read_document(record, "run")["source"].get("seed")
    return None


def rename_unfingerprinted_runs(directory: Path, entries: list[Entry]) -> None:
    """Move each run of user-defined code that has no fingerprint to its current key."""
    for trial in (entry.trial for entry in entries if entry.trial.code):
        old = _drop_code_fingerprint(trial).get_directory(directory)
        new = trial.get_directory(directory)
        if new.exists() or not old.exists():
            continue
        with suppress(FileNotFoundError, UserError):  # no record, or another shard moved it first
            # A current record has this key, even for a built-in class of the same name.
            if "architecture" not in read_document(old / "run.json", "run"):
                old.rename(new)


def _has_run(directory: Path, trial: Trial) -> bool:
    variants = (trial, _drop_code_fingerprint(trial))
    return any(each.get_directory(directory).exists() for each in variants)


def _drop_code_fingerprint(trial: Trial) -> Trial:
    return trial.model_copy(update={"code": None})


def _replace_origin(entry: Entry, old: HashedPath, new: HashedPath) -> Entry:
    if entry.trial.data.origin != old:
        return entry
    return _replace_data(entry, entry.trial.data.model_copy(update={"origin": new}))


def _replace_data(entry: Entry, data: TrialSource) -> Entry:
    return entry.model_copy(update={"trial": entry.trial.model_copy(update={"data": data})})
