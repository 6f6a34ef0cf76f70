"""User-defined entries of a study: architectures to train, and trained SAEs to score."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.files import PathLike, read_document, write_document
from manifold_sae.interop import load_sae
from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.saes.fingerprint import fingerprint_sae
from manifold_sae.sources.migration import has_digest
from manifold_sae.studies.trial import Entry, HashedPath, Trial, is_finished
from manifold_sae.worlds import World, WorldSpec

USER_ENTRIES_FILE = "guests.json"


def build_supplied_entry(
    name: str, path: PathLike, base_entries: list[Entry], world: str | None
) -> Entry:
    """Build the entry of a trained SAE, with the scoring settings of its world's `base_entries`.

    If `world` is None, it is inferred from the SAE's run record.
    """
    sae, record = load_sae(path), Path(path, "run.json").expanduser()
    by_world = {str(entry.labels["world"]): entry for entry in reversed(base_entries)}
    if any(entry.labels["arch"] == name for entry in base_entries):
        raise UserError(f"--sae name '{name}' is in the study already; use --sae NAME={path}")
    if any(e.trial.data != by_world[str(e.labels["world"])].trial.data for e in base_entries):
        raise UserError(f"--sae {path}: this study builds a world for each seed or grid point")
    if world is None:
        if not record.is_file():
            raise UserError(f"--world is required for {path}; one of: {', '.join(by_world)}")
        source = read_document(record, "run")["source"]
        matching = (label for label, entry in by_world.items() if _is_source(entry, source))
        if (world := next(matching, None)) is None:
            known = (f"{w} with world seed {e.trial.data.seed}" for w, e in by_world.items())
            raise UserError(f"{path} was trained on none of the study's worlds: {', '.join(known)}")
    if world not in by_world:
        raise build_unknown_name_error("world", world, by_world)
    base = by_world[world]
    sae.check_width(base.trial.data.d)
    local = Path(path).expanduser()
    saved = HashedPath(
        path=str(local.resolve() if local.exists() else path), checksum=fingerprint_sae(sae)
    )
    labels = {k: v for k, v in base.labels.items() if k in ("part", "world")} | {"arch": name}
    trial = base.trial.model_copy(update={"sae": saved}).add_code_fingerprint()
    return Entry(labels=labels, trial=trial)


def merge_user_entries(
    directory: Path, extra_entries: Iterable[Entry], base_entries: list[Entry]
) -> list[Entry]:
    """Store `extra_entries`, and return them after the finished user entries of earlier calls.

    An earlier entry is omitted if the study no longer has its world or training budget, since it
    would not be comparable.
    """
    path, new = directory / USER_ENTRIES_FILE, list(extra_entries)
    replaced = {_get_entry_key(entry) for entry in new}
    stored = read_document(path, "guests")["entries"] if path.exists() else []
    earlier = [Entry.parse(entry, path) for entry in stored]
    earlier = [entry for entry in earlier if _get_entry_key(entry) not in replaced]
    if new:
        write_document(path, "guests", {"entries": [each.to_dict() for each in earlier + new]})
    kept = (e for e in earlier if _is_comparable(e, base_entries))
    return [entry for entry in kept if is_finished(entry.trial.get_directory(directory))] + new


def _get_entry_key(entry: Entry) -> tuple[object, object]:
    return entry.labels["arch"], entry.labels["world"]


def _is_comparable(entry: Entry, base_entries: list[Entry]) -> bool:
    if any(base.labels["arch"] == entry.labels["arch"] for base in base_entries):
        return False
    trial, base_trials = entry.trial, (base.trial for base in base_entries)
    peers = (t for t in base_trials if (t.data, t.scoring) == (trial.data, trial.scoring))
    return any(_get_training_budget(trial) in (None, _get_training_budget(peer)) for peer in peers)


def _get_training_budget(trial: Trial) -> tuple[int, int, float | None] | None:
    if not isinstance(trial.sae, RunConfig):
        return None
    return trial.sae.training.samples, trial.sae.sae.width, trial.sae.sae.l0


def _is_source(entry: Entry, source: Mapping[str, object]) -> bool:
    origin, seed = entry.trial.data.origin, entry.trial.data.seed
    if isinstance(origin, WorldSpec):
        return (source.get("digest"), source.get("seed")) == (origin.digest(), seed)
    opened = entry.trial.data.open()
    has_seed = not isinstance(opened, World) or opened.seed == source.get("seed")
    return has_seed and has_digest(opened, str(source.get("digest")))
